// Linking objects with the system toolchain, and loading the result.
#include "codegen/llvm/link.h"

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

typedef LIST(const char *) ArgumentList;

typedef struct LinkJob {
    const Machine *machine;
    ObjectList objects;
    LinkKind kind;
    const char *runtime, *library_name;
    const char *directory; // temporary, for the tools' inputs and output
    Bytes result;
} LinkJob;

static const char *get_tool_name(Compiler *c, const Machine *machine, const char *tool) {
    if (machine->is_host)
        return tool;
    if (machine->architecture == ARCHITECTURE_WASM32)
        return strcmp(tool, "ar") == 0 ? "llvm-ar-19" : "clang-19";
    const char *prefix = machine->architecture == ARCHITECTURE_THUMB ? "arm-none-eabi" : machine->canonical_triple;
    return format(c, "%s-%s", prefix, strcmp(tool, "cc") ? tool : "gcc");
}

// Runs `tool` with the NULL-terminated `options`, followed by `files`.
static void run_tool(Compiler *c, const LinkJob *link, const char *tool, const char *const *options,
                     ArgumentList files) {
    ArgumentList argv = {0};
    APPEND(c, argv, get_tool_name(c, link->machine, tool));
    for (; *options; options++)
        APPEND(c, argv, *options);
    FOR_EACH (file, files)
        APPEND(c, argv, file);
    APPEND(c, argv, NULL);

    posix_spawnattr_t attributes;
    sigset_t empty_mask;
    sigemptyset(&empty_mask);
    posix_spawnattr_init(&attributes);
    posix_spawnattr_setsigmask(&attributes, &empty_mask);
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGMASK);
    pid_t child;
    int status, error = posix_spawnp(&child, argv.items[0], NULL, &attributes, (char **)argv.items, environ);
    posix_spawnattr_destroy(&attributes);
    if (error)
        fail(c, "cannot run %s: %s", argv.items[0], strerror(error));
    if (waitpid(child, &status, 0) < 0 || status)
        fail(c, "%s failed", argv.items[0]);
}

static const char *write_temporary_chunks(Compiler *c, const LinkJob *link, const char *name, BytesList chunks) {
    const char *path = format(c, "%s/%s", link->directory, name);
    int descriptor = open(path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600), error = descriptor < 0 ? errno : 0;
    for (int i = 0; i < chunks.count && !error; i++)
        error = file_write(descriptor, chunks.items[i]);
    if (descriptor >= 0 && close(descriptor) && !error)
        error = errno;
    if (error)
        fail(c, "cannot write %s: %s", path, strerror(error));
    return path;
}

static const char *write_temporary_file(Compiler *c, const LinkJob *link, const char *name, Bytes bytes) {
    return write_temporary_chunks(c, link, name, (BytesList){&bytes, 1, 1});
}

static const char *create_temporary_directory(Compiler *c) {
    const char *parent = getenv("TMPDIR");
    parent = parent && *parent ? parent : P_tmpdir;
    // A tool would parse a path that starts with - or @ as an option or a response file.
    char *directory = (char *)format(c, "%s%s/tdslc-XXXXXX", *parent == '/' ? "" : "./", parent);
    if (!mkdtemp(directory))
        fail(c, "cannot make a directory in %s: %s", parent, strerror(errno));
    return directory;
}

// Once the state's functions are not exported, the linker discards them and all that only they call.
static void add_stateless_options(Compiler *c, const LinkJob *link, ArgumentList *arguments) {
    static const char SCRIPT[] = "{ local: tdsl_*state_create_v*; tdsl_state_destroy; tdsl_state_get_*; "
                                 "tdsl_state_load*; tdsl_state_save; };";
    const char *path = write_temporary_file(c, link, "stateless.map", (Bytes){SCRIPT, strlen(SCRIPT)});
    APPEND(c, *arguments, "-Wl,--gc-sections");
    APPEND(c, *arguments, "-Xlinker");
    APPEND(c, *arguments, format(c, "--version-script=%s", path));
}

// A DLL records its file name, and a program that links it loads that name.
static const char *link_dll(Compiler *c, const LinkJob *link, ArgumentList arguments) {
    const char *output = format(c, "%s/%s", link->directory, link->library_name);
    const char *const libraries[] = {"-Wl,--whole-archive", link->runtime, "-Wl,--no-whole-archive",
                                     "-lsynchronization"};
    for (int i = 0; i < COUNT_OF(libraries); i++)
        APPEND(c, arguments, libraries[i]);
    // The default base address is a hash of the temporary path.
    const char *reproducible = "-Wl,--no-insert-timestamp,--disable-auto-image-base";
    run_tool(c, link, "cc", (const char *[]){"-shared", "-static-libgcc", reproducible, "-o", output, NULL}, arguments);
    return output;
}

// A WASI reactor. It exports the functions, the parts of the runtime that they use, and those that JavaScript needs.
static void link_wasm(Compiler *c, const LinkJob *link, ArgumentList arguments, const char *output) {
    APPEND(c, arguments, link->runtime);
    APPEND(c, arguments, "-Wl,--export-dynamic,--export=malloc,--export=free,--export=tdsl_set_random_state");
    // With the stack at the lowest addresses, an overflow traps.
    APPEND(c, arguments, "-Wl,--stack-first,-z,stack-size=1048576");
    if (!link->machine->emits_line_tables) // the C library has its own
        APPEND(c, arguments, "-Wl,--strip-debug");
    run_tool(c, link, "cc", (const char *[]){"--target=wasm32-wasi", "-mexec-model=reactor", "-o", output, NULL},
             arguments);
}

static void link_in_directory(Compiler *c, void *argument) {
    LinkJob *link = argument;
    link->directory = create_temporary_directory(c);
    ArgumentList files = {0};
    for (int i = 0; i < link->objects.count; i++)
        APPEND(c, files, write_temporary_chunks(c, link, format(c, "part%d.o", i), link->objects.items[i]));
    const char *output = format(c, "%s/linked", link->directory);
    if (link->kind == LINK_OBJECT) {
        run_tool(c, link, "ld", (const char *[]){"-r", "-o", output, NULL}, files);
    } else if (link->kind == LINK_ARCHIVE) {
        write_temporary_file(c, link, "linked", file_map(c, link->runtime));
        run_tool(c, link, "ar", (const char *[]){"rsD", output, NULL}, files);
    } else if (link->machine->architecture == ARCHITECTURE_WASM32) {
        link_wasm(c, link, files, output);
    } else if (link->machine->is_windows) {
        output = link_dll(c, link, files);
    } else {
        const char *const libraries[] = {"-Wl,--whole-archive", link->runtime, "-Wl,--no-whole-archive", "-lm", "-ldl"};
        for (int i = 0; i < COUNT_OF(libraries); i++)
            if (libraries[i])
                APPEND(c, files, libraries[i]);
        if (link->kind == LINK_SHARED_STATELESS)
            add_stateless_options(c, link, &files);
        run_tool(c, link, "cc", (const char *[]){"-shared", "-pthread", "-o", output, NULL}, files);
    }
    link->result = file_map(c, output);
}

static int remove_entry(const char *path, const struct stat *status, int type, struct FTW *position) {
    (void)status, (void)type, (void)position;
    return remove(path);
}

static void remove_directory(void *argument) {
    const LinkJob *link = argument;
    if (link->directory)
        nftw(link->directory, remove_entry, 1, FTW_DEPTH | FTW_PHYS);
}

Bytes link_objects(Compiler *c, const Machine *machine, ObjectList objects, LinkKind kind, const char *runtime,
                   const char *library_name) {
    LinkJob link = {machine, objects, kind, runtime, .library_name = library_name};
    run_tidily(c, link_in_directory, remove_directory, &link);
    return link.result;
}

// The descriptor stays open while the library is loaded, since the dynamic loader identifies libraries by path.
typedef struct LoadedLibrary {
    int descriptor;
    void *handle;
} LoadedLibrary;

static void unload_library(void *resource) {
    const LoadedLibrary *library = resource;
    if (library->handle)
        dlclose(library->handle);
    close(library->descriptor);
}

void *load_functions(Compiler *c, const Machine *machine, FunctionList functions, const char *runtime) {
    ObjectList objects = codegen_finish(codegen_new(c, machine), collect_reachable_functions(c, functions));
    Bytes code = link_objects(c, machine, objects, LINK_SHARED, runtime, NULL);
    LoadedLibrary *library = NEW(c, LoadedLibrary);
    library->descriptor = memfd_create("tdsl", MFD_CLOEXEC);
    int error = library->descriptor < 0 ? errno : file_write(library->descriptor, code);
    compiler_defer(c, unload_library, library);
    if (error)
        fail(c, "cannot load the compiled code: %s", strerror(error));
    library->handle = dlopen(format(c, "/proc/self/fd/%d", library->descriptor), RTLD_NOW);
    if (!library->handle)
        fail(c, "cannot load the compiled code: %s", dlerror());
    return library->handle;
}
