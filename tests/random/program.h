// A random program: one function as lines of text, with the sizes to call it with.
#pragma once

#include "support/list.h"
#include "support/text.h"

enum { DIM_COUNT = 4, CALL_COUNT = 5 };
enum { FIRST_CONTROL_FLOW_SEED = 1000000 }; // this and greater seeds give programs with run-time loops and branches
enum { LEAST_INT = -3, GREATEST_INT = 9 };  // the values of an `int` parameter

typedef LIST(const char *) Lines;

typedef struct RandomProgram {
    uint64_t seed;
    Lines parameters, statements, results; // a statement may have several lines
    int64_t dims[CALL_COUNT][DIM_COUNT];   // of A, B, C and D, where the program has them
} RandomProgram;

RandomProgram program_generate(Compiler *c, uint64_t seed);
void program_write(Text *out, const RandomProgram *program); // as a file in tests/programs has it

typedef enum { VERDICT_AGREES, VERDICT_REFUSED, VERDICT_DIFFERS, VERDICT_BUG, VERDICT_CRASH } Verdict;

typedef struct Tally {
    int64_t calls, faults, borderline;
    int64_t elements, vague_elements; // a vague one's bound is too wide to say much
} Tally;

// Compiles the programs together in a child process, and compares each call with the reference. `cpu` is one of
// subject_cpus(). Unless `is_quiet`, it says on standard error what went wrong.
Verdict programs_check(const RandomProgram *programs, int count, const char *cpu, bool is_quiet, Tally *tally);
// A smaller program with the same verdict.
RandomProgram program_shrink(Compiler *c, RandomProgram program, const char *cpu, Verdict verdict);

// SplitMix64
static inline uint64_t random_next(uint64_t *state) {
    uint64_t z = *state += UINT64_C(0x9E3779B97F4A7C15);
    z = (z ^ z >> 30) * UINT64_C(0xBF58476D1CE4E5B9);
    z = (z ^ z >> 27) * UINT64_C(0x94D049BB133111EB);
    return z ^ z >> 31;
}

// From `low` to `high`, inclusive.
static inline int64_t random_between(uint64_t *state, int64_t low, int64_t high) {
    return low + (int64_t)(random_next(state) % (uint64_t)(high - low + 1));
}
