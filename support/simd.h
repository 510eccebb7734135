// 128-bit vectors, for the compiler's own loops over every element of a large weight.
#pragma once

#include "support/compiler.h"

typedef float F32x4 __attribute__((vector_size(16)));
typedef int32_t I32x4 __attribute__((vector_size(16)));
typedef uint32_t U32x4 __attribute__((vector_size(16)));
typedef uint16_t U16x4 __attribute__((vector_size(8)));

static inline I32x4 select_max(I32x4 a, I32x4 b) {
    return (a & (a > b)) | (b & ~(a > b));
}

static inline int32_t reduce_max(I32x4 lanes) {
    return MAX(MAX(lanes[0], lanes[1]), MAX(lanes[2], lanes[3]));
}
