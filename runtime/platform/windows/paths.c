// UTF-8 paths and errno, for the Windows API's UTF-16 paths and error codes.
#include "runtime/platform/windows/paths.h"

#include "runtime/platform.h"

#include <errno.h>
#include <windows.h>

enum { MAX_SHORT_PATH = MAX_PATH - 48 }; // leaves room for a temporary file's name in the same directory

static int convert_error_code(DWORD code) {
    switch (code) {
    case ERROR_FILE_NOT_FOUND:
    case ERROR_PATH_NOT_FOUND:
    case ERROR_INVALID_DRIVE:
    case ERROR_BAD_NETPATH: return ENOENT;
    case ERROR_ACCESS_DENIED:
    case ERROR_SHARING_VIOLATION:
    case ERROR_LOCK_VIOLATION:
    case ERROR_USER_MAPPED_FILE: return EACCES;
    case ERROR_FILE_EXISTS:
    case ERROR_ALREADY_EXISTS: return EEXIST;
    case ERROR_DISK_FULL:
    case ERROR_HANDLE_DISK_FULL: return ENOSPC;
    case ERROR_NOT_ENOUGH_MEMORY:
    case ERROR_OUTOFMEMORY: return ENOMEM;
    case ERROR_INSUFFICIENT_BUFFER:
    case ERROR_FILENAME_EXCED_RANGE: return ENAMETOOLONG;
    case ERROR_WRITE_PROTECT: return EROFS;
    case ERROR_INVALID_NAME: return EINVAL;
    case ERROR_NO_UNICODE_TRANSLATION: return EILSEQ;
    default: return EIO;
    }
}

bool tdsl_translate_last_error(void) {
    errno = convert_error_code(GetLastError());
    return false;
}

// C:\name becomes \\?\C:\name, and \\server\name becomes \\?\UNC\server\name.
static void add_long_path_prefix(wchar_t *text) {
    bool is_unc = text[0] == L'\\';
    if (is_unc && (text[2] == L'?' || text[2] == L'.'))
        return;
    const wchar_t *prefix = is_unc ? L"\\\\?\\UNC" : L"\\\\?\\", *rest = text + is_unc;
    wmemmove(text + wcslen(prefix), rest, wcslen(rest) + 1);
    wmemcpy(text, prefix, wcslen(prefix));
}

bool tdsl_widen_path(const char *path, WidePath *wide) {
    WidePath given;
    if (!MultiByteToWideChar(CP_UTF8, MB_ERR_INVALID_CHARS, path, -1, given.text, WIDE_PATH_CAPACITY))
        return tdsl_translate_last_error();
    DWORD length = GetFullPathNameW(given.text, MAX_WIDE_PATH_LENGTH, wide->text, NULL);
    if (length == 0 || length >= MAX_WIDE_PATH_LENGTH) {
        errno = length ? ENAMETOOLONG : ENOENT;
        return false;
    }
    if (length > MAX_SHORT_PATH)
        add_long_path_prefix(wide->text);
    return true;
}

size_t tdsl_get_directory_length(const char *path) {
    size_t length = strlen(path);
    while (length && !strchr("/\\:", path[length - 1]))
        length--;
    return length;
}
