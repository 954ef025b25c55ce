//go:build unix

package mapped

import (
	"fmt"
	"io/fs"
	"os"

	"golang.org/x/sys/unix"
)

// A source is the file behind a region, as it was when it was mapped. It is known by a descriptor, so that renaming,
// replacing or deleting its path, which do the mapping no harm, change nothing.
type source struct {
	path     string
	fd       int
	size     int64
	modified unix.Timespec
}

func newSource(file *os.File) (*source, error) {
	var status unix.Stat_t
	if err := unix.Fstat(int(file.Fd()), &status); err != nil {
		return nil, &fs.PathError{Op: "stat", Path: file.Name(), Err: err}
	}
	fd, err := unix.FcntlInt(file.Fd(), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return nil, &fs.PathError{Op: "dup", Path: file.Name(), Err: err}
	}
	return &source{path: file.Name(), fd: fd, size: status.Size, modified: status.Mtim}, nil
}

func (s *source) intact() error {
	const cure = "restore it and start again; to replace a file that is in use, write the new one beside it and rename it"
	var status unix.Stat_t
	switch err := unix.Fstat(s.fd, &status); {
	case err != nil:
		return fmt.Errorf("%s was lost while in use (%w); check its disk, and start again", s.path, err)
	case status.Size < s.size:
		return fmt.Errorf("%s was cut short while in use, from %d bytes to %d; %s", s.path, s.size, status.Size, cure)
	case status.Size != s.size || status.Mtim != s.modified:
		return fmt.Errorf("%s was written to while in use; %s", s.path, cure)
	}
	return nil
}

func (s *source) close() error { return unix.Close(s.fd) }
