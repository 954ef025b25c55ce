package model

// deepSeek32 builds DeepSeek-V3.2: V3 with an indexer in every layer. Unlike GLM-5's, the indexer pairs the halves of
// what it rotates, although attention pairs neighbours.
func deepSeek32(b *builder) {
	attention := newLatentAttention(b)
	attention.indexer = newIndexer(b, attention)
	attention.indexer.rotation = new(*attention.rotation)
	attention.indexer.rotation.HalfSplit = halfSplitPairs
	mlp := newMixture(b, routers{biased: true})
	b.transformer(attention.add, mlp.add)
}
