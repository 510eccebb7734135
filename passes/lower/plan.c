// The `loops` pass, which builds the plan's operations: each launch, followed by what the host does with its results.
#include "passes/loops/loops.h"

#include <limits.h>

typedef struct PlanBuilder {
    Program *program;
    HostOpList ops;
    Map launches;     // the first LoweredLaunch with each key
    Map functions[2]; // indexed by `is_cold`, then keyed by hash
    int next_print;   // an index into program->host_ops
} PlanBuilder;

typedef LIST(Memory) MemoryList;

typedef struct LoweredLaunch {
    const Launch *launch;
    MemoryList memories; // of its kernels' operands, in order
} LoweredLaunch;

static int find_memory(MemoryList memories, Memory memory) {
    int index = 0;
    while (index < memories.count && !memory_equals(memories.items[index], memory))
        index++;
    return index;
}

// Kernels of different classes may have equal code, since sizes and addresses are arguments.
static Function *deduplicate_function(PlanBuilder *builder, Function *function) {
    Program *program = builder->program;
    Map *functions = &builder->functions[function->is_cold];
    uint64_t hash = function_hash(function);
    Function *existing = MAP_GET(functions, hash);
    if (existing && is_enabled(program->compiler, "deduplicate-functions") && function_equals(existing, function))
        return existing;
    MAP_PUT(program->compiler, functions, hash, function);
    APPEND(program->graph->compiler, program->plan->functions, function);
    return function;
}

// Returns a launch of the same function as `original`, with `memories` as its operands.
static const Launch *instantiate_launch(const Program *program, const LoweredLaunch *original, KernelList kernels,
                                        MemoryList memories) {
    Compiler *c = program->graph->compiler;
    Launch *launch = duplicate(c, original->launch, 1, sizeof(Launch));
    launch->name = kernel_get_name(program, kernels.items[0]);
    Memory *arguments = duplicate(c, launch->memories.items, launch->memories.count, sizeof(Memory));
    for (int i = 0; i < launch->memories.count; i++) {
        int index = find_memory(original->memories, arguments[i]);
        arguments[i] = index < memories.count ? memories.items[index] : arguments[i];
    }
    launch->memories.items = arguments;
    return launch;
}

// Lowers `kernels`, unless an earlier launch has the same classes of kernels, and the same operands alias in both.
static const Launch *get_launch(PlanBuilder *builder, KernelList kernels) {
    Program *program = builder->program;
    Compiler *c = program->compiler;
    LIST(intptr_t) key = {0};
    MemoryList memories = {0};
    FOR_EACH (kernel, kernels) {
        APPEND(c, key, (intptr_t)kernel->representative);
        if (program->backend->checks_in_kernels && kernel->ops_after.count)
            APPEND(c, key, (intptr_t)kernel);
        FOR_EACH (operand, kernel->operands) {
            APPEND(c, key, find_memory(memories, operand.tensor->memory));
            APPEND(c, memories, operand.tensor->memory);
        }
    }
    const LoweredLaunch *original = map_get(&builder->launches, key.items, key.count * sizeof *key.items);
    if (original)
        return instantiate_launch(program, original, kernels, memories);
    Launch *launch = program->backend->lower_launch(program, kernels);
    launch->function->is_cold = kernels.items[0]->is_for_message;
    launch->function = deduplicate_function(builder, launch->function);
    map_put(c, &builder->launches, key.items, key.count * sizeof *key.items,
            CLONE(c, ((LoweredLaunch){launch, memories})));
    return launch;
}

static LaunchList get_message_launches(PlanBuilder *builder, KernelList kernels) {
    LaunchList launches = {0};
    FOR_EACH (kernel, kernels)
        APPEND(builder->program->graph->compiler, launches, get_launch(builder, (KernelList){&kernel, 1, 1}));
    return launches;
}

static void add_host_op(PlanBuilder *builder, PendingHostOp pending) {
    Compiler *c = builder->program->graph->compiler;
    if (pending.tensor)
        pending.op.memory = pending.tensor->memory;
    if (pending.op.kind == HOST_CHECK) {
        pending.op.message_launches = get_message_launches(builder, pending.message_program->kernels);
        FOR_EACH (value, pending.message_program->values)
            APPEND(c, pending.op.message_values, value->memory);
    }
    APPEND(c, builder->ops, pending.op);
}

// Adds the remaining prints whose sequence is below `end`.
static void add_prints(PlanBuilder *builder, int end) {
    for (; builder->next_print < builder->program->host_ops.count; builder->next_print++) {
        PendingHostOp pending = builder->program->host_ops.items[builder->next_print];
        if (pending.op.kind == HOST_PRINT && pending.sequence >= end)
            return;
        if (pending.op.kind == HOST_PRINT)
            add_host_op(builder, pending);
    }
}

// Each operation but a print follows the last kernel that writes its tensor.
static void group_ops_by_kernel(const Program *program) {
    Kernel **writers = NEW_ARRAY(program->compiler, Kernel *, program->tensors.count);
    FOR_EACH (kernel, program->kernels)
        FOR_EACH (operand, kernel->operands)
            writers[operand.tensor->id] = operand.is_written ? kernel : writers[operand.tensor->id];
    FOR_EACH (pending, program->host_ops)
        if (pending.op.kind != HOST_PRINT)
            APPEND(program->compiler, writers[pending.tensor->id]->ops_after, pending);
}

// ---- Loops

static void add_kernels(PlanBuilder *builder, KernelList kernels);

// Gives the tensors of a loop's body their memory in the function, and makes the body a part of the function's plan.
static void bind_body(const LoopCall *call) {
    Program *body = call->program, *root = program_get_root(body);
    FOR_EACH (tensor, body->tensors) {
        if (tensor->memory.kind == MEMORY_PARAMETER) {
            tensor->storage = call->arguments.items[tensor->memory.index]; // so that its versions still alias
            tensor->memory = tensor->storage->memory;
        } else if (tensor->memory.kind == MEMORY_WORKSPACE && tensor->memory.index < call->slots.count) {
            tensor->memory = call->slots.items[tensor->memory.index]->memory;
        }
    }
    root->plan->uses_rng |= body->plan->uses_rng;
    body->plan = root->plan;
    body->graph = root->graph;
}

// The kernels that undo the function's writes if the loop that `kernel` stands for fails.
static KernelList get_undo_kernels(const Kernel *kernel) {
    return kernel->ops_after.count ? kernel->ops_after.items[0].message_program->kernels : (KernelList){0};
}

static void prepare_program(const Program *program, KernelList undo_kernels) {
    FOR_EACH (pending, program->host_ops)
        for (int i = 0; pending.message_program && i < undo_kernels.count; i++)
            APPEND(program->compiler, pending.message_program->kernels, undo_kernels.items[i]);
    group_ops_by_kernel(program);
    FOR_EACH (kernel, program->kernels) {
        if (kernel_get_call(kernel)) {
            bind_body(kernel_get_call(kernel));
            prepare_program(kernel_get_call(kernel)->program, get_undo_kernels(kernel));
        }
    }
}

static HostOp create_loop_op(PlanBuilder *builder, const Kernel *kernel) {
    const LoopCall *call = kernel_get_call(kernel);
    HostOp op = {HOST_LOOP, .loop = call->loop};
    if (call->loop->condition_parameter != NO_CONDITION)
        op.memory = call->arguments.items[call->loop->condition_parameter]->memory;
    if (call->loop->body->requirements.count)
        op.message_launches = get_message_launches(builder, get_undo_kernels(kernel));
    return op;
}

static void add_loop(PlanBuilder *builder, const Kernel *kernel) {
    Compiler *c = builder->program->graph->compiler;
    const LoopCall *call = kernel_get_call(kernel);
    PlanBuilder body = {call->program, .ops = builder->ops};
    add_kernels(&body, get_hoisted_kernels(call->program));
    builder->ops = body.ops;
    if (call->runs_in_one_launch) {
        Launch *launch = builder->program->backend->lower_loop_launch(call);
        launch->function = deduplicate_function(builder, launch->function);
        APPEND(c, builder->ops, (HostOp){HOST_LAUNCH, .launch = launch});
        return;
    }
    body.ops = (HostOpList){0};
    add_kernels(&body, get_iterated_kernels(call->program));
    add_prints(&body, INT_MAX);
    HostOp op = create_loop_op(builder, kernel);
    op.body = body.ops;
    APPEND(c, builder->ops, op);
}

// ---- Programs

static void add_kernels(PlanBuilder *builder, KernelList kernels) {
    Program *program = builder->program;
    KernelList merged = {0};
    FOR_EACH (kernel, kernels) {
        FOR_EACH (pending, kernel->ops_after)
            add_prints(builder, pending.sequence);
        if (kernel_get_call(kernel)) {
            add_loop(builder, kernel);
            continue;
        }
        APPEND(program->compiler, merged, kernel);
        if (kernel->merged_launch_count)
            continue;
        APPEND(program->graph->compiler, builder->ops, (HostOp){HOST_LAUNCH, .launch = get_launch(builder, merged)});
        merged.count = 0;
        FOR_EACH (pending, kernel->ops_after)
            if (pending.op.kind != HOST_CHECK || !program->backend->checks_in_kernels)
                add_host_op(builder, pending);
    }
}

void lower_to_loops(Program *program) {
    PlanBuilder builder = {.program = program};
    prepare_program(program, (KernelList){0});
    add_kernels(&builder, program->kernels);
    add_prints(&builder, INT_MAX);
    program->plan->ops = builder.ops;
}
