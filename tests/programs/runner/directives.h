// What the comments of a test program say. README.md describes them.
#pragma once

#include "frontend/frontend.h"

typedef enum {
    DIRECTIVE_DIMS,
    DIRECTIVE_INPUT,
    DIRECTIVE_EXPECT,
    DIRECTIVE_PRINTS,
    DIRECTIVE_FAILS,
    DIRECTIVE_GRADIENT,
    DIRECTIVE_KERNELS,
    DIRECTIVE_DEFINE,
    DIRECTIVE_ERROR,
} DirectiveKind;

typedef struct Directive {
    DirectiveKind kind;
    const char *function;
    const char *name; // of `NAME = TEXT`
    const char *text;
    int line, column; // an error's column is 0 if any will do
} Directive;
typedef LIST(Directive) Directives;

Directives directives_read(Compiler *c, const char *path);
Directives directives_of_kind(Compiler *c, Directives directives, DirectiveKind kind);
// The items of a list such as "[[1, 2], [3, 4]]", "randint(0, N)" or "B=5 N=37", without the punctuation.
StringList directive_items(Compiler *c, const char *text);
