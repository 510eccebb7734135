// erf, erfc and the normal distribution function.
#include "passes/lower/math/functions.h"

#include <math.h>

static Inst *emit_rational(const MathBuilder *m, const Series *numerator, const Series *denominator, Inst *x) {
    Inst *totals[2];
    emit_interleaved_horner(m, (const Series *[]){numerator, denominator}, x, totals);
    return divide(m, totals[0], totals[1]);
}

// The cubic u (k - u^2) has zero slope where it reaches 1 and -1. So u needs only half the precision there, which makes
// its series short and its rounding errors harmless, and the result needs no clamp.
Inst *math_erf(const MathBuilder *m, Inst *x) {
    const Coefficients *fit = m->format.fit;
    x = clamp(m, x, -fit->erf_limit, fit->erf_limit);
    Inst *z = mul(m, x, x);
    Inst *ratio = fit->erf_denominator.count > 1 ? emit_rational(m, &fit->erf_numerator, &fit->erf_denominator, z)
                                                 : emit_horner(m, &fit->erf_numerator, z);
    Inst *u = mul(m, x, mul_add(m, z, ratio, number(m, fit->erf_slope)));
    return mul(m, u, mul_add(m, negate(m, u), u, number(m, fit->erf_cubic)));
}

// (1 + erf(x / sqrt(2))) / 2 = 1/2 + v (3/2 - 2 v^2), where v is erf's u, scaled so that the cubic peaks at v = 1/2.
// A polynomial for v keeps growing past that, so clamping v makes the result exactly 0 or 1 there.
Inst *math_ndtr(const MathBuilder *m, Inst *x) {
    const Coefficients *fit = m->format.fit;
    Inst *half = number(m, 0.5);
    if (fit->erf_denominator.count > 1)
        return mul_add(m, math_erf(m, mul(m, x, number(m, M_SQRT1_2))), half, half);
    double scale = M_SQRT1_2 / 2 / sqrt(fit->erf_cubic / 3);
    Series series = {fit->erf_numerator.count + 1, {fit->erf_slope * scale}};
    for (int i = 1; i < series.count; i++)
        series.terms[i] = ldexp(fit->erf_numerator.terms[i - 1] * scale, -i);
    Inst *v = clamp(m, mul(m, x, emit_horner(m, &series, mul(m, x, x))), -0.5, 0.5);
    return mul_add(m, v, mul_add(m, negate(m, add(m, v, v)), v, number(m, 1.5)), half);
}

Inst *math_erfc(const MathBuilder *m, Inst *x) {
    const Coefficients *fit = m->format.fit;
    double underflow_limit = sqrt((m->format.bias + m->format.fraction_bits + 1) * M_LN2);
    Inst *a = clamp_max(m, absolute(m, x), underflow_limit);
    Inst *ratio = emit_rational(m, &fit->erfc_numerator, &fit->erfc_denominator, a);
    Inst *divisor = mul_add(m, a, sub(m, number(m, 2 / M_2_SQRTPI), ratio), number(m, 1));
    Inst *tail = math_precise_exp(m, two_product(m, negate(m, a), a), divisor);
    return select_if(m, less(m, x, number(m, 0)), sub(m, number(m, 2), tail), tail);
}
