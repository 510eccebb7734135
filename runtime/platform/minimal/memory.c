// Aligned memory from the C library's malloc(). Not every embedded C library has a working aligned_alloc().
#include "runtime/context.h"

#include <stdlib.h>

// The byte before an aligned block holds its distance from the block that malloc() returned.
void *tdsl_allocate_aligned(size_t bytes) {
    unsigned char *block = bytes <= PTRDIFF_MAX - TDSL_ALIGNMENT ? malloc(bytes + TDSL_ALIGNMENT) : NULL;
    if (!block)
        return NULL;
    unsigned char distance = TDSL_ALIGNMENT - (uintptr_t)block % TDSL_ALIGNMENT;
    block[distance - 1] = distance;
    return block + distance;
}

void tdsl_free_aligned(void *memory) {
    unsigned char *aligned = memory;
    if (aligned)
        free(aligned - aligned[-1]);
}
