// Reading a source file: UTF-8, with any line endings.
#include "frontend/syntax/tree.h"

#include <errno.h>
#include <iconv.h>
#include <stdio.h>
#include <string.h>

enum { MAX_FILE_MEGABYTES = 16, MAX_FILE_BYTES = MAX_FILE_MEGABYTES << 20 };

static void close_file(void *file) {
    fclose(file);
}

static Text read_bytes(Compiler *c, const char *path) {
    FILE *file = fopen(path, "rb");
    if (!file)
        fail(c, "cannot read %s: %s", path, strerror(errno));
    compiler_defer(c, close_file, file);
    Text bytes = {.compiler = c};
    while (!feof(file) && bytes.length <= MAX_FILE_BYTES) {
        char chunk[BUFSIZ];
        size_t count = fread(chunk, 1, sizeof chunk, file);
        if (ferror(file))
            fail(c, "cannot read %s: %s", path, strerror(errno));
        text_add_bytes(&bytes, chunk, count);
    }
    if (bytes.length > MAX_FILE_BYTES)
        fail(c, "%s is too large: a source file can have %d MB; pass data as a parameter, or use --bind", path,
             MAX_FILE_MEGABYTES);
    return bytes;
}

// Drops a byte-order mark, and ends each line with a newline alone.
static Source *normalize(Compiler *c, const char *path, const char *bytes, size_t length) {
    char *text = allocate(c, length + 1, 1);
    uint32_t kept = 0;
    for (size_t i = strncmp(bytes, "\xef\xbb\xbf", 3) == 0 ? 3 : 0; i < length; i++)
        if (bytes[i] != '\r' || bytes[i + 1] != '\n')
            text[kept++] = (char)(bytes[i] == '\r' ? '\n' : bytes[i]);
    return source_new(c, path, text, kept);
}

static uint32_t valid_length(Compiler *c, const Source *source) {
    size_t left = source->length, room = left * sizeof(wchar_t);
    char *in = (char *)source->text, *out = allocate(c, room + 1, 1);
    iconv_t decoder = iconv_open("WCHAR_T", "UTF-8");
    iconv(decoder, &in, &left, &out, &room);
    iconv_close(decoder);
    return source->length - (uint32_t)left;
}

Source *read_source(Compiler *c, const char *path) {
    Text bytes = read_bytes(c, path);
    if (memchr(text_string(&bytes), 0, bytes.length))
        fail_at(c, (Span){source_new(c, path, "", 0), 0, 0, NULL},
                "this file has zero bytes in it, so it is UTF-16 or not text; save it as UTF-8");
    Source *source = normalize(c, path, text_string(&bytes), bytes.length);
    uint32_t valid = valid_length(c, source);
    if (valid < source->length) {
        Source *readable = source_new(c, path, span_text(c, (Span){source, 0, valid, NULL}), valid);
        fail_at(c, (Span){readable, valid, valid, NULL}, "the next byte, 0x%02x, is not UTF-8; save the file as UTF-8",
                (unsigned char)source->text[valid]);
    }
    return source;
}
