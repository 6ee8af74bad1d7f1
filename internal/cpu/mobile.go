package cpu

import (
	"runtime"
	"slices"
	"unsafe"

	"github.com/safednn/safednn/internal/op"
)

// placed is a tensor at an address.
type placed struct {
	op.Desc
	address uintptr
}

// parts runs an operation as the plain ones that it stands for.
type parts struct {
	whole   *op.Op
	scratch *scratch
	held    [][]float32 // the temporaries, of which operations have only addresses
}

func (p *parts) operand(s op.Slot) placed { return placed{p.whole.Operands[s], p.whole.Ptr[s]} }

// temporary returns a channels-last tensor like d, with other channels.
func (p *parts) temporary(d op.Desc, channels int) (placed, bool) {
	d.Shape[1] = channels
	d = d.Like(d.DType, op.ChannelsLast)
	values, ok := take[float32](p.scratch, (d.Bytes()+3)/4)
	p.held = append(p.held, values)
	return placed{d, uintptr(unsafe.Pointer(unsafe.SliceData(values)))}, ok
}

func (p *parts) run(k op.Key, s0 float64, operands map[op.Slot]placed) {
	o := op.Op{Key: k, Caller: p.whole.Caller}
	o.Scalars[0] = s0
	for s, operand := range operands {
		o.Operands[s], o.Ptr[s] = operand.Desc, operand.address
	}
	execute(&o, nil, 0, p.scratch) // none of these refuses data
	runtime.KeepAlive(p.held)
}

// pointwise runs a layer of one tap, whose weight may have any rank.
func (p *parts) pointwise(out, in placed, weight, bias op.Slot, residual placed) {
	w := p.operand(weight)
	w.Desc = op.Dense(w.DType, op.ChannelsFirst, append(w.Dims()[:2], slices.Repeat([]int{1}, in.Rank-2)...)...)
	p.run(op.Key{Kind: op.ConvForward, Window: op.Unit, Groups: 1}, 0, map[op.Slot]placed{op.X: in, op.W: w, op.Bias: p.operand(bias), op.Residual: residual, op.Y: out})
}

// firstLayer applies W, Bias and Fn.
func (p *parts) firstLayer(out, in placed) {
	p.pointwise(out, in, op.W, op.Bias, placed{})
	p.run(op.Key{Kind: op.Map, Fn: p.whole.Fn}, 0, map[op.Slot]placed{op.A: out, op.Out: out})
}

// average writes the means of in's planes to a dense tensor of any rank.
func (p *parts) average(out, in placed) {
	out.Desc = op.Dense(out.DType, op.ChannelsFirst, append(in.Dims()[:2], slices.Repeat([]int{1}, in.Rank-2)...)...)
	p.run(op.Key{Kind: op.Reduce}, float64(out.Len())/float64(in.Len()), map[op.Slot]placed{op.A: in, op.Out: out})
}

func excite(o *op.Op, s *scratch) {
	p, w := parts{whole: o, scratch: s}, &o.Operands[op.W]
	means, hasMeans := p.temporary(o.Operands[op.Y], w.Shape[1])
	hidden, hasHidden := p.temporary(o.Operands[op.Y], w.Shape[0])
	if !hasMeans || !hasHidden {
		return
	}
	p.average(means, p.operand(op.X))
	p.firstLayer(hidden, means)
	p.pointwise(p.operand(op.Y), hidden, op.SecondW, op.SecondBias, placed{})
}

func expand(o *op.Op, s *scratch) {
	p, y := parts{whole: o, scratch: s}, &o.Operands[op.Y]
	means, ok := p.temporary(op.Dense(op.Float32, op.ChannelsLast, y.Shape[0], 1, 1, 1), y.Shape[1])
	if !ok {
		return
	}
	expanded := p.operand(op.X)
	if o.Operands[op.W].Present() {
		expanded, ok = p.temporary(o.Operands[op.X], y.Shape[1])
		if !ok {
			return
		}
		p.firstLayer(expanded, p.operand(op.X))
	}
	p.run(op.Key{Kind: op.ConvForward, Window: o.Window, Groups: y.Shape[1], Epilogue: o.Epilogue}, 0,
		map[op.Slot]placed{op.X: expanded, op.W: p.operand(op.SecondW), op.Bias: p.operand(op.SecondBias), op.Y: p.operand(op.Y)})
	if shares := p.operand(op.Mean); shares.Present() {
		p.average(means, p.operand(op.Y))
		means.Desc, _ = means.Broadcast(&shares.Desc)
		p.run(op.Key{Kind: op.Map}, 0, map[op.Slot]placed{op.A: means, op.Out: shares})
	}
}
