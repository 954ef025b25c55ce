package doctor

import (
	"errors"
	"fmt"
	"slices"

	"github.com/lucid/lucid/internal/device"
	"github.com/lucid/lucid/internal/parallel"
)

// checkPlacement checks that the ranks were given the file's own bytes, and that devices with memory of their own
// hold them: all of them if full is set, and else a few of each matrix. The program must have passed [checkWiring].
func (e *exam) checkPlacement(full bool) Check {
	const (
		name = "engine.placement"
		cure = "look for memory errors with `nvidia-smi -q -d ECC`; if another GPU has the same fault, report it"
	)
	program, shares, given := e.Model.Program, e.shares(), "the device was given the file's own bytes"
	if shares != nil {
		if wrong, found := errors.AsType[*parallel.PlacementError](parallel.CheckShares(program, shares)); found {
			place := placeOf(program.Ops[wrong.Op])
			place.Tensor, place.Rank = wrong.Tensor, wrong.Rank
			return failure(name, Engine, place, cureEngine, "%v", wrong)
		}
		given = fmt.Sprintf("the slices of %d ranks are the file's own bytes, with no gap or overlap", len(shares))
	} else if e.options.Cluster != nil {
		return outcome(name, Skip, "ranks in other processes compare their own slices with the file as they load")
	}
	copies, err := readBack(e.Executor, full)
	for _, own := range copies {
		if own.Differing != nil {
			place := placeOfTensor(program, own.Differing.Name)
			if shares != nil {
				place.Rank = &own.Rank
			}
			return failure(name, Hardware, place, cure, "the weights in the device's memory differ from the file's")
		}
	}
	switch {
	case err != nil: // If the device is broken, the next check says so.
		return outcome(name, Warn, "%s, but the weights could not be read back: %v", given, err)
	case len(copies) == 0:
		return outcome(name, Pass, "%s", given)
	case full:
		return outcome(name, Pass, "%s, and every matrix, read back whole, equals the file", given)
	}
	return outcome(name, Pass, "%s, and a sample read back from every matrix equals the file", given)
}

// readBack returns nothing for devices that compute on the mapped file itself.
func readBack(executor device.Executor, full bool) ([]parallel.Copy, error) {
	switch executor := executor.(type) {
	case *parallel.Executor:
		return executor.ReadBack(full)
	case parallel.ReadBacker:
		differing, err := executor.ReadBack(full)
		return []parallel.Copy{{Differing: differing}}, err
	}
	return nil, nil
}

// placeOfTensor returns the place of the first operation that uses a tensor.
func placeOfTensor(program *device.Program, tensor string) (place Place) {
	if i := slices.IndexFunc(program.Ops, func(op device.Op) bool {
		return slices.ContainsFunc(device.Matrices(op), func(m *device.Matrix) bool { return m.Name == tensor })
	}); i >= 0 {
		place = placeOf(program.Ops[i])
	}
	place.Tensor = tensor
	return place
}
