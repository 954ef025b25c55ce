package engine

import (
	"math"

	"github.com/lucid/lucid/internal/device"
)

// costs estimate the time of decode steps from a program's sizes. Only their ratios matter, so the unit is the time in
// which one rank reads a byte of weights.
type costs struct {
	trunk, draft stageCost
	pause        float64 // of a device that waits for the host to find drafts
}

// A machine is how a kind of device's arithmetic and latency compare with its memory.
type machine struct {
	products  float64 // multiplied and added while a byte is read
	operation float64 // bytes that could be read while an operation starts and ends
}

// processorCache is the size of a model that a processor reads from its caches.
const processorCache = 32 << 20

func newCosts(config *Config) costs {
	// These fit the times of Flash's decode steps: of 1 to 32 tokens on two AVX2 cores, and of 1 to 200 on an H100.
	m := machine{products: 6, operation: 5e4}
	if config.Overlap {
		m = machine{products: 40, operation: 6e6}
	}
	program := config.Program
	if program == nil {
		program = &device.Program{}
	}
	ranks := float64(max(config.Ranks, 1))
	c := costs{trunk: newStageCost(program, program.Ops[:program.Trunk()], m, ranks)}
	if !config.Overlap && c.trunk.fixed+c.trunk.routed < processorCache {
		m.products /= 4 // as reading is that much quicker
		c.trunk = newStageCost(program, program.Ops[:program.Trunk()], m, ranks)
	}
	if config.hasMTP() {
		c.draft = newStageCost(program, program.Ops[program.Trunk():], m, ranks)
	} else if config.Overlap {
		const hostOperations = 30
		c.pause = hostOperations * m.operation
	}
	return c
}

type stageCost struct {
	fixed  float64 // whatever the batch: latency, and the weights that all tokens use
	routed float64 // of all routed experts
	chosen float64 // the share of those that a token uses
	// A token costs arithmetic, and more for each position before it, and for each of those that it selects.
	arithmetic, position, selected float64
	topK                           int
}

func newStageCost(program *device.Program, ops []device.Op, m machine, ranks float64) stageCost {
	c := stageCost{fixed: m.operation * float64(max(len(ops), 1))}
	// attend is the cost of one cached row, for which a token waits on memory or on arithmetic.
	attend := func(values int, products float64) float64 { return max(2*float64(values), products/m.products) }
	for _, op := range ops {
		var routed device.GatedMLP
		switch op := op.(type) {
		case *device.Embed:
			continue
		case *device.Route:
			c.chosen = float64(op.Used) / float64(op.Router.Rows)
		case *device.Experts:
			routed = op.Routed
		case *device.Select:
			c.position, c.topK = c.position+attend(op.Dim, float64(op.Heads*op.Dim)), op.TopK
		case *device.LatentAttention:
			width := program.Widths[op.KV]
			if row := attend(width, float64(2*op.KeyUp.Stack*width)/ranks); op.Sparse {
				c.selected += row
			} else {
				c.position += row
			}
		case *device.GroupedAttention:
			c.position += attend(2*op.KVHeads*op.Dim, float64(2*op.Heads*op.Dim)) / ranks
		}
		for _, matrix := range device.Matrices(op) {
			bytes, products := float64(matrix.Bytes())/ranks, float64(matrix.Stack*matrix.Rows*matrix.Cols)/ranks
			if matrix == routed.Gate || matrix == routed.Up || matrix == routed.Down {
				c.routed, products = c.routed+bytes, products*c.chosen
			} else {
				c.fixed += bytes
			}
			c.arithmetic += products / m.products
		}
	}
	return c
}

// step returns the cost that a step's tokens share, if they spread evenly over the experts.
func (c *stageCost) step(tokens int) float64 {
	return c.fixed + c.routed*(1-math.Pow(1-c.chosen, float64(tokens)))
}

// token returns the cost that is a token's own.
func (c *stageCost) token(position int) float64 {
	return c.arithmetic + c.position*float64(position) + c.selected*float64(min(position, c.topK))
}
