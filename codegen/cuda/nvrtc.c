// NVRTC is loaded only when it is needed: it is large, and the compiler works without it.
#include "codegen/cuda/nvrtc.h"

#include "support/text.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

enum {
    MIN_CAPABILITY = 80,            // prelude.cuh needs sm_80
    MAX_CAPABILITY = 999,           // three digits
    NVRTC_ERROR_INVALID_OPTION = 5, // from nvrtc.h
};

// ---- Architectures

static GpuArchitecture parse_architecture(Compiler *c, const char *name) {
    bool is_virtual = strncmp(name, "compute_", strlen("compute_")) == 0;
    const char *digits = name + (is_virtual                            ? strlen("compute_")
                                 : strncmp(name, "sm_", strlen("sm_")) ? 0
                                                                       : strlen("sm_"));
    bool is_specific = strcmp(digits, "90a") == 0;
    long capability = digits[strspn(digits, "0123456789")] && !is_specific ? 0 : strtol(digits, NULL, 10);
    if (capability < MIN_CAPABILITY || capability > MAX_CAPABILITY)
        fail(c, "'%s' is not a GPU architecture such as sm_90 or compute_90, from sm_%d on", name, MIN_CAPABILITY);
    return (GpuArchitecture){(int)capability, is_virtual, is_specific};
}

static int compare_architectures(const void *left, const void *right) {
    const GpuArchitecture *a = left, *b = right;
    if (a->capability != b->capability)
        return a->capability - b->capability;
    return a->is_specific != b->is_specific ? a->is_specific - b->is_specific : a->is_virtual - b->is_virtual;
}

GpuArchitectureList gpu_architectures_parse(Compiler *c, const char *list) {
    GpuArchitectureList all = {0}, distinct = {0};
    for (char *rest = (char *)format(c, "%s", list ? list : "sm_80,sm_90a"); rest;)
        APPEND(c, all, parse_architecture(c, strsep(&rest, ",")));
    qsort(all.items, all.count, sizeof *all.items, compare_architectures);
    FOR_EACH (architecture, all)
        if (!distinct.count || compare_architectures(&LAST(distinct), &architecture))
            APPEND(c, distinct, architecture);
    return distinct;
}

// ---- Compiling

typedef struct Nvrtc {
    int (*create)(void **program, const char *source, const char *name, int header_count, const char *const *headers,
                  const char *const *names);
    int (*compile)(void *program, int option_count, const char *const *options);
    int (*destroy)(void **program);
    const char *(*get_error_string)(int result);
    void *library;
    bool has_cache; // NVRTC 12.9 and later would initialize the driver to use its cache, unless given --no-cache
} Nvrtc;

typedef struct NvrtcJob {
    const Nvrtc *nvrtc;
    const char *source, *architecture;
    pthread_t thread;
    bool has_thread;
    void *program;
    int result;
} NvrtcJob;

static void *load_symbol(Compiler *c, void *library, const char *name) {
    void *address = dlsym(library, name);
    if (!address)
        fail(c, "cannot use NVRTC: %s", dlerror());
    return address;
}

static const Nvrtc *load_nvrtc(Compiler *c) {
    const char *override = getenv("TDSL_NVRTC"), *path = override && *override ? override : TDSL_NVRTC_PATH;
    void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    if (!library)
        fail(c,
             "this needs NVRTC, from the CUDA Toolkit: install that and build tdslc again, or set TDSL_NVRTC to its "
             "libnvrtc.so. Only a .cu file can be written without it (%s)",
             dlerror());
    Nvrtc nvrtc = {load_symbol(c, library, "nvrtcCreateProgram"),
                   load_symbol(c, library, "nvrtcCompileProgram"),
                   load_symbol(c, library, "nvrtcDestroyProgram"),
                   load_symbol(c, library, "nvrtcGetErrorString"),
                   library,
                   false};
    int (*version)(int *, int *) = load_symbol(c, library, "nvrtcVersion"), major = 0, minor = 0;
    nvrtc.has_cache = version(&major, &minor) == 0 && 100 * major + minor >= 1209;
    return CLONE(c, nvrtc);
}

// --fmad=false: contract_multiply_adds() has chosen the FMAs, so that a value rounds the same in every kernel.
// --split-compile optimizes and assembles kernels in parallel. Its thread count is fixed, since one thread gives other
// code.
static void *run_job(void *argument) {
    NvrtcJob *job = argument;
    const char *const options[] = {job->architecture, "--fmad=false",       "--disable-warnings",
                                   "--minimal",       "--split-compile=16", "--no-cache"};
    job->result = job->nvrtc->create(&job->program, job->source, "kernels.cu", 0, NULL, NULL);
    if (!job->result)
        job->result = job->nvrtc->compile(job->program, COUNT_OF(options) - !job->nvrtc->has_cache, options);
    return NULL;
}

static void destroy_job(void *argument) {
    NvrtcJob *job = argument;
    if (job->program)
        job->nvrtc->destroy(&job->program);
}

// Calls nvrtcGet<output_name>, such as nvrtcGetPTX. If `is_text`, the length excludes the terminating zero.
static Bytes get_job_output(Compiler *c, const NvrtcJob *job, const char *output_name, bool is_text) {
    int (*get_size)(void *, size_t *) = load_symbol(c, job->nvrtc->library, format(c, "nvrtcGet%sSize", output_name));
    int (*get)(void *, char *) = load_symbol(c, job->nvrtc->library, format(c, "nvrtcGet%s", output_name));
    size_t size = 0;
    char *bytes = get_size(job->program, &size) ? NULL : allocate(c, size + 1, 1);
    if (!bytes || (size && get(job->program, bytes)))
        fail_bug(c, "nvrtcGet%s failed", output_name);
    return (Bytes){bytes, is_text ? strlen(bytes) : size};
}

static GpuCode get_job_code(Compiler *c, const NvrtcJob *job) {
    if (job->result == NVRTC_ERROR_INVALID_OPTION)
        fail(c, "NVRTC refuses %s, or is older than 12.4: %s", job->architecture,
             (const char *)get_job_output(c, job, "ProgramLog", true).start);
    if (job->result)
        fail_bug(c, "%s\n%s", job->nvrtc->get_error_string(job->result),
                 job->program ? (const char *)get_job_output(c, job, "ProgramLog", true).start : "");
    return (GpuCode){get_job_output(c, job, "PTX", true), get_job_output(c, job, "CUBIN", false)};
}

GpuCode *nvrtc_compile(Compiler *c, const char *source, GpuArchitectureList architectures) {
    compiler_begin_pass(c, "nvrtc");
    const Nvrtc *nvrtc = load_nvrtc(c);
    NvrtcJob *jobs = NEW_ARRAY(c, NvrtcJob, architectures.count), *end = jobs + architectures.count;
    for (int i = 0; i < architectures.count; i++) {
        GpuArchitecture architecture = architectures.items[i];
        jobs[i] = (NvrtcJob){nvrtc, source,
                             .architecture =
                                 format(c, "--gpu-architecture=%s_%d%s", architecture.is_virtual ? "compute" : "sm",
                                        architecture.capability, architecture.is_specific ? "a" : "")};
        compiler_defer(c, destroy_job, &jobs[i]);
    }
    for (NvrtcJob *job = jobs + 1; job < end; job++)
        job->has_thread = pthread_create(&job->thread, NULL, run_job, job) == 0;
    for (NvrtcJob *job = jobs; job < end; job++) {
        if (job->has_thread)
            pthread_join(job->thread, NULL);
        else
            run_job(job);
    }
    GpuCode *codes = NEW_ARRAY(c, GpuCode, architectures.count);
    for (int i = 0; i < architectures.count; i++)
        codes[i] = get_job_code(c, &jobs[i]);
    return codes;
}
