package kernels

import (
	"bytes"
	"cmp"
	"fmt"
	"io/fs"
	"math/rand/v2"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/safednn/safednn/internal/driver"
	"github.com/safednn/safednn/internal/errs"
	"github.com/safednn/safednn/internal/gpu/kernels/conv"
	"github.com/safednn/safednn/internal/gpu/kernels/jit"
	"github.com/safednn/safednn/internal/op"
)

// card is an architecture, with the most shared memory that one block can have there.
type card struct{ sm, shared, imitates int }

// cards are in order of age. The last is a Hopper that imitates a Turing.
var cards = []card{
	{sm: 50, shared: 48 << 10}, {sm: 70, shared: 96 << 10}, {sm: 75, shared: 64 << 10}, {sm: 80, shared: 163 << 10},
	{sm: 86, shared: 99 << 10}, {sm: 89, shared: 99 << 10}, {sm: 90, shared: 227 << 10}, {sm: 100, shared: 227 << 10},
	{sm: 120, shared: 99 << 10}, {sm: 90, shared: 64 << 10, imitates: 75},
}

// fewMultiprocessors is what a small Jetson has.
const fewMultiprocessors = 4

func (c card) String() string {
	if c.imitates != 0 {
		return fmt.Sprintf("sm_%d imitating sm_%d", c.sm, c.imitates)
	}
	return fmt.Sprintf("sm_%d", c.sm)
}

// library lowers for the card, and compiles nothing.
func (c card) library(multiprocessors int) *Library {
	return New(noGPU{info: driver.Info{
		Name: c.String(), Capability: c.sm, Imitates: c.imitates, Multiprocessors: multiprocessors, SharedMemory: c.shared,
	}}, "")
}

// noGPU is a context whose modules are empty.
type noGPU struct {
	driver.Context
	info driver.Info
}

func (c noGPU) Info() driver.Info                                                 { return c.info }
func (noGPU) Compile(string, string, map[string]string, []string) ([]byte, error) { return nil, nil }
func (noGPU) LoadModule([]byte) (driver.Module, error)                            { return 1, nil }
func (noGPU) UnloadModule(driver.Module) error                                    { return nil }
func (noGPU) Function(driver.Module, string, int) (driver.Function, error)        { return 1, nil }

// tensorCoreKernels use instructions that came with sm_80.
var tensorCoreKernels = []string{
	"safednn_conv_mma", "safednn_conv_image", "safednn_conv_gemm", "safednn_conv_pointwise", "safednn_conv_stem", "safednn_conv_stem_packed",
	"safednn_conv_stem_weight", "safednn_conv_tf32_weight", "safednn_conv_depthwise_weight", "safednn_conv_sweep", "safednn_conv_sweep_weight",
	"safednn_conv_taps", "safednn_conv_taps_weight", "safednn_conv_normed", "safednn_conv_hopper", "safednn_matmul_mma",
}

// requireFits checks a lowering against what the card's driver accepts.
func (c card) requireFits(t *testing.T, lowered jit.Lowered, what string) {
	sm := cmp.Or(c.imitates, c.sm)
	for _, name := range lowered.Kernels {
		require.False(t, strings.Contains(name, "hopper") && sm != 90, what)
		if sm < 80 {
			require.NotContains(t, tensorCoreKernels, name, what)
		}
	}
	for _, s := range lowered.Steps {
		require.LessOrEqual(t, int(s.Shared), c.shared, what)
		require.LessOrEqual(t, int(s.Block[0]*s.Block[1]*s.Block[2]), 1024, what)
		require.Less(t, max(s.Grid[0]>>15, s.Grid[1], s.Grid[2]), uint32(1<<16), what)
		require.False(t, s.Early && sm < 90, "%s is launched early", what)
		for _, m := range s.Maps {
			requireEncodable(t, m, what)
		}
	}
}

// requireEncodable checks a tensor map against the limits of the copy engine.
func requireEncodable(t *testing.T, m driver.TensorMap, what string) {
	require.Contains(t, []int{16, 32, 64}, m.Axes[0].Box, what)
	for i, a := range m.Axes {
		require.True(t, a.Size >= 1 && a.Size <= 1<<32 && a.Box >= 1 && a.Box <= 256 && a.Step <= 8, "%s: %+v", what, a)
		require.True(t, i == 0 || a.Stride%8 == 0 && 2*a.Stride < 1<<40, "%s: %+v", what, a)
	}
}

// Tiles and stages grow with the problem, so these layers have the sizes of real networks.
func TestEveryVariantFitsEveryCard(t *testing.T) {
	r, seen := rand.New(rand.NewPCG(7, 5)), map[string]bool{} // these draws reach every kernel
	for range 600 {
		c, multiprocessors := oneOf(r, cards...), oneOf(r, 1, 2, fewMultiprocessors, 14, 40, 132, 188)
		l, taps := c.library(multiprocessors), oneOf(r, 1, 1, 3, 3, 5, 7)
		channels := oneOf(r, 3, 3, 8, 32, 64, 96, 256, 2048)
		s := imageConv(oneOf(r, 1, 8, 64), channels, oneOf(r, 7, 28, 56, 224), oneOf(r, 16, 64, 256, 1024), taps, oneOf(r, 1, 1, 2))
		s.dtype = oneOf(r, op.Float16, op.BFloat16, op.Float32)
		if r.IntN(8) == 0 {
			s.w[0], s.w[1] = channels, 1
		}
		k := s.key(oneOf(r, convKinds...))
		k.Set(op.TF32, s.dtype == op.Float32)
		if k.Kind == op.ConvForward {
			k = withBias(k, r.IntN(2) == 0)
		}
		variants := []jit.Variant{{Name: "general", Build: func() (jit.Lowered, error) { return l.Lower(&k) }}}
		if k.Kind != op.ConvWeight {
			if beside := finishing(withSums(k), 2); beside.Verify() == nil {
				variants = append(variants, l.Specialized(&beside)...)
			}
		}
		for _, v := range append(variants, variantsOfPass(l, &k)...) {
			what := fmt.Sprintf("%s of %s on %v x%d", v.Name, convName(&k), c, multiprocessors)
			lowered, err := v.Build()
			require.NoError(t, err, what)
			c.requireFits(t, lowered, what)
			seen[lowered.Kernels[0]] = true
		}
	}
	for _, name := range tensorCoreKernels[:len(tensorCoreKernels)-1] {
		assert.True(t, seen[name], "no layer got %s", name)
	}
}

// variantsOfPass is all that the families of k's pass offer, and not just the best few.
func variantsOfPass(l *Library, k *op.Key) (variants []jit.Variant) {
	fixed := conv.NewFixed(l.Library, k)
	if fixed == nil {
		return nil
	}
	if k.Kind == op.ConvWeight {
		variants = fixed.TF32Weight()
	}
	for _, family := range convFamilies {
		if (family.kinds[0] == op.ConvWeight) == (k.Kind == op.ConvWeight) {
			variants = append(variants, family.offer(fixed)...)
		}
	}
	return variants
}

// These operations have no other way to run, so all that the table takes must fit wherever the graph makes them.
func TestJoinedLayersFitEveryCard(t *testing.T) {
	r := seeded(7, 6)
	side := func() int { return oneOf(r, 1+r.IntN(20), 1+r.IntN(20), 100, 458_000, 459_000) }
	taken := map[op.Kind]int{}
	for range 1500 {
		c, samples, taps := oneOf(r, cards...), oneOf(r, 1, 1<<16), oneOf(r, 3, 5)
		k := oneOf(r,
			exciteKey(op.Float16, nhwc(op.Float32, samples, 8<<r.IntN(9), oneOf(r, 1, 16, 2048), 1), 1+r.IntN(70), 1<<r.IntN(16), op.SiLU),
			expandKey(nhwc(op.Float16, samples, 8+8*r.IntN(26), side(), side()), 8<<r.IntN(13), taps, 1+r.IntN(2), r.IntN(taps), op.SiLU, true),
			feedForwardKey(op.Float16, oneOf(r, 1, 1<<31), 32+32*r.IntN(7), 64+64*r.IntN(34)))
		if sm := cmp.Or(c.imitates, c.sm); k.Verify() != nil || sm < 80 || k.Kind == op.FeedForward && sm != 90 {
			continue
		}
		what := fmt.Sprintf("%v of %v by %v on %v", k.Kind, k.Operands[op.X].Dims(), k.Operands[op.W].Dims(), c)
		lowered, err := c.library(oneOf(r, fewMultiprocessors, 132)).Lower(&k)
		require.NoError(t, err, what)
		c.requireFits(t, lowered, what)
		taken[k.Kind]++
	}
	for _, kind := range []op.Kind{op.Excite, op.Expand, op.FeedForward} {
		assert.Greater(t, taken[kind], 20, kind)
	}
}

func TestTheLargestMatrixTileFitsEveryCard(t *testing.T) {
	for _, c := range cards {
		for _, dtype := range floatList {
			square := nchw(dtype, 4096, 4096)
			k := keyOf(op.MatMul, op.Identity, 0, operands{op.A: square, op.B: square.Swap(0, 1), op.Out: square})
			lowered, err := c.library(fewMultiprocessors).Lower(&k)
			require.NoError(t, err, c)
			c.requireFits(t, lowered, c.String())
		}
	}
}

func TestALaunchOverTheCardsLimitsIsRefused(t *testing.T) {
	for message, launch := range map[string]jit.Launch{
		"65537 bytes of shared memory, and sm_75 has 65536": {Grid: jit.Dim{1}, Shared: 64<<10 + 1},
		"a block of [32 33 0]":                              {Grid: jit.Dim{1}, Block: jit.Dim{32, 33}},
		"a block of [1 1 65]":                               {Grid: jit.Dim{1}, Block: jit.Dim{1, 1, 65}},
		"a grid of [1 65536 0]":                             {Grid: jit.Dim{1, 1 << 16}},
	} {
		b := cards[len(cards)-1].library(1).NewBuilder("")
		b.Launch(launch, nil)
		_, err := b.Finish()
		assert.ErrorIs(t, err, errs.ErrNotSupported)
		assert.ErrorContains(t, err, message)
	}
}

// A kernel that asked for the real architecture would escape imitation.
func TestOnlyOneHeaderReadsTheRealArchitecture(t *testing.T) {
	files, err := fs.Glob(everySource, "*/*.cu*")
	require.NoError(t, err)
	for _, file := range files {
		text, err := everySource.ReadFile(file)
		require.NoError(t, err)
		assert.Equal(t, file == "jit/ptx.cuh", bytes.Contains(text, []byte("__CUDA_ARCH__")), file)
	}
}
