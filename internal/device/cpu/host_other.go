//go:build !linux && !darwin && !windows

package cpu

func availableMemory() int64 { return unknownMemory }

func physicalCores() int { return 0 }

func yieldCore() {}

func reserve(size int) ([]byte, error) { return make([]byte, size), nil }

func release([]byte) error { return nil }

func preload([]byte) {}
