// Package synth makes models with random weights, as files or in memory.
//
// The shapes glm5 and flash have the true tensor shapes and quant types of GLM-5 and GLM-4.7-Flash. Their text is
// noise, but an engine does the same work on them as on the real files. The shape tiny is for tests.
package synth
