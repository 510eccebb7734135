// The gradient of each primitive. At kinks and ties they choose as PyTorch does.
#include "frontend/autodiff/derivatives.h"

#include <math.h>

static Traced constant(Traced like, double value) {
    const Node *node = like.node;
    return untraced(graph_splat(node->graph, node->dtype, &node->shape, scalar_from_float(node->dtype, value)));
}

static Traced unary(Tape *t, Op op, Traced a) {
    return traced_pointwise(t, op, a.node->dtype, (Traced[3]){a});
}

static Traced mul(Tape *t, Traced a, Traced b) {
    return traced_binary(t, OP_MUL, a, b);
}

static Traced divide(Tape *t, Traced a, Traced b) {
    return traced_binary(t, OP_DIV, a, b);
}

static Traced plus(Tape *t, Traced a, double b) {
    return traced_binary(t, OP_ADD, a, constant(a, b));
}

static Traced times(Tape *t, Traced a, double b) {
    return mul(t, a, constant(a, b));
}

static Node *compare(Op op, Traced a, Traced b) {
    return graph_binary(op, a.node, b.node);
}

static Traced zero_where(Tape *t, Node *condition, Traced a) {
    return traced_select(t, condition, constant(a, 0), a);
}

static Traced zero_unless(Tape *t, Node *condition, Traced a) {
    return traced_select(t, condition, a, constant(a, 0));
}

static Traced sign(Tape *t, Traced a) {
    Traced zero = constant(a, 0);
    return traced_select(t, compare(OP_LT, a, zero), constant(a, -1),
                         zero_unless(t, compare(OP_LT, zero, a), constant(a, 1)));
}

static Traced bell_curve(Tape *t, Traced a) {
    return unary(t, OP_EXP, unary(t, OP_NEG, mul(t, a, a)));
}

static Traced of_unary(Tape *t, Op op, Traced a, Traced result, Traced g) {
    switch (op) {
    case OP_DROPPABLE:
    case OP_MATERIALIZE: return g;
    case OP_NEG: return unary(t, OP_NEG, g);
    case OP_ABS: return mul(t, g, sign(t, a));
    case OP_CAST: return traced_cast(t, g, a.node->dtype);
    case OP_SQRT: return divide(t, g, times(t, result, 2));
    case OP_EXP:
    case OP_SOFTMAX_EXP: return mul(t, g, result);
    case OP_EXPP1: return mul(t, g, plus(t, result, -1));
    case OP_EXPM1: return mul(t, g, plus(t, result, 1));
    case OP_LOG: return divide(t, g, a);
    case OP_LOG1P: return divide(t, g, plus(t, a, 1));
    case OP_TANH: return mul(t, g, traced_binary(t, OP_SUB, constant(a, 1), mul(t, result, result)));
    case OP_ERF: return mul(t, g, times(t, bell_curve(t, a), M_2_SQRTPI));
    case OP_ERFC: return mul(t, g, times(t, bell_curve(t, a), -M_2_SQRTPI));
    case OP_NDTR: return mul(t, g, times(t, bell_curve(t, times(t, a, M_SQRT1_2)), M_2_SQRTPI * M_SQRT1_2 / 2));
    case OP_SIN: return mul(t, g, unary(t, OP_COS, a));
    case OP_COS: return mul(t, g, unary(t, OP_NEG, unary(t, OP_SIN, a)));
    case OP_ATAN: return divide(t, g, plus(t, mul(t, a, a), 1));
    default: return constant(a, 0); // the roundings
    }
}

static Traced of_power(Tape *t, Traced a, Traced b, Traced result, int operand, Traced g) {
    Traced zero = constant(a, 0);
    if (operand == 0) {
        Traced slope = mul(t, b, traced_binary(t, OP_POW, a, plus(t, b, -1)));
        return zero_where(t, compare(OP_EQ, b, zero), mul(t, g, slope));
    }
    Node *is_flat = graph_binary(OP_AND, compare(OP_EQ, a, zero), compare(OP_LE, zero, b));
    return mul(t, g, zero_where(t, is_flat, mul(t, result, unary(t, OP_LOG, a))));
}

// For the operand of a max or min that loses where `low < high`.
static Traced of_extreme(Tape *t, Traced low, Traced high, Traced g) {
    return zero_where(t, compare(OP_LT, low, high), traced_select(t, compare(OP_EQ, low, high), times(t, g, 0.5), g));
}

static Traced of_binary(Tape *t, Op op, const Traced *operands, Traced result, int operand, Traced g) {
    Traced a = operands[0], b = operands[1], own = operands[operand], other = operands[1 - operand];
    switch (op) {
    case OP_ADD: return g;
    case OP_SUB: return operand ? unary(t, OP_NEG, g) : g;
    case OP_MUL: return mul(t, g, other);
    case OP_DIV: return operand ? mul(t, unary(t, OP_NEG, g), divide(t, result, b)) : divide(t, g, b);
    case OP_REM: return operand ? mul(t, unary(t, OP_NEG, g), unary(t, OP_TRUNC, divide(t, a, b))) : g;
    case OP_POW: return of_power(t, a, b, result, operand, g);
    case OP_MAX: return of_extreme(t, own, other, g);
    case OP_MIN: return of_extreme(t, other, own, g);
    default: fail_bug(t->graph->compiler, "%s has no gradient", op_info[op].name);
    }
}

static Traced of_select(Tape *t, Node *condition, int operand, Traced g) {
    if (condition->kind == NODE_SPLAT)
        return condition->splat.i == (operand == 1) ? g : constant(g, 0);
    return operand == 1 ? zero_unless(t, condition, g) : zero_where(t, condition, g);
}

// Repeats the result of a reduction along the axes that it reduced.
static Traced spread(Tape *t, Traced reduced, const Shape *shape, Axes axes) {
    Shape kept = *shape;
    FOR_EACH_BIT (axis, axes)
        kept.sizes[axis] = size_constant(t->graph->sizes, 1);
    View view = view_reshape(t->graph->sizes, &reduced.node->shape, &kept);
    return traced_broadcast(t, traced_view(t, reduced, CLONE(t->graph->compiler, view)), shape);
}

static Traced of_reduction(Tape *t, const TapeEntry *entry, Traced g) {
    Traced source = entry->operands[0];
    const Shape *shape = &source.node->shape;
    if (entry->op == OP_ADD)
        return spread(t, g, shape, entry->axes);
    Node *wins = compare(OP_EQ, source, spread(t, untraced(entry->result), shape, entry->axes));
    Traced mask = untraced(graph_cast(wins, g.node->dtype));
    Traced share = divide(t, g, traced_reduce(t, OP_ADD, mask, entry->axes));
    return mul(t, spread(t, share, shape, entry->axes), mask);
}

static Traced of_running_sum(Tape *t, int axis, Traced g) {
    Size length = g.node->shape.sizes[axis];
    View reversal = view_slice(&g.node->shape, axis, size_plus(length, -1), -1, length);
    const View *flip = CLONE(t->graph->compiler, reversal);
    return traced_view(t, traced_scan(t, OP_ADD, traced_view(t, g, flip), axis), flip);
}

static Node *in_range(const Shape *bounds, const Shape *shape, Node *const *indices, Graph *graph) {
    Node *all = graph_splat(graph, DTYPE_BOOL, shape, (Scalar){.i = 1});
    Node *zero = graph_splat(graph, DTYPE_I64, shape, (Scalar){.i = 0});
    for (int axis = 0; axis < bounds->rank; axis++) {
        all = graph_binary(OP_AND, all, graph_binary(OP_LE, zero, indices[axis]));
        Node *bound = graph_index(graph, shape, bounds->sizes[axis]);
        all = graph_binary(OP_AND, all, graph_binary(OP_LT, indices[axis], bound));
    }
    return all;
}

// Whether each value of a scatter that doesn't accumulate is the last one written to its element.
static Node *find_last_writes(const Shape *bounds, const Shape *shape, Node *const *indices, Graph *graph) {
    Shape flat = {1, {shape_count_elements(graph->sizes, shape)}};
    Node *order = graph_index(graph, shape, view_reshape(graph->sizes, &flat, shape).forward.index[0]);
    Node *last_order = graph_scatter(graph_splat(graph, DTYPE_I64, bounds, (Scalar){0}), order, indices, false);
    return graph_binary(OP_EQ, order, graph_gather(last_order, shape, indices));
}

static Traced of_indexed(Tape *t, const TapeEntry *entry, int operand, Traced g) {
    const Shape *bounds = &entry->operands[0].node->shape;
    Node *indices[MAX_RANK] = {0};
    for (int axis = 0; axis < bounds->rank; axis++)
        indices[axis] = entry->operands[entry->operand_count - bounds->rank + axis].node;
    if (entry->kind == TAPE_GATHER)
        return traced_scatter(t, constant(entry->operands[0], 0), g, indices, true);
    Traced values = entry->operands[1];
    if (operand == 0)
        return entry->accumulates ? g : traced_scatter(t, g, constant(values, 0), indices, false);
    const Shape *shape = &values.node->shape;
    Node *is_written = in_range(bounds, shape, indices, t->graph);
    if (t->is_transposing && !entry->accumulates) // PyTorch's reverse mode also credits the overwritten duplicates
        is_written = graph_binary(OP_AND, is_written, find_last_writes(bounds, shape, indices, t->graph));
    return zero_unless(t, is_written, traced_gather(t, g, shape, indices));
}

Traced derivative(Tape *tape, TapeEntry *entry, int operand, Traced gradient) {
    const Traced *operands = entry->operands;
    Traced result = {entry->result, entry};
    switch (entry->kind) {
    case TAPE_POINTWISE:
        if (entry->op == OP_SELECT)
            return of_select(tape, operands[0].node, operand, gradient);
        if (entry->operand_count == 1)
            return of_unary(tape, entry->op, operands[0], result, gradient);
        return of_binary(tape, entry->op, operands, result, operand, gradient);
    case TAPE_VIEW: return traced_view_adjoint(tape, gradient, entry->view);
    case TAPE_VIEW_ADJOINT: return traced_view(tape, gradient, entry->view);
    case TAPE_UPDATE:
        return operand ? traced_view(tape, gradient, entry->view)
                       : traced_update(tape, gradient, constant(operands[1], 0), entry->view);
    case TAPE_GATHER:
    case TAPE_SCATTER: return of_indexed(tape, entry, operand, gradient);
    case TAPE_REDUCE: VERIFY(tape->graph->compiler, entry->op != OP_MUL); return of_reduction(tape, entry, gradient);
    case TAPE_SCAN:
        VERIFY(tape->graph->compiler, entry->op == OP_ADD);
        return of_running_sum(tape, __builtin_ctz(entry->axes), gradient);
    default: fail_bug(tape->graph->compiler, "step %d is no primitive", entry->kind);
    }
}
