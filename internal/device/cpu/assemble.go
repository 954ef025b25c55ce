package cpu

import (
	"fmt"

	"github.com/lucid/lucid/internal/device"
	"github.com/lucid/lucid/internal/mapped"
)

// assembled holds copies of the matrices that have a Source, since the kernels need whole rows in place. For a back end
// that keeps to one NUMA node it holds them all.
type assembled struct{ memory []byte }

// replace returns the program with such matrices replaced by their copies.
func (a *assembled) replace(program *device.Program, b *Backend, available int64, progress func(done, total int64)) (*device.Program, error) {
	var originals []*device.Matrix
	copies, bytes := map[*device.Matrix]*device.Matrix{}, 0
	program = program.WithMatrices(func(m *device.Matrix) *device.Matrix {
		if m == nil || m.Source == nil && b.node == nil { // The compiler refuses what lacks a matrix.
			return m
		}
		if copies[m] == nil {
			copies[m] = &device.Matrix{Name: m.Name, Type: m.Type, Cols: m.Cols, Rows: m.Rows, Stack: m.Stack}
			originals, bytes = append(originals, m), bytes+roundUp(m.Bytes(), claimAlignment)
		}
		return copies[m]
	})
	if bytes == 0 {
		return program, nil
	}
	if int64(bytes) > available {
		cure := "use a GGUF of the model, which runs straight from its files"
		if b.node != nil {
			cure = "with --tp 1 a GGUF runs straight from its files"
		}
		return nil, fmt.Errorf("%d MiB of this checkpoint's weights must be put together in memory, and %d MiB are available: %s", bytes>>20, available>>20, cure)
	}
	var err error
	if a.memory, err = reserve(bytes); err != nil {
		return nil, fmt.Errorf("cannot reserve %d MiB for the weights: %w", bytes>>20, err)
	}
	if b.node != nil {
		if err := bindMemory(a.memory, b.node.ID); err != nil {
			b.log.Warn("the weights cannot be bound to their NUMA node, so some may lie on another", "node", b.node.ID, "reason", err)
		}
	}
	free, evict := a.memory, mapped.NewEvicter()
	for _, from := range originals {
		to := copies[from]
		to.Data, free = free[:to.Bytes()], free[roundUp(to.Bytes(), claimAlignment):]
		if err := copyRows(to.Data, from, b.threads, b.node); err != nil {
			return nil, err
		}
		evict(from.Data)
		if b.node != nil && progress != nil {
			progress(int64(bytes-len(free)), int64(bytes))
		}
	}
	return program, nil
}

func (a *assembled) release() error {
	if a.memory == nil {
		return nil
	}
	return release(a.memory)
}

// CopyRows lays all of a matrix's rows end to end in dst, on the given number of threads.
func CopyRows(dst []byte, m *device.Matrix, threads int) error { return copyRows(dst, m, threads, nil) }

func copyRows(dst []byte, m *device.Matrix, threads int, node *Node) error {
	rows, size := m.Stack*m.Rows, m.RowBytes()
	var copying mapped.Readers
	for thread := range threads {
		copying.Go(func() {
			node.enter()
			first, end := rows*thread/threads, rows*(thread+1)/threads
			m.ReadRows(dst[first*size:end*size], first)
		})
	}
	if err := mapped.Catch(copying.Wait); err != nil {
		return fmt.Errorf("%s: %w: check that the model's files are whole and unchanged", m.Name, err)
	}
	return nil
}
