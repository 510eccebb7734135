// The corners of the scalar operations: rounding, wrapping, and what C leaves undefined.
#include "tests/unit/fixture.h"

#include <math.h>

static int64_t integer_op(Op op, DType dtype, int64_t a, int64_t b) {
    return scalar_apply(op, dtype, dtype, (Scalar[]){{.i = a}, {.i = b}}).i;
}

static uint16_t half_bits(DType dtype, double value) {
    uint16_t bits;
    scalar_store(dtype, &bits, 0, (Scalar){.f = value});
    return bits;
}

static void halves_round_to_nearest_even(void **state) {
    (void)state;
    assert_int_equal(half_bits(DTYPE_F16, 1), 0x3C00);
    assert_int_equal(half_bits(DTYPE_F16, -0x1p-24), 0x8001);
    assert_int_equal(half_bits(DTYPE_F16, 65519), 0x7BFF);
    assert_int_equal(half_bits(DTYPE_F16, 65520), 0x7C00);
    assert_int_equal(half_bits(DTYPE_BF16, -INFINITY), 0xFF80);
    assert_true(isnan(scalar_from_float(DTYPE_BF16, NAN).f));
    for (DType dtype = DTYPE_F16; dtype <= DTYPE_BF16; dtype++)
        for (uint16_t pair[] = {0, 1}; isfinite(scalar_load(dtype, pair, 1).f); pair[0]++, pair[1]++) {
            double low = scalar_load(dtype, pair, 0).f, high = scalar_load(dtype, pair, 1).f;
            assert_int_equal(half_bits(dtype, low), pair[0]);
            assert_int_equal(half_bits(dtype, (low + high) / 2), pair[pair[0] & 1]);
            assert_int_equal(half_bits(dtype, (low + 3 * high) / 4), pair[1]);
        }
}

static void casts_saturate_and_then_wrap(void **state) {
    (void)state;
    assert_int_equal(scalar_from_float(DTYPE_I64, 1e30).i, INT64_MAX);
    assert_int_equal(scalar_from_float(DTYPE_I32, 1e30).i, -1);
    assert_int_equal(scalar_from_float(DTYPE_I8, NAN).i, 0);
    assert_int_equal(scalar_from_float(DTYPE_U8, -1.9).i, 255);
    assert_int_equal(scalar_from_float(DTYPE_BOOL, 0.5).i, 1);
    assert_int_equal(scalar_from_int(DTYPE_BOOL, 256).i, 1);
    // Through f64, this would be a tie, and round down.
    assert_true(scalar_from_int(DTYPE_F32, (INT64_C(1) << 60) + (INT64_C(1) << 36) + 1).f == 0x1.000002p60);
}

static void integers_never_trap(void **state) {
    (void)state;
    assert_int_equal(integer_op(OP_DIV, DTYPE_I64, INT64_MIN, -1), INT64_MIN);
    assert_int_equal(integer_op(OP_DIV, DTYPE_I32, 7, 0), 0);
    assert_int_equal(integer_op(OP_REM, DTYPE_I32, -7, 2), -1);
    assert_int_equal(integer_op(OP_ADD, DTYPE_I8, 127, 1), -128);
    assert_int_equal(integer_op(OP_SHL, DTYPE_I32, 1, 32), 0);
    assert_int_equal(integer_op(OP_SHR, DTYPE_I16, -5, -1), -1);
    assert_int_equal(integer_op(OP_SHR, DTYPE_U8, 200, 9), 0);
    assert_int_equal(integer_op(OP_LSHR, DTYPE_I8, -1, 1), 127);
    assert_int_equal(scalar_identity(OP_MAX, DTYPE_I16).i, INT16_MIN);
    assert_int_equal(scalar_identity(OP_MIN, DTYPE_U8).i, 255);
}

static void nan_wins_a_maximum(void **state) {
    (void)state;
    const Scalar values[] = {{.f = NAN}, {.f = 1}, {.f = NAN}};
    for (int i = 0; i < 4; i++)
        assert_true(isnan(scalar_apply(i / 2 ? OP_MAX : OP_MIN, DTYPE_F32, DTYPE_F32, values + i % 2).f));
}

static void floats_print_with_few_digits(void **state) {
    assert_string_equal(scalar_string(*state, DTYPE_F32, scalar_from_float(DTYPE_F32, 0.1)), "0.1");
    assert_string_equal(scalar_string(*state, DTYPE_F64, scalar_from_float(DTYPE_F32, 0.1)), "0.10000000149011612");
    assert_string_equal(scalar_string(*state, DTYPE_F32, (Scalar){.f = -INFINITY}), "-inf");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(halves_round_to_nearest_even), cmocka_unit_test(casts_saturate_and_then_wrap),
        cmocka_unit_test(integers_never_trap),          cmocka_unit_test(nan_wins_a_maximum),
        COMPILER_TEST(floats_print_with_few_digits),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
