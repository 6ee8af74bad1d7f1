package cpu

import (
	"math"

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

// slide runs a Pool or a Resample, one plane (a channel of a sample) at a time.
func slide(o *op.Op, reachOf func(o *op.Op, axis, i, in, out int) reach) {
	x, in, out := volume(o, op.X), volume(o, op.X), volume(o, op.Y)
	gradient := o.Has(op.Gradient)
	if gradient {
		in, out = volume(o, op.DX), volume(o, op.DY)
	}
	if in.Len() == 0 {
		eachRow(func(r *row, buf *buffers) { store(r[0], buf[0][:r[0].n], false) }, volume(o, op.Y))
		return
	}
	var reaches [3][]reach
	stride := 1
	for axis := 2; axis >= 0; axis-- {
		reaches[axis] = make([]reach, out.Shape[2+axis])
		for i := range reaches[axis] {
			r := reachOf(o, axis, i, in.Shape[2+axis], out.Shape[2+axis])
			r.first, r.step = r.first*stride, r.step*stride
			reaches[axis][i] = r
		}
		stride *= in.Shape[2+axis]
	}
	inPlanes, outPlanes, xPlanes := newPlanes(in), newPlanes(out), newPlanes(x)
	parallel(in.Shape[0]*in.Shape[1], inPlanes.points+outPlanes.points, func(lo, hi int) {
		inputs, outputs := make([]float64, inPlanes.points), make([]float64, outPlanes.points)
		from := make([]int, len(outputs))
		for plane := lo; plane < hi; plane++ {
			if o.Fn == op.Max {
				maxima(&reaches, xPlanes.load(plane, inputs), outputs, from)
			} else if !gradient {
				blend(&reaches, xPlanes.load(plane, inputs), outputs)
			}
			if !gradient {
				outPlanes.store(plane, outputs)
				continue
			}
			if dy := outPlanes.load(plane, outputs); o.Fn == op.Max {
				route(from, inputs, dy)
			} else {
				spread(&reaches, inputs, dy)
			}
			inPlanes.store(plane, inputs)
		}
	})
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
		for i, w := range reaches[2] {
			for k := range w.count {
				y[out+i] += weight * w.weight(k) * x[in+w.first+k*w.step]
			}
		}
	})
}

// spread is the transpose of blend.
func spread(reaches *[3][]reach, dx, dy []float64) {
	clear(dx)
	eachLine(reaches, func(in, out int, weight float64) {
		for i, w := range reaches[2] {
			for k := range w.count {
				dx[in+w.first+k*w.step] += weight * w.weight(k) * dy[out+i]
			}
		}
	})
}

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

// route gives each output's gradient to the input that it took.
func route(from []int, dx, dy []float64) {
	clear(dx)
	for i, at := range from {
		if at != outside {
			dx[at] += dy[i]
		}
	}
}

// planes copies the planes of a volume to and from dense arrays.
type planes struct {
	*tensor
	points int
	lines  []run // those of the first plane, in row-major order
}

func newPlanes(t *tensor) planes {
	p := planes{tensor: t, points: product(t.spatial())}
	for d := range t.Shape[2] {
		for h := range t.Shape[3] {
			line := t.along(4, t.offset(0, [3]int{d, h, 0}))
			if last := len(p.lines) - 1; last >= 0 && p.lines[last].at+p.lines[last].n*line.step == line.at {
				p.lines[last].n += line.n
			} else {
				p.lines = append(p.lines, line)
			}
		}
	}
	return p
}

func (p planes) start(plane int) int {
	return plane/p.Shape[1]*p.Strides[0] + plane%p.Shape[1]*p.Strides[1]
}

func (p planes) load(plane int, dense []float64) []float64 {
	rest := dense
	for _, line := range p.lines {
		line.at += p.start(plane)
		rest = rest[len(load(rest, line)):]
	}
	return dense
}

func (p planes) store(plane int, dense []float64) {
	for _, line := range p.lines {
		line.at += p.start(plane)
		store(line, dense[:line.n], false)
		dense = dense[line.n:]
	}
}
