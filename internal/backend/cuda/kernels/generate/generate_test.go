package main

import (
	"bytes"
	"os"
	"slices"
	"strings"
	"testing"
)

// outOfDate returns the committed files that the sources would not give.
func outOfDate(t *testing.T, s sources) (files []string) {
	t.Helper()
	want, err := declarations(s)
	if err != nil {
		t.Fatal(err)
	}
	if got, err := os.ReadFile("../" + declarationsFile); err != nil || !bytes.Equal(bytes.ReplaceAll(got, []byte("\r"), nil), want) {
		files = append(files, declarationsFile)
	}
	for _, target := range stale(os.DirFS(".."), s) {
		files = append(files, target.path())
	}
	return files
}

func committedSources(t *testing.T) sources {
	t.Helper()
	s, err := readSources(os.DirFS(".."))
	if err != nil {
		t.Fatal(err)
	}
	return s
}

func TestGeneratedFilesAreCurrent(t *testing.T) {
	if files := outOfDate(t, committedSources(t)); files != nil {
		t.Errorf("%v differ from what the CUDA sources give: run go generate ./internal/backend/cuda/kernels", files)
	}
}

func TestSwappedFieldsAreNoticed(t *testing.T) {
	s := committedSources(t)
	s["rope.cuh"] = strings.Replace(s["rope.cuh"], "int pairs, half_split;", "int half_split, pairs;", 1)
	files := outOfDate(t, s)
	if !slices.Contains(files, declarationsFile) || !slices.Contains(files, "ptx/gemm_thin.sm_90a.ptx") || slices.Contains(files, "ptx/sample.sm_80.ptx") {
		t.Errorf("swapping two of Rope's fields outdates %v", files)
	}
}

func TestUnknownDeclarationsAreRefused(t *testing.T) {
	for _, member := range []string{"bool on;", "int bits : 3;", "char text;", "float** rows;", "int count = 1;", "unsigned int count;"} {
		if _, err := declarations(sources{"a.cu": "\nstruct A {\n" + member + "\n};\nKERNEL(32, a, A) {}"}); err == nil {
			t.Errorf("%s was translated", member)
		}
	}
}
