package op

// HasPrologue reports whether a [ConvForward] scales and shifts its input first. X * Scale + Shift, with [Rectified]
// its ReLU, is computed in X's Accumulator and rounded to X's dtype, and then takes the place of X. Padding stays zero.
//
// Shift is optional. Both have X's shape, and its dtype or the Accumulator. They vary only along the batch and the channels,
// and their channels lie side by side. X may then have any strides, and there is one group.
func (k *Key) HasPrologue() bool {
	return k.Kind == ConvForward && k.Operands[Scale].Present() && !k.FinishesNorm()
}

// PreparesInput reports whether a convolution has a prologue, or gaps in X. Closing those counts as one, too.
func (k *Key) PreparesInput() bool {
	return k.HasPrologue() || k.Kind == ConvForward && !k.Operands[X].IsDense()
}

// WithoutPrologue returns the convolution that follows the prologue, on a dense X.
func (k *Key) WithoutPrologue() Key {
	bare := *k
	if x := &k.Operands[X]; k.PreparesInput() {
		bare.Operands[X], bare.Operands[Scale], bare.Operands[Shift] = x.Like(x.DType, x.Layout()), Desc{}, Desc{}
		bare.Set(Rectified, false)
	}
	return bare
}

// PrologueSlots says which operand of a convolution each input of [Key.PrologueAsMap] is.
var PrologueSlots = map[Slot]Slot{A: X, B: Scale, Extra: Shift}

// PrologueAsMap returns the Map whose Out is the X of [Key.WithoutPrologue].
func (k *Key) PrologueAsMap() Key {
	m, x := Key{Kind: Map, Fn: Multiply}, &k.Operands[X]
	for slot, from := range PrologueSlots {
		m.Operands[slot] = k.Operands[from]
	}
	m.Operands[Out] = x.Like(x.DType, x.Layout())
	if !k.HasPrologue() {
		m.Fn = Identity
	}
	step := Step{Fn: Identity, In: [3]Source{Head}, DType: x.DType}
	if k.Has(Rectified) {
		step.Fn = ReLU
	}
	if k.Operands[Shift].Present() {
		step.In[1] = FromSlot(Extra)
	}
	if k.Has(Rectified) || k.Operands[Shift].Present() {
		m.Epilogue = NewEpilogue(Accumulator(x.DType), step)
	}
	return m
}

func (k *Key) prologueProblem() string {
	x := &k.Operands[X]
	switch {
	case !k.Kind.IsConv() || k.FinishesNorm(): // its shape rule covers these operands
		return ""
	case !k.HasPrologue() && (k.Operands[Scale].Present() || k.Operands[Shift].Present() || k.Has(Rectified)):
		return "a prologue needs a scale"
	case k.HasPrologue() && k.Groups != 1:
		return "a prologue needs a single group"
	}
	for _, s := range [...]Slot{Scale, Shift} {
		d := &k.Operands[s]
		if d.Present() && (!d.SameShape(x) || !d.IsChannelVectors() || d.DType != x.DType && d.DType != Accumulator(x.DType)) {
			return "the " + k.Role(s) + " must have the input's shape and precision, and repeat a dense vector over each sample"
		}
	}
	return ""
}

// IsChannelVectors reports whether d repeats, over all the positions of a sample, one dense vector along the channels.
func (d *Desc) IsChannelVectors() bool {
	for axis := 2; axis < d.Rank; axis++ {
		if d.Shape[axis] > 1 && d.Strides[axis] != 0 {
			return false
		}
	}
	return d.Rank > 2 && (d.Shape[1] == 1 || d.Strides[1] == 1)
}
