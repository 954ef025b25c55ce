//go:build !nomodel

package embedded

import (
	"embed"
	"io/fs"
)

//go:embed pico-glm5/*.gguf
var files embed.FS

// FS returns a folder that holds the model's GGUF parts and nothing else.
func FS() (fs.FS, error) { return fs.Sub(files, "pico-glm5") }
