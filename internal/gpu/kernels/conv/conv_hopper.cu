// The forward pass on the tensor cores of sm_90, by blocks that stay on their multiprocessors: see conv_hopper.cuh.
//
// Two threads of one more warpgroup have the copy engine fill a ring of INPUT_STAGES and one of FILTER_STAGES, as far
// ahead as those allow. Filters that fit in their ring whole are copied only once. The TEAMS teams take tiles in turn, so
// that one multiplies while the others store. With TRANSPOSED, as in a data gradient, the filter is contiguous along the
// output's channels and its taps are mirrored. With a prologue, two further warpgroups apply it in the ring.
//
// Unless REGISTERS is 0, the teams' threads claim that many from the others. They would wait for ever for more than the
// block has: a thread starts with 65,536 / THREADS, rounded down to a multiple of 8.
#include "conv_hopper_sums.cuh"
#include "product.cuh"

constexpr int ROW_BYTES = 2 * DEPTH, TAP_STEPS = (Filter::c + DEPTH - 1) / DEPTH, STEPS = TAPS * TAP_STEPS;
constexpr int STAGE_TAPS = FEED == PATCHES ? TAPS : 1, TILE_STAGES = STEPS / STAGE_TAPS;  // of the input
constexpr bool KEEPS_FILTERS = FILTER_STAGES == STEPS;

constexpr int PATCH_W = STRIP_WIDTH + (Filter::w - 1) * Dilation::w, PATCH_H = 64 / STRIP_WIDTH + (Filter::h - 1) * Dilation::h;
constexpr int STRIP_ROWS = FEED == PATCHES ? PATCH_W * PATCH_H * (1 + (Filter::d - 1) * Dilation::d) : 64;
constexpr int STRIP_BYTES = (STRIP_ROWS + 7) / 8 * 8 * ROW_BYTES;  // a swizzle repeats after eight rows
constexpr int FILTER_BOXES = (TILE_K + 63) / 64, BOX_BYTES = 128 * DEPTH;  // with TRANSPOSED
constexpr int FILTER_BYTES = TRANSPOSED ? FILTER_BOXES * BOX_BYTES : TILE_K * ROW_BYTES;

constexpr int PREPARERS = 256;  // the last threads, if there is a prologue

struct Maps { TensorMap in, filter; };

// Cursor is a place in a ring.
template <int STAGES> struct Cursor {
  uint32 stage, parity;

  DEVICE Cursor(uint32 index) : stage(index % STAGES), parity(index / STAGES % 2) {}
  DEVICE uint32 previous() const { return (stage == 0 ? STAGES : stage) - 1; }
  DEVICE void advance() {
    stage++;
    if (stage == STAGES) stage = 0, parity ^= 1;
  }
};

template <int N> struct Barriers {
  uint64 words[N];

  DEVICE Barrier operator[](uint32 i) const { return {shared_address(words) + 8 * i}; }

  // A warp prepares one barrier at a time, so all warps share that.
  DEVICE void prepare(uint32 warp, uint32 threads) const {
#pragma unroll
    for (int i = 0; i < N; i += THREADS / 32)
      if (i + warp < N) (*this)[i + warp].prepare(threads);
  }
};

struct Shared {
  uint8 inputs[INPUT_STAGES][TILE_STRIPS][STRIP_BYTES];
  alignas(1024) uint8 filters[FILTER_STAGES][FILTER_BYTES];
  Tray trays[WORKERS / 32][HAS_RESIDUAL ? STRIPS : 1];
  Chunk gates[GATED ? WORKERS / 32 * STRIPS * sizeof(Gate) / sizeof(Chunk) : 1];
  float bias[TILE_K];
  Barriers<INPUT_STAGES> input_full, input_ready, input_free;  // the second only with a prologue
  Barriers<KEEPS_FILTERS ? TILE_STAGES : FILTER_STAGES> filter_full, filter_free;
  Barriers<TEAMS> turn;
};
static_assert(sizeof(Shared) <= SHARED, "the launch must match the rings");

// each_step calls copy(tap, index) for those of a tile in order, as far as they are stages of a ring. The tap has the
// first channel. A lone thread is slow at arithmetic, so nothing here divides.
template <bool WITH_TAPS, class F> DEVICE void each_step(F copy) {
  constexpr int OUTER = FEED == PATCHES ? TAP_STEPS : 1, INNER = TAP_STEPS / OUTER, UNROLLED = INNER == 1 ? Filter::w : 1;
#pragma unroll 1
  for (int outer = 0; outer < OUTER; outer++) {
#pragma unroll 1
    for (int d = 0; d < (WITH_TAPS ? Filter::d : 1); d++) {
#pragma unroll 1
      for (int h = 0; h < (WITH_TAPS ? Filter::h : 1); h++) {
#pragma unroll UNROLLED
        for (int w = 0; w < (WITH_TAPS ? Filter::w : 1); w++) {
#pragma unroll 1
          for (int inner = 0; inner < INNER; inner++) copy(Point{0, (outer + inner) * DEPTH, d, h, w}, outer);
        }
      }
    }
  }
}

DEVICE void copy_inputs(Shared& s, const TensorMap& map) {
  Cursor<INPUT_STAGES> ring(0);
  for (uint32 turn = 0; turn < tile_count(); turn++) {
    const uint32 strip = first_strip(turn);
    const Point start = in_point(out_point(64 * strip, 0), {});
    each_step<FEED != PATCHES>([&](Point tap, int) {
      const uint32 to = shared_address(s.inputs[ring.stage]);
      const Barrier full = s.input_full[ring.stage];
      s.input_free[ring.stage].await(ring.parity ^ 1);
      full.announce(TILE_STRIPS * STRIP_ROWS * ROW_BYTES);
      if (FEED == ROWS) {
        copy_box(to, map, full, tap.c, 64 * strip);
      } else if (FEED == WINDOWS && SPATIAL_AXES == 2) {
        copy_windows(to, map, full, tap.c, start.w, start.h, start.n, tap.w * Dilation::w, tap.h * Dilation::h);
      } else if (FEED == WINDOWS) {
        copy_windows(to, map, full, tap.c, start.w, start.h, start.d, start.n, tap.w * Dilation::w, tap.h * Dilation::h, tap.d * Dilation::d);
      } else {
#pragma unroll
        for (int j = 0; j < TILE_STRIPS; j++) {
          const Point corner = in_point(Patches::corner(strip + j), {});
          copy_box(to + j * STRIP_BYTES, map, full, tap.c, corner.w, corner.h, corner.d, corner.n);
        }
      }
      ring.advance();
    });
  }
}

// Filters that are kept have a barrier for each stage of the input.
DEVICE void copy_filters(Shared& s, const TensorMap& map) {
  Cursor<FILTER_STAGES> ring(0);
  for (uint32 turn = 0; turn < (KEEPS_FILTERS ? 1 : tile_count()); turn++) {
    each_step<true>([&](Point tap, int patch) {
      const uint32 to = shared_address(s.filters[ring.stage]), index = (tap.d * Filter::h + tap.h) * Filter::w + tap.w;
      const Barrier full = s.filter_full[KEEPS_FILTERS && FEED == PATCHES ? patch : ring.stage];
      if (!KEEPS_FILTERS) s.filter_free[ring.stage].await(ring.parity ^ 1);
      full.announce(FILTER_BYTES);
      if (TRANSPOSED) {
#pragma unroll
        for (int j = 0; j < FILTER_BOXES; j++) copy_box(to + j * BOX_BYTES, map, full, first_channel() + 64 * j, TAPS - 1 - index, tap.c);
      } else {
        copy_box(to, map, full, tap.c, index, first_channel());
      }
      ring.advance();
    });
  }
}

// prepare_inputs applies the prologue to each stage in place. FEED is ROWS. Each place in the ring belongs to one pair
// of warps, so several stages are under way at once. A thread stays in one chunk of the channels of a stage.
DEVICE void prepare_inputs(const Params& p, Shared& s, uint32 warp) {
  constexpr int CHUNKS = DEPTH / 8, COUNT = TILE_STRIPS * CHUNKS, AT_ONCE = COUNT < 4 ? COUNT : 4;
  const uint32 pair = warp / 2 % (PREPARERS / 64), thread = threadIdx.x % 64, chunk = (thread ^ thread / 8) % CHUNKS;
  Cursor<INPUT_STAGES> ring(0);
  for (uint32 turn = 0; turn < tile_count(); turn++) {
#pragma unroll 1
    for (uint32 step = 0; step < STEPS; step++, ring.advance()) {
      if (ring.stage % (PREPARERS / 64) != pair) continue;
      const uint32 c = step * DEPTH + 8 * chunk;
      const bool exists = Filter::c % DEPTH == 0 || c < Filter::c;  // the rest must stay zero
      auto sample_of = [&](int i) { return out_point(min(64 * first_strip(turn) + (thread + 64 * i) / CHUNKS, POSITIONS - 1), 0).n; };
      int sample = sample_of(0);
      auto factors = p.prologue.load<8>(sample, exists ? c : 0);
      s.input_full[ring.stage].await(ring.parity);
      Chunk* const chunks = (Chunk*)s.inputs[ring.stage] + thread;
#pragma unroll
      for (int first = 0; first < COUNT; first += AT_ONCE) {
        Chunk inputs[AT_ONCE];
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++) inputs[i] = chunks[64 * (first + i)];
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++) {
          if (before::PER_SAMPLE && sample_of(first + i) != sample) sample = sample_of(first + i), factors = p.prologue.load<8>(sample, exists ? c : 0);
          const auto terms = p.prologue.apply(factors, reinterpret<Pack<T, 8>>(inputs[i]));
          if (exists) store_shared(chunks + 64 * (first + i), reinterpret<Chunk>(terms));
        }
      }
      publish_shared();
      __syncwarp();
      if (threadIdx.x % 32 == 0) s.input_ready[ring.stage].arrive();
    }
  }
}

// start_step starts the products of a warpgroup's strips, from that address on, with one stage of filters.
DEVICE void start_step(float (&sum)[STRIPS][TILE_K / 2], uint32 strips, uint32 tap, uint32 filters, bool add) {
  constexpr int EIGHT_ROWS = (FEED == PATCHES && STRIP_WIDTH == 8 ? PATCH_W : 8) * ROW_BYTES;
  const Point t = tap_point(0, 0, tap);
  const uint32 row = (t.d * Dilation::d * PATCH_H + t.h * Dilation::h) * PATCH_W + t.w * Dilation::w;
  const Matrix a = matrix<ROW_BYTES, EIGHT_ROWS>(strips);
  const Matrix b = TRANSPOSED ? matrix<128, 1024, BOX_BYTES>(filters) : matrix<ROW_BYTES, 8 * ROW_BYTES>(filters);
#pragma unroll
  for (int c = 0; c < DEPTH; c += 16) {
#pragma unroll
    for (int j = 0; j < STRIPS; j++)
      start_product(sum[j], a.from(j * STRIP_BYTES + row * ROW_BYTES + 2 * c), b.from((TRANSPOSED ? 128 : 2) * c), add || c > 0);
  }
}

// multiply starts all products of a warpgroup's strips in a tile, and calls started before it waits for the last.
// A stage is freed one group of products late, so that the tensor cores always have work.
template <class F> DEVICE void multiply(Shared& s, uint32 turn, uint32 member, float (&sum)[STRIPS][TILE_K / 2], F started) {
  constexpr int GROUP_TAPS = KEEPS_FILTERS ? STAGE_TAPS : 1, UNROLLED = FEED == PATCHES ? 1 : 6;
  Cursor<INPUT_STAGES> input(turn * TILE_STAGES);
  Cursor<FILTER_STAGES> filter(turn * STEPS);
  auto free_previous = [&](bool with_input) {
    if (threadIdx.x % 32 != 0) return;
    if (with_input) s.input_free[input.previous()].arrive();
    if (!KEEPS_FILTERS) s.filter_free[filter.previous()].arrive();
  };
#pragma unroll UNROLLED
  for (uint32 i = 0; i < TILE_STAGES; i++, input.advance()) {
    const auto strips = s.inputs[input.stage] + member * STRIPS;
    (before::SCALED ? s.input_ready : s.input_full)[input.stage].await(input.parity);
#pragma unroll 1
    for (uint32 tap = 0; tap < STAGE_TAPS; tap += GROUP_TAPS, filter.advance()) {
      const uint32 stage = KEEPS_FILTERS ? i * STAGE_TAPS : filter.stage;
      if (!KEEPS_FILTERS) s.filter_full[stage].await(filter.parity);
      if (KEEPS_FILTERS && turn < TEAMS) s.filter_full[i].await(0);
      const bool later = i > 0 || tap > 0;
      open_products();
#pragma unroll
      for (int j = 0; j < GROUP_TAPS; j++) start_step(sum, shared_address(strips), tap + j, shared_address(s.filters[stage + j]), later || j > 0);
      commit_products();
      await_products<1>();
      if (later) free_previous(tap == 0);
    }
  }
  started();
  await_products<0>();
  free_previous(true);
#pragma unroll
  for (int j = 0; j < STRIPS; j++) pin(sum[j]);
}

DEVICE void work(const Params& p, Shared& s, uint32 warp) {
  const uint32 team = warp / 4 / TEAM, member = warp / 4 % TEAM;
  if (HAS_BIAS) {
    for (uint32 i = threadIdx.x; i < TILE_K; i += WORKERS) s.bias[i] = widen(p.bias[(first_channel() + i) % (Out::c / PHASES)]);
    sync_threads<WORKERS>(1);
  }
  // A barrier tells only two phases apart, so a team must not look at the rings before the one ahead has done with them.
  uint32 parity = team == 0;
  Gate* const gates = (Gate*)s.gates + warp * STRIPS;
  Running running;
  for (uint32 turn = team; turn < tile_count(); turn += TEAMS, parity ^= 1) {
    const uint32 strip = first_strip(turn) + member * STRIPS;
#pragma unroll
    for (int j = 0; j < STRIPS; j++) {
      if (HAS_RESIDUAL) fetch_residual(p, strip + j, s.trays[warp][j]);
      if (GATED) gates[j].fetch(p, strip + j);
    }
    if (HAS_RESIDUAL || GATED) commit_copies();
    if (TEAMS > 1) s.turn[team].await(parity);
    float sum[STRIPS][TILE_K / 2];
    multiply(s, turn, member, sum, [&] {
      if (TEAMS > 1 && threadIdx.x % 32 == 0) s.turn[(team + 1) % TEAMS].arrive();
    });
    if (HAS_RESIDUAL || GATED) await_copies<0>();
#pragma unroll
    for (int j = 0; j < STRIPS; j++) {
      Tray& tray = s.trays[warp][HAS_RESIDUAL ? j : 0];
      __syncwarp();
      round_sums(sum[j], s.bias, tray);
      __syncwarp();
      if (SHARES) store_and_add(p, strip + j, tray, gates[j], running);
      else store_tray(p, strip + j, tray);
    }
  }
  if (SHARES) finish_sums(p, s.trays, warp, running);
}

extern __shared__ __align__(1024) uint8 memory[];

// warp_index tells the compiler that all lanes agree.
DEVICE uint32 warp_index() { return __shfl_sync(0xffffffffu, threadIdx.x / 32, 0); }

// set_up_barriers touches no tensor.
DEVICE void set_up_barriers(const Maps& maps) {
  Shared& s = *(Shared*)memory;
  const uint32 warp = warp_index();
  if (elected()) {
    const uint32 from_last = THREADS / 32 - 1 - warp;
    if (from_last == 0) prefetch_map(maps.in), prefetch_map(maps.filter);
    s.input_full.prepare(warp, 1), s.input_free.prepare(warp, 4 * TEAM);
    s.filter_full.prepare(from_last, KEEPS_FILTERS ? STAGE_TAPS : 1);
    if (!KEEPS_FILTERS) s.filter_free.prepare(from_last, 4 * TEAM);
    if (TEAMS > 1) s.turn.prepare(from_last, 4 * TEAM);
    if (before::SCALED) s.input_ready.prepare(from_last, 2);
    publish_shared();
  }
  __syncthreads();
}

// It never calls admit_next. That scatters the next kernel's blocks, which then read the tiles that they share more slowly.
extern "C" __global__ void __launch_bounds__(THREADS, 1) safednn_conv_hopper(const GRID_CONSTANT Params p, const GRID_CONSTANT Maps maps) {
  set_up_barriers(maps);
  await_previous();
  Shared& s = *(Shared*)memory;
  const uint32 warp = warp_index();
  if (before::SCALED && warp >= (THREADS - PREPARERS) / 32) {
    if constexpr (REGISTERS > 0) shed_registers<80>();
    if constexpr (before::SCALED) prepare_inputs(p, s, warp);
  } else if (warp >= WORKERS / 32) {
    if constexpr (REGISTERS > 0) shed_registers<32>();
    if (warp == WORKERS / 32 && elected()) copy_inputs(s, maps.in);
    if (warp == WORKERS / 32 + 1 && elected()) copy_filters(s, maps.filter);
  } else {
    if constexpr (REGISTERS > 0) claim_registers<REGISTERS>();
    work(p, s, warp);
  }
}
