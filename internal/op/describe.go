package op

import (
	"cmp"
	"fmt"
	"math"
	"slices"

	"github.com/safednn/safednn/internal/errs"
)

var roles = [Slots]string{
	X: "input", W: "weight", Y: "output", Bias: "bias", Residual: "residual",
	DX: "dx", DW: "dweight", DY: "dy", DBias: "dbias", DResidual: "dresidual",
	RunningMean: "running mean", RunningVar: "running variance", Mean: "saved mean", InvStd: "saved invstd",
	Index: "indices", State: "state", Signs: "saved signs", Sums: "sums", Factor: "factor of the sums",
	Term: "norm's second input", Finished: "norm's result", FinishedSigns: "signs of the norm's result",
	Scale: "input's scale", Shift: "input's shift", Own: "output before the epilogue",
}

// Role returns what the caller knows an operand as.
func (k *Key) Role(s Slot) string {
	if s >= Extra {
		return "fused input"
	}
	switch k.Kind {
	case ConvForward, ConvData, ConvWeight:
		return roles[k.CallerSlot(s)]
	case Map, Reduce:
		if i := slices.Index(InputSlots[:], s); i >= 0 {
			return k.inputRole(i)
		}
	case MatMul:
		if s == B {
			return "second input"
		}
	case TopK:
		if s == Index {
			return "positions"
		}
	case Suppress:
		return suppressRoles[s]
	case Excite, Expand, FeedForward:
		return cmp.Or(secondRoles[s], roles[s])
	case CrossEntropy:
		if s == Index {
			return "labels"
		}
	default:
	}
	return roles[s]
}

// CallerSlot maps a slot of one convolution pass to the slot that the operand has in the caller's eyes.
func (k *Key) CallerSlot(s Slot) Slot {
	if k.Has(Gradient) || s > Y {
		return s
	}
	if k.Has(Transposed) {
		s = X + Y - s
	}
	switch pass := k.Pass(); {
	case pass != "forward" && s == Y:
		return DY
	case pass == "data gradient" && s == X:
		return DX
	case pass == "weight gradient" && s == W:
		return DW
	}
	return s
}

// Pass names the pass of a convolution or a batch norm, as the caller sees it.
func (k *Key) Pass() string {
	switch {
	case k.Has(Gradient):
		return "backward"
	case k.Kind == ConvWeight:
		return "weight gradient"
	case k.Kind.IsConv() && (k.Kind == ConvData) != k.Has(Transposed):
		return "data gradient"
	}
	return "forward"
}

// Axes returns the entries of a [Window] field that the convolution's spatial axes use.
func (k *Key) Axes(field [3]int) []int {
	n := min(max(k.Operands[W].Rank-2, 1), 3)
	return append([]int{}, field[3-n:]...)
}

// Summary describes the key in one line.
func (k *Key) Summary() string {
	x, w := &k.Operands[X], &k.Operands[W]
	if !k.Kind.IsConv() {
		return fmt.Sprintf("batch norm %s, %v %v %v", k.Pass(), x.DType, x.Layout(), x.Dims())
	}
	return fmt.Sprintf("convolution %s, %v %v %v, weight %v, stride %v",
		k.Pass(), x.DType, x.Layout(), x.Dims(), w.Dims(), k.Axes(k.Stride))
}

// String names the call and its line: conv2d "stem" (model.go:41).
func (o *Origin) String() string {
	return errs.Operation{Op: o.Title, Name: o.Name, Site: o.Site.String()}.String()
}

// Describe fills in e's operator, name, call site, parameters and case. device says where each operand is.
func (o *Op) Describe(e *errs.Error, device func(Slot) string) {
	e.Op, e.Name, e.Site = o.Title, o.Name, o.Site.String()
	if len(o.Fused) > 1 {
		e.Fused = make([]string, len(o.Fused))
		for i := range o.Fused {
			e.Fused[i] = o.Fused[i].String()
		}
	}
	var operands []errs.Operand
	for s := range Slots {
		if d := &o.Operands[s]; d.Present() {
			operands = append(operands, errs.Operand{
				Name: o.Role(s), DType: d.DType.String(), Shape: d.Dims(),
				Strides: append([]int{}, d.Strides[:d.Rank]...), Device: device(s), Address: o.Ptr[s],
			})
		}
	}
	dtype := ""
	if len(operands) > 0 {
		dtype = operands[0].DType
	}
	switch {
	case o.Kind.IsConv():
		e.Convolution = &errs.ConvolutionParams{
			Pass: o.Pass(), Transposed: o.Has(Transposed), DType: dtype,
			Padding: o.Axes(o.Pad), PaddingEnd: o.Axes(o.PadEnd), Stride: o.Axes(o.Stride), Dilation: o.Axes(o.Dilation),
			OutputPadding: o.Axes(o.OutputPadding()), Groups: o.Groups, ReLU: o.Fn == ReLU, Accumulate: o.Has(Accumulate),
			Deterministic: o.Has(Deterministic), TF32: o.Has(TF32), Operands: operands,
		}
	case o.Kind == BatchNorm:
		e.BatchNorm = &errs.BatchNormParams{
			Pass: o.Pass(), DType: dtype, Training: o.Has(Training),
			Eps: o.Scalars[0], Momentum: o.Scalars[1], ReLU: o.Fn == ReLU, Operands: operands,
		}
	default:
		e.Params = errs.Table(operands)
	}
}

// Refusal turns a report of bad data from an operation of the given kind into an error.
func Refusal(kind Kind, bad BadData) *errs.Error {
	switch kind {
	case Scan:
		return errs.New(errs.ErrWrongResult, "its output is the first with a value that is not finite: %v at position %d",
			math.Float64frombits(uint64(bad.Value)), bad.Position)
	case GuardSGD, GuardAdam:
		return guardRefusal(bad)
	case BatchNorm:
		return statisticsRefusal(bad)
	case Gather:
		return errs.New(errs.ErrArgument, "index %d at position %d is outside an axis of size %d, which takes %d to %d; any optimizer step queued since changed nothing",
			bad.Value, bad.Position, bad.Limit, -bad.Limit, bad.Limit-1)
	case CrossEntropy:
		return errs.New(errs.ErrArgument, "label %d at position %d is outside the %d classes, 0 to %d; the optimizer steps queued since changed nothing",
			bad.Value, bad.Position, bad.Limit, bad.Limit-1)
	default:
		return errs.New(errs.ErrArgument, "index %d at position %d is outside the %d rows, 0 to %d; any optimizer step queued since changed nothing",
			bad.Value, bad.Position, bad.Limit, bad.Limit-1)
	}
}
