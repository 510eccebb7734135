// What the graph passes on loops and branches share.
#include "passes/graph/loops/analysis.h"

#include <math.h>

LoopInfoList list_loops(Graph *graph) {
    Compiler *c = graph->compiler;
    LoopInfoList loops = {0};
    if (!graph->region_count)
        return loops;
    LoopInfo *by_region = NEW_ARRAY(c, LoopInfo, graph->region_count);
    FOR_EACH (node, graph->nodes) {
        if (node->region)
            APPEND(c, by_region[node->region->id].nodes, node);
        if (node->kind == NODE_FINAL || node->kind == NODE_STACK)
            APPEND(c, by_region[node->operands[0]->body->id].results, node);
        if (node->kind != NODE_LOOP)
            continue;
        APPEND(c, loops, &by_region[node->body->id]);
        LAST(loops)->node = node;
        LAST(loops)->region = node->body;
        if (node->body->parent)
            by_region[node->body->parent->id].has_children = true;
    }
    FOR_EACH (check, graph->checks)
        if (check.region)
            by_region[check.region->id].has_checks = true;
    FOR_EACH (print, graph->prints)
        if (print.region)
            by_region[print.region->id].has_prints = true;
    FOR_EACH (computed, graph->computed_sizes)
        if (computed.region)
            by_region[computed.region->id].has_computed_sizes = true;
    return loops;
}

int get_max_loop_depth(const Graph *graph) {
    int depth = 0;
    for (int id = 0; graph->region_count && id < graph->nodes.count; id++)
        depth = MAX(depth, region_get_depth(graph->nodes.items[id]->region));
    return depth;
}

bool loop_fills_stacks(const LoopInfo *loop) {
    const Region *region = loop->region;
    return !region->is_branch && region_is_bounded(region) && !region_may_exit_early(region) &&
           region->trip_count == region->family->trip_count;
}

Node *skip_broadcasts(Node *node) {
    while (node->kind == NODE_VIEW && node_estimate_elements(node) >= node_estimate_elements(node->operands[0]))
        node = node->operands[0];
    return node;
}

double estimate_distinct_elements(const Node *node) {
    if (node->kind != NODE_VIEW)
        return node->kind == NODE_SPLAT ? 1 : node_estimate_elements(node);
    Axes varying = 0;
    for (int p = 0; p < node->map->rank; p++)
        varying |= node->map->index[p]->axes;
    return fmin(shape_estimate_elements(&node->shape, varying), node_estimate_elements(node->operands[0]));
}

bool node_is_reshape(const Node *node) {
    if (node->kind != NODE_VIEW || node->map->conditions.count)
        return false;
    SizePool *sizes = node->graph->sizes;
    const Shape *source = &node->operands[0]->shape;
    return shape_count_elements(sizes, source) == shape_count_elements(sizes, &node->shape) &&
           row_major_offset(sizes, source, node->map->index) ==
               row_major_offset(sizes, &node->shape, map_identity(&node->shape).index);
}

bool node_is_product(const Node *node) {
    if (!node_has_op(node, OP_MUL) || node->operands[0]->kind != NODE_VIEW || node->operands[1]->kind != NODE_VIEW)
        return false;
    double smaller = fmin(estimate_distinct_elements(node->operands[0]), estimate_distinct_elements(node->operands[1]));
    return smaller > 1 && smaller < node_estimate_elements(node);
}

bool loop_has_stack(const LoopInfo *loop, const Node *value) {
    FOR_EACH (result, loop->results)
        if (result->kind == NODE_STACK && result->operands[1] == value)
            return true;
    return false;
}

bool shape_depends_on(const Shape *shape, const Region *region) {
    for (int p = 0; p < shape->rank; p++)
        if (size_depends_on(shape->sizes[p], region))
            return true;
    return false;
}

bool node_mentions_region(const Node *node, const Region *region) {
    SizeList symbols = collect_node_symbols(node);
    FOR_EACH (symbol, symbols)
        if (size_depends_on(symbol, region))
            return true;
    return false;
}

// Whether `nonnegative` is, wherever the conditions of `map` hold.
static bool is_implied_by_conditions(const IndexMap *map, Size nonnegative) {
    bool is_implied = size_is_nonnegative(nonnegative);
    FOR_EACH (condition, map->conditions)
        is_implied = is_implied || size_is_at_most(condition, nonnegative);
    return is_implied;
}

bool node_is_always_in_range(const Node *node) {
    for (int p = 0; p < node->shape.rank; p++)
        if (!size_is_nonnegative(node->shape.sizes[p]))
            return false;
    const IndexMap *map = node_get_map(node);
    for (int p = 0; map && p < map->rank; p++) {
        Size last = size_plus(node->operands[0]->shape.sizes[p], -1);
        if (!is_implied_by_conditions(map, map->index[p]) ||
            !is_implied_by_conditions(map, size_sub(last, map->index[p])))
            return false;
    }
    return node->kind != NODE_SORT || size_is_at_most(node->shape.sizes[node->shape.rank - 1],
                                                      node->operands[0]->shape.sizes[node->shape.rank - 1]);
}

void set_insertion_point(Region *region, const Node *model) {
    model->graph->region = region;
    model->graph->current_span = model->span;
}

Node *replace_loop(Substitution *substitution, const LoopInfo *loop, Node *condition, LoopVariableList variables) {
    set_insertion_point(loop->region->parent, loop->node);
    Node *replacement = graph_loop(loop->region, condition, variables);
    substitution_add(substitution, loop->node, replacement);
    return replacement;
}

Node *build_broadcast(Node *source, const Shape *shape) {
    IndexMap map = {.domain = *shape, .rank = source->shape.rank};
    for (int p = 0, added_count = shape->rank - map.rank; p < map.rank; p++)
        map.index[p] = size_index(p + added_count, shape->sizes[p + added_count]);
    return graph_view(source, &map);
}
