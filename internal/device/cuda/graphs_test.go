package cuda

import (
	"testing"

	"github.com/lucid/lucid/internal/device/devicetest"
)

func TestGraphsMayBeDroppedWhileStepsAreInFlight(t *testing.T) {
	b := openGPU(t)
	b.mostGraphs = 2
	devicetest.RunMatching(t, b, `^step/(drafts|glm/(in-flight|same-shape))`)
}
