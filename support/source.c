// Lines and columns of source files.
#include "support/source.h"

#include "support/list.h"

#include <string.h>

Source *source_new(Compiler *c, const char *path, const char *text, uint32_t length) {
    LIST(uint32_t) starts = {0};
    bool has_byte_order_mark = length >= 3 && memcmp(text, "\xEF\xBB\xBF", 3) == 0;
    APPEND(c, starts, has_byte_order_mark ? 3 : 0);
    for (uint32_t offset = 0; offset < length; offset++)
        if (text[offset] == '\n' || (text[offset] == '\r' && text[offset + 1] != '\n'))
            APPEND(c, starts, offset + 1);
    Source source = {.path = path, .text = text, .length = length};
    source.line_count = starts.count;
    source.line_starts = starts.items;
    return CLONE(c, source);
}

int span_line(Span span) {
    int low = 0, high = span.source->line_count;
    while (high - low > 1) {
        int middle = low + (high - low) / 2;
        if (span.source->line_starts[middle] <= span.start)
            low = middle;
        else
            high = middle;
    }
    return low + 1;
}

int span_column(Span span) {
    int column = 1;
    uint32_t end = MIN(span.start, span.source->length);
    for (uint32_t offset = span.source->line_starts[span_line(span) - 1]; offset < end; offset++)
        column += !is_continuation_byte(span.source->text[offset]);
    return column;
}

Span span_first_line(Span span) {
    const Source *source = span.source;
    int line = span_line(span);
    uint32_t start = source->line_starts[line - 1];
    uint32_t end = line < source->line_count ? source->line_starts[line] : source->length;
    while (end > start && (source->text[end - 1] == '\n' || source->text[end - 1] == '\r'))
        end--;
    return (Span){source, start, end, NULL};
}

Span origin_user_span(const Origin *origin) {
    for (; origin; origin = origin->caller)
        if (span_is_users(origin->span))
            return (Span){origin->span.source, origin->span.start, origin->span.end,
                          origin->call_site ? origin->call_site : origin->span.call_site};
    return (Span){0};
}
