// Run-time control flow in the graph. A region is the body of a loop, and a branch is a loop of at most one iteration.
//
// The graph stays one DAG, in which each node names the region that computes it. The builders put a node in the
// outermost region that has its operands and symbols, so loop-invariant code is hoisted as it is built. They never
// hoist a node out of a branch, whose sizes and indices may be valid only where it is taken.
//
//     h = h0                        %2 = carried                        in region 0, over t < T
//     for t in range(T):            %3 = view %0[t, i0]                 in region 0
//         h = h * x[t]              %4 = mul %2, %3                     in region 0
//         history.append(h)         %6 = loop true, (%2, %1, %4)
//                                   %7 = final %6, %2
//                                   %8 = stack %6, %4
//
// A gradient's loop is a mirror of the original: it has the same index, and runs the same iterations in reverse. Its
// nodes may use those of any closed region of its family, which the builders replace by rows of a stack.
#pragma once

#include "ir/graph.h"

// The operands of a NODE_LOOP are its condition, and then one of these for each variable. An iteration runs while the
// trip count allows it and the condition is true. That is a bool[()]: one of the `carried`, or a node from outside.
typedef struct LoopVariable {
    Node *carried;        // a NODE_CARRIED
    Node *initial, *next; // `initial` is from outside the region, and `next` may be
} LoopVariable;
typedef LIST(LoopVariable) LoopVariableList;

struct Region {
    Graph *graph;
    int id, depth;     // the depth is 1 if `parent` is NULL
    int first_node_id; // no older node is in it. Valid until graph_rewrite()
    Region *parent;
    Span span;
    const Region *family; // the region that it mirrors, directly or not; or itself
    bool is_branch, is_reversed;
    Size trip_count;  // the limit on the iterations, or NULL. Not negative, and at most 1 for a branch
    Size index;       // a computed symbol below the family's trip count. 0 for a branch
    SizeList symbols; // those that each iteration defines: `index`, and its computed sizes

    LIST(Requirement) requirements; // checked at the start of each iteration, like a function's
    SizeList facts;                 // of a branch: nonnegative inside it, and its nodes may rely on that
    bool has_effects;               // it or a region in it has requirements, checks, computed sizes or prints
    int print_count;                // the number of the graph's prints that precede it

    Node *node; // its NODE_LOOP, once it has been closed
    int size_scope;
};

static inline int region_get_depth(const Region *region) {
    return region ? region->depth : 0;
}
bool region_contains(const Region *outer, const Region *inner); // NULL is the whole function. Each contains itself
bool region_is_bounded(const Region *region);     // whether the sizes that are known on entry bound its trip count
bool region_may_exit_early(const Region *region); // whether the closed region has a condition
// Whether `size` mentions the index or a computed size of `region`, or of a region inside it.
bool size_depends_on(Size size, const Region *region);
// The definition of `symbol` that is visible in `region`, or NULL if it is not a computed size.
const ComputedSize *graph_find_computed_size(const Graph *graph, Size symbol, const Region *region);

// ---- Building. Each of the first three creates a region in `graph->region`, and makes it the current one.

Region *graph_begin_loop(Graph *graph, Size trip_count);
Region *graph_begin_branch(Graph *graph, Size trip_count, SizeList facts);
Region *graph_begin_mirror(const Region *original);
// Creates a region in `graph->region` with the family and direction of `original`, for rewrites. It has no nodes, facts
// or requirements, and does not become the current one.
Region *graph_copy_region(const Region *original, Size trip_count);
// Makes the parent current. A region may be entered again until it is closed.
void graph_leave_region(Region *region);
void graph_enter_region(Region *region);
// Closes a region that has been left. `condition` may be NULL for true, and must be for a mirror.
Node *graph_close_region(Region *region, Node *condition, LoopVariableList variables);
// Drops the effects of a region that has been left, which then must not be used.
void graph_discard_region(Region *region);

Node *graph_carried(Region *region, DType dtype, const Shape *shape);          // a new variable on each call
Node *graph_loop(Region *region, Node *condition, LoopVariableList variables); // only the node, for rewrites
Node *graph_final(Node *loop, Node *carried);
// The family's trip count is the new first axis. Other axes that vary between iterations are padded to their bounds.
Node *graph_stack(Node *loop, Node *value);
// `node` itself, or its value at the current iteration if it is from a closed region of an open one's family.
Node *graph_import(Node *node);
// The current region, or the one around it, that is of `family`. Reports an error if there is none.
Region *graph_find_open_region(Graph *graph, const Region *family);
// The innermost region that defines a symbol of `size`, among the current one and those around it. Imports the symbols.
Region *graph_find_size_region(Graph *graph, Size size);

static inline int loop_count_variables(const Node *loop) {
    return loop->operand_count / 3;
}
static inline LoopVariable loop_get_variable(Node *const *operands, int index) {
    return (LoopVariable){operands[1 + 3 * index], operands[2 + 3 * index], operands[3 + 3 * index]};
}
LoopVariableList loop_list_variables(const Node *loop);
LoopVariable loop_find_variable(const Node *loop, const Node *carried);
