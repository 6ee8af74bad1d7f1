// op.Expand, from INPUTS to CHANNELS, with a depthwise filter of TAPS by TAPS and a STRIDE. SHARE is the type of Mean.
// With no first layer, INPUTS is 0.
//
// A block keeps the inputs under a tile of TILE_H by TILE_W outputs, and visits groups of WIDTH channels. For each, the
// tensor cores leave the first layer's results in shared memory. Then each thread sums patches of PATCH_H by PATCH_W
// outputs in two channels, while the next group's weights arrive. BLOCKS blocks fit on a multiprocessor.
#include "activation.cuh"

typedef Pack<uint32, 4> Chunk;  // eight elements

constexpr int WARPS = 4, THREADS = 32 * WARPS, WIDTH = 32, PIECES = WIDTH / 8, PAIRS = WIDTH / 2, AREA = TAPS * TAPS;
constexpr int STEPS = (INPUTS + 15) / 16, PITCH = 2 * STEPS + 1;  // an odd number of chunks puts eight rows in different banks
constexpr int ROWS = (TILE_H - 1) * STRIDE + TAPS, COLUMNS = (TILE_W - 1) * STRIDE + TAPS;
constexpr int PATCH_W = 7, ACROSS = TILE_W / PATCH_W, PATCHES = TILE_H / PATCH_H * ACROSS;
constexpr int SPAN_H = (PATCH_H - 1) * STRIDE + TAPS, SPAN_W = (PATCH_W - 1) * STRIDE + TAPS;

struct Params {
  const T *in, *first, *first_bias, *second, *second_bias;
  T* out;
  SHARE* means;
  int64 in_h, in_w, out_h, out_w, pad_h, pad_w, shares;
  double share_scale;
  int64 parts;  // the blocks that share the groups of a tile
  fused::Epilogue epilogue;
};

// Depthwise is what a group has besides the first layer's weights.
struct Depthwise {
  uint32 filters[PAIRS][AREA], first_bias[PAIRS], second_bias[PAIRS];
};

struct Shared {
  Chunk image[ROWS * COLUMNS][PIECES];
  Chunk weights[WIDTH][PITCH];
  Depthwise depthwise[2];
  float totals[WARPS][WIDTH];
  // The positions that are not padding, as many as the launch makes room for. The spare chunk of each has its place in the image.
  Chunk inputs[1][PITCH];
};

// Window is the rectangle of a sample's input that lies under the block's tile.
struct Window {
  int top, left;                        // which may be in the padding
  int first_h, first_w, height, width;  // the part of it that is not
  int pitch;                            // of the input's rows
  int64 start;                          // the position of that part's corner

  DEVICE Window(const Params& p, int sample) : pitch(p.in_w) {
    top = blockIdx.z * (TILE_H * STRIDE) - (int)p.pad_h, left = blockIdx.y * (TILE_W * STRIDE) - (int)p.pad_w;
    first_h = max(-top, 0), height = min((int)p.in_h - top, ROWS) - first_h;
    first_w = max(-left, 0), width = min(pitch - left, COLUMNS) - first_w;
    start = (sample * p.in_h + top + first_h) * pitch + left + first_w;
  }

  DEVICE int count() const { return height * width; }

  // visit calls copy(index, offset from start, place in the image) for the positions that are not padding.
  // LANES neighbouring threads take each.
  template <int LANES, class Copy> DEVICE void visit(Copy copy) const {
    const uint32 per_column = (1 << 20) / (uint32)width + 1;
    if (threadIdx.x >= THREADS / LANES * LANES) return;
#pragma unroll 2
    for (int i = threadIdx.x / LANES; i < count(); i += THREADS / LANES) {
      const int h = i * per_column >> 20;
      copy(i, i + h * (pitch - width), first_h * COLUMNS + first_w + i + h * (COLUMNS - width));
    }
  }
};

// fetch_group starts to copy a group's weights. Channels past the last are zero.
DEVICE void fetch_group(const Params& p, int first_c, Shared& s, Depthwise& to) {
#if INPUTS
  // The rows take the order that gives each lane neighbouring channels.
#pragma unroll
  for (int start = 0; start < WIDTH * 2 * STEPS; start += THREADS) {
    const uint32 i = start + threadIdx.x, c = i / (2 * STEPS), chunk = i % (2 * STEPS), row = c / 2 % PIECES * 8 + c / 2 / PIECES * 2 + c % 2;
    if (c < WIDTH) copy_async(&s.weights[row][chunk], p.first + ((first_c + c) * INPUTS + 8 * chunk), first_c + c < CHANNELS && 8 * chunk < INPUTS);
  }
#endif
  const int i = threadIdx.x, bias = i - PIECES * AREA, c = first_c + 8 * (bias < 0 ? i / AREA : bias % PIECES);
  const T* vector = bias < 0 ? p.second : bias < PIECES ? p.first_bias : p.second_bias;
  static_assert(sizeof to <= THREADS * sizeof(Chunk), "a thread copies one chunk");
  if (bias < 2 * PIECES) copy_async((Chunk*)&to + i, vector ? vector + (bias < 0 ? first_c * AREA + 8 * i : c) : p.second, vector && c < CHANNELS);
  commit_copies();
}

#if INPUTS
DEVICE void fetch_inputs(const Params& p, Shared& s, const Window& window, int) {
  const int chunk = threadIdx.x % (2 * STEPS);
  const T* from = p.in + window.start * INPUTS + 8 * chunk;
  window.visit<2 * STEPS>([&](int i, int offset, int place) {
    Chunk* to = s.inputs[0] + i * PITCH + chunk;
    copy_async(to, from + offset * INPUTS, 8 * chunk < INPUTS);
    if (chunk == 0) to[2 * STEPS].v[0] = place;
  });
}

// expand computes the first layer at the positions in s.inputs.
DEVICE void expand(Shared& s, const Depthwise& group, int count) {
  const int lane = threadIdx.x % 32;
  uint32 weights[STEPS][PIECES / 2][4];
#pragma unroll
  for (int i = 0; i < STEPS * PIECES / 2; i++) {
    load_matrices(weights[i / (PIECES / 2)][i % (PIECES / 2)], &s.weights[i % (PIECES / 2) * 16 + lane / 16 * 8 + lane % 8][i / (PIECES / 2) * 2 + lane / 8 % 2]);
  }
  const auto bias = ((const Pack<uint32, PIECES>*)group.first_bias)[lane % 4];
#pragma unroll 1
  for (int first = threadIdx.x / 32 * 16; first < count; first += 16 * WARPS) {
    const Chunk* from = s.inputs[0] + min(first + lane % 16, count - 1) * PITCH + lane / 16;
    float sums[PIECES][4];
#pragma unroll
    for (int i = 0; i < 4 * PIECES; i++) sums[i / 4][i % 4] = half_of<T>(bias.v[i / 4], i % 2);
#pragma unroll
    for (int step = 0; step < STEPS; step++) {
      uint32 a[4];
      load_matrices(a, from + 2 * step);
#pragma unroll
      for (int n = 0; n < PIECES; n++) {
        const uint32* b = weights[step][n / 2] + n % 2 * 2;
        mma_16x8x16<same<T, bfloat16>>(sums[n], a[0], a[1], a[2], a[3], b[0], b[1]);
      }
    }
    Pack<T, 2 * PIECES> results[2];
#pragma unroll
    for (int i = 0; i < 4 * PIECES; i++) results[i % 4 / 2].v[i / 4 * 2 + i % 2] = fused::activate(sums[i / 4][i % 4]);
#pragma unroll
    for (int half = 0; half < 2; half++) {
      const int position = first + 8 * half + lane / 4, place = s.inputs[0][min(position, count - 1) * PITCH + 2 * STEPS].v[0];
      if (position < count) ((Words<T, 2 * PIECES>*)s.image[place])[lane % 4] = reinterpret<Words<T, 2 * PIECES>>(results[half]);
    }
  }
}
#else
DEVICE void fetch_inputs(const Params& p, Shared& s, const Window& window, int first_c) {
  const int chunk = threadIdx.x % PIECES, c = first_c + 8 * chunk;
  const T* from = p.in + window.start * CHANNELS + c;
  __syncthreads();  // the image has been cleared
  window.visit<PIECES>([&](int, int offset, int place) { copy_async(&s.image[place][chunk], from + offset * CHANNELS, c < CHANNELS); });
}

DEVICE void expand(Shared&, const Depthwise&, int) {}
#endif

// filter computes the second layer's sums for a patch, in the thread's pair of channels.
DEVICE void filter(float (&sums)[PATCH_H][PATCH_W][2], const uint32* window, const Depthwise& group) {
  const int pair = threadIdx.x % PAIRS;
#pragma unroll
  for (int i = 0; i < PATCH_H * PATCH_W * 2; i++) sums[i / 2 / PATCH_W][i / 2 % PATCH_W][i % 2] = half_of<T>(group.second_bias[pair], i % 2);
#pragma unroll
  for (int r = 0; r < SPAN_H; r++) {
    float row[SPAN_W][2];
#pragma unroll
    for (int i = 0; i < 2 * SPAN_W; i++) row[i / 2][i % 2] = half_of<T>(window[(r * COLUMNS + i / 2) * PAIRS], i % 2);
#pragma unroll
    for (int i = 0; i < PATCH_H * TAPS * 2; i++) {
      const int c = i % 2, tw = i / 2 % TAPS, h = i / 2 / TAPS, th = r - h * STRIDE, at = c * AREA + th * TAPS + tw;
      if (th < 0 || th >= TAPS) continue;
      const float weight = half_of<T>(group.filters[pair][at / 2], at % 2);
#pragma unroll
      for (int w = 0; w < PATCH_W; w++) sums[h][w][c] += row[w * STRIDE + tw][c] * weight;
    }
  }
}

// give_share stores the tile's share of a group's means, and clears those of its number that no tile gives.
DEVICE void give_share(const Params& p, const Shared& s, int sample, int first_c) {
  const int c = THREADS - 1 - threadIdx.x;  // the last warp has the least to do
  if (c >= WIDTH || first_c + c >= CHANNELS) return;
  float share = 0;
#pragma unroll
  for (int warp = 0; warp < WARPS; warp++) share += s.totals[warp][c];
  share *= (float)p.share_scale;
#pragma unroll 1
  for (int i = blockIdx.z * gridDim.y + blockIdx.y; i < (int)p.shares; i += gridDim.y * gridDim.z, share = 0) {
    p.means[(sample * p.shares + i) * CHANNELS + first_c + c] = narrow<SHARE>(share);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS) safednn_conv_expand(Params p) {
  await_previous();
  extern __shared__ Shared memory[];
  static_assert(SHARED == sizeof(Shared) - sizeof(Shared::inputs), "the launch must match the struct");
  Shared& s = memory[0];
  const int parts = p.parts, sample = blockIdx.x / (uint32)parts, out_h = p.out_h, out_w = p.out_w, pair = threadIdx.x % PAIRS;
  const int tile_h = blockIdx.z * TILE_H, tile_w = blockIdx.y * TILE_W, rows = min(out_h - tile_h, TILE_H), columns = min(out_w - tile_w, TILE_W);
  T* const corner = p.out + (((int64)sample * out_h + tile_h) * out_w + tile_w) * CHANNELS + 2 * pair;
  int first_c = blockIdx.x % (uint32)parts * WIDTH;
  const Window window(p, sample);
  if (window.count() < ROWS * COLUMNS) {
    for (int i = threadIdx.x; i < ROWS * COLUMNS * PIECES; i += THREADS) (&s.image[0][0])[i] = {};
  }

  fetch_inputs(p, s, window, first_c);
  fetch_group(p, first_c, s, s.depthwise[0]);
  await_copies<0>();
  __syncthreads();
#pragma unroll 1
  for (int stage = 0; first_c < CHANNELS; first_c += parts * WIDTH, stage ^= 1) {
    expand(s, s.depthwise[stage], window.count());
    __syncthreads();
    if (first_c + parts * WIDTH < CHANNELS) fetch_group(p, first_c + parts * WIDTH, s, s.depthwise[stage ^ 1]);

    float total[2] = {};
#pragma unroll 1
    for (uint32 patch = threadIdx.x / PAIRS; patch < PATCHES && first_c + 2 * pair < CHANNELS; patch += THREADS / PAIRS) {
      const int patch_h = patch / ACROSS * PATCH_H, patch_w = patch % ACROSS * PATCH_W;
      if (patch_h >= rows || patch_w >= columns) continue;
      float sums[PATCH_H][PATCH_W][2];
      filter(sums, s.image[(patch_h * COLUMNS + patch_w) * STRIDE][0].v + pair, s.depthwise[stage]);
#pragma unroll
      for (int h = 0; h < PATCH_H; h++) {
        T* to = corner + (((patch_h + h) * out_w + patch_w) * CHANNELS + first_c);
        const int stored = patch_h + h < rows ? columns - patch_w : 0;
        Pack<T, 2> results[PATCH_W];
#pragma unroll
        for (int w = 0; w < PATCH_W; w++) results[w] = p.epilogue.apply({}, Pack<T, 2>{{narrow<T>(sums[h][w][0]), narrow<T>(sums[h][w][1])}});
#pragma unroll
        for (int w = 0; w < PATCH_W; w++) {
          if (w < stored) store_pack((Pack<T, 2>*)(to + w * CHANNELS), results[w]);
          if (MEANS && w < stored) total[0] += widen(results[w].v[0]), total[1] += widen(results[w].v[1]);
        }
      }
    }
    if (MEANS) {
      total[0] += __shfl_xor_sync(0xffffffffu, total[0], PAIRS), total[1] += __shfl_xor_sync(0xffffffffu, total[1], PAIRS);
      if (threadIdx.x % 32 < PAIRS) s.totals[threadIdx.x / 32][2 * pair] = total[0], s.totals[threadIdx.x / 32][2 * pair + 1] = total[1];
    }
    await_copies<0>();
    __syncthreads();
    if (MEANS) give_share(p, s, sample, first_c);
  }
}
