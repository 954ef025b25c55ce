package device

import "cmp"

// A Program is a model's forward pass: operations that run in order over numbered buffers.
//
// Any operations after the first [Sample] are the draft stage, which only a batch with States runs. It has the same
// pages as the trunk, and reads no buffer that it has not written.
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

// Trunk returns the number of operations before the draft stage.
func (p *Program) Trunk() int {
	for i, op := range p.Ops {
		if _, samples := op.(*Sample); samples {
			return i + 1
		}
	}
	return len(p.Ops)
}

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
	// Magnitude multiplies the sines and cosines. Zero means 1.
	Magnitude float64
}

// Gain returns Magnitude, with the zero worked out.
func (r *Rope) Gain() float64 { return cmp.Or(r.Magnitude, 1) }
