package server

import (
	"fmt"
	"net/http"
	"net/netip"
	"net/url"
	"slices"
	"strings"

	"github.com/lucid/lucid/internal/server/wire"
)

// AnyOrigin among [Options.Origins] allows the pages of every site.
const AnyOrigin = "*"

// ParseOrigin returns an origin as browsers write it.
func ParseOrigin(text string) (string, error) {
	if text == AnyOrigin {
		return text, nil
	}
	origin := strings.TrimSuffix(strings.ToLower(text), "/")
	parts, err := url.Parse(origin)
	if err != nil || parts.Hostname() == "" || origin != parts.Scheme+"://"+parts.Host || strings.Contains(origin, "*") {
		return "", fmt.Errorf("%q is no origin; give a scheme, a host and perhaps a port, as in http://localhost:3000, or * for all", text)
	}
	return strings.TrimSuffix(origin, map[string]string{"http": ":80", "https": ":443"}[parts.Scheme]), nil
}

func (s *server) allows(origin string) bool {
	return origin != "" && (slices.Contains(s.options.Origins, AnyOrigin) || slices.Contains(s.options.Origins, strings.ToLower(origin)))
}

// shared lets the pages of the allowed origins read a route's answers, refusals included. It answers the question that a
// browser asks first, which never has the key.
func (s *server) shared(next wire.Handler) wire.Handler {
	if len(s.options.Origins) == 0 {
		return next
	}
	return func(call *wire.Call) error {
		asked, answer := call.Request.Header, call.Header()
		answer.Set("Vary", "Origin")
		if !s.allows(asked.Get("Origin")) {
			return next(call)
		}
		answer.Set("Access-Control-Allow-Origin", asked.Get("Origin"))
		if call.Request.Method != http.MethodOptions {
			answer.Set("Access-Control-Expose-Headers", "*")
			return next(call)
		}
		answer.Set("Access-Control-Allow-Methods", "GET, POST")
		answer.Set("Access-Control-Allow-Headers", asked.Get("Access-Control-Request-Headers"))
		answer.Set("Access-Control-Max-Age", "600")
		return call.ReplyBytes(http.StatusOK, "text/plain", nil)
	}
}

// crossSite says why a browser's request is refused, or returns "". Browsers put Origin on every POST and pages
// cannot forge it; other clients send none, and may use any host name.
func (s *server) crossSite(r *http.Request) string {
	origin := r.Header.Get("Origin")
	if origin == "" || s.allows(origin) {
		return ""
	}
	page, err := url.Parse(origin)
	if err != nil || page.Host == "" || !strings.EqualFold(page.Host, r.Host) {
		return "pages of other sites may not call this server, unless --allowed-origins names them"
	}
	// A site can point its own name at this machine, and then counts as the same origin. It cannot know the key.
	if s.options.APIKey == "" && !fixedHost(page.Hostname()) {
		return "without an API key, a page may call this server only as localhost or by its IP address; " +
			"start it with --api-key, or with this address in --allowed-origins"
	}
	return ""
}

// fixedHost reports whether DNS has no say in where a host is.
func fixedHost(host string) bool {
	_, err := netip.ParseAddr(host)
	return err == nil || strings.EqualFold(host, "localhost")
}
