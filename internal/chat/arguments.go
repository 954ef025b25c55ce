package chat

// An argumentWriter makes a JSON object of arguments that a format writes one by one, with strings bare.
type argumentWriter struct {
	out     *reply
	written int

	open  bool
	key   string
	types jsonTypes // Of the open value. If it can only be a string it is streamed, and otherwise gathered.
	value []byte
}

func beginArguments(out *reply, tool string) argumentWriter {
	out.beginCall(tool)
	out.arguments("{")
	return argumentWriter{out: out}
}

func (w *argumentWriter) begin(key string, types jsonTypes) {
	w.open, w.key, w.types, w.value = true, key, types, w.value[:0]
	if types == typeString {
		w.writeKey(`"`)
	}
}

func (w *argumentWriter) add(text string) {
	if w.types == typeString {
		w.out.arguments(escapeJSON(text))
	} else {
		w.value = append(w.value, text...)
	}
}

func (w *argumentWriter) end() {
	if w.open = false; w.types == typeString {
		w.out.arguments(`"`)
	} else {
		w.writeKey(typedJSON(string(w.value), w.types))
	}
}

func (w *argumentWriter) writeKey(then string) {
	if w.written++; w.written > 1 {
		w.out.arguments(", ")
	}
	w.out.arguments(`"` + escapeJSON(w.key) + `": ` + then)
}

// close ends the object. Of an unfinished value it keeps only what was streamed: half a number would pass for another.
func (w *argumentWriter) close() {
	if w.open && w.types == typeString {
		w.end()
	}
	w.out.arguments("}")
}
