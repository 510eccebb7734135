// Measures how far a kernel is from the C library's long double function.
#include "tests/math/kernels.h"

#include <float.h>
#include <math.h>
#include <stdlib.h>

enum { BATCH = 256, NEIGHBOURS = 24 };

double error_in_ulps(DType dtype, double got, long double exact) {
    if (isnan(got) || isnan(exact))
        return isnan(got) && isnan(exact) ? 0 : INFINITY;
    if (!signbit(got) != !signbit(exact))
        return INFINITY;
    if (exact == 0 || isinf(exact))
        return got == exact ? 0 : INFINITY;
    bool is_f32 = dtype == DTYPE_F32;
    long double overflow = ldexpl(1, is_f32 ? FLT_MAX_EXP : DBL_MAX_EXP);
    long double size = fminl(fabsl(exact), overflow);
    int exponent = MAX(ilogbl(size) + 1, is_f32 ? FLT_MIN_EXP : DBL_MIN_EXP);
    return (double)ldexpl(fabsl(fminl(fabs(got), overflow) - size), (is_f32 ? FLT_MANT_DIG : DBL_MANT_DIG) - exponent);
}

double random_between(double low, double high) {
    return low + (high - low) * (drand48() + drand48() * 0x1p-48);
}

// Arguments wait here until there are enough to run.
typedef struct Trial {
    Kernel *kernel;
    const MathFunction *function;
    DType dtype;
    int count;
    double x[BATCH], y[BATCH], result[BATCH]; // room for elements of the dtype
    WorstError worst;
} Trial;

static void run_batch(Trial *trial) {
    trial->kernel(BATCH, trial->x, trial->y, trial->result);
    for (int i = 0; i < trial->count; i++) {
        double x = scalar_load(trial->dtype, trial->x, i).f;
        double y = scalar_load(trial->dtype, trial->y, i).f;
        double got = scalar_load(trial->dtype, trial->result, i).f;
        const MathFunction *function = trial->function;
        double ulps = error_in_ulps(trial->dtype, got, function->unary ? function->unary(x) : function->binary(x, y));
        if (ulps > trial->worst.ulps)
            trial->worst = (WorstError){ulps, x, y, got};
    }
    trial->count = 0;
}

static void try_one(Trial *trial, double x, double y) {
    scalar_store(trial->dtype, trial->x, trial->count, (Scalar){.f = x});
    scalar_store(trial->dtype, trial->y, trial->count, (Scalar){.f = y});
    if (++trial->count == BATCH)
        run_batch(trial);
}

static void try_special_values(Trial *trial) {
    const double sizes[] = {
        0,
        DBL_TRUE_MIN,
        DBL_MIN,
        FLT_TRUE_MIN,
        FLT_MIN,
        1e-20,
        0.5,
        1,
        1.5,
        2,
        3,
        1e4,
        0x1p24,
        0x1p23 + 1,
        0x1p53,
        FLT_MAX,
        DBL_MAX,
        INFINITY,
        NAN,
        0x1p52 + 1,
        nan("0x7ffffffffffff"),
    };
    for (int i = 0; i < 2 * COUNT_OF(sizes); i++)
        for (int j = 0; j < 2 * COUNT_OF(sizes); j++)
            try_one(trial, copysign(sizes[i / 2], 0.5 - i % 2), copysign(sizes[j / 2], 0.5 - j % 2));
}

static void try_neighbours(Trial *trial, double x) {
    double step = trial->dtype == DTYPE_F32 ? FLT_EPSILON / 2 : DBL_EPSILON / 2;
    for (int i = -NEIGHBOURS; i <= NEIGHBOURS; i++) {
        try_one(trial, x * (1 + i * step), 1 / step);
        try_one(trial, -x * (1 + i * step), x);
    }
}

// Overflow and underflow, the seams of the reductions, and the zeros of sin and cos.
static void try_seams(Trial *trial) {
    const double exponents[] = {0.25, 0.5, 1, 126, 127.5, 128, 149, 150, 1022, 1023.5, 1024, 1074, 1075};
    const double quarter_turns[] = {0.5, 1, 2, 3, 226, 710, 66317, 83443, 364913, 667544};
    for (int i = 0; i < COUNT_OF(exponents); i++)
        try_neighbours(trial, exponents[i] * M_LN2);
    for (int i = 0; i < COUNT_OF(quarter_turns); i++)
        try_neighbours(trial, quarter_turns[i] * M_PI_2);
    try_neighbours(trial, 1);
    try_neighbours(trial, M_SQRT2);
}

static double random_magnitude(int lowest_exponent, int highest_exponent) {
    return ldexp(random_between(1, 2), (int)floor(random_between(lowest_exponent, highest_exponent)));
}

static void try_random(Trial *trial) {
    const MathFunction *function = trial->function;
    int range = trial->dtype == DTYPE_F32 ? FLT_MAX_EXP + FLT_MANT_DIG : DBL_MAX_EXP + DBL_MANT_DIG;
    double sign = random_between(-1, 1);
    try_one(trial, random_between(function->low, function->high), random_between(-9, 9));
    try_one(trial, copysign(random_magnitude(-12, 22), sign), round(random_between(-9, 9)));
    try_one(trial, copysign(random_magnitude(-range, range), sign), random_magnitude(-range, range));
    // A power of any size, from a base that is near 1, where the logarithm's error counts the most.
    double base = random_between(0.5, 2);
    try_one(trial, function->binary ? base : sign * range * M_LN2, sign * range / log2(base));
}

WorstError sampled_error(Kernel *kernel, const MathFunction *function, DType dtype, int64_t random_count) {
    Trial trial = {.kernel = kernel, .function = function, .dtype = dtype};
    try_special_values(&trial);
    try_seams(&trial);
    for (int64_t i = 0; i < random_count; i += 4)
        try_random(&trial);
    run_batch(&trial);
    return trial.worst;
}
