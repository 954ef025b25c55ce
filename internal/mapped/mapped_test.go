package mapped_test

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/lucid/lucid/internal/mapped"
)

func TestFile(t *testing.T) {
	for _, content := range []string{"", "weights"} {
		path := filepath.Join(t.TempDir(), "file")
		if err := os.WriteFile(path, []byte(content), 0o400); err != nil {
			t.Fatal(err)
		}
		region, err := mapped.File(path)
		if err != nil || string(region.Data) != content {
			t.Fatalf("got %v and %v, want %q", region, err, content)
		}
		for range 2 {
			if err := region.Close(); err != nil || region.Data != nil {
				t.Errorf("closing gave %v and left %d bytes", err, len(region.Data))
			}
		}
	}
	if _, err := mapped.File(t.TempDir()); err == nil {
		t.Error("a folder was mapped")
	}
}

func TestAnonymous(t *testing.T) {
	region, err := mapped.Anonymous(5000)
	if err != nil {
		t.Fatal(err)
	}
	defer region.Close()
	if region.Data[4999]++; len(region.Data) != 5000 || region.Data[4999] != 1 {
		t.Error("the memory is not 5,000 writable zeros")
	}
	if _, err := mapped.Anonymous(1 << 62); err == nil {
		t.Error("more memory than any machine has was granted")
	}
}
