// The checks and the companions that surround every compiled function.
#include <dlpack/dlpack.h>
#include <setjmp.h>
#include <stdarg.h>
#include <string.h>

#include "functions.h"

#include <cmocka.h>

#define FLOATS(...) ((float[]){__VA_ARGS__})
#define assert_floats(actual, ...) assert_memory_equal(actual, FLOATS(__VA_ARGS__), sizeof FLOATS(__VA_ARGS__))
#define VECTOR(elements, length)                                                                                       \
    (&(DLTensor){.data = (elements),                                                                                   \
                 .device = {kDLCPU, 0},                                                                                \
                 .ndim = 1,                                                                                            \
                 .dtype = {kDLFloat, 32, 1},                                                                           \
                 .shape = (int64_t[]){length}})

static void assert_fault(tdsl_status status, tdsl_status expected, const char *text) {
    assert_int_equal(status, expected);
    if (!strstr(tdsl_message(NULL), text))
        assert_string_equal(tdsl_message(NULL), text);
}

static void sizes_are_checked(void **state) {
    (void)state;
    float x[2] = {1, 2}, result[2];
    assert_fault(functions_add(NULL, -1, x, x, 1, result), TDSL_ERROR_SIZE, "functions.tdsl:11:5: the size N is -1");
    assert_fault(functions_add(NULL, INT64_C(1) << 62, x, x, 1, result), TDSL_ERROR_SIZE, "too large");
    assert_fault(functions_add(NULL, INT64_MAX, x, x, 1, result), TDSL_ERROR_SIZE, "too large");
    // The product wraps to 0.
    assert_fault(functions_rows(NULL, INT64_C(1) << 32, INT64_C(1) << 32, x, result), TDSL_ERROR_SIZE, "too large");
    assert_fault(functions_outer_sum(NULL, x, INT64_C(1) << 32, result), TDSL_ERROR_SIZE, "too large");
    assert_int_equal(functions_outer_sum(NULL, x, 4, result), TDSL_OK);
    assert_floats(result, 37);
}

static void a_requirement_is_not_assumed_while_it_is_checked(void **state) {
    (void)state;
    float x[1] = {1}, result[1];
    for (int64_t count = -7; count < 1; count++)
        assert_fault(functions_thirds(NULL, 1, x, count, result), TDSL_ERROR_SIZE, "functions.tdsl:16:");
    assert_int_equal(functions_thirds(NULL, 1, x, INT64_MIN, result), TDSL_ERROR_SIZE);
    assert_int_equal(functions_thirds(NULL, 1, x, 1, result), TDSL_OK);
    assert_floats(result, 2);
}

static void buffers_are_checked(void **state) {
    (void)state;
    float x[4] = {1, 2, 3, 4};
    assert_fault(functions_add(NULL, 2, x, NULL, 1, x + 2), TDSL_ERROR_BUFFER, "'y' is a null");
    assert_fault(functions_add(NULL, 2, x, x, 1, x + 1), TDSL_ERROR_BUFFER, "overlaps");
    assert_fault(functions_positives(NULL, 0, NULL, NULL, &(int64_t){0}, NULL), TDSL_ERROR_BUFFER, "n0");
    assert_int_equal(functions_add(NULL, 0, NULL, NULL, 1, NULL), TDSL_OK);
    assert_int_equal(functions_add(NULL, 2, x, x, 2, x + 2), TDSL_OK);
    assert_floats(x, 1, 2, 3, 6);
}

static void a_fault_leaves_parameters_alone(void **state) {
    (void)state;
    float x[2] = {1, 2};
    assert_fault(functions_bump(NULL, 2, 2, x, (int64_t[]){1, 2}), TDSL_ERROR_VALUE, "functions.tdsl:37:");
    assert_floats(x, 1, 2);
    assert_int_equal(functions_bump(NULL, 2, 2, x, (int64_t[]){1, 0}), TDSL_OK);
    assert_floats(x, 4, 5);
}

static void computed_sizes_are_given_back(void **state) {
    (void)state;
    float result[4];
    int64_t shape[1], count, length;
    assert_int_equal(functions_positives_shapes(4, shape, NULL), TDSL_OK);
    assert_int_equal(shape[0], 4);
    assert_fault(functions_positives_shapes(-4, shape, NULL), TDSL_ERROR_SIZE, "N is -4");
    assert_int_equal(functions_positives(NULL, 4, FLOATS(1, -2, 3, 0), result, &count, &length), TDSL_OK);
    assert_true(count == 2 && length == 2);
    assert_floats(result, 1, 3);
}

static functions_Model swapping_model(float *bias) {
    static float swap[] = {0, 1, 1, 0};
    functions_Model model = {0};
    model.bias = bias;
    for (int i = 0; i < 8; i++) {
        model.layers[i].weight = swap;
        model.layers[i].gain = i + 1;
    }
    return model;
}

static void one_struct_serves_every_function(void **state) {
    (void)state;
    float bias[] = {1, 2}, result[2];
    functions_Model model = swapping_model(bias);
    assert_int_equal(functions_forward(NULL, 2, &model, FLOATS(1, 2), result), TDSL_OK);
    assert_floats(result, 40321, 80642);
    assert_int_equal(functions_clear(NULL, 2, &model), TDSL_OK);
    assert_floats(bias, 0, 0);
    model.layers[5].weight = NULL;
    assert_fault(functions_forward(NULL, 2, &model, bias, result), TDSL_ERROR_BUFFER, "model.layers.5.weight");
    assert_fault(functions_forward(NULL, 2, NULL, bias, result), TDSL_ERROR_BUFFER, "model is null");
}

static void the_stated_workspace_is_enough_and_needed(void **state) {
    (void)state;
    float bias[] = {1, 2}, result[2];
    functions_Model model = swapping_model(bias);
    tdsl_context *context = tdsl_context_create(NULL);
    size_t bytes;
    assert_int_equal(functions_forward_workspace(context, 2, &bytes), TDSL_OK);
    void *workspace = test_malloc(bytes);
    assert_int_equal(tdsl_set_workspace(context, workspace, bytes), TDSL_OK);
    assert_int_equal(functions_forward(context, 2, &model, FLOATS(1, 2), result), TDSL_OK);
    assert_floats(result, 40321, 80642);
    assert_int_equal(tdsl_set_workspace(context, workspace, bytes / 4), TDSL_OK);
    assert_int_equal(functions_forward(context, 2, &model, FLOATS(1, 2), result), TDSL_ERROR_WORKSPACE);
    assert_int_equal(functions_forward_workspace(context, INT64_C(1) << 40, &bytes), TDSL_ERROR_SIZE);
    tdsl_context_destroy(context);
    test_free(workspace);
}

static void each_call_draws_afresh(void **state) {
    (void)state;
    float first[4], second[4], again[4];
    assert_int_equal(tdsl_set_random_state(NULL, (tdsl_random_state){.seed = 7}), TDSL_OK);
    assert_true(functions_noise(NULL, first) == TDSL_OK && functions_noise(NULL, second) == TDSL_OK);
    assert_int_equal(tdsl_set_random_state(NULL, (tdsl_random_state){.seed = 7, .offset = 1}), TDSL_OK);
    assert_int_equal(functions_noise(NULL, again), TDSL_OK);
    assert_memory_not_equal(first, second, sizeof first);
    assert_memory_equal(second, again, sizeof first);
}

static void checked_entries_read_sizes_from_shapes(void **state) {
    (void)state;
    float x[] = {1, 2, 3, 4}, y[] = {10, 20}, result[2];
    assert_int_equal(functions_halves_checked(NULL, VECTOR(x, 4), VECTOR(y, 2), VECTOR(result, 2)), TDSL_OK);
    assert_floats(result, 11, 22);
}

static void checked_entries_name_what_is_wrong(void **state) {
    (void)state;
    float x[] = {1, 2, 3, 4}, result[4];
    assert_fault(functions_halves_checked(NULL, VECTOR(x, 3), VECTOR(x, 3), VECTOR(result, 1)), TDSL_ERROR_ARGUMENT,
                 "f32[2 * N]");
    assert_fault(functions_add_checked(NULL, VECTOR(x, 2), VECTOR(x, 3), 1, VECTOR(result, 2)), TDSL_ERROR_ARGUMENT,
                 "'y' must");
    assert_fault(functions_add_checked(NULL, VECTOR(x, 2), VECTOR(x, 2), 1, VECTOR(result, 1)), TDSL_ERROR_ARGUMENT,
                 "'result' must");
    assert_fault(functions_bump_checked(NULL, VECTOR(x, 2), VECTOR(result, 2)), TDSL_ERROR_ARGUMENT, "i64[M]");
    assert_int_not_equal(functions_add_checked(NULL, NULL, VECTOR(x, 2), 1, VECTOR(result, 2)), TDSL_OK);
    assert_fault(functions_add_checked(NULL, VECTOR(x, 2), VECTOR(x, 2), 1, VECTOR(x, 2)), TDSL_ERROR_BUFFER,
                 "overlaps");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(sizes_are_checked),
        cmocka_unit_test(a_requirement_is_not_assumed_while_it_is_checked),
        cmocka_unit_test(buffers_are_checked),
        cmocka_unit_test(a_fault_leaves_parameters_alone),
        cmocka_unit_test(computed_sizes_are_given_back),
        cmocka_unit_test(one_struct_serves_every_function),
        cmocka_unit_test(the_stated_workspace_is_enough_and_needed),
        cmocka_unit_test(each_call_draws_afresh),
        cmocka_unit_test(checked_entries_read_sizes_from_shapes),
        cmocka_unit_test(checked_entries_name_what_is_wrong),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
