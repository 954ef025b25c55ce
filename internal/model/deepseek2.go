package model

// deepSeek2 builds dense latent attention, then a dense or a routed MLP: DeepSeek-V2, V3 and R1, Kimi K2 and
// GLM-4.7-Flash. They differ in their settings, and in whether routers have a bias and queries are compressed.
func deepSeek2(b *builder) {
	attention := newLatentAttention(b)
	mlp := newMixture(b, routers{biased: b.anyLayerHas("exp_probs_b.bias")})
	b.transformer(attention.add, mlp.add)
}
