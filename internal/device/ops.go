package device

import "fmt"

// Embed sets Out to each token's row of Table. The table holds the tokens from First on, and any other gives zeros.
type Embed struct {
	Site
	Table *Matrix
	First int
	Out   Buffer
}

// Project multiplies one input, normalised if Norm is set, by several matrices. Each keeps its own type and its
// own output.
type Project struct {
	Site
	In          Buffer
	Norm        *Norm
	Projections []Projection
}

// A Projection is one product of a [Project]: Out = Matrix * input.
type Projection struct {
	Matrix *Matrix
	Out    Buffer
}

// ProjectAdd adds Matrix * In to Residual.
type ProjectAdd struct {
	Site
	In       Buffer
	Matrix   *Matrix
	Residual Buffer
	// Overwrite puts the result in Residual in place of adding it. A rank does so with its part of a [Sum].
	Overwrite bool
}

// Select is the DSA indexer. It caches each token's key, and selects for each token the min(TopK, position+1)
// positions up to its own with the highest score, ties going to the lower position:
//
//	score(t, s) = (Dim * Heads)^-0.5 * sum over heads j of Weights[t][j] * relu(query[t][j] . key[s])
//
// key is KeyNorm of Key. Rope acts on the first values of the key and of each head of the query. The selection
// holds until the next Select, so layers that share an indexer simply have none of their own.
type Select struct {
	Site
	Query      Buffer // Heads * Dim
	Key        Buffer // Dim
	Weights    Buffer // Heads
	KeyNorm    *LayerNorm
	Rope       *Rope
	Heads, Dim int
	TopK       int
}

// LatentAttention is multi-head latent attention. It caches each token's row [c ; rope(kr)], where KV is [c' ; kr]
// and c is LatentNorm of c', and attends to the positions up to the token's own. A head's query is [qn ; qr]:
//
//	score(s) = Scale * ((KeyUp[head] * qn) . c[s] + rope(qr) . rope(kr)[s])
//	Out[head] = ValueUp[head] * sum over s of softmax(score)(s) * c[s]
type LatentAttention struct {
	Site
	Query      Buffer // heads * (nope + rope)
	KV         Buffer // latent + rope
	LatentNorm *Norm
	Rope       *Rope
	KeyUp      *Matrix // Cols nope, Rows latent, Stack heads
	ValueUp    *Matrix // Cols latent, Rows value, Stack heads
	Scale      float32
	// Sparse restricts attention to the positions of the latest [Select].
	Sparse bool
	Out    Buffer // heads * value
}

// GroupedAttention is causal grouped-query attention. It caches each token's rotated key and its value. Rope acts
// on the first values of each head, and query head h reads key head h / (Heads/KVHeads). Biases are added first, then
// each head is normalised, then rotated.
type GroupedAttention struct {
	Site
	Query                         Buffer    // Heads * Dim
	Key, Value                    Buffer    // KVHeads * Dim
	QueryBias, KeyBias, ValueBias []float32 // as wide as their buffers; nil for none
	QueryNorm, KeyNorm            *Norm     // Dim wide; nil for none
	Rope                          *Rope
	Heads, KVHeads, Dim           int
	Scale                         float32
	Out                           Buffer // Heads * Dim
}

// A GatedMLP computes Down * (silu(Gate * x) * (Up * x)). For routed experts each matrix is a stack.
type GatedMLP struct {
	Gate, Up, Down *Matrix
}

// FeedForward adds MLP(Norm(In)) to Residual. In and Residual may be one buffer.
type FeedForward struct {
	Site
	In        Buffer
	Norm      *Norm
	MLP       GatedMLP
	Residual  Buffer
	Overwrite bool // as in [ProjectAdd]
}

// Gating turns a router's logits into scores.
type Gating int

// The gating functions, numbered as in GGUF.
const (
	Softmax Gating = 1
	Sigmoid Gating = 2
)

// Route chooses Used experts for each token, for the [Experts] that follows. With s = Gating(Router * Norm(In)),
// it takes the experts with the highest s + Bias, ties going to the lower index. Their weights are s, divided by
// their sum + 1e-20 if Normalise is set, times Scale.
type Route struct {
	Site
	In        Buffer
	Norm      *Norm
	Router    *Matrix
	Bias      []float32 // nil for none
	Gating    Gating
	Used      int
	Normalise bool
	Scale     float32
	// With Groups above 1, only the experts of the best GroupsKept of that many equal runs of experts can be chosen. A
	// group scores the sum of its GroupBest (1 or 2) highest s + Bias, and ties go to the lower group.
	Groups, GroupsKept, GroupBest int
}

// Grouped reports whether some groups of experts are excluded.
func (r *Route) Grouped() bool { return r.Groups > 1 && r.GroupsKept != r.Groups }

// CheckGroups reports why the groups make no sense.
func (r *Route) CheckGroups() error {
	if !r.Grouped() {
		return nil
	}
	size := r.Router.Rows / r.Groups
	if size*r.Groups != r.Router.Rows || r.GroupsKept > r.Groups || r.GroupsKept*size < r.Used || r.GroupBest < 1 || r.GroupBest > min(2, size) {
		return fmt.Errorf("%d of %d experts cannot be chosen from %d of %d groups that are ranked by their best %d",
			r.Used, r.Router.Rows, r.GroupsKept, r.Groups, r.GroupBest)
	}
	return nil
}

// Experts adds to Residual the weighted sum of the routed experts that the preceding [Route] chose, plus Shared if
// it is set, all applied to Norm(In). In and Residual may be one buffer.
type Experts struct {
	Site
	In       Buffer
	Norm     *Norm
	Routed   GatedMLP
	Shared   *GatedMLP
	Residual Buffer
	// First is the expert that Routed's stacks start with. Chosen experts outside the stacks, which are another
	// rank's, add nothing. The stacks are never empty.
	First     int
	Overwrite bool // as in [ProjectAdd]
}

// KeepOutputs copies the rows of In that belong to the batch's outputs to Out, a different buffer. Later
// operations run on those rows alone, or not at all if there are none, so they cannot be attention or selection.
// A model puts it after its last attention, which spares a prompt the last feed-forward layer and the head.
type KeepOutputs struct {
	Site
	In, Out Buffer
}

// Sample answers each of the batch's outputs from its row of Logits. It is a stage's last operation, and comes
// after [KeepOutputs]. A program without it returns no choices.
type Sample struct {
	Site
	Logits Buffer
}
