// Whole-graph utilities: symbols, roots, use counts, and rewriting with dead-code elimination.
#include "ir/region.h"

SizeList collect_index_symbols(const Node *node) {
    SizeList symbols = {0};
    const IndexMap *map = node_get_map(node);
    if (node->kind == NODE_INDEX)
        size_collect_symbols(node->index, &symbols);
    if (map) {
        for (int p = 0; p < map->rank; p++)
            size_collect_symbols(map->index[p], &symbols);
        FOR_EACH (condition, map->conditions)
            size_collect_symbols(condition, &symbols);
    }
    return symbols;
}

void collect_extent_symbols(const Node *node, SizeList *symbols) {
    for (int p = 0; p < node->shape.rank; p++)
        size_collect_symbols(node->shape.sizes[p], symbols);
    if (node->kind == NODE_LOOP && node->body->trip_count)
        size_collect_symbols(node->body->trip_count, symbols);
}

SizeList collect_node_symbols(const Node *node) {
    SizeList symbols = collect_index_symbols(node);
    collect_extent_symbols(node, &symbols);
    return symbols;
}

RootList graph_primary_roots(Graph *graph) {
    Compiler *c = graph->compiler;
    RootList roots = {0};
    for (int i = 0; i < graph->results.count; i++)
        APPEND(c, roots, &graph->results.items[i]);
    for (int i = 0; i < graph->parameters.count; i++)
        if (graph->parameters.items[i].update)
            APPEND(c, roots, &graph->parameters.items[i].update);
    for (int i = 0; i < graph->checks.count; i++)
        APPEND(c, roots, &graph->checks.items[i].condition);
    for (int i = 0; i < graph->computed_sizes.count; i++)
        APPEND(c, roots, &graph->computed_sizes.items[i].value);
    for (int i = 0; i < graph->prints.count; i++)
        if (graph->prints.items[i].value)
            APPEND(c, roots, &graph->prints.items[i].value);
    for (int i = 0; i < graph->effectful_loops.count; i++)
        APPEND(c, roots, &graph->effectful_loops.items[i]);
    return roots;
}

RootList graph_roots(Graph *graph) {
    RootList roots = graph_primary_roots(graph);
    FOR_EACH (check, graph->checks)
        for (int i = 0; i < check.message.pieces.count; i++)
            if (check.message.pieces.items[i].value)
                APPEND(graph->compiler, roots, &check.message.pieces.items[i].value);
    return roots;
}

int *graph_count_uses_by(Graph *graph, NodeList roots) {
    int *uses = NEW_ARRAY(graph->compiler, int, graph->nodes.count);
    FOR_EACH (root, roots) {
        VERIFY(graph->compiler, graph_contains(graph, root));
        uses[root->id]++;
    }
    for (int id = graph->nodes.count - 1; id >= 0; id--) {
        const Node *node = graph->nodes.items[id];
        for (int i = 0; uses[id] && i < node->operand_count; i++)
            uses[node->operands[i]->id]++;
    }
    return uses;
}

static int *count_uses_by_roots(Graph *graph, RootList roots) {
    NodeList nodes = {0};
    FOR_EACH (root, roots)
        APPEND(graph->compiler, nodes, *root);
    return graph_count_uses_by(graph, nodes);
}

int *graph_count_uses(Graph *graph) {
    return count_uses_by_roots(graph, graph_roots(graph));
}

bool *graph_find_message_nodes(Graph *graph) {
    const int *uses = count_uses_by_roots(graph, graph_primary_roots(graph));
    bool *is_for_message = NEW_ARRAY(graph->compiler, bool, graph->nodes.count);
    for (int id = 0; id < graph->nodes.count; id++)
        is_for_message[id] = !uses[id];
    return is_for_message;
}

int *graph_count_primary_uses(Graph *graph) {
    int *uses = count_uses_by_roots(graph, graph_primary_roots(graph));
    const int *all_uses = graph_count_uses(graph);
    for (int id = 0; id < graph->nodes.count; id++)
        uses[id] = uses[id] ? uses[id] : all_uses[id];
    return uses;
}

// Drops checks that are constant true, and repeated checks of a condition, of which only the first can fail.
static void drop_redundant_checks(Graph *graph) {
    bool *is_checked = NEW_ARRAY(graph->compiler, bool, graph->nodes.count);
    int kept_count = 0;
    for (int i = 0; i < graph->checks.count; i++) {
        const Node *condition = graph->checks.items[i].condition;
        if (!is_checked[condition->id] && !(condition->kind == NODE_SPLAT && condition->splat.i))
            graph->checks.items[kept_count++] = graph->checks.items[i];
        is_checked[condition->id] |= !graph->checks.items[i].region;
    }
    graph->checks.count = kept_count;
}

void graph_prune(Graph *graph) {
    drop_redundant_checks(graph);
    const int *uses = graph_count_uses(graph);
    int kept_count = 0;
    for (int id = 0; id < graph->nodes.count; id++) {
        if (!uses[id])
            continue;
        graph->nodes.items[kept_count] = graph->nodes.items[id];
        graph->nodes.items[kept_count]->id = kept_count;
        kept_count++;
    }
    graph->nodes.count = kept_count;
}

// The old order is kept, so a computed size's value still comes before every node that has that size.
void graph_rewrite(Graph *graph, Node *(*rewrite)(const Node *old, Node *const *operands, void *), void *context) {
    Compiler *c = graph->compiler;
    const int *uses = graph_count_uses(graph);
    NodeList old_nodes = graph->nodes;
    Node **replacements = NEW_ARRAY(c, Node *, old_nodes.count);
    graph->nodes = (NodeList){0};
    graph->interned = (Map){0};
    map_reserve(c, &graph->interned, old_nodes.count);
    FOR_EACH (old, old_nodes) {
        if (!uses[old->id])
            continue;
        Node *few[MAX_OPERANDS],
            **operands = old->operand_count > MAX_OPERANDS ? NEW_ARRAY(c, Node *, old->operand_count) : few;
        for (int i = 0; i < old->operand_count; i++)
            operands[i] = replacements[old->operands[i]->id];
        graph->current_span = old->span;
        graph->region = old->region;
        Node *node =
            rewrite && old->kind != NODE_CARRIED ? rewrite(old, operands, context) : graph_rebuild(old, operands);
        VERIFY(c, graph_contains(graph, node) && node->dtype == old->dtype && shape_equals(&node->shape, &old->shape));
        replacements[old->id] = node;
    }
    graph->current_span = graph->span;
    graph->region = NULL;
    RootList roots = graph_roots(graph);
    FOR_EACH (root, roots)
        *root = replacements[(*root)->id];
    graph_prune(graph);
}

#define DUPLICATE_ITEMS(c, list)                                                                                       \
    ((list).items = duplicate(c, (const void *)(list).items, (list).capacity = (list).count, sizeof *(list).items))

Graph *graph_clone(const Graph *original) {
    Compiler *c = original->compiler;
    Graph *graph = duplicate(c, original, 1, sizeof *graph);
    graph->interned = graph->maps = (Map){0};
    DUPLICATE_ITEMS(c, graph->nodes);
    for (int id = 0; id < graph->nodes.count; id++) {
        Node *node = graph->nodes.items[id] = duplicate(c, graph->nodes.items[id], 1, sizeof *node);
        VERIFY(c, !node->region);
        node->graph = graph;
        node->operands = (Node **)NEW_ARRAY(c, Node *, node->operand_count);
        for (int i = 0; i < node->operand_count; i++)
            node->operands[i] = graph->nodes.items[original->nodes.items[id]->operands[i]->id];
    }
    DUPLICATE_ITEMS(c, graph->parameters);
    DUPLICATE_ITEMS(c, graph->results);
    DUPLICATE_ITEMS(c, graph->computed_sizes);
    DUPLICATE_ITEMS(c, graph->prints);
    DUPLICATE_ITEMS(c, graph->checks);
    for (int i = 0; i < graph->checks.count; i++)
        DUPLICATE_ITEMS(c, graph->checks.items[i].message.pieces);
    RootList roots = graph_roots(graph);
    FOR_EACH (root, roots)
        *root = graph->nodes.items[(*root)->id];
    return graph;
}
