package op

import "slices"

var poolRow = operation{
	name:     "pooling",
	fns:      oneOf(Max, Average),
	forward:  signature{X: reads(AnyStrides), Y: writes(AnyStrides), Index: writes(DenseEither).orAbsent(), Scale: readsVector, Shift: readsVector},
	gradient: signature{X: reads(AnyStrides).orAbsent(), Index: reads(DenseEither).orAbsent(), DY: reads(AnyStrides), DX: writes(AnyStrides)},
	shapes: func(k *Key) bool {
		if marks := &k.Operands[Index]; marks.Present() {
			return windowShapes(k) && k.scalingFits(&k.Operands[X], 1) && k.Fn == Max && k.HasSmallWindows() &&
				marks.DType == Uint8 && marks.SameShape(k.first(Y, DY))
		}
		return windowShapes(k) && k.scalingFits(&Desc{}, 0)
	},
}

var resampleRow = operation{
	name:     "resampling",
	fns:      oneOf(Nearest, Linear, Reflect, Replicate, Circular),
	forward:  signature{X: reads(AnyStrides), Y: writes(AnyStrides)},
	gradient: signature{DY: reads(AnyStrides), DX: writes(AnyStrides)},
	shapes:   windowShapes,
}

var interpolateRow = operation{
	name:     "interpolation",
	fns:      oneOf(Nearest, Linear, Cubic),
	forward:  resampleRow.forward,
	gradient: resampleRow.gradient,
	shapes: func(k *Key) bool {
		x, y := k.first(X, DX), k.first(Y, DY)
		return windowShapes(k) && !slices.Contains(x.Shape[2:x.Rank], 0) && !slices.Contains(y.Shape[2:y.Rank], 0)
	},
}

// HasSmallWindows reports whether a pooling's windows and strides cover at most nine inputs, with no dilation, and none is empty.
func (k *Key) HasSmallWindows() bool {
	const mostTaps = 9 // a GPU unrolls them, and more would take too long to compile
	in, out := k.first(X, DX).Volume(), k.first(Y, DY).Volume()
	if k.Has(Adaptive) || k.Dilation != Unit.Dilation || in.Len() == 0 || out.Len() == 0 {
		return false
	}
	for a, taps, cell := 0, 1, 1; a < 3; a++ {
		taps, cell = taps*k.Kernel[a], cell*k.Stride[a]
		if max(taps, cell) > mostTaps || k.Pad[a] >= k.Kernel[a] || (out.Shape[2+a]-1)*k.Stride[a]-k.Pad[a] >= in.Shape[2+a] {
			return false
		}
	}
	return true
}

func windowShapes(k *Key) bool {
	x, y := k.first(X, DX), k.first(Y, DY)
	return x.Rank >= 3 && x.Rank <= 5 && y.Rank == x.Rank && x.Shape[0] == y.Shape[0] && x.Shape[1] == y.Shape[1] && k.shaped(x, DX)
}
