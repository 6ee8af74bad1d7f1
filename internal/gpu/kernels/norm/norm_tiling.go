package norm

import (
	"math/bits"

	"github.com/safednn/safednn/internal/gpu/kernels/jit"
	"github.com/safednn/safednn/internal/op"
)

const (
	normResident = 2  // RESIDENT in norm_walk.cuh
	normWidest   = 32 // threads across a dense matrix: with 8 columns each, every column still has a thread to own it
	normFewest   = 4  // rows for a thread, below which starting a block costs more than it gains
)

// normTiling is how a norm's work is divided. Its numbers are those of Params and Tiling in norm.cuh.
type normTiling struct {
	layout        op.Layout // of X
	vector        int
	planes, mixed bool

	batches, channels, groups, group, shares int
	values, length, stride, inner, outer     int
	rows, columns, pitch, run                int
	width, depth, tiles, parts, steps        int
}

// tileNorm divides an X that is not empty.
func tileNorm(k *op.Key, batches, groups, multiprocessors int) normTiling {
	x := &k.Operands[op.X]
	channels := x.Shape[1]
	plane := x.Len() / (x.Shape[0] * channels)
	t := normTiling{layout: op.ChannelsLast, batches: batches, channels: channels, group: channels / groups,
		groups: groups, values: x.Len() / (batches * groups), length: x.Len() / batches,
		stride: 1, inner: channels, outer: plane}
	if !x.Is(op.ChannelsLast) {
		t.layout, t.stride, t.inner, t.outer = op.ChannelsFirst, plane, plane, channels
	}

	t.vector = op.MaxAlign / x.DType.Size()
	for _, s := range []op.Slot{op.X, op.Y, op.Residual, op.DX, op.DY, op.DResidual} {
		if d := &k.Operands[s]; d.Present() {
			t.vector = min(t.vector, int(d.Align)/x.DType.Size())
			t.mixed = t.mixed || !d.Is(t.layout)
		}
	}
	if t.mixed {
		t.vector = 1
	}

	// Planes that are short, or that break up vectors, do better as the columns of a matrix of samples,
	// if that has enough rows to outweigh a partial sum for each column.
	awkward := plane < 64 || plane < 1024 && plane%t.vector != 0
	if t.layout == op.ChannelsLast || awkward && x.Shape[0]/batches >= 32 {
		t.tileMatrix()
	} else {
		t.tilePlanes()
	}
	t.splitRows(multiprocessors * normResident)
	t.shares = t.columns / channels * t.parts
	return t
}

func (t *normTiling) statistics() int { return t.batches * t.groups }

// tileMatrix sees a batch as a dense matrix, and joins as many of its rows as make whole vectors.
func (t *normTiling) tileMatrix() {
	t.vector = jit.VectorFor(t.length, t.vector)
	t.run = t.stride
	t.columns = t.channels * t.run
	t.columns *= t.vector / jit.VectorFor(t.columns, t.vector)
	t.rows, t.pitch = t.length/t.columns, t.columns
	t.tiles = jit.CeilDiv(t.columns/t.vector, normWidest)
	t.width = jit.CeilDiv(t.columns/t.vector, t.tiles)
	t.depth = jit.BlockThreads / t.width
}

// tilePlanes gives each channel of a channels-first batch its own threads.
func (t *normTiling) tilePlanes() {
	t.planes, t.vector = true, jit.VectorFor(t.inner, t.vector)
	t.run, t.columns = 1, t.channels
	t.rows, t.pitch = t.length/t.channels/t.vector, t.channels*t.inner
	t.depth = min(1<<bits.Len(uint(t.rows/(4*normFewest))), jit.BlockThreads)
	t.width = jit.BlockThreads / t.depth
	t.tiles = jit.CeilDiv(t.columns, t.width)
}

// splitRows deals the rows out to blocks, so that these make whole waves on a GPU that holds that many at once.
func (t *normTiling) splitRows(wave int) {
	blocks, steps := t.batches*t.tiles, jit.CeilDiv(t.rows, t.depth)
	t.parts = max(min(wave/blocks, steps/normFewest), jit.CeilDiv(steps, LongestSum))
	ragged := func(n int) bool { return 10*n < 9*jit.CeilDiv(n, wave)*wave }
	for ragged(blocks*t.parts) && steps/(t.parts+1) >= 4*normFewest {
		t.parts++
	}
	t.steps = jit.CeilDiv(steps, t.parts)
}
