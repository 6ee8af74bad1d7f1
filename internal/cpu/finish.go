package cpu

import (
	"math"
	"sync/atomic"

	"github.com/safednn/safednn/internal/op"
)

// eachFinished visits the elements of Finished, with the value that each should have and the size of its terms.
func eachFinished(o *op.Op, visit func(offset int, value, size float64)) {
	in, term, scaled := operand(o, o.Kind.Input()), operand(o, op.Term), scalingOf(o)
	channels := in.Shape[1]
	parallel(in.Len()/channels, channels, func(lo, hi int) {
		for i := lo * channels; i < hi*channels; i++ {
			first, second := scaled.apply(in.get(i), i%channels), term.get(i)
			if scaled.scale.Len() > channels {
				second = scaled.apply(second, channels+i%channels)
			}
			visit(i, choose(o.Has(op.Rectified), max(first+second, 0), first+second), math.Abs(first)+math.Abs(second)+1)
		}
	})
}

// finishNorm takes the step with which a convolution that [op.Key.FinishesNorm] begins, unless only a check or a later step
// is wanted, and returns the rest.
func finishNorm(o *op.Op) *op.Op {
	if finished := operand(o, op.Finished); !o.Has(op.Check | op.OnlySums) {
		eachFinished(o, func(offset int, value, _ float64) { finished.put(offset, value, false) })
		packSigns(operand(o, op.FinishedSigns), finished)
	}
	rest := *o
	rest.Key, rest.Ptr[o.Kind.Input()] = o.AfterNorm(), o.Ptr[op.Finished]
	return &rest
}

// checkFinished makes the first sample of a check NaN if any of Finished, or of its signs, is wrong.
func checkFinished(o *op.Op) {
	finished, signs, wrong := operand(o, op.Finished), operand(o, op.FinishedSigns), new(atomic.Bool)
	eachFinished(o, func(offset int, value, size float64) {
		got := finished.get(offset)
		if math.Abs(got-value) > 2*op.Roundoff(finished.DType)*size || signs.present() && (sign(signs, offset) == 1) != (got > 0) {
			wrong.Store(true)
		}
	})
	if wrong.Load() {
		elements[op.Sample](memoryAt(o.Ptr[op.Index], op.Float64, o.Axis))[0].Got = math.NaN()
	}
}
