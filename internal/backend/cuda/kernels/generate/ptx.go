package main

import (
	"bytes"
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"slices"
	"strings"
	"sync"
)

// With -fmad=false one expression rounds alike in every kernel that has it, so fused multiply-adds are written out.
const nvccFlags = "-std=c++17 -ptx -fmad=false -Werror all-warnings"

// A target is one PTX file. Its first line is stamp, a hash of the code that it was compiled from.
type target struct{ module, arch, stamp string }

func (t target) path() string { return fmt.Sprintf("ptx/%s.sm_%s.ptx", t.module, t.arch) }

func (s sources) targets(module string) []target {
	files, code := s.included(module), nvccFlags
	for _, file := range files {
		code += "\n" + strings.Join(strings.Fields(s[file]), " ")
	}
	stamp := fmt.Sprintf("// sources %x", sha256.Sum256([]byte(code)))
	targets := []target{{module, "80", stamp}, {module, "90", stamp}}
	if slices.Contains(files, "wgmma.cuh") && module != "gemm" { // Hopper has gemm_loaded in its place.
		targets = append(targets, target{module, "90a", stamp})
	}
	return targets
}

// stale returns the PTX files that are missing, or were compiled from other code.
func stale(folder fs.FS, s sources) (targets []target) {
	for _, module := range s.modules() {
		for _, t := range s.targets(module) {
			if text, err := fs.ReadFile(folder, t.path()); err != nil || !bytes.HasPrefix(text, []byte(t.stamp)) {
				targets = append(targets, t)
			}
		}
	}
	return targets
}

func compile(targets []target) error {
	if len(targets) == 0 {
		return nil
	}
	nvcc, _ := exec.LookPath("nvcc")
	// A driver refuses PTX newer than itself, and that of 12.4 runs on drivers from 550 on.
	if version, err := exec.Command(nvcc, "--version").Output(); err != nil || !bytes.Contains(version, []byte("release 12.4,")) {
		return errors.New("the kernels are compiled with nvcc 12.4: put it first on PATH")
	}
	failures, cores := make([]error, len(targets)), make(chan struct{}, runtime.GOMAXPROCS(0))
	var compiling sync.WaitGroup
	for i, t := range targets {
		cores <- struct{}{}
		compiling.Go(func() {
			failures[i] = t.compile(nvcc)
			<-cores
		})
	}
	compiling.Wait()
	return errors.Join(failures...)
}

func (t target) compile(nvcc string) error {
	headers := filepath.Join(filepath.Dir(nvcc), "../targets/x86_64-linux/include") // where conda-forge keeps them
	args := append(strings.Fields(nvccFlags), "-I"+headers, "-arch=compute_"+t.arch, "-o", t.path(), t.module+".cu")
	if output, err := exec.Command(nvcc, args...).CombinedOutput(); err != nil {
		return fmt.Errorf("%s: %w\n%s", t.path(), err, output)
	}
	text, err := os.ReadFile(t.path())
	if err != nil {
		return err
	}
	return os.WriteFile(t.path(), []byte(t.stamp+"\n"+shorten(string(text))), 0o644)
}

// nvcc's names for local functions hold a hash of the checkout's path.
var pathHash = regexp.MustCompile(`_INTERNAL_[0-9a-f]{8}_`)

// shorten drops white space and comments that repeat, which are a quarter of what nvcc writes.
func shorten(ptx string) string {
	var short strings.Builder
	for line := range strings.Lines(ptx) {
		line = strings.Join(strings.Fields(line), " ")
		if line != "" && line != "// begin inline asm" && line != "// end inline asm" {
			short.WriteString(strings.ReplaceAll(line, ", ", ",") + "\n")
		}
	}
	return pathHash.ReplaceAllString(short.String(), "_INTERNAL_00000000_")
}
