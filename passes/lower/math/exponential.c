// exp, expm1 and tanh, by exp(x) = 2^n exp(r), where r = x - n ln(2) is small.
#include "passes/lower/math/functions.h"

#include <math.h>

// There are more powers of two between the smallest subnormal and overflow than there are exponents. So 2^n is applied
// in two steps: a multiplication by `power`, and an integer addition of the `excess` that does not fit in it.
//
// `power` is -2^(n + precision). At the minimum n its exponent field is 0, so exp(-inf) is a multiplication by zero,
// which avoids the CPU's slow path for underflow. It is negative so that a signed integer min can clamp it.
typedef struct ExpReduction {
    Inst *r, *power, *excess;
    double unit; // the factor of exp(r) that cancels the offset and sign of `power`
} ExpReduction;

typedef enum { BASE_E, BASE_2 } ExpBase;

// Slightly above the exponent at which a power of 2 overflows.
static double get_max_exponent(const MathBuilder *m) {
    return m->format.bias + 1.25;
}

typedef enum { NEVER_POSITIVE = -1, ANY_SIGN, NEVER_NEGATIVE } KnownSign;

// Infers the sign of `x` from up to `depth` levels of operations, as in -|x|, min(x, 0) and -0.5 * (x * x).
static KnownSign infer_sign(const Inst *x, int depth) {
    if (x->kind == INST_CONSTANT)
        return x->constant.f <= 0 ? NEVER_POSITIVE : NEVER_NEGATIVE;
    if (x->kind != INST_SCALAR_OP || depth == 0)
        return ANY_SIGN;
    Inst *const *operands = x->operands;
    switch (x->op) {
    case OP_ABS: return NEVER_NEGATIVE;
    case OP_NEG: return -infer_sign(operands[0], depth - 1);
    case OP_MIN: return MIN(infer_sign(operands[0], depth - 1), infer_sign(operands[1], depth - 1));
    case OP_MUL:
        if (operands[0] == operands[1])
            return NEVER_NEGATIVE;
        return infer_sign(operands[0], depth - 1) * infer_sign(operands[1], depth - 1);
    default: return ANY_SIGN;
    }
}

// An argument that is never positive has no `excess`, which saves a quarter of the work and gives identical results.
static ExpReduction reduce_bounded_argument(const MathBuilder *m, Inst *x, ExpBase base, bool may_be_large,
                                            const Series *ln2) {
    double log_of_2 = base == BASE_2 ? 1 : M_LN2;
    int precision = m->format.fraction_bits + 1;
    int min_n = -m->format.bias - precision;
    int sign = 2 * (m->format.bias + 1);
    x = clamp_min(m, may_be_large ? clamp_max(m, x, get_max_exponent(m) * log_of_2) : x, min_n * log_of_2);
    RoundedInt n = round_product(m, x, 1 / log_of_2, sign - min_n);
    Inst *power_bits = shift_left(m, n.bits, m->format.fraction_bits);
    Inst *max_power_bits = encode_exponent(m, sign + 2 * m->format.bias);
    Inst *power = may_be_large ? emit_binary(m->b, OP_MIN, power_bits, max_power_bits) : power_bits;
    return (ExpReduction){
        .r = base == BASE_2 ? mul(m, sub(m, x, n.value), number(m, M_LN2)) : subtract_multiple(m, x, n.value, ln2),
        .power = from_bits(m, power),
        .excess = sub(m, power_bits, power),
        .unit = -ldexp(1, -precision),
    };
}

static ExpReduction reduce_argument(const MathBuilder *m, Inst *x, ExpBase base) {
    return reduce_bounded_argument(m, x, base, infer_sign(x, 4) != NEVER_POSITIVE, &m->format.fit->ln2);
}

static Inst *emit_scaled_horner(const MathBuilder *m, Series series, double factor, Inst *x) {
    for (int i = 0; i < series.count; i++)
        series.terms[i] *= factor;
    return emit_horner(m, &series, x);
}

// (unit + slope * r) * 2^excess. The excess goes into the terms, as adding it to the sum could destroy a NaN.
static Inst *emit_reduced_exp(const MathBuilder *m, const ExpReduction *x, Inst *slope) {
    Inst *r = from_bits(m, add(m, to_bits(m, x->r), x->excess));
    Inst *unit = from_bits(m, add(m, to_bits(m, number(m, x->unit)), x->excess));
    return mul_add(m, slope, r, unit);
}

static Inst *emit_exponential(const MathBuilder *m, ExpReduction reduced) {
    Inst *slope = emit_scaled_horner(m, m->format.fit->exp, reduced.unit, reduced.r);
    return mul(m, emit_reduced_exp(m, &reduced, slope), reduced.power);
}

Inst *math_exp(const MathBuilder *m, Inst *x) {
    return emit_exponential(m, reduce_argument(m, x, BASE_E));
}

// ln(2) rounded to f32 is off by 2.7e-9 of itself. That changes `x` by a twentieth of what rounding `x` itself may.
Inst *math_softmax_exp(const MathBuilder *m, Inst *x) {
    static const Series rounded_ln2 = {1, {M_LN2}};
    const Series *ln2 = m->has_fma && m->format.dtype == DTYPE_F32 ? &rounded_ln2 : &m->format.fit->ln2;
    return emit_exponential(m, reduce_bounded_argument(m, x, BASE_E, false, ln2));
}

Inst *math_exp2(const MathBuilder *m, Inst *x) {
    return emit_exponential(m, reduce_argument(m, x, BASE_2));
}

Inst *math_precise_exp(const MathBuilder *m, DoubleWord x, Inst *divisor) {
    ExpReduction reduced = reduce_argument(m, x.high, BASE_E);
    if (x.low)
        reduced.r = add(m, reduced.r, x.low);
    Inst *quadratic_factor = emit_scaled_horner(m, m->format.fit->expm1, reduced.unit, reduced.r);
    Inst *y = emit_reduced_exp(m, &reduced, mul_add(m, quadratic_factor, reduced.r, number(m, reduced.unit)));
    return mul(m, divisor ? divide(m, y, divisor) : y, reduced.power);
}

// Above this limit, exp(x) + 1 rounds to exp(x).
static double get_saturation_limit(const MathBuilder *m) {
    return (m->format.fraction_bits + 4) * M_LN2;
}

// 2^(n - 1), for an `n` that was rounded with an offset of bias - 1.
static Inst *emit_half_power(const MathBuilder *m, RoundedInt n) {
    return from_bits(m, shift_left(m, n.bits, m->format.fraction_bits));
}

// expm1(x) = 2 (h expm1(r) + h - 1/2), with h = 2^(n - 1), as 2^n itself may overflow.
Inst *math_expm1(const MathBuilder *m, Inst *x) {
    Inst *clamped = clamp(m, x, -get_saturation_limit(m), get_max_exponent(m) * M_LN2);
    RoundedInt n = round_product(m, clamped, M_LOG2E, m->format.bias - 1);
    Inst *r = subtract_multiple(m, clamped, n.value, &m->format.fit->ln2);
    Inst *expm1_r = mul_add(m, mul(m, r, r), emit_horner(m, &m->format.fit->expm1, r), r);
    Inst *h = emit_half_power(m, n);
    Inst *half = mul_add(m, h, expm1_r, sub(m, h, number(m, 0.5)));
    return bypass_if_tiny(m, x, add(m, half, half));
}

// exp(x) + 1 = 2 exp(r) h + 1, with h = 2^(n - 1). It is cheaper than exp(x), since the 1 absorbs a tiny power.
Inst *math_expp1(const MathBuilder *m, Inst *x) {
    Inst *clamped = clamp(m, x, -get_saturation_limit(m), get_max_exponent(m) * M_LN2);
    RoundedInt n = round_product(m, clamped, M_LOG2E, m->format.bias - 1);
    Inst *r = subtract_multiple(m, clamped, n.value, &m->format.fit->ln2);
    Inst *twice_exp_r = mul_add(m, emit_scaled_horner(m, m->format.fit->exp, 2, r), r, number(m, 2));
    return mul_add(m, twice_exp_r, emit_half_power(m, n), number(m, 1));
}

// With |x| = n ln(2) / 2 + r, e = r coth(r) and a = (2^n - 1) (e + r) / 2 + r, tanh(|x|) = a / (a + e - r).
// The series is even and so half as long as exp's, and the division is the one that tanh needs anyway.
Inst *math_tanh(const MathBuilder *m, Inst *x) {
    Inst *clamped = clamp_max(m, absolute(m, x), get_saturation_limit(m) / 2);
    RoundedInt n = round_product(m, clamped, 2 * M_LOG2E, m->format.bias - 1);
    Inst *r = mul_add(m, n.value, number(m, -M_LN2 / 2), clamped); // its error grows with n, as tanh flattens
    Inst *z = mul(m, r, r);
    Inst *e = mul_add(m, z, emit_horner(m, &m->format.fit->coth, z), number(m, 1));
    Inst *numerator = mul_add(m, add(m, emit_half_power(m, n), number(m, -0.5)), add(m, e, r), r);
    Inst *denominator = add(m, numerator, sub(m, e, r));
    return flip_sign(m, divide(m, numerator, denominator), to_bits(m, x));
}
