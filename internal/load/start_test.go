package load

import (
	"errors"
	"testing"

	"github.com/lucid/lucid/internal/checkpoint"
	"github.com/lucid/lucid/internal/pico"
)

func TestACheckMayRefuseToStart(t *testing.T) {
	c, err := checkpoint.Open(pico.Dir())
	if err != nil {
		t.Fatal(err)
	}
	refusal := errors.New("the engine is wrong")
	runtime, err := StartChecked(c, Options{Device: CPU}, func(*Parts, *Compiled) error { return refusal })
	if runtime != nil || !errors.Is(err, refusal) {
		t.Errorf("got %v, %v", runtime, err)
	}
	if _, err := c.With(); err == nil {
		t.Error("the checkpoint was left open")
	}
}
