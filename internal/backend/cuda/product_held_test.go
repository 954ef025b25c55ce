package cuda

import (
	"fmt"
	"slices"
	"testing"

	"github.com/lucid/lucid/internal/backend/cuda/kernels"
	"github.com/lucid/lucid/internal/backend/cuda/launch"
	"github.com/lucid/lucid/internal/program"
	"github.com/lucid/lucid/internal/weights/quant"
)

// Some of the matrices end within a run of columns, within a tile, or within a block's tiles.
func TestHeldProductsOfEachType(t *testing.T) {
	for _, c := range []struct {
		kind          quant.Type
		columns, rows int
	}{{quant.F16, 200, 36}, {quant.BF16, 576, 64}, {quant.Q8_0, 96, 48}, {quant.Q8_0, 672, 5000}, {quant.Q4_K, 256, 20}, {quant.Q5_K, 512, 80}, {quant.Q6_K, 1024, 4500}} {
		t.Run(fmt.Sprint(c), func(t *testing.T) {
			p := &program.Program{Vocabulary: 512}
			in, between := p.NewBuffer(c.columns), p.NewBuffer(c.rows)
			norm := &program.Norm{Weight: normalRow(c.columns, 1), Epsilon: 1e-5}
			p.Add(
				&program.Embed{Table: randomMatrix(c.kind, c.columns, p.Vocabulary), Out: in},
				&program.Project{In: in, Norm: norm, Projections: []program.Projection{{Matrix: randomMatrix(c.kind, c.columns, c.rows), Out: between}}},
				&program.ProjectAdd{In: between, Matrix: randomMatrix(quant.F32, c.rows, c.columns), Residual: in},
			)
			records := lowerStep(dryRun(t, p, streamOptions(32, program.PageSize), nil), streams(9, 0))
			if !slices.ContainsFunc(records, func(r launch.Record) bool { return r.Kernel == kernels.ID(kernels.GEMMHeld) }) {
				t.Fatal("the product is not held")
			}
			checkStreams(t, openGPU(t), p, 32, 9, 17)
		})
	}
}
