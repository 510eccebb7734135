#include "passes/graph/guard.h"

#include <float.h>

enum { MAX_EXPONENT_RANGE = 12 }; // a rounding error of 2^-20 of the largest value is then 2^-8 of a typical one
enum { ONE_BITS = 0x3F800000, INFINITY_BITS = 0x7F800000, MANTISSA_BITS = FLT_MANT_DIG - 1 };

// A print in a loop has a fixed position, and a check of a computed size precedes every use of that size.
bool graph_can_restart(const Graph *graph) {
    return !graph->prints.count || !(graph->effectful_loops.count || graph->computed_sizes.count);
}

// A float's bits approximate its logarithm. This compares the maximum of max(|value|, 1) with its geometric mean, which
// a few outliers barely change.
Node *test_dynamic_range(Node *values) {
    Graph *graph = values->graph;
    Axes all_axes = AXIS(values->shape.rank) - 1;
    Node *bits = graph_binary_int(OP_AND, graph_pointwise(OP_BITCAST, DTYPE_I32, &values), INT32_MAX);
    bits = graph_binary_int(OP_MAX, bits, ONE_BITS);
    Node *maximum = graph_reduce(OP_MAX, bits, all_axes);
    Node *sum = graph_reduce(OP_ADD, graph_cast(bits, DTYPE_F32), all_axes);
    Node *count = graph_index(graph, &sum->shape, shape_count_elements(graph->sizes, &values->shape));
    Node *min_mean = graph_binary_int(OP_SUB, graph_cast(maximum, DTYPE_F32), MAX_EXPONENT_RANGE << MANTISSA_BITS);
    return graph_binary(OP_AND, graph_binary_int(OP_LT, maximum, INFINITY_BITS),
                        graph_binary(OP_LE, graph_binary(OP_MUL, min_mean, graph_cast(count, DTYPE_F32)), sum));
}

void graph_add_guards(Graph *graph, NodeList conditions) {
    __typeof__(graph->checks) checks = {0};
    FOR_EACH (condition, conditions)
        APPEND(graph->compiler, checks, (Check){condition, .message = {condition->span, .text = "guard"}});
    FOR_EACH (check, graph->checks)
        APPEND(graph->compiler, checks, check);
    graph->checks = checks;
}
