// Building nodes and recording their history.
#include "frontend/autodiff/loop.h"

#include "frontend/trace/promote.h"

TapeEntry *tape_add_entry(Tape *tape, TapeEntry entry, const Traced *operands, int count) {
    Compiler *c = tape->graph->compiler;
    entry.span = origin_user_span(c->origin);
    entry.checked_operation = tape->checked_operation;
    entry.operand_count = count;
    entry.operands = count ? duplicate(c, operands, count, sizeof *operands) : NULL;
    for (int i = 0; i < count; i++)
        entry.operands[i] = tape_import(tape, entry.operands[i]);
    entry.order = tape->step_count++;
    entry.loop = tape->loop;
    return CLONE(c, entry);
}

static bool must_record(const Tape *tape, const Traced *operands, int count) {
    for (int i = 0; i < count; i++)
        if (operands[i].grad_fn)
            return tape->is_recording;
    return false;
}

static Traced record(Tape *tape, TapeEntry entry, const Traced *operands, int count) {
    if (!dtype_is_float(entry.result->dtype) || !must_record(tape, operands, count))
        return untraced(entry.result);
    return (Traced){entry.result, tape_add_entry(tape, entry, operands, count)};
}

Traced traced_leaf(Tape *tape, Node *node) {
    return (Traced){node, tape_add_entry(tape, (TapeEntry){.kind = TAPE_LEAF, .result = node}, NULL, 0)};
}

Traced traced_pointwise(Tape *tape, Op op, DType result_type, const Traced *operands) {
    Node *nodes[3] = {0};
    int count = op_info[op].operand_count;
    for (int i = 0; i < count; i++)
        nodes[i] = operands[i].node;
    TapeEntry entry = {.kind = TAPE_POINTWISE, .result = graph_pointwise(op, result_type, nodes), .op = op};
    return record(tape, entry, operands, count);
}

Traced traced_binary(Tape *tape, Op op, Traced a, Traced b) {
    return traced_pointwise(tape, op, op_is_comparison(op) ? DTYPE_BOOL : a.node->dtype, (Traced[3]){a, b});
}

Traced traced_cast(Tape *tape, Traced a, DType dtype) {
    if (a.node->dtype == dtype)
        return a;
    TapeEntry entry = {.kind = TAPE_POINTWISE, .result = graph_cast(a.node, dtype), .op = OP_CAST};
    return record(tape, entry, &a, 1);
}

Traced traced_copy(Tape *tape, Traced a) {
    return record(tape, (TapeEntry){.kind = TAPE_POINTWISE, .result = a.node, .op = OP_CAST}, &a, 1);
}

Traced traced_select(Tape *tape, Node *condition, Traced a, Traced b) {
    return traced_pointwise(tape, OP_SELECT, a.node->dtype, (Traced[]){untraced(condition), a, b});
}

Traced traced_view(Tape *tape, Traced source, const View *view) {
    TapeEntry entry = {.kind = TAPE_VIEW, .result = graph_view(source.node, &view->forward), .view = view};
    return record(tape, entry, &source, 1);
}

Traced traced_broadcast(Tape *tape, Traced source, const Shape *shape) {
    if (shape_equals(&source.node->shape, shape))
        return source;
    View view = view_broadcast(tape->graph->sizes, &source.node->shape, shape);
    return traced_view(tape, source, must_record(tape, &source, 1) ? CLONE(tape->graph->compiler, view) : &view);
}

Traced traced_view_adjoint(Tape *tape, Traced values, const View *view) {
    Node *node = NULL;
    if (view_is_injective(view)) {
        Node *zeros = graph_splat(tape->graph, values.node->dtype, &view->backward.domain, (Scalar){0});
        node = graph_update(zeros, values.node, view, false);
    } else {
        node = graph_view(values.node, &view->backward);
    }
    if (view->repeat_axis_count) {
        Axes repeats = (AXIS(view->repeat_axis_count) - 1) << (node->shape.rank - view->repeat_axis_count);
        node = graph_cast(graph_reduce(OP_ADD, graph_cast(node, dtype_widened(node->dtype)), repeats), node->dtype);
    }
    return record(tape, (TapeEntry){.kind = TAPE_VIEW_ADJOINT, .result = node, .view = view}, &values, 1);
}

Traced traced_update(Tape *tape, Traced base, Traced values, const View *region) {
    Node *node = graph_update(base.node, values.node, region, false);
    return record(tape, (TapeEntry){.kind = TAPE_UPDATE, .result = node, .view = region}, (Traced[]){base, values}, 2);
}

Traced traced_add_gradients(Tape *tape, Traced a, Traced b) {
    TapeEntry entry = {.kind = TAPE_POINTWISE, .result = graph_add_sparse(a.node, b.node), .op = OP_ADD};
    return record(tape, entry, (Traced[]){a, b}, 2);
}

static int add_indices(Traced *operands, int count, Node *const *indices) {
    for (int axis = 0; axis < operands[0].node->shape.rank; axis++)
        operands[count++] = untraced(indices[axis]);
    return count;
}

Traced traced_gather(Tape *tape, Traced source, const Shape *shape, Node *const *indices) {
    Traced operands[1 + MAX_RANK] = {source};
    TapeEntry entry = {.kind = TAPE_GATHER, .result = graph_gather(source.node, shape, indices)};
    return record(tape, entry, operands, add_indices(operands, 1, indices));
}

Traced traced_scatter(Tape *tape, Traced base, Traced values, Node *const *indices, bool accumulates) {
    DType dtype = base.node->dtype, working = accumulates ? dtype_widened(dtype) : dtype;
    Traced operands[2 + MAX_RANK] = {traced_cast(tape, base, working), traced_cast(tape, values, working)};
    Node *node = graph_scatter(operands[0].node, operands[1].node, indices, accumulates);
    TapeEntry entry = {.kind = TAPE_SCATTER, .result = node, .accumulates = accumulates};
    return traced_cast(tape, record(tape, entry, operands, add_indices(operands, 2, indices)), dtype);
}

Traced traced_reduce(Tape *tape, Op op, Traced source, Axes axes) {
    if (!axes)
        return traced_copy(tape, source);
    TapeEntry entry = {.kind = TAPE_REDUCE, .result = graph_reduce(op, source.node, axes), .op = op, .axes = axes};
    return record(tape, entry, &source, 1);
}

Traced traced_scan(Tape *tape, Op op, Traced source, int axis) {
    TapeEntry entry = {.kind = TAPE_SCAN, .result = graph_scan(op, source.node, axis), .op = op, .axes = AXIS(axis)};
    return record(tape, entry, &source, 1);
}

TapeEntry *tape_call(Tape *tape, const Traced *operands, int operand_count, int result_count, GradientRule *rule,
                     void *context) {
    if (!must_record(tape, operands, operand_count))
        return NULL;
    TapeEntry entry = {.kind = TAPE_CALL, .rule = rule, .context = context, .result_count = result_count};
    return tape_add_entry(tape, entry, operands, operand_count);
}

Traced traced_result(Tape *tape, TapeEntry *call, int position, Node *node) {
    return record(tape, (TapeEntry){.kind = TAPE_RESULT, .result = node, .position = position}, &(Traced){node, call},
                  1);
}

void tape_note_overwrite(Tape *tape, const Node *old) {
    Compiler *c = tape->graph->compiler;
    MAP_PUT(c, &tape->overwritten, old->id, CLONE(c, tape->step_count));
}

static bool is_overwritten_after(const Tape *tape, const Node *node, int order) {
    if (!node)
        return false;
    const int *overwritten_at = MAP_GET(&tape->overwritten, node->id);
    return (overwritten_at && *overwritten_at > order) ||
           (node->kind == NODE_VIEW && is_overwritten_after(tape, node->operands[0], order));
}

// Whether the step's gradient doesn't depend on the values of its operands or its result.
static bool is_linear(const TapeEntry *entry) {
    if (entry->kind == TAPE_POINTWISE)
        return entry->op == OP_ADD || entry->op == OP_SUB || entry->op == OP_NEG || entry->op == OP_CAST;
    return entry->kind == TAPE_VIEW || entry->kind == TAPE_VIEW_ADJOINT || entry->kind == TAPE_UPDATE ||
           (entry->kind == TAPE_REDUCE && entry->op == OP_ADD);
}

bool tape_is_stale(const Tape *tape, const TapeEntry *entry) {
    if (is_linear(entry) || entry->kind == TAPE_LOOP || !tape->overwritten.count)
        return false;
    for (int i = 0; i < entry->operand_count; i++)
        if (is_overwritten_after(tape, entry->operands[i].node, entry->order))
            return true;
    bool uses_result = entry->kind != TAPE_POINTWISE || (entry->op != OP_MUL && entry->op != OP_SELECT);
    return uses_result && is_overwritten_after(tape, entry->result, entry->order);
}
