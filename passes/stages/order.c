// Builds the dependence graph of the stages, updates parameters in place where that is safe, and sorts topologically.
#include "passes/passes.h"
#include "passes/stages/dependences.h"

#include <limits.h>

void add_dependence(DependenceBuilder *builder, Stage *stage, DependenceKind kind, Stage *on, const Expr *load) {
    APPEND(builder->compiler, stage->dependences, (Dependence){kind, on, load});
}

static void depend_on_size(DependenceBuilder *builder, Stage *stage, Size size) {
    SizeList symbols = {0};
    if (size && size->is_computed)
        size_collect_symbols(size, &symbols);
    FOR_EACH (symbol, symbols) {
        Stage *source = MAP_GET(&builder->size_writers, symbol);
        if (source)
            add_dependence(builder, stage, DEPENDS_ON_HOST, source, NULL);
    }
}

static void depend_on_access(DependenceBuilder *builder, Stage *stage, const Tensor *tensor, const Size *index) {
    for (int d = 0; d < tensor->shape.rank; d++) {
        depend_on_size(builder, stage, tensor->shape.sizes[d]);
        depend_on_size(builder, stage, index[d]);
    }
}

void depend_on_computed_sizes(DependenceBuilder *builder, Stage *stage, const Stage *user) {
    for (int p = 0; p < user->domain.rank; p++)
        depend_on_size(builder, stage, user->domain.sizes[p]);
    depend_on_access(builder, stage, user->output, user->store);
    for (int i = 0; user->call && i < user->call->loop->symbols.count; i++)
        depend_on_size(builder, stage, user->call->loop->symbols.items[i]);
    ExprList exprs = expr_flatten(builder->program->exprs, (const Expr *[]){user->body, user->predicate}, 2);
    FOR_EACH (expr, exprs) {
        depend_on_size(builder, stage, expr->size);
        if (expr->kind == EXPR_LOAD)
            depend_on_access(builder, stage, expr->tensor, expr->index);
    }
}

static void depend_on_inputs(DependenceBuilder *builder, Stage *stage) {
    FOR_EACH (load, stage->loads) {
        Tensor *tensor = load->tensor;
        if (tensor->readers.count == 0 || LAST(tensor->readers) != stage)
            APPEND(builder->compiler, tensor->readers, stage);
        if (tensor->writer)
            add_dependence(builder, stage, DEPENDS_ON_VALUE, tensor->writer, load);
    }
    if (stage->base && stage->base->writer)
        add_dependence(builder, stage, DEPENDS_ON_VALUE, stage->base->writer,
                       expr_load(builder->program->exprs, stage->base, stage->store, NULL));
    if (builder->size_writers.count > 0)
        depend_on_computed_sizes(builder, stage, stage);
    APPEND(builder->compiler, builder->visited, 0);
}

Stage *add_map_stage(DependenceBuilder *builder, const Shape *domain, const Expr *body, Span span) {
    Stage *stage = stage_new(builder->program, STAGE_MAP, domain, 0, body);
    stage->id = builder->program->stages.count;
    stage->span = span;
    APPEND(builder->compiler, stage->spans, span);
    APPEND(builder->compiler, builder->program->stages, stage);
    depend_on_inputs(builder, stage);
    return stage;
}

Stage *add_tensor_copy(DependenceBuilder *builder, Tensor *source, Span span) {
    const Expr *body = expr_load(builder->program->exprs, source, map_identity(&source->shape).index, NULL);
    return add_map_stage(builder, &source->shape, body, span);
}

bool any_depends_on(DependenceBuilder *builder, StageList stages, const Stage *target) {
    StageList *worklist = &builder->worklist;
    worklist->count = 0;
    builder->visit_epoch++;
    FOR_EACH (stage, stages)
        if (stage != target)
            APPEND(builder->compiler, *worklist, stage);
    while (worklist->count > 0) {
        const Stage *stage = worklist->items[--worklist->count];
        FOR_EACH (dependence, stage->dependences) {
            if (dependence.source == target)
                return true;
            if (dependence.source->id >= builder->first_visited_id &&
                builder->visited.items[dependence.source->id] < builder->visit_epoch) {
                builder->visited.items[dependence.source->id] = builder->visit_epoch;
                APPEND(builder->compiler, *worklist, dependence.source);
            }
        }
    }
    return false;
}

static bool uses_computed_size(const Stage *stage) {
    FOR_EACH (dependence, stage->dependences)
        if (dependence.kind == DEPENDS_ON_HOST)
            return true;
    return false;
}

static bool depends_directly_on(const Stage *stage, const Stage *source) {
    FOR_EACH (dependence, stage->dependences)
        if (dependence.kind == DEPENDS_ON_HOST && dependence.source == source)
            return true;
    return false;
}

static bool shares_computed_size(const Program *program, const Stage *a, const Stage *b) {
    FOR_EACH (pending, program->host_ops)
        if (pending.op.kind == HOST_READ_SIZE && depends_directly_on(a, pending.tensor->writer) &&
            depends_directly_on(b, pending.tensor->writer))
            return true;
    return false;
}

// A check on computed sizes keeps accesses in range, so it must precede each stage that uses one to load or to
// overwrite. With `only_related`, that is only each stage that uses one of the check's own sizes, and is no snapshot.
// In a loop that prints, a check may be a requirement on the index, which any stage may rely on.
static void order_size_checks(DependenceBuilder *builder, bool only_related) {
    const Graph *graph = builder->program->graph;
    bool guards_all = graph->is_loop_body && graph->prints.count > 0;
    FOR_EACH (check_stage, builder->checks) {
        if (!is_size_check(check_stage))
            continue;
        FOR_EACH (stage, builder->program->stages) {
            if (!(stage->loads.count > 0 || stage->base || stage->call) || !(guards_all || uses_computed_size(stage)))
                continue;
            if (only_related &&
                (stage->is_snapshot || !(guards_all || shares_computed_size(builder->program, stage, check_stage))))
                continue;
            if (!any_depends_on(builder, (StageList){&check_stage, 1, 1}, stage))
                add_dependence(builder, stage, DEPENDS_ON_HOST, check_stage, NULL);
        }
    }
}

// A loop whose length depends on data may rely on a check to terminate, so it follows each check that it can.
static void order_loops_after_checks(DependenceBuilder *builder) {
    FOR_EACH (stage, builder->program->stages) {
        const Region *region = stage->call ? stage->call->loop->region : NULL;
        if (!region || region->is_branch || (region->trip_count && !region->trip_count->is_computed))
            continue;
        FOR_EACH (check_stage, builder->checks)
            if (check_stage != stage && !any_depends_on(builder, (StageList){&check_stage, 1, 1}, stage))
                add_dependence(builder, stage, DEPENDS_ON_HOST, check_stage, NULL);
    }
}

// ---- Messages and prints

// Makes the check host_ops[index] depend on every tensor and computed size that its message reads.
static void order_message(DependenceBuilder *builder, int index) {
    const PendingHostOp *host_ops = builder->program->host_ops.items, *check = &host_ops[index];
    Stage *check_stage = check->tensor->writer;
    FOR_EACH (value, check->op.message->values)
        depend_on_size(builder, check_stage, value);
    int dependence_count = check_stage->dependences.count;
    FOR_EACH (stage, check->message_program->stages)
        depend_on_computed_sizes(builder, check_stage, stage);
    bool has_computed_sizes = check_stage->dependences.count > dependence_count;
    for (int i = 0; i < index && has_computed_sizes; i++)
        if (host_ops[i].op.kind == HOST_CHECK && host_ops[i].tensor->writer->loads.count == 0)
            add_dependence(builder, check_stage, DEPENDS_ON_HOST, host_ops[i].tensor->writer, NULL);
    FOR_EACH (input, check->message_program->inputs)
        if (input->writer != check_stage && !any_depends_on(builder, (StageList){&check_stage, 1, 1}, input->writer))
            add_dependence(builder, check_stage, DEPENDS_ON_HOST, input->writer, NULL);
}

// Makes each check depend on the prints and checks before it, so that a failed call has printed exactly what preceded
// its error. Operations with a sequence below `first` are covered transitively, through an earlier check.
static void order_prints(DependenceBuilder *builder) {
    PendingHostOpList host_ops = builder->program->host_ops;
    int first = 0, current = 0;
    FOR_EACH (check, host_ops) {
        if (check.op.kind != HOST_CHECK || check.sequence == 0)
            continue;
        first = check.sequence > current ? current : first;
        current = check.sequence;
        FOR_EACH (earlier, host_ops)
            if (earlier.op.kind != HOST_READ_SIZE && earlier.tensor && earlier.sequence >= first &&
                earlier.sequence < current)
                add_dependence(builder, check.tensor->writer, DEPENDS_ON_HOST, earlier.tensor->writer, NULL);
    }
}

static void mark_message_inputs(const Program *program) {
    FOR_EACH (pending, program->host_ops)
        for (int i = 0; pending.message_program && i < pending.message_program->inputs.count; i++)
            pending.message_program->inputs.items[i]->escapes = true;
}

// ---- Writing to parameters

// Returns the first stage that writes the memory of `tensor`: for a scatter or an update, the copy of its base.
static Stage *get_first_writer(const Tensor *tensor) {
    tensor = tensor->storage ? tensor->storage : tensor;
    return tensor->writer->kind == STAGE_SCATTER ? tensor->writer->dependences.items[0].source : tensor->writer;
}

static bool reads_only_stored_element(const Program *program, const Stage *stage, const Tensor *old) {
    SizePool *sizes = program->graph->sizes;
    Size written = row_major_offset(sizes, &stage->output->shape, stage->store);
    FOR_EACH (load, stage->loads)
        if (load->tensor == old &&
            (stage->kind != STAGE_MAP || row_major_offset(sizes, &old->shape, load->index) != written))
            return false;
    return true;
}

// Moves `value` to the workspace, and returns a new stage that copies it to the parameter.
static Stage *write_through_copy(DependenceBuilder *builder, Tensor *value) {
    Stage *copy = add_tensor_copy(builder, value, value->writer->span);
    copy->output->memory = value->memory;
    copy->output->escapes = true;
    tensor_set_memory(value, (Memory){.kind = MEMORY_WORKSPACE});
    value->escapes = false;
    return copy;
}

// Returns the checks that must precede a write over `old`. In a loop's body, only those whose message reads it.
static StageList find_preceding_checks(const DependenceBuilder *builder, const Tensor *old) {
    if (!builder->program->graph->is_loop_body)
        return builder->checks;
    StageList checks = {0};
    FOR_EACH (pending, builder->program->host_ops)
        for (int i = 0; pending.message_program && i < pending.message_program->stages.count; i++)
            FOR_EACH (load, pending.message_program->stages.items[i]->loads)
                if (load->tensor == old)
                    APPEND(builder->compiler, checks, pending.tensor->writer);
    return checks;
}

// `value` is the parameter's new value. `old` is its value on entry, or NULL if nothing reads that.
static void order_update(DependenceBuilder *builder, Tensor *value, const Tensor *old) {
    Stage *writer = get_first_writer(value);
    StageList readers = old ? old->readers : (StageList){0}, checks = find_preceding_checks(builder, old);
    if (!reads_only_stored_element(builder->program, writer, old) || any_depends_on(builder, readers, writer) ||
        any_depends_on(builder, checks, writer) || !is_enabled(builder->compiler, "update-in-place"))
        writer = write_through_copy(builder, value);

    FOR_EACH (reader, readers)
        FOR_EACH (load, reader->loads)
            if (load->tensor == old && reader != writer)
                add_dependence(builder, writer, DEPENDS_ON_READ, reader, load);
    FOR_EACH (check_stage, checks)
        add_dependence(builder, writer, DEPENDS_ON_HOST, check_stage, NULL);
}

typedef struct DfsFrame {
    Stage *stage;
    int next_dependence;
} DfsFrame;

// Returns the stages in depth-first post-order: source order, except that a stage's dependences move ahead of it.
static StageList sort_topologically(Program *program) {
    Compiler *c = program->compiler;
    bool *reached = NEW_ARRAY(c, bool, program->stages.count);
    StageList sorted = {0};
    LIST(DfsFrame) path = {0};
    FOR_EACH (root, program->stages) {
        if (!reached[root->id])
            APPEND(c, path, (DfsFrame){root, 0});
        reached[root->id] = true;
        while (path.count > 0) {
            DfsFrame *frame = &LAST(path);
            if (frame->next_dependence == frame->stage->dependences.count) {
                APPEND(c, sorted, frame->stage);
                path.count--;
                continue;
            }
            Stage *earlier = frame->stage->dependences.items[frame->next_dependence++].source;
            if (!reached[earlier->id])
                APPEND(c, path, (DfsFrame){earlier, 0});
            reached[earlier->id] = true;
        }
    }
    return sorted;
}

static bool writes_parameter(const Stage *stage) {
    return stage->output->memory.kind == MEMORY_PARAMETER;
}

// Makes any_depends_on() skip each stage that depends on no write to a parameter, which is most of a training step.
static void exclude_stages_before_updates(DependenceBuilder *builder) {
    StageList stages = sort_topologically(builder->program);
    FOR_EACH (stage, stages) {
        bool follows_update = writes_parameter(stage);
        FOR_EACH (dependence, stage->dependences)
            follows_update |= builder->visited.items[dependence.source->id] != INT_MAX;
        builder->visited.items[stage->id] = follows_update ? 0 : INT_MAX;
    }
}

static void order_updates(DependenceBuilder *builder) {
    Program *program = builder->program;
    exclude_stages_before_updates(builder);
    int count = program->graph->parameters.count;
    Tensor **old = NEW_ARRAY(builder->compiler, Tensor *, count),
           **updated = NEW_ARRAY(builder->compiler, Tensor *, count);
    FOR_EACH (tensor, program->tensors)
        if (tensor->memory.kind == MEMORY_PARAMETER && !tensor->is_overwritten && !tensor_is_in_input(tensor))
            (tensor->writer ? updated : old)[tensor->memory.index] = tensor;
    for (int i = 0; i < count; i++)
        if (updated[i])
            order_update(builder, updated[i], old[i]);
}

// ---- Sorting

// Whether only parameter updates read the stage's output, as for a weight's gradient.
static bool is_only_for_updates(const Stage *stage) {
    FOR_EACH (reader, stage->output->readers)
        if (!writes_parameter(reader))
            return false;
    return !stage->output->escapes && stage->output->writer == stage;
}

// Returns a position in `stages` for each stage id. An update or a scalar allocates no memory, so it is hoisted to its
// last dependence, together with the stages that only it reads. An optimizer step then follows the backward pass layer
// by layer, while the weights are in cache, and the gradients are never all live.
static int *choose_positions(Compiler *c, StageList stages) {
    int *positions = NEW_ARRAY(c, int, stages.count);
    for (int i = 0; i < stages.count; i++) {
        const Stage *stage = stages.items[i];
        bool is_hoisted =
            writes_parameter(stage) || shape_axes(&stage->output->shape) == 0 || is_only_for_updates(stage);
        positions[stage->id] = is_hoisted && is_enabled(c, "hoist-updates") ? 0 : i;
        FOR_EACH (dependence, stage->dependences)
            positions[stage->id] = MAX(positions[stage->id], positions[dependence.source->id]);
    }
    int *distances = NEW_ARRAY(c, int, stages.count); // by stage id: from its first dependent to the end
    FOR_EACH (stage, stages)
        FOR_EACH (dependence, stage->dependences)
            distances[dependence.source->id] =
                MAX(distances[dependence.source->id], stages.count - positions[stage->id]);
    FOR_EACH (stage, stages)
        if (is_only_for_updates(stage) && distances[stage->id] > 0)
            positions[stage->id] = stages.count - distances[stage->id];
    return positions;
}

static void sort_stages(Program *program) {
    Compiler *c = program->compiler;
    StageList stages = sort_topologically(program), *by_position = NEW_ARRAY(c, StageList, stages.count);
    const int *positions = choose_positions(c, stages);
    FOR_EACH (stage, stages)
        APPEND(c, by_position[positions[stage->id]], stage);
    program->stages.count = 0;
    for (int position = 0; position < stages.count; position++) {
        FOR_EACH (stage, by_position[position]) {
            stage->id = program->stages.count;
            APPEND(c, program->stages, stage);
        }
    }
}

// Keeps only the dependence of each scatter on the stage that initializes its output.
static void clear_dependences(Program *program) {
    FOR_EACH (tensor, program->tensors)
        tensor->readers.count = 0;
    FOR_EACH (stage, program->stages)
        stage->dependences.count = stage->kind == STAGE_SCATTER && !stage->base;
}

static bool has_in_place_writes(const Program *program) {
    FOR_EACH (stage, program->stages)
        if (stage->base)
            return true;
    return false;
}

static void number_topologically(Program *program) {
    program->stages = sort_topologically(program);
    for (int id = 0; id < program->stages.count; id++)
        program->stages.items[id]->id = id;
}

// Builds all dependences but those of the stages that write a whole parameter. They are incomplete if it adds stages.
static DependenceBuilder build_dependences(Program *program) {
    clear_dependences(program);
    DependenceBuilder builder = {.program = program, .compiler = program->compiler};
    FOR_EACH (pending, program->host_ops) {
        if (pending.op.kind == HOST_READ_SIZE)
            MAP_PUT(program->compiler, &builder.size_writers, pending.op.symbol, pending.tensor->writer);
        if (pending.op.kind == HOST_CHECK)
            APPEND(program->compiler, builder.checks, pending.tensor->writer);
    }
    FOR_EACH (stage, program->stages)
        depend_on_inputs(&builder, stage);
    for (int i = 0; i < program->host_ops.count; i++)
        if (program->host_ops.items[i].op.kind == HOST_CHECK)
            order_message(&builder, i);
    order_prints(&builder);
    order_loops_after_checks(&builder);
    order_loop_undo_logs(&builder);
    int stage_count = program->stages.count;
    if (has_in_place_writes(program)) {
        order_size_checks(&builder, true); // so that no write moves a reader ahead of the check that guards it
        number_topologically(program);
        order_in_place_writes(&builder);
    }
    order_size_checks(&builder, false);
    if (program->graph->is_loop_body)
        builder.checks.count = 0;
    if (program->stages.count == stage_count)
        protect_parameters(&builder);
    return builder;
}

void order_stages(Program *program) {
    DependenceBuilder builder;
    int stage_count;
    do {
        stage_count = program->stages.count;
        builder = build_dependences(program);
    } while (program->stages.count > stage_count);
    order_updates(&builder);
    mark_message_inputs(program);
    sort_stages(program);
}
