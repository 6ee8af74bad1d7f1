// The forward pass of conv_taps.cuh. The weights stay in registers, in an order that makes a lane's results neighbouring channels.
#include "conv_taps.cuh"

constexpr int STEPS = (TERMS + 7) / 8, LANE_CHANNELS = 2 * TILE_N;
typedef Patch<20> Staged;  // which puts two lines of ten words in different banks

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS) safednn_conv_taps(Params p) {
  await_previous();
  __shared__ Staged patch;
  const int top = threadIdx.x / 32 * TILE_H, row = threadIdx.x % 32 / 4, part = threadIdx.x % 4, k0 = blockIdx.y * 8 * TILE_N;
  Staged::Inputs inputs;
  inputs.load(p.in, blockIdx.x);
  uint32 weights[TILE_N][2 * STEPS];
#pragma unroll
  for (int i = 0; i < TILE_N * 2 * STEPS; i++) {
    const int n = i % TILE_N, term = i / TILE_N * 4 + part, k = k0 + row / 2 * LANE_CHANNELS + 2 * n + row % 2;
    weights[n][i / TILE_N] = operand(load_if<1>(term < TERMS, address<Filter>(p.filter, term_point(k, term))).v[0]);
  }

#pragma unroll 1
  for (uint32 tile = blockIdx.x; tile < Tiling::count; tile += gridDim.x) {
    patch.fill(inputs);
    inputs.load(p.in, tile + gridDim.x);
    const Point corner = Tiling::corner(tile);
#pragma unroll 2
    for (int h = top; h < top + TILE_H; h++) {
      Result<LANE_CHANNELS> results[2];
#pragma unroll
      for (int half = 0; half < 2; half++) {
        results[half].begin(p, {corner.n, k0 + part * LANE_CHANNELS, corner.d, corner.h + h, corner.w + row + 8 * half}, corner.h + h < Out::h);
      }
      float sum[TILE_N][4] = {};
#pragma unroll
      for (int step = 0; step < STEPS; step++) {
        uint32 in[4];
#pragma unroll
        for (int j = 0; j < 4; j++) {
          const int term = 8 * step + j / 2 * 4 + part;
          in[j] = term < TERMS ? patch.window(h, row + j % 2 * 8)[Staged::offset(term)] : 0;
        }
#pragma unroll
        for (int n = 0; n < TILE_N; n++) mma_16x8x8(sum[n], in[0], in[1], in[2], in[3], weights[n][2 * step], weights[n][2 * step + 1]);
      }
#pragma unroll
      for (int half = 0; half < 2; half++) results[half].finish(p, [&](int k, int) { return sum[k / 2][2 * half + k % 2]; });
    }
  }
}
