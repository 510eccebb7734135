// Kernel launches. A launch that uses shared memory takes its byte count as the first argument.
//
// Up to MAX_INLINE_LAUNCHES launches are emitted inline. More become rows of a table, so that code size grows only with
// the number of distinct argument values. Each row is a count followed by that many indices into an array of those
// values: the kernel, the task count, and the arguments.
#include "passes/host/host.h"

#include <time.h>

enum { MAX_INLINE_LAUNCHES = 4, MAX_INLINE_LOOP_LAUNCHES = 32, FIRST_ARGUMENT = 2 }; // the limits are empirical

static void emit_timestamp(Host *host, Inst *timestamps, Inst *launch, int is_end) {
    if (!timestamps)
        return;
    Builder *b = &host->b;
    Inst *pair = emit_address(b, timestamps, launch, 2 * sizeof(struct timespec));
    Inst *time = emit_address(b, pair, emit_i64(b, is_end), sizeof(struct timespec));
    CALL_RUNTIME(host, clock_gettime, TYPE_I32, emit_int(b, TYPE_I32, CLOCK_MONOTONIC), time);
}

static void emit_launch_call(Host *host, const HostHooks *hooks, Inst *kernel, Inst *arguments, Inst *task_count) {
    emit_call_c(&host->b, hooks->launch_function, TYPE_VOID, 4, (Inst *[]){host->call, kernel, arguments, task_count});
}

// `void (call, values, rows, row_count, timestamps?)`
static Function *build_table_runner(const Host *caller, const HostHooks *hooks, int max_argument_count, bool is_timed) {
    const char *name =
        format(caller->b.compiler, "%s.launch%d", caller->b.function->name, caller->b.function->inst_count);
    Host host = host_new_helper(caller->signature, name, TYPE_VOID);
    Builder *b = &host.b;
    Inst *values = host.frame, *rows = emit_parameter(b, TYPE_POINTER), *row_count = emit_parameter(b, TYPE_I64);
    Inst *timestamps = is_timed ? emit_parameter(b, TYPE_POINTER) : NULL, *zero = emit_i64(b, 0), *one = emit_i64(b, 1);
    Inst *slots = emit_stack(b, (FIRST_ARGUMENT + max_argument_count) * (int64_t)sizeof(int64_t));
    Inst *next_row = emit_variable(b, zero);

    Inst *launch = begin_loop(b, zero, row_count, one);
    Inst *row = emit_get(b, next_row), *count = load_table_entry(&host, rows, row, 0);
    Inst *i = begin_loop(b, zero, count, one);
    Inst *value_index = load_table_entry(&host, rows, emit_binary(b, OP_ADD, row, i), 1);
    emit_store(b, emit_slot_address(&host, slots, i),
               emit_load(b, TYPE_I64, emit_slot_address(&host, values, value_index), NULL), NULL);
    end_loop(b, i);
    emit_timestamp(&host, timestamps, launch, 0);
    Inst *kernel = load_slot(&host, (Type){hooks->kernel_dtype, 1}, slots, 0),
         *task_count = load_slot(&host, TYPE_I64, slots, 1);
    emit_launch_call(&host, hooks, kernel, emit_slot_address(&host, slots, emit_i64(b, FIRST_ARGUMENT)), task_count);
    emit_timestamp(&host, timestamps, launch, 1);
    emit_set(b, next_row, emit_binary(b, OP_ADD, row, emit_binary(b, OP_ADD, count, one)));
    end_loop(b, launch);
    return b->function;
}

Launcher launcher_new(Host *host, const LaunchPlan *plan, HostOpList ops, bool is_timed) {
    Launcher launcher = {.host = host, .plan = plan, .is_in_loop = ops.items != plan->ops.items};
    int count = 0, max_argument_count = 0;
    FOR_EACH (op, ops) {
        if (op.kind != HOST_LAUNCH)
            continue;
        count++;
        max_argument_count =
            MAX(max_argument_count, op.launch->memories.count + op.launch->sizes.count +
                                        op.launch->runtime_arguments.count + !!op.launch->shared_bytes);
    }
    int max_inline_count = launcher.is_in_loop ? MAX_INLINE_LOOP_LAUNCHES : MAX_INLINE_LAUNCHES;
    if ((count > max_inline_count && is_enabled(host->b.compiler, "launch-tables")) || is_timed) {
        launcher.table_runner = build_table_runner(host, plan->backend->host, max_argument_count, is_timed);
        launcher.values = emit_stack(&host->b, 0);
    }
    if (is_timed)
        launcher.timestamps = load_slot(host, TYPE_POINTER, host->frame, host->signature->slots.count);
    return launcher;
}

static Inst *get_kernel_handle(Launcher *launcher, const Launch *launch) {
    Function *kernel = launch->function;
    if (!MAP_GET(&launcher->kernels, kernel))
        MAP_PUT(launcher->host->b.compiler, &launcher->kernels, kernel,
                launcher->plan->backend->host->emit_kernel(launcher->host, launcher->plan, launch));
    return MAP_GET(&launcher->kernels, kernel);
}

static void add_table_entry(Launcher *launcher, Inst *value) {
    Compiler *c = launcher->host->b.compiler;
    int32_t *value_index = MAP_GET(&launcher->value_indices, value);
    if (!value_index) {
        value_index = NEW(c, int32_t);
        *value_index = (int32_t)launcher->value_indices.count;
        MAP_PUT(c, &launcher->value_indices, value, value_index);
        launcher->values->byte_count += sizeof(int64_t);
        store_slot(launcher->host, launcher->values, *value_index, value);
    }
    APPEND(c, launcher->rows, *value_index);
}

// Stores each argument in the block that computes it, so that a loop stores only those that it changes.
static Inst *emit_argument_array(Host *host, InstList arguments) {
    Builder *b = &host->b;
    Block *current = b->block;
    b->block = &b->function->body;
    Inst *array = emit_stack(b, MAX(arguments.count, 1) * (int64_t)sizeof(int64_t));
    for (int i = 0; i < arguments.count; i++) {
        b->block = arguments.items[i]->block;
        store_slot(host, array, i, arguments.items[i]);
    }
    b->block = current;
    return array;
}

static void emit_inline_launch(Launcher *launcher, const Launch *launch, InstList arguments) {
    Builder *b = &launcher->host->b;
    Inst *array = launcher->is_in_loop ? emit_argument_array(launcher->host, arguments)
                                       : host_emit_array(launcher->host, arguments.items, arguments.count);
    const HostHooks *hooks = launcher->plan->backend->host;
    if (!hooks->emit_fetch && size_is(launch->task_count, 1) && size_is(launch->scratch_bytes, 0)) {
        emit_call(b, launch->function, 3, (Inst *[]){array, emit_i64(b, 0), emit_int(b, TYPE_POINTER, 0)});
        return;
    }
    Inst *kernel = get_kernel_handle(launcher, launch), *task_count = emit_size(b, launch->task_count);
    emit_launch_call(launcher->host, hooks, kernel, array, task_count);
}

void launcher_add(Launcher *launcher, const Launch *launch, InstList arguments) {
    if (!launcher->table_runner) {
        emit_inline_launch(launcher, launch, arguments);
        return;
    }
    Builder *b = &launcher->host->b;
    APPEND(b->compiler, launcher->rows, FIRST_ARGUMENT + arguments.count);
    add_table_entry(launcher, get_kernel_handle(launcher, launch));
    add_table_entry(launcher, emit_size(b, launch->task_count));
    FOR_EACH (argument, arguments)
        add_table_entry(launcher, argument);
    launcher->row_count++;
}

void launcher_flush(Launcher *launcher) {
    if (!launcher->row_count)
        return;
    Host *host = launcher->host;
    Builder *b = &host->b;
    Inst *rows = host_emit_table(host, launcher->rows), *row_count = emit_i64(b, launcher->row_count);
    Inst *arguments[] = {host->call, launcher->values, rows, row_count, launcher->timestamps};
    emit_call(b, launcher->table_runner, launcher->table_runner->parameters.count, arguments);
    if (launcher->timestamps)
        launcher->timestamps = emit_address(b, launcher->timestamps, row_count, 2 * sizeof(struct timespec));
    launcher->rows = (IndexTable){0};
    launcher->row_count = 0;
}

void launcher_begin_timing(Launcher *launcher) {
    emit_timestamp(launcher->host, launcher->timestamps, emit_i64(&launcher->host->b, 0), 0);
}

void launcher_end_timing(Launcher *launcher) {
    Builder *b = &launcher->host->b;
    emit_timestamp(launcher->host, launcher->timestamps, emit_i64(b, 0), 1);
    if (launcher->timestamps)
        launcher->timestamps = emit_address(b, launcher->timestamps, emit_i64(b, 1), 2 * sizeof(struct timespec));
}
