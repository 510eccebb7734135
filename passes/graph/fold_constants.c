// Selects the maximal constant subgraphs that are worth folding, and evaluates them with the interpreter.
#include "passes/graph/fold_constants.h"

#include "ir/interpret.h"

enum {
    MAX_TOTAL_ELEMENTS = 1 << 26, // computed in one function; bounds compile time
    MAX_NODE_ELEMENTS = 1 << 24,  // of one node; bounds the compiler's memory
    MAX_VISITS = 1 << 22,         // nodes visited during selection; bounds compile time
    MAX_GROWTH_BYTES = 4096,      // a result may exceed 1.25 times its literals by this much; bounds object size
    MAX_SMALL_NODES = 64,         // in a small constant's expression tree; bounds compile time
    MAX_SMALL_ELEMENTS = 4096,    // of each of those nodes; bounds compile time
};

typedef struct FoldState {
    bool is_constant, has_literal;
    bool is_needed;         // by a root, or by a node that is not folded
    bool is_computed;       // it is in the subgraph of a selected node
    const Node *visited_by; // the last candidate that needed it
    const void *bytes;      // if it has been folded
} FoldState;

typedef struct ConstantFolder {
    Graph *graph;
    FoldState *nodes;
    NodeList subgraph; // of the current candidate
    int64_t work, visits;
} ConstantFolder;

static bool has_symbols(Size size) {
    SizeList symbols = {0};
    size_collect_symbols(size, &symbols);
    return symbols.count > 0;
}

static bool map_has_symbols(const IndexMap *map) {
    for (int p = 0; p < map->rank; p++)
        if (has_symbols(map->index[p]))
            return true;
    FOR_EACH (condition, map->conditions)
        if (has_symbols(condition))
            return true;
    return false;
}

static int64_t count_elements(const Node *node) {
    return shape_count_elements(node->graph->sizes, &node->shape)->constant;
}

static int64_t count_bytes(const Node *node) {
    return count_elements(node) * dtype_bytes(node->dtype);
}

static bool is_constant_if_operands_are(const Node *node) {
    for (int p = 0; p < node->shape.rank; p++)
        if (!size_is_constant(node->shape.sizes[p]))
            return false;
    return node->kind != NODE_PARAMETER && node->kind != NODE_RANDOM_STATE && !node_is_control_flow(node) &&
           !node->panel_width && !(node->kind == NODE_INDEX && has_symbols(node->index)) &&
           !((node->kind == NODE_VIEW || node->kind == NODE_UPDATE) && map_has_symbols(node->map)) &&
           count_elements(node) <= MAX_NODE_ELEMENTS;
}

static FoldState classify_node(const ConstantFolder *folder, const Node *node) {
    FoldState state = {.has_literal = node->kind == NODE_LITERAL};
    for (int i = 0; i < node->operand_count; i++) {
        if (!folder->nodes[node->operands[i]->id].is_constant)
            return state;
        state.has_literal |= folder->nodes[node->operands[i]->id].has_literal;
    }
    state.is_constant = is_constant_if_operands_are(node);
    return state;
}

static void collect_subgraph(ConstantFolder *folder, Node *candidate) {
    Compiler *c = folder->graph->compiler;
    folder->subgraph.count = 0;
    APPEND(c, folder->subgraph, candidate);
    for (int next = 0; next < folder->subgraph.count; next++) {
        const Node *node = folder->subgraph.items[next];
        for (int i = 0; i < node->operand_count; i++)
            if (folder->nodes[node->operands[i]->id].visited_by != candidate) {
                folder->nodes[node->operands[i]->id].visited_by = candidate;
                APPEND(c, folder->subgraph, node->operands[i]);
            }
    }
    folder->visits += folder->subgraph.count;
}

// A node with no literal input is not folded: later passes can analyze a mask as a condition, but not as bytes.
static bool try_select_node(ConstantFolder *folder, Node *candidate) {
    const FoldState *state = &folder->nodes[candidate->id];
    if (!state->is_constant || !state->has_literal || candidate->kind == NODE_LITERAL || candidate->kind == NODE_VIEW ||
        folder->visits > MAX_VISITS)
        return false;
    collect_subgraph(folder, candidate);
    int64_t literal_bytes = 0, work = folder->work;
    FOR_EACH (node, folder->subgraph) {
        literal_bytes += node->kind == NODE_LITERAL ? count_bytes(node) : 0;
        work += folder->nodes[node->id].is_computed ? 0 : count_elements(node);
    }
    if (work > MAX_TOTAL_ELEMENTS || count_bytes(candidate) > MAX_GROWTH_BYTES + literal_bytes + literal_bytes / 4)
        return false;
    folder->work = work;
    FOR_EACH (node, folder->subgraph)
        folder->nodes[node->id].is_computed = true;
    return true;
}

// Visits users before their operands, so each selected subgraph is maximal.
static NodeList select_nodes(ConstantFolder *folder) {
    Graph *graph = folder->graph;
    RootList roots = graph_roots(graph);
    FOR_EACH (root, roots)
        folder->nodes[(*root)->id].is_needed = true;
    NodeList descending = {0}, chosen = {0};
    for (int id = graph->nodes.count - 1; id >= 0; id--) {
        Node *node = graph->nodes.items[id];
        if (!folder->nodes[id].is_needed)
            continue;
        if (try_select_node(folder, node))
            APPEND(graph->compiler, descending, node);
        else
            for (int i = 0; i < node->operand_count; i++)
                folder->nodes[node->operands[i]->id].is_needed = true;
    }
    for (int i = descending.count - 1; i >= 0; i--)
        APPEND(graph->compiler, chosen, descending.items[i]);
    return chosen;
}

static Node *replace_folded(const Node *old, Node *const *operands, void *context) {
    const ConstantFolder *folder = context;
    const void *bytes = folder->nodes[old->id].bytes;
    return bytes ? graph_literal(old->graph, old->dtype, &old->shape, bytes) : graph_rebuild(old, operands);
}

void fold_constants(Graph *graph) {
    ConstantFolder folder = {.graph = graph, .nodes = NEW_ARRAY(graph->compiler, FoldState, graph->nodes.count)};
    FOR_EACH (node, graph->nodes)
        folder.nodes[node->id] = classify_node(&folder, node);
    NodeList chosen = select_nodes(&folder);
    if (!chosen.count)
        return;
    const void **bytes = interpret_constants(graph, chosen);
    for (int i = 0; i < chosen.count; i++)
        folder.nodes[chosen.items[i]->id].bytes = bytes[i];
    graph_rewrite(graph, replace_folded, &folder);
}

static bool is_constant_tree(const Node *node, int64_t max_elements, int *nodes_left) {
    if (--*nodes_left < 0 || !is_constant_if_operands_are(node) || count_elements(node) > max_elements)
        return false;
    for (int i = 0; i < node->operand_count; i++)
        if (!is_constant_tree(node->operands[i], max_elements, nodes_left))
            return false;
    return true;
}

bool is_foldable(const Node *node) {
    int nodes_left = MAX_SMALL_NODES;
    return (node->kind == NODE_LITERAL && !node->panel_width) || is_constant_tree(node, MAX_NODE_ELEMENTS, &nodes_left);
}

Node *fold_constant(Node *node) {
    const void **bytes = interpret_constants(node->graph, (NodeList){.items = &node, .count = 1});
    return graph_literal(node->graph, node->dtype, &node->shape, bytes[0]);
}

Node *fold_small_constant(Node *node) {
    int nodes_left = MAX_SMALL_NODES;
    if (!node->operand_count || !is_constant_tree(node, MAX_SMALL_ELEMENTS, &nodes_left))
        return node;
    return fold_constant(node);
}
