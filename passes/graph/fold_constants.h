// Constant folding: nodes that depend only on literals, such as bound weights, are computed at compile time.
#pragma once

#include "ir/graph.h"

// Skips views, which are free, nodes much larger than their literals, and nodes beyond the limit on total work.
void fold_constants(Graph *graph);
// Returns `node` as a literal if it is a small constant expression, or else `node` itself.
Node *fold_small_constant(Node *node);
bool is_foldable(const Node *node); // a literal, or a short expression of literals
// Returns the literal for `node`, which must depend on no parameter or run-time size.
Node *fold_constant(Node *node);
