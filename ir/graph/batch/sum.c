// Sums over the batch axis, moved through linear nodes until they merge with a reduction or a scatter.
#include "ir/graph/batch/internal.h"

enum { MAX_SUM_DEPTH = 1024 }; // bounds the recursion

static Node *build_sum(Batcher *batcher, Node *node, int depth);

// For a node that is linear in its operands from `first_operand` on.
static Node *sum_operands(Batcher *batcher, const Node *node, int first_operand, int depth) {
    Node *operands[3];
    for (int i = 0; i < node->operand_count; i++)
        operands[i] = i < first_operand ? node->operands[i] : build_sum(batcher, node->operands[i], depth + 1);
    return graph_rebuild(node, operands);
}

static Node *sum_pointwise(Batcher *batcher, const Node *node, int depth) {
    bool is_select = node->op == OP_SELECT && !batcher_is_varying(batcher, node->operands[0]);
    bool is_narrowing = node->op == OP_CAST && node->operands[0]->dtype == dtype_widened(node->dtype);
    if (!is_select && !is_narrowing && node->op != OP_ADD && node->op != OP_SUB && node->op != OP_NEG)
        return NULL;
    return sum_operands(batcher, node, is_select, depth);
}

// For a scatter that accumulates, or that writes distinct elements of zeros.
static Node *sum_scatter(Batcher *batcher, const Node *node, int depth) {
    Node *indices[MAX_RANK];
    batch_indices(batcher, node, indices);
    Node *base = build_sum(batcher, node->operands[0], depth + 1);
    return graph_scatter(base, batch_node(batcher, node->operands[1]), indices, true);
}

// Whether the update equals its base plus its values, up to the signs of zeros, in a dtype that has an addition.
static bool is_additive(const Node *update) {
    bool has_addition = dtype_is_float(update->dtype) && dtype_widened(update->dtype) == update->dtype;
    return update->accumulates || (has_addition && is_zero_splat(update->operands[0]));
}

static bool has_dependent_symbol(const Batcher *batcher, const Node *node) {
    SizeList symbols = collect_node_symbols(node);
    FOR_EACH (symbol, symbols)
        if (get_symbol_dependence(batcher, symbol, node->region))
            return true;
    return false;
}

// Moves the sum to the operands of a linear node, or merges it with the node's own sum. Returns NULL for other nodes.
static Node *sum_linear_node(Batcher *batcher, const Node *node, int depth) {
    if (node->kind == NODE_POINTWISE)
        return sum_pointwise(batcher, node, depth);
    if (node->kind == NODE_VIEW || node->kind == NODE_UPDATE) {
        if (!has_dependent_symbol(batcher, node))
            return sum_operands(batcher, node, 0, depth);
        if (node->kind == NODE_UPDATE && is_additive(node))
            return sum_scatter(batcher, materialize_indices(batcher, node), depth);
    }
    if (node->kind == NODE_REDUCE && node->op == OP_ADD)
        return graph_reduce(OP_ADD, batch_node(batcher, node->operands[0]), node->axes << 1 | AXIS(0));
    if (node->kind == NODE_SCATTER && node->accumulates)
        return sum_scatter(batcher, node, depth);
    return NULL;
}

static Node *reduce_batch_axis(Batcher *batcher, Node *node) {
    Node *terms = graph_cast(batch_node(batcher, node), dtype_widened(node->dtype));
    return graph_cast(graph_reduce(OP_ADD, terms, AXIS(0)), node->dtype);
}

static Node *build_sum(Batcher *batcher, Node *node, int depth) {
    if (!batcher_is_varying(batcher, node))
        return is_zero_splat(node) ? node : reduce_batch_axis(batcher, node);
    NodeState *state = find_node_state(batcher, node);
    if (!state->sum && !state->is_bound && depth < MAX_SUM_DEPTH &&
        is_enabled(batcher->graph->compiler, "merge-batch-sums"))
        state->sum = sum_linear_node(batcher, node, depth);
    if (!state->sum)
        state->sum = reduce_batch_axis(batcher, node);
    return state->sum;
}

Node *batch_sum(Batcher *batcher, Node *node) {
    return build_sum(batcher, node, 0);
}
