// conv_sweep_forward.cuh with sm_90's products by warpgroups, for a half type, 16 output channels in a warp and three depths
// of taps. Those are the 48 columns of one product, which is wide enough to keep the tensor cores busy.
#include "conv_sweep_forward.cuh"
#include "hopper.cuh"

static_assert(WARPS_H == 4 && TILE_N == 2 && DEPTHS == 3 && !TF32, "a warpgroup goes down the tile");

// start_product starts to add a 64x16 matrix, of which each warp holds 16 rows as for mma_16x8x16, times some weights to row h.
DEVICE void start_product(Sums& sum, int h, const uint32 (&a)[4], uint32 weights) {
  constexpr uint64 NEXT_CHUNK = 48, NEXT_COLUMNS = 8;  // from one chunk of eight columns, in units of 16 bytes
#define PIECE(td, n) "+f"(sum[td][h][n][0]), "+f"(sum[td][h][n][1]), "+f"(sum[td][h][n][2]), "+f"(sum[td][h][n][3])
#define PRODUCT(types)                                                                                                      \
  asm volatile("wgmma.mma_async.sync.aligned.m64n48k16.f32." types " {%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15," \
               "%16,%17,%18,%19,%20,%21,%22,%23}, {%24,%25,%26,%27}, %28, 1, 1, 1, 0;"                                      \
               : PIECE(0, 0), PIECE(0, 1), PIECE(1, 0), PIECE(1, 1), PIECE(2, 0), PIECE(2, 1)                               \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(NEXT_COLUMNS << 32 | (uint32)(NEXT_CHUNK << 16) + weights))
  if (IsBFloat<T>::value) {
    PRODUCT("bf16.bf16");
  } else {
    PRODUCT("f16.f16");
  }
#undef PRODUCT
#undef PIECE
}

DEVICE void pin_all(Sums& sum) {
#pragma unroll
  for (int i = 0; i < DEPTHS * TILE_H * TILE_N; i++) pin(sum[i / TILE_N / TILE_H][i / TILE_N % TILE_H][i % TILE_N]);
}

struct Weights {
  Pack<T, CHUNK> v[WARPS_K][PLANE_TAPS][2 * PAIRS][48];

  DEVICE T& at(uint32 k, uint32 c, uint32 tap) {
    return v[k / WARP_CHANNELS][tap % PLANE_TAPS][c / CHUNK][tap / PLANE_TAPS * 16 + piece_of(k) * 8 + column_of(k)].v[c % CHUNK];
  }

  DEVICE void publish() { publish_shared(); }

  DEVICE void multiply_plane(Sums& sum, InPlane& plane, int top, int warp_k, uint32) {
    const uint32 start = shared_address(v[__shfl_sync(0xffffffffu, warp_k, 0)]) / 16;  // which shows that the warp agrees on it
    pin_all(sum);
#pragma unroll
    for (int i = 0; i < PAIRS * Filter::w; i++) {
      const int tw = i % Filter::w, pair = i / Filter::w;
      Columns in;
      read_columns(in, plane, top, tw, pair);
      open_products();
#pragma unroll
      for (int j = 0; j < Filter::h * TILE_H; j++) {
        const int h = j % TILE_H, th = j / TILE_H;
        start_product(sum, h, in[h + th], start + ((th * Filter::w + tw) * PAIRS + pair) * 2 * 48);
      }
      commit_products();
      await_products<1>();
    }
    await_products<0>();
    pin_all(sum);
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS) safednn_conv_sweep_hopper(Params p) {
  await_previous();
  sweep<Weights>(p);
}
