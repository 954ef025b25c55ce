// Package mapped gives memory that the Go heap knows nothing of: files mapped read-only, and anonymous pages.
package mapped

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
)

// A Region is mapped memory. It starts on a page boundary.
type Region struct {
	Data []byte // valid until Close

	source *source // nil if there is no file
}

// File maps a whole file for reading. Its pages are read when they are first touched.
func File(path string) (*Region, error) {
	info, err := os.Stat(path)
	if err != nil {
		return nil, err
	}
	if !info.Mode().IsRegular() { // Checked before opening, which would wait for ever on a pipe.
		return nil, &fs.PathError{Op: "map", Path: path, Err: errors.New("not a regular file")}
	}
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer func() { _ = file.Close() }() // The mapping outlives the descriptor, and nothing was written.
	if info, err = file.Stat(); err != nil {
		return nil, err
	}
	if info.Size() == 0 {
		return &Region{}, nil
	}
	source, err := newSource(file)
	if err != nil {
		return nil, err
	}
	data, err := mapFile(file, int(info.Size()))
	if err != nil {
		return nil, errors.Join(&fs.PathError{Op: "map", Path: path, Err: err}, source.close())
	}
	return &Region{Data: data, source: source}, nil
}

// Anonymous returns writable memory that holds zeros.
func Anonymous(size int) (*Region, error) {
	if size == 0 {
		return &Region{}, nil
	}
	data, err := mapAnonymous(size)
	if err != nil {
		return nil, fmt.Errorf("taking %.2f GB of memory: %w", float64(size)/1e9, err)
	}
	return &Region{Data: data}, nil
}

// Close releases the memory. Calling it again does nothing.
func (r *Region) Close() error {
	data := r.Data
	if r.Data = nil; data == nil {
		return nil
	}
	if source := r.source; source != nil {
		r.source = nil
		return errors.Join(unmap(data), source.close())
	}
	return unmap(data)
}
