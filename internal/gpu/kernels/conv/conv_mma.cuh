// What the tensor-core convolutions share. They multiply a matrix of positions by terms with one of terms by output
// channels, in pieces of 16x16 and 16x8. A warp covers TILE_N pieces across, and there is one group.
//
// Lane 4*row + part holds four terms of rows `row` and `row + 8` of the first piece, and the same four terms of column
// `row` of the second: see mma_16x8x16. A sum does not depend on the order of its terms, so those can be any four that
// lie together in memory. The order of the columns is free too, and is chosen so that each lane's results are
// neighbouring channels.
#pragma once
#include "conv_fixed.cuh"

constexpr int LANE_CHANNELS = 2 * TILE_N, WARP_CHANNELS = 8 * TILE_N;

// filter_of returns which of the warp's output channels is a column of a piece.
DEVICE int filter_of(int piece, int column) { return column / 2 * LANE_CHANNELS + 2 * piece + column % 2; }

// multiply adds a product of pieces to sum. Each array is a lane's four terms.
DEVICE void multiply(float (&sum)[4], const uint32* upper, const uint32* lower, const uint32* column) {
  mma_16x8x16<IsBFloat<T>::value>(sum, upper[0], lower[0], upper[1], lower[1], column[0], column[1]);
}

// lane_sum returns one of a lane's channels, in its upper (0) or lower (1) row.
DEVICE float lane_sum(const float (&sum)[TILE_N][4], int half, int channel) { return sum[channel / 2][2 * half + channel % 2]; }

// activation returns what belongs at to: the epilogue of the activation of value(channel), for a lane's channels.
// Out has no gaps. Rounding before the activation changes nothing, and lets it work on pairs.
template <class Value> DEVICE Pack<T, LANE_CHANNELS> activation(const Params& p, T* to, Value value) {
  const auto inputs = p.epilogue.load<LANE_CHANNELS>(to - p.out);
  Pack<uint32, TILE_N> pairs;
#pragma unroll
  for (int n = 0; n < TILE_N; n++) {
    const uint32 pair = reinterpret<uint32>(Pack<T, 2>{{narrow<T>(value(2 * n)), narrow<T>(value(2 * n + 1))}});
    pairs.v[n] = !RELU ? pair : IsBFloat<T>::value ? max_bfloat_pair(pair, 0) : max_half_pair(pair, 0);
  }
  return p.epilogue.apply(inputs, reinterpret<Pack<T, LANE_CHANNELS>>(pairs));
}

template <class Value> DEVICE void store_activation(const Params& p, T* to, Value value) {
  store_pack((Pack<T, LANE_CHANNELS>*)to, activation(p, to, value));
}
