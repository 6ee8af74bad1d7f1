// Convolutions of any size and geometry, with 64-bit indices and sums in a fixed order.
//
// T is the element type. One of PASS_FORWARD, PASS_DATA and PASS_WEIGHT is defined, and only its kernel is compiled.
#include "epilogue.cuh"
#include "prologue.cuh"

typedef Acc<T> A;

struct Point { int64 n, c, d, h, w; };

struct Tensor {
  T* data;  // null if absent
  Point size, stride;

  DEVICE T* at(Point i) const {
    return data + i.n * stride.n + i.c * stride.c + i.d * stride.d + i.h * stride.h + i.w * stride.w;
  }
  DEVICE int64 len() const { return size.n * size.c * size.d * size.h * size.w; }
  // locate returns the point at an offset in a dense tensor of this size, with the given strides.
  DEVICE Point locate(int64 offset, Point dense) const {
    auto along = [&](int64 n, int64 step) { return n > 1 ? offset / step % n : 0; };
    return {along(size.n, dense.n), along(size.c, dense.c), along(size.d, dense.d), along(size.h, dense.h),
            along(size.w, dense.w)};
  }
};

struct Spatial { int64 d, h, w; };

struct Params {
  Tensor x, w, y, residual;
  const T* bias;
  Spatial stride, pad, dilation;
  int64 groups, relu;
  A* partial;  // [slices][elements of W]
  int64 slices;
  Point dense;  // the strides that the output would have without gaps
  before::Prologue prologue;
  fused::Epilogue epilogue;
};

DEVICE int64 first_item() { return (int64)blockIdx.x * blockDim.x + threadIdx.x; }
DEVICE int64 item_step() { return (int64)gridDim.x * blockDim.x; }
DEVICE bool within(int64 i, int64 size) { return (uint64)i < (uint64)size; }

DEVICE A dot(const T* a, int64 a_step, const T* b, int64 b_step, int64 count) {
  A sum = 0;
#pragma unroll 4
  for (; count > 0; count--, a += a_step, b += b_step) sum += widen(*a) * widen(*b);
  return sum;
}

// prepared_dot is the dot of all channels of X at i, after the prologue, with those of W at t.
DEVICE A prepared_dot(const Params& p, Point i, Point t) {
  A sum = 0;
#pragma unroll 4
  for (; t.c < p.w.size.c; t.c++, i.c++)
    sum += widen(p.prologue.apply(p.prologue.load<1>(i.n, i.c), Pack<T, 1>{{*p.x.at(i)}}).v[0]) * widen(*p.w.at(t));
  return sum;
}

DEVICE void finish(const Params& p, const Tensor& out, int64 position, Point i, A sum) {
  if (p.bias) sum += widen(p.bias[i.c]);
  if (p.residual.data) sum += widen(*p.residual.at(i));
  const Pack<T, 1> result = {{narrow<T>(p.relu ? relu(sum) : sum)}};
  *out.at(i) = p.epilogue.apply(p.epilogue.load<1>(position), result).v[0];
}

#if PASS_FORWARD
extern "C" __global__ void __launch_bounds__(256) safednn_conv_direct_forward(Params p) {
  await_previous();
  for (int64 item = first_item(); item < p.y.len(); item += item_step()) {
    const Point o = p.y.locate(item, p.dense);
    Point i = {o.n, o.c / (p.w.size.n / p.groups) * p.w.size.c}, t = {o.c};
    A sum = 0;
    for (t.d = 0, i.d = o.d * p.stride.d - p.pad.d; t.d < p.w.size.d; t.d++, i.d += p.dilation.d) {
      if (!within(i.d, p.x.size.d)) continue;
      for (t.h = 0, i.h = o.h * p.stride.h - p.pad.h; t.h < p.w.size.h; t.h++, i.h += p.dilation.h) {
        if (!within(i.h, p.x.size.h)) continue;
        for (t.w = 0, i.w = o.w * p.stride.w - p.pad.w; t.w < p.w.size.w; t.w++, i.w += p.dilation.w) {
          if (!within(i.w, p.x.size.w)) continue;
          sum += before::SCALED ? prepared_dot(p, i, t) : dot(p.x.at(i), p.x.stride.c, p.w.at(t), p.w.stride.c, p.w.size.c);
        }
      }
    }
    finish(p, p.y, item, o, sum);
  }
}

#elif PASS_DATA
// source finds the position o, below size, for which o * stride is scaled.
DEVICE bool source(int64 scaled, int64 stride, int64 size, int64& o) {
  if (scaled < 0) return false;
  o = stride == 1 ? scaled : scaled / stride;
  return o < size && o * stride == scaled;
}

extern "C" __global__ void __launch_bounds__(256) safednn_conv_direct_data(Params p) {
  await_previous();
  const int64 filters = p.w.size.n / p.groups;
  for (int64 item = first_item(); item < p.x.len(); item += item_step()) {
    const Point i = p.x.locate(item, p.dense);
    Point o = {i.n, i.c / p.w.size.c * filters}, t = {o.c, i.c % p.w.size.c};
    A sum = 0;
    for (t.d = 0; t.d < p.w.size.d; t.d++) {
      if (!source(i.d + p.pad.d - t.d * p.dilation.d, p.stride.d, p.y.size.d, o.d)) continue;
      for (t.h = 0; t.h < p.w.size.h; t.h++) {
        if (!source(i.h + p.pad.h - t.h * p.dilation.h, p.stride.h, p.y.size.h, o.h)) continue;
        for (t.w = 0; t.w < p.w.size.w; t.w++) {
          if (!source(i.w + p.pad.w - t.w * p.dilation.w, p.stride.w, p.y.size.w, o.w)) continue;
          sum += dot(p.y.at(o), p.y.stride.c, p.w.at(t), p.w.stride.n, filters);
        }
      }
    }
    finish(p, p.x, item, i, sum);
  }
}

#elif PASS_WEIGHT
// Each thread sums one weight's terms over one slice of Y's positions. With a single slice that is the result.
extern "C" __global__ void __launch_bounds__(256) safednn_conv_direct_weight(Params p) {
  await_previous();
  constexpr int64 LONGEST_RUN = 1024;  // runs are added in float64, so long sums lose no accuracy
  const Point size = p.y.size;
  const int64 positions = size.n * size.d * size.h * size.w, share = (positions + p.slices - 1) / p.slices;
  for (int64 item = first_item(); item < p.w.len() * p.slices; item += item_step()) {
    const Point t = p.w.locate(item % p.w.len(), p.dense);
    const int64 c = t.n / (p.w.size.n / p.groups) * p.w.size.c + t.c;
    // The columns of Y in [left, right) meet X through this tap.
    const int64 shift = t.w * p.dilation.w - p.pad.w;
    const int64 left = (max(-shift, 0ll) + p.stride.w - 1) / p.stride.w;
    const int64 right = (max(p.x.size.w - shift, 0ll) + p.stride.w - 1) / p.stride.w;
    const int64 start = item / p.w.len() * share, end = min(start + share, positions);
    double sum = 0;
    for (int64 at = start, run; at < end; at += run) {
      const int64 row = at / size.w, column = at % size.w;
      run = min(min(size.w - column, end - at), LONGEST_RUN);
      const Point o = {row / size.h / size.d, t.n, row / size.h % size.d, row % size.h, max(column, left)};
      const Point i = {o.n, c, o.d * p.stride.d - p.pad.d + t.d * p.dilation.d,
                       o.h * p.stride.h - p.pad.h + t.h * p.dilation.h, o.w * p.stride.w + shift};
      if (within(i.d, p.x.size.d) && within(i.h, p.x.size.h)) {
        sum += dot(p.x.at(i), p.x.stride.w * p.stride.w, p.y.at(o), p.y.stride.w, min(column + run, right) - o.w);
      }
    }
    if (p.partial) {
      p.partial[item] = sum;
    } else {
      finish(p, p.w, item, t, sum);
    }
  }
}
#endif
