package op

// FinishesNorm reports whether a convolution with no stride, forward or transposed, first takes the last step of a [Deferred] batch norm
// in either direction, and so need not read that result from memory. It stores
//
//	Finished = (in - centre[0])*Scale[0] + offset[0] + (Term - centre[1])*Scale[1] + offset[1]
//
// or with Rectified its ReLU, and then convolves Finished in place of its input. The three tensors are alike, and
// [Desc.HasHalfVectors]. Scale and Shift are dense float32 [2 C] and [2 2C], with one row if Term is added as it is.
// FinishedSigns, which is optional, gets the Signs of Finished. Finished may be the same view as the input.
func (k *Key) FinishesNorm() bool { return k.Operands[Finished].Present() }

// AfterNorm returns the convolution that follows that step, if there is one.
func (k *Key) AfterNorm() Key {
	bare := *k
	if k.FinishesNorm() {
		for _, s := range [...]Slot{Term, Finished, FinishedSigns, Scale, Shift} {
			bare.Operands[s] = Desc{}
		}
		bare.Set(Rectified, false)
	}
	return bare
}

// Input returns the slot of the tensor that a forward or transposed convolution filters.
func (k Kind) Input() Slot { return X + Y - k.Output() }

// finishFits is the rule for those operands.
func (k *Key) finishFits() bool {
	term, signs, scale := &k.Operands[Term], &k.Operands[FinishedSigns], &k.Operands[Scale]
	if !k.FinishesNorm() {
		return !term.Present() && !signs.Present()
	}
	in := &k.Operands[k.Kind.Input()]
	like := func(d *Desc) bool { return d.HasHalfVectors() && d.DType == in.DType && d.SameShape(in) }
	rows := Dense(Float32, ChannelsFirst, min(max(scale.Shape[0], 1), 2), in.Shape[1])
	return like(in) && like(term) && like(&k.Operands[Finished]) && *scale == rows && k.Operands[Shift] == Dense(Float32, ChannelsFirst, rows.Shape[0], 2*in.Shape[1]) &&
		(!signs.Present() || 8*signs.Bytes() == in.Len() && signs.Align == MaxAlign) && !k.Epilogue.Present() && k.Stride == Unit.Stride
}
