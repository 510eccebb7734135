// A kernel's function on a CPU. An axis is divided evenly into tiles, and a chunk is a range of consecutive tiles.
#include "passes/cpu/lower/lower.h"
#include "passes/loops/loops.h"
#include "passes/lower/region.h"

Size bind_size(KernelLowering *k, Size size, int64_t min, int64_t max) {
    return bind_new_symbol(k, emit_kernel_size(k, size), (Interval){min, max});
}

static Size bind_bounded_size(KernelLowering *k, Size size, int64_t max_value) {
    return bind_size(k, size, MAX(size_interval(size).min, 0), MIN(size_interval(size).max, max_value));
}

// The first item of partition `index`, when `item_count` items are divided evenly into `partition_count`.
static Size get_partition_start(Size index, Size partition_count, Size item_count) {
    return size_div(size_mul(index, item_count), partition_count);
}

static void enter_tile(KernelLowering *k, int a, Size tile) {
    const TileAxis *axis = &k->kernel->axes[a];
    Size unit = program_constant(k->program, axis->tile_multiple), unit_count = size_ceil_div(axis->extent, unit);
    Size first = get_partition_start(tile, axis->tile_count, unit_count);
    Size count = size_sub(get_partition_start(size_plus(tile, 1), axis->tile_count, unit_count), first);
    int64_t multiple = axis->tile_multiple, max_length = size_interval(axis->max_tile_size).max;
    k->starts[a] = size_times(bind_bounded_size(k, first, size_interval(unit_count).max), multiple);
    if (size_is_divisible(axis->extent, unit)) {
        k->lengths[a] = size_times(bind_bounded_size(k, count, max_length / multiple), multiple);
    } else if (size_is_constant(axis->extent)) { // so that nests know their remainders: only the last tile has any
        Size is_last = bind_bounded_size(k, size_div(size_add(first, count), unit_count), 1);
        Size full_length = size_times(bind_bounded_size(k, size_sub(count, is_last), max_length / multiple), multiple);
        k->lengths[a] = size_add(full_length, size_times(is_last, axis->extent->constant % multiple));
    } else {
        Size remaining = size_max(size_sub(axis->extent, k->starts[a]), program_constant(k->program, 0));
        k->lengths[a] = bind_bounded_size(k, size_min(size_times(count, multiple), remaining), max_length);
    }
}

static Inst *begin_tile_loop(KernelLowering *k, const LoopNode *node) {
    const TileAxis *axis = &k->kernel->axes[node->axis];
    if (axis->chunk_count == axis->tile_count) {
        enter_tile(k, node->axis, axis->chunk);
        return NULL;
    }
    Inst *first = emit_kernel_size(k, get_partition_start(axis->chunk, axis->chunk_count, axis->tile_count));
    Inst *end =
        emit_kernel_size(k, get_partition_start(size_plus(axis->chunk, 1), axis->chunk_count, axis->tile_count));
    Inst *loop = begin_loop(&k->builder, first, end, emit_i64(&k->builder, 1));
    enter_tile(k, node->axis, bind_new_symbol(k, loop, (Interval){0, size_interval(axis->tile_count).max - 1}));
    return loop;
}

static void find_chunks(KernelLowering *k, Inst *task_value) {
    Size task = bind_new_symbol(k, task_value, (Interval){0, SIZE_LIMIT});
    for (int a = k->kernel->axis_count - 1; a >= 0; a--) {
        const TileAxis *axis = &k->kernel->axes[a];
        if (size_is_constant(axis->chunk))
            continue;
        bind_symbol(&k->builder, axis->chunk, emit_kernel_size(k, a == 0 ? task : size_mod(task, axis->chunk_count)));
        if (a > 0)
            task = bind_bounded_size(k, size_div(task, axis->chunk_count), SIZE_LIMIT);
    }
}

// Whether the launch's operands exceed L3, so that its stores would be evicted before they are read. NULL for never.
static Inst *emit_exceeds_cache(KernelLowering *k) {
    const Target *target = k->program->target;
    Size limit = program_constant(k->program, target->l3_bytes);
    if (target->is_fallback || target->lacks_cache_hints || size_less(k->launch->bytes, limit))
        return NULL;
    return emit_binary(&k->builder, OP_LE, emit_kernel_size(k, limit), emit_kernel_size(k, k->launch->bytes));
}

static void lower_task(KernelLowering *k, const Kernel *kernel) {
    enter_kernel(k, kernel);
    find_chunks(k, k->builder.function->parameters.items[1]);
    lower_loop_tree(k, k->kernel->root);
}

static const LoweringHooks hooks = {begin_tile_loop, lower_cpu_nest, lower_load, NULL, lower_task};

// Declares the function's parameters, and its arguments for `kernels`, which have the same tasks.
static void begin_function(KernelLowering *k, KernelList kernels) {
    k->arguments = emit_parameter(&k->builder, TYPE_POINTER);
    emit_parameter(&k->builder, TYPE_I64); // the task
    k->scratch = emit_parameter(&k->builder, TYPE_POINTER);
    FOR_EACH (kernel, kernels) {
        enter_kernel(k, kernel);
        Size bytes = k->kernel->scratch_bytes;
        k->launch->scratch_bytes = kernel == kernels.items[0] ? bytes : size_max(k->launch->scratch_bytes, bytes);
    }
    k->launch->task_count = count_tasks(k->program, k->kernel);
}

Launch *lower_cpu_launch(Program *program, KernelList kernels) {
    KernelLowering k = begin_launch(program, &hooks, kernels);
    Builder *b = &k.builder;
    begin_function(&k, kernels);
    k.exceeds_cache = emit_exceeds_cache(&k);
    lower_task(&k, kernels.items[0]);
    if (k.has_nontemporal_stores) {
        Inst *branch = begin_if(b, k.exceeds_cache);
        emit_fence(b);
        end_if(b, branch);
    }
    emit_return(b, NULL);
    return k.launch;
}

Launch *lower_cpu_loop_launch(const LoopCall *call) {
    KernelList kernels = list_loop_kernels(call->program);
    KernelLowering k = begin_loop_launch(call, &hooks, kernels);
    begin_function(&k, kernels);
    add_condition_arguments(&k, call);
    lower_loop_call(&k, call);
    emit_return(&k.builder, NULL);
    k.launch->function = promote_to_registers(k.builder.compiler, k.launch->function);
    return k.launch;
}
