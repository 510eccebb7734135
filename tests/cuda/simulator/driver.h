// What the files of the simulated driver share.
#pragma once

#include "tests/cuda/simulator/machine.h"
#include "tests/cuda/simulator/simulator.h"

#include <cuda.h>

// A kernel's launch, a copy, a fill, a host function, or a wait for another stream's work.
typedef struct Work {
    struct Work *next;
    const Function *kernel;
    unsigned blocks, threads;
    LaunchMode mode;
    size_t bytes; // of shared memory, or to copy or fill
    CUdeviceptr to, from;
    uint32_t pattern;
    CUstream awaited;
    long awaited_count;
    CUhostFn host_function;
    void *host_argument;
    uint64_t parameters[];
} Work;

enum { MAX_DEPENDENCIES = 8 };

typedef struct NodeSet {
    CUgraphNode nodes[MAX_DEPENDENCIES];
    size_t count;
} NodeSet;

static inline bool contains_node(const NodeSet *set, CUgraphNode node) {
    for (size_t i = 0; i < set->count; i++)
        if (set->nodes[i] == node)
            return true;
    return false;
}

struct CUstream_st {
    CUcontext context;
    CUstream sibling;
    Work *first, **end;
    long queued, done;
    CUgraph capture;
    NodeSet frontier; // the dependencies of the next captured node
    long thread_id;   // of a per-thread default stream, or 0
    bool is_destroyed;
};

struct CUctx_st {
    CUdevice device;
    unsigned long long id;
    bool is_primary, is_destroyed;
    CUresult failure;          // once a kernel has failed, so does all else
    struct CUstream_st stream; // the default one, and the first of them all
};

// Holds the driver's lock until the function returns.
#define LOCKED __attribute__((cleanup(unlock_driver), unused)) int held = lock_driver()
int lock_driver(void);
void unlock_driver(const int *held);

// Returns from the function unless the result is success.
#define TRY(result)                                                                                                    \
    do {                                                                                                               \
        CUresult tried = (result);                                                                                     \
        if (tried)                                                                                                     \
            return tried;                                                                                              \
    } while (0)

// ---- context.c

// For what cuda.h leaves undefined. An error code would go unnoticed in cleanup code, which ignores results.
_Noreturn void abort_on_misuse(const char *description);
void *allocate_zeros(size_t bytes);
void *resize_memory(void *memory, size_t bytes);
long get_thread_id(void); // not 0, and never reused
CUresult current_context(CUcontext *context);
// The same, for a function that check_capture_mode() restricts.
CUresult context_outside_capture(CUcontext *context);

// ---- memory.c

void free_context_memory(CUcontext context);

// ---- stream.c

CUresult find_stream(CUstream *stream); // which must be the current context's
CUresult enqueue(CUstream stream, Work model, void **parameters);
CUresult enqueue_copy(CUstream stream, const Work *work);
CUresult finish(CUstream stream);
void finish_all(CUcontext context);

// ---- graph.c

// Adds a node to the stream's capture: `work`, which it takes over, or else an external wait for the event.
CUresult capture_node(CUstream stream, Work *work, CUevent awaited_event);
CUresult join_capture(CUstream stream, CUgraph graph, const NodeSet *nodes);
CUresult invalidate_capture(CUgraph graph); // returns the error for the call that does so
// For a function that allocates, frees or blocks: invalidates each capture whose mode prohibits that in this thread.
CUresult check_capture_mode(void);
