// The order of a nest's loops, given its vector axis and its unroll axis.
#include "passes/cpu/schedule.h"

enum { MAX_REUSE_STEPS = 16 }; // empirical, as are the thresholds in the functions below

static void add_loops(Schedule *schedule, Axes axes) {
    FOR_EACH_BIT (p, axes)
        schedule->loops[schedule->loop_count++] = (int)p;
}

// A reduction's loops may be reordered, and one with a low trip count is inefficient as the innermost.
static Axes choose_innermost_reduction_axis(const Kernel *kernel, const Nest *nest, Axes reduced) {
    int best = NO_AXIS;
    FOR_EACH_BIT (p, reduced)
        if (best == NO_AXIS ||
            nest_estimate_extent(kernel, nest, (int)p) >= MIN(8, nest_estimate_extent(kernel, nest, best)))
            best = (int)p;
    return axis_to_set(best);
}

// Whether the vector loop goes outside the unrolled one. A contraction rereads the operand that the inner of the two
// traverses, so that has to stay in cache. The other operand's block is invariant there, which helps if it fits in L1.
static bool is_vector_loop_outer(const Program *program, const Kernel *kernel, const Nest *nest,
                                 const Schedule *schedule) {
    if (schedule->transposes)
        return nest->statements.items[0].target->layout.panel_width != 0;
    if (schedule->unroll_axis == NO_AXIS || !nest->contraction.reuses_loads)
        return false;
    if (nest->contraction.has_dot_products) // a panel is a few KB, and so is a block of rows
        return true;
    double reduction_bytes =
        nest_estimate_points(kernel, nest, nest->reduction_axes) * dtype_bytes(nest->statements.items[0].target->dtype);
    double rows = nest_estimate_points(kernel, nest, schedule_unroll_axes(schedule));
    double columns = nest_estimate_extent(kernel, nest, schedule->vector_axis);
    const Target *target = program->target;
    if (columns * reduction_bytes <= (double)target->l1_bytes / 2)
        return false;
    bool block_fits = reduction_bytes * schedule->lanes * schedule->vector_count <= (double)target->l1_bytes / 2;
    return rows <= columns || (block_fits && rows * reduction_bytes <= (double)target->l2_bytes / 2);
}

// The short axes along which a contraction's largest operand is invariant. Their loops go inside, to reuse it from L1.
static Axes find_reuse_axes(const Program *program, const Kernel *kernel, const Nest *nest, Axes candidates) {
    if (!candidates || !nest->contraction.reuses_loads)
        return 0;
    const Expr *largest = NULL;
    FOR_EACH (expr, nest->exprs)
        if (expr->kind == EXPR_LOAD && (!largest || nest_estimate_points(kernel, nest, expr->axes) >
                                                        nest_estimate_points(kernel, nest, largest->axes)))
            largest = expr;
    double bytes = nest_estimate_points(kernel, nest, largest->axes & ~candidates) * dtype_bytes(largest->dtype);
    Axes axes = candidates & ~largest->axes;
    bool is_short = nest_estimate_points(kernel, nest, axes) <= MAX_REUSE_STEPS;
    return bytes > (double)program->target->l1_bytes && is_short ? axes : 0;
}

// The short reduction axes, as in a convolution's window, that are cheaper fully unrolled than as loops.
static Axes find_window_axes(const Program *program, const Nest *nest, Axes reduced) {
    enum { MAX_WINDOW_EXTENT = 7, MAX_WINDOW_STEPS = 9, MAX_BODY_EXPRS = 8 }; // they bound code size
    if (nest->statements.items[0].kind != STAGE_REDUCE || nest->exprs.count > MAX_BODY_EXPRS ||
        program->target->is_fallback || !is_enabled(program->compiler, "unroll-windows"))
        return 0;
    Axes window = 0;
    for (int64_t p = nest->domain.rank - 1, steps = 1; p >= 0; p--) {
        if (!(reduced & AXIS(p)))
            continue;
        Size extent = nest->domain.sizes[p];
        if (!size_is_constant(extent) || extent->constant > MAX_WINDOW_EXTENT ||
            tiling_find_axis(&nest->tiling, (int)p) != NO_AXIS || (steps *= extent->constant) > MAX_WINDOW_STEPS)
            break;
        window |= AXIS(p);
    }
    return window;
}

// Whether the nest packs panels by gathering. It then fills one panel at a time, and so reads few rows at once.
static bool gathers_panels(const Program *program, const Kernel *kernel, const Nest *nest, const Schedule *schedule) {
    const Statement *first = &nest->statements.items[0];
    const Expr *load = first->value;
    return first->target->layout.panel_width && load->kind == EXPR_LOAD && schedule->vector_axis != NO_AXIS &&
           schedule->unroll_axis == NO_AXIS &&
           !is_dense_stride(
               access_get_stride(program, kernel, load->tensor, load->index, &nest->domain, schedule->vector_axis)) &&
           is_enabled(program->compiler, "gather-by-panels");
}

void order_loops(const Program *program, const Kernel *kernel, const Nest *nest, Schedule *schedule) {
    Axes all = shape_axes(&nest->domain) & ~schedule->flattened, reduced = all & nest->reduction_axes;
    Axes vector = axis_to_set(schedule->vector_axis), unrolled = schedule_unroll_axes(schedule);
    schedule->loop_count = 0;
    Axes others = all & ~(reduced | vector | unrolled), reuse_axes = find_reuse_axes(program, kernel, nest, others);
    if (nest->statements.items[0].kind == STAGE_SCATTER) { // a whole row at a time, with the rows in order
        add_loops(schedule, all & ~vector);
        add_loops(schedule, vector);
        return;
    }
    if (gathers_panels(program, kernel, nest, schedule)) {
        add_loops(schedule, vector);
        add_loops(schedule, all & ~vector);
        return;
    }
    add_loops(schedule, others & ~reuse_axes);
    bool vectors_first = !(vector & reduced) && is_vector_loop_outer(program, kernel, nest, schedule);
    add_loops(schedule, vectors_first ? vector : unrolled);
    add_loops(schedule, vectors_first ? unrolled : vector & ~reduced);
    add_loops(schedule, reuse_axes);
    schedule->window_axes = vector & reduced ? 0 : find_window_axes(program, nest, reduced);
    Axes innermost =
        vector & reduced ? vector : choose_innermost_reduction_axis(kernel, nest, reduced & ~schedule->window_axes);
    add_loops(schedule, reduced & ~(innermost | schedule->window_axes));
    add_loops(schedule, innermost);
    add_loops(schedule, schedule->window_axes);
}
