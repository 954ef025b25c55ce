// Code generated from the .cu and .cuh files by ./generate. DO NOT EDIT.

package kernels

import (
	"reflect"

	"github.com/lucid/lucid/internal/backend/cuda/driver"
)

// The kernels.
const (
	AbsorbAndScore              Kernel[AbsorbingScoringArgs] = 0
	AbsorbQueries               Kernel[QueryAbsorptionArgs]  = 1
	AttendLatent                Kernel[AttentionArgs]        = 2
	AttendHeads64               Kernel[AttentionArgs]        = 3
	AttendHeads128              Kernel[AttentionArgs]        = 4
	AttendHeads256              Kernel[AttentionArgs]        = 5
	AttendLatentOrdered         Kernel[AttentionArgs]        = 6
	AttendHeads64Ordered        Kernel[AttentionArgs]        = 7
	AttendHeads128Ordered       Kernel[AttentionArgs]        = 8
	AttendHeads256Ordered       Kernel[AttentionArgs]        = 9
	AttendLatentDecode          Kernel[AttentionArgs]        = 10
	AttendLatentCluster         Kernel[AttentionArgs]        = 11
	AttendLatentPrompt          Kernel[AttentionArgs]        = 12
	AttendLatentInPairs         Kernel[AttentionArgs]        = 13
	ArrangeKeys                 Kernel[KeyArrangingArgs]     = 14
	AttendHeads256Prompt        Kernel[AttentionArgs]        = 15
	AttendHeads256PromptOrdered Kernel[AttentionArgs]        = 16
	AttendSegmentInCluster      Kernel[AttentionArgs]        = 17
	WeighKeys                   Kernel[AttentionArgs]        = 18
	SumValues                   Kernel[AttentionArgs]        = 19
	CacheLatent                 Kernel[LatentRowsArgs]       = 20
	CacheHeads                  Kernel[HeadRowsArgs]         = 21
	WaitForRanks                Kernel[WaitArgs]             = 22
	PollingAllReduce            Kernel[PollingArgs]          = 23
	BroadcastRows               Kernel[SendingArgs]          = 24
	BroadcastBeside             Kernel[SendingArgs]          = 25
	ScatterColumns              Kernel[SendingArgs]          = 26
	ReduceSlice                 Kernel[ReductionArgs]        = 27
	FinishAllReduce             Kernel[SummingArgs]          = 28
	FinishAllGather             Kernel[GatheringArgs]        = 29
	PrepareDeltaChunks          Kernel[DeltaRuleArgs]        = 30
	DeltaRuleChunks             Kernel[DeltaRuleArgs]        = 31
	FinishDeltaChunks           Kernel[DeltaRuleArgs]        = 32
	PrepareDeltaScan            Kernel[DeltaRuleArgs]        = 33
	DeltaRuleScan               Kernel[DeltaRuleArgs]        = 34
	FinishDeltaScan             Kernel[DeltaRuleArgs]        = 35
	DeltaRuleSteps              Kernel[DeltaRuleArgs]        = 36
	TransposeMatrices           Kernel[TranspositionArgs]    = 37
	JoinQueries                 Kernel[QueryJoiningArgs]     = 38
	GatherLatents               Kernel[LatentGatheringArgs]  = 39
	ExcludeGroups               Kernel[GroupExclusionArgs]   = 40
	GEMM                        Kernel[ProductArgs]          = 41
	GEMMCluster                 Kernel[ProductArgs]          = 42
	GEMMFew                     Kernel[PartialProductArgs]   = 43
	AddPartialProducts          Kernel[PartialProductArgs]   = 44
	GEMMGeneral                 Kernel[ProductArgs]          = 45
	GEMMHeld                    Kernel[ProductArgs]          = 46
	GEMMLoaded                  Kernel[ProductArgs]          = 47
	GEMMSplitK                  Kernel[ProductArgs]          = 48
	GEMMThin                    Kernel[ProductArgs]          = 49
	GEMMThinFew                 Kernel[ProductArgs]          = 50
	GEMV                        Kernel[ProductArgs]          = 51
	GEMVBatchGeneral            Kernel[ProductArgs]          = 52
	GEMVChain                   Kernel[ChainArgs]            = 53
	GEMVChainBatch              Kernel[ChainArgs]            = 54
	GEMVChainBatchOrdered       Kernel[ChainArgs]            = 55
	GEMVGeneral                 Kernel[ProductArgs]          = 56
	GEMVMixture                 Kernel[MixtureArgs]          = 57
	GEMVNarrow                  Kernel[ProductArgs]          = 58
	NormaliseRows               Kernel[NormalisationArgs]    = 59
	CacheIndex                  Kernel[IndexRowsArgs]        = 60
	ScorePositions              Kernel[ScoringArgs]          = 61
	ScoreTokenPositions         Kernel[ScoringArgs]          = 62
	ScorePairPositions          Kernel[ScoringArgs]          = 63
	ScorePromptPositions        Kernel[ScoringArgs]          = 64
	MergeAttention              Kernel[MergeArgs]            = 65
	MergeAttentionFew           Kernel[MergeArgs]            = 66
	MergeAttentionInOrder       Kernel[MergeArgs]            = 67
	MergeStripes                Kernel[StripeMergeArgs]      = 68
	MergePolledStripes          Kernel[StripeMergeArgs]      = 69
	SendToHost                  Kernel[HostRequestArgs]      = 70
	AddHostResults              Kernel[HostResultsArgs]      = 71
	PackMatrix                  Kernel[PackingArgs]          = 72
	CopyPages                   Kernel[PageCopyArgs]         = 73
	PoolBlocks                  Kernel[PoolingArgs]          = 74
	ExpandBlocks                Kernel[BlockExpansionArgs]   = 75
	MultiplyRouterParts         Kernel[RouterProductArgs]    = 76
	RouteFromParts              Kernel[PartedRoutingArgs]    = 77
	Route                       Kernel[RoutingArgs]          = 78
	GroupSlots                  Kernel[GroupingArgs]         = 79
	ScatterRows                 Kernel[RowSlicesArgs]        = 80
	BroadcastSlice              Kernel[RowSlicesArgs]        = 81
	ReceiveSlices               Kernel[RowSlicesArgs]        = 82
	Embed                       Kernel[EmbeddingArgs]        = 83
	CopyRows                    Kernel[RowCopyArgs]          = 84
	GateHeads                   Kernel[HeadGatingArgs]       = 85
	CombineExperts              Kernel[CombinationArgs]      = 86
	Timestamp                   Kernel[ClockArgs]            = 87
	SurveyLogits                Kernel[SamplingArgs]         = 88
	Sample                      Kernel[SamplingArgs]         = 89
	ShortlistPositions          Kernel[SelectingArgs]        = 90
	SelectPositions             Kernel[SelectingArgs]        = 91
	ProposeHeads                Kernel[HeadProposingArgs]    = 92
	MergeHeads                  Kernel[HeadMergingArgs]      = 93
	ProposePositions            Kernel[ProposingArgs]        = 94
	MergeProposals              Kernel[MergingArgs]          = 95
	KeepWinners                 Kernel[MergingArgs]          = 96
	StartStep                   Kernel[StepStartArgs]        = 97
	SpreadStreams               Kernel[StreamsArgs]          = 98
	ReadStreams                 Kernel[StreamsArgs]          = 99
	WriteStreams                Kernel[StreamsArgs]          = 100
)

// Count is the number of kernels.
const Count = 101

var table = [Count]entry{
	{"absorb_and_score", "absorb_and_score", reflect.TypeFor[AbsorbingScoringArgs]()},
	{"absorb_queries", "absorb_queries", reflect.TypeFor[QueryAbsorptionArgs]()},
	{"attend_latent", "attention", reflect.TypeFor[AttentionArgs]()},
	{"attend_heads_64", "attention", reflect.TypeFor[AttentionArgs]()},
	{"attend_heads_128", "attention", reflect.TypeFor[AttentionArgs]()},
	{"attend_heads_256", "attention", reflect.TypeFor[AttentionArgs]()},
	{"attend_latent_ordered", "attention", reflect.TypeFor[AttentionArgs]()},
	{"attend_heads_64_ordered", "attention", reflect.TypeFor[AttentionArgs]()},
	{"attend_heads_128_ordered", "attention", reflect.TypeFor[AttentionArgs]()},
	{"attend_heads_256_ordered", "attention", reflect.TypeFor[AttentionArgs]()},
	{"attend_latent_decode", "attention_decode", reflect.TypeFor[AttentionArgs]()},
	{"attend_latent_cluster", "attention_decode", reflect.TypeFor[AttentionArgs]()},
	{"attend_latent_prompt", "attention_latent_prompt", reflect.TypeFor[AttentionArgs]()},
	{"attend_latent_in_pairs", "attention_latent_prompt", reflect.TypeFor[AttentionArgs]()},
	{"arrange_keys", "attention_latent_prompt", reflect.TypeFor[KeyArrangingArgs]()},
	{"attend_heads_256_prompt", "attention_prompt", reflect.TypeFor[AttentionArgs]()},
	{"attend_heads_256_prompt_ordered", "attention_prompt", reflect.TypeFor[AttentionArgs]()},
	{"attend_segment_in_cluster", "attention_segment_cluster", reflect.TypeFor[AttentionArgs]()},
	{"weigh_keys", "attention_two_passes", reflect.TypeFor[AttentionArgs]()},
	{"sum_values", "attention_two_passes", reflect.TypeFor[AttentionArgs]()},
	{"cache_latent", "cache", reflect.TypeFor[LatentRowsArgs]()},
	{"cache_heads", "cache", reflect.TypeFor[HeadRowsArgs]()},
	{"wait_for_ranks", "collective", reflect.TypeFor[WaitArgs]()},
	{"polling_all_reduce", "collective", reflect.TypeFor[PollingArgs]()},
	{"broadcast_rows", "collective", reflect.TypeFor[SendingArgs]()},
	{"broadcast_beside", "collective", reflect.TypeFor[SendingArgs]()},
	{"scatter_columns", "collective", reflect.TypeFor[SendingArgs]()},
	{"reduce_slice", "collective", reflect.TypeFor[ReductionArgs]()},
	{"finish_all_reduce", "collective", reflect.TypeFor[SummingArgs]()},
	{"finish_all_gather", "collective", reflect.TypeFor[GatheringArgs]()},
	{"prepare_delta_chunks", "delta_chunks", reflect.TypeFor[DeltaRuleArgs]()},
	{"delta_rule_chunks", "delta_chunks", reflect.TypeFor[DeltaRuleArgs]()},
	{"finish_delta_chunks", "delta_chunks", reflect.TypeFor[DeltaRuleArgs]()},
	{"prepare_delta_scan", "delta_scan", reflect.TypeFor[DeltaRuleArgs]()},
	{"delta_rule_scan", "delta_scan", reflect.TypeFor[DeltaRuleArgs]()},
	{"finish_delta_scan", "delta_scan", reflect.TypeFor[DeltaRuleArgs]()},
	{"delta_rule_steps", "delta_steps", reflect.TypeFor[DeltaRuleArgs]()},
	{"transpose_matrices", "expanded_heads", reflect.TypeFor[TranspositionArgs]()},
	{"join_queries", "expanded_heads", reflect.TypeFor[QueryJoiningArgs]()},
	{"gather_latents", "expanded_heads", reflect.TypeFor[LatentGatheringArgs]()},
	{"exclude_groups", "expert_groups", reflect.TypeFor[GroupExclusionArgs]()},
	{"gemm", "gemm", reflect.TypeFor[ProductArgs]()},
	{"gemm_cluster", "gemm_cluster", reflect.TypeFor[ProductArgs]()},
	{"gemm_few", "gemm_few", reflect.TypeFor[PartialProductArgs]()},
	{"add_partial_products", "gemm_few", reflect.TypeFor[PartialProductArgs]()},
	{"gemm_general", "gemm_general", reflect.TypeFor[ProductArgs]()},
	{"gemm_held", "gemm_held", reflect.TypeFor[ProductArgs]()},
	{"gemm_loaded", "gemm_loaded", reflect.TypeFor[ProductArgs]()},
	{"gemm_split_k", "gemm_split_k", reflect.TypeFor[ProductArgs]()},
	{"gemm_thin", "gemm_thin", reflect.TypeFor[ProductArgs]()},
	{"gemm_thin_few", "gemm_thin", reflect.TypeFor[ProductArgs]()},
	{"gemv", "gemv", reflect.TypeFor[ProductArgs]()},
	{"gemv_batch_general", "gemv_batch_general", reflect.TypeFor[ProductArgs]()},
	{"gemv_chain", "gemv_chain", reflect.TypeFor[ChainArgs]()},
	{"gemv_chain_batch", "gemv_chain_batch", reflect.TypeFor[ChainArgs]()},
	{"gemv_chain_batch_ordered", "gemv_chain_batch", reflect.TypeFor[ChainArgs]()},
	{"gemv_general", "gemv_general", reflect.TypeFor[ProductArgs]()},
	{"gemv_mixture", "gemv_mixture", reflect.TypeFor[MixtureArgs]()},
	{"gemv_narrow", "gemv_narrow", reflect.TypeFor[ProductArgs]()},
	{"normalise_rows", "hidden", reflect.TypeFor[NormalisationArgs]()},
	{"cache_index", "indexer", reflect.TypeFor[IndexRowsArgs]()},
	{"score_positions", "indexer", reflect.TypeFor[ScoringArgs]()},
	{"score_token_positions", "indexer", reflect.TypeFor[ScoringArgs]()},
	{"score_pair_positions", "indexer", reflect.TypeFor[ScoringArgs]()},
	{"score_prompt_positions", "indexer", reflect.TypeFor[ScoringArgs]()},
	{"merge_attention", "merge", reflect.TypeFor[MergeArgs]()},
	{"merge_attention_few", "merge", reflect.TypeFor[MergeArgs]()},
	{"merge_attention_in_order", "merge", reflect.TypeFor[MergeArgs]()},
	{"merge_stripes", "merge_stripes", reflect.TypeFor[StripeMergeArgs]()},
	{"merge_polled_stripes", "merge_stripes", reflect.TypeFor[StripeMergeArgs]()},
	{"send_to_host", "offload", reflect.TypeFor[HostRequestArgs]()},
	{"add_host_results", "offload", reflect.TypeFor[HostResultsArgs]()},
	{"pack_matrix", "pack", reflect.TypeFor[PackingArgs]()},
	{"copy_pages", "pages", reflect.TypeFor[PageCopyArgs]()},
	{"pool_blocks", "pooled_keys", reflect.TypeFor[PoolingArgs]()},
	{"expand_blocks", "pooled_keys", reflect.TypeFor[BlockExpansionArgs]()},
	{"multiply_router_parts", "router_parts", reflect.TypeFor[RouterProductArgs]()},
	{"route_from_parts", "router_parts", reflect.TypeFor[PartedRoutingArgs]()},
	{"route", "routing", reflect.TypeFor[RoutingArgs]()},
	{"group_slots", "routing", reflect.TypeFor[GroupingArgs]()},
	{"scatter_rows", "row_slices", reflect.TypeFor[RowSlicesArgs]()},
	{"broadcast_slice", "row_slices", reflect.TypeFor[RowSlicesArgs]()},
	{"receive_slices", "row_slices", reflect.TypeFor[RowSlicesArgs]()},
	{"embed", "rows", reflect.TypeFor[EmbeddingArgs]()},
	{"copy_rows", "rows", reflect.TypeFor[RowCopyArgs]()},
	{"gate_heads", "rows", reflect.TypeFor[HeadGatingArgs]()},
	{"combine_experts", "rows", reflect.TypeFor[CombinationArgs]()},
	{"timestamp", "rows", reflect.TypeFor[ClockArgs]()},
	{"survey_logits", "sample", reflect.TypeFor[SamplingArgs]()},
	{"sample", "sample", reflect.TypeFor[SamplingArgs]()},
	{"shortlist_positions", "select", reflect.TypeFor[SelectingArgs]()},
	{"select_positions", "select", reflect.TypeFor[SelectingArgs]()},
	{"propose_heads", "select_polled", reflect.TypeFor[HeadProposingArgs]()},
	{"merge_heads", "select_polled", reflect.TypeFor[HeadMergingArgs]()},
	{"propose_positions", "select_split", reflect.TypeFor[ProposingArgs]()},
	{"merge_proposals", "select_split", reflect.TypeFor[MergingArgs]()},
	{"keep_winners", "select_split", reflect.TypeFor[MergingArgs]()},
	{"start_step", "step", reflect.TypeFor[StepStartArgs]()},
	{"spread_streams", "streams", reflect.TypeFor[StreamsArgs]()},
	{"read_streams", "streams", reflect.TypeFor[StreamsArgs]()},
	{"write_streams", "streams", reflect.TypeFor[StreamsArgs]()},
}

// From absorb_and_score.cu.
const (
	AbsorbingTokens = 32
	AbsorbedTokens  = 8
)

// From absorb_queries.cu.
const (
	AbsorbedSlices   = 3
	AbsorbingWarps   = 8
	StagedQueryBytes = 528
)

// From activations.cuh.
const (
	PageSize = 64
)

// From attention.cuh.
const (
	PromptTileKeys   = 64
	PromptPanelBytes = PromptTileKeys * 128
)

// From attention_decode.cu.
const (
	DecodeThreads     = 288
	DecodeSharedBytes = 97136
)

// From attention_prompt.cu.
const (
	HeadsPromptSharedBytes = 24 * PromptPanelBytes
	HeadsPromptQueries     = 128
)

// From attention_segment_cluster.cu.
const (
	SegmentMembers            = 4
	SegmentClusterSharedBytes = 227344
)

// From attention_two_passes.cu.
const (
	TwoPassQueries      = 32
	WeighedTileBytes    = 2304
	WeighingSharedBytes = 73728
	FP8LandingBytes     = 24576
	StageBytes          = 26112
	FewStages           = 3
	ManyStages          = 6
)

// From chain.cuh.
const (
	ChainWorkers    = 12
	ChainThreads    = 512
	ChainStages     = 16
	ChainSums       = 2
	ChainBlockTiles = 8
	ChainJobs       = 96
	ChainJobBytes   = 32
	StageByHead     = 0
	StageByPart     = 1
	StageByExpert   = 2
	StageAllSlots   = 3
	StageRouting    = 4
	StageRanksSum   = 5
)

// From chain_groups.cuh.
const (
	ChainRoutedSlots = 64
)

// From cluster_merge.cuh.
const (
	DecodeQueries  = 16
	MergingMembers = 8
)

// From collective.cu.
const (
	BesideThreads = 128
	BesidePieces  = 3
)

// From delta_chunks.cu.
const (
	ChunkOperandBytes      = 4*4096 + 3*512
	DeltaBlockColumns      = 64
	ChunkStages            = 5
	DeltaChunksSharedBytes = ChunkStages * ChunkOperandBytes
	LeastChunkedDecay      = -8
)

// From delta_rule.cuh.
const (
	DeltaDim     = 128
	DeltaTaps    = 4
	DeltaChunk   = 16
	DeltaThreads = 256
	StatePanel   = 32
)

// From delta_scan.cu.
const (
	DeltaInputBytes  = 34880
	DeltaScanThreads = 128
	DeltaScanColumns = 32
)

// From expanded_heads.cu.
const (
	ExpandedHead = 256
)

// From formats/format.cuh.
const (
	TileRows     = 16
	SliceColumns = 64
)

// From formats/general/all.cuh.
const (
	GeneralLayout = 128
)

// From formats/general/signed_grid.cuh.
const (
	WideGridBytes = 32 << 10
)

// From gemm.cuh.
const (
	GEMMWarps       = 16
	GEMMTokens      = 128
	GEMMStageBytes  = GEMMTokens * 128
	GEMMSharedBytes = 6 * GEMMStageBytes
)

// From gemm_cluster.cu.
const (
	ClusterTokens = 32
	ClusterPitch  = TileRows + 4
)

// From gemm_few.cu.
const (
	FewRows = 4 * TileRows
)

// From gemm_held.cu.
const (
	HeldTokens    = 32
	HeldWarps     = 12
	HeldRunBytes  = 2 * HeldTokens * 4 * SliceColumns
	HeldWarpBytes = 4 * HeldTokens * TileRows
)

// From gemm_loaded.cu.
const (
	LoadedThreads   = 640
	LoadedRingBytes = 7 << 10
)

// From gemm_thin.cu.
const (
	ThinWarps = 8
)

// From gemv.cu.
const (
	GEMVRing      = 4
	GEMVRingBytes = GEMVRing * 128
)

// From gemv.cuh.
const (
	GEMVResidentWarps = 24
)

// From gemv_batch_general.cu.
const (
	BatchWarps     = 16
	BatchTileBytes = 512
)

// From gemv_chain_batch.cu.
const (
	BatchChainBlockTiles  = 4
	BatchChainStaticBytes = 8448
	FirstFinisher         = 14
)

// From gemv_epilogue.cuh.
const (
	GEMVTokens = 8
	MostSlots  = 20
)

// From gemv_general.cu.
const (
	GEMVGeneralRoom = 4096
)

// From gemv_narrow.cu.
const (
	NarrowTileBlocks   = 8
	NarrowWorkers      = 15
	NarrowWorkerChunks = 16
)

// From head_cutoff.cuh.
const (
	MergedEntries = 4096
)

// From index_rows.cuh.
const (
	IndexSize = 128
	IndexJobs = 9
)

// From indexer.cu.
const (
	PromptTokens      = 16
	PromptHeads       = 32
	PromptKeys        = 3 * 64
	PromptThreads     = 2 * PromptKeys
	PromptSharedBytes = PromptTokens*PromptHeads*IndexSize*2 + PromptTokens*PromptHeads*4
)

// From latent.cuh.
const (
	Latent      = 512
	LatentRope  = 64
	LatentRow   = Latent + LatentRope
	FP8RopeAt   = Latent
	FP8ScalesAt = FP8RopeAt + 2*LatentRope
	FP8RowBytes = FP8ScalesAt + 16
)

// From latent_results.cuh.
const (
	SavedSegmentBytes = 67584
)

// From latent_ring.cuh.
const (
	LatentPromptThreads     = 384
	LatentPromptItems       = 16
	LatentPromptSharedBytes = 229376
	ArrangedTileBytes       = 73728
)

// From look_ahead.cuh.
const (
	LookAheadBytes = 32 * 128
)

// From merge.cu.
const (
	FewMergeLoads = 6
)

// From mixture.cuh.
const (
	MixtureTokens      = 32
	MixtureSlots       = 320
	MixtureBlocks      = 256
	MixtureTeams       = 6
	MixtureWorkers     = 16
	MixtureGroupTokens = 8
	MixtureStaticBytes = 9216
)

// From offload.cu.
const (
	OnGPU          = 1 << 16
	OffloadThreads = 512
)

// From pages.cu.
const (
	MaxPageCopies   = 256
	PageCopyThreads = 256
)

// From partial_attention.cuh.
const (
	PolledWeightStep = 32
)

// From peers.cuh.
const (
	MaxRanks          = 16
	PollingBlocks     = 384
	CollectiveThreads = 256
	PollingWarps      = 3072
)

// From pooled_keys.cu.
const (
	PooledWidth  = 128
	PoolingWarps = 4
)

// From product.cuh.
const (
	MaxSegments = 6
	ModePlain   = 0
	ModeGrouped = 1
	ModeBySlot  = 2
	ModeSummed  = 3
)

// From proposal_head.cuh.
const (
	HeadParts   = 4
	HeadThreads = 512
	HeldOfAPart = 16
)

// From proposals.cuh.
const (
	ProposalTrailer = 4
)

// From router.cuh.
const (
	MaxExperts = 512
)

// From router_parts.cu.
const (
	RouterTokens      = 32
	RouterParts       = 8
	RouterWarps       = 8
	RouterWarpColumns = 128
)

// From row_slices.cu.
const (
	MaxRowArrays = 18
)

// From sample.cu.
const (
	MaxTop        = 20
	SurveyParts   = 32
	SurveyThreads = 320
)

// From select.cu.
const (
	OneStageScores = 2 * 1024 * HeldScores
)

// From select_polled.cu.
const (
	HeadTrailer = HeadParts + 4
)

// From streams.cu.
const (
	MaxStreams = 4
)

// From thin.cuh.
const (
	FewTokens        = 32
	FewResidentWarps = 24
)

// From tile.cuh.
const (
	TileKeys = 32
)

// From top_k.cuh.
const (
	HeldScores   = 16
	MostCompared = 256
)

// AbsorbingScoringArgs is struct AbsorbingScoring in absorb_and_score.cu.
type AbsorbingScoringArgs struct {
	Scoring      ScoringArgs
	Index        IndexRowsArgs
	Latent       LatentRowsArgs
	Matrix       Matrix
	HeadStep     int32
	StagedBytes  int32
	BufferBytes  int32
	Lone         int32
	LatentBlocks int32
	LatentWarps  int32
}

// QueryAbsorptionArgs is struct QueryAbsorption in absorb_queries.cu.
type QueryAbsorptionArgs struct {
	Index      IndexRowsArgs
	Latent     LatentRowsArgs
	Matrix     Matrix
	HeadStep   int32
	Tokens     int32
	Slices     int32
	Writers    int32
	HeadBlocks int32
	Mailed     int32
}

// AttentionArgs is struct Attention in attention.cuh.
type AttentionArgs struct {
	Items         driver.Address `access:"read"`
	Tokens        driver.Address `access:"read"`
	Tables        driver.Address `access:"read"`
	Selection     driver.Address `access:"read"`
	Counts        driver.Address `access:"read"`
	Queries       Inbox
	Partials      PartialOutbox
	Stripe        Stripe
	NextKeys      KeysLookAhead
	Cache         driver.Address `access:"read"`
	Out           driver.Address `access:"write"`
	Partial       driver.Address `access:"write"`
	PartialWeight driver.Address `access:"write"`
	Saved         driver.Address `access:"write"`
	Weighed       driver.Address `access:"write"`
	SavedSegments int32
	ItemTiles     int32
	WholeScores   int32
	QueryStride   int32
	OutStride     int32
	TopK          int32
	PlannedTiles  int32
	MemberHeads   int32
	Heads         int32
	Groups        int32
	ValueSize     int32
	FP8           int32
	RowBytes      int32
	ItemCount     int32
	MergePolls    int32
	HoldsNext     int32
	Mailed        int32
	Unpaged       int32
	Scale         float32
}

// KeyArrangingArgs is struct KeyArranging in attention_latent_prompt.cu.
type KeyArrangingArgs struct {
	Cache    driver.Address `access:"read"`
	Table    driver.Address `access:"read"`
	Stripe   Stripe
	Tiles    driver.Address `access:"write"`
	Count    int32
	RowBytes int32
}

// LatentRowsArgs is struct LatentRows in latent.cuh.
type LatentRowsArgs struct {
	Tokens         driver.Address `access:"read"`
	KV             driver.Address `access:"read"`
	Query          driver.Address `access:"read"`
	Norm           driver.Address `access:"read"`
	Cache          driver.Address `access:"write"`
	Absorbed       driver.Address `access:"write"`
	Rope           Rope
	KVStride       int32
	QueryStride    int32
	AbsorbedStride int32
	Heads          int32
	Nope           int32
	FP8            int32
	RowBytes       int32
	Epsilon        float32
}

// HeadRowsArgs is struct HeadRows in cache.cu.
type HeadRowsArgs struct {
	Tokens        driver.Address `access:"read"`
	Kinds         [3]Heads
	Rotated       driver.Address `access:"write"`
	Cache         driver.Address `access:"write"`
	Rope          Rope
	RotatedStride int32
	Heads         int32
	Size          int32
	Padded        int32
}

// WaitArgs is struct Wait in collective.cu.
type WaitArgs struct {
	Barrier Barrier
}

// PollingArgs is struct Polling in polling.cuh.
type PollingArgs struct {
	Sum       PolledSum
	Slots     driver.Address `access:"write"`
	SlotBytes uint64
	Watchdog  Watchdog
	Part      driver.Address `access:"read"`
	Sink      Sink
	Stride    int32
	Width     int32
	Sent      int32
}

// SendingArgs is struct Sending in peers.cuh.
type SendingArgs struct {
	Outbox   Outbox
	Rows     driver.Address `access:"read"`
	RowBytes int32
	Count    int32
	Pieces   int32
	Width    int32
}

// ReductionArgs is struct Reduction in collective.cu.
type ReductionArgs struct {
	Parts Inbox
	Sums  Outbox
	Count int32
}

// SummingArgs is struct Summing in collective.cu.
type SummingArgs struct {
	Inbox     Inbox
	Sink      Sink
	Width     int32
	Columns   int32
	Parts     int32
	Unrounded int32
}

// GatheringArgs is struct Gathering in collective.cu.
type GatheringArgs struct {
	Inbox   Inbox
	Values  driver.Address `access:"write"`
	Stride  int32
	Columns int32
	Starts  [MaxRanks + 1]int32
}

// DeltaRuleArgs is struct DeltaRule in delta_rule.cuh.
type DeltaRuleArgs struct {
	Slots        Slots
	State        SlotRegion
	InputRing    SlotRegion
	DecayRing    SlotRegion
	Convolutions [3]Convolution
	Decays       driver.Address `access:"read"`
	DecayBias    driver.Address `access:"read"`
	DecayRates   driver.Address `access:"read"`
	Betas        driver.Address `access:"read"`
	Gates        driver.Address `access:"read"`
	Norm         driver.Address `access:"read"`
	Out          driver.Address `access:"write"`
	Readers      driver.Address `access:"write"`
	Chunks       driver.Address `access:"read"`
	Operands     driver.Address `access:"write"`
	ChunkCount   int32
	DecayStride  int32
	BetaStride   int32
	GateStride   int32
	OutStride    int32
	KeyHeads     int32
	Group        int32
	KeyDim       int32
	ValueDim     int32
	Taps         int32
	Tiled        int32
	ByChannel    int32
	SigmoidGate  int32
	LowerBound   float32
	Epsilon      float32
	Scale        float32
	NormEpsilon  float32
}

// TranspositionArgs is struct Transposition in expanded_heads.cu.
type TranspositionArgs struct {
	From   Matrix
	To     driver.Address `access:"write"`
	Slices int32
}

// QueryJoiningArgs is struct QueryJoining in expanded_heads.cu.
type QueryJoiningArgs struct {
	Queries        driver.Address `access:"read"`
	Absorbed       driver.Address `access:"read"`
	Joined         driver.Address `access:"write"`
	QueryStride    int32
	AbsorbedStride int32
	JoinedStride   int32
	FirstToken     int32
	Heads          int32
	Nope           int32
	Rope           int32
}

// LatentGatheringArgs is struct LatentGathering in expanded_heads.cu.
type LatentGatheringArgs struct {
	Cache    driver.Address `access:"read"`
	Pages    driver.Address `access:"read"`
	Latents  driver.Address `access:"write"`
	Rotated  driver.Address `access:"write"`
	Count    int32
	RowBytes int32
	FP8      int32
}

// GroupExclusionArgs is struct GroupExclusion in expert_groups.cu.
type GroupExclusionArgs struct {
	Router Router
	Biases driver.Address `access:"write"`
	Groups int32
	Kept   int32
	Best   int32
}

// ProductArgs is struct Product in product.cuh.
type ProductArgs struct {
	Mode          int32
	SegmentCount  int32
	Tokens        int32
	Slots         int32
	Gated         int32
	BlockTiles    int32
	Split         int32
	PartColumns   int32
	Capacity      int32
	Deterministic int32
	FirstBlocks   [MaxSegments]int32
	In            Source
	Groups        driver.Address `access:"read"`
	GatedTiles    driver.Address `access:"write"`
	Order         driver.Address `access:"read"`
	Router        Router
	Experts       driver.Address `access:"write"`
	Weights       driver.Address `access:"write"`
	FirstExtra    int32
	GridBytes     int32
	Ahead         int32
	LaterJobs     int32
	Segments      [MaxSegments]Segment
	Latent        LatentRowsArgs
	Index         IndexRowsArgs
	Sum           PolledSum
	Scatter       Scatter
}

// PartialProductArgs is struct PartialProduct in gemm_few.cu.
type PartialProductArgs struct {
	Product     ProductArgs
	Partials    driver.Address `access:"write"`
	Rows        int32
	PartColumns int32
	Stride      int32
	Finishes    int32
}

// ChainArgs is struct Chain in chain.cuh.
type ChainArgs struct {
	FirstBlocks       [ChainStages]int32
	EndBlocks         [ChainStages]int32
	Jobs              [ChainStages]int32
	MostJobs          int32
	ActivationBytes   int32
	RingBytes         int32
	OverhangBytes     int32
	FlightBytes       int32
	RoutedFlightBytes int32
	Tokens            int32
	SumCount          int32
	MailBytes         int32
	Mail              driver.Address `access:"write"`
	SpentMail         driver.Address `access:"write"`
	Router            Router
	Polling           PollingArgs
	Stages            [ChainStages]ChainStage
}

// MixtureArgs is struct Mixture in mixture.cuh.
type MixtureArgs struct {
	Kinds        [2]ExpertMatrices
	In           driver.Address `access:"read"`
	Scales       driver.Address `access:"read"`
	Experts      driver.Address `access:"read"`
	Weights      driver.Address `access:"read"`
	Sink         Sink
	Sum          PolledSum
	Likely       WeightsLookAhead
	ChosenTurns  int32
	ChosenStep   int32
	Hidden       driver.Address `access:"write"`
	Progress     driver.Address `access:"write"`
	InStride     int32
	HiddenStride int32
	Runs         int32
	Rows         int32
	Tokens       int32
	Slots        int32
	SharedExpert int32
	SharedGroups int32
	Teams        int32
	TeamWorkers  int32
	Ordered      int32
	BlockTiles   int32
	BufferBytes  int32
	FlightBytes  int32
}

// NormalisationArgs is struct Normalisation in hidden.cu.
type NormalisationArgs struct {
	Parts [2]NormalisedPart
	Sink  Sink
	Width int32
	First int32
	End   int32
}

// IndexRowsArgs is struct IndexRows in index_rows.cuh.
type IndexRowsArgs struct {
	Tokens        driver.Address `access:"read"`
	Tables        driver.Address `access:"read"`
	Query         driver.Address `access:"read"`
	Key           driver.Address `access:"read"`
	Weights       driver.Address `access:"read"`
	NormWeight    driver.Address `access:"read"`
	NormBias      driver.Address `access:"read"`
	Cache         driver.Address `access:"write"`
	Queries       driver.Address `access:"write"`
	HeadWeights   driver.Address `access:"write"`
	Rope          Rope
	Stripe        Stripe
	QueryStride   int32
	KeyStride     int32
	WeightsStride int32
	Heads         int32
	PaddedHeads   int32
	TopK          int32
	Jobs          int32
	Epsilon       float32
	Scale         float32
}

// ScoringArgs is struct Scoring in scoring.cuh.
type ScoringArgs struct {
	Tokens      driver.Address `access:"read"`
	Tables      driver.Address `access:"read"`
	Cache       driver.Address `access:"read"`
	Queries     driver.Address `access:"read"`
	HeadWeights driver.Address `access:"read"`
	Scores      driver.Address `access:"write"`
	Stripe      Stripe
	FirstToken  int32
	EndToken    int32
	Stride      int32
	PaddedHeads int32
	TopK        int32
}

// MergeArgs is struct Merge in merge.cu.
type MergeArgs struct {
	Items         driver.Address `access:"read"`
	Partial       driver.Address `access:"write"`
	PartialWeight driver.Address `access:"write"`
	Out           driver.Address `access:"write"`
	Partials      PartialOutbox
	OutStride     int32
	Heads         int32
	ValueSize     int32
	Polled        int32
	Mailed        int32
}

// StripeMergeArgs is struct StripeMerge in merge_stripes.cu.
type StripeMergeArgs struct {
	Inbox             Inbox
	Layout            PartialLayout
	Out               driver.Address `access:"write"`
	Denominators      driver.Address `access:"write"`
	OutStride         int32
	DenominatorStride int32
	Heads             int32
	Degree            int32
	Mailed            int32
}

// HostRequestArgs is struct HostRequest in offload.cu.
type HostRequestArgs struct {
	Mailbox  Mailbox
	In       Source
	Router   Router
	Places   driver.Address `access:"read"`
	Resident int32
}

// HostResultsArgs is struct HostResults in offload.cu.
type HostResultsArgs struct {
	Mailbox Mailbox
	Sink    Sink
	Timeout uint64
}

// PackingArgs is struct Packing in pack.cu.
type PackingArgs struct {
	Matrix    Matrix
	Source    driver.Address `access:"read"`
	FirstTile int32
	RowBytes  int32
	Columns   int32
}

// PageCopyArgs is struct PageCopy in pages.cu.
type PageCopyArgs struct {
	Cache     driver.Address `access:"write"`
	Staging   driver.Address `access:"write"`
	Regions   driver.Address `access:"read"`
	Pages     int32
	PageBytes int32
	Copies    [MaxPageCopies]PagePair
}

// PoolingArgs is struct Pooling in pooled_keys.cu.
type PoolingArgs struct {
	Slots      Slots
	Ring       SlotRegion
	In         driver.Address `access:"read"`
	Gates      driver.Address `access:"read"`
	NormWeight driver.Address `access:"read"`
	NormBias   driver.Address `access:"read"`
	Bias       driver.Address `access:"read"`
	Sink       Sink
	InStride   int32
	GateStride int32
	Ratio      int32
	Epsilon    float32
}

// BlockExpansionArgs is struct BlockExpansion in pooled_keys.cu.
type BlockExpansionArgs struct {
	Tokens driver.Address `access:"read"`
	Tables driver.Address `access:"read"`
	Blocks driver.Address `access:"read"`
	Rows   driver.Address `access:"write"`
	Counts driver.Address `access:"write"`
	Stripe Stripe
	TopK   int32
	Ratio  int32
	Room   int32
}

// RouterProductArgs is struct RouterProduct in router_parts.cu.
type RouterProductArgs struct {
	Matrix      Matrix
	In          Source
	Parts       driver.Address `access:"write"`
	Tokens      int32
	BlockTokens int32
}

// PartedRoutingArgs is struct PartedRouting in router_parts.cu.
type PartedRoutingArgs struct {
	Parts   driver.Address `access:"read"`
	In      Source
	Router  Router
	Logits  driver.Address `access:"write"`
	Experts driver.Address `access:"write"`
	Weights driver.Address `access:"write"`
	Scales  driver.Address `access:"write"`
	Slots   int32
}

// RoutingArgs is struct Routing in routing.cu.
type RoutingArgs struct {
	Router  Router
	Experts driver.Address `access:"write"`
	Weights driver.Address `access:"write"`
	Tokens  int32
	Slots   int32
	In      Source
	Scales  driver.Address `access:"write"`
}

// GroupingArgs is struct Grouping in routing.cu.
type GroupingArgs struct {
	Routing    RoutingArgs
	Order      driver.Address `access:"write"`
	Groups     driver.Address `access:"write"`
	GatedTiles driver.Address `access:"write"`
	Slots      int32
	Run        int32
	MaxGroups  int32
}

// RowSlicesArgs is struct RowSlices in row_slices.cu.
type RowSlicesArgs struct {
	Arrays       [MaxRowArrays]RowArray
	Outbox       Outbox
	Inbox        Inbox
	Pieces       int32
	Rows         int32
	SliceRows    int32
	Rank         int32
	LoneRotation int32
}

// EmbeddingArgs is struct Embedding in rows.cu.
type EmbeddingArgs struct {
	Tokens   driver.Address `access:"read"`
	Sampled  driver.Address `access:"read"`
	Table    driver.Address `access:"read"`
	Sink     Sink
	Type     int32
	RowBytes int32
	Width    int32
	First    int32
	Count    int32
}

// RowCopyArgs is struct RowCopy in rows.cu.
type RowCopyArgs struct {
	Values driver.Address `access:"read"`
	Staged driver.Address `access:"read"`
	Rows   driver.Address `access:"read"`
	Sink   Sink
	Stride int32
	Width  int32
}

// HeadGatingArgs is struct HeadGating in rows.cu.
type HeadGatingArgs struct {
	Attended       driver.Address `access:"read"`
	Queries        driver.Address `access:"read"`
	Sink           Sink
	AttendedStride int32
	QueryStride    int32
	Size           int32
	Width          int32
}

// CombinationArgs is struct Combination in rows.cu.
type CombinationArgs struct {
	Results driver.Address `access:"read"`
	Experts driver.Address `access:"read"`
	Weights driver.Address `access:"read"`
	Sink    Sink
	Stride  int32
	Width   int32
	Slots   int32
	Scatter Scatter
	Sum     PolledSum
}

// ClockArgs is struct Clock in rows.cu.
type ClockArgs struct {
	Time driver.Address `access:"write"`
}

// SamplingArgs is struct Sampling in sample.cu.
type SamplingArgs struct {
	Outputs    driver.Address `access:"read"`
	Logits     driver.Address `access:"read"`
	Adjusted   driver.Address `access:"write"`
	Surveys    driver.Address `access:"write"`
	Sampled    driver.Address `access:"write"`
	Stride     int32
	Vocabulary int32
}

// SelectingArgs is struct Selecting in select.cu.
type SelectingArgs struct {
	Tokens       driver.Address `access:"read"`
	Scores       driver.Address `access:"read"`
	Stripe       Stripe
	Winners      Winners
	ListedScores driver.Address `access:"write"`
	ListedKeys   driver.Address `access:"write"`
	MostParts    int32
	FirstToken   int32
	Stride       int32
}

// HeadProposingArgs is struct HeadProposing in select_polled.cu.
type HeadProposingArgs struct {
	Proposing ProposingArgs
	Heads     HeadMessages
	Tokens    int32
}

// HeadMergingArgs is struct HeadMerging in select_polled.cu.
type HeadMergingArgs struct {
	Merging   MergingArgs
	Proposing ProposingArgs
	Heads     HeadMessages
}

// ProposingArgs is struct Proposing in proposals.cuh.
type ProposingArgs struct {
	Tokens     driver.Address `access:"read"`
	Scores     driver.Address `access:"read"`
	Stripe     Stripe
	Proposals  Proposals
	Outbox     Outbox
	Queries    SendingArgs
	FirstToken int32
	Stride     int32
	TopK       int32
}

// MergingArgs is struct Merging in proposals.cuh.
type MergingArgs struct {
	Tokens    driver.Address `access:"read"`
	Stripe    Stripe
	Proposals Proposals
	Inbox     Inbox
	Outbox    Outbox
	Winners   Winners
	Count     int32
	LoneShare int32
}

// StepStartArgs is struct StepStart in step.cu.
type StepStartArgs struct {
	Pinned      driver.Address `access:"read"`
	Description driver.Address `access:"write"`
	Mail        driver.Address `access:"write"`
	Counter     driver.Address `access:"write"`
	Step        uint32
	Pieces      int32
	MailPieces  int32
}

// StreamsArgs is struct Streams in streams.cu.
type StreamsArgs struct {
	In           driver.Address `access:"read"`
	Branch       driver.Address `access:"read"`
	Logits       driver.Address `access:"read"`
	Sink         Sink
	Gate         Affine
	Mix          Affine
	InStride     int32
	BranchStride int32
	LogitStride  int32
	Streams      int32
	Width        int32
	Iterations   int32
	Epsilon      float32
}

// Matrix is struct Matrix in product.cuh.
type Matrix struct {
	Data       driver.Address `access:"read"`
	Type       int32
	ChunkBytes int32
	Rows       int32
	Chunks     int32
}

// AttentionItem is struct AttentionItem in attention.cuh.
type AttentionItem struct {
	Token       int32
	Tokens      int32
	Head        int32
	Heads       int32
	FirstQuery  int32
	FirstKey    int32
	EndKey      int32
	Selected    int32
	Part        int32
	Parts       int32
	SegmentKeys int32
}

// Token is struct Token in activations.cuh.
type Token struct {
	ID       int32
	Position int32
	Table    int32
	Row      int32
}

// Inbox is struct Inbox in peers.cuh.
type Inbox struct {
	Slots     driver.Address `access:"read"`
	SlotBytes uint64
	Barrier   Barrier
}

// PartialOutbox is struct PartialOutbox in partial_attention.cuh.
type PartialOutbox struct {
	Outbox Outbox
	Layout PartialLayout
}

// Stripe is struct Stripe in stripe.cuh.
type Stripe struct {
	Index      int32
	Degree     int32
	PageRows   int32
	Reciprocal uint32
	RatioLog2  int32
}

// KeysLookAhead is struct KeysLookAhead in look_ahead.cuh.
type KeysLookAhead struct {
	Pace   LookAhead
	Cache  driver.Address `access:"read"`
	Tokens driver.Address `access:"read"`
	Tables driver.Address `access:"read"`
	Stripe Stripe
	Count  int32
}

// Rope is struct Rope in rope.cuh.
type Rope struct {
	Turns     driver.Address `access:"read"`
	Pairs     int32
	HalfSplit int32
	Gain      float32
}

// Heads is struct Heads in cache.cu.
type Heads struct {
	Values  driver.Address `access:"read"`
	Bias    driver.Address `access:"read"`
	Norm    driver.Address `access:"read"`
	Stride  int32
	Step    int32
	Epsilon float32
}

// Barrier is struct Barrier in peers.cuh.
type Barrier struct {
	Signals   [MaxRanks]driver.Address `access:"write"`
	Flags     driver.Address           `access:"write"`
	Watchdog  Watchdog
	FirstRank int32
	Members   int32
	Index     int32
}

// PolledSum is struct PolledSum in peers.cuh.
type PolledSum struct {
	Outbox    Outbox
	State     driver.Address `access:"write"`
	RowBlocks int32
	Slice     int32
}

// Watchdog is struct Watchdog in peers.cuh.
type Watchdog struct {
	State   driver.Address `access:"write"`
	Missing driver.Address `access:"write"`
	Timeout uint64
}

// Sink is struct Sink in activations.cuh.
type Sink struct {
	Values   driver.Address `access:"write"`
	Staged   driver.Address `access:"write"`
	Norm     driver.Address `access:"read"`
	Squares  driver.Address `access:"write"`
	Stride   int32
	Parts    int32
	HeadStep int32
	Add      int32
}

// Outbox is struct Outbox in peers.cuh.
type Outbox struct {
	To      [MaxRanks]driver.Address `access:"write"`
	Members int32
	Own     int32
}

// Slots is struct Slots in slots.cuh.
type Slots struct {
	Runs driver.Address `access:"read"`
	Data driver.Address `access:"write"`
	Size uint64
}

// SlotRegion is struct SlotRegion in slots.cuh.
type SlotRegion struct {
	Offset int32
	Rows   int32
	Width  int32
}

// Convolution is struct Convolution in delta_rule.cuh.
type Convolution struct {
	In      driver.Address `access:"read"`
	Weights driver.Address `access:"read"`
	Stride  int32
}

// Chunk is struct Chunk in delta_rule.cuh.
type Chunk struct {
	Run   int32
	First int32
}

// Router is struct Router in router.cuh.
type Router struct {
	Logits       driver.Address `access:"read"`
	Bias         driver.Address `access:"read"`
	Places       driver.Address `access:"read"`
	SharedLogits driver.Address `access:"read"`
	SharedStride int32
	BiasStride   int32
	Stride       int32
	Experts      int32
	Used         int32
	First        int32
	Held         int32
	Softmax      int32
	Normalise    int32
	Scale        float32
}

// Source is struct Source in activations.cuh.
type Source struct {
	Staged       driver.Address `access:"read"`
	Squares      driver.Address `access:"read"`
	Stride       int32
	Parts        int32
	HeadStep     int32
	Slots        int32
	Epsilon      float32
	InverseWidth float32
}

// Group is struct Group in product.cuh.
type Group struct {
	Expert int32
	First  int32
	Count  int32
}

// Segment is struct Segment in product.cuh.
type Segment struct {
	Matrices   [2]Matrix
	Sink       Sink
	Columns    int32
	Clamp      float32
	Prefetched int32
}

// Scatter is struct Scatter in peers.cuh.
type Scatter struct {
	Outbox  Outbox
	Rows    int32
	Columns int32
}

// ChainStage is struct ChainStage in chain.cuh.
type ChainStage struct {
	Matrices     [2]Matrix
	In           Source
	Sink         Sink
	Mail         StageMail
	Kind         int32
	CopyBlocks   int32
	BlockTiles   int32
	Streams      int32
	Split        int32
	CopyChunks   int32
	Columns      int32
	Polled       int32
	Integers     int32
	StagedBlocks [2]int32
	Sum          int32
	Clamp        float32
}

// ExpertMatrices is struct ExpertMatrices in mixture.cuh.
type ExpertMatrices struct {
	Gate         driver.Address `access:"read"`
	Up           driver.Address `access:"read"`
	Down         driver.Address `access:"read"`
	GateType     int32
	DownType     int32
	GateRunBytes int32
	DownRunBytes int32
	GateTiles    int32
	JobTiles     int32
	Clamp        float32
}

// WeightsLookAhead is struct WeightsLookAhead in look_ahead.cuh.
type WeightsLookAhead struct {
	Pace   LookAhead
	Firsts [2]driver.Address `access:"read"`
	Step   int32
}

// NormalisedPart is struct NormalisedPart in hidden.cu.
type NormalisedPart struct {
	Values  driver.Address `access:"read"`
	Weights driver.Address `access:"read"`
	Rows    driver.Address `access:"read"`
	Stride  int32
	Epsilon float32
}

// MergeItem is struct MergeItem in merge.cu.
type MergeItem struct {
	Token int32
	Part  int32
	Parts int32
}

// PartialLayout is struct PartialLayout in partial_attention.cuh.
type PartialLayout struct {
	MemberHeads int32
	ValueSize   int32
	TokenBytes  int32
	ExponentsAt int32
	Polled      int32
}

// Mailbox is struct Mailbox in offload.cu.
type Mailbox struct {
	Requested driver.Address `access:"write"`
	Done      driver.Address `access:"write"`
	Experts   driver.Address `access:"write"`
	Weights   driver.Address `access:"write"`
	In        driver.Address `access:"write"`
	Out       driver.Address `access:"write"`
	Width     int32
}

// PageRegion is struct PageRegion in pages.cu.
type PageRegion struct {
	Offset int32
	Bytes  int32
}

// PagePair is struct PagePair in pages.cu.
type PagePair struct {
	From int32
	To   int32
}

// RowArray is struct RowArray in row_slices.cu.
type RowArray struct {
	From     driver.Address `access:"read"`
	To       driver.Address `access:"write"`
	RowBytes int32
	Pieces   int32
}

// Output is struct Output in sample.cu.
type Output struct {
	Seed            uint64
	Adjustments     driver.Address `access:"read"`
	Allowed         driver.Address `access:"read"`
	Choice          driver.Address `access:"write"`
	Temperature     float32
	TopP            float32
	MinP            float32
	TopK            int32
	Top             int32
	Score           int32
	AdjustmentCount int32
}

// Survey is struct Survey in sample.cu.
type Survey struct {
	Largest  float32
	ID       int32
	Total    float32
	Likelier int32
}

// Winners is struct Winners in winners.cuh.
type Winners struct {
	Keys   driver.Address `access:"write"`
	Rows   driver.Address `access:"write"`
	Counts driver.Address `access:"write"`
	Tables driver.Address `access:"read"`
	TopK   int32
}

// HeadMessages is struct HeadMessages in select_polled.cu.
type HeadMessages struct {
	Outbox    Outbox
	Slots     driver.Address `access:"write"`
	SlotBytes int32
	Entries   int32
	Cutoffs   int32
	InTurn    int32
}

// Proposals is struct Proposals in proposals.cuh.
type Proposals struct {
	Own    driver.Address `access:"write"`
	Length int32
	Head   int32
	ToAll  int32
}

// Affine is struct Affine in streams.cu.
type Affine struct {
	Bias  driver.Address `access:"read"`
	First int32
	Scale float32
}

// LookAhead is struct LookAhead in look_ahead.cuh.
type LookAhead struct {
	Pieces   int32
	Interval int32
}

// PeerState is struct PeerState in peers.cuh.
type PeerState struct {
	Step   uint32
	Broken int32
	Rounds [PollingWarps]uint32
}

// Run is struct Run in slots.cuh.
type Run struct {
	Token      int32
	Position   int32
	End        int32
	Slot       int32
	Base       int32
	Settled    int32
	Stepped    int32
	FirstChunk int32
}

// StageMail is struct StageMail in chain.cuh.
type StageMail struct {
	Width   int32
	Staged  int32
	Squares int32
	Values  int32
	Scale   int32
	Old     int32
	Routing int32
}

// Adjustment is struct Adjustment in sample.cu.
type Adjustment struct {
	ID         int32
	Repetition float32
	Bias       float32
}

// Choice is struct Choice in sample.cu.
type Choice struct {
	Chosen    Candidate
	Score     float32
	Rank      int32
	NonFinite int32
	Top       [MaxTop]Candidate
}

// Candidate is struct Candidate in sample.cu.
type Candidate struct {
	ID      int32
	Logprob float32
}
