// Estimates a kernel's time in H100 cycles: launch overhead, plus DRAM time, instruction issue and the stalls that low
// occupancy exposes, which partly overlap. The constants are from specifications or are estimates; none is a timing.
#include "passes/analysis/footprint.h"
#include "passes/gpu/chain.h"
#include "passes/gpu/register_tiles.h"
#include "passes/loops/loops.h"
#include "passes/schedule/tile_search.h"

#include <math.h>

static const double LOAD_CYCLES = 500, BARRIER_CYCLES = 100, SERIAL_STEP_CYCLES = 40; // estimated latencies
static const double DRAM_BYTES_PER_CYCLE = 1700, L2_BYTES_PER_CYCLE = 32; // 3.35 TB/s in all; an estimate per SM
static const double FMAS_PER_CYCLE = 128, TENSOR_FMAS_PER_CYCLE = 1024;   // per SM: the f32 peak; half the f16 peak
static const double SECTOR_BYTES = 32, SM_SHARED_BYTES = 228 << 10;       // hardware figures
static const double ADDRESSING_OVERHEAD = 1.5, ELEMENTS_IN_FLIGHT = 16 * BLOCK_THREADS; // estimates
static const double SUPERLINEAR_BYTE_WEIGHT = 16; // an estimated penalty: such a tensor outgrows inputs and results
static const double SPILLED_SORT_ELEMENTS = 4096, SPILLED_SORT_WEIGHT = 8; // estimates: more outgrow shared memory
// An estimated penalty: a contraction's tile that outgrows shared memory leaves SMs idle at sizes below the hints.
static const double OVERSIZED_MMA_TILE_WEIGHT = 2;
static const double SERIAL_MMA_BLOCKS_WEIGHT = 0.5; // likewise, for each doubling of MMA blocks that share no scratch
enum { MAX_BLOCKS_PER_SM = 8, MAX_MMA_BLOCKS_PER_SM = 2 }; // from an SM's 2048 threads; from its 64K registers
enum { MAX_FOOTPRINTS = 256, MAX_STAGES = 128 };           // array capacities; see `max_fused_stages`

typedef struct GpuStageInfo {
    const FusedStage *fused;
    double extents[MAX_RANK];
    bool is_mma;
    MmaTile mma;
    ExprList exprs; // empty unless the stage reuses its loads
    bool stays_in_registers;
    int last_reader; // an index in `kernel->stages` if the output is in scratch, otherwise 0
} GpuStageInfo;

typedef struct GpuCostModel {
    const Kernel *kernel;
    const double *extents;
    double launch_cycles;
    Axes reduced_axes;
    bool is_chain, has_superlinear_output;
    bool is_single_mma; // one contraction, and its epilogue in registers
    bool is_async_mma;  // likewise, and both operands are copied asynchronously
    int footprint_count;
    GpuStageInfo stages[MAX_STAGES]; // one for each of `kernel->stages`
    Footprint footprints[MAX_FOOTPRINTS];
} GpuCostModel;

// ---- Describing a kernel

static void add_footprint(GpuCostModel *model, const FusedStage *fused, const Tensor *tensor, const Size *index) {
    Footprint footprint = compute_footprint(model->extents, fused, tensor, index);
    if (access_get_axes(tensor, index) & get_scatter_row_axes(fused->stage)) // one partition accesses each row
        footprint.axes |= get_kernel_axes(&fused->tiling, axis_to_set(find_partition_axis(fused->stage)));
    for (int i = 0; i < model->footprint_count; i++)
        if (model->footprints[i].tensor == tensor && model->footprints[i].axes == footprint.axes)
            return;
    if (model->footprint_count < MAX_FOOTPRINTS)
        model->footprints[model->footprint_count++] = footprint;
}

// Predicts whether the stage's output will be in SPACE_REGISTER once the nests are formed.
static bool stays_in_registers(const GpuStageInfo *info) {
    const Stage *stage = info->fused->stage;
    const Tensor *tensor = stage->output;
    FOR_EACH (reader, tensor->readers)
        if (info->is_mma ? reader->kind != STAGE_MAP || !find_epilogue_load(reader->loads, &reader->domain, tensor)
                         : kind_is_sequential(reader->kind) || !shape_equals(&reader->domain, &tensor->shape))
            return false;
    for (int k = 0; k < MAX_RANK; k++)
        if (!halo_is_empty(info->fused->tiling.halo[k]))
            return false;
    return tensor->readers.count == 1 && tensor->writer == stage && (stage->kind == STAGE_MAP || info->is_mma);
}

static void init_stage_info(GpuCostModel *model, GpuStageInfo *info, const FusedStage *fused) {
    const Kernel *kernel = model->kernel;
    const Stage *stage = fused->stage;
    *info = (GpuStageInfo){.fused = fused};
    info->is_mma = match_stage_mma(stage, &info->mma);
    if (stage->contraction.reuses_loads &&
        is_enabled(size_pool_compiler(stage->domain.sizes[0]->pool), "register-tiles"))
        info->exprs = expr_flatten(stage->body->pool, &stage->body, 1);
    model->has_superlinear_output |= stage->output->is_superlinear;
    for (int p = 0; p < stage->domain.rank; p++)
        info->extents[p] = shape_estimate_elements(&stage->domain, AXIS(p));
    FOR_EACH (load, stage->loads)
        if (!kernel_owns_tensor(kernel, load->tensor))
            add_footprint(model, fused, load->tensor, load->index);

    Axes reduced_axes = stage->kind == STAGE_REDUCE ? get_kernel_axes(&fused->tiling, stage->reduction_axes) : 0;
    model->reduced_axes |= reduced_axes;
    if (reduced_axes || !kernel_owns_tensor(kernel, stage->output)) {
        add_footprint(model, fused, stage->output, stage->store);
        return;
    }
    info->stays_in_registers =
        stays_in_registers(info) || (model->is_chain && (info->is_mma || stage->output->is_superlinear));
    FOR_EACH (reader, stage->output->readers)
        if (!info->stays_in_registers && stage->output->writer == stage)
            info->last_reader = MAX(info->last_reader, (int)(kernel_find_stage(kernel, reader) - kernel->stages.items));
}

static bool is_single_mma(const GpuCostModel *model) {
    const GpuStageInfo *first = model->stages;
    for (const GpuStageInfo *info = first; info < first + model->kernel->stages.count; info++)
        if (info->last_reader || (info != first && info->fused->stage->kind != STAGE_MAP))
            return false;
    return first->is_mma;
}

// ---- The cost of one choice of tile

// The cycles and the shared memory, in bytes, that one thread block takes.
typedef struct ThreadBlockCost {
    double issue_cycles, stall_cycles;
    double peak_scratch, total_scratch, buffer_bytes;
    double mma_block_count; // the most that a contraction computes in turn
    int blocks_per_sm;
} ThreadBlockCost;

static void add_mma_cost(ThreadBlockCost *cost, MmaTile mma, const double *extents, bool is_async) {
    choose_mma_block(&mma, extents, !is_async);
    double block_m = mma.block_m, block_n = mma.block_n, block_k = mma.block_k;
    double blocks = multiply_along(extents, mma.contraction.batch_axes) *
                    ceil(multiply_along(extents, mma.contraction.m_axes) / block_m) *
                    ceil(multiply_along(extents, mma.contraction.n_axes) / block_n);
    double k_steps = ceil(multiply_along(extents, mma.contraction.k_axes) / block_k);
    double word_count = dtype_bytes(mma.dtype) / 4.0;
    double term_pairs = count_split_terms(&mma, mma.contraction.left) * count_split_terms(&mma, mma.contraction.right);
    double fma_rate = uses_tensor_cores(&mma) ? TENSOR_FMAS_PER_CYCLE / term_pairs : FMAS_PER_CYCLE / word_count;
    double cycles_per_k = block_m * block_n / fma_rate + (block_m + block_n) * word_count / 8;
    if (is_async) // its products run at the peak rate, and each block copies its own operands
        cycles_per_k = block_m * block_n / (2 * TENSOR_FMAS_PER_CYCLE) + 2 * (block_m + block_n) / L2_BYTES_PER_CYCLE;
    cost->mma_block_count = MAX(cost->mma_block_count, blocks);
    cost->issue_cycles += blocks * (k_steps * block_k * cycles_per_k + block_m * block_n / 32);
    cost->stall_cycles += blocks * (LOAD_CYCLES + k_steps * MAX(LOAD_CYCLES - block_k * cycles_per_k, BARRIER_CYCLES));
    cost->buffer_bytes = MAX(cost->buffer_bytes, get_mma_buffer_bytes(&mma));
    cost->blocks_per_sm = MAX_MMA_BLOCKS_PER_SM;
}

static void add_register_tile_cost(ThreadBlockCost *cost, const RegisterTile *tile) {
    double thread_count = (double)tile->tile_count * tile->split_count;
    double exchange_cycles = tile->split_count > 1 ? BARRIER_CYCLES + SERIAL_STEP_CYCLES : 0;
    cost->issue_cycles += ceil(thread_count / WARP_SIZE) * (tile->step_count + 1) * tile->step_cycles;
    cost->stall_cycles +=
        ceil(thread_count / BLOCK_THREADS) * ceil((double)tile->step_count / tile->unroll_count) * LOAD_CYCLES +
        BARRIER_CYCLES + exchange_cycles;
    cost->buffer_bytes = MAX(cost->buffer_bytes, get_exchange_bytes(tile));
    cost->blocks_per_sm = MIN(cost->blocks_per_sm, 2 * MAX_MMA_BLOCKS_PER_SM);
}

// Each warp tests all the values' destinations, and waits for memory at each value that its partition owns.
static void add_partitioned_scatter_cost(ThreadBlockCost *cost, const GpuStageInfo *info, const double *extents) {
    const Stage *stage = info->fused->stage;
    Axes row_axes = get_scatter_row_axes(stage);
    double value_count = multiply_along(extents, stage->reduction_axes), test_count = ceil(value_count / WARP_SIZE);
    double warp_count = multiply_along(extents, shape_axes(&stage->domain) & ~(stage->reduction_axes | row_axes));
    double update_count = value_count / info->extents[find_partition_axis(stage)] *
                          ceil(multiply_along(extents, row_axes) / SCATTER_ROW_ELEMENTS);
    cost->issue_cycles += warp_count * (test_count + update_count) * WARP_SIZE * stage->cost / FMAS_PER_CYCLE;
    cost->stall_cycles +=
        ceil(warp_count * WARP_SIZE / BLOCK_THREADS) * (test_count * SERIAL_STEP_CYCLES + update_count * LOAD_CYCLES);
}

static void add_stage_cost(ThreadBlockCost *cost, const GpuStageInfo *info, const double *extents) {
    const Stage *stage = info->fused->stage;
    Axes all_axes = AXIS(stage->domain.rank) - 1;
    double elements = multiply_along(extents, all_axes), word_count = MAX(dtype_bytes(stage->body->dtype) / 4.0, 1);
    double issue_slots = stage->cost + (stage->contraction.reuses_loads ? 2 * stage->loads.count : 0);
    if (stage->kind == STAGE_SORT && !stage->merge.length && elements > SPILLED_SORT_ELEMENTS)
        issue_slots *= SPILLED_SORT_WEIGHT;
    cost->issue_cycles += elements * issue_slots * word_count * ADDRESSING_OVERHEAD / FMAS_PER_CYCLE;
    if (stage->kind == STAGE_SCATTER)
        cost->stall_cycles += ceil(multiply_along(extents, all_axes & ~stage->reduction_axes) / BLOCK_THREADS) *
                              multiply_along(extents, stage->reduction_axes) * SERIAL_STEP_CYCLES;
    if (stage->merge.length) // each step of each search waits for a load
        cost->stall_cycles += ceil(elements / BLOCK_THREADS) * size_estimate(stage->merge.fan_in) *
                              log2(info->extents[stage->domain.rank - 1] + 1) * LOAD_CYCLES;
    if (!info->stays_in_registers)
        cost->stall_cycles += BARRIER_CYCLES + LOAD_CYCLES * elements / ELEMENTS_IN_FLIGHT;
}

static ThreadBlockCost estimate_block_cost(const GpuCostModel *model, const double *tile) {
    ThreadBlockCost cost = {.stall_cycles = LOAD_CYCLES, .blocks_per_sm = MAX_BLOCKS_PER_SM};
    double live_scratch = 0, freed[MAX_STAGES] = {0};
    for (int s = 0; s < model->kernel->stages.count; s++) {
        const GpuStageInfo *info = &model->stages[s];
        const Stage *stage = info->fused->stage;
        const Tiling *tiling = &info->fused->tiling;
        double extents[MAX_RANK] = {0};
        for (int p = 0; p < stage->domain.rank; p++) {
            int k = tiling_find_axis(tiling, p);
            extents[p] = k == NO_AXIS ? info->extents[p]
                                      : MIN(info->extents[p], tile[k] + tiling->halo[k].before + tiling->halo[k].after);
        }
        RegisterTile register_tile;
        if (info->exprs.count && !model->has_superlinear_output &&
            match_stage_register_tile(stage, info->exprs, info->is_mma ? &info->mma : NULL, extents, &register_tile))
            add_register_tile_cost(&cost, &register_tile);
        else if (info->is_mma)
            add_mma_cost(&cost, info->mma, extents, model->is_async_mma);
        else if (find_partition_axis(stage) != NO_AXIS)
            add_partitioned_scatter_cost(&cost, info, extents);
        else
            add_stage_cost(&cost, info, extents);
        if (info->last_reader) {
            double bytes = tensor_estimate_bytes(stage->output);
            FOR_EACH_BIT (p, tiling_get_axes(tiling))
                bytes *= extents[p] / info->extents[p];
            freed[info->last_reader] += bytes;
            cost.total_scratch += bytes;
            live_scratch += bytes;
            cost.peak_scratch = MAX(cost.peak_scratch, live_scratch);
        }
        live_scratch -= freed[s];
    }
    return cost;
}

static bool is_mma_operand(const MmaTile *mma, const Tensor *tensor) {
    return mma->contraction.left->tensor == tensor || mma->contraction.right->tensor == tensor;
}

// The last wave is taken to be half empty.
static double count_waves(double tiles, double concurrent_blocks) {
    return tiles <= concurrent_blocks ? 1 : tiles / concurrent_blocks + 0.5;
}

// A run-time extent may be any, so on average a convolution's last tile along it is half empty.
static double count_tiles(const GpuCostModel *model, int k, double tile) {
    const Contraction *contraction = &model->stages->mma.contraction;
    bool is_pixel_axis = model->is_single_mma && __builtin_popcount(contraction->m_axes) > 2 &&
                         contraction->m_axes & axis_to_set(model->stages->fused->tiling.axis[k]);
    return is_pixel_axis && !size_is_constant(model->kernel->axes[k].extent)
               ? (model->extents[k] + (tile - 1) / 2) / tile
               : ceil(model->extents[k] / tile);
}

static double estimate_cycles(const void *context, const double *tile) {
    const GpuCostModel *model = context;
    Axes all_axes = AXIS(model->kernel->axis_count) - 1;
    double tile_counts[MAX_RANK], dram_bytes = 0, launch_cycles = model->launch_cycles;
    FOR_EACH_BIT (k, all_axes)
        tile_counts[k] = count_tiles(model, (int)k, tile[k]);
    ThreadBlockCost cost = estimate_block_cost(model, tile);
    for (int f = 0; f < model->footprint_count; f++) {
        const Footprint *footprint = &model->footprints[f];
        int k = footprint->span_axis;
        double overfetch = k != NO_AXIS && tile_counts[k] > 1 ? SECTOR_BYTES / (footprint->span_bytes * tile[k]) : 0;
        double bytes = footprint->total_bytes * (1 + overfetch), tiles = multiply_along(tile_counts, footprint->axes);
        double partials = footprint->is_partial ? multiply_along(tile_counts, all_axes & ~footprint->axes) : 1;
        if (!model->is_async_mma || !is_mma_operand(&model->stages[0].mma, footprint->tensor))
            cost.issue_cycles += bytes / tiles * (partials > 1 ? 2 : 1) / L2_BYTES_PER_CYCLE;
        dram_bytes += bytes * (partials > 1 ? 2 * MIN(partials, MAX(4.0 * SM_COUNT / tiles, 1)) : 1);
        dram_bytes += footprint->tensor->is_superlinear ? SUPERLINEAR_BYTE_WEIGHT * bytes : 0;
        // A check's flag must be combined a launch before any write of a parameter, so that can't combine it.
        bool is_check = footprint->tensor->escapes && footprint->tensor->dtype == DTYPE_BOOL;
        launch_cycles += partials > 1 ? (1 + is_check) * LAUNCH_CYCLES : 0;
    }
    double shared_bytes = cost.buffer_bytes + cost.peak_scratch, tiles = multiply_along(tile_counts, all_axes);
    if (shared_bytes > TDSL_CUDA_SHARED_BYTES * 0.97) { // scratch falls back to global memory, and mostly hits L2
        cost.issue_cycles += 2 * cost.total_scratch / L2_BYTES_PER_CYCLE;
        cost.issue_cycles *= cost.buffer_bytes && !model->has_superlinear_output ? OVERSIZED_MMA_TILE_WEIGHT : 1;
        dram_bytes += tiles * cost.total_scratch;
        shared_bytes = cost.buffer_bytes;
    }
    if (cost.mma_block_count > 1 && !cost.total_scratch && !model->is_chain)
        cost.issue_cycles *= 1 + SERIAL_MMA_BLOCKS_WEIGHT * log2(cost.mma_block_count);
    double output_tiles = multiply_along(tile_counts, all_axes & ~model->reduced_axes);
    if (model->is_single_mma && output_tiles > SM_COUNT) // choose_chunks() then gives one block all of a sum's tiles
        cost.issue_cycles *= count_waves(output_tiles, SM_COUNT) * tiles / output_tiles / count_waves(tiles, SM_COUNT);
    double blocks_per_sm = MIN(cost.blocks_per_sm, floor(SM_SHARED_BYTES / (shared_bytes + 1024)));
    double issue_cycles = count_waves(tiles, SM_COUNT) * cost.issue_cycles;
    double dram_cycles = dram_bytes / DRAM_BYTES_PER_CYCLE;
    double stall_cycles = count_waves(tiles, SM_COUNT * blocks_per_sm) * cost.stall_cycles;
    double max_cycles = MAX(MAX(issue_cycles, dram_cycles), stall_cycles);
    return launch_cycles + max_cycles + (issue_cycles + dram_cycles + stall_cycles - max_cycles) / 2;
}

// A block of a chained scan takes a part of one row. One of a partitioned scatter takes a partition for each warp, and
// a part of their rows. One of a merge takes a pair for each thread. Returns false for other kernels.
static bool choose_fixed_tile(const Kernel *kernel, double *tile) {
    const FusedStage *fused = kernel->stages.items;
    int chained_axis = find_chained_axis(kernel);
    int partition_axis = tiling_find_axis(&fused->tiling, find_partition_axis(fused->stage));
    Axes merged_axes = fused->stage->merge.length ? get_kernel_axes(&fused->tiling, fused->stage->reduction_axes) : 0;
    if (chained_axis == NO_AXIS && partition_axis == NO_AXIS && !merged_axes)
        return false;
    Axes row_axes =
        partition_axis != NO_AXIS ? get_kernel_axes(&fused->tiling, get_scatter_row_axes(fused->stage)) : merged_axes;
    double row_elements = merged_axes ? BLOCK_THREADS : SCATTER_ROW_ELEMENTS;
    for (int k = kernel->axis_count - 1; k >= 0; k--) {
        tile[k] = k == chained_axis ? SCAN_TILE_ELEMENTS : k == partition_axis ? (double)BLOCK_THREADS / WARP_SIZE : 1;
        if (row_axes & AXIS(k)) {
            tile[k] = MIN(row_elements, ceil_power_of_two(MAX(size_estimate(kernel->axes[k].extent), 1)));
            row_elements /= tile[k];
        }
    }
    return true;
}

// Sets `tile` to the largest MMA block, with the inner axes filled first. A descent by halving may step over it.
static const double *suggest_mma_tile(const GpuCostModel *model, double *tile) {
    const GpuStageInfo *info = model->stages;
    double remaining[] = {MAX_MN_TILE, MAX_MN_TILE}; // along M and along N
    for (int k = model->kernel->axis_count - 1; k >= 0; k--) {
        Axes axis = axis_to_set(info->fused->tiling.axis[k]);
        tile[k] = axis & info->mma.contraction.batch_axes ? 1 : model->extents[k];
        if (axis & (info->mma.contraction.m_axes | info->mma.contraction.n_axes)) {
            double *limit = &remaining[(axis & info->mma.contraction.n_axes) != 0];
            tile[k] = MIN(tile[k], *limit);
            *limit /= ceil_power_of_two(tile[k]);
        }
    }
    return tile;
}

void estimate_gpu_kernel(const Program *program, Kernel *kernel) {
    VERIFY(program->compiler, kernel->stages.count <= MAX_STAGES);
    GpuCostModel model;
    model.kernel = kernel;
    model.has_superlinear_output = false;
    model.is_chain = is_likely_chain(kernel);
    model.launch_cycles = LAUNCH_CYCLES / (kernel->is_in_loop_launch ? estimate_iterations(program) : 1);
    model.reduced_axes = model.footprint_count = 0;
    TileSearch search = {.model = &model, .estimate_cycles = estimate_cycles, .uses_powers_of_two = true};
    tile_search_set_extents(&search, kernel);
    model.extents = search.extents;
    kernel->serial_cycles = 0;
    for (int s = 0; s < kernel->stages.count; s++) {
        init_stage_info(&model, &model.stages[s], &kernel->stages.items[s]);
        kernel->serial_cycles += estimate_stage_cycles(program, kernel->stages.items[s].stage);
    }
    model.is_single_mma = is_single_mma(&model);
    model.is_async_mma = model.is_single_mma && has_async_operands(&model.stages->mma);
    double tile[MAX_RANK];
    if (choose_fixed_tile(kernel, tile)) {
        for (int k = 0; k < kernel->axis_count; k++)
            tile[k] = kernel->axes[k].estimated_tile_size = MIN(tile[k], search.extents[k]);
        kernel->cycles = estimate_cycles(&model, tile) + (find_chained_axis(kernel) != NO_AXIS ? LAUNCH_CYCLES : 0);
        return;
    }
    // Tiling a reduction axis costs an extra launch, a step that a local search can't undo, so first search without.
    Axes all_axes = AXIS(kernel->axis_count) - 1;
    search_tiles(&search, kernel, all_axes & ~model.reduced_axes,
                 model.is_single_mma ? suggest_mma_tile(&model, tile) : NULL);
    if (model.reduced_axes && !model.is_chain)
        search_tiles(&search, kernel, all_axes, NULL);
}
