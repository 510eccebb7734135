// The elementary functions are within 4 ulp, exact where people count on it, and the same for any number of lanes.
#include "tests/math/kernels.h"

#include <float.h>
#include <math.h>
#include <setjmp.h>
#include <stdarg.h>
#include <string.h>

#include <cmocka.h>

#ifdef __x86_64__
#define OLDEST_CPU "x86-64" // it has no fused multiply-add
#else
#define OLDEST_CPU "generic"
#endif

enum { SAMPLES = 20000, COUNT = 1024 };

typedef struct Fixture {
    Compiler compiler;
    Kernels native, oldest, scalar, widest;
    Kernel *softmax_exp, *ndtr;
} Fixture;

static void load(Compiler *c, void *argument) {
    Fixture *fixture = argument;
    fixture->native = kernels_load(c, "native", 0);
    fixture->oldest = kernels_load(c, OLDEST_CPU, 0);
    fixture->scalar = kernels_load(c, "native", 1);
    fixture->widest = kernels_load(c, "native", WIDEST_LANES);
    fixture->softmax_exp = load_kernel(c, "native", OP_SOFTMAX_EXP, DTYPE_F32);
    fixture->ndtr = load_kernel(c, "native", OP_NDTR, DTYPE_F32);
}

static int set_up(void **state) {
    Fixture *fixture = *state = test_calloc(1, sizeof *fixture);
    if (compiler_protect(&fixture->compiler, load, fixture) == OUTCOME_OK)
        return 0;
    print_error("%s", fixture->compiler.diagnostic);
    return -1;
}

static int tear_down(void **state) {
    compiler_free(&((Fixture *)*state)->compiler);
    test_free(*state);
    return 0;
}

static void assert_accurate(const Kernels *kernels) {
    int failures = 0;
    for (DType dtype = DTYPE_F32; dtype <= DTYPE_F64; dtype++) {
        for (int i = 0; i < MATH_FUNCTION_COUNT; i++) {
            const MathFunction *function = &math_functions[i];
            WorstError worst = sampled_error(kernel_of(kernels, i, dtype), function, dtype, SAMPLES);
            if (worst.ulps <= (function->op == OP_REM ? 0 : 4))
                continue;
            print_error("%s %s(%.17g, %.17g) is %.17g, off by %.2f ulp\n", dtype_name(dtype),
                        op_info[function->op].name, worst.x, worst.y, worst.got, worst.ulps);
            failures++;
        }
    }
    assert_int_equal(failures, 0);
}

static void test_accuracy(void **state) {
    assert_accurate(&((Fixture *)*state)->native);
}

static void test_accuracy_on_the_oldest_processor(void **state) {
    assert_accurate(&((Fixture *)*state)->oldest);
}

static double apply(const Kernels *kernels, Op op, DType dtype, double x, double y) {
    double arrays[3][WIDEST_LANES] = {0};
    scalar_store(dtype, arrays[0], 0, (Scalar){.f = x});
    scalar_store(dtype, arrays[1], 0, (Scalar){.f = y});
    int function = 0;
    while (math_functions[function].op != op)
        function++;
    kernel_of(kernels, function, dtype)(WIDEST_LANES, arrays[0], arrays[1], arrays[2]);
    return scalar_load(dtype, arrays[2], 0).f;
}

static void assert_exact_values(const Kernels *kernels, DType dtype) {
    static const struct {
        Op op;
        double x, y, result;
    } cases[] = {
        {OP_EXP, 0, 0, 1},         {OP_EXP, -1000, 0, 0}, {OP_EXP, 1000, 0, INFINITY}, {OP_EXPM1, -50, 0, -1},
        {OP_TANH, 20, 0, 1},       {OP_TANH, -20, 0, -1}, {OP_ERF, 6, 0, 1},           {OP_ERF, -6, 0, -1},
        {OP_ERFC, 0, 0, 1},        {OP_ERFC, -6, 0, 2},   {OP_ERFC, 30, 0, 0},         {OP_COS, 0, 0, 1},
        {OP_SIN, M_PI_2, 0, 1},    {OP_COS, M_PI, 0, -1}, {OP_POW, 10, 2, 100},        {OP_POW, -3, 3, -27},
        {OP_POW, 2, -20, 0x1p-20}, {OP_POW, 9, 0.5, 3},   {OP_POW, 7, 1, 7},           {OP_POW, -1, INFINITY, 1},
    };
    for (int i = 0; i < COUNT_OF(cases); i++) {
        double got = apply(kernels, cases[i].op, dtype, cases[i].x, cases[i].y);
        if (got != cases[i].result)
            fail_msg("%s %s(%g, %g) is %.17g", dtype_name(dtype), op_info[cases[i].op].name, cases[i].x, cases[i].y,
                     got);
    }
}

static void assert_saturates_at_one(const Kernels *kernels, DType dtype) {
    for (int i = 0; i < SAMPLES; i++) {
        assert_true(apply(kernels, OP_ERF, dtype, random_between(3, 6), 0) <= 1);
        assert_true(apply(kernels, OP_TANH, dtype, random_between(7, 20), 0) <= 1);
    }
}

static void test_exact_values_and_bounds(void **state) {
    const Fixture *fixture = *state;
    for (DType dtype = DTYPE_F32; dtype <= DTYPE_F64; dtype++) {
        assert_exact_values(&fixture->native, dtype);
        assert_exact_values(&fixture->oldest, dtype);
        assert_saturates_at_one(&fixture->native, dtype);
        assert_saturates_at_one(&fixture->oldest, dtype);
    }
}

// Some arguments take the slow paths, which must leave their neighbours' results as they were.
static void assert_same_for_any_lanes(const Fixture *fixture, int function, DType dtype) {
    double x[COUNT];
    double y[COUNT];
    for (int i = 0; i < COUNT; i++) {
        scalar_store(dtype, x, i, (Scalar){.f = i % 23 ? random_between(0.1, 9) : i % 2 ? 1e30 : 0});
        scalar_store(dtype, y, i, (Scalar){.f = random_between(1, 3)});
    }
    const Kernels *variants[] = {&fixture->scalar, &fixture->native, &fixture->widest};
    double results[COUNT_OF(variants)][COUNT];
    for (int i = 0; i < COUNT_OF(variants); i++) {
        kernel_of(variants[i], function, dtype)(COUNT, x, y, results[i]);
        assert_memory_equal(results[i], results[0], (size_t)COUNT * dtype_bytes(dtype));
    }
}

static void test_lanes_are_independent(void **state) {
    for (DType dtype = DTYPE_F32; dtype <= DTYPE_F64; dtype++)
        for (int i = 0; i < MATH_FUNCTION_COUNT; i++)
            assert_same_for_any_lanes(*state, i, dtype);
}

static void test_softmax_exp_error_bound(void **state) {
    Kernel *kernel = ((const Fixture *)*state)->softmax_exp;
    float x[COUNT] = {0, -INFINITY, NAN, -1000}, results[COUNT];
    kernel(COUNT, x, NULL, results);
    assert_true(results[0] == 1 && results[1] == 0 && isnan(results[2]) && results[3] == 0);
    for (int start = 0; start > -110; start--) {
        for (int i = 0; i < COUNT; i++)
            x[i] = (float)random_between(start - 1, start);
        kernel(COUNT, x, NULL, results);
        for (int i = 0; i < COUNT; i++)
            if (error_in_ulps(DTYPE_F32, results[i], expl(x[i])) > 3 - x[i] / 20)
                fail_msg("softmax_exp(%.9g) is %.9g", x[i], results[i]);
    }
}

static void test_ndtr_error_bound(void **state) {
    Kernel *kernel = ((const Fixture *)*state)->ndtr;
    float x[COUNT] = {0, -INFINITY, NAN, INFINITY}, results[COUNT];
    kernel(COUNT, x, NULL, results);
    assert_true(results[0] == 0.5 && results[1] == 0 && isnan(results[2]) && results[3] == 1);
    for (int exponent = -8; exponent < 128; exponent++) {
        for (int i = 0; i < COUNT; i++)
            x[i] = (float)ldexp(random_between(-1, 1), exponent);
        kernel(COUNT, x, NULL, results);
        for (int i = 0; i < COUNT; i++) {
            double tolerance = fabsf(x[i]) > 9 ? 1e-18 : FLT_EPSILON;
            if (!(fabs(results[i] - erfc(-x[i] * M_SQRT1_2) / 2) <= tolerance))
                fail_msg("ndtr(%.9g) is %.9g", x[i], results[i]);
        }
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_accuracy),
        cmocka_unit_test(test_accuracy_on_the_oldest_processor),
        cmocka_unit_test(test_exact_values_and_bounds),
        cmocka_unit_test(test_lanes_are_independent),
        cmocka_unit_test(test_softmax_exp_error_bound),
        cmocka_unit_test(test_ndtr_error_bound),
    };
    return cmocka_run_group_tests(tests, set_up, tear_down);
}
