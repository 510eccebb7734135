// Sorting and selection, against qsort().
#include "runtime/abi.h"
#include "tests/runtime/testing.h"

typedef enum { RANDOM, FEW_VALUES, EQUAL, RISING, FALLING, EXTREMES, POWERS, CLUSTERS, PATTERN_COUNT } Pattern;

static int64_t make_key(Pattern pattern, int64_t i, int bits, uint64_t *state) {
    int64_t random = (int64_t)next_random(state) >> (64 - bits), most = INT64_MAX >> (64 - bits);
    switch (pattern) {
    case RANDOM: return random;
    case FEW_VALUES: return random % 3;
    case EQUAL: return most;
    case RISING: return i / 2;
    case FALLING: return -i / 2;
    case EXTREMES: return random & 1 ? most : -most - 1;
    case POWERS: return random >> next_random(state) % bits;
    default: return random % 2 * (most / 2) + random % 50;
    }
}

static int compare(const void *a, const void *b, void *keys) {
    int64_t i = *(const int64_t *)a, j = *(const int64_t *)b, x = ((int64_t *)keys)[i], y = ((int64_t *)keys)[j];
    return x != y ? (x > y) - (x < y) : (i > j) - (i < j);
}

static void check_row(Pattern pattern, int64_t length, int bits, uint64_t *state) {
    int64_t *keys = test_malloc(8 * length), *expected = test_malloc(8 * length);
    int32_t *narrow = test_malloc(4 * length);
    void *scratch = test_malloc(32 * length + 64);
    for (int64_t i = 0; i < length; i++) {
        keys[i] = make_key(pattern, i, bits, state);
        narrow[i] = (int32_t)keys[i];
        expected[i] = i;
    }
    qsort_r(expected, length, sizeof *expected, compare, keys);

    int64_t counts[] = {0, 1, 2, 8, 9, 50, length / 7, length / 2, length};
    for (size_t i = 0; i < COUNT(counts); i++) {
        int64_t count = counts[i] < length ? counts[i] : length, *positions = test_malloc(8 * count);
        if (bits == 32)
            tdsl_argsort_i32(narrow, length, count, positions, scratch);
        else
            tdsl_argsort_i64(keys, length, count, positions, scratch);
        assert_memory_equal(positions, expected, 8 * count);
        test_free(positions);
    }
    test_free(keys);
    test_free(expected);
    test_free(narrow);
    test_free(scratch);
}

TEST(rows_of_every_length_and_pattern) {
    uint64_t state = 1;
    for (int64_t length = 0; length < 100000; length += 1 + length / 130 * length / (length < 3000 ? 20 : 40)) {
        for (Pattern pattern = 0; pattern < PATTERN_COUNT; pattern++) {
            check_row(pattern, length, 32, &state);
            check_row(pattern, length, 64, &state);
        }
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(rows_of_every_length_and_pattern)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
