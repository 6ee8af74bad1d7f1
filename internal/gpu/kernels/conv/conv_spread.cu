// A data gradient or transposed convolution whose stride is its filter's size, so that each output has one tap.
// In is the small side, and is channels-last. The type is a half one, and there is one group.
//
// A warp has a role: one tap, and TILE_N pieces of eight output channels. It keeps those weights in registers. CREWS
// crews, each with a warp of every role, take turns at In's positions, 16 * TILE_M at a time, and a crew shares its reads
// through the L1 cache. The order of terms and columns is that of conv_mma.cuh.
#include "conv_mma.cuh"

constexpr int POSITIONS = In::n * In::d * In::h * In::w, HALVES = 2 * TILE_M;
constexpr int RUN = In::c % 32 == 0 ? 8 : 4, RUNS = In::c / (4 * RUN), STEPS = In::c / 16;  // a lane reads RUN channels at once

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS) safednn_conv_spread(Params p) {
  await_previous();
  const int row = threadIdx.x % 32 / 4, part = threadIdx.x % 4;
  uint32 crew = (blockIdx.x * THREADS + threadIdx.x) / 32;
  const int k0 = take(crew, Out::c / WARP_CHANNELS) * WARP_CHANNELS;
  const Point tap = tap_point(0, 0, take(crew, TAPS));
  if (crew >= CREWS) return;

  Words<T, 4> weights[STEPS][TILE_N];
#pragma unroll
  for (int i = 0; i < STEPS * TILE_N; i++) {
    const int step = i / TILE_N, n = i % TILE_N, c = (4 * step / RUN * 4 + part) * RUN + 4 * step % RUN;
    Row<4, 1> terms;
    terms.load<Filter>(true, p.filter + Filter::at(k0 + filter_of(n, row), c, tap.d, tap.h, tap.w));
    weights[step][n] = reinterpret<Words<T, 4>>(terms);
  }

#pragma unroll 1
  for (uint32 first = crew * 8 * HALVES; first < POSITIONS; first += CREWS * 8 * HALVES) {
    Words<T, RUN> in[HALVES][RUNS];
    Result<LANE_CHANNELS> results[HALVES];
#pragma unroll
    for (int half = 0; half < HALVES; half++) {
      const uint32 position = first + 8 * half + row;
      uint32 n = min(position, POSITIONS - 1u);
      const int w = take(n, In::w), h = take(n, In::h), d = take(n, In::d);
#pragma unroll
      for (int i = 0; i < RUNS; i++) in[half][i] = *(const Words<T, RUN>*)(p.in + In::at(n, (4 * i + part) * RUN, d, h, w));
      const Point o = {(int)n, k0 + part * LANE_CHANNELS, d * Filter::d + tap.d, h * Filter::h + tap.h, w * Filter::w + tap.w};
      results[half].begin(p, o, position < POSITIONS);
    }
#pragma unroll
    for (int m = 0; m < TILE_M; m++) {
      float sum[TILE_N][4] = {};
#pragma unroll
      for (int i = 0; i < STEPS * TILE_N; i++) {
        const int step = i / TILE_N, n = i % TILE_N, run = 4 * step / RUN, word = 4 * step % RUN / 2;
        multiply(sum[n], in[2 * m][run].v + word, in[2 * m + 1][run].v + word, weights[step][n].v);
      }
#pragma unroll
      for (int half = 0; half < 2; half++) results[2 * m + half].finish(p, [&](int k, int) { return lane_sum(sum, half, k); });
    }
  }
}
