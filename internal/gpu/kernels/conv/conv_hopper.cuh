// How conv_hopper.cu divides its work. The output is a matrix of positions by channels.
//
// A strip is 64 positions, which a warpgroup multiplies at once, STRIPS at a time. A team of TEAM warpgroups shares
// the filters, and so works on a tile. A block keeps the same TILE_K channels throughout, and takes every WALKERS-th
// tile, with BACKWARDS from the last. A step is DEPTH input channels of one tap.
//
// FEED says how the input reaches shared memory:
//   ROWS     It is a matrix already.
//   WINDOWS  The copy engine gathers one tap of successive positions, along SPATIAL_AXES axes.
//   PATCHES  A strip is STRIP_WIDTH positions wide. All that it reads is copied once, and each tap is a part of that.
//
// A data gradient with a stride along its last axis has PHASES outputs side by side as one position. Each line of those
// begins CROP elements before the real one, which has LINE elements.
#pragma once
#include "conv_fixed.cuh"
#include "hopper.cuh"

enum Feed { ROWS, WINDOWS, PATCHES };

typedef Tiles<64 / STRIP_WIDTH, STRIP_WIDTH> Patches;
constexpr int POSITIONS = Out::n * Out::d * Out::h * Out::w, TILE_STRIPS = TEAM * STRIPS;
constexpr int TILES = ((FEED == PATCHES ? Patches::count : (POSITIONS + 63) / 64) + TILE_STRIPS - 1) / TILE_STRIPS;
constexpr int WORKERS = 128 * TEAM * TEAMS;  // the threads that multiply and store

DEVICE uint32 first_channel() { return blockIdx.x * TILE_K; }

// tile_count returns how many tiles the block takes, and first_strip where one of those starts.
DEVICE uint32 tile_count() { return (TILES - blockIdx.y + WALKERS - 1) / WALKERS; }
DEVICE uint32 first_strip(uint32 turn) {
  const uint32 tile = blockIdx.y + turn * WALKERS;
  return (BACKWARDS ? TILES - 1 - tile : tile) * TILE_STRIPS;
}

// Strip finds the rows of a strip in the output, and in tensors of its shape.
struct Strip {
  uint32 first;  // position, without PATCHES
  Point corner;  // with them

  DEVICE Strip(uint32 index) : first(64 * index), corner(Patches::corner(index)) {}

  DEVICE bool has(uint32 row, uint32 k) const {
    if (Out::c % TILE_K != 0 && k >= Out::c) return false;
    if (PHASES > 1 && (uint64)((int64)(corner.w + row % STRIP_WIDTH) * Out::c + k - CROP) >= LINE) return false;
    if (FEED != PATCHES) return POSITIONS % (64 * TILE_STRIPS) == 0 || first + row < POSITIONS;
    return corner.n < Out::n && (Out::h % (64 / STRIP_WIDTH) == 0 || corner.h + row / STRIP_WIDTH < Out::h) &&
           (Out::w % STRIP_WIDTH == 0 || corner.w + row % STRIP_WIDTH < Out::w);
  }

  // Without PATCHES, all positions of V lie at equal distances.
  template <class V> DEVICE int64 at(uint32 row, uint32 k) const {
    if (FEED == PATCHES) return V::at(corner.n, 0, corner.d, corner.h, corner.w) + V::at(0, k, 0, row / STRIP_WIDTH, row % STRIP_WIDTH) - CROP;
    const Point second = out_point(1, 0);
    return (int64)first * V::at(second.n, 0, second.d, second.h, second.w) + row * V::at(second.n, 0, second.d, second.h, second.w) + k;
  }
};
