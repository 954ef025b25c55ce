//go:build !linux

package cpu

import "errors"

func nodes() []Node { return nil }

func confineThread([]int) {}

func bindMemory([]byte, int) error { return errors.ErrUnsupported }
