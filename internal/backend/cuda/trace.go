package cuda

import (
	"errors"
	"slices"
	"time"

	"github.com/lucid/lucid/internal/backend"
	"github.com/lucid/lucid/internal/backend/cuda/driver"
	"github.com/lucid/lucid/internal/backend/cuda/launch"
	"github.com/lucid/lucid/internal/program"
)

// runAlone runs one step through runBody, and waits for it.
func (e *executor) runAlone(batch *backend.Batch, runBody func() error) ([]backend.Choice, error) {
	if e.submitted != e.waited {
		return nil, errors.New("a step cannot be traced while another is in flight")
	}
	if err := e.submit(batch, runBody); err != nil {
		return nil, err
	}
	return e.Wait()
}

func (e *executor) Trace(batch *backend.Batch, visit func(op int, taps backend.Taps) error) ([]backend.Choice, error) {
	return e.runAlone(batch, func() error {
		e.step.traced = true
		records := e.lowerBody()
		for i, end := e.stage(); i < end; i++ {
			n := len(records)
			for n > 0 && records[n-1].Op > i { // What the next operation starts early may come first.
				n--
			}
			e.runner.Run(records[:n])
			records = records[n:]
			if e.collectives.Sync(); e.stream.Err != nil {
				return e.failure()
			}
			if err := visit(i, taps{e, &e.ops[i], e.rowsOf(i), batch}); err != nil {
				return err
			}
		}
		return nil
	})
}

// taps implements [backend.Taps] for the operation that has just run.
type taps struct {
	*executor
	op    *compiledOp
	rows  int
	batch *backend.Batch
}

func (t taps) Values(b program.Buffer) []float32 {
	return t.buffers[b].readBack(t.stream, t.op.holds[b], t.rows)
}

func (t taps) Selection(b program.Buffer) [][]int32 {
	s := t.selections[b]
	stripe, keys, counts := t.stripe.Of(s.Ratio), driver.Read[int32](t.stream, s.Keys, t.rows*s.Width), slices.Repeat([]int32{int32(s.Width)}, t.rows)
	if s.Counts != 0 && s.Ratio <= 1 {
		counts = driver.Read[int32](t.stream, s.Counts, t.rows)
	}
	var selection [][]int32
	for _, sequence := range t.batch.Sequences {
		for position := sequence.Position; position < sequence.Position+sequence.Count; position++ {
			token := len(selection)
			own := keys[token*s.Width:][:counts[token]]
			switch {
			case position < s.Positions(): // Until there is a choice to make, attention reads every position and no list is written.
				own = own[:stripe.Count(s.Candidates(position+1))]
				for i := range own {
					own[i] = int32(stripe.Position(i))
				}
			case s.Ratio > 1:
				own = slices.DeleteFunc(own, func(block int32) bool { return !stripe.Has(int(block)) })
			default:
				for i, key := range own {
					own[i] = int32(stripe.Position(int(key)))
				}
			}
			selection = append(selection, slices.Clip(own))
		}
	}
	return selection
}

func (t taps) Routing(b program.Buffer) (experts []int32, weights []float32) {
	r, rows := t.op.routers[b], t.rows
	if rows > 0 {
		var l launch.List
		r.choose(&l, rows, int(r.args.Used))
		t.runner.Run(l.Records)
	}
	return driver.Read[int32](t.stream, r.experts, rows*int(r.args.Used)), driver.Read[float32](t.stream, r.weights, rows*int(r.args.Used))
}

// Profile runs one step as [launch.Runner.Profile] does, and reports the time of each of its operations' kernels.
func (e *executor) Profile(batch *backend.Batch, record func(op int, kernel string, elapsed time.Duration)) error {
	_, err := e.runAlone(batch, func() error {
		e.step.profiled = true
		e.runner.Profile(e.lowerBody(), e.collectives.Barrier, func(r *launch.Record, elapsed time.Duration) { record(r.Op, r.Kernel.String(), elapsed) })
		return nil
	})
	return err
}
