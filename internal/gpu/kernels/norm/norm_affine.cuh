// The coefficients of a channel. WEIGHT_T, BIAS_T, MEAN_T and VAR_T are the dtypes of its vectors.
#pragma once
#include "norm_walk.cuh"

// Mask is how the backward pass learns where a ReLU was open.
enum Mask { UNMASKED, FROM_Y, FROM_X, FROM_SIGNS };

// Affine is a channel's normalization. The backward pass repeats it to the bit, to find the same ReLU mask.
// FROZEN takes it from the running statistics.
struct Affine {
  Real mean, invstd, scale, bias;

  static DEVICE Affine of(const Params& p, int64 c, int64 statistic) {
    Real mean = FROZEN ? element<MEAN_T>(p.running_mean, c) : p.mean[statistic];
    Real invstd = FROZEN ? rsqrt(element<VAR_T>(p.running_var, c) + p.epsilon) : p.invstd[statistic];
    return with(p, c, mean, invstd);
  }

  static DEVICE Affine with(const Params& p, int64 c, Real mean, Real invstd) {
    return {mean, invstd, invstd * element<WEIGHT_T>(p.weight, c, 1), element<BIAS_T>(p.bias, c)};
  }

  DEVICE Real operator()(Real x) const { return fma(x - mean, scale, bias); }
};

// Gate is what tells where the ReLU was open in a Vector.
template <Mask FROM> struct Gate {
  Vector y;
  uint32 signs;

  DEVICE void fetch(const Params& p, int64 offset) {
    if (FROM == FROM_Y) y = load(p, p.y, offset);
    if (FROM == FROM_SIGNS) signs = p.signs[(uint64)offset / 8];
  }

  // pass returns element i of dy if the ReLU passed its input on.
  DEVICE Real pass(const Affine& affine, const Vector& dy, const Vector& x, int64 offset, int i) const {
    if (FROM == FROM_SIGNS) return signs >> (VECTOR == 8 ? 0 : (uint32)offset % 8) >> i & 1 ? dy[i] : 0;
    return FROM == UNMASKED || (FROM == FROM_Y ? y[i] : affine(x[i])) > 0 ? dy[i] : 0;
  }
};
