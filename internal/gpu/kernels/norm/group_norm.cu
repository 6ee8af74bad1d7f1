// The forward pass of a group norm of a half type in channels-last, in two kernels. The blocks along y are the samples,
// and those along x take turns at a sample's pixels. A thread stays in the same V of the CHANNELS, which are in GROUPS.
// The first kernel leaves partial moments, and each block of the second adds those up for itself.
// Y may have gaps between its pixels.
#include "epilogue.cuh"

DEVICE constexpr int power_below(int n, int power = 32) { return power <= n || power == 1 ? power : power_below(n, power / 2); }

typedef ELEMENT T;
constexpr int V = 8, ACROSS = CHANNELS / V, DEPTH = THREADS / ACROSS, GROUP = CHANNELS / GROUPS;
constexpr int SPAN = (GROUP & -GROUP) < V ? (GROUP & -GROUP) : V;  // a thread's neighbouring channels that share a group
constexpr int LANES = power_below(THREADS / GROUPS);  // that add up a group's terms

typedef Words<T, V> Vector;
typedef Pack<double, 2> Moments;  // the sums of the distances from a group's first value, and of their squares

struct Params {
  const T* x;
  T* y;
  const WEIGHT_T* weight;
  const BIAS_T* bias;
  float *mean, *invstd;
  Moments* partials;  // [samples][GROUPS][parts]
  int64 parts;        // the first kernel's blocks along x
  int64 pixels;       // of a sample
  int64 y_pitch, y_sample;
  double epsilon, share;  // the latter is one over the values in a group
  fused::Epilogue epilogue;
};

DEVICE float element(const Vector& v, int i) { return widen(T{(unsigned short)(v.v[i / 2] >> i % 2 * 16)}); }

// Cursor is a thread's next pixel, counted from the end if DOWN. The first kernel so starts on what the one before
// wrote last, and the second on what the first read last, which are still in the L2 cache.
template <bool DOWN> struct Cursor {
  const T* sample;
  int pixels, done, channel;

  DEVICE explicit Cursor(const Params& p)
      : sample(p.x + blockIdx.y * p.pixels * CHANNELS), pixels(p.pixels),
        done(threadIdx.x / ACROSS < DEPTH ? blockIdx.x * DEPTH + threadIdx.x / ACROSS : pixels), channel(threadIdx.x % ACROSS * V) {}

  DEVICE int after(int steps) const { return done + steps * (int)gridDim.x * DEPTH; }
  DEVICE bool has(int step) const { return after(step) < pixels; }

  template <int N> DEVICE void load(Vector (&x)[N]) const {
#pragma unroll
    for (int i = 0; i < N; i++) {
      if (has(i)) x[i] = *(const Vector*)(sample + (int64)(DOWN ? pixels - 1 - after(i) : after(i)) * CHANNELS + channel);
    }
  }
};

DEVICE double lane_sum(double v) {
#pragma unroll
  for (int step = LANES / 2; step > 0; step /= 2) v += __shfl_xor_sync(0xffffffffu, v, step);
  return v;
}

extern "C" __global__ void __launch_bounds__(THREADS) safednn_group_norm_moments(Params p) {
  constexpr int IN_FLIGHT = 8;
  await_previous();
  Cursor<true> at(p);
  // Sums about one of their own values hardly cancel, however large the mean is.
  Vector x[IN_FLIGHT] = {};
  at.load(x);
  float origins[V / SPAN], pivots[V / SPAN], sums[V] = {}, squares[V] = {};
#pragma unroll
  for (int i = 0; i < V / SPAN; i++) origins[i] = widen(at.sample[(at.channel + i * SPAN) / GROUP * GROUP]), pivots[i] = element(x[0], i * SPAN);
  int count = 0;
  while (at.has(0)) {
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; i++) {
      if (!at.has(i)) break;
      count += SPAN;
#pragma unroll
      for (int j = 0; j < V; j++) {
        const float distance = element(x[i], j) - pivots[j / SPAN];
        sums[j] += distance, squares[j] += distance * distance;
      }
    }
    at.done = at.after(IN_FLIGHT);
    at.load(x);
  }
  admit_next();

  Moments own[V / SPAN];
#pragma unroll
  for (int i = 0; i < V / SPAN; i++) {
    float sum = 0, square = 0;
#pragma unroll
    for (int j = i * SPAN; j < (i + 1) * SPAN; j++) sum += sums[j], square += squares[j];
    const double shift = (double)pivots[i] - origins[i], moved = sum + count * shift;
    own[i] = {{moved, square + shift * (sum + moved)}};
  }
  __shared__ double table[V / SPAN][ACROSS][DEPTH | 1];
#pragma unroll
  for (int power = 0; power < 2; power++) {
    if (power > 0) __syncthreads();
#pragma unroll
    for (int i = 0; i < V / SPAN; i++) {
      if (threadIdx.x < ACROSS * DEPTH) table[i][threadIdx.x % ACROSS][threadIdx.x / ACROSS] = own[i].v[power];
    }
    __syncthreads();
#pragma unroll 1
    for (uint32 first = 0; first < GROUPS; first += THREADS / LANES) {
      const uint32 group = first + threadIdx.x / LANES;
      double total = 0;
#pragma unroll 8
      for (uint32 term = threadIdx.x % LANES; group < GROUPS && term < DEPTH * GROUP / SPAN; term += LANES) {
        const uint32 channel = group * GROUP + term / DEPTH * SPAN;
        total += table[channel % V / SPAN][channel / V][term % DEPTH];
      }
      total = lane_sum(total);
      if (group < GROUPS && threadIdx.x % LANES == 0) p.partials[((int64)blockIdx.y * GROUPS + group) * p.parts + blockIdx.x].v[power] = total;
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS) safednn_group_norm(Params p) {
  constexpr int IN_FLIGHT = 4;
  await_previous();
  Cursor<false> at(p);
  Vector x[IN_FLIGHT] = {};
  at.load(x);
  const auto inputs_of = [&](int pixel) { return p.epilogue.load<V>((blockIdx.y * p.pixels + min(pixel, at.pixels - 1)) * CHANNELS + at.channel); };
  auto inputs = inputs_of(at.done);
  float mean[V], scale[V], bias[V];
#pragma unroll
  for (int j = 0; j < V; j++) scale[j] = p.weight ? widen(p.weight[at.channel + j]) : 1, bias[j] = p.bias ? widen(p.bias[at.channel + j]) : 0;

  __shared__ Pack<float, 2> statistics[GROUPS];
#pragma unroll 1
  for (uint32 first = 0; first < GROUPS; first += THREADS / LANES) {
    const uint32 group = min(first + threadIdx.x / LANES, GROUPS - 1u);
    const T origin = at.sample[group * GROUP];
    double sum = 0, squares = 0;
#pragma unroll 8
    for (uint32 block = threadIdx.x % LANES; block < (uint32)p.parts; block += LANES) {
      const Moments part = load_pack(p.partials + ((int64)blockIdx.y * GROUPS + group) * p.parts + block);
      sum += part.v[0], squares += part.v[1];
    }
    const double shift = lane_sum(sum) * p.share, variance = relu(lane_sum(squares) * p.share - shift * shift);
    if (first + threadIdx.x / LANES >= GROUPS || threadIdx.x % LANES != 0) continue;
    statistics[group] = {{(float)(widen(origin) + shift), (float)rsqrt(variance + p.epsilon)}};
    if (p.mean && blockIdx.x == 0) p.mean[(int64)blockIdx.y * GROUPS + group] = statistics[group].v[0];
    if (p.invstd && blockIdx.x == 0) p.invstd[(int64)blockIdx.y * GROUPS + group] = statistics[group].v[1];
  }
  __syncthreads();
#pragma unroll
  for (int j = 0; j < V; j++) {
    const Pack<float, 2> own = statistics[(at.channel + j / SPAN * SPAN) / GROUP];
    mean[j] = own.v[0], scale[j] *= own.v[1];
  }

  while (at.has(0)) {
    Vector next[IN_FLIGHT] = {};
    const Cursor<false> now = at;
    at.done = at.after(IN_FLIGHT);
    at.load(next);
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; i++) {
      if (!now.has(i)) break;
      Pack<T, V> y;
#pragma unroll
      for (int j = 0; j < V; j++) y.v[j] = narrow<T>(fma(element(x[i], j) - mean[j], scale[j], bias[j]));
      store_pack((Pack<T, V>*)(p.y + blockIdx.y * p.y_sample + now.after(i) * p.y_pitch + at.channel), p.epilogue.apply(inputs, y));
      x[i] = next[i], inputs = inputs_of(now.after(i + 1));
    }
  }
}
