package hub

import (
	"cmp"
	"crypto/rand"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

// A cache is one repository's part of huggingface_hub's cache:
//
//	models--owner--repo/blobs/HASH              a file's content; HASH.incomplete until it is verified
//	models--owner--repo/snapshots/COMMIT/PATH   a relative link to a blob
//	models--owner--repo/refs/main               the commit
//	.locks/models--owner--repo/HASH.lock        held by whoever downloads the blob
type cache struct {
	dir, locks string
}

func newCache(root, repo string) cache {
	folder := "models--" + strings.ReplaceAll(repo, "/", "--")
	return cache{dir: filepath.Join(root, folder), locks: filepath.Join(root, ".locks", folder)}
}

func (c cache) blobPath(f file) string    { return filepath.Join(c.dir, "blobs", f.blob) }
func (c cache) partialPath(f file) string { return c.blobPath(f) + ".incomplete" }
func (c cache) lockPath(f file) string    { return filepath.Join(c.locks, f.blob+".lock") }
func (c cache) mainPath() string          { return filepath.Join(c.dir, "refs", "main") }

func (c cache) snapshotPath(commit, path string) string {
	return filepath.Join(c.dir, "snapshots", commit, filepath.FromSlash(path))
}

// sizeOf returns the size of a file, through links, or -1 if there is none.
func sizeOf(path string) int64 {
	info, err := os.Stat(path)
	if err != nil || !info.Mode().IsRegular() {
		return -1
	}
	return info.Size()
}

// inSnapshot reports whether the snapshot has the whole file. The content was verified when it came, and hashing
// hundreds of gigabytes at every start is too dear.
func (c cache) inSnapshot(commit string, f file) bool {
	return sizeOf(c.snapshotPath(commit, f.path)) == f.size
}

func (c cache) hasBlob(f file) bool { return sizeOf(c.blobPath(f)) == f.size }

// link enters a blob in a snapshot.
func (c cache) link(commit string, f file) error {
	if c.inSnapshot(commit, f) {
		return nil
	}
	path := c.snapshotPath(commit, f.path)
	target, err := filepath.Rel(filepath.Dir(path), c.blobPath(f))
	if err != nil {
		return err
	}
	return replace(path, func(temporary string) error {
		// Windows allows symbolic links only to developers, and FAT has no links at all.
		if os.Symlink(target, temporary) == nil || os.Link(c.blobPath(f), temporary) == nil {
			return nil
		}
		return os.Rename(c.blobPath(f), temporary)
	})
}

func (c cache) main() string {
	commit, _ := os.ReadFile(c.mainPath()) // without it, any snapshot will do
	return strings.TrimSpace(string(commit))
}

// setMain records the commit. It writes nothing if that is no news, so that a read-only cache works.
func (c cache) setMain(commit string) error {
	if c.main() == commit {
		return nil
	}
	return replace(c.mainPath(), func(temporary string) error { return os.WriteFile(temporary, []byte(commit), 0o666) })
}

// replace puts at path, in one step, the file that create makes.
func replace(path string, create func(temporary string) error) error {
	if err := os.MkdirAll(filepath.Dir(path), 0o777); err != nil {
		return unwritable(err)
	}
	temporary := path + "." + rand.Text()[:8] + ".tmp"
	err := create(temporary)
	if err == nil {
		err = os.Rename(temporary, path)
	}
	if err != nil {
		_ = os.Remove(temporary)
		return unwritable(err)
	}
	return nil
}

func unwritable(err error) error {
	return fmt.Errorf("cannot write to the cache (HF_HUB_CACHE moves it): %w", err)
}

// find returns the path of a whole model in the cache. It prefers the main branch's snapshot, but a quant that was
// downloaded before the branch last moved is in an older one.
func (c cache) find(quant string) (string, error) {
	var first error
	for _, commit := range c.commits() {
		model, err := choose(c.files(commit), quant, func(index file) ([]byte, error) { return os.ReadFile(c.snapshotPath(commit, index.path)) })
		if err == nil {
			return c.snapshotPath(commit, model.entry), nil
		}
		first = cmp.Or(first, fmt.Errorf("in the cache at %s %w", c.dir, err))
	}
	return "", cmp.Or(first, errors.New("the cache has nothing at "+c.dir))
}

// commits returns the snapshots: the main branch's, and then the newest first.
func (c cache) commits() []string {
	entries, _ := os.ReadDir(filepath.Join(c.dir, "snapshots")) // no folder, no snapshots
	var infos []fs.FileInfo
	for _, entry := range entries {
		if info, err := entry.Info(); err == nil && commitPattern.MatchString(entry.Name()) {
			infos = append(infos, info)
		}
	}
	slices.SortFunc(infos, func(a, b fs.FileInfo) int { return b.ModTime().Compare(a.ModTime()) })
	var commits []string
	main := c.main()
	for _, info := range infos {
		if info.Name() == main {
			commits = slices.Insert(commits, 0, main)
		} else {
			commits = append(commits, info.Name())
		}
	}
	return commits
}

// files lists a snapshot, less what cannot be read and links whose blobs are gone.
func (c cache) files(commit string) []file {
	var files []file
	_ = fs.WalkDir(os.DirFS(c.snapshotPath(commit, "")), ".", func(path string, _ fs.DirEntry, _ error) error {
		if size := sizeOf(c.snapshotPath(commit, path)); size >= 0 {
			files = append(files, file{path: path, size: size})
		}
		return nil
	})
	return files
}
