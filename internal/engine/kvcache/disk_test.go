package kvcache

import (
	"testing"
	"time"

	"github.com/lucid/lucid/internal/backend"
	"github.com/lucid/lucid/internal/program"
)

// An emptyStore has no pages, and ends no transfer.
type emptyStore struct {
	Store
	begun int
}

func (*emptyStore) Has(*Name) bool          { return false }
func (s *emptyStore) Begin(Transfer)        { s.begun++ }
func (*emptyStore) Ended() <-chan Transfer  { return nil }
func (*emptyStore) Touch([]Name, time.Time) {}
func (*emptyStore) Budget() float64         { return 1 }

func TestAPageOnItsWayToDiskIsCopiedBeforeAnythingElseUsesIt(t *testing.T) {
	c, store := New(backend.Pools{Pages: 1}), &emptyStore{}
	c.UseDisk(store, 4)
	first, second := NewTable("", make([]int32, program.PageSize)), NewTable("", nil)
	c.Grow(&first, program.PageSize)
	c.Commit(&first, program.PageSize)
	c.Release(&first)
	if c.Advance(time.Time{}, 0); !c.Grow(&second, 1) || c.Awaits(&second) != 1 {
		t.Errorf("the page's next owner awaits %d copies", c.Awaits(&second))
	}
	c.Send(&backend.Batch{}, 1)
	for _, inFlight := range []int{1, 0} {
		if c.Advance(time.Time{}, inFlight); store.begun != 1-inFlight {
			t.Errorf("%d writes have begun with %d copies in flight", store.begun, inFlight)
		}
	}
}

// A listedStore has the records that it is told to have.
type listedStore struct {
	emptyStore
	names map[Name]bool
}

func (s *listedStore) Has(n *Name) bool { return s.names[*n] }

func TestATableWaitsUntilADamagedSnapshotsReadHasEnded(t *testing.T) {
	c, table := New(backend.Pools{Pages: 1, Slots: 1, HostSlots: 1, SlotBytes: 1}), NewTable("", make([]int32, program.PageSize))
	snapshot := table.names[0].OfSnapshot()
	store := &listedStore{names: map[Name]bool{table.names[0]: true, snapshot: true}}
	c.UseDisk(store, 4)
	c.FetchSnapshot(&table, program.PageSize)
	delete(store.names, snapshot)
	if resume, _ := c.Resumable(&table, program.PageSize); resume != program.PageSize || store.begun != 1 {
		t.Errorf("with %d reads under way it would resume at %d", store.begun, resume)
	}
	c.End(Transfer{Name: snapshot, SnapshotAt: program.PageSize, Failed: true}, time.Time{})
	if resume, _ := c.Resumable(&table, program.PageSize); resume != 0 {
		t.Errorf("after the read has failed it would resume at %d", resume)
	}
}
