package cudnn

import "github.com/safednn/safednn/internal/core"

var Configure = configure

// Publish returns the public device for one that a test has opened on a fake GPU.
func Publish(c *core.Device) *Device {
	d := &Device{core: c}
	c.Public = d
	return d
}
