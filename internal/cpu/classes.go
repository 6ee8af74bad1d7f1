package cpu

import (
	"math"

	"github.com/safednn/safednn/internal/op"
)

// logSoftmax replaces logits with their log-probabilities.
func logSoftmax(values []float64) {
	largest, total := math.Inf(-1), 0.0
	for _, v := range values {
		largest = max(largest, v)
	}
	for _, v := range values {
		total += math.Exp(v - largest)
	}
	logTotal := math.Log(total)
	for i, v := range values {
		values[i] = v - largest - logTotal
	}
}

func softmax(o *op.Op) {
	in, dy, out := operand(o, op.X), operand(o, op.DY), operand(o, op.Y)
	if o.Has(op.Gradient) {
		in, out = out, operand(o, op.DX)
	}
	lanes, n := newGrid(allAxes&^(1<<o.Axis), in, dy, out), in.Shape[o.Axis]
	parallel(lanes.points, 8*n, func(lo, hi int) {
		values, spare := make([]float64, n), make([]float64, n)
		for lane := lo; lane < hi; lane++ {
			at := lanes.point(lane)
			load(values, in.along(o.Axis, at[0]))
			if o.Has(op.Gradient) {
				softmaxGradient(values, load(spare, dy.along(o.Axis, at[1])), o.Has(op.Logarithm))
			} else if logSoftmax(values); !o.Has(op.Logarithm) {
				for i, v := range values {
					values[i] = math.Exp(v)
				}
			}
			store(out.along(o.Axis, at[2]), values, false)
		}
	})
}

// softmaxGradient replaces y with dx.
func softmaxGradient(y, dy []float64, logarithm bool) {
	total := 0.0
	for i, g := range dy {
		total += choose(logarithm, g, g*y[i])
	}
	for i, g := range dy {
		if logarithm {
			y[i] = g - math.Exp(y[i])*total
		} else {
			y[i] = y[i] * (g - total)
		}
	}
}

// lookups are the values of the operand Index in logical order.
type lookups []int64

func readIndex(o *op.Op) lookups {
	index := operand(o, op.Index)
	values := make(lookups, index.Len())
	for i := range values {
		values[i] = get[int64](index.memory, index.logical(i, allAxes))
	}
	return values
}

// refuse replaces each value that is not in [0, limit) with outside, and returns the first.
// Values equal to ignore are replaced too, but are no error.
func (l lookups) refuse(limit int, ignore float64) (first *op.BadData) {
	for i, v := range l {
		if float64(v) == ignore {
			l[i] = outside
		} else if v < 0 || v >= int64(limit) {
			if l[i] = outside; first == nil {
				first = &op.BadData{Position: int64(i), Value: v, Limit: int64(limit)}
			}
		}
	}
	return first
}

func crossEntropy(o *op.Op) *op.BadData {
	x, dx, w := operand(o, op.X), operand(o, op.DX), operand(o, op.W)
	classes, smoothing, labels := x.Shape[1], o.Scalars[1], readIndex(o)
	bad := labels.refuse(classes, o.Scalars[0])
	weights := make([]float64, classes)
	for c := range weights {
		weights[c] = w.getOr(c, 1)
	}
	divisor := 1.0
	if o.Has(op.Averaged) {
		divisor = 0
		for _, label := range labels {
			if label != outside {
				divisor += weights[label]
			}
		}
	}
	const samples = allAxes &^ 0b10
	losses := make([]float64, len(labels))
	parallel(len(labels), 8*classes, func(lo, hi int) {
		values, target := make([]float64, classes), make([]float64, classes)
		for i := lo; i < hi; i++ {
			if label := labels[i]; label == outside {
				clear(values)
			} else {
				for c, weight := range weights {
					target[c] = smoothing / float64(classes) * weight
				}
				target[label] += (1 - smoothing) * weights[label]
				losses[i] = entropy(load(values, x.along(1, x.logical(i, samples))), target, divisor)
			}
			store(dx.along(1, dx.logical(i, samples)), values, false)
		}
	})
	set(operand(o, op.Y).memory, 0, sum(losses)/divisor)
	return bad
}

// entropy returns the loss of logits against a weighted target, and replaces them with its gradient over divisor.
func entropy(logits, target []float64, divisor float64) (loss float64) {
	logSoftmax(logits)
	mass := sum(target)
	for c, logP := range logits {
		if target[c] != 0 { // a class that is masked with -Inf costs nothing
			loss -= target[c] * logP
		}
		logits[c] = (math.Exp(logP)*mass - target[c]) / divisor
	}
	return loss
}

func embed(o *op.Op) *op.BadData {
	w, y, rows := operand(o, op.W), operand(o, op.Y), readIndex(o)
	bad, width := rows.refuse(w.Shape[0], math.NaN()), w.Shape[1]
	parallel(len(rows), width, func(lo, hi int) {
		values := make([]float64, width)
		for i := lo; i < hi; i++ {
			if rows[i] == outside {
				clear(values)
			} else {
				load(values, w.along(1, int(rows[i])*width))
			}
			store(y.along(y.Rank-1, i*width), values, false)
		}
	})
	return bad
}

// embedGradient sums the uses of a row before it adds them, so that a half type is rounded once.
func embedGradient(o *op.Op) {
	dw, dy, rows := operand(o, op.DW), operand(o, op.DY), readIndex(o)
	rows.refuse(dw.Shape[0], o.Scalars[0])
	uses := map[int64][]int{}
	for i, index := range rows {
		uses[index] = append(uses[index], i)
	}
	delete(uses, outside)
	last, width := dy.Rank-1, dw.Shape[1]
	total, spare := make([]float64, width), make([]float64, width)
	for index, positions := range uses {
		clear(total)
		for _, i := range positions {
			for d, v := range load(spare, dy.along(last, dy.logical(i, allAxes&^(1<<last)))) {
				total[d] += v
			}
		}
		store(dw.along(1, int(index)*width), total, true)
	}
}
