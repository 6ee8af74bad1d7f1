package batchnorm

import (
	"github.com/safednn/safednn/cudnn"
	"github.com/safednn/safednn/internal/core"
	"github.com/safednn/safednn/internal/errs"
	"github.com/safednn/safednn/internal/layer"
	"github.com/safednn/safednn/internal/op"
	"github.com/safednn/safednn/tensor"
)

// Option configures a new [Layer].
type Option struct{ apply func(*options) }

type options struct {
	Config
	affine, track bool
	dtype         tensor.DType
}

// Name sets the name that errors and fault reports give the layer.
func Name(name string) Option { return Option{func(o *options) { o.Name = name }} }

// DType sets the element type of the input. The default is float32.
// For a half type the parameters and statistics are float32, so one layer takes all three.
func DType(dtype tensor.DType) Option { return Option{func(o *options) { o.dtype = dtype }} }

// Eps sets what is added to the variance. The default is 1e-5.
func Eps(eps float64) Option { return Option{func(o *options) { o.Eps = &eps }} }

// Momentum sets a batch's share of the running statistics. The default is 0.1.
func Momentum(share float64) Option { return Option{func(o *options) { o.Momentum = &share }} }

// CumulativeAverage makes the running statistics the plain average over all batches, like PyTorch's momentum=None.
func CumulativeAverage() Option { return Option{func(o *options) { o.Cumulative = true }} }

// Affine sets whether the layer has a weight and a bias. By default it has.
func Affine(on bool) Option { return Option{func(o *options) { o.affine = on }} }

// TrackRunningStats sets whether the layer keeps running statistics. By default it does.
// Without them inference too uses the batch's.
func TrackRunningStats(on bool) Option { return Option{func(o *options) { o.track = on }} }

// ReLU makes the layer end in a ReLU, which is fused with it.
func ReLU() Option { return Option{func(o *options) { o.ReLU = true }} }

// New returns a layer for inputs from [N channels] up to [N channels D H W].
func New(q cudnn.Queue, channels int, opts ...Option) (*Layer, error) {
	return build(q, 0, channels, opts)
}

// New1d is like [New], but takes only [N channels] and [N channels L].
func New1d(q cudnn.Queue, channels int, opts ...Option) (*Layer, error) {
	return build(q, 1, channels, opts)
}

// New2d is like [New], but takes only [N channels H W].
func New2d(q cudnn.Queue, channels int, opts ...Option) (*Layer, error) {
	return build(q, 2, channels, opts)
}

// New3d is like [New], but takes only [N channels D H W].
func New3d(q cudnn.Queue, channels int, opts ...Option) (*Layer, error) {
	return build(q, 3, channels, opts)
}

var titles = [...]string{title, "batchnorm1d", "batchnorm2d", "batchnorm3d"}

func build(q cudnn.Queue, axes, channels int, opts []Option) (*Layer, error) {
	o := options{affine: true, track: true, dtype: tensor.Float32}
	for _, opt := range opts {
		if opt.apply != nil {
			opt.apply(&o)
		}
	}
	c := core.Begin(q, op.External, titles[axes], o.Name)
	if !o.dtype.IsFloat() {
		c.Failf(errs.ErrDType, "%v is not a float type: use one such as tensor.Float32", o.dtype)
	}
	if channels < 1 {
		c.Failf(errs.ErrArgument, "there are %d channels: there must be at least 1", channels)
	}
	vector, e := op.NewDesc(op.Accumulator(o.dtype), op.ChannelsFirst, []int{channels})
	c.Fail(e)
	c.Fail(op.CheckNormScalars(valueOr(o.Eps, op.DefaultEps), valueOr(o.Momentum, op.DefaultMomentum)))
	if err := c.End(); err != nil {
		return nil, err
	}

	b := layer.Builder{Queue: q, Title: titles[axes], Name: o.Name}
	l := &Layer{Name: o.Name, cfg: o.Config, axes: axes, channels: channels}
	if o.affine {
		l.Weight, l.Bias = tensor.NewParameter(b.Full(vector, 1)), tensor.NewParameter(b.Full(vector, 0))
	}
	if o.track {
		l.RunningMean, l.RunningVar = tensor.NewBuffer(b.Full(vector, 0)), tensor.NewBuffer(b.Full(vector, 1))
		l.NumBatchesTracked = tensor.NewBuffer(b.Full(op.Dense(op.Int64, op.ChannelsFirst), 0))
	}
	if err := b.Finish(); err != nil {
		return nil, err
	}
	return l, nil
}
