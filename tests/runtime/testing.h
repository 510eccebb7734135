// cmocka, with what it needs before it.
#pragma once

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

#define TEST(name) static void name(__attribute__((unused)) void **unused)
#define COUNT(array) (sizeof(array) / sizeof *(array))

#define assert_failure(context, status, expected_status, expected_message)                                             \
    do {                                                                                                               \
        assert_int_equal(status, expected_status);                                                                     \
        assert_string_equal(tdsl_message(context), expected_message);                                                  \
    } while (0)

static inline uint64_t next_random(uint64_t *state) {
    *state = *state * 6364136223846793005U + 1442695040888963407U;
    return *state ^ *state >> 32;
}
