package wire

import (
	"fmt"
	"net/http"
	"sync"
)

// An Allowance bounds the bytes of all the bodies that are being read, or turned into prompts, at one time. Bytes
// count as they arrive, so a client that only announces a large body keeps nobody out.
type Allowance struct {
	limit int64

	mu   sync.Mutex
	used int64
}

// NewAllowance returns an allowance of so many bytes.
func NewAllowance(limit int64) *Allowance { return &Allowance{limit: limit} }

// take refuses rather than waits, since half-read bodies that wait for each other would never end.
func (a *Allowance) take(count int64) error {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.used+count > a.limit {
		return &Error{
			Status:  http.StatusTooManyRequests,
			Code:    "too_many_uploads",
			Message: fmt.Sprintf("the request bodies being read are together past the limit of %d bytes; try again", a.limit),
		}
	}
	a.used += count
	return nil
}

func (a *Allowance) give(count int64) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.used -= count
}
