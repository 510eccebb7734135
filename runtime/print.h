// What the printers share.
#pragma once

#include "runtime/tdsl.h"
#include "runtime/text_sink.h"

#include <string.h>

// As tdsl_print_number() and tdsl_print_tensor(), to any sink.
void tdsl_write_number(TextSink *sink, tdsl_dtype dtype, const void *element, const char *format_text);
void tdsl_write_tensor(TextSink *sink, tdsl_dtype dtype, int rank, const int64_t *shape, const void *elements,
                       const char *suffix);

// Replaces the locale's decimal separator in a number from snprintf(), since Python's is a point in any locale.
static inline void normalize_decimal_point(char *text) {
    char *digits = text + (*text == '-'), *separator = digits + strspn(digits, "0123456789");
    char *fraction = separator + strcspn(separator, "0123456789e");
    if (separator == digits || fraction == separator)
        return;
    *separator = '.';
    memmove(separator + 1, fraction, strlen(fraction) + 1);
}
