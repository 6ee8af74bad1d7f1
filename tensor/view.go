package tensor

import (
	"slices"

	"github.com/safednn/safednn/internal/errs"
	"github.com/safednn/safednn/internal/op"
)

// view returns the view of t that f describes. A nil or failed t is returned as it is.
func (t *Tensor) view(title string, f func(d *op.Desc) (op.Desc, int, *errs.Error)) *Tensor {
	if !t.desc().Present() {
		return t
	}
	d, offset, e := f(t.desc())
	if e != nil {
		return (*Tensor)(t.core().Refuse(title, e))
	}
	return (*Tensor)(t.core().View(d, offset))
}

// Permute returns a view whose axis i is t's axis axes[i]. Permute(0, 3, 1, 2) makes N,H,W,C pixels
// a channels-last N,C,H,W input.
func (t *Tensor) Permute(axes ...int) *Tensor {
	return t.view("permute", func(d *op.Desc) (op.Desc, int, *errs.Error) {
		p, seen := *d, 0
		for i, axis := range axes[:min(len(axes), d.Rank)] {
			axis, e := d.Axis(axis)
			if e != nil {
				return p, 0, e
			}
			p.Shape[i], p.Strides[i], seen = d.Shape[axis], d.Strides[axis], seen|1<<axis
		}
		if len(axes) != d.Rank || seen != 1<<d.Rank-1 {
			return p, 0, errs.New(errs.ErrArgument, "axes %v do not name each of the %d axes of %v once", slices.Clone(axes), d.Rank, d.Dims())
		}
		return p, 0, nil
	})
}

// Slice returns a view of the positions start to end-1 of an axis.
func (t *Tensor) Slice(axis, start, end int) *Tensor {
	return t.view("slice", func(d *op.Desc) (op.Desc, int, *errs.Error) {
		axis, e := d.Axis(axis)
		if e == nil && (start < 0 || end < start || end > d.Shape[axis]) {
			e = errs.New(errs.ErrShape, "[%d:%d] is not within axis %d of %v, which has size %d", start, end, axis, d.Dims(), d.Shape[axis])
		}
		part, offset := d.Narrow(axis, start, end-start)
		return part, offset, e
	})
}

// Reshape returns a view with the same elements in the same logical order. One size may be -1, for what is left.
// It never copies: if the strides allow no such view, the error says to call [Contiguous].
func (t *Tensor) Reshape(shape ...int) *Tensor {
	return t.view("reshape", func(d *op.Desc) (op.Desc, int, *errs.Error) {
		sizes := slices.Clone(shape)
		rest := slices.Index(sizes, -1)
		if rest >= 0 {
			sizes[rest] = 1
		}
		r, e := op.NewDesc(d.DType, op.ChannelsFirst, sizes)
		if e != nil {
			return r, 0, e
		}
		if rest >= 0 && r.Len() > 0 {
			sizes[rest] = d.Len() / r.Len()
			r = op.Dense(d.DType, op.ChannelsFirst, sizes...)
		}
		if r.Len() != d.Len() {
			return r, 0, errs.New(errs.ErrShape, "%v has %d elements, which do not fill the shape %v", d.Dims(), d.Len(), slices.Clone(shape))
		}
		if !d.Is(op.ChannelsFirst) && !restride(&r, d) {
			e = errs.New(errs.ErrLayout, "%v with strides %v cannot be viewed as %v: copy it first with tensor.Contiguous(q, t, tensor.ChannelsFirst)",
				d.Dims(), t.Strides(), r.Dims())
		}
		return r, 0, e
	})
}

// restride gives r strides that walk d's elements in order. Each axis of r must lie within a run of d's axes that
// step evenly into each other.
func restride(r, d *op.Desc) bool {
	from, left, stride := d.Rank-1, 1, 1
	for axis := r.Rank - 1; axis >= 0; axis-- {
		for ; left%r.Shape[axis] != 0; from-- {
			switch {
			case d.Shape[from] == 1:
			case left == 1:
				left, stride = d.Shape[from], d.Strides[from]
			case d.Strides[from] == left*stride:
				left *= d.Shape[from]
			default:
				return false
			}
		}
		r.Strides[axis] = stride
		left, stride = left/r.Shape[axis], stride*r.Shape[axis]
	}
	return true
}

// Expand returns a read-only view that repeats t to a shape, by NumPy's rules of broadcasting.
func (t *Tensor) Expand(shape ...int) *Tensor {
	return t.view("expand", func(d *op.Desc) (op.Desc, int, *errs.Error) {
		to, e := op.NewDesc(d.DType, op.ChannelsFirst, shape)
		wide, ok := d.Broadcast(&to)
		if e == nil && !ok {
			e = errs.New(errs.ErrShape, "%v does not broadcast to %v: from the last axis on, each size must match or be 1", d.Dims(), to.Dims())
		}
		return wide, 0, e
	})
}

// Strided returns a view with any shape and strides, in elements, from t's first element on.
// t must be dense, and the view must lie within it.
func (t *Tensor) Strided(shape, strides []int) *Tensor {
	return t.view("strided", func(d *op.Desc) (op.Desc, int, *errs.Error) {
		v, e := op.NewDesc(d.DType, op.ChannelsFirst, shape)
		switch {
		case e != nil:
			return v, 0, e
		case !d.IsDense():
			return v, 0, errs.New(errs.ErrLayout, "%v with strides %v is not dense: take the view from the whole tensor", d.Dims(), t.Strides())
		case len(strides) != len(shape):
			return v, 0, errs.New(errs.ErrShape, "shape %v needs %d strides, not %v", v.Dims(), v.Rank, slices.Clone(strides))
		}
		room := d.Len() - 1
		for axis, stride := range strides {
			steps := v.Shape[axis] - 1
			if stride < 0 || stride > op.MaxBytes || v.Len() > 0 && (room < 0 || steps > 0 && stride > room/steps) {
				return v, 0, errs.New(errs.ErrShape, "shape %v with strides %v reaches outside the %d elements of %v", v.Dims(), slices.Clone(strides), d.Len(), d.Dims())
			}
			v.Strides[axis], room = stride, room-steps*stride
		}
		return v, 0, nil
	})
}
