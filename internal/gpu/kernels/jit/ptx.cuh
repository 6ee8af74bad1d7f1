// The inline PTX, but for that of hopper.cuh. Kernels include no CUDA headers, which a machine without the toolkit lacks.
#pragma once

// ARCH is the architecture whose code is chosen: the GPU's, unless it imitates an older one.
#ifndef ARCH
#define ARCH __CUDA_ARCH__
#endif

// GRID_CONSTANT lets a kernel take its parameter's address without a copy in each thread.
#if ARCH >= 700
#define GRID_CONSTANT __grid_constant__
#else
#define GRID_CONSTANT
#endif

__device__ __forceinline__ float half_to_float(unsigned short h) {
  float f;
  asm("cvt.f32.f16 %0, %1;" : "=f"(f) : "h"(h));
  return f;
}

__device__ __forceinline__ unsigned short float_to_half(float f) {
  unsigned short h;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(h) : "f"(f));
  return h;
}

__device__ __forceinline__ unsigned short float_to_bfloat(float f) {
#if ARCH >= 800
  unsigned short h;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(h) : "f"(f));
  return h;
#else
  unsigned bits = __float_as_uint(f);
  return f != f ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
#endif
}

// quick_exp2 is within two units in the last place, and gives 0 in place of a subnormal number.
__device__ __forceinline__ float quick_exp2(float f) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(f));
  return f;
}

// quick_reciprocal is within one unit in the last place, if f and the result are normal numbers.
__device__ __forceinline__ float quick_reciprocal(float f) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(f));
  return f;
}

__device__ __forceinline__ unsigned long long global_nanos() {
  unsigned long long t;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(t));
  return t;
}

// await_previous waits until the kernel before this one has ended. Only one that is launched early gets here sooner.
__device__ __forceinline__ void await_previous() {
#if ARCH >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// admit_next lets the next kernel start, if it is launched early, once all blocks of this one have got here.
__device__ __forceinline__ void admit_next() {
#if ARCH >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// larger_or_nan passes a NaN in a on.
__device__ __forceinline__ float larger_or_nan(float a, float b) {
#if ARCH >= 800
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
#else
  return a < b ? b : a;
#endif
}

#if ARCH >= 800
// The larger of each of two pairs of packed values, or NaN if either is.
__device__ __forceinline__ unsigned max_half_pair(unsigned a, unsigned b) {
  asm("max.NaN.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

__device__ __forceinline__ unsigned max_bfloat_pair(unsigned a, unsigned b) {
  asm("max.NaN.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

__device__ __forceinline__ unsigned multiply_half_pair(unsigned a, unsigned b) {
  asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

// round_pair packs two neighbours as float16 or bfloat16. Its ReLU passes NaN on.
template <bool BFLOAT, bool WITH_RELU> __device__ __forceinline__ unsigned round_pair(float first, float second) {
  unsigned pair;
#define ROUND(form) asm("cvt.rn." form "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first))
  if (!BFLOAT && WITH_RELU) ROUND("relu.f16");
  if (!BFLOAT && !WITH_RELU) ROUND("f16");
  if (BFLOAT && WITH_RELU) ROUND("relu.bf16");
  if (BFLOAT && !WITH_RELU) ROUND("bf16");
#undef ROUND
  return pair;
}
#endif

// mma_16x8x16 adds the product of a 16x16 and a 16x8 matrix of float16 or bfloat16 to a 16x8 one, across a whole warp.
// It needs sm_80. With r = lane/4 and i = 2*(lane%4), each word holds two neighbours along the axis that is summed:
// a0 to a3 start at (r, i), (r+8, i), (r, i+8) and (r+8, i+8), and b0 and b1 at (i, r) and (i+8, r).
// c is the elements (r, i), (r, i+1), (r+8, i) and (r+8, i+1).
template <bool BFLOAT>
__device__ __forceinline__ void mma_16x8x16(float (&c)[4], unsigned a0, unsigned a1, unsigned a2, unsigned a3, unsigned b0, unsigned b1) {
#define MMA(types)                                                                                                  \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." types ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
               : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3]) : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1))
  if (BFLOAT) {
    MMA("bf16.bf16");
  } else {
    MMA("f16.f16");
  }
#undef MMA
}

// float_to_tf32 rounds an operand of mma_16x8x8, which would otherwise truncate it. It needs sm_80.
__device__ __forceinline__ unsigned float_to_tf32(float f) {
  unsigned bits;
#if ARCH >= 900  // one instruction, where the other form takes two
  asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(bits) : "f"(f));
#else
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(f));
#endif
  return bits;
}

// mma_16x8x8 is mma_16x8x16 for a 16x8 and an 8x8 matrix of TF32. With j = lane%4, a0 to a3 are the elements (r, j),
// (r+8, j), (r, j+4) and (r+8, j+4), and b0 and b1 are (j, r) and (j+4, r).
__device__ __forceinline__ void mma_16x8x8(float (&c)[4], unsigned a0, unsigned a1, unsigned a2, unsigned a3, unsigned b0, unsigned b1) {
  asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
               : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3]) : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
}

// prefetch_line starts to bring the line of an address in global memory into the L2 cache.
__device__ __forceinline__ void prefetch_line(const void* at) { asm volatile("prefetch.global.L2 [%0];" :: "l"(__cvta_generic_to_global(at))); }

// load_passing reads 16 aligned bytes of global memory, which the L2 cache then gives up before any others. It needs sm_80.
__device__ __forceinline__ void load_passing(unsigned (&words)[4], const void* from) {
  unsigned long long policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  asm volatile("ld.global.L2::cache_hint.v4.u32 {%0,%1,%2,%3}, [%4], %5;"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3]) : "l"(__cvta_generic_to_global(from)), "l"(policy));
}

// copy_async starts to copy 16 aligned bytes from global to shared memory, or to write zeros unless valid. It needs sm_80.
__device__ __forceinline__ void copy_async(void* to, const void* from, bool valid) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
               :: "r"((unsigned)__cvta_generic_to_shared(to)), "l"(__cvta_generic_to_global(from)), "r"(valid ? 16 : 0) : "memory");
}

// copy_word_async is the same for four bytes.
__device__ __forceinline__ void copy_word_async(void* to, const void* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" :: "r"((unsigned)__cvta_generic_to_shared(to)), "l"(__cvta_generic_to_global(from)) : "memory");
}

// commit_copies makes a group, which may be empty, of the copies that the thread has started since its last group.
__device__ __forceinline__ void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// await_copies waits for all but the thread's latest PENDING groups.
template <int PENDING> __device__ __forceinline__ void await_copies() { asm volatile("cp.async.wait_group %0;" :: "n"(PENDING) : "memory"); }

// load_matrices reads a0 to a3 of mma_16x8x16 from shared memory, across a whole warp. Each lane gives the aligned
// address of eight elements: those of row lane%16 from column 8*(lane/16).
__device__ __forceinline__ void load_matrices(unsigned (&a)[4], const void* from) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(a[0]), "=r"(a[1]), "=r"(a[2]), "=r"(a[3]) : "r"((unsigned)__cvta_generic_to_shared(from)) : "memory");
}

// load_transposed reads four 8x8 matrices from shared memory, across a whole warp. Lane 8*m + j gives the aligned address
// of row j of matrix m. With r and i as in mma_16x8x16, word m gets the elements (i, r) and (i+1, r) of that matrix.
__device__ __forceinline__ void load_transposed(unsigned (&a)[4], const void* from) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(a[0]), "=r"(a[1]), "=r"(a[2]), "=r"(a[3]) : "r"((unsigned)__cvta_generic_to_shared(from)) : "memory");
}
