package cuda

import (
	"testing"

	"github.com/lucid/lucid/internal/backend/cuda/driver"
	"github.com/lucid/lucid/internal/backend/cuda/kernels"
)

// What is brought to L2 changes no result, so only the launches can show that it is the right memory.
func TestWaitingKernelsLookAheadToWhatWillBeRead(t *testing.T) {
	c := dryRun(t, synthModel(t, rankShape+",used=2").Program, streamOptions(32, 8192), nil)
	for tokens, likely := range map[int]bool{8: false, 32: true} {
		var brought, scored []driver.Address
		records, mixtures := lowerStep(c, streams(tokens, 5000)), 0
		for i := range records {
			if a := decodeAttentionAt(records, i); a != nil && a.NextKeys.Pace.Pieces > 0 {
				brought = append(brought, a.NextKeys.Cache)
			}
			if a := argsAt(records, i, kernels.AbsorbAndScore); a != nil {
				scored = append(scored, a.Scoring.Cache)
			}
			if a := argsAt(records, i, kernels.GEMVMixture); a != nil {
				mixtures++
				m, ahead := &a.Kinds[0], &a.Likely
				end := int((ahead.Pace.Pieces/2-1)*ahead.Step+1) * kernels.LookAheadBytes
				limit := c.weights.Plus(c.weightRoom)
				if likely {
					limit = m.Up.Plus(int(a.SharedExpert * m.GateTiles * a.Runs * m.GateRunBytes))
				}
				if ahead.Pace.Pieces == 0 || (ahead.Firsts[1] == m.Up) != likely || ahead.Firsts[1].Plus(end) > limit {
					t.Errorf("%d tokens: %+v, for ups at %v and a limit of %v", tokens, *ahead, m.Up, limit)
				}
				if last := (c.chainer.blocks - 1) / int(a.ChosenTurns) * int(a.ChosenStep); a.ChosenStep == 0 || last+kernels.LookAheadBytes > int(m.GateTiles*a.Runs*m.GateRunBytes) {
					t.Errorf("%d tokens: the last piece of a chosen gate is at %d", tokens, last)
				}
			}
		}
		if mixtures != 2 || len(scored) != 2 || len(brought) != 1 || brought[0] != scored[1] {
			t.Errorf("%d tokens: attention brings %v for the keys %v, among %d mixtures", tokens, brought, scored, mixtures)
		}
	}
}
