package devicetest

import (
	"regexp"
	"testing"

	"github.com/lucid/lucid/internal/device"
)

// RunMatching runs the cases whose names match a pattern, for a mode of a back end that changes only some operations.
func RunMatching(t *testing.T, backend device.Backend, pattern string) {
	t.Helper()
	wanted := regexp.MustCompile(pattern)
	for _, c := range allCases() {
		if wanted.MatchString(c.name) {
			t.Run(c.name, func(t *testing.T) {
				faults, _ := c.run(backend, false)
				for _, fault := range faults {
					t.Error(fault)
				}
			})
		}
	}
}
