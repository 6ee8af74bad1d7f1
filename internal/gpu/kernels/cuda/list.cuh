// Operations on a list of parameters of the type T. The lengths come with the call, so the grid is fixed,
// and its blocks take turns at the chunks of all items.
#pragma once
#include "bits.cuh"

constexpr int MAX_ITEMS = 64;

typedef Acc<T> Number;

struct Item {
  T *value, *grad;
  Number *master, *first, *second;
  int64* step;
  int64 length;
};

struct Params {
  double s[4];
  double* state;
  const int* flag;
  double* partials;
  uint64 blocks;
  uint64 option;  // Accumulate, Nesterov or Decoupled
  uint64 count;
  Item items[MAX_ITEMS];
};

template <int N, class E> DEVICE Pack<E, N> load(const E* array, int64 i) { return load_pack((const Pack<E, N>*)array + i); }
template <int N, class E> DEVICE void store(E* array, int64 i, const Pack<E, N>& v) { store_pack((Pack<E, N>*)array + i, v); }

// for_elements calls work.apply<N>(item, k, i) for each pack i of N elements in item k. N is V where alignment allows, else 1.
template <int V, class Work> DEVICE void for_elements(const Params& p, Work& work) {
  uint64 chunk = blockIdx.x;
#pragma unroll 1
  for (int k = 0; k < (int)p.count; k++) {
    const Item& item = p.items[k];
    const uint64 length = item.length, chunks = (length + THREADS * V - 1) / (THREADS * V);
#pragma unroll 1
    for (; chunk < chunks; chunk += gridDim.x) {
      const uint64 start = chunk * (THREADS * V), end = start + THREADS * V < length ? start + THREADS * V : length;
      const uint64 addresses = (uint64)item.value | (uint64)item.grad | (uint64)item.master | (uint64)item.first | (uint64)item.second;
      const uint64 packed_end = addresses % 16 ? start : end / V * V;
      if (start + threadIdx.x * V < packed_end) work.template apply<V>(item, k, chunk * THREADS + threadIdx.x);
#pragma unroll 1
      for (uint64 i = packed_end + threadIdx.x; i < end; i += THREADS) work.template apply<1>(item, k, i);
    }
    chunk -= chunks;
  }
}
