// Loop fusion within a kernel. Stages over the same domain share a nest if they access common data, and then forward
// values in registers.
#include "passes/schedule/schedule.h"

#include <string.h>

enum {
    MAX_NEST_COST = 800,     // in issue slots; bounds the time to compile one loop body
    MAX_NEST_REDUCTIONS = 6, // empirical: each keeps its accumulators in registers
};

typedef struct NestGroup {
    Nest *nest;
    StageList stages;
    int cost, reduction_count;
    bool is_closed; // no stage may join it
} NestGroup;

typedef struct NestGrouper {
    Program *program;
    Kernel *kernel;
    LIST(NestGroup) groups;
    int *group_indices; // by index in kernel->stages
} NestGrouper;

static int get_group_index(const NestGrouper *grouper, const Stage *stage) {
    const FusedStage *fused = kernel_find_stage(grouper->kernel, stage);
    return fused ? grouper->group_indices[fused - grouper->kernel->stages.items] : -1;
}

static bool is_same_element(const Expr *load, const Stage *writer) {
    const Shape *shape = &writer->output->shape;
    return writer->kind == STAGE_MAP && shape_equals(&load->tensor->shape, shape) &&
           memcmp((const void *)load->index, (const void *)writer->store, shape->rank * sizeof(Size)) == 0;
}

// Returns the first group that `stage` may join, given the groups of its dependences.
static int find_earliest_group(const NestGrouper *grouper, const Stage *stage) {
    int earliest = 0;
    FOR_EACH (dependence, stage->dependences) {
        int group = get_group_index(grouper, dependence.source);
        if (group < 0)
            continue;
        const Stage *writer = dependence.kind == DEPENDS_ON_VALUE ? dependence.source : stage;
        earliest = MAX(earliest, group + !(is_same_element(dependence.load, writer) && !dependence.load->guard));
    }
    return earliest;
}

static bool shares_data(const NestGroup *group, const Stage *stage) {
    Axes all = shape_axes(&stage->domain);
    FOR_EACH (other, group->stages) {
        FOR_EACH (load, stage->loads) {
            if (load->tensor == other->output)
                return true;
            FOR_EACH (other_load, other->loads)
                if (other_load->tensor == load->tensor && load->axes == all)
                    return true;
        }
    }
    return false;
}

// Reduction loops are innermost. That order is efficient for other statements only if `axes` are the domain's last.
static bool are_last_axes(const Shape *domain, Axes axes) {
    return axes == 0 || (shape_axes(domain) & ~axes) < (axes & -axes);
}

// A contraction needs all the registers, so two share a nest only if they have a common operation on every term.
static bool shares_terms(const Program *program, const Stage *a, const Stage *b) {
    ExprList a_exprs = expr_flatten(program->exprs, &a->body, 1), b_exprs = expr_flatten(program->exprs, &b->body, 1);
    FOR_EACH (left, a_exprs)
        FOR_EACH (right, b_exprs)
            if (left == right && left->kind == EXPR_OP && left->axes == shape_axes(&a->domain))
                return true;
    return false;
}

static bool can_join(const Program *program, const NestGroup *group, const FusedStage *fused) {
    const Stage *stage = fused->stage;
    const Nest *nest = group->nest;
    if (group->is_closed || stage->stacked_axis || !is_enabled(program->compiler, "merge-nests") ||
        !shape_equals(&nest->domain, &stage->domain) ||
        memcmp(&nest->tiling, &fused->tiling, sizeof nest->tiling) != 0 || group->cost + stage->cost > MAX_NEST_COST)
        return false;
    if (stage->kind == STAGE_REDUCE && group->reduction_count == MAX_NEST_REDUCTIONS)
        return false;
    const Stage *first = group->stages.items[0];
    if (first->contraction.reuses_loads || stage->contraction.reuses_loads)
        return first->contraction.reuses_loads && stage->contraction.reuses_loads &&
               nest->reduction_axes == stage->reduction_axes && shares_terms(program, first, stage);
    bool are_loops_compatible = nest->reduction_axes == stage->reduction_axes ||
                                (!(nest->reduction_axes && stage->reduction_axes) &&
                                 are_last_axes(&nest->domain, nest->reduction_axes | stage->reduction_axes));
    return are_loops_compatible && shares_data(group, stage);
}

// Returns the first group before `end` that `fused` can join, or `end`.
static int find_group(const NestGrouper *grouper, const FusedStage *fused, int end) {
    int group_index = kind_is_sequential(fused->stage->kind) ? end : find_earliest_group(grouper, fused->stage);
    while (group_index < end && !can_join(grouper->program, &grouper->groups.items[group_index], fused))
        group_index++;
    return MIN(group_index, end);
}

static void join_group(NestGrouper *grouper, int index, int group_index) {
    Stage *stage = grouper->kernel->stages.items[index].stage;
    NestGroup *group = &grouper->groups.items[group_index];
    group->nest->reduction_axes |= stage->reduction_axes;
    group->cost += stage->cost;
    group->reduction_count += stage->kind == STAGE_REDUCE;
    APPEND(grouper->program->compiler, group->stages, stage);
    grouper->group_indices[index] = group_index;
}

static void add_to_group(NestGrouper *grouper, int index) {
    Compiler *c = grouper->program->compiler;
    const FusedStage *fused = &grouper->kernel->stages.items[index];
    const Stage *stage = fused->stage;
    int group_index = find_group(grouper, fused, grouper->groups.count);
    if (group_index == grouper->groups.count) {
        Nest *nest =
            CLONE(c, ((Nest){.domain = stage->domain, .stacked_axis = stage->stacked_axis, .tiling = fused->tiling}));
        if (stage->partition.row_axis & tiling_get_axes(&fused->tiling))
            nest->partition = stage->partition;
        nest->spans_tiles = stage->spans_tiles;
        nest->merge = stage->merge;
        APPEND(c, grouper->groups,
               (NestGroup){nest, .is_closed = kind_is_sequential(stage->kind) || stage->stacked_axis});
    }
    join_group(grouper, index, group_index);
}

// Retries stage `index` if it is alone in its group. An earlier group may now have a stage that reads the same tensor.
static void regroup_single_stage(NestGrouper *grouper, int index) {
    int current = grouper->group_indices[index];
    NestGroup *group = &grouper->groups.items[current];
    int group_index =
        group->stages.count == 1 ? find_group(grouper, &grouper->kernel->stages.items[index], current) : current;
    if (group_index != current) {
        *group = (NestGroup){.nest = group->nest, .is_closed = true};
        join_group(grouper, index, group_index);
    }
}

// Returns the index of the only stage that depends on `scan`, if it can read the values from registers; otherwise -1.
static int find_scan_consumer(const NestGrouper *grouper, const FusedStage *scan) {
    const Stage *stage = scan->stage;
    const Kernel *kernel = grouper->kernel;
    if (stage->kind != STAGE_SCAN || !(stage->reduction_axes & shape_axes(&stage->domain)) ||
        !kernel_owns_tensor(kernel, stage->output) || stage->output->readers.count != 1 ||
        !is_enabled(grouper->program->compiler, "forward-scans"))
        return -1;
    const Stage *reader = stage->output->readers.items[0];
    const Expr *value = expr_load(grouper->program->exprs, stage->output, stage->store, NULL);
    FOR_EACH (fused, kernel->stages)
        FOR_EACH (dependence, fused.stage->dependences)
            if (dependence.source == stage && dependence.load != value)
                return -1;
    const FusedStage *consumer = kernel_find_stage(kernel, reader);
    bool keeps_order =
        reader->kind == STAGE_MAP || (reader->kind == STAGE_SCATTER && grouper->program->backend->has_serial_scans &&
                                      stage->reduction_axes == shape_axes(&stage->domain));
    return keeps_order && shape_equals(&reader->domain, &stage->domain) &&
                   memcmp(&consumer->tiling, &scan->tiling, sizeof scan->tiling) == 0
               ? (int)(consumer - kernel->stages.items)
               : -1;
}

static void assign_memory_space(const NestGrouper *grouper, const FusedStage *fused, bool accumulates) {
    const Stage *stage = fused->stage;
    Tensor *tensor = stage->output;
    if (accumulates || !kernel_owns_tensor(grouper->kernel, tensor))
        return;
    tensor->memory_space =
        tensor->writer->kind == STAGE_MAP || stage->kind == STAGE_SCAN ? SPACE_REGISTER : SPACE_SCRATCH;
    FOR_EACH (reader, tensor->readers)
        if (get_group_index(grouper, reader) != get_group_index(grouper, stage))
            tensor->memory_space = SPACE_SCRATCH;
    tensor->tiling = fused->tiling;
    for (int k = 0; k < grouper->kernel->axis_count; k++)
        tensor->tiling.axis[k] = (int8_t)stage_get_output_axis(stage, fused->tiling.axis[k]);
}

static void build_statements(const NestGrouper *grouper, const NestGroup *group) {
    Program *program = grouper->program;
    Nest *nest = group->nest;
    Map forwarded = {0};
    FOR_EACH (stage, group->stages) {
        Statement statement = {stage->kind, stage->op,        stage->output, stage->store,
                               stage->body, stage->predicate, false};
        statement.accumulates = stage->kind == STAGE_REDUCE && get_accumulated_axes(nest);
        if (group->stages.count > 1)
            statement.value = expr_replace(stage->body, &forwarded);
        if (stage->kind == STAGE_MAP) {
            const Expr *load = expr_load(program->exprs, stage->output, stage->store, NULL);
            MAP_PUT(program->compiler, &forwarded, load, statement.value);
        }
        assign_memory_space(grouper, kernel_find_stage(grouper->kernel, stage), statement.accumulates);
        if (stage->output->memory_space != SPACE_REGISTER || stage->kind == STAGE_SCAN)
            APPEND(program->compiler, nest->statements, statement);
    }
}

// Removes each axis that one estimated tile covers, unless a run-time size might make it the only one worth tiling.
static void drop_single_tile_axes(Kernel *kernel) {
    enum { MIN_FALLBACK_EXTENT = 128 }; // empirical
    Axes kept = 0, reduced = 0, static_axes = 0;
    Axes bounding = 0; // the axes whose tiling bounds the scratch of a superlinear tensor
    FOR_EACH (fused, kernel->stages) {
        reduced |= get_kernel_axes(&fused.tiling, fused.stage->reduction_axes & ~fused.stage->partition.row_axis);
        if (fused.stage->output->is_superlinear && kernel_owns_tensor(kernel, fused.stage->output))
            bounding = AXIS(kernel->axis_count) - 1;
    }
    int fallback_axis = NO_AXIS;
    for (int k = 0; k < kernel->axis_count; k++) {
        const TileAxis *axis = &kernel->axes[k];
        static_axes |= size_is_constant(axis->extent) ? AXIS(k) : 0;
        if (axis->estimated_tile_size < size_estimate(axis->extent) ||
            !((static_axes | (reduced & ~bounding)) & AXIS(k)))
            kept |= AXIS(k);
        else if (!(reduced & AXIS(k)) && axis->extent->constant >= MIN_FALLBACK_EXTENT)
            fallback_axis = k;
    }
    // Keeps a static axis, so that a contraction is still parallel if its run-time sizes are 1.
    if (kept && !(kept & static_axes) && fallback_axis != NO_AXIS && kernel_has_contraction(kernel))
        kept |= AXIS(fallback_axis);
    kernel_keep_axes(kernel, kept);
}

// Returns the innermost loop.
static LoopNode *build_tile_loops(const Program *program, Kernel *kernel) {
    LoopNode *loop = kernel->root = loop_new(program, (LoopNode){.kind = LOOP_TASK});
    for (int k = 0; k < kernel->axis_count; k++) {
        loop_append(program, kernel, loop, loop_new(program, (LoopNode){LOOP_TILES, .axis = k}));
        loop = loop->children.items[0];
    }
    return loop;
}

void form_nests(Program *program, Kernel *kernel) {
    drop_single_tile_axes(kernel);
    LoopNode *tile_loop = build_tile_loops(program, kernel);
    NestGrouper grouper = {program, kernel, .group_indices = NEW_ARRAY(program->compiler, int, kernel->stages.count)};
    const FusedStage **scans = NEW_ARRAY(program->compiler, const FusedStage *, kernel->stages.count); // by consumer
    for (int index = 0; index < kernel->stages.count; index++) {
        int consumer = scans[index] ? -1 : find_scan_consumer(&grouper, &kernel->stages.items[index]);
        if (consumer >= 0 && !scans[consumer]) {
            scans[consumer] = &kernel->stages.items[index];
        } else if (scans[index]) {
            add_to_group(&grouper, (int)(scans[index] - kernel->stages.items));
            join_group(&grouper, index, grouper.groups.count - 1);
        } else {
            add_to_group(&grouper, index);
        }
    }
    for (int index = 0; index < kernel->stages.count; index++)
        regroup_single_stage(&grouper, index);
    FOR_EACH (group, grouper.groups) {
        build_statements(&grouper, &group);
        if (group.nest->statements.count > 0)
            loop_append(program, kernel, tile_loop, loop_new_nest(program, group.nest));
    }
}
