// Building blocks that several elementary functions share.
#include "passes/lower/math/arithmetic.h"

#include <math.h>

enum { MAX_LIBM_OPERANDS = 2 };

MathBuilder math_new(Builder *b, DType dtype) {
    static const FloatFormat f32 = {DTYPE_F32, DTYPE_I32, 32, 23, 127, &f32_coefficients};
    static const FloatFormat f64 = {DTYPE_F64, DTYPE_I64, 64, 52, 1023, &f64_coefficients};
    VERIFY(b->compiler, dtype == DTYPE_F32 || dtype == DTYPE_F64);
    const Target *target = b->function->target;
    return (MathBuilder){b, dtype == DTYPE_F32 ? f32 : f64, target && target_has_fma(target, dtype)};
}

// Moves a negation after the clamp, where the multiply-adds that follow absorb it.
static Inst *emit_clamp(const MathBuilder *m, Op op, Inst *x, double limit) {
    if (!inst_is_op(x, OP_NEG) || !is_enabled(m->b->compiler, "sink-negations"))
        return emit_binary(m->b, op, x, number(m, limit));
    return negate(m, emit_binary(m->b, op == OP_MIN ? OP_MAX : OP_MIN, x->operands[0], number(m, -limit)));
}

Inst *clamp_max(const MathBuilder *m, Inst *x, double limit) {
    return emit_clamp(m, OP_MIN, x, limit);
}

Inst *clamp_min(const MathBuilder *m, Inst *x, double limit) {
    return emit_clamp(m, OP_MAX, x, limit);
}

Inst *encode_exponent(const MathBuilder *m, int field) {
    return integer(m, (int64_t)((uint64_t)field << m->format.fraction_bits));
}

Inst *flip_sign(const MathBuilder *m, Inst *x, Inst *bits) {
    Inst *sign = emit_binary(m->b, OP_AND, bits, to_bits(m, number(m, -0.0)));
    return from_bits(m, emit_binary(m->b, OP_XOR, to_bits(m, x), sign));
}

Inst *bypass_if_tiny(const MathBuilder *m, Inst *x, Inst *result) {
    return select_if(m, less(m, absolute(m, x), number(m, 0x1p-60)), x, result);
}

void emit_interleaved_horner(const MathBuilder *m, const Series *const series[2], Inst *x, Inst *totals[2]) {
    totals[0] = totals[1] = NULL;
    for (int i = MAX(series[0]->count, series[1]->count) - 1; i >= 0; i--)
        for (int s = 0; s < 2; s++)
            if (i < series[s]->count)
                totals[s] = totals[s] ? mul_add(m, totals[s], x, number(m, series[s]->terms[i]))
                                      : number(m, series[s]->terms[i]);
}

Inst *emit_horner(const MathBuilder *m, const Series *series, Inst *x) {
    Inst *total = number(m, series->terms[series->count - 1]);
    for (int i = series->count - 2; i >= 0; i--)
        total = mul_add(m, total, x, number(m, series->terms[i]));
    return total;
}

// Adding a magic number whose ulp is 1 rounds, and leaves the integer in the low bits.
RoundedInt round_product(const MathBuilder *m, Inst *x, double factor, int offset) {
    Inst *magic = number(m, ldexp(1.5, m->format.fraction_bits) + offset);
    Inst *shifted = mul_add(m, x, number(m, factor), magic);
    return (RoundedInt){sub(m, shifted, magic), to_bits(m, shifted)};
}

Inst *subtract_multiple(const MathBuilder *m, Inst *x, Inst *n, const Series *parts) {
    for (int i = 0; i < parts->count; i++)
        x = mul_add(m, n, number(m, -parts->terms[i]), x);
    return x;
}

// Veltkamp's split into halves, whose products are exact.
static DoubleWord split_float(const MathBuilder *m, Inst *x) {
    Inst *scaled = mul(m, x, number(m, ldexp(1, m->format.fraction_bits / 2 + 1) + 1));
    Inst *high = sub(m, scaled, sub(m, scaled, x));
    return (DoubleWord){high, sub(m, x, high)};
}

DoubleWord two_product(const MathBuilder *m, Inst *x, Inst *y) {
    Inst *high = mul(m, x, y);
    if (m->has_fma)
        return (DoubleWord){high, mul_add(m, x, y, negate(m, high))};
    DoubleWord a = split_float(m, x);
    DoubleWord b = split_float(m, y);
    Inst *low = mul_add(m, a.high, b.high, negate(m, high));
    low = mul_add(m, a.high, b.low, low);
    low = mul_add(m, a.low, b.high, low);
    return (DoubleWord){high, mul_add(m, a.low, b.low, low)};
}

DoubleWord fast_two_sum(const MathBuilder *m, Inst *larger, Inst *smaller) {
    Inst *high = add(m, larger, smaller);
    return (DoubleWord){high, sub(m, smaller, sub(m, high, larger))};
}

static Inst *spill_to_stack(Builder *b, Inst *x, int lanes) {
    Inst *slot = emit_stack(b, (int64_t)lanes * dtype_bytes(x->type.dtype));
    emit_store(b, slot, emit_broadcast(b, x, lanes), NULL);
    return slot;
}

Inst *defer_to_libm(const MathBuilder *m, Inst *mask, Inst *result, const char *function, int count,
                    Inst *const *operands) {
    Builder *b = m->b;
    int lanes = result->type.lanes;
    Type element = {m->format.dtype, 1};
    int element_bytes = dtype_bytes(element.dtype);
    Inst *variable = emit_variable(b, result);
    Inst *branch = begin_if(b, emit_any(b, mask));

    Inst *slots[MAX_LIBM_OPERANDS] = {0};
    for (int i = 0; i < count; i++)
        slots[i] = spill_to_stack(b, operands[i], lanes);
    Inst *lane = begin_loop(b, emit_i64(b, 0), emit_i64(b, lanes), emit_i64(b, 1));
    Inst *arguments[MAX_LIBM_OPERANDS] = {0};
    for (int i = 0; i < count; i++)
        arguments[i] = emit_load(b, element, emit_address(b, slots[i], lane, element_bytes), NULL);
    Inst *lane_result = emit_call_c(b, function, element, count, arguments);
    emit_store(b, emit_address(b, slots[0], lane, element_bytes), lane_result, NULL);
    end_loop(b, lane);

    emit_set(b, variable, select_if(m, mask, emit_load(b, result->type, slots[0], NULL), result));
    end_if(b, branch);
    return emit_get(b, variable);
}
