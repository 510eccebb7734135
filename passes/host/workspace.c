// An upper bound on a plan's memory over all calls whose sizes are each at most the given ones.
//
// Memory is not monotonic: a size such as N - M falls as M grows, a tile gets more rows as they get shorter, and
// small sizes may have a plan of their own. So its expressions become tables, which tdsl_maximize_size() searches.
#include "passes/host/host.h"

// Sizes that depend on the same slots of the frame. Each group is maximized separately, over only those slots.
typedef struct SizeGroup {
    const bool *is_read; // by slot
    SizeList sizes;
} SizeGroup;

typedef struct BoundBuilder {
    Host *host;
    Compiler *compiler;
    int slot_count;      // up to the last slot that holds a size
    Map slot_indices;    // of each symbol that is in the frame
    Map definitions;     // the value of each other symbol
    Map slots_read;      // by size
    SizeList conditions; // none is negative where the plan runs
    Inst *intervals;     // stack memory, sized for the longest table

    // The table that is being built
    LIST(tdsl_size_op) ops;
    Map op_indices; // by op, and by size
} BoundBuilder;

static const bool *get_slots_read(BoundBuilder *builder, Size size) {
    bool *is_read = MAP_GET(&builder->slots_read, size);
    if (is_read)
        return is_read;
    is_read = NEW_ARRAY(builder->compiler, bool, builder->slot_count);
    SizeList symbols = {0};
    size_collect_symbols(size, &symbols);
    FOR_EACH (symbol, symbols) {
        Size value = MAP_GET(&builder->definitions, symbol);
        const bool *is_read_by_value = value ? get_slots_read(builder, value) : NULL;
        for (int i = 0; value && i < builder->slot_count; i++)
            is_read[i] |= is_read_by_value[i];
        if (!value)
            is_read[*(const int *)MAP_GET(&builder->slot_indices, symbol)] = true;
    }
    MAP_PUT(builder->compiler, &builder->slots_read, size, is_read);
    return is_read;
}

// ---- Tables. Each function returns the index of the op that has its result.

static uint32_t add_op(BoundBuilder *builder, uint32_t kind, uint32_t a, uint32_t b) {
    tdsl_size_op op = {kind, a, b};
    const uint32_t *cached = MAP_GET(&builder->op_indices, op);
    if (cached)
        return *cached;
    uint32_t index = builder->ops.count;
    APPEND(builder->compiler, builder->ops, op);
    MAP_PUT(builder->compiler, &builder->op_indices, op, CLONE(builder->compiler, index));
    return index;
}

static uint32_t add_constant(BoundBuilder *builder, int64_t value) {
    return add_op(builder, TDSL_SIZE_CONSTANT, (uint32_t)value, (uint32_t)((uint64_t)value >> 32));
}

static uint32_t add_size(BoundBuilder *builder, Size size);

static uint32_t add_atom(BoundBuilder *builder, const Atom *atom) {
    if (atom->kind == ATOM_SYMBOL) {
        Size value = MAP_GET(&builder->definitions, atom->size);
        return value ? add_size(builder, value)
                     : add_op(builder, TDSL_SIZE_SYMBOL, *(const int *)MAP_GET(&builder->slot_indices, atom->size), 0);
    }
    uint32_t kind = atom->kind == ATOM_DIV ? TDSL_SIZE_DIV : atom->kind == ATOM_MIN ? TDSL_SIZE_MIN : TDSL_SIZE_MAX;
    uint32_t a = add_size(builder, atom->a);
    return add_op(builder, kind, a, add_size(builder, atom->b));
}

static uint32_t add_term(BoundBuilder *builder, const Term *term) {
    uint32_t product = add_atom(builder, term->factors[0]);
    for (int i = 1; i < term->degree; i++)
        product = add_op(builder, TDSL_SIZE_MUL, product, add_atom(builder, term->factors[i]));
    return term->coefficient == 1 ? product
                                  : add_op(builder, TDSL_SIZE_MUL, product, add_constant(builder, term->coefficient));
}

static uint32_t add_size(BoundBuilder *builder, Size size) {
    const uint32_t *cached = MAP_GET(&builder->op_indices, size);
    if (cached)
        return *cached;
    int next = size->term_count && !size->constant;
    uint32_t sum = next ? add_term(builder, size->terms) : add_constant(builder, size->constant);
    for (; next < size->term_count; next++)
        sum = add_op(builder, TDSL_SIZE_ADD, sum, add_term(builder, &size->terms[next]));
    MAP_PUT(builder->compiler, &builder->op_indices, size, CLONE(builder->compiler, sum));
    return sum;
}

// Adds `condition >= 0 ? result : 0`. Ignores a condition that reads slots outside the group's.
static uint32_t add_condition(BoundBuilder *builder, const SizeGroup *group, uint32_t result, Size condition) {
    const bool *is_read = get_slots_read(builder, condition);
    for (int i = 0; i < builder->slot_count; i++)
        if (is_read[i] && !group->is_read[i])
            return result;
    return add_op(builder, TDSL_SIZE_IF_NONNEGATIVE, result, add_size(builder, condition));
}

// The maximum of the group's sizes, combined by TDSL_SIZE_ADD or TDSL_SIZE_MAX.
static Inst *emit_group_bound(BoundBuilder *builder, const SizeGroup *group, uint32_t combiner) {
    Host *host = builder->host;
    builder->ops = (__typeof__(builder->ops)){0};
    builder->op_indices = (Map){0};
    for (int i = 0; i < builder->slot_count; i++)
        if (group->is_read[i])
            add_op(builder, TDSL_SIZE_SYMBOL, i, 0);
    uint32_t result = add_constant(builder, 0);
    FOR_EACH (size, group->sizes)
        result = add_op(builder, combiner, result, add_size(builder, size));
    FOR_EACH (condition, builder->conditions)
        result = add_condition(builder, group, result, condition);
    FOR_EACH (requirement, host->signature->graph->requirements)
        result = add_condition(builder, group, result, requirement.nonnegative);

    int64_t op_count = (int64_t)result + 1;
    Inst *ops = emit_data(&host->b, builder->ops.items, op_count * (int64_t)sizeof(tdsl_size_op));
    builder->intervals->byte_count = MAX(builder->intervals->byte_count, op_count * (int64_t)sizeof(tdsl_interval));
    return CALL_RUNTIME(host, tdsl_maximize_size, TYPE_I64, ops, emit_i64(&host->b, op_count), host->frame,
                        builder->intervals);
}

// The result saturates at SIZE_LIMIT.
static Inst *emit_bound(BoundBuilder *builder, SizeList sizes, uint32_t combiner) {
    Compiler *c = builder->compiler;
    Builder *b = &builder->host->b;
    LIST(SizeGroup *) groups = {0};
    Map by_slots_read = {0};
    FOR_EACH (size, sizes) {
        bool *is_read = duplicate(c, get_slots_read(builder, size), builder->slot_count, sizeof(bool));
        FOR_EACH (condition, builder->conditions)
            for (int i = 0; i < builder->slot_count; i++)
                is_read[i] |= get_slots_read(builder, condition)[i];
        SizeGroup *group = map_get(&by_slots_read, is_read, builder->slot_count);
        if (!group) {
            APPEND(c, groups, group = CLONE(c, ((SizeGroup){.is_read = is_read})));
            map_put(c, &by_slots_read, is_read, builder->slot_count, group);
        }
        APPEND(c, group->sizes, size);
    }
    Inst *total = emit_i64(b, 0), *limit = emit_i64(b, SIZE_LIMIT);
    FOR_EACH (group, groups) {
        Inst *bound = emit_binary(b, OP_MIN, emit_group_bound(builder, group, combiner), limit);
        total =
            emit_binary(b, OP_MIN, emit_binary(b, combiner == TDSL_SIZE_ADD ? OP_ADD : OP_MAX, total, bound), limit);
    }
    return total;
}

// ---- Plans

static void select_plan(BoundBuilder *builder, LaunchPlanList plans, int plan_index) {
    Compiler *c = builder->compiler;
    const LaunchPlan *plan = plans.items[plan_index];
    FOR_EACH (definition, plan->definitions)
        MAP_PUT(c, &builder->definitions, definition.symbol, definition.size);
    builder->conditions = (SizeList){0};
    if (plan->condition)
        APPEND(c, builder->conditions, plan->condition);
    for (int i = plan_index - 1; i >= 0 && plans.items[i]->target == plan->target; i--)
        APPEND(c, builder->conditions, size_plus(size_times(plans.items[i]->condition, -1), -1));
}

static SizeList get_padded_slots(const LaunchPlan *plan) {
    SizeList slots = {0};
    Size alignment = size_constant(plan->graph->sizes, SLOT_ALIGNMENT);
    FOR_EACH (slot, plan->slots)
        APPEND(plan->graph->compiler, slots, size_mul(size_ceil_div(slot, alignment), alignment));
    return slots;
}

// For one thread.
static int64_t get_plan_workspace_bytes(const LaunchPlan *plan) {
    SizeList slots = get_padded_slots(plan), scratch_sizes = get_scratch_sizes(plan);
    int64_t workspace_bytes = 0, scratch_bytes = 0;
    FOR_EACH (slot, slots) {
        if (!size_is_constant(slot))
            return UNKNOWN_WORKSPACE_BYTES;
        workspace_bytes = MIN(workspace_bytes + slot->constant, SIZE_LIMIT);
    }
    FOR_EACH (size, scratch_sizes) {
        if (!size_is_constant(size))
            return UNKNOWN_WORKSPACE_BYTES;
        scratch_bytes = MAX(scratch_bytes, size->constant);
    }
    return tdsl_workspace_bytes_for_threads(1, workspace_bytes, scratch_bytes);
}

int64_t get_fixed_workspace_bytes(LaunchPlanList plans) {
    int64_t max_bytes = 0;
    FOR_EACH (plan, plans) {
        int64_t bytes = get_plan_workspace_bytes(plan);
        if (bytes == UNKNOWN_WORKSPACE_BYTES)
            return bytes;
        max_bytes = MAX(max_bytes, bytes);
    }
    return max_bytes;
}

static void emit_max_update(Builder *b, Inst *variable, Inst *value) {
    emit_set(b, variable, emit_binary(b, OP_MAX, emit_get(b, variable), value));
}

MemoryBound host_bound_memory(Host *host, LaunchPlanList plans, Inst *level) {
    Builder *b = &host->b;
    BoundBuilder builder = {.host = host, .compiler = b->compiler, .intervals = emit_stack(b, 0)};
    for (int i = 0; i < host->signature->slots.count; i++) {
        const AbiSlot *slot = &host->signature->slots.items[i];
        if (!slot_is_size(slot))
            continue;
        MAP_PUT(b->compiler, &builder.slot_indices, slot->size, CLONE(b->compiler, i));
        builder.slot_count = i + 1;
    }
    Inst *workspace_bytes = emit_variable(b, emit_i64(b, 0)), *scratch_bytes = emit_variable(b, emit_i64(b, 0));
    int64_t previous_level = INT64_MAX;
    for (int i = 0; i < plans.count; i++) {
        const LaunchPlan *plan = plans.items[i];
        Inst *is_supported = emit_binary(b, OP_LE, emit_i64(b, plan->target->level), level);
        // Any other plan may start the plain one.
        Inst *is_best = emit_binary(b, OP_LT, level, emit_i64(b, plan->is_plain ? INT64_MAX : previous_level));
        Inst *branch = begin_if(b, emit_binary(b, OP_AND, is_supported, is_best));
        select_plan(&builder, plans, i);
        emit_max_update(b, workspace_bytes, emit_bound(&builder, get_padded_slots(plan), TDSL_SIZE_ADD));
        emit_max_update(b, scratch_bytes, emit_bound(&builder, get_scratch_sizes(plan), TDSL_SIZE_MAX));
        end_if(b, branch);
        previous_level = plan->condition ? previous_level : plan->target->level;
    }
    Inst *workspace_bound = emit_get(b, workspace_bytes);
    return (MemoryBound){workspace_bound, emit_get(b, scratch_bytes)};
}
