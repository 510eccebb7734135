// The simulated driver's devices, contexts and modules.
#include "tests/cuda/simulator/counters.h"
#include "tests/cuda/simulator/driver.h"

#include <elf.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { DEVICES = 2, DEEPEST_STACK = 8, MOST_SHARED_BYTES = 99 << 10 }; // the least of any GPU since Ampere
enum { MAX_HOPPER_SHARED_BYTES = 227 << 10 };

SimulatorCounts simulator_counts;

static struct {
    pthread_mutex_t lock;
    int capability; // 0 until it is initialized
    unsigned long long last_id;
    CUcontext primaries[DEVICES];
} driver = {.lock = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP};

static _Thread_local struct {
    CUcontext contexts[DEEPEST_STACK];
    int top;
} stack;

int lock_driver(void) {
    return pthread_mutex_lock(&driver.lock);
}

void unlock_driver(const int *held) {
    (void)held;
    pthread_mutex_unlock(&driver.lock);
}

void abort_on_misuse(const char *description) {
    fprintf(stderr, "simulated driver: %s\n", description);
    abort();
}

void *allocate_zeros(size_t bytes) {
    void *memory = calloc(1, bytes);
    if (!memory)
        abort();
    return memory;
}

void *resize_memory(void *memory, size_t bytes) {
    void *resized = realloc(memory, bytes);
    if (!resized)
        abort();
    return resized;
}

long get_thread_id(void) {
    LOCKED;
    static _Thread_local long thread_id;
    if (!thread_id)
        thread_id = (long)++driver.last_id;
    return thread_id;
}

CUresult cuGetErrorString(CUresult error, const char **pStr) {
    *pStr = error == CUDA_ERROR_NO_DEVICE       ? "no CUDA-capable device is detected"
            : error == CUDA_ERROR_OUT_OF_MEMORY ? "out of memory"
            : error == CUDA_ERROR_LAUNCH_FAILED ? "unspecified launch failure"
                                                : "the simulated driver refuses";
    return CUDA_SUCCESS;
}

// ---- Devices

CUresult cuInit(unsigned Flags) {
    LOCKED;
    const char *chosen = getenv("TDSL_SIMULATED_GPU");
    driver.capability = chosen ? (int)strtol(chosen, NULL, 10) : 120;
    return Flags ? CUDA_ERROR_INVALID_VALUE : driver.capability ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE;
}

static CUresult check_device(CUdevice device) {
    return !driver.capability                ? CUDA_ERROR_NOT_INITIALIZED
           : device < 0 || device >= DEVICES ? CUDA_ERROR_INVALID_DEVICE
                                             : CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int *count) {
    *count = DEVICES;
    return check_device(0);
}

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
    *device = ordinal;
    return check_device(ordinal);
}

CUresult cuDeviceGetAttribute(int *pi, CUdevice_attribute attrib, CUdevice dev) {
    if (attrib == CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT) {
        const char *count = getenv("TDSL_SIMULATED_SM_COUNT");
        *pi = count ? (int)strtol(count, NULL, 10) : MULTIPROCESSOR_COUNT;
        return check_device(dev);
    }
    if (attrib != CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR &&
        attrib != CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)
        return CUDA_ERROR_NOT_SUPPORTED;
    *pi = attrib == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR ? driver.capability / 10 : driver.capability % 10;
    return check_device(dev);
}

// ---- Contexts

static void initialize_context(CUcontext context, CUdevice device, bool is_primary) {
    *context =
        (struct CUctx_st){device, ++driver.last_id, is_primary, .stream = {context, .end = &context->stream.first}};
}

static void destroy_context(CUcontext context) {
    finish_all(context);
    for (CUstream stream = &context->stream; stream; stream = stream->sibling)
        stream->is_destroyed = true;
    free_context_memory(context);
    context->is_destroyed = true;
}

// A primary context's handle stays valid when it is reset.
static void check_context_handle(CUcontext context) {
    if (context->is_destroyed && !context->is_primary)
        abort_on_misuse("a destroyed context is used");
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *pctx, CUdevice dev) {
    LOCKED;
    TRY(check_device(dev));
    if (!driver.primaries[dev])
        driver.primaries[dev] = allocate_zeros(sizeof **pctx);
    *pctx = driver.primaries[dev];
    if (!(*pctx)->id || (*pctx)->is_destroyed)
        initialize_context(*pctx, dev, true);
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxReset(CUdevice dev) {
    LOCKED;
    TRY(check_device(dev));
    if (driver.primaries[dev])
        destroy_context(driver.primaries[dev]);
    return CUDA_SUCCESS;
}

CUresult cuCtxCreate_v2(CUcontext *pctx, unsigned flags, CUdevice dev) {
    LOCKED;
    TRY(flags ? CUDA_ERROR_NOT_SUPPORTED : check_device(dev));
    *pctx = allocate_zeros(sizeof **pctx);
    initialize_context(*pctx, dev, false);
    return cuCtxPushCurrent(*pctx);
}

CUresult cuCtxDestroy(CUcontext ctx) {
    LOCKED;
    check_context_handle(ctx);
    destroy_context(ctx);
    return ctx == stack.contexts[stack.top] ? cuCtxPopCurrent(&ctx) : CUDA_SUCCESS;
}

CUresult current_context(CUcontext *context) {
    TRY(check_device(0));
    *context = stack.contexts[stack.top];
    return !*context                  ? CUDA_ERROR_INVALID_CONTEXT
           : (*context)->is_destroyed ? CUDA_ERROR_CONTEXT_IS_DESTROYED
                                      : (*context)->failure;
}

CUresult context_outside_capture(CUcontext *context) {
    TRY(current_context(context));
    return check_capture_mode();
}

CUresult cuCtxGetCurrent(CUcontext *pctx) {
    *pctx = stack.contexts[stack.top];
    return check_device(0);
}

CUresult cuCtxSetCurrent(CUcontext ctx) {
    stack.contexts[stack.top] = ctx;
    return check_device(0);
}

CUresult cuCtxPushCurrent(CUcontext ctx) {
    if (ctx)
        check_context_handle(ctx);
    if (!ctx || stack.top == DEEPEST_STACK - 1)
        return CUDA_ERROR_INVALID_VALUE;
    stack.contexts[++stack.top] = ctx;
    return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext *pctx) {
    if (stack.top == 0)
        return CUDA_ERROR_INVALID_CONTEXT;
    *pctx = stack.contexts[stack.top--];
    return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice *device) {
    LOCKED;
    CUcontext context;
    TRY(current_context(&context));
    *device = context->device;
    return CUDA_SUCCESS;
}

CUresult cuCtxGetId(CUcontext ctx, unsigned long long *ctxId) {
    LOCKED;
    if (ctx)
        check_context_handle(ctx);
    else if (!(ctx = stack.contexts[stack.top]))
        return CUDA_ERROR_INVALID_CONTEXT;
    *ctxId = ctx->id;
    return ctx->is_destroyed ? CUDA_ERROR_CONTEXT_IS_DESTROYED : CUDA_SUCCESS;
}

// ---- Modules

static long target_of(const char *ptx) {
    const char *target = strstr(ptx, ".target sm_");
    return target ? strtol(target + strlen(".target sm_"), NULL, 10) : 0;
}

// It can't run machine code, so the best that it says of any is that it is not supported.
static CUresult inspect_cubin(const char *image) {
    const Elf64_Ehdr *header = (const Elf64_Ehdr *)image;
    if ((uintptr_t)image % _Alignof(Elf64_Ehdr) || header->e_machine != EM_CUDA || header->e_type != ET_EXEC)
        return CUDA_ERROR_INVALID_IMAGE;
    // Where the flags have the architecture changed with CUDA 13.
    long capability = header->e_flags >> (header->e_ident[EI_ABIVERSION] >= 8 ? 8 : 0) & 0xFF;
    if (capability > driver.capability || capability / 10 != driver.capability / 10)
        return CUDA_ERROR_NO_BINARY_FOR_GPU;
    const Elf64_Shdr *sections = (const Elf64_Shdr *)(image + header->e_shoff);
    const char *names = image + sections[header->e_shstrndx].sh_offset;
    simulator_counts.cubin_capability = capability;
    simulator_counts.cubin_kernels = 0;
    for (int s = 0; s < header->e_shnum; s++)
        simulator_counts.cubin_kernels += strncmp(names + sections[s].sh_name, ".text.", strlen(".text.")) == 0;
    return CUDA_ERROR_NOT_SUPPORTED;
}

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
    LOCKED;
    CUcontext context;
    TRY(context_outside_capture(&context));
    if (memcmp(image, ELFMAG, SELFMAG) == 0)
        return inspect_cubin(image);
    bool is_sm_90a = strstr(image, ".target sm_90a"); // which no later GPU runs
    bool is_compatible = is_sm_90a ? driver.capability == 90 : target_of(image) <= driver.capability;
    Module *parsed = is_compatible ? ptx_parse(image) : NULL;
    if (!parsed)
        return CUDA_ERROR_INVALID_PTX;
    parsed->context = context;
    parsed->is_sm_90a = is_sm_90a;
    *module = (CUmodule)parsed;
    simulator_counts.loads++;
    simulator_counts.live_modules++;
    return CUDA_SUCCESS;
}

CUresult cuModuleUnload(CUmodule hmod) {
    LOCKED;
    TRY(check_capture_mode());
    finish_all(((Module *)hmod)->context);
    ptx_free((Module *)hmod);
    simulator_counts.live_modules--;
    return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction *hfunc, CUmodule hmod, const char *name) {
    Module *module = (Module *)hmod;
    for (Function *function = module->functions; function < module->functions + module->function_count; function++) {
        if (function->is_kernel && strcmp(function->name, name) == 0) {
            *hfunc = (CUfunction)function;
            return CUDA_SUCCESS;
        }
    }
    return CUDA_ERROR_NOT_FOUND;
}

CUresult cuModuleGetGlobal(CUdeviceptr *dptr, size_t *bytes, CUmodule hmod, const char *name) {
    Module *module = (Module *)hmod;
    for (Variable *variable = module->variables; variable < module->variables + module->variable_count; variable++) {
        if (strcmp(variable->name, name) == 0) {
            *dptr = (uintptr_t)variable->bytes;
            if (bytes)
                *bytes = variable->count;
            return CUDA_SUCCESS;
        }
    }
    return CUDA_ERROR_NOT_FOUND;
}

CUresult cuFuncSetAttribute(CUfunction hfunc, CUfunction_attribute attrib, int value) {
    int max_bytes = ((Function *)hfunc)->module->is_sm_90a ? MAX_HOPPER_SHARED_BYTES : MOST_SHARED_BYTES;
    if (attrib != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES || value < 0 || value > max_bytes)
        return CUDA_ERROR_INVALID_VALUE;
    ((Function *)hfunc)->most_shared_bytes = value;
    return CUDA_SUCCESS;
}

// ---- Launches

static CUresult parse_launch_attributes(const CUlaunchConfig *config, LaunchMode *mode) {
    for (unsigned i = 0; i < config->numAttrs; i++) {
        const CUlaunchAttribute *attribute = &config->attrs[i];
        if (attribute->id == CU_LAUNCH_ATTRIBUTE_COOPERATIVE)
            mode->is_cooperative = attribute->value.cooperative;
        else if (attribute->id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION && driver.capability >= 90)
            mode->is_dependent = attribute->value.programmaticStreamSerializationAllowed;
        else
            return CUDA_ERROR_NOT_SUPPORTED;
    }
    return CUDA_SUCCESS;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction f, void **kernelParams, void **extra) {
    LOCKED;
    Work work = {.kernel = (const Function *)f, config->gridDimX, config->blockDimX, .bytes = config->sharedMemBytes};
    CUstream stream = config->hStream;
    TRY(find_stream(&stream));
    TRY(parse_launch_attributes(config, &work.mode));
    if (work.kernel->module->context != stream->context)
        return CUDA_ERROR_INVALID_HANDLE;
    if (config->gridDimY != 1 || config->gridDimZ != 1 || config->blockDimY != 1 || config->blockDimZ != 1 || extra)
        return CUDA_ERROR_NOT_SUPPORTED;
    if (work.blocks < 1 || work.blocks > INT32_MAX || work.threads < 1 ||
        work.threads > (unsigned)work.kernel->most_threads || work.bytes > (unsigned)work.kernel->most_shared_bytes)
        return CUDA_ERROR_INVALID_VALUE;
    if (work.mode.is_cooperative &&
        work.blocks > MULTIPROCESSOR_COUNT * compute_resident_blocks((int)work.threads, work.bytes))
        return CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE;
    simulator_counts.launches++;
    simulator_counts.dependent_launches += work.mode.is_dependent;
    return enqueue(stream, work, kernelParams);
}

CUresult cuLaunchKernel(CUfunction f, unsigned gridDimX, unsigned gridDimY, unsigned gridDimZ, unsigned blockDimX,
                        unsigned blockDimY, unsigned blockDimZ, unsigned sharedMemBytes, CUstream hStream,
                        void **kernelParams, void **extra) {
    CUlaunchConfig config = {gridDimX,  gridDimY,  gridDimZ,       blockDimX,
                             blockDimY, blockDimZ, sharedMemBytes, .hStream = hStream};
    return cuLaunchKernelEx(&config, f, kernelParams, extra);
}
