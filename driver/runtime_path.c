// Finding the runtime library for the target.
#include "driver/runtime_path.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static char *resolve_path(Compiler *c, const char *path) {
    char *resolved = realpath(path, NULL);
    if (!resolved)
        fail(c, "cannot read %s: %s", path, strerror(errno));
    compiler_defer(c, free, resolved);
    return resolved;
}

// The host's runtime is beside the compiler in a build directory, and in CMAKE_INSTALL_LIBDIR once installed.
static const char *find_library_directory(Compiler *c) {
    char *directory = resolve_path(c, "/proc/self/exe");
    *strrchr(directory, '/') = '\0';
    const char *const candidates[] = {directory, format(c, "%s/%s", directory, TDSL_LIBDIR_FROM_BINDIR)};
    for (int i = 0; i < COUNT_OF(candidates); i++)
        if (access(format(c, "%s/libtdsl.a", candidates[i]), F_OK) == 0)
            return resolve_path(c, candidates[i]);
    fail(c, "the runtime is at neither %s/libtdsl.a nor %s/libtdsl.a; name it with --runtime", candidates[0],
         candidates[1]);
}

const char *find_runtime_library(Compiler *c, const Options *options) {
    if (options->runtime)
        return resolve_path(c, options->runtime);
    const char *directory = find_library_directory(c), *triple = options->machine->canonical_triple;
    if (options->machine->is_host)
        return format(c, "%s/libtdsl.a", directory);
    const char *path = format(c, "%s/tdsl-runtimes/%s/libtdsl.a", directory, triple);
    if (access(path, F_OK) != 0)
        fail(c,
             "%s includes the runtime, and none is installed for %s; name one with --runtime, or build it in tdsl's "
             "source directory with:\n    make runtime-%s LIBDIR='%s'",
             options->output, triple, triple, directory);
    return path;
}
