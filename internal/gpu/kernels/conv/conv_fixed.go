package conv

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/safednn/safednn/internal/driver"
	"github.com/safednn/safednn/internal/gpu/kernels/jit"
	"github.com/safednn/safednn/internal/gpu/kernels/norm"
	"github.com/safednn/safednn/internal/op"
)

const (
	// maxConvVariants bounds the compilations that tuning one convolution costs. An epilogue may double them.
	maxConvVariants = 3
	// maxStaticShared is the most bytes of shared memory that a kernel can declare.
	maxStaticShared = 48 << 10
	// reservedShared is the bytes of shared memory that CUDA takes for each block.
	reservedShared = 1 << 10
	// maxFixedIndex bounds the positions and threads of the kernels for one shape, which count them in 32 bits.
	maxFixedIndex = 1 << 30
)

// Fixed is a convolution as conv_fixed.cuh sees it: a forward pass from in to out, or its weight gradient.
// A data gradient with stride 1 is the forward pass of the mirrored and transposed filter.
type Fixed struct {
	*jit.Library
	Info            driver.Info // of the GPU that the variants are sized for, which tests may change
	key             op.Key
	in, filter, out op.Desc // with three spatial axes; filter is that of one group, and its strides may be negative
	inSlot, outSlot op.Slot
	filterStart     int // in elements, like groupStep
	groupStep       int
	pad             [3]int
}

// Specialized lists the kernels for one exact convolution, the most promising first.
func Specialized(l *jit.Library, k *op.Key) []jit.Variant {
	if c := NewFixed(l, k); c != nil {
		return c.Variants()
	}
	return slices.Concat(HopperPhases(l, k), Spread(l, k))
}

// Variants lists the best few that any family offers. Without an epilogue, a tiled matrix product is left to cuDNN,
// except on sm_90.
func (c *Fixed) Variants() []jit.Variant {
	best := func(families ...[]jit.Variant) []jit.Variant {
		all := slices.Concat(families...)
		return all[:min(len(all), maxConvVariants)]
	}
	if c.key.Kind == op.ConvWeight {
		if c.mayOverhangUnreadInputs() {
			return nil
		}
		return best(c.SweepWeight(), c.TapsWeight(), c.StemWeight(), c.DepthwiseWeight(), c.TF32Weight(), c.ThinWeight())
	}
	if c.key.FinishesNorm() { // the other families can only follow that
		return c.Normed()
	}
	var hopper []jit.Variant
	if c.fillsHopper() {
		hopper = c.Hopper()
	}
	if c.key.HasPrologue() { // the other families can only follow a prologue
		return append(hopper, best(c.MMA())...)
	}
	if c.key.PreparesInput() { // these take gaps in their input
		if len(hopper) > 0 {
			return append(hopper, best(c.Sweep(), c.MMA())...)
		}
		return slices.Concat(best(c.Sweep(), c.MMA()), best(c.Gemm()))
	}
	// Each variant costs a compilation, so none is listed where it has not been seen to win.
	const tinyForTiles = 1 << 24 // products
	dot := c.Dot()
	if len(dot) > 0 && c.positions() == 1 {
		return dot
	}
	variants := best(dot, c.Sweep(), c.PackedStem(), c.Taps(), c.Stem(), c.MMA(), c.Pointwise(), c.Depthwise(), c.Thin())
	if len(hopper) > 0 {
		return append(hopper, variants...)
	}
	if c.key.Epilogue.Present() && (len(variants) == 0 || c.key.Products() > tinyForTiles) {
		variants = append(variants, best(c.Gemm())...)
	}
	return variants
}

// mayOverhangUnreadInputs reports whether a window past the last output could meet an input that no real window does.
// A weight gradient's last tiles have such windows, with a gradient of zero, and zero times an infinity is NaN.
func (c *Fixed) mayOverhangUnreadInputs() bool {
	for axis, outputs := range c.out.Shape[2:5] {
		stride, dilation, end := c.key.Stride[axis], c.key.Dilation[axis], c.pad[axis]+c.in.Shape[2+axis]
		gapless := dilation == 1 || stride == 1 && outputs >= dilation
		if outputs*stride < end && (!gapless || c.extent(axis, outputs, c.filter.Shape[2+axis]) < end) {
			return true
		}
	}
	return false
}

// NewFixed returns nil for a convolution that the kernels for one shape do not cover.
func NewFixed(l *jit.Library, k *op.Key) *Fixed {
	x, w, y := k.Operands[op.X].Volume(), k.Operands[op.W].Volume(), k.Operands[op.Y].Volume()
	if k.Has(op.Check) || w.DType == op.Float64 || k.Kind == op.ConvData && k.Stride != op.Unit.Stride {
		return nil
	}
	for _, d := range []*op.Desc{&x, &w, &y} {
		if d.Len() == 0 || max(d.Shape[1], d.Len()/d.Shape[1]) > maxFixedIndex {
			return nil
		}
	}
	for i, pad := range k.Pad {
		// A coordinate is a sum of these, with a position rounded up to a whole tile.
		const limit = maxFixedIndex / 2
		if k.Stride[i] > limit/(y.Shape[2+i]+16) || k.Dilation[i] > limit/w.Shape[2+i] || max(pad, -pad) > limit {
			return nil
		}
	}
	c := &Fixed{Library: l, Info: l.Info, key: *k, in: x, filter: w, out: y, inSlot: op.X, outSlot: op.Y, pad: k.Pad}
	f := &c.filter
	f.Shape[0] /= k.Groups
	c.groupStep = f.Shape[0] * f.Strides[0]
	if k.Kind == op.ConvData {
		return c.transposed()
	}
	return c
}

// exchanged returns the convolution with its sides exchanged, and its filter transposed.
func (c *Fixed) exchanged() *Fixed {
	t := *c
	f := &t.filter
	t.in, t.out, t.inSlot, t.outSlot = c.out, c.in, c.outSlot, c.inSlot
	f.Shape[0], f.Shape[1], f.Strides[0], f.Strides[1] = f.Shape[1], f.Shape[0], f.Strides[1], f.Strides[0]
	return &t
}

// transposed returns the convolution with stride 1 from out to in, whose filter is also mirrored.
func (c *Fixed) transposed() *Fixed {
	t := c.exchanged()
	f := &t.filter
	for i, taps := range f.Shape[2:5] {
		t.pad[i] = (taps-1)*c.key.Dilation[i] - c.pad[i]
		t.filterStart += (taps - 1) * f.Strides[2+i]
		f.Strides[2+i] *= -1
	}
	return t
}

func (c *Fixed) positions() int { return c.out.Len() / c.out.Shape[1] }

func (c *Fixed) taps() int { return c.filter.Shape[2] * c.filter.Shape[3] * c.filter.Shape[4] }

// addend describes what is added to the output, and is like the output if nothing is.
func (c *Fixed) addend() op.Desc {
	if d := &c.key.Operands[convAddend(&c.key)]; d.Present() {
		return d.Volume()
	}
	return c.out
}

// inputRegisters returns those that hold the epilogue's inputs for some outputs.
func (c *Fixed) inputRegisters(outputs int) (registers int) {
	for _, d := range c.key.Operands[op.Extra:] {
		registers += jit.CeilDiv(outputs*d.DType.Size(), 4)
	}
	return registers
}

// addedRegisters is inputRegisters with the residual.
func (c *Fixed) addedRegisters(outputs int) int {
	return c.inputRegisters(outputs) + jit.CeilDiv(outputs*c.key.Operands[convAddend(&c.key)].DType.Size(), 4)
}

// extent returns how many inputs along a spatial axis some neighbouring outputs meet through some neighbouring taps.
func (c *Fixed) extent(axis, outputs, taps int) int {
	return (outputs-1)*c.key.Stride[axis] + (taps-1)*c.key.Dilation[axis] + 1
}

// resident returns how many blocks with that many bytes of shared memory fit on a multiprocessor.
func (c *Fixed) resident(shared int) int {
	if shared+reservedShared > c.Info.SharedMemory { // code for sm_120 counts the reserved bytes as its own
		return 0
	}
	return (c.Info.SharedMemory + reservedShared) / (shared + reservedShared)
}

// sliceCount returns into how many shares a weight gradient on tensor cores cuts its tiles, each of which adds some
// products to every sum. It is the wanted number, unless the sums would then be long enough to lose accuracy.
func sliceCount(tiles, products, wanted int) int {
	const longestSum = 2048
	return min(tiles, max(wanted, jit.CeilDiv(tiles*products, longestSum)))
}

// variant launches safednn_conv_KERNEL from conv_KERNEL.cu, with the tuning beside the macros of conv_fixed.cuh.
// If the tuning has SLICES, the kernel writes that many partial weight gradients, and a second one sums them.
// SHARED is the bytes of dynamic shared memory. With SHARES it writes that many partial sums of each channel of its output.
// The amendments add to the launch what only one kernel needs.
func (c *Fixed) variant(kernel, label string, grid jit.Dim, threads int, tuning jit.Defines, amendments ...func(*jit.Launch)) jit.Variant {
	name := fmt.Sprintf("%s kernel %s", strings.ReplaceAll(kernel, "_", " "), label)
	return jit.Variant{Name: name, Build: func() (jit.Lowered, error) {
		k, b := &c.key, c.NewBuilder(name)
		addend, residual := convAddend(k), c.addend()
		bias := op.Dense(c.out.DType, op.ChannelsFirst, 1, c.out.Shape[1], 1, 1, 1)
		bias.Align = k.Operands[op.Bias].Align
		macros := jit.Defines{
			"T": c.out.DType, "IN": view(&c.in), "FILTER": view(&c.filter), "OUT": view(&c.out), "DENSE": view(new(withoutGaps(c.out))),
			"BIAS": view(&bias), "RESIDUAL": view(&residual),
			"STRIDE": commas(k.Stride[:]), "PAD": commas(c.pad[:]), "DILATION": commas(k.Dilation[:]), "GROUPS": k.Groups, "GROUP_STEP": c.groupStep,
			"HAS_BIAS": k.Operands[op.Bias].Present(), "HAS_RESIDUAL": k.Operands[addend].Present(), "RELU": k.Fn == op.ReLU, "THREADS": threads,
		}
		maps.Copy(macros, tuning)
		var partial driver.Arg
		parts, sliced := tuning["SLICES"].(int)
		if sliced {
			partial = reserveSlices(b, k, parts)
		}
		shared, _ := tuning["SHARED"].(int)
		shares, _ := tuning["SHARES"].(int)
		sums := norm.BeginSums(b, k, shares)
		prologue, epilogue := b.Prologue(k), b.Epilogue(k)
		maps.Copy(epilogue.Headers, prologue.Headers)
		launch := jit.Launch{Sources: sources, File: "conv_" + kernel + ".cu", Name: "safednn_conv_" + kernel, Defines: macros, Generated: epilogue.Headers,
			Grid: grid, Block: jit.Dim{threads}, Shared: shared}
		for _, amend := range amendments {
			amend(&launch)
		}
		b.Launch(launch,
			jit.Fields{"in", c.inSlot, "filter", jit.Offset(jit.Operand(op.W), c.filterStart*c.filter.DType.Size()), "bias", op.Bias,
				"residual", addend, "out", c.outSlot, "partial", partial, "prologue", prologue.Fields, "epilogue", epilogue.Fields,
				"sums", sums.Fields, "norm", finishingFields(k)})
		sums.Finish()
		if sliced {
			sumSlices(b, k, partial, parts)
		}
		return b.Finish()
	}}
}

// view returns the arguments of a View.
func view(d *op.Desc) string {
	strides := slices.Clone(d.Strides[:5])
	for axis, size := range d.Shape[:5] {
		if size == 1 {
			strides[axis] = 0
		}
	}
	return commas(slices.Concat([]int{alignedRun(d, 1), alignedRun(d, 4)}, d.Shape[:5], strides))
}

// alignedRun returns the most elements that an aligned access can move along an axis.
func alignedRun(d *op.Desc, axis int) int {
	if d.Strides[axis] != 1 {
		return 1
	}
	run := jit.VectorFor(d.Shape[axis], max(int(d.Align)/d.DType.Size(), 1))
	for _, other := range jit.MemoryOrder(d).Without(axis) {
		run = jit.VectorFor(d.Strides[other], run)
	}
	return run
}

func commas(values []int) string {
	return strings.ReplaceAll(strings.Trim(fmt.Sprint(values), "[]"), " ", ",")
}

// largestDivisor returns the largest divisor of n that is at most limit, or 1.
func largestDivisor(n, limit int) int {
	d := max(min(n, limit), 1)
	for n%d != 0 {
		d--
	}
	return d
}

// distinctVariants drops the variants whose names came earlier.
func distinctVariants(variants []jit.Variant) []jit.Variant {
	seen := map[string]bool{}
	return slices.DeleteFunc(variants, func(v jit.Variant) bool {
		again := seen[v.Name]
		seen[v.Name] = true
		return again
	})
}

// Dot offers conv_dot.cu for tiny problems, and for a linear layer on a few samples.
func (c *Fixed) Dot() []jit.Variant {
	const threads, tiny = 128, 1 << 21
	channels, positions := c.filter.Shape[1], c.positions()
	linear := c.taps() == 1 && positions <= 8 && c.filter.Strides[1] == 1
	if !linear && c.key.Products() > tiny || c.out.Len() > maxFixedIndex/32 {
		return nil
	}
	tileC := min(channels&-channels, op.MaxAlign/c.in.DType.Size())
	lanes := 1
	for lanes < min(c.taps()*channels/tileC, 32) {
		lanes *= 2
	}
	tileP, tileK := 1, 1
	if linear {
		// Several outputs share the reads of the samples, as long as enough warps remain to keep memory busy.
		tileP = positions
		tileK = largestDivisor(c.filter.Shape[0], min(positions, 4, c.out.Shape[1]/(8*c.Info.Multiprocessors)))
	}
	teams := positions / tileP * c.out.Shape[1] / tileK
	return []jit.Variant{c.variant("dot", fmt.Sprintf("%dx%d", tileP, tileK), jit.Dim{jit.CeilDiv(teams*lanes, threads)}, threads,
		jit.Defines{"LANES": lanes, "TILE_P": tileP, "TILE_K": tileK, "TILE_C": tileC, "UNROLL": min(max(32/(tileP+tileK), 2), 8)})}
}
