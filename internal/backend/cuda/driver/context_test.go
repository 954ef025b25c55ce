package driver

import "testing"

func TestOneOpeningOfAGPUHoldsClaims(t *testing.T) {
	first, second, other := &Context{Handle: 1}, &Context{Handle: 1}, &Context{Handle: 2}
	if !first.Claim() || !other.Claim() || !first.Claim() {
		t.Fatal("a free GPU was refused")
	}
	for range 2 {
		if second.Claim() {
			t.Fatal("two openings hold claims")
		}
		first.Unclaim()
	}
	if !second.Claim() {
		t.Fatal("a GPU stays claimed")
	}
	second.Unclaim()
	other.Unclaim()
	if shared := (&Context{Device: Device{MPS: true}, Handle: 3}); shared.Claim() {
		t.Error("a GPU under MPS was claimed")
	}
}
