//go:build unix

package mapped_test

import (
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/lucid/lucid/internal/mapped"
)

const fileSize = 1 << 17

func mapOldFile(t *testing.T) (path string, region *mapped.Region) {
	path = filepath.Join(t.TempDir(), "weights")
	err := errors.Join(os.WriteFile(path, make([]byte, fileSize), 0o600), os.Chtimes(path, time.Time{}, time.Now().Add(-time.Hour)))
	if err == nil {
		region, err = mapped.File(path)
	}
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { region.Close() })
	return path, region
}

func TestIntactNoticesOnlyChangesToTheMappedBytes(t *testing.T) {
	for name, c := range map[string]struct {
		change func(path string) error
		want   string
	}{
		"one byte cut": {func(path string) error { return os.Truncate(path, fileSize-1) }, "from 131072 bytes to 131071"},
		"copied over":  {func(path string) error { return os.WriteFile(path, make([]byte, fileSize), 0o600) }, "written to"},
		"deleted":      {os.Remove, ""},
		"replaced": {func(path string) error {
			return errors.Join(os.WriteFile(path+".new", []byte("x"), 0o600), os.Rename(path+".new", path))
		}, ""},
	} {
		path, region := mapOldFile(t)
		if allocations := testing.AllocsPerRun(10, func() { _ = region.Intact() }); allocations > 0 {
			t.Errorf("a check allocates %v times", allocations)
		}
		if err := c.change(path); err != nil {
			t.Fatal(err)
		}
		err := region.Intact()
		if (err != nil) != (c.want != "") || err != nil && (!strings.Contains(err.Error(), c.want) || !strings.Contains(err.Error(), path)) {
			t.Errorf("%s: got %v, want %q", name, err, c.want)
		}
	}
}

func TestCatchTurnsAFaultIntoAnError(t *testing.T) {
	path, region := mapOldFile(t)
	read := func() {
		if slices.Max(region.Data) != 0 {
			t.Error("the file is not all zeros")
		}
	}
	if err := errors.Join(mapped.Catch(read), os.Truncate(path, 10)); err != nil {
		t.Fatal(err)
	}
	elsewhere := func() {
		var readers mapped.Readers
		readers.Go(read)
		readers.Wait()
	}
	for _, work := range []func(){read, elsewhere} {
		if _, ok := errors.AsType[*mapped.FaultError](mapped.Catch(work)); !ok {
			t.Error("reading past the end was no fault")
		}
	}
}
