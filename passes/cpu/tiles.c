// Sizes a kernel's tiles. The cost model chose a tile for the estimated sizes; here that becomes a formula that the
// host evaluates on entry: as many points as fit the same cache level, but few enough to give every worker a task.
#include "passes/cpu/schedule.h"

#include <math.h>

// Empirical, unless noted. A task must amortize its dispatch, and a chunk the combining of its partial result.
static const double MIN_TASK_CYCLES = 6000, MIN_CHUNK_CYCLES = 12000, TARGET_TASK_CYCLES = 200000;
static const double MIN_ITERATION_CYCLES = 400, TARGET_ITERATION_CYCLES = 2000; // likewise, if a task runs a whole loop
static const double COMBINE_CYCLES = 64; // of work in a chunk, for each element of its partial result
enum {
    TASK_MULTIPLE = 4, // common worker counts divide it
    MAX_TASKS = 256,
    CONTRACTION_TASKS = 8, // enough for a kernel with a contraction
    MAX_CHUNKS = 64,
    MAX_CHUNK_TILES = 128, // bounds the rounding error of a partial sum
    MIN_CONTRACTION_TILE = 32,
    MAX_COST_HALVINGS = 4, // a nest with at most 2^-4 of the costliest nest's cycles doesn't affect tile_multiple
};

typedef struct CpuTileSizer {
    Program *program;
    Kernel *kernel;
    const FusedStage *costliest;
    bool has_contraction;
    Size iterations; // of the costliest stage: the unit of work
    double cycles_per_iteration;
} CpuTileSizer;

// Returns `value` as a constant size, clamped to [1, 2^50].
static Size make_size(const CpuTileSizer *sizer, double value) {
    return program_constant(sizer->program, (int64_t)MIN(MAX(value, 1), (double)(INT64_C(1) << 50)));
}

// The kernel's work divided by `task_cycles`, up to `max_count`.
static Size count_work_items(const CpuTileSizer *sizer, double task_cycles, int max_count) {
    Size count = size_div(sizer->iterations, make_size(sizer, task_cycles / sizer->cycles_per_iteration));
    return size_min(count, make_size(sizer, max_count));
}

// Rounds `count` up to 1, 2, 4, 8, 12, ..., which common worker counts divide.
static Size round_task_count(const CpuTileSizer *sizer, Size count) {
    Size multiple = size_times(size_ceil_div(count, make_size(sizer, TASK_MULTIPLE)), TASK_MULTIPLE);
    return size_max(size_min(size_plus(size_times(count, 2), -2), multiple), make_size(sizer, 1));
}

// A padded tensor is longer than the stages that read it, but its halo covers the difference. Tiles that divided the
// padded extent would leave the last one little work.
static void trim_padding(const Program *program, Kernel *kernel, int k) {
    Size extent = program_constant(program, 0);
    bool has_halo = false;
    FOR_EACH (fused, kernel->stages) {
        if (fused.stage->partition.row_axis)
            return;
        Size uncovered = size_plus(fused.stage->domain.sizes[fused.tiling.axis[k]], -fused.tiling.halo[k].after);
        extent =
            size_max(extent, size_ceil_div(uncovered, program_constant(program, tiling_get_scale(&fused.tiling, k))));
        has_halo |= fused.tiling.halo[k].after > 0;
    }
    if (has_halo && size_less(extent, kernel->axes[k].extent) && is_enabled(program->compiler, "trim-padding"))
        kernel->axes[k].extent = extent;
}

// ---- Tile multiples

// The width of the panels in global memory along the nest's vector axis, or 1.
static int get_global_panel_width(const Nest *nest) {
    int width = 1;
    FOR_EACH (expr, nest->exprs) {
        const Tensor *tensor = expr->tensor;
        if (tensor && tensor->layout.panel_width && tensor->memory_space == SPACE_GLOBAL &&
            index_get_axis(expr->index[tensor->layout.inner_axis]) == nest->schedule.vector_axis)
            width = least_common_multiple(width, tensor->layout.panel_width);
    }
    const Tensor *target = nest->statements.items[0].target;
    return target->layout.panel_width && target->memory_space == SPACE_GLOBAL ? target->layout.panel_width : width;
}

static void extend_tile_multiple(Kernel *kernel, const Nest *nest, int axis, int block, bool is_required) {
    int k = tiling_find_axis(&nest->tiling, axis);
    if (k == NO_AXIS)
        return;
    TileAxis *tile_axis = &kernel->axes[k];
    int multiple = least_common_multiple(tile_axis->tile_multiple, block);
    if (is_required || tile_axis->tile_multiple == 1 ||
        multiple <= MAX(tile_axis->estimated_tile_size / 2, MIN_CONTRACTION_TILE))
        tile_axis->tile_multiple = multiple;
}

// Tasks that run a whole loop would contend for a shared cache line at each iteration. That matters unless the work
// for the points of one line is much longer.
static void avoid_false_sharing(const Program *program, Kernel *kernel, const Nest *nest, const Statement *statement) {
    for (int k = 0; k < kernel->axis_count && statement->target->memory_space == SPACE_GLOBAL; k++) {
        int axis = nest->tiling.axis[k];
        Size stride = access_get_stride(program, kernel, statement->target, statement->store, &nest->domain, axis);
        if (!stride || !size_is_constant(stride) || stride->constant <= 0 || stride->constant >= CACHE_LINE)
            continue;
        int bytes = (int)stride->constant * dtype_bytes(statement->target->dtype);
        int multiple = least_common_multiple(bytes, CACHE_LINE) / bytes;
        if (kernel->serial_cycles / size_estimate(kernel->axes[k].extent) * multiple <= 2 * TARGET_ITERATION_CYCLES)
            extend_tile_multiple(kernel, nest, axis, multiple, true);
    }
}

// A tile is a multiple of each global panel width, and of the register blocks of the costly nests, costliest first.
static void choose_tile_multiples(const Program *program, Kernel *kernel) {
    double *cycles = NEW_ARRAY(program->compiler, double, kernel->nests.count), max_cycles = 0;
    for (int k = 0; k < kernel->axis_count; k++)
        kernel->axes[k].tile_multiple = 1;
    for (int n = 0; n < kernel->nests.count; n++) {
        const Nest *nest = kernel->nests.items[n];
        extend_tile_multiple(kernel, nest, nest->schedule.vector_axis, get_global_panel_width(nest), true);
        FOR_EACH (statement, nest->statements)
            if (kernel->is_in_loop_launch && is_enabled(program->compiler, "avoid-false-sharing"))
                avoid_false_sharing(program, kernel, nest, &statement);
        cycles[n] = estimate_nest_cycles(kernel, nest);
        max_cycles = MAX(max_cycles, cycles[n]);
    }
    for (int halvings = 0; halvings < MAX_COST_HALVINGS; halvings++) {
        double ceiling = ldexp(max_cycles, -halvings);
        for (int n = 0; n < kernel->nests.count; n++) {
            const Nest *nest = kernel->nests.items[n];
            const Schedule *schedule = &nest->schedule;
            if (cycles[n] > ceiling || cycles[n] <= ceiling / 2)
                continue;
            extend_tile_multiple(kernel, nest, schedule->vector_axis, schedule->lanes * schedule->vector_count, false);
            if (!schedule->collapsed)
                extend_tile_multiple(kernel, nest, schedule->unroll_axis, schedule->unroll_factor, false);
        }
    }
}

// ---- Tiles

// The elements per point of the tile: in the largest scratch tensor, or in the costliest stage's row if that is more.
static Size count_elements_per_point(const CpuTileSizer *sizer) {
    SizePool *sizes = sizer->program->graph->sizes;
    const FusedStage *costliest = sizer->costliest;
    Size largest = NULL;
    FOR_EACH (fused, sizer->kernel->stages) {
        const Tensor *tensor = fused.stage->output;
        Size elements = shape_elements_along(sizes, &tensor->shape, ~tiling_get_axes(&tensor->tiling));
        if (tensor->memory_space == SPACE_SCRATCH && (!largest || size_estimate(elements) > size_estimate(largest)))
            largest = elements;
    }
    Size row = shape_elements_along(sizes, &costliest->stage->domain, ~tiling_get_axes(&costliest->tiling));
    bool is_row_larger = largest ? size_estimate(row) > size_estimate(largest) : costliest->stage->kind == STAGE_REDUCE;
    if (!sizer->has_contraction && is_row_larger)
        largest = row;
    return largest ? size_upper_bound(largest) : make_size(sizer, 1);
}

static bool has_contraction_halo(const Kernel *kernel) {
    FOR_EACH (fused, kernel->stages)
        for (int k = 0; k < kernel->axis_count; k++)
            if (fused.stage->contraction.reuses_loads && !halo_is_empty(fused.tiling.halo[k]))
                return true;
    return false;
}

static Size count_tasks(const CpuTileSizer *sizer) {
    const Kernel *kernel = sizer->kernel;
    bool has_cheap_tiles = sizer->has_contraction && !has_contraction_halo(kernel); // a halo is computed twice
    double max_tasks = MAX(kernel->max_tile_count, has_cheap_tiles ? CONTRACTION_TASKS : TASK_MULTIPLE);
    bool is_interchanged = kernel->is_in_loop_launch;
    return size_max(count_work_items(sizer, is_interchanged ? MIN_ITERATION_CYCLES : MIN_TASK_CYCLES, TASK_MULTIPLE),
                    count_work_items(sizer, is_interchanged ? TARGET_ITERATION_CYCLES : TARGET_TASK_CYCLES,
                                     (int)MIN(max_tasks, MAX_TASKS)));
}

static Size count_tile_points(const CpuTileSizer *sizer) {
    const Kernel *kernel = sizer->kernel;
    Size points = make_size(sizer, 1), elements = count_elements_per_point(sizer);
    double estimated_points = 1;
    for (int k = 0; k < kernel->axis_count; k++) {
        points = size_mul(points, size_upper_bound(kernel->axes[k].extent));
        estimated_points *= MAX(kernel->axes[k].estimated_tile_size, kernel->axes[k].tile_multiple);
    }
    Size cache_limit =
        size_div(make_size(sizer, estimated_points * size_estimate(elements)), size_max(elements, make_size(sizer, 1)));
    Size parallel_limit = size_ceil_div(points, size_max(count_tasks(sizer), make_size(sizer, 1)));
    if (sizer->has_contraction) { // a smaller tile reuses too little, and may not even fill a register block
        Size min_points = make_size(sizer, MIN(estimated_points, MIN_CONTRACTION_TILE));
        cache_limit = size_max(cache_limit, min_points);
        if (!size_is_constant(points) && is_enabled(sizer->program->compiler, "min-contraction-tile"))
            parallel_limit = size_max(parallel_limit,
                                      size_min(min_points, size_ceil_div(points, make_size(sizer, CONTRACTION_TASKS))));
    }
    return program_define(sizer->program, "points", size_min(cache_limit, parallel_limit));
}

// Whether axis `k` is limited to its estimated tile size, so that points remain for an outer axis.
static bool is_capped(const CpuTileSizer *sizer, int k) {
    const Kernel *kernel = sizer->kernel;
    const Nest *single = kernel->nests.count == 1 ? kernel->nests.items[0] : NULL;
    if (single && single->schedule.flattened && schedule_vector_axes(&single->schedule) & AXIS(single->tiling.axis[k]))
        return false;
    bool is_split = kernel->axes[k].estimated_tile_size < size_estimate(kernel->axes[k].extent);
    if (!is_split && sizer->program->variant.has_short_rows)
        return false;
    for (int outer = 0; outer < k; outer++)
        if (kernel->axes[outer].estimated_tile_size > 1 && (is_split || sizer->has_contraction))
            return true;
    return false;
}

// Every tile of an output-partitioned scatter visits all of its rows, which must stay a small fraction of the work.
static Size get_min_tile_size(const CpuTileSizer *sizer, int k, Size extent) {
    enum { ELEMENTS_PER_VISIT = 16 }; // empirical
    Size length = make_size(sizer, 1);
    FOR_EACH (nest, sizer->kernel->nests) {
        if (!(nest->partition.row_axis & axis_to_set(nest->tiling.axis[k])))
            continue;
        Size row = size_upper_bound(
            shape_elements_along(sizer->program->graph->sizes, &nest->domain,
                                 partition_get_row_axes(nest->partition, &nest->domain, nest->reduction_axes)));
        Size visits = size_max(size_div(row, make_size(sizer, ELEMENTS_PER_VISIT)), make_size(sizer, 1));
        length = size_max(length, size_ceil_div(extent, visits));
    }
    return length;
}

// At static sizes the cost model can choose which of a contraction's axes to divide further. Returns whether it did.
static bool choose_static_tile(const CpuTileSizer *sizer, double *tile) {
    Size task_count = count_tasks(sizer);
    bool is_static = sizer->has_contraction && size_is_constant(task_count);
    for (int k = 0; k < sizer->kernel->axis_count; k++)
        is_static &= size_is_constant(sizer->kernel->axes[k].extent);
    if (!is_static || !is_enabled(sizer->program->compiler, "static-tiles"))
        return false;
    subdivide_tile(sizer->program, sizer->kernel, (double)task_count->constant, tile);
    return true;
}

// Distributes the tile's points over the axes, innermost first. A unit is `tile_multiple` points along an axis.
static void size_tile_axes(const CpuTileSizer *sizer) {
    Program *program = sizer->program;
    Size remaining = count_tile_points(sizer), one = make_size(sizer, 1);
    double static_tile[MAX_RANK];
    bool is_static = choose_static_tile(sizer, static_tile);
    for (int k = sizer->kernel->axis_count - 1; k >= 0; k--) {
        TileAxis *axis = &sizer->kernel->axes[k];
        Size extent = size_max(size_upper_bound(axis->extent), one), unit = make_size(sizer, axis->tile_multiple);
        Size unit_count = size_ceil_div(extent, unit);
        Size length = size_min(
            is_capped(sizer, k) ? size_min(remaining, make_size(sizer, axis->estimated_tile_size)) : remaining, extent);
        length = is_static ? make_size(sizer, static_tile[k]) : length;
        length = program_define(program, "length", size_max(length, get_min_tile_size(sizer, k, extent)));
        Size requested = program_define(program, "requested", size_ceil_div(unit_count, size_ceil_div(length, unit)));
        Size tile_count = size_min(round_task_count(sizer, requested), unit_count);
        axis->tile_count = program_define(program, "tiles", size_max(tile_count, one));
        Size max_units = size_min(size_ceil_div(unit_count, axis->tile_count), size_ceil_div(length, unit));
        axis->max_tile_size =
            size_times(program_define(program, "multiples", size_max(max_units, one)), axis->tile_multiple);
        remaining = (has_contraction_halo(sizer->kernel) ? size_ceil_div : size_div)(remaining, length);
    }
}

// ---- Chunks

static void choose_chunks(const CpuTileSizer *sizer) {
    Program *program = sizer->program;
    Kernel *kernel = sizer->kernel;
    Axes accumulated = 0, affinity_axes = 0;
    FOR_EACH (fused, kernel->stages)
        FOR_EACH (load, fused.stage->loads)
            affinity_axes |= get_affinity_axes(program, &fused, load);
    double partial_elements = 0;
    int max_chunk_tiles = MAX_CHUNK_TILES;
    FOR_EACH (nest, kernel->nests) {
        accumulated |= get_accumulated_axes(nest);
        if (nest->schedule.rows_per_pass) // it adds to its partial sums many times in a tile
            max_chunk_tiles = MAX_CHUNK_TILES / 8;
        FOR_EACH (statement, nest->statements)
            partial_elements += statement.accumulates ? shape_estimate_elements(&statement.target->shape, ~(Axes)0) : 0;
    }
    Size tasks = make_size(sizer, 1);
    double fixed_tasks = 1;
    for (int k = 0; k < kernel->axis_count; k++) {
        TileAxis *axis = &kernel->axes[k];
        axis->chunk_count = axis->tile_count;
        if (accumulated & AXIS(k))
            continue;
        tasks = size_mul(tasks, axis->tile_count);
        fixed_tasks *= size_is_constant(axis->extent) ? (double)axis->extent->constant / axis->estimated_tile_size : 1;
    }
    double chunk_cycles = TARGET_TASK_CYCLES / 4 + COMBINE_CYCLES * partial_elements;
    Size requested =
        size_max(count_work_items(sizer, chunk_cycles, sizer->has_contraction ? CONTRACTION_TASKS : MAX_CHUNKS),
                 size_max(count_work_items(sizer, MIN_CHUNK_CYCLES, 2), make_size(sizer, 1)));
    FOR_EACH_BIT (k, accumulated) {
        TileAxis *axis = &kernel->axes[k];
        Size chunks = make_size(sizer, 1);
        if (fixed_tasks < CONTRACTION_TASKS || !sizer->has_contraction)
            chunks = round_task_count(sizer, program_define(program, "requested", size_ceil_div(requested, tasks)));
        if (affinity_axes & AXIS(k))
            chunks = size_max(chunks, make_size(sizer, TASK_MULTIPLE));
        if (!sizer->has_contraction)
            chunks = size_max(chunks, size_div(axis->tile_count, make_size(sizer, max_chunk_tiles)));
        axis->chunk_count = program_define(program, "chunks", size_min(chunks, axis->tile_count));
        tasks = size_mul(tasks, axis->chunk_count);
    }
    for (int k = 0; k < kernel->axis_count; k++) {
        Size last = size_plus(kernel->axes[k].chunk_count, -1);
        Symbol facts = {.name = "chunk", .max = size_interval(last).max, .upper = last};
        kernel->axes[k].chunk = size_is(last, 0) ? last : size_symbol(program->graph->sizes, facts);
    }
}

void untile_serial_kernel(Program *program, Kernel *kernel) {
    // Without threads, a kernel is tiled only to bound its scratch memory.
    if (kernel->axis_count != 1 || kernel->serial_cycles >= 2 * MIN_CHUNK_CYCLES || kernel->is_in_loop_launch ||
        program->target->is_single_threaded)
        return;
    bool is_reduced = false;
    FOR_EACH (fused, kernel->stages) {
        const Stage *stage = fused.stage;
        if (shape_count_dynamic_dims(&stage->domain, shape_axes(&stage->domain)) > 0)
            return;
        is_reduced |= stage->kind == STAGE_REDUCE && get_kernel_axes(&fused.tiling, stage->reduction_axes);
    }
    if (is_reduced)
        kernel->axes[0].estimated_tile_size = MAX(size_estimate(kernel->axes[0].extent), 1);
}

void size_cpu_tiles(Program *program, Kernel *kernel) {
    FOR_EACH (nest, kernel->nests) {
        if (nest->statements.items[0].kind != STAGE_SORT)
            continue;
        Size bytes = size_plus(size_times(nest->domain.sizes[nest->domain.rank - 1], 32), 64); // see tdsl_argsort_i64()
        kernel->sort_bytes = size_max(kernel->sort_bytes ? kernel->sort_bytes : program_constant(program, 0), bytes);
    }
    if (kernel->axis_count == 0)
        return;
    CpuTileSizer sizer = {.program = program, .kernel = kernel, .costliest = kernel->stages.items};
    double total_cycles = 0, contraction_cycles = 0;
    for (int m = 0; m < kernel->stages.count; m++) {
        const FusedStage *fused = &kernel->stages.items[m];
        double cycles = estimate_stage_cycles(program, fused->stage);
        total_cycles += cycles;
        contraction_cycles += fused->stage->contraction.reuses_loads ? cycles : 0;
        if (cycles > estimate_stage_cycles(program, sizer.costliest->stage))
            sizer.costliest = fused;
    }
    const Shape *domain = &sizer.costliest->stage->domain;
    sizer.has_contraction = contraction_cycles > total_cycles / 4;
    sizer.iterations = size_upper_bound(shape_count_elements(program->graph->sizes, domain));
    sizer.cycles_per_iteration = kernel->serial_cycles / shape_estimate_elements(domain, ~(Axes)0);
    for (int k = 0; k < kernel->axis_count; k++)
        trim_padding(program, kernel, k);
    shrink_tiles_for_prefetch(program, kernel);
    choose_tile_multiples(program, kernel);
    size_tile_axes(&sizer);
    choose_chunks(&sizer);
}
