package server

import (
	"context"
	"net"
	"net/http"
	"time"
)

// Serve answers on a listener until ctx ends. It then gives the requests in progress up to grace to finish, drops
// the rest, and returns nil.
func Serve(ctx context.Context, listener net.Listener, handler http.Handler, grace time.Duration) error {
	// There is no bound on a whole request or response, since an answer may take hours: see [Options.Timeouts].
	server := &http.Server{
		Handler:           handler,
		ReadHeaderTimeout: 30 * time.Second,
		IdleTimeout:       5 * time.Minute,
		MaxHeaderBytes:    64 << 10,
	}
	failed := make(chan error, 1)
	go func() { failed <- server.Serve(listener) }()
	select {
	case err := <-failed:
		return err
	case <-ctx.Done():
	}
	deadline, cancel := context.WithTimeout(context.WithoutCancel(ctx), grace)
	defer cancel()
	if server.Shutdown(deadline) != nil {
		_ = server.Close() // only the listener can fail to close, and Shutdown has closed it
	}
	return nil
}
