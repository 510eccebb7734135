// The element types, and reading one element.
#include "runtime/dtype.h"

#include <math.h>
#include <string.h>

const DTypeFacts tdsl_dtypes[TDSL_DTYPE_COUNT] = {
    [TDSL_BOOL] = {"bool", "bool", KIND_BOOL, 1},       [TDSL_U8] = {"u8", "uint8", KIND_UNSIGNED, 1},
    [TDSL_I8] = {"i8", "int8", KIND_SIGNED, 1},         [TDSL_I16] = {"i16", "int16", KIND_SIGNED, 2},
    [TDSL_I32] = {"i32", "int32", KIND_SIGNED, 4},      [TDSL_I64] = {"i64", "int64", KIND_SIGNED, 8},
    [TDSL_F16] = {"f16", "float16", KIND_FLOAT, 2},     [TDSL_BF16] = {"bf16", "bfloat16", KIND_BRAIN_FLOAT, 2},
    [TDSL_F32] = {"f32", "float32", KIND_FLOAT, 4},     [TDSL_F64] = {"f64", "float64", KIND_FLOAT, 8},
    [TDSL_C64] = {"c64", "complex64", KIND_COMPLEX, 8}, [TDSL_C128] = {"c128", "complex128", KIND_COMPLEX, 16},
};

const char *tdsl_dtype_name(tdsl_dtype dtype) {
    return (unsigned)dtype < TDSL_DTYPE_COUNT ? tdsl_dtypes[dtype].name : NULL;
}

size_t tdsl_dtype_bytes(tdsl_dtype dtype) {
    return (unsigned)dtype < TDSL_DTYPE_COUNT ? tdsl_dtypes[dtype].bytes : 0;
}

bool tdsl_find_dtype(DTypeKind kind, int bytes, tdsl_dtype *dtype) {
    for (int i = 0; i < TDSL_DTYPE_COUNT; i++) {
        if (tdsl_dtypes[i].kind == kind && tdsl_dtypes[i].bytes == bytes) {
            *dtype = (tdsl_dtype)i;
            return true;
        }
    }
    return false;
}

int64_t tdsl_load_integer(tdsl_dtype dtype, const void *elements, int64_t index) {
    switch (dtype) {
    case TDSL_BOOL: return ((const uint8_t *)elements)[index] != 0;
    case TDSL_U8: return ((const uint8_t *)elements)[index];
    case TDSL_I8: return ((const int8_t *)elements)[index];
    case TDSL_I16: return ((const int16_t *)elements)[index];
    case TDSL_I32: return ((const int32_t *)elements)[index];
    default: return ((const int64_t *)elements)[index];
    }
}

static double widen_f16(uint16_t bits) {
    int exponent = bits >> 10 & 31, fraction = bits & 1023;
    double magnitude = fraction * 0x1p-24;
    if (exponent == 31)
        magnitude = fraction ? NAN : INFINITY;
    else if (exponent)
        magnitude = (1024 + fraction) * 0x1p-25 * (1 << exponent);
    return bits >> 15 ? -magnitude : magnitude;
}

static double widen_bf16(uint16_t bits) {
    uint32_t wide = (uint32_t)bits << 16;
    float value;
    memcpy(&value, &wide, sizeof value);
    return value;
}

double tdsl_load_float(tdsl_dtype dtype, const void *elements, int64_t index) {
    switch (dtype) {
    case TDSL_F16: return widen_f16(((const uint16_t *)elements)[index]);
    case TDSL_BF16: return widen_bf16(((const uint16_t *)elements)[index]);
    case TDSL_F32: return ((const float *)elements)[index];
    default: return ((const double *)elements)[index];
    }
}
