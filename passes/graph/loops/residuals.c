// Removes a stack that only a gradient's loop reads, if that loop can compute its rows from other stacks:
//
// - A variable's value is its next value at the previous iteration, or its initial value at the first.
// - A cheap pointwise operation is applied again to the rows of its operands.
#include "passes/graph/loops/analysis.h"

typedef struct Rematerializer {
    Substitution substitution;
    NodeList *row_reads; // by the node id of a stack: its views in mirrors of its loop
    bool *is_stored;     // by node id: the value has a stack that is kept
} Rematerializer;

static bool is_row_read(const Node *node) {
    const Node *stack = node->kind == NODE_VIEW ? node->operands[0] : NULL;
    return stack && stack->kind == NODE_STACK && node->region && !node->map->conditions.count &&
           node->region->family == stack->operands[0]->body->family && node->map->index[0] == node->region->index &&
           node_estimate_elements(node) <= node_estimate_elements(stack->operands[1]);
}

// Reads `value` as `read` does a stack of it.
static Node *read_value(const LoopInfo *loop, Node *value, const IndexMap *read) {
    if (value->region == loop->region)
        return graph_view(graph_stack(loop->node, value), read);
    IndexMap map = {.domain = read->domain, .rank = read->rank - 1};
    for (int p = 0; p < map.rank; p++)
        map.index[p] = read->index[p + 1];
    return graph_view(value, &map);
}

static Node *read_previous_row(const LoopInfo *loop, LoopVariable variable, const IndexMap *read) {
    IndexMap previous = *read;
    previous.index[0] = size_plus(read->index[0], -1);
    map_add_condition(&previous, previous.index[0]);
    Node *rows = read_value(loop, variable.next, &previous);
    if (is_zero_splat(variable.initial))
        return rows;
    return graph_select(graph_condition_mask(rows->graph, &previous), rows, read_value(loop, variable.initial, read));
}

static Node *recompute_row(const LoopInfo *loop, const Node *value, const IndexMap *read) {
    if (value->kind == NODE_CARRIED)
        return read_previous_row(loop, loop_find_variable(loop->node, value), read);
    Node *operands[3];
    for (int i = 0; i < value->operand_count; i++)
        operands[i] = read_value(loop, value->operands[i], read);
    return graph_rebuild(value, operands);
}

// Returns the nodes that the rows of `value` can be computed from. The list is empty if they can't be.
static NodeList list_sources(const LoopInfo *loop, const Node *value) {
    NodeList sources = {0};
    if (value->kind == NODE_CARRIED && !loop->region->is_reversed) {
        Node *next = loop_find_variable(loop->node, value).next;
        if (next->region == loop->region && next != value)
            APPEND(value->graph->compiler, sources, next);
    }
    // An addition might be contracted into an FMA in only one of the loops, and round differently.
    bool is_repeatable = value->kind == NODE_POINTWISE && !op_has_long_latency(value->op) && value->op != OP_DROPPABLE;
    for (int i = 0; is_repeatable && i < value->operand_count; i++) {
        if (node_has_op(value->operands[i], OP_MUL) && (value->op == OP_ADD || value->op == OP_SUB))
            return (NodeList){0};
        APPEND(value->graph->compiler, sources, value->operands[i]);
    }
    return sources;
}

static void rematerialize_stacks(Rematerializer *rematerializer, const LoopInfo *loop, const int *use_counts) {
    Map is_source = {0}; // the values whose stacks others now depend on
    FOR_EACH (stack, loop->results)
        if (stack->kind == NODE_STACK)
            rematerializer->is_stored[stack->operands[1]->id] = true;
    FOR_EACH (stack, loop->results) {
        Node *value = stack->operands[1];
        NodeList reads = rematerializer->row_reads[stack->id];
        if (reads.count != use_counts[stack->id] || value->region != loop->region || MAP_GET(&is_source, value))
            continue;
        NodeList sources = list_sources(loop, value);
        bool is_available = sources.count > 0;
        FOR_EACH (source, sources)
            is_available &= source->region != loop->region || rematerializer->is_stored[source->id];
        if (!is_available)
            continue;
        rematerializer->is_stored[value->id] = false;
        FOR_EACH (source, sources)
            MAP_PUT(stack->graph->compiler, &is_source, source, source);
        FOR_EACH (read, reads) {
            set_insertion_point(read->region, read);
            substitution_add(&rematerializer->substitution, read, recompute_row(loop, value, read->map));
        }
    }
}

void rematerialize_residuals(Graph *graph) {
    Compiler *c = graph->compiler;
    LoopInfoList loops = list_loops(graph);
    if (!loops.count)
        return;
    Rematerializer rematerializer = {
        {.graph = graph}, NEW_ARRAY(c, NodeList, graph->nodes.count), NEW_ARRAY(c, bool, graph->nodes.count)};
    const int *use_counts = graph_count_uses(graph);
    FOR_EACH (node, graph->nodes)
        if (is_row_read(node))
            APPEND(c, rematerializer.row_reads[node->operands[0]->id], node);
    FOR_EACH (loop, loops)
        if (!loop->region->is_branch)
            rematerialize_stacks(&rematerializer, loop, use_counts);
    substitution_apply(&rematerializer.substitution);
}
