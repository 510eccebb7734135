// FMA contraction. It runs once, before any node is duplicated, so that a value that is computed in two kernels rounds
// identically in both.
//
// Scalars are not contracted: Python's floats are scalars, and `int(10 - 0.9 * 10)` must be 1. Nor is a difference of
// two products, so that it is 0 where they are equal.
#include "passes/passes.h"

static Node *contract_node(const Node *old, Node *const *operands, void *uses) {
    if (old->kind != NODE_POINTWISE || (old->op != OP_ADD && old->op != OP_SUB) || !dtype_is_float(old->dtype) ||
        old->shape.rank == 0 || (old->op == OP_SUB && node_is_multiply(operands[0]) && node_is_multiply(operands[1])))
        return graph_rebuild(old, operands);
    for (int i = 1; i >= 0; i--) {
        if (!node_is_multiply(operands[i]) || ((const int *)uses)[old->operands[i]->id] != 1)
            continue;
        Node *inputs[] = {operands[i]->operands[0], operands[i]->operands[1], operands[1 - i]};
        int negated = i == 1 ? 0 : 2;
        if (old->op == OP_SUB)
            inputs[negated] = graph_unary(OP_NEG, inputs[negated]);
        return graph_pointwise(OP_FMA, old->dtype, inputs);
    }
    return graph_rebuild(old, operands);
}

void contract_multiply_adds(Graph *graph) {
    graph_rewrite(graph, contract_node, graph_count_primary_uses(graph));
}
