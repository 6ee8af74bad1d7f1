package op

// HasSums reports whether an operation has the operand [Sums], a dense float64 [2 C]. It spares a batch norm of training
// its first pass over memory, as the convolution that stores a tensor also adds it up.
//
// The convolution, forward or transposed, writes the sum of each channel of its output as it is stored, and then the
// sum of the squares. With Factor and Signs, which come together, it stores zero wherever the bit of Signs is clear, and
// the second sum is of the output times Factor. The sums are accurate enough to give a variance when the mean is large.
//
// A forward batch norm reads them as those of X. A backward one, which then has no ReLU or DResidual, reads them as those of
// DY with the factor X.
func (k *Key) HasSums() bool { return k.Operands[Sums].Present() }

// WithoutSums returns a convolution that only stores its result.
func (k *Key) WithoutSums() Key {
	bare := *k
	bare.Operands[Sums], bare.Operands[Factor], bare.Operands[Signs] = Desc{}, Desc{}, Desc{}
	return bare
}

// HasHalfVectors reports whether d is dense and not empty, and has the channels of each position in whole aligned
// vectors of eight half-precision values.
func (d *Desc) HasHalfVectors() bool {
	return d.Present() && d.Is(ChannelsLast) && d.Align == MaxAlign && d.DType.Size()*8 == MaxAlign && d.Shape[1]%8 == 0 && d.Len() > 0
}

// sumsFit is the rule for Sums, if they are there, of the tensor d.
func (k *Key) sumsFit(d *Desc) bool {
	sums := &k.Operands[Sums]
	return !sums.Present() || d.HasHalfVectors() && sums.DType == Float64 && sums.Len() == 2*d.Shape[1] && !k.Epilogue.Present()
}

// gateFits is the rule for a convolution's Factor and Signs.
func (k *Key) gateFits(out *Desc) bool {
	factor, signs := &k.Operands[Factor], &k.Operands[Signs]
	if !factor.Present() {
		return !signs.Present()
	}
	return k.HasSums() && factor.HasHalfVectors() && factor.DType == out.DType && factor.SameShape(out) && 8*signs.Bytes() == out.Len()
}

// scalingFits is the rule for the Scale and Shift, if they are there, that stand for a [Deferred] norm of the tensor d.
func (k *Key) scalingFits(d *Desc, rows int) bool {
	scale, shift := &k.Operands[Scale], &k.Operands[Shift]
	if !scale.Present() {
		return !shift.Present() && !k.Has(Rectified)
	}
	holds := func(v *Desc, n int) bool { return v.DType == Float32 && v.Align == MaxAlign && v.Len() == n*d.Shape[1] }
	return d.HasHalfVectors() && holds(scale, rows) && holds(shift, 2*rows)
}
