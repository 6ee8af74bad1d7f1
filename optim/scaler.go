package optim

import (
	"cmp"
	"math"

	"github.com/safednn/safednn/cudnn"
	"github.com/safednn/safednn/internal/errs"
	"github.com/safednn/safednn/internal/layer"
	"github.com/safednn/safednn/internal/op"
	"github.com/safednn/safednn/nn"
	"github.com/safednn/safednn/tensor"
)

// Scaling is the settings of [LossScaling]. A field that is zero has PyTorch's default.
type Scaling struct {
	Initial  float64 // the first scale: 65536
	Growth   float64 // its factor after Interval steps in a row with no overflow: 2
	Backoff  float64 // its factor after an overflow: 0.5
	Interval int     // 2000
}

// leastScale is the least normal float32. Gradients that are not finite even there are an error, as no scale will help.
const leastScale = 0x1p-126

func (s *Scaling) check() error {
	switch {
	case s == nil:
	case !(s.Initial >= leastScale && s.Initial <= math.MaxFloat32):
		return errs.New(errs.ErrArgument, "the loss's first scale is %g: it must be a positive float32", s.Initial)
	case !(s.Growth >= 1 && s.Growth <= 1<<64 && s.Backoff > 0 && s.Backoff < 1):
		return errs.New(errs.ErrArgument, "the scale's growth is %g and its backoff %g: the first must be from 1 to 2^64, and the second between 0 and 1", s.Growth, s.Backoff)
	case s.Interval < 0:
		return errs.New(errs.ErrArgument, "the scale's interval is %d steps: it must be at least 1", s.Interval)
	}
	return nil
}

// scaler is the state of loss scaling, on the device.
type scaler struct {
	Scaling
	scale  *tensor.Tensor // float32
	streak *tensor.Tensor // int64: the steps since the scale last changed
	used   bool           // whether the caller has ever asked for the scale
}

func newScaler(b *layer.Builder, s *Scaling) *scaler {
	if s == nil {
		return nil
	}
	return &scaler{Scaling: *s, scale: b.Full(scalar(op.Float32), s.Initial), streak: b.Full(scalar(op.Int64), 0)}
}

func (s *scaler) free() {
	if s != nil {
		s.scale.Free()
		s.streak.Free()
	}
}

// LossScale returns the scale of the loss, a float32 tensor with no axes that each step updates in place.
// Give it to nn.GradientScale, or read it. Without [LossScaling] it is nil, which that option takes for no scale.
func (o *Optimizer) LossScale() *tensor.Tensor {
	if o == nil || o.scaler == nil {
		return nil
	}
	o.mu.Lock()
	defer o.mu.Unlock()
	o.scaler.used = true
	return o.scaler.scale
}

// ScaleLoss returns the loss times its scale, in float32 for a half type, to start a tape's backward pass from.
// Without [LossScaling] it returns the loss.
func (o *Optimizer) ScaleLoss(q cudnn.Queue, loss *tensor.Tensor) *tensor.Tensor {
	scale := o.LossScale()
	switch {
	case scale == nil:
		return loss
	case loss.DType() == op.Float64:
		scale = tensor.Cast(q, scale, op.Float64)
		defer scale.Free()
	case loss.DType() == op.Float16 || loss.DType() == op.BFloat16:
		loss = tensor.Cast(q, loss, op.Float32)
		defer loss.Free()
	}
	return nn.Mul(q, loss, scale)
}

// scaledUpdate gives the verdict of an overflow before the guard is asked, which then reports nothing.
func (o *Optimizer) scaledUpdate(q cudnn.Queue, list []*param) (err error) {
	sc, s := q.Scope(), o.scaler
	defer func() { err = cmp.Or(err, sc.Close()) }()
	constant := func(v float64) *tensor.Tensor { return tensor.Full(sc, op.Float64, v) }

	squares := constant(0)
	if err := o.addSquares(sc, o.title, list, squares); err != nil {
		return err
	}
	scale := tensor.Cast(sc, s.scale, op.Float64)
	lowered, raised := nn.Scale(sc, scale, s.Backoff), nn.Scale(sc, scale, s.Growth)
	finite := nn.LessOrEqual(sc, squares, constant(math.MaxFloat64))
	overflowed := nn.And(sc, nn.Not(sc, finite), nn.GreaterOrEqual(sc, lowered, constant(leastScale)))
	if err := tensor.Copy(sc, o.verdict, overflowed); err != nil {
		return err
	}
	if err := o.update(sc, list); err != nil {
		return err
	}

	// A step that the guard stopped for another reason does not count.
	stepped := nn.Not(sc, tensor.Cast(sc, o.verdict, op.Bool))
	streak := nn.Add(sc, tensor.Cast(sc, s.streak, op.Float64), tensor.Cast(sc, stepped, op.Float64))
	due := nn.And(sc, stepped, nn.GreaterOrEqual(sc, streak, constant(float64(s.Interval))))
	grows := nn.And(sc, due, nn.LessOrEqual(sc, raised, constant(math.MaxFloat32)))
	scale = nn.Where(sc, overflowed, lowered, nn.Where(sc, grows, raised, scale))
	streak = nn.Where(sc, nn.Or(sc, overflowed, due), constant(0), streak)
	return cmp.Or(tensor.Copy(sc, s.scale, scale), tensor.Copy(sc, s.streak, streak))
}

// unscaleSquares takes the scale out of a float64 sum of the squares of gradients.
func (s *scaler) unscaleSquares(q cudnn.Queue, sum *tensor.Tensor) error {
	scale := tensor.Cast(q, s.scale, op.Float64)
	defer scale.Free()
	return cmp.Or(nn.ArithmeticTo(q, sum, nn.Over, sum, scale), nn.ArithmeticTo(q, sum, nn.Over, sum, scale))
}
