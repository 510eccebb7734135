// Each elementary function as a loop over arrays, and the means to measure its error.
#pragma once

#include "ir/scalar.h"

typedef struct MathFunction {
    Op op;
    long double (*unary)(long double);
    long double (*binary)(long double, long double);
    double low, high; // where it is usually called
} MathFunction;

enum { MATH_FUNCTION_COUNT = 13, WIDEST_LANES = 16 };
extern const MathFunction math_functions[MATH_FUNCTION_COUNT];

// `count` is a multiple of WIDEST_LANES. A function of one argument ignores `y`.
typedef void Kernel(int64_t count, const void *x, const void *y, void *result);

typedef struct Kernels {
    Kernel *f32[MATH_FUNCTION_COUNT], *f64[MATH_FUNCTION_COUNT];
} Kernels;

// Compiles them for a processor, as --cpu names it. With 0 for `lanes` they use its vectors.
Kernels kernels_load(Compiler *c, const char *cpu, int lanes);
Kernel *load_kernel(Compiler *c, const char *cpu, Op op, DType dtype); // of an operation that is not in math_functions
static inline Kernel *kernel_of(const Kernels *kernels, int function, DType dtype) {
    return (dtype == DTYPE_F32 ? kernels->f32 : kernels->f64)[function];
}

// In units of the last place of `exact` in that type. It is infinite for a wrong NaN or sign.
double error_in_ulps(DType dtype, double got, long double exact);

typedef struct WorstError {
    double ulps, x, y, got;
} WorstError;

// Runs a kernel on special values, on the neighbours of the points where it changes course, and on `random_count`
// random arguments, and compares it with the C library's long double function.
WorstError sampled_error(Kernel *kernel, const MathFunction *function, DType dtype, int64_t random_count);
double random_between(double low, double high);
