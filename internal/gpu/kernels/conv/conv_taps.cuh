// What the tensor-core convolutions share whose filters have at most 32 terms, as with one channel and 3x3x3 taps. In is
// then the small operand, so a block keeps what a tile of it meets in shared memory, and gathers each window from there;
// Out goes straight between memory and registers. Strides and dilations are 1, and there is one group.
//
// All products are in TF32, which holds the half types exactly. A warp takes TILE_H rows of 16 outputs, and TILE_N
// pieces of eight output channels. BLOCKS blocks fit on a multiprocessor.
#pragma once
#include "conv_fixed.cuh"

constexpr int TERMS = Filter::c * TAPS, ROWS = THREADS / 32 * TILE_H;
typedef Tiles<ROWS> Tiling;

DEVICE uint32 operand(T value) { return sizeof(T) == 4 ? float_to_tf32(widen(value)) : __float_as_uint(widen(value)); }

// term_point returns where in Filter a term lies.
DEVICE Point term_point(int k, uint32 term) {
  const int w = take(term, Filter::w), c = take(term, Filter::c), d = take(term, Filter::d);
  return {k, c, d, (int)term, w};
}

// Patch is the inputs of a tile. Its lines are in the order of the terms, PITCH words apart.
template <int PITCH> struct Patch {
  static constexpr int WIDTH = 15 + Filter::w, LINES = Filter::c * Filter::d;  // for each row
  static constexpr int HEIGHT = ROWS + Filter::h - 1, PASS = THREADS / (LINES * WIDTH), PASSES = (HEIGHT + PASS - 1) / PASS;
  uint32 v[PASSES * PASS * LINES * PITCH];

  // offset returns that of a term in a window. Terms past the last repeat it.
  static DEVICE int offset(int term) { return min(term, TERMS - 1) / Filter::w * PITCH + min(term, TERMS - 1) % Filter::w; }
  DEVICE const uint32* window(int h, int w) const { return v + h * LINES * PITCH + w; }

  // Inputs is a thread's share of a patch, on its way there: the same place in every PASS-th row.
  struct Inputs {
    T v[PASSES];

    DEVICE void load(const T* data, uint32 tile) {
      uint32 h = threadIdx.x;
      const int w = take(h, WIDTH), c = take(h, Filter::c), d = take(h, Filter::d);
      const Point at = in_point(Tiling::corner(tile), {0, c, d, (int)h, w});
      const bool valid = (tile < Tiling::count) & In::has(at.d, 0, at.w);
      const T* from = address<In>(data, at);
#pragma unroll
      for (int i = 0; i < PASSES; i++) v[i] = load_if<1>(valid & In::has(0, at.h + i * PASS), from + In::at(0, 0, 0, i * PASS, 0)).v[0];
    }
  };

  DEVICE void fill(const Inputs& inputs) {
    uint32* to = v + threadIdx.x / WIDTH * PITCH + threadIdx.x % WIDTH;
    __syncthreads();
    if (threadIdx.x < PASS * LINES * WIDTH) {
#pragma unroll
      for (int i = 0; i < PASSES; i++) to[i * PASS * LINES * PITCH] = operand(inputs.v[i]);
    }
    __syncthreads();
  }
};
