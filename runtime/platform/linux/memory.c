// Aligned memory on Linux.
#include "runtime/context.h"

#include <stdlib.h>
#include <sys/mman.h>

enum { HUGE_PAGE_BYTES = 2 << 20 };

// Huge pages spare kernels the misses in the TLB, and the clashes in a cache that is indexed by physical address.
void *tdsl_allocate_aligned(size_t bytes) {
    bool is_large = bytes >= HUGE_PAGE_BYTES / 2;
    size_t alignment = is_large ? HUGE_PAGE_BYTES : TDSL_ALIGNMENT;
    if (bytes > PTRDIFF_MAX - alignment)
        return NULL;
    size_t rounded = (bytes + alignment - 1) & -alignment;
    void *memory = aligned_alloc(alignment, rounded);
    // Beyond the first, only whole ones: a last that is partly used would still take all its memory.
    if (memory && is_large)
        madvise(memory, bytes < alignment ? alignment : bytes & -alignment, MADV_HUGEPAGE);
    return memory;
}

void tdsl_free_aligned(void *memory) {
    free(memory);
}
