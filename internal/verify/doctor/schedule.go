package doctor

import (
	"github.com/lucid/lucid/internal/backend"
	"github.com/lucid/lucid/internal/program"
	"github.com/lucid/lucid/internal/verify/reference"
)

// A step is a batch for the check of operations. Its outputs are the rows that are judged.
type step struct {
	name  string
	batch backend.Batch
	after *step // for a draft, the step whose hidden rows it loads
}

// batches returns what must be run to run the step again.
func (s *step) batches() []*backend.Batch {
	if s.after == nil {
		return []*backend.Batch{&s.batch}
	}
	return append(s.after.batches(), &s.batch)
}

// A schedule takes the executor through each shape of step for which a back end may have kernels of its own.
//
// Filling a context past the indexer's top-k would take minutes on some hardware. So the last steps jump ahead, with a
// page table that lists the first sequence's full pages again and again: the kernels then score, select from and
// attend to thousands of positions, all of whose contents are known. A recurrent state restarts there.
type schedule struct {
	steps []*step
	// drafted is the program, if each step is followed by its draft.
	drafted *program.Program

	text       []int32
	rows       int
	made       int // outputs
	vocabulary int
	limits     backend.Limits
	length     [2]int
	pages      [2][]int32
	restart    bool // the first sequence has jumped ahead
}

// newSchedule plans as much as the executor has room for. scope says how long a prompt is and how many rows are judged.
func newSchedule(prog *program.Program, limits backend.Limits, pages int, text []int32, scope scope) *schedule {
	const others = 9 // tokens of the first sequence besides its prompt
	s := &schedule{vocabulary: prog.Vocabulary, text: text, rows: min(scope.Rows, limits.Outputs), limits: limits}
	if scope.thorough && prog.Trunk() < len(prog.Ops) {
		s.drafted = prog
	}
	room := min(limits.Context, pages*program.PageSize)
	prompt := min(scope.prompt, room-others, limits.Tokens)
	used := program.PagesFor(max(prompt, 0) + others)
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
	if scope.thorough {
		s.add("a short prefill", 5, 0)
		if prog.HasSlots() && limits.Rollback > 0 {
			s.reject(min(limits.Rollback, 3))
		}
		if limits.Sequences > 1 && pages > used {
			s.pages[1] = []int32{lastPage}
			s.add("decode beside a prefill", 1, min(11, limits.Context-1))
			s.add("a batched decode", 1, 1)
		}
	}
	if pages > used {
		s.jump(prog, lastPage, scope)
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
		run := backend.NewRun(sequence, start, count, s.pages[sequence])
		run.Restart, s.restart = s.restart, false
		next.batch.Sequences = append(next.batch.Sequences, run)
		for position := start; position < start+count; position++ {
			// The second sequence opens as the first does, and then reads the text from elsewhere.
			at := (position + sequence*min(position, 1)*len(s.text)/2) % len(s.text)
			next.batch.Tokens = append(next.batch.Tokens, s.text[at])
		}
		s.length[sequence] += count
	}
	for _, token := range reference.Spread(len(next.batch.Tokens), s.rows) {
		output := s.nextOutput()
		output.Token, output.Scored, output.Score = token, true, next.batch.Tokens[0]
		next.batch.Outputs = append(next.batch.Outputs, output)
	}
	if s.steps = append(s.steps, next); s.drafted != nil {
		s.addDraft("the draft after "+name, *next, next)
	}
}

// reject leaves the last step's last tokens unsettled, takes some of them back, and decodes, for which a slot replays the rest.
func (s *schedule) reject(drafts int) {
	s.lastOfTrunk().batch.Sequences[0].Settled -= drafts
	s.length[0] -= max(drafts-1, 1)
	s.add("decode after rejected drafts", 1, 0)
}

// nextOutput goes through the kinds of sampling, each set so that ignoring it would change the choice.
func (s *schedule) nextOutput() backend.Output {
	const hot = 4
	s.made++
	output, seed, id := backend.Output{Top: 1}, uint64(s.made), s.text[s.made%len(s.text)]
	switch s.made % 6 {
	case 1:
		output.Sampling = backend.Sampling{Temperature: 0.8, TopP: 0.95, Seed: seed}
	case 2:
		output.Sampling, output.Top = backend.Sampling{Temperature: hot, TopK: 2, Seed: seed}, min(5, s.vocabulary)
	case 3:
		output.Adjustments = []backend.Adjustment{{ID: id, Repetition: 1.5, Bias: 100}}
	case 4:
		output.Allowed = make([]uint32, (s.vocabulary+31)/32)
		output.Allowed[id/32] = 1 << (id % 32)
	case 5:
		output.Sampling = backend.Sampling{Temperature: hot, MinP: 0.9, Seed: seed}
	}
	return output
}

// addDraft adds a step like the one given, which loads another's hidden rows, and in another order than they were stored.
func (s *schedule) addDraft(name string, draft step, after *step) {
	stage, held := s.drafted.Stage(after.batch.Drafts()), 0
	for i := stage.First; i < stage.End; i++ {
		if !referenceTraits(s.drafted.Ops[i]).SavesHidden {
			continue
		}
		if held = len(after.batch.Tokens); i > stage.Keep {
			held = len(after.batch.Outputs)
		}
	}
	if held == 0 {
		return
	}
	draft.name, draft.after, draft.batch.Hidden = name, after, nil
	for i := range draft.batch.Tokens {
		draft.batch.Hidden = append(draft.batch.Hidden, int32((i+1)%held))
	}
	s.steps = append(s.steps, &draft)
}

// chain adds a draft that goes on from the last one's own hidden row, if there is room for it.
func (s *schedule) chain() {
	position, last := s.length[0], s.steps[len(s.steps)-1]
	if position < min(s.limits.Context, len(s.pages[0])*program.PageSize) && last.batch.Drafts() {
		s.addDraft("a second draft", step{batch: backend.Batch{
			Tokens: s.text[:1], Sequences: []backend.Sequence{backend.NewRun(0, position, 1, s.pages[0])}, Outputs: []backend.Output{{}},
		}}, last)
	}
}

func (s *schedule) lastOfTrunk() (last *step) {
	for _, step := range s.steps {
		if step.after == nil {
			last = step
		}
	}
	return last
}

// jump adds the steps far into the context, which write to the given page.
func (s *schedule) jump(prog *program.Program, page int32, scope scope) {
	const tokens, farthest = 20, 8192
	far, topK := 512, topKOf(prog)
	if scope.thorough {
		far = 4096 // where RoPE's slower pairs have turned too
	}
	// A GPU attends another way in a long prompt, unless an indexer bounds its keys.
	asLong, added := scope.onGPU && topK == 0, tokens+1
	if asLong {
		added += tokens
	}
	far = min(program.PagesFor(max(far, min(2*topK, farthest))), (s.limits.Context-added)/program.PageSize) * program.PageSize
	full := s.length[0] / program.PageSize
	if full == 0 || far <= s.length[0] {
		return
	}
	var table []int32
	for i := range far / program.PageSize {
		table = append(table, s.pages[0][(i+i/3)%full])
	}
	s.length[0], s.pages[0], s.restart = far, append(table, page), true
	where := " in a long context"
	if topK > 0 && far > topK {
		where = " past top-k"
	}
	if scope.thorough {
		s.add("prefill"+where, tokens, 0)
	}
	if asLong {
		s.add("prefill as in a long prompt", tokens, 0)
		s.lastOfTrunk().batch.Sequences[0].AsLong = true
	}
	s.add("decode"+where, 1, 0)
}

// topKOf returns how many positions the program's indexer selects, or 0 if it has none.
func topKOf(prog *program.Program) int {
	for _, op := range prog.Ops {
		for _, port := range op.Ports() {
			if port.Kind == program.Selection {
				return prog.Buffers[*port.Buffer].Positions()
			}
		}
	}
	return 0
}

// referenceTraits returns none for an operation that has no reference, which the checker fails.
func referenceTraits(op program.Op) reference.Traits {
	if own := reference.Of(op); own != nil {
		return own.Traits()
	}
	return reference.Traits{}
}
