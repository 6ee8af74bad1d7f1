package kernels

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/safednn/safednn/internal/gpu/kernels/jit"
	"github.com/safednn/safednn/internal/op"
	"github.com/safednn/safednn/internal/testing/programs"
)

// withPrologue gives a forward pass a random prologue, and values on which that is exact.
func withPrologue(r *rand.Rand, c testCase) testCase {
	programs.AddPrologue(r, &c.key)
	c.prepare = func(f *fixture) {
		for _, s := range []op.Slot{op.X, op.Scale, op.Shift} {
			if d := &f.key.Operands[s]; d.Present() {
				f.set(s, func(int) float64 { return f.awkward(d.DType, false) })
			}
		}
	}
	return c
}

func TestPrologueOfTheDirectKernelAndOfTheCheck(t *testing.T) {
	r, draws := seeded(11, 1), anyConv
	draws.groups = []int{1}
	for i := range 12 {
		c := withPrologue(r, draws.draw(r, op.ConvForward))
		require.Nil(t, c.key.Verify())
		check(t, fmt.Sprint(i), c)
		if !c.key.Has(op.Accumulate) {
			check(t, fmt.Sprint("check", i), testCase{key: sampled(c.key, 48), prepare: func(f *fixture) {
				c.prepare(f)
				f.set(op.Y, func(int) float64 { return 1 })
			}})
		}
	}
}

func TestEveryVariantAppliesThePrologue(t *testing.T) {
	r := seeded(12, 1)
	for _, s := range []convShape{imageConv(3, 96, 14, 128, 1, 1), imageConv(2, 40, 7, 24, 1, 1), imageConv(1, 64, 9, 32, 3, 1)} {
		c := withPrologue(r, testCase{key: withBias(s.key(op.ConvForward), false)})
		variants := func(l *Library) int { return len(l.Specialized(&c.key)) }
		require.Positive(t, variants(cards[slices.IndexFunc(cards, func(c card) bool { return c.sm == 90 })].library(132)))
		for i := range 6 {
			c.lower = func(l *Library, k *op.Key) (jit.Lowered, error) {
				if i >= variants(l) {
					return l.Lower(k)
				}
				return l.Specialized(k)[i].Build()
			}
			check(t, fmt.Sprint(convName(&c.key), i), c)
		}
	}
}
