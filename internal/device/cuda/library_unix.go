//go:build !windows

package cuda

import "github.com/ebitengine/purego"

const driverLibrary = "libcuda.so.1"

// openLibrary returns a way to find the symbols of a library of the system.
func openLibrary(name string) (func(symbol string) (uintptr, error), error) {
	library, err := purego.Dlopen(name, purego.RTLD_NOW|purego.RTLD_LOCAL)
	return func(symbol string) (uintptr, error) { return purego.Dlsym(library, symbol) }, err
}
