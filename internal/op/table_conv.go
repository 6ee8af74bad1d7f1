package op

var convForwardRow = operation{
	name: "convolution",
	fns:  oneOf(Identity, ReLU),
	forward: signature{
		X: reads(DenseEither), W: reads(DenseEither), Y: writes(DenseEither).addsWith(Accumulate),
		Bias: reads(RowMajor).orAbsent(), Residual: reads(DenseEither).orAbsent(),
		Scale: reads(AnyStrides).orAbsent(), Shift: reads(AnyStrides).orAbsent(), Own: writes(DenseEither).orAbsent(),
		Sums: writesVector, Term: reads(DenseEither).orAbsent(), Finished: writes(DenseEither).orAbsent(), FinishedSigns: writesVector,
	},
	// This form only validates: the gradients run as ConvData, ConvWeight and a Reduce.
	gradient: signature{
		X: reads(DenseEither), W: reads(DenseEither), DY: reads(DenseEither), Y: reads(DenseEither).orAbsent(),
		DX:    writes(DenseEither).orAbsent().addsWith(Accumulate),
		DW:    writes(DenseEither).orAbsent().addsWith(AccumulateDW),
		DBias: writes(RowMajor).orAbsent().addsWith(AccumulateDB),
	},
	shapes:   convShapes,
	inPlace:  convInPlace(X),
	epilogue: true,
}

var convDataRow = operation{
	name: "convolution's data gradient",
	fns:  oneOf(Identity, ReLU),
	forward: signature{
		Y: reads(DenseEither), W: reads(DenseEither), X: writes(DenseEither).addsWith(Accumulate),
		Bias: reads(RowMajor).orAbsent(), Residual: reads(DenseEither).orAbsent(), Own: writes(DenseEither).orAbsent(),
		Sums: writesVector, Factor: reads(DenseEither).orAbsent(), Signs: readsVector,
		Scale: readsVector, Shift: readsVector, Term: reads(DenseEither).orAbsent(), Finished: writes(DenseEither).orAbsent(), FinishedSigns: writesVector,
	},
	shapes:   convShapes,
	inPlace:  convInPlace(Y),
	epilogue: true,
}

var convWeightRow = operation{
	name:    "convolution's weight gradient",
	fns:     oneOf(Identity),
	forward: signature{X: reads(DenseEither), Y: reads(DenseEither), W: writes(DenseEither).addsWith(Accumulate)},
	shapes:  convShapes,
}

func convInPlace(input Slot) func(out, in Slot) bool {
	return func(out, in Slot) bool { return in == Residual && out != Finished || in == input && out == Finished }
}

func convShapes(k *Key) bool {
	x, w, y, out := &k.Operands[X], &k.Operands[W], &k.Operands[Y], &k.Operands[k.Kind.Output()]
	return x.Rank >= 3 && x.Rank <= 5 && w.Rank == x.Rank && y.Rank == x.Rank &&
		x.Shape[0] == y.Shape[0] && x.Shape[1] == w.Shape[1]*k.Groups && y.Shape[1] == w.Shape[0] &&
		k.sized(out.Shape[1], Bias) && k.shaped(out, Residual) && k.sumsFit(out) && k.gateFits(out) && k.finishFits()
}
