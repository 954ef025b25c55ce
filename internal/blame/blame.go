// Package blame marks the errors that another setting or flag would cure, so that `lucid doctor` can tell them from faults of a
// file or a device. An error's words cannot say, since they quote paths and names that anyone may choose.
package blame

import (
	"errors"
	"fmt"
)

type settingsError struct{ error }

func (e settingsError) Unwrap() error { return e.error }

// Settingsf is [fmt.Errorf] for such an error.
func Settingsf(format string, args ...any) error { return settingsError{fmt.Errorf(format, args...)} }

// OnSettings reports whether err is or wraps an error of [Settingsf].
func OnSettings(err error) bool { return errors.As(err, new(settingsError)) }
