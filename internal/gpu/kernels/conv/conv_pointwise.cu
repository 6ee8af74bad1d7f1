// The forward pass of a filter with one tap on tensor cores, for many positions, where bandwidth rules: see conv_mma.cuh.
//
// A warp keeps all its weights in registers while its block visits tiles of positions, which arrive in a ring of STAGES
// in shared memory. WARPS_K of the block's warps differ in their channels, and the rest in their TILE_M pieces of a tile.
// BLOCKS blocks fit on a multiprocessor. In, Residual and Out are channels-last.
//
// WALKERS blocks have the same channels. All blocks run at once, so those that share a tile find it in the L2 cache.
// They start from the last tile, which is what the previous layer has left there.
//
// With SHARES, each warp also adds up what it stores. GATED says that the sums have a factor, which joins the ring.
#include "conv_mma.cuh"

constexpr int POSITIONS = Out::n * Out::d * Out::h * Out::w, STEPS = (In::c + 31) / 32, BLOCK_CHANNELS = WARPS_K * WARP_CHANNELS;
constexpr int ROWS = THREADS / 32 / WARPS_K * TILE_M * 16, TILES = (POSITIONS + ROWS - 1) / ROWS;
constexpr bool SAME_POSITIONS = In::d == Out::d && In::h == Out::h && In::w == Out::w && Stride::d * Stride::h * Stride::w == 1 &&
                                !Pad::d && !Pad::h && !Pad::w;

DEVICE bool exists(uint32 position) { return POSITIONS % ROWS == 0 || position < POSITIONS; }
DEVICE bool has_channel(int c) { return In::c % 32 == 0 || c < In::c; }

// Tile is some channels of ROWS positions in shared memory. The chunks of eight channels in a row are shuffled, so that
// no bank is used twice by one chunk of eight rows, or by four chunks of two.
template <int CHANNELS> struct Tile {
  static constexpr int CHUNKS = CHANNELS / 8, PASS = THREADS / CHUNKS;
  T v[ROWS * CHANNELS];

  // at returns channel c of a row, moved by constants. What repeats of those stays outside the shuffle, to share addresses.
  DEVICE T* at(uint32 row, uint32 c, int down, int right = 0) {
    row += down % 8, c += right % 64;
    c ^= (CHUNKS % 8 ? 0 : row % 2 * 32) + (CHUNKS % 4 ? 0 : row / 2 % 4 * 8);
    return v + (row * CHANNELS + c) + down / 8 * 8 * CHANNELS + right / 64 * 64;
  }

  // fill calls copy(to, position, down, channel) for the thread's share of the chunks, each in position + down.
  template <class Copy> DEVICE void fill(int tile, Copy copy) {
    const uint32 top = threadIdx.x / CHUNKS, c = threadIdx.x % CHUNKS * 8;
    if (THREADS % CHUNKS && top >= PASS) return;
#pragma unroll
    for (int down = 0; down < ROWS; down += PASS) {
      if (down + PASS <= ROWS || top + down < ROWS) copy(at(top, c, down), tile * ROWS + top, down, c);
    }
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS) safednn_conv_pointwise(Params p) {
  await_previous();
  extern __shared__ Pack<uint32, 4> ring[];
  Tile<32 * STEPS>* inputs = (Tile<32 * STEPS>*)ring;
  Tile<BLOCK_CHANNELS>* residuals = (Tile<BLOCK_CHANNELS>*)(inputs + STAGES);
  Tile<BLOCK_CHANNELS>* factors = residuals + HAS_RESIDUAL * STAGES;
  static_assert(SHARED == STAGES * (sizeof *inputs + (HAS_RESIDUAL + GATED) * sizeof *residuals), "the launch must match the ring");
  const uint32 warp = threadIdx.x / 32, lane = threadIdx.x % 32, row = lane / 4, part = lane % 4;
  const uint32 block_k = blockIdx.x * BLOCK_CHANNELS, warp_k = warp % WARPS_K * WARP_CHANNELS, lane_k = warp_k + part * LANE_CHANNELS;
  const uint32 top = WARPS_K == THREADS / 32 ? 0 : warp / WARPS_K * TILE_M * 16;
  int tile = TILES - 1 - blockIdx.y, stage = 0;

  auto fetch = [&](int ahead) {
    const int next = tile - ahead * WALKERS, to_stage = stage + ahead < STAGES ? stage + ahead : stage + ahead - STAGES;
    if (next >= 0) {
      inputs[to_stage].fill(next, [&](T* to, uint32 position, int down, int c) {
        const Point i = in_point(out_point(position + down, 0), {0, c});
        const T* from = SAME_POSITIONS ? p.in + ((int64)position * In::c + c) + down * In::c : address<In>(p.in, i);
        copy_async(to, from, exists(position + down) && has_channel(c) && (SAME_POSITIONS || In::has(i.d, i.h, i.w)));
      });
      const auto fill_like_output = [&](Tile<BLOCK_CHANNELS>* tiles, const T* from) {
        tiles[to_stage].fill(next, [&](T* to, uint32 position, int64 down, int c) {
          copy_async(to, from + ((int64)position * Out::c + block_k + c) + down * Out::c, exists(position + down));
        });
      };
      if (HAS_RESIDUAL) fill_like_output(residuals, p.residual);
      if (GATED) fill_like_output(factors, p.sums.factor);
    }
    commit_copies();
  };

  fetch(0);  // The weights go second, so that they neither hold up the first tile nor queue behind the whole ring.
  Pack<uint32, 4> weights[STEPS][TILE_N];
#pragma unroll
  for (int i = 0; i < STEPS * TILE_N; i++) {
    const int step = i / TILE_N, n = i % TILE_N, c = 32 * step + 8 * part;
    Row<8, 1> terms;
    terms.load<Filter>(has_channel(c), p.filter + Filter::at(block_k + warp_k + filter_of(n, row), c, 0, 0, 0));
    weights[step][n] = reinterpret<Pack<uint32, 4>>(terms);
  }
  Row<LANE_CHANNELS, 1> bias;
  bias.load<Bias>(HAS_BIAS, p.bias + block_k + lane_k);
  __syncthreads();  // only keeps the compiler from moving those reads down
#pragma unroll
  for (int ahead = 1; ahead < STAGES - 1; ahead++) fetch(ahead);
#pragma unroll
  for (int i = 0; i < STEPS * TILE_N; i++) transpose_words(weights[i / TILE_N][i % TILE_N].v);  // into the order of load_matrices

  typedef Pack<T, LANE_CHANNELS> Results;
  const auto gates_of = [&](int of_tile) {  // of the lane's rows
    Pack<uint32, 2 * TILE_M> gates = {};
#pragma unroll
    for (int i = 0; GATED && i < 2 * TILE_M; i++) {
      const uint32 position = of_tile * ROWS + top + row + 8 * i;
      if (of_tile >= 0 && exists(position)) gates.v[i] = p.sums.gate<LANE_CHANNELS>((int64)position * Out::c + block_k + lane_k);
    }
    return gates;
  };
  auto next_gates = gates_of(tile);
  sums::Running<T, LANE_CHANNELS, GATED> running;

#pragma unroll 1
  for (; tile >= 0; tile -= WALKERS, stage = stage == STAGES - 1 ? 0 : stage + 1) {
    await_copies<STAGES - 2>();
    __syncthreads();  // This stage is full, and no warp still reads the one before.
    fetch(STAGES - 1);
    const auto gates = next_gates;
    next_gates = gates_of(tile - WALKERS);
    const uint32 position = tile * ROWS + top + row;
    T* out = p.out + ((int64)position * Out::c + block_k + lane_k);
#pragma unroll
    for (int m = 0; m < 16 * TILE_M; m += 16) {
      float sum[TILE_N][4];
#pragma unroll
      for (int i = 0; i < 4 * TILE_N; i++) sum[i / 4][i % 4] = bias(i / 4 * 2 + i % 2);
#pragma unroll
      for (int c = 0; c < In::c; c += 16) {
        uint32 a[4];
        load_matrices(a, inputs[stage].at(top + lane % 16, lane / 16 * 8, m, c));
#pragma unroll
        for (int n = 0; n < TILE_N; n++) {
          const uint32* b = weights[c / 32][n].v + c % 32 / 8;
          mma_16x8x16<IsBFloat<T>::value>(sum[n], a[0], a[1], a[2], a[3], b[0], b[1]);
        }
      }
#pragma unroll
      for (int half = 0; half < 2; half++) {
        const int down = m + 8 * half;
        if (!exists(position + down)) continue;
        Results residual, factor = {};
        if (HAS_RESIDUAL) residual = load_pack((const Results*)residuals[stage].at(top + row, lane_k, down));
        if (GATED) factor = load_pack((const Results*)factors[stage].at(top + row, lane_k, down));
        T* to = out + (int64)down * Out::c;
        const Results results = activation(p, to, [&](int k) { return HAS_RESIDUAL ? lane_sum(sum, half, k) + widen(residual.v[k]) : lane_sum(sum, half, k); });
        store_pack((Results*)to, SHARES ? running.add(results, factor, gates.v[down / 8]) : results);
      }
    }
  }
  if (SHARES) running.finish<4>(p.sums, block_k + lane_k, blockIdx.y * (SHARES / WALKERS) + warp / WARPS_K);
}
