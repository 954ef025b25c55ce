package cuda

import (
	"testing"

	"github.com/lucid/lucid/internal/accuracy"
)

func TestPublishedShapes(t *testing.T) {
	eachVariant(t, func(t *testing.T, backend *Backend) { accuracy.PublishedShapes(t, backend) })
	t.Run("8 ranks", func(t *testing.T) { accuracy.PublishedShapes(t, sharedRanks(t, 8, nil)) })
}
