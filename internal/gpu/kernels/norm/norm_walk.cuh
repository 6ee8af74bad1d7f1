// How a block passes over its part of the tensors.
//
// A thread stays in the same channels, so that their coefficients and sums stay in registers, and takes VECTOR
// elements from each of its rows. Those are as many columns of a dense matrix or, with PLANES, all in one column:
// a channel of a channels-first tensor, whose rows are the vectors of its planes. MIXED allows transposed operands.
#pragma once
#include "bits.cuh"
#include "norm.cuh"

constexpr int RESIDENT = 2;  // blocks on a multiprocessor
constexpr int LANES = PLANES ? 1 : VECTOR;  // the columns of a thread

// in_flight is how many rows a thread loads before it uses one: enough to cover the latency of memory.
DEVICE constexpr int in_flight(int operands) { return MIXED ? 2 : operands < 12 ? 12 / operands : 1; }

// Vector keeps half types in pairs until they are used. As 16-bit values they would take a register each.
template <class E, bool PAIRED = sizeof(E) == 2 && VECTOR != 1> struct alignas(sizeof(E) * VECTOR) VectorOf {
  E elements[VECTOR];
  DEVICE Real operator[](int i) const { return widen(elements[i]); }
};
template <class E> struct alignas(sizeof(E) * VECTOR) VectorOf<E, true> {
  uint32 pairs[sizeof(E) * VECTOR / 4];
  DEVICE Real operator[](int i) const { return widen(E{(unsigned short)(pairs[i / 2] >> i % 2 * 16)}); }
};
typedef VectorOf<T> Vector;

DEVICE T* address(const Params& p, const Tensor& t, int64 offset) {
  if (MIXED && t.transposed) {
    int64 within = offset % (p.outer * p.inner);
    offset += within % p.inner * p.outer + within / p.inner - within;
  }
  return t.data + offset;
}

DEVICE Vector load(const Params& p, const Tensor& t, int64 offset) { return *(const Vector*)address(p, t, offset); }

// rounded returns value(0) to value(VECTOR-1) as they are stored.
template <class F> DEVICE Pack<T, VECTOR> rounded(F value) {
  Pack<T, VECTOR> pack;
#pragma unroll
  for (int i = 0; i < VECTOR; i++) pack.v[i] = narrow<T>(value(i));
  return pack;
}

template <class F> DEVICE void store(const Params& p, const Tensor& t, int64 offset, F value) {
  store_pack((Pack<T, VECTOR>*)address(p, t, offset), rounded(value));
}

// Cursor steps through the offsets of a thread's rows.
struct Cursor {
  int64 offset, jump;
  int64 place, advance, plane, skip;  // with PLANES: where it is in a plane, and the gap between planes

  DEVICE int64 next() {
    int64 at = offset;
    offset += jump;
    if (PLANES && (place += advance) >= plane) place -= plane, offset += skip;
    return at;
  }
};

// Walk is a thread's work. The first pass of a direction goes DOWN from the end of the tensor, which its producer
// wrote last, and the second comes back up, so that each starts on what is still in the L2 cache.
//
// Apart from that, thread i owns the block's i-th column: it alone reads or writes what belongs to the channel.
template <bool DOWN> struct Walk {
  const Params& p;
  int x, y;
  int rows;  // that are left
  Cursor cursor;
  bool owner;
  bool chief;                       // it is the first of all that own a column in its channel
  int64 batch, channel, statistic;  // of the column that it owns
  Pair* partial;                    // where the block's sums of that column go

  DEVICE explicit Walk(const Params& p) : p(p) {
    const Tiling& t = p.tiling;
    uint32 block = DOWN ? gridDim.x - 1 - blockIdx.x : blockIdx.x, width = t.width, depth = t.depth;
    uint32 tiles = t.tiles, parts = t.parts, part = block / tiles % parts;
    batch = block / tiles / parts;
    x = PLANES ? threadIdx.x / depth : threadIdx.x % width;
    y = PLANES ? threadIdx.x % depth : threadIdx.x / width;

    int64 left = (int64)(block % tiles) * width * LANES, column = left + threadIdx.x;
    int64 run = PLANES ? column : column / t.run, fold = PLANES ? 0 : run / p.channels;
    int64 copy = PLANES ? 0 : column + (fold - run) * t.run;  // among the columns of its channel
    owner = threadIdx.x < width * LANES && column < t.columns;
    chief = owner && copy == 0 && part == 0;
    channel = run - fold * p.channels;
    statistic = batch * p.groups + channel / p.group;
    partial = p.partials + (batch * p.channels + channel) * p.shares + copy * parts + part;

    int64 first = left + x * LANES, row = (int64)part * depth + y, stride = t.parts * depth, sign = DOWN ? -1 : 1;
    rows = first < t.columns && y < depth ? t.steps - (row + (t.steps - 1) * stride >= t.rows) : 0;
    if (PLANES) {
      int64 plane = p.inner, place = row * VECTOR % plane, advance = stride * VECTOR % plane;
      int64 start = batch * p.length + first * plane + (DOWN ? p.length - t.pitch + plane - VECTOR : 0);
      cursor = {start + sign * (row * VECTOR / plane * t.pitch + place), sign * (stride * VECTOR / plane * t.pitch + advance),
                place, advance, plane, sign * (t.pitch - plane)};
    } else {
      cursor = {batch * p.length + (DOWN ? t.rows - 1 - row : row) * t.pitch + first, sign * stride * t.pitch};
    }
    await_previous();
  }

  // round calls fetch(slot, offset) for the next N rows, or those that are left, and only then use(slot, offset).
  template <int N, class F, class U> DEVICE void round(F fetch, U use) {
    Cursor ahead = cursor;
#pragma unroll
    for (int slot = 0; slot < N; slot++) {
      int64 offset = ahead.next();
      if (slot < rows) fetch(slot, offset);
    }
#pragma unroll
    for (int slot = 0; slot < N; slot++) {
      int64 offset = cursor.next();
      if (slot < rows) use(slot, offset);
    }
    rows -= N;
  }

  // share gives every thread the values of the owners of its columns.
  template <class V> DEVICE void share(const V& owned, V (&lanes)[LANES]) const {
    __shared__ V table[THREADS];
    if (owner) table[threadIdx.x % LANES * (THREADS / LANES) + threadIdx.x / LANES] = owned;
    __syncthreads();
#pragma unroll
    for (int lane = 0; lane < LANES; lane++) lanes[lane] = table[lane * (THREADS / LANES) + x];
  }

  // gather adds up the threads of each column in a fixed tree, and returns the result to its owner.
  template <class V> DEVICE V gather(V (&lanes)[LANES]) const {
    __shared__ V table[LANES][THREADS];
    int across = PLANES ? p.tiling.depth : 1, down = PLANES ? 1 : p.tiling.width;
    for (int live = p.tiling.depth, kept; live > 0; live = kept) {
      kept = live > 1 ? (live + 1) / 2 : 0;
      if (y >= kept && y < live) {
#pragma unroll
        for (int lane = 0; lane < LANES; lane++) table[lane][threadIdx.x] = lanes[lane];
      }
      __syncthreads();
      if (kept > 0 && y + kept < live) {
#pragma unroll
        for (int lane = 0; lane < LANES; lane++) lanes[lane].add(table[lane][threadIdx.x + kept * down]);
      }
    }
    return table[threadIdx.x % LANES][owner ? threadIdx.x / LANES * across : 0];
  }
};
