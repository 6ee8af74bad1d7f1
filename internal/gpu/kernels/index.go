package kernels

import (
	"cmp"
	"math/bits"
	"slices"

	"github.com/safednn/safednn/internal/op"
)

// The host's half of cuda/index.cuh and cuda/view.cuh.
const (
	blockThreads = 256     // THREADS
	narrowLimit  = 1 << 30 // the largest index that leaves 32-bit arithmetic room for its sums
)

// indexing is the width in bits of a kernel's Index.
type indexing uint

// indexing returns the width that holds every index and offset in the operands of k, and any further numbers.
func (b *builder) indexing(k *op.Key, numbers ...int) indexing {
	for _, d := range k.Operands {
		if d.Present() {
			numbers = append(numbers, d.Len(), d.Bytes()/d.DType.Size())
		}
	}
	if slices.Max(numbers) > b.narrowLimit {
		return 64
	}
	return 32
}

// with adds the macro WIDE.
func (ix indexing) with(d defines) defines {
	d["WIDE"] = ix == 64
	return d
}

// reciprocal returns the words of a Reciprocal.
func (ix indexing) reciprocal(n int) []int {
	d := uint64(max(n, 1))
	shift := bits.Len64(d - 1)
	magic, _ := bits.Div64(1<<shift-d, 0, d)
	return []int{int(magic>>(64-ix) + 1), shift}
}

// divisor returns the words of a Divisor.
func (ix indexing) divisor(n int) []int { return append(ix.reciprocal(n), max(n, 1)) }

// axisOrder lists axes from the innermost out. Counting through them gives a flat index.
type axisOrder []int

// memoryOrder returns the axes of d as they lie in memory, without those of size 1. Broadcast ones come last.
func memoryOrder(d *op.Desc) axisOrder {
	order := logicalOrder(d)
	slices.SortStableFunc(order, func(a, b int) int { return cmp.Compare(uint(d.Strides[a]-1), uint(d.Strides[b]-1)) })
	return order
}

// logicalOrder returns the axes of d in row-major order, without those of size 1.
func logicalOrder(d *op.Desc) (order axisOrder) {
	for axis := d.Rank - 1; axis >= 0; axis-- {
		if d.Shape[axis] != 1 {
			order = append(order, axis)
		}
	}
	return order
}

func (o axisOrder) without(axes ...int) axisOrder {
	return slices.DeleteFunc(slices.Clone(o), func(axis int) bool { return slices.Contains(axes, axis) })
}

// size returns the number of d's elements along these axes.
func (o axisOrder) size(d *op.Desc) int {
	n := 1
	for _, axis := range o {
		n *= d.Shape[axis]
	}
	return n
}

// stretch is one or more axes through which an operand moves at a single stride.
type stretch struct{ size, stride int }

// stretches merges the axes that carry on from one another in d. It returns at least one.
func (o axisOrder) stretches(d *op.Desc) []stretch {
	if len(o) == 0 {
		return []stretch{{1, 1}}
	}
	merged := []stretch{{1, d.Strides[o[0]]}}
	for _, axis := range o {
		if last := &merged[len(merged)-1]; last.size*last.stride == d.Strides[axis] {
			last.size *= d.Shape[axis]
		} else {
			merged = append(merged, stretch{d.Shape[axis], d.Strides[axis]})
		}
	}
	return merged
}

// walk returns the words of the Walk through d.
func (ix indexing) walk(d *op.Desc, order axisOrder) []int {
	stretches := order.stretches(d)
	words := make([]int, 2+3*(op.MaxRank-1))
	words[0], words[1] = stretches[0].stride, len(stretches)-1
	period := 1
	for i, s := range stretches[:len(stretches)-1] {
		period *= s.size
		copy(words[2+3*i:], append(ix.reciprocal(period), stretches[i+1].stride-s.size*s.stride))
	}
	return words
}

// logicalWalk returns the words of the Walk that gives the logical indices of d.
func (ix indexing) logicalWalk(d *op.Desc, order axisOrder) []int {
	logical := d.Like(d.DType, op.ChannelsFirst)
	return ix.walk(&logical, order)
}

// The values of Packing.
const (
	scattered = iota
	packed
	repeated
)

// packing tells how each aligned pack of width flat indices lies in d.
func (o axisOrder) packing(d *op.Desc, width int) int {
	stretches := o.stretches(d)
	inner, outer := stretches[0], stretches[1:]
	switch {
	case len(outer) > 0 && inner.size%width != 0:
		return scattered
	case inner.stride == 0:
		return repeated
	case inner.stride == 1 && aligned(d, width) && !slices.ContainsFunc(outer, func(s stretch) bool { return s.stride%width != 0 }):
		return packed
	}
	return scattered
}

// aligned reports whether a Pack of width elements can start at d's address.
func aligned(d *op.Desc, width int) bool {
	return int(d.Align) >= min(width*d.DType.Size(), op.MaxAlign)
}

// view returns the words of a View whose V is width.
func (ix indexing) view(s op.Slot, d *op.Desc, order axisOrder, width int) []any {
	if !d.Present() {
		return []any{0}
	}
	return []any{s, order.packing(d, width), ix.walk(d, order)}
}

// viewWidth returns the V of views: 16 bytes of the largest type, but at least 4 and at most 8 elements.
func viewWidth(types ...op.DType) int {
	if slices.ContainsFunc(types, func(t op.DType) bool { return t.Size() > 2 }) {
		return 4
	}
	return 8
}

// resident returns how many blocks the GPU runs at once, if each multiprocessor holds the given number.
func (b *builder) resident(blocks int) int { return blocks * max(b.info.Multiprocessors, 1) }

// teamBlock returns the block, and the number of teams in it, for a count of Teams that can each use up to most lanes.
// Either the lanes of a team read adjacent memory, or the same lane of neighbouring teams does.
// Teams grow only until the GPU is full or a warp's accesses coalesce, since merging lanes takes time.
func (b *builder) teamBlock(teams, most int, adjacentLanes bool) (dim, int) {
	const warp, deepest = 32, 64 // the latter is CUDA's limit along z
	lanes := min(powerOfTwo(most), blockThreads)
	filling := powerOfTwo(b.resident(4)*blockThreads/max(teams, 1)/2 + 1)
	if !adjacentLanes {
		lanes = min(lanes, filling, blockThreads/min(powerOfTwo(teams), warp/2))
		return dim{blockThreads / lanes, lanes, 1}, blockThreads / lanes
	}
	lanes = min(lanes, max(filling, warp))
	depth := min(blockThreads/lanes, deepest)
	return dim{blockThreads / lanes / depth, lanes, depth}, blockThreads / lanes
}

// powerOfTwo rounds up to one.
func powerOfTwo(n int) int { return 1 << bits.Len(uint(max(n, 1)-1)) }

// cover completes a launch with enough blocks for a number of threads.
func (k launch) cover(threads int) launch {
	k.grid, k.block = dim{ceilDiv(threads, blockThreads)}, dim{blockThreads}
	return k
}

// then returns the launch of another kernel in the same module, on one block.
func (k launch) then(name string) launch {
	k.name, k.shared = name, 0
	return k.cover(1)
}
