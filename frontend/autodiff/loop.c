// Recording run-time loops on the tape.
#include "frontend/autodiff/loop.h"

bool tape_loop_contains(const TapeLoop *outer, const TapeLoop *inner) {
    return region_contains(outer ? outer->region : NULL, inner ? inner->region : NULL);
}

TapeLoop *tape_begin_loop(Tape *tape, Region *region) {
    TapeLoop loop = {region, tape->loop, .first_order = tape->step_count};
    return tape->loop = CLONE(tape->graph->compiler, loop);
}

void tape_enter_loop(Tape *tape, TapeLoop *loop) {
    graph_enter_region(loop->region);
    tape->loop = loop;
}

void tape_leave_loop(Tape *tape, TapeLoop *loop) {
    graph_leave_region(loop->region);
    tape->loop = loop->parent;
}

// Adds an entry to `loop`, which need not be the current one, in any gradient mode.
static TapeEntry *add_entry_to(Tape *tape, TapeLoop *loop, TapeEntry model, const Traced *operands, int count) {
    TapeLoop *current = tape->loop;
    tape->loop = loop;
    TapeEntry *entry = tape_add_entry(tape, model, operands, count);
    tape->loop = current;
    return entry;
}

Traced traced_carried(Tape *tape, TapeLoop *loop, DType dtype, const Shape *shape, bool has_history) {
    Node *node = graph_carried(loop->region, dtype, shape);
    TapeEntry model = {.kind = TAPE_CARRIED, .result = node};
    return (Traced){node, has_history && dtype_is_float(dtype) ? add_entry_to(tape, loop, model, NULL, 0) : NULL};
}

static bool is_differentiable(const TapeLoop *loop, TracedVariable variable) {
    const TapeEntry *entry = variable.carried.grad_fn;
    return entry && entry->kind == TAPE_CARRIED && entry->loop == loop;
}

int tape_add_variable(Tape *tape, TapeLoop *loop, TracedVariable variable) {
    if (!is_differentiable(loop, variable))
        variable.carried.grad_fn = variable.initial.grad_fn = variable.next.grad_fn = NULL;
    APPEND(tape->graph->compiler, loop->variables, variable);
    return loop->variables.count - 1;
}

void tape_close_loop(Tape *tape, TapeLoop *loop, Node *condition, Node *has_run) {
    Compiler *c = tape->graph->compiler;
    LoopVariableList variables = {0};
    LIST(Traced) operands = {0};
    tape_enter_loop(tape, loop);
    for (int i = 0; i < loop->variables.count; i++) {
        TracedVariable *variable = &loop->variables.items[i];
        variable->next = tape_import(tape, variable->next);
        APPEND(c, variables, (LoopVariable){variable->carried.node, variable->initial.node, variable->next.node});
        APPEND(c, operands, variable->initial);
    }
    tape_leave_loop(tape, loop);
    FOR_EACH (capture, loop->captures)
        APPEND(c, operands, capture);
    TapeEntry model = {
        .kind = TAPE_LOOP, .result = graph_close_region(loop->region, condition, variables), .body = loop};
    loop->entry = tape_add_entry(tape, model, operands.items, operands.count);
    loop->has_run = has_run;
}

static Traced add_result(Tape *tape, TapeLoop *loop, LoopResult result, Node *node) {
    TapeEntry model = {.kind = TAPE_RESULT, .result = node, .position = loop->results.count};
    result.entry = add_entry_to(tape, loop->parent, model, &(Traced){loop->region->node, loop->entry}, 1);
    APPEND(tape->graph->compiler, loop->results, result);
    return (Traced){node, result.entry};
}

Traced traced_final(Tape *tape, TapeLoop *loop, int variable) {
    TracedVariable traced = loop->variables.items[variable];
    Node *node = graph_final(loop->region->node, traced.carried.node);
    return traced.carried.grad_fn ? add_result(tape, loop, (LoopResult){variable, .value = traced.next}, node)
                                  : untraced(node);
}

Traced traced_stack(Tape *tape, TapeLoop *loop, Traced value) {
    Node *node = graph_stack(loop->region->node, value.node);
    FOR_EACH (result, loop->results)
        if (result.variable < 0 && result.value.grad_fn == value.grad_fn && result.value.node == value.node)
            return (Traced){node, result.entry};
    return value.grad_fn ? add_result(tape, loop, (LoopResult){-1, .value = value}, node) : untraced(node);
}

Traced traced_stack_row(Tape *tape, Traced stack, const Region *region, const Shape *shape) {
    Compiler *c = tape->graph->compiler;
    View view = view_select(&stack.node->shape, 0, region->index);
    Traced row = traced_view(tape, stack, CLONE(c, view));
    for (int axis = 0; axis < shape->rank; axis++) {
        if (row.node->shape.sizes[axis] == shape->sizes[axis])
            continue;
        view = view_slice(&row.node->shape, axis, size_constant(tape->graph->sizes, 0), 1, shape->sizes[axis]);
        row = traced_view(tape, row, CLONE(c, view));
    }
    return row;
}

static void add_capture(Tape *tape, Traced value) {
    TapeLoop *loop = tape->loop;
    if (MAP_GET(&loop->capture_set, value.grad_fn->order))
        return;
    MAP_PUT(tape->graph->compiler, &loop->capture_set, value.grad_fn->order, loop);
    APPEND(tape->graph->compiler, loop->captures, (Traced){value.grad_fn->result, value.grad_fn});
}

// The entry, in the open loop of the same family, for the current iteration's `value`.
static TapeEntry *import_entry(Tape *tape, Traced value) {
    TapeLoop *closed = value.grad_fn->loop, *current = tape->loop, *open = current;
    Graph *graph = tape->graph;
    const Region *region = graph_find_open_region(graph, closed->region->family);
    while (open->region != region)
        open = open->parent;
    bool was_recording = tape->is_recording;
    tape->is_recording = true;
    tape->loop = open;
    graph->region = open->region;
    // The node only gives the stack its type, so it may be any of the entry's own loop or of one around that.
    Traced stack = traced_stack(tape, closed, (Traced){value.grad_fn->result, value.grad_fn});
    TapeEntry *entry = traced_stack_row(tape, stack, region, &value.node->shape).grad_fn;
    graph->region = current->region;
    tape->loop = current;
    tape->is_recording = was_recording;
    return entry;
}

Traced tape_import(Tape *tape, Traced value) {
    if (value.grad_fn && !tape_loop_contains(value.grad_fn->loop, tape->loop)) {
        TapeEntry *imported = tape->import_hook ? tape->import_hook(tape->import_context, value.grad_fn) : NULL;
        value.grad_fn = imported ? imported : import_entry(tape, value);
    }
    if (value.grad_fn && value.grad_fn->loop != tape->loop)
        add_capture(tape, value);
    return value;
}
