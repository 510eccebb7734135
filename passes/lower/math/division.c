// Division by a constant, as two multiplications by the parts of its reciprocal (Brisebarre and Muller).
#include "passes/lower/math/functions.h"

#include <math.h>
#include <stdlib.h>

// The error of the parts' products is below MAX_MIDPOINT_DISTANCE / (the divisor's significand) half ulps.
enum { MAX_MIDPOINT_DISTANCE = 16, MAX_DIVISOR_EXPONENT = 30 };

// `low` has the sign of `high`, so that an infinity or a zero keeps its sign.
typedef struct Reciprocal {
    double high, low;
} Reciprocal;

static double round_to_format(const FloatFormat *format, double x) {
    return format->dtype == DTYPE_F32 ? (float)x : x;
}

static Reciprocal split_reciprocal(const FloatFormat *format, double divisor) {
    double high = round_to_format(format, 1 / divisor);
    if (fma(-high, divisor, 1) < 0)
        high = format->dtype == DTYPE_F32 ? nextafterf((float)high, 0) : nextafter(high, 0);
    return (Reciprocal){high, round_to_format(format, fma(-high, divisor, 1) / divisor)};
}

static bool rounds_correctly(const FloatFormat *format, double x, double divisor, Reciprocal r) {
    if (format->dtype == DTYPE_F32)
        return fmaf((float)x, (float)r.high, (float)x * (float)r.low) == (float)x / (float)divisor;
    return fma(x, r.high, x * r.low) == x / divisor;
}

// Only a quotient near the midpoint of two floats can round wrongly. With the odd significand `modulus`, those of the
// significands x are where x * 2^shift is congruent to a small number.
static bool always_rounds_correctly(const FloatFormat *format, double divisor, Reciprocal r) {
    int precision = format->fraction_bits + 1, exponent;
    int64_t limit = INT64_C(1) << precision, modulus = (int64_t)ldexp(frexp(fabs(divisor), &exponent), precision);
    int zero_bits = __builtin_ctzll(modulus);
    modulus >>= zero_bits;
    int max_distance = zero_bits < 5 ? MAX_MIDPOINT_DISTANCE >> zero_bits : 0;
    for (int distance = -max_distance; distance <= max_distance; distance++) {
        int64_t residue = (distance + modulus) % modulus;
        for (int shift = 0; distance && shift <= precision + 1; shift++) {
            for (int64_t x = residue; x < limit; x += modulus)
                if (!rounds_correctly(format, (double)x, divisor, r))
                    return false;
            residue = (residue + residue % 2 * modulus) / 2;
        }
    }
    return true;
}

Inst *math_divide(const MathBuilder *m, Inst *x, Inst *y) {
    if (y->kind != INST_CONSTANT || x->type.lanes == 1 || !m->has_fma || !isnormal(y->constant.f) ||
        abs(ilogb(y->constant.f)) > MAX_DIVISOR_EXPONENT || !is_enabled(m->b->compiler, "multiply-by-reciprocals"))
        return divide(m, x, y);
    Reciprocal r = split_reciprocal(&m->format, y->constant.f);
    if (r.low == 0 || !always_rounds_correctly(&m->format, y->constant.f, r))
        return divide(m, x, y);
    return mul_add(m, x, number(m, r.high), mul(m, x, number(m, r.low)));
}
