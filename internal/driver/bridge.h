// What Go calls: go_SYMBOL for every entry of api.h, and the few jobs that need several calls in one crossing.
#pragma once

#include <stdbool.h>
#include <stdlib.h>

#include "types.h"

#include "api.h"
#include "nccl_api.h"

// outcome is how a call ended. It is all zero on success.
typedef struct {
  int code;
  const char *call;
  char *text; // the library's explanation, which the receiver frees; may be null
} outcome;

#define SPREAD(...) __VA_ARGS__

// A guarded call runs in the context `bound`, or on the thread as it is if that is zero.
#define X(result, symbol, params, args) outcome go_##symbol(CUcontext bound, SPREAD params);
GUARDED_API(X) NCCL_API(X)
#undef X

#define X(result, symbol, params, args) result go_##symbol params;
PLAIN_API(X) NCCL_PLAIN_API(X)
#undef X

// load maps a library for good and returns the loader's name for it. With `resident` it maps nothing new.
// On failure it returns null and sets *reason, which the receiver frees.
const char *load(const char *name, bool resident, void **library, char **reason);

// Each of these resolves one library's table, and returns the first symbol that is missing, or null.
const char *bind_cuda(void *library);
const char *bind_cudnn(void *library);
const char *bind_nvrtc(void *library);
const char *bind_blas(void *library);
const char *bind_nvtx(void *library);
const char *bind_nccl(void *library);

// listen_to_driver collects the driver's reasons for refusals, if it gives any.
void listen_to_driver(void);
bool names_kernels(void);

typedef struct {
  outcome outcome;
  CUcontext context;
  CUdeviceptr start;
  size_t size;
  unsigned kind, managed;
  int ordinal;
} inspection;

inspection inspect(CUcontext bound, CUdeviceptr address);

// These follow program.go.
enum { STEP_KERNEL, STEP_ENGINE, STEP_COPY, STEP_SET, STEP_GRAPH };
enum { MAX_ARGS = 512, MAX_MAPS = 4 };

outcome run(CUcontext bound, CUstream stream, cudnnHandle_t handle, const uint64_t *words, size_t nwords,
            const uint64_t *slots, size_t nslots, CUdeviceptr marker, uint32_t value, bool captured);
