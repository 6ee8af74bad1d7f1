// op.Pool, for the MAXIMUM or the average. For small undilated windows KERNEL and STRIDE are constants with one
// decimal digit for each axis, so that all loads are in flight at once; otherwise they are 0.
// The GRADIENT gathers, so it needs no atomics. For the maximum it first marks where in its window each one lies,
// unless the forward pass has. That may apply a deferred norm to its inputs: SCALED, and then RECTIFIED.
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
  const float *scale, *shift;
  Volume<T> from, to;
  Volume<Mark> marks;
};

DEVICE constexpr Coord digit(int digits, int axis) { return digits / (axis == 0 ? 100 : axis == 1 ? 10 : 1) % 10; }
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

#if MAXIMUM
constexpr Mark UNMARKED = (Mark)~0ull;

// Like PyTorch, it marks the first maximum or the last NaN. In a forward pass it stores that too.
extern "C" __global__ void __launch_bounds__(THREADS) safednn_pool_mark(Params p) {
  await_previous();
  if (thread_index() >= p.points.count) return;
  const Point o = p.points[thread_index()];
  const Windows in(p, o);
  Pack<float, V> scale, shift[2];  // the latter has a centre and an offset for each channel
  if (SCALED) scale = load_pack((const Pack<float, V>*)(p.scale + o.channel));
#pragma unroll
  for (int i = 0; SCALED && i < 2; i++) shift[i] = load_pack((const Pack<float, V>*)(p.shift + 2 * o.channel) + i);
  Number best[V] = {};
  Index found[V];
#pragma unroll
  for (int j = 0; j < V; j++) found[j] = UNMARKED;
  for_box(in.d.taps, in.h.taps, in.w.taps, [&](Coord d, Coord h, Coord w) {
    Pack<T, V> values = p.from.load(o, in.d[d], in.h[h], in.w[w]);
#pragma unroll
    for (int j = 0; SCALED && j < V; j++) {
      const Number scaled = (widen(values.v[j]) - shift[2 * j / V].v[2 * j % V]) * scale.v[j] + shift[(2 * j + 1) / V].v[(2 * j + 1) % V];
      values.v[j] = narrow<T>(RECTIFIED ? relu(scaled) : scaled);
    }
#pragma unroll
    for (int j = 0; j < V; j++) {
      const Number v = widen(values.v[j]);
      if ((d | h | w) == 0 || v > best[j] || v != v) best[j] = v, found[j] = in.mark(in.d[d], in.h[h], in.w[w]);
    }
  });
  Pack<Mark, V> marks;
  Pack<T, V> maxima;
#pragma unroll
  for (int j = 0; j < V; j++) marks.v[j] = found[j], maxima.v[j] = narrow<T>(best[j]);
  p.marks.store(o, marks);
  if (!GRADIENT) p.to.store(o, maxima);
}
#endif

#if !GRADIENT
// larger passes NaN on.
template <class E, int N> DEVICE Pack<E, N> larger(Pack<E, N> a, const Pack<E, N> b) {
#pragma unroll
  for (int j = 0; j < N; j++)
    if (widen(b.v[j]) > widen(a.v[j]) || widen(b.v[j]) != widen(b.v[j])) a.v[j] = b.v[j];
  return a;
}

#if ARCH >= 800
// Without these, converting and comparing half types would take longer than reading them.
template <class E> DEVICE Pack<E, 8> larger(const Pack<E, 8> a, const Pack<E, 8> b) {
  Pack<uint32, 4> x = reinterpret<Pack<uint32, 4>>(a), y = reinterpret<Pack<uint32, 4>>(b);
#pragma unroll
  for (int j = 0; j < 4; j++) x.v[j] = same<E, float16> ? max_half_pair(x.v[j], y.v[j]) : max_bfloat_pair(x.v[j], y.v[j]);
  return reinterpret<Pack<E, 8>>(x);
}
#endif

extern "C" __global__ void __launch_bounds__(THREADS) safednn_pool(Params p) {
  await_previous();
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

// Share is what one window gives to the gradients of its inputs.
struct Share {
  Pack<T, V> dy;
  Pack<Mark, V> marks;
  Number weight;

  DEVICE Share(const Params& p, const Point& i, Coord od, Coord oh, Coord ow) : dy(p.from.load(i, od, oh, ow)) {
    if (MAXIMUM) marks = p.marks.load(i, od, oh, ow);
    else weight = Windows(p, od, oh, ow).weight();
  }

  DEVICE void add_to(Total& total, Mark mark) const {
    if (!MAXIMUM) return total.add(dy, weight);
#pragma unroll
    for (int j = 0; j < V; j++)
      if (marks.v[j] == mark) total.sum[j] += widen(dy.v[j]);
  }
};

#if KERNEL
// A thread's point is a cell of STRIDE inputs, counted from the start of the padding. The same windows reach all of
// them, each through a tap that is a constant.
extern "C" __global__ void __launch_bounds__(THREADS) safednn_pool_gradient(Params p) {
  await_previous();
  constexpr int KD = digit(KERNEL, 0), KH = digit(KERNEL, 1), KW = digit(KERNEL, 2), SD = digit(STRIDE, 0), SH = digit(STRIDE, 1), SW = digit(STRIDE, 2);
  if (thread_index() >= p.points.count) return;
  Point cell = p.points[thread_index()];
#pragma unroll
  for (int a = 0; a < 3; a++) cell.at[a] += (Index)p.axis[a].pad / digit(STRIDE, a);  // those that hold no input
  Total totals[SD][SH][SW];
  for_box(divide_up(KD, SD), divide_up(KH, SH), divide_up(KW, SW), [&](Coord back_d, Coord back_h, Coord back_w) {
    Coord o[3] = {cell.at[0] - back_d, cell.at[1] - back_h, cell.at[2] - back_w};
    bool exists = true;
#pragma unroll
    for (int a = 0; a < 3; a++) exists &= (Index)o[a] < (Index)p.axis[a].out, o[a] = exists ? o[a] : 0;
    const Share share(p, cell, o[0], o[1], o[2]);
    for_box(SD, SH, SW, [&](Coord d, Coord h, Coord w) {
      const Coord td = back_d * SD + d, th = back_h * SH + h, tw = back_w * SW + w;
      if (td < KD && th < KH && tw < KW && exists) share.add_to(totals[d][h][w], (td * KH + th) * KW + tw);
    });
  });
  for_box(SD, SH, SW, [&](Coord d, Coord h, Coord w) {
    Point i = {cell.sample, cell.channel, {cell.at[0] * SD + d, cell.at[1] * SH + h, cell.at[2] * SW + w}};
    bool inside = true;
#pragma unroll
    for (int a = 0; a < 3; a++) i.at[a] -= (Coord)p.axis[a].pad, inside &= (Index)i.at[a] < (Index)p.axis[a].in;
    if (inside) p.to.store(i, totals[d][h][w].scaled(1));
  });
}
#elif PLANES
// The average of whole planes gives every input the same share.
extern "C" __global__ void __launch_bounds__(THREADS) safednn_pool_gradient(Params p) {
  await_previous();
  if (thread_index() >= p.points.count) return;
  const Point i = p.points[thread_index()];
  Total total;
  total.add(p.from.load(i, 0, 0, 0), 1 / (Number)(p.axis[0].in * p.axis[1].in * p.axis[2].in));
  p.to.store(i, total.scaled(1));
}
#else

// Readers is the outputs whose windows span one input along an axis.
struct Readers {
  Coord last, count;

  DEVICE Readers(const Params& p, int a, Coord i) {
    const Axis& axis = p.axis[a];
    const Coord in = axis.in, out = axis.out, padded = i + (Coord)axis.pad, stride = axis.stride;
    const Coord extent = ((Coord)axis.kernel - 1) * (Coord)axis.dilation + 1;
    Coord first;
    if (p.adaptive) first = i * out / in, last = divide_up((i + 1) * out, in) - 1;
    else first = (Index)greatest<Coord>(padded - extent + stride, 0) / stride, last = (Index)padded / stride;
    last = least(last, out - 1), count = last - first + 1;
  }
};

extern "C" __global__ void __launch_bounds__(THREADS) safednn_pool_gradient(Params p) {
  await_previous();
  if (thread_index() >= p.points.count) return;
  const Point i = p.points[thread_index()];
  const Readers rd(p, 0, i.at[0]), rh(p, 1, i.at[1]), rw(p, 2, i.at[2]);
  Total total;
  for_box(rd.count, rh.count, rw.count, [&](Coord d, Coord h, Coord w) {
    const Coord od = rd.last - d, oh = rh.last - h, ow = rw.last - w;
    Share(p, i, od, oh, ow).add_to(total, Windows(p, od, oh, ow).mark(i.at[0], i.at[1], i.at[2]));
  });
  p.to.store(i, total.scaled(1));
}
#endif
#endif
