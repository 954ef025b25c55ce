package collective

import (
	"errors"
	"fmt"
	"log/slog"
	"math"
	"math/rand/v2"
	"os"
	"sync"
	"testing"
	"time"

	"github.com/lucid/lucid/internal/backend"
	"github.com/lucid/lucid/internal/backend/cuda/driver"
	"github.com/lucid/lucid/internal/backend/cuda/kernels"
	"github.com/lucid/lucid/internal/backend/cuda/launch"
	"github.com/lucid/lucid/internal/backend/parallel"
)

func widen(half uint16) float32 { return math.Float32frombits(uint32(half) << 16) }

func roundToBF16(x float32) float32 {
	bits := math.Float32bits(x)
	return widen(uint16((bits + 0x7fff + bits>>16&1) >> 16))
}

// Every algorithm must give the bits of a sum in rank order, or --deterministic would depend on the trial's timings.
func TestEveryAlgorithmGivesTheSameBits(t *testing.T) {
	for _, c := range [][2]int{{3, 5}, {4, 5}, {4, 40}, {8, 2}} { // Two shots poll only with a power of two, and few rows.
		t.Run(fmt.Sprint(c[0], " ranks, ", c[1], " rows"), func(t *testing.T) { sameBits(t, c[0], c[1]) })
	}
}

func sameBits(t *testing.T, ranks, rows int) {
	const width = 1100
	devices, err := driver.Devices()
	if err != nil && os.Getenv("LUCID_TEST_GPU") != "1" {
		t.Skipf("needs a GPU: %v", err)
	} else if err != nil {
		t.Fatal(err)
	}
	random, stride := rand.New(rand.NewPCG(1, 2)), kernels.Stride(width)
	parts, want := make([][]uint16, ranks), make([]float32, rows*stride)
	for rank := range parts {
		parts[rank] = make([]uint16, rows*stride)
		for i := range want {
			if i%stride < width && i/4%7 != 0 { // Runs of zeros must not look like parts that have not come.
				parts[rank][i] = uint16(math.Float32bits(float32(random.NormFloat64()*math.Exp(3*random.NormFloat64()))) >> 16)
				want[i] += widen(parts[rank][i])
			}
		}
	}
	var running sync.WaitGroup
	for rank, group := range parallel.NewGroup(ranks) {
		running.Go(func() {
			err := onRank(devices[0], group, rows, width, func(c *Communicator, step func(func(*launch.List))) error {
				sum := &AllReduce{Part: driver.Upload(c.memory, parts[rank]), Stride: stride, Width: width}
				sum.To = kernels.Sink{Values: driver.Allocate[float32](c.memory, rows*stride), Stride: int32(stride)}
				c.Barrier()
				one, two, copied := algorithm{Shots: 1}, algorithm{Shots: 2}, algorithm{2, byCopyEngines}
				for _, a := range []algorithm{one, two, one, one, two, two, copied, copied, two, one} {
					if a == one && !c.allows(a, rows, width) {
						continue
					}
					c.stream.Clear(sum.To.Values, driver.SizeOf[float32](rows*stride))
					step(func(l *launch.List) { c.allReduce(l, sum, rows, a) })
					for i, got := range driver.Read[float32](c.stream, sum.To.Values, rows*stride) {
						if got != roundToBF16(want[i]) {
							return fmt.Errorf("%v: value %d is %v, want %v", a, i, got, roundToBF16(want[i]))
						}
					}
				}
				return nil
			})
			if err != nil {
				t.Errorf("rank %d: %v", rank, err)
				group.(parallel.Breaker).Break(err)
			}
		})
	}
	running.Wait()
}

func onRank(device driver.Device, group backend.Group, rows, width int, test func(*Communicator, func(func(*launch.List))) error) error {
	context, err := device.Open()
	if err != nil {
		return err
	}
	modules := kernels.NewModules(device.Capability, device.SharedBytes)
	modules.Context = context
	defer context.Leave()
	if err := errors.Join(modules.Load(), context.Enter()); err != nil {
		return err
	}
	runner, memory := launch.NewRunner(modules)
	c := New(runner, memory, group.Rank(), Options{Ranks: group.Size(), Timeout: 10 * time.Second, Log: slog.New(slog.DiscardHandler)})
	c.Join(group)
	c.ReserveAllReduce(rows, width)
	c.Allocate()
	if err := c.Connect(); err != nil {
		return err
	}
	if c.stream.Err == nil {
		err = test(c, func(add func(*launch.List)) {
			t := &trial{Communicator: c}
			t.beginStep()
			runner.Run(t.lower(1, add))
			c.Sync()
		})
	}
	if err == nil {
		c.Barrier()
	}
	return errors.Join(err, memory.Close(), modules.Unload(), context.Close())
}
