package collective

import (
	"cmp"
	"fmt"
	"math"
	"slices"
	"time"

	"github.com/lucid/lucid/internal/backend/cuda/driver"
	"github.com/lucid/lucid/internal/backend/cuda/kernels"
	"github.com/lucid/lucid/internal/backend/cuda/launch"
)

// The most rows that are timed, which is enough to show a link's bandwidth, and those of the all-gather that is checked.
const trialRows, gatherRows = 512, 16

// A trial is an all-gather and an all-reduce of a test pattern, as wide as the program's.
type trial struct {
	*Communicator
	rows   int
	gather AllGather
	sum    AllReduce
}

// pattern is a whole number that differs by rank and by place.
func pattern(rank, index int) float32 { return float32(1 + (index*31+rank*7919)%65521) }

// smallPattern is so small that bfloat16 holds it, and its sum over all ranks.
func smallPattern(rank, index int) float32 { return float32(1 + int(pattern(rank, index))%15) }

func (c *Communicator) reserveTrial() {
	c.ReserveAllReduce(max(c.mostRows, 1), max(c.widest, 1))
	c.ReserveAllGather(&AllGather{Widths: []int{c.widest}}, gatherRows)
}

func (c *Communicator) newTrial() *trial {
	width, stride := c.widest, kernels.Stride(c.widest)
	t := &trial{Communicator: c, rows: min(c.mostRows, trialRows)}
	floats, halves := make([]float32, gatherRows*stride), make([]uint16, t.rows*stride)
	for column := range width {
		for row := range gatherRows {
			floats[row*stride+column] = pattern(c.rank, row*width+column)
		}
		for row := range t.rows {
			halves[row*stride+column] = uint16(math.Float32bits(smallPattern(c.rank, row*width+column)) >> 16)
		}
	}
	sink := func(rows, width int) kernels.Sink {
		return kernels.Sink{Values: driver.Allocate[float32](c.memory, rows*width), Stride: int32(width)}
	}
	t.gather = AllGather{Part: driver.Upload(c.memory, floats), Stride: stride, Widths: slices.Repeat([]int{width}, c.ranks), To: sink(gatherRows, c.ranks*width)}
	t.sum = AllReduce{Part: driver.Upload(c.memory, halves), Stride: stride, Width: width, To: sink(t.rows, stride)}
	c.stream.Sync()
	return t
}

// lower returns the records of a step's body that does something so many times.
func (t *trial) lower(times int, add func(*launch.List)) []launch.Record {
	var l launch.List
	t.BeginBody(false)
	for range times {
		add(&l)
	}
	return l.Records
}

func (t *trial) beginStep() {
	var l launch.List
	at, step := t.NextStep()
	launch.Add(&l, launch.Record{Kind: launch.SetWord}, launch.WordArgs{At: at, Value: step})
	t.runner.Run(l.Records)
}

// verify runs a collective, and returns on every rank the first fault that any finds in its rows.
func (t *trial) verify(to kernels.Sink, rows int, add func(*launch.List), fault func(row int, values []float32) error) error {
	t.stream.Clear(to.Values, driver.SizeOf[float32](rows*int(to.Stride)))
	t.beginStep()
	t.runner.Run(t.lower(1, add))
	var found error
	if t.Sync(); t.stream.Err == nil {
		values := driver.Read[float32](t.stream, to.Values, rows*int(to.Stride))
		for row := 0; row < rows && found == nil; row++ {
			found = fault(row, values[row*int(to.Stride):])
		}
	}
	return agree(t.group, cmp.Or(t.stream.Err, found, t.silentRank()))
}

// check tries the all-gather first, since a wrong value there names both ends.
func (t *trial) check(by transport) error {
	width := t.sum.Width
	err := t.verify(t.gather.To, gatherRows, func(l *launch.List) { t.allGather(l, &t.gather, gatherRows, by) }, func(row int, values []float32) error {
		for i, value := range values[:t.ranks*width] {
			if value != pattern(i/width, row*width+i%width) {
				return fmt.Errorf("the test pattern from rank %d came wrong through %v", i/width, by)
			}
		}
		return nil
	})
	mostRows := func(a algorithm, suits func(algorithm, int, int) bool) (rows int) {
		for rows = t.rows; rows > 0 && !suits(a, rows, width); rows-- {
		}
		return rows
	}
	one, two := algorithm{1, by}, algorithm{2, by}
	for _, c := range []struct {
		algorithm
		rows int
	}{{one, mostRows(one, t.allows)}, {two, mostRows(two, t.polls)}, {two, mostRows(two, t.allows)}} {
		a, rows := c.algorithm, c.rows
		if err != nil || rows == 0 {
			continue
		}
		err = t.verify(t.sum.To, rows, func(l *launch.List) { t.allReduce(l, &t.sum, rows, a) }, func(row int, values []float32) error {
			for column, value := range values[:width] {
				for rank := range t.ranks {
					value -= smallPattern(rank, row*width+column)
				}
				if value != 0 {
					return fmt.Errorf("the sum of the test pattern came wrong, %v", a)
				}
			}
			return nil
		})
	}
	return err
}

// choose times each algorithm at each size that doubles the last. Rank 0's clock decides.
func (t *trial) choose(transports []transport) ([]Choice, error) {
	var choices []Choice
	for rows := 1; len(choices) == 0 || choices[len(choices)-1].Tokens < t.rows; rows = min(2*rows, t.rows) {
		c, bestTwoShot := Choice{Tokens: rows, Bytes: rows * rowBytes(t.sum.Width), Took: math.MaxInt64}, time.Duration(math.MaxInt64)
		for _, by := range transports {
			for _, a := range []algorithm{{2, by}, {1, by}} {
				if !t.allows(a, rows, t.sum.Width) {
					continue
				}
				took, err := t.time(a, rows)
				if err != nil {
					return nil, err
				}
				if took < c.Took {
					c.Took, c.Best = took, a
				}
				if a.Shots == 2 && by != byCopyEngines && took < bestTwoShot {
					bestTwoShot, c.TwoShot = took, by
				}
			}
		}
		choices = append(choices, c)
	}
	return choices, nil
}

// time repeats an all-reduce for long enough to hide the host's share, but no longer, since a link may be very slow.
func (t *trial) time(a algorithm, rows int) (time.Duration, error) {
	const mostRepeats, enough = 20, 5 * time.Millisecond
	once, err := t.timeRun(a, rows, 1)
	if repeats := min(int(enough/max(once, 1)), mostRepeats); err == nil && repeats > 1 {
		return t.timeRun(a, rows, repeats)
	}
	return once, err
}

// timeRun returns on every rank the time of one among so many all-reduces, by rank 0's clock.
func (t *trial) timeRun(a algorithm, rows, repeats int) (time.Duration, error) {
	records := t.lower(repeats, func(l *launch.List) { t.allReduce(l, &t.sum, rows, a) })
	run := func() { t.runner.Run(records) }
	if rows <= FewRows {
		graph := t.runner.Capture(records)
		defer t.runner.Destroy(graph)
		run = func() { t.runner.Replay(graph) }
	}
	t.Barrier()
	var start time.Time
	for range 2 { // The first run brings the ranks into step.
		start = time.Now()
		t.beginStep()
		run()
		t.Sync()
	}
	took := time.Since(start) / time.Duration(repeats)
	if err := agree(t.group, cmp.Or(t.stream.Err, t.silentRank())); err != nil {
		return 0, err
	}
	all, err := share(t.group, took)
	if err != nil {
		return 0, err
	}
	return all[0], nil
}
