package program

import (
	"fmt"
	"slices"
)

// A splitter builds a [Share]. Operations call its methods with the whole program's buffers.
type splitter struct {
	*Share
	whole  *Program
	ranks  int
	degree int // of the cache's split
	flow   *flow
	// cuts holds this rank's columns of the values that are cut by head.
	cuts    map[value]Cut
	buffers map[bufferKey]Buffer
	// tables holds this rank's tokens of the embedding and of the head, which a draft stage uses again.
	tables map[*Matrix]*Matrix
	index  int // of the operation being cut
	err    error
}

// A bufferKey names a rank's buffer. Layers whose cuts differ need different widths for one of the whole program's.
type bufferKey struct {
	whole   Buffer
	width   int
	purpose string // of a buffer that only ranks have
}

// A headDealer is an operation that is cut by head. The projections on either side follow its choice, so it makes that
// before any operation is split. One that does not stand between projections of its own chooses nothing, and is replicated.
type headDealer interface{ dealHeads(*splitter) }

func newSplitter(whole *Program, rank, ranks int) *splitter {
	return &splitter{
		Share: &Share{
			Rank: rank, Program: &Program{Vocabulary: whole.Vocabulary, Rank: rank, Ranks: ranks},
			places: map[value]Place{}, parts: map[int]Buffer{}, denominators: map[int]Buffer{},
		},
		whole: whole, ranks: ranks, degree: min(max(whole.CacheDegree, 1), ranks), flow: newFlow(whole), cuts: map[value]Cut{}, buffers: map[bufferKey]Buffer{},
		tables: map[*Matrix]*Matrix{},
	}
}

func (s *splitter) run() {
	for i, op := range s.whole.Ops {
		if dealer, ok := op.(headDealer); ok && s.ranks > 1 {
			s.index = i
			dealer.dealHeads(s)
		}
	}
	for i, op := range s.whole.Ops {
		if s.index = i; s.ranks == 1 {
			s.add(op.Clone())
		} else {
			op.Clone().split(s)
		}
	}
}

// refuse is for the operations that only a rank's program has.
func (s *splitter) refuse(op Op) {
	s.err = fmt.Errorf("operation %d is a %T, which cannot be cut for ranks", s.index, op)
}

// soleReader returns the one operation that reads an output of the current one, or nil.
func (s *splitter) soleReader(output Buffer) Op {
	if readers := s.flow.readers[value{s.index, output}]; len(readers) == 1 {
		return s.whole.Ops[readers[0]]
	}
	return nil
}

// outputMatrix returns the matrix of the [ProjectAdd] that alone reads a result, or nil.
func (s *splitter) outputMatrix(result Buffer) *Matrix {
	if add, ok := s.soleReader(result).(*ProjectAdd); ok && add.In == result {
		return add.Matrix
	}
	return nil
}

// projected reports whether each of the inputs is made by a [Project] for this operation alone.
func (s *splitter) projected(inputs ...Buffer) bool {
	return !slices.ContainsFunc(inputs, func(buffer Buffer) bool {
		v, found := s.flow.source[value{s.index, buffer}]
		_, projected := s.whole.Ops[v.op].(*Project)
		return !found || !projected || len(s.flow.readers[v]) != 1
	})
}

func (s *splitter) isLogits(output Buffer) bool {
	return slices.ContainsFunc(s.flow.readers[value{s.index, output}], func(reader int) bool {
		_, samples := s.whole.Ops[reader].(*Sample)
		return samples
	})
}

func (s *splitter) cutInput(b Buffer, columns Span)  { s.cutInputTo(b, Cut{First: columns}) }
func (s *splitter) cutOutput(b Buffer, columns Span) { s.cutOutputTo(b, Cut{First: columns}) }

func (s *splitter) cutInputTo(b Buffer, columns Cut) {
	s.cuts[s.flow.source[value{s.index, b}]] = columns
}
func (s *splitter) cutOutputTo(b Buffer, columns Cut) { s.cuts[value{s.index, b}] = columns }

// inputCut returns this rank's columns of a buffer that the operation reads, and whether it is cut at all.
func (s *splitter) inputCut(b Buffer) (Cut, bool) {
	source, found := s.flow.source[value{s.index, b}]
	columns, isCut := s.cuts[source]
	return columns, found && isCut
}

// outputCut is inputCut for a buffer that it writes.
func (s *splitter) outputCut(b Buffer) (Cut, bool) {
	columns, isCut := s.cuts[value{s.index, b}]
	return columns, isCut
}

// stripe returns this rank's positions.
func (s *splitter) stripe() Stripe {
	if s.degree == 1 {
		return Stripe{}
	}
	return Stripe{Index: s.Rank % s.degree, Degree: s.degree}
}

// splitAttention describes this rank's group, given each rank's number of heads. It is nil if the cache is not split.
func (s *splitter) splitAttention(out Buffer, heads func(rank int) int) *SplitAttention {
	if s.degree == 1 {
		return nil
	}
	a := &SplitAttention{Stripe: s.stripe(), Denominators: out}
	for member := range s.degree {
		a.Heads = append(a.Heads, heads(s.Rank-a.Index+member))
	}
	return a
}

// addAttention is add for an operation that may have a [SplitAttention], whose denominators only ranks have.
func (s *splitter) addAttention(op Op, split *SplitAttention) {
	if split == nil || split.Idle() {
		s.add(op)
		return
	}
	denominators := s.private("denominators", split.Denominators, split.Heads[split.Index]*s.degree)
	s.add(op)
	split.Denominators, s.denominators[s.index] = denominators, denominators
}

// tokens returns a rank's part of a vocabulary of at least as many tokens as there are ranks.
func (s *splitter) tokens(vocabulary, rank int) Span {
	if vocabulary < cutUnit*s.ranks {
		return Deal(vocabulary, 1, rank, s.ranks)
	}
	return Deal(vocabulary, cutUnit, rank, s.ranks)
}

func (s *splitter) table(whole *Matrix) *Matrix {
	if s.tables[whole] == nil {
		s.tables[whole] = cutRows(whole, s.tokens(whole.Rows, s.Rank))
	}
	return s.tables[whole]
}

// summed adds an operation that narrow cuts down to this rank's share, and the sum of all ranks' results. result and
// overwrite point to the operation's fields.
func (s *splitter) summed(op Op, result *Buffer, overwrite *bool, share Span, narrow func()) {
	width := s.whole.Width(*result)
	sum := &Sum{
		Site: after(op, "sum"), Residual: s.bindWhole(*result), Part: s.private("part", *result, width),
		Idle: share.Len() == 0, Overwrite: *overwrite,
	}
	if !sum.Idle {
		narrow()
		s.add(op)
		*result, *overwrite, s.parts[s.index] = sum.Part, true, sum.Part
	}
	s.append(sum)
}

// after names an operation that a rank has after its share of op.
func after(op Op, suffix string) Site {
	site := op.Where()
	site.Name += "_" + suffix
	return site
}

// add turns an operation's buffers into the rank's, and appends it.
func (s *splitter) add(op Op) {
	for _, port := range op.Ports() {
		columns, isCut := s.outputCut(*port.Buffer)
		if port.Access != Write {
			columns, isCut = s.inputCut(*port.Buffer)
		}
		if !isCut {
			columns = Cut{First: Span{0, s.whole.Width(*port.Buffer)}}
		}
		*port.Buffer = s.bind(*port.Buffer, columns)
	}
	s.append(op)
}

// append adds an operation whose buffers are the rank's already.
func (s *splitter) append(op Op) {
	s.Program.Add(op)
	s.Origins = append(s.Origins, s.index)
}

// bind returns the rank's buffer for some columns of one of the whole program's, and notes it for traces.
func (s *splitter) bind(whole Buffer, columns Cut) Buffer {
	own := s.private("", whole, columns.Len())
	s.places[value{s.index, whole}] = Place{own, columns}
	return own
}

func (s *splitter) bindWhole(whole Buffer) Buffer {
	return s.bind(whole, Cut{First: Span{0, s.whole.Width(whole)}})
}

// private returns a buffer of the rank's that is of the same kind as whole.
func (s *splitter) private(purpose string, whole Buffer, width int) Buffer {
	key := bufferKey{whole, width, purpose}
	if _, made := s.buffers[key]; !made {
		row := s.whole.Buffers[whole]
		row.Width = width
		s.buffers[key] = s.Program.newBuffer(row)
	}
	return s.buffers[key]
}
