package grammar

import (
	"slices"
	"strings"
)

// A frameSet keeps its first frames in a list, since most have only those.
type frameSet struct {
	few  []frame
	more map[frame]bool
}

// add reports whether the frame is new.
func (s *frameSet) add(f frame) bool {
	const few = 16
	switch {
	case slices.Contains(s.few, f) || s.more[f]:
		return false
	case len(s.few) < few:
		s.few = append(s.few, f)
	case s.more == nil:
		s.more = map[frame]bool{f: true}
	default:
		s.more[f] = true
	}
	return true
}

// settle follows the pending frames until each waits for input or is finished, and returns the state that they make.
func (m *machine) settle() state {
	m.waiting = m.waiting[:0]
	m.visited = frameSet{few: m.visited.few[:0]}
	for len(m.pending) > 0 && m.work.spend(2) {
		f := m.pending[len(m.pending)-1]
		m.pending = m.pending[:len(m.pending)-1]
		if f.rule == finished || m.rules[f.rule].kind <= otherTokens {
			m.waiting = append(m.waiting, f)
		} else if m.visited.add(f) {
			m.expand(f)
		}
	}
	m.pending = m.pending[:0]
	return m.stateOf(m.union(m.waiting))
}

// enter starts a rule, if it can be finished.
func (m *machine) enter(rule int32, rest stackSet) {
	if r := &m.rules[rule]; r.kind == sequence && len(r.parts) == 0 {
		m.resume(rest)
	} else if r.viable {
		m.pending = append(m.pending, frame{rule: rule, rest: rest})
	}
}

// resume goes on with what follows a rule that is done.
func (m *machine) resume(rest stackSet) {
	if m.work.spend(len(m.sets[rest]) / 2) {
		m.pending = append(m.pending, m.sets[rest]...)
	}
}

// expand replaces a frame that reads no input with those that can follow it.
func (m *machine) expand(f frame) {
	r := &m.rules[f.rule]
	switch r.kind {
	case sequence:
		if int(f.at) == len(r.parts) {
			m.resume(f.rest)
		} else if int(f.at) == len(r.parts)-1 {
			m.enter(r.parts[f.at], f.rest)
		} else {
			m.enter(r.parts[f.at], m.single(frame{f.rule, f.at + 1, 0, f.rest}))
		}
	case alternatives:
		m.work.spend(len(r.parts) / 4)
		for _, part := range r.parts {
			m.enter(part, f.rest)
		}
	case repetition:
		if int(f.count) >= r.min {
			m.resume(f.rest)
		}
		if int(f.count) < r.max {
			m.enter(r.parts[0], m.single(frame{f.rule, 0, r.next(f.count), f.rest}))
		}
	case characters:
		if r.automaton.final[f.at] && int(f.count) >= r.min {
			m.resume(f.rest)
		}
		count := r.next(f.count)
		m.work.spend(len(r.automaton.edges[f.at]))
		for _, e := range r.automaton.edges[f.at] {
			if r.canFinish(e.to, count) {
				m.enter(r.parts[e.label], m.single(frame{f.rule, e.to, count, f.rest}))
			}
		}
	case members:
		m.expandMembers(f, r)
	case literal, branch, token, otherTokens:
	}
}

// expandMembers keeps in a frame's count twice the number of members, plus one if a separator is due.
func (m *machine) expandMembers(f frame, r *rule) {
	seen, count, separatorDue := m.memberSets[f.at], f.count/2, f.count%2 == 1
	missing := 0
	m.work.spend(len(r.roles) / 4)
	for i, role := range r.roles {
		if role == required && !hasMember(seen, i) {
			missing++
		}
	}
	if (separatorDue || f.count == 0) && missing == 0 && int(count) >= r.min {
		m.resume(f.rest)
	}
	for i, role := range r.roles {
		if hasMember(seen, i) || !m.rules[r.parts[i]].viable || role != required && int(count)+missing >= r.max {
			continue
		}
		if separatorDue {
			m.enter(r.parts[len(r.roles)], m.single(frame{f.rule, f.at, 2 * count, f.rest}))
			return
		}
		after := f.at
		if role != repeated {
			after = m.memberSet(withMember(seen, i))
		}
		m.enter(r.parts[i], m.single(frame{f.rule, after, 2*max(r.next(count), 1) + 1, f.rest}))
	}
}

func hasMember(set string, i int) bool { return i/8 < len(set) && set[i/8]>>(i%8)&1 != 0 }

func withMember(set string, i int) string {
	bits := []byte(set + strings.Repeat("\x00", max(i/8+1-len(set), 0)))
	bits[i/8] |= 1 << (i % 8)
	return string(bits)
}

// memberSet numbers a set of members, which has a bit for each.
func (m *machine) memberSet(set string) int32 {
	number, ok := m.memberNumbers[set]
	if !ok {
		number = int32(len(m.memberSets))
		m.memberSets, m.memberNumbers[set] = append(m.memberSets, set), number
		m.grow(64 + len(set))
	}
	return number
}
