// Packing: an operand that a nest would gather, stride through or recompute many times is first copied to a tensor
// whose layout matches the nest's loop order. The copy is made per tile, per task, once per call, or at compile time.
#include "passes/cpu/schedule.h"
#include "passes/loops/loops.h"

#include <string.h>

enum { MIN_REUSE = 3, LARGE_STRIDE_BYTES = 256 };     // empirical, as are the thresholds in the functions below
enum { MIN_VECTOR_LANES = 4, MAX_VECTOR_LANES = 16 }; // f32 lanes in 128 and 512 bits

typedef struct Packer {
    Program *program;
    Kernel *kernel;
    Nest *nest;
    Map visited, replacements;
} Packer;

static Size get_load_stride(const Packer *packer, const Expr *load, int axis) {
    return access_get_stride(packer->program, packer->kernel, load->tensor, load->index, &packer->nest->domain, axis);
}

// ---- Whether to pack

// How many times the nest evaluates each value of the expression in one tile.
static double count_evaluations(const Packer *packer, const Expr *expr) {
    const Schedule *schedule = &packer->nest->schedule;
    double count = 1;
    for (int i = 0; i < schedule->loop_count - 1; i++) {
        int p = schedule->loops[i];
        if (!(expr->axes & AXIS(p)))
            count *= MAX(nest_estimate_extent(packer->kernel, packer->nest, p) / get_loop_step(schedule, p), 1);
    }
    return count;
}

bool can_pack_constant(const Program *program, const Tensor *tensor) {
    return program->packs_constants && tensor->memory.kind == MEMORY_CONSTANT &&
           (!program->target->is_fallback || has_packed_copy(program, tensor));
}

// Whether `expr` is a load of a constant that can be packed at compile time: affine, and no larger when packed.
static bool is_packable_constant(const Packer *packer, const Expr *expr) {
    if (expr->kind != EXPR_LOAD || expr->operand_count > 0 || !can_pack_constant(packer->program, expr->tensor) ||
        !is_enabled(packer->program->compiler, "pack-constants"))
        return false;
    Size offset = tensor_get_offset(packer->program, packer->kernel, expr->tensor, expr->index, NULL);
    FOR_EACH_BIT (p, expr->axes) {
        Size extent = packer->nest->domain.sizes[p], stride = get_load_stride(packer, expr, (int)p);
        if (!size_is_constant(extent) || !stride || !size_is_constant(stride))
            return false;
        offset = size_sub(offset, size_mul(stride, size_index((int)p, extent)));
    }
    double packed_bytes = shape_estimate_elements(&packer->nest->domain, expr->axes) * dtype_bytes(expr->dtype);
    return size_is_constant(offset) && packed_bytes <= tensor_estimate_bytes(expr->tensor);
}

// Whether the nest sums a channels-last image over several pixel axes, as the gradient of a convolution's weights does.
static bool sums_over_pixels(const Packer *packer, const Expr *load) {
    Axes reduced = packer->nest->reduction_axes;
    return packer->program->has_channels_last && __builtin_popcount(reduced & load->axes) >= 2 &&
           !(load->index[load->tensor->layout.inner_axis]->axes & reduced) &&
           is_enabled(packer->program->compiler, "pack-summed-images");
}

// Whether the innermost loop steps so far through the tensor that it wastes the cache and defeats the prefetcher.
static bool has_large_stride(const Packer *packer, const Expr *load) {
    const Nest *nest = packer->nest;
    int innermost = nest->schedule.loops[nest->schedule.loop_count - 1];
    Size stride = get_load_stride(packer, load, innermost);
    int bytes = dtype_bytes(load->dtype);
    bool overlaps =
        shape_estimate_elements(&nest->domain, load->axes) * bytes > 1.5 * tensor_estimate_bytes(load->tensor);
    bool is_summed_image = sums_over_pixels(packer, load);
    Axes stepped_axes = is_summed_image ? nest->reduction_axes & load->axes : AXIS(innermost);
    if (!stride || (overlaps && !is_summed_image) || nest_estimate_points(packer->kernel, nest, stepped_axes) < 32)
        return false;
    double distance = size_estimate(stride);
    if (load->tensor->memory_space == SPACE_SCRATCH) { // its rows are only as long as a tile
        Axes inner = load->index[load->tensor->layout.inner_axis]->axes;
        distance = inner & AXIS(innermost) ? 1 : nest_estimate_points(packer->kernel, nest, inner);
    }
    return distance * bytes >= LARGE_STRIDE_BYTES;
}

// The kernel's axes that a task loops over, if `expr` is invariant along them. Otherwise 0. Also 0 if `expr` is the
// same in all tasks, so that they can share one copy.
static Axes find_task_invariant_axes(const Packer *packer, const Expr *expr) {
    Axes looped = 0, varying = get_kernel_axes(&packer->nest->tiling, expr->axes);
    FOR_EACH (nest, packer->kernel->nests)
        looped |= get_accumulated_axes(nest);
    return varying && !(varying & looped) ? looped : 0;
}

// Whether one copy of `expr`, which is not much larger than what it loads, can serve all iterations of a loop.
static bool is_shared_by_iterations(const Packer *packer, const Expr *expr, ExprList subexprs) {
    double loaded_elements = 0;
    FOR_EACH (subexpr, subexprs)
        loaded_elements += subexpr->kind == EXPR_LOAD ? shape_estimate_elements(&subexpr->tensor->shape, ~(Axes)0) : 0;
    return shape_estimate_elements(&packer->nest->domain, expr->axes) <= 2 * loaded_elements &&
           can_hoist_expr(packer->program, &packer->nest->domain, expr);
}

// A shared copy needs a launch of its own.
static bool is_shared_by_tiles(const Packer *packer, const Expr *expr, ExprList subexprs) {
    if (packer->kernel->is_in_loop_launch)
        return false;
    FOR_EACH (subexpr, subexprs)
        if (subexpr->kind == EXPR_LOAD && kernel_writes(packer->kernel, subexpr->tensor))
            return false;
    return estimate_tile_reuse(packer->kernel, packer->nest, expr->axes) > 2;
}

static bool is_packing_profitable(const Packer *packer, const Expr *expr, ExprList subexprs) {
    const Nest *nest = packer->nest;
    int axis = nest->schedule.vector_axis;
    bool is_vector = expr->axes & schedule_vector_axes(&nest->schedule);
    double reuse = count_evaluations(packer, expr);
    if (is_shared_by_tiles(packer, expr, subexprs))
        reuse *= estimate_tile_reuse(packer->kernel, nest, expr->axes);
    if (is_shared_by_iterations(packer, expr, subexprs))
        reuse *= estimate_iterations(packer->program);
    if (is_vector && is_packable_constant(packer, expr) && nest->reduction_axes && !(nest->reduction_axes & AXIS(axis)))
        return true;

    FOR_EACH (subexpr, subexprs) {
        if (subexpr->kind != EXPR_LOAD)
            continue;
        Size stride = is_vector ? get_load_stride(packer, subexpr, axis) : NULL;
        if (is_vector && !stride_is(stride, 0) && !stride_is(stride, 1)) {
            bool can_transpose = stride && !is_dense_stride(stride) && !nest->schedule.transposes &&
                                 find_contiguous_axis(packer->program, packer->kernel, nest, subexpr, axis) != NO_AXIS;
            if (reuse >= 2 || can_transpose || is_packable_constant(packer, expr))
                return true;
        }
        if (nest->contraction.reuses_loads && reuse >= MIN_REUSE && has_large_stride(packer, subexpr))
            return true;
    }
    bool is_computed = expr->kind != EXPR_LOAD || expr->operand_count > 0;
    return nest->contraction.reuses_loads && is_computed && expr->axes & nest->reduction_axes && reuse >= MIN_REUSE;
}

// ---- The copy

// Returns `axes` in the order of the nest's loops, with `inner_axis` last.
static AxisOrder order_by_loops(const Schedule *schedule, Axes axes, int inner_axis) {
    AxisOrder order = {0};
    for (int i = 0; i < schedule->loop_count; i++)
        if (axes & ~AXIS(inner_axis) & AXIS(schedule->loops[i]))
            order.axes[order.count++] = schedule->loops[i];
    FOR_EACH_BIT (p, axes & schedule->flattened & ~AXIS(inner_axis))
        order.axes[order.count++] = (int)p;
    if (axes & AXIS(inner_axis))
        order.axes[order.count++] = inner_axis;
    return order;
}

// The layout of a constant doesn't depend on the register block, so that all targets and variants share one copy.
static AxisOrder order_by_domain(const Nest *nest, Axes axes, int inner_axis) {
    AxisOrder order = {0};
    FOR_EACH_BIT (p, axes & ~AXIS(inner_axis) & ~nest->reduction_axes)
        order.axes[order.count++] = (int)p;
    FOR_EACH_BIT (p, axes & ~AXIS(inner_axis) & nest->reduction_axes)
        order.axes[order.count++] = (int)p;
    order.axes[order.count++] = inner_axis;
    return order;
}

// The number of leading axes of `order` that the nest does not reduce, other than the last.
static int count_batch_axes(const Nest *nest, AxisOrder order) {
    int count = 0;
    while (count < order.count - 1 && !(nest->reduction_axes & AXIS(order.axes[count])))
        count++;
    return count;
}

// The vector axis, or for an operand that is broadcast, the axis along which it is already contiguous.
static int choose_inner_axis(const Packer *packer, const Expr *expr, ExprList subexprs) {
    const Schedule *schedule = &packer->nest->schedule;
    if (expr->axes & axis_to_set(schedule->vector_axis))
        return schedule->vector_axis;
    FOR_EACH (subexpr, subexprs)
        FOR_EACH_BIT (p, subexpr->kind == EXPR_LOAD ? subexpr->axes : 0)
            if (stride_is(get_load_stride(packer, subexpr, (int)p), 1))
                return (int)p;
    return get_last_axis(expr->axes);
}

// A panel holds one register block of `inner_axis` for every reduction step, contiguously. Returns 0 for no panels.
static int choose_panel_width(const Nest *nest, int inner_axis) {
    const Schedule *schedule = &nest->schedule;
    int k = tiling_find_axis(&nest->tiling, inner_axis);
    bool has_halo = k != NO_AXIS && !halo_is_empty(nest->tiling.halo[k]);
    if (nest->statements.items[0].kind != STAGE_REDUCE || nest->reduction_axes & AXIS(inner_axis) || has_halo ||
        schedule->flattened)
        return 0;
    if (inner_axis == schedule->unroll_axis)
        return schedule->collapsed ? 0 : least_common_multiple(schedule->unroll_factor, MIN_VECTOR_LANES);
    return inner_axis == schedule->vector_axis ? schedule->lanes * schedule->vector_count : 0;
}

// Makes the copy a stage before the kernel. The `schedule` pass folds that if its output is a constant.
static void pack_before_kernel(const Packer *packer, const Nest *copy, bool is_constant) {
    Program *program = packer->program;
    const Statement *statement = copy->statements.items;
    Tensor *packed = statement->target;
    Stage *stage =
        CLONE(program->compiler, ((Stage){.domain = copy->domain, .body = statement->value, .output = packed}));
    stage->span = packer->nest->statements.items[0].target->writer->span;
    memcpy((void *)stage->store, (const void *)statement->store, packed->shape.rank * sizeof(Size));
    stage_analyze(program, stage);
    packed->memory.kind = is_constant ? MEMORY_CONSTANT : MEMORY_WORKSPACE;
    packed->writer = is_constant ? NULL : stage;
    packed->escapes = true;
    APPEND(program->compiler, packer->kernel->stages_before, stage);
}

static void set_portable_panels(Tensor *packed, int lanes) {
    packed->layout.panel_width = MAX(MAX_VECTOR_LANES, lanes);
    packed->layout.stream_count = packed->dtype == DTYPE_BF16 ? CONSTANT_STREAMS : 0;
}

// Returns the load that replaces `expr`.
static const Expr *pack_expr(const Packer *packer, const Expr *expr, ExprList subexprs) {
    Program *program = packer->program;
    const Nest *nest = packer->nest;
    int inner_axis = choose_inner_axis(packer, expr, subexprs);
    bool is_constant = is_packable_constant(packer, expr);
    bool is_invariant = is_constant || is_shared_by_iterations(packer, expr, subexprs);
    bool is_shared = is_invariant || is_shared_by_tiles(packer, expr, subexprs);
    Axes task_axes = is_shared && !is_invariant ? find_task_invariant_axes(packer, expr) : 0;
    MemorySpace space = is_shared && !task_axes ? SPACE_GLOBAL : SPACE_SCRATCH;

    int panel_width = choose_panel_width(nest, inner_axis);
    bool is_portable = is_constant && panel_width && inner_axis == nest->schedule.vector_axis;
    AxisOrder order = is_portable ? order_by_domain(nest, expr->axes, inner_axis)
                                  : order_by_loops(&nest->schedule, expr->axes, inner_axis);
    const Expr *load = create_temporary(program, nest, expr->dtype, order, space);
    load->tensor->layout.panel_width = panel_width;
    if (is_portable)
        set_portable_panels(load->tensor, nest->schedule.lanes);
    load->tensor->layout.batch_rank = panel_width ? count_batch_axes(nest, order) : 0;
    if (inner_axis == nest->schedule.vector_axis && !nest->schedule.flattened)
        load->tensor->layout.padding = nest->schedule.lanes;
    Nest *copy = create_copy_nest(program, nest, expr->axes, load, expr);
    copy->loop_bounds.count = task_axes ? 0 : copy->loop_bounds.count;
    if (space == SPACE_GLOBAL)
        pack_before_kernel(packer, copy, is_constant);
    else
        loop_insert_before(program, packer->kernel, nest->node, loop_guard_first_tile(program, copy->node, task_axes));
    return load;
}

// Whether `load` gathers rows of a bf16 constant that is also the matrix of a linear layer, as a tied embedding is.
static bool is_tied_embedding(const Program *program, const Expr *load) {
    if (load->kind != EXPR_LOAD || load->operand_count == 0 || load->dtype != DTYPE_BF16 ||
        load->tensor->shape.rank != 2 || load->tensor->layout.panel_width || !can_pack_constant(program, load->tensor))
        return false;
    FOR_EACH (reader, load->tensor->readers)
        FOR_EACH (other, reader->loads)
            if (reader->kind == STAGE_REDUCE && other->tensor == load->tensor && other->operand_count == 0 &&
                other->index[1]->axes == reader->reduction_axes && other->index[0]->axes & ~reader->reduction_axes)
                return is_enabled(program->compiler, "share-tied-embeddings");
    return false;
}

// Returns the same load from the copy that the linear layer reads, so that the object doesn't need the original.
static const Expr *pack_tied_embedding(const Packer *packer, const Expr *load) {
    Program *program = packer->program;
    Nest model = {.domain = load->tensor->shape, .tiling = tiling_new_empty()};
    IndexMap identity = map_identity(&model.domain);
    const Expr *packed =
        create_temporary(program, &model, load->dtype, (AxisOrder){.count = 2, .axes = {1, 0}}, SPACE_GLOBAL);
    set_portable_panels(packed->tensor, MAX_VECTOR_LANES);
    const Expr *source = expr_load(program->exprs, load->tensor, identity.index, NULL);
    pack_before_kernel(packer, create_copy_nest(program, &model, AXIS(0) | AXIS(1), packed, source), true);
    return expr_load(program->exprs, packed->tensor, (Size[]){load->index[1], load->index[0]}, load->guard);
}

// Packs the largest subexpressions of `expr` that have the axes of one of their loads.
static void pack_subexprs(Packer *packer, const Expr *expr) {
    if (!expr || !expr->has_loads || !expr->axes || MAP_GET(&packer->visited, expr))
        return;
    MAP_PUT(packer->program->compiler, &packer->visited, expr, expr);
    if (is_tied_embedding(packer->program, expr)) {
        MAP_PUT(packer->program->compiler, &packer->replacements, expr, pack_tied_embedding(packer, expr));
        return;
    }
    if (is_widened_constant(packer->program, expr) && expr->axes & axis_to_set(packer->nest->schedule.vector_axis) &&
        is_packable_constant(packer, expr->operands[0])) {
        pack_subexprs(packer, expr->operands[0]);
        return;
    }
    bool spans_domain = (expr->axes | packer->nest->stacked_axis) == shape_axes(&packer->nest->domain);
    if (!spans_domain || (expr->kind == EXPR_LOAD && packer->nest->reduction_axes)) {
        ExprList subexprs = expr_flatten(packer->program->exprs, &expr, 1);
        bool has_axes_of_load = false, is_stored = true; // and not packed already
        FOR_EACH (subexpr, subexprs) {
            has_axes_of_load |= subexpr->kind == EXPR_LOAD && subexpr->axes == expr->axes;
            is_stored &= subexpr->kind != EXPR_LOAD ||
                         (subexpr->tensor->memory_space != SPACE_REGISTER && !subexpr->tensor->layout.has_dense_panels);
        }
        if (has_axes_of_load && is_stored && is_packing_profitable(packer, expr, subexprs)) {
            MAP_PUT(packer->program->compiler, &packer->replacements, expr, pack_expr(packer, expr, subexprs));
            return;
        }
    }
    for (int i = 0; i < expr->operand_count && expr->kind == EXPR_OP; i++)
        pack_subexprs(packer, expr->operands[i]);
}

// ---- Results

// A result that is strided along the vector axis is stored to scratch, and transposed from there after node `*last`.
static void unpack_result(const Packer *packer, Statement *statement, const LoopNode **last) {
    Program *program = packer->program;
    const Nest *nest = packer->nest;
    int axis = nest->schedule.vector_axis;
    if (axis == NO_AXIS || statement->accumulates || statement->target->memory_space == SPACE_REGISTER)
        return;
    Size stride = access_get_stride(program, packer->kernel, statement->target, statement->store, &nest->domain, axis);
    if (stride_is(stride, 0) || stride_is(stride, 1) ||
        is_interleaved_store(program, packer->kernel, nest, &nest->schedule, statement))
        return;
    Axes axes = shape_axes(&nest->domain) & ~(statement->kind == STAGE_REDUCE ? nest->reduction_axes : 0);
    const Expr *load = create_temporary(program, nest, statement->target->dtype,
                                        order_by_loops(&nest->schedule, axes, axis), SPACE_SCRATCH);
    load->tensor->layout.padding = nest->schedule.flattened ? 1 : nest->schedule.lanes;
    load->tensor->writer = statement->target->writer;
    const Expr *target = expr_load(program->exprs, statement->target, statement->store, NULL);
    Nest *copy = create_copy_nest(program, nest, axes, target, load);
    loop_insert_after(program, packer->kernel, *last, copy->node);
    *last = copy->node;
    statement->target = load->tensor;
    statement->store = load->index;
}

static void pack_nest(Program *program, Kernel *kernel, Nest *nest) {
    Packer packer = {.program = program, .kernel = kernel, .nest = nest};
    const Statement *first = &nest->statements.items[0];
    bool can_pack = first->kind != STAGE_SORT && first->kind != STAGE_SCATTER && !first->target->layout.panel_width &&
                    is_enabled(program->compiler, "pack-operands");
    for (int i = 0; i < nest->statements.count && can_pack; i++)
        pack_subexprs(&packer, nest->statements.items[i].value);
    nest_replace(program, nest, &packer.replacements);
    const LoopNode *last = nest->node;
    for (int i = 0; i < nest->statements.count; i++)
        unpack_result(&packer, &nest->statements.items[i], &last);
}

// Packing may invalidate the conditions for flattening. A nest with interleaved stores must keep its register block.
static void reschedule_nest(const Program *program, const Kernel *kernel, Nest *nest) {
    if (is_interleaved_block(nest, &nest->schedule)) {
        nest->schedule.flattened = 0;
        order_loops(program, kernel, nest, &nest->schedule);
    } else {
        nest->schedule = choose_register_block(program, kernel, nest, nest->schedule.vector_axis).schedule;
    }
}

void pack_operands(Program *program, Kernel *kernel) {
    NestList nests = kernel->nests;
    FOR_EACH (nest, nests)
        pack_nest(program, kernel, nest);
    FOR_EACH (nest, nests)
        if (nest->schedule.flattened && kernel->nests.count > nests.count)
            reschedule_nest(program, kernel, nest);
    schedule_copy_nests(program, kernel);
}
