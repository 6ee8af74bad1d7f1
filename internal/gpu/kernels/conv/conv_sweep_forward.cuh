// The forward pass of conv_sweep.cuh, but for its products.
//
// A warp has TILE_N pieces of eight output channels, and a block WARPS_K times as many. A plane adds to the outputs at
// Filter::d depths, whose sums stay in registers and move on by one place with each step.
//
// One or two output channels would leave most columns of a piece empty. FOLDED gives each depth of taps two columns
// of its own, and the sums then move from lane to lane.
#pragma once
#include "conv_sweep.cuh"

constexpr int LANE_CHANNELS = 2 * TILE_N, WARP_CHANNELS = 8 * TILE_N, BLOCK_K = WARPS_K * WARP_CHANNELS;
constexpr int DEPTHS = FOLDED ? 1 : Filter::d, PAIRS = In::c / (2 * CHUNK), STAGES = AHEAD + 1;

typedef Plane<ROWS + Filter::h - 1, 15 + Filter::w, In::c> InPlane;
typedef float Sums[DEPTHS][TILE_H][TILE_N][4];
typedef uint32 Columns[TILE_H + Filter::h - 1][4];  // the first pieces of a warp's products, for one column of taps

// column_of and piece_of place one of a block's filters, so that a lane's results are neighbouring channels.
DEVICE int column_of(uint32 k) { return 2 * (k % WARP_CHANNELS / LANE_CHANNELS) + k % 2; }
DEVICE int piece_of(uint32 k) { return k % LANE_CHANNELS / 2; }

DEVICE void read_columns(Columns& in, InPlane& plane, int top, int tw, int pair) {
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int h = 0; h < TILE_H + Filter::h - 1; h++) {
    load_matrices(in[h], plane.at(top + h, lane % 16 + tw, 2 * pair + lane / 16));
#pragma unroll
    for (int j = 0; TF32 && j < 4; j++) in[h][j] = float_to_tf32(__uint_as_float(in[h][j]));
  }
}

// load_weights reads runs of filters, FILTER_RUN long, if those lie together in memory, and otherwise of channels.
// Columns with no filter stay undefined, as do the sums that they give.
template <class Weights> DEVICE void load_weights(Weights& weights, const T* filter) {
  constexpr int FILTERS = Out::c < BLOCK_K ? Out::c : BLOCK_K, RUN_K = Run<FILTER_RUN, FILTERS>::n, RUN_C = Filter::run_c;
#pragma unroll 8
  for (uint32 i = threadIdx.x; i < FILTERS / RUN_K * TAPS * In::c / RUN_C; i += THREADS) {
    uint32 rest = i;
    int k = RUN_K > 1 ? take(rest, FILTERS / RUN_K) * RUN_K : 0;
    const int c = take(rest, In::c / RUN_C) * RUN_C;
    if (RUN_K == 1) k = take(rest, FILTERS);
    const auto run = load_pack((const Pack<T, RUN_K * RUN_C>*)(filter + Filter::at(k, c, 0, 0, 0) + tap_offset(rest)));
#pragma unroll
    for (int j = 0; j < RUN_K * RUN_C; j++) {
      weights.at(k + j % RUN_K, c + j % RUN_C, rest) = TF32 ? narrow<T>(__uint_as_float(float_to_tf32(widen(run.v[j])))) : run.v[j];
    }
  }
}

// store writes a warp's tile from its corner.
DEVICE void store(const Params& p, Point corner, const float (&sum)[TILE_H][TILE_N][4]) {
  constexpr int RUN = Out::c % WARP_CHANNELS == 0 ? LANE_CHANNELS : 1, RUNS = (Out::c < LANE_CHANNELS ? Out::c : LANE_CHANNELS) / RUN;
  const int row = threadIdx.x % 32 / 4, part = threadIdx.x % 4;
#pragma unroll
  for (int run = 0; run < RUNS; run++) {
    const int k = corner.c + (FOLDED ? 0 : part * LANE_CHANNELS) + run;
    if (FOLDED ? part != Filter::d - 1 : RUN == 1 && k >= Out::c) return;
    Result<RUN> results[2 * TILE_H];
#pragma unroll
    for (int i = 0; i < 2 * TILE_H; i++) {
      results[i].begin(p, {corner.n, k, corner.d, corner.h + i / 2, corner.w + row + i % 2 * 8}, Out::h % ROWS == 0 || corner.h + i / 2 < Out::h);
    }
#pragma unroll
    for (int i = 0; i < 2 * TILE_H; i++) {
      results[i].finish(p, [&](int c, int) { return sum[i / 2][(run + c) / 2][i % 2 * 2 + (run + c) % 2]; });
    }
  }
}

// sweep is the kernel. Weights lays out the block's filters in shared memory, and multiplies a plane by them.
template <class Weights> DEVICE void sweep(const Params& p) {
  struct Shared {
    Weights weights;
    InPlane planes[STAGES];
  };
  extern __shared__ Pack<uint32, 4> memory[];
  Shared& shared = *(Shared*)memory;
  static_assert(SHARED == sizeof(Shared), "the launch must match the stages");
  const int lane = threadIdx.x % 32, warp_k = threadIdx.x / 32 / WARPS_H, top = threadIdx.x / 32 % WARPS_H * TILE_H;
  // The outputs of a step need its plane and those of the next few.
  const uint32 first = blockIdx.x * SHARE, outputs = min(SHARE, (int)(STEPS - first)), planes = min(outputs + Filter::d - 1, STEPS - first);
  auto fetch = [&](uint32 i) {
    if (i < planes && meets_input(first + i)) shared.planes[i % STAGES].template fill<In>(p.in, in_point(corner_of(first + i, 0), {}));
    commit_copies();
  };

#pragma unroll 1
  for (int i = 0; i < AHEAD; i++) fetch(i);
  load_weights(shared.weights, p.filter + Filter::at(blockIdx.y * BLOCK_K, 0, 0, 0, 0));
  shared.weights.publish();

  Sums sum = {};
  uint32 wanted = 0;  // bit td is set if the block writes the outputs that this plane reaches through that depth of taps
#pragma unroll 1
  for (uint32 i = 0; i < planes; i++) {
    await_copies<AHEAD - 1>();
    __syncthreads();  // This stage is full, and no warp still reads the last.
    fetch(i + AHEAD);
    wanted = wanted << 1 | (i < outputs && (first + i) % PERIOD < Out::d);

    if (meets_input(first + i)) shared.weights.multiply_plane(sum, shared.planes[i % STAGES], top, warp_k, wanted);

    if (wanted >> (Filter::d - 1) & 1) {
      Point corner = corner_of(first + i - (Filter::d - 1), blockIdx.y * BLOCK_K + warp_k * WARP_CHANNELS);
      corner.h += top;
      store(p, corner, sum[DEPTHS - 1]);
    }
#pragma unroll
    for (int j = 0; j < TILE_H * TILE_N * 4; j++) {
      const auto at = [&](int td) -> float& { return sum[td][j / 4 / TILE_N][j / 4 % TILE_N][j % 4]; };
#pragma unroll
      for (int td = DEPTHS - 1; td > 0; td--) at(td) = at(td - 1);
      const float neighbour = FOLDED && j % 2 < Out::c ? __shfl_up_sync(0xffffffffu, at(0), 1) : 0;
      at(0) = lane % 4 == 0 ? 0 : neighbour;
    }
  }
}
