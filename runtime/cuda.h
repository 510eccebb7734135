// What the runtime's CUDA files share. A function that returns a bool or a pointer fails the call with false or NULL.
#pragma once

#include "runtime/cuda_abi.h"
#include "runtime/cuda_driver.h"

#include <semaphore.h>

// ---- cuda_module.c

// A module in one CUDA context. All threads and all contexts of the runtime's share it.
typedef struct LoadedModule {
    struct LoadedModule *next;
    uint64_t hash;
    CudaModule handle;
    CudaAllocation constants;
    bool allows_dependent_launch; // each kernel begins with griddepcontrol.wait
    int sm_count;
    struct LoadedKernel {
        CudaFunction function;
        int parameter_count, threads;
        int tensor_map_count; // 0 unless the image has TMA. If it is not, the blocks are persistent
    } kernels[];
} LoadedModule;

const LoadedModule *tdsl_cuda_find_module(CudaId context_id, uint64_t hash); // NULL if it is not loaded
// Loads it into the current CUDA context, whose ID is `context_id`.
const LoadedModule *tdsl_cuda_load_module(tdsl_context *call, CudaId context_id, const tdsl_cuda_module *module,
                                          const void *constants);

// ---- cuda_tensor_map.c

// Fails the call if the driver rejects the tensor at `address`.
bool tdsl_cuda_encode_tensor_map(tdsl_context *call, const tdsl_cuda_tensor_map *description, int64_t address,
                                 CudaTensorMap *map);

// ---- cuda_resources.c

typedef struct Workspace {
    struct Workspace *previous; // smaller, but a graph may still use it
    CudaAllocation memory;
    size_t bytes;
    bool is_captured;
} Workspace;

// The driver objects of one binding. A captured graph refers to them, so they can outlive the binding and its context's
// allocator.
typedef struct CudaResources {
    struct CudaResources *next;
    CudaAllocation state; // a tdsl_cuda_fault, then a tdsl_cuda_random
    Workspace *workspace;
    CudaEvent last_use;         // recorded after each call, and after each replay of a captured one
    CudaStream internal_stream; // for accesses to `state` outside a call, when the host's stream may be destroyed
    atomic_int captured_graph_count;
    sem_t destroyed_graph_count;
    bool is_released;
} CudaResources;

CudaResources *tdsl_cuda_create_resources(tdsl_context *call); // in the current CUDA context
// Frees them now or, if a graph refers to them, in the first tdsl_cuda_collect_resources() after its destruction.
void tdsl_cuda_release_resources(CudaResources *resources);
void tdsl_cuda_collect_resources(void);
// Keeps the resources until `graph`, its clones and its instantiations are destroyed.
bool tdsl_cuda_retain_for_graph(tdsl_context *call, CudaResources *resources, CudaGraph graph);
// Replaces the workspace with one of at least `min_bytes`. It waits for the earlier calls.
bool tdsl_cuda_grow_workspace(tdsl_context *call, CudaResources *resources, size_t min_bytes);
// Waits for every call and replay that any of the runtime's contexts has queued in the current CUDA context, whose ID
// is `context_id`. Returns whether a graph that can still be replayed was captured there.
bool tdsl_cuda_drain_context(CudaId context_id);

// ---- cuda_binding.c

// What one of the runtime's contexts holds in one CUDA context.
struct tdsl_cuda_binding {
    tdsl_cuda_binding *next;
    CudaResources *resources;
    uint64_t stream_version;     // the context's at the last call
    uint64_t capture_id;         // of the last captured call
    CudaNode capture_tail;       // that call's last node, or NULL
    bool has_captured_rng;       // a captured call generates random numbers
    bool has_top_level;          // the file of such a call has a top-level seed
    tdsl_random_state top_level; // that of the first such file

    // The call in progress
    bool is_capturing;
    bool follows_kernel; // the stream's last work is one of the runtime's kernels, which the next may overlap
    const LoadedModule *module;
    tdsl_cuda_addresses addresses;
    void *fetched;
    size_t fetched_bytes;
};

static inline CudaAddress tdsl_cuda_get_random_address(const tdsl_cuda_binding *binding) {
    return binding->resources->state.address + sizeof(tdsl_cuda_fault);
}

// The binding for the current CUDA context, ready to queue work on the context's stream. It becomes `call->cuda`.
tdsl_cuda_binding *tdsl_cuda_bind(tdsl_context *call);
// Fails the call if `is_capturing`. `operation` is such as "wait for the device".
bool tdsl_cuda_require_no_capture(tdsl_context *call, bool is_capturing, const char *operation);
// Waits for `stream`, which follows the binding's work, and fails the call with any fault that the work found.
bool tdsl_cuda_wait(tdsl_context *call, const tdsl_cuda_binding *binding, CudaStream stream);

// ---- cuda_stream.c

typedef struct CudaCapture {
    unsigned status; // 0 if the stream is not being captured, and then the other fields are unset
    uint64_t id;
    CudaGraph graph;
    const CudaNode *dependencies; // of the next captured node
    const CudaEdgeData *edge_data;
    size_t dependency_count;
} CudaCapture;

CudaResult tdsl_cuda_query_capture(CudaStream stream, CudaCapture *capture);
// These two enclose a call's work on the context's stream, and order it after all of the binding's earlier work.
bool tdsl_cuda_begin_work(tdsl_context *call, tdsl_cuda_binding *binding, const CudaCapture *capture);
void tdsl_cuda_end_work(tdsl_context *call);
// Returns the binding's internal stream, ordered after all of its earlier work.
CudaStream tdsl_cuda_acquire_internal_stream(tdsl_context *call, const tdsl_cuda_binding *binding);

// ---- cuda_random.c, for tdsl_device_hooks

void tdsl_cuda_reset_replays(tdsl_context *call);
uint64_t tdsl_cuda_count_replays(tdsl_context *call);
