package cuda

import (
	"github.com/lucid/lucid/internal/backend"
	"github.com/lucid/lucid/internal/backend/cuda/kernels"
	"github.com/lucid/lucid/internal/backend/cuda/launch"
)

// lowerPrologue makes the batch the current step, and returns the records that come before its operations: the copies that they await,
// the copy of its description, and any move of offloaded experts.
func (e *executor) lowerPrologue(batch *backend.Batch, f *flight) []launch.Record {
	l := &e.prologue
	l.Reset()
	e.lowerCopies(l, batch)
	e.slots.lowerRestarts(l, batch)
	if f.tops = f.tops[:0]; len(batch.Tokens) > 0 {
		if e.collectives.LowerStep(l); len(batch.Tokens) == 1 {
			e.chainer.lowerStep(l)
		}
		if l.AddCopy(e.description, e.describe(batch, f)); e.offload != nil {
			e.offload.LowerBalancing(l)
		}
	}
	return l.Records
}

// beatsInAStep is how often a long step shows progress. Each takes some microseconds.
const beatsInAStep = 16

// lowerBody returns the records of the current step's operations. One that has no rows to work on has none.
func (e *executor) lowerBody() []launch.Record {
	e.body.Reset()
	e.collectives.BeginBody(e.step.traced)
	first, end := e.stage()
	for op := first; op < end; op++ {
		if op+1 < end {
			e.lower(op+1, e.ops[op+1].early)
		}
		e.lower(op, e.ops[op].lowerings)
		// A graph's few tokens take no time to speak of, unless they wait for experts on the host.
		if (!e.step.replayable || e.offload != nil) && (op+1-first)%kernels.CeilDiv(end-first, beatsInAStep) == 0 {
			e.collectives.LowerBeat(&e.body)
		}
	}
	if e.step.tokenCount == 1 {
		e.body.Records = e.chainer.link(e.body.Records, e.step.traced || e.step.profiled || e.backend.unfused)
	}
	if e.traffic = e.collectives.Traffic(); !e.backend.unfused {
		e.body.Records = e.fuser.fuse(e.body.Records)
	}
	return e.body.Records
}

func (e *executor) lower(op int, lowerings []lowering) {
	l, st := &e.body, &e.step
	if l.Op, st.rows, st.cache = op, e.rowsOf(op), e.cache.of(op); st.rows > 0 {
		for _, lower := range lowerings {
			lower(l, st)
		}
	}
}

// stage returns the indices of the operations that the current step runs.
func (e *executor) stage() (first, end int) {
	if e.step.drafts {
		return e.trunk, len(e.ops)
	}
	return 0, e.trunk
}

func (e *executor) rowsOf(op int) int {
	if e.ops[op].onOutputs {
		return e.step.outputCount
	}
	return e.step.tokenCount
}

// hiddenSaved returns the number of hidden rows that the current step leaves.
func (e *executor) hiddenSaved() (rows int) {
	for i, end := e.stage(); i < end; i++ {
		if e.ops[i].savesHidden {
			rows = e.rowsOf(i)
		}
	}
	return rows
}
