// How a kernel applies an op.Epilogue to its results before it stores them.
//
// In Go, e := b.Epilogue(key) gives e.Headers for Launch.Generated, and e.Fields for a member of the kernel's Params:
//
//   #include "epilogue.cuh"
//   struct Params { ...; fused::Epilogue epilogue; };
//
//   Pack<T, N> results = ...;  // the operation's own, with its bias, residual and ReLU, and rounded to T
//   store_pack(to, p.epilogue.apply(p.epilogue.load<N>(position), results));
//
// The N results are neighbours in the output, which is dense, and position is the first one's offset there, in elements.
// N is 1, 2, 4 or 8 and divides position, and all N lie inside the output. load waits for nothing, so a kernel may call
// it early (but after await_previous) and keep the fused::Loaded<N>. With no epilogue in the key, apply changes nothing.
// If the key has the operand op.Own, apply stores its argument there, so a kernel calls it only for results that it stores.
//
// This header declares nothing outside the namespace fused. How each input is read is decided at compile time: a
// residual in one access, and a value for each channel in one access or as one element, whichever the layout allows.
#pragma once
#include "program.cuh"

namespace fused {

DEVICE uint32 high_product(uint32 a, uint32 b) { return __umulhi(a, b); }
DEVICE uint64 high_product(uint64 a, uint64 b) { return __umul64hi(a, b); }

// Held is N elements in registers. As plain words, nothing waits for their load until one is used.
template <class E, int N, bool = sizeof(E) * N % 4 == 0> struct Holder { typedef Words<E, N> type; };
template <class E, int N> struct Holder<E, N, false> { typedef Pack<E, N> type; };
template <class E, int N> using Held = typename Holder<E, N>::type;

// Operand is a tensor in which each aligned run of positions is adjacent elements or, if it repeats, one element.
// It finds them as index.cuh's Walk does, with a fixed number of jumps.
template <class E, int run, bool repeats, int jumps> struct Operand {
  E* data;
  uint64 stride;
  struct {
    struct { uint64 magic, shift; } period;
    uint64 distance;
  } jump[jumps > 0 ? jumps : 1];

  DEVICE E* address(Position i) const {
    Position offset = repeats ? 0 : run > 1 ? i : i * (Position)stride;
#pragma unroll
    for (int k = 0; k < jumps; k++)
      offset += ((high_product(i, (Position)jump[k].period.magic) + i) >> (uint32)jump[k].period.shift) * (Position)jump[k].distance;
    return data + offset;
  }

  // Values is the operand at N positions.
  template <int N> struct Values {
    static constexpr int span = run < N ? run : N, width = repeats ? 1 : span;  // the positions and elements of an access
    Held<E, width> accesses[N / span];

    DEVICE E operator[](int j) const { return reinterpret<Pack<E, width>>(accesses[j / span]).v[j % width]; }
  };

  template <int N> DEVICE Values<N> load(Position first) const {
    constexpr int span = Values<N>::span, width = Values<N>::width;
    Values<N> values;
#pragma unroll
    for (int k = 0; k < N / span; k++) values.accesses[k] = *(const Held<E, width>*)address(first + k * span);
    return values;
  }
};

template <int N> struct Loaded {
#define FUSED_VALUES(name, ...) Operand<__VA_ARGS__>::Values<N> name;
  FUSED_INPUTS(FUSED_VALUES)
#ifdef FUSED_OWN
  Position position;
#endif
};

struct Epilogue {
#define FUSED_OPERAND(name, ...) Operand<__VA_ARGS__> name;
  FUSED_INPUTS(FUSED_OPERAND)
  Scalars scalars;
#ifdef FUSED_OWN
  Head* own;
#endif

  template <int N> DEVICE Loaded<N> load(Position position) const {
#define FUSED_LOAD(name, ...) name.load<N>(position),
#ifdef FUSED_OWN
    return {FUSED_INPUTS(FUSED_LOAD) position};
#else
    return {FUSED_INPUTS(FUSED_LOAD)};
#endif
  }

  template <int N> DEVICE Pack<Result, N> apply(const Loaded<N>& loaded, const Pack<Head, N>& head) const {
#define FUSED_ELEMENT(name, ...) , loaded.name[j]
#ifdef FUSED_OWN
    store_pack((Pack<Head, N>*)(own + loaded.position), head);
#endif
    Pack<Result, N> results;
#pragma unroll
    for (int j = 0; j < N; j++) results.v[j] = stored(evaluate(scalars, head.v[j] FUSED_INPUTS(FUSED_ELEMENT)));
    return results;
  }

  // With no steps, evaluate gives the head as it is.
  template <class N> static DEVICE Result stored(N value) {
    if constexpr (same<N, Result>) return value;
    else return convert<Result>(value);
  }
};

}  // namespace fused
