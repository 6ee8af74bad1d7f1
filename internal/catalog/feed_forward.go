package catalog

import (
	"github.com/safednn/safednn/cudnn"
	"github.com/safednn/safednn/nn"
	"github.com/safednn/safednn/tensor"
)

// FeedForwardProgram draws the second half of a ConvNeXt block in a half type. Compiled for sm_90, it is an op.FeedForward.
var FeedForwardProgram = Operator{"feed-forward program", func(c *Case) Func {
	c.DType = oneOf(c, tensor.Float16, tensor.BFloat16)
	channels, hidden := 32*c.from(1, 4), 64*c.from(1, 2)
	c.input(tensor.New(c.q, c.DType, c.from(1, 3), c.from(1, 90), channels), normal)
	block := &struct {
		Norm          *nn.LayerNorm
		First, Second *nn.Linear
	}{must(nn.NewLayerNorm(c.q, []int{channels})), must(nn.NewLinear(c.q, channels, hidden)), must(nn.NewLinear(c.q, hidden, channels))}
	for _, p := range must(nn.Parameters(block)) {
		check(tensor.FillUniform(c.q, p.Value(), -0.3, 0.4, c.rand.Uint64()))
	}
	check(nn.Cast(c.q, block, c.DType))
	activate := oneOf(c, nn.GELU, nn.SiLU, nn.ReLU)
	c.Model = block
	return func(q cudnn.Queue, in []T) []T {
		h := activate(q, block.First.Forward(q, block.Norm.Forward(q, in[0])))
		return []T{nn.Add(q, in[0], block.Second.Forward(q, h))}
	}
}}
