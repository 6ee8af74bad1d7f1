// How a warp of conv_hopper.cu finishes its 16 rows of a strip. They pass through shared memory of its own, so that each
// lane gets eight neighbouring channels, and the residual comes the other way. No other warp takes part.
#pragma once
#include "conv_hopper.cuh"

typedef Words<T, 8> Chunk;
constexpr int ROW_CHUNKS = TILE_K / 8, ACCESSES = 16 * ROW_CHUNKS / 32;
static_assert(TILE_K % 16 == 0 && ACCESSES % BATCH == 0, "the tile must divide evenly");

// Tray is those rows. The odd length puts them in different banks.
typedef Chunk Tray[16][ROW_CHUNKS + 1];

// Place is the chunk of a tray that a lane takes in one access.
struct Place {
  uint32 row, chunk;  // in the tray
  uint32 strip_row, k;
  bool valid;

  DEVICE Place(const Strip& strip, uint32 access) {
    const uint32 lane = threadIdx.x % 32;
    row = 32 % ROW_CHUNKS ? (32 * access + lane) / ROW_CHUNKS : 32 / ROW_CHUNKS * access + lane / ROW_CHUNKS;
    chunk = (32 % ROW_CHUNKS ? 32 * access + lane : lane) % ROW_CHUNKS;
    strip_row = threadIdx.x / 32 % 4 * 16 + row, k = first_channel() + 8 * chunk;
    valid = strip.has(strip_row, k);
  }
};

// fetch_residual starts to fill a tray.
DEVICE void fetch_residual(const Params& p, const Strip& strip, Tray& tray) {
#pragma unroll
  for (int access = 0; access < ACCESSES; access++) {
    const Place at(strip, access);
    copy_async(&tray[at.row][at.chunk], p.residual + (at.valid ? strip.at<Residual>(at.strip_row, at.k) : 0), at.valid);
  }
}

// round_sums leaves the activation of the sums, the bias and the residual in the tray.
DEVICE void round_sums(const float (&sum)[TILE_K / 2], const float* bias, Tray& tray) {
  const uint32 lane = threadIdx.x % 32;
#pragma unroll
  for (int column = 0; column < TILE_K; column += 16) {
    Chunk* const chunk = &tray[lane % 16][column / 8 + lane / 16];
    float2 biases[2];
    if (HAS_BIAS) biases[0] = ((const float2*)(bias + column))[lane % 4], biases[1] = ((const float2*)(bias + column + 8))[lane % 4];
    uint32 pairs[4];
    if (HAS_RESIDUAL) load_matrices(pairs, chunk);
#pragma unroll
    for (int i = 0; i < 4; i++) {
      float first = sum[column / 2 + 2 * i], second = sum[column / 2 + 2 * i + 1];
      if (HAS_BIAS) first += biases[i / 2].x, second += biases[i / 2].y;
      if (HAS_RESIDUAL) {
        const auto residual = reinterpret<Pack<T, 2>>(pairs[i]);
        first += widen(residual.v[0]), second += widen(residual.v[1]);
      }
      pairs[i] = round_pair<IsBFloat<T>::value, RELU>(first, second);
    }
    store_matrices(chunk, pairs);
  }
}

// store_tray stores the epilogue of a tray. A lane reads the epilogue's inputs for BATCH accesses at once.
DEVICE void store_tray(const Params& p, const Strip& strip, const Tray& tray) {
#pragma unroll 1
  for (int first = 0; first < ACCESSES; first += BATCH) {
    fused::Loaded<8> inputs[BATCH];
    Chunk heads[BATCH];
#pragma unroll
    for (int i = 0; i < BATCH; i++) {
      const Place at(strip, first + i);
      inputs[i] = p.epilogue.load<8>(at.valid ? strip.at<Dense>(at.strip_row, at.k) : 0);
      heads[i] = tray[at.row][at.chunk];
    }
#pragma unroll
    for (int i = 0; i < BATCH; i++) {
      const Place at(strip, first + i);
      if (at.valid) store_pack((Pack<T, 8>*)(p.out + strip.at<Out>(at.strip_row, at.k)), p.epilogue.apply(inputs[i], reinterpret<Pack<T, 8>>(heads[i])));
    }
  }
}
