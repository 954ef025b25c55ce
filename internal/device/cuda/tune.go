package cuda

import (
	"os"
	"strconv"
)

func tune(name string, value int) int {
	if v, err := strconv.Atoi(os.Getenv("T_" + name)); err == nil {
		return v
	}
	return value
}
