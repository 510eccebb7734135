#include "passes/lower/region.h"

#include "passes/loops/loops.h"

Inst *begin_region_loop(Builder *b, const Region *region, Inst *trip_count, Inst *condition) {
    Inst *one = emit_i64(b, 1), *last = emit_binary(b, OP_SUB, trip_count, one);
    Inst *loop =
        condition ? begin_conditional_loop(b, trip_count, condition) : begin_loop(b, emit_i64(b, 0), trip_count, one);
    if (!region->is_branch)
        bind_symbol(b, region->index, region->is_reversed ? emit_binary(b, OP_SUB, last, loop) : loop);
    return loop;
}

KernelLowering begin_loop_launch(const LoopCall *call, const LoweringHooks *hooks, KernelList kernels) {
    KernelLowering k = begin_launch(call->program, hooks, kernels);
    k.launch->name = k.launch->function->name = call->program->name;
    k.launch->flops = k.launch->bytes = program_constant(call->program, 0); // they may vary between iterations
    return k;
}

static Inst *get_condition_argument(KernelLowering *k, const LoopCall *call) {
    int parameter = call->loop->condition_parameter;
    return parameter == NO_CONDITION ? NULL : get_memory_argument(k, call->arguments.items[parameter]->memory);
}

void add_condition_arguments(KernelLowering *k, const LoopCall *call) {
    get_condition_argument(k, call);
    FOR_EACH (kernel, call->program->kernels)
        if (kernel_get_call(kernel))
            add_condition_arguments(k, kernel_get_call(kernel));
}

static void emit_optional_barrier(KernelLowering *k) {
    if (k->hooks->emit_barrier)
        k->hooks->emit_barrier(&k->builder);
}

// Every thread must have the value before any overwrites it.
static Inst *emit_uniform_load(KernelLowering *k, Type type, Inst *address) {
    Inst *value = emit_load(&k->builder, type, address, NULL);
    emit_optional_barrier(k);
    return value;
}

static void lower_kernels(KernelLowering *k, KernelList kernels) {
    FOR_EACH (kernel, kernels) {
        const LoopCall *call = kernel_get_call(kernel);
        if (call) {
            lower_kernels(k, get_hoisted_kernels(call->program));
            lower_loop_call(k, call);
            continue;
        }
        k->hooks->lower_task(k, kernel);
        emit_optional_barrier(k);
        FOR_EACH (pending, kernel->ops_after)
            if (pending.op.kind == HOST_READ_SIZE)
                bind_symbol(&k->builder, pending.op.symbol,
                            emit_uniform_load(k, TYPE_I64, get_memory_argument(k, pending.tensor->memory)));
    }
}

void lower_loop_call(KernelLowering *k, const LoopCall *call) {
    Builder *b = &k->builder;
    const Region *region = call->loop->region;
    Inst *trip_count = region->trip_count ? emit_kernel_size(k, region->trip_count) : emit_i64(b, SIZE_LIMIT);
    Inst *address = get_condition_argument(k, call);
    Inst *condition = address ? emit_variable(b, emit_uniform_load(k, TYPE_MASK, address)) : NULL;
    Inst *loop = begin_region_loop(b, region, trip_count, condition);
    lower_kernels(k, get_iterated_kernels(call->program));
    if (condition && !region->is_branch)
        emit_set(b, condition, emit_uniform_load(k, TYPE_MASK, address));
    end_loop(b, loop);
}
