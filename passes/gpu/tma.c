// Selects the contractions that TMA can feed, and describes their operands' tiles as boxes of tensors.
#include "passes/gpu/tma.h"

#include "passes/lower/lower.h"

#include <math.h>

enum { MIN_WIDE_TILE_K = 1024 };          // estimate: with fewer terms, hiding the epilogue gains more than a wide tile
enum { MIN_WIDE_TILE_COUNT = 128 };       // nearly one for each SM
static const double WIDE_TILE_TIME = 1.7; // estimate, relative to that of a tile of half its width
static const double MAX_K_PADDING = 4.0 / 3; // bounds the products of the zeros that fill a step

// ---- Operands

// Returns the constant extent of a tile along `axis` of the domain, or 0 if it depends on run-time sizes.
static int64_t get_tile_extent(const TmaContraction *tma, int axis) {
    int k = tiling_find_axis(&tma->nest->tiling, axis);
    Size extent = tma->nest->domain.sizes[axis], tile = k == NO_AXIS ? extent : tma->kernel->axes[k].max_tile_size;
    tile = size_is_constant(extent) ? size_min(tile, extent) : tile;
    return size_is_constant(tile) ? tile->constant : 0;
}

// Whether the tile has a constant shape along `axes`, and at most `limit` points.
static bool has_tile_within(const TmaContraction *tma, Axes axes, int limit) {
    double point_count = 1;
    FOR_EACH_BIT (p, axes)
        point_count *= (double)get_tile_extent(tma, (int)p);
    return point_count >= 1 && point_count <= limit;
}

// Whether `guard` only tests that the indices of `load` are within its tensor, so that it equals TMA's zero fill.
static bool is_bounds_test(const Expr *guard, const Expr *load) {
    if (guard->kind == EXPR_OP && guard->op == OP_AND)
        return is_bounds_test(guard->operands[0], load) && is_bounds_test(guard->operands[1], load);
    FOR_EACH_BIT (d, guard->kind == EXPR_CONDITION ? shape_axes(&load->tensor->shape) : 0) {
        Size extent = load->tensor->shape.sizes[d];
        if (guard->size == load->index[d] || guard->size == size_plus(size_sub(extent, load->index[d]), -1))
            return size_interval(extent).min > 0; // an empty tensor has no tensor map
    }
    return false;
}

// Whether a tensor map describes the loaded tensor: it is row-major, and its rows are aligned.
static bool has_tensor_map(const Expr *load) {
    if (load->kind != EXPR_LOAD || expr_has_data_dependent_index(load) ||
        (load->guard && !is_bounds_test(load->guard, load)))
        return false;
    const Tensor *tensor = load->tensor;
    int rank = __builtin_popcount(shape_axes(&tensor->shape));
    if (rank < 2 || rank > TDSL_CUDA_MAX_MAP_RANK || shape_has_computed_size(&tensor->shape))
        return false;
    int inner = get_last_axis(shape_axes(&tensor->shape));
    return tensor->memory_space == SPACE_GLOBAL && tensor->layout.inner_axis >= inner && tensor->layout.padding <= 1 &&
           !tensor->layout.panel_width && size_is_multiple(tensor->shape.sizes[inner], MAX_THREAD_LANES);
}

// Makes the box `extent` long for `axis` of the domain. That must step by 1 along exactly one axis of the tensor, which
// is before `*end`, and becomes the next `*end`.
static bool extend_box(const TmaContraction *tma, TmaOperand *operand, int axis, int extent, int *end) {
    const Expr *load = operand->load;
    int tensor_axis = NO_AXIS, use_count = 0;
    FOR_EACH_BIT (d, shape_axes(&load->tensor->shape)) {
        if (load->index[d]->axes & AXIS(axis)) {
            tensor_axis = (int)d;
            use_count++;
        }
    }
    if (use_count != 1 || tensor_axis >= *end)
        return false;
    Size offset = size_sub(load->index[tensor_axis], size_index(axis, tma->nest->domain.sizes[axis]));
    bool is_innermost = *end == MAX_RANK;
    operand->box[tensor_axis] = extent;
    *end = tensor_axis;
    return !(offset->axes & AXIS(axis)) &&
           (!is_innermost || (tensor_axis == get_last_axis(shape_axes(&load->tensor->shape)) &&
                              size_is_multiple(offset, MAX_THREAD_LANES)));
}

// The terms that fill the last step must be zeros, so they must lie outside the tensor.
static bool ends_with_zeros(const TmaContraction *tma, const Expr *load, int k_axis) {
    Size extent = tma->nest->domain.sizes[k_axis];
    FOR_EACH_BIT (d, shape_axes(&load->tensor->shape))
        if (index_get_axis(load->index[d]) == k_axis && load->tensor->shape.sizes[d] == extent)
            return true;
    return size_is_multiple(extent, TMA_PANEL_LENGTH);
}

static bool match_operand(const TmaContraction *tma, TmaOperand *operand) {
    const Expr *load = operand->load;
    int k_axis = get_last_axis(tma->mma.contraction.k_axes), mn_axis = get_last_axis(operand->mn_axes), end = MAX_RANK;
    if (!has_tensor_map(load) || !ends_with_zeros(tma, load, k_axis) ||
        !has_tile_within(tma, operand->mn_axes, operand->block_mn))
        return false;
    for (int d = 0; d < MAX_RANK; d++)
        operand->box[d] = 1;
    operand->is_k_major = load->index[get_last_axis(shape_axes(&load->tensor->shape))]->axes & AXIS(k_axis);
    if (!operand->is_k_major)
        return (operand->mn_axes == AXIS(mn_axis) || get_tile_extent(tma, mn_axis) % TMA_PANEL_LENGTH == 0) &&
               extend_box(tma, operand, mn_axis, TMA_PANEL_LENGTH, &end) &&
               extend_box(tma, operand, k_axis, TMA_PANEL_LENGTH, &end);
    bool is_box = extend_box(tma, operand, k_axis, TMA_PANEL_LENGTH, &end);
    for (int p = mn_axis; p >= 0 && is_box; p--)
        if (operand->mn_axes & AXIS(p) && get_tile_extent(tma, p) > 1)
            is_box = extend_box(tma, operand, p, (int)get_tile_extent(tma, p), &end);
    return is_box;
}

static bool match_operands(TmaContraction *tma) {
    const Contraction *contraction = &tma->mma.contraction;
    tma->operands[0] = (TmaOperand){contraction->left, contraction->m_axes, .block_mn = tma->mma.block_m};
    tma->operands[1] = (TmaOperand){contraction->right, contraction->n_axes, .block_mn = tma->mma.block_n};
    return match_operand(tma, &tma->operands[0]) && match_operand(tma, &tma->operands[1]);
}

// ---- Tiles of 256 columns, which copy a quarter fewer bytes for each product

static double estimate_tile_count(const Kernel *kernel) {
    double count = 1;
    for (const TileAxis *axis = kernel->axes; axis < kernel->axes + kernel->axis_count; axis++)
        count *= ceil(size_estimate(axis->extent) / size_estimate(axis->max_tile_size));
    return count;
}

// The tiles of the busiest block. A run-time count may be any, so it is not rounded up to whole waves.
static double estimate_waves(const Program *program, const Kernel *kernel) {
    double waves = estimate_tile_count(kernel) / SM_COUNT;
    return size_is_constant(count_tasks(program, kernel)) ? ceil(waves) : waves;
}

static bool widen_tile(Program *program, const TmaContraction *tma, TmaContraction *wide) {
    const Nest *nest = tma->nest;
    int k = tiling_find_axis(&nest->tiling, get_last_axis(tma->mma.contraction.n_axes));
    if (k == NO_AXIS || tma->mma.block_n != MAX_MN_TILE ||
        shape_estimate_elements(&nest->domain, tma->mma.contraction.k_axes) < MIN_WIDE_TILE_K)
        return false;
    Kernel *kernel = duplicate(program->compiler, tma->kernel, 1, sizeof *kernel);
    TileAxis *axis = &kernel->axes[k];
    axis->max_tile_size = size_times(axis->max_tile_size, 2);
    axis->tile_count = axis->chunk_count = size_ceil_div(axis->tile_count, program_constant(program, 2));
    *wide = *tma;
    wide->kernel = kernel;
    wide->mma.block_n *= 2;
    return estimate_tile_count(kernel) >= MIN_WIDE_TILE_COUNT &&
           WIDE_TILE_TIME * estimate_waves(program, kernel) <= estimate_waves(program, tma->kernel) &&
           match_operands(wide) && is_enabled(program->compiler, "wide-tiles");
}

// ---- Kernels

// Whether each task computes one output block of the kernel's first nest over all of K, and nothing else.
static bool has_only_contraction(const Kernel *kernel) {
    const Nest *nest = kernel->nests.items[0];
    if (nest->chain || !is_only_nest(kernel, nest) || !size_is(kernel->scratch_bytes, 0) ||
        get_accumulated_axes(nest) || nest_find_ancestor(nest, LOOP_REDUCTION_TILES) || kernel_has_one_task(kernel))
        return false;
    FOR_EACH (other, kernel->nests)
        if (other->loop_bounds.count || shape_has_computed_size(&other->domain))
            return false;
    return true;
}

const TmaContraction *match_tma_contraction(Program *program, const Kernel *kernel) {
    TmaContraction tma = {kernel, .nest = kernel->nests.count ? kernel->nests.items[0] : NULL}, wide;
    if (!tma.nest || !has_only_contraction(kernel) || !match_nest_mma(kernel, tma.nest, &tma.mma) ||
        !uses_tensor_cores(&tma.mma) || tma.mma.contraction.left->dtype != tma.mma.contraction.right->dtype)
        return NULL;
    double k_extent = size_estimate(tma.nest->domain.sizes[get_last_axis(tma.mma.contraction.k_axes)]);
    if (tma.mma.block_m != TMA_BLOCK_M || tma.mma.block_n < TMA_PANEL_LENGTH ||
        ceil(k_extent / TMA_PANEL_LENGTH) * TMA_PANEL_LENGTH > MAX_K_PADDING * k_extent ||
        !has_tile_within(&tma, tma.mma.contraction.batch_axes, 1) || !match_operands(&tma) ||
        !is_enabled(program->compiler, "tma"))
        return NULL;
    return duplicate(program->compiler, widen_tile(program, &tma, &wide) ? &wide : &tma, 1, sizeof tma);
}
