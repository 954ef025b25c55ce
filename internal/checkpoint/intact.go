package checkpoint

import "github.com/lucid/lucid/internal/mapped"

// Intact returns an error that names the file if one of the model's has been cut short or written to since it was
// mapped. It allocates nothing, and is cheap enough to follow every step.
func (c *Checkpoint) Intact() error {
	c.mutex.Lock()
	defer c.mutex.Unlock()
	for _, held := range c.memory {
		if region, ok := held.(*mapped.Region); ok {
			if err := region.Intact(); err != nil {
				return err
			}
		}
	}
	return nil
}
