// Selects the contractions that are lowered as block-level matrix multiply-accumulates (MMA), and their block sizes.
#include "passes/analysis/footprint.h"
#include "passes/gpu/schedule.h"

enum {
    MIN_MN_EXTENT = 8, // estimate, as is the next: smaller contractions run as ordinary reductions
    MIN_K_EXTENT = 4,
    MAX_SPLIT_BF16_K = 256,      // bounds the rounding error of tensor cores
    OPERAND_TILE_WORDS = 2048,   // 8 registers for each of BLOCK_THREADS
    REDUCTION_TILE_K_BYTES = 64, // estimate
    CACHE_LINE_ELEMENTS = 64,    // of 16 bits
    MAX_STAGE_COUNT = 4,
    SPLIT_F32_BLOCK_K = 32, // two stages of six tiles fill MAX_PIPELINE_BYTES
    MIN_SPLIT_F32_K = 512,  // estimate, as is the next: smaller products don't repay a second main loop's compile time
    MIN_SPLIT_F32_TERMS = 1 << 30,
    MAX_SMALL_PIPELINE_BYTES = 36 << 10, // beside scratch
};

const Expr *strip_widening(const Expr *value) {
    const Expr *source = value->kind == EXPR_OP && value->op == OP_CAST ? value->operands[0] : value;
    return value->dtype == DTYPE_F32 && (source->dtype == DTYPE_F16 || source->dtype == DTYPE_BF16) ? source : value;
}

// An f32 operand can pair with a bf16 one if it is split into three bf16 terms; f16 has too little range for that.
// Tensor cores round their sums more coarsely, so the result is as accurate as f32 only if `has_short_k`.
static void choose_dtype(MmaTile *mma, bool has_short_k) {
    const Expr *left = strip_widening(mma->contraction.left), *right = strip_widening(mma->contraction.right);
    DType dtype = left->dtype == DTYPE_F32 ? right->dtype : left->dtype;
    bool has_f32 = left->dtype == DTYPE_F32 || right->dtype == DTYPE_F32;
    if (left->dtype == right->dtype || (has_short_k && has_f32 && dtype == DTYPE_BF16)) {
        mma->dtype = dtype;
        mma->contraction.left = left;
        mma->contraction.right = right;
    }
}

// A reduction tile is a short part of the K axes, or all of them if they are short.
static bool match_mma(const Shape *domain, Contraction contraction, bool has_reduction_tiles, MmaTile *mma) {
    if (!contraction.left)
        return false;
    *mma = (MmaTile){contraction, .dtype = contraction.left->dtype};
    Size k_extent = shape_elements_along(domain->sizes[0]->pool, domain, contraction.k_axes);
    if (is_enabled(size_pool_compiler(k_extent->pool), "tensor-cores"))
        choose_dtype(mma, has_reduction_tiles || size_interval(k_extent).max <= MAX_SPLIT_BF16_K);
    return shape_estimate_elements(domain, contraction.m_axes) >= MIN_MN_EXTENT &&
           shape_estimate_elements(domain, contraction.n_axes) >= MIN_MN_EXTENT &&
           shape_estimate_elements(domain, contraction.k_axes) >= MIN_K_EXTENT;
}

bool match_stage_mma(const Stage *stage, MmaTile *mma) {
    return stage->contraction.reuses_loads && match_mma(&stage->domain, stage->contraction, false, mma);
}

bool uses_tensor_cores(const MmaTile *mma) {
    return dtype_bytes(mma->dtype) == 2;
}

bool match_unsplit_mma(const Stage *stage, MmaTile *mma) {
    return match_stage_mma(stage, mma) && uses_tensor_cores(mma) &&
           mma->contraction.left->dtype == mma->contraction.right->dtype;
}

int count_split_terms(const MmaTile *mma, const Expr *operand) {
    return operand->dtype == mma->dtype ? 1 : 3;
}

static int choose_block_extent(const double *extents, Axes axes, int min_extent, int max_extent) {
    return (int)MAX(MIN(ceil_power_of_two(multiply_along(extents, axes)), max_extent), min_extent);
}

// Predicts whether lowering copies `operand` asynchronously, so that it takes no registers.
static bool is_async_operand(const MmaTile *mma, const Expr *operand) {
    if (!uses_tensor_cores(mma) || operand->kind != EXPR_LOAD || operand->dtype != mma->dtype ||
        expr_has_data_dependent_index(operand))
        return false;
    int last = get_last_axis(shape_axes(&operand->tensor->shape) | 1);
    Size row_length = operand->tensor->shape.sizes[last];
    return operand->index[last]->axes &&
           (!size_is_constant(row_length) || row_length->constant % MAX_THREAD_LANES == 0);
}

bool has_async_operands(const MmaTile *mma) {
    return is_async_operand(mma, mma->contraction.left) && is_async_operand(mma, mma->contraction.right);
}

// Operands that pass through registers are double-buffered. More stages keep more asynchronous copies in flight.
static void choose_stage_count(MmaTile *mma, double k_extent, int max_bytes) {
    bool has_async_operand =
        is_async_operand(mma, mma->contraction.left) || is_async_operand(mma, mma->contraction.right);
    mma->stage_count = 2;
    while (has_async_operand && mma->stage_count < MAX_STAGE_COUNT && mma->stage_count * mma->block_k < k_extent &&
           (mma->stage_count + 1) * get_mma_stage_bytes(mma) <= max_bytes)
        mma->stage_count++;
}

// A thread uses up to 64 registers for accumulators, and 8 for each operand's prefetched tile.
void choose_mma_block(MmaTile *mma, const double *extents, bool has_scratch) {
    int bytes = dtype_bytes(mma->dtype), min_extent = bytes == 2 ? 32 : 16, max_extent = bytes == 8 ? 64 : 128;
    mma->block_m = choose_block_extent(extents, mma->contraction.m_axes, min_extent, max_extent);
    mma->block_n = choose_block_extent(extents, mma->contraction.n_axes, min_extent, max_extent);
    int block_mn = MAX(MAX(mma->block_m, mma->block_n), 32);
    bool is_split = mma->contraction.left->dtype != mma->contraction.right->dtype;
    int max_block_k = is_split ? 16 : OPERAND_TILE_WORDS * 4 / bytes / block_mn;
    if (!has_scratch && has_async_operands(mma))
        max_block_k = MAX(max_block_k, CACHE_LINE_ELEMENTS);
    mma->block_k = choose_block_extent(extents, mma->contraction.k_axes, 16, max_block_k);
    choose_stage_count(mma, multiply_along(extents, mma->contraction.k_axes),
                       has_scratch ? MAX_SMALL_PIPELINE_BYTES : MAX_PIPELINE_BYTES);
}

static bool kernel_has_scratch(const Kernel *kernel) {
    FOR_EACH (nest, kernel->nests)
        FOR_EACH (statement, nest->statements)
            if (statement.target->memory_space == SPACE_SCRATCH)
                return true;
    return false;
}

bool match_nest_mma(const Kernel *kernel, const Nest *nest, MmaTile *mma) {
    bool has_reduction_tiles = nest_find_ancestor(nest, LOOP_REDUCTION_TILES);
    if (kernel->is_for_message || !match_mma(&nest->domain, nest->contraction, has_reduction_tiles, mma))
        return false;
    double extents[MAX_RANK];
    for (int p = 0; p < nest->domain.rank; p++)
        extents[p] = nest_estimate_extent(kernel, nest, p);
    choose_mma_block(mma, extents, kernel_has_scratch(kernel));
    if (has_reduction_tiles) // leave shared memory for them
        mma->block_k = MIN(mma->block_k, MAX(REDUCTION_TILE_K_BYTES / dtype_bytes(mma->dtype), 16));
    return true;
}

bool match_split_mma(const Kernel *kernel, const Nest *nest, const MmaTile *mma, MmaTile *split) {
    *split = (MmaTile){mma->contraction, DTYPE_BF16, mma->block_m, mma->block_n, SPLIT_F32_BLOCK_K, .stage_count = 2};
    return mma->dtype == DTYPE_F32 && mma->block_m == MAX_MN_TILE && mma->block_n >= MAX_MN_TILE / 2 &&
           is_only_nest(kernel, nest) && !nest_find_ancestor(nest, LOOP_REDUCTION_TILES) &&
           nest_estimate_points(kernel, nest, mma->contraction.k_axes) >= MIN_SPLIT_F32_K &&
           shape_estimate_elements(&nest->domain, ~(Axes)0) >= MIN_SPLIT_F32_TERMS &&
           is_enabled(size_pool_compiler(nest->domain.sizes[0]->pool), "split-f32");
}

bool nest_is_mma(const Kernel *kernel, const Nest *nest) {
    return match_nest_mma(kernel, nest, &(MmaTile){0});
}

bool kernel_has_mma(const Kernel *kernel) {
    FOR_EACH (nest, kernel->nests)
        if (nest_is_mma(kernel, nest))
            return true;
    return false;
}

int get_smem_pitch(const MmaTile *mma, int length) {
    return length + ACCESS_BYTES / dtype_bytes(mma->dtype);
}

int get_smem_tile_bytes(const MmaTile *mma, int block_mn) {
    return mma->block_k * (uses_tensor_cores(mma) ? block_mn : get_smem_pitch(mma, block_mn)) * dtype_bytes(mma->dtype);
}

int get_mma_stage_bytes(const MmaTile *mma) {
    return count_split_terms(mma, mma->contraction.left) * get_smem_tile_bytes(mma, mma->block_m) +
           count_split_terms(mma, mma->contraction.right) * get_smem_tile_bytes(mma, mma->block_n);
}

int get_mma_buffer_bytes(const MmaTile *mma) {
    return mma->stage_count * get_mma_stage_bytes(mma);
}
