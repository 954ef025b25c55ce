package load

import (
	"cmp"
	"errors"
	"sync"

	"github.com/lucid/lucid/internal/checkpoint"
	"github.com/lucid/lucid/internal/engine"
	"github.com/lucid/lucid/internal/generate"
)

// A Runtime is a model that takes requests.
type Runtime struct {
	Name      string // of the model
	Device    string // the back end's name
	Engine    *engine.Engine
	Generator *generate.Generator

	close func() error
}

// Start reads and compiles a model, and starts its engine. It takes over the checkpoint, and closes it if it fails.
func Start(c *checkpoint.Checkpoint, options Options) (*Runtime, error) {
	return StartChecked(c, options, func(*Parts, *Compiled) error { return nil })
}

// StartChecked is [Start] with a check, which has the executor to itself before the engine starts, and may refuse it.
func StartChecked(c *checkpoint.Checkpoint, options Options, check func(*Parts, *Compiled) error) (*Runtime, error) {
	// A file that has changed meanwhile is the cause of whatever else went wrong.
	parts, err := Read(c, options)
	if err != nil {
		return nil, errors.Join(cmp.Or(c.Intact(), err), c.Close())
	}
	compiled, err := Compile(parts.Model, options)
	if err != nil {
		return nil, errors.Join(cmp.Or(c.Intact(), err), c.Close())
	}
	if err := check(parts, compiled); err != nil {
		return nil, errors.Join(cmp.Or(c.Intact(), err), compiled.Close(), c.Close())
	}
	compiled.Config.Verify = c.Intact
	e := engine.New(compiled.Executor, compiled.Config)
	return &Runtime{
		Name:   c.Name,
		Device: compiled.Backend.Name(),
		Engine: e,
		Generator: generate.New(generate.Config{
			Engine: e, Tokenizer: parts.Tokenizer, Template: parts.Template, Defaults: parts.Defaults, Logger: options.Log,
		}),
		close: sync.OnceValue(func() error {
			e.Close()
			return errors.Join(compiled.Close(), c.Close())
		}),
	}, nil
}

// Close ends the requests in progress, and releases the device and the files. It may be called more than once.
func (r *Runtime) Close() error { return r.close() }
