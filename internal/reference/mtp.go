package reference

import (
	"fmt"
	"slices"

	"github.com/lucid/lucid/internal/checkpoint"
	"github.com/lucid/lucid/internal/device"
)

// DescribeWithDrafts is [Describe] for a program whose draft stage is the model's MTP block.
func DescribeWithDrafts(c *checkpoint.Checkpoint) (*device.Program, error) {
	program, err := Describe(c)
	if err != nil {
		return nil, err
	}
	d := &describer{pass: *newPass(c), program: program}
	keepAt := slices.IndexFunc(program.Ops, func(op device.Op) bool { return op.Where().Name == "keep_outputs" })
	keep, head := program.Ops[keepAt].(*device.KeepOutputs), slices.Clone(program.Ops[len(program.Ops)-2:])
	table, headMatrix, norm := d.matrix("token_embd"), d.matrix(d.head()), d.norm("output_norm")
	enter := func(layer int) { d.layer, d.prefix = layer, fmt.Sprintf("blk.%d.", layer) }

	// The trunk's last layer runs on every token, each of which leaves its state.
	program.Ops, d.residual = program.Ops[:keepAt], keep.In
	enter(d.layers - 1)
	d.addFeedForward()
	program.Add(&device.Remember{Site: device.Site{Layer: -1, Name: "state"}, In: d.residual, Norm: norm}, keep, head[0], head[1])

	enter(d.layers)
	if d.hasTensor("nextn.embed_tokens.weight") {
		table = d.matrix("nextn.embed_tokens")
	}
	if d.hasTensor("nextn.shared_head_norm.weight") {
		norm = d.norm("nextn.shared_head_norm")
	}
	if d.hasTensor("nextn.shared_head_head.weight") {
		headMatrix = d.matrix("nextn.shared_head_head")
	}
	embedding, joined, kept := program.NewBuffer(table.Cols), program.NewBuffer(2*table.Cols), program.NewBuffer(table.Cols)
	d.residual = program.NewBuffer(table.Cols)
	program.Add(
		&device.Embed{Site: d.site("embed"), Table: table, Out: embedding},
		&device.Recall{Site: d.site("recall"), Embedding: embedding, EmbeddingNorm: d.norm("nextn.enorm"), StateNorm: d.norm("nextn.hnorm"), Out: joined},
		&device.ProjectAdd{Site: d.site("join"), In: joined, Matrix: d.matrix("nextn.eh_proj"), Residual: d.residual, Overwrite: true},
	)
	attention := d.addLatentAttention
	if d.grouped() {
		attention = d.addGroupedAttention
	}
	heads := attention()
	program.Add(
		&device.ProjectAdd{Site: d.site("attn_output"), In: heads, Matrix: d.matrix("attn_output"), Residual: d.residual},
		&device.KeepOutputs{Site: d.site("keep_outputs"), In: d.residual, Out: kept},
	)
	d.residual = kept
	d.addFeedForward()
	logits := program.NewBuffer(headMatrix.Rows)
	program.Add(
		&device.Remember{Site: d.site("state"), In: kept, Norm: norm},
		&device.Project{Site: d.site("logits"), In: kept, Norm: norm, Projections: []device.Projection{{Matrix: headMatrix, Out: logits}}},
		&device.Sample{Site: d.site("sample"), Logits: logits},
	)
	return program, d.err
}
