// op.ScaleGrads and op.SumSquares.
#include "list.cuh"

constexpr int WIDEST = 16 / sizeof(T);

extern "C" __global__ void __launch_bounds__(THREADS) safednn_scale_grads(Params p) {
  double exact = p.s[0];
  if (p.state) {
    exact /= sqrt(*p.state) + 1e-6;
    if (exact > 1) exact = 1;
  }
  if (exact == 1) return;
  const Number factor = exact;
  const bool clear = exact == 0;
  for_elements<WIDEST>(p, [&] __device__(int k, int64 i, auto width) {
    constexpr int N = decltype(width)::value;
    Pack<T, N> grad = {};
    if (!clear) grad = load<N>(p.items[k].grad, i);
#pragma unroll
    for (int j = 0; j < N; j++) grad.v[j] = narrow<T>(widen(grad.v[j]) * factor);
    store(p.items[k].grad, i, grad);
  });
}

extern "C" __global__ void __launch_bounds__(THREADS) safednn_sum_squares(Params p) {
  double sum = 0;
  for_elements<WIDEST>(p, [&] __device__(int k, int64 i, auto width) {
    constexpr int N = decltype(width)::value;
    const Pack<T, N> grad = load<N>(p.items[k].grad, i);
#pragma unroll
    for (int j = 0; j < N; j++) sum += (double)widen(grad.v[j]) * widen(grad.v[j]);
  });
  sum = block_sum(sum);
  if (threadIdx.x == 0) p.partials[blockIdx.x] = sum;
}

extern "C" __global__ void __launch_bounds__(THREADS) safednn_sum_squares_finish(Params p) {
  double sum = 0;
#pragma unroll 1
  for (uint32 i = threadIdx.x; i < p.blocks; i += THREADS) sum += p.partials[i];
  sum = block_sum(sum);
  if (threadIdx.x == 0) *p.state = p.option ? *p.state + sum : sum;
}
