package model

// deepSeek2 builds the architecture as GLM-4.7-Flash uses it: GLM-5 without the indexer. DeepSeek's own models and
// Kimi-K2 have the same name in GGUF, but need YaRN.
func deepSeek2(b *builder) {
	attention := newLatentAttention(b)
	mlp := newMixture(b, b.anyLayerHas("exp_probs_b.bias"))
	b.transformer(attention.add, mlp.add)
}
