package doctor

import (
	"errors"
	"fmt"
	"os"
	"unsafe"
)

// heldBytes is the most that a shelf keeps in memory, besides the rows that have been fetched.
const heldBytes = 16 << 20

// A shelf keeps the rows seen of each operation from the first step until it is judged. Past a limit they wait in a
// temporary file, so that memory does not grow with the layers. Where no file can be written they stay in memory.
type shelf struct {
	room    int // bytes that may yet stay in memory
	file    *os.File
	size    int64
	stuck   error // why no more can be written
	bundles map[int][]bundle
}

// A bundle is rows that lie end to end in the file.
type bundle struct {
	offset  int64
	rows    []*[]float32
	lengths []int
}

func newShelf(room int) *shelf { return &shelf{room: room, bundles: map[int][]bundle{}} }

func bytesOf(values []float32) []byte {
	return unsafe.Slice((*byte)(unsafe.Pointer(unsafe.SliceData(values))), 4*len(values))
}

// put may set the rows to nil, until the operation is fetched.
func (s *shelf) put(op int, rows []*[]float32) {
	b, count := bundle{offset: s.size, rows: rows}, 0
	for _, row := range rows {
		b.lengths, count = append(b.lengths, len(*row)), count+len(*row)
	}
	if s.room -= 4 * count; s.room >= 0 || s.stuck != nil {
		return
	}
	if s.file == nil {
		if s.file, s.stuck = os.CreateTemp("", "lucid-doctor-"); s.stuck != nil {
			return
		}
		_ = os.Remove(s.file.Name()) // so that no crash leaves it behind, where the system allows that
	}
	values := make([]float32, 0, count)
	for _, row := range rows {
		values = append(values, *row...)
	}
	if _, s.stuck = s.file.WriteAt(bytesOf(values), s.size); s.stuck == nil {
		s.size, s.bundles[op] = s.size+4*int64(count), append(s.bundles[op], b)
		s.drop(op)
	}
}

// fetch brings all of an operation's rows back.
func (s *shelf) fetch(op int) error {
	for _, b := range s.bundles[op] {
		count := 0
		for _, length := range b.lengths {
			count += length
		}
		values := make([]float32, count)
		if _, err := s.file.ReadAt(bytesOf(values), b.offset); err != nil {
			return fmt.Errorf("the activations cannot be read from their temporary file: %w", err)
		}
		for i, length := range b.lengths {
			if length > 0 {
				*b.rows[i], values = values[:length:length], values[length:]
			}
		}
	}
	return nil
}

// drop frees those of an operation's rows that are in the file.
func (s *shelf) drop(op int) {
	for _, b := range s.bundles[op] {
		for _, row := range b.rows {
			*row = nil
		}
	}
}

func (s *shelf) close() error {
	if s.file == nil {
		return nil
	}
	err := s.file.Close()
	if removing := os.Remove(s.file.Name()); !errors.Is(removing, os.ErrNotExist) {
		err = errors.Join(err, removing)
	}
	return err
}
