// Memory, from the host's allocator or the C library's.
#include "runtime/context.h"

void *tdsl_allocate(const tdsl_allocator *allocator, size_t bytes) {
    return allocator->allocate ? allocator->allocate(allocator->user, bytes) : tdsl_allocate_aligned(bytes);
}

void tdsl_release(const tdsl_allocator *allocator, void *memory, size_t bytes) {
    if (!allocator->release)
        tdsl_free_aligned(memory);
    else if (memory)
        allocator->release(allocator->user, memory, bytes);
}

void *tdsl_allocate_for(tdsl_context *call, size_t bytes, const char *purpose) {
    void *memory = tdsl_allocate(&call->allocator, bytes);
    if (!memory)
        tdsl_fail(call, TDSL_ERROR_MEMORY, "out of memory: %zu bytes are needed for %s", bytes, purpose);
    return memory;
}
