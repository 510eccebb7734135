// Reads the directives in a test program's comments.
#include "tests/programs/runner/directives.h"

#include "support/file.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

static const char *const keywords[DIRECTIVE_ERROR] = {
    [DIRECTIVE_DIMS] = "dims",       [DIRECTIVE_INPUT] = "input",   [DIRECTIVE_EXPECT] = "expect",
    [DIRECTIVE_PRINTS] = "prints",   [DIRECTIVE_FAILS] = "fails",   [DIRECTIVE_GRADIENT] = "gradient",
    [DIRECTIVE_KERNELS] = "kernels", [DIRECTIVE_DEFINE] = "define",
};

// What follows the prefix, or NULL if the text does not start with it.
static char *after(char *text, const char *prefix) {
    return strncmp(text, prefix, strlen(prefix)) == 0 ? text + strlen(prefix) : NULL;
}

static Directive parse_directive(Compiler *c, char *rest, int line) {
    const char *keyword = strsep(&rest, " ");
    Directive directive = {.text = rest ? rest : "", .line = line};
    while (strcmp(keywords[directive.kind], keyword) != 0)
        if (++directive.kind == COUNT_OF(keywords))
            fail(c, "line %d: there is no directive '%s'", line, keyword);
    if (directive.kind == DIRECTIVE_INPUT || directive.kind == DIRECTIVE_EXPECT ||
        directive.kind == DIRECTIVE_GRADIENT) {
        directive.name = strsep(&rest, " ");
        directive.text = rest ? after(rest, "= ") : NULL;
        if (!directive.text)
            fail(c, "line %d: write '%s NAME = ...'", line, keyword);
    }
    return directive;
}

// False if the line has no `# error: TEXT` or `# error at COLUMN: TEXT`.
static bool parse_error(char *text, Directive *directive) {
    char *rest = strstr(text, "# error");
    if (!rest)
        return false;
    rest += strlen("# error");
    if (after(rest, " at "))
        directive->column = (int)strtol(after(rest, " at "), &rest, 10);
    directive->text = after(rest, ": ");
    return directive->text;
}

// Gives a function the directives that have been waiting for one. A private helper's errors wait on.
static void claim(Directives directives, const char *function) {
    for (Directive *d = directives.items; d && d < directives.items + directives.count; d++)
        if (!d->function && (d->kind != DIRECTIVE_ERROR || function[0] != '_'))
            d->function = function;
}

Directives directives_read(Compiler *c, const char *path) {
    Bytes file = file_map(c, path);
    char *rest = memcpy(NEW_ARRAY(c, char, file.length + 1), file.start, file.length);
    Directives directives = {0};
    const char *function = "main"; // that the line is in
    for (int line = 1; rest; line++) {
        char *text = strsep(&rest, "\n");
        const char *name = after(text, "def ");
        if (name) {
            function = format(c, "%.*s", (int)strcspn(name, "( "), name);
            claim(directives, function);
        } else if (isalpha((unsigned char)text[0])) {
            function = "main";
        }
        Directive error = {.kind = DIRECTIVE_ERROR, .function = function[0] == '_' ? NULL : function, .line = line};
        if (after(text, "#: "))
            APPEND(c, directives, parse_directive(c, after(text, "#: "), line));
        else if (parse_error(text, &error))
            APPEND(c, directives, error);
    }
    claim(directives, "main");
    return directives;
}

Directives directives_of_kind(Compiler *c, Directives directives, DirectiveKind kind) {
    Directives chosen = {0};
    FOR_EACH (directive, directives)
        if (directive.kind == kind)
            APPEND(c, chosen, directive);
    return chosen;
}

StringList directive_items(Compiler *c, const char *text) {
    StringList items = {0};
    for (char *rest = duplicate(c, text, strlen(text) + 1, 1); rest;) {
        const char *item = strsep(&rest, " ,=[]()");
        if (*item)
            APPEND(c, items, item);
    }
    return items;
}
