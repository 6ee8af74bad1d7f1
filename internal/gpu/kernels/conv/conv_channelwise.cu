// The forward pass of a convolution of any size in which each output channel has one input channel.
//
// T is the element type, and TAPS_W the filter's width. A thread sums ROWS outputs below one another, which share each
// weight. Neighbouring threads take neighbouring channels if LAST is set, and otherwise neighbouring columns.
#include "epilogue.cuh"
#include "index.cuh"

typedef Acc<T> A;

// Offsets are unsigned and wrap around, so a coordinate before an axis compares as one past it.
struct Tensor {
  T* data;  // null if absent
  int64 size[5], stride[5];

  DEVICE Index offset(Index n, Index c, Index d, Index h, Index w) const {
    return n * (Index)stride[0] + c * (Index)stride[1] + d * (Index)stride[2] + h * (Index)stride[3] + w * (Index)stride[4];
  }
};

struct Params {
  Tensor x, w, y, residual;
  const T* bias;
  int64 stride[3], pad[3], dilation[3], groups, relu, items;
  Divisor channels, planes, bands, columns, filters;  // of Y, whose bands are ROWS rows each; and of one group
  Tensor dense;  // Y without its gaps or its data, where the epilogue counts its positions
  fused::Epilogue epilogue;
};

extern "C" __global__ void __launch_bounds__(256) safednn_conv_channelwise(Params p) {
  await_previous();
  Index n = (Index)blockIdx.x * blockDim.x + threadIdx.x;
  if (n >= (Index)p.items) return;
  Index c = LAST ? p.channels.peel(n) : 0;
  const Index w = p.columns.peel(n), h = p.bands.peel(n) * ROWS, d = p.planes.peel(n);
  if (!LAST) c = p.channels.peel(n);

  const Index source = p.filters.divide(c), left = w * (Index)p.stride[2] - (Index)p.pad[2];
  A sums[ROWS] = {};
  for (Index td = 0; td < (Index)p.w.size[2]; td++) {
    const Index plane = d * (Index)p.stride[0] - (Index)p.pad[0] + td * (Index)p.dilation[0];
    if (plane >= (Index)p.x.size[2]) continue;
    for (Index th = 0; th < (Index)p.w.size[3]; th++) {
      const Index top = h * (Index)p.stride[1] - (Index)p.pad[1] + th * (Index)p.dilation[1];
#pragma unroll
      for (int tw = 0; tw < TAPS_W; tw++) {
        const Index column = left + tw * (Index)p.dilation[2];
        const A weight = widen(p.w.data[p.w.offset(c, 0, td, th, tw)]);
#pragma unroll
        for (int r = 0; r < ROWS; r++) {
          const Index row = top + r * (Index)p.stride[1];
          if (column < (Index)p.x.size[4] && row < (Index)p.x.size[3])
            sums[r] += weight * widen(p.x.data[p.x.offset(n, source, plane, row, column)]);
        }
      }
    }
  }
#pragma unroll
  for (int r = 0; r < ROWS; r++) {
    if (h + r >= (Index)p.y.size[3]) break;
    A sum = sums[r];
    if (p.bias) sum += widen(p.bias[c]);
    if (p.residual.data) sum += widen(p.residual.data[p.residual.offset(n, c, d, h + r, w)]);
    const Pack<T, 1> result = {{narrow<T>(p.relu ? relu(sum) : sum)}};
    const auto inputs = p.epilogue.load<1>(p.dense.offset(n, c, d, h + r, w));
    p.y.data[p.y.offset(n, c, d, h + r, w)] = p.epilogue.apply(inputs, result).v[0];
  }
}
