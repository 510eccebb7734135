// How the evaluator refuses a program: its limits, and the help that its messages give.
#include "frontend/eval/evaluator.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_DEPTH = 3000, MAX_MILLION_STEPS = 50, MAX_MESSAGE = 2000, MAX_SUGGESTED = 64 };

const char *current_operation(const Evaluator *e) {
    const char *name = NULL;
    for (const Frame *frame = e->frame; frame && frame->is_library; frame = frame->caller)
        if (frame->function && frame->function->is_operation)
            name = frame->function->definition->name;
    return name && *name != '_' ? name : NULL;
}

// For those who work on the library, since no diagnostic points into it.
static void trace_library(const Evaluator *e) {
    for (const Frame *frame = e->frame; frame; frame = frame->caller)
        if (frame->is_library && frame->origin.span.source)
            fprintf(stderr, "%s:%d: in the library\n", frame->origin.span.source->path, span_line(frame->origin.span));
}

void refuse(Evaluator *e, const char *message, ...) {
    char *text = allocate(e->compiler, MAX_MESSAGE, 1);
    va_list arguments;
    va_start(arguments, message);
    vsnprintf(text, MAX_MESSAGE, message, arguments);
    va_end(arguments);
    if (getenv("TDSL_TRACE_LIBRARY"))
        trace_library(e);
    const char *operation = current_operation(e);
    if (operation && !strstr(text, format(e->compiler, "%s()", operation)))
        fail(e->compiler, "%s(): %s", operation, text);
    fail(e->compiler, "%s", text);
}

void count_steps(Evaluator *e, int64_t steps) {
    if (steps > MAX_MILLION_STEPS * INT64_C(1000000) - e->step_count)
        fail(e->compiler,
             "unrolling the program takes more than %d million steps; work on whole tensors, "
             "or move the loop into the caller",
             MAX_MILLION_STEPS);
    e->step_count += steps;
}

void enter_recursion(Evaluator *e) {
    if (++e->depth > MAX_DEPTH)
        fail(e->compiler, "expressions, data and recursion are nested more than %d deep here", MAX_DEPTH);
    count_steps(e, 1);
}

void refuse_foreign(Evaluator *e) {
    e->needs_script = true;
    refuse(e, "this uses a top-level value that is neither a constant nor state: it has a gradient history or a "
              "computed size, "
              "is a run-time number, or is one of several views of a random tensor; detach() or clone() it, or pass it "
              "as a parameter");
}

void check_changeable(Evaluator *e, bool is_global, const char *what) {
    if (!is_global || !e->is_exported)
        return;
    e->needs_script = true;
    refuse(e, "a compiled function cannot change %s from the top level, since its state can't hold that", what);
}

// The edits that turn one into the other: insertions, deletions, replacements and swaps of neighbours.
static int edit_distance(const char *a, int m, const char *b, int n) {
    int table[MAX_SUGGESTED + 1][MAX_SUGGESTED + 1];
    for (int i = 0; i <= m; i++)
        for (int j = 0; j <= n; j++) {
            int best = i + j;
            if (i && j)
                best = MIN(MIN(table[i - 1][j], table[i][j - 1]) + 1, table[i - 1][j - 1] + (a[i - 1] != b[j - 1]));
            if (i > 1 && j > 1 && a[i - 1] == b[j - 2] && a[i - 2] == b[j - 1])
                best = MIN(best, table[i - 2][j - 2] + 1);
            table[i][j] = best;
        }
    return table[m][n];
}

void suggestion_consider(Suggestion *suggestion, const char *candidate) {
    size_t m = strlen(suggestion->word), n = strlen(candidate);
    if (m > MAX_SUGGESTED || n > MAX_SUGGESTED || n < m - m / 3 || n > m + m / 3 ||
        (*candidate == '_' && *suggestion->word != '_'))
        return;
    int distance =
        strcasecmp(suggestion->word, candidate) ? edit_distance(suggestion->word, (int)m, candidate, (int)n) : 0;
    if (distance <= (int)m / 3 && (!suggestion->best || distance <= suggestion->distance))
        *suggestion = (Suggestion){suggestion->word, candidate, distance};
}

void suggestion_consider_table(Suggestion *suggestion, const Table *table) {
    for (const Entry *entry = table->entries; entry; entry = entry->next)
        if (entry->value.kind)
            suggestion_consider(suggestion, entry->name);
}

const char *suggestion_text(Evaluator *e, const Suggestion *suggestion) {
    return suggestion->best ? format(e->compiler, "; did you mean '%s'?", suggestion->best) : "";
}

static const char *find_alternative(Evaluator *e, const char *name) {
    Value lacking = from_prelude(e, "_LACKING");
    Value alternative = lacking.kind ? dict_get(e, lacking.dict, string_value(e->compiler, name)) : ABSENT;
    return alternative.kind ? alternative.string->text : NULL;
}

const char *describe_unsupported(Evaluator *e, const char *name, const Suggestion *suggestion) {
    const char *alternative = find_alternative(e, name);
    return format(e->compiler, "the language has no %s%s%s", name, alternative ? "; " : "",
                  alternative ? alternative : suggestion_text(e, suggestion));
}

void refuse_if_lacking(Evaluator *e, const char *name) {
    if (find_alternative(e, name))
        refuse(e, "%s", describe_unsupported(e, name, NULL));
}
