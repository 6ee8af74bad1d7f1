package verify

import (
	"math"
	"unsafe"

	"github.com/safednn/safednn/internal/errs"
	"github.com/safednn/safednn/internal/op"
)

// maxSummed is the most channels whose [op.Sums] are checked.
const maxSummed = 256

// channelSums has a convolution's Sums at evenly spaced channels, beside those of its stored output in float64.
type channelSums struct {
	got, want [2][maxSummed]float64
	squares   [2][maxSummed]float64 // of the output, and of the factor
}

// summedChannels returns how many channels are checked, and how far apart they are. The step is odd, so that they fall
// on every place in a kernel's tiles.
func summedChannels(k *op.Key) (count, step int) {
	channels := k.Operands[op.Sums].Len() / 2
	step = (channels-1)/maxSummed + 1 | 1
	return (channels-1)/step + 1, step
}

// sumAgain fills in the results' channelSums, if the call writes Sums.
func (r *runner) sumAgain() {
	c := r.call
	if !c.Kind.IsConv() || !c.HasSums() {
		return
	}
	count, step := summedChannels(&c.Key)
	out, factor := c.Kind.Output(), c.Kind.Output()
	if c.Operands[op.Factor].Present() {
		factor = op.Factor
	}
	picked := c.Operands[out]
	picked.Shape[1], picked.Strides[1] = count, step
	total := op.Dense(op.Float64, op.ChannelsFirst, []int{1, count, 1, 1, 1}[:picked.Rank]...)
	row := func(field uintptr, i int) uintptr {
		return r.results + unsafe.Offsetof(results{}.sums) + field + uintptr(i)*maxSummed*8
	}
	reduce := func(to uintptr, terms ...op.Slot) {
		o := r.begin(op.Reduce, []op.Fn{op.Identity, op.Multiply}[len(terms)-1], op.Out, &total, to)
		for i, s := range terms {
			o.Operands[op.InputSlots[i]], o.Ptr[op.InputSlots[i]] = picked, c.Ptr[s]
		}
		o.Scalars[0] = 1
		r.run(o)
	}
	want, squares := unsafe.Offsetof(channelSums{}.want), unsafe.Offsetof(channelSums{}.squares)
	reduce(row(want, 0), out)
	reduce(row(want, 1), out, factor)
	reduce(row(squares, 0), out, out)
	reduce(row(squares, 1), factor, factor)

	to, from := op.Dense(op.Float64, op.ChannelsFirst, 2, count), c.Operands[op.Sums]
	to.Strides[0], from.Shape[1], from.Strides[1] = maxSummed, count, step
	o := r.begin(op.Map, op.Identity, op.Out, &to, row(unsafe.Offsetof(channelSums{}.got), 0))
	o.Operands[op.A], o.Ptr[op.A] = from, c.Ptr[op.Sums]
	r.run(o)
}

// judge returns why a convolution's Sums are wrong, or nil. Each may be off by some roundings of float32, relative to the
// most that terms of its size could add up to. A channel with values whose squares float32 cannot hold says nothing.
func (s *channelSums) judge(k *op.Key) *errs.Error {
	if !k.Kind.IsConv() || !k.HasSums() {
		return nil
	}
	const roundings, smallest, largest = 128, 0x1p-100, 0x1p100
	out := &k.Operands[k.Kind.Output()]
	values := float64(out.Len() / out.Shape[1])
	count, step := summedChannels(k)
	for i := range count {
		if !(s.squares[0][i]+s.squares[1][i] < largest) {
			continue
		}
		for row, other := range [2]float64{values, s.squares[1][i]} {
			limit := roundings*op.Roundoff(op.Float32)*math.Sqrt(s.squares[0][i]*other) + smallest
			if got, want := s.got[row][i], s.want[row][i]; !(math.Abs(got-want) <= limit) {
				return errs.New(errs.ErrWrongResult, "a sum of channel %d is %.9g, and should be %.9g", i*step, got, want)
			}
		}
	}
	return nil
}
