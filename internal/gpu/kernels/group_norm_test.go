package kernels

import (
	"fmt"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/safednn/safednn/internal/op"
)

// groupNorms are channels-last shapes, each followed by its number of groups.
var groupNorms = [][]int{{2, 128, 19, 33, 32}, {1, 16, 40, 50, 81, 16}, {3, 24, 5, 3, 2}, {1, 320, 9, 9, 320}, {2, 96, 700, 32}, {200, 8, 3, 1}, {2, 12, 6, 7, 3}}

func TestGroupNormInChannelsLast(t *testing.T) {
	t.Parallel()
	r, cases := seeded(19, 1), slices.Clone(groupNorms)
	for range 3 {
		groups := oneOf(r, 1, 2, 8, 24, 32)
		cases = append(cases, []int{1 + r.IntN(4), groups * oneOf(r, 1, 2, 4, 8, 10), 3 + r.IntN(40), 3 + r.IntN(40), groups})
	}
	for i, sizes := range cases {
		x := op.Dense(halfTypes[i%2], op.ChannelsLast, sizes[:len(sizes)-1]...)
		slots := [][]op.Slot{{op.Y, op.W, op.Bias, op.Mean, op.InvStd}, {op.Y, op.Mean, op.InvStd}, {op.Y, op.W, op.Bias}}[i%3]
		c := testCase{key: asGroupNorm(normKey(x, 0, op.Identity, slots...), sizes[len(sizes)-1]), scalars: normScalars}
		check(t, fmt.Sprint(sizes), c)
		c.prepare = func(f *fixture) { f.set(op.X, func(int) float64 { return 100 + f.rng.NormFloat64() }) }
		check(t, fmt.Sprint(sizes, "with a large mean"), c)
	}
}

// An epilogue counts positions in the order of memory, and the kernel counts them sample by sample.
func TestGroupNormIntoInterleavedSamples(t *testing.T) {
	t.Parallel()
	x := nhwc(op.Float16, 3, 16, 5, 4)
	k := asGroupNorm(normKey(x, 0, op.Identity, op.Y, op.W, op.Bias), 2)
	k.Operands[op.Extra] = x
	k.Epilogue = op.NewEpilogue(x.DType, op.Step{Fn: op.Maximum, In: [3]op.Source{op.Head, op.FromSlot(op.Extra)}, DType: x.DType})
	for strides, copied := range map[[4]int]bool{{640, 1, 128, 32}: false, {16, 1, 192, 48}: true} {
		copy(k.Operands[op.Y].Strides[:], strides[:])
		require.Nil(t, k.Verify())
		lowered, err := cards[0].library(fewMultiprocessors).Lower(&k)
		require.NoError(t, err)
		require.Equal(t, copied, lowered.Kernels[len(lowered.Kernels)-1] != "safednn_group_norm", strides)
		check(t, fmt.Sprint(strides), testCase{key: k, scalars: normScalars})
	}
}

func TestGroupNormIntoAConcatenation(t *testing.T) {
	t.Parallel()
	r := seeded(11, 1)
	for i, sizes := range groupNorms[2:] {
		for _, x := range []op.Desc{nhwc(op.Float16, sizes[:len(sizes)-1]...), op.Dense(op.Float32, op.Layout(i%2), sizes[:len(sizes)-1]...)} {
			k := asGroupNorm(normKey(x, 0, op.Identity, op.Y, op.W, op.Bias), sizes[len(sizes)-1])
			k.Operands[op.Y] = part(op.Dense(x.DType, x.Layout(), resized(x.Dims(), 1, x.Shape[1]+16)...), 1, 8, x.Shape[1])
			k.Operands[op.Extra] = oneOf(r, x, perChannel(x))
			k.Epilogue = op.NewEpilogue(x.DType, op.Step{Fn: op.Maximum, In: [3]op.Source{op.Head, op.FromSlot(op.Extra)}, DType: x.DType})
			require.Nil(t, k.Verify())
			check(t, fmt.Sprint(sizes, x.DType), testCase{key: k, scalars: normScalars})
		}
	}
}
