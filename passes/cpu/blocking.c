// Register blocking: given a nest's vector axis, chooses the vector count and the unroll-and-jam factor of its body.
//
// Unrolled iterations share every value that is invariant along the unroll axis. So a matmul microkernel is no special
// case: it is the block with the fewest loads per multiply-add that fits in the registers.
#include "passes/cpu/schedule.h"
#include "passes/loops/loops.h"

#include <math.h>

// Empirical limits on a block. One with no unroll axis may have more vectors, if it is a simple contraction.
enum { MAX_VECTORS = 4, MAX_VECTORS_WITHOUT_UNROLL = 8, MAX_UNROLL_FACTOR = 8, SHORT_ROW_VECTORS = 3 };
enum { MAX_BLOCK_COST = 72, MAX_LONG_LATENCY_BLOCK_COST = 1000 }; // in issue slots; they bound code size
enum { MAX_DIVIDER_BOUND_VECTORS = 2 }; // enough to keep the divider busy. With more, the block's loads come in bursts
enum { MAX_DENSE_STRIDE = 4 };          // the largest factor that deinterleave_vectors() supports
static const double FMA_LATENCY = 4;    // in cycles, on Zen 3 and Skylake
// Empirical, as are the coefficients in the functions below.
static const double STALL_FRACTION = 0.6, LOOP_CYCLES = 0.5, ENTRY_CYCLES = 8, HORIZONTAL_CYCLES = 4,
                    SPILL_CYCLES = 0.3, COLLAPSED_INDEX_CYCLES = 3;

bool is_dense_stride(Size stride) {
    return stride && size_is_constant(stride) && stride->constant >= -1 && stride->constant <= MAX_DENSE_STRIDE;
}

int find_contiguous_axis(const Program *program, const Kernel *kernel, const Nest *nest, const Expr *load,
                         int vector_axis) {
    // Loop partitioning removes a guard that depends only on the index along one axis.
    bool is_loop_bound = load->operand_count == 1 && load->guard && !load->guard->has_loads &&
                         __builtin_popcount(load->guard->axes) == 1;
    if (load->operand_count > 0 && load->operands[0]->axes && !is_loop_bound)
        return NO_AXIS;
    FOR_EACH_BIT (p, load->axes & ~AXIS(vector_axis))
        if (stride_is(access_get_stride(program, kernel, load->tensor, load->index, &nest->domain, (int)p), 1) &&
            nest_estimate_extent(kernel, nest, (int)p) > MAX_DENSE_STRIDE)
            return (int)p;
    return NO_AXIS;
}

// The extent of `axis` if it is stacked, or constant and short enough to interleave. Otherwise 0.
static int get_interleave_factor(const Nest *nest, int axis) {
    if (axis_to_set(axis) & nest->stacked_axis)
        return (int)nest->domain.sizes[axis]->constant;
    if (axis == NO_AXIS || nest->reduction_axes || tiling_find_axis(&nest->tiling, axis) != NO_AXIS ||
        nest->loop_bounds.count > 0)
        return 0;
    Size extent = nest->domain.sizes[axis];
    return size_is_constant(extent) && extent->constant <= MAX_DENSE_STRIDE ? (int)extent->constant : 0;
}

bool is_interleaved_block(const Nest *nest, const Schedule *schedule) {
    return get_interleave_factor(nest, schedule->unroll_axis) == schedule->unroll_factor && !schedule->transposes;
}

bool is_interleaved_store(const Program *program, const Kernel *kernel, const Nest *nest, const Schedule *schedule,
                          const Statement *statement) {
    if (statement->kind != STAGE_MAP || schedule->vector_axis == NO_AXIS || !is_interleaved_block(nest, schedule) ||
        schedule->unroll_factor > MAX_DENSE_STRIDE || !is_enabled(program->compiler, "interleave-stores"))
        return false;
    const Tensor *target = statement->target;
    Size vector_stride =
        access_get_stride(program, kernel, target, statement->store, &nest->domain, schedule->vector_axis);
    Size unroll_stride =
        access_get_stride(program, kernel, target, statement->store, &nest->domain, schedule->unroll_axis);
    return stride_is(vector_stride, schedule->unroll_factor) && stride_is(unroll_stride, 1);
}

// ---- Lanes

// The element size that sets the lane count: that of the narrowest float arithmetic, or else of the widest value.
static int choose_element_bytes(const Nest *nest, int vector_axis) {
    int min_float_bytes = 0, max_bytes = 1;
    FOR_EACH (expr, nest->exprs) {
        if (!(expr->axes & AXIS(vector_axis)))
            continue;
        int bytes = dtype_bytes(expr->dtype);
        if (expr->kind == EXPR_OP && (expr->dtype == DTYPE_F32 || expr->dtype == DTYPE_F64) && expr->op != OP_CAST)
            min_float_bytes = min_float_bytes ? MIN(min_float_bytes, bytes) : bytes;
        max_bytes = MAX(max_bytes, expr->kind == EXPR_CONDITION ? 4 : bytes);
    }
    FOR_EACH (statement, nest->statements)
        max_bytes = MAX(max_bytes, dtype_bytes(statement.target->dtype));
    return min_float_bytes ? min_float_bytes : MAX(max_bytes, 2);
}

// Whether the access's stride along `outer` is its stride along `inner_axis` times the extent of `inner_axis`.
static bool can_collapse_axes(const Program *program, const Kernel *kernel, const Nest *nest, const Tensor *tensor,
                              const Size *index, int outer, int inner) {
    Size outer_stride = access_get_stride(program, kernel, tensor, index, &nest->domain, outer);
    Size inner_stride = access_get_stride(program, kernel, tensor, index, &nest->domain, inner);
    return outer_stride && inner_stride && !tensor->layout.panel_width &&
           outer_stride == size_mul(inner_stride, nest->domain.sizes[inner]);
}

static bool can_flatten(const Program *program, const Kernel *kernel, const Nest *nest, int outer, int inner) {
    // In a kernel of one nest, tiles have length 1 along the outer axis whenever the inner axis is tiled.
    int inner_k = tiling_find_axis(&nest->tiling, inner), outer_k = tiling_find_axis(&nest->tiling, outer);
    if (inner_k != NO_AXIS && (kernel->nests.count > 1 || outer_k == NO_AXIS || outer_k > inner_k))
        return false;
    if (!(nest->reduction_axes & AXIS(outer)) != !(nest->reduction_axes & AXIS(inner)))
        return false;
    FOR_EACH (loop_bound, nest->loop_bounds)
        if (loop_bound.axis == inner || loop_bound.axis == outer)
            return false;
    FOR_EACH (expr, nest->exprs) {
        if (expr->size && expr->axes & (AXIS(outer) | AXIS(inner)))
            return false;
        if (expr->kind == EXPR_LOAD &&
            !can_collapse_axes(program, kernel, nest, expr->tensor, expr->index, outer, inner))
            return false;
    }
    FOR_EACH (statement, nest->statements)
        if (kind_is_sequential(statement.kind) || (statement.accumulates && !(nest->reduction_axes & AXIS(inner))) ||
            !can_collapse_axes(program, kernel, nest, statement.target, statement.store, outer, inner))
            return false;
    return true;
}

static Axes find_flattened_axes(const Program *program, const Kernel *kernel, const Nest *nest, int inner) {
    Axes flattened = 0;
    if (nest->contraction.reuses_loads && !(nest->reduction_axes & AXIS(inner)))
        return 0; // pack_operands() may still change its operand's layout
    for (int outer = inner - 1; outer >= 0; outer--) {
        if (size_is(nest->domain.sizes[outer], 1))
            continue;
        if (!can_flatten(program, kernel, nest, outer, inner) || !is_enabled(program->compiler, "flatten-loops"))
            break;
        flattened |= AXIS(outer);
        inner = outer;
    }
    return flattened;
}

// ---- The block

// The innermost loop's work. The arrays are in issue slots, by [varies along the vector axis][along the unroll axis].
typedef struct LoopBodyCost {
    double arithmetic[2][2], loads[2][2];
    double hoisted_cost;     // issue slots per tile, for what is hoisted out of the loop
    double max_live_vectors; // the vector count above which live values spill
    double stall_cycles;     // in long-latency operations; only other vectors of the block can hide them
    double divider_cost;     // the part of `arithmetic` that is divisions and square roots
    int reductions, stores;
    bool is_simple_contraction; // a reduction of a product of loads, which needs no temporary registers
    bool is_horizontal;
    bool shares_rows;
    double vector_count, unroll_extent; // along their axes, in the whole domain
    double reduction_steps;             // iterations of the reduction axes, other than the vector axis
} LoopBodyCost;

// Whether the next iteration along `axis` loads the same address through another expression, as in a stencil.
static bool is_loaded_by_next_iteration(const Nest *nest, const Expr *load, int axis) {
    if (axis == NO_AXIS || !(load->axes & AXIS(axis)) || load->operand_count > 0)
        return false;
    IndexMap next = map_identity(&nest->domain);
    next.index[axis] = size_plus(next.index[axis], 1);
    FOR_EACH (other, nest->exprs) {
        bool is_same = other->tensor == load->tensor && other != load && other->operand_count == 0;
        for (int d = 0; is_same && d < load->tensor->shape.rank; d++)
            is_same = size_substitute_indices(other->index[d], next.index) == load->index[d];
        if (is_same)
            return true;
    }
    return false;
}

// Register pressure: the peak count of live values that vary along `axes`, in expression order with the stores last.
static int count_max_live_values(const Program *program, const Nest *nest, Axes axes) {
    Map used_later = {0};
    int live = 0, max_live = 0;
    FOR_EACH (statement, nest->statements) {
        live += statement.kind == STAGE_MAP;
        if (statement.kind == STAGE_MAP)
            MAP_PUT(program->compiler, &used_later, statement.value, statement.value);
    }
    for (int e = nest->exprs.count - 1; e >= 0; e--) {
        const Expr *expr = nest->exprs.items[e];
        live -= expr->axes & axes && MAP_GET(&used_later, expr);
        for (int i = 0; i < expr->operand_count; i++) {
            live += expr->operands[i]->axes & axes && !MAP_GET(&used_later, expr->operands[i]);
            MAP_PUT(program->compiler, &used_later, expr->operands[i], expr);
        }
        max_live = MAX(max_live, live);
    }
    return max_live;
}

static LoopBodyCost analyze_loop_body(const Program *program, const Kernel *kernel, const Nest *nest,
                                      const Schedule *schedule) {
    Axes vector = axis_to_set(schedule->vector_axis), unrolled = schedule_unroll_axes(schedule);
    Axes innermost = schedule->loop_count ? AXIS(schedule->loops[schedule->loop_count - 1]) : 0;
    innermost |= innermost & vector ? schedule->flattened : 0;
    const Statement *first = &nest->statements.items[0];
    LoopBodyCost body = {.is_horizontal = vector & nest->reduction_axes};
    body.max_live_vectors =
        (double)program->target->vector_registers / MAX(count_max_live_values(program, nest, vector), 1);
    body.is_simple_contraction =
        nest->statements.count == 1 && first->kind == STAGE_REDUCE && first->value->kind == EXPR_OP;
    FOR_EACH (expr, nest->exprs) {
        if (expr->axes & nest->stacked_axis) // unrolling resolves it
            continue;
        if (nest->contraction.reuses_loads && is_widened_constant(program, expr)) {
            body.arithmetic[!!(expr->axes & vector)][!!(expr->axes & unrolled)] += 0.5; // not on the FMA units
            continue;
        }
        if (!(expr->axes & innermost)) {
            body.hoisted_cost += expr_cost(expr) * nest_estimate_points(kernel, nest, expr->axes) /
                                 (expr->axes & vector ? schedule->lanes : 1);
            continue;
        }
        double(*counts)[2] = expr->kind == EXPR_LOAD ? body.loads : body.arithmetic;
        bool is_wide = dtype_bytes(expr->dtype) == 8 && !dtype_is_float(expr->dtype) && expr->axes & vector;
        bool is_shared = expr->kind == EXPR_LOAD && !nest->reduction_axes &&
                         is_loaded_by_next_iteration(nest, expr, schedule->unroll_axis);
        counts[!!(expr->axes & vector)][expr->axes & unrolled && !is_shared] += expr_cost(expr) * (1 + is_wide);
        body.shares_rows |= is_shared;
        if (expr->kind == EXPR_OP && op_has_long_latency(expr->op))
            body.stall_cycles += STALL_FRACTION * expr_cost(expr);
        if (expr->kind == EXPR_OP && (expr->op == OP_DIV || expr->op == OP_SQRT))
            body.divider_cost += expr_cost(expr);
        body.is_simple_contraction &= expr->kind == EXPR_LOAD || is_widened_constant(program, expr) ||
                                      (expr == first->value && expr->op == OP_MUL);
    }
    FOR_EACH (statement, nest->statements) {
        bool is_fma = statement.op == OP_ADD && statement.value->kind == EXPR_OP && statement.value->op == OP_MUL;
        body.reductions += statement.kind == STAGE_REDUCE || statement.kind == STAGE_SCAN;
        body.stores += statement.kind != STAGE_REDUCE;
        body.arithmetic[1][1] += statement.kind == STAGE_MAP || is_fma ? 0 : 1;
    }
    return body;
}

static double sum_over_block(const double counts[2][2], int vectors, int unroll) {
    return counts[0][0] + counts[1][0] * vectors + counts[0][1] * unroll + counts[1][1] * vectors * unroll;
}

static double estimate_block_cycles(const LoopBodyCost *body, int vectors, int unroll) {
    if (vectors == 0 || unroll == 0)
        return 0;
    double loads = sum_over_block(body->loads, vectors, unroll);
    double arithmetic = sum_over_block(body->arithmetic, vectors, unroll);
    double issue_cycles = MAX(MAX(arithmetic, loads) / 2, body->stores * vectors * unroll);
    double miss_cycles = (body->reductions ? 0.2 : 0.4) * vectors * (body->loads[1][0] + body->loads[1][1] * unroll);
    double bandwidth = 0.05 * loads + miss_cycles; // vector loads often miss L1
    double iteration_cycles =
        MAX(issue_cycles, body->reductions ? FMA_LATENCY : 0) + body->stall_cycles * unroll + bandwidth + LOOP_CYCLES;
    iteration_cycles += SPILL_CYCLES * MAX(1 - body->max_live_vectors / vectors, 0) * arithmetic;
    double exit_cycles =
        body->reductions && !body->is_horizontal ? ENTRY_CYCLES + body->reductions * vectors * unroll : 0;
    return body->reduction_steps * iteration_cycles + exit_cycles;
}

static double estimate_row_cycles(const LoopBodyCost *body, int vectors, int unroll) {
    double full_blocks = floor(body->vector_count / vectors), remainder = body->vector_count - full_blocks * vectors;
    double exit_cycles = body->is_horizontal ? body->reductions * unroll * (HORIZONTAL_CYCLES + vectors / 2.0) : 0;
    double entry_cycles = unroll == 0 || (body->reductions && !body->is_horizontal) ? 0 : ENTRY_CYCLES / 2;
    return full_blocks * estimate_block_cycles(body, vectors, unroll) +
           estimate_block_cycles(body, (int)remainder, unroll) + exit_cycles + entry_cycles;
}

static double estimate_plane_cycles(const LoopBodyCost *body, int vectors, int unroll) {
    double full_blocks = floor(body->unroll_extent / unroll), remainder = body->unroll_extent - full_blocks * unroll;
    return full_blocks * estimate_row_cycles(body, vectors, unroll) +
           estimate_row_cycles(body, vectors, (int)remainder);
}

static bool is_block_feasible(const Target *target, const LoopBodyCost *body, int vectors, int unroll) {
    int operands = (unroll > 1 ? vectors : 0) + (body->is_simple_contraction ? 1 : 4);
    if (vectors * unroll == 1)
        return true;
    if ((body->reductions + body->shares_rows) * vectors * unroll + operands > target->vector_registers)
        return false;
    return body->is_simple_contraction ||
           (!target->is_fallback && sum_over_block(body->arithmetic, vectors, unroll) <=
                                        (body->stall_cycles ? MAX_LONG_LATENCY_BLOCK_COST : MAX_BLOCK_COST));
}

// The cost factor for rounding a run-time extent up to whole blocks. The extent may be a small power of two.
static double estimate_padding_overhead(const Program *program, const Nest *nest, int axis, int unroll) {
    enum { SHORT_LENGTH = 64, SHORT_LENGTH_IN_LOOP = 8 }; // a recurrence has only its batch to run in parallel
    double length = program_is_loop(program) ? SHORT_LENGTH_IN_LOOP : SHORT_LENGTH;
    if (axis == NO_AXIS || size_is_constant(nest->domain.sizes[axis]) || !nest->reduction_axes)
        return 1;
    return ceil(length / unroll) * unroll / length + 0.002 * unroll;
}

// The cost factor for blocks along a tiled `axis`. A halo keeps a tile from being a multiple of the block, so it is
// rounded up. Otherwise tiles are whole blocks, of which a short axis has too few to share evenly.
static double estimate_tiling_overhead(const Program *program, const Kernel *kernel, const Nest *nest, int axis,
                                       int unroll) {
    int k = tiling_find_axis(&nest->tiling, axis);
    if (k == NO_AXIS || !nest->reduction_axes)
        return 1;
    if (!halo_is_empty(nest->tiling.halo[k]))
        return 1 + (unroll - 1) / nest_estimate_extent(kernel, nest, axis) / 2;
    bool is_static = nest->contraction.reuses_loads && size_is_constant(kernel->axes[k].extent);
    double imbalance = is_static ? estimate_imbalance(kernel, k, unroll) : 1;
    return imbalance > 1 && is_enabled(program->compiler, "balance-blocks") ? imbalance : 1;
}

// The cycles per tile that doubling a block must save, to justify its code size and its longer remainder loops.
static double estimate_min_saving(const Kernel *kernel) {
    double tiles = 1;
    for (int k = 0; k < kernel->axis_count; k++)
        tiles *= MAX(size_estimate(kernel->axes[k].extent) / kernel->axes[k].estimated_tile_size, 1);
    return MAX(0.001 * kernel->serial_cycles / tiles, ENTRY_CYCLES);
}

// The vectors with which a block of one row reads all the streams of a widened constant. 1 if the nest has none.
static int count_stream_vectors(const Program *program, const Nest *nest, const Schedule *schedule) {
    FOR_EACH (expr, nest->exprs)
        if (is_widened_constant(program, expr) && expr->axes & axis_to_set(schedule->vector_axis))
            return MIN(CONSTANT_STREAMS * CONSTANT_STREAM_COLUMNS / schedule->lanes, MAX_VECTORS_WITHOUT_UNROLL);
    return 1;
}

// Replaces `best` if a block along `schedule.unroll_axis` is faster.
static void try_blocks(const Program *program, const Kernel *kernel, const Nest *nest, Schedule schedule,
                       RegisterBlock *best) {
    Axes vector = schedule_vector_axes(&schedule), unrolled = schedule_unroll_axes(&schedule);
    order_loops(program, kernel, nest, &schedule);
    LoopBodyCost body = analyze_loop_body(program, kernel, nest, &schedule);
    double row_points = nest_estimate_points(kernel, nest, vector);

    // Unrolling is profitable if it shares loads, or fills the pipeline where a row is too short to.
    int interleave_factor = get_interleave_factor(nest, schedule.unroll_axis);
    double shared_loads = body.loads[0][0] + body.loads[1][0], private_loads = body.loads[0][1] + body.loads[1][1];
    bool is_short_row = row_points <= SHORT_ROW_VECTORS * schedule.lanes;
    bool is_profitable = nest->reduction_axes ? 2 * shared_loads >= private_loads || is_short_row
                                              : body.shares_rows || interleave_factor;
    if (body.is_horizontal && body.stores > 0 && !is_short_row)
        is_profitable = false; // each unrolled iteration would add memory streams, and pointers to them
    if (unrolled && (!is_profitable || (!interleave_factor && !is_enabled(program->compiler, "unroll-and-jam"))))
        return;

    // Tiles are whole blocks, so only the end of the whole axis leaves a remainder.
    double tile_vectors = ceil(row_points / schedule.lanes), tile_rows = nest_estimate_points(kernel, nest, unrolled);
    bool is_short = body.is_horizontal || row_points < schedule.lanes;
    body.vector_count = is_short ? tile_vectors : ceil(shape_estimate_elements(&nest->domain, vector) / schedule.lanes);
    body.unroll_extent = shape_estimate_elements(&nest->domain, unrolled);
    body.reduction_steps = nest_estimate_points(kernel, nest, nest->reduction_axes & ~vector);
    double other_points = nest_estimate_points(kernel, nest, ~(vector | unrolled | nest->reduction_axes));
    double tile_fraction = other_points * tile_rows / body.unroll_extent * tile_vectors / body.vector_count;

    // Nests that share a tiled axis need blocks that divide each other, and run-time extents favor powers of two.
    bool needs_power_of_two =
        !body.is_simple_contraction || !vector || !size_is_constant(nest->domain.sizes[schedule.vector_axis]) ||
        (tiling_find_axis(&nest->tiling, schedule.vector_axis) != NO_AXIS && kernel->nests.count > 2);
    // A tile may grow by half to hold a block, and by more only to hide the latency of a scalar dependence chain.
    int max_unroll = unrolled ? (int)MIN(MAX(tile_rows * 1.5, vector ? 1 : FMA_LATENCY), MAX_UNROLL_FACTOR) : 1;
    int min_unroll = unrolled ? 2 : 1;
    if (interleave_factor)
        min_unroll = max_unroll = interleave_factor;
    bool allows_wide_block = !unrolled && body.is_simple_contraction && !body.is_horizontal;
    int max_vectors = !vector ? 1 : allows_wide_block ? MAX_VECTORS_WITHOUT_UNROLL : MAX_VECTORS;
    double min_saving = estimate_min_saving(kernel), min_relative_saving = body.is_simple_contraction ? 0.002 : 0.04;
    int min_vectors = allows_wide_block ? (int)MIN(count_stream_vectors(program, nest, &schedule), tile_vectors) : 1;
    if (body.divider_cost >= sum_over_block(body.arithmetic, 1, 1) * 0.6 &&
        is_enabled(program->compiler, "narrow-division-blocks"))
        max_vectors = MIN(max_vectors, MAX_DIVIDER_BOUND_VECTORS);
    for (int unroll = min_unroll; unroll <= max_unroll; unroll++) {
        double padding = estimate_padding_overhead(program, nest, schedule.unroll_axis, unroll) *
                         estimate_tiling_overhead(program, kernel, nest, schedule.unroll_axis, unroll);
        if (schedule.collapsed) { // each tile is rounded up to whole blocks, and each block computes its indices
            body.unroll_extent = ceil(tile_rows / unroll) * unroll;
            tile_fraction = other_points * tile_vectors / body.vector_count;
            padding = 1 + COLLAPSED_INDEX_CYCLES / body.reduction_steps;
        }
        for (int vectors = needs_power_of_two && min_vectors & (min_vectors - 1) ? 1 : min_vectors;
             vectors <= MIN(max_vectors, tile_vectors); vectors++) {
            double cycles =
                tile_fraction * estimate_plane_cycles(&body, vectors, unroll) * padding + body.hoisted_cost / 2;
            cycles += log2(vectors * unroll) * (cycles * min_relative_saving + min_saving);
            if ((vectors & (vectors - 1) && needs_power_of_two) || cycles >= best->cycles ||
                !is_block_feasible(program->target, &body, vectors, interleave_factor && vectors == 1 ? 1 : unroll))
                continue;
            schedule.vector_count = vectors;
            schedule.unroll_factor = unroll;
            *best = (RegisterBlock){schedule, cycles};
        }
    }
}

static int find_transpose_axis(const Program *program, const Kernel *kernel, const Nest *nest, int axis) {
    FOR_EACH (expr, nest->exprs) {
        Size stride = expr->kind == EXPR_LOAD
                          ? access_get_stride(program, kernel, expr->tensor, expr->index, &nest->domain, axis)
                          : NULL;
        int other =
            stride && !is_dense_stride(stride) ? find_contiguous_axis(program, kernel, nest, expr, axis) : NO_AXIS;
        if (other != NO_AXIS)
            return other;
    }
    return NO_AXIS;
}

// A contraction's broadcast operand may have two axes of its own, as after a reshape. Returns whether it is contiguous
// along one other than `axis`: iterations unrolled along that one share cache lines.
static bool has_better_unroll_axis(const Program *program, const Kernel *kernel, const Nest *nest, int vector_axis,
                                   int axis) {
    Axes vector_operand_axes = nest->reduction_axes, contiguous_axes = 0;
    FOR_EACH (load, nest->exprs) {
        if (load->kind == EXPR_LOAD && load->axes & AXIS(vector_axis))
            vector_operand_axes |= load->axes;
        else if (load->kind == EXPR_LOAD && load->axes & AXIS(axis))
            contiguous_axes |= axis_to_set(find_contiguous_axis(program, kernel, nest, load, vector_axis));
    }
    return contiguous_axes & ~vector_operand_axes && !(contiguous_axes & AXIS(axis));
}

bool has_inner_channels(const Program *program, const Kernel *kernel) {
    return program->has_channels_last || kernel_feeds_stack(kernel);
}

// The pixel axes of a convolution that is vectorized along its channels, if there are several and they may be short.
static Axes find_collapsible_axes(const Program *program, const Kernel *kernel, const Nest *nest, int vector_axis) {
    const Contraction *contraction = &nest->contraction;
    Axes pixel_axes = 0;
    if (program->variant.has_short_rows && contraction->m_axes & axis_to_set(vector_axis))
        pixel_axes = contraction->n_axes;
    else if (has_inner_channels(program, kernel) && contraction->n_axes & axis_to_set(vector_axis))
        pixel_axes = contraction->m_axes;
    if (nest->loop_bounds.count > 0 || __builtin_popcount(pixel_axes) < 2)
        return 0;
    return is_enabled(program->compiler, "collapse-rows") ? pixel_axes : 0;
}

static int choose_lane_count(const Program *program, const Nest *nest, const Schedule *schedule) {
    int vector_bytes = program->target->vector_bytes;
    int lanes =
        vector_bytes > (int)sizeof(float) ? vector_bytes / choose_element_bytes(nest, schedule->vector_axis) : 1;
    Axes axes = schedule_vector_axes(schedule);
    int64_t max_elements = size_interval(shape_elements_along(program->graph->sizes, &nest->domain, axes)).max;
    while (lanes > 2 && max_elements <= lanes / 2)
        lanes /= 2;
    int panel = nest->statements.items[0].target->layout.panel_width;
    return panel ? MIN(lanes, panel & -panel) : lanes;
}

// A chain of dot products needs an integer accumulator beside each float one. Only the integer ones must stay in
// registers, and they get half of them. Two vectors share each broadcast input, and rows share the unpacked weights.
static void choose_dot_product_block(const Program *program, const Kernel *kernel, const Nest *nest,
                                     RegisterBlock *best) {
    enum { DOT_VECTORS = 2, MAX_DOT_ROWS = 4 };
    Schedule *schedule = &best->schedule;
    Axes weight_axes = nest->reduction_axes | schedule_vector_axes(schedule);
    FOR_EACH (expr, nest->exprs)
        weight_axes |= expr->tensor && expr->tensor->layout.has_dense_panels ? expr->axes : 0;
    double max_rows = 1;
    FOR_EACH_BIT (p, shape_axes(&nest->domain) & ~weight_axes) {
        if (nest_estimate_extent(kernel, nest, (int)p) > max_rows) {
            max_rows = nest_estimate_extent(kernel, nest, (int)p);
            schedule->unroll_axis = (int)p;
        }
    }
    schedule->vector_count = MAX(DOT_VECTORS, CACHE_LINE / program->target->vector_bytes);
    schedule->unroll_factor = (int)MIN(ceil(max_rows), MAX_DOT_ROWS);
    order_loops(program, kernel, nest, schedule);
}

RegisterBlock choose_register_block(const Program *program, const Kernel *kernel, const Nest *nest, int vector_axis) {
    Schedule schedule = {
        .vector_axis = vector_axis, .lanes = 1, .vector_count = 1, .unroll_axis = NO_AXIS, .unroll_factor = 1};
    if (vector_axis != NO_AXIS) {
        schedule.flattened = find_flattened_axes(program, kernel, nest, vector_axis);
        schedule.lanes = choose_lane_count(program, nest, &schedule);
    }
    schedule.unroll_axis = nest->stacked_axis ? __builtin_ctz(nest->stacked_axis) : NO_AXIS;
    RegisterBlock best = {schedule, INFINITY};
    try_blocks(program, kernel, nest, schedule, &best);
    if (nest->stacked_axis)
        return best;
    if (nest->contraction.has_dot_products && axis_to_set(vector_axis) & ~nest->reduction_axes &&
        !program->target->is_fallback) {
        choose_dot_product_block(program, kernel, nest, &best);
        return best;
    }

    const Statement *first = &nest->statements.items[0];
    Axes parallel = shape_axes(&nest->domain) & ~(nest->reduction_axes | schedule_vector_axes(&schedule));
    FOR_EACH_BIT (p, parallel) {
        Schedule interleaved = schedule;
        interleaved.unroll_axis = (int)p;
        interleaved.unroll_factor = get_interleave_factor(nest, (int)p);
        if (interleaved.unroll_factor > 1 && is_interleaved_store(program, kernel, nest, &interleaved, first)) {
            best.cycles = INFINITY;
            try_blocks(program, kernel, nest, interleaved, &best);
            return best;
        }
    }
    if (first->kind == STAGE_MAP && !nest->reduction_axes && vector_axis != NO_AXIS) {
        int other = find_transpose_axis(program, kernel, nest, vector_axis);
        if (other != NO_AXIS && parallel & AXIS(other) && is_enabled(program->compiler, "register-transposes")) {
            best.schedule.unroll_axis = other;
            best.schedule.lanes = best.schedule.unroll_factor = MIN(schedule.lanes, 16);
            best.schedule.vector_count = 1;
            best.schedule.transposes = true;
        } else if (first->target->layout.panel_width) {
            best.schedule.vector_count = first->target->layout.panel_width / schedule.lanes;
        }
    }
    Axes collapsible = find_collapsible_axes(program, kernel, nest, vector_axis);
    bool must_collapse = false;
    if (collapsible) {
        Schedule collapsed = schedule;
        collapsed.unroll_axis = get_last_axis(collapsible);
        collapsed.collapsed = collapsible & ~AXIS(collapsed.unroll_axis);
        try_blocks(program, kernel, nest, collapsed, &best);
        must_collapse = program->variant.has_short_rows || !size_is_constant(nest->domain.sizes[collapsed.unroll_axis]);
    }
    if (!must_collapse && first->kind != STAGE_SORT && first->kind != STAGE_SCATTER && !best.schedule.transposes &&
        !first->target->layout.panel_width) {
        for (int i = 0; i < nest->domain.rank; i++) { // the first wins a tie: with channels last, adjacent pixels
            int p = schedule.unroll_axis = program->has_channels_last ? nest->domain.rank - 1 - i : i;
            if (parallel & AXIS(p) &&
                (vector_axis == NO_AXIS || !has_better_unroll_axis(program, kernel, nest, vector_axis, p)))
                try_blocks(program, kernel, nest, schedule, &best);
        }
    }
    order_loops(program, kernel, nest, &best.schedule);
    return best;
}

// Returns the axis along which the nest's first statement stores contiguously, or NO_AXIS.
static int find_contiguous_store_axis(const Program *program, const Kernel *kernel, const Nest *nest) {
    const Statement *statement = &nest->statements.items[0];
    int inner = statement->target->layout.inner_axis;
    FOR_EACH_BIT (p, inner < 0 ? 0 : statement->store[inner]->axes)
        if (stride_is(access_get_stride(program, kernel, statement->target, statement->store, &nest->domain, (int)p),
                      1))
            return (int)p;
    return NO_AXIS;
}

void schedule_copy_nests(Program *program, Kernel *kernel) {
    FOR_EACH (nest, kernel->nests)
        if (!nest->schedule.lanes)
            nest->schedule =
                choose_register_block(program, kernel, nest, find_contiguous_store_axis(program, kernel, nest))
                    .schedule;
}
