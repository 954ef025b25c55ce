package main

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"hash/crc32"
	"log/slog"
	"net"
	"os"
	"os/signal"
	"strconv"
	"syscall"
	"time"

	"github.com/spf13/cobra"

	"github.com/lucid/lucid/internal/checkpoint"
	"github.com/lucid/lucid/internal/doctor"
	"github.com/lucid/lucid/internal/engine"
	"github.com/lucid/lucid/internal/load"
	"github.com/lucid/lucid/internal/server"
)

// shutdownGrace is how long requests in progress may go on after a signal. It is under the 10 s that Docker allows.
const shutdownGrace = 5 * time.Second

type serveFlags struct {
	modelFlags
	host             string
	port             uint16
	apiKey, servedAs string
	noSelfTest       bool
	fingerprint      string // of the model, once it is open
}

func (a *app) serveCommand() *cobra.Command {
	var f serveFlags
	command := &cobra.Command{
		Use:   "serve [MODEL]",
		Short: "Answer OpenAI clients over HTTP",
		Long:  "Answer OpenAI clients over HTTP, until SIGINT or SIGTERM.\n\n" + modelHelp,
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
			f.apiKey = cmp.Or(f.apiKey, os.Getenv("LUCID_API_KEY"))
			return a.serve(command.Context(), &f)
		},
	}
	flags := command.Flags()
	flags.StringVar(&f.host, "host", "127.0.0.1", "`address` to listen on")
	flags.Uint16Var(&f.port, "port", 8000, "`port` to listen on; 0 takes a free one")
	flags.StringVar(&f.apiKey, "api-key", "", "`key` that clients must send (default $LUCID_API_KEY, or none)")
	flags.StringVar(&f.servedAs, "served-model-name", "", "the model's `name` in responses (default its own)")
	flags.BoolVar(&f.noSelfTest, "no-self-test", false, "serve without first checking the engine against scalar code")
	f.addFlags(command, "the model's, or what fits in memory")
	return command
}

func (a *app) serve(ctx context.Context, f *serveFlags) (err error) {
	began := time.Now()
	// The port is taken first, so that a clash shows before a long load and not after it.
	listener, err := new(net.ListenConfig).Listen(ctx, "tcp", net.JoinHostPort(f.host, strconv.Itoa(int(f.port))))
	if err != nil {
		return fmt.Errorf("%w; choose another --host or --port", err)
	}
	defer func() { _ = listener.Close() }() // the server has closed it already, if it came to run
	model, err := a.startTested(ctx, f)
	if err != nil {
		return err
	}
	defer closeInto(&err, model)
	return a.serveModel(ctx, listener, model, f, began)
}

// openToServe opens the model, and writes the first line of the log, which names it.
func (a *app) openToServe(ctx context.Context, f *serveFlags) (*checkpoint.Checkpoint, error) {
	var held bytes.Buffer
	quiet := *a
	quiet.log = slog.New(runHandler{slog.NewTextHandler(&held, &slog.HandlerOptions{ReplaceAttr: a.stderr.tidy}), a.runID})
	c, err := quiet.open(ctx, &f.modelFlags)
	if err != nil {
		return nil, err
	}
	if err := c.Override(f.options.Overrides...); err != nil {
		return nil, errors.Join(err, c.Close())
	}
	f.fingerprint = c.Fingerprint()
	a.log.Info("lucid serve", "build", buildID(), "model_fingerprint", f.fingerprint, "pid", os.Getpid())
	a.stderr.printf("%s", &held)
	return c, nil
}

// startTested sets the model's engine going, unless the self-test finds it wrong.
func (a *app) startTested(ctx context.Context, f *serveFlags) (*load.Runtime, error) {
	c, err := a.openToServe(ctx, f)
	if err != nil {
		return nil, err
	}
	defer a.stderr.endBars()
	if f.noSelfTest {
		a.log.Warn("the self-test is off, so nothing shows that the answers are right")
		return load.Start(c, f.options)
	}
	return load.StartChecked(c, f.options, func(parts *load.Parts, compiled *load.Compiled) error {
		began := time.Now()
		report, err := doctor.SelfTest(ctx, c, parts, compiled, f.options, doctor.SelfTestTime)
		if err != nil {
			return fmt.Errorf("%w\n`lucid doctor` with the same flags tells more, and --no-self-test serves all the same", err)
		}
		for _, check := range report.Checks {
			if check.Status == doctor.Warn {
				a.log.Warn("the self-test has a doubt, which `lucid doctor` looks into", "check", check.Name, "detail", check.Detail, "place", check.Place.String())
			}
		}
		a.log.Info("self-test passed", "checks", len(report.Checks), "took", time.Since(began).Round(time.Millisecond))
		return nil
	})
}

// serveModel answers until a signal comes or the engine dies.
func (a *app) serveModel(ctx context.Context, listener net.Listener, model *load.Runtime, f *serveFlags, began time.Time) error {
	ctx, stop := signal.NotifyContext(ctx, os.Interrupt, syscall.SIGTERM)
	defer stop()
	go func() {
		select {
		case <-ctx.Done():
		case <-model.Engine.Done():
		}
		stop() // a second signal now ends the process at once
	}()

	options := server.Options{
		ModelName:   cmp.Or(f.servedAs, model.Name),
		APIKey:      f.apiKey,
		Fingerprint: fmt.Sprintf("lucid-%s-%s-%08x", buildID(), f.fingerprint, crc32.ChecksumIEEE([]byte(model.Device))),
		RunID:       a.runID,
		Logger:      a.log,
	}
	handler := a.superviseCluster(server.New(model.Generator, options))
	if address, ok := listener.Addr().(*net.TCPAddr); ok && !address.IP.IsLoopback() && f.apiKey == "" {
		a.log.Warn("anyone who can reach this address can use the model; --api-key would require a key")
	}
	a.log.Info("ready", "url", "http://"+listener.Addr().String()+"/v1", "model", options.ModelName, "took", time.Since(began).Round(time.Millisecond))
	if err := server.Serve(ctx, listener, handler, shutdownGrace); err != nil {
		return err
	}
	if failure, died := errors.AsType[*engine.DeviceError](model.Engine.Err()); died {
		a.stderr.printf("%s", failure.Stack)
		return failure
	}
	stats := model.Engine.Stats()
	a.log.Info("stopped", "prompt_tokens", stats.PromptTokens, "generated_tokens", stats.GeneratedTokens)
	return nil
}
