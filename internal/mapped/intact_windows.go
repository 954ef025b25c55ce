package mapped

import "os"

// A source has nothing to watch on Windows, which refuses to shorten a file that is mapped.
type source struct{}

func newSource(*os.File) (*source, error) { return &source{}, nil }
func (*source) intact() error             { return nil }
func (*source) close() error              { return nil }
