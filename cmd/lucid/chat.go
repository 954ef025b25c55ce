package main

import (
	"context"
	"errors"
	"io"
	"os"
	"os/signal"
	"strings"

	"golang.org/x/term"

	"github.com/lucid/lucid/internal/chat"
	"github.com/lucid/lucid/internal/generate"
	"github.com/lucid/lucid/internal/lineedit"
)

// chat is the conversation of `lucid run`. It answers each message that read gives, until io.EOF.
func (a *app) chat(ctx context.Context, generator *generate.Generator, f *runFlags, read func() (string, error)) error {
	a.stderr.faint("Ctrl-C stops an answer, /clear starts afresh, Ctrl-D leaves.\n")
	var history []chat.Message
	for a.stdout.err == nil {
		message, err := read()
		if errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		switch strings.TrimSpace(message) {
		case "":
			continue
		case "/clear":
			history = nil
			continue
		}

		history = append(history, chat.Message{Role: chat.RoleUser, Content: message})
		turn, stop := signal.NotifyContext(ctx, os.Interrupt)
		reply, err := a.answer(turn, generator, f, history)
		interrupted := turn.Err() != nil && ctx.Err() == nil
		stop()

		_, tooLong := errors.AsType[*generate.ContextError](err)
		switch {
		case tooLong:
			a.stderr.printf("%v\n/clear starts afresh.\n", err)
		case err != nil && !interrupted:
			return err
		}
		if reply.Content == "" {
			history = history[:len(history)-1] // templates want the turns to alternate
		} else {
			history = append(history, reply)
		}
	}
	return nil
}

// lineEditor returns a function that reads a message from the terminal.
func (a *app) lineEditor(keyboard int) func() (string, error) {
	editor := lineedit.New(a.stdin, a.stderr, func() int {
		width, _, _ := term.GetSize(keyboard) // 0 if it is not known
		return max(width, 0)
	})
	return func() (string, error) {
		// The terminal is raw only while it reads, so that Ctrl-C is a signal during an answer.
		cooked, err := term.MakeRaw(keyboard)
		if err != nil {
			return "", err
		}
		message, err := editor.Read()
		return message, errors.Join(err, term.Restore(keyboard, cooked))
	}
}
