package casefile

import (
	"reflect"
	"slices"

	"github.com/safednn/safednn/internal/op"
)

// Of returns the JSON that replays a convolution or a batch norm with the named plan.
// It returns "" for other kinds, and for a call with no input or no weight.
func Of(o *op.Op, plan string) string {
	if !o.Kind.IsConv() && o.Kind != op.BatchNorm || o.Has(op.Check) {
		return ""
	}
	if o.FinishesNorm() {
		o = &op.Op{Key: o.AfterNorm(), Args: o.Args}
	}
	seen, ok := asCallerSees(o)
	if !ok {
		return ""
	}
	has := func(s op.Slot) bool { return seen.Operands[s].Present() }
	x, w := either(&seen.Key, op.X, op.DX), either(&seen.Key, op.W, op.DW)
	if !x.Present() || o.Kind.IsConv() && !w.Present() {
		return ""
	}
	c := Case{
		Version: 1, DType: x.DType.String(), Layout: x.Layout().String(), Input: x.Dims(),
		Bias: has(op.Bias) || has(op.DBias), Residual: has(op.Residual), ReLU: o.Fn == op.ReLU, Backward: o.Pass() != "forward", Plan: plan,
	}
	if o.Kind == op.BatchNorm {
		c.Op, c.Training, c.Cumulative = BatchNorm, o.Has(op.Training), o.Has(op.Cumulative)
		c.Eps, c.Momentum = new(o.Scalars[0]), new(o.Scalars[1])
		c.Residual = c.Residual || c.Backward && (has(op.Y) || has(op.Signs) || has(op.DResidual))
	} else {
		c.setConv(o, w)
	}
	c.Epilogue = stepsOf(o.Epilogue)
	c.setOperands(seen)
	return c.String()
}

// asCallerSees returns o with its operands in the slots of a [Case], unless one of them is not well formed.
func asCallerSees(o *op.Op) (*op.Op, bool) {
	seen := &op.Op{Key: op.Key{Kind: o.Kind, Flags: o.Flags}}
	for s := range op.Slots {
		d, to := o.Operands[s], s
		if d.Rank < 0 || d.Rank > op.MaxRank || d.Present() && d.DType.Size() == 0 {
			return nil, false
		}
		if o.Kind.IsConv() {
			to = o.CallerSlot(s)
		}
		if d.Present() {
			seen.Operands[to], seen.Ptr[to] = d, o.Ptr[s]
		}
	}
	if o.Kind == op.ConvWeight && !o.Has(op.Gradient) {
		seen.Set(op.AccumulateDW, o.Has(op.Accumulate))
	}
	return seen, true
}

func either(k *op.Key, first, second op.Slot) *op.Desc {
	if k.Operands[first].Present() {
		return &k.Operands[first]
	}
	return &k.Operands[second]
}

func (c *Case) setConv(o *op.Op, w *op.Desc) {
	c.Op, c.Weight, c.Groups = Conv, w.Dims(), new(o.Groups)
	c.Stride, c.Padding, c.Dilation = o.Axes(o.Stride), o.Axes(o.Pad), o.Axes(o.Dilation)
	c.Deterministic, c.TF32 = o.Has(op.Deterministic), new(o.Has(op.TF32))
	if o.Has(op.Transposed) {
		c.Op = ConvTranspose
	}
	for _, s := range []op.Slot{op.Scale, op.Shift} {
		if o.Operands[s].Present() {
			c.Prologue = append(c.Prologue, Names[s])
		}
	}
	if o.Has(op.Rectified) {
		c.Prologue = append(c.Prologue, Rectify)
	}
	c.KeepOwn = o.Operands[op.Own].Present()
	if o.PadEnd != o.Pad {
		c.PaddingEnd = o.Axes(o.PadEnd)
	}
	if extra := o.OutputPadding(); extra != [3]int{} {
		c.OutputPadding = o.Axes(extra)
	}
}

// setOperands records how the operands differ from those that the case implies.
func (c *Case) setOperands(o *op.Op) {
	c.Operands = map[string]Override{}
	accumulates := [op.Slots]op.Flag{op.DX: op.Accumulate, op.DW: op.AccumulateDW, op.DBias: op.AccumulateDB}
	for i, implied := range c.implied() {
		s, name := op.Slot(i), Names[i]
		switch {
		case implied.DType == "":
		case o.Operands[s].Present():
			if v := override(o, s, implied); !reflect.ValueOf(v).IsZero() {
				c.Operands[name] = v
			}
			if o.Has(accumulates[s]) {
				c.Accumulate = append(c.Accumulate, name)
			}
		case c.CanOmit(s):
			c.Omit = append(c.Omit, name)
		}
	}
}

// CanOmit reports whether a case can be without an operand. Without y, a convolution runs only its backward pass.
func (c *Case) CanOmit(s op.Slot) bool {
	switch s {
	case op.X, op.DY, op.Residual:
		return false
	case op.W:
		return c.Op == BatchNorm
	case op.Y:
		return c.Op != BatchNorm && c.Backward && !c.ReLU
	default:
		return s < op.Scale
	}
}

func override(o *op.Op, s op.Slot, implied Override) (v Override) {
	d := &o.Operands[s]
	if s == op.Y || s == op.DX || s == op.DResidual || s == op.Own {
		for _, in := range []op.Slot{op.X, op.Residual, op.DY} {
			if e := &o.Operands[in]; o.Ptr[s] != 0 && o.Ptr[s] == o.Ptr[in] && *d == *e && d.Len() > 0 {
				return Override{SameAs: Names[in]}
			}
		}
	}
	if d.DType.String() != implied.DType {
		v.DType = d.DType.String()
	}
	if !slices.Equal(d.Dims(), implied.Shape) {
		v.Shape = d.Dims()
	}
	if d.Align < op.MaxAlign {
		v.Offset = int(d.Align) / d.DType.Size()
	}
	usual, other := op.ChannelsFirst, op.ChannelsLast
	if implied.Layout == other.String() {
		usual, other = other, usual
	}
	switch d.Strides {
	case d.Like(d.DType, usual).Strides:
	case d.Like(d.DType, other).Strides:
		v.Layout = other.String()
	default:
		v.Strides = slices.Clone(d.Strides[:d.Rank])
	}
	return v
}
