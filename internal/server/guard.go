package server

import (
	"crypto/sha256"
	"crypto/subtle"
	"net/http"
	"net/netip"
	"net/url"
	"strings"

	"github.com/lucid/lucid/internal/server/wire"
)

// guarded admits a request that no other site's page has made, and that has the key if there is one.
func (s *server) guarded(next wire.Handler) wire.Handler {
	return func(call *wire.Call) error {
		if reason := crossSite(call.Request, s.options.APIKey != ""); reason != "" {
			return &wire.Error{Status: http.StatusForbidden, Code: "cross_site_request", Message: reason}
		}
		if s.options.APIKey != "" && !hasKey(call.Request, s.options.APIKey) {
			call.Header().Set("WWW-Authenticate", "Bearer")
			return &wire.Error{
				Status:  http.StatusUnauthorized,
				Code:    "invalid_api_key",
				Message: `the API key is missing or wrong; send it as "Authorization: Bearer KEY" or "x-api-key: KEY"`,
			}
		}
		return next(call)
	}
}

// hasKey compares digests, so that its time tells nothing of the key, not even its length.
func hasKey(r *http.Request, key string) bool {
	scheme, bearer, _ := strings.Cut(r.Header.Get("Authorization"), " ")
	if !strings.EqualFold(scheme, "Bearer") {
		bearer = ""
	}
	want, matches := sha256.Sum256([]byte(key)), 0
	for _, offered := range []string{strings.TrimSpace(bearer), r.Header.Get("X-Api-Key")} {
		got := sha256.Sum256([]byte(offered))
		matches |= subtle.ConstantTimeCompare(got[:], want[:])
	}
	return matches == 1
}

// crossSite says why a browser's request is refused, or returns "". Browsers put Origin on every POST and pages
// cannot forge it; other clients send none, and may use any host name.
func crossSite(r *http.Request, keyed bool) string {
	origin := r.Header.Get("Origin")
	if origin == "" {
		return ""
	}
	page, err := url.Parse(origin)
	if err != nil || page.Host == "" || !strings.EqualFold(page.Host, r.Host) {
		return "pages of other sites may not call this server"
	}
	// A site can point its own name at this machine, and then counts as the same origin. It cannot know the key.
	if !keyed && !fixedHost(page.Hostname()) {
		return "without an API key, a page may call this server only as localhost or by its IP address; start it with --api-key"
	}
	return ""
}

// fixedHost reports whether DNS has no say in where a host is.
func fixedHost(host string) bool {
	_, err := netip.ParseAddr(host)
	return err == nil || strings.EqualFold(host, "localhost")
}
