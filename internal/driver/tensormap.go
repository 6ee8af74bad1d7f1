package driver

// TensorMap tells the copy engine of sm_90 how to bring boxes of a tensor of 16-bit elements to shared memory.
// What lies outside the tensor arrives as zeros.
type TensorMap struct {
	// Axes are at most five, the innermost first. That one is contiguous, and its Box is 16, 32 or 64 elements: a row
	// in shared memory, which is swizzled over that width.
	Axes []MapAxis
	// Pixels, unless zero, makes a box that many rows: one tap of as many successive windows. The axes are then the
	// channels, those of space, and the batch.
	Pixels int
}

// MapAxis is an axis of a [TensorMap].
type MapAxis struct {
	Size, Stride int // in elements
	Box          int
	// With Pixels, the windows along an axis of space start from Lower to Size-1+Upper, Step apart.
	Lower, Upper, Step int
}

// appendTo encodes the map for the interpreter in C.
func (m TensorMap) appendTo(words []uint64) []uint64 {
	var axes [5]MapAxis
	copy(axes[:], m.Axes)
	words = append(words, uint64(len(m.Axes)), uint64(m.Pixels))
	for _, a := range axes {
		words = append(words, uint64(a.Size))
	}
	for _, a := range axes {
		words = append(words, uint64(2*a.Stride))
	}
	for _, a := range axes {
		words = append(words, uint64(a.Box), uint64(max(a.Step, 1)), uint64(a.Lower), uint64(a.Upper))
	}
	return words
}
