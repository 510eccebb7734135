// The tests and the messages of --check-finite.
#include "frontend/autodiff/finite.h"

#include <math.h>
#include <string.h>

static Node *reduce_all(Node *condition) {
    return graph_reduce(OP_MIN, condition, AXIS(condition->shape.rank) - 1);
}

static Node *compare_with_infinity(Op op, Node *node) {
    Node *widened = graph_cast(node, dtype_widened(node->dtype));
    Node *infinity = graph_splat(node->graph, widened->dtype, &node->shape, (Scalar){.f = INFINITY});
    return reduce_all(graph_binary(op, graph_unary(OP_ABS, widened), infinity));
}

Node *build_has_no_nan(Node *node) {
    return compare_with_infinity(OP_LE, node);
}

Node *build_is_finite(Node *node) {
    return compare_with_infinity(OP_LT, node);
}

void add_finite_check(Node *condition, const char *text) {
    Message message = {0};
    message_add_text(condition->graph->compiler, &message, text, strlen(text));
    graph_check(condition, message);
}
