// Streams and mapped files on Windows.
#include "runtime/platform.h"
#include "runtime/platform/windows/paths.h"

#include <errno.h>
#include <io.h>
#include <windows.h>

bool tdsl_file_exists(const char *path) {
    WidePath wide;
    return tdsl_widen_path(path, &wide) && GetFileAttributesW(wide.text) != INVALID_FILE_ATTRIBUTES;
}

FILE *tdsl_open_for_reading(const char *path) {
    WidePath wide;
    return tdsl_widen_path(path, &wide) ? _wfopen(wide.text, L"rbN") : NULL;
}

// Returns -1 unless `handle` is a regular file.
static int64_t get_file_size(HANDLE handle) {
    LARGE_INTEGER size;
    return GetFileType(handle) == FILE_TYPE_DISK && GetFileSizeEx(handle, &size) ? size.QuadPart : -1;
}

int64_t tdsl_count_remaining_bytes(FILE *file) {
    int64_t size = get_file_size((HANDLE)_get_osfhandle(_fileno(file)));
    return size < 0 ? -1 : size - _ftelli64(file);
}

void tdsl_lock_stream(FILE *file) {
    _lock_file(file);
}

void tdsl_unlock_stream(FILE *file) {
    _unlock_file(file);
}

static const char *describe_last_error(void) {
    tdsl_translate_last_error();
    return strerror(errno);
}

// An empty file can't be mapped.
static const char *map_handle(HANDLE handle, MappedFile *file) {
    int64_t size = get_file_size(handle);
    if (size < 0)
        return "it is not a regular file";
    file->length = size;
    file->bytes = "";
    if (!size)
        return NULL;
    HANDLE mapping = CreateFileMappingW(handle, NULL, PAGE_READONLY, 0, 0, NULL);
    if (!mapping)
        return describe_last_error();
    file->bytes = MapViewOfFile(mapping, FILE_MAP_READ, 0, 0, 0);
    const char *error = file->bytes ? NULL : describe_last_error();
    CloseHandle(mapping);
    return error;
}

const char *tdsl_map_file(MappedFile *file) {
    WidePath wide;
    if (!tdsl_widen_path(file->path, &wide))
        return strerror(errno);
    DWORD attributes = GetFileAttributesW(wide.text);
    if (attributes != INVALID_FILE_ATTRIBUTES && attributes & FILE_ATTRIBUTE_DIRECTORY)
        return strerror(EISDIR);
    HANDLE handle = CreateFileW(wide.text, GENERIC_READ, FILE_SHARE_READ | FILE_SHARE_DELETE, NULL, OPEN_EXISTING,
                                FILE_ATTRIBUTE_NORMAL, NULL);
    if (handle == INVALID_HANDLE_VALUE)
        return describe_last_error();
    const char *error = map_handle(handle, file);
    CloseHandle(handle);
    return error;
}

void tdsl_unmap_file(const MappedFile *file) {
    if (file->length)
        UnmapViewOfFile(file->bytes);
}

// ReadProcessMemory() returns an error for a page that can't be read, where a load would raise an exception.
bool tdsl_prefault_file(const MappedFile *file) {
    char chunk[32 << 10];
    for (size_t offset = 0; offset < file->length; offset += sizeof chunk) {
        size_t length = file->length - offset < sizeof chunk ? file->length - offset : sizeof chunk;
        if (!ReadProcessMemory(GetCurrentProcess(), file->bytes + offset, chunk, length, NULL))
            return false;
    }
    return true;
}
