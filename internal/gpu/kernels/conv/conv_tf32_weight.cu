// The first stage of a weight gradient of conv_tf32.cuh.
//
// A block has a role: one depth of taps, WARPS_K times 32 output channels and WARPS_C times 16 input channels. BLOCKS
// blocks fit on a multiprocessor. A warp moves along the columns with the sums of all its taps in registers, so each
// column of In that it reads serves every tap. Each read fills its place in one operand of mma_16x8x8: wider ones would
// cost a move for every use.
#include "conv_tf32.cuh"

constexpr int BLOCK_K = 32 * WARPS_K, BLOCK_C = 16 * WARPS_C;

struct Stage {
  Patch<8, TILE_W, BLOCK_K> out;
  Patch<7 + Filter::h, TILE_W + Filter::w - 1, BLOCK_C> in;
};

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS) safednn_conv_tf32_weight(Params p) {
  await_previous();
  extern __shared__ Pack<uint32, 4> ring[];
  Stage* stages = (Stage*)ring;
  static_assert(SHARED == 2 * sizeof(Stage), "the launch must match the stages");
  uint32 slice = blockIdx.x;
  const int block_c = take(slice, In::c / BLOCK_C) * BLOCK_C, block_k = take(slice, Out::c / BLOCK_K) * BLOCK_K, td = take(slice, Filter::d);
  const int warp = threadIdx.x / 32, row = threadIdx.x % 32 / 4, part = threadIdx.x % 4;
  // A lane's two rows of a piece are neighbouring output channels.
  const int lane_k = warp / WARPS_C * 32 + 2 * row, warp_c = warp % WARPS_C * 16;

  auto fetch = [&](uint32 tile, Stage& to) {
    Point o = Tiling::corner(tile);
    o.c = block_k;
    to.out.fill<Out>(p.out, o);
    to.in.fill<In>(p.in, in_point(o, {0, block_c, td, 0, 0}));
    commit_copies();
  };

  float sum[Filter::h * Filter::w][2][2][4] = {};
  fetch(slice, stages[0]);
#pragma unroll 1
  for (uint32 tile = slice, turn = 0; tile < Tiling::count; tile += SLICES, turn ^= 1) {
    await_copies<0>();
    __syncthreads();  // This stage is full, and no warp still reads the other.
    if (tile + SLICES < Tiling::count) fetch(tile + SLICES, stages[turn ^ 1]);

    const Stage& stage = stages[turn];
    uint32 window[Filter::w][Filter::h][2][2];  // a ring of columns
#pragma unroll
    for (int w = 1 - Filter::w; w < TILE_W; w++) {
      const int newest = w + Filter::w - 1;
#pragma unroll
      for (int i = 0; i < Filter::h * 4; i++) {
        const int th = i / 4, n = i / 2 % 2, half = i % 2;
        window[newest % Filter::w][th][n][half] = stage.in.read<1>(part + 4 * half + th, newest, warp_c + 8 * n + row).v[0];
      }
      if (w < 0) continue;
#pragma unroll
      for (int m = 0; m < 2; m++) {
        const auto upper = stage.out.read<2>(part, w, lane_k + 16 * m), lower = stage.out.read<2>(part + 4, w, lane_k + 16 * m);
#pragma unroll
        for (int i = 0; i < Filter::h * Filter::w * 2; i++) {
          const int n = i % 2, th = i / 2 % Filter::h, tw = i / 2 / Filter::h;
          const uint32* in = window[(w + tw) % Filter::w][th][n];
          mma_16x8x8(sum[th * Filter::w + tw][m][n], upper.v[0], upper.v[1], lower.v[0], lower.v[1], in[0], in[1]);
        }
      }
    }
  }

  float* partial = p.partial + slice * ((int64)Out::c * In::c * TAPS) + Filter::at(block_k + lane_k, block_c + warp_c + 2 * part, td, 0, 0);
#pragma unroll
  for (int i = 0; i < Filter::h * Filter::w * 8; i++) {
    const int n = i % 2, half = i / 2 % 2, m = i / 4 % 2, tap = i / 8;
    const Pack<float, 2> pair = {{sum[tap][m][n][2 * half], sum[tap][m][n][2 * half + 1]}};
    store_pack((Pack<float, 2>*)(partial + Filter::at(16 * m + half, 8 * n, 0, tap / Filter::w, tap % Filter::w)), pair);
  }
}
