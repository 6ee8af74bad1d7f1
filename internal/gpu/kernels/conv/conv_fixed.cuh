// What the convolution kernels for one exact shape share. Every size is a constant, and no operand is empty.
//
// T is the element type, which computes in float. IN, FILTER, OUT, DENSE, BIAS and RESIDUAL are the arguments of a View,
// and STRIDE, PAD and DILATION those of an Axes. FILTER is that of one group, and GROUP_STEP the distance to the next.
// GROUPS, HAS_BIAS, HAS_RESIDUAL, RELU and THREADS (of a block) are what they say.
#pragma once
#include "conv_finishing.cuh"
#include "epilogue.cuh"
#include "prologue.cuh"
#include "sums.cuh"

// View is the shape and strides of an operand. RUN_C and RUN_W are the most elements that an aligned access can
// move along the channels and along the last axis; at least one of them is 1.
template <int RUN_C, int RUN_W, int N, int C, int D, int H, int W, int64 SN, int64 SC, int64 SD, int64 SH, int64 SW>
struct View {
  static constexpr int n = N, c = C, d = D, h = H, w = W, run_c = RUN_C, run_w = RUN_W;

  static DEVICE int64 at(int in, int ic, int id, int ih, int iw) { return in * SN + ic * SC + id * SD + ih * SH + iw * SW; }
  static DEVICE bool has(int id, int ih) { return (uint32)id < D && (uint32)ih < H; }
  static DEVICE bool has(int id, int ih, int iw) { return has(id, ih) && (uint32)iw < W; }
};

template <int D, int H, int W> struct Axes { static constexpr int d = D, h = H, w = W; };

typedef View<IN> In;
typedef View<FILTER> Filter;
typedef View<OUT> Out;    // it may have gaps, and so may In for the kernels that are offered those
typedef View<DENSE> Dense;  // Out without them, where the epilogue counts its positions
typedef View<BIAS> Bias;
typedef View<RESIDUAL> Residual;
typedef Axes<STRIDE> Stride;
typedef Axes<PAD> Pad;
typedef Axes<DILATION> Dilation;

// In either layout, mirrored or not, a filter's taps lie at equal distances.
constexpr int TAPS = Filter::d * Filter::h * Filter::w;
DEVICE int64 tap_offset(int tap) { return tap * Filter::at(0, 0, Filter::h * Filter::w == 1, Filter::w == 1 && Filter::h > 1, Filter::w > 1); }

template <class E> struct IsBFloat { static constexpr bool value = false; };
template <> struct IsBFloat<bfloat16> { static constexpr bool value = true; };

struct Params {
  const T *in, *filter, *bias, *residual;
  T* out;
  float* partial;
  before::Prologue prologue;
  fused::Epilogue epilogue;
  sums::Operands<T> sums;
  Finishing norm;
};

// Run is the widest access, up to LIMIT elements, that is aligned at every multiple of STEP.
template <int LIMIT, int STEP> struct Run { static constexpr int n = (STEP & -STEP) < LIMIT ? (STEP & -STEP) : LIMIT; };

// take removes the fastest digit from an index.
DEVICE int take(uint32& index, uint32 radix) {
  const uint32 digit = index % radix;
  index /= radix;
  return digit;
}

struct Point { int n, c, d, h, w; };

// tap_point returns where in Filter a tap lies.
DEVICE Point tap_point(int k, int c, uint32 tap) {
  const int w = take(tap, Filter::w), h = take(tap, Filter::h);
  return {k, c, (int)tap, h, w};
}

// out_point returns channel k of a position in Out, counted over the batch and all spatial axes.
DEVICE Point out_point(uint32 position, int k) {
  const int w = take(position, Out::w), h = take(position, Out::h), d = take(position, Out::d);
  return {(int)position, k, d, h, w};
}

// in_point returns where an output meets In through a tap, in the tap's channel.
DEVICE Point in_point(Point o, Point tap) {
  return {o.n, tap.c, o.d * Stride::d - Pad::d + tap.d * Dilation::d, o.h * Stride::h - Pad::h + tap.h * Dilation::h,
          o.w * Stride::w - Pad::w + tap.w * Dilation::w};
}

// Tiles divides Out into patches of HEIGHT by WIDTH positions.
template <int HEIGHT, int WIDTH = 16> struct Tiles {
  static constexpr int down = (Out::h + HEIGHT - 1) / HEIGHT, across = (Out::w + WIDTH - 1) / WIDTH, count = Out::n * Out::d * down * across;

  static DEVICE Point corner(uint32 tile) {
    const int w = take(tile, across) * WIDTH, h = take(tile, down) * HEIGHT, d = take(tile, Out::d);
    return {(int)tile, 0, d, h, w};
  }
};

template <class V, class E> DEVICE E* address(E* data, Point i) { return data + V::at(i.n, i.c, i.d, i.h, i.w); }

// load_if reads N elements in one access, or gives zeros.
template <int N, class E> DEVICE Pack<E, N> load_if(bool valid, const E* from) {
  Pack<E, N> pack = {};
  if (valid) pack = *(const Pack<E, N>*)from;
  return pack;
}

// Row is a patch of neighbouring channels and columns, in registers. Its first channel is a multiple of CHANNELS.
template <int CHANNELS, int COLUMNS> struct Row {
  T v[CHANNELS][COLUMNS];

  // load reads the patch at from, which is in column w of V, with the widest accesses that V allows, given that w is
  // SHIFT more than a multiple of STEP. Columns outside V are zero. Reads of values that nothing uses compile away.
  template <class V, int STEP = COLUMNS, int SHIFT = 0> DEVICE void load(bool valid, const T* from, int w = 0) {
    constexpr int RUN_C = Run<V::run_c, CHANNELS>::n, RUN_W = Run<V::run_w, STEP>::n;
#pragma unroll
    for (int j = 0; j < COLUMNS; j++) {
      const int first = j - ((SHIFT + j) & (RUN_W - 1));  // of the aligned run that holds j
      const bool in_run = RUN_W > 1 && first >= 0 && first + RUN_W <= COLUMNS, inside = valid & ((uint32)(w + j) < V::w);
#pragma unroll
      for (int c = 0; c < CHANNELS; c += RUN_C) {
        if (!in_run) {
          const auto pack = load_if<RUN_C>(inside, from + V::at(0, c, 0, 0, j));
#pragma unroll
          for (int i = 0; i < RUN_C; i++) v[c + i][j] = pack.v[i];
        } else if (j == first) {
          const auto pack = load_if<RUN_W>(inside, from + V::at(0, c, 0, 0, j));
#pragma unroll
          for (int i = 0; i < RUN_W; i++) v[c][j + i] = pack.v[i];
        }
      }
    }
  }

  DEVICE float operator()(int c, int j = 0) const { return widen(v[c][j]); }
};

// Result is a Row of Out whose first column is a multiple of COLUMNS. It reads the bias, the residual and the epilogue's
// inputs in a step of its own, so that a kernel can wait for them and for its operands at the same time.
template <int CHANNELS, int COLUMNS = 1> struct Result {
  static constexpr int RUN_C = Run<Out::run_c, CHANNELS>::n, RUN_W = Run<Out::run_w, COLUMNS>::n;
  Point o;
  bool valid;
  Row<CHANNELS, 1> bias;
  Row<CHANNELS, COLUMNS> residual;
  fused::Loaded<RUN_C * RUN_W> inputs[COLUMNS / RUN_W][CHANNELS / RUN_C];

  DEVICE bool has(int column) const { return valid && o.w + column < Out::w; }

  DEVICE void begin(const Params& p, Point at, bool is_valid) {
    o = at, valid = is_valid;
    if (HAS_BIAS) bias.template load<Bias>(true, p.bias + o.c);
    if (HAS_RESIDUAL) residual.template load<Residual>(valid, address<Residual>(p.residual, o), o.w);
#pragma unroll
    for (int j = 0; j < COLUMNS; j += RUN_W) {
#pragma unroll
      for (int c = 0; c < CHANNELS; c += RUN_C) {
        // What is outside reads the first position instead, as a branch would have to wait for the values.
        inputs[j / RUN_W][c / RUN_C] = p.epilogue.load<RUN_C * RUN_W>(has(j) ? Dense::at(o.n, o.c + c, o.d, o.h, o.w + j) : 0);
      }
    }
  }

  // finish stores the epilogue of the activation of sum(channel, column), the bias and the residual.
  template <class Sum> DEVICE void finish(const Params& p, Sum sum) const {
    T* to = address<Out>(p.out, o);
#pragma unroll
    for (int j = 0; j < COLUMNS; j += RUN_W) {
#pragma unroll
      for (int c = 0; c < CHANNELS; c += RUN_C) {
        Pack<T, RUN_C * RUN_W> pack;
#pragma unroll
        for (int i = 0; i < RUN_C * RUN_W; i++) {
          const int channel = c + i % RUN_C, column = j + i % RUN_W;
          float v = sum(channel, column);
          if (HAS_BIAS) v += bias(channel);
          if (HAS_RESIDUAL) v += residual(channel, column);
          pack.v[i] = narrow<T>(RELU ? relu(v) : v);
        }
        if (has(j)) store_pack((decltype(pack)*)(to + Out::at(0, c, 0, 0, j)), p.epilogue.apply(inputs[j / RUN_W][c / RUN_C], pack));
      }
    }
  }
};

// team_sum gives each of N neighbouring lanes their total. The whole warp must call it, unless N is 1.
template <int N> DEVICE float team_sum(float v) {
#pragma unroll
  for (int step = N / 2; step > 0; step /= 2) v += __shfl_xor_sync(0xffffffffu, v, step);
  return v;
}
