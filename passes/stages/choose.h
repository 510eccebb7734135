// Which nodes of the graph become stages. The others are inlined wherever they are used.
#pragma once

#include "ir/tile.h"

static inline double estimate_elements(const Node *node) {
    return shape_estimate_elements(&node->shape, ~(Axes)0);
}

bool is_forced_stage(const Node *node); // by OP_MATERIALIZE
// Returns `is_stage` by node id. Nodes that only messages need don't affect the choice for any other node.
bool *choose_stages(Graph *graph, const Target *target, const bool *is_for_message);
// Returns, by node id, whether an update or a scatter overwrites its base's memory. At most one does for each base.
bool *choose_in_place_writes(Graph *graph, const bool *is_for_message);
// Returns the nodes that a failed check computes for `message`, in topological order. `is_for_message` and `is_stage`
// are by node id. The message loads any other stage that it needs from memory.
NodeList collect_message_nodes(const Message *message, const bool *is_for_message, const bool *is_stage);
