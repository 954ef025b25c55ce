package trace

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/lucid/lucid/internal/bench"
	"github.com/lucid/lucid/internal/device"
	"github.com/lucid/lucid/internal/parallel"
)

// Launches are the names of the kernels that one operation launched, by rank.
type Launches map[int][]string

// On names the kernels of one rank.
func (l Launches) On(rank int) string { return strings.Join(l[rank], " + ") }

// String names the kernels, and says which ranks ran which if they differ.
func (l Launches) String() string {
	var names []string
	ranks := map[string][]int{}
	for _, rank := range slices.Sorted(maps.Keys(l)) {
		name := l.On(rank)
		if ranks[name] = append(ranks[name], rank); len(ranks[name]) == 1 {
			names = append(names, name)
		}
	}
	if len(names) > 1 {
		for i, name := range names {
			names[i] = fmt.Sprintf("%s on ranks %v", name, ranks[name])
		}
	}
	return strings.Join(names, "; ")
}

// Kernels runs a step, and returns what each operation launched, by its index. It is empty, and runs nothing, for an
// executor that does not name its kernels.
func Kernels(executor device.Executor, batch *device.Batch) (launched map[int]Launches, err error) {
	launched = map[int]Launches{}
	record := func(rank, op int, kernel string) {
		if launched[op] == nil {
			launched[op] = Launches{}
		}
		if !slices.Contains(launched[op][rank], kernel) {
			launched[op][rank] = append(launched[op][rank], kernel)
		}
	}
	switch executor := executor.(type) {
	case *parallel.Executor:
		err = executor.ProfileRanks(batch, record)
	case bench.Profiler:
		err = executor.Profile(batch, func(op int, kernel string, _ time.Duration) { record(0, op, kernel) })
	}
	return launched, err
}
