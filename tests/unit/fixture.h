// What the unit tests of the compiler's core share: a compiler for each test, and seeded random numbers.
#pragma once

#include "ir/graph.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

// cmocka has a fail() of its own.
#include <cmocka.h>
#undef fail

static inline int create_compiler(void **state) {
    *state = calloc(1, sizeof(Compiler));
    return *state == NULL;
}

static inline int destroy_compiler(void **state) {
    compiler_free(*state);
    free(*state);
    return 0;
}

// A test whose `*state` is a Compiler.
#define COMPILER_TEST(test) cmocka_unit_test_setup_teardown(test, create_compiler, destroy_compiler)

static inline void assert_refused(Compiler *c, void (*body)(Compiler *, void *), void *argument, Outcome outcome,
                                  const char *text) {
    assert_int_equal(compiler_protect(c, body, argument), outcome);
    if (!strstr(c->diagnostic, text))
        assert_string_equal(c->diagnostic, text);
}

// From `low` to `high`, inclusive.
static inline int draw(uint64_t *seed, int low, int high) {
    *seed = *seed * UINT64_C(6364136223846793005) + UINT64_C(1442695040888963407);
    return low + (int)((*seed >> 33) % (uint64_t)(high - low + 1));
}

static inline Size new_dim(SizePool *pool, const char *name) {
    return size_symbol(pool, (Symbol){.name = name, .max = SIZE_LIMIT - 1, .hint = 100});
}

#define SHAPE(...) (&(Shape){COUNT_OF(((Size[]){__VA_ARGS__})), {__VA_ARGS__}})
