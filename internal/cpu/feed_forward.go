package cpu

import "github.com/safednn/safednn/internal/op"

func feedForward(o *op.Op, s *scratch) {
	p, x := parts{whole: o, scratch: s}, o.Operands[op.X]
	in := p.operand(op.X)
	hidden, ok := p.temporary(x, o.Operands[op.W].Shape[0])
	if o.Operands[op.NormW].Present() && ok {
		in, ok = p.temporary(x, x.Shape[1])
	}
	if !ok {
		return
	}
	if o.Operands[op.NormW].Present() {
		p.run(op.Key{Kind: op.LayerNorm, Axis: 1, Flags: op.OneAxis}, o.Scalars[0],
			map[op.Slot]placed{op.X: p.operand(op.X), op.W: p.operand(op.NormW), op.Bias: p.operand(op.NormBias), op.Y: in})
	}
	p.firstLayer(hidden, in)
	p.pointwise(p.operand(op.Y), hidden, op.SecondW, op.SecondBias, p.operand(op.Residual))
}
