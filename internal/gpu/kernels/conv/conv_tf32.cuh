// What the float32 weight gradients in TF32 share. The stride is 1, and In and Out are channels-last. A block visits one
// of SLICES interleaved shares of the tiles of 8 by TILE_W outputs, and the eight terms of a product are a column of a tile.
#pragma once
#include "conv_fixed.cuh"

typedef Tiles<8, TILE_W> Tiling;

// Patch is some channels of ROWS by COLUMNS positions in shared memory.
template <int ROWS, int COLUMNS, int CHANNELS> struct Patch {
  static constexpr int CHUNKS = CHANNELS / 4, PASS = THREADS / CHUNKS;
  float v[ROWS][COLUMNS * CHANNELS + 8];  // the gap puts four rows in different banks

  template <class V> DEVICE void fill(const float* data, Point corner) {
    const int left = threadIdx.x / CHUNKS, c = threadIdx.x % CHUNKS * 4;
    corner.w += left, corner.c += c;
    const float* from = address<V>(data, corner);
#pragma unroll
    for (int w = 0; w < COLUMNS; w += PASS) {
      if (w + PASS > COLUMNS && left + w >= COLUMNS) break;
#pragma unroll
      for (int h = 0; h < ROWS; h++) {
        copy_async(&v[h][(left + w) * CHANNELS + c], from + V::at(0, 0, 0, h, w), V::has(corner.d, corner.h + h, corner.w + w));
      }
    }
  }

  // read rounds N neighbouring channels.
  template <int N> DEVICE Pack<uint32, N> read(int h, int w, int c) const {
    const Pack<float, N> values = load_pack((const Pack<float, N>*)&v[h][w * CHANNELS + c]);
    Pack<uint32, N> rounded;
#pragma unroll
    for (int i = 0; i < N; i++) rounded.v[i] = float_to_tf32(values.v[i]);
    return rounded;
  }
};
