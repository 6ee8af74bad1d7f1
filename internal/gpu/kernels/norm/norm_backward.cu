// Backward, last step: DX, which ACCUMULATE adds to its old value. With SUMMED it is the only step, and also turns the
// given sums into the parameter gradients.
#include "norm_affine.cuh"
#include "norm_slopes.cuh"

struct Coefficients {
  Affine affine;
  Correction correction;
};

DEVICE Coefficients coefficients_of(const Params& p, const Walk<false>& walk) {
  const Affine affine = Affine::of(p, walk.channel, walk.statistic);
  if (!SUMMED) return {affine, FROZEN ? Correction{} : Correction::of(affine.invstd, p.slopes[walk.statistic])};
  const Pair sums = centred_sums(p, walk.channel);
  const Pair slopes = slopes_of(p, element<WEIGHT_T>(p.weight, walk.channel, 1), sums);
  if (walk.chief) Gradients(p, walk.channel).save(p, walk.channel, sums);
  return {affine, Correction::of(affine.invstd, slopes)};
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) safednn_norm_backward(Params p) {
  constexpr bool READS_X = !FROZEN || MASK == FROM_X;
  constexpr int N = in_flight(1 + READS_X + (MASK == FROM_Y) + ACCUMULATE);
  Walk<false> walk(p);
  Coefficients lanes[LANES];
  walk.share(walk.owner ? coefficients_of(p, walk) : Coefficients{}, lanes);
  while (walk.rows > 0) {
    Vector x[N] = {}, dy[N] = {}, old[N] = {};
    Gate<MASK> gate[N] = {};
    walk.round<N>(
        [&](int slot, int64 at) {
          dy[slot] = load(p, p.dy, at);
          if (READS_X) x[slot] = load(p, p.x, at);
          gate[slot].fetch(p, at);
          if (ACCUMULATE) old[slot] = load(p, p.dx, at);
        },
        [&](int slot, int64 at) {
          store(p, p.dx, at, [&](int i) {
            const auto& [affine, correction] = lanes[i % LANES];
            Real dx = FROZEN ? 0 : (x[slot][i] - affine.mean) * correction.slope + correction.offset;
            dx += affine.scale * gate[slot].pass(affine, dy[slot], x[slot], at, i);
            return ACCUMULATE ? dx + old[slot][i] : dx;
          });
        });
  }
}
