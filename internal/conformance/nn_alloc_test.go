//go:build !race

package conformance

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/safednn/safednn/internal/op"
	"github.com/safednn/safednn/nn"
	"github.com/safednn/safednn/tensor"
)

// The race detector makes sync.Pool drop values, and so allocate.
func TestDestinationFormsMakeNoGoAllocation(t *testing.T) {
	q := idleQueue(t, func(*op.Op) {})
	x, y := tensor.New(q, tensor.Float32, 2, 4, 4), tensor.New(q, tensor.Float32, 2, 4, 4)
	layers := []nn.Layer{
		nn.ReLULayer(), nn.SoftmaxLayer(1), nn.MaxPoolLayer(nn.Window{Kernel: []int{1}}),
		made(nn.NewLinear(q, 4, 4)), made(nn.NewGroupNorm(q, 2, 4)),
	}
	for i, l := range layers {
		var err error
		assert.Zero(t, testing.AllocsPerRun(100, func() { err = nn.ForwardTo(q, y, l, x) }), "layer %d", i)
		assert.NoError(t, err)
	}
}
