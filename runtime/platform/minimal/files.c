// Files through ISO C's streams. It can't map a file, so one is read whole, and it can't flush one to storage.
#include "runtime/platform.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_PATH_BYTES = 4096 }; // picolibc has no FILENAME_MAX

size_t tdsl_get_directory_length(const char *path) {
    const char *separator = strrchr(path, '/');
    return separator ? separator + 1 - path : 0;
}

FILE *tdsl_open_for_reading(const char *path) {
    return fopen(path, "rb");
}

bool tdsl_file_exists(const char *path) {
    FILE *file = tdsl_open_for_reading(path);
    if (file)
        fclose(file);
    return file != NULL;
}

int64_t tdsl_count_remaining_bytes(FILE *file) {
    long position = ftell(file);
    long end = position >= 0 && fseek(file, 0, SEEK_END) == 0 ? ftell(file) : -1;
    return end >= 0 && fseek(file, position, SEEK_SET) == 0 ? end - position : -1;
}

static const char *read_stream(FILE *stream, MappedFile *file) {
    int64_t length = tdsl_count_remaining_bytes(stream);
    if (length < 0)
        return "it is not a regular file";
    char *bytes = malloc((size_t)length + 1);
    if (!bytes)
        return strerror(ENOMEM);
    file->bytes = bytes;
    file->length = fread(bytes, 1, length, stream);
    if (!ferror(stream))
        return NULL;
    const char *error = strerror(errno);
    free(bytes);
    return error;
}

const char *tdsl_map_file(MappedFile *file) {
    FILE *stream = tdsl_open_for_reading(file->path);
    if (!stream)
        return strerror(errno);
    const char *error = read_stream(stream, file);
    fclose(stream);
    return error;
}

void tdsl_unmap_file(const MappedFile *file) {
    free((void *)file->bytes);
}

bool tdsl_prefault_file(const MappedFile *file) {
    (void)file;
    return true;
}

bool tdsl_write_file(const char *path, const FileWriter *writer) {
    char temporary_path[MAX_PATH_BYTES];
    if (snprintf(temporary_path, sizeof temporary_path, "%s.tdsl-partial", path) >= (int)sizeof temporary_path) {
        errno = ENAMETOOLONG;
        return false;
    }
    FILE *file = fopen(temporary_path, "wb");
    if (!file)
        return false;
    bool is_written = writer->write(file, writer->argument) && !ferror(file);
    if (fclose(file) == 0 && is_written && rename(temporary_path, path) == 0)
        return true;
    int error = errno;
    remove(temporary_path);
    errno = error;
    return false;
}
