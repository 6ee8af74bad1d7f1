// op.Map, in the order of the output's memory.
#include "map.cuh"

struct Params {
  uint64 n, packs;
  View<TO> out;
  Inputs in;
};

extern "C" __global__ void __launch_bounds__(THREADS) safednn_map(Params p) {
  const Run run = deal((Index)blockIdx.x * (THREADS * V), p.n, threadIdx.x, THREADS, p.packs);
  if (run.valid(0)) emit(p.in, p.in.load(run), p.out, run);
}
