package bench

import (
	"math"

	"github.com/lucid/lucid/internal/device"
)

// cacheValueBytes is the size of a value in a 16-bit cache.
const cacheValueBytes = 2

// DecodeBytes returns the weights that decoding one token reads.
func DecodeBytes(program *device.Program) int64 {
	total := 0.0
	for _, bytes := range traffic(program, &device.Batch{Tokens: make([]int32, 1), Outputs: make([]device.Output, 1)}) {
		total += bytes
	}
	return int64(total)
}

// traffic returns, for each operation of the trunk, the bytes of weights and cache rows that a step cannot avoid reading. Each is
// counted once however many tokens use it, and tokens are taken to spread evenly over the experts.
func traffic(program *device.Program, batch *device.Batch) []float64 {
	bytes := make([]float64, program.Trunk())
	rows, topK, chosen := len(batch.Tokens), 0, 0.0
	for i, op := range program.Ops[:len(bytes)] {
		if rows == 0 {
			break
		}
		switch op := op.(type) {
		case *device.Embed:
			bytes[i] = float64(rows * op.Table.RowBytes())
		case *device.Project:
			for _, projection := range op.Projections {
				bytes[i] += size(projection.Matrix)
			}
		case *device.ProjectAdd:
			bytes[i] = size(op.Matrix)
		case *device.Select:
			topK = op.TopK
			for _, s := range batch.Sequences {
				if length := s.Position + s.Count; length > topK { // until then every position is selected
					bytes[i] += float64(length * op.Dim * cacheValueBytes)
				}
			}
		case *device.LatentAttention:
			bytes[i] = size(op.KeyUp, op.ValueUp)
			for _, s := range batch.Sequences {
				length := s.Position + s.Count
				if op.Sparse {
					length = min(length, topK*s.Count)
				}
				bytes[i] += float64(length * program.Widths[op.KV] * cacheValueBytes)
			}
		case *device.GroupedAttention:
			for _, s := range batch.Sequences {
				bytes[i] += float64((s.Position + s.Count) * 2 * op.KVHeads * op.Dim * cacheValueBytes)
			}
		case *device.FeedForward:
			bytes[i] = mlpSize(&op.MLP)
		case *device.Route:
			chosen = float64(op.Used) / float64(op.Router.Rows)
			bytes[i] = size(op.Router)
		case *device.Experts:
			untouched := math.Pow(1-chosen, float64(rows))
			bytes[i] = (1-untouched)*mlpSize(&op.Routed) + mlpSize(op.Shared)
		case *device.KeepOutputs:
			rows = len(batch.Outputs)
		}
	}
	return bytes
}

func size(matrices ...*device.Matrix) (bytes float64) {
	for _, m := range matrices {
		bytes += float64(m.Bytes())
	}
	return bytes
}

func mlpSize(mlp *device.GatedMLP) float64 {
	if mlp == nil {
		return 0
	}
	return size(mlp.Gate, mlp.Up, mlp.Down)
}
