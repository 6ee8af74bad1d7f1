package cpu

import (
	"math"

	"github.com/safednn/safednn/internal/op"
)

// samplesOf returns the output of an operation with the flag Check, zeroed.
func samplesOf(o *op.Op) []op.Sample {
	samples := elements[op.Sample](memoryAt(o.Ptr[op.Index], op.Float64, o.Axis))
	clear(samples)
	return samples
}

// readAtSamples runs a Scan with the flag Check.
func readAtSamples(o *op.Op) {
	x, values := operand(o, op.X), operand(o, op.Index)
	for i, s := range elements[op.Sample](memoryAt(o.Ptr[op.State], op.Float64, o.Axis)) {
		values.put(i, x.get(x.logical(int(s.Position), allAxes)), false)
	}
}

// tally is a sum, and the sum of the squares of its terms.
type tally struct{ sum, squares float64 }

func (t *tally) add(term float64) {
	t.sum += term
	t.squares += term * term
}

// sample returns the record of an output that should be the tally after the activation fn.
func (t *tally) sample(position int, got float64, fn op.Fn) op.Sample {
	return op.Sample{
		Position: float64(position), Got: got,
		Want: choose(fn == op.ReLU, max(t.sum, 0), t.sum), Scale: math.Sqrt(t.squares),
	}
}

// checkConv recomputes outputs from the definition, and shares no arithmetic with the tiles.
func checkConv(o *op.Op) {
	samples, out := samplesOf(o), volume(o, o.Kind.Output())
	if out.Len() == 0 {
		return
	}
	x, w, y := volume(o, op.X), volume(o, op.W), volume(o, op.Y)
	bias, residual, signs := operand(o, op.Bias), volume(o, op.Residual), operand(o, op.Signs)
	inPer, outPer := w.Shape[1], w.Shape[0]/o.Groups
	// meet returns the offset in X of what Y at p meets at a tap.
	meet := func(sample, channel int, p, tap [3]int) (int, bool) {
		for a, size := range x.spatial() {
			p[a] = p[a]*o.Stride[a] - o.Pad[a] + tap[a]*o.Dilation[a]
			if p[a] < 0 || p[a] >= size {
				return 0, false
			}
		}
		return x.offset(sample, p) + channel*x.Strides[1], true
	}
	taps := product(w.spatial())
	parallel(len(samples), 16*o.Terms(), func(lo, hi int) {
		for i := lo; i < hi; i++ {
			position := op.SamplePosition(i, len(samples), out.Len(), o.Seed)
			at, plane := unravel(position, out.spatial())
			major, minor := plane/out.Shape[1], plane%out.Shape[1]
			var t tally
			switch o.Kind {
			case op.ConvForward:
				for term := range inPer * taps {
					tap, c := unravel(term, w.spatial())
					if from, ok := meet(major, minor/outPer*inPer+c, at, tap); ok {
						t.add(x.get(from) * w.get(w.offset(minor, tap)+c*w.Strides[1]))
					}
				}
			case op.ConvData:
				for term := range outPer * taps {
					tap, k := unravel(term, w.spatial())
					k += minor / inPer * outPer
					if p, ok := metBy(o, at, tap, y.spatial()); ok {
						t.add(y.get(y.offset(major, p)+k*y.Strides[1]) * w.get(w.offset(k, tap)+minor%inPer*w.Strides[1]))
					}
				}
			default:
				for term := range o.Terms() {
					p, sample := unravel(term, y.spatial())
					if from, ok := meet(sample, major/outPer*inPer+minor, p, at); ok {
						t.add(x.get(from) * y.get(y.offset(sample, p)+major*y.Strides[1]))
					}
				}
			}
			t.add(bias.get(minor))
			t.add(residual.get(residual.offset(major, at) + minor*residual.Strides[1]))
			if signs.present() && sign(signs, out.logical(position, allAxes)) == 0 {
				t.sum = 0
			}
			samples[i] = t.sample(position, out.get(out.logical(position, allAxes)), o.Fn)
		}
	})
}

// metBy returns the position of Y, if there is one, that meets X at p at a tap.
func metBy(o *op.Op, p, tap, sizes [3]int) ([3]int, bool) {
	for a, size := range sizes {
		distance := p[a] + o.Pad[a] - tap[a]*o.Dilation[a]
		p[a] = distance / o.Stride[a]
		if distance < 0 || distance%o.Stride[a] != 0 || p[a] >= size {
			return p, false
		}
	}
	return p, true
}

func checkBatchNorm(o *op.Op, s *scratch) {
	samples, n := samplesOf(o), newNorm(o, s)
	if n == nil || n.x.Len() == 0 {
		return
	}
	if o.Has(op.Gradient) {
		n.sumGradients()
	}
	groups, channels := len(samples)/op.SamplesPerChannel, n.x.Shape[1]
	for g := range groups {
		group := samples[g*op.SamplesPerChannel:][:op.SamplesPerChannel]
		channel := op.SamplePosition(g, groups, channels, o.Seed)
		n.sampleSums(group[:2], channel)
		count := n.x.Len() / channels
		plane := count / n.x.Shape[0]
		for i := range group[2:] {
			j := op.SamplePosition(i, op.SamplesPerChannel-2, count, o.Seed+uint64(g))
			group[2+i] = n.sampleValue(&n.cells[channel], (j/plane*channels+channel)*plane+j%plane)
		}
	}
}

// sampleSums checks the two values that a batch norm writes for a channel.
func (n *norm) sampleSums(samples []op.Sample, channel int) {
	c := &n.cells[channel]
	record := func(i int, slot op.Slot, t tally) {
		if out := operand(n.Op, slot); out.present() {
			samples[i] = t.sample(channel, out.get(channel), op.Identity)
		}
	}
	if !n.Has(op.Gradient) {
		if n.live {
			record(0, op.Mean, tally{c.mean, c.mean*c.mean + c.squares/c.count})
			record(1, op.InvStd, tally{c.invStd, c.invStd * c.invStd})
		}
		return
	}
	var dWeight, dBias tally
	tensors, buf := n.upstream(), new(buffers)
	for r := range newGrid(n.within, tensors...).from(offsets{}.plus(channel, strides(1, tensors))) {
		x, dy := n.inputs(r, buf)
		for i, g := range dy {
			dWeight.add(g * c.normalize(x[i]))
			dBias.add(g)
		}
	}
	if n.HasSums() {
		dWeight.sum, dBias.sum = c.dWeight, c.dBias
	}
	record(0, op.DW, dWeight)
	record(1, op.DBias, dBias)
}

// sampleValue checks the element of Y or DX at a logical position in a cell.
func (n *norm) sampleValue(c *cell, position int) op.Sample {
	value := func(slot op.Slot) float64 {
		t := operand(n.Op, slot)
		return t.get(t.logical(position, allAxes))
	}
	x := value(op.X)
	// The mean is rounded before it is subtracted, so errors grow with it and not only with the difference.
	size := math.Hypot(x, c.mean) * c.invStd
	scaled := scalingOf(n.Op).apply
	channel := position / (n.x.Len() / (n.x.Shape[0] * n.x.Shape[1])) % n.x.Shape[1]
	if !n.Has(op.Gradient) {
		t := tally{c.forward(x), size*c.weight*size*c.weight + c.bias*c.bias}
		if n.Has(op.Deferred) {
			return t.sample(position, scaled(x, channel), op.Identity)
		}
		t.add(scaled(value(op.Residual), channel))
		y := value(op.Y)
		if signs := operand(n.Op, op.Signs); signs.present() && (sign(signs, n.x.logical(position, allAxes)) == 1) != (y > 0) {
			y = math.NaN()
		}
		return t.sample(position, y, n.Fn)
	}
	if !n.Operands[op.DX].Present() && !n.Has(op.Deferred) {
		return op.Sample{}
	}
	dy := value(op.DY)
	if y := choose(n.open.present(), n.open.get(n.open.logical(position, allAxes)), c.forward(x)); n.Fn == op.ReLU {
		dy = choose(y > 0, dy, 0)
	}
	scale := math.Hypot(dy*c.weight, math.Hypot(c.offset, c.slope*size)) * c.invStd
	got := value(op.DX)
	if n.Has(op.Deferred) {
		got = scaled(dy, channel) + scaled(x, len(n.cells)+channel)
	}
	return op.Sample{Position: float64(position), Got: got, Want: c.backward(x, dy, n.live), Scale: scale}
}
