package bench

import (
	"context"
	"slices"
	"sync"
	"time"
)

// A TeamMeasurement is the report of `lucid bench --agents N --json`. What was not measured is left out.
type TeamMeasurement struct {
	Model  string `json:"model"`
	Device string `json:"device"` // the back end, or the server's URL
	Team

	TurnsPerSecond float64 `json:"turns_per_s"`
	// PrefilledOverNew is the prompt tokens that were computed, over those that the server had never seen.
	PrefilledOverNew float64 `json:"prefilled_over_new,omitzero"`
	PromptTokens     int     `json:"prompt_tokens"`
	NewTokens        int     `json:"new_tokens"`
	GeneratedTokens  int     `json:"generated_tokens"`
	// HitTokens are the prompt tokens that came from each tier of the cache, or from the "server" as a whole.
	HitTokens map[string]int `json:"hit_tokens,omitempty"`

	FirstTokenMedian    float64 `json:"ttft_p50_ms"`
	FirstTokenP99       float64 `json:"ttft_p99_ms"`
	BetweenTokensMedian float64 `json:"itl_p50_ms,omitzero"`
	BetweenTokensP99    float64 `json:"itl_p99_ms,omitzero"`

	// Seconds include SkippedSeconds, in which every agent was waiting and the clock was moved on.
	Seconds        float64 `json:"seconds"`
	SkippedSeconds float64 `json:"skipped_seconds"`
	// Filled says that the starting contexts were put in the cache without being computed.
	Filled bool `json:"contexts_filled"`
}

// A reply is what one turn got.
type reply struct {
	timeline                // counted from its request
	ids      []int32        // nil if the server does not give them
	hits     map[string]int // nil if it does not say
	lost     int            // tokens that were computed again, if it says
}

// A replay runs a team against one server.
type replay struct {
	team     *Team
	tokens   func(n int) []int32
	ask      func(ctx context.Context, prompt []int32, generate int) (reply, error)
	skipIdle bool

	agents []*agent
}

// sendPrefix makes the agents, and has the server read the prefix that they share.
func (r *replay) sendPrefix(ctx context.Context) error {
	prefix := r.tokens(r.team.prefix())
	for i := range r.team.Agents {
		r.agents = append(r.agents, newAgent(r.team, i, prefix, r.tokens))
	}
	_, err := r.ask(ctx, slices.Concat(prefix, r.tokens(1)), 1)
	return err
}

// sendContexts has the server read every starting context. They go together, so that a server with a slot for each
// conversation gives each its own.
func (r *replay) sendContexts(ctx context.Context) error {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	var requests sync.WaitGroup
	for _, a := range r.agents {
		prompt := slices.Concat(a.context, r.tokens(1))
		requests.Go(func() {
			if _, err := r.ask(ctx, prompt, 1); err != nil {
				cancel(err)
			}
		})
	}
	requests.Wait()
	return context.Cause(ctx)
}

// A turn is one that has ended.
type turn struct {
	agent int
	reply reply
	err   error
}

// run keeps every agent going until the team's turns have ended. Those then under way are cancelled, and do not count.
func (r *replay) run(ctx context.Context) (TeamMeasurement, error) {
	const inTurn = time.Duration(1<<63 - 1)
	var requests sync.WaitGroup
	defer requests.Wait()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()

	due := make([]time.Duration, len(r.agents)) // when each begins its next turn
	for i, a := range r.agents {
		due[i] = a.firstWait()
	}
	var (
		tally   teamTally
		skipped time.Duration
	)
	ended, began := make(chan turn, len(r.agents)), time.Now()
	now := func() time.Duration { return time.Since(began) + skipped }
	for turns := 0; turns < r.team.Turns; {
		next := slices.Index(due, slices.Min(due))
		if r.skipIdle && !slices.Contains(due, inTurn) {
			skipped += max(due[next]-now(), 0)
		}
		select {
		case <-time.After(due[next] - now()):
			a := r.agents[next]
			generate := a.beginTurn()
			due[next] = inTurn
			requests.Go(func() {
				reply, err := r.ask(ctx, a.context, generate)
				ended <- turn{next, reply, err}
			})
		case t := <-ended:
			if t.err != nil {
				return TeamMeasurement{}, t.err
			}
			a := r.agents[t.agent]
			tally.add(len(a.context), a.unseen, &t.reply)
			a.endTurn(t.reply.tokens, t.reply.ids)
			due[t.agent] = now() + a.wait()
			if turns++; r.team.Log != nil && turns%max(r.team.Turns/10, 1) == 0 {
				r.team.Log.Info("replaying", "turns", turns, "of", r.team.Turns)
			}
		case <-ctx.Done():
			return TeamMeasurement{}, ctx.Err()
		}
	}
	m := tally.summarise()
	m.Team, m.Seconds, m.SkippedSeconds = *r.team, now().Seconds(), skipped.Seconds()
	m.TurnsPerSecond = perSecond(float64(r.team.Turns), now())
	return m, nil
}

// A teamTally gathers the figures of turns.
type teamTally struct {
	samples
	prompt, unseen, generated, prefilled int
	hits                                 map[string]int
}

func (t *teamTally) add(prompt, unseen int, r *reply) {
	t.prompt, t.unseen, t.generated = t.prompt+prompt, t.unseen+unseen, t.generated+r.tokens
	missed := prompt
	for tier, tokens := range r.hits {
		if t.hits == nil {
			t.hits = map[string]int{}
		}
		t.hits[tier] += tokens
		missed -= tokens
	}
	t.prefilled += max(missed, unseen+r.lost) // which is the larger if a preemption lost what had been found
	t.firstToken = append(t.firstToken, milliseconds(r.chunks[0]))
	for i := 1; i < len(r.chunks); i++ {
		t.betweenTokens = append(t.betweenTokens, milliseconds(r.chunks[i]-r.chunks[i-1])/r.tokensPerChunk())
	}
}

func (t *teamTally) summarise() TeamMeasurement {
	m := TeamMeasurement{
		PromptTokens: t.prompt, NewTokens: t.unseen, GeneratedTokens: t.generated, HitTokens: t.hits,
		FirstTokenMedian: percentile(t.firstToken, 0.5), FirstTokenP99: percentile(t.firstToken, 0.99),
		BetweenTokensMedian: percentile(t.betweenTokens, 0.5), BetweenTokensP99: percentile(t.betweenTokens, 0.99),
	}
	if t.hits != nil {
		m.PrefilledOverNew = float64(t.prefilled) / float64(t.unseen)
	}
	return m
}

// OnServer replays the team through a server's completions. Their texts do not give their tokens, so every server is
// sent the same kind of stand-ins for its answers, and has to read them.
func (t Team) OnServer(ctx context.Context, server Remote) (m TeamMeasurement, err error) {
	if server.Model == "" {
		if server.Model, err = server.firstModel(ctx); err != nil {
			return m, err
		}
	}
	r := replay{team: &t, tokens: randomTokens, ask: func(ctx context.Context, prompt []int32, generate int) (got reply, err error) {
		got.timeline, err = server.complete(ctx, prompt, generate)
		if got.cached != nil {
			got.hits = map[string]int{"server": *got.cached}
		}
		return got, err
	}}
	if err := r.sendPrefix(ctx); err != nil {
		return m, err
	}
	if err := r.sendContexts(ctx); err != nil {
		return m, err
	}
	m, err = r.run(ctx)
	m.Model, m.Device = server.Model, server.URL
	return m, err
}
