// Shorthand for emitting the elementary functions: a builder together with the current float format.
#pragma once

#include "ir/loops.h"
#include "passes/lower/math/format.h"

typedef struct MathBuilder {
    Builder *b;
    FloatFormat format;
    bool has_fma;
} MathBuilder;

// A double-word number: the unevaluated sum high + low, with twice the precision.
typedef struct DoubleWord {
    Inst *high, *low;
} DoubleWord;

MathBuilder math_new(Builder *b, DType dtype);

static inline Inst *number(const MathBuilder *m, double value) {
    return emit_float(m->b, (Type){m->format.dtype, 1}, value);
}
static inline Inst *integer(const MathBuilder *m, int64_t value) {
    return emit_int(m->b, (Type){m->format.bits_dtype, 1}, value);
}
static inline Inst *to_bits(const MathBuilder *m, Inst *x) {
    return emit_bitcast(m->b, x, m->format.bits_dtype);
}
static inline Inst *from_bits(const MathBuilder *m, Inst *bits) {
    return emit_bitcast(m->b, bits, m->format.dtype);
}
static inline Inst *add(const MathBuilder *m, Inst *x, Inst *y) {
    return emit_binary(m->b, OP_ADD, x, y);
}
static inline Inst *sub(const MathBuilder *m, Inst *x, Inst *y) {
    return emit_binary(m->b, OP_SUB, x, y);
}
static inline Inst *mul(const MathBuilder *m, Inst *x, Inst *y) {
    return emit_binary(m->b, OP_MUL, x, y);
}
static inline Inst *divide(const MathBuilder *m, Inst *x, Inst *y) {
    return emit_binary(m->b, OP_DIV, x, y);
}
static inline Inst *mul_add(const MathBuilder *m, Inst *x, Inst *y, Inst *z) {
    return emit_fma(m->b, x, y, z);
}
static inline Inst *negate(const MathBuilder *m, Inst *x) {
    return emit_unary(m->b, OP_NEG, x);
}
static inline Inst *absolute(const MathBuilder *m, Inst *x) {
    return emit_unary(m->b, OP_ABS, x);
}
static inline Inst *less(const MathBuilder *m, Inst *x, Inst *y) {
    return emit_binary(m->b, OP_LT, x, y);
}
static inline Inst *equal(const MathBuilder *m, Inst *x, Inst *y) {
    return emit_binary(m->b, OP_EQ, x, y);
}
static inline Inst *select_if(const MathBuilder *m, Inst *condition, Inst *x, Inst *y) {
    return emit_select(m->b, condition, x, y);
}
static inline Inst *shift_left(const MathBuilder *m, Inst *bits, int count) {
    return emit_binary(m->b, OP_SHL, bits, integer(m, count));
}
Inst *clamp_max(const MathBuilder *m, Inst *x, double limit);
Inst *clamp_min(const MathBuilder *m, Inst *x, double limit);
static inline Inst *clamp(const MathBuilder *m, Inst *x, double low, double high) {
    return clamp_max(m, clamp_min(m, x, low), high);
}

// The bits of a float with the biased exponent `field` and a zero fraction.
Inst *encode_exponent(const MathBuilder *m, int field);
// x, negated where the sign bit of `bits` is set.
Inst *flip_sign(const MathBuilder *m, Inst *x, Inst *bits);
// `x` where |x| < 2^-60, since expm1(x) and log1p(x) round to x there, and `result` elsewhere.
Inst *bypass_if_tiny(const MathBuilder *m, Inst *x, Inst *result);
Inst *emit_horner(const MathBuilder *m, const Series *series, Inst *x);
// Evaluates two polynomials in alternate steps, so that each hides the latency of the other.
void emit_interleaved_horner(const MathBuilder *m, const Series *const series[2], Inst *x, Inst *totals[2]);

typedef struct RoundedInt {
    Inst *value; // a float
    Inst *bits;  // an integer whose low bits are `value` plus the offset
} RoundedInt;
// Rounds x * factor to the nearest integer, which must have well under `fraction_bits` bits.
RoundedInt round_product(const MathBuilder *m, Inst *x, double factor, int offset);
// Cody-Waite range reduction: x - n * (the sum of `parts`).
Inst *subtract_multiple(const MathBuilder *m, Inst *x, Inst *n, const Series *parts);

DoubleWord two_product(const MathBuilder *m, Inst *x, Inst *y);
DoubleWord fast_two_sum(const MathBuilder *m, Inst *larger, Inst *smaller);

// `result`, except in the lanes of `mask`, which get the libm `function` of `operands`. Slow if any lane is set.
Inst *defer_to_libm(const MathBuilder *m, Inst *mask, Inst *result, const char *function, int count,
                    Inst *const *operands);
