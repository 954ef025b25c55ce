package cuda

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"runtime"
	"slices"
	"time"

	"github.com/lucid/lucid/internal/blame"
	"github.com/lucid/lucid/internal/device"
)

// A team is what a rank knows of the others, and how it reaches them. The zero value is a rank alone.
type team struct {
	group                   device.Group
	members                 []member
	mostOnOneGPU, processes int
	// ordered says that sums must be in rank order.
	ordered bool
	// widest is the most columns that a sum has.
	widest int

	// peers holds the part of a launch's arguments that reaches the others through memory.
	peers exchangeArgs
	// missing is where the kernels name a rank that they gave up on.
	missing *int32
	nccl    *nccl
	// synced is an event for waiting with a time limit.
	synced       handle
	small, large way
}

// A member is where a rank runs.
type member struct {
	Host    string
	Process int
	Context handle
}

func (m member) sameProcess(other member) bool {
	return m.Host == other.Host && m.Process == other.Process
}

// smallValues is the most values in an exchange that counts as small: about 32 tokens of GLM-5.
const smallValues = 200_000

func (t *team) wayFor(values int) way {
	if values <= smallValues {
		return t.small
	}
	return t.large
}

// count returns the number of ranks that are like the given one, itself included.
func (t *team) count(of member, alike func(a, b member) bool) (n int) {
	for _, other := range t.members {
		if alike(of, other) {
			n++
		}
	}
	return n
}

func sameGPU(a, b member) bool { return a == b }

func (t *team) onThisGPU() int     { return t.countLikeMe(sameGPU) }
func (t *team) inThisProcess() int { return t.countLikeMe(member.sameProcess) }

func (t *team) countLikeMe(alike func(a, b member) bool) int {
	if t.members == nil {
		return 1
	}
	return t.count(t.members[t.group.Rank()], alike)
}

// share gives every rank the value that each one passed.
func share[T any](group device.Group, mine T) ([]T, error) {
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

// agree gives every rank the error of the first rank that has one.
func agree(group device.Group, mine error) error {
	var text []byte
	if mine != nil {
		text = []byte(mine.Error())
	}
	all, err := group.Exchange(text)
	for rank := 0; err == nil && rank < len(all); rank++ {
		if len(all[rank]) > 0 {
			err = fmt.Errorf("rank %d: %s", rank, all[rank])
		}
	}
	return err
}

// meetRanks finds out where the other ranks run.
func (c *compiler) meetRanks() {
	t, group := &c.team, c.options.Group
	if group == nil || group.Size() == 1 {
		return
	}
	if group.Size() > maxRanks {
		c.stream.check(blame.Settingsf("the CUDA back end joins at most %d GPUs, not %d: lower --tp", maxRanks, group.Size()))
		return
	}
	host, _ := os.Hostname() // The process id alone would nearly always do.
	members, err := share(group, member{host, os.Getpid(), c.backend.context})
	if c.stream.check(err); err != nil {
		return
	}
	t.group, t.members, t.ordered, t.synced, t.peers.patience = group, members, c.options.Deterministic, c.stream.newEvent(), c.backend.patience
	for i, m := range members {
		if !slices.ContainsFunc(members[:i], m.sameProcess) {
			t.processes++
		}
		t.mostOnOneGPU = max(t.mostOnOneGPU, t.count(m, sameGPU))
	}
	if t.onThisGPU() > 1 {
		// Kernels that start early would fill the GPU while they wait for a rank that then cannot run.
		c.stream.config.attributeCount = 0
	}
}

// meet follows anything in a step that takes memory from the driver, which all ranks do in the same step. The driver
// may first wait for the process's kernels to end, so no rank may launch one that waits for a rank still in there.
func (t *team) meet(s *stream) {
	if len(t.members) > t.processes {
		s.check(agree(t.group, s.err))
	}
}

// await waits for an event. With other ranks the wait is bounded: the peers' kernel gives up by itself, and NCCL's
// kernels are ended from here.
func (t *team) await(s *stream, event handle) {
	if t.nccl == nil {
		s.check(s.driver.syncEvent.call(event))
	}
	for start := time.Now(); t.nccl != nil && s.err == nil && !s.reached(event); runtime.Gosched() {
		if time.Since(start) > t.peers.patience+t.peers.patience/10 { // Let the peers' kernel name the rank first.
			s.check(fmt.Errorf("a step did not end within %v: another rank has stopped", t.peers.patience))
			t.nccl.stop()
		}
	}
	if t.missing != nil && *t.missing != 0 {
		s.check(fmt.Errorf("rank %d did not send its part to rank %d within %v", *t.missing-1, t.group.Rank(), t.peers.patience))
	}
}

// sync waits for all that the stream has queued.
func (t *team) sync(s *stream) {
	if t.group == nil {
		s.sync()
		return
	}
	s.record(t.synced)
	t.await(s, t.synced)
}

// close follows the end of the graphs, which hold on to NCCL's communicator.
func (t *team) close(s *stream) {
	if t.nccl != nil {
		s.check(t.nccl.close())
	}
	if t.synced != 0 {
		s.check(s.driver.destroyEvent.call(t.synced))
	}
}
