package mpi

import (
	"encoding/binary"
	"errors"
	"math"
	"slices"

	"github.com/lucid/lucid/internal/backend"
)

// appendBatch encodes a batch. Integers are varints, pages are differences, which makes most of them one byte, and a
// mask is runs of equal words.
func appendBatch(data []byte, batch *backend.Batch) []byte {
	e := encoder(data)
	e.integer(len(batch.Tokens))
	for _, id := range batch.Tokens {
		e.integer(int(id))
	}
	e.integer(len(batch.Sequences))
	for _, s := range batch.Sequences {
		e.integer(s.Position)
		e.integer(s.Count)
		e.integer(int(s.Slot))
		e.integer(s.Settled)
		e.boolean(s.Restart)
		e.boolean(s.AsLong)
		e.integer(len(s.Pages))
		var previous int32
		for _, page := range s.Pages {
			e.integer(int(page - previous))
			previous = page
		}
	}
	e.integer(len(batch.Outputs))
	for i := range batch.Outputs {
		e.output(&batch.Outputs[i])
	}
	e.integer(len(batch.Hidden))
	for _, row := range batch.Hidden {
		e.integer(int(row))
	}
	e.integer(len(batch.Copies))
	for _, c := range batch.Copies {
		e.integer(int(c.Direction))
		e.integer(int(c.From))
		e.integer(int(c.To))
		e.boolean(c.Slot)
		e.integer(c.Settled)
	}
	return e
}

// The bits that say which of an output's optional parts follow.
const (
	hasSampling = 1 << iota
	hasMask
	isScored
)

type encoder []byte

func (e *encoder) integer(n int)   { *e = binary.AppendVarint(*e, int64(n)) }
func (e *encoder) word(w uint32)   { *e = binary.LittleEndian.AppendUint32(*e, w) }
func (e *encoder) float(x float32) { e.word(math.Float32bits(x)) }

func (e *encoder) boolean(b bool) {
	if b {
		e.integer(1)
	} else {
		e.integer(0)
	}
}

func (e *encoder) output(o *backend.Output) {
	flags := 0
	if o.Sampling != (backend.Sampling{}) {
		flags |= hasSampling
	}
	if o.Allowed != nil {
		flags |= hasMask
	}
	if o.Scored {
		flags |= isScored
	}
	e.integer(flags)
	e.integer(o.Token)
	e.integer(o.Top)
	e.integer(int(o.Score))
	if s := &o.Sampling; flags&hasSampling != 0 {
		e.float(s.Temperature)
		e.integer(int(s.TopK))
		e.float(s.TopP)
		e.float(s.MinP)
		e.word(uint32(s.Seed))
		e.word(uint32(s.Seed >> 32))
	}
	e.integer(len(o.Adjustments))
	for _, a := range o.Adjustments {
		e.integer(int(a.ID))
		e.float(a.Repetition)
		e.float(a.Bias)
	}
	if flags&hasMask == 0 {
		return
	}
	for rest := o.Allowed; len(rest) > 0; {
		run := 1
		for run < min(len(rest), longestRun) && rest[run] == rest[0] {
			run++
		}
		e.integer(run)
		e.word(rest[0])
		rest = rest[run:]
	}
	e.integer(0)
}

// longestRun bounds the memory that a few damaged bytes can ask for.
const longestRun = 1 << 13

// A decoder reads batches into memory that it keeps, so each is valid until the next.
type decoder struct {
	data    []byte
	damaged bool
	batch   backend.Batch
	masks   []uint32
}

func (d *decoder) decode(data []byte) (*backend.Batch, error) {
	d.data, d.damaged, d.masks = data, false, d.masks[:0]
	b := &d.batch
	b.Tokens = resized(b.Tokens, d.count())
	for i := range b.Tokens {
		b.Tokens[i] = int32(d.integer())
	}
	b.Sequences = resized(b.Sequences, d.count())
	for i := range b.Sequences {
		s := &b.Sequences[i]
		s.Position, s.Count = d.integer(), d.integer()
		s.Slot, s.Settled, s.Restart, s.AsLong = int32(d.integer()), d.integer(), d.integer() != 0, d.integer() != 0
		s.Pages = resized(s.Pages, d.count())
		var page int32
		for j := range s.Pages {
			page += int32(d.integer())
			s.Pages[j] = page
		}
	}
	b.Outputs = resized(b.Outputs, d.count())
	for i := range b.Outputs {
		d.output(&b.Outputs[i])
	}
	b.Hidden = resized(b.Hidden, d.count())
	for i := range b.Hidden {
		b.Hidden[i] = int32(d.integer())
	}
	b.Copies = resized(b.Copies, d.count())
	for i := range b.Copies {
		b.Copies[i] = backend.Copy{
			Direction: backend.Direction(d.integer()), From: int32(d.integer()), To: int32(d.integer()), Slot: d.integer() != 0, Settled: d.integer(),
		}
	}
	if d.damaged || len(d.data) > 0 {
		return nil, errors.New("a step's batch arrived damaged")
	}
	return b, nil
}

func (d *decoder) output(o *backend.Output) {
	flags := d.integer()
	*o = backend.Output{Token: d.integer(), Top: d.integer(), Score: int32(d.integer()), Scored: flags&isScored != 0, Adjustments: o.Adjustments}
	if flags&hasSampling != 0 {
		o.Sampling = backend.Sampling{
			Temperature: d.float(), TopK: int32(d.integer()), TopP: d.float(), MinP: d.float(),
			Seed: uint64(d.word()) | uint64(d.word())<<32,
		}
	}
	o.Adjustments = resized(o.Adjustments, d.count())
	for i := range o.Adjustments {
		o.Adjustments[i] = backend.Adjustment{ID: int32(d.integer()), Repetition: d.float(), Bias: d.float()}
	}
	if flags&hasMask == 0 {
		return
	}
	d.masks = slices.Grow(d.masks, 1) // so that even an empty mask is not nil
	start := len(d.masks)
	for run := d.integer(); run != 0; run = d.integer() {
		if run < 0 || run > longestRun {
			d.giveUp()
			return
		}
		word := d.word()
		for range run {
			d.masks = append(d.masks, word)
		}
	}
	o.Allowed = d.masks[start:]
}

// resized keeps the elements' own slices for use again.
func resized[T any](s []T, length int) []T { return slices.Grow(s[:0], length)[:length] }

// giveUp makes all further reads return zero.
func (d *decoder) giveUp() { d.data, d.damaged = nil, true }

func (d *decoder) integer() int {
	n, size := binary.Varint(d.data)
	if size <= 0 {
		d.giveUp()
		return 0
	}
	d.data = d.data[size:]
	return int(n)
}

// count reads the length of a list, whose elements take at least a byte each.
func (d *decoder) count() int {
	n := d.integer()
	if n < 0 || n > len(d.data) {
		d.giveUp()
		return 0
	}
	return n
}

func (d *decoder) word() uint32 {
	if len(d.data) < 4 {
		d.giveUp()
		return 0
	}
	word := binary.LittleEndian.Uint32(d.data)
	d.data = d.data[4:]
	return word
}

func (d *decoder) float() float32 { return math.Float32frombits(d.word()) }
