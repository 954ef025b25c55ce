// Synth writes a GGUF file with the true tensor shapes and quant types of a real model and random weights.
// Its text is noise, but an engine does the same work on it as on the real file.
//
//	go run ./tools/synth -shape glm5 -dense 1 -moe 1 -experts 32 out.gguf
//	go run ./tools/synth -shape glm5 -parts 10 -holes out.gguf
package main

import (
	"flag"
	"fmt"
	"os"

	"github.com/lucid/lucid/internal/synth"
)

func main() {
	description := flag.String("shape", "flash", "glm5, flash (GLM-4.7-Flash) or tiny, with any changes, as in tiny,top-k=16")
	dense := flag.Int("dense", -1, "dense layers; -1 is as in the real model")
	moe := flag.Int("moe", -1, "MoE layers; -1 is as in the real model")
	experts := flag.Int("experts", -1, "routed experts in each layer; -1 is as in the real model")
	var options synth.WriteOptions
	flag.IntVar(&options.Parts, "parts", 1, "split into this many files, the first of them without tensors")
	flag.BoolVar(&options.Holes, "holes", false, "leave the weights as holes, which read as zeros and take no disk space")
	flag.Usage = func() {
		fmt.Fprintln(os.Stderr, "usage: synth [flags] OUT.gguf")
		flag.PrintDefaults()
	}
	flag.Parse()
	if flag.NArg() != 1 {
		flag.Usage()
		os.Exit(2)
	}
	for name, given := range map[string]int{"dense": *dense, "moe": *moe, "experts": *experts} {
		if given != -1 {
			*description += fmt.Sprintf(",%s=%d", name, given)
		}
	}
	shape, err := synth.Parse(*description)
	exitOn(err, 2)
	model, err := shape.Model()
	exitOn(err, 2)
	_, err = model.Write(flag.Arg(0), options)
	exitOn(err, 1)
	total, perToken := shape.Bytes()
	fmt.Printf("%.2f GB, of which one token reads %.3f GB\n", float64(total)/1e9, float64(perToken)/1e9)
}

func exitOn(err error, status int) {
	if err != nil {
		fmt.Fprintln(os.Stderr, "synth:", err)
		os.Exit(status)
	}
}
