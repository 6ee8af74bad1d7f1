// The partial sums of a convolution's output, X, if its own kernel has not left them. With GATED, DY is the factor.
#include "norm_walk.cuh"
#include "sums.cuh"

typedef Pack<T, VECTOR> Values;

struct Totals {
  Pair sums;

  DEVICE void add(const Totals& other) { sums.v[0] += other.sums.v[0], sums.v[1] += other.sums.v[1]; }
};

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) safednn_norm_output(Params p) {
  constexpr int N = in_flight(1 + GATED);
  Walk<true> walk(p);
  sums::Running<T, VECTOR, GATED> running;
  while (walk.rows > 0) {
    Vector x[N] = {}, factor[N] = {};
    uint32 gate[N] = {};
    walk.round<N>(
        [&](int slot, int64 at) {
          x[slot] = load(p, p.x, at);
          if (GATED) factor[slot] = load(p, p.dy, at), gate[slot] = p.signs[(uint64)at / 8];
        },
        [&](int slot, int64 at) {
          const Values stored = running.add(reinterpret<Values>(x[slot]), reinterpret<Values>(factor[slot]), gate[slot]);
          if (GATED) store_pack((Values*)(p.x.data + at), stored);
        });
  }
  Totals totals[LANES];
#pragma unroll
  for (int lane = 0; lane < LANES; lane++) totals[lane] = {running.total(lane)};
  const Totals block = walk.gather(totals);
  if (walk.owner) *walk.partial = block.sums;
}
