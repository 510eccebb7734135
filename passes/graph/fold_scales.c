// Folds a constant factor of each output channel, such as a batch norm's, into the constant weights of a short sum:
//
//     sum(x[c] * w[k, c]) * scale[k]   becomes   sum(x[c] * (w * scale)[k, c])
//
// That saves one of the few multiplications of each result. A long sum gains too little to justify the compile time.
#include "passes/graph/fold_constants.h"
#include "passes/passes.h"

#include "ir/tile.h"

#include <math.h>

enum { MAX_TERMS = 256, MAX_WEIGHTS = 1 << 18 }; // empirical

static bool is_constant_view(const Node *node) {
    return node->kind == NODE_VIEW && !node->map->conditions.count && node->operands[0]->kind == NODE_LITERAL &&
           !node->operands[0]->panel_width;
}

// The axis of the source whose index is exactly that of `axis`, if no other depends on that one. Otherwise NO_AXIS.
static int find_source_axis(const IndexMap *map, int axis) {
    int source_axis = find_varying_axis(map->index, map->rank, axis);
    return source_axis != NO_AXIS && index_get_axis(map->index[source_axis]) == axis ? source_axis : NO_AXIS;
}

// The axis of the terms that is axis `axis` of their `sum`.
static int find_term_axis(const Node *sum, int axis) {
    FOR_EACH_BIT (p, axis == NO_AXIS ? 0 : (AXIS(sum->operands[0]->shape.rank) - 1) & ~sum->axes)
        if (axis-- == 0)
            return (int)p;
    return NO_AXIS;
}

// Returns the view `weights` with an extent of 1 along each axis that it is broadcast along.
static Node *remove_broadcast(const Node *weights) {
    IndexMap map = *weights->map;
    for (int p = 0; p < map.domain.rank; p++)
        if (!(map_get_axes(&map) & AXIS(p)))
            map.domain.sizes[p] = size_constant(weights->graph->sizes, 1);
    return graph_view(weights->operands[0], &map);
}

// Returns the scale of each weight, or NULL if one has several. `result_map` is from the axes of `scale` to those of
// `sum`.
static Node *align_scale(const Node *scale, const IndexMap *result_map, const Node *sum, const Shape *weight_shape) {
    IndexMap map = {*weight_shape, .rank = scale->shape.rank};
    for (int p = 0; p < map.rank; p++)
        map.index[p] = size_constant(sum->graph->sizes, 0);
    FOR_EACH_BIT (p, map_get_axes(scale->map)) {
        int axis = find_term_axis(sum, find_source_axis(result_map, (int)p));
        if (axis == NO_AXIS || weight_shape->sizes[axis] != scale->shape.sizes[p])
            return NULL;
        map.index[p] = size_index(axis, weight_shape->sizes[axis]);
    }
    IndexMap composed = map_compose(sum->graph->compiler, &map, scale->map);
    return graph_view(scale->operands[0], &composed);
}

// Returns the literal `weights * factors`, or NULL if a weight overflows, or underflows, which is also slow.
static Node *multiply_weights(Node *weights, Node *factors) {
    Node *product = graph_binary(OP_MUL, weights, factors);
    if (!is_foldable(product))
        return NULL;
    product = fold_constant(product);
    const float *before = fold_constant(weights)->bytes, *after = product->bytes;
    for (int64_t i = shape_count_elements(product->graph->sizes, &product->shape)->constant - 1; i >= 0; i--)
        if (isnormal(before[i]) && !isnormal(after[i]))
            return NULL;
    return product;
}

// Returns `result * scale` with scaled weights, or NULL. `result` is a sum, or a view of one.
static Node *try_scale_weights(const Node *result, const Node *scale, const int *use_counts) {
    const Node *sum = result->kind == NODE_VIEW ? result->operands[0] : result;
    if (sum->kind != NODE_REDUCE || sum->op != OP_ADD || !node_is_multiply(sum->operands[0]) ||
        !is_constant_view(scale))
        return NULL;
    const Node *terms = sum->operands[0];
    int position = is_constant_view(terms->operands[1]);
    const Node *weights = terms->operands[position];
    IndexMap result_map = result == sum ? map_identity(&sum->shape) : *result->map;
    if (!is_constant_view(weights) || result_map.conditions.count ||
        shape_estimate_elements(&terms->shape, sum->axes) > MAX_TERMS)
        return NULL;
    const Node *literal = weights->operands[0], *path[] = {result, sum, terms, weights, literal};
    for (int i = 0; i < COUNT_OF(path); i++)
        if (use_counts[path[i]->id] != 1)
            return NULL;
    if (shape_estimate_elements(&weights->shape, map_get_axes(weights->map)) >
        MIN(shape_estimate_elements(&literal->shape, ~(Axes)0), MAX_WEIGHTS))
        return NULL;
    Node *distinct = remove_broadcast(weights), *factors = align_scale(scale, &result_map, sum, &distinct->shape);
    Node *scaled = factors ? multiply_weights(distinct, factors) : NULL;
    if (!scaled)
        return NULL;
    View broadcast = view_broadcast(sum->graph->sizes, &scaled->shape, &terms->shape);
    Node *scaled_terms = graph_binary(OP_MUL, terms->operands[1 - position], graph_view(scaled, &broadcast.forward));
    return graph_view(graph_reduce(OP_ADD, scaled_terms, sum->axes), &result_map);
}

void fold_scales(Graph *graph) {
    const int *use_counts = graph_count_primary_uses(graph);
    Substitution substitution = {.graph = graph};
    for (int id = 0, count = graph->nodes.count; id < count; id++) {
        const Node *node = graph->nodes.items[id];
        for (int i = 0; i < 2 && node_is_multiply(node) && node->dtype == DTYPE_F32 && !node->region; i++) {
            graph->current_span = node->operands[i]->span;
            Node *replacement = try_scale_weights(node->operands[i], node->operands[1 - i], use_counts);
            if (replacement)
                substitution_add(&substitution, node, replacement);
        }
    }
    substitution_apply(&substitution);
}
