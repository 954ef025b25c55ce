package mpi

import (
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"sync/atomic"
	"time"
)

const (
	// beat is the time between heartbeats.
	beat = 50 * time.Millisecond
	// suspectPatience is the limit on silence after [World.Suspect].
	suspectPatience = 6 * beat
	// faultPatience is how long the news of a fault may take to leave, which to a lost process it never does.
	faultPatience = 300 * time.Millisecond
)

// A note is a message of the watch: a kind, the sender's count of beats, the latest count that it has had from the
// receiver, and the length of the text that follows.
const (
	noteHeader = 1 + 8 + 8 + 2
	noteBytes  = 2048 // below every transport's limit for sending without a handshake
)

// The kinds of note. A farewell or a fault is its sender's last.
const (
	heartbeat byte = iota
	farewell
	faultNote
)

// A watch trades heartbeats with every other process, and carries the news of a fault.
type watch struct {
	world *World
	peers []*peer // nil for this process
	hosts atomic.Pointer[[]member]

	beats   atomic.Int64
	leaving atomic.Bool
	ended   chan struct{}
}

type peer struct {
	rank                        int
	inbox, outbox, lastWords    []byte
	receiving, sending, parting request
	heard                       int64 // its count of beats
	bidFarewell                 bool  // by this process

	echoed    atomic.Int64 // the latest of our beats that it has answered
	missed    atomic.Int64 // our beats since its last note
	left      atomic.Bool
	suspected atomic.Bool
}

func newWatch(w *World) (*watch, error) {
	t := &watch{world: w, peers: make([]*peer, w.Size()), ended: make(chan struct{})}
	for rank := range t.peers {
		if rank == w.rank {
			continue
		}
		memory, err := w.library.resize(new(buffer), 3*noteBytes)
		if err != nil {
			return nil, err
		}
		p := &peer{rank: rank, inbox: memory[:noteBytes], outbox: memory[noteBytes : 2*noteBytes], lastWords: memory[2*noteBytes:]}
		t.peers[rank] = p
		if err := w.library.post(w.library.irecv, &p.receiving, p.inbox, rank, watchTag); err != nil {
			return nil, err
		}
	}
	return t, nil
}

func (t *watch) setHosts(members []member) { t.hosts.Store(&members) }

func (t *watch) name(rank int) string {
	if members := t.hosts.Load(); members != nil && (*members)[rank].Host != "" {
		return fmt.Sprintf("MPI rank %d on %s", rank, (*members)[rank].Host)
	}
	return fmt.Sprintf("MPI rank %d", rank)
}

func (t *watch) others(yield func(*peer) bool) {
	for _, p := range t.peers {
		if p != nil && !yield(p) {
			return
		}
	}
}

// run returns when all processes have said farewell, or the world has broken. Silence is counted in this process's own
// beats, so a job that is suspended as a whole blames nobody when it resumes.
func (t *watch) run() {
	defer close(t.ended)
	ticker := time.NewTicker(beat)
	defer ticker.Stop()
	for t.world.Err() == nil {
		t.beats.Add(1)
		finished := true
		for p := range t.others {
			if err := cmp.Or(t.listen(p), t.speak(p)); err != nil {
				_ = t.world.Break(fmt.Errorf("the link to %s failed: %w", t.name(p.rank), err))
			}
			finished = finished && p.left.Load() && p.bidFarewell && !p.sending.pending
		}
		if finished {
			return
		}
		t.blameSilent()
		select {
		case <-ticker.C:
		case <-t.world.Broken():
		}
	}
	t.spreadFault()
}

// listen reads the notes that have come from a peer.
func (t *watch) listen(p *peer) error {
	l := t.world.library
	for p.missed.Add(1); p.receiving.pending; {
		// The first call may do no more than fetch the note from the network.
		arrived, err := l.poll(&p.receiving)
		if err == nil && !arrived {
			arrived, err = l.poll(&p.receiving)
		}
		if !arrived {
			return err
		}
		p.missed.Store(0)
		p.suspected.Store(false)
		p.heard = int64(binary.LittleEndian.Uint64(p.inbox[1:]))
		p.echoed.Store(int64(binary.LittleEndian.Uint64(p.inbox[9:])))
		switch p.inbox[0] {
		case heartbeat:
			if err := l.post(l.irecv, &p.receiving, p.inbox, p.rank, watchTag); err != nil {
				return err
			}
		case farewell:
			p.left.Store(true)
		default:
			length := min(int(binary.LittleEndian.Uint16(p.inbox[17:])), noteBytes-noteHeader)
			t.world.fail(&Fault{Witness: p.rank, Err: fmt.Errorf("%s reports: %s", t.name(p.rank), p.inbox[noteHeader:][:length])})
		}
	}
	return nil
}

// speak sends a peer the next note, unless the last is still on its way.
func (t *watch) speak(p *peer) error {
	l := t.world.library
	if sent, err := l.poll(&p.sending); !sent || p.bidFarewell {
		return err
	}
	kind := heartbeat
	if t.leaving.Load() && t.world.Err() == nil {
		kind, p.bidFarewell = farewell, true
	}
	return l.post(l.isend, &p.sending, t.note(p.outbox, kind, p, ""), p.rank, watchTag)
}

func (t *watch) note(memory []byte, kind byte, to *peer, text string) []byte {
	length := copy(memory[noteHeader:], text)
	memory[0] = kind
	binary.LittleEndian.PutUint64(memory[1:], uint64(t.beats.Load()))
	binary.LittleEndian.PutUint64(memory[9:], uint64(to.heard))
	binary.LittleEndian.PutUint16(memory[17:], uint16(length))
	return memory[:noteHeader+length]
}

func (p *peer) silence() time.Duration { return time.Duration(p.missed.Load()) * beat }

// blameSilent breaks the world if a process has been silent for too long, and names the one that fell silent first.
func (t *watch) blameSilent() {
	var worst *peer
	for p := range t.others {
		limit := t.world.timeouts.Silence
		if p.suspected.Load() {
			limit = suspectPatience
		}
		if !p.left.Load() && p.silence() >= limit && (worst == nil || p.silence() > worst.silence()) {
			worst = p
		}
	}
	if worst != nil {
		_ = t.world.Break(fmt.Errorf("%s has been silent for %v: it has died, is stopped or cannot be reached; "+
			"look at that host and its log, and start the job again", t.name(worst.rank), worst.silence()))
	}
}

// spreadFault tells the others of a fault that this process found. Errors are of no more use by now.
func (t *watch) spreadFault() {
	l := t.world.library
	fault, ok := errors.AsType[*Fault](t.world.Err())
	if !ok || fault.Witness != t.world.rank {
		return
	}
	for p := range t.others {
		_ = l.post(l.isend, &p.parting, t.note(p.lastWords, faultNote, p, fault.Error()), p.rank, watchTag)
	}
	for start, pending := time.Now(), true; pending && time.Since(start) < faultPatience; time.Sleep(time.Millisecond) {
		pending = false
		for p := range t.others {
			_, _ = l.poll(&p.parting)
			pending = pending || p.parting.pending
		}
	}
}

// Ping returns nil once every other process has answered a heartbeat that was sent after the call. It takes two or three
// beats, and breaks nothing if ctx ends first.
func (w *World) Ping(ctx context.Context) error {
	next := w.watch.beats.Load() + 1
	ticker := time.NewTicker(beat / 5)
	defer ticker.Stop()
	for p := range w.watch.others {
		for p.echoed.Load() < next {
			select {
			case <-ticker.C:
			case <-w.Broken():
				return w.Err()
			case <-ctx.Done():
				return fmt.Errorf("%s does not answer", w.name(p.rank))
			}
		}
	}
	return w.Err()
}

// Suspect cuts short the patience with each process until it is next heard from. Call it on a signal: when a process dies,
// mpirun sends the others SIGTERM a quarter of a second later and kills them after as long again, so that is the only
// chance to tell the clients why.
func (w *World) Suspect() {
	for p := range w.watch.others {
		p.suspected.Store(true)
	}
}
