package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/lucid/lucid/internal/assemble"
	"github.com/lucid/lucid/internal/errs"
	"github.com/lucid/lucid/internal/measure/bench"
)

// The bounds of a team, whose contexts are all held in memory, and whose waits must fit a duration.
const (
	mostAgents    = 1024
	mostTeamDepth = 1 << 21
	mostWaitScale = 1000
)

func (f *benchFlags) addTeamFlags(command *cobra.Command) {
	flags, t := command.Flags(), &f.team
	t.LeastDepth, t.MostDepth = bench.DefaultLeastDepth, bench.DefaultMostDepth
	flags.IntVar(&t.Agents, "agents", 0, "in place of those streams, replay a team of `N` coding agents")
	flags.IntVar(&t.Turns, "turns", 150, "with --agents, the turns of all together")
	flags.Var((*depthRange)(t), "agent-depths", "with --agents, the least and the most tokens with which a conversation starts")
	flags.Float64Var(&t.WaitScale, "wait-scale", 1, "with --agents, multiplies the waits for commands and people; 0 is none")
	flags.Uint64Var(&t.Seed, "seed", 0, "with --agents, fixes the lengths and the waits")
}

func (f *benchFlags) checkTeam(command *cobra.Command) error {
	changed, t := command.Flags().Changed, &f.team
	misplaced, reason := []string{"turns", "agent-depths", "wait-scale", "seed"}, "needs --agents"
	if changed("agents") {
		misplaced, reason = []string{"prompt", "gen", "depth", "streams", "repeat", "profile"}, "has no effect with --agents"
	}
	switch i := slices.IndexFunc(misplaced, changed); {
	case i >= 0:
		return usagef("--%s %s", misplaced[i], reason)
	case changed("agents") && (t.Agents < 1 || t.Agents > mostAgents):
		return usagef("--agents must be between 1 and %d", mostAgents)
	case t.Turns < 1 || t.Turns > mostBenchTokens:
		return usagef("--turns must be between 1 and %d", mostBenchTokens)
	case !(t.WaitScale >= 0 && t.WaitScale <= mostWaitScale):
		return usagef("--wait-scale must be between 0 and %d", mostWaitScale)
	}
	return nil
}

// A depthRange sets a team's depths from text such as 8K,40K.
type depthRange bench.Team

func (d *depthRange) Type() string   { return "LEAST,MOST" }
func (d *depthRange) String() string { return fmt.Sprintf("%d,%d", d.LeastDepth, d.MostDepth) }

func (d *depthRange) Set(text string) error {
	least, most, _ := strings.Cut(text, ",")
	err := errors.Join((*tokenCount)(&d.LeastDepth).Set(least), (*tokenCount)(&d.MostDepth).Set(most))
	if err != nil || d.LeastDepth < bench.ShallowestDepth || d.LeastDepth > d.MostDepth || d.MostDepth > mostTeamDepth {
		return fmt.Errorf("it must be two numbers of tokens in order, from %d to %d, such as 8K,40K", bench.ShallowestDepth, mostTeamDepth)
	}
	return nil
}

func (a *app) benchTeam(ctx context.Context, f *benchFlags) error {
	if f.team.Log = a.log; f.remote.URL != "" {
		m, err := f.team.OnServer(ctx, f.remote)
		if err != nil {
			return err
		}
		return a.printTeam(f, &m)
	}
	options, needed := f.options, f.team.Context()
	options.MaxSequences = cmp.Or(options.MaxSequences, f.team.Agents)
	if options.Context = cmp.Or(options.Context, needed); options.Context < needed {
		return usagef("these --agent-depths need a --ctx of %d", needed)
	}
	err := a.withBenchModel(ctx, f, options, func(compiled *assemble.Compiled, model, device string) error {
		m, err := f.team.OnExecutor(ctx, compiled.Executor, compiled.Config)
		if err != nil {
			return err
		}
		m.Model, m.Device = model, device
		return a.printTeam(f, &m)
	})
	if errs.IsSettings(err) && f.options.Context == 0 {
		return fmt.Errorf("%w; the team's context of %d tokens follows from --agent-depths", err, needed)
	}
	return err
}

func (a *app) printTeam(f *benchFlags, m *bench.TeamMeasurement) error {
	if f.json {
		return a.stdout.printJSON(m)
	}
	rows := []string{
		fmt.Sprintf("turns a second\t%.3f, over %d turns of %d agents", m.TurnsPerSecond, m.Turns, m.Agents),
		"TTFT ms p50/p99\t" + figure("%.1f/%.1f", m.FirstTokenMedian, m.FirstTokenP99),
		"ITL ms p50/p99\t" + figure("%.2f/%.2f", m.BetweenTokensMedian, m.BetweenTokensP99),
		"prefilled over new\t" + figure("%.2f", m.PrefilledOverNew),
	}
	for _, tier := range slices.Sorted(maps.Keys(m.HitTokens)) {
		rows = append(rows, fmt.Sprintf("hits, %s\t%.1f%% of the prompts' tokens", tier, 100*float64(m.HitTokens[tier])/float64(m.PromptTokens)))
	}
	a.stdout.printTable(rows)
	if m.Filled {
		a.stdout.printf("The starting contexts were filled, not computed. Of the %.0f s, %.0f were skipped while every agent waited.\n", m.Seconds, m.SkippedSeconds)
	}
	return nil
}
