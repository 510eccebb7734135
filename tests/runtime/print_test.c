// Printing. The expected text is what Python and PyTorch print.
#include "runtime/abi.h"
#include "tests/runtime/testing.h"

#include <math.h>

static char printed[4096];
static FILE *real_stdout;

static void capture(void) {
    real_stdout = stdout;
    stdout = fmemopen(printed, sizeof printed, "w");
}

static void assert_captured(const char *expected) {
    fclose(stdout);
    stdout = real_stdout;
    assert_string_equal(printed, expected);
}

TEST(floats_print_as_in_python) {
    static const struct {
        double value;
        const char *format, *expected;
    } cases[] = {
        {1, "", "1.0"},
        {-0.0, "", "-0.0"},
        {0.1F, "", "0.10000000149011612"},
        {1e15, "", "1000000000000000.0"},
        {1e16, "", "1e+16"},
        {1.5e-5, "", "1.5e-05"},
        {0x1p-24, "", "5.960464477539063e-08"},
        {-NAN, "", "nan"},
        {-INFINITY, "08F", "-0000INF"},
        {3.14159, ">8.3f", "   3.142"},
        {3.14159, "*^+9.2f", "**+3.14**"},
        {0.256, ".1%", "25.6%"},
        {1234567.891, ",.2f", "1,234,567.89"},
        {1234.5, ".2e", "1.23e+03"},
        {100, ".3", "1e+02"},
        {10, ".3", "10.0"},
        {-0.001, "z.1f", "0.0"},
    };
    for (size_t i = 0; i < COUNT(cases); i++) {
        capture();
        tdsl_print_number(TDSL_F64, &cases[i].value, cases[i].format);
        assert_captured(cases[i].expected);
    }
}

TEST(integers_print_as_in_python) {
    static const struct {
        int64_t value;
        const char *format, *expected;
    } cases[] = {
        {INT64_MIN, "", "-9223372036854775808"},
        {-42, "05d", "-0042"},
        {1234, "08,", "0,001,234"},
        {255, "#X", "0XFF"},
        {77, "_b", "100_1101"},
        {7, ".2f", "7.00"},
        {7, "é<3", "7éé"},
    };
    for (size_t i = 0; i < COUNT(cases); i++) {
        capture();
        tdsl_print_number(TDSL_I64, &cases[i].value, cases[i].format);
        assert_captured(cases[i].expected);
    }
    capture();
    tdsl_print_number(TDSL_BOOL, "\2", "");
    tdsl_print_text(" ");
    tdsl_print_number(TDSL_BOOL, "\2", "3");
    assert_captured("True   1");
}

#define assert_prints(dtype, shape, elements, suffix, expected)                                                        \
    do {                                                                                                               \
        capture();                                                                                                     \
        tdsl_print_tensor(dtype, COUNT(shape), shape, elements, suffix);                                               \
        assert_captured(expected);                                                                                     \
    } while (0)

TEST(tensors_print_as_in_pytorch) {
    const int64_t three[] = {3}, none[] = {0}, hollow[] = {2, 0}, cube[] = {2, 1, 2};
    assert_prints(TDSL_F32, three, ((float[]){1, -20, NAN}), "", "tensor([  1., -20.,  nan])");
    assert_prints(TDSL_F32, three, ((float[]){0.5F, 0, 12}), "requires_grad=True",
                  "tensor([ 0.5000,  0.0000, 12.0000], requires_grad=True)");
    assert_prints(TDSL_F64, three, ((double[]){1, 2000, -INFINITY}), "",
                  "tensor([1.0000e+00, 2.0000e+03,       -inf], dtype=torch.float64)");
    assert_prints(TDSL_F16, three, ((uint16_t[]){0x3C00, 0xC100, 0x7C00}), "",
                  "tensor([ 1.0000, -2.5000,     inf], dtype=torch.float16)");
    assert_prints(TDSL_BOOL, three, "\1\0\7", "", "tensor([ True, False,  True])");
    assert_prints(TDSL_I8, cube, "\1\2\3\xFF", "", "tensor([[[ 1,  2]],\n\n        [[ 3, -1]]], dtype=torch.int8)");
    assert_prints(TDSL_I64, none, NULL, "", "tensor([], dtype=torch.int64)");
    assert_prints(TDSL_F32, hollow, NULL, "", "tensor([], size=(2, 0))");
}

TEST(large_tensors_wrap_and_are_summarized) {
    int32_t numbers[1400];
    for (int i = 0; i < 1400; i++)
        numbers[i] = i;
    const int64_t row[] = {32}, matrix[] = {7, 200};
    assert_prints(TDSL_I32, row, numbers, "",
                  "tensor([ 0,  1,  2,  3,  4,  5,  6,  7,  8,  9, 10, 11, 12, 13, 14, 15, 16, 17,\n"
                  "        18, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 29, 30, 31],\n"
                  "       dtype=torch.int32)");
    assert_prints(TDSL_I32, matrix, numbers, "",
                  "tensor([[   0,    1,    2,  ...,  197,  198,  199],\n"
                  "        [ 200,  201,  202,  ...,  397,  398,  399],\n"
                  "        [ 400,  401,  402,  ...,  597,  598,  599],\n"
                  "        ...,\n"
                  "        [ 800,  801,  802,  ...,  997,  998,  999],\n"
                  "        [1000, 1001, 1002,  ..., 1197, 1198, 1199],\n"
                  "        [1200, 1201, 1202,  ..., 1397, 1398, 1399]], dtype=torch.int32)");
}

TEST(a_tensor_prints_to_a_file) {
    tdsl_tensor *tensor;
    tdsl_tensor_borrow(NULL, TDSL_BF16, 0, NULL, TDSL_CPU, &(uint16_t){0x3FC0}, &tensor);
    capture();
    tdsl_status status = tdsl_tensor_print(NULL, tensor, stdout);
    assert_captured("tensor(1.5000, dtype=torch.bfloat16)\n");
    assert_int_equal(status, TDSL_OK);
    tdsl_tensor_free(tensor);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(floats_print_as_in_python),   cmocka_unit_test(integers_print_as_in_python),
        cmocka_unit_test(tensors_print_as_in_pytorch), cmocka_unit_test(large_tensors_wrap_and_are_summarized),
        cmocka_unit_test(a_tensor_prints_to_a_file),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
