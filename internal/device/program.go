package device

import (
	"cmp"

	"github.com/lucid/lucid/internal/quant"
)

// A Program is a model's forward pass: operations that run in order over numbered buffers.
type Program struct {
	Ops []Op
	// Widths holds the number of values in a row of each buffer.
	Widths []int
	// Vocabulary is the number of token ids: the width of the logits.
	Vocabulary int
}

// A Buffer holds one row of activations for each token of a step. Layers reuse buffers, so a program has only a
// few. A back end may keep a buffer in any form that is accurate enough, but sums and the residual stream are
// float32.
type Buffer int

// NewBuffer adds a buffer with rows of the given width.
func (p *Program) NewBuffer(width int) Buffer {
	p.Widths = append(p.Widths, width)
	return Buffer(len(p.Widths) - 1)
}

// Add appends operations.
func (p *Program) Add(ops ...Op) { p.Ops = append(p.Ops, ops...) }

// An Op is a pointer to one of the operations in this package.
type Op interface {
	// Where returns the operation's place in the model.
	Where() Site
}

// A Site places an operation in the model, for traces, profiles and errors.
type Site struct {
	Layer int    // -1 outside the layers
	Name  string // the same in every layer, such as "attn_output"
}

// Where implements [Op] for the operations that embed a Site.
func (s Site) Where() Site { return s }

// A Matrix is a stack of weight matrices, as stored: Stack times Rows rows of Cols values, each row whole blocks
// of Type. Data is usually mapped from a file, is never written, and may have any alignment.
type Matrix struct {
	Name  string
	Type  quant.Type
	Cols  int // inputs
	Rows  int // outputs
	Stack int // experts or heads; 1 for a plain matrix
	Data  []byte
	// RowStep and StackStep are the bytes from one row to the next, and from one matrix to the next. Zero means that
	// nothing lies between. A rank's cut of a tensor sets them, and its Data then spans bytes that are not its own.
	RowStep, StackStep int
}

// RowBytes returns the size of one row.
func (m *Matrix) RowBytes() int { return m.Type.RowBytes(m.Cols) }

// Bytes returns the size of all rows.
func (m *Matrix) Bytes() int { return m.Stack * m.Rows * m.RowBytes() }

// Steps returns RowStep and StackStep, with the zeros worked out.
func (m *Matrix) Steps() (row, stack int) {
	row = cmp.Or(m.RowStep, m.RowBytes())
	return row, cmp.Or(m.StackStep, m.Rows*row)
}

// Row returns one row of one matrix of the stack.
func (m *Matrix) Row(index, row int) []byte {
	rowStep, stackStep := m.Steps()
	return m.Data[index*stackStep+row*rowStep:][:m.RowBytes()]
}

// A Norm scales a row: Weight * x / sqrt(mean(x²) + Epsilon). Operations that share a *Norm and whose input has
// not changed between them may share the normalised row.
type Norm struct {
	Weight  []float32
	Epsilon float32
}

// A LayerNorm removes a row's mean, scales it as a [Norm] does, and adds Bias.
type LayerNorm struct {
	Weight, Bias []float32
	Epsilon      float32
}

// A Rope rotates pair i of 2*len(Frequencies) values by the angle position * Frequencies[i], computed in float64.
// Operations that share a *Rope may share the step's sines and cosines.
type Rope struct {
	Frequencies []float64
	// HalfSplit pairs value i with value i + len(Frequencies). Otherwise the pairs are 2i and 2i+1.
	HalfSplit bool
}
