// Forward, last step, and all of inference: Y from X and, with RESIDUAL, the residual, through an optional RELU
// and the epilogue. With SIGNS it also writes those. With SCALED the residual is the input of a deferred norm.
#include "epilogue.cuh"
#include "norm_affine.cuh"
#include "norm_statistics.cuh"

struct Forward : Params {
  fused::Epilogue epilogue;
};

// Source says where the coefficients come from: the step before, the given sums, or Scale and Shift as in
// op.Key.FinishesNorm. SOURCE is one of them.
enum Source { FROM_STATISTICS, FROM_SUMS, FROM_SCALE };

// deferred returns the coefficients that a deferred norm has left for a channel.
DEVICE Affine deferred(const Params& p, int64 i) { return {p.shift[i].v[0], 0, p.scale[i], p.shift[i].v[1]}; }

// Scaling is those of the residual.
struct Scaling {
  Affine affine;
};

DEVICE Affine affine_of(const Params& p, const Walk<false>& walk) {
  if (SOURCE == FROM_STATISTICS) return Affine::of(p, walk.channel, walk.statistic);
  if (SOURCE == FROM_SCALE) return deferred(p, walk.channel);
  const Statistic batch = Statistic::about(p, 0, given_sums(p, walk.channel));
  const Affine affine = Affine::with(p, walk.channel, batch.mean, batch.invstd(p));
  if (walk.chief) History(p, walk.channel).save(p, walk.channel, batch);
  return affine;
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) safednn_norm_forward(Forward p) {
  constexpr int N = in_flight(1 + RESIDUAL + SCALED + sizeof(fused::Loaded<VECTOR>) / sizeof(Vector));
  Walk<false> walk(p);
  Affine affine[LANES];
  Scaling scaling[LANES];
  const int64 own = walk.channel + (SOURCE == FROM_SCALE ? p.channels : 0);
  const Scaling owned = SCALED && walk.owner ? Scaling{deferred(p, own)} : Scaling{};
  walk.share(walk.owner ? affine_of(p, walk) : Affine{}, affine);
  if (SCALED) walk.share(owned, scaling);
  while (walk.rows > 0) {
    Vector x[N] = {}, residual[N] = {};
    fused::Loaded<VECTOR> inputs[N] = {};
    walk.round<N>(
        [&](int slot, int64 at) {
          x[slot] = load(p, p.x, at);
          if (RESIDUAL) residual[slot] = load(p, p.residual, at);
          inputs[slot] = p.epilogue.load<VECTOR>(address(p, p.y, at) - p.y.data);
        },
        [&](int slot, int64 at) {
          const auto stored = rounded([&](int i) {
            Real y = affine[i % LANES](x[slot][i]);
            if (RESIDUAL) y += SCALED ? scaling[i % LANES].affine(residual[slot][i]) : residual[slot][i];
            return RELU ? relu(y) : y;
          });
          store_pack((Pack<T, VECTOR>*)address(p, p.y, at), p.epilogue.apply(inputs[slot], stored));
          static_assert(!SIGNS || VECTOR == 8, "a thread writes whole bytes");
          uint32 signs = 0;
#pragma unroll
          for (int i = 0; i < VECTOR; i++) signs |= (widen(stored.v[i]) > 0) << i;
          if (SIGNS) p.signs[(uint64)at / 8] = signs;
        });
  }
}
