package engine

import (
	"math"
	"slices"
	"time"

	"github.com/lucid/lucid/internal/device"
)

const (
	// inquiryTokens is the most tokens in a traced step. It bounds the pause that other requests see, and the memory of
	// the taps, which are read one at a time.
	inquiryTokens = 16
	// inquiryRest is how many times the length of a traced step the other requests get before the next.
	inquiryRest = 3
)

// suspect takes a sequence whose logits at a position were not finite out of the batch. The caller takes it off its list.
func (sc *scheduler) suspect(s *sequence, position int) {
	s.fault = &NonFiniteError{Position: position}
	if sc.config.Program == nil {
		sc.fail(s, s.fault)
		return
	}
	s.disown()
	s.sound = max(s.sound, s.table.Cached())
	sc.suspects = append(sc.suspects, s)
}

// inquire takes one step towards the cause of the oldest suspect's fault, and fails it once that is known. No step may
// be in flight. The positions since its last finite logits are computed again, a few at a time, and the first few that
// end in bad logits are computed once more to look at each operation.
func (sc *scheduler) inquire() error {
	s, began := sc.suspects[0], time.Now()
	start := s.sound
	end := min(start+min(inquiryTokens, sc.config.Limits.Tokens), s.fault.Position+1)
	look := s.fault.retried || end > s.fault.Position
	choices, err := sc.executor.Trace(&device.Batch{
		Tokens:    s.tokens[start:end],
		Sequences: []device.Sequence{{Position: start, Count: end - start, Pages: s.table.Pages()}},
		Outputs:   []device.Output{{Token: end - start - 1}},
	}, func(index int, taps device.Taps) error {
		if look && s.fault.First == nil {
			op := sc.config.Program.Ops[index]
			if fromEnd, found := firstBadRow(sc.config.Program, op, taps); found {
				s.fault.First, s.fault.FirstPosition = new(op.Where()), end-fromEnd
			}
		}
		return nil
	})
	if err != nil {
		return err
	}
	sc.nextInquiry = time.Now().Add(inquiryRest * time.Since(began))
	if !look && !choices[0].NonFinite {
		s.sound = end
		return nil
	}
	if s.fault.retried = true; look {
		sc.suspects = slices.Delete(sc.suspects, 0, 1)
		sc.fail(s, s.fault)
	}
	return nil
}

// firstBadRow finds a row in which an operation has written a non-finite value. Rows are counted back from the last,
// which is 1, since only that is left after [device.KeepOutputs].
func firstBadRow(program *device.Program, op device.Op, taps device.Taps) (fromEnd int, found bool) {
	search := func(values []float32, width int) {
		if i := slices.IndexFunc(values, func(x float32) bool { return !(math.Abs(float64(x)) <= math.MaxFloat32) }); i >= 0 {
			fromEnd, found = max(fromEnd, len(values)/width-i/width), true
		}
	}
	if route, ok := op.(*device.Route); ok {
		_, weights := taps.Routing()
		search(weights, route.Used)
	}
	ports := device.PortsOf(op)
	for _, buffer := range slices.Concat(ports.Out, ports.Added) {
		search(taps.Values(buffer), program.Widths[buffer])
	}
	return fromEnd, found
}
