package server

import (
	"crypto/sha256"
	"crypto/subtle"
	"net/http"
	"strings"

	"github.com/lucid/lucid/internal/server/wire"
)

// guarded admits a request that no page of a site that is not allowed has made, and that has the key if there is one.
func (s *server) guarded(next wire.Handler) wire.Handler {
	return func(call *wire.Call) error {
		if reason := s.crossSite(call.Request); reason != "" {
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
