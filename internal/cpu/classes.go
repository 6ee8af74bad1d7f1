package cpu

import (
	"cmp"
	"math"
	"slices"

	"github.com/safednn/safednn/internal/cpu/simd"
	"github.com/safednn/safednn/internal/op"
)

// normalizer turns logits into log-probabilities.
type normalizer struct{ largest, logTotal float64 }

func normalizerOf(logits run, buf *buffers) normalizer {
	largest, total := math.Inf(-1), 0.0
	for _, piece := range logits.pieces {
		for _, v := range load(buf[0][:], piece) {
			largest = max(largest, v)
		}
	}
	for _, piece := range logits.pieces {
		for _, v := range load(buf[0][:], piece) {
			total += math.Exp(shifted(v, largest))
		}
	}
	if math.IsInf(largest, 1) && total > 1 { // with +Inf twice there is no limit
		total = math.NaN()
	}
	return normalizer{largest, math.Log(total)}
}

func (n normalizer) logProbability(logit float64) float64 {
	return shifted(logit, n.largest) - n.logTotal
}

// shifted is a logit less the largest. A largest one of +Inf gives 0 like any other.
func shifted(logit, largest float64) float64 {
	return choose(logit == largest && largest > 0, 0, logit-largest)
}

func softmax(o *op.Op) {
	in, dy, out := operand(o, op.X), operand(o, op.DY), operand(o, op.Y)
	if o.Has(op.Gradient) {
		in, out = out, operand(o, op.DX)
	}
	lanes, n := newGrid(allAxes&^(1<<o.Axis), in, dy, out), in.Shape[o.Axis]
	parallel(lanes.points, 8*n, func(lo, hi int) {
		buf := new(buffers)
		for lane := lo; lane < hi; lane++ {
			at := lanes.point(lane)
			from, to := in.along(o.Axis, at[0]), out.along(o.Axis, at[2])
			if o.Has(op.Gradient) {
				softmaxGradient(to, from, dy.along(o.Axis, at[1]), o.Has(op.Logarithm), buf)
			} else {
				softmaxLane(to, from, o.Has(op.Logarithm), buf)
			}
		}
	})
}

func softmaxLane(y, x run, logarithm bool, buf *buffers) {
	n := normalizerOf(x, buf)
	for first, piece := range x.pieces {
		values := load(buf[0][:], piece)
		for i, v := range values {
			values[i] = n.logProbability(v)
			if !logarithm {
				values[i] = math.Exp(values[i])
			}
		}
		store(y.part(first), values, false)
	}
}

func softmaxGradient(dx, y, dy run, logarithm bool, buf *buffers) {
	total := 0.0
	for first, piece := range y.pieces {
		values := load(buf[0][:], piece)
		for i, g := range load(buf[1][:], dy.part(first)) {
			total += choose(logarithm, g, g*values[i])
		}
	}
	for first, piece := range y.pieces {
		values := load(buf[0][:], piece)
		for i, g := range load(buf[1][:], dy.part(first)) {
			if logarithm {
				values[i] = g - math.Exp(values[i])*total
			} else {
				values[i] *= g - total
			}
		}
		store(dx.part(first), values, false)
	}
}

// lookups are the values of the operand Index, in logical order. Those equal to ignore count for nothing.
type lookups struct {
	*tensor
	limit  int
	ignore float64
}

func (l lookups) value(i int) int64 { return get[int64](l.memory, l.logical(i, allAxes)) }

// at returns the i-th value, or outside if it is ignored or not in [0, limit).
func (l lookups) at(i int) int {
	if v := l.value(i); float64(v) != l.ignore && v >= 0 && v < int64(l.limit) {
		return int(v)
	}
	return outside
}

// refused returns the first value that is neither in [0, limit) nor ignored.
func (l lookups) refused() *op.BadData {
	for i := range l.Len() {
		if l.at(i) == outside && float64(l.value(i)) != l.ignore {
			return &op.BadData{Position: int64(i), Value: l.value(i), Limit: int64(l.limit)}
		}
	}
	return nil
}

// entropy is the settings of a cross-entropy.
type entropy struct {
	weights            *tensor
	smoothing, divisor float64
	scale              float64 // of the gradient
}

func crossEntropy(o *op.Op) *op.BadData {
	x, dx := operand(o, op.X), operand(o, op.DX)
	labels := lookups{operand(o, op.Index), x.Shape[1], o.Scalars[0]}
	e, count := entropy{weights: operand(o, op.W), smoothing: o.Scalars[1], divisor: 1, scale: operand(o, op.DY).getOr(0, 1)}, labels.Len()
	if o.Has(op.Averaged) {
		e.divisor = e.totalWeight(labels, 0, count)
	}
	const samples, batch = allAxes &^ 0b10, 1 << 14
	total, losses := 0.0, make([]float64, min(count, batch))
	for start := 0; start < count; start += batch {
		losses = losses[:min(batch, count-start)]
		parallel(len(losses), 8*labels.limit, func(lo, hi int) {
			buf := new(buffers)
			for i := start + lo; i < start+hi; i++ {
				gradient := dx.along(1, dx.logical(i, samples))
				losses[i-start] = e.sample(gradient, x.along(1, x.logical(i, samples)), labels.at(i), buf)
			}
		})
		total += simd.Sum(losses)
	}
	set(operand(o, op.Y).memory, 0, total/e.divisor)
	return labels.refused()
}

// totalWeight adds up the weights of a range of labels by halves. In one running sum their rounding errors would not cancel,
// as the same few values recur.
func (e entropy) totalWeight(labels lookups, start, end int) (total float64) {
	if end-start > 16 {
		middle := start + (end-start)/2
		return e.totalWeight(labels, start, middle) + e.totalWeight(labels, middle, end)
	}
	for i := start; i < end; i++ {
		if label := labels.at(i); label != outside {
			total += e.weights.getOr(label, 1)
		}
	}
	return total
}

// sample returns the loss of one sample's logits, and stores its gradient over the divisor.
func (e entropy) sample(dx, logits run, label int, buf *buffers) (loss float64) {
	if label == outside {
		for _, piece := range dx.pieces {
			store(piece, load(buf[0][:], run{n: piece.n}), false)
		}
		return 0
	}
	share := e.smoothing / float64(logits.n)
	target := func(class int) float64 {
		weight := e.weights.getOr(class, 1)
		return share*weight + choose(class == label, (1-e.smoothing)*weight, 0)
	}
	n, mass := normalizerOf(logits, buf), 0.0
	for class := range logits.n {
		mass += target(class)
	}
	for first, piece := range logits.pieces {
		values := load(buf[0][:], piece)
		for i, v := range values {
			logP, wanted := n.logProbability(v), target(first+i)
			if wanted != 0 { // a class that is masked with -Inf costs nothing
				loss -= wanted * logP
			}
			values[i] = (math.Exp(logP)*mass - wanted) / e.divisor * e.scale
		}
		store(dx.part(first), values, false)
	}
	return loss
}

func embed(o *op.Op) *op.BadData {
	w, y := operand(o, op.W), operand(o, op.Y)
	rows, width := lookups{operand(o, op.Index), w.Shape[0], math.NaN()}, w.Shape[1]
	parallel(rows.Len(), width, func(lo, hi int) {
		buf := new(buffers)
		for i := lo; i < hi; i++ {
			from := run{n: width} // zeros
			if index := rows.at(i); index != outside {
				from = w.along(1, index*width)
			}
			for first, piece := range y.along(y.Rank-1, i*width).pieces {
				store(piece, load(buf[0][:], from.part(first)), false)
			}
		}
	})
	return rows.refused()
}

// embedGradient sums the uses of a row before it adds them, so that a half type is rounded once.
func embedGradient(o *op.Op, s *scratch) {
	dw, dy := operand(o, op.DW), operand(o, op.DY)
	rows, width, last := lookups{operand(o, op.Index), dw.Shape[0], o.Scalars[0]}, dw.Shape[1], dy.Rank-1
	type use struct{ row, position int }
	uses, ok := take[use](s, rows.Len())
	if !ok {
		return
	}
	for i := range uses {
		uses[i] = use{rows.at(i), i}
	}
	uses = slices.DeleteFunc(uses, func(u use) bool { return u.row == outside })
	slices.SortFunc(uses, func(a, b use) int { return cmp.Or(cmp.Compare(a.row, b.row), cmp.Compare(a.position, b.position)) })
	buf := new(buffers)
	for len(uses) > 0 {
		n := 1
		for n < len(uses) && uses[n].row == uses[0].row {
			n++
		}
		for first, piece := range dw.along(1, uses[0].row*width).pieces {
			total := buf[0][:piece.n]
			clear(total)
			for _, u := range uses[:n] {
				for d, v := range load(buf[1][:], dy.along(last, dy.logical(u.position, allAxes&^(1<<last))).part(first)) {
					total[d] += v
				}
			}
			store(piece, total, true)
		}
		uses = uses[n:]
	}
}
