// Sizes a kernel's tiles and thread blocks. Tile sizes start from the cost model's, and are constant where possible, so
// that threads delinearize their indices with shifts. Only rows of run-time length make them depend on the call.
#include "passes/gpu/chain.h"
#include "passes/gpu/register_tiles.h"

#include <math.h>

enum {
    MAX_TILE_ELEMENTS = 8192,         // estimate: 32 for each thread
    LONG_ROW_ELEMENTS = 16384,        // estimate. Such a row gets more threads, so that fewer rows are in L2 at once
    BLOCK_REGISTERS = 65536,          // CUDA's limit
    MAX_K_TILE = 4096,                // estimate
    TARGET_BLOCKS = 4 * SM_COUNT,     // estimate of the blocks that fill the GPU
    TARGET_MMA_BLOCKS = 2 * SM_COUNT, // an SM has registers for two MMA blocks
    MAX_CHUNK_TILES = 256,            // bounds the rounding error of a partial sum
    MIN_TILE = 8,                     // estimate, as is the next: fit_scratch() stops halving here
    MIN_REDUCTION_TILE = 32,
    SCRATCH_ALIGNMENT = 128, // 32 banks of 4 bytes
};

static Size to_positive_size(const Program *program, double value) {
    return program_constant(program, (int64_t)MAX(value, 1));
}

static const Nest *find_largest_nest(const Kernel *kernel) {
    const Nest *largest = kernel->nests.items[0];
    FOR_EACH (nest, kernel->nests)
        if (nest_estimate_points(kernel, nest, ~(Axes)0) > nest_estimate_points(kernel, largest, ~(Axes)0))
            largest = nest;
    return largest;
}

static bool has_reduction_tiles(const Kernel *kernel) {
    FOR_EACH (nest, kernel->nests)
        if (nest_find_ancestor(nest, LOOP_REDUCTION_TILES))
            return true;
    return false;
}

bool has_tiled_intermediates(const Kernel *kernel) {
    FOR_EACH (nest, kernel->nests)
        FOR_EACH (statement, nest->statements)
            if (statement.target->memory_space == SPACE_SCRATCH && statement.target->is_superlinear)
                return kernel_has_mma(kernel);
    return has_reduction_tiles(kernel);
}

// Makes tiles a multiple of the vector width. Much smaller nests are ignored, and may have partial vectors.
static void choose_tile_multiples(Kernel *kernel) {
    double min_elements = nest_estimate_points(kernel, find_largest_nest(kernel), ~(Axes)0) / MAX_THREAD_LANES;
    for (int k = 0; k < kernel->axis_count; k++) {
        TileAxis *axis = &kernel->axes[k];
        axis->tile_multiple = 1;
        FOR_EACH (nest, kernel->nests)
            if (nest->tiling.axis[k] != NO_AXIS && nest->tiling.axis[k] == nest->schedule.vector_axis &&
                nest_estimate_points(kernel, nest, ~(Axes)0) >= min_elements)
                axis->tile_multiple = MAX(axis->tile_multiple, nest->schedule.lanes);
        axis->estimated_tile_size = MAX(ceil_power_of_two(axis->estimated_tile_size), axis->tile_multiple);
    }
}

// Small tiles cost little at large sizes, and keep the SMs busy at small ones. A map's tile is one loop iteration.
static int get_max_tile_elements(const Kernel *kernel, const Nest *largest) {
    FOR_EACH (nest, kernel->nests)
        if (nest->statements.items[0].kind == STAGE_SORT)
            return nest->merge.length ? BLOCK_THREADS : SORT_TILE_ELEMENTS;
    if (may_have_register_tile(kernel, largest))
        return MAX_TILE_ELEMENTS * MAX_REGISTER_TILE_SIDE;
    bool is_map = kernel->nests.count == 1 && !largest->reduction_axes;
    return is_map ? BLOCK_THREADS * largest->schedule.lanes * largest->schedule.unroll_factor : MAX_TILE_ELEMENTS;
}

static void limit_tile(Kernel *kernel, bool has_fixed_shape) {
    const Nest *nest = find_largest_nest(kernel);
    StageKind kind = nest->statements.items[0].kind;
    double limit = get_max_tile_elements(kernel, nest);
    // A reduction's tile stays at least a warp wide along the innermost axis, which adjacent threads take.
    Axes coalesced = nest->reduction_axes ? get_kernel_axes(&nest->tiling, axis_to_set(get_innermost_axis(nest))) : 0;
    while (kind != STAGE_SCATTER && nest_estimate_points(kernel, nest, ~(Axes)0) > limit) {
        TileAxis *halved = NULL;
        for (int k = 0; k < kernel->axis_count; k++) {
            TileAxis *axis = &kernel->axes[k];
            bool can_halve = axis->estimated_tile_size > axis->tile_multiple * (coalesced & AXIS(k) ? WARP_SIZE : 1);
            if (can_halve && (!halved || (has_fixed_shape && axis->estimated_tile_size > halved->estimated_tile_size)))
                halved = axis;
        }
        if (!halved)
            return;
        halved->estimated_tile_size /= 2;
    }
}

// A larger tile would only run several MMA blocks sequentially, and leave fewer tiles for the SMs at small sizes.
static void limit_mma_tile(Kernel *kernel) {
    Axes accumulated = 0;
    FOR_EACH (nest, kernel->nests)
        if (nest_is_mma(kernel, nest))
            accumulated |= get_accumulated_axes(nest);
    for (int k = 0; k < kernel->axis_count; k++)
        kernel->axes[k].estimated_tile_size =
            MIN(kernel->axes[k].estimated_tile_size, accumulated & AXIS(k) ? MAX_K_TILE : MAX_MN_TILE);
}

// An overestimate. Each unrolled iteration keeps its index, its loads and their addresses live until it is computed.
static int estimate_registers(const Nest *nest) {
    enum { KERNEL_REGISTERS = 16, ADDRESS_REGISTERS = 2, SLOTS_PER_REGISTER = 4 };
    int per_iteration = ADDRESS_REGISTERS * nest->schedule.loop_count, cost = 0;
    FOR_EACH (expr, nest->exprs) {
        int word_count = MAX(dtype_bytes(expr->dtype) / 4, 1);
        cost += expr_cost(expr) * word_count;
        if (expr->kind == EXPR_LOAD && expr->axes & axis_to_set(get_innermost_axis(nest)))
            per_iteration += ADDRESS_REGISTERS + nest->schedule.lanes * word_count;
    }
    return KERNEL_REGISTERS + nest->schedule.unroll_factor * per_iteration + cost / SLOTS_PER_REGISTER;
}

// A long row gets as many threads as there are registers for.
static int choose_thread_count(const Kernel *kernel) {
    const Nest *largest = find_largest_nest(kernel);
    if (nest_estimate_points(kernel, largest, ~(Axes)0) < LONG_ROW_ELEMENTS ||
        largest->statements.items[0].kind == STAGE_SCATTER || may_have_register_tile(kernel, largest))
        return BLOCK_THREADS;
    int threads = MAX_BLOCK_THREADS;
    FOR_EACH (nest, kernel->nests)
        while (threads > BLOCK_THREADS && threads * estimate_registers(nest) > BLOCK_REGISTERS)
            threads /= 2;
    return threads;
}

// The product of the tile sizes. It grows where the untiled extents are smaller at run time than their estimates.
static Size get_tile_volume(Program *program, const Kernel *kernel) {
    const Nest *nest = find_largest_nest(kernel);
    Size row_length =
        size_upper_bound(shape_elements_along(program->graph->sizes, &nest->domain, ~tiling_get_axes(&nest->tiling)));
    double volume = 1;
    for (int k = 0; k < kernel->axis_count; k++)
        volume *= kernel->axes[k].estimated_tile_size;
    if (size_is_constant(row_length) || nest->statements.items[0].kind == STAGE_SCATTER)
        return to_positive_size(program, volume);
    double estimate = size_estimate(row_length);
    Size elements = to_positive_size(program, volume > 1 ? volume * estimate : MIN(estimate, MAX_TILE_ELEMENTS));
    return program_define(program, "points", size_div(elements, size_max(row_length, program_constant(program, 1))));
}

// Divides the tile volume among the axes, innermost first. The outermost takes the remainder.
static void choose_max_tile_sizes(Program *program, Kernel *kernel, bool has_fixed_shape) {
    Size remaining = has_fixed_shape ? NULL : get_tile_volume(program, kernel), one = to_positive_size(program, 1);
    for (int k = kernel->axis_count - 1; k >= 0; k--) {
        TileAxis *axis = &kernel->axes[k];
        Size length = to_positive_size(program, axis->estimated_tile_size), extent = size_upper_bound(axis->extent);
        bool is_capped = false;
        for (int outer = 0; outer < k; outer++)
            is_capped |= kernel->axes[outer].estimated_tile_size > 1;
        if (remaining)
            length = is_capped ? size_min(length, remaining) : remaining;
        if ((remaining && k > 0) || size_is_constant(extent))
            length = size_min(length, extent);
        Size multiples = size_max(size_ceil_div(length, to_positive_size(program, axis->tile_multiple)), one);
        axis->max_tile_size = size_times(program_define(program, "multiples", multiples), axis->tile_multiple);
        remaining = remaining ? size_div(remaining, axis->max_tile_size) : NULL;
    }
}

// A reduction axis has a tile even if it is empty, to store the reduction's identity.
static void choose_chunks(Program *program, Kernel *kernel) {
    // With tiled intermediates each partial result is a whole row, so their number must not grow with the row length.
    bool is_bounded = has_tiled_intermediates(kernel);
    int target_blocks = is_bounded ? SM_COUNT : kernel_has_mma(kernel) ? TARGET_MMA_BLOCKS : TARGET_BLOCKS;
    Axes accumulated = 0;
    FOR_EACH (nest, kernel->nests)
        accumulated |= get_accumulated_axes(nest) & ~AXIS(kernel->axis_count);
    Size one = program_constant(program, 1), tasks = one;
    for (int k = 0; k < kernel->axis_count; k++) {
        TileAxis *axis = &kernel->axes[k];
        Size count = size_ceil_div(size_upper_bound(axis->extent), axis->max_tile_size);
        axis->chunk_count = axis->tile_count =
            program_define(program, "tiles", accumulated & AXIS(k) ? size_max(count, one) : count);
        axis->has_no_empty_tile = !axis->extent->is_computed && !(accumulated & AXIS(k));
        if (!(accumulated & AXIS(k)))
            tasks = size_mul(tasks, axis->tile_count);
    }
    FOR_EACH_BIT (k, accumulated) {
        TileAxis *axis = &kernel->axes[k];
        Size chunks = size_div(to_positive_size(program, target_blocks), size_max(tasks, one));
        if (!is_bounded)
            chunks = size_max(chunks, size_div(axis->tile_count, to_positive_size(program, MAX_CHUNK_TILES)));
        axis->chunk_count = program_define(program, "chunks", size_min(size_max(chunks, one), axis->tile_count));
        tasks = size_mul(tasks, axis->chunk_count);
    }
    for (TileAxis *axis = kernel->axes; axis < kernel->axes + kernel->axis_count; axis++) {
        Symbol symbol = {.name = "chunk", .max = INT32_MAX};
        axis->chunk =
            size_is(axis->chunk_count, 1) ? program_constant(program, 0) : size_symbol(program->graph->sizes, symbol);
    }
}

bool can_carry_accumulators(const Kernel *kernel, const Nest *nest) {
    Axes looped_axes = 0;
    for (int k = 0; k < kernel->axis_count; k++)
        looped_axes |= kernel->axes[k].chunk_count != kernel->axes[k].tile_count ? AXIS(k) : 0;
    return kernel->thread_count == BLOCK_THREADS && __builtin_popcount(looped_axes) == 1 &&
           get_accumulated_axes(nest) == looped_axes && !needs_gpu_initializer(nest) &&
           is_enabled(size_pool_compiler(kernel->axes->extent->pool), "carry-accumulators");
}

// ---- Fitting shared memory

// A reduction or scan exchanges one value per warp if it is along the innermost axis, otherwise one vector per thread.
static int get_nest_buffer_bytes(const Kernel *kernel, const Nest *nest) {
    MmaTile mma, split;
    if (nest->chain || nest_is_epilogue(nest))
        return nest->chain ? get_chain_buffer_bytes(nest->chain) : 0;
    if (nest->register_tile)
        return nest->statements.count * get_exchange_bytes(nest->register_tile);
    if (kernel->has_resident_operands && nest_is_mma(kernel, nest))
        return 0;
    if (match_nest_mma(kernel, nest, &mma))
        return MAX(get_mma_buffer_bytes(&mma),
                   match_split_mma(kernel, nest, &mma, &split) ? get_mma_buffer_bytes(&split) : 0);
    bool is_contiguous = nest->reduction_axes & axis_to_set(get_innermost_axis(nest));
    int value_count = is_contiguous ? kernel->thread_count / WARP_SIZE : kernel->thread_count * nest->schedule.lanes;
    int bytes = 0;
    FOR_EACH (statement, nest->statements)
        if (statement.kind == STAGE_REDUCE || statement.kind == STAGE_SCAN)
            bytes = MAX(bytes, value_count * dtype_bytes(statement.target->dtype));
    return bytes;
}

int get_buffer_bytes(const Kernel *kernel) {
    int bytes = 0;
    FOR_EACH (nest, kernel->nests)
        bytes = MAX(bytes, get_nest_buffer_bytes(kernel, nest));
    return (bytes + SCRATCH_ALIGNMENT - 1) & -SCRATCH_ALIGNMENT;
}

// Prefers a batch axis, which costs contractions no reuse, and then the largest tile size, including the reduction
// tile's. Returns NULL if all are at their minimum.
static TileAxis *find_axis_to_halve(Kernel *kernel) {
    Axes batch = AXIS(kernel->axis_count) - 1;
    FOR_EACH (nest, kernel->nests)
        if (nest_is_mma(kernel, nest))
            batch &= get_kernel_axes(&nest->tiling, nest->contraction.batch_axes);
    TileAxis *largest = NULL;
    for (int k = 0; k < kernel->axis_count + has_reduction_tiles(kernel); k++) {
        TileAxis *axis = &kernel->axes[k];
        if (batch & AXIS(k) && axis->estimated_tile_size > axis->tile_multiple)
            return axis;
        int min_size = k == kernel->axis_count ? MIN_REDUCTION_TILE : MIN_TILE;
        if (axis->estimated_tile_size > min_size &&
            (!largest || axis->estimated_tile_size >= largest->estimated_tile_size))
            largest = axis;
    }
    return largest;
}

// Shrinks the tile until the scratch fits.
static void fit_scratch(Program *program, Kernel *kernel) {
    for (;;) {
        if (has_reduction_tiles(kernel))
            kernel->axes[kernel->axis_count].max_tile_size =
                to_positive_size(program, kernel->axes[kernel->axis_count].estimated_tile_size);
        map_to_threads(program, kernel);
        choose_max_tile_sizes(program, kernel, true);
        pad_shared_memory(program, kernel);
        allocate_scratch(program, kernel);
        double bytes = size_estimate(kernel->scratch_bytes) + get_buffer_bytes(kernel);
        TileAxis *halved = bytes > TDSL_CUDA_SHARED_BYTES ? find_axis_to_halve(kernel) : NULL;
        if (!halved)
            return;
        halved->estimated_tile_size /= 2;
    }
}

void size_gpu_tiles(Program *program, Kernel *kernel) {
    bool has_mma = kernel_has_mma(kernel), is_chained = find_chained_axis(kernel) != NO_AXIS;
    bool has_fixed_shape = kernel->has_fixed_tile_shape || is_chained;
    FOR_EACH (nest, kernel->nests)
        for (int k = 0; k < kernel->axis_count; k++)
            has_fixed_shape |= !halo_is_empty(nest->tiling.halo[k]);
    choose_tile_multiples(kernel);
    if (has_mma)
        limit_mma_tile(kernel);
    else if (!is_chained)
        limit_tile(kernel, has_fixed_shape);
    map_to_threads(program, kernel);
    kernel->thread_count = has_mma ? BLOCK_THREADS : choose_thread_count(kernel);
    if (has_tiled_intermediates(kernel))
        fit_scratch(program, kernel);
    else
        choose_max_tile_sizes(program, kernel, has_fixed_shape || has_mma);
    choose_chunks(program, kernel);
}
