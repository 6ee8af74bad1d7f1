package op

import (
	"reflect"
	"slices"
)

// Case returns the JSON that replays a convolution or a batch norm with the named plan.
// It returns "" for other kinds, and for a call with no input or no weight.
func (o *Op) Case(plan string) string {
	if !o.Kind.IsConv() && o.Kind != BatchNorm || o.Has(Check) {
		return ""
	}
	seen, ok := o.asCallerSees()
	if !ok {
		return ""
	}
	has := func(s Slot) bool { return seen.Operands[s].Present() }
	x, w := seen.either(X, DX), seen.either(W, DW)
	if !x.Present() || o.Kind.IsConv() && !w.Present() {
		return ""
	}
	c := Case{
		Version: 1, DType: x.DType.String(), Layout: x.Layout().String(), Input: x.Dims(),
		Bias: has(Bias) || has(DBias), Residual: has(Residual), ReLU: o.Fn == ReLU, Backward: o.Pass() != "forward", Plan: plan,
	}
	if o.Kind == BatchNorm {
		c.Op, c.Training, c.Cumulative = CaseBatchNorm, o.Has(Training), o.Has(Cumulative)
		c.Eps, c.Momentum = new(o.Scalars[0]), new(o.Scalars[1])
		c.Residual = c.Residual || c.Backward && (has(Y) || has(Signs) || has(DResidual))
	} else {
		c.setConv(o, w)
	}
	c.setOperands(seen)
	return c.String()
}

// asCallerSees returns o with its operands in the slots of a [Case], unless one of them is not well formed.
func (o *Op) asCallerSees() (*Op, bool) {
	seen := &Op{Key: Key{Kind: o.Kind, Flags: o.Flags}}
	for s := range Slots {
		d, to := o.Operands[s], s
		if d.Rank < 0 || d.Rank > MaxRank || d.Present() && d.DType.Size() == 0 {
			return nil, false
		}
		if o.Kind.IsConv() {
			to = o.callerSlot(s)
		}
		if d.Present() {
			seen.Operands[to], seen.Ptr[to] = d, o.Ptr[s]
		}
	}
	if o.Kind == ConvWeight && !o.Has(Gradient) {
		seen.Set(AccumulateDW, o.Has(Accumulate))
	}
	return seen, true
}

func (k *Key) either(first, second Slot) *Desc {
	if k.Operands[first].Present() {
		return &k.Operands[first]
	}
	return &k.Operands[second]
}

func (c *Case) setConv(o *Op, w *Desc) {
	c.Op, c.Weight, c.Groups = CaseConv, w.Dims(), new(o.Groups)
	c.Stride, c.Padding, c.Dilation = o.Axes(o.Stride), o.Axes(o.Pad), o.Axes(o.Dilation)
	c.Deterministic, c.TF32 = o.Has(Deterministic), new(o.Has(TF32))
	if o.Has(Transposed) {
		c.Op = CaseConvTranspose
	}
	if o.PadEnd != o.Pad {
		c.PaddingEnd = o.Axes(o.PadEnd)
	}
	if extra := o.OutputPadding(); extra != [3]int{} {
		c.OutputPadding = o.Axes(extra)
	}
}

// setOperands records how the operands differ from those that the case implies.
func (c *Case) setOperands(o *Op) {
	c.Operands = map[string]Override{}
	accumulates := [Slots]Flag{DX: Accumulate, DW: AccumulateDW, DBias: AccumulateDB}
	for i, implied := range c.implied() {
		s, name := Slot(i), CaseNames[i]
		switch {
		case implied.DType == "":
		case o.Operands[s].Present():
			if v := o.override(s, implied); !reflect.ValueOf(v).IsZero() {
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
func (c *Case) CanOmit(s Slot) bool {
	switch s {
	case X, DY, Residual:
		return false
	case W:
		return c.Op == CaseBatchNorm
	case Y:
		return c.Op != CaseBatchNorm && c.Backward && !c.ReLU
	default:
		return true
	}
}

func (o *Op) override(s Slot, implied Override) (v Override) {
	d := &o.Operands[s]
	if s == Y || s == DX || s == DResidual {
		for _, in := range []Slot{X, Residual, DY} {
			if e := &o.Operands[in]; o.Ptr[s] != 0 && o.Ptr[s] == o.Ptr[in] && *d == *e && d.Len() > 0 {
				return Override{SameAs: CaseNames[in]}
			}
		}
	}
	if d.DType.String() != implied.DType {
		v.DType = d.DType.String()
	}
	if !slices.Equal(d.Dims(), implied.Shape) {
		v.Shape = d.Dims()
	}
	if d.Align < MaxAlign {
		v.Offset = int(d.Align) / d.DType.Size()
	}
	usual, other := ChannelsFirst, ChannelsLast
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
