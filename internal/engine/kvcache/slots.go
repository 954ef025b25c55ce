package kvcache

import (
	"slices"

	"github.com/lucid/lucid/internal/backend"
	"github.com/lucid/lucid/internal/program"
)

// Slots. Each running table has one on the device, and all the others hold snapshots. Most snapshots are soon replaced, so one
// moves to the host only when the device evicts it, and a spare not at all. It is restored from there straight into a table's slot.

// SnapshotStats describe the snapshots of one tier.
type SnapshotStats struct {
	Slots, Free, Held int // in memory: all its slots, those that are free, and those that hold snapshots
	// The rest count from the start.
	Stored, Evicted, Restored int64
}

type slotPools struct {
	free [Disk][]int32
	// copied is, for each slot, the number of copies that will have been sent with the last that is queued to or from it.
	copied [Disk][]int64

	snapshots, unused, found []*snapshot
}

func newSlotPools(pools backend.Pools) *slotPools {
	most := pools.Slots + pools.HostSlots
	s := &slotPools{snapshots: make([]*snapshot, 0, most), found: make([]*snapshot, 0, most)}
	for tier, slots := range [...]int{pools.Slots, pools.HostSlots} {
		s.copied[tier] = make([]int64, slots)
		for i := range slots {
			s.free[tier], s.unused = append(s.free[tier], int32(slots-1-i)), append(s.unused, new(snapshot))
		}
	}
	return s
}

// add enters a snapshot of a text's pages, which has a slot in one tier.
func (s *slotPools) add(names []Name, tier Tier, slot int32) *snapshot {
	x := s.unused[len(s.unused)-1]
	*x = snapshot{name: names[len(names)-1], pages: len(names), slots: [...]int32{none, none}, worth: len(names) * program.PageSize}
	x.slots[tier] = slot
	s.unused, s.snapshots = s.unused[:len(s.unused)-1], append(s.snapshots, x)
	return x
}

// drop frees a snapshot's slot in a tier, if it has one there, and forgets a snapshot that then has none.
func (s *slotPools) drop(x *snapshot, tier Tier) {
	if x.slots[tier] == none {
		return
	}
	s.free[tier], x.slots[tier] = append(s.free[tier], x.slots[tier]), none
	if x.slots == [...]int32{none, none} {
		i := slices.Index(s.snapshots, x)
		s.snapshots, s.unused, x.user = slices.Delete(s.snapshots, i, i+1), append(s.unused, x), nil
	}
}

func (s *slotPools) remove(x *snapshot) {
	s.drop(x, Device)
	s.drop(x, Host)
}

// upTo returns the standing that is above all of a class.
func upTo(c class) standing { return standing{class: c + 1, level: -1} }

// takeSlot returns a free slot of a tier, or evicts the lowest snapshot if that is below a standing, or returns none.
func (c *Cache) takeSlot(tier Tier, limit standing) int32 {
	s := c.slots
	if len(s.free[tier]) == 0 {
		var victim *snapshot
		for _, x := range s.snapshots {
			if x.slots[tier] == none || tier == Host && (x.reading || x.writing) {
				continue
			}
			if standing := c.standingOf(x, tier); standing.below(limit) {
				victim, limit = x, standing
			}
		}
		if victim == nil {
			return none
		}
		if tier == Device && limit.class != useless && victim.roles != 0 {
			limit.class = min(limit.class, inUse) // It may not take the place of one that is needed.
			c.saveSnapshot(victim, limit)
		}
		c.counts[tier].Snapshots.Evicted++
		s.drop(victim, tier)
	}
	slot := s.free[tier][len(s.free[tier])-1]
	s.free[tier] = s.free[tier][:len(s.free[tier])-1]
	return slot
}

// saveSnapshot sees to it that the host has a snapshot, if there is room as for [Cache.takeSlot], and reports whether it has.
func (c *Cache) saveSnapshot(x *snapshot, limit standing) bool {
	if x.slots[Host] == none {
		if x.slots[Host] = c.takeSlot(Host, limit); x.slots[Host] == none {
			return false
		}
		c.queueSlot(Device, x.slots[Device], Host, x.slots[Host], x.position())
		c.counts[Host].Snapshots.Stored++
	}
	return true
}

func slotCopy(fromTier Tier, from int32, toTier Tier, to int32, position int) backend.Copy {
	directions := [Disk][Disk]backend.Direction{Device: {Host: backend.ToHost, Device: backend.OnDevice}, Host: {Device: backend.FromHost}}
	return backend.Copy{Direction: directions[fromTier][toTier], From: from, To: to, Slot: true, Settled: position}
}

func (c *Cache) queueSlot(fromTier Tier, from int32, toTier Tier, to int32, position int) {
	c.copies = append(c.copies, slotCopy(fromTier, from, toTier, to, position))
	c.slots.copied[fromTier][from], c.slots.copied[toTier][to] = c.queued(), c.queued()
}

// Resumable looks at so many positions of a table's text. It returns those that some tier has pages for, and those of them up
// to the last snapshot.
func (c *Cache) Resumable(t *Table, positions int) (resume, matched int) {
	pages := t.indexed
	for pages < positions/program.PageSize && (c.inMemory(&t.names[pages]) || c.onDisk(&t.names[pages])) {
		pages++
	}
	deepest := c.slots.deepest(t.names[:pages])
	for i := pages; i > deepest && c.storesSnapshots(); i-- {
		// A damaged one leaves the disk before its read ends, and until then it would keep a new one from being taken.
		if n, x := t.names[i-1].OfSnapshot(), c.slots.find(&t.names[i-1]); c.onDisk(&n) || x != nil && x.reading {
			deepest = i
		}
	}
	return deepest * program.PageSize, pages * program.PageSize
}

// Restore gives a table a slot if it has none, and brings that to the last snapshot in memory within the table's cached pages,
// unless it is at a later position already. It takes the pages that follow from the table, and returns the slot's position.
// Fewer tables than there are slots on the device may have one.
func (c *Cache) Restore(t *Table, position int) int {
	s := c.slots
	if c.weigh(t, t.indexed); t.slot == none {
		t.slot = c.takeSlot(Device, upTo(needed))
	}
	if pages := s.deepest(t.names[:t.indexed]); pages*program.PageSize > position {
		x, tier := s.find(&t.names[pages-1]), Device
		if x.slots[Device] == none {
			tier = Host
		}
		if x.resumed {
			x.roles |= Fork
		}
		x.resumed, x.awaited, position = true, 0, x.position()
		c.queueSlot(tier, x.slots[tier], Device, t.slot, position)
		c.counts[tier].Snapshots.Restored++
	}
	t.awaits = max(t.awaits, s.copied[Device][t.slot])
	c.truncate(t, position/program.PageSize)
	return position
}

// sparsePages is how far apart the snapshots that mark progress are taken when each must cross to the host, and how far apart they
// stay as spares. A client that spells a tool call its own way parts from the answer somewhere among those.
const sparsePages = 3

// Snapshot adds to a batch the copy of a table's slot, which is settled at the end of a page, if there is room for it. The batch must
// have the copies that the table awaits. The snapshot can be used once that page is committed.
//
// It takes the place of an idle one on the device, or of the table's own latest, or of an idle one on the host. Only if it does more than
// mark progress does it take that of another running table's.
func (c *Cache) Snapshot(batch *backend.Batch, t *Table, position int, roles Roles) {
	s, names := c.slots, t.names[:position/program.PageSize]
	if c.Mark(t, position, roles) {
		return
	}
	tier, slot := Device, c.takeSlot(Device, upTo(idle))
	if slot == none && s.dropLatest(t, func(x *snapshot) bool { return x.slots[Device] != none }) {
		slot = c.takeSlot(Device, upTo(idle))
	}
	if slot == none && (roles != Latest || len(names)%sparsePages == 0) {
		tier, slot = Host, c.takeSlot(Host, upTo(idle))
	}
	if slot == none && roles&^Interval != Latest {
		tier, slot = Device, c.takeSlot(Device, upTo(inUse))
	}
	if slot == none {
		return
	}
	// It passes the queue, so that a stream does not wait for another context's pages to load.
	c.Send(batch, int(s.copied[tier][slot]-c.sent))
	batch.Copies = append(batch.Copies, slotCopy(Device, t.slot, tier, slot, position))
	c.counts[tier].Snapshots.Stored++
	x := s.add(names, tier, slot)
	x.roles, x.user, x.pending, t.pending = roles, t, true, t.pending+1
	c.confirm(t)
}

// dropLatest removes the snapshot that marks a table's progress, if that can be done without, and reports whether it did.
func (s *slotPools) dropLatest(t *Table, needless func(*snapshot) bool) bool {
	i := slices.IndexFunc(s.snapshots, func(x *snapshot) bool {
		return x.user == t && x.roles&^Interval == Latest && !x.pending && !x.writing && needless(x)
	})
	if i >= 0 {
		s.remove(s.snapshots[i])
	}
	return i >= 0
}

// confirm lets a table's pending snapshots be used, as far as its pages are committed.
func (c *Cache) confirm(t *Table) {
	for t.pending > 0 {
		var first *snapshot
		for _, x := range c.slots.snapshots {
			if x.pending && x.user == t && (first == nil || x.pages < first.pages) {
				first = x
			}
		}
		if first == nil {
			t.pending = 0 // They were evicted.
		}
		if first == nil || first.pages > t.indexed {
			return
		}
		c.slots.dropLatest(t, func(x *snapshot) bool { return x.roles == Latest && !x.resumed && x.pages%sparsePages != 0 })
		first.pending, t.pending = false, t.pending-1
		c.weigh(t, t.indexed)
	}
}

// DropPending removes a table's snapshots whose pages it has not committed.
func (c *Cache) DropPending(t *Table) {
	for _, x := range slices.Backward(c.slots.snapshots) {
		if x.pending && x.user == t {
			c.slots.remove(x)
		}
	}
	t.pending = 0
}

// releaseSlot takes a table's slot, and leaves its snapshots idle.
func (c *Cache) releaseSlot(t *Table) {
	s := c.slots
	c.DropPending(t)
	c.weigh(t, t.indexed)
	for _, x := range s.snapshots {
		if x.user == t {
			x.user = nil
		}
	}
	if t.slot != none {
		s.free[Device], t.slot = append(s.free[Device], t.slot), none
	}
}

func (s *slotPools) count(stats *[Tiers]TierStats) {
	for tier := range s.free {
		stats[tier].Snapshots.Slots, stats[tier].Snapshots.Free = len(s.copied[tier]), len(s.free[tier])
	}
	for _, x := range s.snapshots {
		for tier, slot := range x.slots {
			if slot != none {
				stats[tier].Snapshots.Held++
			}
		}
	}
}
