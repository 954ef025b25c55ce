package cpu

import (
	"errors"
	"fmt"
	"runtime/debug"
	"sync"

	"github.com/lucid/lucid/internal/device"
)

// assembled holds copies of the matrices that have a Source, since the kernels need whole rows in place.
type assembled struct{ memory []byte }

// replaceSources returns the program with such matrices replaced by their copies.
func (a *assembled) replaceSources(program *device.Program, threads int, available int64) (*device.Program, error) {
	copies, bytes := map[*device.Matrix]*device.Matrix{}, 0
	program = program.WithMatrices(func(m *device.Matrix) *device.Matrix {
		if m.Source == nil {
			return m
		}
		if copies[m] == nil {
			copies[m] = &device.Matrix{Name: m.Name, Type: m.Type, Cols: m.Cols, Rows: m.Rows, Stack: m.Stack}
			bytes += roundUp(m.Bytes(), claimAlignment)
		}
		return copies[m]
	})
	if bytes == 0 {
		return program, nil
	}
	if int64(bytes) > available {
		return nil, fmt.Errorf("%d MiB of this checkpoint's weights must be put together in memory, and %d MiB are available: "+
			"use a GGUF of the model, which runs straight from its files", bytes>>20, available>>20)
	}
	var err error
	if a.memory, err = reserve(bytes); err != nil {
		return nil, fmt.Errorf("cannot reserve %d MiB for the weights: %w", bytes>>20, err)
	}
	free := a.memory
	for from, to := range copies {
		to.Data, free = free[:to.Bytes()], free[roundUp(to.Bytes(), claimAlignment):]
		if err := CopyRows(to.Data, from, threads); err != nil {
			return nil, err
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
func CopyRows(dst []byte, m *device.Matrix, threads int) error {
	rows, size, faults := m.Stack*m.Rows, m.RowBytes(), make([]error, threads)
	var copying sync.WaitGroup
	for thread := range threads {
		copying.Go(func() {
			debug.SetPanicOnFault(true)
			defer func() {
				if fault := recover(); fault != nil {
					faults[thread] = fmt.Errorf("%s could not be read (%v): check that the model's files are whole and unchanged", m.Name, fault)
				}
			}()
			first, end := rows*thread/threads, rows*(thread+1)/threads
			m.ReadRows(dst[first*size:end*size], first)
		})
	}
	copying.Wait()
	return errors.Join(faults...)
}
