package kernels

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/safednn/safednn/internal/gpu/kernels/jit"
	"github.com/safednn/safednn/internal/op"
)

func feedForwardKey(t op.DType, rows, channels, hidden int) op.Key {
	x, vector := nchw(t, rows, channels, 1), nchw(t, channels)
	return keyOf(op.FeedForward, op.GELU, 0, operands{op.X: x, op.Y: x, op.Residual: x, op.NormW: vector, op.NormBias: vector,
		op.W: nchw(t, hidden, channels, 1), op.Bias: nchw(t, hidden), op.SecondW: nchw(t, channels, hidden, 1), op.SecondBias: vector})
}

// On a GPU of two multiprocessors these have one or two teams and several turns, with weights that stay or pass by.
func TestFeedForward(t *testing.T) {
	if gpu != nil && gpu.Info.Capability != 90 {
		t.Skip("needs sm_90")
	}
	r, sizes := seeded(18, 1), [][3]int{{1, 96, 384}, {1000, 96, 384}, {700, 192, 768}, {200, 64, 64}, {450, 32, 2048}, {333, 160, 320}, {130, 128, 512}}
	for range 3 {
		sizes = append(sizes, [3]int{1 + r.IntN(900), 32 * (1 + r.IntN(6)), 64 * (1 + r.IntN(16))})
	}
	for i, size := range sizes {
		k := feedForwardKey(halfTypes[i/2%2], size[0], size[1], size[2])
		for _, s := range [][]op.Slot{nil, nil, nil, {op.NormW, op.NormBias}, {op.Residual, op.Bias}, {op.SecondBias}, nil}[i%7] {
			k.Operands[s] = op.Desc{}
		}
		if i%7 >= 5 {
			k.Operands[op.NormW].DType, k.Operands[op.NormBias].DType = op.Float32, op.Float32
			k.Fn, k.Epilogue = op.ReLU, thenFunction(k.Operands[op.X].DType, op.Abs)
		}
		require.Nil(t, k.Verify())
		c := twoLayers(k)
		c.scalars[0] = 0.25
		if i == 1 || i == 2 {
			c.same = map[op.Slot]op.Slot{op.Y: []op.Slot{op.X, op.Residual}[i-1]}
		}
		c.lower = func(l *Library, k *op.Key) (jit.Lowered, error) {
			if l.Info.Capability != 90 {
				return jit.Lowered{}, nil
			}
			b := l.NewBuilder("small")
			b.Library = &jit.Library{Info: l.Info, Inspect: l.Inspect}
			b.Info.Multiprocessors = 2
			lower(b, k)
			b.Library = l.Library // which compiles it
			return b.Finish()
		}
		check(t, fmt.Sprint(size), c)
	}
}

// BenchmarkFeedForward is BenchmarkOperations for ConvNeXt-T's first two stages.
func BenchmarkFeedForward(b *testing.B) {
	for _, n := range []int{1, 8, 32} {
		for stage := range 2 {
			k := feedForwardKey(op.Float16, n*3136>>(2*stage), 96<<stage, 384<<stage)
			benchmarkOperation(b, fmt.Sprint(k.Operands[op.X].Dims()), k)
		}
	}
}
