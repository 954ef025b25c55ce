package engine

import (
	"runtime"
	"slices"
	"strings"
	"testing"
)

// allocationsIn runs some work twice, and returns the stacks that allocate the second time. [testing.AllocsPerRun] would also count
// other goroutines, such as the runtime's.
func allocationsIn(work func()) (stacks []string) {
	defer func(rate int) { runtime.MemProfileRate = rate }(runtime.MemProfileRate)
	runtime.MemProfileRate = 1
	work()
	before := watchedAllocations()
	watch(work)
	for stack, count := range watchedAllocations() {
		if count > before[stack] {
			stacks = append(stacks, stack)
		}
	}
	return stacks
}

// watch marks the stacks of the work.
//
//go:noinline
func watch(work func()) { work() }

func watchedAllocations() map[string]int64 {
	runtime.GC() // The profile is that of the latest collection.
	count, _ := runtime.MemProfile(nil, true)
	records := make([]runtime.MemProfileRecord, count+1000)
	count, _ = runtime.MemProfile(records, true)
	counts := map[string]int64{}
	for _, record := range records[:count] {
		var names []string
		for _, pc := range record.Stack() {
			names = append(names, runtime.FuncForPC(pc-1).Name())
		}
		cut := len(names) == len(record.Stack0) // A deep stack loses its outer frames.
		if cut || slices.ContainsFunc(names, func(name string) bool { return strings.HasSuffix(name, "engine.watch") }) {
			counts[strings.Join(names, " < ")] += record.AllocObjects
		}
	}
	return counts
}

func TestALoneAllocationIsFound(t *testing.T) {
	var kept []byte
	if stacks := allocationsIn(func() { kept = make([]byte, 100) }); len(stacks) != 1 || kept == nil {
		t.Errorf("found %q", stacks)
	}
}
