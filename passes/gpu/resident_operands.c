// Keeps all operands of a chain of narrow 16-bit contractions resident in shared memory, where tensor cores read them
// in place. Activations are there already. Weights are copied once for each block, and other operands once for each
// tile. Such a contraction has no pipeline and no barrier of its own.
#include "passes/gpu/chain.h"
#include "passes/gpu/register_tiles.h"

#include <math.h>

enum {
    MAX_MN_EXTENT = 128, // the largest MMA block
    MAX_K_EXTENT = 256,  // an estimate, as is the next
    MIN_TILE = 16,
    MAX_REDUCTION_BUFFER_BYTES = 16 << 10, // what get_buffer_bytes() may return, unless there is a register tile
    CHUNK_ELEMENTS = 8,                    // in a row of an 8x8 matrix
};

int get_resident_pitch(int row_length) {
    int chunk_count = (row_length + CHUNK_ELEMENTS - 1) / CHUNK_ELEMENTS;
    return (chunk_count | 1) * CHUNK_ELEMENTS;
}

// ---- Operands

// Whether `operand` reads a whole matrix, as it is or transposed.
static bool is_matrix_load(const Nest *nest, const Expr *operand) {
    if (operand->kind != EXPR_LOAD || operand->operand_count)
        return false;
    const Shape *shape = &operand->tensor->shape;
    FOR_EACH_BIT (d, shape_axes(shape)) {
        int axis = index_get_axis(operand->index[d]);
        if (axis == NO_AXIS || nest->domain.sizes[axis] != shape->sizes[d])
            return false;
    }
    return __builtin_popcount(shape_axes(shape)) == 2;
}

static bool is_resident(const Nest *nest, const Expr *operand) {
    const Tensor *tensor = operand->tensor;
    return is_matrix_load(nest, operand) && tensor->memory_space == SPACE_SCRATCH && !tensor->storage &&
           tensor->writer->kind == STAGE_MAP && shape_axes(&tensor->shape) & AXIS(tensor->layout.inner_axis);
}

static bool reads_only_inputs(const Program *program, const Kernel *kernel, const Expr *operand) {
    AccessList loads = collect_loads(program, expr_flatten(program->exprs, &operand, 1));
    FOR_EACH (load, loads)
        FOR_EACH (fused, kernel->stages)
            if (tensors_share_memory(fused.stage->output, load.tensor))
                return false;
    return true;
}

// An operand that is not in shared memory yet.
typedef struct OperandCopy {
    Nest *nest;
    const Expr *operand;
    AxisOrder order; // of the copy's axes
    int source;      // the index of the first OperandCopy with the same elements
    Tensor *tensor;
} OperandCopy;
typedef LIST(OperandCopy) OperandCopyList;

static bool has_same_elements(const OperandCopy *a, const OperandCopy *b) {
    const Tensor *tensor = a->operand->tensor;
    return is_matrix_load(a->nest, a->operand) && is_matrix_load(b->nest, b->operand) && tensor == b->operand->tensor &&
           access_find_axis(tensor, a->operand->index, a->nest->tiling.axis[0]) ==
               access_find_axis(tensor, b->operand->index, b->nest->tiling.axis[0]);
}

static void add_copy(const Program *program, const Kernel *kernel, OperandCopyList *copies, Nest *nest,
                     const Expr *operand) {
    AccessList loads = collect_loads(program, expr_flatten(program->exprs, &operand, 1));
    int inner = is_matrix_load(nest, operand)
                    ? index_get_axis(operand->index[get_last_axis(shape_axes(&operand->tensor->shape))])
                    : find_fastest_axis(program, kernel, nest, loads, operand->axes);
    OperandCopy copy = {nest, operand, {2, {get_last_axis(operand->axes & ~AXIS(inner)), inner}}, .source = 0};
    while (copy.source < copies->count && !has_same_elements(&copies->items[copy.source], &copy))
        copy.source++;
    APPEND(program->compiler, *copies, copy);
}

static bool is_narrow_axis(const Nest *nest, Axes axes, int max_extent) {
    if (__builtin_popcount(axes) != 1)
        return false;
    Size extent = nest->domain.sizes[get_last_axis(axes)];
    return nest->tiling.axis[0] == get_last_axis(axes) || (size_is_constant(extent) && extent->constant <= max_extent);
}

static bool is_narrow_mma(const Nest *nest, const MmaTile *mma) {
    const Contraction *c = &mma->contraction;
    return uses_tensor_cores(mma) && c->left->dtype == c->right->dtype && !c->batch_axes &&
           c->left->axes == (c->m_axes | c->k_axes) && c->right->axes == (c->n_axes | c->k_axes) &&
           is_narrow_axis(nest, c->m_axes, MAX_MN_EXTENT) && is_narrow_axis(nest, c->n_axes, MAX_MN_EXTENT) &&
           is_narrow_axis(nest, c->k_axes, MAX_K_EXTENT);
}

int count_narrow_mmas(const Kernel *kernel) {
    if (kernel->axis_count != 1 || has_tiled_intermediates(kernel))
        return 0;
    int count = 0;
    FOR_EACH (nest, kernel->nests) {
        MmaTile mma;
        bool is_mma = match_nest_mma(kernel, nest, &mma);
        if (nest->loop_bounds.count || !halo_is_empty(nest->tiling.halo[0]) || nest->tiling.scale_log2[0] ||
            (is_mma && !is_narrow_mma(nest, &mma)))
            return 0;
        count += is_mma;
    }
    return count;
}

static OperandCopyList collect_copies(const Program *program, const Kernel *kernel) {
    OperandCopyList copies = {0};
    FOR_EACH (nest, kernel->nests) {
        MmaTile mma;
        if (!match_nest_mma(kernel, nest, &mma))
            continue;
        if (!is_resident(nest, mma.contraction.left))
            add_copy(program, kernel, &copies, nest, mma.contraction.left);
        if (!is_resident(nest, mma.contraction.right))
            add_copy(program, kernel, &copies, nest, mma.contraction.right);
    }
    return copies;
}

// ---- Fitting shared memory

// An upper bound for a tile of `tile_size` along `tiled_axis`, with any padding. Infinite if it depends on a call.
static double bound_tile_bytes(const Shape *shape, int tiled_axis, int inner_axis, double tile_size, DType dtype) {
    double elements = 1;
    for (int d = 0; d < shape->rank; d++) {
        double extent = d == tiled_axis                     ? tile_size
                        : size_is_constant(shape->sizes[d]) ? (double)shape->sizes[d]->constant
                                                            : INFINITY;
        elements *= d == inner_axis ? extent + 2 * CHUNK_ELEMENTS : MAX(extent, 1);
    }
    return elements * dtype_bytes(dtype) + CACHE_LINE;
}

static double bound_shared_bytes(const Kernel *kernel, OperandCopyList copies, double tile_size) {
    double bytes = 0, buffer_bytes = MAX_REDUCTION_BUFFER_BYTES;
    FOR_EACH (nest, kernel->nests) {
        if (nest->contraction.reuses_loads && !nest_is_mma(kernel, nest))
            buffer_bytes = MAX_EXCHANGE_BYTES;
        FOR_EACH (statement, nest->statements) {
            const Tensor *tensor = statement.target;
            if (tensor->memory_space == SPACE_SCRATCH)
                bytes += bound_tile_bytes(&tensor->shape, tensor->tiling.axis[0], tensor->layout.inner_axis, tile_size,
                                          tensor->dtype);
        }
    }
    for (int i = 0; i < copies.count; i++) {
        const OperandCopy *copy = &copies.items[i];
        const int *axes = copy->order.axes, tiled_axis = copy->nest->tiling.axis[0];
        Shape shape = {0};
        shape_append(&shape, copy->nest->domain.sizes[axes[0]]);
        shape_append(&shape, copy->nest->domain.sizes[axes[1]]);
        if (copy->source == i)
            bytes += bound_tile_bytes(&shape,
                                      tiled_axis == axes[0]   ? 0
                                      : tiled_axis == axes[1] ? 1
                                                              : NO_AXIS,
                                      1, tile_size, copy->operand->dtype);
    }
    return bytes + buffer_bytes;
}

// Returns 0 if no tile of at least half the cost model's size fits.
static double choose_tile_size(const Kernel *kernel, OperandCopyList copies) {
    double max_size = MAX(MIN(ceil_power_of_two(kernel->axes[0].estimated_tile_size), MAX_MN_EXTENT), MIN_TILE);
    for (int size = (int)max_size; size >= MAX(max_size / 2, MIN_TILE); size /= 2)
        if (bound_shared_bytes(kernel, copies, size) <= TDSL_CUDA_SHARED_BYTES)
            return size;
    return 0;
}

// ---- The rewrite

// `*first_tile_node` is the last copy that only a block's first tile makes, or NULL.
static void insert_copy(Program *program, Kernel *kernel, OperandCopy *copy, LoopNode **first_tile_node) {
    const Expr *destination = create_temporary(program, copy->nest, copy->operand->dtype, copy->order, SPACE_SCRATCH);
    LoopNode *node = create_copy_nest(program, copy->nest, copy->operand->axes, destination, copy->operand)->node;
    copy->tensor = destination->tensor;
    if (copy->operand->axes & tiling_get_axes(&copy->nest->tiling) ||
        !reads_only_inputs(program, kernel, copy->operand)) {
        loop_insert_before(program, kernel, copy->nest->node, node);
        return;
    }
    if (*first_tile_node)
        loop_insert_after(program, kernel, *first_tile_node, node);
    else
        loop_insert_before(program, kernel, kernel->nests.items[0]->node,
                           loop_guard_first_tile(program, node, AXIS(0)));
    *first_tile_node = node;
}

void make_operands_resident(Program *program, Kernel *kernel) {
    if (count_narrow_mmas(kernel) < 2 || find_kernel_chain(kernel))
        return;
    OperandCopyList copies = collect_copies(program, kernel);
    double tile_size = choose_tile_size(kernel, copies);
    if (!tile_size)
        return;
    kernel->axes[0].estimated_tile_size = tile_size;
    kernel->has_resident_operands = true;
    LoopNode *first_tile_node = NULL;
    for (int i = 0; i < copies.count; i++) {
        OperandCopy *copy = &copies.items[i];
        if (copy->source == i)
            insert_copy(program, kernel, copy, &first_tile_node);
        Size index[2];
        for (int d = 0; d < COUNT_OF(index); d++)
            index[d] = size_index(copy->order.axes[d], copy->nest->domain.sizes[copy->order.axes[d]]);
        replace_in_nest(program, copy->nest, copy->operand,
                        expr_load(program->exprs, copies.items[copy->source].tensor, index, NULL));
    }
    map_to_threads(program, kernel);
}

// ---- For later passes and lowering

bool is_resident_operand(const Kernel *kernel, const Tensor *tensor) {
    FOR_EACH (nest, kernel->nests) {
        MmaTile mma;
        if (kernel->has_resident_operands && match_nest_mma(kernel, nest, &mma) &&
            (mma.contraction.left->tensor == tensor || mma.contraction.right->tensor == tensor))
            return true;
    }
    return false;
}

ResidentBlock choose_resident_block(const Kernel *kernel, const Nest *nest) {
    enum { ATOM_M = 16, ATOM_N = 8, WARP_COUNT = BLOCK_THREADS / WARP_SIZE };
    int extents[2];
    for (int i = 0; i < COUNT_OF(extents); i++) {
        int axis = get_last_axis(i ? nest->contraction.n_axes : nest->contraction.m_axes);
        Size extent = nest->tiling.axis[0] == axis ? kernel->axes[0].max_tile_size : nest->domain.sizes[axis];
        extents[i] = (int)ceil_power_of_two((double)extent->constant);
    }
    ResidentBlock block = {.n = MAX(extents[1], ATOM_N), .warp_rows = 1};
    block.m = MAX(MAX(extents[0], ATOM_M), WARP_COUNT * ATOM_M * ATOM_N / block.n);
    for (int warp_count = 1; warp_count < WARP_COUNT; warp_count *= 2) {
        int rows = block.m / block.warp_rows, columns = block.n / (warp_count / block.warp_rows);
        block.warp_rows *= rows > ATOM_M && rows >= columns ? 2 : 1;
    }
    return block;
}

bool carries_resident_accumulators(const Kernel *kernel, const Nest *nest) {
    int spare_registers = MAX_CARRIED_REGISTERS;
    FOR_EACH (other, kernel->nests) {
        if (!nest_is_mma(kernel, other) || !can_carry_accumulators(kernel, other))
            continue;
        ResidentBlock block = choose_resident_block(kernel, other);
        spare_registers -= block.m * block.n / BLOCK_THREADS;
        if (other == nest)
            return spare_registers >= 0;
    }
    return false;
}
