// One call of a compiled function, checked against the interpreter. Whatever is wrong is reported with fail().
//
//     Trial *trial = trial_new(function, seed);
//     trial->frame[0] = 37; // each run-time size
//     trial_draw_inputs(trial);
//     trial_run(trial);
#pragma once

#include "ir/interpret.h"
#include "tests/programs/runner/subject.h"

// Arrays "by word" follow the words of the function's signature.
typedef struct Trial {
    Compiler *compiler;
    const SubjectFunction *function;
    const AbiSlot *words;
    int word_count;
    unsigned short random[3];
    int64_t *frame; // by word: each size and `int`, and the bits of each `float`
    void **inputs;  // by word: each tensor parameter's elements
} Trial;

typedef struct Observation {
    tdsl_status status;
    const char *message, *printed;
    void **memory;  // by word: what each pointer's memory held afterwards
    Array *tensors; // by word, if the call succeeded: each parameter and result
} Observation;

Trial *trial_new(const SubjectFunction *function, uint32_t seed);
int64_t trial_element_count(const Trial *trial, int word); // that there is room for
void trial_draw_inputs(Trial *trial);

// Calls the function with 1 thread and with several. Fails unless those agree bit for bit, and write only where they
// may.
Observation trial_observe(const Trial *trial);
// The same, and fails too unless they give the interpreter's values or its fault.
Observation trial_run(const Trial *trial);

// ---- compare.c

InterpreterArguments trial_arguments(const Trial *trial);
// What a word's memory holds after the call, or NULL if the call does not write it.
const Node *trial_node(const Trial *trial, int word);
Interpretation trial_interpret(const Trial *trial, bool rounds);
void compare_with_interpreter(const Trial *trial, const Observation *seen);
void compare_faults(const Trial *trial, const Observation *seen, const Interpretation *right);
void compare_shapes(const Trial *trial, int word, const Array *actual, const Array *expected);
double typical_magnitude(Compiler *c, const Array *values);
// Fails unless `actual`, the value of a word, is within its type's tolerance of `expected`, which `source` gives.
void compare_arrays(const Trial *trial, int word, const Array *actual, const Array *expected, const char *source);
