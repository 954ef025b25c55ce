package grammar

import (
	"errors"
	"fmt"
	"math"
	"slices"
)

const (
	// maxMachine is the size in bytes past which a matcher forgets the states behind it.
	maxMachine = 8 << 20
	// keptMasks is the number of recent masks that a matcher keeps.
	keptMasks = 16
	// MaxRewind is how many tokens behind the furthest one [Matcher.Rewind] can reach.
	MaxRewind = 32
)

// A Matcher follows one output through a grammar. One goroutine at a time may use it. After [ErrTooComplex] it gives
// nothing else, until it is rewound.
type Matcher struct {
	grammar *Grammar
	machine *machine // nil until first needed
	limit   int      // of the machine's size
	path    []state
	recent  []keptMask // the latest first
	forced  int32

	position
	behind []position // before each of the last tokens, the latest last
}

// A position is all that a token changes.
type position struct {
	state    state
	forcing  bool
	patience int // tokens left before the forced one is the only one allowed
}

type keptMask struct {
	state state
	mask  []uint32
}

// NewMatcher returns a matcher at the start of an output.
func (g *Grammar) NewMatcher() *Matcher { return &Matcher{grammar: g, limit: maxMachine} }

// Force gives a token a deadline, as a thinking budget does to the one that ends thinking. If it is not among the
// next n tokens, it is the only one allowed as soon as the grammar allows it.
func (m *Matcher) Force(id int32, n int) { m.forcing, m.forced, m.patience = true, id, n }

// begin readies the machine for one more job.
func (m *Matcher) begin() error {
	switch old := m.machine; {
	case old == nil:
		m.machine, m.path = newMachine(m.grammar), make([]state, m.grammar.vocabulary.longest+1)
		if start := m.machine.start(); m.machine.work >= 0 {
			m.state = start
		}
	case old.work < 0:
	case old.size > m.limit:
		m.renew()
	default:
		old.work = allowance
	}
	return m.machine.work.err()
}

// renew moves to a machine that has only the states that the matcher is in, or can go back to.
func (m *Matcher) renew() {
	old, copied := m.machine, map[stackSet]stackSet{}
	m.machine, m.recent = newMachine(m.grammar), nil
	m.machine.work = math.MaxInt // The old one's size bounds this.
	carry := func(p *position) { p.state = m.machine.stateOf(m.machine.adopt(old, old.states[p.state].set, copied)) }
	carry(&m.position)
	for i := range m.behind {
		carry(&m.behind[i])
	}
	m.machine.work, m.limit = allowance, max(m.limit, 2*m.machine.size)
}

// Advance moves past a token. One that the grammar does not allow is an error, and changes nothing. Nor does a stop token
// change anything.
func (m *Matcher) Advance(id int32) error {
	if err := m.begin(); err != nil {
		return err
	}
	v, next := m.grammar.vocabulary, dead
	switch {
	case id < 0 || int(id) >= len(v.texts):
	case v.texts[id] != "":
		next = m.state
		for i := 0; i < len(v.texts[id]) && next != dead; i++ {
			next = m.machine.move(next, v.texts[id][i])
		}
	case slices.Contains(v.added, id):
		next = m.machine.moveByToken(m.state, id)
	case slices.Contains(v.stops, id) && m.machine.mayEnd(m.state):
		next = m.state
	}
	if err := m.machine.work.err(); err != nil {
		return err
	}
	if next == dead {
		return fmt.Errorf("the grammar does not allow token %d here", id)
	}
	if len(m.behind) == MaxRewind {
		m.behind = slices.Delete(m.behind, 0, 1)
	}
	m.behind = append(m.behind, m.position)
	m.position = position{next, m.forcing && id != m.forced, m.patience - 1}
	return nil
}

// Rewind takes back the last n tokens that [Matcher.Advance] accepted, as when drafts prove wrong. The masks made on the
// way stay cached, and an [ErrTooComplex] met there is forgotten.
func (m *Matcher) Rewind(n int) error {
	if n < 0 || n > len(m.behind) {
		return fmt.Errorf("the grammar cannot take back %d tokens, only %d", n, len(m.behind))
	}
	if kept := len(m.behind) - n; n > 0 {
		m.position, m.behind = m.behind[kept], m.behind[:kept]
	}
	if m.state != unknown && m.machine.work < 0 {
		m.renew()
	}
	return nil
}

// Mask sets bit id%32 of word id/32 for each token that may come next, and clears the others. Unless it returns an
// error, at least one is set. The stop tokens are among them if the output may end here.
func (m *Matcher) Mask(mask []uint32) error {
	if words := m.grammar.vocabulary.Words(); len(mask) != words {
		return fmt.Errorf("the mask has %d words, and the grammar's vocabulary needs %d", len(mask), words)
	}
	if err := m.begin(); err != nil {
		return err
	}
	v := m.grammar.vocabulary
	base, slack := m.machine.uncounted(m.state)
	cut := slices.IndexFunc(v.cuts, func(c lengthCut) bool { return c.length <= slack })
	if cut < 0 {
		base = m.state
	}
	m.recall(base, mask)
	if base != m.state && slack < v.longest {
		for i, long := range v.cuts[cut].mask {
			mask[i] &^= long
		}
		v.cuts[cut].trie.mark(m.machine, m.state, m.path, mask)
	}
	if err := m.machine.work.err(); err != nil {
		return err
	}
	if !slices.ContainsFunc(mask, func(word uint32) bool { return word != 0 }) {
		return errors.New("the model has no token that can continue or end the constrained output: check that its file names a stop token")
	}
	if word := int(uint32(m.forced) >> 5); m.forcing && m.patience <= 0 && word < len(mask) && mask[word]>>(m.forced&31)&1 != 0 {
		clear(mask)
		allow(mask, m.forced)
	}
	return nil
}

// recall is compute, by way of the recent masks.
func (m *Matcher) recall(s state, mask []uint32) {
	i := slices.IndexFunc(m.recent, func(k keptMask) bool { return k.state == s })
	if i >= 0 {
		copy(mask, m.recent[i].mask)
	} else {
		m.compute(s, mask)
		if len(m.recent) < keptMasks {
			m.recent = append(m.recent, keptMask{})
		}
		i = len(m.recent) - 1
		m.recent[i] = keptMask{s, append(m.recent[i].mask[:0], mask...)}
	}
	kept := m.recent[i]
	copy(m.recent[1:], m.recent[:i])
	m.recent[0] = kept
}

// compute fills the mask of a state.
func (m *Matcher) compute(s state, mask []uint32) {
	v, machine := m.grammar.vocabulary, m.machine
	if n, ok := machine.plainRun(s, v.plainForms); ok {
		copy(mask, v.plain[n])
		v.irregular.mark(machine, s, m.path, mask)
	} else {
		clear(mask)
		v.all.mark(machine, s, m.path, mask)
	}
	for _, f := range machine.tops(s) {
		switch {
		case f.rule == finished:
			for _, id := range v.stops {
				allow(mask, id)
			}
		case machine.rules[f.rule].kind == token || machine.rules[f.rule].kind == otherTokens:
			machine.work.spend(len(v.added) / 16)
			for i := 0; i < len(v.added) && machine.work >= 0; i++ {
				if machine.rules[f.rule].takes(v.added[i]) {
					allow(mask, v.added[i])
				}
			}
		}
	}
}
