// Package dialect holds what the dialects of the HTTP API share: running a request, the fields that they spell
// alike, and the view of a reply as a row of blocks.
package dialect

import (
	"errors"
	"log/slog"
	"strings"

	"github.com/lucid/lucid/internal/generate"
	"github.com/lucid/lucid/internal/server/wire"
)

// Run starts a request, has it answered, and cancels whatever is left of it.
func Run(call *wire.Call, generator *generate.Generator, request generate.Request, answer func(*generate.Stream) error) error {
	stream, err := generator.Start(call.Context(), request)
	call.ReleaseBody()
	if err != nil {
		return err
	}
	defer stream.Close()
	err = answer(stream)
	call.Log = append(call.Log, slog.Bool("stream", call.Streaming()))
	call.Log = append(call.Log, stream.Summary()...)
	for choice := 0; call.LogPrompts && choice < stream.Choices(); choice += max(request.N, 1) {
		prompt, _ := generator.Decode(stream.Prompt(choice)) // Start has checked the tokens
		call.Log = append(call.Log, slog.String("prompt", prompt))
	}
	return err
}

// Rename gives the field in one of the core's errors a dialect's name for it, and returns the error. The core uses the
// names of OpenAI's chat. Indices are dropped, as its lists are not the dialect's.
func Rename(err error, names map[string]string) error {
	rename := func(field *string) {
		root, _, _ := strings.Cut(*field, "[")
		if name, ok := names[root]; ok {
			*field = name
		}
	}
	if fault, ok := errors.AsType[*generate.RequestError](err); ok {
		rename(&fault.Field)
	} else if fault, ok := errors.AsType[*generate.ContextError](err); ok {
		rename(&fault.Field)
	}
	return err
}
