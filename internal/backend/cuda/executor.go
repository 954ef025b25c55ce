package cuda

import (
	"cmp"
	"errors"
	"fmt"

	"github.com/lucid/lucid/internal/backend"
	"github.com/lucid/lucid/internal/backend/cuda/collective"
	"github.com/lucid/lucid/internal/backend/cuda/driver"
	"github.com/lucid/lucid/internal/backend/cuda/launch"
	"github.com/lucid/lucid/internal/backend/cuda/offload"
	"github.com/lucid/lucid/internal/backend/cuda/packing"
	"github.com/lucid/lucid/internal/program"
)

// An executor is a compiled program with its memory. It implements [backend.Executor].
type executor struct {
	backend     *Backend
	runner      *launch.Runner
	stream      *driver.Stream // the runner's
	memory      *driver.Arena
	limits      backend.Limits
	vocabulary  int
	cache       cache
	slots       slots
	copier      copier
	chainer     chainer
	fuser       fuser
	stripe      program.Stripe // of the cache
	collectives *collective.Communicator
	offload     *offload.Experts // nil if all experts are on the GPU

	ops        []compiledOp
	trunk      int // the operations before the draft stage
	buffers    []*buffer
	selections map[program.Buffer]*selection
	placements []packing.Placement
	uploads    []uploaded
	plans      []*attentionPlan
	denseUpTo  int  // the most positions of which no indexer leaves any out; 0 if there is none
	slicesRows bool // all ranks have agreed on a [slicing]
	expands    bool // a step may have an [expandedRun]
	samples    bool // the program ends with a Sample

	// description is where the kernels read the current step, and sampled where they leave its tokens for the next.
	description, sampled driver.Address
	descriptionBytes     int
	step                 step
	// prologue and body are the current step's records. Only the body can be a graph, and it is lowered only if there is none.
	prologue, body    launch.List
	graphs            map[shape]*graph
	flights           [backend.MaxInFlight]flight
	submitted, waited int
	// lastOutputs is the number of tokens in sampled, and lastHidden that of the saved hidden rows.
	lastOutputs, lastHidden int
	traffic                 backend.Traffic // of the latest step
}

func (e *executor) Pools() backend.Pools { return e.cache.pools }

// Traffic implements [backend.TrafficCounter].
func (e *executor) Traffic() backend.Traffic { return e.traffic }

// Beats implements parallel.Beater.
func (e *executor) Beats() uint64 { return e.collectives.Beats() }

// enter and leave surround the use of the GPU.
func (e *executor) enter() { e.stream.Check(e.stream.Context.Enter()) }
func (e *executor) leave() { e.stream.Context.Leave() }

func (e *executor) Submit(batch *backend.Batch) error {
	if e.submitted-e.waited == backend.MaxInFlight {
		return fmt.Errorf("%d steps are in flight already", backend.MaxInFlight)
	}
	return e.submit(batch, func() error {
		if e.step.replayable {
			e.runner.Replay(e.graph())
		} else {
			e.runner.Run(e.lowerBody())
		}
		return nil
	})
}

// submit queues a batch's prologue, and has runBody queue the rest if it has tokens.
func (e *executor) submit(batch *backend.Batch, runBody func() error) error {
	if err := errors.Join(batch.Check(e.limits, e.Pools(), e.vocabulary, e.lastOutputs), batch.CheckHidden(e.lastHidden)); err != nil {
		return err
	}
	if err := e.slots.table.Enter(batch); err != nil {
		return err
	}
	defer e.leave()
	if e.enter(); e.stream.Err != nil {
		return e.failure()
	}
	e.reachHostPools(batch.Copies)
	f := &e.flights[e.submitted%backend.MaxInFlight]
	e.runner.Run(e.lowerPrologue(batch, f))
	if e.copier.fork(e.stream); len(batch.Tokens) > 0 {
		if err := runBody(); err != nil {
			return err
		}
		e.lastOutputs, e.lastHidden = cmp.Or(len(f.tops), e.lastOutputs), e.hiddenSaved()
	}
	if e.copier.join(e.stream); e.offload != nil {
		e.offload.EndStep()
	}
	e.stream.RecordEvent(f.ended)
	e.submitted++
	return e.failure()
}

func (e *executor) Wait() ([]backend.Choice, error) {
	if e.waited == e.submitted {
		return nil, errors.New("no step is in flight")
	}
	f := &e.flights[e.waited%backend.MaxInFlight]
	e.waited++
	defer e.leave()
	if e.enter(); e.offload != nil {
		e.offload.AwaitStep(f.ended)
	}
	if e.collectives.Await(f.ended); e.stream.Err != nil {
		return nil, e.failure()
	}
	return f.collect(), nil
}

func (e *executor) failure() error {
	if e.stream.Err == nil {
		return nil
	}
	return fmt.Errorf("a step failed on %s (%w): check nvidia-smi and the system log for faults of the GPU, and restart", e.backend.name, e.stream.Err)
}

func (e *executor) Close() error {
	if e.stream.Handle == 0 {
		return nil
	}
	defer e.leave()
	e.enter()
	return e.release()
}

// release frees all that the executor holds, and returns its first error.
func (e *executor) release() error {
	e.collectives.Drain()
	e.copier.release(e.stream)
	defer e.chainer.release()
	for _, g := range e.graphs {
		e.runner.Destroy(g.Graph)
	}
	if e.collectives.Close(); e.offload != nil {
		e.stream.Check(e.offload.Close())
	}
	return e.memory.Close()
}
