// Backward, second step: a block turns partial sums into the parameter gradients of one channel, or into the
// slopes of one statistic. Where each channel is a statistic, as in batch norm, one block does both.
// It is the last step of a deferred norm.
#include "norm_slopes.cuh"

extern "C" __global__ void safednn_norm_slopes(Params p) {
  admit_next();
  await_previous();
  const bool both = p.batches * p.group == 1;
  for (int64 job = blockIdx.x; job < p.channels + (both ? 0 : p.batches * p.groups); job += gridDim.x) {
    if (job < p.channels) {
      double weight = element<WEIGHT_T>(p.weight, job, 1);
      const Gradients gradients(p, job);
      const double mean = p.deferred ? p.mean[job] : 0, invstd = p.deferred ? p.invstd[job] : 0;
      Pair sums = p.sums ? centred_sums(p, job) : total(p.batches * p.shares, [&](int64 i) {
        return p.partials[both ? job * p.shares + i : (i / p.shares * p.channels + job) * p.shares + i % p.shares];
      });
      if (threadIdx.x != 0) continue;
      const Pair slopes = slopes_of(p, weight, sums);
      if (both) p.slopes[job] = slopes;
      gradients.save(p, job, sums);
      if (!p.deferred) continue;
      const Correction line = Correction::of(invstd, slopes);
      p.scale[job] = weight * invstd, p.shift[job] = {};
      p.scale[p.channels + job] = line.slope, p.shift[p.channels + job] = {{(Real)mean, line.offset}};
    } else {
      int64 s = job - p.channels, first = s * p.group;
      Pair sums = total(p.group * p.shares, [&](int64 i) {
        Pair partial = p.partials[first * p.shares + i];
        double weight = element<WEIGHT_T>(p.weight, first % p.channels + i / p.shares, 1);
        return Pair{{weight * partial.v[0], weight * partial.v[1]}};
      });
      if (threadIdx.x == 0) p.slopes[s] = {{sums.v[0] / p.values, sums.v[1] / p.values}};
    }
  }
}
