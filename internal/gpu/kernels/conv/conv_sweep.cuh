// What the tensor-core convolutions for volumes with few channels share. A matrix product would read each input again for
// every tap, and so these keep it in shared memory: a block sweeps a tile of ROWS by 16 outputs along the depth, and
// each plane that it fetches serves all the taps. A warp takes TILE_H of the rows. Strides and dilations are 1, there is
// one group, the operands that it fetches are channels-last, and float32 is multiplied as TF32.
//
// The tiles at all depths are a stack, which takes PERIOD steps: at least one for each plane of In that it meets. A block
// takes SHARE of all the steps, and fetches AHEAD steps early. BLOCKS blocks fit on a multiprocessor.
#pragma once
#include "conv_fixed.cuh"

constexpr bool TF32 = sizeof(T) == 4;
constexpr int CHUNK = 16 / sizeof(T), ROWS = WARPS_H * TILE_H, PLANE_TAPS = Filter::h * Filter::w;
constexpr int DOWN = (Out::h + ROWS - 1) / ROWS, ACROSS = (Out::w + 15) / 16, STEPS = Out::n * DOWN * ACROSS * PERIOD;

// corner_of returns the first output of a step's tile. Its depth may be past the last.
DEVICE Point corner_of(uint32 step, int channel) {
  const int d = take(step, PERIOD), w = take(step, ACROSS) * 16, h = take(step, DOWN) * ROWS;
  return {(int)step, channel, d, h, w};
}

// meets_input reports whether the plane of a step is inside In, and is one that some output reads.
DEVICE bool meets_input(uint32 step) {
  const int d = step % PERIOD;
  return d < Out::d + Filter::d - 1 && (uint32)(d - Pad::d) < In::d;
}

// Plane is some channels of HEIGHT by WIDTH positions in shared memory.
template <int HEIGHT, int WIDTH, int CHANNELS> struct Plane {
  static constexpr int CHUNKS = CHANNELS / CHUNK, SHUFFLED = Run<8, CHUNKS>::n;
  Pack<T, CHUNK> v[HEIGHT][WIDTH * CHUNKS];

  // at finds a chunk of channels. Their order changes with the column, so that any eight neighbours are in different banks.
  DEVICE T* at(int h, uint32 w, int chunk) { return v[h][w * CHUNKS + (chunk ^ w * SHUFFLED / 8 % SHUFFLED)].v; }

  template <class V> DEVICE void fill(const T* data, Point corner, bool valid = true) {
    const T* from = address<V>(data, corner);
#pragma unroll
    for (int first = 0; first < HEIGHT * WIDTH * CHUNKS; first += THREADS) {
      uint32 h = first + threadIdx.x;
      const int chunk = take(h, CHUNKS), w = take(h, WIDTH);
      if (first + THREADS > HEIGHT * WIDTH * CHUNKS && h >= HEIGHT) break;
      copy_async(at(h, w, chunk), from + V::at(0, chunk * CHUNK, 0, h, w), valid & V::has(corner.d, corner.h + h, corner.w + w));
    }
  }
};

// multiply adds a product of pieces to sum. Either has two chunks of terms.
DEVICE void multiply(float (&sum)[4], const uint32 (&a)[4], const uint32* b) {
  if (TF32) {
    mma_16x8x8(sum, a[0], a[1], a[2], a[3], b[0], b[1]);
  } else {
    mma_16x8x16<IsBFloat<T>::value>(sum, a[0], a[1], a[2], a[3], b[0], b[1]);
  }
}
