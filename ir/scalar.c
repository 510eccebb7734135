// The semantics of each scalar operation, shared by constant folding and the interpreter.
#include "ir/scalar.h"

#include "support/simd.h"
#include "support/text.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

const DTypeInfo dtype_info[DTYPE_COUNT + 1] = {
    [DTYPE_BOOL] = {"bool", 1, CATEGORY_BOOL, 0, 0},        [DTYPE_U8] = {"u8", 1, CATEGORY_UNSIGNED, 0, 0},
    [DTYPE_I8] = {"i8", 1, CATEGORY_SIGNED, 0, 0},          [DTYPE_I16] = {"i16", 2, CATEGORY_SIGNED, 0, 0},
    [DTYPE_I32] = {"i32", 4, CATEGORY_SIGNED, 0, 0},        [DTYPE_I64] = {"i64", 8, CATEGORY_SIGNED, 0, 0},
    [DTYPE_F16] = {"f16", 2, CATEGORY_FLOAT, 10, 15},       [DTYPE_BF16] = {"bf16", 2, CATEGORY_FLOAT, 7, 127},
    [DTYPE_F32] = {"f32", 4, CATEGORY_FLOAT, 23, 127},      [DTYPE_F64] = {"f64", 8, CATEGORY_FLOAT, 52, 1023},
    [DTYPE_C64] = {"c64", 8, CATEGORY_COMPLEX, 0, 0},       [DTYPE_C128] = {"c128", 16, CATEGORY_COMPLEX, 0, 0},
    [DTYPE_COUNT] = {"pointer", 8, CATEGORY_POINTER, 0, 0},
};

const OpInfo op_info[OP_COUNT] = {
#define X(NAME, name, operands, cost, traits) {#name, operands, cost, traits},
    SCALAR_OPS(X)
#undef X
};

// ---- Bit patterns

enum { HALF_SIGN = 0x8000 };

static uint16_t get_half_infinity(DType dtype) {
    return (2 * dtype_info[dtype].exponent_bias + 1) << dtype_info[dtype].fraction_bits;
}

// Rounds to nearest, ties to even. A fraction that rounds up carries into the exponent.
static uint16_t encode_half(DType dtype, float value) {
    int fraction_bits = dtype_info[dtype].fraction_bits, bias = dtype_info[dtype].exponent_bias;
    uint16_t sign = signbit(value) ? HALF_SIGN : 0;
    if (isnan(value))
        return sign | get_half_infinity(dtype) | 1 << (fraction_bits - 1);
    if (value == 0)
        return sign;
    int exponent = MAX(ilogbf(value), 1 - bias);
    if (exponent > bias)
        return sign | get_half_infinity(dtype);
    int significand = (int)nearbyint(ldexp(fabsf(value), fraction_bits - exponent));
    return sign | (((exponent + bias - 1) << fraction_bits) + significand);
}

static double decode_half(DType dtype, uint16_t bits) {
    int fraction_bits = dtype_info[dtype].fraction_bits, bias = dtype_info[dtype].exponent_bias;
    int unsigned_bits = bits & ~HALF_SIGN;
    int exponent = MAX(unsigned_bits >> fraction_bits, 1);
    double magnitude = ldexp(unsigned_bits - ((exponent - 1) << fraction_bits), exponent - bias - fraction_bits);
    if (unsigned_bits >= get_half_infinity(dtype))
        magnitude = unsigned_bits == get_half_infinity(dtype) ? INFINITY : NAN;
    return bits & HALF_SIGN ? -magnitude : magnitude;
}

// An element in its memory representation.
typedef union StoredElement {
    uint8_t u8;
    int8_t i8;
    int16_t i16;
    int32_t i32;
    int64_t i64;
    uint16_t half;
    float f32;
    double f64;
} StoredElement;

// Each case copies its own constant number of bytes, which makes it one unaligned access.
#define LOAD(member)                                                                                                   \
    (memcpy(&element, (const char *)elements + index * sizeof element.member, sizeof element.member), element.member)
#define STORE(member, value)                                                                                           \
    (element.member = (value),                                                                                         \
     memcpy((char *)elements + index * sizeof element.member, &element, sizeof element.member))

Scalar scalar_load(DType dtype, const void *elements, int64_t index) {
    StoredElement element;
    switch (dtype) {
    case DTYPE_BOOL: return (Scalar){.i = LOAD(u8) != 0};
    case DTYPE_U8: return (Scalar){.i = LOAD(u8)};
    case DTYPE_I8: return (Scalar){.i = LOAD(i8)};
    case DTYPE_I16: return (Scalar){.i = LOAD(i16)};
    case DTYPE_I32: return (Scalar){.i = LOAD(i32)};
    case DTYPE_F16:
    case DTYPE_BF16: return (Scalar){.f = decode_half(dtype, LOAD(half))};
    case DTYPE_F32: return (Scalar){.f = LOAD(f32)};
    case DTYPE_F64: return (Scalar){.f = LOAD(f64)};
    default: return (Scalar){.i = LOAD(i64)};
    }
}

void load_as_f32(DType dtype, const void *elements, int64_t first, int64_t stride, int64_t count, float *values) {
    StoredElement element;
    int64_t i = 0;
    for (U16x4 halves; dtype == DTYPE_BF16 && stride == 1 && i + 4 <= count; i += 4) {
        memcpy(&halves, (const char *)elements + (first + i) * sizeof element.half, sizeof halves);
        U32x4 bits = __builtin_convertvector(halves, U32x4) << 16;
        memcpy(&values[i], &bits, sizeof bits);
    }
    for (int64_t index = first + i * stride; i < count; i++, index += stride) {
        if (dtype == DTYPE_BF16) {
            uint32_t bits = (uint32_t)LOAD(half) << 16;
            memcpy(&values[i], &bits, sizeof bits);
        } else {
            values[i] = dtype == DTYPE_F32 ? LOAD(f32) : (float)scalar_load(dtype, elements, index).f;
        }
    }
}

void scalar_store(DType dtype, void *elements, int64_t index, Scalar value) {
    StoredElement element;
    switch (dtype) {
    case DTYPE_BOOL: STORE(u8, value.i != 0); break;
    case DTYPE_U8:
    case DTYPE_I8: STORE(u8, (uint8_t)value.i); break;
    case DTYPE_I16: STORE(i16, (int16_t)value.i); break;
    case DTYPE_I32: STORE(i32, (int32_t)value.i); break;
    case DTYPE_F16:
    case DTYPE_BF16: STORE(half, encode_half(dtype, (float)value.f)); break;
    case DTYPE_F32: STORE(f32, (float)value.f); break;
    case DTYPE_F64: STORE(f64, value.f); break;
    default: STORE(i64, value.i);
    }
}

static Scalar reinterpret_bits(DType to, DType from, Scalar value) {
    StoredElement element = {.i64 = 0};
    scalar_store(from, &element, 0, value);
    return scalar_load(to, &element, 0);
}

// ---- Conversions. Like PyTorch's, those to f16 and bf16 go through f32.

Scalar scalar_round(DType dtype, Scalar value) {
    return reinterpret_bits(dtype, dtype, value);
}

Scalar scalar_from_int(DType dtype, int64_t value) {
    if (!dtype_is_float(dtype))
        return scalar_round(dtype, (Scalar){.i = value});
    return scalar_round(dtype, (Scalar){.f = dtype == DTYPE_F64 ? (double)value : (float)value});
}

static int64_t saturate_to_i64(double value) {
    if (isnan(value))
        return 0;
    return value >= 0x1p63 ? INT64_MAX : value <= -0x1p63 ? INT64_MIN : (int64_t)value;
}

Scalar scalar_from_float(DType dtype, double value) {
    if (dtype_is_float(dtype))
        return scalar_round(dtype, (Scalar){.f = value});
    return scalar_from_int(dtype, dtype == DTYPE_BOOL ? value != 0 : saturate_to_i64(value));
}

// ---- Operations

static double apply_to_floats(Op op, double a, double b, double c) {
    switch (op) {
    case OP_NEG: return -a;
    case OP_ABS: return fabs(a);
    case OP_FLOOR: return floor(a);
    case OP_CEIL: return ceil(a);
    case OP_ROUND: return nearbyint(a);
    case OP_TRUNC: return trunc(a);
    case OP_SQRT: return sqrt(a);
    case OP_EXP: return exp(a);
    case OP_SOFTMAX_EXP: return a > 0 ? 1 : exp(a);
    case OP_EXPP1: return exp(a) + 1;
    case OP_EXPM1: return expm1(a);
    case OP_LOG: return log(a);
    case OP_LOG1P: return log1p(a);
    case OP_TANH: return tanh(a);
    case OP_ERF: return erf(a);
    case OP_ERFC: return erfc(a);
    case OP_NDTR: return erfc(-a * M_SQRT1_2) / 2;
    case OP_SIN: return sin(a);
    case OP_COS: return cos(a);
    case OP_ATAN: return atan(a);
    case OP_ADD: return a + b;
    case OP_SUB: return a - b;
    case OP_MUL: return a * b;
    case OP_DIV: return a / b;
    case OP_REM: return fmod(a, b);
    case OP_POW: return pow(a, b);
    case OP_MAX_NUM:
    case OP_MAX: return isnan(a) || a > b ? a : b;
    case OP_MIN: return isnan(a) || a < b ? a : b;
    case OP_FMA: return fma(a, b, c);
    default: abort();
    }
}

static uint64_t apply_shift(Op op, DType dtype, int64_t value, int64_t count) {
    int width = 8 * dtype_bytes(dtype);
    bool is_in_range = count >= 0 && count < width;
    if (op == OP_SHR)
        return value >> (is_in_range ? count : 63);
    if (!is_in_range)
        return 0;
    return op == OP_SHL ? (uint64_t)value << count : (value & UINT64_MAX >> (64 - width)) >> count;
}

static int64_t multiply_bytes(uint64_t x, uint64_t y, bool is_y_signed) {
    int64_t sum = 0;
    for (int shift = 0; shift < 32; shift += 8)
        sum += (int64_t)(int8_t)(x >> shift) * (is_y_signed ? (int8_t)(y >> shift) : (uint8_t)(y >> shift));
    return sum;
}

// Unsigned arithmetic wraps where signed arithmetic would be undefined.
static uint64_t apply_to_integers(Op op, DType dtype, int64_t a, int64_t b, int64_t c) {
    uint64_t x = a, y = b;
    switch (op) {
    case OP_NEG: return -x;
    case OP_ABS: return a < 0 ? -x : x;
    case OP_NOT: return dtype == DTYPE_BOOL ? !x : ~x;
    case OP_FLOOR:
    case OP_CEIL:
    case OP_ROUND:
    case OP_TRUNC: return x;
    case OP_ADD: return x + y;
    case OP_SUB: return x - y;
    case OP_MUL: return x * y;
    case OP_DIV: return b == 0 ? 0 : b == -1 ? -x : (uint64_t)(a / b);
    case OP_REM: return b == 0 || b == -1 ? 0 : a % b;
    case OP_MAX: return MAX(a, b);
    case OP_MIN: return MIN(a, b);
    case OP_AND: return x & y;
    case OP_OR: return x | y;
    case OP_XOR: return x ^ y;
    case OP_SHL:
    case OP_SHR:
    case OP_LSHR: return apply_shift(op, dtype, a, b);
    case OP_FMA: return x * y + c;
    case OP_DOT:
    case OP_UDOT: return multiply_bytes(x, y, op == OP_DOT) + c;
    default: abort();
    }
}

static bool apply_comparison(Op op, DType dtype, Scalar a, Scalar b) {
    bool is_equal = dtype_is_float(dtype) ? a.f == b.f : a.i == b.i;
    bool is_less = dtype_is_float(dtype) ? a.f < b.f : a.i < b.i;
    return op == OP_EQ ? is_equal : op == OP_NE ? !is_equal : is_less || (op == OP_LE && is_equal);
}

Scalar scalar_apply(Op op, DType result_type, DType operand_type, const Scalar *operands) {
    int count = op_info[op].operand_count;
    Scalar a = operands[0], b = operands[MIN(1, count - 1)], c = operands[count - 1];
    if (op == OP_SELECT)
        return a.i ? b : c;
    if (op == OP_CAST)
        return dtype_is_float(operand_type) ? scalar_from_float(result_type, a.f) : scalar_from_int(result_type, a.i);
    if (op == OP_DROPPABLE || op == OP_MATERIALIZE)
        return operands[0];
    if (op == OP_BITCAST)
        return reinterpret_bits(result_type, operand_type, a);
    if (op_is_comparison(op))
        return (Scalar){.i = apply_comparison(op, operand_type, a, b)};
    if (dtype_is_float(operand_type))
        return (Scalar){.f = apply_to_floats(op, a.f, b.f, c.f)};
    return scalar_from_int(result_type, (int64_t)apply_to_integers(op, operand_type, a.i, b.i, c.i));
}

Scalar scalar_identity(Op op, DType dtype) {
    if (op == OP_ADD || op == OP_MUL)
        return scalar_from_int(dtype, op == OP_MUL);
    if (dtype_is_float(dtype))
        return (Scalar){.f = op == OP_MIN ? INFINITY : -INFINITY};
    if (dtype == DTYPE_BOOL || dtype == DTYPE_U8)
        return scalar_from_int(dtype, op == OP_MAX ? 0 : UINT8_MAX);
    int64_t max_value = INT64_MAX >> (64 - 8 * dtype_bytes(dtype));
    return (Scalar){.i = op == OP_MAX ? -max_value - 1 : max_value};
}

// Prints a float with the fewest digits that round-trip in `dtype`.
const char *scalar_string(Compiler *c, DType dtype, Scalar value) {
    if (dtype == DTYPE_BOOL)
        return value.i ? "True" : "False";
    if (!dtype_is_float(dtype))
        return format(c, "%" PRId64, value.i);
    if (isnan(value.f))
        return "nan";
    if (value.f == trunc(value.f) && fabs(value.f) < 1e16)
        return format(c, "%.1f", value.f);
    char digits[32];
    for (int precision = 1; precision <= 17; precision++) {
        snprintf(digits, sizeof digits, "%.*g", precision, value.f);
        if (scalar_from_float(dtype, strtod(digits, NULL)).f == value.f)
            break;
    }
    return format(c, "%s", digits);
}
