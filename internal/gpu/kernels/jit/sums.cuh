// How a kernel that stores a convolution's output also adds it up: see op.Key.HasSums.
//
// In Go, s := norm.BeginSums(b, key, shares) gives s.Fields for a member of the kernel's Params, and s.Finish() follows the
// launch. Each channel has that many partial sums, and the kernel must write every one.
//
//   #include "sums.cuh"
//   struct Params { ...; sums::Operands<T> sums; };
//
//   sums::Running<T, N, GATED> running;       // of a thread that stays in N neighbouring channels
//   store_pack(to, running.add(results));     // at each of its positions; GATED says whether the key has a Factor
//   store_pack(to, running.add(results, factor, p.sums.gate<N>(position)));    // in that case
//   running.template finish<ACROSS>(p.sums, channel, share);
//
// N is 2, 4 or 8, and a position is the offset in the output of the first of N elements. A thread adds at most
// norm.LongestSum packs.
#pragma once
#include "common.cuh"

namespace sums {

typedef Pack<double, 2> Pair;

template <class E> struct Operands {
  Pair* partials;  // [channels][shares]
  uint64 shares;
  const E* factor;
  const uint8* signs;

  // gate returns the signs of N elements in its lowest bits.
  template <int N> DEVICE uint32 gate(uint64 position) const { return signs[position / 8] >> (N == 8 ? 0 : position % 8); }
};

// gated keeps the half-precision values whose bits are set, and zeroes the rest.
template <class E, int N> DEVICE Pack<E, N> gated(const Pack<E, N>& values, uint32 gate) {
  Words<E, N> pairs = reinterpret<Words<E, N>>(values);
#pragma unroll
  for (int i = 0; i < N / 2; i++) {
    const uint32 tops = (gate >> i / 2 * 4 & 15) * 0x10204080u;  // four bits, each at the top of a byte
    uint32 mask;
    asm("prmt.b32 %0, %1, 0, %2;" : "=r"(mask) : "r"(tops), "r"(i % 2 ? 0xbbaa : 0x9988));  // which fills bytes with top bits
    pairs.v[i] &= mask;
  }
  return reinterpret<Pack<E, N>>(pairs);
}

// Running is a thread's sums. Its terms in float32 are deviations from a pivot, so that a large mean costs no accuracy.
template <class E, int N, bool GATES> struct Running {
  float pivot[N] = {};  // of the factor, which is the output itself unless GATES
  float plain[N] = {}, weighted[N] = {};
  float settled[N] = {};  // the squares from before the pivot last moved, beside which later ones would be rounded away
  int count = 0;

  DEVICE Pack<E, N> add(Pack<E, N> results, const Pack<E, N>& factor = {}, uint32 gate = 0) {
    if (GATES) results = gated(results, gate);
    const Words<E, N> y = reinterpret<Words<E, N>>(results), z = GATES ? reinterpret<Words<E, N>>(factor) : y;
    if (GATES ? count == 0 : (count & (count - 1)) == 0) centre(z);
    count++;
#pragma unroll
    for (int j = 0; j < N; j++) {
      const float deviation = element(z, j) - pivot[j], term = GATES ? element(y, j) : deviation;
      plain[j] += term, weighted[j] += term * deviation;
    }
    return results;
  }

  // total returns the two sums of a channel.
  DEVICE Pair total(int j) const {
    const double centre = pivot[j], sum = GATES ? plain[j] : plain[j] + count * centre;
    return {{sum, (double)settled[j] + weighted[j] + centre * (GATES ? sum : sum + plain[j])}};
  }

  // finish stores the totals of a whole warp, in which lanes that are ACROSS apart have the same channels.
  // A lane whose channels do not exist passes a negative one.
  template <int ACROSS> DEVICE void finish(const Operands<E>& to, int channel, uint32 share) const {
#pragma unroll
    for (int j = 0; j < N; j++) {
      Pair sum = total(j);
#pragma unroll
      for (int step = ACROSS; step < 32; step *= 2) {
        sum.v[0] += __shfl_xor_sync(0xffffffffu, sum.v[0], step);
        sum.v[1] += __shfl_xor_sync(0xffffffffu, sum.v[1], step);
      }
      if (threadIdx.x % 32 < ACROSS && channel >= 0) to.partials[(channel + j) * to.shares + share] = sum;
    }
  }

 private:
  static DEVICE float element(const Words<E, N>& pairs, int j) { return half_of<E>(pairs.v[j / 2], j % 2); }

  // centre takes the first value as the pivot, and later the mean so far, in case that value was far out.
  DEVICE void centre(const Words<E, N>& next) {
    const float n = count, reciprocal = __frcp_rn(n);
#pragma unroll
    for (int j = 0; j < N; j++) {
      if (GATES || count == 0) {
        pivot[j] = element(next, j);
        continue;
      }
      const float to = pivot[j] + plain[j] * reciprocal, shift = to - pivot[j], moved = plain[j] - n * shift;
      settled[j] += weighted[j] - shift * (plain[j] + moved), weighted[j] = 0;
      plain[j] = moved, pivot[j] = to;
    }
  }
};

}  // namespace sums
