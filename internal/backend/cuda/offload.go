package cuda

import (
	"slices"

	"github.com/lucid/lucid/internal/backend/cpu"
	"github.com/lucid/lucid/internal/backend/cuda/kernels"
	"github.com/lucid/lucid/internal/backend/cuda/launch"
	"github.com/lucid/lucid/internal/backend/cuda/offload"
	"github.com/lucid/lucid/internal/backend/cuda/packing"
	"github.com/lucid/lucid/internal/program"
)

func (c *compiler) offloadedExperts(op *program.Experts) {
	r, width := c.routerOf(op), c.program.Width(op.Residual)
	if c.offload == nil {
		c.offload = c.newOffload(int(r.args.Used), int(r.args.Experts), width)
	}
	o := c.offload
	if int(r.args.Used) != o.Used || width != o.Width || c.program.Width(op.In) != width || width%4 != 0 {
		c.refuse("its experts cannot stay in RAM unless all layers have one width, a multiple of 4, and use as many")
		return
	}
	layer := o.AddLayer(op, int(r.args.Experts), c.residentShare)

	// The input may be the residual's staged form, so only the last kernel may stage.
	in := c.input(c.buffer(op.In), op.Norm)
	adding := c.write(c.buffer(op.Residual), forms{values: true})
	starting := adding
	adding.sink.Add, starting.sink.Add = 1, kernels.Flag(!op.Overwrite)
	resident := c.newMoE(r, in, layer.FirstPlaces(layer.Resident), op.Shared, starting)
	resident.hold(layer.Places, 0, layer.Resident)
	streamed := c.newMoE(r, in, layer.FirstPlaces(0), nil, adding)
	layer.ResidentStacks, layer.StreamedStacks = resident.routed(), streamed.routed()
	c.placements = slices.DeleteFunc(c.placements, func(p packing.Placement) bool { return p.From.Stack == 0 })

	result := c.residual(op.Residual, false).sink
	c.add(func(l *launch.List, st *step) {
		onHost := o.OnHost(st.rows)
		if onHost {
			o.LowerRequest(l, layer, in, r.args, st.rows)
		}
		resident.lower(l, st.rows)
		for first := layer.Resident; !onHost && first < len(layer.Order); {
			count := o.LowerStreaming(l, layer, first)
			streamed.hold(layer.Places, first, count)
			streamed.lower(l, st.rows)
			first += count
		}
		o.LowerResults(l, result, st.rows)
	})
}

func (c *compiler) newOffload(used, experts, width int) *offload.Experts {
	// With fewer tokens for each expert than this, the CPU is done before the bus could have carried the weights.
	const tokensThatRepayStreaming = 6
	config := offload.Config{Used: used, Width: width, HostRows: c.limits.Tokens, Frozen: c.options.Deterministic, StreamBytes: c.backend.streamBytes}
	if !config.Frozen {
		config.HostRows = min(config.HostRows, max(maxGraphTokens, tokensThatRepayStreaming*experts/used))
	}
	return offload.New(config, c.memory)
}

func (c *compiler) startOffload(progress func(done int64)) {
	c.offload.Start(c.runner, offload.Host{
		CPU: cpu.Options{Threads: c.options.Offload.Threads, Ranks: c.collectives.InThisProcess()},
		Log: c.backend.log, Progress: progress, PinRefusal: c.backend.pinRefusal,
	})
}
