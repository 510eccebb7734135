// Substitution of nodes by others that may be newer than their users.
#include "ir/region.h"

void substitution_add(Substitution *substitution, const Node *node, Node *replacement) {
    if (node == replacement)
        return;
    MAP_PUT(substitution->graph->compiler, &substitution->replacements, node, replacement);
    substitution->has_replacements = true;
}

static Node *resolve_node(const Substitution *substitution, Node *node) {
    for (Node *replacement; (replacement = MAP_GET(&substitution->replacements, node));)
        node = replacement;
    return node;
}

typedef enum { VISIT_NONE, VISIT_OPEN, VISIT_DONE } VisitState;

// A depth-first topological sort.
typedef struct NodeSorter {
    Graph *graph;
    VisitState *states; // by node id
    NodeList stack, sorted;
} NodeSorter;

static void push_node(NodeSorter *sorter, Node *node) {
    VERIFY(sorter->graph->compiler, sorter->states[node->id] != VISIT_OPEN); // or the substitution made a cycle
    if (sorter->states[node->id] == VISIT_NONE)
        APPEND(sorter->graph->compiler, sorter->stack, node);
}

// A node depends on its operands, and on the values of the computed sizes that it mentions.
static void push_dependencies(NodeSorter *sorter, const Node *node) {
    for (int i = node->operand_count - 1; i >= 0; i--)
        push_node(sorter, node->operands[i]);
    SizeList symbols = sorter->graph->computed_sizes.count ? collect_node_symbols(node) : (SizeList){0};
    FOR_EACH (symbol, symbols) {
        const ComputedSize *computed = graph_find_computed_size(sorter->graph, symbol, node->region);
        if (computed)
            push_node(sorter, computed->value);
    }
}

static void append_with_dependencies(NodeSorter *sorter, Node *root) {
    push_node(sorter, root);
    while (sorter->stack.count > 0) {
        Node *node = LAST(sorter->stack);
        if (sorter->states[node->id] == VISIT_NONE) {
            sorter->states[node->id] = VISIT_OPEN;
            push_dependencies(sorter, node);
            continue;
        }
        if (sorter->states[node->id] == VISIT_OPEN)
            APPEND(sorter->graph->compiler, sorter->sorted, node);
        sorter->states[node->id] = VISIT_DONE;
        sorter->stack.count--;
    }
}

bool substitution_apply(Substitution *substitution) {
    Graph *graph = substitution->graph;
    graph->region = NULL;
    graph->current_span = graph->span;
    if (!substitution->has_replacements) {
        graph_prune(graph);
        return false;
    }
    FOR_EACH (node, graph->nodes)
        for (int i = 0; i < node->operand_count; i++)
            node->operands[i] = resolve_node(substitution, node->operands[i]);
    RootList roots = graph_roots(graph);
    FOR_EACH (root, roots)
        *root = resolve_node(substitution, *root);

    NodeSorter sorter = {graph, .states = NEW_ARRAY(graph->compiler, VisitState, graph->nodes.count)};
    FOR_EACH (node, graph->nodes)
        append_with_dependencies(&sorter, resolve_node(substitution, node));
    graph->nodes = sorter.sorted;
    for (int id = 0; id < graph->nodes.count; id++)
        graph->nodes.items[id]->id = id;
    graph_rewrite(graph, NULL, NULL);
    return true;
}
