// Package hub turns the name of a model on Hugging Face into local files.
//
// It reads and writes the cache of Python's huggingface_hub in that library's layout, so a model that either one
// has downloaded serves both.
package hub

import (
	"context"
	"errors"
	"fmt"
	"os"
	"regexp"
	"strings"
	"sync"
	"time"
)

// Options say where models come from and where they are kept. An empty field takes its value from the environment
// variable named beside it, and then from huggingface_hub's default.
type Options struct {
	Endpoint string // HF_ENDPOINT
	CacheDir string // HF_HUB_CACHE, or hub under HF_HOME
	Token    string // HF_TOKEN, or the file that `hf auth login` writes
	Offline  bool   // HF_HUB_OFFLINE: use only the cache

	// Progress, if set, is told how each download stands. Calls do not overlap. Cached files are not reported.
	Progress func(Progress)
	// Notice, if set, is given one line whenever the user should know why something is slow or stale: a retry, a
	// wait for another process, or the cache standing in for an unreachable hub.
	Notice func(message string)
}

// Progress is the state of one file's download. The first report has the bytes kept from an earlier attempt, and the
// last has Done equal to Size.
type Progress struct {
	File       string // its path in the repository
	Done, Size int64
}

// IsName reports whether s has the form owner/repo[:quant]. A relative path can have that form too, so callers
// look on disk first.
func IsName(s string) bool {
	repo, _, _ := strings.Cut(s, ":")
	// The cache joins owner and repo with "--", so the hub allows it in neither.
	return namePattern.MatchString(s) && !strings.Contains(s, "..") && !strings.Contains(repo, "--")
}

var namePattern = regexp.MustCompile(`^\w[\w.-]{0,95}/\w[\w.-]{0,95}(:[\w./+-]+)?$`)

// Resolve returns the local path of the model owner/repo[:quant], and first downloads what the cache lacks. The
// path is the folder of a safetensors model, or the first part of a GGUF model. A repository that has both gives
// its safetensors unless a quant is named.
func Resolve(ctx context.Context, name string, options Options) (string, error) {
	r, err := newResolver(name, options)
	if err != nil {
		return "", err
	}
	defer r.client.close()
	path, err := r.resolve(ctx)
	if err != nil {
		return "", fmt.Errorf("%s: %w", name, err)
	}
	return path, nil
}

// patienceWithCache is how long the hub may take to list a model that the cache could supply.
const patienceWithCache = 10 * time.Second

// A resolver does the work of one call of Resolve or Peek.
type resolver struct {
	options     Options
	repo, quant string
	client      *client
	cache       cache
	freeSpace   func(dir string) (int64, error)
	callbacks   sync.Mutex
}

func newResolver(name string, options Options) (*resolver, error) {
	if !IsName(name) {
		return nil, fmt.Errorf("%q is not the name of a model on Hugging Face, which is owner/repo or owner/repo:quant", name)
	}
	options, err := options.withEnvironment()
	if err != nil {
		return nil, err
	}
	r := &resolver{options: options, freeSpace: freeSpace}
	r.repo, r.quant, _ = strings.Cut(name, ":")
	r.cache = newCache(options.CacheDir, r.repo)
	r.client, err = newClient(options.Endpoint, options.Token, r.notice)
	return r, err
}

func (r *resolver) resolve(ctx context.Context) (string, error) {
	cached, cacheErr := r.cache.find(r.quant)
	commit, files, err := r.listOrSettle(ctx, cacheErr)
	if err != nil {
		return "", err
	}
	if commit == "" {
		return cached, nil
	}
	model, err := choose(files, r.quant, func(index file) ([]byte, error) {
		if err := r.fetch(ctx, commit, []file{index}); err != nil {
			return nil, err
		}
		return os.ReadFile(r.cache.snapshotPath(commit, index.path))
	})
	if err != nil {
		return "", err
	}
	if err := r.fetch(ctx, commit, model.files); err != nil {
		if cacheErr == nil && !errors.Is(err, context.Canceled) {
			err = fmt.Errorf("%w (HF_HUB_OFFLINE=1 uses the earlier copy in the cache)", err)
		}
		return "", err
	}
	return r.cache.snapshotPath(commit, model.entry), r.cache.setMain(commit)
}

// listOrSettle lists the main branch, or returns no commit if the cached model must do. cacheErr says why there is none.
func (r *resolver) listOrSettle(ctx context.Context, cacheErr error) (commit string, files []file, err error) {
	if r.options.Offline {
		if cacheErr != nil {
			return "", nil, fmt.Errorf("offline, and %w; unset HF_HUB_OFFLINE to download it", cacheErr)
		}
		return "", nil, nil
	}
	commit, files, err = r.list(ctx, cacheErr == nil)
	if err != nil && cacheErr == nil && ctx.Err() == nil {
		r.notice("using the cached %s, which may be out of date: %v", r.repo, err)
		return "", nil, nil
	}
	return commit, files, err
}

// list asks the hub for the main branch. With a copy in the cache it asks once, and briefly.
func (r *resolver) list(ctx context.Context, cached bool) (commit string, files []file, err error) {
	if cached {
		briefly, cancel := context.WithTimeout(ctx, patienceWithCache)
		defer cancel()
		return r.client.list(briefly, r.repo)
	}
	err = r.client.retry(ctx, listAttempts, func() (bool, error) {
		commit, files, err = r.client.list(ctx, r.repo)
		return false, err
	})
	return commit, files, err
}

func (r *resolver) notice(format string, arguments ...any) {
	if r.options.Notice != nil {
		r.callbacks.Lock()
		defer r.callbacks.Unlock()
		r.options.Notice(fmt.Sprintf(format, arguments...))
	}
}

func (r *resolver) progress(f file, done int64) {
	if r.options.Progress != nil {
		r.callbacks.Lock()
		defer r.callbacks.Unlock()
		r.options.Progress(Progress{File: f.path, Done: done, Size: f.size})
	}
}
