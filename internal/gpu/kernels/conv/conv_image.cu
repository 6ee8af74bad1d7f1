// The forward pass on tensor cores for images of up to four channels, with every size given at run time.
//
// A block keeps FILTERS filters in shared memory while it visits tiles of TILE_H by TILE_W outputs, and each warp has two
// rows of a tile. Pixels are padded to four channels, so that a lane's four terms are one pixel under one tap. The
// filters are dealt so that its results are runs of eight channels: see conv_mma.cuh. Y can be stored in such runs.
//
// T is the element type, and CHANNELS those of X.
#include "epilogue.cuh"

constexpr int THREADS = 128, TILE_H = 8, TILE_W = 16, FILTERS = 64, PIECES = FILTERS / 8;

struct Tensor {
  T* data;  // null if absent
  int64 size[5], stride[5];

  DEVICE T* at(int n, int c, int h, int w) const { return data + n * stride[0] + c * stride[1] + h * stride[3] + w * stride[4]; }
};

struct Params {
  Tensor x, w, y, residual;  // there is no residual
  const T* bias;
  int64 stride[3], pad[3], dilation[3], groups, relu;
  int64 rows, columns;  // of X, under a tile
  int64 dense[5];       // the strides that Y would have without gaps
  fused::Epilogue epilogue;
};

typedef Pack<uint32, 2> Pixel;

DEVICE Pixel load_pixel(bool valid, const T* from, int64 step) {
  Pixel pixel = {};
#pragma unroll
  for (int c = 0; c < CHANNELS; c++) pixel.v[c / 2] |= (valid ? (uint32)from[c * step].bits : 0) << c % 2 * 16;
  return pixel;
}

extern "C" __global__ void __launch_bounds__(THREADS, 4) safednn_conv_image(Params p) {
  await_previous();
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, row = lane / 4, part = lane % 4;
  const int taps_w = p.w.size[4], taps = (int)p.w.size[3] * taps_w, steps = (taps + 3) / 4;
  const int stride_h = p.stride[1], stride_w = p.stride[2], columns = p.columns, pixels = (int)p.rows * columns;
  const int first_filter = blockIdx.y * FILTERS, filters = p.w.size[0];

  extern __shared__ Pack<uint32, 4> shared[];
  Pixel* weights = (Pixel*)shared;  // [step][piece][lane]
  Pixel* image = weights + steps * PIECES * 32;
  int* offsets = (int*)(image + pixels);  // of each tap in the image, or -1 past the last

#pragma unroll 1
  for (int step = 0; step < steps; step++) {
    const int tap = 4 * step + part, h = tap / taps_w, w = tap % taps_w;
#pragma unroll
    for (int i = 0; i < PIECES * 32 / THREADS; i++) {
      const int piece = i * (THREADS / 32) + warp, filter = first_filter + piece / 4 * 32 + row / 2 * 8 + piece % 4 * 2 + row % 2;
      weights[(step * PIECES + piece) * 32 + lane] = load_pixel(tap < taps && filter < filters, p.w.at(filter, 0, h, w), p.w.stride[1]);
    }
    if (threadIdx.x < 4) offsets[tap] = tap < taps ? h * (int)p.dilation[1] * columns + w * (int)p.dilation[2] : -1;
  }

  const int height = p.y.size[3], width = p.y.size[4];
  const uint32 across = (width + TILE_W - 1) / TILE_W, down = (height + TILE_H - 1) / TILE_H;
#pragma unroll 1
  for (uint32 tile = blockIdx.x; tile < (uint32)p.y.size[0] * down * across; tile += gridDim.x) {
    const int n = tile / across / down, top = tile / across % down * TILE_H, left = tile % across * TILE_W;
#pragma unroll 3
    for (uint32 i = threadIdx.x; i < pixels; i += THREADS) {
      const int h = top * stride_h - (int)p.pad[1] + (int)(i / columns), w = left * stride_w - (int)p.pad[2] + (int)(i % columns);
      image[i] = load_pixel((uint32)h < (uint32)p.x.size[3] && (uint32)w < (uint32)p.x.size[4], p.x.at(n, 0, h, w), p.x.stride[1]);
    }
    __syncthreads();

    float sum[2][PIECES][4] = {};
    const Pixel* origin = image + 2 * warp * stride_h * columns + row * stride_w;
#pragma unroll 1
    for (int step = 0; step < steps; step++) {
      const int offset = offsets[4 * step + part];
      Pixel in[2][2] = {};
#pragma unroll
      for (int i = 0; i < 4; i++) {
        if (offset >= 0) in[i / 2][i % 2] = origin[offset + i / 2 * stride_h * columns + i % 2 * 8 * stride_w];
      }
#pragma unroll
      for (int piece = 0; piece < PIECES; piece++) {
        const Pixel weight = weights[(step * PIECES + piece) * 32 + lane];
#pragma unroll
        for (int m = 0; m < 2; m++) {
          mma_16x8x16<same<T, bfloat16>>(sum[m][piece], in[m][0].v[0], in[m][1].v[0], in[m][0].v[1], in[m][1].v[1], weight.v[0], weight.v[1]);
        }
      }
    }
    __syncthreads();

#pragma unroll
    for (int run = 0; run < FILTERS / 32; run++) {
      const int c = first_filter + 32 * run + 8 * part;
      float bias[8];
#pragma unroll
      for (int k = 0; k < 8; k++) bias[k] = p.bias && c < filters ? widen(p.bias[c + k]) : 0;
#pragma unroll
      for (int i = 0; i < 4; i++) {
        const int m = i / 2, half = i % 2, h = top + 2 * warp + m, w = left + 8 * half + row;
        if (c >= filters || h >= height || w >= width) continue;
        Pack<T, 8> results;
#pragma unroll
        for (int k = 0; k < 8; k++) {
          const float v = sum[m][4 * run + k / 2][2 * half + k % 2] + bias[k];
          results.v[k] = narrow<T>(p.relu ? relu(v) : v);
        }
        const auto inputs = p.epilogue.load<8>(n * p.dense[0] + h * p.dense[3] + w * p.dense[4] + c);
        store_pack((Pack<T, 8>*)p.y.at(n, c, h, w), p.epilogue.apply(inputs, results));
      }
    }
  }
}
