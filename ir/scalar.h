// Element types, scalar operations, and their semantics.
#pragma once

#include "support/compiler.h"

// f16 and bf16 are for storage: the only operations on them are cast, bitcast and select.
// c64 and c128 are for the frontend and the ABI: no node has them.
typedef enum {
    DTYPE_BOOL,
    DTYPE_U8,
    DTYPE_I8,
    DTYPE_I16,
    DTYPE_I32,
    DTYPE_I64,
    DTYPE_F16,
    DTYPE_BF16,
    DTYPE_F32,
    DTYPE_F64,
    DTYPE_C64,
    DTYPE_C128,
    DTYPE_COUNT
} DType;
#define DTYPE_REAL_COUNT DTYPE_C64

typedef enum {
    CATEGORY_BOOL,
    CATEGORY_UNSIGNED,
    CATEGORY_SIGNED,
    CATEGORY_FLOAT,
    CATEGORY_COMPLEX,
    CATEGORY_POINTER
} DTypeCategory;

typedef struct DTypeInfo {
    const char *name; // in the source language
    int bytes;
    DTypeCategory category;
    int fraction_bits, exponent_bias; // of a float type
} DTypeInfo;
extern const DTypeInfo dtype_info[DTYPE_COUNT + 1]; // the last is for the loop IR's pointers

static inline const char *dtype_name(DType dtype) {
    return dtype_info[dtype].name;
}
static inline int dtype_bytes(DType dtype) {
    return dtype_info[dtype].bytes;
}
static inline bool dtype_is_float(DType dtype) {
    return dtype_info[dtype].category == CATEGORY_FLOAT;
}
static inline bool dtype_is_complex(DType dtype) {
    return dtype_info[dtype].category == CATEGORY_COMPLEX;
}
// The type of a complex type's real and imaginary parts. Any other type is its own component.
static inline DType dtype_component(DType dtype) {
    return dtype == DTYPE_C64 ? DTYPE_F32 : dtype == DTYPE_C128 ? DTYPE_F64 : dtype;
}
static inline DType dtype_complex_if(bool is_complex, DType component) {
    return !is_complex ? component : component == DTYPE_F64 ? DTYPE_C128 : DTYPE_C64;
}
// The dtype that arithmetic on this one is done in.
static inline DType dtype_widened(DType dtype) {
    return dtype == DTYPE_F16 || dtype == DTYPE_BF16 ? DTYPE_F32 : dtype;
}
static inline bool dtype_is_integer(DType dtype) { // bool is not
    return dtype_info[dtype].category == CATEGORY_UNSIGNED || dtype_info[dtype].category == CATEGORY_SIGNED;
}
static inline bool dtype_is_integral(DType dtype) {
    return dtype == DTYPE_BOOL || dtype_is_integer(dtype);
}

typedef enum {
    TRAIT_FLOAT_ONLY = 1,
    TRAIT_ROUNDING = 2, // to an integer value
    TRAIT_BITWISE = 4,
    TRAIT_SHIFT = 8,
    TRAIT_COMPARISON = 16,
    TRAIT_COMMUTATIVE = 32, // in its first two operands
    TRAIT_IDEMPOTENT = 64,  // op(x, x) is x
    TRAIT_REDUCTION = 128,  // a reduction may use it
} OpTrait;

// X(NAME, name, operands, rough cost of an f32 vector in issue slots, traits)
//
// No operation traps, since lanes past a tail and values under a false select are computed too. Integers wrap.
#define SCALAR_OPS(X)                                                                                                  \
    X(NEG, neg, 1, 1, 0)                                                                                               \
    X(ABS, abs, 1, 1, 0)                                                                                               \
    X(NOT, not, 1, 1, TRAIT_BITWISE) /* bitwise; logical on bool */                                                    \
    X(CAST, cast, 1, 1, 0)           /* float to integer goes through i64, saturating, NaN as 0; to bool is `!= 0` */  \
    X(BITCAST, bitcast, 1, 0, 0)                                                                                       \
    X(DROPPABLE, droppable, 1, 0, 0)     /* the operand, a mask, whose terms may be dropped even if not finite */      \
    X(MATERIALIZE, materialize, 1, 0, 0) /* the operand, as a stage that is never inlined */                           \
    X(FLOOR, floor, 1, 1, TRAIT_FLOAT_ONLY | TRAIT_ROUNDING)                                                           \
    X(CEIL, ceil, 1, 1, TRAIT_FLOAT_ONLY | TRAIT_ROUNDING)                                                             \
    X(ROUND, round, 1, 1, TRAIT_FLOAT_ONLY | TRAIT_ROUNDING) /* ties to even */                                        \
    X(TRUNC, trunc, 1, 1, TRAIT_FLOAT_ONLY | TRAIT_ROUNDING)                                                           \
    X(SQRT, sqrt, 1, 10, TRAIT_FLOAT_ONLY)                                                                             \
    X(EXP, exp, 1, 17, TRAIT_FLOAT_ONLY)                                                                               \
    X(SOFTMAX_EXP, softmax_exp, 1, 15, TRAIT_FLOAT_ONLY) /* exp(x) for x <= 0, to 3 + |x| / 20 ulp; else any value */  \
    X(EXPP1, expp1, 1, 14, TRAIT_FLOAT_ONLY)             /* exp(x) + 1 */                                              \
    X(EXPM1, expm1, 1, 19, TRAIT_FLOAT_ONLY)                                                                           \
    X(LOG, log, 1, 18, TRAIT_FLOAT_ONLY)                                                                               \
    X(LOG1P, log1p, 1, 30, TRAIT_FLOAT_ONLY)                                                                           \
    X(TANH, tanh, 1, 18, TRAIT_FLOAT_ONLY)                                                                             \
    X(ERF, erf, 1, 15, TRAIT_FLOAT_ONLY)                                                                               \
    X(ERFC, erfc, 1, 46, TRAIT_FLOAT_ONLY)                                                                             \
    X(NDTR, ndtr, 1, 15, TRAIT_FLOAT_ONLY) /* the normal distribution function, to an absolute error of an ulp of 1 */ \
    X(SIN, sin, 1, 23, TRAIT_FLOAT_ONLY)                                                                               \
    X(COS, cos, 1, 23, TRAIT_FLOAT_ONLY)                                                                               \
    X(ATAN, atan, 1, 21, TRAIT_FLOAT_ONLY)                                                                             \
    X(ADD, add, 2, 1, TRAIT_COMMUTATIVE | TRAIT_REDUCTION) /* arithmetic is not for bool */                            \
    X(SUB, sub, 2, 1, 0)                                                                                               \
    X(MUL, mul, 2, 1, TRAIT_COMMUTATIVE | TRAIT_REDUCTION)                                                             \
    X(DIV, div, 2, 7, 0)  /* integers truncate, and x / 0 is 0 */                                                      \
    X(REM, rem, 2, 16, 0) /* exact, with the dividend's sign; integer x % 0 is 0 */                                    \
    X(POW, pow, 2, 140, TRAIT_FLOAT_ONLY)                                                                              \
    X(MAX_NUM, max_num, 2, 1, TRAIT_REDUCTION) /* floats only: max, but returns either operand if one is NaN */        \
    X(MAX, max, 2, 2, TRAIT_COMMUTATIVE | TRAIT_IDEMPOTENT | TRAIT_REDUCTION) /* NaN wins; `or` on bool */             \
    X(MIN, min, 2, 2, TRAIT_COMMUTATIVE | TRAIT_IDEMPOTENT | TRAIT_REDUCTION)                                          \
    X(AND, and, 2, 1, TRAIT_BITWISE | TRAIT_COMMUTATIVE | TRAIT_IDEMPOTENT)                                            \
    X(OR, or, 2, 1, TRAIT_BITWISE | TRAIT_COMMUTATIVE | TRAIT_IDEMPOTENT)                                              \
    X(XOR, xor, 2, 1, TRAIT_BITWISE | TRAIT_COMMUTATIVE)                                                               \
    X(SHL, shl, 2, 1, TRAIT_SHIFT)   /* a count outside [0, width) shifts every bit out */                             \
    X(SHR, shr, 2, 1, TRAIT_SHIFT)   /* arithmetic, except for u8 */                                                   \
    X(LSHR, lshr, 2, 1, TRAIT_SHIFT) /* logical */                                                                     \
    X(EQ, eq, 2, 1, TRAIT_COMPARISON | TRAIT_COMMUTATIVE)                                                              \
    X(NE, ne, 2, 1, TRAIT_COMPARISON | TRAIT_COMMUTATIVE)                                                              \
    X(LT, lt, 2, 1, TRAIT_COMPARISON)                                                                                  \
    X(LE, le, 2, 1, TRAIT_COMPARISON)                                                                                  \
    X(FMA, fma, 3, 1, TRAIT_COMMUTATIVE) /* a * b + c, rounded once where the target can */                            \
    X(DOT, dot, 3, 3, 0)       /* i32: c + the dot product of the signed bytes of a and b. No byte of b may be -128 */ \
    X(UDOT, udot, 3, 2, 0)     /* the same with unsigned bytes in b. Each pair of products must add up to an i16 */    \
    X(SELECT, select, 3, 1, 0) /* a ? b : c */

typedef enum {
#define X(NAME, name, operands, cost, traits) OP_##NAME,
    SCALAR_OPS(X)
#undef X
        OP_COUNT
} Op;

enum { LOW_NIBBLES = 0x0F0F0F0F }; // OP_DOT is faster if its second operand is an OP_AND with this

typedef struct OpInfo {
    const char *name;
    int operand_count, cost;
    unsigned traits;
} OpInfo;
extern const OpInfo op_info[OP_COUNT];

static inline bool op_has_trait(Op op, unsigned traits) { // any of `traits`
    return op_info[op].traits & traits;
}
static inline bool op_is_comparison(Op op) {
    return op_has_trait(op, TRAIT_COMPARISON);
}

static inline bool op_is_dot(Op op) {
    return op == OP_DOT || op == OP_UDOT;
}

// Whether `op` has a long latency: a long chain of dependent instructions or steps.
static inline bool op_has_long_latency(Op op) {
    return op_info[op].cost > 4;
}

// One element: `f` for every float type, `i` for the others.
typedef union Scalar {
    int64_t i;
    double f;
} Scalar;

Scalar scalar_from_int(DType dtype, int64_t value);
Scalar scalar_from_float(DType dtype, double value);
// The nearest value of a float type; the wrapped value of an integer type.
Scalar scalar_round(DType dtype, Scalar value);
// Floats are computed in f64 and left unrounded, except by casts. `operand_type` is the last operand's.
Scalar scalar_apply(Op op, DType result_type, DType operand_type, const Scalar *operands);
// The identity element of a reduction by add, mul, max_num, max or min.
Scalar scalar_identity(Op op, DType dtype);
Scalar scalar_load(DType dtype, const void *elements, int64_t index);
// Converts `count` elements of a float type, which start at index `first` and are `stride` apart.
void load_as_f32(DType dtype, const void *elements, int64_t first, int64_t stride, int64_t count, float *values);
void scalar_store(DType dtype, void *elements, int64_t index, Scalar value);
const char *scalar_string(Compiler *c, DType dtype, Scalar value);
