// Aligned memory on Windows.
#include "runtime/context.h"

#include <malloc.h>

void *tdsl_allocate_aligned(size_t bytes) {
    return bytes <= PTRDIFF_MAX - TDSL_ALIGNMENT ? _aligned_malloc(bytes, TDSL_ALIGNMENT) : NULL;
}

void tdsl_free_aligned(void *memory) {
    _aligned_free(memory);
}
