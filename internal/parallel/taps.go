package parallel

import (
	"encoding/binary"
	"fmt"
	"math"
	"slices"

	"github.com/lucid/lucid/internal/device"
)

// RankTaps are the taps of a trace over ranks, which may be in other processes. Values joins a buffer that is cut, and
// gives rank 0's copy of any other. The further methods give only the rows of the batch's outputs, by rank.
type RankTaps interface {
	device.Taps
	// Copies returns one of the operation's output buffers from each rank that holds all of it.
	Copies(buffer device.Buffer) map[int][]float32
	// Parts returns what each rank gave to the sum that the operation added to the residual. It is empty if there was none.
	Parts() map[int][]float32
}

// A meeting is the ranks' pause after one of the whole program's operations. Rank 0 asks the others only for what the
// caller reads, since all of a large model's activations would take seconds to send.
type meeting struct {
	*tracer
	device.Taps // the rank's own, or nil
	op          int
	err         error // of a request, which taps cannot return
}

// The kinds of request. Each is followed by a buffer's number, and an empty request ends the meeting.
const (
	forColumns byte = iota
	forCopy
	forPart
)

// host runs the caller's code, whose slowness and errors are not the rank's.
func (m *meeting) host() error {
	if m.visit != nil {
		m.group.turns.Add(1)
		err := m.visit(m.op, m)
		if m.group.turns.Add(1); m.err != nil {
			return groupError{m.err}
		} else if err != nil {
			return groupError{err}
		}
	}
	_, err := m.group.Exchange(nil)
	return err
}

// serve answers rank 0's requests.
func (m *meeting) serve() error {
	for {
		requests, err := m.group.Exchange(nil)
		if err != nil || len(requests[0]) == 0 {
			return err
		}
		if _, err := m.group.Exchange(m.answer(requests[0])); err != nil {
			return err
		}
	}
}

func (m *meeting) answer(request []byte) []byte {
	buffer := device.Buffer(binary.LittleEndian.Uint32(request[1:]))
	var values []float32
	switch own, has := m.places[value{m.op, buffer}]; {
	case request[0] == forPart:
		values = m.part
	case !has || m.Taps == nil:
	case request[0] == forColumns:
		values = m.Taps.Values(own.buffer)
	case own.columns.Len() == m.program.Widths[buffer]:
		values = m.outputRows(m.Taps, own.buffer)
	}
	data := make([]byte, 4*len(values))
	for i, x := range values {
		binary.LittleEndian.PutUint32(data[4*i:], math.Float32bits(x))
	}
	return data
}

// outputRows reads one of the rank's own buffers, and keeps the rows of the batch's outputs.
func (t *tracer) outputRows(taps device.Taps, own device.Buffer) (rows []float32) {
	if len(t.batch.Outputs) == 0 {
		return nil
	}
	values, width := taps.Values(own), t.Program.Widths[own]
	if len(values) != len(t.batch.Tokens)*width { // the others have been dropped already
		return values
	}
	for _, output := range t.batch.Outputs {
		rows = append(rows, values[output.Token*width:][:width]...)
	}
	return rows
}

// request returns the answers of the ranks that have one.
func (m *meeting) request(kind byte, buffer device.Buffer) map[int][]float32 {
	group := m.group.Group // unwatched, as the rank counts as waiting throughout the visit
	request := binary.LittleEndian.AppendUint32([]byte{kind}, uint32(buffer))
	var answers [][]byte
	if m.err == nil {
		_, m.err = group.Exchange(request)
	}
	if m.err == nil {
		answers, m.err = group.Exchange(m.answer(request))
	}
	all := map[int][]float32{}
	for rank, data := range answers {
		if len(data) > 0 {
			values := make([]float32, len(data)/4)
			for i := range values {
				values[i] = math.Float32frombits(binary.LittleEndian.Uint32(data[4*i:]))
			}
			all[rank] = values
		}
	}
	return all
}

func (m *meeting) Copies(buffer device.Buffer) map[int][]float32 { return m.request(forCopy, buffer) }

func (m *meeting) Parts() map[int][]float32 { return m.request(forPart, 0) }

func (m *meeting) Values(buffer device.Buffer) []float32 {
	v, width := value{m.op, buffer}, m.program.Widths[buffer]
	own, has := m.places[v] // rank 0 has a share of everything
	if !has {
		return nil
	}
	if own.columns.Len() == width {
		return m.Taps.Values(own.buffer)
	}
	parts := m.request(forColumns, buffer)
	rows := len(parts[0]) / own.columns.Len()
	values := make([]float32, rows*width)
	for rank, share := range slices.Backward(m.shares) {
		columns, part := share.places[v].columns, parts[rank]
		if len(part) != rows*columns.Len() {
			m.err = fmt.Errorf("rank %d has %d values of buffer %d, want %d rows of %d", rank, len(part), buffer, rows, columns.Len())
			return nil
		}
		for row := range rows {
			copy(values[row*width+columns.Start:], part[row*columns.Len():][:columns.Len()])
		}
	}
	return values
}
