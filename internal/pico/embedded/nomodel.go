//go:build nomodel

package embedded

import (
	"errors"
	"io/fs"
)

// FS reports that this build has no model.
func FS() (fs.FS, error) {
	return nil, errors.New("this binary was built without the demonstration model (build tag nomodel): " +
		"name a MODEL, such as a GGUF file, a folder or owner/repo on Hugging Face")
}
