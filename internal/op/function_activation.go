package op

import "math"

// The activations. They pass NaN on, take their limits at the infinities, and have PyTorch's gradients at the corners.
const (
	Identity Fn = iota + firstActivation // and so the sum of A, B and C
	ReLU
	LeakyReLU // with the slope S1
	ReLU6
	Sigmoid
	Tanh
	GELU // the exact one
	SiLU
	Hardswish
	Hardsigmoid
	GELUTanh
	ELU // with the factor S1
	SELU
	Softplus
	Mish
	PReLU // of A, with the slope B

	preluSlopeGradient
)

// The constants of SELU and of GELUTanh.
const (
	seluScale = 1.0507009873554804934
	seluAlpha = 1.6732632423543772848 * seluScale
	geluScale = 1.5957691216057307118 // twice the root of 2/pi
	geluCubic = 0.044715
)

var activations = map[Fn]*Function{
	Identity: {
		Name: "add", Takes: Floats | Integers,
		value:       Formula{Inputs: 1, Float: copyLoop[float64], Int: copyLoop[int64], CUDA: "a"},
		gradient:    chain(func(_, dy, _, _ float64) float64 { return dy }, "b"),
		derivatives: []*Derivative{by(Identity, inDY), by(Identity, inDY), by(Identity, inDY)},
	},
	ReLU: {
		Name: "relu", Takes: Floats,
		value:    Formula{Inputs: 1, Float: reluLoop, CUDA: "relu(a)"},
		gradient: chain(func(x, dy, _, _ float64) float64 { return Choose(x <= 0, 0, dy) }, "a <= 0 ? 0 : b"),
	},
	LeakyReLU: {
		Name: "leaky_relu", Takes: Floats, Scalars: 1,
		value:    Formula{Inputs: 1, Float: scaled(func(x, slope, _ float64) float64 { return leaky(x, slope) }), CUDA: "a > 0 ? a : weighted(s1, a)"},
		gradient: chain(func(x, dy, slope, _ float64) float64 { return Choose(x > 0, dy, dy*slope) }, "a > 0 ? b : b * s1"),
	},
	ReLU6: {
		Name: "relu6", Takes: Floats,
		value:    Formula{Inputs: 1, Float: unary(relu6), CUDA: "relu6(a)"},
		gradient: chain(func(x, dy, _, _ float64) float64 { return Choose(x <= 0 || x >= 6, 0, dy) }, "a <= 0 || a >= 6 ? 0 : b"),
	},
	Sigmoid: {
		Name: "sigmoid", Takes: Floats,
		value:    Formula{Inputs: 1, Float: unary(sigmoid), CUDA: "sigmoid(a)", Half: "half_sigmoid(a)"},
		gradient: chain(func(x, dy, _, _ float64) float64 { return dy * sigmoidSlope(x) }, "b * sigmoid_slope(a)"),
	},
	Tanh: {
		Name: "tanh", Takes: Floats,
		value:    Formula{Inputs: 1, Float: unary(math.Tanh), CUDA: "tanh(a)"},
		gradient: chain(func(x, dy, _, _ float64) float64 { return dy * 4 * sigmoidSlope(2*x) }, "b * 4 * sigmoid_slope(2 * a)"),
	},
	GELU: {
		Name: "gelu", Takes: Floats,
		value: Formula{
			Inputs: 1, Float: unary(func(x float64) float64 { return weighted(normalCDF(x), x) }),
			CUDA: "weighted(normal_cdf(a), a)", Half: "half_gelu<Stored>(a)",
		},
		gradient: chain(func(x, dy, _, _ float64) float64 {
			return dy * (normalCDF(x) + weighted(math.Exp(-x*x/2), x)/(math.Sqrt2*math.SqrtPi))
		}, "b * (normal_cdf(a) + weighted(exp(-a * a / 2), a) * N(0.39894228040143267794))").withHalf("b * half_gelu_slope(a)"),
	},
	SiLU: {
		Name: "silu", Takes: Floats,
		value: Formula{
			Inputs: 1, Float: unary(func(x float64) float64 { return weighted(sigmoid(x), x) }),
			CUDA: "weighted(sigmoid(a), a)", Half: "half_gated(a, a)",
		},
		gradient: chain(func(x, dy, _, _ float64) float64 {
			s := sigmoid(x)
			return dy * (s + weighted(s*(1-s), x))
		}, "b * (sigmoid(a) + weighted(sigmoid(a) * (1 - sigmoid(a)), a))"),
	},
	Hardswish: {
		Name: "hardswish", Takes: Floats,
		value: Formula{
			Inputs: 1, Float: unary(func(x float64) float64 { return max(x, -3) * relu6(x+3) / 6 }),
			CUDA: "a <= -3 ? 0 : a * (relu6(a + 3) * N(1 / 6.0))",
		},
		gradient: chain(func(x, dy, _, _ float64) float64 { return Choose(x <= -3, 0, Choose(x < 3, dy*(x+1.5)/3, dy)) },
			"a <= -3 ? 0 : a < 3 ? b * ((a + N(1.5)) * N(1 / 3.0)) : b"),
	},
	Hardsigmoid: {
		Name: "hardsigmoid", Takes: Floats,
		value:    Formula{Inputs: 1, Float: unary(func(x float64) float64 { return relu6(x+3) / 6 }), CUDA: "relu6(a + 3) * N(1 / 6.0)"},
		gradient: chain(func(x, dy, _, _ float64) float64 { return Choose(x > -3 && x < 3, dy/6, 0) }, "a > -3 && a < 3 ? b * N(1 / 6.0) : 0"),
	},
	// As a sigmoid it keeps its precision in the tail, where 1 + tanh would not.
	GELUTanh: {
		Name: "gelu_tanh", Takes: Floats,
		value: Formula{
			Inputs: 1, Float: unary(func(x float64) float64 { return weighted(sigmoid(geluLogit(x)), x) }),
			CUDA: "weighted(sigmoid(gelu_logit(a)), a)", Half: "half_gated(a, gelu_logit(a))",
		},
		gradient: chain(func(x, dy, _, _ float64) float64 {
			return dy * (sigmoid(geluLogit(x)) + weighted(sigmoidSlope(geluLogit(x)), x*geluScale*(1+3*geluCubic*x*x)))
		}, "b * (sigmoid(gelu_logit(a)) + weighted(sigmoid_slope(gelu_logit(a)), a * N(1.5957691216057307118) * (1 + N(3 * 0.044715) * a * a)))"),
	},
	ELU: {
		Name: "elu", Takes: Floats, Scalars: 1,
		value: Formula{
			Inputs: 1, Float: scaled(func(x, alpha, _ float64) float64 { return Choose(x > 0, x, alpha*math.Expm1(x)) }),
			CUDA: "a > 0 ? a : s1 * expm1(a)",
		},
		gradient: chain(func(x, dy, alpha, _ float64) float64 { return dy * Choose(x <= 0, alpha*math.Exp(x), 1) }, "a <= 0 ? b * s1 * exp(a) : b"),
	},
	SELU: {
		Name: "selu", Takes: Floats,
		value: Formula{
			Inputs: 1, Float: unary(func(x float64) float64 { return Choose(x > 0, seluScale*x, seluAlpha*math.Expm1(x)) }),
			CUDA: "a > 0 ? N(1.0507009873554804934) * a : N(1.7580993408473768599) * expm1(a)",
		},
		gradient: chain(func(x, dy, _, _ float64) float64 { return dy * Choose(x <= 0, seluAlpha*math.Exp(x), seluScale) },
			"b * (a <= 0 ? N(1.7580993408473768599) * exp(a) : N(1.0507009873554804934))"),
	},
	Softplus: {
		Name: "softplus", Takes: Floats,
		value:    Formula{Inputs: 1, Float: unary(softplus), CUDA: "softplus(a)"},
		gradient: chain(func(x, dy, _, _ float64) float64 { return dy * sigmoid(x) }, "b * sigmoid(a)"),
	},
	Mish: {
		Name: "mish", Takes: Floats,
		value: Formula{Inputs: 1, Float: unary(func(x float64) float64 { return weighted(math.Tanh(softplus(x)), x) }), CUDA: "weighted(tanh_softplus(a), a)"},
		gradient: chain(func(x, dy, _, _ float64) float64 {
			t := math.Tanh(softplus(x))
			return dy * (t + weighted(sigmoid(x)*(1-t*t), x))
		}, "b * (tanh_softplus(a) + weighted(sigmoid(a) * (1 - tanh_softplus(a) * tanh_softplus(a)), a))"),
	},
	PReLU: {
		Name: "parametric_relu", Takes: Floats, roles: [3]string{1: "slope"},
		value: Formula{Inputs: 2, Float: binary(leaky), CUDA: "a > 0 ? a : weighted(b, a)"},
		gradient: Formula{
			Inputs: 3, Float: ternary(func(x, slope, dy, _ float64) float64 { return Choose(x > 0, dy, dy*slope) }),
			CUDA: "a > 0 ? c : c * b",
		},
		derivatives: []*Derivative{byGradient(PReLU, inA, inB, inDY), by(preluSlopeGradient, inA, inDY)},
	},
	preluSlopeGradient: {
		Name: "the gradient of parametric_relu's slope", roles: [3]string{1: "dy"},
		value: chain(func(x, dy, _, _ float64) float64 { return Choose(x > 0, 0, x*dy) }, "a > 0 ? 0 : a * b"),
	},
}

// The loops that are too common for a call per element.

func copyLoop[T float64 | int64](out, a, _, _ []T, _, _ T) { copy(out, a) } // free if out is a

func reluLoop(out, a, _, _ []float64, _, _ float64) {
	i := 0
	for ; i+4 <= len(a); i += 4 {
		y, x := (*[4]float64)(out[i:i+4]), (*[4]float64)(a[i:i+4])
		y[0], y[1], y[2], y[3] = relu(x[0]), relu(x[1]), relu(x[2]), relu(x[3])
	}
	for ; i < len(a); i++ {
		out[i] = relu(a[i])
	}
}

// relu works on the bits, in which v < 0 is the range from just past -0 to -Inf. That saves moves between registers.
func relu(v float64) float64 {
	bits := math.Float64bits(v)
	if bits-(1<<63+1) < 0x7ff<<52 {
		bits = 0
	}
	return math.Float64frombits(bits)
}

// Choose selects between bit patterns, which compiles to a conditional move: a branch on the sign
// of an activation is mispredicted half of the time.
func Choose(condition bool, yes, no float64) float64 {
	a, b := math.Float64bits(yes), math.Float64bits(no)
	if condition {
		b = a
	}
	return math.Float64frombits(b)
}

// weighted is a product in which a weight of zero cancels an infinity, though not a NaN.
func weighted(weight, v float64) float64 {
	if weight == 0 && !math.IsNaN(v) {
		return 0
	}
	return weight * v
}

func leaky(x, slope float64) float64 { return Choose(x > 0, x, weighted(slope, x)) }
func relu6(x float64) float64        { return Choose(x < 0, 0, Choose(x > 6, 6, x)) }
func sigmoid(x float64) float64      { return 1 / (1 + math.Exp(-x)) }
func softplus(x float64) float64     { return max(x, 0) + math.Log1p(math.Exp(-math.Abs(x))) }
func normalCDF(x float64) float64    { return math.Erfc(-x/math.Sqrt2) / 2 }
func geluLogit(x float64) float64    { return geluScale * x * (1 + geluCubic*x*x) }

// sigmoidSlope keeps its precision in the tails, where 1 - sigmoid(x) would not.
func sigmoidSlope(x float64) float64 {
	e := math.Exp(-math.Abs(x))
	return e / ((1 + e) * (1 + e))
}
