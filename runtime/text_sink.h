// Writing text to a stream or to a buffer.
#pragma once

#include "runtime/platform.h"

// With no `file`, the text goes to `buffer`, truncated to `capacity` bytes with its terminator. All zeros only counts.
typedef struct TextSink {
    FILE *file;
    char *buffer;
    size_t capacity;
    size_t length; // of all the text, including any that was truncated
} TextSink;

// Returns the length of the formatted text.
TDSL_PRINTF_FORMAT(2, 3) int tdsl_write_text(TextSink *sink, const char *format, ...);

// Between these, no other thread writes to the sink's file.
static inline void lock_sink(const TextSink *sink) {
    if (sink->file)
        tdsl_lock_stream(sink->file);
}

static inline void unlock_sink(const TextSink *sink) {
    if (sink->file)
        tdsl_unlock_stream(sink->file);
}
