package doctor

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/lucid/lucid/internal/pico"
)

func TestTheVerdictIgnoresTheFoldersName(t *testing.T) {
	dir := filepath.Join(t.TempDir(), "downloads")
	must(t, os.CopyFS(dir, os.DirFS(pico.Dir())))
	c := open(t, dir)
	must(t, c.Override("glm-dsa.expert_used_count=99"))
	report, err := Examine(t.Context(), c, Options{})
	must(t, err)
	if report.Verdict != Settings {
		t.Errorf("the verdict is %s, for %+v", report.Verdict, report.Checks)
	}
}
