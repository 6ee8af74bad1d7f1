package plan

import (
	"fmt"
	"slices"
	"strings"

	"github.com/safednn/safednn/internal/op"
)

// Form is how a convolution is put to cuDNN. Operands that are not in the form are copied through the workspace.
//
// The checker can catch a wrong result but not a fault or a hang, so some things that cuDNN accepts are never given
// to it. Engines ignore a declared alignment below 16 bytes, and fault; they ignore uneven padding, and so misjudge the
// size of a tensor; and on 9.14 they fault or hang in a 3-D data gradient that has both a stride and a dilation.
type Form struct {
	Last     bool `json:"channels_last,omitempty"`
	Fused    bool `json:"fused,omitempty"`    // cuDNN applies the bias, residual, ReLU or accumulation
	Border   bool `json:"border,omitempty"`   // the padding is written out
	Channels int  `json:"channels,omitempty"` // channel counts are rounded up to a multiple of this
	Compact  bool `json:"compact,omitempty"`  // cuDNN sees only the positions of X that a strided filter of one tap meets
	// Product has cuDNN see each window of X as one pixel, and so a 1×1 filter, in channels-last.
	// Last then gives the order within a window.
	Product bool `json:"product,omitempty"`
}

// Layout returns the layout in which cuDNN sees the operands.
func (f Form) Layout() op.Layout {
	if f.Product {
		return op.ChannelsLast
	}
	return f.order()
}

// order returns the layout of the weight that cuDNN reads.
func (f Form) order() op.Layout {
	if f.Last {
		return op.ChannelsLast
	}
	return op.ChannelsFirst
}

// Describe returns what to add to an engine's name.
func (f Form) Describe(k *op.Key) string {
	var words []string
	prologue, k := k.PreparesInput(), new(k.WithoutPrologue())
	add := func(on bool, word string) {
		if on {
			words = append(words, ", "+word)
		}
	}
	add(f.Fused, "fused")
	add(f.order() != layoutOf(k), "as "+f.order().String())
	add(f.Product, "as a matrix product")
	add(slices.ContainsFunc(k.Operands[:op.Extra], unaligned), "aligned")
	add(f.Border, "padding written out")
	add(f.Compact, "compacted")
	add(f.Channels > 0, fmt.Sprintf("channels padded to %d", f.Channels))
	add(prologue, "prologue apart")
	return strings.Join(words, "")
}

func unaligned(d op.Desc) bool { return d.Present() && d.Align < op.MaxAlign }

// layoutOf returns the layout in which the fewest large operands have to be copied.
func layoutOf(k *op.Key) op.Layout {
	for _, s := range []op.Slot{op.X, op.Y, op.W} {
		if d := &k.Operands[s]; !d.Is(op.ChannelsLast) {
			return op.ChannelsFirst
		} else if !d.Is(op.ChannelsFirst) {
			break
		}
	}
	return op.ChannelsLast
}

// hasAdditions reports whether k has a bias, a residual, a ReLU or an accumulation, which cuDNN can take on.
func hasAdditions(k *op.Key) bool {
	return k.Operands[op.Bias].Present() || k.Operands[op.Residual].Present() || k.Fn == op.ReLU || k.Has(op.Accumulate)
}

// span returns the length of input that one output covers along a spatial axis.
func span(k *op.Key, axis int) int {
	w := k.Operands[op.W].Volume()
	return (w.Shape[2+axis]-1)*k.Dilation[axis] + 1
}

// skipsInput reports whether a convolution has one tap, a stride and no padding before its input.
func skipsInput(k *op.Key) bool {
	w := k.Operands[op.W].Volume()
	return [3]int(w.Shape[2:5]) == op.Unit.Kernel && k.Stride != op.Unit.Stride && k.Pad == [3]int{} && !k.Operands[op.Bias].Present()
}

// compacted returns such a convolution with stride 1, on a view of X.
func compacted(k op.Key) *op.Key {
	x := &k.Operands[op.X]
	for axis := 2; axis < x.Rank; axis++ {
		x.Shape[axis] = k.Operands[op.Y].Shape[axis]
		x.Strides[axis] *= k.Stride[axis+3-x.Rank]
	}
	k.Stride = op.Unit.Stride
	return &k
}

// views returns k on the views of its operands that the form starts from.
func (f Form) views(k *op.Key) *op.Key {
	switch {
	case f.Compact:
		return compacted(*k)
	case f.Product:
		return inWindows(*k)
	}
	return k
}

// Forms lists the ways to put k to cuDNN: with the least copying first, and then as a matrix product.
func Forms(k *op.Key) (all []Form) {
	k = new(k.WithoutPrologue())
	x, y := k.Operands[op.X].Volume(), k.Operands[op.Y].Volume()
	uneven, oversized := false, false
	for axis := range 3 {
		fits := func(end int) bool {
			room := x.Shape[2+axis] + k.Pad[axis] + end - span(k, axis)
			return room >= 0 && room/k.Stride[axis]+1 == y.Shape[2+axis]
		}
		if !fits(k.PadEnd[axis]) || k.Products() == 0 {
			return nil // cuDNN infers the output's size, and has no empty tensors
		}
		if k.Kind == op.ConvData && k.Operands[op.W].Rank == 5 && k.Stride[axis] > 1 && k.Dilation[axis] > 1 {
			return nil
		}
		uneven, oversized = uneven || !fits(k.Pad[axis]), oversized || k.Pad[axis] >= span(k, axis)
	}
	last, odd := layoutOf(k) == op.ChannelsLast, uneven || oversized
	if k.Kind == op.ConvData && k.Has(op.Accumulate) && !uneven && skipsInput(k) {
		all = append(all, Form{Last: last, Compact: true}) // an engine would read and write all of X to change a part
	}
	plain := []Form{{Last: last, Border: uneven}, {Last: last, Border: odd}, {Last: !last, Border: odd}}
	if k.Groups == 1 && x.DType != op.Float64 {
		// Tensor cores want whole 16-byte vectors of channels, and some engines take half of one.
		vector := op.MaxAlign / x.DType.Size()
		if x.Shape[1] < vector/2 && y.Shape[1]%vector == 0 {
			plain = append(plain, Form{Last: true, Border: odd, Channels: vector / 2})
		}
		if x.Shape[1]%vector != 0 || y.Shape[1]%vector != 0 {
			plain = append(plain, Form{Last: true, Border: odd, Channels: vector})
		}
	}
	if isProduct(k) {
		plain = append(plain, Form{Last: last, Product: true})
	}
	for _, f := range slices.Compact(plain) {
		// An output that is copied gets its additions from the copy, for nothing.
		out := k.Kind.Output()
		direct := !f.stages(f.views(k), out) && !k.Has(op.InPlace) && x.DType != op.Float64
		sumsOnly := !k.Operands[op.Bias].Present() && !k.Operands[op.Residual].Present() && k.Fn != op.ReLU
		if fused := f; hasAdditions(k) && direct && (sumsOnly || k.Kind == op.ConvForward && !k.Has(op.Accumulate)) {
			fused.Fused = true
			all = append(all, fused)
		}
		all = append(all, f)
	}
	return all
}

// inner returns an operand as cuDNN sees it.
func (f Form) inner(k *op.Key, s op.Slot) op.Desc {
	d := &k.Operands[s]
	if f.Product && s == op.X {
		return rowsOf(d, f.order())
	}
	if f.Product && s == op.W {
		return d.Like(d.DType, f.order())
	}
	shape, multiple := d.Dims(), max(f.Channels, 1)
	for axis := range shape {
		if axis == 1 || axis == 0 && (s == op.W || s == op.Bias) {
			shape[axis] = (shape[axis] + multiple - 1) / multiple * multiple
		}
		if spatial := axis + 3 - d.Rank; axis >= 2 && s == op.X && f.Border {
			shape[axis] += k.Pad[spatial] + k.PadEnd[spatial]
		}
	}
	return op.Dense(d.DType, f.Layout(), shape...)
}

// stages reports whether an operand has to be copied.
func (f Form) stages(k *op.Key, s op.Slot) bool {
	d, inner := &k.Operands[s], f.inner(k, s)
	for axis, size := range d.Dims() {
		if size != 1 && d.Strides[axis] != inner.Strides[axis] {
			return true
		}
	}
	return !d.SameShape(&inner) || unaligned(*d)
}
