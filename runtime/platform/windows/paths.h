// UTF-8 paths and errno, for the Windows API's UTF-16 paths and error codes.
#pragma once

#include <stdbool.h>
#include <wchar.h>

enum {
    WIDE_PATH_CAPACITY = 4096,                      // as Linux's PATH_MAX
    MAX_WIDE_PATH_LENGTH = WIDE_PATH_CAPACITY - 64, // leaves room for a prefix and a temporary file's name
};

typedef struct WidePath {
    wchar_t text[WIDE_PATH_CAPACITY];
} WidePath;

// Makes `path` absolute, in the \\?\ form if it is near or over MAX_PATH. Returns false, with errno set, on failure.
bool tdsl_widen_path(const char *path, WidePath *wide);

// Sets errno from GetLastError(), and returns false.
bool tdsl_translate_last_error(void);
