//go:build !windows

package cuda

import "github.com/ebitengine/purego"

// openDriverLibrary returns a way to find the driver's symbols.
func openDriverLibrary() (func(symbol string) (uintptr, error), error) {
	library, err := purego.Dlopen("libcuda.so.1", purego.RTLD_NOW|purego.RTLD_LOCAL)
	return func(symbol string) (uintptr, error) { return purego.Dlsym(library, symbol) }, err
}
