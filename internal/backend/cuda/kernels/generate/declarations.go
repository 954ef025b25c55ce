package main

import (
	"bytes"
	"errors"
	"fmt"
	"go/format"
	"regexp"
	"slices"
	"strings"
)

// These match the little C++ that exported declarations may use. Any other in them is an error.
var (
	kernelPattern     = regexp.MustCompile(`(?m)^KERNEL(?:_FITTING|_WITHIN)?\(.*?, (\w+), (\w+)\) \{`)
	exportPattern     = regexp.MustCompile(`(?m)^EXPORT ([^;]*);`)
	enumPattern       = regexp.MustCompile(`^enum (\w+) \{([\w\s,]*)\}$`)
	constantPattern   = regexp.MustCompile(`^\s*(\w+) = ([\w *+-]+|\d+ << \d+)$`)
	fieldsPattern     = regexp.MustCompile(`^(const )?(\w+)([ *].*)$`)
	declaratorPattern = regexp.MustCompile(`^\s*(\*?)\s*(\w+)((?:\[[\w +*]+\])*)$`)
	notAFieldPattern  = regexp.MustCompile(`^(DEVICE|static|struct|template|using)\b|^$`)
	constantName      = regexp.MustCompile(`\b[A-Z][A-Z0-9_]*\b`)
)

// scalars have the same size and alignment in both languages.
var scalars = map[string]string{"int": "int32", "uint32_t": "uint32", "uint64_t": "uint64", "float": "float32"}

// opaque types can only be pointed to.
var opaque = []string{"char", "uint8_t", "bf16", "double"}

// A translator writes Go for the kernels, the structs that their arguments reach, and what is marked EXPORT.
type translator struct {
	sources sources
	out     bytes.Buffer
	// arguments are the structs that kernels take, whose Go names end in Args. structs are all that are needed.
	arguments, structs []string
	err                error
}

func declarations(s sources) ([]byte, error) {
	t := &translator{sources: s}
	t.printf("// Code generated from the .cu and .cuh files by ./generate. DO NOT EDIT.\n\npackage kernels\n\n")
	t.printf("import (\n\"reflect\"\n\n\"github.com/lucid/lucid/internal/backend/cuda/driver\"\n)\n")
	t.kernels()
	for _, file := range s.files() {
		t.exports(file)
	}
	for i := 0; i < len(t.structs); i++ {
		t.structure(t.structs[i])
	}
	if t.err != nil {
		return nil, t.err
	}
	return format.Source(t.out.Bytes())
}

func (t *translator) printf(format string, args ...any) { fmt.Fprintf(&t.out, format, args...) }

func (t *translator) refuse(where, text string) {
	t.err = errors.Join(t.err, fmt.Errorf("%s: %q cannot be translated to Go", where, text))
}

func (t *translator) kernels() {
	var table []string
	t.printf("\n// The kernels.\nconst (\n")
	for _, module := range t.sources.modules() {
		for _, match := range kernelPattern.FindAllStringSubmatch(t.sources[module+".cu"], -1) {
			t.arguments = append(t.arguments, match[2])
			args := t.need(match[2])
			t.printf("%s Kernel[%s] = %d\n", goName(match[1]), args, len(table))
			table = append(table, fmt.Sprintf("{%q, %q, reflect.TypeFor[%s]()},\n", match[1], module, args))
		}
	}
	t.printf(")\n\n// Count is the number of kernels.\nconst Count = %d\n\n", len(table))
	t.printf("var table = [Count]entry{\n%s}\n", strings.Join(table, ""))
}

func (t *translator) exports(file string) {
	matches := exportPattern.FindAllStringSubmatch(t.sources[file], -1)
	if matches == nil {
		return
	}
	t.printf("\n// From %s.\nconst (\n", file)
	for _, match := range matches {
		if enum := enumPattern.FindStringSubmatch(match[1]); enum != nil {
			for i, name := range strings.Fields(strings.ReplaceAll(enum[2], ",", " ")) {
				t.printf("%s%s = %d\n", enum[1], goName(name), i)
			}
			continue
		}
		for text := range strings.SplitSeq(strings.TrimPrefix(match[1], "constexpr int "), ",") {
			if constant := constantPattern.FindStringSubmatch(text); constant != nil {
				t.printf("%s = %s\n", goName(constant[1]), goExpression(constant[2]))
			} else {
				t.refuse(file, text)
			}
		}
	}
	t.printf(")\n")
}

// need has a struct translated, and returns its Go name.
func (t *translator) need(name string) string {
	if !slices.Contains(t.structs, name) {
		t.structs = append(t.structs, name)
	}
	if slices.Contains(t.arguments, name) {
		return name + "Args"
	}
	return name
}

func (t *translator) structure(name string) {
	found := 0
	for _, file := range t.sources.files() {
		if _, body, ok := strings.Cut(t.sources[file], "\nstruct "+name+" {"); ok {
			found++
			t.printf("\n// %s is struct %s in %s.\ntype %[1]s struct {\n", t.need(name), name, file)
			for _, member := range members(body) {
				if !notAFieldPattern.MatchString(member) {
					t.fields(file, member)
				}
			}
			t.printf("}\n")
		}
	}
	if found != 1 {
		t.err = errors.Join(t.err, fmt.Errorf("a kernel's arguments use %s, and %d structs have that name", name, found))
	}
}

// members splits what follows a struct's opening brace into declarations, and leaves out the bodies of its methods.
func members(body string) (all []string) {
	depth, start := 0, 0
	for i := 0; i < len(body) && depth >= 0; i++ {
		if depth == 0 && (body[i] == ';' || body[i] == '{') {
			all = append(all, strings.Join(strings.Fields(body[start:i]), " "))
		}
		switch body[i] {
		case '{':
			depth++
		case '}':
			depth, start = depth-1, i+1
		case ';':
			start = i + 1
		}
	}
	return all
}

func (t *translator) fields(file, member string) {
	match := fieldsPattern.FindStringSubmatch(member)
	if match == nil {
		t.refuse(file, member)
		return
	}
	access, base := "write", match[2]
	if match[1] != "" {
		access = "read"
	}
	goType := scalars[base]
	if base == "float4" {
		goType = "[4]float32"
	} else if goType == "" && !slices.Contains(opaque, base) {
		goType = t.need(base)
	}
	for text := range strings.SplitSeq(match[3], ",") {
		declarator := declaratorPattern.FindStringSubmatch(text)
		if declarator == nil || declarator[1] == "" && goType == "" {
			t.refuse(file, member)
			return
		}
		element, tag := goType, ""
		if declarator[1] == "*" {
			element, tag = "driver.Address", fmt.Sprintf("`access:%q`", access)
		}
		t.printf("%s %s%s %s\n", goName(declarator[2]), goExpression(declarator[3]), element, tag)
	}
}

func goExpression(text string) string { return constantName.ReplaceAllStringFunc(text, goName) }

// goName turns snake_case and UPPER_CASE into an exported name.
func goName(name string) (result string) {
	for word := range strings.SplitSeq(strings.ToUpper(name), "_") {
		if !slices.Contains([]string{"FP8", "GEMM", "GEMV", "GPU", "ID", "KV"}, word) {
			word = word[:1] + strings.ToLower(word[1:])
		}
		result += word
	}
	return result
}
