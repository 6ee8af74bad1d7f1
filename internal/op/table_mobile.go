package op

import "slices"

// The slots of the second layer of an [Excite] or an [Expand].
const (
	SecondW    = DW
	SecondBias = DBias
)

var secondRoles = [Slots]string{
	SecondW: "second weight", SecondBias: "second bias", Mean: "shares of the means",
	NormW: "norm's weight", NormBias: "norm's bias",
}

var exciteRow = operation{
	name: "squeeze and excitation",
	fns:  isPlainFunction,
	forward: signature{
		X: reads(DenseEither), W: reads(RowMajor), Bias: reads(RowMajor).orAbsent(),
		SecondW: reads(RowMajor), SecondBias: reads(RowMajor).orAbsent(), Y: writes(RowMajor),
	},
	shapes:   exciteShapes,
	epilogue: true,
}

var expandRow = operation{
	name: "expansion and depthwise convolution",
	fns:  isPlainFunction,
	forward: signature{
		X: reads(DenseEither), W: reads(RowMajor).orAbsent(), Bias: reads(RowMajor).orAbsent(),
		SecondW: reads(RowMajor), SecondBias: reads(RowMajor).orAbsent(), Y: writes(DenseEither), Mean: writes(DenseEither).orAbsent(),
	},
	shapes:   expandShapes,
	epilogue: true,
}

// isPlainFunction reports whether fn is an elementwise function of one float, with no scalars.
func isPlainFunction(fn Fn) bool {
	f := fn.Function()
	return f != nil && f.value.Inputs == 1 && f.Scalars == 0 && !f.Tests && f.Takes&Floats == Floats
}

// One block of a GPU takes all of a sample's Excite, and keeps the inputs under a square of an Expand. Past these limits
// they would not fit.
const (
	maxExciteInputs   = 16 << 10 // of a sample
	maxExciteChannels = 1024
	maxExciteHidden   = 64
	maxExciteWeights  = 20 << 10 // of a layer

	maxExpandChannels = 192       // of the input
	maxExpandInputs   = 24 << 10  // under a square
	maxSquares        = 1<<16 - 1 // along an axis, as in a grid of CUDA
	maxLength         = 1 << 28   // of a sample, whose offsets have 32 bits
	maxSamples        = 1 << 16
	maxOutputs        = 1 << 14 // channels
)

// twoLayersFit is the part of the shape rule that both kinds have.
func twoLayersFit(k *Key) bool {
	x, w, second, y := &k.Operands[X], &k.Operands[W], &k.Operands[SecondW], &k.Operands[Y]
	for _, s := range [...]Slot{X, W, Bias, SecondW, SecondBias, Y, Mean} {
		d := &k.Operands[s]
		mayBeWide := s == Mean || s == X && k.Kind == Excite
		if d.Present() && (d.Len() == 0 || d.Align < MaxAlign || d.DType != y.DType && (d.DType != Float32 || !mayBeWide)) {
			return false
		}
	}
	firstFits := w.Rank >= 3 && w.Shape[1] == x.Shape[1] && w.Len() == w.Shape[0]*w.Shape[1] && k.sized(w.Shape[0], Bias)
	if !w.Present() {
		firstFits = k.Fn == Identity && !k.Operands[Bias].Present()
	}
	return firstFits && y.DType.IsFloat() && y.DType.Size() == 2 && min(x.Rank, second.Rank, y.Rank) >= 3 && max(x.Rank, y.Rank) <= 5 &&
		x.Is(ChannelsLast) && y.Is(ChannelsLast) && x.Shape[0] == y.Shape[0] && x.Shape[1]%8 == 0 &&
		x.Shape[0] <= maxSamples && y.Shape[1] <= maxOutputs && max(x.Len(), y.Len())/x.Shape[0] <= maxLength &&
		second.Shape[0] == y.Shape[1] && k.sized(y.Shape[1], SecondBias) && !k.Operands[Extra].Present()
}

func exciteShapes(k *Key) bool {
	x, w, second, y := &k.Operands[X], &k.Operands[W], &k.Operands[SecondW], &k.Operands[Y]
	return twoLayersFit(k) && second.Shape[1] == w.Shape[0] && second.Len() == y.Shape[1]*w.Shape[0] && y.Len() == y.Shape[0]*y.Shape[1] &&
		max(w.Len(), second.Len()) <= maxExciteWeights && x.Shape[1] <= maxExciteChannels && w.Shape[0] <= maxExciteHidden &&
		x.Len()/x.Shape[0] <= maxExciteInputs
}

func expandShapes(k *Key) bool {
	x, w, second, y := &k.Operands[X], &k.Operands[W], &k.Operands[SecondW], &k.Operands[Y]
	taps, stride := second.Shape[2], k.Stride[1]
	if !twoLayersFit(k) || x.Rank != 4 || y.Rank != 4 || taps != 3 && taps != 5 || k.Stride != [3]int{1, stride, stride} || stride != 1 && stride != 2 {
		return false
	}
	between, underSquare := x.Shape[1], w.Shape[1]
	if w.Present() {
		between = w.Shape[0]
	}
	for axis := 2; axis < 4; axis++ {
		underSquare *= min((ShareSide-1)*stride+taps, x.Shape[axis])
		// Every window meets the input.
		if pad := k.Pad[axis-1]; pad < 0 || pad >= taps || (y.Shape[axis]-1)*stride-pad >= x.Shape[axis] {
			return false
		}
	}
	means, shares := &k.Operands[Mean], k.MeanShares()
	return slices.Equal(second.Dims(), []int{between, 1, taps, taps}) && k.Dilation == Unit.Dilation &&
		w.Shape[1] <= maxExpandChannels && underSquare <= maxExpandInputs && y.Shape[1]%8 == 0 && max(shares.Shape[2], shares.Shape[3]) <= maxSquares &&
		(!means.Present() || *means == shares)
}

// ShareSide is the side of the squares of an [Expand]'s output for each of which Mean has a share.
const ShareSide = 7

// MeanShares describes the Mean of an [Expand]. It is float32, unless a single share is the mean itself.
func (k *Key) MeanShares() Desc {
	y := &k.Operands[Y]
	squares := func(side int) int { return (side + ShareSide - 1) / ShareSide }
	shares := Dense(Float32, ChannelsLast, y.Shape[0], y.Shape[1], squares(y.Shape[2]), squares(y.Shape[3]))
	if max(y.Shape[2], y.Shape[3]) <= ShareSide {
		shares.DType = y.DType
	}
	return shares
}
