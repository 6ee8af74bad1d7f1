// op.Reduce from FROM to TO for the commonest short sums, in one launch: those of a channels-last tensor's planes.
// A block takes eight packs of channels of one sample, and 32 threads share the positions of each.
#include "common.cuh"

constexpr int PACK = 16 / sizeof(FROM), LANES = 8, DEPTH = 32, WARPS = LANES * DEPTH / 32;

struct Params {
  const FROM* in;
  TO* out;
  int64 packs, positions;
  double scale;
};

extern "C" __global__ void __launch_bounds__(LANES * DEPTH, 2) safednn_reduce_planes(Params p) {
  await_previous();
  __shared__ Pack<float, PACK> partial[WARPS][LANES];
  const int packs = p.packs, pack = blockIdx.y * LANES + threadIdx.x % LANES, positions = pack < packs ? (int)p.positions : 0;
  const Words<FROM, PACK>* in = (const Words<FROM, PACK>*)p.in + (int64)blockIdx.x * p.positions * packs + pack;
  Pack<float, PACK> sums = {};
#pragma unroll 1
  for (int position = threadIdx.x / LANES; position < positions; position += AHEAD * DEPTH) {
    Words<FROM, PACK> values[AHEAD] = {};
#pragma unroll
    for (int i = 0; i < AHEAD; i++) {
      if (position + i * DEPTH < positions) values[i] = in[(position + i * DEPTH) * packs];
    }
#pragma unroll
    for (int i = 0; i < AHEAD * PACK; i++) sums.v[i % PACK] += widen(reinterpret<Pack<FROM, PACK>>(values[i / PACK]).v[i % PACK]);
  }
#pragma unroll
  for (int i = 0; i < 2 * PACK; i++) sums.v[i % PACK] += __shfl_xor_sync(0xffffffffu, sums.v[i % PACK], LANES << i / PACK);
  if (threadIdx.x % 32 < LANES) partial[threadIdx.x / 32][threadIdx.x % 32] = sums;
  __syncthreads();
  const int channel = blockIdx.y * LANES * PACK + threadIdx.x;
  if (threadIdx.x >= LANES * PACK || channel >= packs * PACK) return;
  float sum = 0;
#pragma unroll
  for (int warp = 0; warp < WARPS; warp++) sum += partial[warp][threadIdx.x / PACK].v[threadIdx.x % PACK];
  p.out[(int64)blockIdx.x * packs * PACK + channel] = narrow<TO>(sum * (float)p.scale);
}
