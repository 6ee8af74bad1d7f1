// The forward pass of a depthwise convolution of a half type, channels-last, whose filter has one plane.
//
// A thread sums TILE_H by TILE_W outputs in TILE_C channels. It goes down the rows of their window, reading each once
// and AHEAD rows before it is used. LANES neighbouring threads differ in their channels, which are the block's, and the
// rest in their tiles, whose halos meet in the L1 cache. BLOCKS blocks fit on a multiprocessor.
#include "conv_fixed.cuh"

constexpr int CHANNELS = LANES * TILE_C, PAIRS = CHANNELS * TAPS / 2, SHARE = (PAIRS + THREADS - 1) / THREADS;
constexpr int ROWS = (TILE_H - 1) * Stride::h + (Filter::h - 1) * Dilation::h + 1;
constexpr int COLUMNS = (TILE_W - 1) * Stride::w + (Filter::w - 1) * Dilation::w + 1;
typedef Tiles<TILE_H, TILE_W> Tiling;
static_assert(GROUP_STEP == TAPS, "the filters lie one after another");

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS) safednn_conv_depthwise(Params p) {
  await_previous();
  __shared__ uint32 staged[SHARE * THREADS];  // the block's filters, as they are
  uint32 block = blockIdx.x;
  const int block_c = take(block, Out::c / CHANNELS) * CHANNELS, lane = threadIdx.x % LANES;
  const uint32 tile = block * (THREADS / LANES) + threadIdx.x / LANES;
  Point o = Tiling::corner(min(tile, Tiling::count - 1u));  // threads past the end still stage weights
  o.c = block_c + lane * TILE_C;
  const Point corner = in_point(o, {0, o.c});
  const T* in = address<In>(p.in, corner);

  const int lowest_tap = min(tap_offset(TAPS - 1), 0ll);  // a mirrored filter runs backwards
  const uint32* filters = (const uint32*)(p.filter + lowest_tap + (int64)block_c * TAPS) + threadIdx.x;
  uint32 pairs[SHARE];
#pragma unroll
  for (int i = 0; i < SHARE; i++) pairs[i] = (i + 1) * THREADS <= PAIRS || i * THREADS + threadIdx.x < PAIRS ? filters[i * THREADS] : 0;

  // Channels stay in pairs until they are used, so that nothing waits for a read before that.
  Pack<uint32, TILE_C / 2> window[ROWS][COLUMNS];
  Result<TILE_C, TILE_W> results[TILE_H];
  auto begin = [&](int h) { results[h].begin(p, {o.n, o.c, o.d, o.h + h, o.w}, tile < Tiling::count && o.h + h < Out::h); };
  auto fetch = [&](int r) {
    if (r >= ROWS && r - ROWS < TILE_H) begin(r - ROWS);  // in the registers that the window no longer needs
    if (r >= ROWS) return;
    const bool inside = In::has(corner.d, corner.h + r);
#pragma unroll
    for (int j = 0; j < COLUMNS; j++) {
      window[r][j] = load_if<TILE_C / 2>(inside & ((uint32)(corner.w + j) < In::w), (const uint32*)(in + In::at(0, 0, 0, r, j)));
    }
  };
#pragma unroll
  for (int r = 0; r < AHEAD; r++) fetch(r);

#pragma unroll
  for (int i = 0; i < SHARE; i++) staged[i * THREADS + threadIdx.x] = pairs[i];
  __syncthreads();
  auto weight = [&](int c, int tap) {
    const int at = c * TAPS + tap_offset(tap) - lowest_tap;
    return half_of<T>(staged[lane * (TILE_C * TAPS / 2) + at / 2], at % 2);
  };

  float sum[TILE_H][TILE_W][TILE_C] = {};
#pragma unroll
  for (int r = 0; r < ROWS; r++) {
    fetch(r + AHEAD);
    float row[COLUMNS][TILE_C];
#pragma unroll
    for (int i = 0; i < COLUMNS * TILE_C; i++) {
      const int j = i / TILE_C, c = i % TILE_C;
      row[j][c] = half_of<T>(window[r][j].v[c / 2], c % 2);
    }
#pragma unroll
    for (int h = 0; h < TILE_H; h++) {
      const int below = r - h * Stride::h, th = below / Dilation::h;
      if (below < 0 || below % Dilation::h || th >= Filter::h) continue;
#pragma unroll
      for (int tw = 0; tw < Filter::w; tw++) {
        float weights[TILE_C];
#pragma unroll
        for (int c = 0; c < TILE_C; c++) weights[c] = weight(c, th * Filter::w + tw);
#pragma unroll
        for (int i = 0; i < TILE_W * TILE_C; i++) {
          const int w = i / TILE_C, c = i % TILE_C;
          sum[h][w][c] += row[w * Stride::w + tw * Dilation::w][c] * weights[c];
        }
      }
    }
  }

#pragma unroll
  for (int h = AHEAD; h < TILE_H; h++) begin(h);
#pragma unroll
  for (int h = 0; h < TILE_H; h++) results[h].finish(p, [&](int c, int w) { return sum[h][w][c]; });
}
