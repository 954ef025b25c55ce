package cuda

import (
	"github.com/lucid/lucid/internal/backend/cuda/driver"
	"github.com/lucid/lucid/internal/backend/cuda/kernels"
	"github.com/lucid/lucid/internal/backend/cuda/launch"
	"github.com/lucid/lucid/internal/program"
)

// A partedRouter is the launches of kernels/router_parts.cu. Before a [mixture] they take the place of the router's product, and choose the
// experts too.
type partedRouter struct {
	product         kernels.RouterProductArgs
	routing         kernels.PartedRoutingArgs
	multiprocessors int
	// mixes says that a step has the mixture. It is nil if the kernels cannot run the router.
	mixes func(st *step) bool
}

// precede prepares the launches for the current operation, if the last one is its router and suits them.
func (r *partedRouter) precede(c *compiler, op *program.Experts, m *moe, x *mixture, mixes func(st *step) bool) {
	route, follows := c.program.Ops[c.index-1].(*program.Route)
	if !follows || route.Out != op.Routing || route.In != op.In || route.Norm != op.Norm || route.Grouped() || op.SharedGate != nil || x.blocks == 0 || c.options.Deterministic {
		return
	}
	matrix, columns := r.product.Matrix, route.Router.Cols
	if !matrix.HasFloats() || matrix.Rows%kernels.TileRows != 0 || columns%kernels.RouterWarpColumns != 0 || r.warps() > kernels.RouterWarps {
		return
	}
	type key struct{ partedExperts int32 }
	r.product.Parts = *shared(c, key{matrix.Rows}, func() *driver.Address {
		return new(driver.Allocate[float32](c.memory, kernels.RouterTokens*kernels.RouterParts*int(matrix.Rows)))
	})
	r.routing = kernels.PartedRoutingArgs{
		Parts: r.product.Parts, In: r.product.In, Router: m.args, Logits: m.args.Logits, Experts: m.experts, Weights: m.weights, Scales: x.args.Scales, Slots: int32(m.slots),
	}
	r.routing.Router.Logits = 0
	r.multiprocessors, r.mixes = c.backend.multiprocessors, mixes
}

func (r *partedRouter) takes(st *step) bool {
	return r.mixes != nil && st.rows <= kernels.RouterTokens && r.mixes(st)
}

// warps returns those of a block of the product.
func (r *partedRouter) warps() int {
	return kernels.CeilDiv(int(r.product.Matrix.Chunks)*kernels.SliceColumns, kernels.RouterParts*kernels.RouterWarpColumns)
}

// lower shares out the tokens too, while there are multiprocessors for that.
func (r *partedRouter) lower(l *launch.List, tokens int) {
	a, groups := &r.product, kernels.CeilDiv(tokens, kernels.GEMVTokens)
	blockGroups := kernels.CeilDiv(groups, max(r.multiprocessors/(kernels.RouterParts*a.Matrix.Tiles()), 1))
	a.Tokens, a.BlockTokens = int32(tokens), int32(blockGroups*kernels.GEMVTokens)
	launch.AddKernel(l, kernels.MultiplyRouterParts, launch.Grid{
		X: kernels.RouterParts, Y: a.Matrix.Tiles(), Z: kernels.CeilDiv(groups, blockGroups),
		Threads: 32 * r.warps(), SharedBytes: driver.SizeOf[float32](r.warps() * int(a.BlockTokens) * kernels.TileRows),
	}, a)
	experts := kernels.RoundUp(int(a.Matrix.Rows), 32)
	launch.AddKernel(l, kernels.RouteFromParts, launch.Grid{X: tokens, Threads: 32 + experts, SharedBytes: driver.SizeOf[float32](2 * experts)}, &r.routing)
}
