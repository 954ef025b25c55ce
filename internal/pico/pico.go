// Package pico gives tests pico-glm5, a small trained model with GLM-5's architecture, and the outputs that
// transformers computes from it. tools/pico-glm5 describes the model and holds its recipe.
//
// The model's files lie under package embedded, which this package does not import, so that test binaries stay small.
package pico

import (
	"fmt"
	"os"
	"path/filepath"
)

// Dir returns the folder that holds the model's GGUF parts and nothing else. It looks for the checkout at or above
// the working directory, so that it also serves a test binary built elsewhere, and panics if there is none.
func Dir() string {
	start, err := os.Getwd()
	if err != nil {
		panic(fmt.Errorf("pico: %w", err))
	}
	for root := start; ; root = filepath.Dir(root) {
		dir := filepath.Join(root, "internal", "pico", "embedded", "pico-glm5")
		if exists(filepath.Join(root, "go.mod")) && exists(dir) {
			return dir
		}
		if root == filepath.Dir(root) {
			panic(fmt.Errorf("pico: %s is not inside a checkout of lucid: run the test from its package's folder", start))
		}
	}
}

func exists(path string) bool {
	_, err := os.Stat(path)
	return err == nil
}
