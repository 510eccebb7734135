// A training step as a host sees it: what it allocates, and what it leaves behind when it fails.
#include <dlpack/dlpack.h>

#include "model.h"
#include "tests/runtime/testing.h"

#include <fenv.h>
#include <malloc.h>
#include <pthread.h>
#include <stdatomic.h>

enum { BATCH = 2000 };

typedef struct Weights {
    float w1[16 * 64], w2[64 * 4];
} Weights;

static float x[BATCH * 16], loss;
static int64_t y[BATCH];
static Weights initial, stepped, weights;

static tdsl_status step(tdsl_context *context, int64_t batch) {
    weights = initial;
    return model_step(context, batch, x, y, weights.w1, weights.w2, &loss);
}

static void assert_outcome(tdsl_status status, tdsl_status expected) {
    assert_int_equal(status, expected);
    assert_memory_equal(&weights, status ? &initial : &stepped, sizeof weights);
}

static void fill(float *values, size_t count, uint64_t *random) {
    for (size_t i = 0; i < count; i++)
        values[i] = (float)(next_random(random) % 2001) / 2000 - 0.5F;
}

static int take_the_reference_step(__attribute__((unused)) void **unused) {
    uint64_t random = 1;
    fill(x, COUNT(x), &random);
    fill(initial.w1, COUNT(initial.w1), &random);
    fill(initial.w2, COUNT(initial.w2), &random);
    for (int i = 0; i < BATCH; i++)
        y[i] = x[16 * i] > 0;
    tdsl_set_threads(NULL, 1);
    tdsl_status status = step(NULL, BATCH);
    tdsl_set_threads(NULL, 0);
    stepped = weights;
    return status || stepped.w1[0] == initial.w1[0];
}

TEST(a_bad_call_changes_no_parameter) {
    assert_outcome(step(NULL, -1), TDSL_ERROR_SIZE);
    assert_outcome(step(NULL, INT64_MAX / 16), TDSL_ERROR_SIZE);
    assert_outcome(step(NULL, (int64_t)1 << 62), TDSL_ERROR_SIZE);
    assert_outcome(model_step(NULL, BATCH, x, NULL, weights.w1, weights.w2, &loss), TDSL_ERROR_BUFFER);
    assert_outcome(model_step(NULL, BATCH, x, y, weights.w1, weights.w2, weights.w1 + 5), TDSL_ERROR_BUFFER);

    int64_t label = y[BATCH - 1];
    y[BATCH - 1] = 4;
    tdsl_status status = step(NULL, BATCH);
    y[BATCH - 1] = label;
    assert_outcome(status, TDSL_ERROR_VALUE);
    assert_non_null(strstr(tdsl_message(NULL), "model.tdsl:2:"));
    assert_outcome(step(NULL, BATCH), TDSL_OK);
}

// ---- Memory

static atomic_int allocations;
static bool is_out_of_memory;

// The C library lets a program replace its allocator, so these see every allocation in the process.
// NOLINTBEGIN(bugprone-reserved-identifier,readability-inconsistent-declaration-parameter-name)
void *__libc_malloc(size_t bytes);
void *__libc_calloc(size_t count, size_t bytes);
void *__libc_realloc(void *memory, size_t bytes);
void *__libc_memalign(size_t alignment, size_t bytes);

void *malloc(size_t bytes) {
    allocations++;
    return __libc_malloc(bytes);
}

void *calloc(size_t count, size_t bytes) {
    allocations++;
    return __libc_calloc(count, bytes);
}

void *realloc(void *memory, size_t bytes) {
    allocations++;
    return __libc_realloc(memory, bytes);
}

void *aligned_alloc(size_t alignment, size_t bytes) {
    allocations++;
    return is_out_of_memory ? NULL : __libc_memalign(alignment, bytes);
}
// NOLINTEND(bugprone-reserved-identifier,readability-inconsistent-declaration-parameter-name)

TEST(with_the_callers_workspace_warm_calls_allocate_nothing) {
    int at_start = allocations;
    tdsl_context *context = tdsl_context_create(NULL);
    tdsl_set_threads(context, 3);
    size_t bytes;
    assert_int_equal(model_step_workspace(context, BATCH, &bytes), TDSL_OK);
    char *workspace = test_malloc(bytes + 1);
    tdsl_set_workspace(context, workspace + 1, bytes - 1);
    assert_outcome(step(context, BATCH), TDSL_ERROR_WORKSPACE);
    tdsl_set_workspace(context, workspace + 1, bytes);
    assert_outcome(step(context, BATCH), TDSL_OK);

    int when_warm = allocations;
    assert_true(when_warm > at_start);
    for (int i = 0; i < 100; i++)
        assert_outcome(step(context, BATCH), TDSL_OK);
    assert_int_equal(allocations, when_warm);
    tdsl_context_destroy(context);
    test_free(workspace);
}

TEST(running_out_of_memory_changes_no_parameter) {
    tdsl_context *context = tdsl_context_create(NULL);
    is_out_of_memory = true;
    tdsl_status status = step(context, BATCH);
    is_out_of_memory = false;
    assert_outcome(status, TDSL_ERROR_MEMORY);
    assert_outcome(step(context, BATCH), TDSL_OK);
    tdsl_context_destroy(context);
}

// ---- Threads

static void in_turn(void *user, int count, void (*body)(void *, int), void *closure) {
    (void)user;
    for (int worker = count - 1; worker >= 0; worker--)
        body(closure, worker);
}

TEST(results_depend_on_neither_threads_nor_the_floating_point_mode) {
    tdsl_context *context = tdsl_context_create(NULL);
    tdsl_set_threads(context, 7);
    fesetround(FE_TOWARDZERO);
    feenableexcept(FE_INVALID | FE_OVERFLOW | FE_DIVBYZERO);
    tdsl_status status = step(context, BATCH);
    volatile float one = 1, tiny = 1e-30F;
    volatile float difference = one - tiny;
    fesetenv(FE_DFL_ENV);
    assert_outcome(status, TDSL_OK);
    assert_true(difference < one);

    tdsl_set_parallel_for(context, in_turn, NULL, 5);
    assert_outcome(step(context, BATCH), TDSL_OK);
    tdsl_context_destroy(context);
}

enum { CALLERS = 8, CALLS_EACH = 125000, COLUMNS = 16, MANY_ROWS = 8192 };

static atomic_int wrong_calls;

// Most calls are tiny, and now and then one is large enough to want the pool.
static void *call_often(void *calls) {
    float *in = malloc(sizeof *in * 2 * MANY_ROWS * COLUMNS), *out = in + MANY_ROWS * COLUMNS;
    for (int call = 0; call < *(int *)calls; call++) {
        int rows = call % 2000 ? 1 + call % 5 : MANY_ROWS;
        for (int i = 0; i < rows * COLUMNS; i++)
            in[i] = (float)(i + call);
        bool is_right = model_centre(NULL, rows, COLUMNS, in, out) == TDSL_OK;
        for (int i = 0; i < rows * COLUMNS; i++)
            is_right &= (int)out[i] == (i / COLUMNS - (rows - 1)) * COLUMNS;
        wrong_calls += !is_right;
    }
    free(in);
    return NULL;
}

static size_t heap_after_calls(int calls_each) {
    pthread_t callers[CALLERS];
    for (int i = 0; i < CALLERS; i++)
        pthread_create(&callers[i], NULL, call_often, &calls_each);
    for (int i = 0; i < CALLERS; i++)
        pthread_join(callers[i], NULL);
    struct mallinfo2 heap = mallinfo2();
    return heap.uordblks + heap.hblkhd;
}

TEST(eight_threads_make_a_million_calls) {
    mallopt(M_ARENA_MAX, 1);
    size_t before = heap_after_calls(100), after = heap_after_calls(CALLS_EACH);
    assert_int_equal(wrong_calls, 0);
    assert_in_range(after, 0, before + 4096);
}

// ---- DLPack

TEST(the_checked_entry_reads_the_sizes) {
    float in[] = {1, 5, 3, 2, 0, 9}, out[6];
    int64_t shape[] = {3, 2}, transposed[] = {2, 3};
    DLTensor input = {.data = in, .device = {kDLCPU, 0}, .ndim = 2, .dtype = {kDLFloat, 32, 1}, .shape = shape};
    DLTensor result = input;
    result.data = out;
    assert_int_equal(model_centre_checked(NULL, &input, &result), TDSL_OK);
    assert_memory_equal(out, ((float[]){-2, -4, 0, -7, -3, 0}), sizeof out);
    result.shape = transposed;
    assert_failure(NULL, model_centre_checked(NULL, &input, &result), TDSL_ERROR_ARGUMENT,
                   "'result' must be f32[B, N], which here is f32[3, 2], but is f32[2, 3]");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_bad_call_changes_no_parameter),
        cmocka_unit_test(with_the_callers_workspace_warm_calls_allocate_nothing),
        cmocka_unit_test(running_out_of_memory_changes_no_parameter),
        cmocka_unit_test(results_depend_on_neither_threads_nor_the_floating_point_mode),
        cmocka_unit_test(eight_threads_make_a_million_calls),
        cmocka_unit_test(the_checked_entry_reads_the_sizes),
    };
    return cmocka_run_group_tests(tests, take_the_reference_step, NULL);
}
