// Package reference is the judge of the fast paths: a second, slow forward pass in scalar code with float64 sums,
// expanded heads, and no cache or fusion. It shares only file reading and block decoding with them, and is itself
// tested against transformers.
//
// [Forward] runs a whole model from its checkpoint. The other functions are the operations of package device that
// compute with weights. They read an operation's weights and settings and ignore its buffers: the inputs come as
// arguments, and the result is the branch alone, before any residual is added. They trust the shapes given to them.
package reference

import (
	"cmp"
	"math"
	"slices"

	"github.com/lucid/lucid/internal/device"
	"github.com/lucid/lucid/internal/quant"
)

// Rows holds one row of activations for each token. For attention and selection these are the tokens of one
// sequence from position 0; the other operations treat each row alone.
type Rows = [][]float32

// Embed returns each token's row of the table.
func Embed(op *device.Embed, tokens []int32) Rows {
	out := make(Rows, len(tokens))
	for t, id := range tokens {
		out[t] = make([]float32, op.Table.Cols)
		quant.Decode(op.Table.Type, out[t], op.Table.Row(0, int(id)))
	}
	return out
}

// Project returns the output of each of the operation's projections, in order.
func Project(op *device.Project, in Rows) []Rows {
	x := normalised(op.Norm, in)
	out := make([]Rows, len(op.Projections))
	for i, projection := range op.Projections {
		out[i] = narrow(apply(projection.Matrix, 0, x))
	}
	return out
}

// ProjectAdd returns what the operation adds to the residual.
func ProjectAdd(op *device.ProjectAdd, in Rows) Rows {
	return narrow(apply(op.Matrix, 0, normalised(nil, in)))
}

// FeedForward returns what the operation adds to the residual.
func FeedForward(op *device.FeedForward, in Rows) Rows {
	return narrow(gatedMLP(&op.MLP, 0, normalised(op.Norm, in)))
}

// A Routing is one row's choice of experts. [Experts] reads only Experts and Weights.
type Routing struct {
	Experts []int32   // best first
	Weights []float32 // of those experts
	// Scores holds what every expert was ranked by: its gate plus its bias. It tells a near-tie from a fault.
	Scores []float64
	// Gates holds every expert's gate, without the bias.
	Gates []float64
}

// Route returns each row's experts.
func Route(op *device.Route, in Rows) []Routing {
	out := make([]Routing, len(in))
	for t, gates := range apply(op.Router, 0, normalised(op.Norm, in)) {
		if op.Gating == device.Softmax {
			softmax(gates)
		} else {
			for e, logit := range gates {
				gates[e] = sigmoid(logit)
			}
		}
		scores := slices.Clone(gates)
		for e, bias := range op.Bias {
			scores[e] += float64(bias)
		}
		experts := Contests(op, scores, 0)[0].Winners
		out[t] = Routing{Experts: experts, Weights: Weigh(op, gates, experts), Scores: scores, Gates: gates}
	}
	return out
}

// A Contest is a choice of experts, given a choice of groups.
type Contest struct {
	Scores  []float64 // minus infinity outside the groups
	Winners []int32
}

// Contests returns the contest that a row's scores lead to. It is followed by those in which a kept group gives way
// to one that scores less by under slack.
func Contests(op *device.Route, scores []float64, slack float64) []Contest {
	if !op.Grouped() {
		return []Contest{{scores, best(scores, op.Used)}}
	}
	size, totals := len(scores)/op.Groups, make([]float64, op.Groups)
	for group := range totals {
		for _, e := range best(scores[group*size:][:size], op.GroupBest) {
			totals[group] += scores[group*size+int(e)]
		}
	}
	among := func(groups []int32) Contest {
		masked := slices.Repeat([]float64{math.Inf(-1)}, len(scores))
		for _, group := range groups {
			copy(masked[int(group)*size:], scores[int(group)*size:][:size])
		}
		return Contest{masked, best(masked, op.Used)}
	}
	order := best(totals, op.Groups)
	kept := order[:op.GroupsKept]
	contests := []Contest{among(kept)}
	for i, group := range kept {
		for _, rival := range order[op.GroupsKept:] {
			if totals[group]-totals[rival] < slack {
				contests = append(contests, among(slices.Replace(slices.Clone(kept), i, i+1, rival)))
			}
		}
	}
	return contests
}

// Remember returns the states that the operation stores.
func Remember(op *device.Remember, in Rows) Rows { return narrow(normalised(op.Norm, in)) }

// Recall returns the operation's output, given each token's own state.
func Recall(op *device.Recall, embedding, states Rows) Rows {
	out := narrow(normalised(op.EmbeddingNorm, embedding))
	for t, state := range narrow(normalised(op.StateNorm, states)) {
		out[t] = slices.Concat(out[t], state)
	}
	return out
}

// Weigh returns the weights that [Route] would give the experts, had it chosen them from these gates.
func Weigh(op *device.Route, gates []float64, experts []int32) []float32 {
	scale := float64(op.Scale)
	if op.Normalise {
		sum := 1e-20
		for _, e := range experts {
			sum += gates[e]
		}
		scale /= sum
	}
	weights := make([]float32, len(experts))
	for i, e := range experts {
		weights[i] = float32(gates[e] * scale)
	}
	return weights
}

// Experts returns what the operation adds to the residual, given each row's routing.
func Experts(op *device.Experts, in Rows, routing []Routing) Rows {
	x := normalised(op.Norm, in)
	sum := zeros(len(x), op.Routed.Down.Rows)
	if op.Shared != nil {
		sum = gatedMLP(op.Shared, 0, x)
	}
	for expert := range op.Routed.Gate.Stack {
		var inputs, outputs [][]float64
		var weights []float64
		for t, row := range routing {
			if i := slices.Index(row.Experts, int32(expert)); i >= 0 {
				inputs, outputs = append(inputs, x[t]), append(outputs, sum[t])
				weights = append(weights, float64(row.Weights[i]))
			}
		}
		for i, y := range gatedMLP(&op.Routed, expert, inputs) {
			addScaled(outputs[i], weights[i], y)
		}
	}
	return narrow(sum)
}

// gatedMLP applies one MLP of a stack.
func gatedMLP(mlp *device.GatedMLP, index int, x [][]float64) [][]float64 {
	gates, ups := apply(mlp.Gate, index, x), apply(mlp.Up, index, x)
	for t, gate := range gates {
		for i, g := range gate {
			gate[i] = g * sigmoid(g) * ups[t][i]
		}
	}
	return apply(mlp.Down, index, gates)
}

func sigmoid(x float64) float64 { return 1 / (1 + math.Exp(-x)) }

// best returns the indices of the k highest scores, best first, ties going to the lower index.
func best(scores []float64, k int) []int32 {
	order := upTo(len(scores))
	slices.SortFunc(order, func(a, b int32) int { return cmp.Or(cmp.Compare(scores[b], scores[a]), cmp.Compare(a, b)) })
	return slices.Clone(order[:min(k, len(order))])
}

// upTo returns 0, 1, ... n-1.
func upTo(n int) []int32 {
	indices := make([]int32, n)
	for i := range indices {
		indices[i] = int32(i)
	}
	return indices
}
