package lucid_test

import (
	"context"
	"fmt"
	"log"

	"github.com/lucid/lucid"
	"github.com/lucid/lucid/internal/pico"
)

// modelPath could be any GGUF file, or a name such as "HuggingFaceTB/SmolLM2-135M-Instruct".
func modelPath() string { return pico.Dir() }

func Example() {
	ctx := context.Background()
	model, err := lucid.Open(ctx, modelPath(), lucid.Config{})
	if err != nil {
		log.Fatal(err)
	}
	defer model.Close()

	messages := []lucid.Message{{Role: "user", Content: "What is the capital of France?"}}
	for piece, err := range model.Chat(ctx, messages, lucid.Temperature(0), lucid.Thinking(false)) {
		if err != nil {
			log.Fatal(err)
		}
		fmt.Print(piece.Text)
	}
	// Output: The capital of France is Paris.
}

func ExampleCollect() {
	ctx := context.Background()
	model, err := lucid.Open(ctx, modelPath(), lucid.Config{})
	if err != nil {
		log.Fatal(err)
	}
	defer model.Close()

	reply, err := lucid.Collect(model.Generate(ctx, "Monday, Tuesday, Wednesday,", lucid.Temperature(0), lucid.Stop(", Friday")))
	if err != nil {
		log.Fatal(err)
	}
	fmt.Printf("%q, ended by %s\n", reply.Text, reply.Finish)
	// Output: " Thursday", ended by stop
}
