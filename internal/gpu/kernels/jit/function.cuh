// What the CUDA formulas in the table of functions (internal/op/function_*.go) may call. N is float, double or int64.
#pragma once
#include "common.cuh"

namespace fused {

// convert rounds to a float type. To an integer type it truncates and saturates, and NaN gives 0.
template <class To, class N> DEVICE To convert(N v) {
  if constexpr (integral<To>) {
    constexpr int64 high = same<To, uint8> ? 255 : ~0ull >> (65 - 8 * sizeof(To)), low = same<To, uint8> ? 0 : -high - 1;
    return v >= (N)high ? (To)high : v <= (N)low ? (To)low : v == v ? (To)v : (To)0;
  } else {
    return narrow<To>(v);
  }
}

// These are never contracted into a multiply-add, so a fused step rounds as it would alone. Integers wrap around.
DEVICE float plus(float a, float b) { return __fadd_rn(a, b); }
DEVICE double plus(double a, double b) { return __dadd_rn(a, b); }
DEVICE int64 plus(int64 a, int64 b) { return (uint64)a + b; }
DEVICE float times(float a, float b) { return __fmul_rn(a, b); }
DEVICE double times(double a, double b) { return __dmul_rn(a, b); }
DEVICE int64 times(int64 a, int64 b) { return (uint64)a * b; }

template <class N> DEVICE N negated(N a) { return -a; }
template <class N> DEVICE N magnitude(N a) { return fabs(a); }
template <class N> DEVICE N quotient(N a, N b) { return a / b; }
template <class N> DEVICE N modulo(N a, N b) { return fmod(a, b); }
template <class N> DEVICE N power(N a, N b) { return pow(a, b); }

DEVICE int64 negated(int64 a) { return -(uint64)a; }
DEVICE int64 magnitude(int64 a) { return a < 0 ? negated(a) : a; }
DEVICE int64 quotient(int64 a, int64 b) { return b == 0 ? 0 : b == -1 ? negated(a) : a / b; }
DEVICE int64 modulo(int64 a, int64 b) { return b == 0 || b == -1 ? 0 : a % b; }

DEVICE int64 power(int64 base, int64 exponent) {
  if (exponent < 0 && base != 1 && base != -1) return 0;
  int64 result = 1;
  for (uint64 bits = exponent; bits != 0; bits >>= 1) {
    if (bits & 1) result = times(result, base);
    base = times(base, base);
  }
  return result;
}

// with_sign_of moves a remainder of a division by b to b's side of zero.
template <class N> DEVICE N with_sign_of(N remainder, N b) { return remainder != 0 && (remainder < 0) != (b < 0) ? remainder + b : remainder; }

// These pass NaN on.
template <class N> DEVICE N smaller(N a, N b) { return a < b || a != a ? a : b; }
template <class N> DEVICE N larger(N a, N b) { return a > b || a != a ? a : b; }
template <class N> DEVICE N relu6(N x) { return x < 0 ? 0 : x > 6 ? 6 : x; }

// weighted is a product in which a weight of zero cancels an infinity, though not a NaN.
template <class N> DEVICE N weighted(N weight, N v) { return weight == 0 && v == v ? 0 : weight * v; }

template <class N> DEVICE N sigmoid(N x) { return 1 / (1 + exp(-x)); }
template <class N> DEVICE N softplus(N x) { return relu(x) + log1p(exp(-fabs(x))); }
template <class N> DEVICE N normal_cdf(N x) { return erfc(x * N(-0.70710678118654752440)) / 2; }
template <class N> DEVICE N gelu_logit(N x) { return x * (N(1.5957691216057307118) + N(1.5957691216057307118 * 0.044715) * x * x); }

// sigmoid_slope keeps its precision in the tails, where 1 - sigmoid(x) would not.
template <class N> DEVICE N sigmoid_slope(N x) {
  const N e = exp(-fabs(x));
  return e / ((1 + e) * (1 + e));
}

// tanh_softplus needs one exponential: with e = exp(x), it is 1 - 2 / ((1 + e)^2 + 1). From 20 on that rounds to 1.
template <class N> DEVICE N tanh_softplus(N x) {
  const N e = exp(x > 20 ? N(20) : x), n = e * (e + 2);
  return n / (n + 2);
}

// The rest serve where the result is rounded to a half type. The library's functions would then cost more time than
// the memory does. Their relative errors are a small part of that rounding, also in the tails.

// half_sigmoid lowers its denominator by 2^32, so that the reciprocal reaches bfloat16's subnormal numbers.
DEVICE float half_sigmoid(float x) { return quick_reciprocal(quick_exp2(fmaf(x, -1.442695041f, -32)) + 0x1p-32f) * 0x1p-32f; }

// half_gated is x * sigmoid(logit), for a logit that is no nearer to zero than x. Below -200 that has underflowed.
DEVICE float half_gated(float x, float logit) { return half_sigmoid(logit) * fmaxf(x, -200); }

// polynomial has the highest power first.
template <int COUNT> DEVICE float polynomial(const float (&coefficients)[COUNT], float t) {
  float sum = coefficients[0];
#pragma unroll
  for (int i = 1; i < COUNT; i++) sum = fmaf(sum, t, coefficients[i]);
  return sum;
}

// half_gelu is relu(x) - t * normal_cdf(-t) for t = |x|. The polynomials are minimax fits of that tail's log2.
template <class Stored> DEVICE float half_gelu(float x) {
  if constexpr (same<Stored, float16>) {  // within 6e-6 for its normal numbers; at 6 it has underflowed
    const float t = fminf(fabsf(x), 6);
    const float logarithm = polynomial({3.24452142e-05f, -0.000748426921f, 0.00794229986f, -0.0530518843f, -0.459170366f, -1.1510367f, -1.00000758f}, t);
    return fmaf(-t, quick_exp2(logarithm), larger_or_nan(x, 0));
  } else {  // within 2e-4, as far as 14.5; it is raised by 24 for quick_exp2, to reach bfloat16's subnormal numbers
    const float t = fminf(fabsf(x), 14.5f);
    const float logarithm = polynomial({-1.80313675e-09f, 1.35040082e-07f, -4.41703878e-06f, 8.35393439e-05f, -0.00102380395f,
                                        0.00869452581f, -0.0540570877f, -0.458633453f, -1.15107048f, 24 - 1.00002241f}, t);
    return fmaf(-t, quick_exp2(logarithm) * 0x1p-24f, larger_or_nan(x, 0));
  }
}

// half_gelu_slope is the slope at -t, or one less that. The slope has a single root. The polynomial is a minimax fit of the
// log2 of the rest, within 1e-5 as far as 5 and 5e-5 from there, and is raised by 24 likewise.
DEVICE float half_gelu_slope(float x) {
  const float t = -larger_or_nan(-fabsf(x), -14.5f);
  const float logarithm = polynomial({-4.07683627e-11f, 3.48674889e-09f, -1.3140828e-07f, 2.88111141e-06f, -4.09362009e-05f, 0.000398639476f,
                                      -0.00275747108f, 0.0139585233f, -0.0533744233f, -0.561796389f, -0.382878714f, 23.4115815f}, t);
  const float slope = fmaf(t, -0x1p-24f, 0.751791525f * 0x1p-24f) * quick_exp2(logarithm);
  return x > 0 ? 1 - slope : slope;
}

}  // namespace fused
