package main

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"hash/crc32"
	"net"
	"os"
	"os/signal"
	"runtime/debug"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/spf13/cobra"

	"github.com/lucid/lucid/internal/engine"
	"github.com/lucid/lucid/internal/server"
)

const (
	// shutdownGrace is how long requests in progress may by default go on after a signal.
	shutdownGrace = 5 * time.Second
	// releasePatience is how long the device may then take to be released, since a failed GPU's driver may never return.
	// Together they are under the 10 s that Docker allows.
	releasePatience = 3 * time.Second
)

type serveFlags struct {
	modelFlags
	host                   string
	port                   uint16
	apiKey, servedAs       string
	noSelfTest, logPrompts bool
	origins                []string
	shutdownTimeout        time.Duration
}

func (a *app) serveCommand() *cobra.Command {
	var f serveFlags
	command := &cobra.Command{
		Use:   "serve [MODEL]",
		Short: "Answer OpenAI and Anthropic clients over HTTP, and serve a chat page",
		Long:  "Answer OpenAI and Anthropic clients over HTTP, with a chat page at / and Prometheus's measures at /metrics,\nuntil SIGINT or SIGTERM.\n\n" + modelHelp,
		Example: `  lucid serve
  lucid serve GLM-4.7-Flash-Q4_K_M.gguf --ctx 32K
  lucid serve unsloth/GLM-4.7-Flash-GGUF:Q4_K_M --host 0.0.0.0 --api-key "$KEY"`,
		Args: cobra.MaximumNArgs(1),
		RunE: func(command *cobra.Command, args []string) error {
			if err := a.prepare(command, &f.modelFlags, args); err != nil {
				return err
			}
			// An unset shell variable must not open the server to all.
			if command.Flags().Changed("api-key") && f.apiKey == "" {
				return usagef("--api-key is empty; leave it out to serve without a key")
			}
			if f.host == "" {
				return usagef("--host is empty; 0.0.0.0 listens on every interface")
			}
			if f.shutdownTimeout < 0 {
				return usagef("--shutdown-timeout cannot be negative")
			}
			f.apiKey = cmp.Or(f.apiKey, os.Getenv("LUCID_API_KEY"))
			return a.serve(command.Context(), &f)
		},
	}
	flags := command.Flags()
	flags.StringVar(&f.host, "host", "127.0.0.1", "`address` to listen on")
	flags.Uint16Var(&f.port, "port", 8000, "`port` to listen on; 0 takes a free one")
	flags.StringVar(&f.apiKey, "api-key", "", "`key` that clients must send (default $LUCID_API_KEY, or none)")
	flags.StringVar(&f.servedAs, "served-model-name", "", "the model's `name` in responses (default its own)")
	flags.Func("allowed-origins", "other `sites` whose pages may call the server, as in http://localhost:3000,https://chat.example", f.addOrigins)
	flags.DurationVar(&f.shutdownTimeout, "shutdown-timeout", shutdownGrace, "`time` that running requests have to finish after a signal")
	flags.BoolVar(&f.logPrompts, "log-prompts", false, "log each prompt, as the chat template made it")
	flags.BoolVar(&f.noSelfTest, "no-self-test", false, "serve without first checking the engine against scalar code")
	f.addFlags(command, "the model's, or what fits in memory")
	return command
}

// addOrigins takes a list with commas, or in JSON as vLLM does.
func (f *serveFlags) addOrigins(list string) error {
	var items []string
	if json.Unmarshal([]byte(list), &items) != nil {
		items = strings.Split(list, ",")
	}
	for _, item := range items {
		origin, err := server.ParseOrigin(strings.TrimSpace(item))
		if err != nil {
			return err
		}
		f.origins = append(f.origins, origin)
	}
	return nil
}

func (a *app) serve(ctx context.Context, f *serveFlags) error {
	listener, err := new(net.ListenConfig).Listen(ctx, "tcp", net.JoinHostPort(f.host, strconv.Itoa(int(f.port))))
	if err != nil {
		return fmt.Errorf("%w; choose another --host or --port", err)
	}
	return a.serveOn(ctx, listener, f, a.startTested)
}

// A starter makes the model ready while the port is open already.
type starter func(ctx context.Context, f *serveFlags, address net.Addr, front *server.Front) (*servedModel, error)

// serveOn answers until a signal comes or the model fails.
func (a *app) serveOn(ctx context.Context, listener net.Listener, f *serveFlags, start starter) error {
	began := time.Now()
	ctx, stop := signal.NotifyContext(ctx, os.Interrupt, syscall.SIGTERM)
	defer stop()
	context.AfterFunc(ctx, stop) // a second signal ends the process at once

	options := server.Options{APIKey: f.apiKey, Origins: f.origins, RunID: a.runID, Logger: a.log, LogPrompts: f.logPrompts}
	front := server.NewFront(options)
	served := make(chan error, 1)
	go func() {
		served <- server.Serve(ctx, listener, front, f.shutdownTimeout)
		stop()
	}()

	var model *servedModel
	started, err := a.within(ctx, func() (err error) {
		model, err = start(ctx, f, listener.Addr(), front)
		return err
	})
	if !started {
		a.log.Info("stopped before the model was ready")
		return <-served
	} else if err != nil {
		stop()
		return errors.Join(err, <-served)
	}

	options.ModelName, options.About = cmp.Or(f.servedAs, model.Name), model.about
	options.Fingerprint = fmt.Sprintf("lucid-%s-%s-%08x", buildID(), model.fingerprint, crc32.ChecksumIEEE([]byte(model.Device)))
	front.Ready(a.superviseCluster(server.New(model.Generator, options)))
	site := "http://" + listener.Addr().String()
	a.log.Info("ready", "url", site+"/v1", "page", site+"/", "model", options.ModelName, "took", time.Since(began).Round(time.Millisecond))
	debug.FreeOSMemory() // Loading and the self-test leave garbage that a quiet server would keep for minutes.

	failure := model.watch(ctx)
	stop()
	return a.shutDown(model, errors.Join(failure, <-served))
}

// within runs work that cannot be interrupted, and reports whether it ended before ctx did. If not, it is left to the
// end of the process. A cluster's work is always waited for, since the other processes take part in it.
func (a *app) within(ctx context.Context, work func() error) (ended bool, err error) {
	if a.cluster != nil {
		return true, work()
	}
	result := make(chan error, 1)
	go func() { result <- work() }()
	select {
	case err := <-result:
		return err == nil || ctx.Err() == nil, err
	case <-ctx.Done():
		return false, nil
	}
}

// shutDown releases the model once no request is left, and returns why the server ended if that was a failure.
func (a *app) shutDown(model *servedModel, failure error) error {
	if died, ok := errors.AsType[*engine.DeviceError](model.Engine.Err()); ok {
		a.stderr.printf("%s", died.Stack)
		failure = died
	}
	patience, cancel := context.WithTimeout(context.Background(), releasePatience)
	defer cancel()
	released, err := a.within(patience, model.release)
	if !released {
		a.log.Warn("the device is still busy, and is left for the system to release")
	}
	if err = errors.Join(failure, err); err == nil {
		stats := model.Engine.Stats()
		a.log.Info("stopped", "prompt_tokens", stats.PromptTokens, "generated_tokens", stats.GeneratedTokens)
	}
	return err
}
