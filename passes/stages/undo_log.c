// Keeps a failed call from changing a parameter that is written in place. A write waits for the checks if it can. If a
// check needs its result, it first saves the elements that it overwrites, and a failed check stores them back.
#include "passes/stages/dependences.h"

#include "passes/loops/loops.h"

#include <string.h>

// Every check has code to undo every write. These bound the writes times the checks, and the arguments of a kernel that
// tests a check. Beyond them a parameter is copied instead.
enum { MAX_HOST_UNDO_STEPS = 1 << 14, MAX_KERNEL_UNDO_STEPS = 1 << 10, MAX_KERNEL_UNDO_WRITES = 192 };

// Returns, by stage id, whether a check depends on the stage.
static bool *find_check_inputs(DependenceBuilder *builder) {
    bool *is_needed = NEW_ARRAY(builder->compiler, bool, builder->program->stages.count);
    StageList worklist = {0};
    FOR_EACH (check_stage, builder->checks)
        APPEND(builder->compiler, worklist, check_stage);
    while (worklist.count > 0) {
        const Stage *stage = worklist.items[--worklist.count];
        FOR_EACH (dependence, stage->dependences) {
            if (!is_needed[dependence.source->id])
                APPEND(builder->compiler, worklist, dependence.source);
            is_needed[dependence.source->id] = true;
        }
    }
    return is_needed;
}

static const Expr *save_expr(DependenceBuilder *builder, const Stage *write, const Expr *expr, Axes axes) {
    const Expr *saved = hoist_expr(builder, write, expr, axes);
    saved->tensor->escapes = true;
    return saved;
}

// A scatter's positions are saved too, since their sources may be overwritten. Duplicates restore the same value.
static void save_positions(DependenceBuilder *builder, const Stage *write, Stage *undo) {
    ExprPool *exprs = builder->program->exprs;
    const Expr *positions[MAX_RANK];
    for (int d = 0; d < write->output->shape.rank; d++) {
        const Atom *atom = size_as_atom(write->store[d]);
        const Expr *source = atom ? expr_get_symbol_source(exprs, atom) : NULL;
        positions[d] = source ? save_expr(builder, write, source, source->axes) : expr_index(exprs, write->store[d]);
    }
    scatter_set_positions(undo, positions);
}

static MessageProgram *create_undo_program(Program *program, Stage *undo) {
    stage_analyze(program, undo);
    MessageProgram *undo_program = NEW(program->compiler, MessageProgram);
    APPEND(program->compiler, undo_program->stages, undo);
    return undo_program;
}

// Returns a stage that undoes `write`, which may be a model that is not in the program.
static MessageProgram *create_undo_log(DependenceBuilder *builder, const Stage *write) {
    Program *program = builder->program;
    Tensor *base = write->base;
    bool is_scatter = write->kind == STAGE_SCATTER;
    Axes axes = is_scatter ? access_get_axes(base, write->store) : ~(Axes)0;
    const Expr *is_nonempty = NULL; // clamping can't make an index of an empty axis valid
    for (int d = 0; is_scatter && d < base->shape.rank; d++)
        is_nonempty = expr_and(is_nonempty, expr_condition(program->exprs, size_plus(base->shape.sizes[d], -1)));

    Stage *undo = NEW(builder->compiler, Stage);
    *undo = (Stage){.kind = write->kind, .span = write->span, .op = OP_COUNT, .base = write->output};
    undo->domain = narrow_domain(program, &write->domain, axes);
    undo->output = tensor_clone(program, write->output);
    undo->output->writer = undo;
    undo->output->readers = (StageList){0};
    if (is_scatter)
        save_positions(builder, write, undo);
    else
        memcpy((void *)undo->store, (const void *)write->store, sizeof undo->store);
    // This reads the saved positions, so the write depends on those too.
    undo->body = save_expr(builder, write, expr_load(program->exprs, base, undo->store, is_nonempty), axes);
    return create_undo_program(program, undo);
}

// Scatters the logged values in reverse, so that each element gets its oldest.
static MessageProgram *create_logged_loop_undo(Program *program, const Stage *buffer, const LoopCall *call,
                                               LoopUndoLog log) {
    Tensor *offsets = call->arguments.items[log.offsets];
    IndexMap reversed = map_identity(&offsets->shape);
    reversed.index[0] = size_sub(size_plus(offsets->shape.sizes[0], -1), reversed.index[0]);
    Stage *undo = NEW(program->compiler, Stage);
    *undo = (Stage){.kind = STAGE_SCATTER, .span = buffer->span, .domain = offsets->shape, .op = OP_COUNT};
    undo->body = expr_load(program->exprs, call->arguments.items[log.values], reversed.index, NULL);
    undo->base = buffer->output;
    undo->output = tensor_clone(program, buffer->output);
    undo->output->writer = undo;
    undo->output->readers = (StageList){0};
    tensor_set_shape(undo->output, &(Shape){1, {shape_count_elements(program->graph->sizes, &undo->base->shape)}});
    scatter_set_positions(undo, (const Expr *[]){expr_load(program->exprs, offsets, reversed.index, NULL)});
    return create_undo_program(program, undo);
}

// Unless the loop keeps a log, this saves a region of the buffer that has all the elements that it may write.
static MessageProgram *create_loop_undo_log(DependenceBuilder *builder, const Stage *buffer) {
    const LoopCall *call = buffer->output->readers.items[0]->call;
    int parameter = 0;
    while (call->arguments.items[parameter] != buffer->output)
        parameter++;
    FOR_EACH (log, call->loop->undo_logs)
        if (log.variable == parameter)
            return create_logged_loop_undo(builder->program, buffer, call, log);
    IndexMap region = find_written_region(call->loop, parameter);
    Stage model = {.kind = STAGE_MAP, .span = buffer->span, .domain = region.domain};
    model.base = buffer->base;
    model.output = buffer->output;
    memcpy((void *)model.store, (const void *)region.index, sizeof model.store);
    return create_undo_log(builder, &model);
}

static void add_undo_log(DependenceBuilder *builder, Stage *write) {
    if (write->kind != STAGE_LOOP)
        write->undo = create_undo_log(builder, write);
    else if (!write->loads.count) // an output, which loads the call's status, is undone with its buffer
        write->undo = create_loop_undo_log(builder, write);
}

// Makes the writes to a parameter, which start with `first`, apply to a copy of it.
static void write_to_copy(DependenceBuilder *builder, Stage *first) {
    Tensor *parameter = first->base, *copy = add_tensor_copy(builder, parameter, first->span)->output;
    copy->memory = parameter->memory;
    copy->storage = first->base = copy;
    copy->is_overwritten = true;
    FOR_EACH (stage, builder->program->stages) {
        if (stage->output->storage == parameter) {
            stage->output->storage = copy;
            stage->undo = NULL;
        }
    }
    parameter->storage = NULL;
    parameter->is_overwritten = false;
}

static bool exceeds_undo_limit(const DependenceBuilder *builder, int write_count) {
    int64_t step_count = (int64_t)write_count * builder->checks.count;
    return builder->program->backend->checks_in_kernels
               ? step_count > MAX_KERNEL_UNDO_STEPS || write_count > MAX_KERNEL_UNDO_WRITES
               : step_count > MAX_HOST_UNDO_STEPS;
}

void protect_parameters(DependenceBuilder *builder) {
    const bool *is_check_input = find_check_inputs(builder);
    StageList logged = {0};
    FOR_EACH (stage, builder->program->stages) {
        if (!stage->base || !tensor_is_in_input(stage->base))
            continue;
        const Stage *previous = stage->base->writer;
        if (is_check_input[stage->id])
            APPEND(builder->compiler, logged, stage);
        else if (!previous || is_check_input[previous->id])
            FOR_EACH (check_stage, builder->checks)
                add_dependence(builder, stage, DEPENDS_ON_HOST, check_stage, NULL);
    }
    bool uses_copies = exceeds_undo_limit(builder, logged.count) || !is_enabled(builder->compiler, "undo-log");
    FOR_EACH (check_stage, builder->checks) // the host tests a requirement, and then only a kernel can undo a write
        uses_copies |= check_stage->call && builder->program->backend->checks_in_kernels &&
                       loop_has_requirements(check_stage->call->loop->body);
    FOR_EACH (write, logged) {
        if (uses_copies && !write->base->writer)
            write_to_copy(builder, write);
        else if (!uses_copies && !write->undo)
            add_undo_log(builder, write);
    }
}

static Stage *find_parameter_writer(const Program *program, int parameter) {
    FOR_EACH (stage, program->stages)
        if (stage->output->memory.kind == MEMORY_PARAMETER && stage->output->memory.index == parameter)
            return stage;
    return NULL;
}

// A check may fail between any two stages. So a value is logged before its offset, and both before the write.
void order_loop_undo_logs(DependenceBuilder *builder) {
    const Program *program = builder->program;
    for (int i = 0; program->call && i < program->call->loop->undo_logs.count; i++) {
        LoopUndoLog log = program->call->loop->undo_logs.items[i];
        Stage *offsets = find_parameter_writer(program, log.offsets),
              *values = find_parameter_writer(program, log.values);
        Stage *write = find_parameter_writer(program, log.variable);
        if (offsets && values && write) { // an empty write has no stages
            add_dependence(builder, offsets, DEPENDS_ON_HOST, values, NULL);
            add_dependence(builder, write, DEPENDS_ON_HOST, offsets, NULL);
        }
    }
}
