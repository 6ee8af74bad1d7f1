// What the kernels of batch and group norm share. T is the dtype of X.
//
// Both see X as batches of channels, with one statistic for each group of channels in a batch: batch norm has
// one batch and groups of one channel. Each direction has three steps: a pass over the data that leaves
// partial sums, a small kernel that adds them up, and a pass that writes the result.
// Where a convolution has given the sums, only the last is left.
#pragma once
#include "common.cuh"

typedef Acc<T> Real;
typedef Pack<double, 2> Pair;

// Tensor is an operand of X's shape.
struct Tensor {
  T* data;
  int64 transposed;  // its layout is not X's
};

// Tiling divides each batch, a matrix whose columns each lie in one channel, among blocks.
struct Tiling {
  int64 rows, columns;
  int64 pitch;         // elements from one row to the next or, with PLANES, from one sample to the next
  int64 run;           // adjacent columns in one channel
  int64 width, depth;  // threads of a block across the columns and down the rows
  int64 tiles, parts;  // blocks of a batch, likewise
  int64 steps;         // the most rows that a thread takes
};

struct Params {
  Tensor x, y, residual, dx, dy, dresidual;
  void *weight, *bias, *dweight, *dbias, *running_mean, *running_var;
  int64* seen;  // the count of batches, State
  uint8* signs;
  Real *mean, *invstd;
  Real* scale;
  Pack<Real, 2>* shift;  // a centre and an offset
  double* sums;
  Pair* partials;  // [batches][channels][shares]
  Pair* slopes;    // for each statistic, the means of weight * DY and of that times the normalized X
  double epsilon, momentum;
  int64 deferred, cumulative, accumulate_dweight, accumulate_dbias;
  int64 batches, channels, groups;
  int64 group;         // channels in a group
  int64 shares;        // partial sums of a channel in a batch
  int64 values;        // behind one statistic
  int64 length;        // of a batch
  int64 stride;        // of X's channel axis
  int64 inner, outer;  // a sample of X is a dense [outer][inner]
  Tiling tiling;
  Reporter reporter;
};

// element reads from a vector that may be absent.
template <class V> DEVICE Real element(const void* vector, int64 i, Real absent = 0) {
  return vector ? widen(((const V*)vector)[i]) : absent;
}

DEVICE Pair given_sums(const Params& p, int64 c) { return {{p.sums[c], p.sums[p.channels + c]}}; }

// origin is the first value behind a statistic. Partial moments are taken about it, so that they hardly cancel.
DEVICE T origin(const Params& p, int64 batch, int64 statistic) {
  return p.x.data[batch * p.length + (statistic - batch * p.groups) * p.group * p.stride];
}

// total gives every thread of a block the sum of term(0) to term(n-1).
template <class F> DEVICE Pair total(int64 n, F term) {
  Pair sum = {};
#pragma unroll 2
  for (int64 i = threadIdx.x; i < n; i += blockDim.x) {
    Pair t = term(i);
    sum.v[0] += t.v[0], sum.v[1] += t.v[1];
  }
  return {{block_sum(sum.v[0]), block_sum(sum.v[1])}};
}
