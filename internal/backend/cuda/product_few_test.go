package cuda

import (
	"fmt"
	"testing"

	"github.com/lucid/lucid/internal/backend/cuda/kernels"
	"github.com/lucid/lucid/internal/program"
)

// The second vocabulary ends within a block's rows, which a block that writes the logits would overrun.
func TestABatchsLogitsTakeOneLaunch(t *testing.T) {
	for vocabulary, want := range map[int]int32{51264: 1, 51216: 0} {
		t.Run(fmt.Sprint(vocabulary), func(t *testing.T) {
			prog := synthModel(t, fmt.Sprint("tiny,hidden=512,dense=1,moe=0,vocabulary=", vocabulary)).Program
			records := lowerStep(dryRun(t, prog, streamOptions(32, program.PageSize), nil), streams(17, 0))
			var finishes int32
			for i := range records {
				if args := argsAt(records, i, kernels.GEMMFew); args != nil {
					finishes += args.Finishes
				}
			}
			if finishes != want {
				t.Fatalf("gemm_few finishes %d products, want %d", finishes, want)
			}
			checkStreams(t, openGPU(t), prog, 32, 9, 17)
		})
	}
}
