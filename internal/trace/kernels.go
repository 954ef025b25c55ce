package trace

import (
	"slices"
	"strings"
	"time"

	"github.com/lucid/lucid/internal/bench"
	"github.com/lucid/lucid/internal/device"
)

// Kernels runs a step, and returns the names of the kernels that each operation launched, by its index. It is empty,
// and runs nothing, for an executor that does not name them.
func Kernels(executor device.Executor, batch *device.Batch) (map[int]string, error) {
	profiler, ok := executor.(bench.Profiler)
	if !ok {
		return nil, nil
	}
	launched := map[int][]string{}
	err := profiler.Profile(batch, func(op int, kernel string, _ time.Duration) {
		if !slices.Contains(launched[op], kernel) {
			launched[op] = append(launched[op], kernel)
		}
	})
	names := map[int]string{}
	for op, kernels := range launched {
		names[op] = strings.Join(kernels, " + ")
	}
	return names, err
}
