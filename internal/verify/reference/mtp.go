package reference

import (
	"fmt"
	"slices"

	"github.com/lucid/lucid/internal/program"
	"github.com/lucid/lucid/internal/weights/checkpoint"
)

// DescribeWithDrafts is [Describe] for a program whose draft stage is the model's MTP block.
func DescribeWithDrafts(c *checkpoint.Checkpoint) (*program.Program, error) {
	prog, err := Describe(c)
	if err != nil {
		return nil, err
	}
	d := &describer{pass: *newPass(c), program: prog}
	keepAt := slices.IndexFunc(prog.Ops, func(op program.Op) bool { return op.Where().Name == "keep_outputs" })
	keep, head := prog.Ops[keepAt], slices.Clone(prog.Ops[len(prog.Ops)-2:])
	table, headMatrix, norm := d.matrix("token_embd"), d.matrix(d.head()), d.norm("output_norm")
	enter := func(layer int) { d.layer, d.prefix = layer, fmt.Sprintf("blk.%d.", layer) }

	// The trunk's last layer runs on every token, each of which leaves its hidden row.
	prog.Ops, d.residual = prog.Ops[:keepAt], *keep.Ports()[0].Buffer
	enter(d.layers - 1)
	d.streams = d.streamCount()
	d.addBranch("ffn", d.addFeedForward)
	d.joinStreams()
	prog.Add(
		&program.SaveHidden{Site: program.Site{Layer: -1, Name: "state"}, In: d.residual, Norm: norm},
		&program.KeepOutputs{Site: keep.Where(), In: d.residual, Out: *head[0].Ports()[0].Buffer}, head[0], head[1],
	)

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
	embedding, joined, kept := prog.NewBuffer(table.Cols), prog.NewBuffer(2*table.Cols), prog.NewBuffer(table.Cols)
	d.residual = prog.NewBuffer(table.Cols)
	prog.Add(
		&program.Embed{Site: d.site("embed"), Table: table, Out: embedding},
		&program.LoadHidden{
			Site: d.site("recall"), Embedding: embedding, EmbeddingNorm: d.norm("nextn.enorm"), StateNorm: d.norm("nextn.hnorm"),
			Out: joined, Columns: program.Span{End: 2 * table.Cols},
		},
		&program.ProjectAdd{Site: d.site("join"), In: joined, Matrix: d.matrix("nextn.eh_proj"), Residual: d.residual, Overwrite: true},
	)
	d.addMixer()
	prog.Add(&program.KeepOutputs{Site: d.site("keep_outputs"), In: d.residual, Out: kept})
	d.residual = kept
	d.addFeedForward()
	logits := prog.NewBuffer(headMatrix.Rows)
	prog.Add(
		&program.SaveHidden{Site: d.site("state"), In: kept, Norm: norm},
		&program.Project{Site: d.site("logits"), In: kept, Norm: norm, Projections: []program.Projection{{Matrix: headMatrix, Out: logits}}},
		&program.Sample{Site: d.site("sample"), Logits: logits},
	)
	return prog, d.err
}
