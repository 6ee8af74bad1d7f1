package op

// The slots of the layer norm of a [FeedForward].
const (
	NormW    = RunningMean
	NormBias = RunningVar
)

var feedForwardRow = operation{
	name: "feed-forward block",
	fns:  isPlainFunction,
	forward: signature{
		X: reads(DenseEither), NormW: reads(RowMajor).orAbsent(), NormBias: reads(RowMajor).orAbsent(),
		W: reads(RowMajor), Bias: reads(RowMajor).orAbsent(), SecondW: reads(RowMajor), SecondBias: reads(RowMajor).orAbsent(),
		Residual: reads(DenseEither).orAbsent(), Y: writes(DenseEither),
	},
	shapes:   feedForwardShapes,
	inPlace:  func(_, in Slot) bool { return in == X || in == Residual },
	epilogue: true,
}

// A GPU keeps a row and its results in registers, and takes the hidden units in chunks.
const (
	maxFeedForwardChannels = 192
	maxFeedForwardHidden   = 2048
)

func feedForwardShapes(k *Key) bool {
	x, w, second, residual := &k.Operands[X], &k.Operands[W], &k.Operands[SecondW], &k.Operands[Residual]
	for s := range Extra {
		d := &k.Operands[s]
		wide := (s == NormW || s == NormBias) && d.DType == Float32
		if d.Present() && (d.DType != x.DType && !wide || d.Align < MaxAlign || d.Len() == 0) {
			return false
		}
	}
	channels, hidden := x.Shape[1], w.Shape[0]
	return x.DType.IsFloat() && x.DType.Size() == 2 && min(x.Rank, w.Rank, second.Rank) >= 3 && x.Rank <= 5 && k.shaped(x, Y, Residual) &&
		x.Is(ChannelsLast) && k.Operands[Y].Is(ChannelsLast) && (!residual.Present() || residual.Is(ChannelsLast)) &&
		channels%32 == 0 && channels <= maxFeedForwardChannels && hidden%64 == 0 && hidden <= maxFeedForwardHidden &&
		w.Shape[1] == channels && second.Shape[0] == channels && second.Shape[1] == hidden && k.sized(channels*hidden, W, SecondW) &&
		k.sized(hidden, Bias) && k.sized(channels, SecondBias) && k.shaped(new(Dense(x.DType, ChannelsFirst, channels)), NormW, NormBias) && k.Operands[NormW].DType == k.Operands[NormBias].DType
}
