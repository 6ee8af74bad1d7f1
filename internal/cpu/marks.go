package cpu

import "github.com/safednn/safednn/internal/op"

// scaleInputs applies a deferred norm, if the pooling has one, to the plane of X that it has read.
func (w *slider) scaleInputs(channel int) {
	if !w.scaled.scale.present() {
		return
	}
	for i, x := range w.inputs {
		x = w.scaled.apply(x, channel)
		if w.Has(op.Rectified) {
			x = max(x, 0)
		}
		if w.x.DType == op.Float16 {
			w.inputs[i] = float64(op.FromFloat16(op.ToFloat16(float32(x))))
		} else {
			w.inputs[i] = float64(op.FromBFloat16(op.ToBFloat16(float32(x))))
		}
	}
}

// windowStart returns where the window of the box's i-th output begins, which may be in the padding.
func (w *slider) windowStart(i int) [3]int {
	at, _ := unravel(i, w.box.size)
	for a := range at {
		at[a] = (w.box.first[a]+at[a])*w.Stride[a] - w.Pad[a]
	}
	return at
}

// storeMarks writes the box's maxima to Index, if there is one, by way of a value for each output.
func (w *slider) storeMarks(plane int, room []float64) {
	if !w.marks.present() {
		return
	}
	for i := range room {
		start, tap := w.windowStart(i), 0
		at, _ := unravel(w.from[i], w.in.spatial())
		for a := range at {
			tap = tap*w.Kernel[a] + at[a] - start[a]
		}
		room[i] = float64(tap)
	}
	w.marks.storeBox(plane, w.box, room)
}

// loadMarks is the inverse of storeMarks.
func (w *slider) loadMarks(plane int, room []float64) {
	w.marks.loadBox(plane, w.box, room)
	for i, mark := range room {
		start, from := w.windowStart(i), 0
		tap, _ := unravel(int(mark), w.Kernel)
		for a, size := range w.in.spatial() {
			at := start[a] + tap[a]
			if at < 0 || at >= size { // as in a profile, whose marks are all 0
				from = outside
				break
			}
			from = from*size + at
		}
		w.from[i] = from
	}
}
