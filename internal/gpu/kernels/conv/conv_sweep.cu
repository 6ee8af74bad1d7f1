// The forward pass of conv_sweep.cuh.
//
// A warp has TILE_N pieces of eight output channels, and a block WARPS_K times as many. A plane adds to the outputs at
// Filter::d depths, whose sums stay in registers and move on by one place with each step.
//
// One or two output channels would leave most columns of a piece empty. FOLDED gives each depth of taps two columns
// of its own, and the sums then move from lane to lane.
#include "conv_sweep.cuh"

constexpr int LANE_CHANNELS = 2 * TILE_N, WARP_CHANNELS = 8 * TILE_N, BLOCK_K = WARPS_K * WARP_CHANNELS;
constexpr int DEPTHS = FOLDED ? 1 : Filter::d, PAIRS = In::c / (2 * CHUNK), STAGES = AHEAD + 1;

typedef Pack<uint32, 2 * TILE_N> Fragments;  // a lane's weights for one tap and one pair of chunks

struct Shared {
  Plane<ROWS + Filter::h - 1, 15 + Filter::w, In::c> planes[STAGES];
  Fragments weights[DEPTHS * PLANE_TAPS][PAIRS][WARPS_K][32];

  // weight finds the place of a tap of one of the block's filters. A lane's results are then neighbouring channels.
  DEVICE T& weight(uint32 k, uint32 c, uint32 tap) {
    const int column = 2 * (FOLDED ? tap / PLANE_TAPS : k % WARP_CHANNELS / LANE_CHANNELS) + k % 2, lane = 4 * column + c % CHUNK / (CHUNK / 4);
    Fragments& fragments = weights[FOLDED ? tap % PLANE_TAPS : tap][c / (2 * CHUNK)][k / WARP_CHANNELS][lane];
    return ((T*)&fragments.v[k % LANE_CHANNELS / 2 * 2 + c / CHUNK % 2])[c % (CHUNK / 4)];
  }

  // load_weights reads runs of filters, FILTER_RUN long, if those lie together in memory, and otherwise of channels.
  // Columns with no filter stay undefined, as do the sums that they give.
  DEVICE void load_weights(const T* filter) {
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
        weight(k + j % RUN_K, c + j % RUN_C, rest) = TF32 ? narrow<T>(__uint_as_float(float_to_tf32(widen(run.v[j])))) : run.v[j];
      }
    }
  }
};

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

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS) safednn_conv_sweep(Params p) {
  await_previous();
  extern __shared__ Pack<uint32, 4> memory[];
  Shared& shared = *(Shared*)memory;
  static_assert(SHARED == sizeof(Shared), "the launch must match the stages");
  const int lane = threadIdx.x % 32, warp_k = threadIdx.x / 32 % WARPS_K, top = threadIdx.x / 32 / WARPS_K * TILE_H;
  // The outputs of a step need its plane and those of the next few.
  const uint32 first = blockIdx.x * SHARE, outputs = min(SHARE, (int)(STEPS - first)), planes = min(outputs + Filter::d - 1, STEPS - first);
  auto fetch = [&](uint32 i) {
    if (i < planes && meets_input(first + i)) shared.planes[i % STAGES].fill<In>(p.in, in_point(corner_of(first + i, 0), {}));
    commit_copies();
  };

#pragma unroll 1
  for (int i = 0; i < AHEAD; i++) fetch(i);
  shared.load_weights(p.filter + Filter::at(blockIdx.y * BLOCK_K, 0, 0, 0, 0));

  float sum[DEPTHS][TILE_H][TILE_N][4] = {};
  uint32 wanted = 0;  // bit td is set if the block writes the outputs that this plane reaches through that depth of taps
#pragma unroll 1
  for (uint32 i = 0; i < planes; i++) {
    await_copies<AHEAD - 1>();
    __syncthreads();  // This stage is full, and no warp still reads the last.
    fetch(i + AHEAD);
    wanted = wanted << 1 | (i < outputs && (first + i) % PERIOD < Out::d);

    if (meets_input(first + i)) {
      auto& plane = shared.planes[i % STAGES];
#pragma unroll 1
      for (int pair = 0; pair < PAIRS; pair++) {
#pragma unroll
        for (int tw = 0; tw < Filter::w; tw++) {
          uint32 in[TILE_H + Filter::h - 1][4];
#pragma unroll
          for (int h = 0; h < TILE_H + Filter::h - 1; h++) {
            load_matrices(in[h], plane.at(top + h, lane % 16 + tw, 2 * pair + lane / 16));
#pragma unroll
            for (int j = 0; TF32 && j < 4; j++) in[h][j] = float_to_tf32(__uint_as_float(in[h][j]));
          }
#pragma unroll
          for (int td = 0; td < DEPTHS; td++) {
            if (DEPTHS > 1 && (wanted >> td & 1) == 0) continue;
#pragma unroll
            for (int th = 0; th < Filter::h; th++) {
              const Fragments weights = load_pack(&shared.weights[td * PLANE_TAPS + th * Filter::w + tw][pair][warp_k][lane]);
#pragma unroll
              for (int j = 0; j < TILE_H * TILE_N; j++) multiply(sum[td][j / TILE_N][j % TILE_N], in[j / TILE_N + th], weights.v + j % TILE_N * 2);
            }
          }
        }
      }
    }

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
