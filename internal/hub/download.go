package hub

import (
	"context"
	"crypto/sha1"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"hash"
	"io"
	"net/http"
	"net/url"
	"os"
	"strings"
	"time"
)

// reportInterval spares the progress callback: a connection delivers only a few kilobytes at a time.
const reportInterval = 50 * time.Millisecond

// A transfer is a partial file, with the hash of what it holds.
type transfer struct {
	file
	out    *os.File
	done   int64
	hash   hash.Hash
	buffer []byte
	report func(done int64)
}

// download continues the partial file at path until it is whole, verified and on disk.
func (r *resolver) download(ctx context.Context, address *url.URL, f file, path string) (err error) {
	out, err := os.OpenFile(path, os.O_RDWR|os.O_CREATE, 0o666)
	if err != nil {
		return unwritable(err)
	}
	defer func() { err = errors.Join(err, out.Close()) }()
	t := &transfer{file: f, out: out, hash: newHash(f), buffer: make([]byte, 1<<20), report: func(done int64) { r.progress(f, done) }}
	if err := t.resume(ctx); err != nil {
		return err
	}
	for resumed := t.done > 0; ; resumed = false {
		t.report(t.done)
		furthest := t.done
		err := r.client.retry(ctx, downloadAttempts, func() (bool, error) {
			before := furthest
			err := t.receive(ctx, r.client, address)
			furthest = max(furthest, t.done)
			return furthest > before, err
		})
		if err != nil {
			return err
		}
		got := hex.EncodeToString(t.hash.Sum(nil))
		if got == f.blob {
			return out.Sync()
		}
		if err := t.restart(); err != nil {
			return err
		}
		if !resumed {
			return wrongHash(got, f)
		}
		r.notice("what an earlier download left of %s was damaged; starting it again", f.path)
	}
}

// newHash returns the hash that names the file, ready for its content.
func newHash(f file) hash.Hash {
	if len(f.blob) == 2*sha256.Size {
		return sha256.New()
	}
	git := sha1.New()
	fmt.Fprintf(git, "blob %d\x00", f.size)
	return git
}

// resume hashes what an earlier download left.
func (t *transfer) resume(ctx context.Context) error {
	for ctx.Err() == nil {
		n, err := t.out.Read(t.buffer)
		t.hash.Write(t.buffer[:n])
		switch t.done += int64(n); {
		case t.done > t.size:
			return t.restart()
		case errors.Is(err, io.EOF):
			return nil
		case err != nil:
			return err
		}
	}
	return context.Cause(ctx)
}

func (t *transfer) restart() error {
	t.done, t.hash = 0, newHash(t.file)
	return t.out.Truncate(0)
}

// receive makes one request for the rest of the file.
func (t *transfer) receive(ctx context.Context, c *client, address *url.URL) error {
	if t.done == t.size {
		return nil
	}
	rest := ""
	if t.done > 0 {
		rest = fmt.Sprintf("%d-", t.done)
	}
	response, err := c.get(ctx, address, rest)
	if err != nil {
		return err
	}
	defer func() { _ = response.Body.Close() }()
	if err := checkRange(response, t.file, t.done); err != nil {
		return err
	}
	if response.StatusCode != http.StatusPartialContent {
		if err := t.restart(); err != nil {
			return err
		}
	}
	var reported time.Time
	for t.done < t.size {
		n, err := response.Body.Read(t.buffer[:min(int64(len(t.buffer)), t.size-t.done)])
		if n > 0 {
			if _, err := t.out.WriteAt(t.buffer[:n], t.done); err != nil {
				return unwritable(err)
			}
			t.hash.Write(t.buffer[:n])
			t.done += int64(n)
			if t.done == t.size || time.Since(reported) >= reportInterval {
				t.report(t.done)
				reported = time.Now()
			}
		}
		if errors.Is(err, io.EOF) {
			err = transientError{error: fmt.Errorf("the server stopped after %d of %d bytes", t.done, t.size)}
		}
		if err != nil && t.done < t.size {
			return err
		}
	}
	return nil
}

// checkRange returns an error unless a response holds the file from the offset that was asked for, or all of it.
func checkRange(response *http.Response, f file, offset int64) error {
	if response.StatusCode == http.StatusPartialContent {
		if given := response.Header.Get("Content-Range"); !strings.HasPrefix(given, fmt.Sprintf("bytes %d-", offset)) {
			return fmt.Errorf("the server sent %q when asked for the bytes from %d: check any proxy or mirror", given, offset)
		}
	} else if length := response.ContentLength; length >= 0 && length != f.size {
		// A proxy's page of excuses must not cost the bytes that have come so far.
		return fmt.Errorf("the server offers %d bytes where the hub lists %d: check any proxy or mirror", length, f.size)
	}
	return nil
}

func wrongHash(got string, f file) error {
	return fmt.Errorf("it came with the hash %s where the hub lists %s, and was discarded: run again, and check any proxy or mirror", got, f.blob)
}
