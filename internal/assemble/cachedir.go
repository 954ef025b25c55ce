package assemble

import (
	"cmp"
	"crypto/sha256"
	"fmt"
	"slices"
	"strings"

	"github.com/lucid/lucid/internal/backend"
	"github.com/lucid/lucid/internal/backend/cpu"
	"github.com/lucid/lucid/internal/bytesize"
	"github.com/lucid/lucid/internal/engine"
	"github.com/lucid/lucid/internal/engine/diskcache"
	"github.com/lucid/lucid/internal/errs"
	"github.com/lucid/lucid/internal/program"
	"github.com/lucid/lucid/internal/weights/checkpoint"
)

// The defaults of [Options.CacheDirSize] and [Options.CacheDirWrites].
const (
	DefaultCacheDirSize   = 256 << 30
	DefaultCacheDirWrites = 1 << 40
)

func (o *Options) cacheDirSize() int64 { return cmp.Or(o.CacheDirSize, DefaultCacheDirSize) }

// stagingPages returns the pages that the tier on disk adds to the host's pool.
func (o *Options) stagingPages() int {
	if o.CacheDir == "" {
		return 0
	}
	return diskcache.StagingPages
}

// A diskTier is the cache's tier on disk. The zero value is none.
type diskTier struct {
	folder *diskcache.Folder
	store  *diskcache.Store
}

// open takes the folder. It comes before the weights are loaded, so that a bad one is reported at once.
func (d *diskTier) open(options Options) (err error) {
	if options.CacheDir == "" {
		return nil
	}
	if options.Cluster != nil {
		return errs.Settingsf("--cache-dir needs all ranks in one process; leave it out, or start lucid without MPI and give --tp")
	}
	if d.folder, err = diskcache.Open(options.CacheDir, options.cacheDirSize()); err != nil {
		return errs.Settingsf("the cache cannot be kept in %s: %w; give --cache-dir another folder", options.CacheDir, err)
	}
	return nil
}

// attach adds the tier to a compiled model's configuration.
func (d *diskTier) attach(source *checkpoint.Checkpoint, compiled *Compiled, options Options) error {
	if d.folder == nil {
		return nil
	}
	if options.Deterministic && compiled.Offloaded && !options.CPUMoE {
		return errs.Settingsf("which experts fit on the GPU varies from start to start, and so would the bits of pages on disk; " +
			"add --cpu-moe, or leave out --deterministic or --cache-dir")
	}
	config := &compiled.Config
	pages, err := diskcache.NewPages(config.Program, compiled.Executor.(backend.HostPooler).HostPools())
	if err != nil {
		return err
	}
	writes := cmp.Or(options.CacheDirWrites, DefaultCacheDirWrites)
	d.store = diskcache.NewStore(d.folder, pages, writes, options.log())
	stats, least := d.store.Stats(), "a page of the cache takes"
	bytes := int64(stats.PageBytes) + d.store.SnapshotBytes()
	if d.store.SnapshotBytes() > 0 {
		least = "a page of the cache and a snapshot take"
	}
	if bytes > options.cacheDirSize() {
		return errs.Settingsf("%s %s on disk; raise --cache-dir-size", least, bytesize.Binary(bytes))
	} else if bytes > writes {
		return errs.Settingsf("%s %s on disk; raise --cache-dir-writes", least, bytesize.Binary(bytes))
	}
	config.Disk, config.CacheRoot = d.store, cacheRoot(source, compiled, pages, options)
	options.log().Info("the cache's tier on disk", "folder", options.CacheDir, "disk_cache_tokens", stats.Pages*program.PageSize,
		"used", bytesize.Binary(stats.Filled*stats.PageBytes), "root", config.CacheRoot[:12])
	return nil
}

// valuesRevision must be raised by any change to what a cached row means, such as a corrected rotation or another number
// format. Pages of earlier releases are then misses. Rounding differently is no such change.
func valuesRevision(config *engine.Config, options Options) int {
	denseLatents := slices.ContainsFunc(config.Program.Ops, func(op program.Op) bool {
		attention, ok := op.(*program.LatentAttention)
		return ok && !attention.Sparse
	})
	if denseLatents && config.Traits.Kind == backend.CUDA && !options.Deterministic && !options.FP8Cache {
		return 2 // Such pages of revision 1 may come from wrong keys in long prompts.
	}
	return 1
}

// cacheRoot hashes all that could change a page's values. Its text is part of the stored format.
func cacheRoot(source *checkpoint.Checkpoint, compiled *Compiled, pages *diskcache.Pages, options Options) string {
	config, hash := &compiled.Config, sha256.New()
	// The shape has the MTP block's rows too, if it runs.
	fmt.Fprintf(hash, "revision %d\nmodel %x\ndevice %s\nfp8 %t\nrows %s\n", valuesRevision(config, options), source.Identity(), config.Traits.Kind, options.FP8Cache, pages.Shape())
	if options.Deterministic {
		hardware := compiled.Backend.Name()
		if config.Traits.Kind == backend.CPU {
			hardware, _, _ = strings.Cut(hardware, ",") // The number of threads changes no bit.
		} else if compiled.Offloaded {
			hardware += ", experts on " + string(cpu.DefaultPath())
		}
		fmt.Fprintf(hash, "build %s\nhardware %s\ntp %d\ndcp %d\n", options.Build, hardware, config.Traits.Ranks, max(config.Program.CacheDegree, 1))
	}
	return fmt.Sprintf("%x", hash.Sum(nil))
}

// Close must come before the executor's.
func (d *diskTier) Close() error {
	if d.store != nil {
		d.store.Close()
	}
	if d.folder != nil {
		return d.folder.Close()
	}
	return nil
}
