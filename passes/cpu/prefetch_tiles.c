// A contraction leaves the memory bus idle, and the nests around it, which pack its operands or map its results, wait
// for memory. So each of its register blocks prefetches a few lines of what those nests access next: later in this
// tile, or in the next one.
#include "passes/cpu/schedule.h"

typedef struct TilePrefetchPlanner {
    Program *program;
    Kernel *kernel;
    Map visited_tensors;
} TilePrefetchPlanner;

static bool can_issue(const Nest *nest) {
    return can_prefetch_in_contraction(nest) && !nest->contraction.has_dot_products &&
           !nest_find_ancestor(nest, LOOP_IF_FIRST_TILE);
}

// The index of the last contraction that runs before nest `reader`, in this tile or else the previous one. Or -1.
static int find_issuer(NestList nests, int reader) {
    reader -= nest_is_epilogue(nests.items[reader]);
    for (int distance = 1; distance <= nests.count; distance++) {
        int index = (reader - distance + nests.count) % nests.count;
        if (can_issue(nests.items[index]))
            return index;
    }
    return -1;
}

static Size get_stride(const TilePrefetchPlanner *planner, const TilePrefetch *prefetch, int axis) {
    return access_get_stride(planner->program, planner->kernel, prefetch->tensor, prefetch->index,
                             &prefetch->nest->domain, axis);
}

// Returns `axis`, and the axes among `candidates` that continue it at the same stride in one tile.
static Axes extend_axis(const TilePrefetchPlanner *planner, const TilePrefetch *prefetch, int axis, Axes candidates) {
    const Nest *nest = prefetch->nest;
    if (nest_estimate_extent(planner->kernel, nest, axis) < size_estimate(nest->domain.sizes[axis]))
        return AXIS(axis);
    Size end = size_mul(get_stride(planner, prefetch, axis), nest->domain.sizes[axis]);
    FOR_EACH_BIT (p, candidates & ~AXIS(axis))
        if (get_stride(planner, prefetch, (int)p) == end)
            return AXIS(axis) | extend_axis(planner, prefetch, (int)p, candidates & ~AXIS(axis));
    return AXIS(axis);
}

static int find_min_stride_axis(const TilePrefetchPlanner *planner, const TilePrefetch *prefetch, Axes candidates) {
    int best = NO_AXIS;
    FOR_EACH_BIT (p, candidates)
        if (best == NO_AXIS ||
            size_estimate(get_stride(planner, prefetch, (int)p)) < size_estimate(get_stride(planner, prefetch, best)))
            best = (int)p;
    return best;
}

// Describes the access as evenly spaced spans, which may cover only a part of it. False if it has no contiguous axis.
static bool find_spans(const TilePrefetchPlanner *planner, TilePrefetch *prefetch) {
    Axes axes = 0;
    FOR_EACH_BIT (p, access_get_axes(prefetch->tensor, prefetch->index)) {
        if (!get_stride(planner, prefetch, (int)p))
            return false;
        axes |= nest_estimate_extent(planner->kernel, prefetch->nest, (int)p) > 1 ? AXIS(p) : 0;
    }
    int inner = find_min_stride_axis(planner, prefetch, axes);
    if (inner == NO_AXIS || !stride_is(get_stride(planner, prefetch, inner), 1))
        return false;
    prefetch->span_axes = extend_axis(planner, prefetch, inner, axes);
    axes &= ~prefetch->span_axes;
    prefetch->row_axis = find_min_stride_axis(planner, prefetch, axes);
    prefetch->row_axes = axes ? extend_axis(planner, prefetch, prefetch->row_axis, axes) : 0;
    return true;
}

static bool is_prefetched_by_steps(const Kernel *kernel, const Tensor *tensor) {
    FOR_EACH (nest, kernel->nests)
        FOR_EACH (prefetch, nest->prefetches)
            if (prefetch.tensor == tensor && (prefetch.is_next_panel || prefetch.is_next_span))
                return true;
    return false;
}

static void plan_access(TilePrefetchPlanner *planner, int reader, Tensor *tensor, const Size *index) {
    const Program *program = planner->program;
    NestList nests = planner->kernel->nests;
    TilePrefetch prefetch = {nests.items[reader], tensor, index, .next_axis = NO_AXIS};
    int issuer = find_issuer(nests, reader), next_tile_axis = find_next_tile_axis(planner->kernel);
    if (issuer < 0 || tensor->memory_space != SPACE_GLOBAL || tensor->layout.panel_width ||
        MAP_GET(&planner->visited_tensors, tensor))
        return;
    MAP_PUT(program->compiler, &planner->visited_tensors, tensor, tensor);
    if (tensor_estimate_bytes(tensor) <= (double)program->target->l2_bytes / 2 ||
        is_prefetched_by_steps(planner->kernel, tensor) || !has_direct_address(program, tensor, index) ||
        !find_spans(planner, &prefetch))
        return;
    if (issuer >= reader - nest_is_epilogue(prefetch.nest)) {
        if (next_tile_axis == NO_AXIS || nest_find_ancestor(prefetch.nest, LOOP_IF_FIRST_TILE))
            return;
        prefetch.next_axis = prefetch.nest->tiling.axis[next_tile_axis];
        if (!(access_get_axes(tensor, index) & axis_to_set(prefetch.next_axis)))
            return;
    }
    APPEND(program->compiler, nests.items[issuer]->tile_prefetches, prefetch);
}

// Otherwise most accesses hit a cache, and the cursors cost more than they save.
static bool may_access_dram(const Program *program) {
    double bytes = 0;
    FOR_EACH (tensor, program->tensors) {
        bytes += tensor_estimate_bytes(tensor);
        if (bytes > (double)program->target->l3_bytes / 2)
            return true;
    }
    return false;
}

void prefetch_tiles(Program *program, Kernel *kernel) {
    if (program->target->lacks_cache_hints || program->target->is_fallback || !may_access_dram(program))
        return;
    TilePrefetchPlanner planner = {program, kernel, {0}};
    for (int n = 0; n < kernel->nests.count; n++) {
        const Nest *nest = kernel->nests.items[n];
        if (nest->partition.row_axis || nest->loop_bounds.count)
            continue;
        FOR_EACH (load, nest->exprs)
            if (load->kind == EXPR_LOAD)
                plan_access(&planner, n, load->tensor, load->index);
        FOR_EACH (statement, nest->statements)
            if (!statement.accumulates)
                plan_access(&planner, n, statement.target, statement.store);
    }
}
