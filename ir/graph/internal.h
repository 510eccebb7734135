// What the graph's builders share.
#pragma once

#include "ir/region.h"

Span graph_get_current_span(const Graph *graph);
// Returns the node that equals `model`, and adds it if there is none.
Node *intern_node(Graph *graph, Node model);
// Imports the operands of `model`, which it must own, and returns the outermost region that has all that it uses.
Region *find_node_region(Graph *graph, Node *model);
Region *find_innermost_branch(Region *region);
static inline Region *get_deeper_region(Region *a, Region *b) {
    return region_get_depth(a) < region_get_depth(b) ? b : a;
}
