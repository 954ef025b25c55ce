package kernels

import (
	"bytes"
	"fmt"
	"io/fs"
	"os"
	"regexp"
	"strconv"
	"strings"
	"testing"

	"github.com/lucid/lucid/internal/weights/quant"
)

// Go and nvcc must also pad the generated structs alike.
func TestArgumentsMatchThePTX(t *testing.T) {
	entry := regexp.MustCompile(`\.entry (\w+)\(\s*\.param \.align 8 \.b8 \w+\[(\d+)\]\s*\)`)
	for module, ids := range byModule() {
		for _, capability := range []int{80, 89, 90, 100, 120} {
			text, err := moduleText(module, capability)
			if err != nil {
				t.Fatal(err)
			}
			sizes := map[string]string{}
			for _, match := range entry.FindAllStringSubmatch(string(text), -1) {
				sizes[match[1]] = match[2]
			}
			if len(sizes) != len(ids) {
				t.Errorf("%s for sm_%d has %d kernels, and Go names %d", module, capability, len(sizes), len(ids))
			}
			for _, id := range ids {
				if sizes[id.String()] != strconv.Itoa(int(id.Args().Size())) {
					t.Errorf("%s for sm_%d takes %q bytes, and Go passes %d", id.String(), capability, sizes[id.String()], id.Args().Size())
				}
			}
		}
	}
}

func TestEachGPUGetsPTXThatItCanRun(t *testing.T) {
	target := regexp.MustCompile(`\.target (\w+)`)
	for capability, want := range map[int]string{80: "sm_80", 86: "sm_80", 89: "sm_80", 90: "sm_90a", 100: "sm_90", 120: "sm_90"} {
		text, err := moduleText("gemm_thin", capability)
		if err != nil {
			t.Fatal(err)
		}
		if got := string(target.FindSubmatch(text)[1]); got != want {
			t.Errorf("compute capability %d gets %s, not %s", capability, got, want)
		}
	}
}

func TestTypesAreNumberedAsInPackageQuant(t *testing.T) {
	header, err := os.ReadFile("formats/types.cuh")
	if err != nil {
		t.Fatal(err)
	}
	for _, kind := range quant.Supported() {
		if kind == quant.Q2_0 { // It reaches the kernels as Q4_0.
			continue
		}
		name := strings.Replace(kind.String(), "Scaled", "SCALED_", 1)
		if line := fmt.Sprintf("TYPE_%s = %d,", name, int(kind)); !bytes.Contains(header, []byte(line)) {
			t.Errorf("formats/types.cuh lacks %s", line)
		}
	}
}

// nvcc 12.4 can drop the sum that makes an address and keep its use, and the assembler then takes any register for it.
func TestEveryRegisterThatIsReadIsWritten(t *testing.T) {
	instruction := regexp.MustCompile(`(?m)(?:^|[{;]) *(@\S+ )?([a-z][\w.:]*)\s+(\{[^}]*\}|[^,;\n]*)([^;\n]*)`)
	register := regexp.MustCompile(`%(?:r[ds]?|fd?|p)\d+`)
	files, err := fs.Glob(ptx, "ptx/*.ptx")
	if err != nil || len(files) == 0 {
		t.Fatal(files, err)
	}
	for _, file := range files {
		t.Run(file, func(t *testing.T) {
			t.Parallel()
			text, _ := ptx.ReadFile(file)
			for kernel := range strings.SplitSeq(string(text), ".entry ") {
				written := map[string]bool{}
				for _, m := range instruction.FindAllStringSubmatch(kernel, -1) {
					for _, name := range register.FindAllString(m[3], -1) {
						written[name] = written[name] || m[3][0] != '['
					}
				}
				for _, name := range register.FindAllString(kernel, -1) {
					if !written[name] {
						t.Fatalf("%s reads %s, which nothing writes: compute it another way", kernel[:strings.Index(kernel, "(")], name)
					}
				}
			}
		})
	}
}
