// Every function that is called in CUDA, NVRTC, NVTX and cuDNN: X(result, symbol, (parameters), (arguments)).
// A symbol carries its version, so it means the same in every driver. The tests walk these tables with NVIDIA's
// headers in place of types.h.
#pragma once

// Every CUDA 12 and 13 driver has these.
#define CUDA_API(X)                                                                                                    \
  X(CUresult, cuInit, (unsigned flags), (flags))                                                                       \
  X(CUresult, cuDriverGetVersion, (int *version), (version))                                                           \
  X(CUresult, cuDeviceGetCount, (int *count), (count))                                                                 \
  X(CUresult, cuDeviceGet, (CUdevice *d, int ordinal), (d, ordinal))                                                   \
  X(CUresult, cuDeviceGetName, (char *name, int size, CUdevice d), (name, size, d))                                    \
  X(CUresult, cuDeviceGetAttribute, (int *value, CUdevice_attribute a, CUdevice d), (value, a, d))                     \
  X(CUresult, cuDeviceTotalMem_v2, (size_t *bytes, CUdevice d), (bytes, d))                                            \
  X(CUresult, cuDevicePrimaryCtxRetain, (CUcontext *c, CUdevice d), (c, d))                                            \
  X(CUresult, cuDevicePrimaryCtxRelease_v2, (CUdevice d), (d))                                                         \
  X(CUresult, cuCtxGetCurrent, (CUcontext *c), (c))                                                                    \
  X(CUresult, cuCtxSetCurrent, (CUcontext c), (c))                                                                     \
  X(CUresult, cuCtxGetDevice, (CUdevice *d), (d))                                                                      \
  X(CUresult, cuThreadExchangeStreamCaptureMode, (CUstreamCaptureMode *mode), (mode))                                  \
  X(CUresult, cuMemGetInfo_v2, (size_t *available, size_t *total), (available, total))                                 \
  X(CUresult, cuMemAlloc_v2, (CUdeviceptr *p, size_t n), (p, n))                                                       \
  X(CUresult, cuMemFree_v2, (CUdeviceptr p), (p))                                                                      \
  X(CUresult, cuMemPoolCreate, (CUmemoryPool *pool, const CUmemPoolProps *props), (pool, props))                       \
  X(CUresult, cuMemPoolDestroy, (CUmemoryPool pool), (pool))                                                           \
  X(CUresult, cuMemAllocFromPoolAsync, (CUdeviceptr *p, size_t n, CUmemoryPool pool, CUstream s), (p, n, pool, s))     \
  X(CUresult, cuMemFreeAsync, (CUdeviceptr p, CUstream s), (p, s))                                                     \
  X(CUresult, cuMemHostAlloc, (void **host, size_t n, unsigned flags), (host, n, flags))                               \
  X(CUresult, cuMemHostGetDevicePointer_v2, (CUdeviceptr *p, void *host, unsigned flags), (p, host, flags))            \
  X(CUresult, cuMemFreeHost, (void *host), (host))                                                                     \
  X(CUresult, cuPointerGetAttributes, (unsigned n, CUpointer_attribute *names, void **values, CUdeviceptr p),          \
    (n, names, values, p))                                                                                             \
  X(CUresult, cuMemcpyAsync, (CUdeviceptr to, CUdeviceptr from, size_t n, CUstream s), (to, from, n, s))               \
  X(CUresult, cuMemsetD8Async, (CUdeviceptr to, unsigned char value, size_t n, CUstream s), (to, value, n, s))         \
  X(CUresult, cuStreamCreate, (CUstream *s, unsigned flags), (s, flags))                                               \
  X(CUresult, cuStreamDestroy_v2, (CUstream s), (s))                                                                   \
  X(CUresult, cuStreamGetCtx, (CUstream s, CUcontext *c), (s, c))                                                      \
  X(CUresult, cuStreamQuery, (CUstream s), (s))                                                                        \
  X(CUresult, cuStreamSynchronize, (CUstream s), (s))                                                                  \
  X(CUresult, cuStreamWaitEvent, (CUstream s, CUevent e, unsigned flags), (s, e, flags))                               \
  X(CUresult, cuStreamWriteValue32_v2, (CUstream s, CUdeviceptr p, uint32_t v, unsigned flags), (s, p, v, flags))      \
  X(CUresult, cuStreamBeginCapture_v2, (CUstream s, CUstreamCaptureMode mode), (s, mode))                              \
  X(CUresult, cuStreamEndCapture, (CUstream s, CUgraph *g), (s, g))                                                    \
  X(CUresult, cuEventCreate, (CUevent *e, unsigned flags), (e, flags))                                                 \
  X(CUresult, cuEventDestroy_v2, (CUevent e), (e))                                                                     \
  X(CUresult, cuEventRecord, (CUevent e, CUstream s), (e, s))                                                          \
  X(CUresult, cuEventSynchronize, (CUevent e), (e))                                                                    \
  X(CUresult, cuEventElapsedTime, (float *millis, CUevent start, CUevent end), (millis, start, end))                   \
  X(CUresult, cuModuleLoadData, (CUmodule *m, const void *code), (m, code))                                            \
  X(CUresult, cuModuleUnload, (CUmodule m), (m))                                                                       \
  X(CUresult, cuModuleGetFunction, (CUfunction *f, CUmodule m, const char *name), (f, m, name))                        \
  X(CUresult, cuFuncGetAttribute, (int *value, CUfunction_attribute a, CUfunction f), (value, a, f))                   \
  X(CUresult, cuFuncSetAttribute, (CUfunction f, CUfunction_attribute a, int value), (f, a, value))                    \
  X(CUresult, cuLaunchKernelEx, (const CUlaunchConfig *how, CUfunction f, void **params, void **extra),                \
    (how, f, params, extra))                                                                                           \
  X(CUresult, cuLaunchKernel,                                                                                          \
    (CUfunction f, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by, unsigned bz, unsigned shared,      \
     CUstream s, void **params, void **extra),                                                                         \
    (f, gx, gy, gz, bx, by, bz, shared, s, params, extra))                                                             \
  X(CUresult, cuTensorMapEncodeTiled,                                                                                  \
    (CUtensorMap *map, CUtensorMapDataType t, uint32_t rank, void *p, const uint64_t *sizes, const uint64_t *strides,  \
     const uint32_t *box, const uint32_t *steps, CUtensorMapInterleave i, CUtensorMapSwizzle s,                        \
     CUtensorMapL2promotion l2, CUtensorMapFloatOOBfill fill),                                                         \
    (map, t, rank, p, sizes, strides, box, steps, i, s, l2, fill))                                                     \
  X(CUresult, cuTensorMapEncodeIm2col,                                                                                 \
    (CUtensorMap *map, CUtensorMapDataType t, uint32_t rank, void *p, const uint64_t *sizes, const uint64_t *strides,  \
     const int *lower, const int *upper, uint32_t channels, uint32_t pixels, const uint32_t *steps,                    \
     CUtensorMapInterleave i, CUtensorMapSwizzle s, CUtensorMapL2promotion l2, CUtensorMapFloatOOBfill fill),          \
    (map, t, rank, p, sizes, strides, lower, upper, channels, pixels, steps, i, s, l2, fill))                          \
  X(CUresult, cuGraphCreate, (CUgraph *g, unsigned flags), (g, flags))                                                 \
  X(CUresult, cuGraphDestroy, (CUgraph g), (g))                                                                        \
  X(CUresult, cuGraphAddChildGraphNode, (CUgraphNode *node, CUgraph g, const CUgraphNode *after, size_t n, CUgraph c), \
    (node, g, after, n, c))                                                                                            \
  X(CUresult, cuGraphGetNodes, (CUgraph g, CUgraphNode *nodes, size_t *n), (g, nodes, n))                              \
  X(CUresult, cuGraphNodeGetType, (CUgraphNode node, CUgraphNodeType *t), (node, t))                                   \
  X(CUresult, cuGraphChildGraphNodeGetGraph, (CUgraphNode node, CUgraph *g), (node, g))                                \
  X(CUresult, cuGraphKernelNodeGetParams_v2, (CUgraphNode node, CUDA_KERNEL_NODE_PARAMS_v2 *p), (node, p))             \
  X(CUresult, cuGraphInstantiateWithFlags, (CUgraphExec *x, CUgraph g, unsigned long long flags), (x, g, flags))       \
  X(CUresult, cuGraphLaunch, (CUgraphExec x, CUstream s), (x, s))                                                      \
  X(CUresult, cuGraphExecDestroy, (CUgraphExec x), (x))

// The names came with CUDA 12.3, and the log with 12.9.
#define CUDA_OPTIONAL_API(X)                                                                                           \
  X(CUresult, cuFuncGetName, (const char **name, CUfunction f), (name, f))                                             \
  X(CUresult, cuKernelGetName, (const char **name, CUkernel k), (name, k))                                             \
  X(CUresult, cuLogsRegisterCallback, (CUlogsCallback f, void *data, CUlogsCallbackHandle *h), (f, data, h))

#define CUDNN_API(X)                                                                                                   \
  X(cudnnStatus_t, cudnnCreate, (cudnnHandle_t *h), (h))                                                               \
  X(cudnnStatus_t, cudnnDestroy, (cudnnHandle_t h), (h))                                                               \
  X(cudnnStatus_t, cudnnSetStream, (cudnnHandle_t h, CUstream s), (h, s))                                              \
  X(cudnnStatus_t, cudnnBackendCreateDescriptor, (cudnnBackendDescriptorType_t t, cudnnBackendDescriptor_t *d),        \
    (t, d))                                                                                                            \
  X(cudnnStatus_t, cudnnBackendDestroyDescriptor, (cudnnBackendDescriptor_t d), (d))                                   \
  X(cudnnStatus_t, cudnnBackendSetAttribute,                                                                           \
    (cudnnBackendDescriptor_t d, cudnnBackendAttributeName_t a, cudnnBackendAttributeType_t t, int64_t n,              \
     const void *values),                                                                                              \
    (d, a, t, n, values))                                                                                              \
  X(cudnnStatus_t, cudnnBackendGetAttribute,                                                                           \
    (cudnnBackendDescriptor_t d, cudnnBackendAttributeName_t a, cudnnBackendAttributeType_t t, int64_t room,           \
     int64_t *n, void *values),                                                                                        \
    (d, a, t, room, n, values))                                                                                        \
  X(cudnnStatus_t, cudnnBackendFinalize, (cudnnBackendDescriptor_t d), (d))                                            \
  X(cudnnStatus_t, cudnnBackendExecute,                                                                                \
    (cudnnHandle_t h, cudnnBackendDescriptor_t plan, cudnnBackendDescriptor_t pack), (h, plan, pack))

// These need no context and leave no explanation.
#define CUDNN_PLAIN_API(X)                                                                                             \
  X(size_t, cudnnGetVersion, (void), ())                                                                               \
  X(size_t, cudnnGetCudartVersion, (void), ())                                                                         \
  X(size_t, cudnnGetMaxDeviceVersion, (void), ())                                                                      \
  X(cudnnStatus_t, cudnnCnnVersionCheck, (void), ())                                                                   \
  X(void, cudnnGetLastErrorString, (char *text, size_t size), (text, size))

#define NVRTC_API(X)                                                                                                   \
  X(nvrtcResult, nvrtcVersion, (int *major, int *minor), (major, minor))                                               \
  X(nvrtcResult, nvrtcGetNumSupportedArchs, (int *n), (n))                                                             \
  X(nvrtcResult, nvrtcGetSupportedArchs, (int *archs), (archs))                                                        \
  X(nvrtcResult, nvrtcCreateProgram,                                                                                   \
    (nvrtcProgram *p, const char *source, const char *name, int n, const char *const *texts,                           \
     const char *const *names),                                                                                        \
    (p, source, name, n, texts, names))                                                                                \
  X(nvrtcResult, nvrtcDestroyProgram, (nvrtcProgram *p), (p))                                                          \
  X(nvrtcResult, nvrtcCompileProgram, (nvrtcProgram p, int n, const char *const *options), (p, n, options))            \
  X(nvrtcResult, nvrtcGetProgramLogSize, (nvrtcProgram p, size_t *size), (p, size))                                    \
  X(nvrtcResult, nvrtcGetProgramLog, (nvrtcProgram p, char *log), (p, log))                                            \
  X(nvrtcResult, nvrtcGetCUBINSize, (nvrtcProgram p, size_t *size), (p, size))                                         \
  X(nvrtcResult, nvrtcGetCUBIN, (nvrtcProgram p, char *code), (p, code))                                               \
  X(const char *, nvrtcGetErrorString, (nvrtcResult r), (r))

// Only cuDNN computes with cuBLASLt. The tests check this against the library, whose header they do not have.
#define BLAS_API(X) X(size_t, cublasLtGetVersion, (void), ())

// NVTX is optional, so the tests do not have its header.
#define RANGE_API(X)                                                                                                   \
  X(int, nvtxRangePushA, (const char *name), (name))                                                                   \
  X(int, nvtxRangePop, (void), ())

#define GUARDED_API(X) CUDA_API(X) CUDA_OPTIONAL_API(X) CUDNN_API(X)
#define PLAIN_API(X) CUDNN_PLAIN_API(X) NVRTC_API(X) BLAS_API(X) RANGE_API(X)
