// op.Pool, for the MAXIMUM or the average. For small undilated windows KERNEL and STRIDE are constants with one
// decimal digit for each axis, so that all loads are in flight at once; otherwise they are 0.
// The GRADIENT gathers, so it needs no atomics. For the maximum it first marks where in its window each one lies.
#include "volume.cuh"

typedef MARK Mark;
constexpr bool FIXED = KERNEL != 0;

struct Axis {
  int64 in, out, kernel, stride, dilation, pad;
};

struct Params {
  Points points;
  Axis axis[3];
  uint64 adaptive, count_padding;
  Volume<T> from, to;
  Volume<Mark> marks;
};

DEVICE Coord digit(int digits, int axis) { return digits / (axis == 0 ? 100 : axis == 1 ? 10 : 1) % 10; }
DEVICE Coord divide_up(Coord n, Coord d) { return (n + d - 1) / d; }

// Window is the inputs of one output along an axis. A FIXED one reaches outside the input; any other is clipped.
struct Window {
  Coord start, taps, step, in;
  Coord divisor;  // of an average

  DEVICE Window(const Params& p, int a, Coord o) : in(p.axis[a].in) {
    const Axis& axis = p.axis[a];
    if (!FIXED && p.adaptive) {
      start = o * in / (Coord)axis.out, step = 1;
      divisor = taps = divide_up((o + 1) * in, axis.out) - start;
      return;
    }
    taps = FIXED ? digit(KERNEL, a) : (Coord)axis.kernel, step = FIXED ? 1 : (Coord)axis.dilation;
    start = o * (FIXED ? digit(STRIDE, a) : (Coord)axis.stride) - (Coord)axis.pad;
    const auto before = [&](Coord limit) { return least(taps, divide_up(greatest<Coord>(limit - start, 0), step)); };
    const Coord skipped = before(0), inside = before(in) - skipped;
    divisor = p.count_padding ? before(in + (Coord)axis.pad) : inside;
    if (!FIXED) start += skipped * step, taps = inside;
  }

  DEVICE bool inside(Coord tap) const { return !FIXED || (Index)(start + tap) < (Index)in; }

  // A tap in the padding gives the nearest input. That is in the window too, so it changes no maximum.
  DEVICE Coord operator[](Coord tap) const { return FIXED ? greatest<Coord>(least(start + tap, in - 1), 0) : start + tap * step; }
};

struct Windows {
  Window d, h, w;

  DEVICE Windows(const Params& p, Coord od, Coord oh, Coord ow) : d(p, 0, od), h(p, 1, oh), w(p, 2, ow) {}
  DEVICE Windows(const Params& p, const Point& o) : Windows(p, o.at[0], o.at[1], o.at[2]) {}
  DEVICE Number weight() const { return 1 / ((Number)d.divisor * h.divisor * w.divisor); }

  // mark identifies an input among those of this window.
  DEVICE Mark mark(Coord id, Coord ih, Coord iw) const {
    return FIXED ? ((id - d.start) * h.taps + ih - h.start) * w.taps + iw - w.start : (id * h.in + ih) * w.in + iw;
  }
};

#if !GRADIENT
// larger passes NaN on.
template <class E, int N> DEVICE Pack<E, N> larger(Pack<E, N> a, const Pack<E, N> b) {
#pragma unroll
  for (int j = 0; j < N; j++)
    if (widen(b.v[j]) > widen(a.v[j]) || widen(b.v[j]) != widen(b.v[j])) a.v[j] = b.v[j];
  return a;
}

#if __CUDA_ARCH__ >= 800
// Without these, converting and comparing half types would take longer than reading them.
template <class E> DEVICE Pack<E, 8> larger(const Pack<E, 8> a, const Pack<E, 8> b) {
  Pack<uint32, 4> x = reinterpret<Pack<uint32, 4>>(a), y = reinterpret<Pack<uint32, 4>>(b);
#pragma unroll
  for (int j = 0; j < 4; j++) x.v[j] = same<E, float16> ? max_half_pair(x.v[j], y.v[j]) : max_bfloat_pair(x.v[j], y.v[j]);
  return reinterpret<Pack<E, 8>>(x);
}
#endif

extern "C" __global__ void __launch_bounds__(THREADS) safednn_pool(Params p) {
  if (thread_index() >= p.points.count) return;
  const Point o = p.points[thread_index()];
  const Windows in(p, o);
#if MAXIMUM
  Pack<T, V> best;
#pragma unroll
  for (int j = 0; j < V; j++) best.v[j] = narrow<T>(minus_infinity<Number>());
  for_box(in.d.taps, in.h.taps, in.w.taps, [&](Coord d, Coord h, Coord w) { best = larger(best, p.from.load(o, in.d[d], in.h[h], in.w[w])); });
  p.to.store(o, best);
#else
  Total total;
  for_box(in.d.taps, in.h.taps, in.w.taps, [&](Coord d, Coord h, Coord w) {
    const Pack<T, V> values = p.from.load(o, in.d[d], in.h[h], in.w[w]);
    if (in.d.inside(d) && in.h.inside(h) && in.w.inside(w)) total.add(values, 1);
  });
  p.to.store(o, total.scaled(in.weight()));
#endif
}
#else

#if MAXIMUM
constexpr Mark UNMARKED = (Mark)~0ull;

// Like PyTorch, it marks the first maximum or the last NaN.
extern "C" __global__ void __launch_bounds__(THREADS) safednn_pool_mark(Params p) {
  if (thread_index() >= p.points.count) return;
  const Point o = p.points[thread_index()];
  const Windows in(p, o);
  Number best[V] = {};
  Index found[V];
#pragma unroll
  for (int j = 0; j < V; j++) found[j] = UNMARKED;
  for_box(in.d.taps, in.h.taps, in.w.taps, [&](Coord d, Coord h, Coord w) {
    const Pack<T, V> values = p.from.load(o, in.d[d], in.h[h], in.w[w]);
#pragma unroll
    for (int j = 0; j < V; j++) {
      const Number v = widen(values.v[j]);
      if ((d | h | w) == 0 || v > best[j] || v != v) best[j] = v, found[j] = in.mark(in.d[d], in.h[h], in.w[w]);
    }
  });
  Pack<Mark, V> marks;
#pragma unroll
  for (int j = 0; j < V; j++) marks.v[j] = found[j];
  p.marks.store(o, marks);
}
#endif

// Readers is the outputs whose windows span one input along an axis, from the last back. FIXED ones are not clipped.
struct Readers {
  Coord last, count;
  Coord lowest, highest;  // of the true ones

  DEVICE Readers(const Params& p, int a, Coord i) {
    const Axis& axis = p.axis[a];
    const Coord in = axis.in, out = axis.out, padded = i + (Coord)axis.pad;
    const Coord stride = FIXED ? digit(STRIDE, a) : (Coord)axis.stride;
    const Coord extent = FIXED ? digit(KERNEL, a) : ((Coord)axis.kernel - 1) * (Coord)axis.dilation + 1;
    if (!FIXED && p.adaptive) lowest = i * out / in, last = divide_up((i + 1) * out, in) - 1;
    else lowest = (Index)greatest<Coord>(padded - extent + stride, 0) / stride, last = (Index)padded / stride;
    highest = least(last, out - 1);
    if (!FIXED) last = highest;
    count = FIXED ? divide_up(extent, stride) : last - lowest + 1;
  }

  DEVICE bool reads(Coord k) const { return !FIXED || (last - k >= lowest && last - k <= highest); }
  DEVICE Coord operator[](Coord k) const { return FIXED ? least(greatest(last - k, lowest), highest) : last - k; }
};

extern "C" __global__ void __launch_bounds__(THREADS) safednn_pool_gradient(Params p) {
  if (thread_index() >= p.points.count) return;
  const Point i = p.points[thread_index()];
  const Readers rd(p, 0, i.at[0]), rh(p, 1, i.at[1]), rw(p, 2, i.at[2]);
  Total total;
  for_box(rd.count, rh.count, rw.count, [&](Coord d, Coord h, Coord w) {
    const bool reads = rd.reads(d) && rh.reads(h) && rw.reads(w);
    const Pack<T, V> dy = p.from.load(i, rd[d], rh[h], rw[w]);
    const Windows in(p, rd[d], rh[h], rw[w]);
#if MAXIMUM
    const Pack<Mark, V> marks = p.marks.load(i, rd[d], rh[h], rw[w]);
    const Mark mine = reads ? in.mark(i.at[0], i.at[1], i.at[2]) : UNMARKED;  // no FIXED window is empty
#pragma unroll
    for (int j = 0; j < V; j++)
      if (marks.v[j] == mine) total.sum[j] += widen(dy.v[j]);
#else
    if (reads) total.add(dy, in.weight());
#endif
  });
  p.to.store(i, total.scaled(1));
}
#endif
