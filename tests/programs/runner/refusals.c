// Checks that a program is refused at the right place, with the right message.
#include "tests/programs/runner/checks.h"

#include <string.h>

typedef struct Attempt {
    const char *path, *cpu;
    FrontendOptions options;
    const char *late_diagnostic;
} Attempt;

static void try_to_compile(Compiler *c, void *argument) {
    Attempt *attempt = argument;
    SubjectFunctions functions = subject_load(c, attempt->path, attempt->cpu, attempt->options, NULL);
    FOR_EACH (function, functions)
        if (!attempt->late_diagnostic)
            attempt->late_diagnostic = function.diagnostic;
}

void check_refusal(Compiler *c, const char *path, const char *cpu, FrontendOptions options, const Directive *error) {
    Attempt attempt = {path, cpu, options, NULL};
    bool is_early = compiler_protect(c, try_to_compile, &attempt) != OUTCOME_OK;
    const char *diagnostic = is_early ? c->diagnostic : attempt.late_diagnostic;
    if (!diagnostic)
        fail(c, "it compiles, and should be refused at line %d", error->line);

    const char *column = error->column ? format(c, "%d:", error->column) : "";
    const char *place = format(c, "%s:%d:%s", path, error->line, column);
    const char *first_line = format(c, "%.*s", (int)strcspn(diagnostic, "\n"), diagnostic);
    const char *message = strstr(first_line, ": error: ");
    if (strncmp(first_line, place, strlen(place)) != 0 || !message || !strstr(message, error->text))
        fail(c, "expected '%s' at %s and got\n%s", error->text, place, diagnostic);
}
