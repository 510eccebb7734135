// The launch plan: the kernel launches and host operations of one call of a function on one target.
#pragma once

#include "ir/loops.h"
#include "ir/outline.h"
#include "support/file.h"

typedef enum {
    MEMORY_PARAMETER,    // graph->parameters[index]; a `float` is read through a pointer too
    MEMORY_RESULT,       // graph->results[index]
    MEMORY_CONSTANT,     //
    MEMORY_RANDOM_STATE, //
    MEMORY_FAULT,        // on a GPU: a tdsl_cuda_fault
    MEMORY_WORKSPACE,    // plan->slots[index]
} MemoryKind;

typedef struct Memory {
    MemoryKind kind;
    int index;
    const void *bytes; // CONSTANT
    int64_t byte_count;
} Memory;

static inline bool memory_equals(Memory a, Memory b) {
    return a.kind == b.kind && a.index == b.index && a.bytes == b.bytes;
}

// Whether `memory` is a `float` parameter, which a GPU kernel takes by value.
static inline bool memory_is_number(const Graph *graph, Memory memory) {
    return memory.kind == MEMORY_PARAMETER && graph->parameters.items[memory.index].kind == PARAMETER_FLOAT;
}

// A row-major tensor of 16-bit elements that a kernel reads by TMA, a box at a time. The innermost axis is first.
typedef struct TensorMap {
    int argument; // the index of its address in the launch's `memories`
    int rank;
    Size extents[MAX_RANK];
    int box[MAX_RANK];
} TensorMap;

// On a CPU, `function` is `void (const int64_t *arguments, int64_t task, void *scratch)`, and `arguments` has the
// addresses of `memories` and then `sizes`. Tasks run in any order, and consecutive tasks access adjacent memory.
// On a GPU the arguments are the function's parameters, and a task is a thread block.
typedef struct Launch {
    Function *function; // launches of equal kernels share one
    const char *name;
    SizeList sizes;
    LIST(Memory) memories;
    Size task_count;             // may be 0
    Size scratch_bytes;          // for each worker, aligned to 64; no computed size is in it
    Size shared_bytes;           // for each block, on a GPU
    LIST(TensorMap) tensor_maps; // the last parameters of a function with `has_tma_branch`, on sm_90a
    SizeList runtime_arguments;  // they follow `sizes`, and only the runtime reads them
    Size flops, bytes;           // for reports
} Launch;
typedef LIST(const Launch *) LaunchList;

typedef enum {
    HOST_DEFINE,    // gives `symbol` the value `size`; comes after any computed size in it has been read
    HOST_LAUNCH,    //
    HOST_READ_SIZE, // gives `symbol` the i64 at `memory`
    HOST_CHECK,     // a run-time error unless the bool at `memory` is true
    HOST_PRINT,     // the value, if there is one, is at `memory` in row-major order
    HOST_LOOP, // runs `body` for each iteration of `loop`, while the bool at `memory` is true if it has a condition
} HostOpKind;

// Two memories that exchange their addresses after each iteration of a loop. `copy` runs after an odd number of those.
typedef struct BufferSwap {
    Memory variable, spare;
    const Launch *copy;
} BufferSwap;
typedef LIST(BufferSwap) BufferSwapList;

typedef LIST(struct HostOp) HostOpList;

typedef struct HostOp {
    HostOpKind kind;
    Size symbol, size;
    const Launch *launch;
    Memory memory;
    const Message *message;
    // HOST_CHECK: the launches that run if it fails, and the locations of the message's values
    LaunchList message_launches; // HOST_LOOP: those that run if one of its requirements fails
    LIST(Memory) message_values;
    const Print *print;
    const OutlinedLoop *loop;
    HostOpList body;
    BufferSwapList swaps;
} HostOp;

// Returns `ops`, with each loop followed by its body.
HostOpList host_ops_flatten(Compiler *c, HostOpList ops);

typedef struct DeviceKernel {
    int index; // in its module
    const char *name;
    const Graph *graph;
    const Launch *launch; // its first launch, which is in the plan of `graph`
} DeviceKernel;

// The GPU kernels and constants of all the plans of one source file.
typedef struct DeviceModule {
    const char *prefix;
    LIST(DeviceKernel *) kernels;
    bool draws_random_numbers; // if so, the kernel that advances the random state follows `kernels`
    bool has_tensor_maps;
    Bytes constants;
    Map by_function, offsets;
    Bytes bytes; // once compiled: a tdsl_cuda_module
    Function *prepare_function;
} DeviceModule;

static inline const DeviceKernel *device_kernel(const DeviceModule *module, const Launch *launch) {
    return MAP_GET(&module->by_function, launch->function);
}
static inline int64_t device_constant_offset(const DeviceModule *module, Memory memory) {
    int64_t key[] = {(intptr_t)memory.bytes, memory.byte_count};
    return *(const int64_t *)MAP_GET(&module->offsets, key);
}

typedef struct LaunchPlan {
    Graph *graph;
    const Target *target;
    const struct Backend *backend;
    Size condition;            // if not NULL, the plan is for the sizes at which this is not negative
    const char *variant_name;  // distinguishes the symbols of a plan that has a condition
    struct LaunchPlan *prefix; // of a function's last plan: the one for graph->prefix
    DeviceModule *module;
    // The symbols that are defined on entry, in order, for use in `slots` and `ops`. All are HOST_DEFINE.
    HostOpList definitions;
    SizeList slots; // the bytes of each part of the workspace; no computed size is in them
    HostOpList ops;
    FunctionList functions;
    bool uses_rng;
    bool is_guarded; // if it fails before it has printed, the call starts again with the function's plain plan
    bool is_shared;  // it precedes the plans of higher targets, which have none for its sizes
    bool is_plain;   // the last plan of a function whose others are guarded
} LaunchPlan;
typedef LIST(LaunchPlan *) LaunchPlanList; // of one function. A call runs the first whose condition holds
