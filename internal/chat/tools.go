package chat

import (
	"encoding/json"
	"fmt"
	"strings"

	"github.com/lucid/lucid/internal/jinja"
)

// toolset holds the JSON schema of each tool's parameters, by the tool's name.
type toolset map[string]map[string]any

// readTools returns the tools for the parser and for the template. For the template no tools are None.
func readTools(definitions []json.RawMessage) (toolset, jinja.Value, error) {
	if len(definitions) == 0 {
		return nil, nil, nil
	}
	tools, values := toolset{}, make([]jinja.Value, len(definitions))
	for i, definition := range definitions {
		var tool struct {
			Function struct {
				Name       string
				Parameters map[string]any
			}
		}
		var err error
		if values[i], err = jinja.FromJSON(string(definition)); err != nil {
			return nil, nil, &RequestError{fmt.Sprintf("tools[%d]", i), "not JSON: " + err.Error()}
		}
		if json.Unmarshal(definition, &tool) != nil || tool.Function.Name == "" {
			return nil, nil, &RequestError{
				fmt.Sprintf("tools[%d].function", i), "must be an object with a name, and a JSON schema as any parameters",
			}
		}
		tools[tool.Function.Name] = tool.Function.Parameters
	}
	return tools, jinja.NewList(values...), nil
}

// jsonTypes is a set of JSON's types. The empty set means that the schema does not say.
type jsonTypes uint8

const (
	typeString jsonTypes = 1 << iota
	typeNumber
	typeBoolean
	typeNull
	typeArray
	typeObject
)

func typeNamed(name any) jsonTypes {
	switch name {
	case "string":
		return typeString
	case "number", "integer":
		return typeNumber
	case "boolean":
		return typeBoolean
	case "null":
		return typeNull
	case "array":
		return typeArray
	case "object":
		return typeObject
	}
	return 0
}

func typeOf(value any) jsonTypes {
	switch value.(type) {
	case string:
		return typeString
	case float64:
		return typeNumber
	case bool:
		return typeBoolean
	case []any:
		return typeArray
	case map[string]any:
		return typeObject
	}
	return typeNull
}

// argumentTypes returns the types that a tool's schema allows for an argument.
func (t toolset) argumentTypes(tool, argument string) jsonTypes {
	root := t[tool]
	var types jsonTypes
	for _, object := range alternatives(root, root) {
		properties, _ := object["properties"].(map[string]any)
		property, ok := properties[argument]
		if !ok {
			property = object["additionalProperties"]
		}
		for _, schema := range alternatives(root, property) {
			types |= ownTypes(schema)
		}
	}
	return types
}

// ownTypes returns the types that a schema names, or shows by listing values.
func ownTypes(schema map[string]any) jsonTypes {
	var types jsonTypes
	names, several := schema["type"].([]any)
	if !several {
		names = []any{schema["type"]}
	}
	for _, name := range names {
		types |= typeNamed(name)
	}
	values, _ := schema["enum"].([]any)
	for _, value := range values {
		types |= typeOf(value)
	}
	if value, ok := schema["const"]; ok {
		types |= typeOf(value)
	}
	if schema["nullable"] == true && types != 0 { // OpenAPI's way to allow null
		types |= typeNull
	}
	return types
}

// alternatives returns a schema with those that it refers to or combines.
func alternatives(root map[string]any, schema any) []map[string]any {
	var found []map[string]any
	followed := map[string]bool{}
	for pending := []any{schema}; len(pending) > 0; pending = pending[1:] {
		object, ok := pending[0].(map[string]any)
		if !ok {
			continue
		}
		found = append(found, object)
		if reference, ok := object["$ref"].(string); ok && !followed[reference] {
			followed[reference] = true
			pending = append(pending, resolve(root, reference))
		}
		for _, keyword := range []string{"anyOf", "oneOf", "allOf"} {
			list, _ := object[keyword].([]any)
			pending = append(pending, list...)
		}
	}
	return found
}

// resolve follows a reference within a schema, such as "#/$defs/City". It returns nil for any other.
func resolve(root map[string]any, reference string) any {
	path := strings.Split(reference, "/")
	if path[0] != "#" {
		return nil
	}
	var schema any = root
	for _, key := range path[1:] {
		object, _ := schema.(map[string]any)
		schema = object[strings.ReplaceAll(strings.ReplaceAll(key, "~1", "/"), "~0", "~")]
	}
	return schema
}
