// Constructors and simple queries for programs, shapes, tensors, stages and kernels.
#include "ir/tile.h"

#include <string.h>

enum { MAX_PACKED_BYTES = 600 << 20 }; // so that a constant fits in an object in up to three layouts

Program *program_new(Graph *graph, const Target *target, Program *parent) {
    Compiler *c = parent ? parent->compiler : compiler_new_arena(graph->compiler);
    Program *program = NEW(c, Program);
    *program = (Program){.compiler = c, .graph = graph, .target = target, .name = graph->name, .parent = parent};
    program->exprs = parent ? parent->exprs : expr_pool_new(c, graph->sizes); // one launch may span several programs
    int dim_count = 0;
    double parameter_bytes = 0, updated_bytes = 0, constant_bytes = 0;
    FOR_EACH (parameter, graph->parameters) {
        double bytes = shape_estimate_elements(&parameter.shape, ~(Axes)0) * dtype_bytes(parameter.dtype);
        parameter_bytes += bytes;
        dim_count = MAX(dim_count, shape_count_dynamic_dims(&parameter.shape, ~(Axes)0));
        updated_bytes += parameter.update ? bytes : 0;
    }
    FOR_EACH (result, graph->results)
        dim_count = MAX(dim_count, shape_count_dynamic_dims(&result->shape, ~(Axes)0));
    FOR_EACH (node, graph->nodes)
        if (node->kind == NODE_LITERAL)
            constant_bytes += shape_estimate_elements(&node->shape, ~(Axes)0) * dtype_bytes(node->dtype);
    program->dynamic_dim_count = dim_count;
    program->updates_in_cache = updated_bytes <= (double)target->l3_bytes / 2;
    program->inputs_exceed_l2 = parameter_bytes + constant_bytes > 2.0 * (double)target->l2_bytes;
    program->packs_constants = constant_bytes <= MAX_PACKED_BYTES;
    program->plan = CLONE(graph->compiler, ((LaunchPlan){.graph = graph, .target = target}));
    return program;
}

Program *program_get_root(Program *program) {
    return program->parent ? program_get_root(program->parent) : program;
}

Size program_constant(const Program *program, int64_t value) {
    return size_constant(program->graph->sizes, value);
}

Size program_define(Program *program, const char *name, Size value) {
    if (size_is_constant(value))
        return value;
    program = program_get_root(program);
    Size symbol = MAP_GET(&program->definitions, value);
    if (!symbol) {
        Compiler *c = program->graph->compiler;
        Interval range = size_interval(value);
        Symbol properties = {.name = format(c, "%s%d", name, program->plan->definitions.count),
                             .min = range.min,
                             .max = MIN(range.max, SIZE_LIMIT),
                             .hint = (int64_t)size_estimate(value)};
        symbol = size_symbol(program->graph->sizes, properties);
        APPEND(c, program->plan->definitions, (HostOp){.kind = HOST_DEFINE, .symbol = symbol, .size = value});
        MAP_PUT(program->compiler, &program->definitions, value, symbol);
    }
    return symbol;
}

// ---- Shapes

Axes shape_axes(const Shape *shape) {
    Axes axes = 0;
    for (int p = 0; p < shape->rank; p++)
        if (!size_is(shape->sizes[p], 1))
            axes |= AXIS(p);
    return axes;
}

double shape_estimate_elements(const Shape *shape, Axes axes) {
    double elements = 1;
    FOR_EACH_BIT (p, axes & shape_axes(shape))
        elements *= MAX(size_estimate(shape->sizes[p]), 1);
    return elements;
}

Size shape_elements_along(SizePool *sizes, const Shape *shape, Axes axes) {
    Shape kept = shape_drop_axes(shape, ~axes);
    return shape_count_elements(sizes, &kept);
}

int shape_count_dynamic_dims(const Shape *shape, Axes axes) {
    int total = 0;
    FOR_EACH_BIT (p, axes & shape_axes(shape)) {
        int degree = 0;
        for (int t = 0; t < shape->sizes[p]->term_count; t++)
            degree = MAX(degree, shape->sizes[p]->terms[t].degree);
        total += degree;
    }
    return total;
}

int index_get_axis(Size index) {
    const Atom *atom = size_as_atom(index);
    return atom && atom->kind == ATOM_INDEX ? atom->position : NO_AXIS;
}

int find_varying_axis(const Size *index, int rank, int axis) {
    int found = NO_AXIS;
    for (int d = 0; d < rank && axis != NO_AXIS; d++) {
        if (!(index[d]->axes & AXIS(axis)))
            continue;
        if (found != NO_AXIS)
            return NO_AXIS;
        found = d;
    }
    return found;
}

// ---- Tensors

void tensor_set_shape(Tensor *tensor, const Shape *shape) {
    tensor->shape = *shape;
    tensor->layout = (Layout){.inner_axis = shape->rank - 1, .padding = 1};
    while (tensor->layout.inner_axis > 0 && size_is(shape->sizes[tensor->layout.inner_axis], 1))
        tensor->layout.inner_axis--;
}

Tensor *tensor_new(Program *program, DType dtype, const Shape *shape) {
    Tensor *tensor = tensor_clone(program, &(Tensor){.dtype = dtype, .tiling = tiling_new_empty()});
    tensor_set_shape(tensor, shape);
    tensor->memory.kind = MEMORY_WORKSPACE;
    Axes long_axes = 0; // not those that are expected to have one index, as the groups of a run-time window are
    for (int p = 0; p < shape->rank; p++)
        long_axes |= size_estimate(shape->sizes[p]) > 1 ? AXIS(p) : 0;
    tensor->is_superlinear = !program->variant.stores_superlinear &&
                             shape_count_dynamic_dims(shape, long_axes) > MAX(program->dynamic_dim_count, 1);
    return tensor;
}

Tensor *tensor_clone(Program *program, const Tensor *model) {
    Tensor *tensor = duplicate(program->compiler, model, 1, sizeof *model);
    tensor->id = program->tensors.count;
    APPEND(program->compiler, program->tensors, tensor);
    return tensor;
}

Axes access_get_axes(const Tensor *tensor, const Size *index) {
    Axes axes = 0;
    for (int d = 0; d < tensor->shape.rank; d++)
        axes |= index[d]->axes;
    return axes;
}

int access_find_axis(const Tensor *tensor, const Size *index, int axis) {
    for (int d = 0; d < tensor->shape.rank && axis != NO_AXIS; d++)
        if (index_get_axis(index[d]) == axis)
            return d;
    return NO_AXIS;
}

double tensor_estimate_bytes(const Tensor *tensor) {
    return shape_estimate_elements(&tensor->shape, ~(Axes)0) * dtype_bytes(tensor->dtype);
}

bool tensors_share_memory(const Tensor *a, const Tensor *b) {
    return a == b || (a->storage && a->storage == b->storage) ||
           (a->memory.kind == MEMORY_PARAMETER && b->memory.kind == MEMORY_PARAMETER &&
            a->memory.index == b->memory.index);
}

void tensor_set_memory(Tensor *tensor, Memory memory) {
    for (; tensor; tensor = tensor->writer ? tensor->writer->base : NULL)
        tensor->memory = memory;
}

// ---- Stages

Stage *stage_new(Program *program, StageKind kind, const Shape *domain, Axes reduction_axes, const Expr *body) {
    Stage *stage = NEW(program->compiler, Stage);
    *stage = (Stage){.kind = kind, .domain = *domain, .reduction_axes = reduction_axes, .body = body};
    Shape shape = {0};
    for (int p = 0; p < domain->rank; p++) {
        if (kind == STAGE_REDUCE && reduction_axes & AXIS(p))
            continue;
        stage->store[shape.rank] = size_index(p, domain->sizes[p]);
        shape_append(&shape, domain->sizes[p]);
    }
    stage->output = tensor_new(program, body->dtype, &shape);
    stage->output->writer = stage;
    stage_analyze(program, stage);
    return stage;
}

static const Expr *create_range_check(const Expr *position, Size extent) {
    ExprPool *exprs = position->pool;
    const Expr *lower[] = {expr_constant(exprs, DTYPE_I64, (Scalar){0}), position};
    const Expr *upper[] = {position, expr_index(exprs, extent)};
    return expr_and(expr_op(OP_LE, DTYPE_BOOL, lower), expr_op(OP_LT, DTYPE_BOOL, upper));
}

void scatter_set_positions(Stage *stage, const Expr *const *positions) {
    const Shape *shape = &stage->output->shape;
    stage->reduction_axes = shape_axes(&stage->domain);
    for (int d = 0; d < shape->rank; d++) {
        stage->store[d] = expr_as_index(positions[d], shape->sizes[d]);
        stage->predicate = expr_and(stage->predicate, create_range_check(positions[d], shape->sizes[d]));
        if (index_get_axis(stage->store[d]) != NO_AXIS)
            stage->reduction_axes &= ~stage->store[d]->axes;
    }
}

void stage_analyze(Program *program, Stage *stage) {
    enum { SORT_COST = 400, SERIAL_COST = 40 }; // empirical, in issue slots
    ExprList exprs = expr_flatten(program->exprs, (const Expr *[]){stage->body, stage->predicate}, 2);
    stage->loads = (ExprList){0};
    stage->cost = 1;
    FOR_EACH (expr, exprs) {
        stage->cost += expr_cost(expr);
        if (expr->kind == EXPR_LOAD)
            APPEND(program->compiler, stage->loads, expr);
    }
    for (int i = 0; stage->call && i < stage->call->arguments.count; i++)
        APPEND(program->compiler, stage->loads,
               expr_load(program->exprs, stage->call->arguments.items[i], stage->store, NULL));
    stage_analyze_stack(program, stage, exprs);
    bool is_sum = stage->kind == STAGE_REDUCE && stage->op == OP_ADD;
    stage->contraction =
        is_sum ? match_contraction(&stage->domain, stage->reduction_axes, stage->body, exprs) : (Contraction){0};
    if (stage->contraction.reuses_loads)
        stage->cost = MAX(stage->cost - stage->loads.count - 1, 1); // registers hold the loads, and the add is fused
    else if (stage->kind == STAGE_SORT)
        stage->cost += SORT_COST;
    else if (kind_is_sequential(stage->kind) &&
             stage->reduction_axes > (shape_axes(&stage->domain) & ~stage->reduction_axes))
        stage->cost += SERIAL_COST; // its innermost axis can't be vectorized
}

double estimate_stage_cycles(const Program *program, const Stage *stage) {
    enum { ISSUE_WIDTH = 2 }; // vector instructions per cycle
    double lanes = (double)program->target->vector_bytes / MAX(dtype_bytes(stage->body->dtype), 4);
    return shape_estimate_elements(&stage->domain, ~(Axes)0) * stage->cost / (lanes * ISSUE_WIDTH);
}

Axes partition_get_row_axes(ScatterPartition partition, const Shape *domain, Axes reduction_axes) {
    return shape_axes(domain) & ~reduction_axes & ~(partition.row_axis - 1);
}

Axes stage_get_window_axes(const Stage *stage, const Expr *load) {
    Axes axes = 0;
    for (int d = 0; d < load->tensor->shape.rank; d++)
        axes |= load->index[d]->axes & stage->reduction_axes ? load->index[d]->axes : 0;
    return axes & ~stage->reduction_axes;
}

int stage_get_output_axis(const Stage *stage, int axis) {
    if (stage->reduction_axes & AXIS(axis) && !stage->spans_tiles)
        return stage->partition.row_axis & AXIS(axis) ? stage->partition.output_axis : NO_AXIS;
    return access_find_axis(stage->output, stage->store, axis);
}

// ---- Kernels

bool halo_is_empty(Halo halo) {
    return halo.before == 0 && halo.after == 0;
}

Tiling tiling_new_empty(void) {
    Tiling tiling = {0};
    memset(tiling.axis, NO_AXIS, sizeof tiling.axis);
    return tiling;
}

int tiling_find_axis(const Tiling *tiling, int axis) {
    for (int k = 0; k < MAX_RANK && axis != NO_AXIS; k++)
        if (tiling->axis[k] == axis)
            return k;
    return NO_AXIS;
}

Axes tiling_get_axes(const Tiling *tiling) {
    Axes axes = 0;
    for (int k = 0; k < MAX_RANK; k++)
        if (tiling->axis[k] != NO_AXIS)
            axes |= AXIS(tiling->axis[k]);
    return axes;
}

Axes get_kernel_axes(const Tiling *tiling, Axes domain_axes) {
    Axes axes = 0;
    for (int k = 0; k < MAX_RANK; k++)
        if (tiling->axis[k] != NO_AXIS && domain_axes & AXIS(tiling->axis[k]))
            axes |= AXIS(k);
    return axes;
}

Kernel *kernel_new(Program *program, Stage *stage) {
    Kernel *kernel = NEW(program->compiler, Kernel);
    FusedStage fused = {stage, tiling_new_empty()};
    bool is_sequential = kind_is_sequential(stage->kind) && !stage->spans_tiles;
    Axes sequential = is_sequential ? stage->reduction_axes & ~stage->partition.row_axis : 0;
    if (stage->contraction.has_dot_products) // a tile reads whole panels, which are contiguous
        sequential = stage->reduction_axes;
    FOR_EACH_BIT (p, shape_axes(&stage->domain) & ~(sequential | stage->stacked_axis)) {
        fused.tiling.axis[kernel->axis_count] = (int8_t)p;
        kernel->axes[kernel->axis_count++].extent = stage->partition.row_axis & AXIS(p)
                                                        ? stage->output->shape.sizes[stage->partition.output_axis]
                                                        : stage->domain.sizes[p];
    }
    APPEND(program->compiler, kernel->stages, fused);
    stage->kernel = kernel;
    return kernel;
}

const FusedStage *kernel_find_stage(const Kernel *kernel, const Stage *stage) {
    int low = 0, high = kernel->stages.count - 1;
    while (low <= high) {
        int middle = (low + high) / 2;
        const FusedStage *fused = &kernel->stages.items[middle];
        if (fused->stage == stage)
            return fused;
        if (fused->stage->id < stage->id)
            low = middle + 1;
        else
            high = middle - 1;
    }
    return NULL;
}

bool kernel_has_one_task(const Kernel *kernel) {
    kernel = kernel->representative;
    for (int k = 0; k < kernel->axis_count; k++)
        if (!size_is(kernel->axes[k].chunk_count, 1))
            return false;
    return true;
}

bool kernel_has_contraction(const Kernel *kernel) {
    FOR_EACH (fused, kernel->stages)
        if (fused.stage->contraction.reuses_loads)
            return true;
    return false;
}

void kernel_keep_axes(Kernel *kernel, Axes kept) {
    kept &= AXIS(kernel->axis_count) - 1;
    for (int m = 0; m < kernel->stages.count; m++) {
        Tiling *old = &kernel->stages.items[m].tiling, tiling = tiling_new_empty();
        int count = 0;
        FOR_EACH_BIT (k, kept) {
            tiling.axis[count] = old->axis[k];
            tiling.scale_log2[count] = old->scale_log2[k];
            tiling.halo[count++] = old->halo[k];
        }
        *old = tiling;
    }
    kernel->axis_count = 0;
    FOR_EACH_BIT (k, kept)
        kernel->axes[kernel->axis_count++] = kernel->axes[k];
}

bool kernel_owns_tensor(const Kernel *kernel, const Tensor *tensor) {
    const Stage *writer = tensor->writer;
    if (tensor->escapes || tensor->storage || !writer || !kernel_find_stage(kernel, writer))
        return false;
    FOR_EACH (dependence, writer->dependences)
        if (dependence.source->output == tensor && !kernel_find_stage(kernel, dependence.source))
            return false;
    FOR_EACH (reader, tensor->readers)
        if (!kernel_find_stage(kernel, reader))
            return false;
    return true;
}

bool kernel_writes(const Kernel *kernel, const Tensor *tensor) {
    return tensor->memory_space != SPACE_GLOBAL || (tensor->writer && kernel_find_stage(kernel, tensor->writer));
}
