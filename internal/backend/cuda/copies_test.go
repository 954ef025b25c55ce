package cuda

import (
	"math/rand/v2"
	"slices"
	"testing"

	"pgregory.net/rapid"

	"github.com/lucid/lucid/internal/backend"
	"github.com/lucid/lucid/internal/backend/cuda/driver"
	"github.com/lucid/lucid/internal/backend/cuda/kernels"
	"github.com/lucid/lucid/internal/backend/cuda/launch"
	"github.com/lucid/lucid/internal/program"
)

// pageContents says which page's first contents each page holds, by its address as if it were contiguous.
type pageContents map[driver.Address]driver.Address

func (p pageContents) of(at driver.Address) driver.Address {
	if from, moved := p[at]; moved {
		return from
	}
	return at
}

// However the GPU orders the copies of one launch, and the step among the copies beside it, all must end as if the batch's
// copies had acted in turn before its tokens.
func TestCopiesActAsIfInOrder(t *testing.T) {
	const mostPages = 200
	c := dryRun(t, groupedProgram(), backend.Options{HostPages: mostPages}, nil)
	c.copier.hostPages.reach(c.stream, c.backend.log, mostPages/2)
	bytes := c.cache.layout.Bytes
	place := func(page int32, onHost bool) driver.Address {
		if onHost {
			return driver.AddressOf(&c.copier.hostPages.data[0]).Plus(int(page) * bytes)
		}
		if page < 0 {
			return c.copier.args.Staging.Plus(int(^page) * bytes)
		}
		return c.cache.data.Plus(int(page) * bytes)
	}
	overlapped := 0
	rapid.Check(t, func(t *rapid.T) {
		random := rand.New(rand.NewPCG(rapid.Uint64().Draw(t, "seed"), 0))
		pages := rapid.SampledFrom([]int32{3, 50, mostPages}).Draw(t, "pages")
		batch := &backend.Batch{Tokens: []int32{0}, Sequences: []backend.Sequence{{Position: program.PageSize, Count: 1, Pages: []int32{0, 1}}}}
		want, got := pageContents{}, pageContents{}
		for range rapid.IntRange(1, 300).Draw(t, "copies") {
			next := backend.Copy{Direction: backend.Direction(random.IntN(3)), From: random.Int32N(pages), To: random.Int32N(pages)}
			if n := len(batch.Copies); n > 0 && random.IntN(2) == 0 {
				next = batch.Copies[n-1]
				next.From, next.To = (next.From+1)%pages, (next.To+1)%pages
			}
			batch.Copies = append(batch.Copies, next)
			want[place(next.To, next.Direction == backend.ToHost)] = want.of(place(next.From, next.Direction == backend.FromHost))
		}
		step := func(p pageContents) { p[place(1, false)] = 3*p.of(place(0, false)) + 5*p.of(place(1, false)) }
		run := func(records []launch.Record) {
			for _, r := range records {
				switch r.Kind {
				case launch.Kernel:
					pairs := launch.ArgsOf[kernels.PageCopyArgs](&r).Copies[:r.Grid.X]
					for _, i := range random.Perm(len(pairs)) {
						got[place(pairs[i].To, false)] = got.of(place(pairs[i].From, false))
					}
				case launch.Copy:
					for args, at := launch.ArgsOf[launch.CopyArgs](&r), 0; at < args.Bytes; at += bytes {
						got[args.To.Plus(at)] = got.of(args.From.Plus(at))
					}
				}
			}
		}
		var prologue launch.List
		c.lowerCopies(&prologue, batch)
		beside := c.copier.beside.Records
		before := random.IntN(len(beside) + 1)
		run(slices.Concat(prologue.Records, beside[:before]))
		step(got)
		run(beside[before:])
		step(want)
		for page := range 2 * pages {
			if at := place(page/2, page%2 == 1); got.of(at) != want.of(at) {
				t.Fatalf("page %d (on the host: %t) is wrong", page/2, page%2 == 1)
			}
		}
		overlapped += min(len(beside), 1)
	})
	if overlapped == 0 {
		t.Error("no copy ran beside its step")
	}
}

func TestTheHostsPoolIsPinnedAsItIsUsed(t *testing.T) {
	c := dryRun(t, groupedProgram(), backend.Options{HostPages: 1000}, nil)
	pool := &c.copier.hostPages
	if len(pool.ends) > 0 {
		t.Fatalf("the start pinned up to %v", pool.ends)
	}
	for _, page := range []int32{0, 1, 40} {
		c.reachHostPools([]backend.Copy{{Direction: backend.ToHost, To: page}})
	}
	var l launch.List
	pool.lowerCopy(&l, 30, 5, c.copier.args.Staging, true)
	if want := []int{32 * pool.itemBytes, 64 * pool.itemBytes}; !slices.Equal(pool.ends, want) || len(l.Records) != 2 {
		t.Errorf("the pinned ranges end at %v, want %v, and a copy across two takes %d records", pool.ends, want, len(l.Records))
	}
}
