// The inside of a context, and what the runtime's files ask of one.
#pragma once

#include "runtime/abi.h"
#include "runtime/platform.h"

enum { TDSL_MESSAGE_BYTES = 1024 };

typedef struct tdsl_pool tdsl_pool;
typedef struct tdsl_cuda_binding tdsl_cuda_binding;

// How a context that has used a GPU reaches it. Through pointers, so that other programs link none of that code.
typedef struct tdsl_device_hooks {
    void (*release)(tdsl_context *context);
    void (*synchronize)(tdsl_context *call);
    void (*end_work)(tdsl_context *call);
    void (*reset_replays)(tdsl_context *call);     // after the host's random state has been set
    uint64_t (*count_replays)(tdsl_context *call); // the draws that the host has not counted
} tdsl_device_hooks;

typedef enum tdsl_seed_source { SEED_UNSET, SEED_BY_DEFAULT, SEED_FROM_HOST } tdsl_seed_source;

// A random state. It is atomic because the default contexts share one.
typedef struct tdsl_rng {
    SharedCounter seed, offset;
    _Atomic tdsl_seed_source source;
    atomic_uint fork_count; // tdsl_fork_count when it was created or last seeded
} tdsl_rng;

// All zeros is a valid context with the default settings.
struct tdsl_context {
    // The call in progress
    atomic_bool is_busy;
    tdsl_status status;
    uint64_t callers_float_mode;
    tdsl_pool *borrowed_pool; // the shared one, from the first launch that finds it free
    char *scratch;
    size_t scratch_stride;
    int64_t drawn[2];
    bool has_drawn;       // a call that starts again with another plan draws the same numbers
    bool has_device_work; // tdsl_end() must call the `end_work` hook

    char *workspace;
    size_t workspace_bytes;
    bool workspace_is_callers;
    tdsl_pool *own_pool;
    tdsl_allocator allocator;
    tdsl_rng rng;
    bool is_hosts; // and not a thread's default

    struct CUstream_st *stream;
    uint64_t stream_version; // incremented by tdsl_set_stream()
    tdsl_cuda_binding *cuda; // a list, with the one last used first
    const tdsl_device_hooks *device_hooks;

    // A thread's default context is on a list, from when it first holds something.
    tdsl_context *next, **link;

    char message[TDSL_MESSAGE_BYTES];
};

extern unsigned tdsl_fork_count; // one greater in the child of a fork than in its parent

// In a shared library, computing a thread-local variable's address may allocate. This is not inline, so that a call
// with a context of its own never does.
tdsl_context *tdsl_get_default_context(void);

static inline tdsl_context *tdsl_resolve(tdsl_context *context) {
    return context ? context : tdsl_get_default_context();
}

// Fails the call, with a message in printf's format. Returns `status`.
TDSL_PRINTF_FORMAT(3, 4)
__attribute__((cold)) tdsl_status tdsl_fail(tdsl_context *call, tdsl_status status, const char *format, ...);

// Memory aligned to 64, or NULL. An allocator of zeros is the C library's.
void *tdsl_allocate(const tdsl_allocator *allocator, size_t bytes);
void tdsl_release(const tdsl_allocator *allocator, void *memory, size_t bytes);
// The same from the call's allocator, failing the call if there is none. `purpose` is such as "the workspace".
void *tdsl_allocate_for(tdsl_context *call, size_t bytes, const char *purpose);

// What tdsl_advance_rng() would return, without incrementing the offset. It may fail the call.
tdsl_random_state tdsl_peek_rng(tdsl_context *call, const tdsl_random_state *top_level);

// Sizes that creep up, as a cache's length does, must not cost an allocation at each call.
static inline size_t tdsl_grown_bytes(size_t bytes, size_t need) {
    return need > bytes + bytes / 8 ? need : bytes + bytes / 8;
}

void tdsl_release_workspace(tdsl_context *context);
void tdsl_release_pool(tdsl_context *context);

// Call it before a context takes memory or threads, so that a default one gives them up when its thread ends or the
// library is unloaded. It may fail the call.
tdsl_status tdsl_ensure_cleanup(tdsl_context *call);
