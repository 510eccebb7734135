// Decides whether rounding explains a difference between a compiled function's values and the right ones.
#include "tests/programs/runner/trial.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

static const double tolerances[DTYPE_COUNT] = {
    [DTYPE_F16] = 4e-3, [DTYPE_BF16] = 2e-2, [DTYPE_F32] = 2e-5, [DTYPE_F64] = 1e-11};

InterpreterArguments trial_arguments(const Trial *trial) {
    Graph *graph = trial->function->reference;
    const void **parameters = NEW_ARRAY(trial->compiler, const void *, graph->parameters.count);
    for (int i = 0; i < graph->parameters.count; i++) {
        int word = trial->function->signature->first_parameter + i;
        parameters[i] = trial->inputs[word] ? trial->inputs[word] : &trial->frame[word];
    }
    return (InterpreterArguments){.dims = trial->frame, .parameters = parameters};
}

Interpretation trial_interpret(const Trial *trial, bool rounds) {
    InterpreterArguments arguments = trial_arguments(trial);
    arguments.rounds_every_node = rounds;
    return interpret(trial->function->reference, &arguments);
}

static int by_value(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

// The median of those that are finite and not zero, in a sample.
double typical_magnitude(Compiler *c, const Array *values) {
    LIST(double) sizes = {0};
    for (int64_t i = 0; i < values->count; i++)
        if (isfinite(values->elements[i].f) && values->elements[i].f != 0) {
            APPEND(c, sizes, fabs(values->elements[i].f));
            i += values->count / 1024;
        }
    if (!sizes.count)
        return 0;
    qsort(sizes.items, sizes.count, sizeof *sizes.items, by_value);
    return sizes.items[(sizes.count - 1) / 2];
}

static bool is_close(DType dtype, Scalar actual, Scalar expected, double slack) {
    if (!dtype_is_float(dtype))
        return actual.i == expected.i;
    if (!isfinite(actual.f) || !isfinite(expected.f))
        return actual.f == expected.f || (isnan(actual.f) && isnan(expected.f));
    return fabs(actual.f - expected.f) <= tolerances[dtype] * fabs(expected.f) + slack;
}

// The most that rounding every step changed in the interpreter, which shows how ill-conditioned the tensor is.
static double rounding_noise(const Array *rounded, const Array *unrounded) {
    double noise = 0;
    for (int64_t i = 0; i < rounded->count; i++) {
        double change = fabs(rounded->elements[i].f - unrounded->elements[i].f);
        noise = isfinite(change) ? fmax(noise, change) : noise;
    }
    return noise;
}

// The first element that is wrong, or -1. `unrounded`, if there is one, is as right as `expected`.
static int64_t first_difference(Compiler *c, DType dtype, const Array *actual, const Array *expected,
                                const Array *unrounded) {
    double slack = 0;
    if (dtype_is_float(dtype))
        slack = tolerances[dtype] * typical_magnitude(c, expected) +
                (unrounded ? 4 * rounding_noise(expected, unrounded) : 0);
    for (int64_t i = 0; i < actual->count; i++)
        if (!is_close(dtype, actual->elements[i], expected->elements[i], slack) &&
            !(unrounded && is_close(dtype, actual->elements[i], unrounded->elements[i], slack)))
            return i;
    return -1;
}

static const char *list_string(Compiler *c, const int64_t *values, int count) {
    Text text = {.compiler = c};
    for (int i = 0; i < count; i++)
        text_add(&text, "%s%lld", i ? ", " : "", (long long)values[i]);
    return format(c, "[%s]", text_string(&text));
}

static _Noreturn void fail_element(const Trial *trial, int word, const Array *actual, const Array *expected, int64_t at,
                                   const char *source) {
    Compiler *c = trial->compiler;
    DType dtype = trial->words[word].dtype;
    int64_t index[MAX_RANK];
    int64_t rest = at;
    for (int axis = actual->rank - 1; axis >= 0; rest /= actual->sizes[axis--])
        index[axis] = rest % actual->sizes[axis];
    fail(c, "%s%s is %s, and %s has %s", trial->words[word].name, list_string(c, index, actual->rank),
         scalar_string(c, dtype, actual->elements[at]), source, scalar_string(c, dtype, expected->elements[at]));
}

void compare_arrays(const Trial *trial, int word, const Array *actual, const Array *expected, const char *source) {
    int64_t at = first_difference(trial->compiler, trial->words[word].dtype, actual, expected, NULL);
    if (at >= 0)
        fail_element(trial, word, actual, expected, at, source);
}

const Node *trial_node(const Trial *trial, int word) {
    const Signature *signature = trial->function->signature;
    const Graph *graph = trial->function->reference;
    if (trial->words[word].role == ROLE_RESULT)
        return graph->results.items[word - signature->first_result];
    return trial->inputs[word] ? graph->parameters.items[word - signature->first_parameter].update : NULL;
}

void compare_shapes(const Trial *trial, int word, const Array *actual, const Array *expected) {
    Compiler *c = trial->compiler;
    if (actual->rank != expected->rank ||
        memcmp(actual->sizes, expected->sizes, actual->rank * sizeof *actual->sizes) != 0)
        fail(c, "%s has shape %s, and the interpreter has %s", trial->words[word].name,
             list_string(c, actual->sizes, actual->rank), list_string(c, expected->sizes, expected->rank));
}

static void compare_word(const Trial *trial, int word, const Array *actual, const Array *expected) {
    Compiler *c = trial->compiler;
    DType dtype = trial->words[word].dtype;
    compare_shapes(trial, word, actual, expected);
    int64_t at = first_difference(c, dtype, actual, expected, NULL);
    if (at < 0)
        return;
    Interpretation exact = trial_interpret(trial, false);
    const Array *unrounded = exact.error ? NULL : &exact.values[trial_node(trial, word)->id];
    if (unrounded && unrounded->count == expected->count)
        at = first_difference(c, dtype, actual, expected, unrounded);
    if (at >= 0)
        fail_element(trial, word, actual, expected, at, "the interpreter");
}

void compare_faults(const Trial *trial, const Observation *seen, const Interpretation *right) {
    if (right->error && seen->status == TDSL_OK)
        fail(trial->compiler, "the call succeeds, and the interpreter fails: %s", right->error_text);
    if (!right->error && seen->status != TDSL_OK)
        fail(trial->compiler, "the interpreter succeeds, and the call fails: %s", seen->message);
}

void compare_with_interpreter(const Trial *trial, const Observation *seen) {
    Interpretation right = trial_interpret(trial, true);
    compare_faults(trial, seen, &right);
    for (int word = 0; !right.error && word < trial->word_count; word++) {
        const Node *node = trial_node(trial, word);
        if (node)
            compare_word(trial, word, &seen->tensors[word], &right.values[node->id]);
    }
}
