// The iteration range of each loop of a nest: the tile plus any halo, clipped by the loop bounds derived from masks.
#include "passes/lower/lower.h"

Size get_range_length(const NestLowering *n, int axis) {
    Size length = size_max(size_sub(n->ranges[axis].end, n->ranges[axis].start), program_constant(n->k->program, 0));
    FOR_EACH_BIT (p, axis == n->schedule->vector_axis ? n->schedule->flattened : 0)
        length = size_mul(length, get_range_length(n, (int)p));
    return length;
}

static LoopRange get_tile_range(const NestLowering *n, int axis) {
    const KernelLowering *k = n->k;
    Size extent = n->nest->domain.sizes[axis];
    int a = tiling_find_axis(&n->nest->tiling, axis);
    if (a == NO_AXIS || n->nest->partition.row_axis & AXIS(axis))
        return (LoopRange){program_constant(n->k->program, 0), extent};
    Halo halo = n->nest->tiling.halo[a];
    int scale = tiling_get_scale(&n->nest->tiling, a);
    LoopRange range = {size_plus(size_times(k->starts[a], scale), -halo.before),
                       size_plus(size_times(size_add(k->starts[a], k->lengths[a]), scale), halo.after)};
    if (halo.before)
        range.start = size_max(range.start, program_constant(n->k->program, 0));
    if (halo.after || extent != size_times(k->kernel->axes[a].extent, scale))
        range.end = size_min(range.end, extent);
    return range;
}

// All nests of a kernel round their loop bounds alike, so that each covers what the next reads, in whole vectors.
int get_bound_alignment(const Kernel *kernel) {
    int alignment = 1;
    FOR_EACH (nest, kernel->nests)
        FOR_EACH (loop_bound, nest->loop_bounds)
            if (loop_bound.axis == nest->schedule.vector_axis)
                alignment = least_common_multiple(alignment, nest->schedule.lanes * nest->schedule.vector_count);
    return alignment;
}

// Returns the minimum extent of the axes that share `lower_bound`, so that all nests start at the same index.
static Size get_min_bounded_extent(const NestLowering *n, LoopBound lower_bound) {
    Size min_extent = n->nest->domain.sizes[lower_bound.axis];
    FOR_EACH (nest, n->k->kernel->nests)
        FOR_EACH (loop_bound, nest->loop_bounds)
            if (loop_bound_equals(loop_bound, lower_bound))
                min_extent = size_min(min_extent, nest->domain.sizes[loop_bound.axis]);
    return min_extent;
}

// At least one block remains, since a fully masked row has no zero weights: its softmax is NaN.
static void apply_loop_bound(NestLowering *n, LoopBound loop_bound, int alignment) {
    KernelLowering *k = n->k;
    Size first = k->starts[loop_bound.tiled_axis], zero = program_constant(k->program, 0);
    Size last = size_plus(size_add(first, k->lengths[loop_bound.tiled_axis]), -1);
    Size index = loop_bound.is_upper == (loop_bound.slope > 0) ? last : first;
    Size bound = size_add(size_times(index, loop_bound.slope), loop_bound.offset);
    if (!loop_bound.is_upper)
        bound = size_min(bound, size_plus(get_min_bounded_extent(n, loop_bound), -1));
    Size blocks = size_max(size_div(bound, program_constant(k->program, alignment)), zero);
    Inst *block_count = emit_kernel_size(k, size_plus(blocks, loop_bound.is_upper));
    if (loop_bound.guard)
        block_count = emit_select(n->b, emit_load(n->b, TYPE_MASK, emit_tensor_address(k, loop_bound.guard), NULL),
                                  block_count, emit_i64(n->b, loop_bound.is_upper ? SIZE_LIMIT / alignment : 0));
    bound = size_times(bind_new_symbol(k, block_count, (Interval){0, SIZE_LIMIT / alignment}), alignment);
    LoopRange *range = &n->ranges[loop_bound.axis];
    if (loop_bound.is_upper)
        range->end = size_min(range->end, bound);
    else
        range->start = size_max(range->start, bound);
}

void compute_loop_ranges(NestLowering *n, int alignment) {
    for (int p = 0; p < n->nest->domain.rank; p++) {
        n->ranges[p] = get_tile_range(n, p);
        n->index[p] = n->ranges[p].start;
    }
    FOR_EACH (loop_bound, n->nest->loop_bounds)
        apply_loop_bound(n, loop_bound, alignment);
}
