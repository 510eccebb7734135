// The process's affinity. Linux keeps one only for each thread, and the calling thread may be pinned to one core.
#include "runtime/platform/linux/processors.h"

#include <dlfcn.h>
#include <limits.h>
#include <link.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

// Weak, so that a program that doesn't use CUDA links without -ldl before glibc 2.34.
#pragma weak dlsym
#pragma weak dlclose

static bool is_openmp_binding_requested(void) {
    return getenv("OMP_PROC_BIND") || getenv("OMP_PLACES") || getenv("GOMP_CPU_AFFINITY") || getenv("KMP_AFFINITY");
}

// A dl_iterate_phdr() callback. A Python wheel's copy of the library has a hash after these names.
static int copy_openmp_path(struct dl_phdr_info *library, size_t size, void *path) {
    (void)size;
    const char *name = library->dlpi_name;
    bool is_openmp =
        strstr(name, "/libgomp") || strstr(name, "/libomp.") || strstr(name, "/libomp-") || strstr(name, "/libiomp5");
    return is_openmp && snprintf(path, PATH_MAX, "%s", name) < PATH_MAX;
}

// OpenMP binds the main thread to one place, in libgomp's case before main() runs. Then only its list of places still
// records the affinity that the process started with. An affinity that is no place was set by the host, and is kept.
static void expand_openmp_place(void *library, cpu_set_t *affinity) {
    int (*count_places)(void) = dlsym(library, "omp_get_num_places");
    int (*count_processors)(int) = dlsym(library, "omp_get_place_num_procs");
    void (*get_processors)(int, int *) = dlsym(library, "omp_get_place_proc_ids");
    int place_count = count_places && count_processors && get_processors ? count_places() : 0;
    cpu_set_t all_places = {0};
    bool is_bound = false;
    for (int index = 0; index < place_count; index++) {
        int processors[CPU_SETSIZE], processor_count = count_processors(index);
        if (processor_count > CPU_SETSIZE)
            return;
        get_processors(index, processors);
        cpu_set_t place = {0};
        for (int i = 0; i < processor_count; i++)
            CPU_SET(processors[i], &place);
        is_bound |= CPU_EQUAL(&place, affinity);
        CPU_OR(&all_places, &all_places, &place);
    }
    if (is_bound)
        *affinity = all_places;
}

// The library is found by name, since one that was loaded with RTLD_LOCAL is not in the global scope. A direct
// reference to dlopen() would make the linker warn about every static program.
static void *open_loaded_openmp(void) {
    char path[PATH_MAX];
    if (!dlsym || !is_openmp_binding_requested() || !dl_iterate_phdr(copy_openmp_path, path))
        return NULL;
    void *(*open_library)(const char *, int) = dlsym(RTLD_DEFAULT, "dlopen");
    return open_library ? open_library(path, RTLD_LAZY | RTLD_NOLOAD) : NULL;
}

bool tdsl_get_process_affinity(cpu_set_t *affinity) {
    cpu_set_t callers;
    if (sched_getaffinity(0, sizeof callers, &callers) || sched_getaffinity(getpid(), sizeof *affinity, affinity))
        return false;
    void *openmp = open_loaded_openmp();
    if (openmp) {
        expand_openmp_place(openmp, affinity);
        dlclose(openmp);
        sched_setaffinity(0, sizeof callers, &callers); // LLVM's runtime binds a thread at its first query
    }
    CPU_OR(affinity, affinity, &callers);
    return true;
}
