// Writing a file atomically on Linux.
#include "runtime/platform.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

// EINVAL means that the file, or its file system, doesn't support the operation.
static bool flush_to_storage(int descriptor) {
    return fsync(descriptor) == 0 || errno == EINVAL;
}

static bool write_and_close(FILE *file, const FileWriter *writer) {
    bool is_written = writer->write(file, writer->argument) && !ferror(file) && fflush(file) == 0 &&
                      (!writer->is_durable || flush_to_storage(fileno(file)));
    int error = errno;
    if (fclose(file) != 0 && is_written)
        return false;
    errno = error;
    return is_written;
}

// A directory without read permission can't be opened, and so can't be flushed.
static bool flush_directory(const char *path) {
    int descriptor = open(*path ? path : ".", O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (descriptor < 0)
        return errno == EACCES;
    bool is_flushed = flush_to_storage(descriptor);
    int error = errno;
    close(descriptor);
    errno = error;
    return is_flushed;
}

// `old` is the status of the file that this replaces, or NULL.
static bool replace_file(const char *path, const struct stat *old, const FileWriter *writer) {
    char temporary[PATH_MAX + 64];
    int directory_length = (int)tdsl_get_directory_length(path);
    FILE *file = NULL;
    for (unsigned attempt = 0; !file; attempt++) {
        snprintf(temporary, sizeof temporary, "%.*s.tdsl-%d-%u", directory_length, path, (int)getpid(), attempt);
        file = fopen(temporary, "wbxe");
        if (!file && errno != EEXIST)
            return false;
    }
    if (old)
        fchmod(fileno(file), old->st_mode & ACCESSPERMS);
    if (write_and_close(file, writer) && rename(temporary, path) == 0) {
        temporary[directory_length] = '\0';
        return !writer->is_durable || flush_directory(temporary);
    }
    int error = errno;
    unlink(temporary);
    errno = error;
    return false;
}

bool tdsl_write_file(const char *path, const FileWriter *writer) {
    struct stat old;
    if (stat(path, &old) != 0)
        return errno == ENOENT && replace_file(path, NULL, writer);
    if (S_ISREG(old.st_mode)) {
        char real_path[PATH_MAX];
        return realpath(path, real_path) && replace_file(real_path, &old, writer);
    }
    FILE *file = fopen(path, "wbe");
    return file && write_and_close(file, writer);
}
