// Memory on a platform without a heap. A call that needs any fails, unless the host supplies it or has an allocator.
#include "runtime/platform.h"

void *tdsl_allocate_aligned(size_t bytes) {
    (void)bytes;
    return NULL;
}

void tdsl_free_aligned(void *memory) {
    (void)memory;
}
