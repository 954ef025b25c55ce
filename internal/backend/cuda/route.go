package cuda

import (
	"fmt"
	"unsafe"

	"github.com/lucid/lucid/internal/backend/cuda/driver"
	"github.com/lucid/lucid/internal/backend/cuda/kernels"
	"github.com/lucid/lucid/internal/backend/cuda/launch"
	"github.com/lucid/lucid/internal/backend/cuda/packing"
	"github.com/lucid/lucid/internal/program"
	"github.com/lucid/lucid/internal/weights/quant"
)

// A router is a compiled [program.Route]. That operation launches only the product that gives the logits, which stand for
// its routing buffer: the experts' kernels choose from them, which for few tokens spares a launch.
type router struct {
	args kernels.Router
	*routingScratch
	// gatedFor is the operation whose gate on the shared expert is in args, if any.
	gatedFor *program.Experts
	parted   *partedRouter
}

// routingScratch is private to a [program.Experts] while it runs. It has an entry for each slot of each token:
// one for each routed expert, then one for the shared.
type routingScratch struct {
	experts, weights, order, groups, gatedTiles driver.Address
}

func (c *compiler) route(op *program.Route) {
	experts := op.Router.Rows
	if experts > kernels.MaxExperts || op.Used >= kernels.MostSlots {
		c.refuse("it chooses %d of %d experts, and the most is %d of %d", op.Used, experts, kernels.MostSlots-1, kernels.MaxExperts)
	}
	logits := c.write(c.scratchBuffer(fmt.Sprint("logits of routing ", op.Out), experts, 1), forms{values: true})
	bias := op.Bias
	if bias == nil {
		bias = make([]float32, experts)
	}
	type key struct{ experts, used int }
	r := &router{
		args: kernels.Router{
			Logits: logits.sink.Values, Bias: c.vector(bias), Stride: logits.sink.Stride, Experts: int32(experts), Used: int32(op.Used), Held: int32(experts),
			Softmax: kernels.Flag(op.Gating == program.Softmax), Normalise: kernels.Flag(op.Normalise), Scale: op.Scale,
		},
		routingScratch: shared(c, key{experts, op.Used}, func() *routingScratch {
			slots := c.scratchRows() * (op.Used + 1)
			groups := maxGroups(slots, experts, kernels.GEMVTokens)
			return &routingScratch{
				experts: driver.Allocate[int32](c.memory, slots), weights: driver.Allocate[float32](c.memory, slots), order: driver.Allocate[int32](c.memory, slots),
				groups: driver.Allocate[kernels.Group](c.memory, groups), gatedTiles: driver.Allocate[int32](c.memory, groups),
			}
		}),
	}
	terms := []term{{matrix: op.Router, to: logits}}
	// The gate of the shared expert is one more row, which would cost a launch of its own.
	if next, ok := c.program.Ops[min(c.index+1, len(c.program.Ops)-1)].(*program.Experts); ok && next.SharedGate != nil && next.In == op.In && next.Norm == op.Norm {
		terms = append(terms, c.gateSharedExpert(r, next))
	}
	in := c.input(c.buffer(op.In), op.Norm)
	r.parted = &partedRouter{product: kernels.RouterProductArgs{In: in, Matrix: c.place(op.Router, false, !packing.IsCommon(op.Router.Type))}}
	c.addUnless(r.parted.takes, func() { c.multiplyReplicated(in, terms, nil) })
	c.add(func(l *launch.List, st *step) {
		if r.parted.takes(st) {
			r.parted.lower(l, st.rows)
		}
	})
	c.routers[op.Out] = r
	if op.Grouped() {
		c.excludeGroups(op, &r.args)
	}
}

// gateSharedExpert has a router weigh the shared expert, by the logits of the term that it returns.
func (c *compiler) gateSharedExpert(r *router, op *program.Experts) term {
	logits := c.write(c.scratchBuffer("logits of the shared expert", 1, 1), forms{values: true})
	r.args.SharedLogits, r.args.SharedStride, r.gatedFor = logits.sink.Values, logits.sink.Stride, op
	row := &program.Matrix{
		Name: fmt.Sprint("the shared expert's gate in layer ", op.Layer), Type: quant.F32, Cols: len(op.SharedGate), Rows: 1, Stack: 1,
		Data: unsafe.Slice((*byte)(unsafe.Pointer(&op.SharedGate[0])), driver.SizeOf[float32](len(op.SharedGate))),
	}
	return term{matrix: row, to: logits}
}

// routerOf returns the router of some experts, with their gate on the shared one.
func (c *compiler) routerOf(op *program.Experts) *router {
	r := new(*c.routers[op.Routing])
	if r.gatedFor != op {
		if r.args.SharedLogits = 0; op.SharedGate != nil {
			c.multiply(c.input(c.buffer(op.In), op.Norm), c.gateSharedExpert(r, op))
		}
	}
	return r
}

// excludeGroups has the router read a bias for each token, which rules out the experts of its worse groups.
func (c *compiler) excludeGroups(op *program.Route, router *kernels.Router) {
	const mostGroups = 32
	if err := op.CheckGroups(); err != nil {
		c.refuse("%v", err)
	} else if op.Groups > mostGroups {
		c.refuse("it has %d groups of experts, and the most is %d", op.Groups, mostGroups)
	}
	type key struct {
		routing program.Buffer
		experts int
	}
	biases := *shared(c, key{op.Out, op.Router.Rows}, func() *driver.Address { return new(driver.Allocate[float32](c.memory, c.scratchRows()*op.Router.Rows)) })
	args := &kernels.GroupExclusionArgs{Router: *router, Biases: biases, Groups: int32(op.Groups), Kept: int32(op.GroupsKept), Best: int32(op.GroupBest)}
	router.Bias, router.BiasStride = biases, router.Experts
	c.add(func(l *launch.List, st *step) {
		launch.AddKernel(l, kernels.ExcludeGroups, launch.Grid{X: st.rows, Threads: 32}, args)
	})
}

// maxGroups bounds the number of groups of at most run slots, however the slots choose among the routed experts and
// the shared one.
func maxGroups(slots, experts, run int) int { return min(slots, (slots+(experts+1)*(run-1))/run) }

func (r *router) routing(tokens, slots int) kernels.RoutingArgs {
	return kernels.RoutingArgs{Router: r.args, Experts: r.experts, Weights: r.weights, Tokens: int32(tokens), Slots: int32(slots)}
}

// choose writes each token's experts and weights to the scratch.
func (r *router) choose(l *launch.List, tokens, slots int) {
	launch.AddKernel(l, kernels.Route, launch.Grid{X: kernels.CeilDiv(tokens, 4), Threads: 128}, new(r.routing(tokens, slots)))
}
