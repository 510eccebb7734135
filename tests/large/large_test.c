// Offsets, counts and positions past 32 bits. Inputs are nearly all zero, and pages of zeros take no memory.
#include "large.h"

#include <setjmp.h>
#include <stdarg.h>
#include <sys/mman.h>

#include <cmocka.h>

#define ROWS INT64_C(65539)
#define COLUMNS INT64_C(32771)
#define COUNT (ROWS * COLUMNS) // a little over 2^31
#define HUGE_COUNT (2 * COUNT) // and over 2^32

static void *zeros(int64_t bytes) {
    void *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    assert_ptr_not_equal(memory, MAP_FAILED);
    return memory;
}

static int64_t sum(const uint8_t *bytes, int64_t count) {
    int64_t total = 0;
    for (int64_t i = 0; i < count; i++)
        total += bytes[i];
    return total;
}

static void maps_reach_every_element(void **state) {
    (void)state;
    uint8_t *x = zeros(COUNT), *result = zeros(COUNT);
    x[1] = 10;
    x[COUNT - 2] = 20;
    assert_int_equal(large_reversed_plus_one(NULL, COUNT, x, result), TDSL_OK);
    assert_true(result[1] == 21 && result[COUNT - 2] == 11);
    assert_int_equal(sum(result, COUNT), COUNT + 30);
    assert_int_equal(large_transposed(NULL, ROWS, COLUMNS, x, result), TDSL_OK);
    assert_true(result[ROWS] == 10 && result[COUNT - 1 - ROWS] == 20);
    assert_int_equal(sum(result, COUNT), 30);
    munmap(x, COUNT);
    munmap(result, COUNT);
}

static void reductions_count_past_32_bits(void **state) {
    (void)state;
    uint8_t *x = zeros(HUGE_COUNT);
    x[HUGE_COUNT - 3] = 7;
    int64_t total, position;
    assert_int_equal(large_summary(NULL, HUGE_COUNT, x, &total, &position), TDSL_OK);
    assert_int_equal(total, HUGE_COUNT + 7);
    assert_int_equal(position, HUGE_COUNT - 3);
    munmap(x, HUGE_COUNT);
}

static void indices_reach_past_32_bits(void **state) {
    (void)state;
    enum { POINTS = 40 };
    float *x = zeros(HUGE_COUNT * sizeof *x), result[POINTS];
    int64_t at[POINTS];
    for (int i = 0; i < POINTS; i++) {
        at[i] = HUGE_COUNT - 1 - i * (HUGE_COUNT / POINTS);
        x[at[i]] = (float)i;
    }
    assert_int_equal(large_added_at(NULL, HUGE_COUNT, POINTS, x, at), TDSL_OK);
    assert_int_equal(large_picked(NULL, HUGE_COUNT, POINTS, x, at, result), TDSL_OK);
    for (int i = 0; i < POINTS; i++)
        assert_true(x[at[i]] == (float)i + 1 && result[i] == x[at[i]]);
    munmap(x, HUGE_COUNT * sizeof *x);
}

static void products_reach_the_last_row(void **state) {
    (void)state;
    static float v[COLUMNS], rows[ROWS], columns[COLUMNS];
    float *x = zeros(COUNT * sizeof *x);
    x[COUNT - 1] = 3;
    x[COLUMNS - 1] = 4;
    v[COLUMNS - 1] = 2;
    assert_int_equal(large_margins(NULL, ROWS, COLUMNS, x, v, rows, columns), TDSL_OK);
    assert_true(rows[0] == 8 && rows[ROWS - 2] == 0 && rows[ROWS - 1] == 6);
    assert_true(columns[0] == 0 && columns[COLUMNS - 1] == 7);
    munmap(x, COUNT * sizeof *x);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(maps_reach_every_element),
        cmocka_unit_test(reductions_count_past_32_bits),
        cmocka_unit_test(indices_reach_past_32_bits),
        cmocka_unit_test(products_reach_the_last_row),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
