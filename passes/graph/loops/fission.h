// Loop fission: work that isn't part of a loop's recurrence moves out of it, and is batched over all the iterations.
#pragma once

#include "ir/batch.h"
#include "passes/graph/loops/analysis.h"

// What hoist.c and sink.c both know about a loop.
typedef struct Fission {
    const LoopInfo *loop;
    // The most elements that a new tensor may have for each iteration. It is proportional to those that the loop
    // already reads or writes by its index, so that a loop in constant memory stays so.
    double max_row_elements;
} Fission;

// Returns false if nothing may move out of `loop`.
bool begin_fission(Fission *fission, const LoopInfo *loop);
// Whether the node, which is in the loop, has a batched form that is valid outside it, if its operands have.
bool can_batch_node(const Fission *fission, const Node *node);
bool is_row_storable(const Fission *fission, const Node *node);
// Whether `node` is a product that does several multiplications for each element that varies between iterations.
bool is_compute_bound_product(const Fission *fission, const Node *node);
// A batcher over the loop's index. The builders' current region must be the loop's while it is used.
Batcher *create_loop_batcher(const Fission *fission);
