// A launch's function: its arguments, and the walk over a kernel's loop tree.
#include "passes/lower/lower.h"

// ---- Arguments

// Emits the load in the function's outermost block, so that it dominates all later uses.
static Inst *load_next_argument(KernelLowering *k, Type type) {
    Builder *b = &k->builder;
    if (!k->arguments)
        return emit_parameter(b, type);
    Block *current = b->block;
    b->block = &b->function->body;
    Inst *index = emit_i64(b, k->launch->memories.count + k->launch->sizes.count);
    Inst *value = emit_load(b, type, emit_address(b, k->arguments, index, 8), NULL);
    b->block = current;
    return value;
}

Inst *emit_kernel_size(KernelLowering *k, Size size) {
    VERIFY(k->program->compiler, size->axes == 0);
    SizeList symbols = {0};
    size_collect_symbols(size, &symbols);
    FOR_EACH (symbol, symbols) {
        if (get_bound_value(&k->builder, symbol))
            continue;
        bind_symbol(&k->builder, symbol, load_next_argument(k, TYPE_I64));
        APPEND(k->program->graph->compiler, k->launch->sizes, symbol);
    }
    return emit_size(&k->builder, size);
}

Size bind_new_symbol(KernelLowering *k, Inst *value, Interval range) {
    if (value->kind == INST_CONSTANT)
        return program_constant(k->program, value->constant.i);
    Size symbol = size_symbol(k->program->graph->sizes, (Symbol){.name = "n", .min = range.min, .max = range.max});
    bind_symbol(&k->builder, symbol, value);
    return symbol;
}

Inst *emit_tensor_address(KernelLowering *k, const Tensor *tensor) {
    if (tensor->memory_space == SPACE_SCRATCH)
        return emit_address(&k->builder, k->scratch, emit_kernel_size(k, tensor->offset), 1);
    return MAP_GET(&k->addresses, tensor);
}

Inst *get_memory_argument(KernelLowering *k, Memory memory) {
    Graph *graph = k->program->graph;
    for (int i = 0; i < k->launch->memories.count; i++)
        if (memory_equals(k->launch->memories.items[i], memory))
            return k->memory_arguments.items[i];
    Type type = !k->arguments && memory_is_number(graph, memory) ? (Type){DTYPE_F64, 1} : TYPE_POINTER;
    APPEND(k->program->compiler, k->memory_arguments, load_next_argument(k, type));
    APPEND(graph->compiler, k->launch->memories, memory);
    return LAST(k->memory_arguments);
}

void enter_kernel(KernelLowering *k, const Kernel *kernel) {
    k->kernel = kernel->representative;
    for (int i = 0; i < kernel->operands.count; i++)
        MAP_PUT(k->program->compiler, &k->addresses, k->kernel->formals.items[i],
                get_memory_argument(k, kernel->operands.items[i].tensor->memory));
}

// ---- Launches

static Size count_flops(const Program *program, const Kernel *kernel) {
    Size flops = program_constant(program, 0);
    FOR_EACH (nest, kernel->nests) {
        int flops_per_point = 0;
        FOR_EACH (expr, nest->exprs)
            if (expr->kind == EXPR_OP && dtype_is_float(expr->dtype) && expr->axes == shape_axes(&nest->domain))
                flops_per_point += expr->op == OP_FMA ? 2 : 1;
        FOR_EACH (statement, nest->statements)
            flops_per_point += statement.kind == STAGE_REDUCE;
        flops =
            size_add(flops, size_times(shape_count_elements(program->graph->sizes, &nest->domain), flops_per_point));
    }
    return flops;
}

// A write in place counts only its region, and the reads of one tensor's versions count once.
static Size count_bytes(const Program *program, const Kernel *kernel) {
    Size bytes = program_constant(program, 0);
    Map read_storages = {0};
    FOR_EACH (operand, kernel->operands) {
        const Tensor *tensor = operand.tensor;
        Size operand_bytes = tensor_get_bytes(program, NULL, tensor);
        if (operand.is_written && tensor->storage && tensor->writer->base) {
            Size written_count = shape_count_elements(program->graph->sizes, &tensor->writer->domain);
            operand_bytes = size_times(written_count, dtype_bytes(tensor->dtype));
        } else if (!operand.is_written && tensor->storage) {
            if (MAP_GET(&read_storages, tensor->storage))
                continue;
            MAP_PUT(program->compiler, &read_storages, tensor->storage, tensor);
        }
        bytes = size_add(bytes, operand_bytes);
    }
    return bytes;
}

Size count_tasks(const Program *program, const Kernel *kernel) {
    Size count = program_constant(program, 1);
    for (int a = 0; a < kernel->axis_count; a++)
        count = size_mul(count, kernel->axes[a].chunk_count);
    return count;
}

KernelLowering begin_launch(Program *program, const LoweringHooks *hooks, KernelList kernels) {
    Size zero = program_constant(program, 0);
    Launch launch = {
        .name = kernel_get_name(program, kernels.items[0]), .scratch_bytes = zero, .flops = zero, .bytes = zero};
    FOR_EACH (kernel, kernels) {
        launch.flops = size_add(launch.flops, count_flops(program, kernel->representative));
        launch.bytes = size_add(launch.bytes, count_bytes(program, kernel));
    }
    Builder builder = builder_new(program->graph->compiler, launch.name, program->target, TYPE_VOID);
    launch.function = builder.function;
    launch.function->span = kernels.items[0]->stages.items[0].stage->span;
    return (KernelLowering){program, hooks, .launch = CLONE(program->graph->compiler, launch), .builder = builder};
}

// ---- The loop tree

Inst *emit_mask_and(Builder *b, Inst *mask, Inst *other) {
    return mask && other ? emit_binary(b, OP_AND, mask, other) : mask ? mask : other;
}

Inst *emit_is_first_tile(KernelLowering *k, Axes axes) {
    Inst *is_first = NULL;
    FOR_EACH_BIT (a, axes)
        is_first = emit_mask_and(&k->builder, is_first, k->is_first_tile[a]);
    return is_first;
}

// A barrier precedes each nest that may follow another, in this iteration or from the previous one.
static void lower_children(KernelLowering *k, const LoopNode *node) {
    FOR_EACH (child, node->children) {
        bool is_loop = child->kind == LOOP_TILES || child->kind == LOOP_REDUCTION_TILES;
        if (k->hooks->emit_barrier && !is_loop &&
            (child != node->children.items[0] || node->kind == LOOP_REDUCTION_TILES))
            k->hooks->emit_barrier(&k->builder);
        lower_loop_tree(k, child);
    }
}

static void lower_tile_loop(KernelLowering *k, const LoopNode *node) {
    Builder *b = &k->builder;
    Inst *loop = k->hooks->begin_tile_loop(k, node);
    bool is_outer_loop = loop && node->kind == LOOP_TILES;
    k->is_first_tile[node->axis] = is_outer_loop ? emit_binary(b, OP_EQ, loop, loop->operands[0]) : NULL;
    lower_children(k, node);
    if (is_outer_loop && k->hooks->emit_barrier)
        k->hooks->emit_barrier(b);
    if (loop)
        end_loop(b, loop);
}

void lower_loop_tree(KernelLowering *k, const LoopNode *node) {
    if (node->kind == LOOP_NEST) {
        const Stage *writer = LAST(node->nest->statements).target->writer;
        k->builder.span = writer ? writer->span : k->builder.span;
        k->hooks->lower_nest(k, node->nest);
    } else if (node->kind == LOOP_TILES || node->kind == LOOP_REDUCTION_TILES) {
        lower_tile_loop(k, node);
    } else {
        Inst *is_first = emit_is_first_tile(k, node->axes), *branch = is_first ? begin_if(&k->builder, is_first) : NULL;
        lower_children(k, node);
        if (branch)
            end_if(&k->builder, branch);
    }
}
