// Package soak holds one long test of the whole server under load, which only the build tag soak includes:
//
//	go test -tags soak -timeout 30m -v ./internal/soak
//
// After -args, -for sets its length; -device, -threads and -speculate are as in lucid serve.
package soak
