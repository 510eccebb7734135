// Batching (vectorization over an index): from a node that is computed for one value of an index symbol, builds the
// node that has all of its values along a new leading axis. With t in [0, T):
//
//     %0: f32[4] = view x[t, i0]           %3: f32[T, 4] = x
//     %1: f32[4] = exp %0            =>    %4: f32[T, 4] = exp %3
//     %2: f32[()] = reduce_add %1          %5: f32[T] = reduce_add %4 over i1
//
// A node is *varying* if it mentions the symbol or a computed size whose value is varying, was given to
// batcher_bind(), or has a varying operand. All other nodes are invariant, and are computed once. Results are cached by
// node id, so a Batcher is invalid after graph_rewrite().
#pragma once

#include "ir/graph.h"

typedef struct Batcher Batcher;

// `symbol` ranges over [0, extent). Nodes with an id below `first_node_id` must be invariant, and are not visited.
Batcher *batcher_new(Graph *graph, Size symbol, Size extent, int first_node_id);
// Declares `node` varying, with the batched form `batched`, or with none if that is NULL. Call it before building the
// batched form of any user of `node`.
void batcher_bind(Batcher *batcher, const Node *node, Node *batched);

// Also true for an invariant result of a loop that has varying nodes.
bool batcher_is_varying(Batcher *batcher, const Node *node);
// The node that prevents batching `node`, or NULL if there is none. It is `node` or a transitive operand that is bound
// to NULL or has a varying shape, or a varying loop that has a varying trip count or is not from a trace.
const Node *batcher_find_unbatchable(Batcher *batcher, const Node *node);
static inline bool batcher_can_batch(Batcher *batcher, const Node *node) {
    return !batcher_find_unbatchable(batcher, node);
}

// Each requires batcher_can_batch().

// Returns a node of shape [extent, *node->shape]. An invariant node is broadcast.
Node *batch_node(Batcher *batcher, Node *node);
// Returns the sum of batch_node() over its first axis. The sum is merged into contractions and scatters, so a weight's
// gradient is not materialized for each value of the symbol.
Node *batch_sum(Batcher *batcher, Node *node);

// ---- Traces. The effects and loops that a graph gains during a trace stand for those of every value of the symbol.
// A batcher may have several traces, such as a function and later its gradient. No varying node is built between them.

void batcher_begin_trace(Batcher *batcher);
// Replaces the trace's checks, computed sizes and loops by batched ones. A check fails if it does for any value of the
// symbol. Reports a compile error if one of them or of `results` can't be batched.
void batcher_end_trace(Batcher *batcher, NodeList results);
