// How conv_hopper.cu adds up its output, if it has SHARES: one partial sum for each walker. TILE_K is then a power of two,
// so that a lane stays in the same channels. GATED says that the sums have a factor.
#pragma once
#include "conv_hopper_store.cuh"

typedef sums::Running<T, 8, GATED> Running;

// Gate is the factor and the signs of a tray's rows.
struct Gate {
  Tray factor;
  uint8 signs[16][ROW_CHUNKS];

  // fetch starts to fill it. The signs come 32 channels at a time.
  DEVICE void fetch(const Params& p, const Strip& strip) {
    __syncwarp();
#pragma unroll
    for (int access = 0; access < ACCESSES; access++) {
      const Place at(strip, access);
      const int64 position = at.valid ? strip.at<Out>(at.strip_row, at.k) : 0;
      copy_async(&factor[at.row][at.chunk], p.sums.factor + position, at.valid);
      if (at.valid && at.chunk % 4 == 0) copy_word_async(&signs[at.row][at.chunk], p.sums.signs + (uint64)position / 8);
    }
  }
};

// store_and_add is store_tray for an operation with sums, which has no epilogue.
DEVICE void store_and_add(const Params& p, const Strip& strip, const Tray& tray, const Gate& gate, Running& running) {
  typedef Pack<T, 8> Results;
#pragma unroll 2
  for (int access = 0; access < ACCESSES; access++) {
    const Place at(strip, access);
    const Chunk results = tray[at.row][at.chunk], factor = GATED ? gate.factor[at.row][at.chunk] : Chunk{};
    const uint32 signs = GATED ? gate.signs[at.row][at.chunk] : 0;
    if (!at.valid) continue;
    store_pack((Results*)(p.out + strip.at<Out>(at.strip_row, at.k)), running.add(reinterpret<Results>(results), reinterpret<Results>(factor), signs));
  }
}

// finish_sums adds up the block's warps, each of which has done with its first tray.
template <int TRAYS> DEVICE void finish_sums(const Params& p, Tray (&trays)[WORKERS / 32][TRAYS], uint32 warp, const Running& running) {
  __syncwarp();
  running.finish<ROW_CHUNKS>({(sums::Pair*)trays[warp], 1}, threadIdx.x % ROW_CHUNKS * 8, 0);
  sync_threads<WORKERS>(1);
  for (uint32 k = threadIdx.x; k < TILE_K && first_channel() + k < Out::c; k += WORKERS) {
    sums::Pair total = {};
#pragma unroll
    for (int other = 0; other < WORKERS / 32; other++) {
      const sums::Pair part = ((const sums::Pair*)trays[other])[k];
      total.v[0] += part.v[0], total.v[1] += part.v[1];
    }
    p.sums.partials[(first_channel() + k) * WALKERS + blockIdx.y] = total;
  }
}
