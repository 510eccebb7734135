// The state of one compilation: its memory, and the protected entry that errors unwind to.
#pragma once

#include "support/source.h"

#include <setjmp.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define PRINTF_LIKE(format_index) __attribute__((format(printf, format_index, (format_index) + 1)))

#define MEMORY_LIMIT ((size_t)4 << 30) // in bytes; a compilation that needs more fails with an error

typedef enum {
    OUTCOME_OK,
    OUTCOME_BAD_INPUT, // the program is invalid, or exceeds a documented limit
    OUTCOME_BUG,       // an internal error
} Outcome;

typedef struct Compiler {
    struct Compiler *root; // of a temporary arena, whose other fields but `blocks` are unused. Otherwise NULL
    struct ArenaBlock *blocks;
    size_t allocated;          // by this arena and its temporary ones
    size_t extra_memory_limit; // bytes allowed beyond MEMORY_LIMIT, proportional to the bound data
    struct Cleanup *cleanups;
    jmp_buf *on_error;
    const Origin *origin;              // what is being evaluated, for diagnostics
    const char *pass;                  // the running pass, for internal errors
    const char *diagnostic;            // after a failure: the text to show, ending in a newline
    const char *disabled_optimization; // its name, or NULL
    struct PassTimer *timer;           // or NULL
    struct Map *packed_constants;      // by source and layout, for all functions and targets to share; or NULL
} Compiler;

void compiler_begin_pass(Compiler *c, const char *name);
void compiler_start_timing(Compiler *c);
void compiler_print_timing(Compiler *c); // to stderr: each pass's elapsed time, and what it added to the arenas

// False only if TDSL_DISABLE names `optimization`. scripts/disable-optimizations collects the names from these calls.
bool is_enabled(const Compiler *c, const char *optimization);

// Runs `body`. Any fail() inside it unwinds to here. Calls may nest. A Compiler starts zeroed.
Outcome compiler_protect(Compiler *c, void (*body)(Compiler *, void *), void *argument);
// Unwinds to the innermost compiler_protect(), leaving `c->diagnostic` unchanged.
_Noreturn void compiler_unwind(Compiler *c, Outcome outcome);
// Registers `resource` for compiler_free() to release, in reverse order of registration.
void compiler_defer(Compiler *c, void (*release)(void *), void *resource);
void compiler_free(Compiler *c);
// Returns a Compiler with an arena of its own, which compiler_free() may release early. It shares all else with `c`.
Compiler *compiler_new_arena(Compiler *c);
static inline Compiler *compiler_get_root(Compiler *c) {
    return c->root ? c->root : c;
}

// Zeroed memory that lives until compiler_free(), aligned for any type.
void *allocate(Compiler *c, size_t count, size_t size);
void *duplicate(Compiler *c, const void *items, size_t count, size_t size);
#define NEW(c, Type) ((Type *)allocate(c, 1, sizeof(Type)))
#define NEW_ARRAY(c, Type, count) ((Type *)allocate(c, count, sizeof(Type)))
#define CLONE(c, value) ((__typeof__(value) *)duplicate(c, &(value), 1, sizeof(value)))

// Reports an error in the program. fail() points at the innermost user code in `c->origin`, and lists the call stack.
_Noreturn void fail(Compiler *c, const char *message, ...) PRINTF_LIKE(2);
_Noreturn void fail_at(Compiler *c, Span span, const char *message, ...) PRINTF_LIKE(3);
// Reports an internal error, naming `c->pass`.
_Noreturn void fail_bug(Compiler *c, const char *message, ...) PRINTF_LIKE(2);
#define VERIFY(c, condition) ((condition) ? (void)0 : fail_bug(c, "%s: %s does not hold", __func__, #condition))

#define COUNT_OF(array) ((int)(sizeof(array) / sizeof *(array)))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

static inline int least_common_multiple(int a, int b) {
    int multiple = a;
    while (multiple % b)
        multiple += a;
    return multiple;
}

// The least power of two that is at least `value`.
static inline double ceil_power_of_two(double value) {
    double power = 1;
    while (power < value)
        power *= 2;
    return power;
}
