package catalog

import (
	"github.com/safednn/safednn/conv"
	"github.com/safednn/safednn/cudnn"
	"github.com/safednn/safednn/nn"
	"github.com/safednn/safednn/tensor"
)

// MobileProgram draws a block of a mobile network in a half type. Compiled, its layers are an op.Expand and an op.Excite.
var MobileProgram = Operator{"mobile program", func(c *Case) Func {
	c.DType = oneOf(c, tensor.Float16, tensor.BFloat16)
	inputs, wide, hidden, taps := 8*c.from(1, 6), 8*c.from(2, 12), c.from(1, 16), oneOf(c, 3, 5)
	side := oneOf(c, 14, 30)
	c.input(tensor.New(c.q, c.DType, c.from(1, 3), c.from(13, side), c.from(13, side), inputs).Permute(0, 3, 1, 2), normal)
	var layers []*conv.Layer
	layer := func(in, out, taps int, opts ...conv.Option) *conv.Layer {
		l := must(conv.NewConv2d(c.q, in, out, taps, append(opts, conv.DType(c.DType), conv.Bias(c.from(0, 3) > 0))...))
		for _, p := range must(nn.Parameters(l)) {
			check(tensor.FillUniform(c.q, p.Value(), -0.4, 0.4, c.rand.Uint64()))
		}
		layers = append(layers, l)
		return l
	}
	expand, squeeze, excite, project := layer(inputs, wide, 1), layer(wide, hidden, 1), layer(hidden, wide, 1), layer(wide, inputs, 1)
	depthwise := layer(wide, wide, taps, conv.Groups(wide), conv.Stride(c.from(1, 2)), conv.Padding(c.from(0, taps/2)))
	activate, gate := oneOf(c, nn.SiLU, nn.ReLU, nn.Hardswish, nn.ReLU6), oneOf(c, nn.Sigmoid, nn.Hardsigmoid)
	norm := c.batchNorm(inputs)
	c.Model = []any{layers, norm}
	return func(q cudnn.Queue, in []T) []T {
		h := activate(q, depthwise.Forward(q, activate(q, expand.Forward(q, in[0]))))
		g := gate(q, excite.Forward(q, activate(q, squeeze.Forward(q, nn.GlobalAvgPool(q, h)))))
		return []T{norm.Forward(q, project.Forward(q, nn.Mul(q, h, g)))}
	}
}}
