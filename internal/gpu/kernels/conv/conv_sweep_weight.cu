// The first stage of the weight gradient of conv_sweep.cuh.
//
// A warp keeps the sums of 16 output channels, eight input channels and all the taps in registers, and the terms of its
// products are neighbours in a row. A block has WARPS_C such roles, and writes one of SLICES partial gradients.
// A step takes one plane of In, and the Filter::d planes of Out that it reaches.
#include "conv_sweep.cuh"

constexpr int BLOCK_K = 16, BLOCK_C = 8 * WARPS_C;
constexpr int IN_STAGES = AHEAD + 1, OUT_STAGES = AHEAD + Filter::d, IN_ROWS = TILE_H + Filter::h - 1;

typedef Plane<ROWS + Filter::h - 1, 15 + Filter::w, BLOCK_C> InPlane;
typedef Plane<ROWS, 16, BLOCK_K> OutPlane;

union Shared {
  struct {
    InPlane in[IN_STAGES];
    OutPlane out[OUT_STAGES];
  } stages;
  Pack<float, 4> sums[PLANE_TAPS][WARPS_H][WARPS_C * 32];
};

// channel_of returns which of the block's output channels is a row of its sums. In TF32 a lane reads two neighbours at once,
// and this order keeps those reads in different banks.
DEVICE int channel_of(int row, int half) { return TF32 ? row % 2 * 2 + row / 2 % 2 * 8 + row / 4 * 4 + half : row + 8 * half; }

// read_out gives the first piece of a product: the 16 channels by the positions of row h from column w.
DEVICE void read_out(uint32 (&a)[4], OutPlane& plane, int h, int w) {
  const int lane = threadIdx.x % 32;
  if constexpr (TF32) {
    const int k = channel_of(lane / 4, 0);
#pragma unroll
    for (int j = 0; j < 2; j++) {
      const auto pair = load_pack((const Pack<float, 2>*)(plane.at(h, w + lane % 4 + 4 * j, k / CHUNK) + k % CHUNK));
      a[2 * j] = float_to_tf32(pair.v[0]), a[2 * j + 1] = float_to_tf32(pair.v[1]);
    }
  } else {
    load_transposed(a, plane.at(h, lane % 8 + lane / 16 * 8, lane / 8 % 2));
  }
}

// read_in gives the second piece for each of two rows: their positions from column w, by a warp's eight channels.
DEVICE void read_in(uint32 (&b)[4], InPlane& plane, int upper, int lower, int w, int warp_c) {
  const int lane = threadIdx.x % 32;
  if constexpr (TF32) {
    const int c = 8 * warp_c + lane / 4;
#pragma unroll
    for (int j = 0; j < 4; j++) b[j] = float_to_tf32(widen(plane.at(j < 2 ? upper : lower, w + lane % 4 + j % 2 * 4, c / CHUNK)[c % CHUNK]));
  } else {
    load_transposed(b, plane.at(upper + lane / 16 * (lower - upper), w + lane % 16, warp_c));
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS) safednn_conv_sweep_weight(Params p) {
  await_previous();
  extern __shared__ Pack<uint32, 4> memory[];
  Shared& shared = *(Shared*)memory;
  static_assert(SHARED == sizeof(Shared), "the launch must match the stages");
  uint32 slice = blockIdx.x, warp_h = threadIdx.x / 32;
  const int block_c = take(slice, In::c / BLOCK_C) * BLOCK_C, block_k = take(slice, Out::c / BLOCK_K) * BLOCK_K;
  const int warp_c = take(warp_h, WARPS_C), top = warp_h * TILE_H;
  // The first few steps only bring the planes of Out that come before the block's share.
  constexpr int EARLY = Filter::d - 1;
  const int first = (int)(slice * SHARE) - EARLY, count = min(SHARE + EARLY, STEPS - first);
  auto multiplies = [&](int i) { return i >= EARLY && i < count && meets_input(first + i); };
  auto fetch = [&](int i) {
    const Point corner = corner_of(max(first + i, 0), block_k);
    if (i < count) shared.stages.out[(uint32)i % OUT_STAGES].fill<Out>(p.out, corner, first + i >= 0);
    if (multiplies(i)) shared.stages.in[(uint32)i % IN_STAGES].fill<In>(p.in, in_point(corner, {0, block_c}));
    commit_copies();
  };

  float sum[Filter::d][PLANE_TAPS][4] = {};
#pragma unroll 1
  for (int i = -AHEAD; i < count; i++) {
    if (i >= EARLY) {
      await_copies<AHEAD - 1>();
      __syncthreads();  // This stage is full, and no warp still reads the last.
    }
    fetch(i + AHEAD);
    if (!multiplies(i)) continue;

#pragma unroll 1
    for (int w = 0; w < 16; w += 2 * CHUNK) {
      uint32 in[(IN_ROWS + 1) / 2][Filter::w][4];
#pragma unroll
      for (int newest = 0; newest < IN_ROWS; newest++) {
#pragma unroll
        for (int tw = 0; newest % 2 == 0 && tw < Filter::w; tw++) {
          read_in(in[newest / 2][tw], shared.stages.in[(uint32)i % IN_STAGES], top + newest, top + min(newest + 1, IN_ROWS - 1), w + tw, warp_c);
        }
        const int h = newest - (Filter::h - 1);
#pragma unroll
        for (int td = 0; h >= 0 && td < Filter::d; td++) {
          uint32 out[4];
          read_out(out, shared.stages.out[(uint32)(i - td) % OUT_STAGES], top + h, w);
#pragma unroll
          for (int tap = 0; tap < PLANE_TAPS; tap++) {
            const int row = h + tap / Filter::w;
            multiply(sum[td][tap], out, in[row / 2][tap % Filter::w] + row % 2 * 2);
          }
        }
      }
    }
  }

  // The warps of a role share out its taps, and add up their sums.
  const int place = threadIdx.x % (WARPS_C * 32), row = threadIdx.x % 32 / 4, part = threadIdx.x % 4;
  float* partial = p.partial + slice * ((int64)Out::c * In::c * TAPS) + Filter::at(block_k, block_c + 8 * warp_c + 2 * part, 0, 0, 0);
#pragma unroll
  for (int td = 0; td < Filter::d; td++) {
    __syncthreads();
#pragma unroll
    for (int tap = 0; tap < PLANE_TAPS; tap++) shared.sums[tap][warp_h][place] = reinterpret<Pack<float, 4>>(sum[td][tap]);
    __syncthreads();
#pragma unroll 1
    for (int tap = warp_h; tap < PLANE_TAPS; tap += WARPS_H) {
      float total[4] = {};
#pragma unroll
      for (int other = 0; other < WARPS_H; other++) {
        const auto terms = load_pack(&shared.sums[tap][other][place]);
#pragma unroll
        for (int j = 0; j < 4; j++) total[j] += terms.v[j];
      }
#pragma unroll
      for (int j = 0; j < 4; j++) partial[Filter::at(channel_of(row, j / 2), j % 2, td, tap / Filter::w, tap % Filter::w)] = total[j];
    }
  }
}
