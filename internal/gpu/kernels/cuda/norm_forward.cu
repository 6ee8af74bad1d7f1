// Forward, last step, and all of inference: Y from X and, with RESIDUAL, the residual, through an optional RELU.
#include "norm_affine.cuh"

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) safednn_norm_forward(Params p) {
  constexpr int N = in_flight(1 + RESIDUAL);
  Walk<false> walk(p);
  Affine affine[LANES];
  walk.share(walk.owner ? Affine::of(p, walk.channel, walk.statistic) : Affine{}, affine);
  while (walk.rows > 0) {
    Vector x[N] = {}, residual[N] = {};
    walk.round<N>(
        [&](int slot, int64 at) {
          x[slot] = load(p, p.x, at);
          if (RESIDUAL) residual[slot] = load(p, p.residual, at);
        },
        [&](int slot, int64 at) {
          store(p, p.y, at, [&](int i) {
            Real y = affine[i % LANES](x[slot][i]);
            if (RESIDUAL) y += residual[slot][i];
            return RELU ? relu(y) : y;
          });
        });
  }
}
