// Selects the nodes that a failed check computes for its message: those that nothing else needs, and some recomputed.
//
// A stage that a message reads must be stored, which slows every call if fusion would have kept it in cache. That is
// negligible if the stage's inputs take much more work, as for an argmax. Otherwise, as for an argsort of a parameter,
// the message recomputes it.
#include "passes/stages/choose.h"

#include <stdlib.h>

enum { MAX_RECOMPUTED_NODES = 200, MAX_EXPANSION = 4 }; // a bound on compile time, and an empirical ratio of elements

typedef struct NodeSet {
    NodeList nodes;
    Map members;
} NodeSet;

static void add_node(NodeSet *set, Node *node) {
    if (MAP_GET(&set->members, node))
        return;
    MAP_PUT(node->graph->compiler, &set->members, node, node);
    APPEND(node->graph->compiler, set->nodes, node);
}

// To recompute such a write, a message would have to copy its base.
static bool may_be_in_place(const Node *node) {
    if (node->kind != NODE_SCATTER)
        return node->kind == NODE_UPDATE || node_belongs_to_call(node);
    return node->operands[0]->kind == NODE_PARAMETER || node_is_partial_write(node->operands[0]);
}

// Returns `stage` and its transitive operands, or an empty list if they are much more work than storing `stage`.
static NodeList find_recomputed_nodes(Node *stage) {
    NodeSet set = {0};
    add_node(&set, stage);
    for (int next = 0; next < set.nodes.count; next++) {
        const Node *node = set.nodes.items[next];
        const Node *domain = node->kind == NODE_REDUCE || node->kind == NODE_SORT ? node->operands[0] : node;
        bool is_larger = node->operand_count && estimate_elements(domain) > MAX_EXPANSION * estimate_elements(stage);
        if (is_larger || may_be_in_place(node) || next == MAX_RECOMPUTED_NODES)
            return (NodeList){0};
        for (int i = 0; i < node->operand_count; i++)
            add_node(&set, node->operands[i]);
    }
    return set.nodes;
}

static int compare_ids(const void *a, const void *b) {
    return (*(Node *const *)a)->id - (*(Node *const *)b)->id;
}

NodeList collect_message_nodes(const Message *message, const bool *is_for_message, const bool *is_stage) {
    NodeSet reached = {0}, computed = {0};
    FOR_EACH (piece, message->pieces)
        if (piece.value)
            add_node(&reached, piece.value);
    for (int next = 0; next < reached.nodes.count; next++) {
        Node *node = reached.nodes.items[next];
        if (is_stage[node->id] && !is_for_message[node->id]) {
            NodeList recomputed = find_recomputed_nodes(node);
            FOR_EACH (recomputed_node, recomputed)
                add_node(&computed, recomputed_node);
            continue;
        }
        add_node(&computed, node);
        for (int i = 0; i < node->operand_count; i++)
            add_node(&reached, node->operands[i]);
    }
    if (computed.nodes.count > 0)
        qsort((void *)computed.nodes.items, computed.nodes.count, sizeof(Node *), compare_ids);
    return computed.nodes;
}
