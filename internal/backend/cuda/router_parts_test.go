package cuda

import (
	"errors"
	"reflect"
	"slices"
	"testing"

	"github.com/lucid/lucid/internal/backend"
	"github.com/lucid/lucid/internal/backend/cuda/kernels"
	"github.com/lucid/lucid/internal/backend/cuda/launch"
	"github.com/lucid/lucid/internal/program"
)

// A trace checks the logits of a router in parts, and then chooses from them anew. So the choice of a plain step must match that one. The
// second model's columns leave some of the parts empty.
func TestARouterInPartsChoosesAsInATrace(t *testing.T) {
	for _, shape := range []string{rankShape, "tiny,hidden=1280,dense=0,moe=2,experts=272,used=5"} {
		t.Run(shape, func(t *testing.T) {
			prog := synthModel(t, shape).Program
			records := lowerStep(dryRun(t, prog, streamOptions(32, program.PageSize), nil), streams(13, 0))
			if !slices.ContainsFunc(records, func(r launch.Record) bool { return r.Kernel == kernels.ID(kernels.RouteFromParts) }) {
				t.Fatal("the router is not in parts")
			}
			eachVariant(t, func(t *testing.T, device *Backend) {
				checkStreams(t, device, prog, 32, 8, 13)
				executor, err := device.Compile(prog, streamOptions(32, program.PageSize))
				if err != nil {
					t.Fatal(err)
				}
				defer func() {
					if err := executor.Close(); err != nil {
						t.Error(err)
					}
				}()
				for _, count := range []int{32, 8, 13} {
					failure := executor.Submit(streams(count, 0))
					plain, err := executor.Wait()
					plain, failure = slices.Clone(plain), errors.Join(failure, err)
					traced, err := executor.Trace(streams(count, 0), func(int, backend.Taps) error { return nil })
					if failure = errors.Join(failure, err); failure != nil || !reflect.DeepEqual(plain, traced) {
						t.Errorf("%d streams chose %v, and %v in a trace: %v", count, plain, traced, failure)
					}
				}
			})
		})
	}
}
