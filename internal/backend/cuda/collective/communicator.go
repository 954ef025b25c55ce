// Package collective carries all-reduces, all-gathers and the messages of a split cache between GPUs, through peer memory or NCCL.
package collective

import (
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"slices"
	"time"

	"github.com/lucid/lucid/internal/backend"
	"github.com/lucid/lucid/internal/backend/cuda/driver"
	"github.com/lucid/lucid/internal/backend/cuda/kernels"
	"github.com/lucid/lucid/internal/backend/cuda/launch"
	"github.com/lucid/lucid/internal/errs"
)

// Options are the same on all ranks.
type Options struct {
	// Ranks is the number that the program was cut for, and Degree the number in a group that splits a cache.
	Ranks, Degree int
	// OwnsCopyStream says that the runner's second stream is free for messages.
	OwnsCopyStream bool
	Path           Path
	// Timeout bounds a wait for another rank.
	Timeout time.Duration
	Log     *slog.Logger
	// Tamper lets a test break the direct way to other ranks.
	Tamper func(windows []driver.Address)
	// AlwaysFuse lets a test have kernels wait for each other although their ranks share a GPU.
	AlwaysFuse bool
	// NeverPoll lets a test have a split cache's messages wait at barriers alone.
	NeverPoll bool
}

// A Communicator is what a rank knows of the others, and how it reaches them. Its errors go to its runner's stream.
type Communicator struct {
	runner  *launch.Runner
	stream  *driver.Stream
	memory  *driver.Arena
	options Options

	group                   backend.Group // nil for a rank alone
	members                 []member
	mostOnOneGPU, processes int
	rank, ranks, degree     int
	// widest and mostRows are the most columns and rows that an all-reduce has.
	widest, mostRows int

	slotBytes, offsets [mailboxes]int
	windowBytes        int
	// window is onGPU, or the address of inHost.
	window, onGPU driver.Address
	inHost        []byte
	windows       [kernels.MaxRanks]driver.Address // by rank
	staging       driver.Address                   // of messages that kernels do not store at the receivers
	watchdog      kernels.Watchdog
	// missing is where the kernels name a rank that they gave up on.
	missing   *int32
	heartbeat heartbeat
	nccl      *nccl
	// copyEngines says that they reach the other ranks. copies is their stream for what travels beside other work.
	copyEngines     bool
	copies          *driver.Stream
	outgoing        driver.Address // a posted slice, while they copy it
	written, copied driver.Handle  // events
	choices         []Choice       // by rising size
	results         []Result
	// synced is an event for waiting with a time limit.
	synced driver.Handle

	// trying says that a part which never comes is to show in a test pattern, and not to fail the stream.
	trying bool

	step uint32
	lowered
}

// New returns the communicator of a rank that has not joined the others.
func New(runner *launch.Runner, memory *driver.Arena, rank int, options Options) *Communicator {
	c := &Communicator{
		runner: runner, stream: runner.Stream, memory: memory, options: options, choices: loneChoices(), copyEngines: true,
		rank: rank, ranks: max(options.Ranks, 1), degree: max(options.Degree, 1), watchdog: kernels.Watchdog{Timeout: uint64(options.Timeout)},
	}
	if c.ranks > kernels.MaxRanks {
		c.stream.Check(errs.Settingsf("the CUDA back end joins at most %d GPUs, not %d: lower --tp", kernels.MaxRanks, c.ranks))
		c.rank, c.ranks, c.degree = 0, 1, 1
	}
	return c
}

// A member is where a rank runs.
type member struct {
	Host    string
	Process int
	Context driver.Handle
}

func sameGPU(a, b member) bool     { return a == b }
func sameProcess(a, b member) bool { return a.Host == b.Host && a.Process == b.Process }

// count returns the number of ranks that are like the given one, itself included.
func (c *Communicator) count(of member, alike func(a, b member) bool) (n int) {
	for _, other := range c.members {
		if alike(of, other) {
			n++
		}
	}
	return n
}

// OnThisGPU returns the number of ranks that share this one's GPU, itself included.
func (c *Communicator) OnThisGPU() int { return c.countLikeMe(sameGPU) }

// InThisProcess is [Communicator.OnThisGPU] for its process.
func (c *Communicator) InThisProcess() int { return c.countLikeMe(sameProcess) }

func (c *Communicator) countLikeMe(alike func(a, b member) bool) int {
	if c.group == nil {
		return 1
	}
	return c.count(c.members[c.group.Rank()], alike)
}

// share gives every rank the value that each one passed.
func share[T any](group backend.Group, mine T) ([]T, error) {
	message, err := json.Marshal(mine)
	if err != nil {
		return nil, err
	}
	messages, err := group.Exchange(message)
	all := make([]T, len(messages))
	for rank := range all {
		err = errors.Join(err, json.Unmarshal(messages[rank], &all[rank]))
	}
	return all, err
}

// agree gives every rank the error of the first rank that has one, as a [backend.GroupError].
func agree(group backend.Group, mine error) error {
	var text []byte
	if _, agreed := errors.AsType[backend.GroupError](mine); agreed {
		text = []byte(mine.Error())
	} else if mine != nil {
		text = fmt.Appendf(nil, "rank %d: %v", group.Rank(), mine)
	}
	all, err := group.Exchange(text)
	for rank := 0; err == nil && rank < len(all); rank++ {
		if len(all[rank]) > 0 {
			err = backend.GroupError{Err: errors.New(string(all[rank]))}
		}
	}
	return err
}

// Agree waits for all ranks, and fails the stream if any of theirs has failed.
func (c *Communicator) Agree() {
	if c.group != nil {
		c.stream.Err = agree(c.group, c.stream.Err)
	}
}

// Join finds out where the group's other ranks run. [Communicator.Connect] must follow before any step.
func (c *Communicator) Join(group backend.Group) {
	host, _ := os.Hostname() // The process id alone would nearly always do.
	members, err := share(group, member{host, os.Getpid(), c.stream.Context.Handle})
	if c.stream.Check(err); err != nil {
		return
	}
	c.group, c.members, c.synced = group, members, c.stream.NewEvent()
	for i, m := range members {
		if !slices.ContainsFunc(members[:i], func(other member) bool { return sameProcess(m, other) }) {
			c.processes++
		}
		c.mostOnOneGPU = max(c.mostOnOneGPU, c.count(m, sameGPU))
	}
	if c.OnThisGPU() > 1 {
		// Kernels that start early would fill the GPU while they wait for a rank that then cannot run.
		c.runner.PDL = false
	}
}

// Barrier follows anything in a step that takes memory from the driver, which all ranks do in the same step. The driver
// may first wait for the process's kernels to end, so no rank may launch one that waits for a rank still in there.
func (c *Communicator) Barrier() {
	if len(c.members) > c.processes {
		c.Agree()
	}
}

// Close follows the end of the graphs, which hold on to NCCL's communicator.
func (c *Communicator) Close() {
	c.heartbeat.lock.Lock()
	c.heartbeat.word = nil
	c.heartbeat.lock.Unlock()
	if c.nccl != nil {
		c.stream.Check(c.nccl.close())
	}
	if c.copies != nil {
		c.stream.Check(c.copies.Close())
	}
}
