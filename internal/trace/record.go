package trace

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/lucid/lucid/internal/device"
	"github.com/lucid/lucid/internal/parallel"
)

// Record runs a prompt through an executor of the program, and keeps the results of every operation of the trunk.
// backend is the name given to kernels that have none of their own.
func Record(ctx context.Context, executor device.Executor, program *device.Program, limits device.Limits, backend string, tokens []int32) (*Trace, error) {
	if room := min(limits.Context, executor.Pages()*device.PageSize); len(tokens) > room {
		return nil, fmt.Errorf("the prompt has %d tokens, and the context holds %d; shorten it or raise --ctx", len(tokens), room)
	} else if len(tokens) == 0 {
		return nil, errors.New("the prompt has no tokens")
	}
	t := &Trace{Version: version, Source: "lucid on " + backend, Tokens: tokens}
	pages := make([]int32, device.PagesFor(len(tokens)))
	for i := range pages {
		pages[i] = int32(i)
	}
	byName, position := map[string]*Tensor{}, 0
	// Every token is an output, or the last layer would drop its row.
	for chunk := range slices.Chunk(tokens, limits.Outputs) {
		if err := ctx.Err(); err != nil {
			return nil, err
		}
		batch := &device.Batch{Tokens: chunk, Sequences: []device.Sequence{{Position: position, Count: len(chunk), Pages: pages}}}
		for token := range chunk {
			batch.Outputs = append(batch.Outputs, device.Output{Token: token})
		}
		var kernels map[int]Launches
		if position == 0 { // whose kernels are the ones that are recorded
			var err error
			if kernels, err = Kernels(executor, batch); err != nil {
				return nil, err
			}
		}
		if _, err := executor.Trace(batch, func(index int, taps device.Taps) error {
			for _, result := range results(program.Ops[index], taps, len(tokens)) {
				if tensor := byName[result.Name]; tensor != nil {
					tensor.Values = append(tensor.Values, result.Values...)
					continue
				}
				result.Kernel, result.Ranks = cmp.Or(kernels[index].String(), backend), ranksOf(executor, index)
				byName[result.Name], t.Tensors = result, append(t.Tensors, result)
			}
			return nil
		}); err != nil {
			return nil, err
		}
		position += len(chunk)
	}
	return t, nil
}

// results names and reads what an operation wrote, in a prompt of the given length.
func results(op device.Op, taps device.Taps, length int) (all []*Tensor) {
	name := op.Where().Name
	if layer := op.Where().Layer; layer >= 0 {
		name = fmt.Sprintf("blk.%d.%s", layer, name)
	}
	switch op := op.(type) {
	case *device.KeepOutputs, *device.Remember, *device.Sample:
	case *device.Project:
		for i, p := range op.Projections {
			if op.Layer >= 0 {
				name = strings.TrimSuffix(p.Matrix.Name, ".weight")
			}
			if stem, fused := strings.CutSuffix(name, "qkv"); fused { // whose parts are named as in a file that has them apart
				name = stem + "qkv"[i:i+1]
			}
			all = append(all, &Tensor{Name: name, Values: taps.Values(p.Out)})
		}
	case *device.Select:
		all = append(all, &Tensor{Name: name})
		for _, positions := range taps.Selection() {
			row := make([]float32, length)
			for _, position := range positions {
				row[position] = 1
			}
			all[0].Values = append(all[0].Values, row...)
		}
	case *device.Route:
		experts, weights := taps.Routing()
		values := make([]float32, len(experts)/op.Used*op.Router.Rows)
		for i, expert := range experts {
			values[i/op.Used*op.Router.Rows+int(expert)] = weights[i]
		}
		all = append(all, &Tensor{Name: name, Values: values})
	default:
		ports := device.PortsOf(op)
		all = append(all, &Tensor{Name: name, Values: taps.Values(slices.Concat(ports.Out, ports.Added)[0])})
	}
	return all
}

// ranksOf returns the ranks that compute an operation, and do not only take part in its sum.
func ranksOf(executor device.Executor, index int) (ranks []int) {
	cut, ok := executor.(parallel.Ranks)
	if !ok {
		return []int{0}
	}
	for _, share := range cut.Shares() {
		if i, found := slices.BinarySearch(share.Origins, index); found {
			if _, idle := share.Program.Ops[i].(*device.Sum); !idle {
				ranks = append(ranks, share.Rank)
			}
		}
	}
	return ranks
}
