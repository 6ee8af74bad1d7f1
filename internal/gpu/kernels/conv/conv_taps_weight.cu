// The first stage of the weight gradient of conv_taps.cuh. The rows of its sums are the terms of a filter, and a lane
// reads TILE_N neighbouring channels of Out, one for each piece. A block writes one of SLICES partial gradients, in
// which Filter starts at FILTER_START.
#include "conv_taps.cuh"

constexpr int PIECES = (TERMS + 15) / 16, WARPS = THREADS / 32, SUMS = PIECES * TILE_N * 4;
typedef Patch<24> Staged;  // which puts four lines of six words in different banks

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS) safednn_conv_taps_weight(Params p) {
  await_previous();
  __shared__ Staged patch;
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, row = lane / 4, part = lane % 4, k0 = blockIdx.y * 8 * TILE_N;
  float sum[PIECES][TILE_N][4] = {};
#pragma unroll 1
  for (uint32 tile = blockIdx.x; tile < Tiling::count; tile += SLICES) {
    Staged::Inputs inputs;
    inputs.load(p.in, tile);
    Point o = Tiling::corner(tile);
    o.c = k0 + row * TILE_N, o.h += warp * TILE_H, o.w += part;
    Row<TILE_N, 1> out[TILE_H][4];
#pragma unroll
    for (int i = 0; i < TILE_H * 4; i++) {
      const int h = i / 4, w = i % 4 * 4;
      out[h][i % 4].load<Out>(o.h + h < Out::h, address<Out>(p.out, o) + Out::at(0, 0, 0, h, w), o.w + w);
    }
    patch.fill(inputs);
#pragma unroll
    for (int i = 0; i < TILE_H * 2 * PIECES; i++) {
      const int m = i % PIECES, half = i / PIECES % 2, h = i / PIECES / 2;
      uint32 in[4];
#pragma unroll
      for (int j = 0; j < 4; j++) in[j] = patch.window(warp * TILE_H + h, 8 * half + j / 2 * 4 + part)[Staged::offset(16 * m + j % 2 * 8 + row)];
#pragma unroll
      for (int n = 0; n < TILE_N; n++) {
        mma_16x8x8(sum[m][n], in[0], in[1], in[2], in[3], operand(out[h][2 * half].v[n][0]), operand(out[h][2 * half + 1].v[n][0]));
      }
    }
  }

  __shared__ float sums[WARPS][SUMS][32];
#pragma unroll
  for (int i = 0; i < SUMS; i++) sums[warp][i][lane] = sum[i / 4 / TILE_N][i / 4 % TILE_N][i % 4];
  __syncthreads();
  float* partial = p.partial + blockIdx.x * ((int64)Out::c * TERMS) + FILTER_START;
  for (int i = warp; i < SUMS; i += WARPS) {
    const int term = i / 4 / TILE_N * 16 + i % 4 / 2 * 8 + row, k = k0 + (2 * part + i % 2) * TILE_N + i / 4 % TILE_N;
    float total = 0;
#pragma unroll
    for (int other = 0; other < WARPS; other++) total += sums[other][i][lane];
    if (term < TERMS) *address<Filter>(partial, term_point(k, term)) = total;
  }
}
