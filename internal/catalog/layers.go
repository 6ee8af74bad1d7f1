package catalog

import (
	"maps"
	"slices"

	"github.com/safednn/safednn/batchnorm"
	"github.com/safednn/safednn/conv"
	"github.com/safednn/safednn/cudnn"
	"github.com/safednn/safednn/nn"
	"github.com/safednn/safednn/tensor"
)

// Layer is a kind of layer that has a backward pass.
type Layer struct {
	Name string
	draw func(*Case) nn.Layer // it draws one input
}

// Layers returns all of them, by name.
func Layers() []Layer {
	var list []Layer
	for _, name := range slices.Sorted(maps.Keys(layers)) {
		list = append(list, Layer{name, layers[name]})
	}
	return list
}

// New draws a layer, and a case whose inputs are x and dy, and whose outputs are y and dx.
func (l Layer) New(q cudnn.Queue, seed uint64) (nn.Layer, *Case) {
	c := newCase(q, seed)
	layer := c.adopt(l.draw(c))
	c.Run = trainAndBackward(c, layer)
	return layer, c
}

var layers = map[string]func(*Case) nn.Layer{
	"identity": anyShape(new(nn.Op)), "relu": anyShape(nn.ReLULayer()), "relu6": anyShape(nn.ReLU6Layer()),
	"leaky_relu": anyShape(nn.LeakyReLULayer(0.1)), "leaky_relu_negative": anyShape(nn.LeakyReLULayer(-0.5)),
	"sigmoid": anyShape(nn.SigmoidLayer()), "tanh": anyShape(nn.TanhLayer()), "gelu": anyShape(nn.GELULayer()),
	"silu": anyShape(nn.SiLULayer()), "hardswish": anyShape(nn.HardswishLayer()), "hardsigmoid": anyShape(nn.HardsigmoidLayer()),
	"scale": anyShape(nn.ScaleLayer(-1.5)), "gelu_tanh": anyShape(nn.GELUTanhLayer()), "elu": anyShape(nn.ELULayer(0.5)),
	"selu": anyShape(nn.SELULayer()), "softplus": anyShape(nn.SoftplusLayer()), "mish": anyShape(nn.MishLayer()),
	"clamp": anyShape(nn.ClampLayer(-0.5, 1)),
	"prelu": func(c *Case) nn.Layer {
		slopes := 1
		if x := c.view(c.shape(0, 4)...); x.Rank() >= 2 && c.coin() {
			slopes = x.Dim(1)
		}
		return must(nn.NewPReLU(c.q, slopes, nn.DType(c.DType)))
	},

	"softmax": alongAxis(nn.SoftmaxLayer), "log_softmax": alongAxis(nn.LogSoftmaxLayer),
	"sum":       alongAxis(func(axis int) *nn.Op { return nn.SumLayer(axis) }),
	"mean":      alongAxis(func(axis int) *nn.Op { return nn.MeanLayer(axis) }),
	"prod":      alongAxis(func(axis int) *nn.Op { return nn.ProdLayer(axis) }),
	"sum_as":    alongAxis(func(axis int) *nn.Op { return nn.SumAsLayer(tensor.Float32, axis) }),
	"max_along": alongAxis(nn.MaxAlongLayer), "min_along": alongAxis(nn.MinAlongLayer),

	"pixel_shuffle": func(c *Case) nn.Layer {
		c.view(c.from(1, 2), 8, c.from(1, 3), 3)
		return nn.PixelShuffleLayer(2)
	},
	"pixel_unshuffle": func(c *Case) nn.Layer {
		c.view(c.from(1, 2), c.from(1, 3), 3, 6)
		return nn.PixelUnshuffleLayer(3)
	},
	"interpolate": onImage(func(c *Case) *nn.Op {
		return nn.UpsampleLayer(nn.Resize{Scale: []float64{oneOf(c, 0.6, 1.7)}, Cubic: true, Antialias: c.coin()})
	}),
	"flatten":         onImage(func(*Case) *nn.Op { return nn.FlattenLayer() }),
	"global_max_pool": onImage(func(*Case) *nn.Op { return nn.GlobalMaxPoolLayer() }),
	"global_avg_pool": onImage(func(*Case) *nn.Op { return nn.GlobalAvgPoolLayer() }),
	"max_pool":        onImage(func(c *Case) *nn.Op { return nn.MaxPoolLayer(c.window()) }),
	"avg_pool":        onImage(func(c *Case) *nn.Op { return nn.AvgPoolLayer(c.window()) }),
	"upsample": onImage(func(c *Case) *nn.Op {
		return nn.UpsampleLayer(nn.Resize{Size: []int{c.from(2, 9)}, Linear: c.coin()})
	}),
	"pad_constant": onImage(func(c *Case) *nn.Op {
		return nn.PadLayer(nn.Padding{Before: []int{c.from(-1, 2)}, After: []int{c.from(-1, 2)}, Value: 3})
	}),
	"pad": onImage(func(c *Case) *nn.Op {
		return nn.PadLayer(nn.Padding{Before: []int{c.from(0, 2)}, Mode: oneOf(c, nn.PadReflect, nn.PadReplicate, nn.PadCircular)})
	}),

	"dropout": func(c *Case) nn.Layer {
		c.view(c.shape(1, 4)...)
		p := oneOf(c, 0.25, 0.5, 1)
		if c.DType.Size() > 2 { // so that even seeds always reach its kernel
			p = min(p, 0.75)
		}
		l := must(nn.NewDropout(c.q, p))
		check(tensor.Fill(c.q, l.State.Value(), float64(c.from(0, 1000))))
		return l
	},
	"linear": func(c *Case) nn.Layer {
		x := c.view(c.shape(1, 3)...)
		return must(nn.NewLinear(c.q, x.Dim(-1), c.from(1, 8), nn.DType(c.DType), nn.Bias(c.coin())))
	},
	"embedding": func(c *Case) nn.Layer {
		c.indices(7, c.shape(1, 2)...)
		return must(nn.NewEmbedding(c.q, 7, c.from(1, 8), nn.DType(c.DType), oneOf(c, nn.Option{}, nn.PaddingIndex(2))))
	},
	"group_norm": func(c *Case) nn.Layer {
		c.dense(c.image(6)...)
		return must(nn.NewGroupNorm(c.q, oneOf(c, 1, 2, 3), 6, nn.DType(c.DType)))
	},
	"instance_norm": func(c *Case) nn.Layer {
		c.dense(c.image(3)...)
		return must(nn.NewInstanceNorm(c.q, 3, nn.DType(c.DType), nn.Affine(c.coin())))
	},
	"layer_norm": func(c *Case) nn.Layer {
		x := c.view(c.image(3)...)
		return must(nn.NewLayerNorm(c.q, x.Shape()[c.from(1, x.Rank()-1):], nn.DType(c.DType), nn.Bias(c.coin())))
	},
	"channel_norm": func(c *Case) nn.Layer {
		c.view(c.image(5)...)
		return must(nn.NewChannelNorm(c.q, 5, nn.DType(c.DType)))
	},
	"conv":           convolution(conv.NewConv1d, conv.NewConv2d, conv.NewConv3d),
	"conv_transpose": convolution(conv.NewConvTranspose1d, conv.NewConvTranspose2d, conv.NewConvTranspose3d),
	"batchnorm": func(c *Case) nn.Layer {
		x := c.dense(c.image(oneOf(c, 3, 8))...)
		return c.batchNorm(x.Dim(1), oneOf(c, batchnorm.Option{}, batchnorm.CumulativeAverage(), batchnorm.TrackRunningStats(false)))
	},
	"batchnorm_frozen": func(c *Case) nn.Layer {
		l := c.batchNorm(c.dense(c.image(3)...).Dim(1))
		l.FreezeStats = true
		return l
	},
	"sequential": func(c *Case) nn.Layer {
		c.dense(2, 4, 5, 6)
		return nn.NewSequential(c.pair(4, 8), nn.ReLULayer(), c.gain(8), nn.SiLULayer(), nn.GlobalAvgPoolLayer(), nn.FlattenLayer(),
			must(nn.NewLinear(c.q, 8, 3, nn.DType(c.DType))))
	},
	"residual": func(c *Case) nn.Layer {
		c.dense(2, 8, 4, 3)
		return &nn.Residual{
			Body:       oneOf(c, c.pair, func(in, _ int) nn.Layer { return c.gain(in) })(8, 8),
			Shortcut:   oneOf(c, c.pair, func(_, _ int) nn.Layer { return nil })(8, 8),
			Activation: oneOf[nn.Layer](c, nil, nn.ReLULayer(), nn.ReLULayer(), nn.TanhLayer()),
		}
	},
}

// anyShape serves a layer that takes any tensor. Each case gets a copy, as a walk may name it.
func anyShape(l *nn.Op) func(*Case) nn.Layer {
	return func(c *Case) nn.Layer {
		c.view(c.shape(0, 4)...)
		return new(*l)
	}
}

func alongAxis(build func(axis int) *nn.Op) func(*Case) nn.Layer {
	return func(c *Case) nn.Layer { return build(c.rand.IntN(c.view(c.shape(1, 4)...).Rank())) }
}

func onImage(build func(*Case) *nn.Op) func(*Case) nn.Layer {
	return func(c *Case) nn.Layer {
		c.view(c.image(oneOf(c, 1, 3, 8))...)
		return build(c)
	}
}

func (c *Case) window() nn.Window {
	return oneOf(c, nn.Window{Output: []int{2}},
		nn.Window{Kernel: []int{c.from(2, 3)}, Stride: []int{c.from(1, 2)}, Padding: []int{c.from(0, 1)}, CeilMode: c.coin()})
}

// convolution takes the constructors for one, two and three spatial axes.
func convolution(constructors ...func(cudnn.Queue, int, int, int, ...conv.Option) (*conv.Layer, error)) func(*Case) nn.Layer {
	return func(c *Case) nn.Layer {
		groups := c.from(1, 2)
		x := c.dense(c.image(groups * oneOf(c, 1, 4))...)
		return must(constructors[x.Rank()-3](c.q, x.Dim(1), groups*oneOf(c, 1, 4), c.from(1, 3), conv.DType(c.DType), conv.Layout(c.layout()),
			conv.Groups(groups), conv.Stride(c.from(1, 2)), conv.Padding(c.from(0, 1)), conv.Bias(c.coin()), oneOf(c, conv.Option{}, conv.ReLU())))
	}
}

func (c *Case) batchNorm(channels int, opts ...batchnorm.Option) *batchnorm.Layer {
	return must(batchnorm.New(c.q, channels, append(opts, batchnorm.DType(c.DType), batchnorm.Affine(c.from(0, 3) > 0),
		oneOf(c, batchnorm.Option{}, batchnorm.ReLU()))...))
}

// pair is a convolution of an image, and a batch norm.
func (c *Case) pair(in, out int) nn.Layer {
	return nn.NewSequential(must(conv.NewConv2d(c.q, in, out, 3, conv.Same(), conv.DType(c.DType))), c.batchNorm(out))
}

// gain stands for a layer of a user's. It multiplies the channels of an image.
type gain struct{ Factor *tensor.Parameter }

func (c *Case) gain(channels int) nn.Layer {
	return &gain{tensor.NewParameter(tensor.New(c.q, c.DType, channels, 1, 1))}
}

func (l *gain) Forward(q cudnn.Queue, x T) T { return nn.Mul(q, x, l.Factor.Value()) }

func (l *gain) Train(q cudnn.Queue, x T) (T, tensor.Saved) {
	return l.Forward(q, x), tensor.Saved{Tensors: []T{x}}
}

func (l *gain) Backward(q cudnn.Queue, saved tensor.Saved, dy T) T {
	dx, dfactor := nn.MulBackward(q, dy, saved.Tensors[0], l.Factor.Value())
	return written(q, l.Factor.AddGrad(q, dfactor), dx)[0]
}
