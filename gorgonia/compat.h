// Lets gorgonia.org/cu v0.9.6 and its dnn package build on CUDA 12 or 13 and cuDNN 9:
//
//   CGO_CFLAGS="-O2 -g -include /path/to/compat.h" go build
//
// That flag reaches every cgo package in the build, assembly files included. safednn's own declares CUDA for itself.
#if !defined(SAFEDNN_GORGONIA_COMPAT_H) && !defined(__ASSEMBLER__) && !defined(SAFEDNN_OWN_DECLARATIONS)
#define SAFEDNN_GORGONIA_COMPAT_H

// The first header of the C library fixes its features, and here that is before a package can ask for GNU's.
#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#include <features.h>
#undef _GNU_SOURCE
#endif

#include <cuda.h>
#include <cudnn.h>

#if CUDA_VERSION >= 13000
// CUDA 13 gave these names new parameters. The driver still exports the earlier functions.
#undef cuCtxCreate
#undef cuMemAdvise
#undef cuMemPrefetchAsync
#undef cuGraphAddDependencies
#undef cuGraphGetEdges
#define cuCtxCreate cuCtxCreate_v2
CUresult cuCtxCreate(CUcontext *, unsigned int, CUdevice);
CUresult cuMemAdvise(CUdeviceptr, size_t, CUmem_advise, CUdevice);
CUresult cuMemPrefetchAsync(CUdeviceptr, size_t, CUdevice, CUstream);
CUresult cuGraphAddDependencies(CUgraph, const CUgraphNode *, const CUgraphNode *, size_t);
CUresult cuGraphGetEdges(CUgraph, CUgraphNode *, CUgraphNode *, size_t *);
#endif

#if CUDNN_MAJOR >= 9
// cuDNN 9 has no algorithm descriptors and none of these RNN calls. Here they exist, and refuse.
typedef struct {
  union {
    int convFwdAlgo, convBwdFilterAlgo, convBwdDataAlgo, RNNAlgo, CTCLossAlgo;
  } algo;
} cudnnAlgorithm_t;
typedef struct removedAlgorithm *cudnnAlgorithmDescriptor_t;
typedef struct removedPerformance *cudnnAlgorithmPerformance_t;
typedef struct removedPlan *cudnnPersistentRNNPlan_t;

#define REMOVED(name, ...) \
  static inline cudnnStatus_t name(__VA_ARGS__) { return CUDNN_STATUS_NOT_SUPPORTED; }
REMOVED(cudnnCreateAlgorithmDescriptor, cudnnAlgorithmDescriptor_t *d)
REMOVED(cudnnSetAlgorithmDescriptor, cudnnAlgorithmDescriptor_t d, cudnnAlgorithm_t a)
REMOVED(cudnnDestroyAlgorithmDescriptor, cudnnAlgorithmDescriptor_t d)
REMOVED(cudnnCreateAlgorithmPerformance, cudnnAlgorithmPerformance_t *p, int n)
REMOVED(cudnnSetAlgorithmPerformance, cudnnAlgorithmPerformance_t p, cudnnAlgorithmDescriptor_t d, cudnnStatus_t s, float t, size_t m)
REMOVED(cudnnDestroyAlgorithmPerformance, cudnnAlgorithmPerformance_t *p, int n)
REMOVED(cudnnCreatePersistentRNNPlan, cudnnRNNDescriptor_t r, int batch, cudnnDataType_t t, cudnnPersistentRNNPlan_t *p)
REMOVED(cudnnSetPersistentRNNPlan, cudnnRNNDescriptor_t r, cudnnPersistentRNNPlan_t p)
REMOVED(cudnnDestroyPersistentRNNPlan, cudnnPersistentRNNPlan_t p)
REMOVED(cudnnSetRNNMatrixMathType, cudnnRNNDescriptor_t r, cudnnMathType_t t)
#undef REMOVED
#endif

#endif
