// Software prefetching, for accesses that hardware prefetchers miss: those only follow a contiguous span being read.
#include "passes/cpu/schedule.h"

#include <math.h>
#include <string.h>

// Empirical: the prefetch distance, and the span length from which hardware prefetching suffices.
static const double PREFETCH_DISTANCE_BYTES = 1024, HARDWARE_PREFETCH_SPAN_BYTES = 8192;
enum { MIN_SPAN_BYTES_PER_STEP = 2 }; // empirical: with less, the wait for memory is short anyway

typedef struct PrefetchPlanner {
    Program *program;
    Kernel *kernel;
    int next_tile_axis; // the kernel's axis along which one tile follows another, or NO_AXIS
    Map cached_tensors; // the tensors that the tile already has in cache
} PrefetchPlanner;

static Size get_stride(const PrefetchPlanner *planner, const Nest *nest, Prefetch access, int axis) {
    return access_get_stride(planner->program, planner->kernel, access.tensor, access.index, &nest->domain, axis);
}

static bool is_contiguous(const PrefetchPlanner *planner, const Nest *nest, Prefetch access, int axis) {
    return axis != NO_AXIS && stride_is(get_stride(planner, nest, access, axis), 1);
}

// Whether the address depends only on loop indices. An index loaded from a tensor is unavailable beyond the tile.
bool has_direct_address(const Program *program, const Tensor *tensor, const Size *index) {
    SizeList symbols = {0};
    for (int d = 0; d < tensor->shape.rank; d++)
        size_collect_symbols(index[d], &symbols);
    FOR_EACH (symbol, symbols)
        if (expr_get_symbol_source(program->exprs, size_as_atom(symbol)))
            return false;
    return true;
}

int find_next_tile_axis(const Kernel *kernel) {
    for (int k = kernel->axis_count - 1; k >= 0; k--)
        if (kernel->axes[k].estimated_tile_size < size_estimate(kernel->axes[k].extent))
            return k;
    return NO_AXIS;
}

// ---- Across nests. Otherwise one nest of a kernel stalls on memory, and the others leave the bandwidth unused.

// Whether the blocks of `issuer` cover the elements of `reader`'s access, one contiguous vector at a time.
static bool can_prefetch_for(const PrefetchPlanner *planner, const Nest *issuer, const Nest *reader, Prefetch access) {
    if (issuer == reader || nest_find_ancestor(issuer, LOOP_IF_FIRST_TILE) || issuer->partition.row_axis ||
        issuer->schedule.transposes || issuer->domain.rank != reader->domain.rank ||
        shape_axes(&issuer->domain) != shape_axes(&reader->domain) ||
        memcmp(issuer->tiling.axis, reader->tiling.axis, sizeof issuer->tiling.axis) != 0)
        return false;
    double ratio = nest_estimate_points(planner->kernel, issuer, ~(Axes)0) /
                   nest_estimate_points(planner->kernel, reader, ~(Axes)0);
    const Schedule *schedule = &issuer->schedule;
    int axis = schedule->vector_axis != NO_AXIS ? schedule->vector_axis : schedule->loops[schedule->loop_count - 1];
    return ratio > 0.8 && ratio < 1.25 && is_contiguous(planner, reader, access, axis);
}

// Whether the nest is bound by an operation such as `exp`. Prefetches from L3 would delay loads that miss L1.
static bool can_hide_l3_latency(const PrefetchPlanner *planner, const Nest *nest) {
    FOR_EACH (expr, nest->exprs)
        if (expr->kind == EXPR_OP && op_has_long_latency(expr->op) && expr->axes == shape_axes(&nest->domain))
            return is_enabled(planner->program->compiler, "prefetch-from-l3");
    return false;
}

// How many times the nest's tile is too large to stay in L1 beside those of other tensors and the next tile's
// prefetches. Infinite if run-time rows may make it so.
static double estimate_l1_overflow(const Program *program, const Kernel *kernel, const Nest *nest) {
    enum { L1_TILES = 4 }; // empirical
    if (kernel_has_contraction(kernel) || shape_count_dynamic_dims(&nest->domain, ~tiling_get_axes(&nest->tiling)) ||
        !is_enabled(program->compiler, "prefetch-small-tiles"))
        return INFINITY;
    double bytes = nest_estimate_points(kernel, nest, ~(Axes)0) * dtype_bytes(nest->statements.items[0].target->dtype);
    return bytes * L1_TILES / (double)program->target->l1_bytes;
}

void shrink_tiles_for_prefetch(const Program *program, Kernel *kernel) {
    if (kernel->axis_count != 1 || kernel->nests.count < 2 || program->target->lacks_cache_hints)
        return;
    TileAxis *axis = &kernel->axes[0];
    FOR_EACH (nest, kernel->nests) {
        double overflow = estimate_l1_overflow(program, kernel, nest);
        bool reduces_rows =
            nest->reduction_axes & axis_to_set(nest->schedule.vector_axis) & ~tiling_get_axes(&nest->tiling);
        if (reduces_rows && overflow > 1 && overflow <= axis->estimated_tile_size)
            axis->estimated_tile_size = floor(axis->estimated_tile_size / overflow);
    }
}

// The nest with the most cycles per prefetch issues it: for a later nest in this tile, or an earlier one in the next.
static void prefetch_in_other_nest(const PrefetchPlanner *planner, int reader, Prefetch access) {
    const NestList nests = planner->kernel->nests;
    int best = -1;
    double max_slack = 0;
    for (int n = 0; n < nests.count && planner->next_tile_axis != NO_AXIS; n++) {
        if (!can_prefetch_for(planner, nests.items[n], nests.items[reader], access))
            continue;
        const Nest *issuer = nests.items[n];
        double slack =
            estimate_nest_cycles(planner->kernel, issuer) / issuer->schedule.lanes / (1 + issuer->prefetches.count);
        if (slack > max_slack) {
            best = n;
            max_slack = slack;
        }
    }
    access.axis = best > reader ? nests.items[best]->tiling.axis[planner->next_tile_axis] : NO_AXIS;
    double overflow = estimate_l1_overflow(planner->program, planner->kernel, nests.items[reader]);
    access.hides_l3_latency = best >= 0 && (can_hide_l3_latency(planner, nests.items[best]) || overflow <= 1);
    access.bypasses_l1 = overflow > 1 && isfinite(overflow) && is_enabled(planner->program->compiler, "prefetch-to-l2");
    if (best >= 0 && (access.hides_l3_latency || !access.is_for_store))
        APPEND(planner->program->compiler, nests.items[best]->prefetches, access);
}

// ---- Rows. One that is short and not adjacent to the last, or is gathered, is prefetched during an earlier row.

// Rewrites a gather within a row as a sequential access to the row. False if it is no such gather, or reads only part.
static bool widen_gather_to_row(const PrefetchPlanner *planner, const Nest *nest, Prefetch *access) {
    const Tensor *tensor = access->tensor;
    int axis = nest->schedule.vector_axis, inner = tensor->layout.inner_axis;
    Size *index = duplicate(planner->program->compiler, access->index, tensor->shape.rank, sizeof(Size));
    index[inner] = size_index(axis, nest->domain.sizes[axis]);
    access->index = index;
    return tiling_find_axis(&nest->tiling, axis) == NO_AXIS && is_contiguous(planner, nest, *access, axis) &&
           size_estimate(nest->domain.sizes[axis]) == size_estimate(tensor->shape.sizes[inner]);
}

static bool prefetch_in_earlier_row(const PrefetchPlanner *planner, Nest *nest, Prefetch access) {
    const Schedule *schedule = &nest->schedule;
    int axis = schedule->vector_axis;
    if (schedule->loop_count < 2 || axis == NO_AXIS || schedule->flattened || schedule->interleaves_rows ||
        schedule->rows_per_pass)
        return false;
    bool is_column_order = schedule->loops[schedule->loop_count - 1] != axis;
    access.axis = schedule->loops[schedule->loop_count - 2 + is_column_order];
    double span = nest_estimate_extent(planner->kernel, nest, axis);
    span = is_column_order ? MIN(span, schedule->vector_count * schedule->lanes) : span;
    double bytes = span * dtype_bytes(access.tensor->dtype);
    Size stride = get_stride(planner, nest, access, access.axis);
    bool has_row_gaps = (!stride || size_estimate(stride) > 1.5 * span) && bytes < HARDWARE_PREFETCH_SPAN_BYTES;
    bool is_gather = !get_stride(planner, nest, access, axis);
    if (is_gather ? !widen_gather_to_row(planner, nest, &access)
                  : !has_row_gaps || !is_contiguous(planner, nest, access, axis))
        return false;
    int unroll_factor = access.axis == schedule->unroll_axis ? schedule->unroll_factor : 1;
    access.distance = unroll_factor * (int)ceil(PREFETCH_DISTANCE_BYTES / MAX(bytes * unroll_factor, CACHE_LINE));
    if (is_column_order && access.distance >= nest_estimate_extent(planner->kernel, nest, access.axis))
        return false;
    APPEND(planner->program->compiler, nest->prefetches, access);
    return true;
}

// ---- Transposes, whose blocks each touch a little of many rows

static void prefetch_in_earlier_block(const PrefetchPlanner *planner, Nest *nest, Prefetch access) {
    const Schedule *schedule = &nest->schedule;
    access.is_transposed = is_contiguous(planner, nest, access, schedule->unroll_axis);
    access.axis = access.is_transposed ? schedule->unroll_axis : schedule->vector_axis;
    bool is_innermost = access.axis == schedule->loops[schedule->loop_count - 1];
    access.distance = (is_innermost ? 4 : 2) * CACHE_LINE / dtype_bytes(access.tensor->dtype);
    if (is_contiguous(planner, nest, access, access.axis) && !access.tensor->layout.panel_width)
        APPEND(planner->program->compiler, nest->prefetches, access);
}

// ---- Contractions. The first block of rows to read a panel would wait for it, and the others leave the bandwidth
// unused.

// Whether consecutive register blocks along `axis` read consecutive spans, each with all steps of the reduction.
static bool reads_consecutive_panels(const PrefetchPlanner *planner, const Nest *nest, Prefetch access, Axes axes) {
    const Layout *layout = &access.tensor->layout;
    Axes reduced = axes & nest->reduction_axes;
    if (!reduced || reduced & tiling_get_axes(&nest->tiling))
        return false;
    if (layout->panel_width)
        return index_get_axis(access.index[layout->inner_axis]) == access.axis;
    return get_stride(planner, nest, access, access.axis) ==
           shape_elements_along(planner->program->graph->sizes, &nest->domain, reduced);
}

// The outer of the vector axis and the unroll axis, if an operand that varies along `axes` is read once by the loops up
// to that one, and is invariant along the other. Otherwise NO_AXIS.
static int find_panel_axis(const Schedule *schedule, Axes axes) {
    Axes block_axes = AXIS(schedule->vector_axis) | AXIS(schedule->unroll_axis);
    if (schedule->collapsed && axes & schedule_unroll_axes(schedule))
        return NO_AXIS;
    for (int level = 0; axes & AXIS(schedule->loops[level]); level++)
        if (block_axes & AXIS(schedule->loops[level]))
            return block_axes & ~axes ? schedule->loops[level] : NO_AXIS;
    return NO_AXIS;
}

// With several run-time reduction loops, computing an address would take the inner loop's registers.
bool can_prefetch_in_contraction(const Nest *nest) {
    return nest->contraction.reuses_loads && !nest->schedule.rows_per_pass && !nest->loop_bounds.count &&
           shape_count_dynamic_dims(&nest->domain, nest->reduction_axes) <= 1;
}

static void prefetch_next_panel(const PrefetchPlanner *planner, Nest *nest, const Expr *load) {
    const Program *program = planner->program;
    const Schedule *schedule = &nest->schedule;
    const Tensor *tensor = load->tensor;
    if (!can_prefetch_in_contraction(nest) || schedule->unroll_axis == NO_AXIS || schedule->vector_axis == NO_AXIS ||
        nest->reduction_axes & AXIS(schedule->vector_axis) || schedule->flattened || schedule->interleaves_rows ||
        load->operand_count || tensor->memory_space != SPACE_GLOBAL || program->target->is_fallback)
        return;
    bool is_uncached = tensor_estimate_bytes(tensor) > (double)program->target->l2_bytes ||
                       (!tensor->writer && program->inputs_exceed_l2);
    Prefetch access = {load->tensor, load->index, find_panel_axis(schedule, load->axes), .is_next_panel = true};
    if (is_uncached && access.axis != NO_AXIS && reads_consecutive_panels(planner, nest, access, load->axes) &&
        is_enabled(program->compiler, "prefetch-panels"))
        APPEND(program->compiler, nest->prefetches, access);
}

// ---- A tile whose stack computes a contraction's operand from a span of weights. The contraction prefetches the next.

// Sets the index of the span's start, in terms of the domain of `issuer`. False unless a tile reads one whole span.
static bool find_span_start(const PrefetchPlanner *planner, const Nest *reader, const Nest *issuer, Prefetch *access) {
    const Tensor *tensor = access->tensor;
    Size *index = NEW_ARRAY(planner->program->compiler, Size, tensor->shape.rank);
    bool is_inside_span = false;
    for (int d = 0; d < tensor->shape.rank; d++) {
        int axis = index_get_axis(access->index[d]),
            k = axis == NO_AXIS ? NO_AXIS : tiling_find_axis(&reader->tiling, axis);
        if (k == NO_AXIS ? access->index[d]->axes & tiling_get_axes(&reader->tiling)
                         : is_inside_span || issuer->tiling.axis[k] == NO_AXIS)
            return false;
        index[d] = k == NO_AXIS ? program_constant(planner->program, 0)
                                : size_index(issuer->tiling.axis[k], issuer->domain.sizes[issuer->tiling.axis[k]]);
        is_inside_span |= k == NO_AXIS ? !size_is(tensor->shape.sizes[d], 1) : k == planner->next_tile_axis;
        if (k != NO_AXIS && k == planner->next_tile_axis)
            access->axis = issuer->tiling.axis[k];
    }
    access->index = index;
    return access->axis != NO_AXIS;
}

static void prefetch_next_span(PrefetchPlanner *planner, const Nest *reader, Nest *issuer, const Expr *load) {
    const Schedule *schedule = &issuer->schedule;
    Tensor *tensor = load->tensor;
    Prefetch access = {tensor, load->index, NO_AXIS, .is_next_span = true};
    if (tensor->writer || tensor->memory_space != SPACE_GLOBAL || !planner->program->inputs_exceed_l2 ||
        MAP_GET(&planner->cached_tensors, tensor) || !find_span_start(planner, reader, issuer, &access) ||
        !is_enabled(planner->program->compiler, "prefetch-spans"))
        return;
    double tile_count = estimate_tile_reuse(planner->kernel, issuer, 0);
    double step_count = nest_estimate_points(planner->kernel, issuer, ~(Axes)0) /
                        (schedule->lanes * schedule->vector_count * schedule->unroll_factor);
    access.distance = (int)ceil(tensor_estimate_bytes(tensor) / tile_count / step_count);
    if (access.distance <= CACHE_LINE && access.distance >= MIN_SPAN_BYTES_PER_STEP) {
        APPEND(planner->program->compiler, issuer->prefetches, access);
        MAP_PUT(planner->program->compiler, &planner->cached_tensors, tensor, tensor);
    }
}

static void prefetch_operand_sources(PrefetchPlanner *planner, Nest *issuer) {
    bool has_stack = false;
    FOR_EACH (nest, planner->kernel->nests)
        has_stack |= nest->stacked_axis != 0;
    FOR_EACH (reader, planner->kernel->nests)
        FOR_EACH (load, reader->exprs)
            if (has_stack && !reader->reduction_axes && load->kind == EXPR_LOAD)
                prefetch_next_span(planner, reader, issuer, load);
}

static void plan_prefetch(PrefetchPlanner *planner, int n, Tensor *tensor, const Size *index, bool is_read) {
    Nest *nest = planner->kernel->nests.items[n];
    Axes varying_axes = access_get_axes(tensor, index);
    if (tensor->memory_space != SPACE_GLOBAL || !varying_axes || varying_axes != shape_axes(&nest->domain) ||
        tensor_estimate_bytes(tensor) <= (double)planner->program->target->l2_bytes / 2)
        return;
    Prefetch access = {.tensor = tensor, .index = index};
    bool is_first = !MAP_GET(&planner->cached_tensors, tensor);
    MAP_PUT(planner->program->compiler, &planner->cached_tensors, tensor, tensor);
    double tile_bytes = nest_estimate_points(planner->kernel, nest, varying_axes) * dtype_bytes(tensor->dtype);
    bool exceeds_l2 = tile_bytes > (double)planner->program->target->l2_bytes;
    bool is_cache_miss = is_read && !nest->partition.row_axis && (is_first || exceeds_l2);
    if (is_cache_miss && !nest->schedule.transposes && prefetch_in_earlier_row(planner, nest, access))
        return;
    if (!has_direct_address(planner->program, tensor, index))
        return;
    if (nest->schedule.transposes)
        prefetch_in_earlier_block(planner, nest, access);
    else if ((is_cache_miss || (!is_read && is_first)) && !exceeds_l2)
        prefetch_in_other_nest(planner, n, (Prefetch){tensor, index, .is_for_store = !is_read});
}

void inject_prefetches(Program *program, Kernel *kernel) {
    if (program->target->lacks_cache_hints)
        return;
    PrefetchPlanner planner = {program, kernel, find_next_tile_axis(kernel), {0}};
    FOR_EACH (nest, kernel->nests)
        if (nest->contraction.reuses_loads)
            prefetch_operand_sources(&planner, nest);
    for (int n = 0; n < kernel->nests.count; n++) {
        Nest *nest = kernel->nests.items[n];
        if (nest->contraction.has_dot_products) // emit_dot_steps() prefetches its matrix
            continue;
        FOR_EACH (expr, nest->exprs) {
            if (expr->kind != EXPR_LOAD)
                continue;
            prefetch_next_panel(&planner, nest, expr);
            plan_prefetch(&planner, n, expr->tensor, expr->index, true);
        }
        bool is_scan = nest->statements.items[0].kind == STAGE_SCAN;
        FOR_EACH (statement, nest->statements)
            plan_prefetch(&planner, n, statement.target, statement.store, is_scan || statement.kind == STAGE_SCATTER);
    }
}
