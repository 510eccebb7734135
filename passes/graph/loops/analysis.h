// What the graph passes on loops and branches share.
#pragma once

#include "ir/region.h"
#include "passes/passes.h"

// A loop or a branch. It is valid until the next graph_rewrite().
typedef struct LoopInfo {
    Node *node; // the NODE_LOOP
    Region *region;
    NodeList nodes;   // those of `region` itself, in id order
    NodeList results; // its NODE_FINALs and NODE_STACKs
    bool has_checks, has_prints, has_computed_sizes, has_children;
} LoopInfo;
typedef LIST(LoopInfo *) LoopInfoList;

LoopInfoList list_loops(Graph *graph);      // in id order. Requires a graph without unused nodes
int get_max_loop_depth(const Graph *graph); // 0 if it has no regions
// Whether it is a loop that may have stacks, and writes all their rows: it runs its family's whole trip count.
bool loop_fills_stacks(const LoopInfo *loop);

static inline double node_estimate_elements(const Node *node) {
    return shape_estimate_elements(&node->shape, ~(Axes)0);
}
static inline bool node_has_op(const Node *node, Op op) {
    return node->kind == NODE_POINTWISE && node->op == op;
}
// A view is constant along the axes that its map omits, and has no more distinct elements than its source.
double estimate_distinct_elements(const Node *node);
bool node_is_reshape(const Node *node); // a view of all its source's elements, in row-major order
// Whether it multiplies two views and one repeats its source, as in a matrix product or an outer product.
bool node_is_product(const Node *node);
// `node`, or the source of a view that doesn't have fewer elements than that.
Node *skip_broadcasts(Node *node);
// Whether a NODE_STACK of the loop has `value`.
bool loop_has_stack(const LoopInfo *loop, const Node *value);
bool shape_depends_on(const Shape *shape, const Region *region);
// Whether the node's shape or indices mention the index or a computed size of `region`.
bool node_mentions_region(const Node *node, const Region *region);
// Whether the function's own requirements prove that the node's extents are nonnegative and its map is in range.
bool node_is_always_in_range(const Node *node);

// Makes `region` and the span of `model` the current ones for the builders.
void set_insertion_point(Region *region, const Node *model);
// Builds the loop again with other `variables`, and substitutes it for the original.
Node *replace_loop(Substitution *substitution, const LoopInfo *loop, Node *condition, LoopVariableList variables);
Node *build_broadcast(Node *source, const Shape *shape); // along new leading axes
