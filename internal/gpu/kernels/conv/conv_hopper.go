package conv

import (
	"slices"

	"github.com/safednn/safednn/internal/driver"
	"github.com/safednn/safednn/internal/gpu/kernels/jit"
	"github.com/safednn/safednn/internal/op"
)

// feed is how the input reaches shared memory: see conv_hopper.cuh.
type feed string

const (
	feedRows    feed = "ROWS"
	feedWindows feed = "WINDOWS"
	feedPatches feed = "PATCHES"
)

// hopperConv is a convolution whose operands conv_hopper.cu can reach.
type hopperConv struct {
	Fixed
	transposed bool // the filter is contiguous along the output's channels
	// For [HopperPhases]: see conv_hopper.cuh.
	phases, crop, line int
}

// Hopper offers conv_hopper.cu.
func (c *Fixed) Hopper() []jit.Variant {
	return c.hopperVariants(c.forHopper())
}

// fillsHopper reports whether there is enough work to make up for that kernel's slow start. Less is enough where it saves
// a prologue's launch, or reads patches.
func (c *Fixed) fillsHopper() bool {
	const enough, less = 1 << 20, 1 << 17 // products for each multiprocessor
	share := c.key.Products() / float64(c.Info.Multiprocessors)
	return share >= enough || share >= less && (c.key.HasPrologue() || c.taps() > 1 && c.key.Stride == op.Unit.Stride)
}

// HopperPhases offers conv_hopper.cu for a data gradient with a stride along only its last axis, which divides the taps
// there. Each phase of that stride has taps of its own, so together they are a convolution with more channels.
func HopperPhases(l *jit.Library, k *op.Key) []jit.Variant {
	c, h := inPhases(l, k)
	return c.hopperVariants(h)
}

func inPhases(l *jit.Library, k *op.Key) (*Fixed, *hopperConv) {
	unstrided, phases, pad := *k, k.Stride[2], k.Pad[2]
	unstrided.Stride[2] = 1
	c := NewFixed(l, &unstrided)
	if c == nil || k.Kind != op.ConvData || phases == 1 || c.filter.Shape[4]%phases != 0 || k.Dilation[2] != 1 || pad < 0 {
		return nil, nil
	}
	h, residual := c.forHopper(), c.addend()
	if h == nil || !c.out.Is(op.ChannelsLast) || !residual.Is(op.ChannelsLast) {
		return nil, nil
	}
	channels, width := c.out.Shape[1], c.out.Shape[4]
	h.phases, h.crop, h.line = phases, pad*channels, width*channels
	h.filter.Shape[0], h.filter.Shape[4] = phases*channels, c.filter.Shape[4]/phases
	h.out.Shape[1], h.out.Shape[4], h.out.Strides[4] = phases*channels, jit.CeilDiv(width+pad, phases), phases*channels
	h.pad[2] = h.filter.Shape[4] - 1
	return c, h
}

func (c *Fixed) hopperVariants(h *hopperConv) (variants []jit.Variant) {
	if h == nil {
		return nil
	}
	for _, t := range h.bestTiles() {
		variants = append(variants, c.hopperVariant(h, t))
	}
	return variants
}

func (c *Fixed) forHopper() *hopperConv {
	h := &hopperConv{Fixed: *c, transposed: c.key.Kind == op.ConvData, phases: 1}
	h.flattenWholeWindows()
	residual := h.addend()
	if c.Info.Capability != 90 || !c.fitsTensorCores() || c.key.Kind == op.ConvWeight ||
		min(alignedRun(&h.in, 1), alignedRun(&h.filter, 1-jit.Bit(h.transposed)), alignedRun(&h.out, 1), alignedRun(&residual, 1)) < 8 {
		return nil
	}
	return h
}

// sums reports whether the kernel adds up its output itself.
func (h *hopperConv) sums() bool {
	signs := &h.key.Operands[op.Signs]
	return h.key.HasSums() && h.phases == 1 && (!signs.Present() || h.out.Shape[1]%32 == 0 && signs.Align >= 4)
}

func (h *hopperConv) gated() bool { return h.sums() && h.key.Operands[op.Signs].Present() }

// flattenWholeWindows makes a filter that covers each sample, and lies in memory as that does, a filter of one tap.
func (h *hopperConv) flattenWholeWindows() {
	terms := h.taps() * h.filter.Shape[1]
	sample, _ := h.in.Narrow(0, 0, 1)
	filter, _ := h.filter.Narrow(0, 0, 1)
	if h.transposed || h.key.HasPrologue() || h.taps() == 1 || h.positions() != h.out.Shape[0] || h.pad != [3]int{} || h.key.Dilation != op.Unit.Dilation ||
		!sample.SameShape(&filter) || !sample.IsDense() || !filter.Is(sample.Layout()) {
		return
	}
	for _, d := range []*op.Desc{&h.in, &h.filter} {
		copy(d.Shape[1:], []int{terms, 1, 1, 1})
		d.Strides[1] = 1
	}
	h.key.Stride = op.Unit.Stride
}

// pitch returns the distance between all successive positions of a tensor, or 0 if there is no such distance.
func pitch(d *op.Desc) int {
	distance, count := 0, 1
	for _, axis := range []int{4, 3, 2, 0} {
		if d.Shape[axis] == 1 {
			continue
		}
		if count == 1 {
			distance = d.Strides[axis]
		} else if d.Strides[axis] != distance*count {
			return 0
		}
		count *= d.Shape[axis]
	}
	if count == 1 {
		return d.Shape[1]
	}
	return distance
}

// feeds lists those that can serve.
func (h *hopperConv) feeds() (feeds []feed) {
	residual := h.addend()
	even := h.phases == 1 && pitch(&h.out) > 0 && pitch(&residual) > 0 && pitch(new(withoutGaps(h.out))) > 0
	unstrided := h.key.Stride == op.Unit.Stride
	if even && unstrided && h.taps() == 1 && h.pad == [3]int{} && slices.Equal(h.in.Shape[2:5], h.out.Shape[2:5]) && pitch(&h.in) > 0 {
		return []feed{feedRows}
	}
	if h.key.HasPrologue() {
		return nil
	}
	if even && h.windowsFit() {
		feeds = append(feeds, feedWindows)
	}
	const largestBox = 256
	if patch := h.patch(); unstrided && slices.Max(patch[:]) <= largestBox {
		feeds = append(feeds, feedPatches)
	}
	return feeds
}

// spatialAxes returns those of a map for WINDOWS.
func (h *hopperConv) spatialAxes() int {
	return 2 + jit.Bit(h.in.Shape[2] > 1 || h.out.Shape[2] > 1 || h.filter.Shape[2] > 1 || h.pad[0] != 0)
}

// windowAxis returns a spatial axis of a map for WINDOWS.
func (h *hopperConv) windowAxis(axis int) driver.MapAxis {
	a := mapAxis(&h.in, 2+axis, 1)
	a.Step, a.Lower = h.key.Stride[axis], -h.pad[axis]
	a.Upper = a.Lower + (h.out.Shape[2+axis]-1)*a.Step - (a.Size - 1)
	return a
}

// windowsFit reports whether the geometry fits the fields of such a map, which share 16 bits among the axes.
func (h *hopperConv) windowsFit() bool {
	const longestStep = 8
	limit := 1 << (16/h.spatialAxes() - 1)
	for axis := 3 - h.spatialAxes(); axis < 3; axis++ {
		a := h.windowAxis(axis)
		if a.Step > longestStep || min(a.Lower, a.Upper) < -limit || max(a.Lower, a.Upper) >= limit || h.extent(axis, 1, h.filter.Shape[2+axis]) > 2*limit {
			return false
		}
	}
	return true
}

// stripWidth returns that of a strip with PATCHES: a square, unless the filter is a line.
func (h *hopperConv) stripWidth() int {
	if h.filter.Shape[3] == 1 {
		return 64
	}
	return 8
}

// patch returns the depth, height and width of what such a strip reads.
func (h *hopperConv) patch() [3]int {
	taps, width := h.filter.Shape[2:5], h.stripWidth()
	return [3]int{h.extent(0, 1, taps[0]), h.extent(1, 64/width, taps[1]), h.extent(2, width, taps[2])}
}

// mapAxis returns an axis of a tensor. One of a single element may have any stride, which a map may not.
func mapAxis(d *op.Desc, axis, box int) driver.MapAxis {
	if d.Shape[axis] == 1 {
		return driver.MapAxis{Size: 1, Stride: 8, Box: box}
	}
	return driver.MapAxis{Size: d.Shape[axis], Stride: d.Strides[axis], Box: box}
}

func (h *hopperConv) inputMap(t *hopperTile) jit.TensorMap {
	m, in := jit.TensorMap{Address: jit.Operand(h.inSlot)}, &h.in
	m.Axes = []driver.MapAxis{mapAxis(in, 1, t.depth)}
	switch t.feed {
	case feedRows:
		m.Axes = append(m.Axes, driver.MapAxis{Size: h.positions(), Stride: pitch(in), Box: t.rows()})
	case feedWindows:
		for i := range h.spatialAxes() {
			m.Axes = append(m.Axes, h.windowAxis(2-i))
		}
		m.Axes, m.Pixels = append(m.Axes, mapAxis(in, 0, 1)), t.rows()
	case feedPatches:
		patch := h.patch()
		m.Axes = append(m.Axes, mapAxis(in, 4, patch[2]), mapAxis(in, 3, patch[1]), mapAxis(in, 2, patch[0]), mapAxis(in, 0, 1))
	}
	return m
}

// filterMap has the taps on one axis, in the order of their memory. The filter is dense and channels-last.
func (h *hopperConv) filterMap(t *hopperTile) jit.TensorMap {
	inner, outer := mapAxis(&h.filter, 1, t.depth), mapAxis(&h.filter, 0, t.columns)
	if h.transposed {
		inner, outer = mapAxis(&h.filter, 0, 64), mapAxis(&h.filter, 1, t.depth)
	}
	taps := driver.MapAxis{Size: h.taps(), Stride: inner.Size, Box: 1}
	return jit.TensorMap{TensorMap: driver.TensorMap{Axes: []driver.MapAxis{inner, taps, outer}}, Address: jit.Operand(op.W)}
}

func (c *Fixed) hopperVariant(h *hopperConv, t hopperTile) jit.Variant {
	groups, registers := t.teams*t.team+1, claimedRegisters[t.teams*t.team]
	if h.key.HasPrologue() { // which takes two more warpgroups
		groups, registers = groups+2, min(registers, 144)
	}
	macros := jit.Defines{
		"IN": view(&h.in), "FILTER": view(&h.filter), "STRIDE": commas(h.key.Stride[:]), "PAD": commas(h.pad[:]),
		"FEED": t.feed, "SPATIAL_AXES": h.spatialAxes(), "STRIP_WIDTH": h.stripWidth(), "TRANSPOSED": h.transposed,
		"TEAMS": t.teams, "TEAM": t.team, "STRIPS": t.strips, "TILE_K": t.columns, "DEPTH": t.depth, "WALKERS": t.walkers,
		"INPUT_STAGES": t.inputStages, "FILTER_STAGES": t.filterStages, "SHARED": t.shared,
		"REGISTERS": registers, "BATCH": largestDivisor(t.columns/16, 4),
		"PHASES": h.phases, "CROP": h.crop, "LINE": h.line,
		// A layer that widens starts from the end, which the one before has left in L2, and leaves the start for the next.
		// So does one before a norm.
		"BACKWARDS": h.out.Shape[1] > h.in.Shape[1] || h.sums(),
		"SHARES":    t.walkers * jit.Bit(h.sums()), "GATED": h.gated(),
	}
	if h.phases > 1 {
		macros["OUT"], macros["DENSE"], macros["RESIDUAL"] = view(&h.out), view(&h.out), view(&h.out)
	}
	return c.variant("hopper", t.String(), jit.Dim{jit.CeilDiv(h.out.Shape[1], t.columns), t.walkers}, 128*groups, macros,
		func(l *jit.Launch) {
			l.Maps = []jit.TensorMap{h.inputMap(&t), h.filterMap(&t)}
			l.Generated["product.cuh"] = jit.WarpgroupProduct(h.in.DType, t.columns, h.transposed)
		})
}
