// What generated code calls to run on a GPU, between tdsl_begin_v1() and tdsl_end(). It is part of abi.h's version.
//
//     const tdsl_cuda_addresses *at = tdsl_cuda_prepare_call(call, module, constants, workspace_bytes);
//     if (!at)
//         return tdsl_end(call);
//     tdsl_cuda_launch(call, kernel, arguments, block_count);
//     return tdsl_end(call);
#pragma once

#include "runtime/abi.h"

#pragma GCC visibility push(default)

// A file's device code is one run of bytes: this header, its images, its kernels, and what their offsets point to.
typedef struct tdsl_cuda_module {
    uint64_t hash; // of all the rest, and of the constants
    int64_t image_count, kernel_count, constant_bytes;
} tdsl_cuda_module;

// Of those that a GPU can run, the first that the driver loads is used.
typedef struct tdsl_cuda_image {
    int64_t offset;
    int64_t capability; // 80 for 8.0
    int64_t is_ptx;
    int64_t has_tma; // it is for sm_90a
} tdsl_cuda_image;

typedef struct tdsl_cuda_kernel {
    int64_t name_offset;
    int64_t parameter_count;  // each of eight bytes
    int64_t tensor_map_count; // the parameters that follow those, in an image that has TMA
    int64_t threads;
} tdsl_cuda_kernel;

enum {
    TDSL_CUDA_ALIGNMENT = 16,
    TDSL_CUDA_SHARED_BYTES = 99 << 10, // what a block can have on every GPU since Ampere
    TDSL_CUDA_WHERE_BYTES = 504,
    TDSL_CUDA_DEPENDENT_LAUNCH_CAPABILITY = 90, // from this on, each kernel of an image waits for the one before it
    TDSL_CUDA_TMA_THREADS = 384,                // and the next: the block of a kernel that takes tensor maps
    TDSL_CUDA_TMA_SHARED_BYTES = 225 << 10,
    TDSL_CUDA_MAX_MAP_RANK = 5,
};

// A row-major tensor of 16-bit elements, whose boxes TMA copies with the 128-byte swizzle. The innermost axis is first.
typedef struct tdsl_cuda_tensor_map {
    int64_t parameter; // the index of the kernel's parameter that has its address
    int64_t rank, extents[TDSL_CUDA_MAX_MAP_RANK], box[TDSL_CUDA_MAX_MAP_RANK];
} tdsl_cuda_tensor_map;

// In device memory. A kernel that finds it set does nothing.
typedef struct tdsl_cuda_fault {
    int64_t is_set;
    int64_t values[TDSL_MESSAGE_WORDS]; // this and what follows are the arguments of tdsl_fault_formatted()
    char where[TDSL_CUDA_WHERE_BYTES], pieces[TDSL_MESSAGE_PIECE_BYTES];
} tdsl_cuda_fault;

// In device memory, where the kernel tdsl_draw_on_device keeps it.
typedef struct tdsl_cuda_random {
    int64_t drawn[2];     // as tdsl_advance_rng() returns
    int64_t seed, offset; // the host's state, when last told
    int64_t replays;      // the draws of replayed graphs, which the host has not counted
} tdsl_cuda_random;

typedef struct tdsl_cuda_addresses {
    uint64_t workspace, constants, fault, random;
} tdsl_cuda_addresses;

// For a checked entry: fails the call unless an accepted DLTensor is on the device that the call will run on.
tdsl_status tdsl_cuda_check_device(tdsl_context *call, const char *name, const void *dl_tensor);

// Finds the CUDA context, loads the module into it if need be, and makes room. NULL if this failed the call.
const tdsl_cuda_addresses *tdsl_cuda_prepare_call(tdsl_context *call, const tdsl_cuda_module *module,
                                                  const void *constants, int64_t workspace_bytes);

// The arguments are the bytes of shared memory, the kernel's own, and a tdsl_cuda_tensor_map for each of its tensor
// maps. It does nothing in a failed call.
void tdsl_cuda_launch(tdsl_context *call, int64_t kernel, const int64_t *arguments, int64_t block_count);

// Like tdsl_advance_rng(), with the module's copy of tdsl_draw_on_device as `kernel`. It may fail the call.
void tdsl_cuda_advance_rng(tdsl_context *call, int64_t kernel, const tdsl_random_state *top_level);

// Waits for the device, and gives a copy of its bytes that lasts until the next. NULL if the call has failed.
const void *tdsl_cuda_fetch(tdsl_context *call, uint64_t address, int64_t bytes);

#pragma GCC visibility pop
