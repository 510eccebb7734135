// The builders of the nodes that call an outlined loop.
#include "ir/outline.h"

#include "ir/graph/internal.h"

Node *graph_buffer(Graph *graph, DType dtype, const Shape *shape, Node *initial) {
    Node model = {.kind = NODE_BUFFER, .dtype = dtype, .shape = *shape, .variable = graph->variable_count++};
    model.operand_count = initial != NULL;
    model.operands = &initial;
    return intern_node(graph, model);
}

Node *graph_call(Graph *graph, const OutlinedLoop *loop, NodeList arguments) {
    Node model = {.kind = NODE_CALL, .dtype = DTYPE_BOOL, .callee = loop};
    model.operand_count = arguments.count;
    model.operands = arguments.items;
    return intern_node(graph, model);
}

Node *graph_output(Node *buffer, Node *call) {
    Node model = {.kind = NODE_OUTPUT, .dtype = buffer->dtype, .shape = buffer->shape, .operand_count = 2};
    model.operands = (Node *[]){buffer, call};
    return intern_node(buffer->graph, model);
}
