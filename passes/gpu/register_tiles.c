// Selects the reductions that are register-tiled, and the shapes of their tiles: see register_tiles.h.
#include "passes/gpu/register_tiles.h"

#include "passes/analysis/footprint.h"

#include <math.h>

// All are estimates.
enum {
    MAX_MMA_RESULTS = 1024, // a tile with more results and more terms than these two is staged in shared memory
    MAX_MMA_TERMS = 16,
    MAX_RESULTS = 1 << 16,
    MAX_SPLIT_COUNT = 16,
    MAX_STATEMENTS = 2,
    MAX_STEP_COST = 400, // in issue slots, as is the next. They bound the code's size
    MAX_UNROLLED_COST = 320,
    MAX_UNROLL_COUNT = 8,
    MAX_CARRIED_STEPS = 16,
    MAX_REDUCTION_TERMS = 256, // unless it is an MMA. An ordinary reduction has more threads along a longer axis
};

// A reduction over one tile.
typedef struct TiledReduction {
    const Shape *domain;
    Axes reduction_axes;
    ExprList exprs;
    const double *extents;
    const MmaTile *mma; // or NULL
} TiledReduction;

int get_axis_factor(const RegisterTile *tile, int axis) {
    return axis == NO_AXIS ? 1 : tile->factors[axis];
}

int get_exchange_bytes(const RegisterTile *tile) {
    int result_count =
        tile->tile_count * get_axis_factor(tile, tile->row_axis) * get_axis_factor(tile, tile->column_axis);
    return tile->split_count > 1 ? tile->split_count * result_count * dtype_bytes(DTYPE_F32) : 0;
}

// The domain axis that alone indexes the last axis of the tensor, or NO_AXIS.
static int find_contiguous_axis(const Expr *load) {
    Axes tensor_axes = shape_axes(&load->tensor->shape);
    return load->operand_count || !tensor_axes ? NO_AXIS : index_get_axis(load->index[get_last_axis(tensor_axes)]);
}

int find_load_vector_axis(const RegisterTile *tile, const Expr *load) {
    int axis = find_contiguous_axis(load);
    return tile->vector_axes & axis_to_set(axis) && tile->factors[axis] > 1 ? axis : NO_AXIS;
}

// ---- Cost

static int count_points(const RegisterTile *tile, Axes axes) {
    int count = 1;
    FOR_EACH_BIT (p, axes)
        count *= tile->factors[p];
    return count;
}

static int count_issue_slots(const RegisterTile *tile, ExprList exprs) {
    int slots = 0;
    FOR_EACH (expr, exprs)
        if (expr->kind != EXPR_LOAD)
            slots += expr_cost(expr) * count_points(tile, expr->axes);
    return slots;
}

// Adjacent threads take columns, then rows, then steps. Each row of the tensor that a warp reads takes a cycle.
static double estimate_load_cycles(const RegisterTile *tile, const Expr *load) {
    const int thread_axes[] = {tile->column_axis, tile->row_axis, tile->k_axis};
    double remaining_threads = WARP_SIZE, row_count = 1;
    for (int i = 0; i < COUNT_OF(thread_axes); i++) {
        int axis = thread_axes[i];
        double count = axis == NO_AXIS        ? 1
                       : axis == tile->k_axis ? tile->split_count
                                              : (double)tile->extents[axis] / tile->factors[axis];
        count = MIN(count, remaining_threads);
        remaining_threads /= count;
        row_count *= load->axes & axis_to_set(axis) && axis != find_contiguous_axis(load) ? count : 1;
    }
    double lanes = get_axis_factor(tile, find_load_vector_axis(tile, load));
    return count_points(tile, load->axes) / lanes * MAX(row_count, lanes / 2);
}

static void estimate_step(RegisterTile *tile, ExprList exprs) {
    enum { WARP_SCHEDULERS = 4 };
    int slots = MAX(count_issue_slots(tile, exprs), 1);
    tile->step_cycles = (double)slots / WARP_SCHEDULERS;
    FOR_EACH (expr, exprs)
        if (expr->kind == EXPR_LOAD && expr->axes & AXIS(tile->k_axis))
            tile->step_cycles += estimate_load_cycles(tile, expr);
    tile->unroll_count = MAX(MIN(MIN(MAX_UNROLLED_COST / slots, MAX_UNROLL_COUNT), tile->step_count), 1);
}

// ---- Shapes

// A parallel axis of run-time extent has a partial register tile. Any other has only whole ones.
static void choose_factor(RegisterTile *tile, const TiledReduction *reduction, int axis) {
    Size extent = reduction->domain->sizes[axis];
    int factor = MAX_REGISTER_TILE_SIDE;
    bool is_exact = size_is_constant(extent) || axis == tile->k_axis;
    while (fmod(reduction->extents[axis], factor) != 0 || (is_exact && !size_is_multiple(extent, factor)))
        factor /= 2;
    tile->factors[axis] = factor;
    tile->vector_axes |= is_exact ? AXIS(axis) : 0;
}

static void count_threads(RegisterTile *tile, const TiledReduction *reduction) {
    Axes parallel_axes = shape_axes(reduction->domain) & ~reduction->reduction_axes;
    double step_count = MAX(reduction->extents[tile->k_axis] / tile->factors[tile->k_axis], 1);
    tile->tile_count = (int)multiply_along(reduction->extents, parallel_axes) / count_points(tile, parallel_axes);
    tile->split_count = (int)MIN(MAX(MIN(BLOCK_THREADS / tile->tile_count, MAX_SPLIT_COUNT), 1), step_count);
    tile->step_count = (int)MIN(ceil(step_count / tile->split_count), INT32_MAX / MAX_REGISTER_TILE_SIDE);
}

// Halves the tile until it has enough threads, and little enough code.
static void shrink_tile(RegisterTile *tile, const TiledReduction *reduction) {
    for (;;) {
        count_threads(tile, reduction);
        bool is_too_costly = count_issue_slots(tile, reduction->exprs) > MAX_STEP_COST;
        int axis = get_axis_factor(tile, tile->row_axis) > 1 ? tile->row_axis : tile->column_axis;
        if (tile->factors[axis] == 1 || (2 * tile->tile_count * tile->split_count > BLOCK_THREADS && !is_too_costly))
            return;
        tile->factors[axis] /= 2;
    }
}

// With more than a few terms, a register tile is slow if a warp would read many rows at once.
static bool is_profitable(const TiledReduction *reduction, const RegisterTile *tile, double result_count) {
    double term_count = reduction->extents[tile->k_axis];
    if (reduction->mma ? uses_tensor_cores(reduction->mma) : term_count > MAX_REDUCTION_TERMS)
        return false;
    if (term_count <= MAX_MMA_TERMS)
        return true;
    FOR_EACH (expr, reduction->exprs)
        if (expr->kind == EXPR_LOAD && expr->axes & AXIS(tile->column_axis) &&
            find_contiguous_axis(expr) != tile->column_axis && reduction->extents[tile->column_axis] > WARP_SIZE)
            return false;
    return !reduction->mma || result_count <= MAX_MMA_RESULTS;
}

static bool choose_register_tile(const TiledReduction *reduction, RegisterTile *tile) {
    Axes axes = shape_axes(reduction->domain), k_axes = axes & reduction->reduction_axes;
    Axes reused_axes = 0, contiguous_axes = 0;
    FOR_EACH (expr, reduction->exprs) {
        if (expr->kind == EXPR_LOAD && expr->axes & k_axes) {
            reused_axes |= axes & ~expr->axes;
            contiguous_axes |= axis_to_set(find_contiguous_axis(expr));
        }
    }
    double result_count = multiply_along(reduction->extents, axes & ~k_axes);
    if (__builtin_popcount(k_axes) != 1 || !reused_axes || result_count < 1 || result_count > MAX_RESULTS)
        return false;
    *tile = (RegisterTile){NO_AXIS, .column_axis = get_last_axis(reused_axes), .k_axis = get_last_axis(k_axes)};
    if (reused_axes != AXIS(tile->column_axis))
        tile->row_axis = get_last_axis(reused_axes & ~AXIS(tile->column_axis));
    if (!is_profitable(reduction, tile, result_count))
        return false;
    for (int p = 0; p < reduction->domain->rank; p++) {
        tile->factors[p] = 1;
        tile->extents[p] = p == tile->k_axis ? 0 : (int)reduction->extents[p];
        if (p == tile->row_axis || p == tile->column_axis || contiguous_axes & k_axes & AXIS(p))
            choose_factor(tile, reduction, p);
    }
    shrink_tile(tile, reduction);
    estimate_step(tile, reduction->exprs);
    return count_issue_slots(tile, reduction->exprs) <= MAX_STEP_COST;
}

// Adjacent threads take adjacent rows, unless a load has vectors along them, so that padding avoids bank conflicts.
static void choose_row_stride(RegisterTile *tile, const Nest *nest) {
    int axis = tile->row_axis;
    tile->row_stride = 1;
    if (get_axis_factor(tile, axis) == 1)
        return;
    FOR_EACH (expr, nest->exprs)
        if (expr->kind == EXPR_LOAD && find_load_vector_axis(tile, expr) == axis)
            return;
    tile->row_stride = tile->extents[axis] / tile->factors[axis];
    Size extent = nest->domain.sizes[axis];
    if (!size_is_constant(extent) || extent->constant % tile->extents[axis])
        tile->vector_axes &= ~AXIS(axis);
}

// Shared memory serves 16-byte loads to 8 threads at a time. The padding of rows keeps those free of bank conflicts
// only if all are at the same step along K, so each split starts at a multiple of 8 if the block has the threads.
static void choose_split_stride(RegisterTile *tile, const Nest *nest, Compiler *c) {
    enum { REQUEST_THREADS = 8 };
    int aligned_stride = (tile->tile_count + REQUEST_THREADS - 1) / REQUEST_THREADS * REQUEST_THREADS;
    tile->split_stride = tile->tile_count;
    FOR_EACH (expr, nest->exprs)
        if (expr->kind == EXPR_LOAD && expr->tensor->memory_space == SPACE_SCRATCH &&
            find_load_vector_axis(tile, expr) == tile->k_axis && tile->tile_count > REQUEST_THREADS &&
            aligned_stride * tile->split_count <= BLOCK_THREADS && is_enabled(c, "align-splits"))
            tile->split_stride = aligned_stride;
}

// ---- Stages and nests

bool match_stage_register_tile(const Stage *stage, ExprList exprs, const MmaTile *mma, const double *extents,
                               RegisterTile *tile) {
    return stage->kind == STAGE_REDUCE && stage->output->dtype == DTYPE_F32 &&
           choose_register_tile(&(TiledReduction){&stage->domain, stage->reduction_axes, exprs, extents, mma}, tile);
}

// Sets the largest extent of a tile along each axis. Returns false unless all are constant, but for an MMA's K axis.
static bool find_tile_extents(const Kernel *kernel, const Nest *nest, double *extents) {
    for (int p = 0; p < nest->domain.rank; p++) {
        int k = tiling_find_axis(&nest->tiling, p);
        Size extent = k == NO_AXIS ? nest->domain.sizes[p] : kernel->axes[k].max_tile_size;
        if ((k != NO_AXIS && !halo_is_empty(nest->tiling.halo[k])) ||
            !(size_is_constant(extent) || (nest->reduction_axes & AXIS(p) && nest_is_mma(kernel, nest))))
            return false;
        extents[p] = ceil(
            size_estimate(size_is_constant(nest->domain.sizes[p]) ? size_min(extent, nest->domain.sizes[p]) : extent));
    }
    return true;
}

static bool match_nest_register_tile(const Kernel *kernel, const Nest *nest, const double *extents,
                                     RegisterTile *tile) {
    FOR_EACH (statement, nest->statements)
        if (statement.kind != STAGE_REDUCE || statement.target->dtype != DTYPE_F32)
            return false;
    MmaTile mma;
    bool is_mma = match_nest_mma(kernel, nest, &mma);
    TiledReduction reduction = {&nest->domain, nest->reduction_axes, nest->exprs, extents, is_mma ? &mma : NULL};
    return nest->contraction.reuses_loads && nest->statements.count <= MAX_STATEMENTS && !nest->loop_bounds.count &&
           choose_register_tile(&reduction, tile);
}

bool may_have_register_tile(const Kernel *kernel, const Nest *nest) {
    double extents[MAX_RANK];
    for (int p = 0; p < nest->domain.rank; p++) {
        extents[p] = ceil(nest_estimate_extent(kernel, nest, p));
        if (tiling_find_axis(&nest->tiling, p) == NO_AXIS && !size_is_constant(nest->domain.sizes[p]))
            return false;
    }
    return match_nest_register_tile(kernel, nest, extents, &(RegisterTile){0});
}

bool is_read_across_rows(const Kernel *kernel, const Tensor *tensor) {
    FOR_EACH (nest, kernel->nests) {
        ExprList exprs = nest->register_tile ? nest->exprs : (ExprList){0};
        FOR_EACH (load, exprs)
            if (load->kind == EXPR_LOAD && load->tensor == tensor &&
                find_contiguous_axis(load) == nest->register_tile->k_axis)
                return true;
    }
    return false;
}

void tile_registers(Program *program, Kernel *kernel) {
    if (kernel->thread_count != BLOCK_THREADS || has_tiled_intermediates(kernel) || find_kernel_chain(kernel))
        return;
    int spare_registers = MAX_CARRIED_REGISTERS;
    FOR_EACH (nest, kernel->nests) {
        RegisterTile tile;
        double extents[MAX_RANK];
        if (!find_tile_extents(kernel, nest, extents) || !match_nest_register_tile(kernel, nest, extents, &tile))
            continue;
        int registers = nest->statements.count * count_points(&tile, shape_axes(&nest->domain) & ~AXIS(tile.k_axis));
        tile.is_carried = can_carry_accumulators(kernel, nest) && tile.tile_count <= BLOCK_THREADS &&
                          tile.step_count <= MAX_CARRIED_STEPS && registers <= spare_registers;
        spare_registers -= tile.is_carried ? registers : 0;
        choose_row_stride(&tile, nest);
        choose_split_stride(&tile, nest, program->compiler);
        nest->register_tile = CLONE(program->compiler, tile);
    }
}
