// The forward pass on tensor cores for few positions, where latency rules: see conv_mma.cuh.
//
// A block computes TILE_M by TILE_N pieces, and its warps split the terms. A lane reads eight channels at once, from
// global memory straight into its fragments, and issues DEPTH such steps before it uses the first, ROUNDS times.
// In and Filter are channels-last. BLOCKS blocks fit on a multiprocessor.
//
// A network reads each filter once in a run, so together they would push all else out of L2. They only pass through it.
#include "conv_mma.cuh"

constexpr int POSITIONS = Out::n * Out::d * Out::h * Out::w, CHUNKS = TAPS * Filter::c / 8;
constexpr int WARPS = THREADS / 32, HALVES = 2 * TILE_M;  // a half is eight rows, one for each lane of a part
constexpr int SHARE = (HALVES + WARPS - 1) / WARPS;       // the halves that one warp finishes
constexpr bool ONE_TAP = Filter::c % (32 * DEPTH) == 0;   // the steps of a round then share their index arithmetic
constexpr int FACTORS = before::PER_SAMPLE && Out::n > 1 ? HALVES : 1;  // the prologue's, in a step

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS) safednn_conv_mma(Params p) {
  await_previous();
  const int lane = threadIdx.x % 32, warp = WARPS == 1 ? 0 : threadIdx.x / 32, row = lane / 4, part = lane % 4;
  uint32 block = blockIdx.x;
  const int k0 = take(block, Out::c / WARP_CHANNELS) * WARP_CHANNELS;
  const uint32 first = block * 8 * HALVES + row;
  // Rows past the end repeat the last one.
  auto point = [&](int half) { return out_point(min(first + 8 * half, POSITIONS - 1u), k0 + part * LANE_CHANNELS); };

  Result<LANE_CHANNELS> results[SHARE];
#pragma unroll
  for (int i = 0; i < SHARE; i++) {
    const int half = i * WARPS + warp;
    results[i].begin(p, point(half), half < HALVES && first + 8 * half < POSITIONS);
  }

  float sum[TILE_M][TILE_N][4] = {};
#pragma unroll 1
  for (int round = 0; round < ROUNDS; round++) {
    Pack<uint32, 4> in[DEPTH][HALVES], weights[DEPTH][TILE_N];
    before::Loaded<8> factors[DEPTH][FACTORS];
    bool inside[DEPTH][HALVES];
#pragma unroll
    for (int step = 0; step < DEPTH; step++) {
      const int ahead = ONE_TAP ? 32 * step : 0;  // channels past those of chunk
      const uint32 chunk = ((round * WARPS + warp) * DEPTH + (ONE_TAP ? 0 : step)) * 4 + part;
      const bool valid = CHUNKS == ROUNDS * WARPS * DEPTH * 4 || chunk < CHUNKS;
      const T* filter = p.filter + Filter::at(k0 + filter_of(0, row), 8 * chunk, 0, 0, 0) + ahead;
#pragma unroll
      for (int n = 0; n < TILE_N; n++) {
        weights[step][n] = {};
        if (valid) load_passing(weights[step][n].v, filter + Filter::at(filter_of(n, 0), 0, 0, 0, 0));
      }
      const Point tap = TAPS == 1 ? tap_point(0, 8 * chunk, 0) : tap_point(0, 8 * chunk % Filter::c, 8 * chunk / Filter::c);
#pragma unroll
      for (int half = 0; half < HALVES; half++) {
        const Point at = in_point(point(half), tap);
        inside[step][half] = valid & In::has(at.d, at.h, at.w);
        in[step][half] = load_if<4>(inside[step][half], (const uint32*)(address<In>(p.in, at) + ahead));
        if (half < FACTORS) factors[step][half] = p.prologue.load<8>(at.n, valid ? at.c + ahead : 0);
      }
    }
#pragma unroll
    for (int i = 0; before::SCALED && i < DEPTH * HALVES; i++) {
      const int step = i / HALVES, half = i % HALVES;
      const auto terms = reinterpret<Pack<uint32, 4>>(p.prologue.apply(factors[step][half % FACTORS], reinterpret<Pack<T, 8>>(in[step][half])));
#pragma unroll
      for (int word = 0; word < 4; word++) in[step][half].v[word] = inside[step][half] ? terms.v[word] : 0;
    }
#pragma unroll
    for (int i = 0; i < DEPTH * 2 * TILE_M; i++) {
      const int m = i % TILE_M, word = i / TILE_M % 2 * 2, step = i / TILE_M / 2;
#pragma unroll
      for (int n = 0; n < TILE_N; n++) {
        multiply(sum[m][n], in[step][2 * m].v + word, in[step][2 * m + 1].v + word, weights[step][n].v + word);
      }
    }
  }

  admit_next();  // any sooner gains nothing
  __shared__ Pack<float, 2> partial[WARPS][HALVES][TILE_N][32];
  if (WARPS > 1) {
#pragma unroll
    for (int i = 0; i < HALVES * TILE_N; i++) {
      const int half = i / TILE_N, n = i % TILE_N;
      partial[warp][half][n][lane] = {{lane_sum(sum[half / 2], half % 2, 2 * n), lane_sum(sum[half / 2], half % 2, 2 * n + 1)}};
    }
    __syncthreads();
  }
#pragma unroll
  for (int i = 0; i < SHARE; i++) {
    const int half = i * WARPS + warp;
    if (half >= HALVES) break;
    results[i].finish(p, [&](int k, int) {
      if (WARPS == 1) return lane_sum(sum[half / 2], half % 2, k);
      float total = 0;
#pragma unroll
      for (int other = 0; other < WARPS; other++) total += partial[other][half][k / 2][lane].v[k % 2];
      return total;
    });
  }
}
