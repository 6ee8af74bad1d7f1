// conv_sweep_forward.cuh with products by warps.
#include "conv_sweep_forward.cuh"

struct Weights {
  typedef Pack<uint32, 2 * TILE_N> Fragments;  // a lane's, for one tap and one pair of chunks
  Fragments v[DEPTHS * PLANE_TAPS][PAIRS][WARPS_K][32];

  DEVICE T& at(uint32 k, uint32 c, uint32 tap) {
    const int column = FOLDED ? 2 * (tap / PLANE_TAPS) + k : column_of(k), lane = 4 * column + c % CHUNK / (CHUNK / 4);
    Fragments& fragments = v[FOLDED ? tap % PLANE_TAPS : tap][c / (2 * CHUNK)][k / WARP_CHANNELS][lane];
    return ((T*)&fragments.v[2 * piece_of(k) + c / CHUNK % 2])[c % (CHUNK / 4)];
  }

  DEVICE void publish() {}

  // multiply_plane skips the depths of taps whose bits in wanted are clear.
  DEVICE void multiply_plane(Sums& sum, InPlane& plane, int top, int warp_k, uint32 wanted) {
#pragma unroll 1
    for (int pair = 0; pair < PAIRS; pair++) {
#pragma unroll
      for (int tw = 0; tw < Filter::w; tw++) {
        Columns in;
        read_columns(in, plane, top, tw, pair);
#pragma unroll
        for (int td = 0; td < DEPTHS; td++) {
          if (DEPTHS > 1 && (wanted >> td & 1) == 0) continue;
#pragma unroll
          for (int th = 0; th < Filter::h; th++) {
            const Fragments weights = load_pack(&v[td * PLANE_TAPS + th * Filter::w + tw][pair][warp_k][threadIdx.x % 32]);
#pragma unroll
            for (int j = 0; j < TILE_H * TILE_N; j++) multiply(sum[td][j / TILE_N][j % TILE_N], in[j / TILE_N + th], weights.v + j % TILE_N * 2);
          }
        }
      }
    }
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS) safednn_conv_sweep(Params p) {
  await_previous();
  sweep<Weights>(p);
}
