// One-thread kernels that mark and hold a stream.
#include "common.cuh"

struct MarkParams {
  volatile uint32* address;
  uint64 value;
};

extern "C" __global__ void safednn_mark(MarkParams p) {
  await_previous();
  *p.address = p.value;
}

struct DelayParams {
  const volatile uint32* released;
  uint64 nanos;
};

extern "C" __global__ void safednn_delay(DelayParams p) {
  await_previous();
  for (uint64 start = global_nanos(); !*p.released && global_nanos() - start < p.nanos;) {}
}
