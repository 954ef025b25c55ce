package model

// glmDSA builds GLM-5: latent attention over the positions that an indexer selects, then a dense or a routed MLP.
func glmDSA(b *builder) {
	attention := newLatentAttention(b)
	attention.indexer = newIndexer(b, attention)
	attention.indexer.share()
	mlp := newMixture(b, routers{biased: true})
	b.transformer(attention.add, mlp.add)
}
