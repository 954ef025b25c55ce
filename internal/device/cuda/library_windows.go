package cuda

import "golang.org/x/sys/windows"

// openDriverLibrary returns a way to find the driver's symbols.
func openDriverLibrary() (func(symbol string) (uintptr, error), error) {
	library, err := windows.LoadLibraryEx("nvcuda.dll", 0, windows.LOAD_LIBRARY_SEARCH_SYSTEM32)
	return func(symbol string) (uintptr, error) { return windows.GetProcAddress(library, symbol) }, err
}
