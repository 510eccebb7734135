// Writing text to a stream or to a buffer.
#include "runtime/text_sink.h"

#include <stdarg.h>

int tdsl_write_text(TextSink *sink, const char *format, ...) {
    size_t free_bytes = sink->length < sink->capacity ? sink->capacity - sink->length : 0;
    va_list arguments;
    va_start(arguments, format);
    int length = sink->file ? vfprintf(sink->file, format, arguments)
                            : vsnprintf(free_bytes ? sink->buffer + sink->length : NULL, free_bytes, format, arguments);
    va_end(arguments);
    sink->length += length > 0 ? length : 0;
    return length;
}
