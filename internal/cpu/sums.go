package cpu

import (
	"iter"

	"github.com/safednn/safednn/internal/op"
)

// sumOutput does what a convolution's Sums add to it, on the result that it has stored.
func sumOutput(o *op.Op) {
	out, sums := operand(o, o.Kind.Output()), operand(o, op.Sums)
	factor := out
	if signs := operand(o, op.Signs); signs.present() {
		factor = operand(o, op.Factor)
		halves := elements[uint16](out.memory)
		for i := range halves {
			halves[i] *= uint16(sign(signs, i))
		}
	}
	channelOf := &tensor{}
	channelOf.Strides[1] = 1
	eachSlice(allAxes&^0b10, func(at offsets, rows iter.Seq[*row], buf *buffers) {
		var plain, weighted float64
		for r := range rows {
			factors := load(buf[1][:], r[1])
			for i, v := range load(buf[0][:], r[0]) {
				plain, weighted = plain+v, weighted+v*factors[i]
			}
		}
		sums.put(at[2], plain, false)
		sums.put(out.Shape[1]+at[2], weighted, false)
	}, out, factor, channelOf)
}

// givenSums returns the two of a channel.
func (n *norm) givenSums(channel int) (plain, weighted float64) {
	sums := operand(n.Op, op.Sums)
	return sums.get(channel), sums.get(len(n.cells) + channel)
}

// measureFromSums gives each cell the statistics that a convolution has found.
func (n *norm) measureFromSums() {
	count := float64(n.x.Len() / len(n.cells))
	for i := range n.cells {
		sum, squares := n.givenSums(i)
		n.cells[i].take(moments{count, sum / count, max(squares-sum*sum/count, 0)}, n.Scalars[0])
	}
}

// scaling is the Scale and Shift that a deferred norm has left to an operation. Without them it changes nothing.
type scaling struct{ scale, shift *tensor }

func scalingOf(o *op.Op) scaling { return scaling{operand(o, op.Scale), operand(o, op.Shift)} }

func (s scaling) apply(x float64, channel int) float64 {
	if !s.scale.present() {
		return x
	}
	return float64(float32(float64(float32(x-s.shift.get(2*channel)))*s.scale.get(channel) + s.shift.get(2*channel+1)))
}

// put stores the line with a slope that passes through a point.
func (s scaling) put(i int, slope, x, y float64) {
	s.scale.put(i, slope, false)
	s.shift.put(2*i, x, false)
	s.shift.put(2*i+1, y, false)
}

// deferGradient stores the two lines whose sum is DX.
func (n *norm) deferGradient() {
	scaled := scalingOf(n.Op)
	for i, c := range n.cells {
		scaled.put(i, c.weight*c.invStd, 0, 0)
		scaled.put(len(n.cells)+i, -c.slope*c.invStd*c.invStd, c.mean, -c.offset*c.invStd)
	}
}
