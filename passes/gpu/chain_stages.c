// Prepares the stages around superlinear tensors, so that fusion forms kernels that are chains. See chain.h.
#include "passes/fusion/recompute.h"
#include "passes/gpu/chain.h"

// ---- Producers and consumers

static bool fits_chain_width(const Stage *stage, Axes axes) {
    return size_interval(shape_elements_along(stage->domain.sizes[0]->pool, &stage->domain, axes)).max <=
           MAX_CHAIN_WIDTH;
}

static bool is_producer(const Stage *stage) {
    MmaTile mma;
    return stage->output->is_superlinear && match_unsplit_mma(stage, &mma) &&
           fits_chain_width(stage, mma.contraction.k_axes);
}

// If `stage` can be a consumer, returns its load of a superlinear tensor. Otherwise NULL.
static const Expr *find_consumed_load(const Stage *stage) {
    MmaTile mma;
    if (stage->output->is_superlinear || !match_unsplit_mma(stage, &mma) ||
        __builtin_popcount(mma.contraction.k_axes) != 1)
        return NULL;
    FOR_EACH (load, stage->loads) {
        Axes features = shape_axes(&stage->domain) & ~load->axes;
        if (load->tensor->is_superlinear && __builtin_popcount(features) == 1 && fits_chain_width(stage, features))
            return load;
    }
    return NULL;
}

bool is_likely_chain(const Kernel *kernel) {
    int producer_count = 0, consumer_count = 0;
    FOR_EACH (fused, kernel->stages) {
        const Stage *stage = fused.stage;
        if (stage->output->is_superlinear && !kernel_owns_tensor(kernel, stage->output))
            return false;
        if (!stage->contraction.reuses_loads)
            continue;
        const Expr *load = find_consumed_load(stage);
        Axes row_axes = load ? load->axes & (stage->contraction.m_axes | stage->contraction.n_axes) : 0;
        if (row_axes & tiling_get_axes(&fused.tiling) &&
            size_estimate(stage->domain.sizes[get_last_axis(row_axes)]) >= MIN_CHAIN_ROWS)
            consumer_count++;
        else if (is_producer(stage))
            producer_count++;
        else
            return false;
    }
    return MIN(producer_count, consumer_count) > 0 && MAX(producer_count, consumer_count) <= MAX_CHAIN_PRODUCTS &&
           is_enabled(size_pool_compiler(kernel->stages.items->stage->domain.sizes[0]->pool), "chain-contractions");
}

void untile_chain_columns(Program *program, Kernel *kernel) {
    (void)program;
    Axes columns = 0;
    FOR_EACH (fused, kernel->stages)
        if (find_consumed_load(fused.stage))
            columns |= get_kernel_axes(&fused.tiling, fused.stage->reduction_axes);
    if (columns && is_likely_chain(kernel))
        kernel_keep_axes(kernel, (AXIS(kernel->axis_count) - 1) & ~columns);
}

// ---- Separating the passes over one tensor of scores

// Consumers that can share one pass.
typedef struct ConsumerGroup {
    const Stage *producer;
    int column_axis; // of the producer's output
    StageList consumers;
} ConsumerGroup;

// Follows the superlinear loads of maps from `load` to the earliest producer, and `column_axis` of the domain with
// them.
static ConsumerGroup trace_to_producer(const Expr *load, int column_axis) {
    const Stage *writer = load->tensor->writer;
    int axis = access_find_axis(load->tensor, load->index, column_axis);
    ConsumerGroup earliest = {0};
    if (!writer || axis == NO_AXIS || index_get_axis(writer->store[axis]) == NO_AXIS)
        return earliest;
    if (writer->kind != STAGE_MAP)
        return is_producer(writer) ? (ConsumerGroup){writer, .column_axis = axis} : earliest;
    FOR_EACH (source, writer->loads) {
        ConsumerGroup group = source->tensor->is_superlinear
                                  ? trace_to_producer(source, index_get_axis(writer->store[axis]))
                                  : (ConsumerGroup){0};
        if (group.producer && (!earliest.producer || group.producer->id < earliest.producer->id))
            earliest = group;
    }
    return earliest;
}

static bool depends_on_stage(const Program *program, const Stage *stage, const Stage *source) {
    bool *is_dependent = NEW_ARRAY(program->compiler, bool, stage->id + 1);
    is_dependent[source->id] = true;
    for (int id = source->id + 1; id <= stage->id; id++)
        FOR_EACH (dependence, program->stages.items[id]->dependences)
            is_dependent[id] |= is_dependent[dependence.source->id];
    return is_dependent[stage->id];
}

static bool can_join_group(const Program *program, const ConsumerGroup *group, const ConsumerGroup *added,
                           const Stage *consumer) {
    return group->producer == added->producer && group->column_axis == added->column_axis &&
           group->consumers.count < MAX_CHAIN_PRODUCTS &&
           !depends_on_stage(program, consumer, group->consumers.items[0]);
}

void separate_chains(Program *program) {
    Compiler *c = program->compiler;
    LIST(ConsumerGroup) groups = {0};
    FOR_EACH (stage, program->stages) {
        const Expr *load = find_consumed_load(stage);
        ConsumerGroup added =
            load ? trace_to_producer(load, __builtin_ctz(stage->contraction.k_axes)) : (ConsumerGroup){0};
        if (!added.producer)
            continue;
        int g = 0;
        while (g < groups.count && !can_join_group(program, &groups.items[g], &added, stage))
            g++;
        if (g == groups.count)
            APPEND(c, groups, added);
        APPEND(c, groups.items[g].consumers, stage);
    }
    Map used_producers = {0};
    FOR_EACH (group, groups) {
        if (MAP_GET(&used_producers, group.producer))
            copy_superlinear_inputs(program, group.consumers);
        MAP_PUT(c, &used_producers, group.producer, group.producer);
    }
    if (groups.count > (int)used_producers.count)
        reorder_recomputed_stages(program);
}
