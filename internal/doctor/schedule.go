package doctor

import (
	"github.com/lucid/lucid/internal/device"
)

// A step is a batch for the check of operations. Its outputs are the rows that are judged.
type step struct {
	name  string
	batch device.Batch
	spots []spot // of each token
	after *step  // for a draft, the step whose states it recalls
}

// batches returns what must be run to run the step again.
func (s *step) batches() []*device.Batch {
	if s.after == nil {
		return []*device.Batch{&s.batch}
	}
	return append(s.after.batches(), &s.batch)
}

// A spot is a position of one of the two sequences that the steps continue.
type spot struct{ sequence, position int }

// A schedule takes the executor through each shape of step for which a back end may have kernels of its own.
//
// Filling a context past the indexer's top-k would take minutes on some hardware. So the last steps jump ahead, with a
// page table that lists the first sequence's full pages again and again: the kernels then score, select from and
// attend to thousands of positions, all of whose contents are known.
type schedule struct {
	steps []*step
	// far is the position jumped to, and order the page of the first sequence that stands at each page before it.
	far   int
	order []int32

	// drafted is the program, if each step is followed by its draft.
	drafted *device.Program

	text       []int32
	rows       int
	made       int // outputs
	vocabulary int
	limits     device.Limits
	length     [2]int
	pages      [2][]int32
}

// source returns the position whose cached rows the token at a spot finds at position s.
func (s *schedule) source(from spot, position int) int {
	if s.far == 0 || from.position < s.far || position >= s.far {
		return position
	}
	return int(s.order[position/device.PageSize])*device.PageSize + position%device.PageSize
}

// newSchedule plans as much as the executor has room for. effort says how long a prompt is and how many rows are judged.
func newSchedule(program *device.Program, limits device.Limits, pages int, text []int32, effort effort) *schedule {
	const others = 9 // tokens of the first sequence besides its prompt
	s := &schedule{vocabulary: program.Vocabulary, text: text, rows: min(effort.rows, limits.Outputs), limits: limits}
	if effort.thorough && program.Trunk() < len(program.Ops) {
		s.drafted = program
	}
	room := min(limits.Context, pages*device.PageSize)
	prompt := min(effort.prompt, room-others, limits.Tokens)
	used := device.PagesFor(max(prompt, 0) + others)
	// The table runs backwards, so that a kernel which takes pages for consecutive is found out.
	for page := range min(used, pages) {
		s.pages[0] = append(s.pages[0], int32(min(used, pages)-1-page))
	}
	lastPage := int32(pages - 1) // whose offset is the first to overflow
	s.add("the first token", 1, 0)
	if prompt < 1 {
		return s
	}
	s.add("prefill", prompt, 0)
	s.add("decode", 1, 0)
	if effort.thorough {
		s.add("a short prefill", 5, 0)
		if limits.Sequences > 1 && pages > used {
			s.pages[1] = []int32{lastPage}
			s.add("decode beside a prefill", 1, min(11, limits.Context-1))
			s.add("a batched decode", 1, 1)
		}
	}
	if pages > used {
		s.jump(program, lastPage, effort.thorough)
	}
	if s.drafted != nil {
		s.chain()
	}
	return s
}

// add continues the two sequences by the given numbers of tokens.
func (s *schedule) add(name string, counts ...int) {
	next := &step{name: name}
	for sequence, count := range counts {
		if count == 0 {
			continue
		}
		start := s.length[sequence]
		next.batch.Sequences = append(next.batch.Sequences, device.Sequence{Position: start, Count: count, Pages: s.pages[sequence]})
		for position := start; position < start+count; position++ {
			// The second sequence opens as the first does, and then reads the text from elsewhere.
			at := (position + sequence*min(position, 1)*len(s.text)/2) % len(s.text)
			next.batch.Tokens, next.spots = append(next.batch.Tokens, s.text[at]), append(next.spots, spot{sequence, position})
		}
		s.length[sequence] += count
	}
	for _, token := range spread(len(next.spots), s.rows) {
		output := s.nextOutput()
		output.Token, output.Scored, output.Score = token, true, next.batch.Tokens[0]
		next.batch.Outputs = append(next.batch.Outputs, output)
	}
	if s.steps = append(s.steps, next); s.drafted != nil {
		s.addDraft("the draft after "+name, *next, next)
	}
}

// nextOutput goes through the ways of choosing a token, each set so that ignoring it would change the choice.
func (s *schedule) nextOutput() device.Output {
	const hot = 4
	s.made++
	output, seed, id := device.Output{Top: 1}, uint64(s.made), s.text[s.made%len(s.text)]
	switch s.made % 6 {
	case 1:
		output.Sampling = device.Sampling{Temperature: 0.8, TopP: 0.95, Seed: seed}
	case 2:
		output.Sampling, output.Top = device.Sampling{Temperature: hot, TopK: 2, Seed: seed}, min(5, s.vocabulary)
	case 3:
		output.Adjustments = []device.Adjustment{{ID: id, Repetition: 1.5, Bias: 100}}
	case 4:
		output.Allowed = make([]uint32, (s.vocabulary+31)/32)
		output.Allowed[id/32] = 1 << (id % 32)
	case 5:
		output.Sampling = device.Sampling{Temperature: hot, MinP: 0.9, Seed: seed}
	}
	return output
}

// addDraft adds a step like the one given, which recalls another's states, and in another order than they were stored.
func (s *schedule) addDraft(name string, draft step, after *step) {
	stage, held, height := s.drafted.Ops[:s.drafted.Trunk()], 0, len(after.spots)
	if after.batch.Drafts() {
		stage = s.drafted.Ops[len(stage):]
	}
	for _, op := range stage {
		switch op.(type) {
		case *device.KeepOutputs:
			height = len(after.batch.Outputs)
		case *device.Remember:
			held = height
		}
	}
	if held == 0 {
		return
	}
	draft.name, draft.after, draft.batch.States = name, after, nil
	for i := range draft.spots {
		draft.batch.States = append(draft.batch.States, int32((i+1)%held))
	}
	s.steps = append(s.steps, &draft)
}

// chain adds a draft that goes on from the last one's own state, if there is room for it.
func (s *schedule) chain() {
	position, last := s.length[0], s.steps[len(s.steps)-1]
	if position < min(s.limits.Context, len(s.pages[0])*device.PageSize) && last.batch.Drafts() {
		s.addDraft("a second draft", step{spots: []spot{{0, position}}, batch: device.Batch{
			Tokens: s.text[:1], Sequences: []device.Sequence{{Position: position, Count: 1, Pages: s.pages[0]}}, Outputs: []device.Output{{}},
		}}, last)
	}
}

// last returns the name of the last step of the trunk.
func (s *schedule) last() (name string) {
	for _, step := range s.steps {
		if step.after == nil {
			name = step.name
		}
	}
	return name
}

// jump adds the steps far into the context, which write to the given page.
func (s *schedule) jump(program *device.Program, page int32, thorough bool) {
	const tokens, farthest = 20, 8192
	far, topK, nearest := 0, 0, 512
	if thorough {
		nearest = 4096 // where RoPE's slower pairs have turned too
	}
	for _, op := range program.Ops {
		switch op := op.(type) {
		case *device.LatentAttention:
			far = nearest
		case *device.GroupedAttention: // whose reference reads a copy of each repeated row
			far = nearest / 2
		case *device.Select:
			topK = op.TopK
		}
	}
	far = min(device.PagesFor(max(far, min(2*topK, farthest))), (s.limits.Context-tokens-1)/device.PageSize) * device.PageSize
	full := s.length[0] / device.PageSize
	if full == 0 || far <= s.length[0] {
		return
	}
	var table []int32
	for i := range far / device.PageSize {
		s.order = append(s.order, int32((i+i/3)%full))
		table = append(table, s.pages[0][s.order[i]])
	}
	s.far, s.length[0], s.pages[0] = far, far, append(table, page)
	where := " in a long context"
	if topK > 0 && far > topK {
		where = " past top-k"
	}
	if thorough {
		s.add("prefill"+where, tokens, 0)
	}
	s.add("decode"+where, 1, 0)
}

// spread returns at most limit of the numbers below n, evenly spread, with the last and, if it can, the first.
func spread(n, limit int) []int {
	picked := make([]int, min(n, limit))
	for i := range picked {
		picked[i] = n - 1 - (len(picked)-1-i)*(n-1)/max(len(picked)-1, 1)
	}
	return picked
}
