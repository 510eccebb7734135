// The CPU cost model. A kernel's time is its arithmetic, plus the bytes that its tiles move times the cost per byte of
// the cache level that holds them. Large tiles have more reuse; small ones fit in cache and give more parallelism.
#include "passes/analysis/footprint.h"
#include "passes/cpu/schedule.h"
#include "passes/loops/loops.h"
#include "passes/schedule/tile_search.h"

#include <math.h>

// All of these, and the coefficients in the functions below, are empirical. The *_BYTE_COST are cycles per byte.
static const double L2_BYTE_COST = 1.0 / 32, REREAD_BYTE_COST = 1.0 / 16, L3_BYTE_COST = 1.0 / 10,
                    DRAM_BYTE_COST = 1.0 / 4;
static const double PACKING_BYTE_COST = 1.0 / 12, UNBOUNDED_BYTE_COST = 1.0 / 2, CROSS_CORE_BYTE_COST = 1;
static const double DRAM_PAGE_FACTOR = 5, SPAN_OVERHEAD_BYTES = 192; // for starting a contiguous span
static const double WORKERS = 4, WAKE_CYCLES = 3000, CALL_CYCLES = 40, STAGE_CYCLES = 20, ROW_CYCLES = 16,
                    PARTITION_TEST_CYCLES = 3;
static const double UNCACHED_SLOWDOWN = 0.1, SPLIT_SLOWDOWN = 0.12, MAX_WORK_RATIO = 1.015, MAX_TILES = 256;
enum { PARTIAL_BLOCK_PIXELS = 6, MAX_PARTIALS = 16, MAX_LIVE_TENSORS = 2, PREFETCHED_ROWS = 32, TLB_PAGES = 256 };
enum { MAX_FOOTPRINTS = 256 }; // bounds compile time

// A footprint, with the properties that determine its cache level.
typedef struct CachedAccess {
    Footprint footprint;
    Axes affinity_axes;       // see get_affinity_axes()
    Axes strided_axes;        // the kernel's axes whose loops are inside the contiguous one
    double strided_row_ratio; // rows per point of those, over PREFETCHED_ROWS or TLB_PAGES
    int stage_count;          // of the stages that access it
    const Stage *last_stage;
    bool is_written, is_internal;
    bool is_unbounded;      // its storage is superlinear for any tile size
    bool is_scattered;      // written by a stack, in more streams than the hardware prefetches
    bool is_operand;        // of a contraction
    bool is_sharing_costly; // see is_shared_packing_costly()
    bool is_packed;         // an operand that the contraction loads as vectors, and so packs in each tile
} CachedAccess;

// A contraction rereads one of its operands many times, so the smaller one has to stay in cache.
typedef struct ContractionCost {
    const CachedAccess *operands[2];
    Axes reduction_axes; // of the kernel
    double cycles;
} ContractionCost;

typedef struct CpuCostModel {
    const Target *target;
    const Kernel *kernel;
    const double *extents;
    double cycles, wake_cycles;
    double edge_cycles[MAX_RANK]; // the cost of halos and loop entries, for a tile size of 1 on that axis
    bool has_multiple_passes;     // stages pass values through scratch, not in registers
    int access_count, contraction_count;
    CachedAccess *accesses; // with capacity MAX_FOOTPRINTS, like the next
    ContractionCost *contractions;
} CpuCostModel;

Axes get_affinity_axes(const Program *program, const FusedStage *fused, const Expr *load) {
    Memory memory = load->tensor->memory;
    if (!fused->stage->contraction.reuses_loads || memory.kind != MEMORY_PARAMETER || !load->axes ||
        !program->updates_in_cache || !is_enabled(program->compiler, "weight-affinity") ||
        !program->graph->parameters.items[memory.index].update)
        return 0;
    Axes axes = get_kernel_axes(&fused->tiling, load->index[0]->axes);
    return axes ? axes : AXIS(MAX_RANK);
}

double estimate_tile_reuse(const Kernel *kernel, const Nest *nest, Axes varying_axes) {
    Axes others = tiling_get_axes(&nest->tiling) & ~varying_axes;
    return shape_estimate_elements(&nest->domain, others) / nest_estimate_points(kernel, nest, others);
}

double estimate_imbalance(const Kernel *kernel, int k, int block_size) {
    double tile_count = 1, block_count = 1;
    for (int other = 0; other < kernel->axis_count; other++) {
        double extent = size_estimate(kernel->axes[other].extent),
               count = ceil(extent / kernel->axes[other].estimated_tile_size);
        tile_count *= count;
        block_count *= other == k ? ceil(extent / block_size) : count;
    }
    return tile_count == 1 ? 1 : ceil(block_count / WORKERS) * WORKERS / block_count;
}

double estimate_panel_passes(const Kernel *kernel, const Nest *nest, int axis) {
    const Schedule *schedule = &nest->schedule;
    double count = 1;
    for (int level = schedule->loop_count - 1; schedule->loops[level] != axis; level--) {
        int p = schedule->loops[level];
        Axes axes = p == schedule->unroll_axis ? schedule_unroll_axes(schedule) : AXIS(p);
        if (!((nest->reduction_axes | schedule->collapsed) & AXIS(p)))
            count *= ceil(nest_estimate_points(kernel, nest, axes) / get_loop_step(schedule, p));
    }
    return count;
}

double estimate_nest_cycles(const Kernel *kernel, const Nest *nest) {
    double cost = 1;
    FOR_EACH (expr, nest->exprs)
        cost += expr_cost(expr);
    return cost * nest_estimate_points(kernel, nest, ~(Axes)0);
}

bool is_accessed_by_other_nest(const Program *program, const Kernel *kernel, const Nest *nest, const Tensor *tensor) {
    FOR_EACH (other, kernel->nests) {
        TensorList tensors = other == nest ? (TensorList){0} : nest_list_tensors(program, other);
        FOR_EACH (accessed, tensors)
            if (accessed == tensor)
                return true;
    }
    return false;
}

// ---- Describing a kernel

static void find_strided_axes(CachedAccess *access, const FusedStage *fused, const Size *index, Axes varying_axes) {
    const Stage *stage = fused->stage;
    const Tensor *tensor = access->footprint.tensor;
    Axes inner = tensor->shape.rank ? index[tensor->layout.inner_axis]->axes : 0,
         untiled = ~tiling_get_axes(&fused->tiling);
    Axes reduced = stage->reduction_axes;
    Axes store_axes = stage->output->shape.rank ? stage->store[stage->output->layout.inner_axis]->axes : 0;
    if (stage->kind == STAGE_REDUCE && !(inner & reduced) && !stage->contraction.reuses_loads) {
        access->strided_axes = get_kernel_axes(&fused->tiling, reduced) & access->footprint.axes;
        access->strided_row_ratio = shape_estimate_elements(&stage->domain, reduced & untiled) / PREFETCHED_ROWS;
    } else if (stage->kind == STAGE_MAP && inner && store_axes & varying_axes && !(store_axes & inner)) { // a transpose
        access->strided_axes = get_kernel_axes(&fused->tiling, store_axes);
        access->strided_row_ratio = shape_estimate_elements(&stage->domain, store_axes & untiled) / TLB_PAGES;
    }
}

static CachedAccess *add_access(CpuCostModel *model, const FusedStage *fused, const Tensor *tensor, const Size *index) {
    const Shape *domain = &fused->stage->domain;
    Axes varying_axes = access_get_axes(tensor, index);
    CachedAccess added = {compute_footprint(model->extents, fused, tensor, index), .stage_count = 1};
    for (int i = model->access_count - 1; i >= 0; i--) {
        CachedAccess *known = &model->accesses[i];
        if (known->footprint.axes == added.footprint.axes && tensors_share_memory(known->footprint.tensor, tensor)) {
            known->footprint.point_bytes = MAX(known->footprint.point_bytes, added.footprint.point_bytes);
            known->footprint.total_bytes = MAX(known->footprint.total_bytes, added.footprint.total_bytes);
            known->stage_count += known->last_stage != fused->stage;
            known->last_stage = fused->stage;
            return known;
        }
    }
    added.last_stage = fused->stage;
    added.is_internal = kernel_owns_tensor(model->kernel, tensor);
    added.is_unbounded =
        tensor->is_superlinear &&
        (!added.is_internal || shape_count_dynamic_dims(domain, varying_axes & ~tiling_get_axes(&fused->tiling)) > 1);
    find_strided_axes(&added, fused, index, varying_axes);
    model->access_count = MIN(model->access_count + 1, MAX_FOOTPRINTS);
    model->accesses[model->access_count - 1] = added;
    return &model->accesses[model->access_count - 1];
}

// The likely vector axis, or NO_AXIS.
static int find_innermost_long_axis(const Shape *domain) {
    enum { MIN_EXTENT = 8 };
    int p = domain->rank - 1;
    while (p >= 0 && shape_estimate_elements(domain, AXIS(p)) < MIN_EXTENT)
        p--;
    return p;
}

// Static-shape weights may be multiplied by fewer rows than estimated. Then moving a shared packed copy between cores
// dominates, and too few tiles reuse it. Weights that are contiguous along the reduction need no such copy.
static bool is_shared_packing_costly(const Stage *stage, const Expr *load, const CachedAccess *access) {
    const Tensor *tensor = load->tensor;
    return load->axes && shape_count_dynamic_dims(&stage->domain, load->axes) == 0 &&
           shape_count_dynamic_dims(&stage->domain, ~load->axes) > 0 && tensor->memory.kind != MEMORY_CONSTANT &&
           !(access->footprint.axes && load->index[tensor->layout.inner_axis]->axes & stage->reduction_axes);
}

// Whether `load`, as a contraction's vector operand, reads contiguous panels that were packed at compile time.
static bool is_prepacked(const Program *program, const Expr *load) {
    return load->operand_count == 0 && can_pack_constant(program, load->tensor);
}

static void add_stage(CpuCostModel *model, const Program *program, const FusedStage *fused) {
    const Stage *stage = fused->stage;
    double cycles = estimate_stage_cycles(program, stage);
    model->cycles += cycles;
    int innermost = find_innermost_long_axis(&stage->domain);
    model->has_multiple_passes |=
        stage->kind != STAGE_MAP && stage->kind != STAGE_SCATTER && model->kernel->stages.count > 1;
    for (int k = 0; k < model->kernel->axis_count; k++) {
        int halo = fused->tiling.halo[k].before + fused->tiling.halo[k].after;
        model->edge_cycles[k] += halo * cycles / tiling_get_scale(&fused->tiling, k);
        model->has_multiple_passes |= halo > 0;
        // A halo along a convolution's innermost pixel axis also keeps its tiles from being whole register blocks.
        if (halo && program->has_channels_last && stage->contraction.m_axes >> fused->tiling.axis[k] == 1)
            model->edge_cycles[k] += PARTIAL_BLOCK_PIXELS * cycles / tiling_get_scale(&fused->tiling, k);
        if (stage->partition.row_axis & AXIS(fused->tiling.axis[k]))
            model->edge_cycles[k] += shape_estimate_elements(&stage->domain, stage->reduction_axes) *
                                     PARTITION_TEST_CYCLES * model->extents[k];
        if (fused->tiling.axis[k] == innermost && !stage->contraction.reuses_loads && model->kernel->axis_count > 1)
            model->edge_cycles[k] += shape_estimate_elements(&stage->domain, ~(Axes)0) * ROW_CYCLES * (halo ? 2 : 1);
    }

    ContractionCost contraction = {{NULL, NULL}, get_kernel_axes(&fused->tiling, stage->reduction_axes), cycles};
    int inner = stage->output->shape.rank ? index_get_axis(stage->store[stage->output->layout.inner_axis]) : NO_AXIS;
    FOR_EACH (load, stage->loads) {
        CachedAccess *access = add_access(model, fused, load->tensor, load->index);
        model->has_multiple_passes |= access->is_internal && !shape_equals(&load->tensor->shape, &stage->domain);
        access->is_operand |= stage->contraction.reuses_loads;
        access->affinity_axes |= get_affinity_axes(program, fused, load);
        bool is_packable = stage->contraction.reuses_loads && !can_hoist_expr(program, &stage->domain, load);
        access->is_sharing_costly |= is_packable && is_shared_packing_costly(stage, load, access);
        if (stage->contraction.reuses_loads && inner != NO_AXIS && load->axes & AXIS(inner) &&
            is_prepacked(program, load)) {
            access->footprint.span_axis = NO_AXIS;
            is_packable = false;
        }
        access->is_packed |= is_packable && inner != NO_AXIS && load->axes & AXIS(inner);
        contraction.operands[contraction.operands[0] != NULL] = access;
    }
    if (stage->contraction.reuses_loads && model->contraction_count < MAX_FOOTPRINTS)
        model->contractions[model->contraction_count++] = contraction;
    CachedAccess *output = add_access(model, fused, stage->output, stage->store);
    output->is_written = true;
    output->is_scattered = shape_estimate_elements(&stage->domain, stage->stacked_axis) > PREFETCHED_ROWS;
}

// ---- The cost of one choice of tile

// Rises smoothly from `low` to `high` as `bytes` goes from half of `capacity` to all of it.
static double interpolate_cost(double bytes, double capacity, double low, double high) {
    return low + (high - low) * MIN(MAX(2 * bytes / capacity - 1, 0), 1);
}

static double estimate_l2_miss_cost(const CpuCostModel *model, double bytes) {
    return interpolate_cost(bytes, (double)model->target->l3_bytes / 2, L3_BYTE_COST, DRAM_BYTE_COST);
}

// The bytes that stay in cache from one stage to the next.
static double estimate_resident_bytes(const CpuCostModel *model, const double *tile) {
    double sum = 0, largest = 0;
    for (int i = 0; i < model->access_count; i++) {
        const CachedAccess *access = &model->accesses[i];
        if (access->footprint.is_partial || (access->stage_count > 1 && model->has_multiple_passes)) {
            sum += footprint_get_tile_bytes(&access->footprint, tile);
            largest = MAX(largest, footprint_get_tile_bytes(&access->footprint, tile));
        }
    }
    return MIN(sum, MAX_LIVE_TENSORS * largest);
}

// The factor by which short contiguous spans, or many concurrent strided rows, slow `access` down.
static double estimate_span_overhead(const CpuCostModel *model, const CachedAccess *access, const double *tile) {
    const Footprint *footprint = &access->footprint;
    int k = footprint->span_axis;
    double tile_bytes = footprint_get_tile_bytes(footprint, tile), half_l3 = (double)model->target->l3_bytes / 2;
    // A worker's next tile is along the last axis, so it continues the span if the tile has only one.
    bool is_span_split = k != NO_AXIS && tile[k] < model->extents[k] &&
                         (k < model->kernel->axis_count - 1 || tile_bytes > 1.01 * footprint->span_bytes * tile[k]);
    double overhead = is_span_split ? SPAN_OVERHEAD_BYTES / (footprint->span_bytes * tile[k]) : 0;
    if (access->strided_row_ratio * multiply_along(tile, access->strided_axes) > 1 &&
        tile_bytes > (double)model->target->l1_bytes)
        overhead = MAX(overhead, 1.5);
    // A span in DRAM also opens a page, and only a contraction has enough arithmetic to hide that latency.
    double page_factor =
        access->is_operand ? 1 : interpolate_cost(footprint->total_bytes, half_l3, 1, DRAM_PAGE_FACTOR);
    return 1 + page_factor * overhead;
}

// Rereading an operand mostly overlaps with the multiplications, but packing it does not. If `visit_count` exceeds 2,
// one packed copy serves all tiles, and moves between cores.
static double estimate_operand_traffic(const CpuCostModel *model, const CachedAccess *access, double tile_bytes,
                                       double visit_count, double overhead) {
    double bytes = access->footprint.total_bytes, miss_cost = estimate_l2_miss_cost(model, bytes);
    double capacity = (double)model->target->l2_bytes;
    double spill_cost =
        interpolate_cost(tile_bytes, 2 * capacity, 0, 2 * estimate_l2_miss_cost(model, tile_bytes * WORKERS));
    double sharing_factor = access->is_sharing_costly ? 8 : 3;
    double packing_cost = !access->is_packed ? 0
                          : visit_count <= 2 ? visit_count * (PACKING_BYTE_COST * overhead + spill_cost)
                                             : PACKING_BYTE_COST + sharing_factor * miss_cost;
    double reread_cost = interpolate_cost(tile_bytes, capacity, L2_BYTE_COST / 2, miss_cost / 3);
    return bytes * (packing_cost + (visit_count - 1) * reread_cost * (access->is_packed ? 1 : overhead));
}

static double estimate_traffic(const CpuCostModel *model, const CachedAccess *access, const double *tile,
                               double visit_count, double resident_cost) {
    double bytes = access->footprint.total_bytes, tile_bytes = footprint_get_tile_bytes(&access->footprint, tile);
    double overhead = estimate_span_overhead(model, access, tile);
    // One of its readers usually gets it in registers.
    double revisit_cost = model->has_multiple_passes ? (access->stage_count - 1) * resident_cost : 0;
    revisit_cost *= access->is_scattered ? 2 : 1;
    revisit_cost += access->is_unbounded ? UNBOUNDED_BYTE_COST * (access->is_internal ? 4 : 1) : 0;
    if (access->is_internal && !access->footprint.is_partial)
        return bytes * revisit_cost;

    double miss_cost = estimate_l2_miss_cost(model, bytes), capacity = (double)model->target->l2_bytes;
    if (!access->footprint.tensor->writer && bytes <= capacity / 4) // a small input is cached from the last call
        miss_cost = L2_BYTE_COST;
    double write_factor = access->is_scattered ? 4 : access->is_written ? 1.5 : 1;
    double cycles = bytes * (miss_cost * overhead * write_factor + revisit_cost);
    if (access->is_operand && !access->footprint.is_partial)
        return cycles + estimate_operand_traffic(model, access, tile_bytes, visit_count, overhead);
    double reread_cost = interpolate_cost(tile_bytes, capacity, MIN(miss_cost, REREAD_BYTE_COST), miss_cost * overhead);
    if (!access->footprint.is_partial && tile_bytes <= (double)model->target->l1_bytes / 2)
        reread_cost = L2_BYTE_COST / 4;
    if (!access->footprint.is_partial || visit_count == 1)
        return cycles + bytes * (visit_count - 1) * reread_cost;
    // If the other axes give enough tasks, the reduction is not split and there are no partial results to combine.
    double partials = MIN(visit_count, MAX_PARTIALS * tile_bytes / bytes);
    double combine = partials > 2 ? 4 * partials * bytes * miss_cost + WORKERS * CALL_CYCLES : 0;
    return cycles + bytes * visit_count * reread_cost + combine;
}

// Returns the cycles on one core, and sets `*tile_count`.
static double estimate_work(const CpuCostModel *model, const double *tile, double *tile_count) {
    const Target *target = model->target;
    Axes all = AXIS(model->kernel->axis_count) - 1, split_axes = 0;
    double counts[MAX_RANK], cycles = model->cycles;
    FOR_EACH_BIT (k, all) {
        counts[k] = ceil(model->extents[k] / tile[k]);
        cycles += counts[k] > 1 ? model->edge_cycles[k] / tile[k] : 0;
        split_axes |= counts[k] > 1 ? AXIS(k) : 0;
    }
    double resident = estimate_resident_bytes(model, tile);
    double resident_cost =
        interpolate_cost(resident, (double)target->l1_bytes * 1.5, L2_BYTE_COST / 4, L2_BYTE_COST) +
        interpolate_cost(resident, (double)target->l2_bytes, 0, estimate_l2_miss_cost(model, resident * WORKERS) / 2);
    for (int i = 0; i < model->access_count; i++) {
        const CachedAccess *access = &model->accesses[i];
        double visit_count = multiply_along(counts, all & ~access->footprint.axes);
        cycles += estimate_traffic(model, access, tile, visit_count, resident_cost);
        // Workers divide the outermost split axis among them.
        if (split_axes && access->affinity_axes && !(access->affinity_axes & split_axes & -split_axes))
            cycles += CROSS_CORE_BYTE_COST * tensor_estimate_bytes(access->footprint.tensor);
    }
    for (int i = 0; i < model->contraction_count; i++) {
        const CachedAccess *const *operands = model->contractions[i].operands;
        double smaller = MIN(footprint_get_tile_bytes(&operands[0]->footprint, tile),
                             footprint_get_tile_bytes(&operands[1]->footprint, tile));
        double slowdown = UNCACHED_SLOWDOWN * MIN(MAX(2 * smaller / (double)target->l2_bytes - 1, 0), 3);
        cycles += model->contractions[i].cycles *
                  (slowdown + (multiply_along(counts, model->contractions[i].reduction_axes) > 1 ? SPLIT_SLOWDOWN : 0));
    }
    *tile_count = multiply_along(counts, all);
    return cycles + *tile_count * (CALL_CYCLES + STAGE_CYCLES * model->kernel->stages.count);
}

static double estimate_cycles(const void *model, const double *tile) {
    double tiles, work = estimate_work(model, tile, &tiles);
    return tiles > 1 ? work * ceil(tiles / WORKERS) / tiles + ((const CpuCostModel *)model)->wake_cycles : work;
}

// Also sets `tile` to the kernel's current estimate.
static void init_model(CpuCostModel *model, TileSearch *search, const Program *program, const Kernel *kernel,
                       double *tile) {
    *search = (TileSearch){.estimate_cycles = estimate_cycles, .model = model};
    tile_search_set_extents(search, kernel);
    model->target = program->target;
    model->kernel = kernel;
    model->extents = search->extents;
    model->wake_cycles = WAKE_CYCLES / (kernel->is_in_loop_launch ? estimate_iterations(program) : 1);
    for (int k = 0; k < kernel->axis_count; k++)
        tile[k] = MIN(MAX(kernel->axes[k].estimated_tile_size, 1), search->extents[k]);
    for (int m = 0; m < kernel->stages.count; m++)
        add_stage(model, program, &kernel->stages.items[m]);
}

void subdivide_tile(const Program *program, const Kernel *kernel, double min_tile_count, double *tile) {
    CachedAccess accesses[MAX_FOOTPRINTS];
    ContractionCost contractions[MAX_FOOTPRINTS];
    CpuCostModel model = {.accesses = accesses, .contractions = contractions};
    TileSearch search;
    init_model(&model, &search, program, kernel, tile);
    for (double tile_count;;) {
        estimate_work(&model, tile, &tile_count);
        Axes divisible_axes = 0;
        for (int k = 0; k < kernel->axis_count; k++)
            divisible_axes |= tile[k] > kernel->axes[k].tile_multiple ? AXIS(k) : 0;
        if (tile_count >= min_tile_count || !halve_best_axis(&search, divisible_axes, tile))
            return;
    }
}

void estimate_cpu_kernel(const Program *program, Kernel *kernel) {
    CachedAccess accesses[MAX_FOOTPRINTS];
    ContractionCost contractions[MAX_FOOTPRINTS];
    CpuCostModel model = {.accesses = accesses, .contractions = contractions};
    TileSearch search;
    double tile[MAX_RANK], tile_count;
    init_model(&model, &search, program, kernel, tile);
    Axes all = AXIS(kernel->axis_count) - 1;
    search_tiles(&search, kernel, all, tile);
    kernel->serial_cycles = estimate_work(&model, search.best_tile, &kernel->max_tile_count);
    while (kernel->max_tile_count < MAX_TILES && halve_best_axis(&search, all, search.best_tile) > 0 &&
           estimate_work(&model, search.best_tile, &tile_count) < kernel->serial_cycles * MAX_WORK_RATIO)
        kernel->max_tile_count = tile_count;
}
