// Types at compile time, and packs moved as plain words.
#pragma once
#include "common.cuh"

// A kernel's element type, and how many elements a thread takes at once.
#ifdef ELEMENT
typedef ELEMENT T;
#endif
#ifdef WIDTH
constexpr int V = WIDTH;
#endif

constexpr int THREADS = 256;  // in every block

template <class T, class U> constexpr bool same = false;
template <class T> constexpr bool same<T, T> = true;

template <class To, class From> DEVICE To reinterpret(const From& from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

// Words is the bytes of a pack. The compiler can lose the alignment of a pack of other elements, and split its copy.
template <class E, int N> using Words = Pack<uint32, sizeof(E) * N / 4>;

template <class E, int N> DEVICE Pack<E, N> load_pack(const Pack<E, N>* from) {
  if constexpr (N == 1) {
    return *from;
  } else {
    const Words<E, N> words = *(const Words<E, N>*)from;
    return reinterpret<Pack<E, N>>(words);
  }
}

// Only the built-in vector types make sure of a single store.
template <class E, int N> DEVICE void store_pack(Pack<E, N>* to, const Pack<E, N>& v) {
  if constexpr (N == 1) {
    *to = v;
  } else {
    const Words<E, N> w = reinterpret<Words<E, N>>(v);
    if constexpr (sizeof w == 4) *(uint32*)to = w.v[0];
    if constexpr (sizeof w == 8) *(uint2*)to = make_uint2(w.v[0], w.v[1]);
    if constexpr (sizeof w >= 16) ((uint4*)to)[0] = make_uint4(w.v[0], w.v[1], w.v[2], w.v[3]);
    if constexpr (sizeof w == 32) ((uint4*)to)[1] = make_uint4(w.v[4], w.v[5], w.v[6], w.v[7]);
  }
}
