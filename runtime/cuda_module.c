// Loading a file's kernels and constants, once for each CUDA context.
#include "runtime/cuda.h"

#include <pthread.h>
#include <stdlib.h>

// Only loading takes the lock: the list grows at its head, and nothing leaves it until the runtime is unloaded.
static struct {
    pthread_mutex_t lock;
    LoadedModule *_Atomic first;
} modules = {.lock = PTHREAD_MUTEX_INITIALIZER};

const LoadedModule *tdsl_cuda_find_module(CudaId context_id, uint64_t hash) {
    const LoadedModule *loaded = atomic_load_explicit(&modules.first, memory_order_acquire);
    while (loaded && (loaded->hash != hash || loaded->constants.context_id != context_id))
        loaded = loaded->next;
    return loaded;
}

// Machine code runs on later GPUs of the same major version, and PTX on all later ones.
static bool runs_on(const tdsl_cuda_image *image, int major, int minor) {
    return image->capability <= 10 * major + minor && (image->is_ptx || image->capability / 10 == major);
}

static CudaResult find_kernels(const tdsl_cuda_module *module, bool has_tma, LoadedModule *loaded) {
    const tdsl_cuda_kernel *kernels =
        (const tdsl_cuda_kernel *)((const tdsl_cuda_image *)(module + 1) + module->image_count);
    CudaResult result = 0;
    for (int k = 0; k < module->kernel_count && !result; k++) {
        struct LoadedKernel *kernel = &loaded->kernels[k];
        kernel->parameter_count = (int)kernels[k].parameter_count;
        kernel->tensor_map_count = has_tma ? (int)kernels[k].tensor_map_count : 0;
        kernel->threads = kernel->tensor_map_count ? TDSL_CUDA_TMA_THREADS : (int)kernels[k].threads;
        const char *name = (const char *)module + kernels[k].name_offset;
        result = CALL_RELAXED(cuModuleGetFunction, &kernel->function, loaded->handle, name);
        if (!result)
            result = CALL_RELAXED(cuFuncSetAttribute, kernel->function, CUDA_MOST_DYNAMIC_SHARED_BYTES,
                                  kernel->tensor_map_count ? TDSL_CUDA_TMA_SHARED_BYTES : TDSL_CUDA_SHARED_BYTES);
    }
    return result;
}

// With lazy loading, the driver may reject an image only when a kernel is looked up.
static CudaResult load_image(const tdsl_cuda_module *module, const tdsl_cuda_image *image, LoadedModule *loaded) {
    CudaResult result = CALL_RELAXED(cuModuleLoadData, &loaded->handle, (const char *)module + image->offset);
    if (result)
        return result;
    loaded->allows_dependent_launch = image->capability >= TDSL_CUDA_DEPENDENT_LAUNCH_CAPABILITY;
    result = find_kernels(module, image->has_tma, loaded);
    if (result)
        CALL_RELAXED(cuModuleUnload, loaded->handle);
    return result;
}

static bool load_first_usable_image(tdsl_context *call, const tdsl_cuda_module *module, LoadedModule *loaded) {
    int device = 0, major = 0, minor = 0;
    if (!CUDA(call, cuCtxGetDevice, &device) ||
        !CUDA(call, cuDeviceGetAttribute, &major, CUDA_CAPABILITY_MAJOR, device) ||
        !CUDA(call, cuDeviceGetAttribute, &minor, CUDA_CAPABILITY_MINOR, device) ||
        !CUDA(call, cuDeviceGetAttribute, &loaded->sm_count, CUDA_MULTIPROCESSOR_COUNT, device))
        return false;
    const tdsl_cuda_image *images = (const tdsl_cuda_image *)(module + 1);
    CudaResult result = 0;
    for (int i = 0; i < module->image_count; i++)
        if (runs_on(&images[i], major, minor) && !(result = load_image(module, &images[i], loaded)))
            return true;
    if (tdsl_cuda_check_result(call, "cuModuleLoadData", result))
        tdsl_fail(call, TDSL_ERROR_DEVICE, "this was not compiled for sm_%d%d, which the GPU is: see --gpu-arch", major,
                  minor);
    return false;
}

// It waits, since any stream may be the next to read them. A module with no constants still allocates a byte, for
// tdsl_cuda_push_context().
static bool upload_constants(tdsl_context *call, const void *constants, size_t bytes, LoadedModule *loaded) {
    return tdsl_cuda_allocate(call, TDSL_CUDA, bytes ? bytes : 1, &loaded->constants) &&
           (!bytes ||
            (CUDA_RELAXED(call, cuMemcpyAsync, loaded->constants.address, (uintptr_t)constants, bytes, call->stream) &&
             CUDA_RELAXED(call, cuStreamSynchronize, call->stream)));
}

static LoadedModule *load_module(tdsl_context *call, const tdsl_cuda_module *module, const void *constants) {
    LoadedModule *loaded = calloc(1, sizeof *loaded + module->kernel_count * sizeof *loaded->kernels);
    if (!loaded) {
        tdsl_fail(call, TDSL_ERROR_MEMORY, "out of memory for a list of kernels");
        return NULL;
    }
    loaded->next = modules.first;
    loaded->hash = module->hash;
    if (!upload_constants(call, constants, module->constant_bytes, loaded) ||
        !load_first_usable_image(call, module, loaded)) {
        tdsl_cuda_free(&loaded->constants);
        free(loaded);
        return NULL;
    }
    atomic_store_explicit(&modules.first, loaded, memory_order_release);
    return loaded;
}

const LoadedModule *tdsl_cuda_load_module(tdsl_context *call, CudaId context_id, const tdsl_cuda_module *module,
                                          const void *constants) {
    pthread_mutex_lock(&modules.lock);
    const LoadedModule *loaded = tdsl_cuda_find_module(context_id, module->hash);
    if (!loaded)
        loaded = load_module(call, module, constants);
    pthread_mutex_unlock(&modules.lock);
    return loaded;
}

// A graph can be replayed after dlclose(), so while one exists the module stays until its CUDA context is destroyed.
static void unload_module(LoadedModule *loaded) {
    if (tdsl_cuda_push_context(&loaded->constants)) {
        bool has_graphs = tdsl_cuda_drain_context(loaded->constants.context_id);
        if (!has_graphs) {
            CALL_RELAXED(cuModuleUnload, loaded->handle);
            tdsl_cuda_free(&loaded->constants);
        }
        tdsl_cuda_pop_context();
    }
    free(loaded);
}

// This runs at dlclose(), and at exit(), where the driver has shut down first and no context can be pushed.
__attribute__((destructor(101))) static void on_unload(void) {
    for (LoadedModule *loaded = atomic_exchange(&modules.first, NULL), *next; loaded; loaded = next) {
        next = loaded->next;
        unload_module(loaded);
    }
    tdsl_cuda_collect_resources();
}
