// The coefficients of a channel. WEIGHT_T, BIAS_T, MEAN_T and VAR_T are the dtypes of its vectors.
#pragma once
#include "norm_walk.cuh"

// Mask is how the backward pass learns where a ReLU was open.
enum Mask { UNMASKED, FROM_Y, FROM_X };

// Affine is a channel's normalization. The backward pass repeats it to the bit, to find the same ReLU mask.
// FROZEN takes it from the running statistics.
struct Affine {
  Real mean, invstd, scale, bias;

  static DEVICE Affine of(const Params& p, int64 c, int64 statistic) {
    Real weight = element<WEIGHT_T>(p.weight, c, 1), bias = element<BIAS_T>(p.bias, c);
    Real mean = FROZEN ? element<MEAN_T>(p.running_mean, c) : p.mean[statistic];
    Real invstd = FROZEN ? rsqrt(element<VAR_T>(p.running_var, c) + p.epsilon) : p.invstd[statistic];
    return {mean, invstd, invstd * weight, bias};
  }

  DEVICE Real operator()(Real x) const { return fma(x - mean, scale, bias); }

  // masked returns dy where the ReLU passed its input on.
  DEVICE Real masked(Mask mask, Real dy, Real x, Real y) const {
    return mask == UNMASKED || (mask == FROM_Y ? y : (*this)(x)) > 0 ? dy : 0;
  }
};
