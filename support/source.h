// Source files and source locations.
#pragma once

#include <stdbool.h>
#include <stdint.h>

typedef struct Source {
    const char *path;
    const char *text; // UTF-8, with a NUL after it
    uint32_t length;
    bool is_library; // diagnostics never point here
    int line_count;
    const uint32_t *line_starts;
} Source;

// A range of bytes. `source` is NULL for an unknown location.
typedef struct Span {
    const Source *source;
    uint32_t start, end;
    const struct Span *call_site; // of the user's function that it was evaluated in, if that was recorded
} Span;

// A source location, with the call stack that reached it.
typedef struct Origin {
    Span span;
    const struct Origin *caller;
    const Span *call_site; // a copy of the innermost caller's span in the user's code, or NULL
} Origin;

static inline bool span_is_users(Span span) {
    return span.source && !span.source->is_library;
}

static inline bool is_continuation_byte(char byte) {
    return (byte & 0xC0) == 0x80;
}

struct Compiler;
// Keeps both pointers. A line ends at LF, CRLF or CR, and a byte-order mark is not part of the first.
Source *source_new(struct Compiler *c, const char *path, const char *text, uint32_t length);
int span_line(Span span);   // from 1
int span_column(Span span); // from 1, in characters
// The whole line that the span starts on, without its ending.
Span span_first_line(Span span);
// The innermost span that is in the user's code.
Span origin_user_span(const Origin *origin);
