package op

import (
	"cmp"
	"fmt"
	"math"

	"github.com/safednn/safednn/internal/errs"
)

// PyTorch's defaults for a batch norm.
const (
	DefaultEps      = 1e-5
	DefaultMomentum = 0.1
)

var (
	normActivations = [...]Slot{Y, Residual, DY, DX, DResidual}
	normVectors     = [...]Slot{W, Bias, RunningMean, RunningVar, DW, DBias, Mean, InvStd}
)

// CheckNormScalars checks a batch norm's epsilon and momentum.
func CheckNormScalars(eps, momentum float64) *errs.Error {
	switch {
	case !(eps >= 0 && eps <= math.MaxFloat32):
		return errs.New(errs.ErrArgument, "eps is %g: it must be finite and not negative, such as %g", eps, DefaultEps)
	case !(momentum >= 0 && momentum <= 1):
		return errs.New(errs.ErrArgument, "momentum is %g: it is the new batch's share, from 0 to 1, such as %g", momentum, DefaultMomentum)
	}
	return nil
}

// CheckBatchNorm validates either pass of a batch norm, whose outputs need not be bound yet. The order of the checks
// is dtypes, the settings and which operands are present, the input's shape, the other shapes, and strides.
func (o *Op) CheckBatchNorm() *errs.Error {
	if e := cmp.Or(o.checkNormDTypes(), CheckNormScalars(o.Scalars[0], o.Scalars[1]), o.checkNormStatistics()); e != nil {
		return e
	}
	if e := o.checkNormShapes(); e != nil {
		return e
	}
	return o.checkDense()
}

func (k *Key) checkNormDTypes() *errs.Error {
	if e := k.checkFloat(X); e != nil {
		return e
	}
	x := &k.Operands[X]
	for _, s := range normActivations {
		if d := &k.Operands[s]; d.Present() && d.DType != x.DType {
			return k.mixedDTypes(s, X)
		}
	}
	for _, s := range normVectors {
		switch d := &k.Operands[s]; {
		case !d.Present(), d.DType == Accumulator(x.DType):
		case s == Mean || s == InvStd:
			return errs.New(errs.ErrDType, "%s %v is %v: for a %v input make it %v", k.Role(s), d.Dims(), d.DType, x.DType, Accumulator(x.DType))
		case d.DType != x.DType:
			return k.mixedDTypes(s, X)
		}
	}
	if d := &k.Operands[State]; d.Present() && d.DType != Int64 {
		return errs.New(errs.ErrDType, "the count of batches is %v: make it int64", d.DType)
	}
	return nil
}

func (k *Key) checkNormStatistics() *errs.Error {
	has := func(s Slot) bool { return k.Operands[s].Present() }
	switch {
	case !k.Has(Training) && (!has(RunningMean) || !has(RunningVar)):
		return errs.New(errs.ErrArgument, "inference needs RunningMean and RunningVar: pass both, or set Training to use the batch's statistics")
	case k.Has(Training) && k.Has(Gradient) && (!has(Mean) || !has(InvStd)):
		return errs.New(errs.ErrArgument, "the backward pass of training needs Mean and InvStd: pass the two that the forward pass wrote")
	case has(RunningMean) != has(RunningVar):
		return errs.New(errs.ErrArgument, "only one of RunningMean and RunningVar is set: pass both, or neither")
	case has(Mean) != has(InvStd):
		return errs.New(errs.ErrArgument, "only one of Mean and InvStd is set: pass both, or neither")
	case k.Has(Cumulative) && has(RunningMean) && !has(State):
		return errs.New(errs.ErrArgument, "a cumulative average needs NumBatchesTracked: pass one int64 that starts at 0")
	}
	return nil
}

func (k *Key) checkNormShapes() *errs.Error {
	x := &k.Operands[X]
	if x.Rank < 2 || x.Rank > 5 {
		return errs.New(errs.ErrShape, "input %v has %d axes: it needs 2 to 5, from N,C to N,C,D,H,W", x.Dims(), x.Rank)
	}
	channels, first := Dense(x.DType, ChannelsFirst, x.Shape[1]), true
	for _, s := range normVectors {
		d := &k.Operands[s]
		if first && d.Rank == 1 && d.Shape[0] != x.Shape[1] {
			return WrongChannels(x, fmt.Sprintf("%s %v", k.Role(s), d.Dims()), d.Shape[0])
		}
		if e := k.checkShape(s, &channels, "one value for each channel"); e != nil {
			return e
		}
		first = first && !d.Present()
	}
	for _, s := range normActivations {
		if e := k.checkShape(s, x, "the input's shape"); e != nil {
			return e
		}
	}
	if d := &k.Operands[Signs]; d.Present() && 8*d.Bytes() != x.Len() {
		return errs.New(errs.ErrShape, "the saved signs are for another input than %v: pass the saved value as TrainAdd returned it", x.Dims())
	}
	if d := &k.Operands[State]; d.Present() && d.Len() != 1 {
		return errs.New(errs.ErrShape, "the count of batches is %v: it must have one element", d.Dims())
	}
	if k.Has(Training) && x.Len() > 0 && x.Len() == x.Shape[1] {
		return errs.New(errs.ErrShape, "input %v has 1 value per channel, and a variance needs 2: use a larger batch (drop a last batch of 1), or the running statistics", x.Dims())
	}
	return nil
}

// CanSaveSigns reports whether a forward pass with a residual can write Signs, given a Y that is like X.
// Each byte must come from one aligned vector.
func (k *Key) CanSaveSigns() bool {
	return k.Fn == ReLU && k.Operands[X].HasHalfVectors() && k.Operands[Residual].HasHalfVectors()
}

// WrongChannels is the error for an input to a batch norm that does not have the channels that who wants.
func WrongChannels(x *Desc, who string, want int) *errs.Error {
	fix := cmp.Or(channelsLastHint(x, want), fmt.Sprintf("pass an input with %d channels, or make the layer for %d", want, x.Shape[1]))
	return errs.New(errs.ErrShape, "input %v has %d channels, %s wants %d: %s", x.Dims(), x.Shape[1], who, want, fix)
}
