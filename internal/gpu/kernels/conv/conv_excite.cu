// op.Excite, from CHANNELS of the type FROM through HIDDEN to OUTPUTS. Only latency counts, so every read starts at once.
//
// A block gives THREADS outputs of one sample. It computes the means and the hidden layer for itself.
#include "activation.cuh"

constexpr int WARPS = THREADS / 32, SLICES = (OUTPUTS + THREADS - 1) / THREADS;
// For the means, DEPTH threads share the positions of each pack of channels, and each reads AHEAD at a time.
constexpr int PACK = 16 / sizeof(FROM), PACKS = CHANNELS / PACK, DEPTH = THREADS / PACKS < 16 ? THREADS / PACKS : 16, AHEAD = 4;
// In the first layer a warp has ROWS rows, and in the second a thread has one, which it reads RUN weights at a time.
constexpr int ROWS = (HIDDEN + WARPS - 1) / WARPS, STEPS = (CHANNELS + 255) / 256, RUN = HIDDEN % 8 ? HIDDEN & -HIDDEN : 8;

struct Params {
  const FROM* in;
  const T *first, *first_bias, *second, *second_bias;
  T* out;
  int64 positions;
  fused::Epilogue epilogue;
};

extern "C" __global__ void __launch_bounds__(THREADS, 1) safednn_conv_excite(Params p) {
  await_previous();
  __shared__ Pack<float, 8> sums[DEPTH][CHANNELS / 8];
  __shared__ Pack<float, RUN> hidden[HIDDEN / RUN];
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, output = blockIdx.x % SLICES * THREADS + threadIdx.x;
  const int64 sample = blockIdx.x / SLICES;

  const int depth = threadIdx.x / PACKS, positions = depth < DEPTH ? (int)p.positions : 0;
  const Words<FROM, PACK>* in = (const Words<FROM, PACK>*)p.in + sample * (int)p.positions * PACKS + threadIdx.x;
  Words<FROM, PACK> values[AHEAD];
  auto fetch = [&](int first) {
#pragma unroll
    for (int i = 0; i < AHEAD; i++) {
      values[i] = {};
      if (first + i * DEPTH + depth < positions) values[i] = in[(first + i * DEPTH) * PACKS];
    }
  };
  fetch(0);

  // Rows and outputs past the last repeat it.
  auto row = [&](int i) { return min(i * WARPS + warp, HIDDEN - 1); };
  auto has_step = [&](int step) { return 256 * (step + 1) <= CHANNELS || 256 * step + 8 * lane < CHANNELS; };
  Words<T, 8> first[ROWS][STEPS];
  T first_bias = {}, second_bias = {};
#pragma unroll
  for (int i = 0; i < ROWS * STEPS; i++) {
    first[i / STEPS][i % STEPS] = ((const Words<T, 8>*)p.first)[row(i / STEPS) * (CHANNELS / 8) + (has_step(i % STEPS) ? i % STEPS * 32 + lane : 0)];
  }
  if (p.first_bias) first_bias = p.first_bias[row(lane)];
  if (p.second_bias) second_bias = p.second_bias[min(output, OUTPUTS - 1)];
  fused::Held<T, RUN> second[HIDDEN / RUN];
#pragma unroll
  for (int i = 0; i < HIDDEN / RUN; i++) second[i] = ((const fused::Held<T, RUN>*)p.second)[min(output, OUTPUTS - 1) * (HIDDEN / RUN) + i];

  Pack<float, PACK> own = {};
#pragma unroll 1
  for (int next = AHEAD * DEPTH;; next += AHEAD * DEPTH) {
#pragma unroll
    for (int i = 0; i < AHEAD * PACK; i++) own.v[i % PACK] += widen(reinterpret<Pack<FROM, PACK>>(values[i / PACK]).v[i % PACK]);
    if (next >= positions) break;
    fetch(next);
  }
  if (depth < DEPTH) ((Pack<float, PACK>*)sums)[threadIdx.x] = own;
  __syncthreads();
  if (DEPTH > 1) {
    for (int c = threadIdx.x; c < CHANNELS; c += THREADS) {
      float sum = 0;
#pragma unroll
      for (int i = 0; i < DEPTH; i++) sum += sums[i][c / 8].v[c % 8];
      sums[0][c / 8].v[c % 8] = sum;
    }
    __syncthreads();
  }

  float products[ROWS] = {};
#pragma unroll
  for (int step = 0; step < STEPS; step++) {
    if (!has_step(step)) continue;
    const Pack<float, 8> totals = sums[0][32 * step + lane];
#pragma unroll
    for (int i = 0; i < ROWS * 8; i++) products[i / 8] += widen(reinterpret<Pack<T, 8>>(first[i / 8][step]).v[i % 8]) * totals.v[i % 8];
  }
  float product = 0;  // lane i keeps that of row i
#pragma unroll
  for (int i = 0; i < ROWS; i++) {
    const float sum = warp_sum(products[i]);
    if (lane == i) product = sum;
  }
  const T activated = fused::activate(product * quick_reciprocal((int)p.positions) + widen(first_bias));
  if (const int at = lane * WARPS + warp; at < HIDDEN) hidden[at / RUN].v[at % RUN] = widen(activated);
  __syncthreads();

  if (output >= OUTPUTS) return;
  float halves[2] = {widen(second_bias)};
#pragma unroll
  for (int i = 0; i < HIDDEN; i++) halves[i % 2] += widen(reinterpret<Pack<T, RUN>>(second[i / RUN]).v[i % RUN]) * hidden[i / RUN].v[i % RUN];
  p.out[sample * OUTPUTS + output] = p.epilogue.apply({}, Pack<T, 1>{{narrow<T>(halves[0] + halves[1])}}).v[0];
}
