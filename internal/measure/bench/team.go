package bench

import (
	"log/slog"
	"math"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/lucid/lucid/internal/program"
)

// A Team is a load of coding agents, each of which sends its whole conversation, reads the answer, and waits for a
// command or a person. The sizes and waits are fitted to TraceLab's traces (arXiv 2606.30560).
type Team struct {
	Agents int `json:"agents"`
	Turns  int `json:"turns"` // of all agents together
	// Conversations start at depths drawn evenly between these. The other lengths scale with them.
	LeastDepth int     `json:"least_depth"`
	MostDepth  int     `json:"most_depth"`
	WaitScale  float64 `json:"wait_scale"`
	Seed       uint64  `json:"seed"`
	// Log, if set, gets a line for each tenth of the turns, which can take minutes.
	Log *slog.Logger `json:"-"`
}

// The depths for which the other lengths are given, and the least at which the shared prefix is still a whole page.
const (
	DefaultLeastDepth, DefaultMostDepth = 30 << 10, 180 << 10
	ShallowestDepth                     = 2 * program.PageSize
)

// personEvery is the number of turns of which one ends in a wait for a person.
const personEvery = 9

// prefix returns the length of the system prompt that all agents share.
func (t *Team) prefix() int { return wholePages(t.LeastDepth * 16 / 30) }

// mostAdded and mostGenerated bound a turn.
func (t *Team) mostAdded() int     { return t.MostDepth * 32 / 180 }
func (t *Team) mostGenerated() int { return t.MostDepth * 8 / 180 }

// Context returns the length that no turn passes. A conversation that would is compacted to LeastDepth first.
func (t *Team) Context() int {
	return max(t.MostDepth*190/180, t.LeastDepth+t.mostAdded()+t.mostGenerated())
}

func wholePages(tokens int) int { return tokens / program.PageSize * program.PageSize }

// An agent is one conversation. Its lengths and waits follow from the seed alone, however the others are served.
type agent struct {
	team   *Team
	random *rand.Rand
	tokens func(n int) []int32

	context []int32
	unseen  int // tokens at its end that the server has not computed
	turns   int
}

func newAgent(team *Team, index int, prefix []int32, tokens func(n int) []int32) *agent {
	a := &agent{team: team, random: rand.New(rand.NewPCG(team.Seed, uint64(index))), tokens: tokens}
	depth := wholePages(team.LeastDepth + a.random.IntN(team.MostDepth-team.LeastDepth+1))
	a.context = slices.Concat(prefix, tokens(depth-len(prefix)))
	return a
}

// beginTurn adds a command's output to the context, and returns the length of the answer.
func (a *agent) beginTurn() (generate int) {
	t := a.team
	added, generate := a.logNormal(600, 1.2, t.mostAdded()), a.logNormal(214, 1.34, t.mostGenerated())
	if len(a.context)+added+generate > t.Context() {
		a.context, a.unseen = slices.Clone(a.context[:t.prefix()]), 0
		added += t.LeastDepth - t.prefix() // the summary
	}
	a.context, a.unseen = append(a.context, a.tokens(added)...), a.unseen+added
	return generate
}

// endTurn adds an answer of so many tokens. If their ids are not known, others stand in, which the server must read.
func (a *agent) endTurn(generated int, ids []int32) {
	if a.unseen = 0; ids == nil {
		ids, a.unseen = a.tokens(generated), generated
	}
	a.context = append(a.context, ids...)
}

func (a *agent) logNormal(median, sigma float64, most int) int {
	return int(max(min(median*math.Exp(sigma*a.random.NormFloat64()), float64(most)), 1))
}

type quantile struct{ share, seconds float64 }

// wait returns the pause after a turn.
func (a *agent) wait() time.Duration {
	quantiles := []quantile{{0, 0.01}, {0.5, 0.1}, {0.9, 10}, {0.99, 192}, {1, 600}} // of a command
	if a.turns++; a.turns%personEvery == 0 {
		quantiles = []quantile{{0, 5}, {0.5, 86}, {0.9, 1260}, {1, 3600}}
	}
	share := a.random.Float64()
	i := slices.IndexFunc(quantiles, func(q quantile) bool { return q.share > share })
	low, high := quantiles[i-1], quantiles[i]
	seconds := low.seconds * math.Pow(high.seconds/low.seconds, (share-low.share)/(high.share-low.share))
	return time.Duration(seconds * a.team.WaitScale * float64(time.Second))
}

// firstWait returns what is left of the wait in which a random moment finds the agent. A team that all began with a
// fresh wait would arrive nearly at once, since most waits are short and most time is spent in long ones.
func (a *agent) firstWait() time.Duration {
	ends := make([]time.Duration, 20*personEvery)
	var total time.Duration
	for i := range ends {
		total += a.wait()
		ends[i] = total
	}
	moment := time.Duration(a.random.Float64() * float64(total))
	i, _ := slices.BinarySearch(ends, moment)
	a.turns = i + 1
	return ends[i] - moment
}
