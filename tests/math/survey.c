// Prints the largest error and the speed of each elementary function.
//
//     math_survey speed|sampled|exhaustive [CPU [FUNCTION]]
//
// `exhaustive` tries every f32 against the f64 kernel, which `sampled` checks against the C library.
#include "tests/math/kernels.h"

#include <math.h>
#include <stdio.h>
#include <string.h>
#include <time.h>

enum { BATCH = 1024, SAMPLES = 1000000, TIMINGS = 200, CALLS = 20 };

typedef struct Survey {
    const char *mode, *cpu, *function;
    bool has_failed;
} Survey;

static double seconds_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

static double nanoseconds_per_element(Kernel *kernel, const MathFunction *function, DType dtype) {
    _Alignas(64) double arrays[3][BATCH];
    for (int i = 0; i < BATCH; i++) {
        scalar_store(dtype, arrays[0], i, (Scalar){.f = random_between(function->low, function->high)});
        scalar_store(dtype, arrays[1], i, (Scalar){.f = random_between(1, 3)});
    }
    double best = INFINITY;
    for (int timing = 0; timing < TIMINGS; timing++) {
        double start = seconds_now();
        for (int call = 0; call < CALLS; call++)
            kernel(BATCH, arrays[0], arrays[1], arrays[2]);
        best = fmin(best, seconds_now() - start);
    }
    return best * 1e9 / (CALLS * BATCH);
}

// A quick test that passes most elements without error_in_ulps().
static bool is_plainly_within(double ulps, float got, double exact) {
    union {
        double value;
        uint64_t bits;
    } binade = {exact};
    binade.bits &= 0x7FF0000000000000;
    if (isnan(exact) || (isinf(got) && (float)exact == got))
        return isnan(got) == isnan(exact);
    double unit = MAX(binade.value, 0x1p-126) * 0x1p-23;
    return fabs(got - exact) < ulps * unit && !signbit(got) == !signbit(exact) && exact != 0 && !isinf(exact);
}

static WorstError exhaustive_error(const Kernels *kernels, int function) {
    WorstError worst = {0.5, 0, 0, 0};
    for (uint64_t first = 0; first <= UINT32_MAX; first += BATCH) {
        union {
            uint32_t bits[BATCH];
            float values[BATCH];
        } x;
        double wide[BATCH];
        for (int i = 0; i < BATCH; i++) {
            x.bits[i] = (uint32_t)first + i;
            wide[i] = x.values[i];
        }
        float got[BATCH];
        double exact[BATCH];
        kernels->f32[function](BATCH, x.values, NULL, got);
        kernels->f64[function](BATCH, wide, NULL, exact);
        for (int i = 0; i < BATCH; i++) {
            if (is_plainly_within(worst.ulps, got[i], exact[i]) || got[i] == exact[i])
                continue;
            double ulps = error_in_ulps(DTYPE_F32, got[i], exact[i]);
            if (ulps > worst.ulps)
                worst = (WorstError){ulps, wide[i], 0, got[i]};
        }
    }
    return worst;
}

static void report_error(Survey *survey, DType dtype, WorstError worst) {
    printf("  %s %5.2f ulp at %-24.17g", dtype_name(dtype), worst.ulps, worst.x);
    survey->has_failed |= worst.ulps > 4;
}

static void survey_function(Survey *survey, const Kernels *kernels, int index) {
    const MathFunction *function = &math_functions[index];
    printf("%-6s", op_info[function->op].name);
    for (DType dtype = DTYPE_F32; dtype <= DTYPE_F64; dtype++) {
        Kernel *kernel = kernel_of(kernels, index, dtype);
        if (strcmp(survey->mode, "speed") == 0)
            printf("  %s %6.3f ns", dtype_name(dtype), nanoseconds_per_element(kernel, function, dtype));
        else if (strcmp(survey->mode, "sampled") == 0)
            report_error(survey, dtype, sampled_error(kernel, function, dtype, SAMPLES));
        else if (dtype == DTYPE_F32 && function->unary)
            report_error(survey, dtype, exhaustive_error(kernels, index));
    }
    printf("\n");
    fflush(stdout);
}

static void run(Compiler *c, void *argument) {
    Survey *survey = argument;
    Kernels kernels = kernels_load(c, survey->cpu, 0);
    for (int i = 0; i < MATH_FUNCTION_COUNT; i++)
        if (!survey->function || strcmp(survey->function, op_info[math_functions[i].op].name) == 0)
            survey_function(survey, &kernels, i);
}

int main(int count, char **arguments) {
    Survey survey = {count > 1 ? arguments[1] : "", count > 2 ? arguments[2] : "native",
                     count > 3 ? arguments[3] : NULL, false};
    if (strcmp(survey.mode, "speed") != 0 && strcmp(survey.mode, "sampled") != 0 &&
        strcmp(survey.mode, "exhaustive") != 0) {
        fprintf(stderr, "usage: math_survey speed|sampled|exhaustive [CPU [FUNCTION]]\n");
        return 2;
    }
    Compiler compiler = {0};
    if (compiler_protect(&compiler, run, &survey) != OUTCOME_OK) {
        fputs(compiler.diagnostic, stderr);
        survey.has_failed = true;
    }
    compiler_free(&compiler);
    return survey.has_failed;
}
