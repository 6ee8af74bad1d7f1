// Element types, conversions, vector access and the helpers that every kernel shares.
#pragma once
#include "ptx.cuh"

#define DEVICE __device__ __forceinline__

// The element types carry the names that op.DType prints.
typedef float float32;
typedef double float64;
typedef unsigned char uint8;
typedef int int32;
typedef long long int64;
typedef unsigned uint32;
typedef unsigned long long uint64;
struct float16 { unsigned short bits; };
struct bfloat16 { unsigned short bits; };

template <class E, class F> constexpr bool same = false;
template <class E> constexpr bool same<E, E> = true;
template <class E> constexpr bool integral = same<E, uint8> || same<E, int32> || same<E, int64>;

// Acc<T> is the type in which T computes.
template <class T> struct Accumulator { typedef T type; };
template <> struct Accumulator<float16> { typedef float type; };
template <> struct Accumulator<bfloat16> { typedef float type; };
template <class T> using Acc = typename Accumulator<T>::type;

template <class T> DEVICE T widen(T v) { return v; }
DEVICE float widen(float16 v) { return half_to_float(v.bits); }
DEVICE float widen(bfloat16 v) { return __uint_as_float((uint32)v.bits << 16); }

// half_of returns the first (0) or second (1) of two half-precision values in a word.
template <class E> DEVICE float half_of(uint32 pair, int which) {
  if constexpr (same<E, bfloat16>) return __uint_as_float(which ? pair & 0xffff0000u : pair << 16);
  else return widen(E{(unsigned short)(pair >> which * 16)});
}

template <class T> struct Narrow {
  template <class V> static DEVICE T from(V v) { return (T)v; }
};
template <> struct Narrow<float16> {
  template <class V> static DEVICE float16 from(V v) { return {float_to_half((float)v)}; }
};
template <> struct Narrow<bfloat16> {
  template <class V> static DEVICE bfloat16 from(V v) { return {float_to_bfloat((float)v)}; }
};
template <class T, class V> DEVICE T narrow(V v) { return Narrow<T>::from(v); }

// Pack moves N elements in one access. Its address must be aligned to its size, up to 16 bytes.
template <class T, int N> struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack { T v[N]; };

template <class To, class From> DEVICE To reinterpret(const From& from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

// Words is the bytes of a pack. The compiler can lose the alignment of a pack of other elements, and split its copy.
template <class E, int N> using Words = Pack<uint32, sizeof(E) * N / 4>;

template <class E, int N> DEVICE Pack<E, N> load_pack(const Pack<E, N>* from) {
  if constexpr (N == 1 || sizeof(E) * N < 4) {
    return *from;
  } else {
    const Words<E, N> words = *(const Words<E, N>*)from;
    return reinterpret<Pack<E, N>>(words);
  }
}

// Only these intrinsics make sure of a single store: NVRTC often splits an assignment, even of a built-in vector.
template <class E, int N> DEVICE void store_pack(Pack<E, N>* to, const Pack<E, N>& v) {
  if constexpr (N == 1 || sizeof(E) * N < 4) {
    *to = v;
  } else {
    const Words<E, N> w = reinterpret<Words<E, N>>(v);
    if constexpr (sizeof w == 4) *(uint32*)to = w.v[0];
    if constexpr (sizeof w == 8) __stwb((uint2*)to, make_uint2(w.v[0], w.v[1]));
    if constexpr (sizeof w >= 16) __stwb((uint4*)to, make_uint4(w.v[0], w.v[1], w.v[2], w.v[3]));
    if constexpr (sizeof w == 32) __stwb((uint4*)to + 1, make_uint4(w.v[4], w.v[5], w.v[6], w.v[7]));
  }
}

// relu passes NaN on, as PyTorch does.
template <class T> DEVICE T relu(T v) { return v < 0 ? (T)0 : v; }

template <class T> DEVICE T warp_sum(T v) {
#pragma unroll
  for (int step = 16; step > 0; step >>= 1) v += __shfl_xor_sync(0xffffffffu, v, step);
  return v;
}

// transpose_words exchanges word i of part j with word j of part i, among the four lanes of a row.
DEVICE void transpose_words(uint32 (&words)[4]) {
#pragma unroll
  for (int i = 0; i < 4; i++) {
    const int bit = 1 + i / 2, low = i % 2 * (3 - bit);
    const bool odd = threadIdx.x & bit;
    const uint32 other = __shfl_xor_sync(0xffffffffu, odd ? words[low] : words[low + bit], bit);
    words[low] = odd ? other : words[low], words[low + bit] = odd ? words[low + bit] : other;
  }
}

// block_sum gives every thread of a one-dimensional block of whole warps the same total.
template <class T> DEVICE T block_sum(T v) {
  __shared__ T partial[32];
  v = warp_sum(v);
  __syncthreads();
  if (threadIdx.x % 32 == 0) partial[threadIdx.x / 32] = v;
  __syncthreads();
  return warp_sum(threadIdx.x % 32 < blockDim.x / 32 ? partial[threadIdx.x % 32] : (T)0);
}

// philox is op.Philox.
DEVICE Pack<uint32, 4> philox(uint64 seed, uint64 low, uint64 high) {
  uint32 a = low, b = low >> 32, c = high, d = high >> 32, k0 = seed, k1 = seed >> 32;
#pragma unroll
  for (int round = 0; round < 10; round++) {
    uint64 p0 = 0xD2511F53ull * a, p1 = 0xCD9E8D57ull * c;
    a = (uint32)(p1 >> 32) ^ b ^ k0, b = p1, c = (uint32)(p0 >> 32) ^ d ^ k1, d = p0;
    k0 += 0x9E3779B9u, k1 += 0xBB67AE85u;
  }
  return {{a, b, c, d}};
}

// sample_position is op.SamplePosition.
DEVICE int64 sample_position(int64 i, int64 count, int64 n, uint64 seed) {
  int64 edge = count / 16;
  if (count >= n) return i % n;
  if (i < edge) return i;
  if (i < 2 * edge) return n - 1 - (i - edge);
  int64 stratum = i - 2 * edge, strata = count - 2 * edge;
  int64 start = stratum * n / strata, end = (stratum + 1) * n / strata;
  Pack<uint32, 4> r = philox(seed, i, 0);
  return start + ((uint64)r.v[1] << 32 | r.v[0]) % (end - start);
}

template <class T> DEVICE bool is_finite(T v) { return fabs(v) < (T)__uint_as_float(0x7f800000u); }

// reported_bits is op.ReportedBits.
DEVICE int64 reported_bits(double v) { return v != v ? 0x7ff8ull << 48 : v < 0 ? 0xfff0ull << 48 : 0x7ff0ull << 48; }

// Reporter is how a kernel reports op.BadData. jit.Reporter gives its three words.
struct Reporter {
  int* flag;             // device memory: nonzero while a report stands
  volatile int64* data;  // host memory
  int64 tag;

  DEVICE void report(int64 position, int64 value, int64 limit) const {
    if (atomicCAS(flag, 0, 1) != 0) return;
    data[1] = position, data[2] = value, data[3] = limit;
    __threadfence_system();
    data[0] = tag;
  }
};
