package replay

import (
	"context"
	"fmt"
	"math"

	"github.com/safednn/safednn/cudnn"
	"github.com/safednn/safednn/internal/casefile"
	"github.com/safednn/safednn/internal/op"
	"github.com/safednn/safednn/tensor"
)

// Reference computes in float64, on q, the results of a valid call that took in and gave got. The derivative of a ReLU
// follows got's output, as a rounding there could otherwise switch a whole term on or off.
func (c *Call) Reference(ctx context.Context, q cudnn.Queue, in, got *Values) (*Values, error) {
	sc := q.Scope()
	defer sc.Close() //nolint:errcheck // its errors are returned below
	plain := *c.Case
	plain.DType, plain.Layout, plain.Operands = op.Float64.String(), op.ChannelsFirst.String(), nil
	c.widenEpilogue(&plain)
	exact, err := New(sc, &plain, in)
	if err != nil {
		return nil, err
	}
	if c.ReLU && c.Backward {
		exact.mask = tensor.FromSlice(sc, got[op.Y], c.Tensors[op.Y].Shape()...)
	}
	if err := exact.Run(); err != nil {
		return nil, err
	}
	return exact.Fetch(ctx, exact.Writes)
}

// Difference is the value of one result that is furthest from the reference.
type Difference struct {
	Name               string
	Position           int // in logical order
	Got, Want, Allowed float64
}

// OK reports whether rounding explains the difference.
func (d Difference) OK() bool { return d.Within(1) }

// Within reports whether the difference is at most some times what is allowed.
func (d Difference) Within(times float64) bool { return Gap(d.Got, d.Want) <= times*d.Allowed }

func (d Difference) String() string {
	if d.OK() {
		return fmt.Sprintf("%s agrees: off by at most %.2g, within %.2g", d.Name, Gap(d.Got, d.Want), d.Allowed)
	}
	return fmt.Sprintf("%s is wrong: value %d is %g, and should be %g within %.2g", d.Name, d.Position, d.Got, d.Want, d.Allowed)
}

// Gap is how far apart two values are: 0 for two NaNs, and infinite for one.
func Gap(a, b float64) float64 {
	switch {
	case a == b || math.IsNaN(a) && math.IsNaN(b):
		return 0
	case math.IsNaN(a - b):
		return math.Inf(1)
	}
	return math.Abs(a - b)
}

// Compare returns a difference for each result that is not empty.
func (c *Call) Compare(in, got, want *Values) (all []Difference) {
	for s := range op.Slots {
		if len(want[s]) == 0 {
			continue
		}
		worst, scale := 0, c.sumSize(s, in, want)
		for i, w := range want[s] {
			if Gap(got[s][i], w) > Gap(got[s][worst], want[s][worst]) {
				worst = i
			}
			if math.Abs(w) > scale && !math.IsInf(w, 0) {
				scale = math.Abs(w)
			}
		}
		all = append(all, Difference{casefile.Names[s], worst, got[s][worst], want[s][worst], scale * c.tolerance(s)})
	}
	return all
}

// tolerance is a share of a result's size: four roundings, and in the wide types room for Winograd and FFT engines.
func (c *Call) tolerance(s op.Slot) float64 {
	switch dtype := c.Tensors[s].DType(); {
	case dtype == op.Float32 && c.Op != casefile.BatchNorm && (c.TF32 == nil || *c.TF32):
		return 4 * op.Roundoff(op.Float16) // TF32 has its digits
	case dtype == op.Float32:
		return 1e-4
	case dtype == op.Float64:
		return 1e-11
	default:
		return 4 * op.Roundoff(dtype)
	}
}

// sumSize is the typical size of the sums behind a result. Rounding errors follow it even where the terms cancel.
func (c *Call) sumSize(s op.Slot, in, want *Values) float64 {
	x, w, dy := c.Tensors[op.X], c.Tensors[op.W], c.Tensors[op.DY]
	terms := func(t *tensor.Tensor, channels int) float64 { return math.Sqrt(float64(t.Len() / max(channels, 1))) }
	switch norm := c.Op == casefile.BatchNorm; {
	case s == op.DBias, s == op.DW && norm:
		return rms(in[op.DY]) * terms(dy, dy.Dim(1))
	case s == op.DX && norm:
		return rms(in[op.DY]) * rms(in[op.W]) * rms(want[op.InvStd])
	case s == op.Y && norm:
		return rms(in[op.W])
	case s == op.Mean, s == op.RunningMean:
		return rms(in[op.X])
	case s == op.Y, s == op.Own:
		return rms(in[op.X]) * rms(in[op.W]) * terms(w, c.Tensors[op.Y].Dim(1))
	case s == op.DX:
		return rms(in[op.DY]) * rms(in[op.W]) * terms(w, x.Dim(1))
	case s == op.DW:
		return rms(in[op.DY]) * rms(in[op.X]) * min(terms(dy, dy.Dim(1)), terms(x, x.Dim(1)))
	}
	return 0
}

// rms returns the root mean square of the finite values, or 1 if there are none.
func rms(values []float64) float64 {
	var squares, count float64
	for _, v := range values {
		if math.Abs(v) <= math.MaxFloat64 {
			squares, count = squares+v*v, count+1
		}
	}
	if count == 0 {
		return 1
	}
	return math.Sqrt(squares / count)
}
