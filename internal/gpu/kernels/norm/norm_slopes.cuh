// What a backward pass makes of the sums of a channel. DWEIGHT_T and DBIAS_T are the dtypes of its gradients.
#pragma once
#include "norm.cuh"

// Gradients are what a channel's parameter gradients are added to. They are read early, to wait for memory together with the sums.
struct Gradients {
  Real bias, weight;

  DEVICE Gradients(const Params& p, int64 c)
      : bias(element<DBIAS_T>(p.accumulate_dbias ? p.dbias : nullptr, c)), weight(element<DWEIGHT_T>(p.accumulate_dweight ? p.dweight : nullptr, c)) {}

  // save takes the sums of DY and of that times the normalized X. One thread calls it for each channel.
  DEVICE void save(const Params& p, int64 c, Pair sums) const {
    if (p.dbias) ((DBIAS_T*)p.dbias)[c] = narrow<DBIAS_T>(bias + sums.v[0]);
    if (p.dweight) ((DWEIGHT_T*)p.dweight)[c] = narrow<DWEIGHT_T>(weight + sums.v[1]);
  }
};

// centred_sums returns the given sums of a channel, with the second of the normalized X.
DEVICE Pair centred_sums(const Params& p, int64 c) {
  const Pair sums = given_sums(p, c);
  return {{sums.v[0], (sums.v[1] - p.mean[c] * sums.v[0]) * p.invstd[c]}};
}

// Correction is the part of DX that comes through the statistics, a line in X - mean.
struct Correction {
  Real offset, slope;

  static DEVICE Correction of(double invstd, Pair slopes) { return {(Real)(-invstd * slopes.v[0]), (Real)(-invstd * invstd * slopes.v[1])}; }
};

// slopes_of returns those of a channel that is a statistic of its own.
DEVICE Pair slopes_of(const Params& p, double weight, Pair sums) { return {{weight * sums.v[0] / p.values, weight * sums.v[1] / p.values}}; }
