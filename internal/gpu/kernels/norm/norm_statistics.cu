// Forward, second step: a block turns partial moments into one statistic. It is the last step of a deferred norm.
#include "norm_statistics.cuh"

extern "C" __global__ void safednn_norm_statistics(Params p) {
  admit_next();  // which works out its indices meanwhile
  await_previous();
  for (int64 s = blockIdx.x; s < p.batches * p.groups; s += gridDim.x) {
    const T start = p.sums ? T{} : origin(p, s / p.groups, s);
    const History history(p, s);
    const Real weight = element<WEIGHT_T>(p.deferred ? p.weight : nullptr, s, 1), bias = element<BIAS_T>(p.deferred ? p.bias : nullptr, s);
    const int64 span = p.group * p.shares;
    const Pair sums = p.sums ? given_sums(p, s) : total(span, [&](int64 i) { return p.partials[s * span + i]; });
    if (threadIdx.x != 0) continue;

    const Statistic batch = Statistic::about(p, widen(start), sums);
    history.save(p, s, batch);
    const Real scale = batch.invstd(p) * weight;
    if (p.deferred) p.scale[s] = scale, p.shift[s] = {{(Real)batch.mean, bias}};
  }
}

// safednn_norm_count is all that training does with an empty X.
extern "C" __global__ void safednn_norm_count(Params p) {
  await_previous();
  ++*p.seen;
}
