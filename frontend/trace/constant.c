// Tensors that top-level statements made, as constants in the graphs of other functions.
#include "frontend/trace/tensor.h"

#include "ir/interpret.h"

enum { MAX_CONSTANT_ELEMENTS = 1 << 24 };

bool is_computable(Evaluator *e, const Node *node) {
    const Graph *script = node->graph;
    if (script->checks.count || script->computed_sizes.count)
        return false;
    bool *is_needed = NEW_ARRAY(e->compiler, bool, node->id + 1);
    is_needed[node->id] = true;
    count_steps(e, node->id);
    double elements = 0;
    for (int id = node->id; id >= 0; id--) {
        const Node *step = script->nodes.items[id];
        if (!is_needed[id])
            continue;
        elements += size_estimate(shape_count_elements(script->sizes, &step->shape));
        if (step->kind == NODE_RANDOM_STATE || node_is_control_flow(step) || elements > MAX_CONSTANT_ELEMENTS)
            return false;
        for (int operand = 0; operand < step->operand_count; operand++)
            is_needed[step->operands[operand]->id] = true;
    }
    count_steps(e, (int64_t)elements);
    return true;
}

const Constant *compute_constant(Evaluator *e, Traced value) {
    Node *node = value.node;
    if (value.grad_fn || !is_computable(e, node))
        refuse_foreign(e);
    Constant constant = {.dtype = node->dtype, .shape = node->shape};
    if (node->kind == NODE_SPLAT)
        constant.splat = node->splat;
    else
        constant.bytes = interpret_constants(node->graph, (NodeList){&node, 1, 1})[0];
    return CLONE(e->compiler, constant);
}

Shape copy_constant_shape(const Graph *graph, const Shape *shape) {
    Shape copy = {0};
    for (int axis = 0; axis < shape->rank; axis++)
        shape_append(&copy, size_constant(graph->sizes, shape->sizes[axis]->constant));
    return copy;
}

Node *constant_node(Evaluator *e, const Constant *constant) {
    Shape shape = copy_constant_shape(e->graph, &constant->shape);
    return constant->bytes ? graph_literal(e->graph, constant->dtype, &shape, constant->bytes)
                           : graph_splat(e->graph, constant->dtype, &shape, constant->splat);
}
