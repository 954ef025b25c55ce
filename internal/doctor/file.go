package doctor

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"math"
	"regexp"
	"runtime"
	"slices"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/lucid/lucid/internal/checkpoint"
	"github.com/lucid/lucid/internal/quant"
)

const (
	// windowBytes is about how much of a tensor is read at one place.
	windowBytes = 4 << 10
	// leastSample is read of any model, so a small one is read whole.
	leastSample = 256 << 20
	// zeroedBytes is the shortest run of zeros that no trained matrix has.
	zeroedBytes = 64 << 10
	// A matrix whose values are this many times larger or smaller than those of its kind is odd, or is damaged.
	oddRatio, damagedRatio = 30, 1000
)

// A survey is what was seen of one tensor.
type survey struct {
	*checkpoint.Tensor
	read, values int
	squares      float64
	damage       string
}

func (s *survey) rms() float64 { return math.Sqrt(s.squares / float64(max(s.values, 1))) }

func (s *survey) place() Place { return Place{Tensor: s.Name, File: s.File} }

// checkAccount describes the parts and the use of their tensors. Loading has refused whatever was amiss with them.
func checkAccount(c *checkpoint.Checkpoint) Check {
	used, reasons := 0, []string{}
	tensors := c.Tensors()
	for _, tensor := range tensors {
		if tensor.Used {
			used++
		} else if !slices.Contains(reasons, tensor.Reason) {
			reasons = append(reasons, tensor.Reason)
		}
	}
	parts := "in one file"
	if len(c.Parts) > 1 {
		parts = fmt.Sprintf("in %d parts", len(c.Parts))
	}
	check := outcome("file.tensors", Pass, "%s, %s; %d of %d tensors are used", c.Format, parts, used, len(tensors))
	if len(reasons) > 0 {
		check.Detail += " (" + strings.Join(reasons, "; ") + ")"
	}
	return check
}

// checkWeights looks for damage in about budget bytes, spread evenly over the tensors in use.
func checkWeights(ctx context.Context, c *checkpoint.Checkpoint, budget int64, progress func(done, total int64)) []Check {
	var surveys []*survey
	var total int64
	for _, tensor := range c.Tensors() {
		if tensor.Used {
			surveys, total = append(surveys, &survey{Tensor: tensor.Tensor}), total+int64(len(tensor.Data))
		}
	}
	stride := max(1, int(total/budget))
	var next atomic.Int64
	var workers sync.WaitGroup
	var mutex sync.Mutex
	var done, read int64
	for range runtime.GOMAXPROCS(0) {
		workers.Go(func() {
			for i := next.Add(1) - 1; i < int64(len(surveys)) && ctx.Err() == nil; i = next.Add(1) - 1 {
				surveys[i].scan(stride)
				mutex.Lock()
				done, read = done+int64(len(surveys[i].Data)), read+int64(surveys[i].read)
				progress(done, total)
				mutex.Unlock()
			}
		})
	}
	workers.Wait()

	damaged := slices.DeleteFunc(slices.Clone(surveys), func(s *survey) bool { return s.damage == "" })
	if len(damaged) > 0 {
		check := failure("file.weights", File, damaged[0].place(), cureFile, "%s %s", damaged[0].Name, damaged[0].damage)
		if len(damaged) > 1 {
			check.Detail += fmt.Sprintf("; %d more tensors are damaged", len(damaged)-1)
		}
		return []Check{check}
	}
	extent := "every byte"
	if read < total {
		extent = fmt.Sprintf("a sample of %.2g%% (--full reads all)", 100*float64(read)/float64(total))
	}
	return []Check{outcome("file.weights", Pass, "%s was read, with no NaN, infinity or zeroed stretch", extent), checkStatistics(surveys)}
}

// scan reads one window in every stride, and at least a few of a small tensor.
func (s *survey) scan(stride int) {
	const fewestWindows = 8
	blockValues, blockBytes := s.Type.Block()
	window := max(1, windowBytes/blockBytes) * blockBytes
	step := window * max(1, min(stride, len(s.Data)/window/fewestWindows))
	decoded, zeros := make([]float32, window/blockBytes*blockValues), make([]byte, window)
	excused := 0 // zeros before this offset have been measured
	for start := 0; start < len(s.Data) && s.damage == ""; start += step {
		data := s.Data[start:min(start+window, len(s.Data))]
		s.read += len(data)
		if bytes.Equal(data, zeros[:len(data)]) {
			if start >= excused {
				excused = s.measureZeros(start)
			}
			continue
		}
		values := decoded[:len(data)/blockBytes*blockValues]
		quant.Decode(s.Type, values, data)
		squares := 0.0
		for _, x := range values {
			squares += float64(x) * float64(x)
		}
		if math.IsNaN(squares) || math.IsInf(squares, 0) {
			i := slices.IndexFunc(values, nonFinite)
			s.damage = fmt.Sprintf("has the value %v in its %v block at byte %d", values[i], s.Type, start+i/blockValues*blockBytes)
		}
		s.squares, s.values = s.squares+squares, s.values+len(values)
	}
}

// measureZeros decides whether the run of zeros around an offset is damage, and returns its end.
func (s *survey) measureZeros(offset int) int {
	start, end := len(bytes.TrimRight(s.Data[:offset], "\x00")), len(s.Data)-len(bytes.TrimLeft(s.Data[offset:], "\x00"))
	whole, row := end-start == len(s.Data), s.Type.RowBytes(s.Shape[0])
	// A run may take in a few zeros of its neighbours by chance.
	const chance = 8
	wholeRows := (start+chance)%row <= chance && end%row <= chance
	switch {
	case strings.HasSuffix(s.Name, ".bias"):
	case whole:
		s.damage = "is all zeros, as an unfinished download leaves it"
	case wholeRows && (s.Name == "token_embd.weight" || s.Name == "output.weight"): // tokens that pad the vocabulary
	case end-start >= zeroedBytes:
		s.damage = fmt.Sprintf("has %d zero bytes in a row from its byte %d, as a broken download leaves", end-start, start)
	}
	return end
}

// checkStatistics compares each matrix with the same one of the other layers. Norms differ too much to be compared.
func checkStatistics(surveys []*survey) Check {
	const name, fewestPeers = "file.statistics", 3
	layer, kinds := regexp.MustCompile(`^blk\.\d+\.`), map[string][]*survey{}
	for _, s := range surveys {
		if len(s.Shape) > 1 && s.values > 0 {
			kind := layer.ReplaceAllString(s.Name, "")
			kinds[kind] = append(kinds[kind], s)
		}
	}
	var worst *survey
	ratio, usual := 1.0, 0.0
	for _, peers := range kinds {
		if len(peers) < fewestPeers {
			continue
		}
		slices.SortFunc(peers, func(a, b *survey) int { return cmp.Compare(a.rms(), b.rms()) })
		median := peers[len(peers)/2].rms()
		for _, s := range peers {
			if r := max(s.rms()/median, median/s.rms()); r > ratio {
				worst, ratio, usual = s, r, median
			}
		}
	}
	if ratio < oddRatio {
		return outcome(name, Pass, "each matrix is within a factor of %.1f of those of its kind", ratio)
	}
	check := failure(name, File, worst.place(), cureFile, "the values of %s have a root mean square of %.3g, and those of its kind %.3g",
		worst.Name, worst.rms(), usual)
	if ratio < damagedRatio {
		check.Status = Warn
	}
	return check
}
