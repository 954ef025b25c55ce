package cuda

import (
	"regexp"
	"strconv"
	"testing"
)

// The Go structs mirror the kernels' arguments by hand. This catches most slips without a GPU.
func TestArgumentsMatchThePTX(t *testing.T) {
	entry := regexp.MustCompile(`\.entry (\w+)\(\s*\.param \.align 8 \.b8 \w+\[(\d+)\]\s*\)`)
	for module, symbols := range new(kernels).byModule() {
		for _, capability := range []int{80, 89, 90, 100, 120} {
			text, err := moduleText(module, capability)
			if err != nil {
				t.Fatal(err)
			}
			sizes := map[string]string{}
			for _, match := range entry.FindAllStringSubmatch(string(text), -1) {
				sizes[match[1]] = match[2]
			}
			if len(sizes) != len(symbols) {
				t.Errorf("%s for sm_%d has %d kernels, and Go names %d", module, capability, len(sizes), len(symbols))
			}
			for _, s := range symbols {
				if sizes[s.name] != strconv.Itoa(int(s.argBytes)) {
					t.Errorf("%s for sm_%d takes %q bytes, and Go passes %d", s.name, capability, sizes[s.name], s.argBytes)
				}
			}
		}
	}
}

func TestEachGPUGetsPTXThatItCanRun(t *testing.T) {
	target := regexp.MustCompile(`\.target (\w+)`)
	for capability, want := range map[int]string{80: "sm_80", 86: "sm_80", 89: "sm_80", 90: "sm_90a", 100: "sm_90", 120: "sm_90"} {
		text, err := moduleText("wide", capability)
		if err != nil {
			t.Fatal(err)
		}
		if got := string(target.FindSubmatch(text)[1]); got != want {
			t.Errorf("compute capability %d gets %s, not %s", capability, got, want)
		}
	}
}
