// The elementary functions, each for the float format of its MathBuilder.
#pragma once

#include "passes/lower/math/arithmetic.h"

// division.c. The quotient is correctly rounded, or within one ulp if it is near the subnormal range.
Inst *math_divide(const MathBuilder *m, Inst *x, Inst *y);

// exponential.c
Inst *math_exp(const MathBuilder *m, Inst *x);
Inst *math_softmax_exp(const MathBuilder *m, Inst *x);
Inst *math_exp2(const MathBuilder *m, Inst *x);
Inst *math_expp1(const MathBuilder *m, Inst *x); // exp(x) + 1
Inst *math_expm1(const MathBuilder *m, Inst *x);
Inst *math_tanh(const MathBuilder *m, Inst *x);
// exp(x.high + x.low) / divisor, to about one ulp. `x.low` and `divisor` may be NULL.
Inst *math_precise_exp(const MathBuilder *m, DoubleWord x, Inst *divisor);

// error_function.c
Inst *math_erf(const MathBuilder *m, Inst *x);
Inst *math_ndtr(const MathBuilder *m, Inst *x);
Inst *math_erfc(const MathBuilder *m, Inst *x);

// logarithm.c
Inst *math_log(const MathBuilder *m, Inst *x);
Inst *math_log1p(const MathBuilder *m, Inst *x);
Inst *math_pow(const MathBuilder *m, Inst *x, Inst *y);

// periodic.c
Inst *math_sin(const MathBuilder *m, Inst *x);
Inst *math_cos(const MathBuilder *m, Inst *x);
Inst *math_atan(const MathBuilder *m, Inst *x);
Inst *math_rem(const MathBuilder *m, Inst *x, Inst *y);
