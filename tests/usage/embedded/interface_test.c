// The C interface on a target with 32-bit pointers. It prints each failed expectation, and then what model_show() does.
#include <dlpack/dlpack.h>

#include "model.h"

#include <string.h>

#define EXPECT(condition) ((condition) ? (void)0 : (void)printf("line %d: expected %s\n", __LINE__, #condition))

enum { GUARD_BYTE = 0x5A };

static const float X[3] = {1, 2, 3};
static char workspace[model_sum_median_WORKSPACE_BYTES + 4096];

static bool has_message(const char *text) {
    return strstr(tdsl_message(NULL), text) != NULL;
}

static void test_record_layout(void) {
    const float values[7][3] = {{1}, {2}, {3}, {4}, {5}, {6}, {0.5F}};
    model_Outer record = {values[0], {values[1], 2, values[2]}, values[3], values[4], values[5], 2, values[6]};
    float result[3];
    EXPECT(model_combine(NULL, &record, result) == TDSL_OK && result[0] == 2 * 65435 + 0.5F);
}

static void test_checked_entry(void) {
    float result[3];
    DLTensor x = {(void *)X, {kDLCPU, 0}, 1, {kDLFloat, 32, 1}, (int64_t[]){3}, NULL, 0}, negated = x;
    negated.data = result;
    EXPECT(model_negate_checked(NULL, &x, &negated) == TDSL_OK && result[2] == -3);
}

static void test_workspace_constant(void) {
    size_t bytes[2] = {0, GUARD_BYTE};
    EXPECT(model_sum_median_workspace(NULL, bytes) == TDSL_OK && bytes[1] == GUARD_BYTE);
    EXPECT(bytes[0] == model_sum_median_WORKSPACE_BYTES);
    static float x[50 * 7];
    for (int i = 0; i < 50 * 7; i++)
        x[i] = (float)-i;
    float result;
    tdsl_set_workspace(NULL, workspace + 1, bytes[0] - 1);
    EXPECT(model_sum_median(NULL, x, &result) == TDSL_ERROR_WORKSPACE);
    workspace[1 + bytes[0]] = GUARD_BYTE;
    tdsl_set_workspace(NULL, workspace + 1, bytes[0]);
    EXPECT(model_sum_median(NULL, x, &result) == TDSL_OK && result == -(7 * 24 * 7 + 21));
    EXPECT(workspace[1 + bytes[0]] == GUARD_BYTE);
    tdsl_set_workspace(NULL, NULL, 0);
#ifdef __arm__
    EXPECT(model_sum_median(NULL, x, &result) == TDSL_ERROR_MEMORY);
#else
    EXPECT(model_sum_median(NULL, x, &result) == TDSL_OK);
#endif
    tdsl_set_workspace(NULL, workspace, sizeof workspace);
}

#if defined(model_sum_sorted_products_WORKSPACE_BYTES) || defined(model_WORKSPACE_BYTES)
#error "a workspace that depends on a run-time size must have no constant"
#endif

static void test_state_constant(void) {
    static _Alignas(256) char memory[model_STATE_BYTES + 2];
    model_state *state;
    float result[3];
    EXPECT(model_state_bytes() == model_STATE_BYTES);
    EXPECT(model_state_create_in(NULL, memory + 1, model_STATE_BYTES - 1, &state) == TDSL_ERROR_BUFFER);
    memset(memory, GUARD_BYTE, sizeof memory);
    EXPECT(model_state_create_in(NULL, memory + 1, model_STATE_BYTES, &state) == TDSL_OK);
    EXPECT(model_accumulate(NULL, state, X, result) == TDSL_OK);
#ifdef __wasi__
    EXPECT(model_state_save(NULL, state, "state.safetensors") == TDSL_OK);
    EXPECT(model_accumulate(NULL, state, X, result) == TDSL_OK);
    EXPECT(model_state_load(NULL, state, "state.safetensors") == TDSL_OK);
#endif
    EXPECT(model_accumulate(NULL, state, X, result) == TDSL_OK && result[2] == 6);
    EXPECT(((const float *)tdsl_state_get_tensor(state, "total")->data)[1] == 4);
    model_state_destroy(state);
    EXPECT(memory[0] == GUARD_BYTE && memory[sizeof memory - 1] == GUARD_BYTE);
}

// Each of these byte counts is 0 or small modulo 2^32.
static void test_sizes_beyond_address_space(void) {
    float result[3];
    size_t bytes;
    tdsl_tensor *tensor;
    EXPECT(model_negate(NULL, INT64_C(1) << 30, X, result) == TDSL_ERROR_SIZE && has_message("address space"));
    EXPECT(model_sum_sorted_products_workspace(NULL, 1 << 16, &bytes) == TDSL_ERROR_SIZE);
    EXPECT(model_sum_sorted_products(NULL, 1 << 16, (const float *)(1U << 31), result) == TDSL_ERROR_SIZE);
    EXPECT(tdsl_tensor_empty(NULL, TDSL_F32, 1, (int64_t[]){1 << 30}, TDSL_CPU, &tensor) == TDSL_ERROR_SIZE);
}

static void test_messages(void) {
    float result;
    EXPECT(model_take_element(NULL, X, &(int64_t){INT64_C(1) << 32}, &result) == TDSL_ERROR_VALUE);
    EXPECT(has_message("4294967296"));
    EXPECT(model_take_element(NULL, (float[3]){12.5F}, &(int64_t){0}, &result) == TDSL_ERROR_VALUE);
    EXPECT(has_message("x[0] is 12.50"));
}

static void test_one_thread(void) {
    EXPECT(tdsl_set_threads(NULL, 2) == TDSL_ERROR_ARGUMENT && tdsl_set_threads(NULL, 1) == TDSL_OK);
    EXPECT(tdsl_threads(NULL) == 1);
}

static void test_flush_to_zero(void) {
#ifdef __arm__
    enum { FLUSH_TO_ZERO = 1 << 24 };
    float result;
    __builtin_arm_set_fpscr(FLUSH_TO_ZERO);
    EXPECT(model_halve(NULL, &(float){0x1p-126F}, &result) == TDSL_OK && __builtin_arm_get_fpscr() & FLUSH_TO_ZERO);
    __builtin_arm_set_fpscr(0);
    EXPECT(result == 0x1p-127F);
#endif
}

int main(void) {
    test_workspace_constant();
    test_record_layout();
    test_checked_entry();
    test_state_constant();
    test_sizes_beyond_address_space();
    test_messages();
    test_one_thread();
    test_flush_to_zero();
    return model_show(NULL, X, INT64_C(1) << 40);
}
