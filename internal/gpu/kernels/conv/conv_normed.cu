// A filter of one tap that takes the last step of a batch norm first, for many input channels and few output channels:
// see op.Key.FinishesNorm and conv_mma.cuh. Its time goes into reading two tensors and storing a third.
//
// A warp takes 16 positions at a time, alone. Their values go from memory to its registers, BATCH steps of 32 channels at
// once, and from there back to memory and into the tensor cores. All the weights are in shared memory.
// TERM_SCALED, RECTIFIES and SIGNS say what the key has, and SHARES and GATED are as in conv_pointwise.cu.
#include "conv_mma.cuh"

constexpr int POSITIONS = Out::n * Out::d * Out::h * Out::w, TILES = (POSITIONS + 15) / 16, WARPS = THREADS / 32;
constexpr int STEPS = In::c / 32, BATCH = 4, SPANS = Out::c / WARP_CHANNELS, CHUNKS = Out::c / 8;
constexpr int ACCESSES = 16 * CHUNKS / 32;  // by each lane, to store a tile's results
typedef Pack<T, 8> Values;
typedef Words<T, 8> Chunk;

// Tray is where a warp gathers a tile's signs, and then its results, so as to store whole rows.
union Tray {
  uint8 signs[16][In::c / 8];
  Chunk results[16][CHUNKS + 1];  // the odd length puts rows in different banks
};

struct Shared {
  Chunk weights[STEPS][SPANS * TILE_N][32];  // as the lanes take them
  alignas(16) float centre[In::c], scale[In::c], term_centre[In::c], term_scale[In::c], offset[In::c];
  Tray trays[WARPS];
  Chunk factors[GATED ? WARPS * ACCESSES * 32 : 1];  // of the warps' tiles, as the lanes store their results
};
static_assert(sizeof(Shared) <= SHARED && STEPS % BATCH == 0 && 32 % CHUNKS == 0, "the launch must match the kernel");

DEVICE bool exists(uint32 position) { return POSITIONS % 16 == 0 || position < POSITIONS; }

// load_weights has each thread take eight channels of two neighbouring filters, which suits either order in memory.
DEVICE void load_weights(const Params& p, Shared& s) {
#pragma unroll 2
  for (uint32 job = threadIdx.x; job < Out::c / 2 * (In::c / 8); job += THREADS) {
    const bool along_channels = Filter::run_c == 8;
    const uint32 pair = along_channels ? job / (In::c / 8) : job % (Out::c / 2), c = 8 * (along_channels ? job % (In::c / 8) : job / (Out::c / 2));
    const T* from = p.filter + Filter::at(2 * pair, c, 0, 0, 0);
    Values terms[2];
    if (along_channels) {
      terms[0] = load_pack((const Values*)from), terms[1] = load_pack((const Values*)(from + Filter::at(1, 0, 0, 0, 0)));
    } else {
#pragma unroll
      for (int j = 0; j < 8; j++) {
        const Pack<T, 2> both = load_pack((const Pack<T, 2>*)(from + Filter::at(0, j, 0, 0, 0)));
        terms[0].v[j] = both.v[0], terms[1].v[j] = both.v[1];
      }
    }
    Chunk* lanes = s.weights[c / 32][pair / 16 * TILE_N + pair % 4] + pair % 16 / 4 * 8 + c % 32 / 8;  // the inverse of filter_of
    lanes[0] = reinterpret<Chunk>(terms[0]), lanes[4] = reinterpret<Chunk>(terms[1]);
  }
  for (uint32 c = threadIdx.x; c < In::c; c += THREADS) {
    const float *scale = p.norm.scale + c, *shift = p.norm.shift + 2 * c;
    s.centre[c] = shift[0], s.scale[c] = scale[0], s.offset[c] = TERM_SCALED ? shift[1] + shift[2 * In::c + 1] : shift[1];
    if (TERM_SCALED) s.term_centre[c] = shift[2 * In::c], s.term_scale[c] = scale[In::c];
  }
}

// prefetch asks for the lines of a batch, so that more are on their way than the registers could hold.
DEVICE void prefetch(const Params& p, uint32 tile, uint32 step) {
  const uint32 lane = threadIdx.x % 32, position = 16 * tile + lane % 16;
  if (position >= POSITIONS) return;
  const T* from = (lane < 16 ? p.in : p.norm.term) + ((int64)position * In::c + 32 * step);
#pragma unroll
  for (int c = 0; c < 32 * BATCH; c += 64) prefetch_line(from + c);
}

// finish_norm returns eight channels of Finished, from c on.
DEVICE Chunk finish_norm(const Shared& s, const Chunk& in, const Chunk& term, uint32 c, uint8& signs) {
  const auto coefficients = [&](const float* all) { return *(const Pack<float, 8>*)(all + c); };
  const Pack<float, 8> centre = coefficients(s.centre), scale = coefficients(s.scale), offset = coefficients(s.offset);
  const Pack<float, 8> term_centre = coefficients(s.term_centre), term_scale = coefficients(s.term_scale);
  Chunk results;
  uint32 positive = 0;
#pragma unroll
  for (int i = 0; i < 4; i++) {
    Pack<T, 2> pair;
#pragma unroll
    for (int j = 2 * i; j < 2 * i + 2; j++) {
      const float scaled = fma(half_of<T>(in.v[i], j % 2) - centre.v[j], scale.v[j], offset.v[j]), other = half_of<T>(term.v[i], j % 2);
      pair.v[j % 2] = narrow<T>(TERM_SCALED ? fma(other - term_centre.v[j], term_scale.v[j], scaled) : other + scaled);
    }
    const uint32 word = reinterpret<uint32>(pair);
    results.v[i] = !RECTIFIES ? word : IsBFloat<T>::value ? max_bfloat_pair(word, 0) : max_half_pair(word, 0);
    positive |= ((half_of<T>(word, 0) > 0) | (half_of<T>(word, 1) > 0) << 1) << 2 * i;
  }
  if (SIGNS) signs = positive;
  return results;
}

// multiply_tile stores a tile of Finished, and returns its products.
DEVICE void multiply_tile(const Params& p, const Shared& s, Tray& tray, uint32 tile, float (&sum)[SPANS][TILE_N][4]) {
  const uint32 lane = threadIdx.x % 32, row = lane / 4, part = lane % 4;
  const bool valid[2] = {exists(16 * tile + row), exists(16 * tile + row + 8)};
#pragma unroll 1
  for (uint32 first = 0; first < STEPS; first += BATCH) {
    const int64 start = (int64)(16 * tile + row) * In::c + 32 * first + 8 * part;
    Chunk in[BATCH][2] = {}, term[BATCH][2] = {};
#pragma unroll
    for (int i = 0; i < 2 * BATCH; i++) {
      const int64 at = start + i % 2 * 8 * In::c + i / 2 * 32;
      if (valid[i % 2]) in[i / 2][i % 2] = *(const Chunk*)(p.in + at), term[i / 2][i % 2] = *(const Chunk*)(p.norm.term + at);
    }
    prefetch(p, first + BATCH < STEPS ? tile : tile + gridDim.x * WARPS, (first + BATCH) % STEPS);
#pragma unroll
    for (int i = 0; i < BATCH; i++) {
      const uint32 step = first + i;
      Chunk rows[2];
      uint8 signs[2];
#pragma unroll
      for (int half = 0; half < 2; half++) rows[half] = finish_norm(s, in[i][half], term[i][half], 32 * step + 8 * part, signs[half]);
#pragma unroll
      for (int half = 0; half < 2; half++) {
        if (valid[half]) store_pack((Chunk*)(p.norm.result + start + half * 8 * In::c + i * 32), rows[half]);
        if (SIGNS) tray.signs[row + 8 * half][4 * step + part] = signs[half];
      }
#pragma unroll
      for (int n = 0; n < SPANS * TILE_N; n++) {
        const Chunk weights = s.weights[step][n][lane];
        multiply(sum[n / TILE_N][n % TILE_N], rows[0].v, rows[1].v, weights.v);
        multiply(sum[n / TILE_N][n % TILE_N], rows[0].v + 2, rows[1].v + 2, weights.v + 2);
      }
    }
  }
  __syncwarp();
  constexpr int ROW_CHUNKS = In::c / 128;
  for (uint32 i = lane; SIGNS && i < 16 * ROW_CHUNKS && exists(16 * tile + i / ROW_CHUNKS); i += 32)
    store_pack((Chunk*)p.norm.signs + ((int64)16 * tile * ROW_CHUNKS + i), ((const Chunk*)tray.signs)[i]);
  __syncwarp();
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) safednn_conv_normed(Params p) {
  await_previous();
  extern __shared__ Chunk memory[];
  Shared& s = *(Shared*)memory;
  const uint32 warp = threadIdx.x / 32, lane = threadIdx.x % 32, share = blockIdx.x * WARPS + warp;
  Tray& tray = s.trays[warp];
  Chunk* const factors = s.factors + (GATED ? warp * ACCESSES * 32 + lane : 0);
  prefetch(p, share, 0);
  load_weights(p, s);
  __syncthreads();
  sums::Running<T, 8, GATED> running;
#pragma unroll 1
  for (uint32 tile = share; tile < TILES; tile += gridDim.x * WARPS) {
    float sum[SPANS][TILE_N][4] = {};
    const auto position_of = [&](int access) { return (int64)16 * tile * Out::c + 8 * (32 * access + lane); };
    const auto row_of = [&](int access) { return (32 * access + lane) / CHUNKS; };
    uint32 gates[ACCESSES] = {};
#pragma unroll
    for (int i = 0; i < ACCESSES; i++) {
      if (!exists(16 * tile + row_of(i))) continue;
      if (GATED) copy_async(factors + 32 * i, p.sums.factor + position_of(i), true), gates[i] = p.sums.gate<8>(position_of(i));
      if (HAS_RESIDUAL && lane % 8 == 0) prefetch_line(p.residual + position_of(i));
    }
    if (GATED) commit_copies();
    multiply_tile(p, s, tray, tile, sum);
#pragma unroll
    for (int i = 0; i < 2 * SPANS; i++) {
      const int span = i / 2, half = i % 2;
      const uint32 position = 16 * tile + lane / 4 + 8 * half, first = span * WARP_CHANNELS + lane % 4 * 8;
      Row<8, 1> bias, residual;
      bias.load<Bias>(HAS_BIAS, p.bias + first);
      residual.load<Residual>(HAS_RESIDUAL && exists(position), p.residual + ((int64)position * Out::c + first));
      const Values results = activation(p, p.out, [&](int k) {
        const float biased = HAS_BIAS ? lane_sum(sum[span], half, k) + bias(k) : lane_sum(sum[span], half, k);
        return HAS_RESIDUAL ? biased + residual(k) : biased;
      });
      tray.results[lane / 4 + 8 * half][4 * span + lane % 4] = reinterpret<Chunk>(results);
    }
    __syncwarp();
    if (GATED) await_copies<0>();
#pragma unroll
    for (int i = 0; i < ACCESSES; i++) {
      const Values results = reinterpret<Values>(Chunk(tray.results[row_of(i)][lane % CHUNKS]));
      if (exists(16 * tile + row_of(i)))
        store_pack((Values*)(p.out + position_of(i)), SHARES ? running.add(results, reinterpret<Values>(GATED ? factors[32 * i] : Chunk{}), gates[i]) : results);
    }
    __syncwarp();
  }
  if (SHARES) running.finish<CHUNKS>(p.sums, lane % CHUNKS * 8, share);
}
