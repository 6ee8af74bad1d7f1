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

// The compiler splits the copy of a pack of small elements into several accesses, but not that of words.
template <class E, int N> DEVICE Pack<E, N> load_pack(const Pack<E, N>* from) {
  if constexpr (sizeof(E) * N < 4) return *from;
  else return reinterpret<Pack<E, N>>(Pack<uint32, sizeof(E) * N / 4>(*(const Pack<uint32, sizeof(E) * N / 4>*)from));
}

template <class E, int N> DEVICE void store_pack(Pack<E, N>* to, const Pack<E, N>& v) {
  if constexpr (sizeof(E) * N < 4) *to = v;
  else *(Pack<uint32, sizeof(E) * N / 4>*)to = reinterpret<Pack<uint32, sizeof(E) * N / 4>>(v);
}
