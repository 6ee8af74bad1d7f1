// The last step of a convolution with op.Sums: a block adds up the partial sums of one channel.
#include "norm.cuh"

extern "C" __global__ void safednn_norm_totals(Params p) {
  admit_next();
  await_previous();
  for (int64 c = blockIdx.x; c < p.channels; c += gridDim.x) {
    const Pair sums = total(p.shares, [&](int64 i) { return p.partials[c * p.shares + i]; });
    if (threadIdx.x == 0) p.sums[c] = sums.v[0], p.sums[p.channels + c] = sums.v[1];
  }
}
