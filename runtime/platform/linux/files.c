// Paths, streams and mapped files on Linux.
#include "runtime/platform.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#ifndef MADV_POPULATE_READ
#define MADV_POPULATE_READ 22 // since Linux 5.14
#endif

size_t tdsl_get_directory_length(const char *path) {
    return basename(path) - path;
}

bool tdsl_file_exists(const char *path) {
    return access(path, F_OK) == 0;
}

FILE *tdsl_open_for_reading(const char *path) {
    return fopen(path, "rbe");
}

int64_t tdsl_count_remaining_bytes(FILE *file) {
    struct stat status;
    return fstat(fileno(file), &status) == 0 && S_ISREG(status.st_mode) ? status.st_size - ftello(file) : -1;
}

void tdsl_lock_stream(FILE *file) {
    flockfile(file);
}

void tdsl_unlock_stream(FILE *file) {
    funlockfile(file);
}

static const char *map_descriptor(int descriptor, MappedFile *file) {
    struct stat status;
    if (fstat(descriptor, &status) != 0)
        return strerror(errno);
    if (!S_ISREG(status.st_mode))
        return S_ISDIR(status.st_mode) ? strerror(EISDIR) : "it is not a regular file";
    file->length = status.st_size;
    file->bytes = file->length ? mmap(NULL, file->length, PROT_READ, MAP_PRIVATE, descriptor, 0) : "";
    return file->bytes == MAP_FAILED ? strerror(errno) : NULL;
}

const char *tdsl_map_file(MappedFile *file) {
    int descriptor = open(file->path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (descriptor < 0)
        return strerror(errno);
    const char *error = map_descriptor(descriptor, file);
    close(descriptor);
    return error;
}

void tdsl_unmap_file(const MappedFile *file) {
    if (file->length)
        munmap((void *)file->bytes, file->length);
}

// Other errors, such as an older kernel's EINVAL, only mean that the pages are read on demand.
bool tdsl_prefault_file(const MappedFile *file) {
    return !file->length || madvise((void *)file->bytes, file->length, MADV_POPULATE_READ) == 0 || errno != EFAULT;
}
