package cuda

import (
	"cmp"
	"errors"
	"fmt"

	"github.com/lucid/lucid/internal/device"
)

// An executor is a compiled program with its memory. It implements [device.Executor].
type executor struct {
	backend    *Backend
	stream     *stream
	memory     *arena
	limits     device.Limits
	vocabulary int
	pages      int
	team       team
	offload    *offload // nil if all experts are on the GPU

	ops          []compiledOp
	trunk        int // the operations before the draft stage
	buffers      []*buffer
	placements   []placement
	uploads      []uploaded
	plans        []*attentionPlan
	smallestTopK int  // of the indexers; 0 if there are none
	samples      bool // the program ends with a Sample

	// description is where the kernels read the current step, and sampled where they leave its tokens for the next.
	description, sampled address
	step                 step
	graphs               map[shape]*graph
	flights              [device.MaxInFlight]flight
	submitted, waited    int
	// lastOutputs is the number of tokens in sampled.
	lastOutputs int
	lastStates  int
}

func (e *executor) Pages() int { return e.pages }

func (e *executor) Submit(batch *device.Batch) error {
	if e.submitted-e.waited == device.MaxInFlight {
		return fmt.Errorf("%d steps are in flight already", device.MaxInFlight)
	}
	return e.submit(batch, func() error {
		if !e.step.replayable {
			e.launchAll()
			return nil
		}
		e.stream.replay(e.graph())
		return nil
	})
}

// submit describes the batch to the GPU, and has launch queue its kernels.
func (e *executor) submit(batch *device.Batch, launch func() error) error {
	if err := errors.Join(batch.Check(e.limits, e.pages, e.vocabulary, e.lastOutputs), batch.CheckStates(e.lastStates)); err != nil {
		return err
	}
	e.stream.check(e.backend.enter())
	defer e.backend.leave()
	if e.stream.err != nil {
		return e.failure()
	}
	f := &e.flights[e.submitted%device.MaxInFlight]
	if e.describe(batch, f); e.offload != nil {
		e.offload.begin(e)
	}
	if err := launch(); err != nil {
		return err
	}
	e.stream.record(f.ended)
	e.submitted, e.lastOutputs, e.lastStates = e.submitted+1, cmp.Or(len(f.tops), e.lastOutputs), e.statesLeft()
	return e.failure()
}

func (e *executor) launchAll() {
	for i, end := e.stage(); i < end; i++ {
		e.launch(i)
	}
}

func (e *executor) rowsOf(op int) int {
	if e.ops[op].onOutputs {
		return e.step.outputCount
	}
	return e.step.tokenCount
}

// launch queues an operation's kernels, unless it has no rows to work on.
func (e *executor) launch(index int) {
	op := &e.ops[index]
	e.step.rows = e.rowsOf(index)
	for i := 0; i < len(op.tasks) && e.step.rows > 0; i++ {
		op.tasks[i](e.stream, &e.step)
	}
}

func (e *executor) Wait() ([]device.Choice, error) {
	if e.waited == e.submitted {
		return nil, errors.New("no step is in flight")
	}
	f := &e.flights[e.waited%device.MaxInFlight]
	e.waited++
	e.stream.check(e.backend.enter())
	defer e.backend.leave()
	if e.offload != nil {
		e.offload.host.finishStep(e.stream, f.ended)
	}
	if e.team.await(e.stream, f.ended); e.stream.err != nil {
		return nil, e.failure()
	}
	return f.collect(), nil
}

func (e *executor) failure() error {
	if e.stream.err == nil {
		return nil
	}
	return fmt.Errorf("a step failed on %s (%w): check nvidia-smi and the system log for faults of the GPU, and restart", e.backend.name, e.stream.err)
}

func (e *executor) Close() error {
	if e.stream.handle == 0 {
		return nil
	}
	e.stream.check(e.backend.enter())
	defer e.backend.leave()
	return e.release()
}

// release frees all that the executor holds, and returns its first error.
func (e *executor) release() error {
	d := e.backend.driver
	if e.team.sync(e.stream); e.team.nccl != nil {
		e.team.nccl.stop()
	}
	e.stream.sync()
	for _, graph := range e.graphs {
		e.stream.check(d.destroyInstantiatedGraph.call(graph.handle))
	}
	if e.team.close(e.stream); e.offload != nil {
		e.stream.check(e.offload.close(d))
	}
	for i := range e.flights {
		if e.flights[i].ended != 0 {
			e.stream.check(d.destroyEvent.call(e.flights[i].ended))
		}
	}
	return e.memory.close()
}
