// The workspace: a function's intermediate values, followed by each worker's scratch memory.
#include "runtime/context.h"

#include <inttypes.h>

enum { MIN_GAP_BYTES = 16 << 10, MAX_GAP_BYTES = 1 << 20 };

static size_t round_up(size_t bytes, size_t alignment) {
    return (bytes + alignment - 1) & -alignment;
}

// Hardware prefetch runs past the end of a worker's scratch memory, so without a gap it causes false sharing with the
// next worker's.
static size_t get_scratch_stride(int64_t scratch_bytes) {
    size_t bytes = round_up(scratch_bytes, TDSL_SCRATCH_ALIGNMENT);
    return bytes ? bytes + MIN_GAP_BYTES + (bytes < MAX_GAP_BYTES / 4 ? 4 * bytes : MAX_GAP_BYTES) : 0;
}

// The bytes from an aligned start, or -1 if they overflow.
static int64_t get_aligned_bytes(int64_t thread_count, int64_t workspace_bytes, int64_t scratch_bytes) {
    int64_t scratch, total;
    if ((uint64_t)workspace_bytes > PTRDIFF_MAX || (uint64_t)scratch_bytes > PTRDIFF_MAX ||
        __builtin_mul_overflow(get_scratch_stride(scratch_bytes), thread_count - 1, &scratch) ||
        __builtin_add_overflow(scratch, round_up(scratch_bytes, TDSL_SCRATCH_ALIGNMENT), &scratch) ||
        __builtin_add_overflow(round_up(workspace_bytes, TDSL_SCRATCH_ALIGNMENT), scratch, &total) ||
        total > PTRDIFF_MAX - TDSL_ALIGNMENT)
        return -1;
    return total;
}

static int64_t add_alignment_padding(int64_t need) {
    return need > 0 ? need + (TDSL_ALIGNMENT - 1) : need;
}

// The number of threads that need scratch memory.
static int64_t count_workers(tdsl_context *context, int64_t scratch_bytes) {
    return scratch_bytes ? tdsl_threads(context) : 1;
}

int64_t tdsl_workspace_bytes_for_threads(int64_t thread_count, int64_t workspace_bytes, int64_t scratch_bytes) {
    return add_alignment_padding(get_aligned_bytes(thread_count, workspace_bytes, scratch_bytes));
}

int64_t tdsl_workspace_bytes(tdsl_context *context, int64_t workspace_bytes, int64_t scratch_bytes) {
    return tdsl_workspace_bytes_for_threads(count_workers(context, scratch_bytes), workspace_bytes, scratch_bytes);
}

void tdsl_release_workspace(tdsl_context *context) {
    if (!context->workspace_is_callers)
        tdsl_release(&context->allocator, context->workspace, context->workspace_bytes);
    context->workspace = NULL;
    context->workspace_bytes = 0;
    context->workspace_is_callers = false;
}

static tdsl_status grow_workspace(tdsl_context *call, size_t need) {
    if (tdsl_ensure_cleanup(call))
        return call->status;
    size_t bytes = tdsl_grown_bytes(call->workspace_bytes, need);
    tdsl_release_workspace(call);
    call->workspace = tdsl_allocate_for(call, bytes, "the workspace");
    call->workspace_bytes = call->workspace ? bytes : 0;
    return call->status;
}

static tdsl_status ensure_workspace(tdsl_context *call, int64_t need) {
    if (need < 0)
        return tdsl_fail(call, TDSL_ERROR_SIZE, "the sizes are so large that the workspace's size overflows");
    if (!call->workspace_is_callers)
        return (size_t)need <= call->workspace_bytes ? TDSL_OK : grow_workspace(call, need);
    if ((size_t)add_alignment_padding(need) <= call->workspace_bytes)
        return TDSL_OK;
    return tdsl_fail(call, TDSL_ERROR_WORKSPACE, "the workspace has %zu bytes, but this call needs %" PRId64,
                     call->workspace_bytes, add_alignment_padding(need));
}

void *tdsl_reserve(tdsl_context *call, int64_t workspace_bytes, int64_t scratch_bytes) {
    static _Alignas(TDSL_ALIGNMENT) char nothing;
    int64_t need = get_aligned_bytes(count_workers(call, scratch_bytes), workspace_bytes, scratch_bytes);
    if (ensure_workspace(call, need))
        return NULL;
    char *start = need ? call->workspace + -(uintptr_t)call->workspace % TDSL_ALIGNMENT : &nothing;
    call->scratch = start + round_up(workspace_bytes, TDSL_SCRATCH_ALIGNMENT);
    call->scratch_stride = get_scratch_stride(scratch_bytes);
    return start;
}

tdsl_status tdsl_set_workspace(tdsl_context *context, void *memory, size_t bytes) {
    tdsl_context *call = tdsl_begin_v1(context);
    if (!call)
        return TDSL_ERROR_BUSY;
    tdsl_release_workspace(call);
    if (memory) {
        call->workspace = memory;
        call->workspace_bytes = bytes;
        call->workspace_is_callers = true;
    }
    return tdsl_end(call);
}
