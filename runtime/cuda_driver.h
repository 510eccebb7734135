// The CUDA driver, as far as the runtime uses it. It is loaded when first needed, so neither building nor linking the
// runtime needs the toolkit. The tests compare these declarations with the toolkit's own.
#pragma once

#include "runtime/context.h"

typedef unsigned CudaResult;
typedef unsigned long long CudaAddress;
typedef unsigned long long CudaId; // of a context or an allocation. Unlike a handle, it is never reused
typedef struct CUctx_st *CudaContext;
typedef struct CUmod_st *CudaModule;
typedef struct CUfunc_st *CudaFunction;
typedef struct CUstream_st *CudaStream;
typedef struct CUevent_st *CudaEvent;
typedef struct CUgraph_st *CudaGraph;
typedef struct CUgraphNode_st *CudaNode;
typedef struct CUuserObject_st *CudaUserObject;
typedef struct CUgraphEdgeData_st CudaEdgeData;

enum {
    CUDA_OUT_OF_MEMORY = 2,
    CUDA_CAPABILITY_MAJOR = 75,
    CUDA_CAPABILITY_MINOR = 76,
    CUDA_MOST_DYNAMIC_SHARED_BYTES = 8,
    CUDA_EVENT_WITHOUT_TIMING = 2,
    CUDA_PINNED_FOR_ALL_CONTEXTS = 1,
    CUDA_POINTER_BUFFER_ID = 7,
    CUDA_POINTER_DEVICE_ORDINAL = 9,
    CUDA_STREAM_NON_BLOCKING = 1,
    CUDA_PER_THREAD_STREAM = 2, // a handle
    CUDA_WAIT_EXTERNAL = 1,
    CUDA_CAPTURE_ACTIVE = 1,
    CUDA_CAPTURE_MODE_RELAXED = 2,
    CUDA_ADD_DEPENDENCIES = 0,
    CUDA_SET_DEPENDENCIES = 1,
    CUDA_NO_DESTRUCTOR_SYNC = 1,
    CUDA_MOVE_USER_OBJECT = 1,
    CUDA_PROGRAMMATIC_STREAM_SERIALIZATION = 6,
    CUDA_MULTIPROCESSOR_COUNT = 16,
    CUDA_MAP_UINT16 = 1,
    CUDA_MAP_SWIZZLE_128 = 3,
    CUDA_MAP_L2_PROMOTION_128 = 2,
};

struct CUtensorMap_st; // the toolkit's name for CudaTensorMap
typedef struct CudaTensorMap {
    _Alignas(128) uint64_t opaque[16];
} CudaTensorMap;

typedef struct CudaLaunchAttribute {
    unsigned id;
    _Alignas(8) int value[16];
} CudaLaunchAttribute;

struct CUlaunchConfig_st; // the toolkit's name for CudaLaunchConfig
typedef struct CudaLaunchConfig {
    unsigned grid[3], block[3], shared_bytes;
    CudaStream stream;
    const CudaLaunchAttribute *attributes;
    unsigned attribute_count;
} CudaLaunchConfig;

// X(symbol, parameters)
#define CUDA_FUNCTIONS(X)                                                                                              \
    X(cuInit, (unsigned))                                                                                              \
    X(cuGetErrorString, (CudaResult, const char **))                                                                   \
    X(cuDeviceGet, (int *, int))                                                                                       \
    X(cuDeviceGetAttribute, (int *, unsigned, int))                                                                    \
    X(cuDevicePrimaryCtxRetain, (CudaContext *, int))                                                                  \
    X(cuCtxGetCurrent, (CudaContext *))                                                                                \
    X(cuCtxSetCurrent, (CudaContext))                                                                                  \
    X(cuCtxPushCurrent_v2, (CudaContext))                                                                              \
    X(cuCtxPopCurrent_v2, (CudaContext *))                                                                             \
    X(cuCtxGetDevice, (int *))                                                                                         \
    X(cuCtxGetId, (CudaContext, CudaId *))                                                                             \
    X(cuThreadExchangeStreamCaptureMode, (unsigned *))                                                                 \
    X(cuModuleLoadData, (CudaModule *, const void *))                                                                  \
    X(cuModuleUnload, (CudaModule))                                                                                    \
    X(cuModuleGetFunction, (CudaFunction *, CudaModule, const char *))                                                 \
    X(cuFuncSetAttribute, (CudaFunction, unsigned, int))                                                               \
    X(cuLaunchKernelEx, (const struct CUlaunchConfig_st *, CudaFunction, void **, void **))                            \
    X(cuTensorMapEncodeTiled,                                                                                          \
      (struct CUtensorMap_st *, unsigned, unsigned, void *, const uint64_t *, const uint64_t *, const unsigned *,      \
       const unsigned *, unsigned, unsigned, unsigned, unsigned))                                                      \
    X(cuMemAlloc_v2, (CudaAddress *, size_t))                                                                          \
    X(cuMemFree_v2, (CudaAddress))                                                                                     \
    X(cuMemHostAlloc, (void **, size_t, unsigned))                                                                     \
    X(cuMemFreeHost, (void *))                                                                                         \
    X(cuPointerGetAttribute, (void *, unsigned, CudaAddress))                                                          \
    X(cuMemcpyAsync, (CudaAddress, CudaAddress, size_t, CudaStream))                                                   \
    X(cuMemsetD8Async, (CudaAddress, unsigned char, size_t, CudaStream))                                               \
    X(cuMemsetD32Async, (CudaAddress, unsigned, size_t, CudaStream))                                                   \
    X(cuStreamCreate, (CudaStream *, unsigned))                                                                        \
    X(cuStreamDestroy_v2, (CudaStream))                                                                                \
    X(cuStreamSynchronize, (CudaStream))                                                                               \
    X(cuStreamGetCaptureInfo_v3,                                                                                       \
      (CudaStream, unsigned *, uint64_t *, CudaGraph *, const CudaNode **, const CudaEdgeData **, size_t *))           \
    X(cuStreamUpdateCaptureDependencies_v2, (CudaStream, CudaNode *, const CudaEdgeData *, size_t, unsigned))          \
    X(cuStreamWaitEvent, (CudaStream, CudaEvent, unsigned))                                                            \
    X(cuEventCreate, (CudaEvent *, unsigned))                                                                          \
    X(cuEventRecord, (CudaEvent, CudaStream))                                                                          \
    X(cuEventSynchronize, (CudaEvent))                                                                                 \
    X(cuEventDestroy_v2, (CudaEvent))                                                                                  \
    X(cuGraphAddEventRecordNode, (CudaNode *, CudaGraph, const CudaNode *, size_t, CudaEvent))                         \
    X(cuGraphRetainUserObject, (CudaGraph, CudaUserObject, unsigned, unsigned))                                        \
    X(cuUserObjectCreate, (CudaUserObject *, void *, void (*)(void *), unsigned, unsigned))                            \
    X(cuUserObjectRelease, (CudaUserObject, unsigned))

typedef struct CudaDriver {
#define X(symbol, parameters) CudaResult(*symbol) parameters; // NOLINT(bugprone-macro-parentheses)
    CUDA_FUNCTIONS(X)
#undef X
} CudaDriver;

// ---- cuda_driver.c

extern CudaDriver tdsl_cuda_driver;

// Loads the driver into `tdsl_cuda_driver`, once. Returns NULL, or the reason why it is unusable.
const char *tdsl_cuda_load_driver(void);
// Loads the driver. If the thread has no current CUDA context, the first device's primary one becomes current.
bool tdsl_cuda_ensure_context(tdsl_context *call);

// Returns whether `result` is success. If not, it fails the call, unless that has failed already.
bool tdsl_cuda_check_result(tdsl_context *call, const char *symbol, CudaResult result);
#define CUDA_UNCONDITIONAL(call, symbol, ...)                                                                          \
    tdsl_cuda_check_result(call, #symbol, tdsl_cuda_driver.symbol(__VA_ARGS__))
// Calls the driver, unless the call has failed already. True if neither has failed.
#define CUDA(call, symbol, ...) (!(call)->status && CUDA_UNCONDITIONAL(call, symbol, __VA_ARGS__))

// For functions that allocate, free or block. In the default capture mode they would fail during any thread's stream
// capture, and invalidate it. CALL_RELAXED returns the driver's result, and CUDA_RELAXED is like CUDA.
#define CALL_RELAXED(symbol, ...)                                                                                      \
    (tdsl_cuda_relax_capture_mode(), tdsl_cuda_restore_capture_mode(tdsl_cuda_driver.symbol(__VA_ARGS__)))
#define CUDA_RELAXED(call, symbol, ...)                                                                                \
    (!(call)->status && tdsl_cuda_check_result(call, #symbol, CALL_RELAXED(symbol, __VA_ARGS__)))
void tdsl_cuda_relax_capture_mode(void);
CudaResult tdsl_cuda_restore_capture_mode(CudaResult result); // returns `result`

// ---- cuda_memory.c

typedef struct CudaAllocation {
    CudaAddress address; // 0 if nothing was allocated
    tdsl_device device;  // TDSL_CUDA or TDSL_PINNED
    CudaContext context; // the host may have destroyed it since
    CudaId context_id, buffer_id;
} CudaAllocation;

// Allocates in the current CUDA context. `bytes` is not 0.
bool tdsl_cuda_allocate(tdsl_context *call, tdsl_device device, size_t bytes, CudaAllocation *allocation);
// No queued work may use the memory. It does nothing if the allocation's context has been destroyed.
void tdsl_cuda_free(const CudaAllocation *allocation);
// Makes the allocation's context current until tdsl_cuda_pop_context(). False if that context has been destroyed.
bool tdsl_cuda_push_context(const CudaAllocation *allocation);
void tdsl_cuda_pop_context(void);
