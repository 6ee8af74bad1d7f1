//go:build cgo && linux

#define _GNU_SOURCE
#include "bridge.h"

#include <dlfcn.h>
#include <link.h>
#include <stdio.h>
#include <string.h>

static struct {
#define X(result, symbol, params, args) result(*symbol) params;
  GUARDED_API(X) PLAIN_API(X) NCCL_API(X) NCCL_PLAIN_API(X)
#undef X
} api;

const char *load(const char *name, bool resident, void **library, char **reason) {
  // RTLD_NOW makes a missing symbol an error here, where lazy binding would end the process later.
  struct link_map *map;
  *library = dlopen(name, RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE | (resident ? RTLD_NOLOAD : 0));
  if (*library && dlinfo(*library, RTLD_DI_LINKMAP, &map) == 0) return map->l_name;
  const char *text = dlerror();
  *reason = text ? strdup(text) : NULL;
  return NULL;
}

#define WANT(result, symbol, params, args) api.symbol = dlsym(library, #symbol);
#define NEED(result, symbol, params, args) \
  if (!(api.symbol = dlsym(library, #symbol))) return #symbol;

const char *bind_cuda(void *library) { CUDA_API(NEED) CUDA_OPTIONAL_API(WANT) return NULL; }
const char *bind_cudnn(void *library) { CUDNN_API(NEED) CUDNN_PLAIN_API(NEED) return NULL; }
const char *bind_nvrtc(void *library) { NVRTC_API(NEED) return NULL; }
const char *bind_blas(void *library) { BLAS_API(NEED) return NULL; }
const char *bind_nvtx(void *library) { RANGE_API(NEED) return NULL; }
const char *bind_nccl(void *library) { NCCL_API(NEED) NCCL_PLAIN_API(NEED) return NULL; }

bool names_kernels(void) { return api.cuFuncGetName && api.cuKernelGetName; }

// The driver's latest complaint on this thread, since the crossing began.
static __thread char complaint[512];

static void hear(void *data, CUlogLevel level, char *message, size_t length) {
  (void)data;
  // The line that closes each refusal only repeats its code.
  if (level != CU_LOG_LEVEL_ERROR || memmem(message, length, "Returning ", 10)) return;
  snprintf(complaint, sizeof complaint, "%.*s", (int)length, message);
}

void listen_to_driver(void) {
  CUlogsCallbackHandle handle;
  if (api.cuLogsRegisterCallback) api.cuLogsRegisterCallback(hear, NULL, &handle);
}

// explain runs straight after a failure, before another call or goroutine replaces the thread's explanations.
static __attribute__((cold, noinline)) outcome explain(int code, const char *call) {
  char text[2048 + sizeof complaint] = "";
  bool cudnn = strncmp(call, "cudnn", 5) == 0;
  if (cudnn) api.cudnnGetLastErrorString(text, 2048);
  // cuDNN also makes driver calls that it expects to fail, so the driver is quoted only for a failed execution.
  if (complaint[0] && (!cudnn || code >= CUDNN_STATUS_EXECUTION_FAILED)) {
    size_t n = strlen(text);
    snprintf(text + n, sizeof text - n, "%s%s", n ? "; " : "", complaint);
  }
  return (outcome){code, call, text[0] ? strdup(text) : NULL};
}

static inline outcome judge(int code, const char *call) { return code ? explain(code, call) : (outcome){0}; }

#define CALL(symbol, ...) judge(api.symbol(__VA_ARGS__), #symbol)

// visit is what a crossing has to put back on its thread.
typedef struct {
  CUcontext previous;
  CUstreamCaptureMode mode;
  bool switched, relaxed;
} visit;

// enter binds a context. It also relaxes the thread's capture mode: otherwise a call that CUDA thinks unsafe
// would invalidate a capture that another library has open.
static inline outcome enter(visit *v, CUcontext context) {
  complaint[0] = 0;
  *v = (visit){.mode = CU_STREAM_CAPTURE_MODE_RELAXED};
  if (!context) return (outcome){0};
  outcome o = CALL(cuCtxGetCurrent, &v->previous);
  if (!o.code && v->previous != context) {
    o = CALL(cuCtxSetCurrent, context);
    v->switched = !o.code;
  }
  if (!o.code) v->relaxed = api.cuThreadExchangeStreamCaptureMode(&v->mode) == 0;
  return o;
}

static inline void leave(visit *v) {
  if (v->relaxed) api.cuThreadExchangeStreamCaptureMode(&v->mode);
  if (v->switched) api.cuCtxSetCurrent(v->previous);
}

#define X(result, symbol, params, args)                 \
  outcome go_##symbol(CUcontext bound, SPREAD params) { \
    visit thread;                                       \
    outcome o = enter(&thread, bound);                  \
    if (!o.code) o = judge(api.symbol args, #symbol);   \
    leave(&thread);                                     \
    return o;                                           \
  }
GUARDED_API(X) NCCL_API(X)
#undef X

#define X(result, symbol, params, args) \
  result go_##symbol params { return api.symbol args; }
PLAIN_API(X) NCCL_PLAIN_API(X)
#undef X

inspection inspect(CUcontext bound, CUdeviceptr address) {
  inspection i = {0};
  CUpointer_attribute names[] = {CU_POINTER_ATTRIBUTE_CONTEXT,    CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
                                 CU_POINTER_ATTRIBUTE_RANGE_SIZE, CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
                                 CU_POINTER_ATTRIBUTE_IS_MANAGED, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL};
  void *values[] = {&i.context, &i.start, &i.size, &i.kind, &i.managed, &i.ordinal};
  i.outcome = go_cuPointerGetAttributes(bound, sizeof names / sizeof *names, names, values, address);
  return i;
}

// execute makes a new variant pack each time, because a plan is shared between streams and a pack is not.
static outcome execute(cudnnHandle_t handle, cudnnBackendDescriptor_t plan, const uint64_t *args, size_t nargs) {
  uint64_t ids[MAX_ARGS / 2], addresses[MAX_ARGS / 2];
  size_t n = (nargs - 1) / 2;
  for (size_t i = 0; i < n; i++) {
    ids[i] = args[1 + 2 * i];
    addresses[i] = args[2 + 2 * i];
  }
  cudnnBackendDescriptor_t pack;
  outcome o = CALL(cudnnBackendCreateDescriptor, CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR, &pack);
  if (o.code) return o;
  o = CALL(cudnnBackendSetAttribute, pack, CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, CUDNN_TYPE_INT64, n, ids);
  if (!o.code)
    o = CALL(cudnnBackendSetAttribute, pack, CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, CUDNN_TYPE_VOID_PTR, n, addresses);
  if (!o.code) o = CALL(cudnnBackendSetAttribute, pack, CUDNN_ATTR_VARIANT_PACK_WORKSPACE, CUDNN_TYPE_VOID_PTR, 1, args);
  if (!o.code) o = CALL(cudnnBackendFinalize, pack);
  if (!o.code) o = CALL(cudnnBackendExecute, handle, plan, pack);
  api.cudnnBackendDestroyDescriptor(pack);
  return o;
}

// step is the layout that NewProgram writes. Its tensor maps follow its arguments.
typedef struct {
  uint64_t kind, target, grid[3], block[3], shared, early, nargs, nmaps;
  struct {
    uint64_t slot, add;
  } args[];
} step;

// tensor_map is the layout that TensorMap.appendTo writes.
typedef struct {
  uint64_t rank, pixels, sizes[5], strides[5];
  struct {
    int64_t box, step, lower, upper;
  } axes[5];
} tensor_map;

static const tensor_map *maps_of(const step *s) { return (const tensor_map *)(s->args + s->nargs); }

static outcome encode(CUtensorMap *map, const tensor_map *m, uint64_t address) {
  uint32_t box[5], steps[5];
  int lower[5], upper[5];
  for (int i = 0; i < 5; i++)
    box[i] = m->axes[i].box, steps[i] = m->axes[i].step, lower[i] = m->axes[i].lower, upper[i] = m->axes[i].upper;
  CUtensorMapSwizzle swizzle = box[0] == 16   ? CU_TENSOR_MAP_SWIZZLE_32B
                               : box[0] == 32 ? CU_TENSOR_MAP_SWIZZLE_64B
                                              : CU_TENSOR_MAP_SWIZZLE_128B;
  if (m->pixels)
    return CALL(cuTensorMapEncodeIm2col, map, CU_TENSOR_MAP_DATA_TYPE_UINT16, m->rank, (void *)address, m->sizes,
                m->strides + 1, lower + 1, upper + 1, box[0], m->pixels, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle,
                CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  return CALL(cuTensorMapEncodeTiled, map, CU_TENSOR_MAP_DATA_TYPE_UINT16, m->rank, (void *)address, m->sizes,
              m->strides + 1, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
              CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
}

static outcome malformed(const char *why) { return (outcome){CUDA_ERROR_INVALID_VALUE, "Run", strdup(why)}; }

// A graph can hold an early launch from CUDA 12.3, which also brought the names.
static bool captures_early_launches(void) { return names_kernels(); }

// launch encodes the tensor maps each time, as they hold addresses. CUDA copies them with the other parameter.
static outcome launch(const step *s, CUstream stream, uint64_t *args, bool captured) {
  CUtensorMap maps[MAX_MAPS];
  for (size_t i = 0; i < s->nmaps; i++) {
    outcome o = encode(maps + i, maps_of(s) + i, args[s->nargs - s->nmaps + i]);
    if (o.code) return o;
  }
  void *params[] = {args, maps};
  if (!s->early || !captured || !captures_early_launches())
    return CALL(cuLaunchKernel, s->target, s->grid[0], s->grid[1], s->grid[2], s->block[0], s->block[1], s->block[2],
                s->shared, stream, params, NULL);
  CUlaunchAttribute early = {.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, .value = {1}};
  CUlaunchConfig how = {s->grid[0], s->grid[1], s->grid[2], s->block[0], s->block[1], s->block[2], s->shared, stream, &early, 1};
  return CALL(cuLaunchKernelEx, &how, s->target, params, NULL);
}

static outcome queue(const step *s, CUstream stream, cudnnHandle_t handle, const uint64_t *slots, size_t nslots, bool captured) {
  static const uint64_t fewest[] = {[STEP_ENGINE] = 1, [STEP_COPY] = 3, [STEP_SET] = 3, [STEP_GRAPH] = 1};
  if (s->kind > STEP_GRAPH || s->nargs < fewest[s->kind] + s->nmaps || s->nargs > MAX_ARGS || s->nmaps > MAX_MAPS)
    return malformed("a step has the wrong kind or number of arguments");
  uint64_t a[MAX_ARGS];
  for (size_t i = 0; i < s->nargs; i++) {
    uint64_t slot = s->args[i].slot;
    if (slot && slot >= nslots) return malformed("a step reads a slot that the call does not have");
    a[i] = (slot ? slots[slot] : 0) + s->args[i].add;
  }
  switch (s->kind) {
  case STEP_KERNEL:
    return launch(s, stream, a, captured);
  case STEP_ENGINE:
    return execute(handle, s->target, a, s->nargs);
  case STEP_COPY:
    return CALL(cuMemcpyAsync, a[0], a[1], a[2], stream);
  case STEP_SET:
    return CALL(cuMemsetD8Async, a[0], a[1], a[2], stream);
  default:
    return CALL(cuGraphLaunch, a[0], stream);
  }
}

outcome run(CUcontext bound, CUstream stream, cudnnHandle_t handle, const uint64_t *words, size_t nwords,
            const uint64_t *slots, size_t nslots, CUdeviceptr marker, uint32_t value, bool captured) {
  visit thread;
  outcome o = enter(&thread, bound);
  if (o.code) return o;
  for (size_t at = 0; at < nwords && !o.code;) {
    const step *s = (const step *)(words + at);
    o = queue(s, stream, handle, slots, nslots, captured);
    at = (const uint64_t *)(maps_of(s) + s->nmaps) - words;
  }
  if (marker) {
    CUresult written = api.cuStreamWriteValue32_v2(stream, marker, value, 0);
    if (!o.code) o = judge(written, "cuStreamWriteValue32_v2");
  }
  leave(&thread);
  return o;
}
