package op

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/safednn/safednn/internal/errs"
)

// MaxGeometry bounds a stride, a dilation, a padding and the span of a dilated kernel, so that no size overflows.
const MaxGeometry = 1 << 30

// Geometry is a convolution's settings as its caller gives them. A list is empty for the default,
// or has one value for all spatial axes, or one for each.
type Geometry struct {
	Stride, Padding, PaddingEnd, Dilation, OutputPadding []int
	Groups                                               int // 0 means 1
	Same                                                 bool
}

// SetGeometry fills in the window and the groups of a convolution whose W is set, and puts the output padding,
// which only reports need, in S0 to S2. It takes any values, so that the report of a refused call shows them.
func (o *Op) SetGeometry(g *Geometry) {
	w := &o.Operands[W]
	n := o.spatialRank()
	o.Window, o.Groups = Unit, cmp.Or(g.Groups, 1)
	for axis := range n {
		i := 3 - n + axis
		o.Kernel[i] = w.Shape[2+axis]
		o.Stride[i], o.Dilation[i] = valueAt(g.Stride, axis, 1), valueAt(g.Dilation, axis, 1)
		o.Pad[i] = valueAt(g.Padding, axis, 0)
		o.PadEnd[i] = valueAt(g.PaddingEnd, axis, o.Pad[i])
		o.Scalars[i] = float64(valueAt(g.OutputPadding, axis, 0))
		if g.Same {
			total := o.span(i) - 1
			o.Pad[i], o.PadEnd[i] = total/2, total-total/2
		}
	}
}

// OutputPadding returns what [Op.SetGeometry] noted, in the form of a [Window] field.
func (o *Op) OutputPadding() [3]int {
	return [3]int{int(o.Scalars[0]), int(o.Scalars[1]), int(o.Scalars[2])}
}

func valueAt(list []int, axis, otherwise int) int {
	if len(list) == 0 {
		return otherwise
	}
	return list[min(axis, len(list)-1)]
}

func (k *Key) spatialRank() int { return min(max(k.Operands[W].Rank-2, 1), 3) }

// span returns how many positions the dilated kernel covers on an axis of the window.
func (w *Window) span(i int) int { return w.Dilation[i]*(w.Kernel[i]-1) + 1 }

// axisName names an axis of the window by its place in the operands.
func (k *Key) axisName(i int) string {
	name := [...]string{"depth", "height", "width"}[i]
	if k.spatialRank() == 1 {
		name = "length"
	}
	return fmt.Sprintf("axis %d (%s)", i+k.spatialRank()-1, name)
}

// CheckGeometry checks the weight's shape and the settings that were given to [Op.SetGeometry].
func (o *Op) CheckGeometry(g *Geometry) *errs.Error {
	w := &o.Operands[W]
	switch {
	case w.Rank < 3 || w.Rank > 5:
		return errs.New(errs.ErrShape, "weight %v has %d axes: it needs 3 to 5, as %s", w.Dims(), w.Rank, o.weightOrder())
	case w.Len() == 0:
		return errs.New(errs.ErrShape, "weight %v has an empty axis: the channels and the kernel sizes must be at least 1", w.Dims())
	case o.Groups < 0:
		return errs.New(errs.ErrArgument, "groups is %d: it must be at least 1", o.Groups)
	case w.Shape[0]%o.Groups != 0:
		return errs.New(errs.ErrShape, "weight %v is %s, and %d groups do not divide its first size, %d: choose groups that do",
			w.Dims(), o.weightOrder(), o.Groups, w.Shape[0])
	}
	if e := o.checkLists(g); e != nil {
		return e
	}
	for axis := range w.Rank - 2 {
		if e := o.checkAxis(g, axis); e != nil {
			return e
		}
	}
	return nil
}

func (k *Key) weightOrder() string {
	if k.Has(Transposed) {
		return "[in, out/groups, kernel...]"
	}
	return "[out, in/groups, kernel...]"
}

func (k *Key) checkLists(g *Geometry) *errs.Error {
	names := [...]string{"stride", "padding", "padding end", "dilation", "output padding"}
	for i, list := range [...][]int{g.Stride, g.Padding, g.PaddingEnd, g.Dilation, g.OutputPadding} {
		if n := k.spatialRank(); len(list) > 1 && len(list) != n {
			return errs.New(errs.ErrArgument, "%s has %d values, but weight %v has %d spatial axes: give one value, or one for each",
				names[i], len(list), k.Operands[W].Dims(), n)
		}
	}
	switch {
	case g.Same && len(g.Padding)+len(g.PaddingEnd) > 0:
		return errs.New(errs.ErrArgument, "both Same and a padding are set: drop one")
	case g.Same && k.Has(Transposed):
		return errs.New(errs.ErrArgument, "a transposed convolution has no Same padding: give the padding in numbers")
	case !k.Has(Transposed) && slices.ContainsFunc(g.OutputPadding, func(p int) bool { return p != 0 }):
		return errs.New(errs.ErrArgument, "output padding is %v, but only a transposed convolution takes any: drop it", slices.Clone(g.OutputPadding))
	}
	return nil
}

func (k *Key) checkAxis(g *Geometry, axis int) *errs.Error {
	i := 3 - k.spatialRank() + axis
	outside := func(name string, value, least, most int, fix string) *errs.Error {
		return errs.New(errs.ErrArgument, "%s is %d on %s: it must be from %d to %d%s", name, value, k.axisName(i), least, most, fix)
	}
	stride, dilation, pad, end := k.Stride[i], k.Dilation[i], k.Pad[i], k.PadEnd[i]
	extra, mostExtra := valueAt(g.OutputPadding, axis, 0), max(stride, dilation)-1
	switch {
	case stride < 1 || stride > MaxGeometry:
		return outside("stride", stride, 1, MaxGeometry, "")
	case dilation < 1 || dilation > MaxGeometry:
		return outside("dilation", dilation, 1, MaxGeometry, "")
	case k.Kernel[i]-1 > (MaxGeometry-1)/dilation:
		return errs.New(errs.ErrArgument, "a kernel of %d with dilation %d on %s spans more than the limit of %d: lower one of them",
			k.Kernel[i], dilation, k.axisName(i), MaxGeometry)
	case g.Same && stride != 1:
		return errs.New(errs.ErrArgument, "stride is %d on %s, and Same needs 1: give the padding in numbers, such as %d",
			stride, k.axisName(i), pad)
	case pad < 0 || pad > MaxGeometry:
		return outside("padding", pad, 0, MaxGeometry, "")
	case k.Has(Transposed) && end < 0 && end >= -mostExtra && extra == 0:
		return outside("padding end", end, 0, MaxGeometry, fmt.Sprintf("; to lengthen the output, use padding end 0 and output padding %d", -end))
	case end < 0 || end > MaxGeometry:
		return outside("padding end", end, 0, MaxGeometry, "")
	case extra < 0 || extra > mostExtra:
		return outside("output padding", extra, 0, mostExtra, fmt.Sprintf(", to stay below stride %d or dilation %d", stride, dilation))
	}
	return nil
}
