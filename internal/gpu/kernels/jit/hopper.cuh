// The inline PTX of sm_90 alone: the copy engine, its barriers, and products by warpgroups, which are four warps.
// Shared memory is named by 32-bit addresses.
#pragma once
#include "common.cuh"

// TensorMap is a driver.TensorMap as CUDA encodes it. The copy engine reads it from a GRID_CONSTANT parameter.
struct alignas(64) TensorMap { uint64 opaque[16]; };

DEVICE uint32 shared_address(const void* pointer) { return (uint32)__cvta_generic_to_shared(pointer); }

// elected is true in one lane of a whole warp. Unlike a test of the lane, it lets the compiler use uniform registers.
DEVICE bool elected() {
  uint32 chosen;
  asm volatile("{ .reg .pred chosen; elect.sync _|chosen, 0xffffffff; selp.b32 %0, 1, 0, chosen; }" : "=r"(chosen));
  return chosen;
}

// Barrier is 8 bytes. A phase of it ends once a number of threads, and all the bytes that they announced, have arrived.
struct Barrier {
  uint32 address;

  DEVICE void prepare(uint32 threads) const { asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" :: "r"(address), "r"(threads) : "memory"); }
  DEVICE void arrive() const { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" :: "r"(address) : "memory"); }
  DEVICE void announce(uint32 bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" :: "r"(address), "r"(bytes) : "memory");
  }

  // await waits for the end of the current phase, unless the one before has this parity. Before phase 0 comes an odd one.
  DEVICE void await(uint32 parity) const {
    asm volatile("{ .reg .pred ended; again: mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1; @!ended bra again; }"
                 :: "r"(address), "r"(parity) : "memory");
  }
};

// publish_shared orders the thread's writes to shared memory before what the copy engine and the tensor cores do there.
DEVICE void publish_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// sync_threads is __syncthreads for some whole warps, under a name from 1 to 15.
template <int COUNT> DEVICE void sync_threads(uint32 name) { asm volatile("bar.sync %0, %1;" :: "r"(name), "n"(COUNT) : "memory"); }

// A warpgroup gives up all but some registers of each thread, or waits until it can have that many.
template <int COUNT> DEVICE void shed_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" :: "n"(COUNT)); }
template <int COUNT> DEVICE void claim_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" :: "n"(COUNT)); }

DEVICE void prefetch_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" :: "l"(&map) : "memory"); }

// copy_box starts to copy the box that begins at some coordinates, the innermost first. Its bytes arrive at a barrier.
#define COPY_TENSOR(form, coordinates, ...)                                                                                     \
  asm volatile("cp.async.bulk.tensor." form ".shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, " coordinates ";" \
               :: "r"(to), "l"(&map), "r"(full.address), __VA_ARGS__ : "memory")
DEVICE void copy_box(uint32 to, const TensorMap& map, Barrier full, int i, int j) {
  COPY_TENSOR("2d", "{%3, %4}], [%2]", "r"(i), "r"(j));
}
DEVICE void copy_box(uint32 to, const TensorMap& map, Barrier full, int i, int j, int k) {
  COPY_TENSOR("3d", "{%3, %4, %5}], [%2]", "r"(i), "r"(j), "r"(k));
}
DEVICE void copy_box(uint32 to, const TensorMap& map, Barrier full, int c, int w, int h, int d, int n) {
  COPY_TENSOR("5d", "{%3, %4, %5, %6, %7}], [%2]", "r"(c), "r"(w), "r"(h), "r"(d), "r"(n));
}

// copy_windows is copy_box for a map with Pixels. It takes where the first window starts, and the tap's distance from there.
typedef unsigned short TapDistance;
DEVICE void copy_windows(uint32 to, const TensorMap& map, Barrier full, int c, int w, int h, int n, TapDistance right, TapDistance down) {
  COPY_TENSOR("4d.im2col", "{%3, %4, %5, %6}], [%2], {%7, %8}", "r"(c), "r"(w), "r"(h), "r"(n), "h"(right), "h"(down));
}
DEVICE void copy_windows(uint32 to, const TensorMap& map, Barrier full, int c, int w, int h, int d, int n, TapDistance right, TapDistance down,
                         TapDistance back) {
  COPY_TENSOR("5d.im2col", "{%3, %4, %5, %6, %7}], [%2], {%8, %9, %10}", "r"(c), "r"(w), "r"(h), "r"(d), "r"(n), "h"(right), "h"(down), "h"(back));
}
#undef COPY_TENSOR

// Matrix is an operand of start_product: see jit.WarpgroupProduct.
struct Matrix {
  uint32 low, high;

  // from returns the descriptor of the part that starts some bytes further on. The swizzle follows the address, so that
  // may be at any row.
  DEVICE uint64 from(uint32 bytes) const { return (uint64)high << 32 | low + bytes / 16; }
};

// matrix describes what the copy engine left at an address: rows of ROW_BYTES, with EIGHT_ROWS bytes from each group of
// eight to the next. In a transposed operand, NEXT_BOX bytes lead to the next 64 columns.
template <int ROW_BYTES, int EIGHT_ROWS, int NEXT_BOX = 16> DEVICE Matrix matrix(uint32 address) {
  constexpr uint32 swizzle = ROW_BYTES == 128 ? 1 : ROW_BYTES == 64 ? 2 : 3;
  return {(NEXT_BOX / 16 << 16) + address % (1 << 18) / 16, swizzle << 30 | EIGHT_ROWS / 16};
}

// Products are started between open_products and commit_products, which makes them a group.
DEVICE void open_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// await_products waits for all but the latest PENDING groups.
template <int PENDING> DEVICE void await_products() { asm volatile("wgmma.wait_group.sync.aligned %0;" :: "n"(PENDING) : "memory"); }

// pin keeps the compiler from moving a use of the sums to before this point. Warp w of the four holds the 16 rows
// from 16w, and sum[4j] to sum[4j+3] are c of mma_16x8x16 for the columns from 8j.
template <int N> DEVICE void pin(float (&sum)[N]) {
#pragma unroll
  for (int i = 0; i < N; i++) asm volatile("" : "+f"(sum[i]) :: "memory");
}

// store_shared makes sure of a single store.
DEVICE void store_shared(void* to, Pack<uint32, 4> w) {
  asm volatile("st.shared.v4.b32 [%0], {%1,%2,%3,%4};" :: "r"(shared_address(to)), "r"(w.v[0]), "r"(w.v[1]), "r"(w.v[2]), "r"(w.v[3]) : "memory");
}

// store_matrices undoes load_matrices.
DEVICE void store_matrices(void* to, const uint32 (&a)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1,%2,%3,%4};"
               :: "r"(shared_address(to)), "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]) : "memory");
}
