// Shrinks a failing program by editing its text. The frontend refuses the edits that make no sense.
#include "tests/random/program.h"

#include <ctype.h>
#include <string.h>

typedef struct Shrinker {
    Compiler *compiler;
    RandomProgram best;
    const char *cpu;
    Verdict verdict;
    bool has_shrunk;
} Shrinker;

static bool accept(Shrinker *s, RandomProgram candidate) {
    if (programs_check(&candidate, 1, s->cpu, true, &(Tally){0}) != s->verdict)
        return false;
    s->best = candidate;
    return s->has_shrunk = true;
}

// NULL removes the line.
static Lines replaced(Compiler *c, Lines lines, int position, const char *line) {
    Lines copy = {0};
    for (int i = 0; i < lines.count; i++)
        if (i != position || line)
            APPEND(c, copy, i == position ? line : lines.items[i]);
    return copy;
}

// The length of the variable's name that starts here, such as v12 or p0, or else 0.
static int name_length(const char *text, const char *at) {
    bool is_name = (*at == 'v' || *at == 'p') && isdigit(at[1]) && (at == text || !isalnum(at[-1]));
    return is_name ? 1 + (int)strspn(at + 1, "0123456789") : 0;
}

static bool accept_statement(Shrinker *s, int position, const char *statement) {
    RandomProgram candidate = s->best;
    candidate.statements = replaced(s->compiler, candidate.statements, position, statement);
    return accept(s, candidate);
}

static void shrink_results(Shrinker *s) {
    Compiler *c = s->compiler;
    FOR_EACH (statement, s->best.statements) {
        RandomProgram candidate = s->best;
        const char *name = format(c, "%.*s", name_length(statement, statement), statement);
        if (candidate.results.count == 1 && strcmp(name, candidate.results.items[0]) == 0)
            return;
        candidate.results = (Lines){CLONE(c, name), 1, 1};
        if (accept(s, candidate))
            return;
    }
    for (int i = s->best.results.count - 1; i >= 0 && s->best.results.count > 1; i--) {
        RandomProgram candidate = s->best;
        candidate.results = replaced(c, candidate.results, i, NULL);
        accept(s, candidate);
    }
}

// It may go, lose one of its later lines, or become just one of its operands.
static void shrink_statement(Shrinker *s, int position) {
    Compiler *c = s->compiler;
    const char *text = s->best.statements.items[position];
    if (accept_statement(s, position, NULL))
        return;
    for (const char *line = text; (line = strchr(line, '\n')); line++)
        if (accept_statement(s, position, format(c, "%.*s%s", (int)(line - text), text, strchrnul(line + 1, '\n'))))
            return;
    const char *value = strchr(text, '=') + 2, *end = strchrnul(text, '\n');
    for (const char *at = value; at < end; at++) {
        int length = name_length(text, at);
        if (length && length < end - value &&
            accept_statement(s, position, format(c, "%.*s%.*s%s", (int)(value - text), text, length, at, end)))
            return;
    }
}

static void shrink_parameters(Shrinker *s) {
    for (int i = s->best.parameters.count - 1; i >= 0; i--) {
        RandomProgram candidate = s->best;
        candidate.parameters = replaced(s->compiler, candidate.parameters, i, NULL);
        accept(s, candidate);
    }
}

static void shrink_dims(Shrinker *s) {
    for (int call = 0; call < CALL_COUNT; call++) {
        RandomProgram candidate = s->best;
        for (int d = 0; d < DIM_COUNT; d++)
            candidate.dims[call][d] = MIN(candidate.dims[call][d], 1);
        if (accept(s, candidate))
            continue;
        for (int d = 0; d < DIM_COUNT; d++)
            for (candidate = s->best; (candidate.dims[call][d] /= 2) > 1 && accept(s, candidate);)
                continue;
    }
}

RandomProgram program_shrink(Compiler *c, RandomProgram program, const char *cpu, Verdict verdict) {
    Shrinker s = {c, program, cpu, verdict, true};
    while (s.has_shrunk) {
        s.has_shrunk = false;
        shrink_results(&s);
        for (int position = s.best.statements.count - 1; position >= 0; position--)
            shrink_statement(&s, position);
    }
    shrink_parameters(&s);
    shrink_dims(&s);
    return s.best;
}
