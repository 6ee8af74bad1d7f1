// The float64 reference that judges convolution plans: see op.Sample. It is a transcription of the definition,
// and shares no indexing with the kernels that it judges. One block recomputes one sample.
//
// T is the element type, and SCALE_T and SHIFT_T are those of a prologue.
// One of PASS_FORWARD, PASS_DATA and PASS_WEIGHT is defined, and only its kernel is compiled.
#include "conv_finishing.cuh"

// Operand has three spatial axes.
struct Operand {
  const T* data;  // null if absent
  int64 size[5], stride[5];

  DEVICE double at(int64 i0, int64 i1, int64 i2, int64 i3, int64 i4) const {
    return widen(data[i0 * stride[0] + i1 * stride[1] + i2 * stride[2] + i3 * stride[3] + i4 * stride[4]]);
  }
  DEVICE bool has(int64 d, int64 h, int64 w) const {
    return d >= 0 && d < size[2] && h >= 0 && h < size[3] && w >= 0 && w < size[4];
  }
};

template <class E> struct Vectors {
  const E* data;  // null if absent
  int64 stride[2];

  DEVICE double at(int64 n, int64 c) const { return data ? widen(data[n * stride[0] + c * stride[1]]) : 0; }
};

struct Params {
  Operand x, w, y, residual;
  const T* bias;
  int64 stride[3], pad[3], dilation[3], groups, relu;
  double* samples;
  uint64 seed;
  const uint8* signs;
  Vectors<SCALE_T> scale;
  Vectors<SHIFT_T> shift;
  int64 rectified;
  Finishing norm;
  int64 norm_rows;
  double roundoff;

  // finished returns an element of a norm's result, or NaN if it or its sign is not what the operand `in` gives.
  DEVICE double finished(const Operand& in, int64 n, int64 c, int64 d, int64 h, int64 w) const {
    const int64 at = n * in.stride[0] + c + d * in.stride[2] + h * in.stride[3] + w * in.stride[4];
    double want = 0, size = 0;
    for (int64 row = 0, i = c; row < 2; row++, i += in.size[1]) {
      const double value = widen(row ? norm.term[at] : in.data[at]);
      const double product = row < norm_rows ? (value - norm.shift[2 * i]) * norm.scale[i] : value, offset = row < norm_rows ? norm.shift[2 * i + 1] : 0;
      want += product + offset, size += fabs(product) + fabs(offset);
    }
    const double got = widen(norm.result[at]), error = fabs(got - (rectified && want < 0 ? 0 : want));
    const bool wrong = is_finite(got) && error > 2 * roundoff * fabs(want) + 0x1p-21 * size + 0x1p-24;
    return wrong || norm.signs && (norm.signs[at / 8] >> at % 8 & 1) != (got > 0) ? __longlong_as_double(-1) : got;
  }

  // input returns an element of X after the prologue.
  DEVICE double input(int64 n, int64 c, int64 d, int64 h, int64 w) const {
    const double value = x.at(n, c, d, h, w);
    if (!scale.data) return value;
    const double shifted = value * scale.at(n, c) + shift.at(n, c);
    return widen(narrow<T>(rectified ? ::relu(shifted) : shifted));
  }

  // meets returns the position in X that position o of Y meets through a tap.
  DEVICE int64 meets(int axis, int64 o, int64 tap) const { return o * stride[axis] - pad[axis] + tap * dilation[axis]; }
  // met_by is its inverse, or -1 if there is none.
  DEVICE int64 met_by(int axis, int64 i, int64 tap) const {
    int64 scaled = i + pad[axis] - tap * dilation[axis];
    return scaled >= 0 && scaled % stride[axis] == 0 ? scaled / stride[axis] : -1;
  }
};

// Element is the output element that this block recomputes.
struct Element {
  int64 position, i[5];

  DEVICE Element(const Params& p, const Operand& out) {
    int64 rest = position = sample_position(
        blockIdx.x, gridDim.x, out.size[0] * out.size[1] * out.size[2] * out.size[3] * out.size[4], p.seed);
#pragma unroll
    for (int axis = 4; axis >= 0; axis--) i[axis] = rest % out.size[axis], rest /= out.size[axis];
  }
};

// record writes the sample whose value is the sum of term(a, d, h, w), for a below count and d, h and w within the
// spatial axes of over.
template <class Term>
DEVICE void record(const Params& p, const Operand& out, const Element& e, int64 count, const Operand& over, Term term) {
  const int64 depth = over.size[2], height = over.size[3], width = over.size[4];
  const int lanes = width >= 1024 ? blockDim.x : width >= 32 ? 8 : 1;  // the threads that share a row
  double sum = 0, squares = 0;
  auto add = [&](double v) { sum += v, squares += v * v; };
  for (int64 row = threadIdx.x / lanes; row < count * depth * height; row += blockDim.x / lanes) {
    const int64 h = row % height, d = row / height % depth, a = row / height / depth;
    for (int64 w = threadIdx.x % lanes; w < width; w += lanes) add(term(a, d, h, w));
  }
  sum = block_sum(sum), squares = block_sum(squares);
  if (threadIdx.x != 0) return;
  if (p.bias) add(widen(p.bias[e.i[1]]));
  if (p.residual.data) add(p.residual.at(e.i[0], e.i[1], e.i[2], e.i[3], e.i[4]));
  const int64 at = e.i[0] * out.stride[0] + e.i[1] + e.i[2] * out.stride[2] + e.i[3] * out.stride[3] + e.i[4] * out.stride[4];
  if (p.signs && !(p.signs[at / 8] >> at % 8 & 1)) sum = 0;
  double* sample = p.samples + 4 * (int64)blockIdx.x;
  sample[0] = e.position;
  sample[1] = out.at(e.i[0], e.i[1], e.i[2], e.i[3], e.i[4]);
  sample[2] = p.relu ? relu(sum) : sum;
  sample[3] = sqrt(squares);
}

#if PASS_FORWARD
extern "C" __global__ void __launch_bounds__(512) safednn_conv_check_forward(Params p) {
  await_previous();
  const Element e(p, p.y);
  const int64 n = e.i[0], k = e.i[1], group = k / (p.w.size[0] / p.groups);
  record(p, p.y, e, p.w.size[1], p.w, [&](int64 c, int64 td, int64 th, int64 tw) {
    const int64 d = p.meets(0, e.i[2], td), h = p.meets(1, e.i[3], th), w = p.meets(2, e.i[4], tw);
    if (p.norm.result && p.x.has(d, h, w)) return p.finished(p.x, n, group * p.w.size[1] + c, d, h, w) * p.w.at(k, c, td, th, tw);
    return p.x.has(d, h, w) ? p.input(n, group * p.w.size[1] + c, d, h, w) * p.w.at(k, c, td, th, tw) : 0.0;
  });
}

#elif PASS_DATA
extern "C" __global__ void __launch_bounds__(512) safednn_conv_check_data(Params p) {
  await_previous();
  const Element e(p, p.x);
  const int64 n = e.i[0], group = e.i[1] / p.w.size[1], c = e.i[1] % p.w.size[1], filters = p.w.size[0] / p.groups;
  record(p, p.x, e, filters, p.w, [&](int64 filter, int64 td, int64 th, int64 tw) {
    const int64 k = group * filters + filter;
    const int64 d = p.met_by(0, e.i[2], td), h = p.met_by(1, e.i[3], th), w = p.met_by(2, e.i[4], tw);
    if (p.norm.result && p.y.has(d, h, w)) return p.finished(p.y, n, k, d, h, w) * p.w.at(k, c, td, th, tw);
    return p.y.has(d, h, w) ? p.y.at(n, k, d, h, w) * p.w.at(k, c, td, th, tw) : 0.0;
  });
}

#elif PASS_WEIGHT
extern "C" __global__ void __launch_bounds__(512) safednn_conv_check_weight(Params p) {
  await_previous();
  const Element e(p, p.w);
  const int64 k = e.i[0], c = k / (p.w.size[0] / p.groups) * p.w.size[1] + e.i[1];
  record(p, p.w, e, p.y.size[0], p.y, [&](int64 n, int64 od, int64 oh, int64 ow) {
    const int64 d = p.meets(0, od, e.i[2]), h = p.meets(1, oh, e.i[3]), w = p.meets(2, ow, e.i[4]);
    return p.x.has(d, h, w) ? p.x.at(n, c, d, h, w) * p.y.at(n, k, od, oh, ow) : 0.0;
  });
}
#endif
