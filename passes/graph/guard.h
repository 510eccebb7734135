// Guarded fast paths. A fast path computes a value by an algorithm that is wrong only for extreme operands. A *guard*
// is a check of its result. If one fails, the call has changed nothing yet, and starts again with the function's plain
// plan.
#pragma once

#include "ir/graph.h"

// Whether a call can start again: no guard would have to be tested after a print.
bool graph_can_restart(const Graph *graph);
// A bool[()]: whether the f32 `values` are all finite, and none is so large that its rounding error hides the others.
Node *test_dynamic_range(Node *values);
// Adds a check for each condition. They precede the function's other checks and its prints.
void graph_add_guards(Graph *graph, NodeList conditions);
