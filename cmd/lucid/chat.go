package main

import (
	"bufio"
	"context"
	"errors"
	"io"
	"os"
	"os/signal"
	"strings"

	"golang.org/x/term"

	"github.com/lucid/lucid/internal/chat"
	"github.com/lucid/lucid/internal/generate"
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

// lineEditor returns a function that reads a message from the terminal, with editing and history. Pasted lines make one
// message. On an empty line Ctrl-C and Ctrl-D give io.EOF.
func (a *app) lineEditor(keyboard int) func() (string, error) {
	editor := term.NewTerminal(struct {
		io.Reader
		io.Writer
	}{&forgivingKeys{keys: bufio.NewReader(a.stdin)}, a.stderr}, "")
	return func() (message string, err error) {
		// The terminal is raw only while it reads, so that Ctrl-C is a signal during an answer.
		cooked, err := term.MakeRaw(keyboard)
		if err != nil {
			return "", err
		}
		editor.SetBracketedPasteMode(true)
		defer func() {
			editor.SetBracketedPasteMode(false)
			err = errors.Join(err, term.Restore(keyboard, cooked))
			if err != nil {
				a.stderr.printf("\n")
			}
		}()
		if width, height, err := term.GetSize(keyboard); err == nil && width > 0 {
			_ = editor.SetSize(width, height) // it only redraws
		}
		for editor.SetPrompt("> "); ; editor.SetPrompt("  ") {
			line, err := editor.ReadLine()
			if !errors.Is(err, term.ErrPasteIndicator) {
				return message + line, err
			}
			message += line + "\n"
		}
	}
}

// forgivingKeys makes Ctrl-C wipe a line that has been begun, as in a shell. The editor would end the chat.
type forgivingKeys struct {
	keys  *bufio.Reader
	begun bool
}

func (k *forgivingKeys) Read(p []byte) (int, error) {
	const interrupt, endAndWipe = '\x03', "\x05\x15"
	key, err := k.keys.ReadByte()
	if err != nil {
		return 0, err
	}
	if key == interrupt && k.begun {
		k.begun = false
		return copy(p, endAndWipe), nil
	}
	k.begun = key != '\r' && key != '\n' && key != interrupt
	return copy(p, []byte{key}), nil
}
