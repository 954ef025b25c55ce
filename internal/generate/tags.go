package generate

import "github.com/lucid/lucid/internal/tokenizer"

// forbidden is the bias of a token that must never be drawn. It is finite, as back ends require.
const forbidden = -1e9

// callTags returns the tokens that the model writes only in tool calls.
func callTags(vocabulary *tokenizer.Tokenizer) []int32 {
	var ids []int32
	for _, tag := range []string{"<tool_call>", "</tool_call>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"} {
		if id, ok := vocabulary.Added(tag); ok {
			ids = append(ids, id)
		}
	}
	return ids
}
