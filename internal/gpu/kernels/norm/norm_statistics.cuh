// How sums become a statistic, and what a forward pass keeps of it. MEAN_T and VAR_T are the dtypes of the running ones.
#pragma once
#include "norm.cuh"

struct Statistic {
  double mean, variance;

  // about takes the sums of the deviations from an origin, and of their squares.
  static DEVICE Statistic about(const Params& p, double origin, Pair sums) {
    const double n = p.values, shift = sums.v[0] / n;
    return {origin + shift, relu(sums.v[1] / n - shift * shift)};
  }

  DEVICE Real invstd(const Params& p) const { return rsqrt(variance + p.epsilon); }
};

// History is the running statistics of a channel. It is read early, to wait for memory together with the sums.
struct History {
  Real mean, variance;
  int64 seen;

  DEVICE History(const Params& p, int64 s)
      : mean(element<MEAN_T>(p.running_mean, s)), variance(element<VAR_T>(p.running_var, s)), seen(p.cumulative ? *p.seen : 0) {}

  // save stores a batch's statistic, and blends it in. One thread calls it for each.
  DEVICE void save(const Params& p, int64 s, Statistic batch) const {
    const double n = p.values, momentum = p.cumulative ? 1.0 / seen : p.momentum;
    p.mean[s] = batch.mean, p.invstd[s] = batch.invstd(p);
    const MEAN_T new_mean = narrow<MEAN_T>((1 - momentum) * mean + momentum * batch.mean);
    const VAR_T new_var = narrow<VAR_T>((1 - momentum) * variance + momentum * batch.variance * n / (n - 1));
    if (p.running_mean && !is_finite(widen(new_mean))) {
      p.reporter.report(s, reported_bits(widen(new_mean)), 0);
    } else if (p.running_var && !is_finite(widen(new_var))) {
      p.reporter.report(s, reported_bits(widen(new_var)), 0);
    } else {
      if (p.running_mean) ((MEAN_T*)p.running_mean)[s] = new_mean;
      if (p.running_var) ((VAR_T*)p.running_var)[s] = new_var;
    }
    if (p.sums && p.seen && s == 0) ++*p.seen;  // otherwise the first step has
  }
};
