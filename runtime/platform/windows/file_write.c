// Writing a file atomically on Windows.
#include "runtime/platform.h"
#include "runtime/platform/windows/paths.h"

#include <errno.h>
#include <fcntl.h>
#include <io.h>
#include <sys/stat.h>
#include <windows.h>

static bool write_and_close(int descriptor, const FileWriter *writer, bool is_durable) {
    FILE *file = _fdopen(descriptor, "wb");
    if (!file) {
        _close(descriptor);
        return false;
    }
    bool is_written = writer->write(file, writer->argument) && !ferror(file) && fflush(file) == 0 &&
                      (!is_durable || _commit(descriptor) == 0);
    int error = errno;
    if (fclose(file) != 0 && is_written)
        return false;
    errno = error;
    return is_written;
}

static int open_for_writing(const WidePath *path, int flags) {
    return _wopen(path->text, _O_WRONLY | _O_BINARY | _O_NOINHERIT | flags, _S_IREAD | _S_IWRITE);
}

// Returns a descriptor, or -1 with errno set.
static int create_temporary_file(const WidePath *path, WidePath *temporary) {
    int directory_length = (int)(wcsrchr(path->text, L'\\') - path->text);
    for (unsigned attempt = 0;; attempt++) {
        _snwprintf(temporary->text, WIDE_PATH_CAPACITY, L"%.*ls\\.tdsl-%lu-%u", directory_length, path->text,
                   GetCurrentThreadId(), attempt);
        int descriptor = open_for_writing(temporary, _O_CREAT | _O_EXCL);
        if (descriptor >= 0 || errno != EEXIST)
            return descriptor;
    }
}

static bool replace_file(const WidePath *path, const FileWriter *writer) {
    WidePath temporary;
    int descriptor = create_temporary_file(path, &temporary);
    if (descriptor < 0)
        return false;
    DWORD flags = MOVEFILE_REPLACE_EXISTING | (writer->is_durable ? MOVEFILE_WRITE_THROUGH : 0);
    if (write_and_close(descriptor, writer, writer->is_durable) &&
        (MoveFileExW(temporary.text, path->text, flags) || tdsl_translate_last_error()))
        return true;
    DeleteFileW(temporary.text);
    return false;
}

// Replaces `path` by its target if it is a symbolic link. Returns false, with errno set, on failure.
static bool resolve_symbolic_link(WidePath *path) {
    DWORD attributes = GetFileAttributesW(path->text);
    if (attributes == INVALID_FILE_ATTRIBUTES || !(attributes & FILE_ATTRIBUTE_REPARSE_POINT))
        return true;
    HANDLE handle = CreateFileW(path->text, 0, FILE_SHARE_READ | FILE_SHARE_WRITE | FILE_SHARE_DELETE, NULL,
                                OPEN_EXISTING, FILE_ATTRIBUTE_NORMAL, NULL);
    if (handle == INVALID_HANDLE_VALUE)
        return tdsl_translate_last_error();
    DWORD length = GetFinalPathNameByHandleW(handle, path->text, MAX_WIDE_PATH_LENGTH, 0);
    errno = length ? ENAMETOOLONG : EIO;
    CloseHandle(handle);
    return length && length < MAX_WIDE_PATH_LENGTH;
}

// As \\.\NUL and \\.\pipe\NAME are, unlike \\.\C:\NAME.
static bool is_device_path(const WidePath *path) {
    return wcsncmp(path->text, L"\\\\.\\", 4) == 0 && !wcsstr(path->text, L":\\");
}

bool tdsl_write_file(const char *path, const FileWriter *writer) {
    WidePath wide;
    if (!tdsl_widen_path(path, &wide))
        return false;
    if (!is_device_path(&wide))
        return resolve_symbolic_link(&wide) && replace_file(&wide, writer);
    int descriptor = open_for_writing(&wide, 0);
    return descriptor >= 0 && write_and_close(descriptor, writer, false);
}
