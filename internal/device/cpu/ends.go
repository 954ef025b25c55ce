package cpu

import (
	"github.com/lucid/lucid/internal/device"
	"github.com/lucid/lucid/internal/quant"
	"github.com/lucid/lucid/internal/sample"
)

// The operations at the two ends of a program: tokens in, and tokens out.

func (c *compiler) embed(op *device.Embed) func() {
	e, out := c.executor, c.buffer(op.Out, anyWidth)
	c.matrix(op.Table, out.width, op.Table.Rows, 1)
	c.require(op.First >= 0 && op.First+op.Table.Rows <= c.vocabulary,
		"it has %d tokens from %d on, and the vocabulary %d", op.Table.Rows, op.First, c.vocabulary)
	c.require(!c.kept, "it needs every token, but only the outputs are kept")
	return e.overRows(func(_ *worker, row int) {
		if index := int(e.tokens[row].id) - op.First; index >= 0 && index < op.Table.Rows {
			quant.Decode(op.Table.Type, out.row(row), op.Table.Row(0, index))
		} else {
			clear(out.row(row))
		}
	})
}

func (c *compiler) keepOutputs(op *device.KeepOutputs) func() {
	c.require(!c.kept && op.In != op.Out, "outputs are kept once, and in another buffer")
	e, in := c.executor, c.buffer(op.In, anyWidth)
	c.kept, c.route, c.maxRows = true, nil, min(c.limits.Outputs, c.limits.Tokens)
	out := c.buffer(op.Out, in.width)
	return func() {
		for i := range e.outputs {
			copy(out.row(i), in.row(e.outputs[i].Token))
		}
		e.rows = len(e.outputs)
	}
}

func (c *compiler) sample(op *device.Sample) func() {
	c.require(c.kept, "sampling must come after the outputs are kept")
	e, logits := c.executor, c.buffer(op.Logits, c.vocabulary)
	if c.err != nil {
		return nil
	}
	for i := range e.answers {
		e.answers[i] = make([]device.Choice, c.maxRows)
		for j := range e.answers[i] {
			e.answers[i][j].Top = make([]device.Candidate, 0, device.MaxTop)
		}
	}
	choosers := readyChoosers(min(len(c.workers), c.maxRows), c.vocabulary)
	choose := func(_ *worker, task int) {
		for row := task; row < e.rows; row += len(choosers) {
			choosers[task].Choose(logits.row(row), &e.outputs[row], &e.choices[row])
		}
	}
	return func() {
		e.choices = e.choices[:e.rows]
		e.pool.run(min(e.rows, len(choosers)), choose)
	}
}

// readyChoosers returns choosers that have drawn once, and so have taken their memory.
func readyChoosers(count, vocabulary int) []sample.Chooser {
	choosers, logits := make([]sample.Chooser, count), make([]float32, vocabulary)
	logits[0] = 50
	for i := range choosers {
		choosers[i].Choose(logits, &device.Output{Sampling: device.Sampling{Temperature: 1, TopP: 0.5}}, new(device.Choice))
	}
	return choosers
}
