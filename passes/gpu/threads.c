// Maps a nest's iterations to a block's threads, so that a warp's accesses are coalesced and as wide as possible.
#include "passes/gpu/schedule.h"

enum { BYTES_IN_FLIGHT = 64, MAX_UNROLLED_COST = 400 }; // estimates for one thread; the cost is in issue slots

AccessList collect_loads(const Program *program, ExprList exprs) {
    AccessList accesses = {0};
    FOR_EACH (expr, exprs)
        if (expr->kind == EXPR_LOAD && expr->tensor->memory_space != SPACE_REGISTER)
            APPEND(program->compiler, accesses, (Access){expr->tensor, expr->index, false});
    return accesses;
}

// The relative cost of leaving `access` uncoalesced or scalar.
static double get_access_weight(const Kernel *kernel, const Nest *nest, Access access) {
    enum { GLOBAL_WEIGHT = 4 }; // relative to shared memory; an estimate, as is the weight of a store
    Axes varying_axes = access_get_axes(access.tensor, access.index);
    double bytes = nest_estimate_points(kernel, nest, varying_axes) * dtype_bytes(access.tensor->dtype);
    return bytes * (access.tensor->memory_space == SPACE_GLOBAL ? GLOBAL_WEIGHT : 1) * (access.is_store ? 1.5 : 1);
}

int find_fastest_axis(const Program *program, const Kernel *kernel, const Nest *nest, AccessList accesses,
                      Axes candidates) {
    int best_axis = NO_AXIS;
    double max_weight = 0;
    FOR_EACH_BIT (p, candidates) {
        double weight = 0;
        FOR_EACH (access, accesses) {
            Size stride = access_get_stride(program, kernel, access.tensor, access.index, &nest->domain, (int)p);
            if (stride && size_is_constant(stride) && stride->constant)
                weight += get_access_weight(kernel, nest, access) / (double)MAX(stride->constant, -stride->constant);
        }
        if (weight >= max_weight) {
            best_axis = (int)p;
            max_weight = weight;
        }
    }
    return best_axis;
}

// False if some vectors are provably misaligned. Alignment that depends on run-time sizes is tested in the kernel.
static bool may_be_aligned(const Program *program, const Kernel *kernel, const Nest *nest, Access access, int axis,
                           int lanes) {
    Size offset = tensor_get_offset(program, kernel, access.tensor, access.index, NULL);
    Size base_offset = size_sub(offset, size_index(axis, nest->domain.sizes[axis]));
    for (const Term *term = base_offset->terms; term < base_offset->terms + base_offset->term_count; term++)
        if (term->degree == 1 && term->factors[0]->size->axes && term->coefficient % lanes)
            return false;
    return base_offset->constant % lanes == 0;
}

static bool is_vectorization_profitable(const Program *program, const Kernel *kernel, const Nest *nest,
                                        AccessList accesses, int axis, int lanes) {
    double benefit = 0;
    FOR_EACH (access, accesses) {
        Size stride = access_get_stride(program, kernel, access.tensor, access.index, &nest->domain, axis);
        int bytes = lanes * dtype_bytes(access.tensor->dtype);
        if (stride && size_is(stride, 0))
            continue;
        if (bytes > 2 * ACCESS_BYTES || (access.is_store && !stride))
            return false;
        bool is_vector_access = stride && size_is(stride, 1) && bytes <= ACCESS_BYTES &&
                                may_be_aligned(program, kernel, nest, access, axis, lanes);
        benefit += get_access_weight(kernel, nest, access) * (is_vector_access ? 1 : -1);
    }
    Size extent = nest->domain.sizes[axis];
    int k = tiling_find_axis(&nest->tiling, axis);
    bool has_remainder =
        size_is_constant(extent) && extent->constant % lanes && extent->constant < (int64_t)WARP_SIZE * lanes;
    return benefit > 0 && !has_remainder && nest_estimate_extent(kernel, nest, axis) >= lanes &&
           (k == NO_AXIS || !nest->tiling.halo[k].before);
}

int choose_lanes(const Program *program, const Kernel *kernel, const Nest *nest, AccessList accesses, int axis) {
    int lanes = axis == NO_AXIS || !is_enabled(program->compiler, "vectorize-accesses") ? 1 : MAX_THREAD_LANES;
    while (lanes > 1 && !is_vectorization_profitable(program, kernel, nest, accesses, axis, lanes))
        lanes /= 2;
    return lanes;
}

// An MMA nest is excluded, because lowering chooses a vector width for each of its operands.
static bool can_vectorize(const Kernel *kernel, const Nest *nest, int axis) {
    const Statement *first = nest->statements.items;
    if (first->kind != STAGE_SCATTER)
        return first->kind != STAGE_SORT && nest_estimate_points(kernel, nest, ~(Axes)0) > BLOCK_THREADS &&
               !nest_is_mma(kernel, nest);
    for (int d = 0; d < first->target->shape.rank && axis != NO_AXIS; d++)
        if (index_get_axis(first->store[d]) == axis)
            return !scatter_is_atomic(first->op, first->target->dtype) &&
                   !(first->predicate && first->predicate->axes & AXIS(axis));
    return false;
}

// A row of run-time length may be far longer than its hint, except in a plan that is only for sizes near the hints.
static double estimate_vectors_per_thread(const Program *program, const Kernel *kernel, const Nest *nest, int lanes) {
    Size row_length = shape_elements_along(program->graph->sizes, &nest->domain, ~tiling_get_axes(&nest->tiling));
    if ((!size_is_constant(row_length) && !program->variant.condition) ||
        !is_enabled(program->compiler, "limit-unrolling"))
        return MAX_UNROLL_FACTOR;
    return nest_estimate_points(kernel, nest, ~(Axes)0) / lanes / BLOCK_THREADS;
}

// Keeps enough loads in flight to hide memory latency, within a limit on the size of the loop body.
static int choose_unroll_factor(const Program *program, const Kernel *kernel, const Nest *nest, int axis, int lanes) {
    double max_factor = MIN(estimate_vectors_per_thread(program, kernel, nest, lanes), MAX_UNROLL_FACTOR);
    int bytes = 0, cost = 0, factor = 1;
    FOR_EACH (expr, nest->exprs) {
        cost += expr_cost(expr) * MAX(dtype_bytes(expr->dtype) / 4, 1);
        if (expr->kind == EXPR_LOAD && expr->axes & axis_to_set(axis))
            bytes += lanes * dtype_bytes(expr->dtype);
    }
    while (factor < max_factor && is_enabled(program->compiler, "batch-loads") &&
           2 * factor * bytes <= BYTES_IN_FLIGHT && 2 * factor * lanes * cost <= MAX_UNROLLED_COST)
        factor *= 2;
    return factor;
}

static void map_nest_to_threads(const Program *program, const Kernel *kernel, Nest *nest) {
    Axes axes = shape_axes(&nest->domain);
    AccessList accesses = collect_loads(program, nest->exprs);
    FOR_EACH (statement, nest->statements)
        if (statement.kind != STAGE_REDUCE && statement.target->memory_space != SPACE_REGISTER)
            APPEND(program->compiler, accesses, (Access){statement.target, statement.store, true});
    Axes sequential_axes = nest->statements.items[0].kind == STAGE_SCATTER ? nest->reduction_axes : 0;
    Axes candidates = nest_is_chained_scan(nest) ? nest->reduction_axes : axes & ~sequential_axes;
    if (nest_is_partitioned_scatter(nest) && candidates & ~nest->statements.items[0].predicate->axes)
        candidates &= ~nest->statements.items[0].predicate->axes;
    int fastest = find_fastest_axis(program, kernel, nest, accesses, candidates);
    Schedule *schedule = &nest->schedule;
    *schedule = (Schedule){.vector_count = 1, .unroll_axis = NO_AXIS};
    bool is_vectorized = !kernel->is_for_message && can_vectorize(kernel, nest, fastest);
    schedule->lanes = is_vectorized ? choose_lanes(program, kernel, nest, accesses, fastest) : 1;
    schedule->vector_axis = schedule->lanes > 1 ? fastest : NO_AXIS;
    schedule->unroll_factor =
        kernel->is_for_message ? 1 : choose_unroll_factor(program, kernel, nest, fastest, schedule->lanes);
    FOR_EACH_BIT (p, axes & ~axis_to_set(fastest))
        schedule->loops[schedule->loop_count++] = (int8_t)p;
    if (fastest != NO_AXIS)
        schedule->loops[schedule->loop_count++] = (int8_t)fastest;
}

void map_to_threads(Program *program, Kernel *kernel) {
    FOR_EACH (nest, kernel->nests)
        map_nest_to_threads(program, kernel, nest);
}

int get_innermost_axis(const Nest *nest) {
    return nest->schedule.loop_count ? nest->schedule.loops[nest->schedule.loop_count - 1] : NO_AXIS;
}
