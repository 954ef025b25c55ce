package doctor

import (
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
	"github.com/lucid/lucid/internal/mapped"
	"github.com/lucid/lucid/internal/quant"
)

const (
	// windowBytes is about how much of a tensor is read at one place.
	windowBytes = 4 << 10
	// leastSample is read of any model, so a small one is read whole.
	leastSample = 256 << 20
	// zeroedBytes is the shortest run of zeros that no trained matrix has.
	zeroedBytes = 64 << 10
	// absurd is more than any weight of a trained matrix. MXFP4's scale has no infinity, and its NaN is read as 2^127.
	absurd = 1e9
	// A matrix whose values are this many times larger or smaller than those of its kind is odd, or is damaged.
	oddRatio, damagedRatio = 30, 1000
)

// A survey is what was seen of one tensor.
type survey struct {
	*checkpoint.Tensor
	read, values int
	squares      float64
	damage       string
	offset       int // of the damage
}

func (s *survey) rms() float64 { return math.Sqrt(s.squares / float64(max(s.values, 1))) }

func (s *survey) place() Place { return Place{Tensor: s.Name, File: s.FileAt(s.offset)} }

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

// checkWeights looks for damage in one of every stride bytes, spread evenly over the tensors in use.
func checkWeights(ctx context.Context, c *checkpoint.Checkpoint, stride int, progress func(done, total int64)) []Check {
	var surveys []*survey
	var total int64
	for _, tensor := range c.Tensors() {
		if tensor.Used {
			surveys, total = append(surveys, &survey{Tensor: tensor.Tensor}), total+int64(tensor.Bytes())
		}
	}
	var next atomic.Int64
	var workers mapped.Readers
	var mutex sync.Mutex
	var done, read int64
	for range runtime.GOMAXPROCS(0) {
		workers.Go(func() {
			for i := next.Add(1) - 1; i < int64(len(surveys)) && ctx.Err() == nil; i = next.Add(1) - 1 {
				surveys[i].scan(stride)
				mutex.Lock()
				done, read = done+int64(surveys[i].Bytes()), read+int64(surveys[i].read)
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

// A reader decodes a tensor a window at a time.
type reader struct {
	*checkpoint.Tensor
	size, window            int // in bytes
	blockValues, blockBytes int
	data                    []byte
	values                  []float32
}

func newReader(t *checkpoint.Tensor) *reader {
	r := &reader{Tensor: t, size: t.Bytes()}
	r.blockValues, r.blockBytes = t.Type.Block()
	r.window = max(1, windowBytes/r.blockBytes) * r.blockBytes
	r.data, r.values = make([]byte, r.window), make([]float32, r.window/r.blockBytes*r.blockValues)
	return r
}

// at returns the window that starts at an offset. Both results are valid until the next call.
func (r *reader) at(offset int) (data []byte, values []float32) {
	data = r.data[:min(r.window, r.size-offset)]
	r.ReadAt(data, offset)
	values = r.values[:len(data)/r.blockBytes*r.blockValues]
	quant.Decode(r.Type, values, data)
	return data, values
}

func notZero(x float32) bool { return x != 0 }

// scan reads one window in every stride, and at least a few of a small tensor. It goes by the decoded values, which in
// every type are zero where the bytes are, and not finite where a scale is not.
func (s *survey) scan(stride int) {
	const fewestWindows = 8
	r := newReader(s.Tensor)
	step := r.window * max(1, min(stride, r.size/r.window/fewestWindows))
	excused := 0 // zeros before this offset have been measured
	for start := 0; start < r.size && s.damage == ""; start += step {
		data, values := r.at(start)
		s.read += len(data)
		squares := 0.0
		for _, x := range values {
			squares += float64(x) * float64(x)
		}
		limit := float32(math.MaxFloat32)
		if len(s.Shape) > 1 {
			limit = absurd
		}
		bad, value := hiddenNaN(s.Type, data), math.NaN()
		if !(squares <= float64(limit)*float64(limit)) {
			if i := slices.IndexFunc(values, func(x float32) bool { return !(max(x, -x) <= limit) }); i >= 0 {
				bad, value = i/r.blockValues, float64(values[i])
			}
		}
		switch {
		case bad >= 0:
			s.offset = start + bad*r.blockBytes
			s.damage = fmt.Sprintf("has the value %.3g in its %v block at byte %d", value, s.Type, s.offset)
		case squares > 0:
			s.squares, s.values = s.squares+squares, s.values+len(values)
		case start >= excused:
			excused = s.measureZeros(r, start)
		}
	}
}

// hiddenNaN returns the first block of NVFP4 with a scale that is NaN, which ggml reads as a number, or -1.
func hiddenNaN(kind quant.Type, data []byte) int {
	const scales, nan = 4, 0x7f
	if kind != quant.NVFP4 && kind != quant.ScaledNVFP4 {
		return -1
	}
	_, size := kind.Block()
	_, inner := quant.NVFP4.Block()
	for block := 0; block*size < len(data); block++ {
		for part := range slices.Chunk(data[block*size:][size%inner:size], inner) {
			if slices.ContainsFunc(part[:scales], func(scale byte) bool { return scale&nan == nan }) {
				return block
			}
		}
	}
	return -1
}

// measureZeros decides whether the run of zeros around a window is damage, and returns its end. It does not follow a
// run far, since most of an unfinished download may be one.
func (s *survey) measureZeros(r *reader, offset int) int {
	reach, vocabulary := 2<<20, s.Name == "token_embd.weight" || s.Name == "output.weight"
	if vocabulary {
		reach = 256 << 20
	}
	start, end := offset, offset
	for ; start > 0 && offset-start < reach; start -= r.window {
		_, values := r.at(start - r.window)
		if slices.Reverse(values); slices.ContainsFunc(values, notZero) {
			start -= slices.IndexFunc(values, notZero) / r.blockValues * r.blockBytes
			break
		}
	}
	for ; end < r.size && end-offset < reach; end = min(end+r.window, r.size) {
		if _, values := r.at(end); slices.ContainsFunc(values, notZero) {
			end += slices.IndexFunc(values, notZero) / r.blockValues * r.blockBytes
			break
		}
	}
	// A run may take in a few zeros of its neighbours by chance.
	const chance = 8
	row := s.Type.RowBytes(s.Shape[0])
	wholeRows := (start+chance)%row <= chance && end%row <= chance && end-offset < reach
	switch s.offset = offset; {
	case strings.HasSuffix(s.Name, ".bias"):
	case end-start == r.size:
		s.damage = "is all zeros, as an unfinished download leaves it"
	case wholeRows && vocabulary: // tokens that pad it
	case end-start >= zeroedBytes:
		s.damage = fmt.Sprintf("has at least %d zero bytes in a row from its byte %d, as a broken download leaves", end-start, start)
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
