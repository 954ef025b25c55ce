package cuda

import (
	"testing"

	"github.com/lucid/lucid/internal/device"
)

func TestReadBackFindsAlteredWeights(t *testing.T) {
	limits, _ := oneToken()
	backend := openGPU(t)
	compiled, err := backend.Compile(tinyProgram(t), device.Options{Limits: limits})
	if err != nil {
		t.Fatal(err)
	}
	defer func() { _ = compiled.Close() }()
	e := compiled.(*executor)
	expect := func(full bool, want *device.Matrix) {
		t.Helper()
		left := int64(-1)
		got, vector, err := e.ReadBack(full, func(done, total int64) bool {
			left = total - done
			return true
		})
		if got != want || vector != nil || err != nil || want == nil && left != 0 {
			t.Errorf("ReadBack(%v) finds a difference: %v, %v, with %d bytes left; want %v", full, got != nil, err, left, want != nil)
		}
	}
	alter := func(at address) {
		e.stream.check(backend.enter())
		defer backend.leave()
		copyIn(e.stream, at, []byte{^read[byte](e.stream, at, 1)[0]})
		e.stream.sync()
	}
	alterTile := func(p *placement, tile int) { alter(p.to.data.plus(p.placedOffset(tile))) }
	expect(false, nil)
	expect(true, nil)
	head, table := &e.placements[len(e.placements)-1], &e.placements[0]
	alterTile(head, 1) // which sampling passes over
	expect(false, nil)
	expect(true, head.from)
	alterTile(table, table.tiles()-1)
	expect(false, table.from)

	norm := e.uploads[len(e.uploads)-1]
	alter(norm.at.plus(4 * (len(norm.values) - 1)))
	if _, got, err := e.ReadBack(false, func(int64, int64) bool { return true }); err != nil || got == nil || &got[0] != &norm.values[0] {
		t.Errorf("an altered norm gives %d values and %v", len(got), err)
	}
}
