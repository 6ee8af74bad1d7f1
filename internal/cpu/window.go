package cpu

import (
	"iter"
	"math"
	"slices"

	"github.com/safednn/safednn/internal/cpu/simd"
	"github.com/safednn/safednn/internal/op"
)

// reach is the inputs that one output reads along one axis. Pooling, resampling and padding differ only in these.
type reach struct {
	first, step, count int
	head, tail         float64 // the weight of the first input, and of each other one
}

func (r *reach) weight(i int) float64 { return choose(i == 0, r.head, r.tail) }

// poolReach returns the window of output i of out, along an axis with in inputs.
func poolReach(o *op.Op, axis, i, in, out int) reach {
	if o.Has(op.Adaptive) {
		first := i * in / out
		count := ceilDiv((i+1)*in, out) - first
		return reach{first, 1, count, 1 / float64(count), 1 / float64(count)}
	}
	start, step := i*o.Stride[axis]-o.Pad[axis], o.Dilation[axis]
	tapsBefore := func(limit int) int { return min(o.Kernel[axis], ceilDiv(max(limit-start, 0), step)) }
	count := tapsBefore(in) - tapsBefore(0)
	divisor := count
	if o.Has(op.CountPadding) {
		divisor = tapsBefore(in + o.Pad[axis])
	}
	return reach{start + tapsBefore(0)*step, step, count, 1 / float64(divisor), 1 / float64(divisor)}
}

// resampleReach is like poolReach.
func resampleReach(o *op.Op, axis, i, in, out int) reach {
	at := i - o.Pad[axis]
	switch o.Fn {
	case op.Linear:
		source := max((float64(i)+0.5)*float64(in)/float64(out)-0.5, 0)
		if o.Has(op.AlignCorners) {
			source = float64(i) * float64(in-1) / float64(max(out-1, 1))
		}
		at = int(source)
		if fraction := source - float64(at); fraction > 0 && at+1 < in {
			return reach{at, 1, 2, 1 - fraction, fraction}
		}
	case op.Nearest:
		switch out {
		case in:
			at = i
		case 2 * in:
			at = i / 2
		default: // PyTorch's choice of neighbour depends on this rounding
			at = int(float32(i) * (float32(in) / float32(out)))
		}
	case op.Reflect:
		at = max(at, -at)
		at = min(at, 2*(in-1)-at)
	case op.Circular:
		at = (at%in + in) % in
	}
	return reach{first: max(0, min(at, in-1)), count: 1, head: 1}
}

// boxPoints bounds the outputs that are computed together, and with them all scratch but a plane of inputs.
const boxPoints = 1 << 13

// box is a part of a plane.
type box struct{ first, size [3]int }

// boxes yields the parts of a plane that is not empty, in row-major order.
func boxes(plane [3]int) iter.Seq[box] {
	var most, counts [3]int
	for room, a := boxPoints, 2; a >= 0; a-- {
		most[a] = min(plane[a], room)
		counts[a], room = ceilDiv(plane[a], most[a]), room/most[a]
	}
	return func(yield func(box) bool) {
		for i := range product(counts) {
			var b box
			index, _ := unravel(i, counts)
			for a := range index {
				b.first[a] = index[a] * most[a]
				b.size[a] = min(most[a], plane[a]-b.first[a])
			}
			if !yield(b) {
				return
			}
		}
	}
}

// slider is one goroutine's part of a Pool or a Resample.
type slider struct {
	*op.Op
	reachOf    func(o *op.Op, axis, i, in, out int) reach
	x, in, out *tensor // in and out are X and Y, or their gradients
	marks      *tensor
	scaled     scaling

	inputs, sums []float64 // a plane of X if it is read, and of DX if that is written
	box          box
	reaches      [3][]reach // of the box's outputs, in a dense plane
	outputs      []float64
	from         []int // for a maximum, the input that each output takes
}

// slide runs a Pool or a Resample, one plane (a channel of a sample) at a time.
func slide(o *op.Op, s *scratch, reachOf func(o *op.Op, axis, i, in, out int) reach) {
	shared := slider{Op: o, reachOf: reachOf, x: volume(o, op.X), in: volume(o, op.X), out: volume(o, op.Y), marks: volume(o, op.Index), scaled: scalingOf(o)}
	result := shared.out
	if o.Has(op.Gradient) {
		shared.in, shared.out = volume(o, op.DX), volume(o, op.DY)
		result = shared.in
	}
	if shared.in.Len() == 0 || shared.out.Len() == 0 {
		eachRow(func(r *row, buf *buffers) { store(r[0], buf[0][:r[0].n], false) }, result)
		return
	}
	planes, inPoints, outPoints := shared.in.Shape[0]*shared.in.Shape[1], product(shared.in.spatial()), product(shared.out.spatial())
	inputs, sums := inPoints, 0
	if o.Has(op.Gradient) {
		inputs, sums = 0, inPoints
	}
	if o.Fn == op.Max && shared.x.present() {
		inputs = inPoints
	}
	workers := min(workersFor(planes, inPoints+outPoints), s.workers(8*(inputs+sums)))
	dense, ok := take[float64](s, workers*(inputs+sums))
	if !ok {
		return
	}
	share(planes, workers, func(worker, lo, hi int) {
		w, mine := shared, dense[worker*(inputs+sums):]
		w.inputs, w.sums = mine[:inputs], mine[inputs:][:sums]
		w.outputs, w.from = make([]float64, min(outPoints, boxPoints)), make([]int, min(outPoints, boxPoints))
		for plane := lo; plane < hi; plane++ {
			w.computePlane(plane)
		}
	})
}

func (w *slider) computePlane(plane int) {
	whole, gradient := box{size: w.in.spatial()}, w.Has(op.Gradient)
	if len(w.inputs) > 0 {
		w.x.loadBox(plane, whole, w.inputs)
		w.scaleInputs(plane % w.x.Shape[1])
	}
	clear(w.sums)
	for b := range boxes(w.out.spatial()) {
		w.moveTo(b)
		outputs := w.outputs[:product(b.size)]
		switch d, h, x := &w.reaches[0][0], &w.reaches[1][0], &w.reaches[2][0]; {
		case gradient && w.marks.present():
			w.loadMarks(plane, outputs)
		case w.Fn == op.Max:
			maxima(&w.reaches, w.inputs, outputs, w.from)
		case gradient:
		case w.Kind == op.Pool && len(outputs) == 1 && d.count*h.count*x.count == len(w.inputs): // a global average
			outputs[0] = d.head * h.head * x.head * simd.Sum(w.inputs)
		default:
			blend(&w.reaches, w.inputs, outputs)
		}
		if !gradient {
			w.out.storeBox(plane, b, outputs)
			w.storeMarks(plane, outputs)
			continue
		}
		w.out.loadBox(plane, b, outputs)
		if w.Fn == op.Max {
			route(w.from[:len(outputs)], w.sums, outputs)
		} else {
			spread(&w.reaches, w.sums, outputs)
		}
	}
	if gradient {
		w.in.storeBox(plane, whole, w.sums)
	}
}

// moveTo finds the reaches of a box, along the axes where it differs from the last.
func (w *slider) moveTo(b box) {
	for stride, axis := 1, 2; axis >= 0; axis-- {
		in, out := w.in.Shape[2+axis], w.out.Shape[2+axis]
		if b.first[axis] != w.box.first[axis] || b.size[axis] != w.box.size[axis] {
			w.reaches[axis] = slices.Grow(w.reaches[axis][:0], b.size[axis])
			for i := range b.size[axis] {
				r := w.reachOf(w.Op, axis, b.first[axis]+i, in, out)
				r.first, r.step = r.first*stride, r.step*stride
				w.reaches[axis] = append(w.reaches[axis], r)
			}
		}
		stride *= in
	}
	w.box = b
}

// eachLine visits every line of inputs that a line of outputs reads, in row-major order. It passes
// the offsets of both in their planes, and the weight of the first two axes.
func eachLine(reaches *[3][]reach, visit func(in, out int, weight float64)) {
	out := 0
	for _, d := range reaches[0] {
		for _, h := range reaches[1] {
			for i := range d.count {
				for j := range h.count {
					visit(d.first+i*d.step+h.first+j*h.step, out, d.weight(i)*h.weight(j))
				}
			}
			out += len(reaches[2])
		}
	}
}

// blend computes each output as the weighted sum of its inputs.
func blend(reaches *[3][]reach, x, y []float64) {
	clear(y)
	eachLine(reaches, func(in, out int, weight float64) {
		for i := range reaches[2] {
			w := &reaches[2][i]
			for k := range w.count {
				y[out+i] += weight * w.weight(k) * x[in+w.first+k*w.step]
			}
		}
	})
}

// spread adds the transpose of blend to dx.
func spread(reaches *[3][]reach, dx, dy []float64) {
	eachLine(reaches, func(in, out int, weight float64) {
		for i, w := range reaches[2] {
			for k := range w.count {
				dx[in+w.first+k*w.step] += weight * w.weight(k) * dy[out+i]
			}
		}
	})
}

// outside stands for an offset in the padding.
const outside = -1

// maxima finds the input that each output takes: the first maximum or, like PyTorch, the last NaN.
// An output with no inputs gets -Inf, from outside.
func maxima(reaches *[3][]reach, x, y []float64, from []int) {
	for i := range y {
		y[i], from[i] = math.Inf(-1), outside
	}
	eachLine(reaches, func(in, out int, _ float64) {
		x, y, from := x, y[out:], from[out:]
		for i := range reaches[2] {
			w, largest, best := &reaches[2][i], y[i], from[i]
			for k := range w.count {
				at := in + w.first + k*w.step
				v := x[at]
				if best == outside || math.IsNaN(v) {
					largest, best = v, at
				}
				if v > largest { // on its own, so that it needs no branch
					best = at
				}
				largest = max(largest, v)
			}
			y[i], from[i] = largest, best
		}
	})
}

// route adds each output's gradient to the input that it took.
func route(from []int, dx, dy []float64) {
	for i, at := range from {
		if at != outside {
			dx[at] += dy[i]
		}
	}
}

// lines yields the lines of a box in one plane of a volume, in row-major order. Those that are evenly spaced are joined.
func (t *tensor) lines(plane int, b box) iter.Seq[run] {
	return func(yield func(run) bool) {
		start := t.offset(plane/t.Shape[1], b.first) + plane%t.Shape[1]*t.Strides[1]
		height, length := b.size[1], b.size[2]
		if t.Strides[3] == length*t.Strides[4] {
			height, length = 1, height*length
		}
		for d := range b.size[0] {
			for h := range height {
				if !yield(run{t.memory, start + d*t.Strides[2] + h*t.Strides[3], t.Strides[4], length}) {
					return
				}
			}
		}
	}
}

func (t *tensor) loadBox(plane int, b box, dense []float64) {
	for line := range t.lines(plane, b) {
		dense = dense[len(load(dense, line)):]
	}
}

func (t *tensor) storeBox(plane int, b box, dense []float64) {
	for line := range t.lines(plane, b) {
		store(line, dense[:line.n], false)
		dense = dense[line.n:]
	}
}
