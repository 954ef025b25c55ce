package wire

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"os"
	"slices"
	"strconv"
	"sync"
	"time"
)

// The limits of a request's body.
const (
	MaxBody  = 32 << 20 // bytes
	MaxDepth = 64       // arrays and objects within each other
)

// ErrGone wraps the failure to write to a client that has left or stopped reading.
var ErrGone = errors.New("the client left or stopped reading")

// A Handler answers one route. It returns its error unsent, even in mid-stream.
type Handler func(call *Call) error

// Timeouts bound how long a connection may be silent.
type Timeouts struct {
	// Stall is how long a client may take to send or accept the next part of a body.
	Stall time.Duration
	// KeepAlive is the interval between comments in an event stream, which keep proxies from closing it while a
	// long prompt is read.
	KeepAlive time.Duration
}

// A Call is one request and its response.
type Call struct {
	// ID names the request in the response and in the log.
	ID      string
	Request *http.Request
	// Log is added to the request's log line. It holds no text of an answer, nor of a prompt unless LogPrompts is set.
	Log        []slog.Attr
	LogPrompts bool

	writer     http.ResponseWriter
	controller *http.ResponseController
	timeouts   Timeouts
	allowance  *Allowance
	taken      int64 // from the allowance
	status     int
	buffer     bytes.Buffer
	encoder    *json.Encoder

	mu        sync.Mutex  // orders the keep-alive timer's writes with the handler's
	keepAlive *time.Timer // set once the response is an event stream
	ended     bool
}

// NewCall starts a call, which must be ended with [Call.End].
func NewCall(w http.ResponseWriter, r *http.Request, id string, timeouts Timeouts, allowance *Allowance) *Call {
	c := &Call{ID: id, Request: r, writer: w, controller: http.NewResponseController(w), timeouts: timeouts, allowance: allowance}
	c.encoder = json.NewEncoder(&c.buffer)
	c.encoder.SetEscapeHTML(false)
	if r.ContentLength != 0 {
		// Before it sends a refusal, net/http reads what it can of the body.
		_ = c.controller.SetReadDeadline(time.Now().Add(timeouts.Stall))
	}
	return c
}

// Context ends when the client leaves.
func (c *Call) Context() context.Context { return c.Request.Context() }

// Header returns the response's header.
func (c *Call) Header() http.Header { return c.writer.Header() }

// Status returns the status that was sent, or 0.
func (c *Call) Status() int { return c.status }

// Streaming reports whether the response is an event stream.
func (c *Call) Streaming() bool { return c.keepAlive != nil }

// Body reads the request's body, which must be a JSON object.
func (c *Call) Body() (Object, error) {
	tooLarge := &Error{
		Status:  http.StatusRequestEntityTooLarge,
		Code:    "request_too_large",
		Message: fmt.Sprintf("the request body is past the limit of %d bytes", MaxBody),
	}
	if c.Request.ContentLength > MaxBody {
		return Object{}, tooLarge
	}
	// The server notices a client's leaving only once the body has been read to its end.
	data, err := io.ReadAll(patientReader{c, http.MaxBytesReader(c.writer, c.Request.Body, MaxBody)})
	var limit *http.MaxBytesError
	var refusal *Error
	switch {
	case errors.As(err, &refusal):
		c.ReleaseBody()
		return Object{}, refusal
	case errors.As(err, &limit):
		return Object{}, tooLarge
	case errors.Is(err, os.ErrDeadlineExceeded):
		return Object{}, &Error{Status: http.StatusRequestTimeout, Message: fmt.Sprintf("the request body stalled for %v", c.timeouts.Stall)}
	case err != nil:
		return Object{}, Invalid("body", "the request body could not be read: %v", err)
	}
	_ = c.controller.SetReadDeadline(time.Time{})
	return Parse(data)
}

// ReleaseBody returns the body's bytes to the allowance before the call ends, once they have become a prompt.
func (c *Call) ReleaseBody() {
	c.allowance.give(c.taken)
	c.taken = 0
}

// A patientReader gives each read its own deadline, so a slow upload succeeds and a stalled one does not.
type patientReader struct {
	call *Call
	body io.Reader
}

func (r patientReader) Read(p []byte) (int, error) {
	_ = r.call.controller.SetReadDeadline(time.Now().Add(r.call.timeouts.Stall)) // not every writer has deadlines
	count, err := r.body.Read(p)
	if refusal := r.call.allowance.take(int64(count)); refusal != nil {
		return 0, refusal
	}
	r.call.taken += int64(count)
	return count, err
}

// Reply sends a whole response as JSON.
func (c *Call) Reply(status int, body any) error {
	c.buffer.Reset()
	if err := c.encoder.Encode(body); err != nil {
		return err
	}
	return c.ReplyBytes(status, "application/json", c.buffer.Bytes())
}

// ReplyBytes sends a whole response of any type.
func (c *Call) ReplyBytes(status int, contentType string, body []byte) error {
	c.ReleaseBody() // first, or a client that has its answer could be refused on account of that request
	c.Header().Set("Content-Type", contentType)
	c.Header().Set("Content-Length", strconv.Itoa(len(body)))
	c.status = status
	c.writer.WriteHeader(status)
	return c.write(body)
}

// StartEvents makes the response a stream of server-sent events, and sends its header.
func (c *Call) StartEvents() error {
	c.Header().Set("Content-Type", "text/event-stream; charset=utf-8")
	c.Header().Set("Cache-Control", "no-cache")
	c.Header().Set("X-Accel-Buffering", "no") // or nginx gathers the events
	c.status = http.StatusOK
	c.writer.WriteHeader(c.status)

	c.mu.Lock()
	c.keepAlive = time.AfterFunc(c.timeouts.KeepAlive, func() { _ = c.write([]byte(": keep-alive\n\n")) })
	c.mu.Unlock()
	return c.write(nil)
}

// Send sends one event whose data is JSON.
func (c *Call) Send(data any) error { return c.SendNamed("", data) }

// SendNamed is [Call.Send] for an event that has a name.
func (c *Call) SendNamed(name string, data any) error {
	c.buffer.Reset()
	if name != "" {
		c.buffer.WriteString("event: " + name + "\n")
	}
	c.buffer.WriteString("data: ")
	if err := c.encoder.Encode(data); err != nil {
		return err
	}
	c.buffer.WriteByte('\n')
	return c.write(c.buffer.Bytes())
}

// SendLine sends one event whose data is a line of text.
func (c *Call) SendLine(data string) error { return c.write([]byte("data: " + data + "\n\n")) }

// write sends data at once, in parts that each have their own deadline.
func (c *Call) write(data []byte) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.ended {
		return ErrGone
	}
	for part := range slices.Chunk(data, 64<<10) {
		_ = c.controller.SetWriteDeadline(time.Now().Add(c.timeouts.Stall))
		if _, err := c.writer.Write(part); err != nil {
			return fmt.Errorf("%w: %w", ErrGone, err)
		}
	}
	if err := c.controller.Flush(); err != nil {
		return fmt.Errorf("%w: %w", ErrGone, err)
	}
	if c.keepAlive != nil {
		c.keepAlive.Reset(c.timeouts.KeepAlive)
	}
	return nil
}

// End stops all writing. The handler that owns the response must call it before it returns.
func (c *Call) End() {
	c.ReleaseBody()
	c.mu.Lock()
	defer c.mu.Unlock()
	c.ended = true
	if c.keepAlive != nil {
		c.keepAlive.Stop()
	}
}
