// Emits a register block's prefetches of the memory that later blocks will use.
#include "passes/cpu/lower/lower.h"

#include <math.h>

// Only an access to a later row may read its index from a tensor, and that has to be read within the tile.
static Size advance_index(const NestLowering *n, const Prefetch *prefetch, Size index) {
    int axis = prefetch->axis;
    if (prefetch->distance == 0)
        return size_add(index, n->k->lengths[tiling_find_axis(&n->nest->tiling, axis)]);
    index = size_plus(index, prefetch->distance);
    bool is_direct = get_element_stride(n, prefetch->tensor, prefetch->index, axis);
    return is_direct ? index : size_min(index, size_plus(n->ranges[axis].end, -1));
}

// `ahead` is a copy of the current block's state, whose indices are advanced to the prefetched block.
static void prefetch_access(NestLowering ahead, const Prefetch *prefetch) {
    const Schedule *schedule = ahead.schedule;
    if (prefetch->axis != NO_AXIS) {
        ahead.index[prefetch->axis] = advance_index(&ahead, prefetch, ahead.index[prefetch->axis]);
        for (int iteration = 0; iteration < ahead.unroll_factor && prefetch->axis == schedule->unroll_axis; iteration++)
            ahead.unrolled_index[iteration] = advance_index(&ahead, prefetch, ahead.unrolled_index[iteration]);
    }
    int lanes = ahead.vectors * schedule->lanes, rows = prefetch->is_transposed ? lanes : ahead.unroll_factor;
    int bytes = (prefetch->is_transposed ? ahead.unroll_factor : lanes) * dtype_bytes(prefetch->tensor->dtype);
    for (int row = 0; row < rows; row++) {
        if (prefetch->is_transposed && row > 0)
            ahead.index[schedule->vector_axis] = size_plus(ahead.index[schedule->vector_axis], 1);
        UnrollPosition position = {0, prefetch->is_transposed ? 0 : row};
        Inst *address = emit_element_address(&ahead, prefetch->tensor, prefetch->index, position);
        for (int offset = 0; offset < bytes; offset += CACHE_LINE)
            (prefetch->bypasses_l1 ? emit_l2_prefetch : emit_prefetch)(
                ahead.b, emit_address(ahead.b, address, emit_i64(ahead.b, offset), 1));
    }
}

// Returns `index` as an opaque value, so that the builder can't hoist it or its users out of the current branch.
static Size pin_index(NestLowering *n, Size index) {
    Inst *value = emit_get(n->b, emit_variable(n->b, emit_kernel_size(n->k, index)));
    return bind_new_symbol(n->k, value, (Interval){0, SIZE_LIMIT});
}

// The position of the current iteration among all those of the loops inside the one along some axis.
typedef struct LoopProgress {
    Size pass, pass_count; // of the parallel loops
    Size step, step_count; // of the reduction loops
} LoopProgress;

// Returns the current point's offset in the tile along `axis`, and sets `*length`. Collapsed axes count as part of it.
static Size get_offset_in_tile(const NestLowering *n, const NestLowering *tile, int axis, Size *length) {
    Axes axes = axis == n->schedule->unroll_axis ? schedule_unroll_axes(n->schedule) : AXIS(axis);
    Size offset = program_constant(n->k->program, 0);
    *length = program_constant(n->k->program, 1);
    FOR_EACH_BIT (p, axes) {
        Size index = axes & n->schedule->collapsed ? n->collapsed_index[p][0] : n->index[p];
        offset = size_add(size_mul(offset, get_range_length(tile, (int)p)), size_sub(index, tile->ranges[p].start));
        *length = size_mul(*length, get_range_length(tile, (int)p));
    }
    return offset;
}

static LoopProgress measure_progress(const NestLowering *n, int outer_axis) {
    const Schedule *schedule = n->schedule;
    const Program *program = n->k->program;
    Size zero = program_constant(program, 0), one = program_constant(program, 1);
    LoopProgress progress = {zero, one, zero, one};
    NestLowering tile = *n;
    compute_loop_ranges(&tile, 1);
    for (int level = schedule->loop_count - 1; level >= 0 && schedule->loops[level] != outer_axis; level--) {
        int axis = schedule->loops[level];
        if (schedule->collapsed & AXIS(axis))
            continue;
        bool is_reduction = n->nest->reduction_axes & AXIS(axis);
        Size *position = is_reduction ? &progress.step : &progress.pass;
        Size *count = is_reduction ? &progress.step_count : &progress.pass_count;
        Size loop_step = program_constant(program, get_loop_step(schedule, axis)), length;
        Size iteration = size_div(get_offset_in_tile(n, &tile, axis, &length), loop_step);
        *position = size_add(*position, size_mul(iteration, *count));
        *count = size_mul(*count, size_ceil_div(length, loop_step));
    }
    return progress;
}

// Spreads the prefetches of the next panel evenly over all steps of all the passes over the current one.
static void prefetch_next_panel(NestLowering *n, const Prefetch *prefetch) {
    const Program *program = n->k->program;
    int element_bytes = dtype_bytes(prefetch->tensor->dtype), width = get_loop_step(n->schedule, prefetch->axis);
    NestLowering next = *n;
    FOR_EACH_BIT (p, n->nest->reduction_axes)
        next.index[p] = program_constant(program, 0);
    next.index[prefetch->axis] = size_plus(n->index[prefetch->axis], width);
    if (prefetch->axis == n->schedule->unroll_axis)
        next.unrolled_index[0] = next.index[prefetch->axis];
    Inst *panel = emit_element_address(&next, prefetch->tensor, prefetch->index, (UnrollPosition){0, 0});

    LoopProgress progress = measure_progress(n, prefetch->axis);
    Size pass_count = size_max(progress.pass_count, program_constant(program, 1));
    Size stride = size_ceil_div(program_constant(program, (int64_t)width * element_bytes), pass_count);
    if (!size_is_constant(stride))
        stride = bind_size(n->k, stride, 1, (int64_t)width * element_bytes);
    // The steps of an unrolled loop share one address. Each prefetches the lines that begin in its part.
    int64_t unrolled_step = MAX(progress.step->constant, 0);
    Size position = size_add(size_mul(progress.pass, progress.step_count), size_plus(progress.step, -unrolled_step));
    Inst *address = emit_address(n->b, panel, emit_kernel_size(n->k, size_mul(stride, position)), 1);
    double pass_estimate = estimate_panel_passes(n->k->kernel, n->nest, prefetch->axis);
    double lines_per_step = width * element_bytes / pass_estimate / CACHE_LINE;
    int64_t end = (int64_t)ceil((double)(unrolled_step + 1) * lines_per_step);
    for (int64_t line = (int64_t)ceil((double)unrolled_step * lines_per_step); line < end; line++)
        emit_prefetch(n->b, emit_address(n->b, address, emit_i64(n->b, line * CACHE_LINE), 1));
}

static void prefetch_next_span(NestLowering *n, const Prefetch *prefetch) {
    NestLowering next = *n;
    compute_loop_ranges(&next, 1);
    for (int p = 0; p < n->nest->domain.rank; p++)
        next.index[p] = p == prefetch->axis ? next.ranges[p].end : next.ranges[p].start;
    Size index[MAX_RANK];
    for (int d = 0; d < prefetch->tensor->shape.rank; d++)
        index[d] = size_substitute_indices(prefetch->index[d], next.index);
    Inst *span = emit_element_address(n, prefetch->tensor, index, (UnrollPosition){0, 0});
    LoopProgress progress = measure_progress(n, NO_AXIS);
    Size step = size_add(size_mul(progress.pass, progress.step_count), progress.step);
    emit_prefetch(n->b, emit_address(n->b, span, emit_kernel_size(n->k, size_times(step, prefetch->distance)), 1));
}

// For L3 hits, most prefetches of rows cost more than they save.
static bool is_row_prefetch(const Prefetch *prefetch, bool exceeds_cache) {
    return !prefetch->is_next_panel && !prefetch->is_next_span &&
           (exceeds_cache ? !prefetch->is_for_store : prefetch->hides_l3_latency);
}

static void prefetch_rows(NestLowering *n, bool exceeds_cache) {
    NestLowering block = *n;
    block.hoisted = block.values = (Map){0};
    int innermost = n->schedule->loops[n->schedule->loop_count - 1];
    block.index[innermost] = pin_index(n, n->index[innermost]);
    for (int iteration = 0; iteration < n->unroll_factor && innermost == n->schedule->unroll_axis; iteration++)
        block.unrolled_index[iteration] = size_plus(block.index[innermost], iteration);
    FOR_EACH (prefetch, n->nest->prefetches)
        if (is_row_prefetch(&prefetch, exceeds_cache))
            prefetch_access(block, &prefetch);
}

void prefetch_block(NestLowering *n) {
    bool has_dram_rows = false, has_l3_rows = false;
    FOR_EACH (prefetch, n->nest->prefetches) {
        if (prefetch.is_next_panel)
            prefetch_next_panel(n, &prefetch);
        else if (prefetch.is_next_span)
            prefetch_next_span(n, &prefetch);
        has_dram_rows |= is_row_prefetch(&prefetch, true);
        has_l3_rows |= is_row_prefetch(&prefetch, false) && !n->k->program->target->is_fallback;
    }
    Inst *branch = n->k->exceeds_cache && (has_dram_rows || has_l3_rows) ? begin_if(n->b, n->k->exceeds_cache) : NULL;
    if (branch && has_dram_rows)
        prefetch_rows(n, true);
    if (branch && has_l3_rows)
        begin_else(n->b, branch);
    if (has_l3_rows)
        prefetch_rows(n, false);
    if (branch)
        end_if(n->b, branch);
}

static void prefetch_large_access(NestLowering *n, Tensor *tensor, const Size *index) {
    Axes block_axes = n->vector_axes | schedule_unroll_axes(n->schedule), axes = access_get_axes(tensor, index);
    if (tensor->memory_space == SPACE_GLOBAL && (axes & block_axes) == block_axes &&
        tensor_estimate_bytes(tensor) > (double)n->k->program->target->l2_bytes / 4)
        prefetch_access(*n, &(Prefetch){.tensor = tensor, .index = index, .axis = NO_AXIS});
}

// The block's rows may be far apart, so that each would miss the cache after the reduction, with no work to overlap.
void prefetch_epilogue(NestLowering *n) {
    enum { MIN_REDUCTION_STEPS = 32 }; // empirical: fewer don't hide a miss
    const Nest *nest = n->nest;
    if (nest->node->children.count == 0 || !is_enabled(n->b->compiler, "prefetch-epilogues") ||
        nest_estimate_points(n->k->kernel, nest, nest->reduction_axes) < MIN_REDUCTION_STEPS)
        return;
    const Nest *epilogue = nest->node->children.items[0]->nest;
    FOR_EACH (load, epilogue->exprs)
        if (load->kind == EXPR_LOAD)
            prefetch_large_access(n, load->tensor, load->index);
    FOR_EACH (statement, epilogue->statements)
        prefetch_large_access(n, statement.target, statement.store);
}
