package generate

import "slices"

// forbidden is the bias of a token that must never be drawn. It is finite, as back ends require.
const forbidden = -1e9

// callTags returns the tokens that a model writes only in tool calls.
func callTags() []string {
	return []string{"<tool_call>", "</tool_call>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"}
}

// isTag reports whether the chat parser acts on a token. Some vocabularies mark such tokens as control tokens.
func isTag(text string) bool {
	return text == "<think>" || text == "</think>" || slices.Contains(callTags(), text)
}
