package main

import (
	"context"
	"log/slog"
)

// A runHandler ends each line of a log with the run's id. [slog.Logger.With] would put it first, before what matters.
type runHandler struct {
	slog.Handler
	id string
}

func (h runHandler) Handle(ctx context.Context, record slog.Record) error {
	record = record.Clone()
	record.AddAttrs(slog.String("run", h.id))
	return h.Handler.Handle(ctx, record)
}

func (h runHandler) WithAttrs(attrs []slog.Attr) slog.Handler {
	return runHandler{h.Handler.WithAttrs(attrs), h.id}
}

func (h runHandler) WithGroup(name string) slog.Handler {
	return runHandler{h.Handler.WithGroup(name), h.id}
}
