package cpu

import (
	"math"

	"github.com/safednn/safednn/internal/op"
)

// evaluator returns a function that computes the Fn of a Map or a Reduce on a row whose runs 1 to 3 are A, B and C.
func evaluator(o *op.Op) func(r *row, buf *buffers) []float64 {
	if o.Fn <= op.Hardsigmoid && !o.Has(op.Gradient) {
		return func(r *row, buf *buffers) []float64 {
			sum := sumInputs(buf[0][:], buf[1][:], r)
			activate(o.Fn, o.Scalars[1], sum)
			return sum
		}
	}
	f := ternary(o)
	return func(r *row, buf *buffers) []float64 {
		a, b, c := load(buf[0][:], r[1]), load(buf[1][:], r[2]), load(buf[2][:], r[3])
		for i := range a {
			a[i] = f(a[i], b[i], c[i])
		}
		return a
	}
}

// sumInputs adds those of the runs 1 to 3 that are present.
func sumInputs[T number](sum, spare []T, r *row) []T {
	sum = load(sum, r[1])
	for _, term := range r[2:4] {
		if term.present() {
			for i, v := range load(spare, term) {
				sum[i] += v
			}
		}
	}
	return sum
}

// activate applies an activation in place.
func activate(fn op.Fn, slope float64, values []float64) {
	switch fn {
	case op.Identity:
	case op.ReLU: // too common for a call per element
		for i, v := range values {
			values[i] = max(v, 0)
		}
	default:
		f := activation(fn, slope)
		for i, v := range values {
			values[i] = f(v)
		}
	}
}

func activation(fn op.Fn, slope float64) func(float64) float64 {
	switch fn {
	case op.LeakyReLU:
		return func(x float64) float64 { return choose(x > 0, x, x*slope) }
	case op.ReLU6:
		return relu6
	case op.Sigmoid:
		return sigmoid
	case op.Tanh:
		return math.Tanh
	case op.GELU:
		return func(x float64) float64 { return x * normalCDF(x) }
	case op.SiLU:
		return func(x float64) float64 { return x * sigmoid(x) }
	case op.Hardswish:
		return func(x float64) float64 { return x * relu6(x+3) / 6 }
	default: // Hardsigmoid
		return func(x float64) float64 { return relu6(x+3) / 6 }
	}
}

// derivative returns the function that gives dy times the slope of an activation at x.
func derivative(fn op.Fn, slope float64) func(x, dy, _ float64) float64 {
	switch fn {
	case op.ReLU:
		return func(x, dy, _ float64) float64 { return choose(x <= 0, 0, dy) }
	case op.LeakyReLU:
		return func(x, dy, _ float64) float64 { return choose(x > 0, dy, dy*slope) }
	case op.ReLU6:
		return func(x, dy, _ float64) float64 { return choose(x <= 0 || x >= 6, 0, dy) }
	case op.Sigmoid:
		return func(x, dy, _ float64) float64 { return dy * sigmoid(x) * sigmoid(-x) }
	case op.Tanh:
		return func(x, dy, _ float64) float64 { c := math.Cosh(x); return dy / (c * c) }
	case op.GELU:
		return func(x, dy, _ float64) float64 {
			return dy * (normalCDF(x) + x*math.Exp(-x*x/2)/(math.Sqrt2*math.SqrtPi))
		}
	case op.SiLU:
		return func(x, dy, _ float64) float64 { s := sigmoid(x); return dy * s * (1 + x*(1-s)) }
	case op.Hardswish:
		return func(x, dy, _ float64) float64 { return choose(x <= -3, 0, choose(x < 3, dy*(x/3+0.5), dy)) }
	case op.Hardsigmoid:
		return func(x, dy, _ float64) float64 { return choose(x > -3 && x < 3, dy/6, 0) }
	default: // Identity
		return func(_, dy, _ float64) float64 { return dy }
	}
}

// ternary returns any Fn but a forward activation as a function of A, B and C.
func ternary(o *op.Op) func(a, b, c float64) float64 {
	s1, s2, gradient := o.Scalars[1], o.Scalars[2], o.Has(op.Gradient)
	hasB, hasC := o.Operands[op.B].Present(), o.Operands[op.C].Present()
	switch o.Fn {
	case op.Fill:
		return func(_, _, _ float64) float64 { return s1 }
	case op.Affine:
		return func(a, _, _ float64) float64 { return a*s1 + s2 }
	case op.Subtract:
		return func(a, b, _ float64) float64 { return a - b }
	case op.Multiply:
		return func(a, b, _ float64) float64 { return a * b }
	case op.Divide:
		if gradient {
			return func(a, b, c float64) float64 { return -c * (a / b / b) }
		}
		return func(a, b, _ float64) float64 { return a / b }
	case op.Fold:
		return func(a, b, c float64) float64 { return a * choose(hasB, b, 1) / math.Sqrt(c+s1) }
	case op.SquaredError:
		if gradient {
			return func(a, b, _ float64) float64 { return s1 * 2 * (a - b) }
		}
		return func(a, b, _ float64) float64 { return (a - b) * (a - b) }
	case op.Logistic:
		if gradient {
			return func(a, b, c float64) float64 { return s1 * ((1-b)*sigmoid(a) - choose(hasC, c, 1)*b*sigmoid(-a)) }
		}
		return func(a, b, c float64) float64 { return (1-b)*softplus(a) + choose(hasC, c, 1)*b*softplus(-a) }
	default:
		return derivative(o.Fn, s1)
	}
}

// choose selects between bit patterns, which compiles to a conditional move: a branch on the sign
// of an activation is mispredicted half of the time.
func choose(condition bool, yes, no float64) float64 {
	a, b := math.Float64bits(yes), math.Float64bits(no)
	if condition {
		b = a
	}
	return math.Float64frombits(b)
}

func relu6(x float64) float64     { return min(max(x, 0), 6) }
func sigmoid(x float64) float64   { return 1 / (1 + math.Exp(-x)) }
func softplus(x float64) float64  { return max(x, 0) + math.Log1p(math.Exp(-math.Abs(x))) }
func normalCDF(x float64) float64 { return math.Erfc(-x/math.Sqrt2) / 2 }
