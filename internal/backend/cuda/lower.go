package cuda

import (
	"slices"
	"unsafe"

	"github.com/lucid/lucid/internal/backend"
	"github.com/lucid/lucid/internal/backend/cuda/driver"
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
		if e.lowerStart(l, e.describe(batch, f)); e.offload != nil {
			e.offload.LowerBalancing(l)
		}
	}
	return l.Records
}

// lowerStart adds the copy of the description, with what else the step's first kernel may read before it waits.
func (e *executor) lowerStart(l *launch.List, description []byte) {
	const pieceBytes, threads = 16, 256
	args := kernels.StepStartArgs{
		Pinned: driver.Address(uintptr(unsafe.Pointer(&description[0]))), Description: e.description, Mail: e.chainer.mail,
		Pieces: int32(len(description) / pieceBytes), MailPieces: int32(e.chainer.firstMailBytes(e.step.tokenCount) / pieceBytes),
	}
	args.Counter, args.Step = e.collectives.NextStep()
	launch.AddKernel(l, kernels.StartStep, launch.Grid{X: kernels.CeilDiv(int(max(args.Pieces, args.MailPieces)), threads), Threads: threads}, &args).NoPDL = true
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
	byOp := e.step.traced || e.step.profiled || e.backend.unfused
	e.body.Records = e.chainer.link(e.body.Records, e.step.tokenCount, byOp)
	if e.traffic = e.collectives.Traffic(); !e.backend.unfused {
		e.body.Records = e.fuser.fuse(e.body.Records, byOp)
	}
	if first := slices.IndexFunc(e.body.Records, func(r launch.Record) bool { return r.Kind == launch.Kernel && !r.OnCopyStream }); first >= 0 {
		e.body.Records[first].NoPDL = true // It reads the description at once.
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
