package load

import (
	"errors"

	"github.com/lucid/lucid/internal/device"
)

// OpenCUDA returns the CUDA back end, or the reason why there is no GPU.
func OpenCUDA() (device.Backend, error) {
	return nil, errors.New("this build has no CUDA back end")
}
