// The weight gradient of a depthwise convolution on tensor cores, channels-last, with no stride or dilation.
//
// A warp has eight channels. It multiplies their gradients by their inputs, and keeps the result's diagonal. The terms are
// the PATCHES_H by PATCHES_W patches of a tile, at most 16, each of two rows of PATCH_W outputs. So a step to the next tap is a
// step to other registers. A block takes one of SLICES shares of the tiles, and BLOCKS blocks fit on a multiprocessor.
#include "conv_fixed.cuh"

constexpr int PATCH_H = 2, WARPS = THREADS / 32, PATCHES = PATCHES_H * PATCHES_W, TILE_H = PATCHES_H * PATCH_H, TILE_W = PATCHES_W * PATCH_W;
constexpr int PARTS = (Out::c + 8 * WARPS - 1) / (8 * WARPS);  // of the channels
constexpr int PATCH_ROWS = PATCH_H + Filter::h - 1, PAIRS = (PATCH_W + Filter::w) / 2;  // a patch's inputs, two columns at a time
typedef Tiles<TILE_H, TILE_W> Tiling;
typedef Pack<uint32, 4> Chunk;  // eight channels of a position

// Planes is a rectangle of a tensor in shared memory, with a plane for each warp.
template <class V, int ROWS, int COLUMNS> struct Planes {
  // The patches of a piece lie in different banks if each is an odd step after the one before.
  static DEVICE constexpr int pitch() {
    for (int n = COLUMNS; n < COLUMNS + 8 && PATCH_W % 2; n++) {
      if ((PATCH_H * n - TILE_W) % 8 == 0) return n;
    }
    return COLUMNS | 1;
  }
  static constexpr int PITCH = pitch(), SIZE = (ROWS * PITCH + 7) / 8 * 8 + 8 / WARPS % 8;
  Chunk chunks[WARPS][SIZE];

  // fetch starts to copy the rectangle at a corner. What is outside the tensor is zero.
  DEVICE void fetch(const T* data, Point corner) {
    constexpr int STEP = 32 / COLUMNS;
    const int plane = threadIdx.x % WARPS, w = threadIdx.x / WARPS % COLUMNS, top = threadIdx.x / WARPS / COLUMNS;
    if (top >= STEP) return;
    const T* from = address<V>(data, corner) + V::at(0, 8 * plane, 0, top, w);
    const bool inside = corner.c + 8 * plane < V::c && (uint32)(corner.w + w) < V::w;
    Chunk* to = &chunks[plane][top * PITCH + w];
#pragma unroll 2
    for (int h = top; h < ROWS; h += STEP, to += STEP * PITCH, from += V::at(0, 0, 0, STEP, 0)) {
      copy_async(to, from, inside && V::has(corner.d, corner.h + h));
    }
  }

  // patch returns the corner of a patch in the warp's plane. Those past the last repeat the first few.
  DEVICE const Chunk* patch(int i) const {
    i %= PATCHES;
    return &chunks[threadIdx.x / 32][i / PATCHES_W * PATCH_H * PITCH + i % PATCHES_W * PATCH_W];
  }
};

constexpr int IN_ROWS = TILE_H + Filter::h - 1, IN_COLUMNS = TILE_W - PATCH_W + 2 * PAIRS;
typedef Planes<In, IN_ROWS, IN_COLUMNS> Inputs;
typedef Planes<Out, TILE_H, TILE_W> Outputs;

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS) safednn_conv_depthwise_weight(Params p) {
  await_previous();
  __shared__ Inputs inputs;
  __shared__ Outputs outputs;
  const int lane = threadIdx.x % 32, block_c = blockIdx.x % PARTS * 8 * WARPS, slice = blockIdx.x / PARTS;
  const bool odd = lane / 4 % 2;
  __shared__ Chunk zeros[PATCH_W];  // the gradients of patches past the last
  if (threadIdx.x < PATCH_W) zeros[threadIdx.x] = {};
  const int patch = lane % 8 + lane / 16 * 8;
  const Chunk* in_origin = inputs.patch(lane % 16) + lane / 16;
  const Chunk* out_origin = patch < PATCHES ? outputs.patch(patch) + lane / 8 % 2 * Outputs::PITCH : zeros;

  float totals[Filter::h][Filter::w] = {};
#pragma unroll 1
  for (uint32 tile = slice; tile < Tiling::count; tile += SLICES) {
    Point corner = Tiling::corner(tile);
    corner.c = block_c;
    inputs.fetch(p.in, in_point(corner, {0, block_c}));
    outputs.fetch(p.out, corner);
    commit_copies();
    await_copies<0>();
    __syncthreads();
    uint32 gradients[PATCH_W][4];
#pragma unroll
    for (int w = 0; w < PATCH_W; w++) load_transposed(gradients[w], out_origin + w);
#pragma unroll
    for (int r = 0; r < PATCH_ROWS; r++) {
      uint32 pairs[PAIRS][4];
#pragma unroll
      for (int j = 0; j < PAIRS; j++) load_transposed(pairs[j], in_origin + r * Inputs::PITCH + 2 * j);
      float sums[Filter::w][4] = {};
#pragma unroll
      for (int i = 0; i < PATCH_W * Filter::w; i++) {
        const int w = i / Filter::w, tw = i % Filter::w;
        const uint32 *a = gradients[w], *b = pairs[(w + tw) / 2] + (w + tw) % 2 * 2;
        mma_16x8x16<IsBFloat<T>::value>(sums[tw], a[0], a[1], a[2], a[3], b[0], b[1]);
      }
#pragma unroll
      for (int i = 0; i < 2 * Filter::w; i++) {
        const int h = i % 2, tw = i / 2;
        if (r - h >= 0 && r - h < Filter::h) totals[r - h][tw] += odd ? sums[tw][2 * h + 1] : sums[tw][2 * h];
      }
    }
    __syncthreads();  // no warp still reads this tile
  }

  // The diagonal is in one lane of each four. It passes through shared memory, to be stored in whole sectors.
  float* staged = (float*)&inputs;
  static_assert(sizeof inputs >= 8 * WARPS * TAPS * sizeof(float), "the sums take the place of the inputs");
  if (lane % 4 == lane / 8) {
#pragma unroll
    for (int tap = 0; tap < TAPS; tap++) staged[threadIdx.x / 4 * TAPS + tap] = totals[tap / Filter::w][tap % Filter::w];
  }
  __syncthreads();
  float* partial = p.partial + ((int64)slice * Out::c + block_c) * TAPS;
  for (int i = threadIdx.x; i < min(8 * WARPS, Out::c - block_c) * TAPS; i += THREADS) partial[i] = staged[i];
}
