// op.FeedForward on sm_90. Each of a block's TEAMS warpgroups takes 64 rows at a time, and keeps them and their results
// in registers. The hidden units pass by in chunks of 64, and never reach memory.
//
// The chunks' weights lie in a ring of STAGES, and are copied only once if all fit. The first thread does that beside
// its other work, as a further warp would lower everyone's share of the registers. DEPTH channels make a row there.
// NORMALIZES and RESIDUAL say which operands there are, and NORM_T is the type of the norm's.
#include "activation.cuh"
#include "hopper.cuh"
#include "products.cuh"

constexpr int THREADS = 128 * TEAMS, CHUNKS = HIDDEN / 64, GROUPS = CHANNELS / 32;
constexpr bool KEEPS_WEIGHTS = STAGES == CHUNKS;

struct Params {
  const T *in, *first, *first_bias, *second, *second_bias;
  T* out;
  const T* residual;
  const NORM_T *norm_weight, *norm_bias;
  double eps;
  uint64 rows, turns;
  fused::Epilogue epilogue;
};

struct Maps { TensorMap first, second; };

struct Shared {
  struct {
    T first[CHANNELS / DEPTH][64][DEPTH], second[CHANNELS][64];
  } ring[STAGES];
  Pack<float, 4> first_bias[HIDDEN / 2];  // each pair twice, as the sums of two rows start
  Pack<float, 2> second_bias[CHANNELS / 2];
  uint64 full[STAGES], free[STAGES];
};
static_assert(sizeof(Shared) <= SHARED && (KEEPS_WEIGHTS || STAGES >= 3), "the launch must match the ring");

typedef Pack<T, 8> Eight;

// In memory a lane has eight of each 32 channels in two rows. As an operand of a product it has two of each eight.
struct Rows {
  Eight values[2][GROUPS];

  static DEVICE uint32 channel(int group) { return 32 * group + threadIdx.x % 4 * 8; }

  DEVICE Rows(const T* data, uint64 row, uint64 rows) : values{} {
#pragma unroll
    for (int i = 0; i < 2 * GROUPS; i++) {
      const int half = i / GROUPS, group = i % GROUPS;
      if (row + 8 * half < rows) values[half][group] = load_pack((const Eight*)(data + (row + 8 * half) * CHANNELS + channel(group)));
    }
  }

  // pairs returns the lane's pair of each eight channels in a group.
  DEVICE Pack<uint32, 4> pairs(int half, int group) const {
    Pack<uint32, 4> words = reinterpret<Pack<uint32, 4>>(values[half][group]);
    transpose_words(words.v);
    return words;
  }

  template <class Term> DEVICE float mean(int half, Term term) const {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < 8 * GROUPS; i++) sum += term(widen(values[half][i / 8].v[i % 8]));
    sum += __shfl_xor_sync(0xffffffffu, sum, 1);
    return (sum + __shfl_xor_sync(0xffffffffu, sum, 2)) * (1.0f / CHANNELS);
  }

  DEVICE void normalize(const Params& p) {
    float means[2], invstds[2];
#pragma unroll
    for (int half = 0; half < 2; half++) {
      const float centre = means[half] = mean(half, [](float x) { return x; });
      invstds[half] = rsqrtf(mean(half, [&](float x) { return (x - centre) * (x - centre); }) + (float)p.eps);
    }
#pragma unroll
    for (int group = 0; group < GROUPS; group++) {
      typedef Pack<NORM_T, 8> Vector;
      const Vector weight = load_pack((const Vector*)(p.norm_weight + channel(group))), bias = load_pack((const Vector*)(p.norm_bias + channel(group)));
#pragma unroll
      for (int i = 0; i < 16; i++) {
        T& x = values[i / 8][group].v[i % 8];
        x = narrow<T>((widen(x) - means[i / 8]) * invstds[i / 8] * widen(weight.v[i % 8]) + widen(bias.v[i % 8]));
      }
    }
  }
};

// Ring counts its steps through all of a block's turns.
struct Ring {
  Shared& s;
  const Maps& maps;
  uint32 steps;

  DEVICE Barrier full(uint32 step) const { return {shared_address(s.full + step % STAGES)}; }
  DEVICE Barrier free(uint32 step) const { return {shared_address(s.free + step % STAGES)}; }
  DEVICE void await(uint32 step) const { full(step).await(KEEPS_WEIGHTS ? 0 : step / STAGES % 2); }

  DEVICE void copy(uint32 step) const {
    auto& stage = s.ring[step % STAGES];
    const int unit = step % CHUNKS * 64;
    full(step).announce(sizeof stage);
#pragma unroll
    for (int i = 0; i < CHANNELS / DEPTH; i++) copy_box(shared_address(stage.first[i]), maps.first, full(step), i * DEPTH, unit);
    copy_box(shared_address(stage.second), maps.second, full(step), unit, 0);
  }

  // leave ends a warp's use of a step. The one before is filled again, which the other teams have most likely left too.
  DEVICE void leave(uint32 step) const {
    if (KEEPS_WEIGHTS) return;
    if (threadIdx.x % 32 == 0) free(step).arrive();
    if (threadIdx.x == 0 && step > 0 && step - 1 + STAGES < steps) {
      free(step - 1).await((step - 1) / STAGES % 2);
      copy(step - 1 + STAGES);
    }
    __syncwarp();
  }
};

// Tile is a team's 64 rows on their way through both layers.
struct Tile {
  uint32 inputs[CHANNELS / 16][4], activations[4][4];
  float hidden[32], outputs[CHANNELS / 2];

  DEVICE void load(const Params& p, const Shared& s, uint64 row) {
    Rows x(p.in, row, p.rows);
    const Rows residual(p.residual, row, RESIDUAL ? p.rows : 0);
    if (NORMALIZES) x.normalize(p);
#pragma unroll
    for (int i = 0; i < 2 * GROUPS; i++) {
      const int half = i % 2, group = i / 2;
      const Pack<uint32, 4> terms = x.pairs(half, group), added = RESIDUAL ? residual.pairs(half, group) : Pack<uint32, 4>{};
#pragma unroll
      for (int j = 0; j < 4; j++) {
        inputs[2 * group + j / 2][half + j % 2 * 2] = terms.v[j];
        const Pack<float, 2> bias = s.second_bias[16 * group + 4 * j + threadIdx.x % 4];
#pragma unroll
        for (int k = 0; k < 2; k++) outputs[16 * group + 4 * j + 2 * half + k] = bias.v[k] + widen(reinterpret<Pack<T, 2>>(added.v[j]).v[k]);
      }
    }
  }

  DEVICE void start_second_layer(const Ring& ring, uint32 step) {
    const Matrix weights = matrix<128, 1024>(shared_address(ring.s.ring[step % STAGES].second));
#pragma unroll
    for (int k = 0; k < 4; k++) start_product(outputs, activations[k], weights.from(32 * k));
  }

  // advance computes a chunk's activations, and meanwhile adds those of the chunk before to the outputs.
  template <bool FIRST> DEVICE void advance(const Ring& ring, uint32 step, uint32 chunk) {
#pragma unroll
    for (int j = 0; j < 8; j++) {
      const Pack<float, 4> bias = ring.s.first_bias[32 * chunk + 4 * j + threadIdx.x % 4];
#pragma unroll
      for (int k = 0; k < 4; k++) hidden[4 * j + k] = bias.v[k];
    }
    ring.await(step);
    pin(hidden), pin(outputs);
    const Matrix weights = matrix<2 * DEPTH, 16 * DEPTH>(shared_address(ring.s.ring[step % STAGES].first));
    open_products();
#pragma unroll
    for (int c = 0; c < CHANNELS; c += 16) start_product(hidden, inputs[c / 16], weights.from(c / DEPTH * 128 * DEPTH + c % DEPTH * 2));
    if (!FIRST) start_second_layer(ring, step - 1);
    commit_products();
    await_products<0>();
    pin(hidden), pin(outputs);
    if (!FIRST) ring.leave(step - 1);
#pragma unroll
    for (int i = 0; i < 16; i++)
      activations[i / 4][i % 4] = reinterpret<uint32>(Pack<T, 2>{{fused::activate(hidden[2 * i]), fused::activate(hidden[2 * i + 1])}});
  }

  DEVICE void finish(const Ring& ring, uint32 step) {
    open_products();
    start_second_layer(ring, step);
    commit_products();
    await_products<0>();
    pin(outputs);
    ring.leave(step);
  }

  DEVICE void store(const Params& p, uint64 row) const {
#pragma unroll
    for (int i = 0; i < 2 * GROUPS; i++) {
      const int half = i / GROUPS, group = i % GROUPS;
      Pack<uint32, 4> words;
#pragma unroll
      for (int j = 0; j < 4; j++) {
        const float* pair = outputs + 16 * group + 4 * j + 2 * half;
        words.v[j] = reinterpret<uint32>(Pack<T, 2>{{narrow<T>(pair[0]), narrow<T>(pair[1])}});
      }
      transpose_words(words.v);
      const uint64 at = (row + 8 * half) * CHANNELS + Rows::channel(group);
      if (row + 8 * half < p.rows) store_pack((Eight*)(p.out + at), p.epilogue.apply(p.epilogue.load<8>(at), reinterpret<Eight>(words)));
    }
  }
};

// prefetch_tile has a team bring the rows of its next turn into the L2 cache, in lines of 64 elements.
DEVICE void prefetch_tile(const Params& p, uint64 top) {
#pragma unroll
  for (int first = 0; first < CHANNELS; first += 128) {
    const uint32 line = first + threadIdx.x % 128;
    const uint64 at = top * CHANNELS + 64 * line;
    if (line >= CHANNELS || at >= p.rows * CHANNELS) return;
    prefetch_line(p.in + at);
    if (RESIDUAL) prefetch_line(p.residual + at);
  }
}

extern __shared__ __align__(1024) uint8 memory[];

DEVICE void set_up_barriers(const Maps& maps) {
  if (threadIdx.x != 0) return;
  const Ring ring = {*(Shared*)memory, maps};
  prefetch_map(maps.first), prefetch_map(maps.second);
  for (int stage = 0; stage < STAGES; stage++) ring.full(stage).prepare(1), ring.free(stage).prepare(THREADS / 32);
  publish_shared();
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) safednn_feed_forward(const GRID_CONSTANT Params p, const GRID_CONSTANT Maps maps) {
  set_up_barriers(maps);
  await_previous();
  Shared& s = *(Shared*)memory;
  const Ring ring = {s, maps, (uint32)p.turns * CHUNKS};
  const uint32 warp = __shfl_sync(0xffffffffu, threadIdx.x / 32, 0);  // which tells the compiler that all lanes agree
  if (threadIdx.x == 0) {
    for (int stage = 0; stage < STAGES; stage++) ring.copy(stage);
  }
  auto pair = [](const T* bias, int i) { return bias ? Pack<float, 2>{{widen(bias[2 * i]), widen(bias[2 * i + 1])}} : Pack<float, 2>{}; };
  for (int i = threadIdx.x; i < HIDDEN / 2; i += THREADS) {
    const Pack<float, 2> bias = pair(p.first_bias, i);
    s.first_bias[i] = {{bias.v[0], bias.v[1], bias.v[0], bias.v[1]}};
  }
  if (threadIdx.x < CHANNELS / 2) s.second_bias[threadIdx.x] = pair(p.second_bias, threadIdx.x);
  __syncthreads();

#pragma unroll 1
  for (uint32 turn = 0; turn < p.turns; turn++) {
    const uint64 top = (((uint64)turn * TEAMS + warp / 4) * gridDim.x + blockIdx.x) * 64, row = top + warp % 4 * 16 + threadIdx.x % 32 / 4;
    if (KEEPS_WEIGHTS && top >= p.rows) break;  // otherwise the ring needs every team
    const uint32 step = KEEPS_WEIGHTS ? 0 : turn * CHUNKS;
    Tile tile;
    tile.load(p, s, row);
    prefetch_tile(p, top + (uint64)TEAMS * gridDim.x * 64);
    tile.advance<true>(ring, step, 0);
#pragma unroll 1
    for (uint32 chunk = 1; chunk < CHUNKS; chunk++) tile.advance<false>(ring, step + chunk, chunk);
    tile.finish(ring, step + CHUNKS - 1);
    tile.store(p, row);
  }
}
