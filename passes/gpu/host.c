// The GPU's host hooks: they load the module, allocate device memory and copy results back to the host.
#include "passes/host/host.h"
#include "passes/gpu/schedule.h"

// Builds `addresses (call, workspace_bytes)`. All of a file's functions call it, so that the module is embedded once.
static Function *build_prepare_function(const Signature *signature, const DeviceModule *module) {
    Host host = host_new(signature, format(signature->graph->compiler, "%s.prepare", module->prefix), TYPE_POINTER);
    Builder *b = &host.b;
    Inst *call = emit_parameter(b, TYPE_POINTER), *bytes = emit_parameter(b, TYPE_I64);
    Inst *code = emit_data(b, module->bytes.start, (int64_t)module->bytes.length);
    Inst *constants = emit_data(b, module->constants.start, (int64_t)module->constants.length);
    emit_return(b, CALL_RUNTIME(&host, tdsl_cuda_prepare_call, TYPE_POINTER, call, code, constants, bytes));
    return b->function;
}

static void check_alignment(Host *host) {
    Builder *b = &host->b;
    for (int i = 0; i < host->signature->slots.count; i++) {
        const AbiSlot *slot = &host->signature->slots.items[i];
        if (!slot_is_tensor(slot))
            continue;
        Inst *misalignment =
            emit_binary(b, OP_AND, load_slot(host, TYPE_I64, host->frame, i), emit_i64(b, TDSL_CUDA_ALIGNMENT - 1));
        Inst *fails = emit_binary(b, OP_MIN, misalignment, emit_size(b, slot_bytes(host->signature, slot)));
        Message message = {.text =
                               format(b->compiler, "'%s' is not aligned to %d bytes", slot->name, TDSL_CUDA_ALIGNMENT)};
        host_fail_if(host, emit_cast(b, fails, DTYPE_BOOL), TDSL_ERROR_BUFFER, message);
    }
}

static PlanAddresses emit_prepare(Host *host, const LaunchPlan *plan, Inst *workspace_bytes, Inst *scratch_bytes) {
    (void)scratch_bytes;
    Builder *b = &host->b;
    DeviceModule *module = plan->module;
    if (!module->prepare_function)
        module->prepare_function = build_prepare_function(host->signature, module);
    check_alignment(host);
    Inst *addresses = emit_call(b, module->prepare_function, 2, (Inst *[]){host->call, workspace_bytes});
    host_return_if(host, host_is_null(host, addresses));
    if (plan->uses_rng) {
        Inst *top_level = host_emit_top_level_random_state(host);
        CALL_RUNTIME(host, tdsl_cuda_advance_rng, TYPE_VOID, host->call, emit_i64(b, module->kernels.count), top_level);
    }
    PlanAddresses result;
    result.workspace = load_slot(host, TYPE_POINTER, addresses, offsetof(tdsl_cuda_addresses, workspace) / 8);
    result.constants = load_slot(host, TYPE_POINTER, addresses, offsetof(tdsl_cuda_addresses, constants) / 8);
    result.fault = load_slot(host, TYPE_POINTER, addresses, offsetof(tdsl_cuda_addresses, fault) / 8);
    result.random_state = load_slot(host, TYPE_POINTER, addresses, offsetof(tdsl_cuda_addresses, random) / 8);
    return result;
}

static Inst *emit_fetch(Host *host, Inst *address, Size bytes) {
    Inst *byte_count = emit_size(&host->b, bytes),
         *copy = CALL_RUNTIME(host, tdsl_cuda_fetch, TYPE_POINTER, host->call, address, byte_count);
    host_return_if(host, host_is_null(host, copy));
    return copy;
}

// The runtime identifies a kernel by its index in the module.
static Inst *emit_kernel(Host *host, const LaunchPlan *plan, const Launch *launch) {
    return emit_i64(&host->b, device_kernel(plan->module, launch)->index);
}

static Inst *emit_constant_address(Host *host, const LaunchPlan *plan, const PlanAddresses *addresses, Memory memory) {
    return emit_address(&host->b, addresses->constants,
                        emit_i64(&host->b, device_constant_offset(plan->module, memory)), 1);
}

const HostHooks gpu_host_hooks = {
    TDSL_CUDA,   "tdsl_cuda_launch", "tdsl_cuda_check_device", DTYPE_I64,
    emit_kernel, emit_prepare,       emit_constant_address,    emit_fetch,
};
