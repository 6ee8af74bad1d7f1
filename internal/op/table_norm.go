package op

var (
	readsVector  = reads(RowMajor).orAbsent()
	writesVector = writes(RowMajor).orAbsent()
)

var batchNormRow = operation{
	name: "batch norm",
	fns:  oneOf(Identity, ReLU),
	forward: signature{
		X: reads(DenseEither), W: readsVector, Bias: readsVector, Residual: reads(DenseEither).orAbsent(),
		RunningMean: reads(RowMajor), RunningVar: reads(RowMajor),
		Y: writes(DenseEither), Signs: writesVector,
	},
	training: signature{
		X: reads(DenseEither), W: readsVector, Bias: readsVector, Residual: reads(DenseEither).orAbsent(),
		RunningMean: updates(RowMajor).orAbsent(), RunningVar: updates(RowMajor).orAbsent(), State: updates(RowMajor).orAbsent(),
		Y: writes(DenseEither), Signs: writesVector, Mean: writesVector, InvStd: writesVector,
		Sums: readsVector, Scale: readsVector, Shift: readsVector,
	},
	deferred: signature{
		X: reads(DenseEither), W: readsVector, Bias: readsVector, Sums: readsVector,
		RunningMean: updates(RowMajor).orAbsent(), RunningVar: updates(RowMajor).orAbsent(), State: updates(RowMajor).orAbsent(),
		Scale: writes(RowMajor), Shift: writes(RowMajor), Mean: writesVector, InvStd: writesVector,
	},
	gradient: signature{
		X: reads(DenseEither), DY: reads(DenseEither), W: readsVector, Bias: readsVector,
		Y: reads(DenseEither).orAbsent(), Signs: readsVector, Sums: readsVector,
		Mean: readsVector, InvStd: readsVector, RunningMean: readsVector, RunningVar: readsVector,
		DX: writes(DenseEither).orAbsent().addsWith(Accumulate), DResidual: writes(DenseEither).orAbsent(),
		DW: writesVector.addsWith(AccumulateDW), DBias: writesVector.addsWith(AccumulateDB), Scale: writesVector, Shift: writesVector,
	},
	shapes: batchNormShapes,
	inPlace: func(out, in Slot) bool {
		return out == Y && (in == X || in == Residual) || (out == DX || out == DResidual) && in == DY
	},
	reports: func(k *Key) bool {
		return k.Has(Training) && !k.Has(Gradient|Check) && k.first(RunningMean, RunningVar).Present()
	},
	epilogue: true,
}

var groupNormRow = operation{
	name: "group norm",
	fns:  oneOf(Identity),
	forward: signature{
		X: reads(DenseEither), W: readsVector, Bias: readsVector,
		Y: writes(DenseEither), Mean: writesVector, InvStd: writesVector,
	},
	gradient: signature{
		X: reads(DenseEither), DY: reads(DenseEither), W: readsVector, Mean: reads(RowMajor), InvStd: reads(RowMajor),
		DX: writes(DenseEither).orAbsent().addsWith(Accumulate),
		DW: writesVector.addsWith(AccumulateDW), DBias: writesVector.addsWith(AccumulateDB),
	},
	shapes: func(k *Key) bool {
		x := &k.Operands[X]
		return normShapes(k) && (x.Len() == 0 || k.sized(x.Shape[0]*k.Groups, Mean, InvStd))
	},
	epilogue: true,
}

func batchNormShapes(k *Key) bool {
	x, has := &k.Operands[X], func(s Slot) bool { return k.Operands[s].Present() }
	scaled, rows := &k.Operands[Residual], 1
	if k.Has(Deferred) {
		scaled = x
	}
	plainGradient := k.Fn == Identity && !has(DResidual) && has(DX) != k.Has(Deferred)
	if k.Has(Gradient) && k.Has(Deferred) {
		rows = 2
		if !plainGradient || !has(Scale) || k.Has(Accumulate) || !k.Has(Training) {
			return false
		}
	}
	takesSums := k.Has(Training) && !k.Has(Cumulative) && (!k.Has(Gradient) || plainGradient)
	return normShapes(k) && k.sized(x.Shape[1], Mean, InvStd) && k.sumsFit(x) && (takesSums || !k.HasSums()) &&
		k.scalingFits(scaled, rows) && !k.Has(Rectified)
}

func normShapes(k *Key) bool {
	x := &k.Operands[X]
	return x.Rank >= 2 && x.Rank <= 5 && k.shaped(x, Y, Residual, DY, DX, DResidual) &&
		k.sized(x.Shape[1], W, Bias, DW, DBias, RunningMean, RunningVar)
}
