// Orders the stages that write in place. Each must follow every reader of the version that it overwrites. A reader that
// can't run first, such as the write itself or a stage that needs its result, reads a snapshot instead.
//
//     row = table[p].clone()        snapshot = table[p]
//     table[p] = table[0]           table[p] = table[0]
//     table[0] = row                table[0] = snapshot
#include "passes/stages/dependences.h"

#include <string.h>

enum { MAX_SNAPSHOT_RATIO = 2 }; // empirical: the elements that a reader's snapshots may have, relative to the tensor

// A stage of a message that loads a tensor that is overwritten. It runs when its check is tested.
typedef struct MessageReader {
    const PendingHostOp *check;
    Stage *stage;
} MessageReader;
typedef LIST(MessageReader) MessageReaderList;

typedef struct Overwrite {
    DependenceBuilder *builder;
    Stage *write;
    Tensor *copy; // a snapshot of all of `write->base`, once a reader needs one
} Overwrite;

// ---- Hoisting

Shape narrow_domain(const Program *program, const Shape *domain, Axes axes) {
    Shape narrowed = *domain;
    FOR_EACH_BIT (p, shape_axes(domain) & ~axes)
        narrowed.sizes[p] = program_constant(program, 1);
    return narrowed;
}

const Expr *hoist_expr(DependenceBuilder *builder, const Stage *user, const Expr *expr, Axes axes) {
    if (expr->kind == EXPR_LOAD) { // its index need not be in range if the user's domain is empty
        const Expr *guard = expr->guard;
        FOR_EACH_BIT (p, shape_axes(&user->domain) & ~axes)
            guard = expr_and(guard, expr_condition(expr->pool, size_plus(user->domain.sizes[p], -1)));
        expr = expr_load(expr->pool, expr->tensor, expr->index, guard);
    }
    Shape domain = narrow_domain(builder->program, &user->domain, axes);
    Stage *stage = add_map_stage(builder, &domain, expr, user->span);
    stage->is_snapshot = true;
    return expr_load(expr->pool, stage->output, stage->store, NULL);
}

// Replaces `old`, an expression or a tensor, throughout `stage`.
static void replace_in_stage(Program *program, Stage *stage, const void *old, const void *replacement) {
    Map replacements = {0};
    MAP_PUT(program->compiler, &replacements, old, replacement);
    stage->body = expr_replace(stage->body, &replacements);
    for (int i = 0; stage->call && i < stage->call->arguments.count; i++)
        if (stage->call->arguments.items[i] == old)
            stage->call->arguments.items[i] = (Tensor *)replacement;
    if (stage->predicate) {
        stage->predicate = expr_replace(stage->predicate, &replacements);
        const Expr *target = expr_replace(expr_load(program->exprs, stage->output, stage->store, NULL), &replacements);
        memcpy((void *)stage->store, (const void *)target->index, stage->output->shape.rank * sizeof(Size));
        if (!stage->base && stage->dependences.count > 0)
            stage->dependences.items[0].load = target;
    }
    stage_analyze(program, stage);
}

// ---- Conflicts

// Whether `load` provably reads no element that the map `write` stores, in any iteration.
static bool is_disjoint_from_store(const Stage *write, const Expr *load) {
    int rank = write->domain.rank;
    Size other_point[MAX_RANK];
    if (2 * rank > MAX_RANK)
        return false;
    for (int p = 0; p < rank; p++)
        other_point[p] = size_index(rank + p, write->domain.sizes[p]);
    for (int d = 0; d < load->tensor->shape.rank; d++) {
        Size stored = size_substitute_indices(write->store[d], other_point);
        if (size_less(load->index[d], stored) || size_less(stored, load->index[d]))
            return true;
    }
    return false;
}

// Whether no iteration of `write` stores an element that `load` reads in another iteration.
static bool is_safe_self_read(const Stage *write, const Expr *load) {
    if (write->kind != STAGE_MAP)
        return false;
    bool is_aligned = true;
    for (int d = 0; d < load->tensor->shape.rank; d++)
        is_aligned &= load->index[d] == write->store[d] || !write->store[d]->axes;
    return is_aligned || is_disjoint_from_store(write, load);
}

// Returns the loads of `reader` that the write would invalidate, operands first.
static ExprList find_conflicts(const Overwrite *overwrite, const Stage *reader) {
    const Stage *write = overwrite->write;
    ExprList conflicts = {0};
    FOR_EACH (load, reader->loads)
        if (load->tensor == write->base && !(reader == write && is_safe_self_read(write, load)))
            APPEND(overwrite->builder->compiler, conflicts, load);
    return conflicts;
}

// False for a message's stage.
static bool is_in_program(const Program *program, const Stage *stage) {
    return stage->id < program->stages.count && program->stages.items[stage->id] == stage;
}

// Whether the indices and sizes that `loads` need are known, and checked, before the write.
static bool can_hoist_loads(const Overwrite *overwrite, const Stage *reader, ExprList loads) {
    DependenceBuilder *builder = overwrite->builder;
    Stage probe = {0};
    StageList sources = {0};
    depend_on_computed_sizes(builder, &probe, reader);
    FOR_EACH (dependence, probe.dependences)
        APPEND(builder->compiler, sources, dependence.source);
    if (sources.count > 0 && !is_in_program(builder->program, reader))
        return false;
    FOR_EACH (dependence, reader->dependences)
        if (probe.dependences.count > 0 && dependence.kind == DEPENDS_ON_HOST)
            APPEND(builder->compiler, sources, dependence.source);
    ExprList exprs = expr_flatten(builder->program->exprs, loads.items, loads.count);
    FOR_EACH (expr, exprs)
        if (expr->kind == EXPR_LOAD && expr->tensor->writer)
            APPEND(builder->compiler, sources, expr->tensor->writer);
    FOR_EACH (source, sources)
        if (source == overwrite->write || !is_in_program(builder->program, source))
            return false;
    return !any_depends_on(builder, sources, overwrite->write);
}

static void depend_on_reader(const Overwrite *overwrite, Stage *reader) {
    FOR_EACH (load, reader->loads)
        if (load->tensor == overwrite->write->base)
            add_dependence(overwrite->builder, overwrite->write, DEPENDS_ON_READ, reader, load);
}

// Redirects `reader` from `old` to the result of `snapshot`. `message` is the reader's, or NULL.
static void redirect_reader(const Overwrite *overwrite, Stage *reader, const void *old, const void *replacement,
                            MessageProgram *message) {
    DependenceBuilder *builder = overwrite->builder;
    replace_in_stage(builder->program, reader, old, replacement);
    Stage *snapshot = replacement == overwrite->copy ? overwrite->copy->writer : LAST(builder->program->stages);
    depend_on_reader(overwrite, snapshot);
    if (message)
        APPEND(builder->compiler, message->inputs, snapshot->output);
}

// Makes `reader` load from snapshots: of its value, of the elements that it loads, or of the whole tensor.
static void resolve_conflicts(Overwrite *overwrite, Stage *reader, MessageProgram *message) {
    DependenceBuilder *builder = overwrite->builder;
    Tensor *base = overwrite->write->base;
    ExprList conflicts = find_conflicts(overwrite, reader);
    if (!conflicts.count)
        return;
    double loaded_elements = 0;
    FOR_EACH (load, conflicts)
        loaded_elements += shape_estimate_elements(&reader->domain, load->axes);
    bool is_own_map = reader == overwrite->write && reader->kind == STAGE_MAP;
    if (is_own_map && loaded_elements >= shape_estimate_elements(&reader->domain, ~(Axes)0)) {
        redirect_reader(overwrite, reader, reader->body, hoist_expr(builder, reader, reader->body, ~(Axes)0), NULL);
    } else if (reader->is_snapshot || reader->call || !can_hoist_loads(overwrite, reader, conflicts) ||
               loaded_elements > MAX_SNAPSHOT_RATIO * shape_estimate_elements(&base->shape, ~(Axes)0)) {
        if (!overwrite->copy)
            overwrite->copy = add_tensor_copy(builder, base, reader->span)->output;
        overwrite->copy->writer->is_snapshot = true;
        redirect_reader(overwrite, reader, base, overwrite->copy, message);
    } else {
        for (; conflicts.count > 0; conflicts = find_conflicts(overwrite, reader)) {
            const Expr *load = LAST(conflicts);
            redirect_reader(overwrite, reader, load, hoist_expr(builder, reader, load, load->axes), message);
        }
    }
}

// ---- Ordering

static bool depends_on_write(const Overwrite *overwrite, Stage *stage) {
    return stage == overwrite->write || any_depends_on(overwrite->builder, (StageList){&stage, 1, 1}, overwrite->write);
}

static void order_write(DependenceBuilder *builder, Stage *write, MessageReaderList message_readers) {
    Overwrite overwrite = {builder, write, NULL};
    StageList readers = write->base->readers;
    FOR_EACH (reader, readers) {
        if (depends_on_write(&overwrite, reader))
            resolve_conflicts(&overwrite, reader, NULL);
        else
            depend_on_reader(&overwrite, reader);
    }
    FOR_EACH (reader, message_readers) {
        Stage *check_stage = reader.check->tensor->writer;
        if (!find_conflicts(&overwrite, reader.stage).count)
            continue;
        if (depends_on_write(&overwrite, check_stage))
            resolve_conflicts(&overwrite, reader.stage, reader.check->message_program);
        else
            add_dependence(builder, write, DEPENDS_ON_HOST, check_stage, NULL);
    }
}

static MessageReaderList find_message_readers(const Program *program) {
    MessageReaderList readers = {0};
    for (int i = 0; i < program->host_ops.count; i++) {
        const PendingHostOp *check = &program->host_ops.items[i];
        StageList stages = check->message_program ? check->message_program->stages : (StageList){0};
        FOR_EACH (stage, stages)
            FOR_EACH (load, stage->loads)
                if (load->tensor->is_overwritten && !(readers.count && LAST(readers).stage == stage))
                    APPEND(program->compiler, readers, (MessageReader){check, stage});
    }
    return readers;
}

// Later writes come first. The dependences that they add then leave every stage before a write independent of it.
void order_in_place_writes(DependenceBuilder *builder) {
    MessageReaderList message_readers = find_message_readers(builder->program);
    for (int id = builder->program->stages.count - 1; id >= 0; id--) {
        builder->first_visited_id = id;
        if (builder->program->stages.items[id]->base)
            order_write(builder, builder->program->stages.items[id], message_readers);
    }
}
