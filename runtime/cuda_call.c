// A compiled function's work on a GPU: its workspace, its launches, and what it reads back.
#include "runtime/cuda.h"

#include <dlpack/dlpack.h>
#include <inttypes.h>

enum { MAX_TENSOR_MAPS = 2 }; // of a kernel

tdsl_status tdsl_cuda_check_device(tdsl_context *call, const char *name, const void *dl_tensor) {
    int tensor_device = ((const DLTensor *)dl_tensor)->device.device_id, current_device = 0;
    if (tdsl_cuda_ensure_context(call) && CUDA(call, cuCtxGetDevice, &current_device) &&
        tensor_device != current_device)
        tdsl_fail(call, TDSL_ERROR_ARGUMENT, "'%s' must be on the current CUDA device, %d, but is on device %d", name,
                  current_device, tensor_device);
    return call->status;
}

static CudaAddress reserve_workspace(tdsl_context *call, const tdsl_cuda_binding *binding, int64_t bytes) {
    if (bytes == 0)
        return 0;
    if (call->workspace_is_callers)
        return (uintptr_t)tdsl_reserve(call, bytes, 0);
    CudaResources *resources = binding->resources;
    if ((!resources->workspace || resources->workspace->bytes < (size_t)bytes) &&
        !(tdsl_cuda_require_no_capture(call, binding->is_capturing,
                                       "allocate: make the same call once before capturing") &&
          tdsl_cuda_grow_workspace(call, resources, bytes)))
        return 0;
    resources->workspace->is_captured |= binding->is_capturing;
    return resources->workspace->memory.address;
}

const tdsl_cuda_addresses *tdsl_cuda_prepare_call(tdsl_context *call, const tdsl_cuda_module *module,
                                                  const void *constants, int64_t workspace_bytes) {
    tdsl_cuda_binding *binding = tdsl_cuda_bind(call);
    if (!binding)
        return NULL;
    const CudaAllocation *state = &binding->resources->state;
    binding->module = tdsl_cuda_find_module(state->context_id, module->hash);
    if (!binding->module && tdsl_cuda_require_no_capture(call, binding->is_capturing,
                                                         "load its kernels: make the same call once before capturing"))
        binding->module = tdsl_cuda_load_module(call, state->context_id, module, constants);
    if (!binding->module)
        return NULL;
    binding->addresses =
        (tdsl_cuda_addresses){reserve_workspace(call, binding, workspace_bytes), binding->module->constants.address,
                              state->address, tdsl_cuda_get_random_address(binding)};
    return call->status ? NULL : &binding->addresses;
}

void tdsl_cuda_launch(tdsl_context *call, int64_t kernel, const int64_t *arguments, int64_t block_count) {
    if (call->status || block_count == 0)
        return;
    if (block_count > INT32_MAX) {
        tdsl_fail(call, TDSL_ERROR_SIZE, "the sizes are so large that a kernel needs %" PRId64 " blocks", block_count);
        return;
    }
    const struct LoadedKernel *loaded = &call->cuda->module->kernels[kernel];
    void *parameters[loaded->parameter_count + loaded->tensor_map_count];
    for (int i = 0; i < loaded->parameter_count; i++)
        parameters[i] = (void *)&arguments[1 + i];
    CudaTensorMap maps[MAX_TENSOR_MAPS];
    const tdsl_cuda_tensor_map *descriptions = (const tdsl_cuda_tensor_map *)&arguments[1 + loaded->parameter_count];
    for (int i = 0; i < loaded->tensor_map_count; i++) {
        if (!tdsl_cuda_encode_tensor_map(call, &descriptions[i], arguments[1 + descriptions[i].parameter], &maps[i]))
            return;
        parameters[loaded->parameter_count + i] = &maps[i];
    }
    if (loaded->tensor_map_count && block_count > call->cuda->module->sm_count)
        block_count = call->cuda->module->sm_count;
    int64_t shared_bytes = loaded->tensor_map_count ? TDSL_CUDA_TMA_SHARED_BYTES : arguments[0];
    static const CudaLaunchAttribute DEPENDENT_LAUNCH = {CUDA_PROGRAMMATIC_STREAM_SERIALIZATION, {1}};
    bool is_dependent = call->cuda->follows_kernel && call->cuda->module->allows_dependent_launch;
    CudaLaunchConfig config = {{block_count, 1, 1}, {loaded->threads, 1, 1}, shared_bytes,
                               call->stream,        &DEPENDENT_LAUNCH,       is_dependent};
    call->cuda->follows_kernel =
        CUDA(call, cuLaunchKernelEx, (const struct CUlaunchConfig_st *)&config, loaded->function, parameters, NULL);
}

const void *tdsl_cuda_fetch(tdsl_context *call, uint64_t address, int64_t bytes) {
    tdsl_cuda_binding *binding = call->cuda;
    if (call->status || !tdsl_cuda_require_no_capture(call, binding->is_capturing, "wait for the device"))
        return NULL;
    if (binding->fetched_bytes <= (size_t)bytes) {
        tdsl_release(&call->allocator, binding->fetched, binding->fetched_bytes);
        binding->fetched = tdsl_allocate_for(call, bytes + 1, "a copy from the device");
        binding->fetched_bytes = binding->fetched ? bytes + 1 : 0;
    }
    binding->follows_kernel = false;
    if (bytes > 0)
        (void)CUDA_RELAXED(call, cuMemcpyAsync, (uintptr_t)binding->fetched, address, bytes, call->stream);
    return tdsl_cuda_wait(call, binding, call->stream) ? binding->fetched : NULL;
}
