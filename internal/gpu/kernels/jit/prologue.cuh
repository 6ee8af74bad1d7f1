// How a convolution applies its prologue to the input that it has read: see op.Key.HasPrologue.
//
// In Go, e := b.Prologue(key) gives e.Headers for Launch.Generated, and e.Fields for a member of the kernel's Params:
//
//   #include "prologue.cuh"
//   struct Params { ...; before::Prologue prologue; };
//
//   Pack<T, N> terms = p.prologue.apply(p.prologue.load<N>(sample, channel), inputs);
//
// The N inputs are neighbouring channels, which all exist, and N divides the first. Unless before::PER_SAMPLE is set, the
// sample does not matter. Padding must not go through it. With no prologue in the key, apply changes nothing.
#pragma once
#include "common.cuh"
#include "prologue_form.cuh"

namespace before {

// Vectors has a vector over the channels for each sample. RUN of its elements are aligned.
template <class E, int RUN> struct Vectors {
  const E* data;
  uint64 stride;

  template <int N> DEVICE Pack<E, N> load(uint64 sample, uint64 channel) const {
    constexpr int SPAN = RUN < N ? RUN : N;
    const E* from = data + (PER_SAMPLE ? sample * stride : 0) + channel;
    Pack<Pack<E, SPAN>, N / SPAN> runs;
#pragma unroll
    for (int k = 0; k < N / SPAN; k++) runs.v[k] = load_pack((const Pack<E, SPAN>*)from + k);
    return reinterpret<Pack<E, N>>(runs);
  }
};

template <int N> struct Loaded {
  Pack<Scale, N> scale;
  Pack<Shift, N> shift;
};

struct Prologue {
  Vectors<Scale, SCALE_RUN> scale;
  Vectors<Shift, SHIFT_RUN> shift;

  template <int N> DEVICE Loaded<N> load(uint64 sample, uint64 channel) const {
    Loaded<N> loaded = {};
    if (SCALED) loaded.scale = scale.load<N>(sample, channel);
    if (SHIFTED) loaded.shift = shift.load<N>(sample, channel);
    return loaded;
  }

  template <class E, int N> DEVICE Pack<E, N> apply(const Loaded<N>& loaded, Pack<E, N> x) const {
    const auto shifted = [&](int j) {
      const Acc<E> scaled = widen(x.v[j]) * widen(loaded.scale.v[j]);
      return SHIFTED ? scaled + widen(loaded.shift.v[j]) : scaled;
    };
#if ARCH >= 800
    if constexpr (SCALED && sizeof(E) == 2 && N > 1) {  // two at a time
      Words<E, N> pairs = reinterpret<Words<E, N>>(x);
#pragma unroll
      for (int i = 0; i < N / 2; i++) {
        if constexpr (same<E, float16> && same<Scale, E> && !SHIFTED && !RECTIFIED)
          pairs.v[i] = multiply_half_pair(pairs.v[i], reinterpret<Words<E, N>>(loaded.scale).v[i]);
        else
          pairs.v[i] = round_pair<same<E, bfloat16>, RECTIFIED>(shifted(2 * i), shifted(2 * i + 1));
      }
      return reinterpret<Pack<E, N>>(pairs);
    }
#endif
#pragma unroll
    for (int j = 0; SCALED && j < N; j++) x.v[j] = narrow<E>(RECTIFIED ? relu(shifted(j)) : shifted(j));
    return x;
  }
};

}  // namespace before
