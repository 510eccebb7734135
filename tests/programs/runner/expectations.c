// Turns a function's directives into calls, and checks what they expect.
#include "tests/programs/runner/checks.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

static const int default_sizes[][4] = {{1, 1, 1, 1}, {3, 5, 7, 2}, {67, 131, 9, 6}};

// Results are `result`, `result1` and so on here, whatever C calls them.
static int word_named(const Trial *trial, const char *name) {
    const Signature *signature = trial->function->signature;
    for (int i = 0; i < signature->first_result; i++)
        if (strcmp(trial->words[i].name, name) == 0)
            return i;
    for (int i = 0; i < signature->graph->results.count; i++)
        if (strcmp(format(trial->compiler, "result%d", i), name) == 0 || (i == 0 && strcmp(name, "result") == 0))
            return signature->first_result + i;
    fail(trial->compiler, "there is no size, parameter or result '%s'", name);
}

// ---- Values

static Scalar parse_number(const Trial *trial, DType dtype, const char *text) {
    if (strcmp(text, "True") == 0 || strcmp(text, "False") == 0)
        return scalar_from_int(dtype, text[0] == 'T');
    char *end;
    Scalar value = dtype_is_float(dtype) ? scalar_from_float(dtype, strtod(text, &end))
                                         : scalar_from_int(dtype, strtoll(text, &end, 10));
    if (*end)
        return scalar_from_int(dtype, trial->frame[word_named(trial, text)]);
    return value;
}

static Scalar generate(Trial *trial, DType dtype, StringList call, int64_t position) {
    if (strcmp(call.items[0], "arange") == 0)
        return scalar_from_int(dtype, position);
    if (call.count != 3)
        fail(trial->compiler, "%s takes a low and a high bound", call.items[0]);
    double low = parse_number(trial, DTYPE_F64, call.items[1]).f;
    double value = low + (parse_number(trial, DTYPE_F64, call.items[2]).f - low) * erand48(trial->random);
    return scalar_from_float(dtype, strcmp(call.items[0], "randint") == 0 ? floor(value) : value);
}

static Array parse_values(Trial *trial, DType dtype, int64_t count, const Directive *directive) {
    Compiler *c = trial->compiler;
    StringList items = directive_items(c, directive->text);
    const char *first = items.count ? items.items[0] : "";
    bool is_generated = strcmp(first, "arange") == 0 || strcmp(first, "uniform") == 0 || strcmp(first, "randint") == 0;
    bool is_filled = items.count == 1 && directive->text[0] != '[';
    if (!is_generated && !is_filled && items.count != count)
        fail(c, "line %d gives %d values, and %s has %lld", directive->line, items.count, directive->name,
             (long long)count);
    Array values = {.count = count, .elements = NEW_ARRAY(c, Scalar, count)};
    for (int64_t i = 0; i < count; i++)
        values.elements[i] = is_generated ? generate(trial, dtype, items, i)
                                          : parse_number(trial, dtype, items.items[is_filled ? 0 : i]);
    return values;
}

// ---- Arguments

static void set_dims(Trial *trial, const Directive *dims) {
    StringList items = directive_items(trial->compiler, dims->text);
    int count = trial->function->signature->first_parameter;
    if (items.count != 2 * count)
        fail(trial->compiler, "line %d must give the function's %d run-time sizes", dims->line, count);
    for (int i = 0; i < items.count; i += 2)
        trial->frame[word_named(trial, items.items[i])] = parse_number(trial, DTYPE_I64, items.items[i + 1]).i;
}

static void set_inputs(Trial *trial, Directives directives, bool of_tensors) {
    Directives inputs = directives_of_kind(trial->compiler, directives, DIRECTIVE_INPUT);
    FOR_EACH (input, inputs) {
        int word = word_named(trial, input.name);
        if (slot_is_tensor(&trial->words[word]) != of_tensors)
            continue;
        if (trial->words[word].role == ROLE_RESULT)
            fail(trial->compiler, "line %d: %s is no parameter", input.line, input.name);
        DType dtype = trial->words[word].dtype;
        Array values = parse_values(trial, dtype, trial_element_count(trial, word), &input);
        for (int64_t i = 0; i < values.count; i++)
            scalar_store(dtype, of_tensors ? trial->inputs[word] : &trial->frame[word], i, values.elements[i]);
    }
}

// ---- Expectations

static void check_printed(Compiler *c, const Observation *seen, Directives directives) {
    Text expected = {.compiler = c};
    Directives lines = directives_of_kind(c, directives, DIRECTIVE_PRINTS);
    FOR_EACH (line, lines)
        text_add(&expected, "%s\n", line.text);
    if (strcmp(seen->printed, text_string(&expected)) != 0)
        fail(c, "it prints\n%sand should print\n%s", seen->printed, text_string(&expected));
}

static void check_directive(Trial *trial, const Observation *seen, const Directive *directive) {
    Compiler *c = trial->compiler;
    bool needs_values = directive->kind == DIRECTIVE_EXPECT || directive->kind == DIRECTIVE_GRADIENT;
    if (needs_values && seen->status != TDSL_OK)
        fail(c, "line %d needs values, and the call fails: %s", directive->line, seen->message);
    if (directive->kind == DIRECTIVE_FAILS && seen->status == TDSL_OK)
        fail(c, "the call succeeds, and should fail with '%s'", directive->text);
    if (directive->kind == DIRECTIVE_FAILS && !strstr(seen->message, directive->text))
        fail(c, "the call fails with '%s', which lacks '%s'", seen->message, directive->text);
    if (directive->kind == DIRECTIVE_KERNELS &&
        trial->function->kernel_count != parse_number(trial, DTYPE_I64, directive->text).i)
        fail(c, "it has %d kernels, and should have %s", trial->function->kernel_count, directive->text);
    if (directive->kind == DIRECTIVE_EXPECT) {
        int word = word_named(trial, directive->name);
        Array expected = parse_values(trial, trial->words[word].dtype, seen->tensors[word].count, directive);
        compare_arrays(trial, word, &seen->tensors[word], &expected, format(c, "line %d", directive->line));
    }
    if (directive->kind == DIRECTIVE_GRADIENT) {
        int result = word_named(trial, directive->text);
        check_gradient(trial, word_named(trial, directive->name), result, &seen->tensors[result]);
    }
}

typedef struct Calls {
    const SubjectFunction *function;
    char *place;
    size_t place_size;
} Calls;

static void note_place(const Calls *calls, const Trial *trial) {
    Text sizes = {.compiler = trial->compiler};
    for (int i = 0; i < calls->function->signature->first_parameter; i++)
        text_add(&sizes, " %s=%lld", trial->words[i].name, (long long)trial->frame[i]);
    snprintf(calls->place, calls->place_size, "%s", text_string(&sizes));
}

static void check_call(const Calls *calls, Trial *trial, Directives directives) {
    Compiler *c = trial->compiler;
    note_place(calls, trial);
    set_inputs(trial, directives, false);
    trial_draw_inputs(trial);
    set_inputs(trial, directives, true);
    Observation seen = trial_run(trial);
    if (seen.status != TDSL_OK && !directives_of_kind(c, directives, DIRECTIVE_FAILS).count)
        fail(c, "the call fails: %s", seen.message);
    check_printed(c, &seen, directives);
    FOR_EACH (directive, directives)
        check_directive(trial, &seen, &directive);
}

static void check_default_calls(const Calls *calls, Directives directives) {
    int dim_count = calls->function->signature->first_parameter;
    for (int call = 0; call < (dim_count ? COUNT_OF(default_sizes) : 1); call++) {
        Trial *trial = trial_new(calls->function, call);
        for (int i = 0; i < dim_count; i++)
            trial->frame[i] = default_sizes[call][i % COUNT_OF(default_sizes[call])];
        check_call(calls, trial, directives);
    }
}

void check_function(const SubjectFunction *function, Directives directives, char *place, size_t place_size) {
    Compiler *c = function->reference->compiler;
    Calls calls = {function, place, place_size};
    Directives common = {0};
    int next = 0;
    for (; next < directives.count && directives.items[next].kind != DIRECTIVE_DIMS; next++)
        APPEND(c, common, directives.items[next]);
    if (next == directives.count)
        check_default_calls(&calls, common);
    for (int call = 0; next < directives.count; call++) {
        Trial *trial = trial_new(function, call);
        set_dims(trial, &directives.items[next++]);
        Directives own = {0};
        FOR_EACH (directive, common)
            APPEND(c, own, directive);
        for (; next < directives.count && directives.items[next].kind != DIRECTIVE_DIMS; next++)
            APPEND(c, own, directives.items[next]);
        check_call(&calls, trial, own);
    }
}
