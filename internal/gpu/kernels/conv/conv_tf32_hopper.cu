// The first stage of a weight gradient of conv_tf32.cuh, on sm_90's products by warpgroups.
//
// A block has a role: one depth of taps, 64 output channels and 64 input channels. A warpgroup takes one row of the taps.
// In TF32 the tensor cores cannot transpose what they read from shared memory, and they truncate it. So In reaches them
// through registers, a column at a time, and the threads round and transpose the next tile of Out while the products run.
#include "conv_tf32.cuh"
#include "hopper.cuh"

constexpr int WARPS = THREADS / 32, COLUMNS = TILE_W + Filter::w - 1, PIECES = (2 * TILE_W + WARPS - 1) / WARPS;

struct alignas(128) Stage {
  Pack<uint32, 4> out[2 * TILE_W][64];  // four rows of a column, in the even output channels and then the odd ones
  Patch<7 + Filter::h, COLUMNS, 64> in;
};

// Piece is a lane's two channels in four rows of a column of Out, on their way to a stage.
struct Piece {
  Pack<float, 2> rows[4];

  DEVICE void load(const float* data, Point corner, int piece, bool valid) {
    const uint32 index = piece * WARPS + threadIdx.x / 32;
    corner.c += threadIdx.x % 32 * 2, corner.h += index % 2 * 4, corner.w += index / 2;
    const float* from = address<Out>(data, corner);
#pragma unroll
    for (int h = 0; h < 4; h++) rows[h] = load_if<2>(valid & (index < 2 * TILE_W) & Out::has(0, corner.h + h, corner.w), from + Out::at(0, 0, 0, h, 0));
  }

  DEVICE void store(Stage& to, int piece) const {
    const uint32 index = piece * WARPS + threadIdx.x / 32;
#pragma unroll
    for (int odd = 0; odd < 2; odd++) {
      Pack<uint32, 4> terms;
#pragma unroll
      for (int h = 0; h < 4; h++) terms.v[h] = float_to_tf32(rows[h].v[odd]);
      if (index < 2 * TILE_W) store_shared(&to.out[index][32 * odd + threadIdx.x % 32], terms);
    }
  }
};

// start_product starts to add a 64x8 matrix, of which each warp holds 16 rows as for mma_16x8x8, times a column of a stage's Out.
DEVICE void start_product(float (&sum)[32], const uint32 (&a)[4], uint32 column) {
  constexpr uint64 NEXT_ROWS = 64, NEXT_CHANNELS = 8;  // from one block of four rows by eight channels, in units of 16 bytes
#define EIGHT(i) "+f"(sum[i]), "+f"(sum[i + 1]), "+f"(sum[i + 2]), "+f"(sum[i + 3]), "+f"(sum[i + 4]), "+f"(sum[i + 5]), "+f"(sum[i + 6]), "+f"(sum[i + 7])
  asm volatile("wgmma.mma_async.sync.aligned.m64n64k8.f32.tf32.tf32 {%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,"
               "%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31}, {%32,%33,%34,%35}, %36, 1, 1, 1;"
               : EIGHT(0), EIGHT(8), EIGHT(16), EIGHT(24)
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(NEXT_CHANNELS << 32 | (uint32)(NEXT_ROWS << 16) + column));
#undef EIGHT
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) safednn_conv_tf32_hopper(Params p) {
  await_previous();
  extern __shared__ Stage stages[];
  static_assert(SHARED == 2 * sizeof(Stage), "the launch must match the stages");
  uint32 slice = blockIdx.x;
  const int block_c = take(slice, In::c / 64) * 64, block_k = take(slice, Out::c / 64) * 64, td = take(slice, Filter::d);
  // A lane's two rows of the sums are neighbouring input channels.
  const int th = threadIdx.x / 128, lane_c = threadIdx.x % 128 / 4 * 2, part = threadIdx.x % 4;
  auto fetch_in = [&](uint32 tile, Stage& to) {
    if (tile < Tiling::count) to.in.fill<In>(p.in, in_point(Tiling::corner(tile), {0, block_c, td, 0, 0}));
    commit_copies();
  };
  auto load_out = [&](uint32 tile, int piece) {
    Piece loaded;
    loaded.load(p.out + block_k, Tiling::corner(tile), piece, tile < Tiling::count);
    return loaded;
  };

  fetch_in(slice, stages[0]);
  Piece first[PIECES];
#pragma unroll
  for (int i = 0; i < PIECES; i++) first[i] = load_out(slice, i);
#pragma unroll
  for (int i = 0; i < PIECES; i++) first[i].store(stages[0], i);

  float sum[Filter::w][32] = {};
#pragma unroll 1
  for (uint32 tile = slice, turn = 0; tile < Tiling::count; tile += SLICES, turn ^= 1) {
    await_copies<0>();
    publish_shared();
    __syncthreads();  // This stage is full, and no warp still reads the other.
    const Stage& stage = stages[turn];
    const uint32 out = shared_address(stage.out) / 16;
    Piece piece;
#pragma unroll
    for (int w = 0; w < COLUMNS; w++) {
      const auto upper = stage.in.read<2>(th + part, w, lane_c), lower = stage.in.read<2>(th + part + 4, w, lane_c);
      const uint32 in[4] = {upper.v[0], upper.v[1], lower.v[0], lower.v[1]};
      open_products();
#pragma unroll
      for (int tw = 0; tw < Filter::w; tw++) {
        if (w >= tw && w - tw < TILE_W) start_product(sum[tw], in, out + (w - tw) * 2 * 64);
      }
      commit_products();
      if (w == 1) fetch_in(tile + SLICES, stages[turn ^ 1]);
#pragma unroll
      for (int i = 0; i <= PIECES; i++) {
        if (w != i * (COLUMNS - 2) / PIECES) continue;
        if (i > 0) piece.store(stages[turn ^ 1], i - 1);
        if (i < PIECES) piece = load_out(tile + SLICES, i);
      }
      await_products<1>();
    }
    await_products<0>();
#pragma unroll
    for (int tw = 0; tw < Filter::w; tw++) pin(sum[tw]);
  }

  float* partial = p.partial + slice * ((int64)Out::c * In::c * TAPS) + Filter::at(block_k + 4 * part, block_c + lane_c, td, th, 0);
#pragma unroll
  for (int i = 0; i < Filter::w * 16; i++) {
    const int second = i % 2, piece = i / 2 % 8, tw = i / 16;
    const Pack<float, 2> pair = {{sum[tw][4 * piece + second], sum[tw][4 * piece + 2 + second]}};
    store_pack((Pack<float, 2>*)(partial + Filter::at(piece % 4 * 16 + 2 * second + piece / 4, 0, 0, 0, tw)), pair);
  }
}
