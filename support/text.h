// Building strings in the compiler's memory.
#pragma once

#include "support/compiler.h"

// Starts as `(Text){.compiler = c}`.
typedef struct Text {
    Compiler *compiler;
    char *bytes;
    size_t length, capacity;
} Text;

void text_add(Text *text, const char *pattern, ...) PRINTF_LIKE(2);
void text_add_bytes(Text *text, const void *bytes, size_t length);
const char *text_string(const Text *text); // never NULL
const char *format(Compiler *c, const char *pattern, ...) PRINTF_LIKE(2);
