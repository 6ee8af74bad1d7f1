// The check of a batch norm, op.Sample: the textbook formulas in float64, on logical indices and strides.
// It shares nothing with the kernels that it checks. It runs in stages, each of which reads the sums of those before.
#include "common.cuh"

constexpr int SAMPLES = 256;  // of a channel, and the threads of a block

enum Stage { MEAN, VARIANCE, GRADIENTS, SAMPLE };

// View is any operand: a dense [C] has only the stride of the channel.
struct View {
  const void* data;
  int64 narrow;  // it holds T, not Acc<T>
  int64 strides[3];
  double roundoff;

  DEVICE int64 offset(int64 sample, int64 channel, int64 place) const { return sample * strides[0] + channel * strides[1] + place * strides[2]; }
  DEVICE double at(int64 sample, int64 channel, int64 place) const {
    int64 i = offset(sample, channel, place);
    return narrow ? widen(((const T*)data)[i]) : ((const Acc<T>*)data)[i];
  }
  DEVICE double of(int64 channel, double absent) const { return data ? at(0, channel, 0) : absent; }
};

struct Sample {
  double position, got, want, scale;
};

struct Params {
  View x, y, residual, dx, dy, weight, bias, dweight, dbias, running_mean, running_var, mean, invstd;
  const uint8* signs;
  const float *scale, *shift;
  const double* given;  // the operand Sums, which is taken on trust
  Sample* samples;
  double* sums;  // [groups][SUMS][parts]
  int64 channels, plane, values, groups, parts;
  int64 training, gradient, relu;
  double epsilon, roundoff;  // the roundoff is the accumulator's
  uint64 seed;
  int64 stage;

  DEVICE double scaled(double value, int64 i) const { return (value - shift[2 * i]) * scale[i] + shift[2 * i + 1]; }
};

// Behind each gradient are its sum, the sum of its terms' sizes, and the same for the terms whose mask is in doubt.
enum Sum { X, DEVIATION, SQUARE, DBIAS, DWEIGHT = DBIAS + 3, SUMS = DWEIGHT + 3 };

// Value is a result with a bound on the error that a correct computation makes before its last rounding.
struct Value {
  double want, error;
};

struct Channel {
  const Params& p;
  int64 c;
  double weight, bias, mean, deviation, invstd;

  DEVICE double normalized(int64 n, int64 s) const { return (p.x.at(n, c, s) - mean) * invstd; }
  DEVICE bool sign(int64 n, int64 s) const { return p.signs[p.x.offset(n, c, s) / 8] >> p.x.offset(n, c, s) % 8 & 1; }

  // gradient is DY behind the ReLU. Without Y or Signs, the mask is defined by the statistics that the forward pass saved,
  // and the error is all of DY where rounding could turn it.
  DEVICE Value gradient(int64 n, int64 s) const {
    double dy = p.dy.at(n, c, s);
    if (!p.relu) return {dy, 0};
    if (p.signs) return {sign(n, s) ? dy : 0, 0};
    if (p.y.data) return {p.y.at(n, c, s) > 0 ? dy : 0, 0};
    double product = weight * (p.training ? (p.x.at(n, c, s) - p.mean.of(c, 0)) * p.invstd.of(c, 0) : normalized(n, s));
    return {product + bias > 0 ? dy : 0, fabs(product + bias) < 8 * p.roundoff * fabs(product) ? fabs(dy) : 0};
  }
};

extern "C" __global__ void safednn_norm_check(Params p) {
  await_previous();
  int64 group = blockIdx.y + (int64)gridDim.y * blockIdx.z;
  if (group >= p.groups) return;
  int64 c = sample_position(group, p.groups, p.channels, p.seed);
  double* partials = p.sums + group * SUMS * p.parts;
  int begin = p.stage == MEAN ? X : p.stage == VARIANCE ? DEVIATION : p.stage == GRADIENTS ? DBIAS : SUMS;

  __shared__ double known[SUMS];
#pragma unroll 1
  for (int k = 0; k < SUMS; k++) {
    bool ready = k < begin && (k < DBIAS ? p.training : p.gradient) && threadIdx.x < p.parts;
    double sum = block_sum(ready ? partials[k * p.parts + threadIdx.x] : 0.0);
    if (threadIdx.x == 0) known[k] = sum;
  }
  __syncthreads();
  double count = p.values, rest = known[DEVIATION] / count;
  double variance = p.training ? relu(known[SQUARE] / count - rest * rest) : p.running_var.of(c, 0);
  double mean = p.training ? known[X] / count + rest : p.running_mean.of(c, 0);
  const double given[2] = {p.given ? p.given[c] : 0, p.given ? p.given[p.channels + c] : 0};
  if (p.given && !p.gradient) mean = given[0] / count, variance = relu(given[1] / count - mean * mean);
  Channel channel = {p, c, p.weight.of(c, 1), p.bias.of(c, 0), mean, sqrt(variance), 1 / sqrt(variance + p.epsilon)};
  if (p.given && p.gradient) channel.mean = p.mean.of(c, 0), channel.invstd = p.invstd.of(c, 0);

  if (p.stage != SAMPLE) {
    double sums[6] = {};
#pragma unroll 1
    for (int64 i = blockIdx.x * SAMPLES + threadIdx.x; i < p.values; i += p.parts * SAMPLES) {
      int64 n = i / p.plane, s = i % p.plane;
      double deviation = p.x.at(n, c, s) - mean;
      if (p.stage == GRADIENTS) {
        Value dy = channel.gradient(n, s);
        double z = deviation * channel.invstd;
        sums[0] += dy.want, sums[1] += fabs(dy.want), sums[2] += dy.error;
        sums[3] += dy.want * z, sums[4] += fabs(dy.want * z), sums[5] += dy.error * fabs(z);
      } else {
        sums[0] += deviation, sums[1] += deviation * deviation;
      }
    }
#pragma unroll 1
    for (int k = 0; k < (p.stage == MEAN ? 1 : p.stage == VARIANCE ? 2 : 6); k++) {
      double sum = block_sum(sums[k]);
      if (threadIdx.x == 0) partials[(begin + k) * p.parts + blockIdx.x] = sum;
    }
    return;
  }

  // There is no wider type for the long sums of float64, whose errors can grow with their length.
  double unit = 64 * p.roundoff * (sizeof(T) == 8 ? count : 1), invstd = channel.invstd;
  // The error of the mean, which is rounded to the accumulator, moves every normalized value.
  double mean_error = unit * (channel.deviation + fabs(mean) / 16), drift = p.training ? mean_error * invstd : 0;
  Value dbias = {known[DBIAS], unit * (fabs(known[DBIAS]) + known[DBIAS + 1] / 4) + known[DBIAS + 2]};
  Value dweight = {known[DWEIGHT], unit * (fabs(known[DWEIGHT]) + known[DWEIGHT + 1] / 4) + known[DWEIGHT + 2] +
                                       drift * (fabs(dbias.want) + dbias.error)};

  if (p.given) dbias.want = given[0], dweight.want = (given[1] - channel.mean * given[0]) * invstd;

  const bool deferred = p.scale && !p.y.data;
  int64 n = 0, s = 0, position = c;
  View output;
  Value value;
  if (threadIdx.x == 0) {
    output = p.gradient ? p.dweight : p.mean, value = p.gradient ? dweight : Value{mean, mean_error};
  } else if (threadIdx.x == 1) {
    output = p.gradient ? p.dbias : p.invstd, value = p.gradient ? dbias : Value{invstd, unit * invstd};
  } else {
    int64 i = sample_position(threadIdx.x - 2, SAMPLES - 2, p.values, p.seed + group);
    n = i / p.plane, s = i % p.plane, position = (n * p.channels + c) * p.plane + s;
    double z = channel.normalized(n, s), z_error = unit * fabs(z) + drift;
    if (p.gradient) {
      Value dy = channel.gradient(n, s);
      value = {dy.want, unit * fabs(dy.want) + dy.error};
      if (p.training) {
        value.want -= (dbias.want + z * dweight.want) / count;
        value.error += (dbias.error + (fabs(z) + z_error) * dweight.error + z_error * fabs(dweight.want)) / count;
      }
      output = deferred ? p.dy : p.dx, value = {value.want * channel.weight * invstd, value.error * fabs(channel.weight) * invstd};
    } else {
      double residual = p.residual.data ? p.residual.at(n, c, s) : 0;
      if (p.residual.data && p.scale) residual = p.scaled(residual, c);
      double y = z * channel.weight + channel.bias + residual;
      output = deferred ? p.x : p.y, value = {p.relu ? relu(y) : y, z_error * fabs(channel.weight) + unit * (fabs(channel.bias) + fabs(residual))};
    }
  }

  Sample sample = {};
  if (output.data && (threadIdx.x >= 2 || p.gradient || p.training)) {
    // Small values are rounded to a fixed step, which in float16 is large enough to matter.
    double step = output.roundoff == 0x1p-11 ? 0x1p-24 : sizeof(T) == 8 ? 0x1p-1022 : 0x1p-126;
    double scale = fabs(value.want) + (value.error + step) / (8 * output.roundoff + 64 * p.roundoff);
    sample = {(double)position, output.at(n, c, s), value.want, scale};
    if (deferred && threadIdx.x >= 2) sample.got = p.scaled(sample.got, c);
    if (deferred && threadIdx.x >= 2 && p.gradient) sample.got += p.scaled(p.x.at(n, c, s), p.channels + c);
    if (p.signs && !p.gradient && threadIdx.x >= 2 && channel.sign(n, s) != (sample.got > 0)) sample.got = __longlong_as_double(-1);
  }
  p.samples[group * SAMPLES + threadIdx.x] = sample;
}
