// What the runtime knows of each element type.
#pragma once

#include "runtime/tdsl.h"

typedef enum { KIND_BOOL, KIND_UNSIGNED, KIND_SIGNED, KIND_FLOAT, KIND_COMPLEX, KIND_BRAIN_FLOAT } DTypeKind;

typedef struct DTypeFacts {
    const char *name, *torch_name;
    DTypeKind kind;
    int bytes;
} DTypeFacts;

enum { TDSL_DTYPE_COUNT = TDSL_C128 + 1 };

extern const DTypeFacts tdsl_dtypes[TDSL_DTYPE_COUNT];

static inline bool tdsl_is_float(tdsl_dtype dtype) {
    return dtype >= TDSL_F16 && dtype <= TDSL_F64;
}

static inline bool tdsl_is_complex(tdsl_dtype dtype) {
    return dtype == TDSL_C64 || dtype == TDSL_C128;
}

// The type of a complex type's real and imaginary parts. Any other type is its own component.
static inline tdsl_dtype tdsl_get_component(tdsl_dtype dtype) {
    return dtype == TDSL_C64 ? TDSL_F32 : dtype == TDSL_C128 ? TDSL_F64 : dtype;
}

// False if there is none of that kind and size.
bool tdsl_find_dtype(DTypeKind kind, int bytes, tdsl_dtype *dtype);

int64_t tdsl_load_integer(tdsl_dtype dtype, const void *elements, int64_t index); // a bool is 0 or 1
double tdsl_load_float(tdsl_dtype dtype, const void *elements, int64_t index);
