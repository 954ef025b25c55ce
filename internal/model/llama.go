package model

// llama builds grouped-query attention and a dense MLP in every layer.
func llama(b *builder) {
	if b.has("expert_count") && b.intOr("expert_count", 0, 0, "") > 0 {
		b.refuse("a llama model with experts, such as Mixtral,", "use a dense one")
	}
	attention := newGroupedAttention(b, adjacentPairs) // The converter reorders the rows to make it so.
	mlp := newDense(b)
	b.transformer(attention.add, mlp.add)
}
