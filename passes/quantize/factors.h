// Looks through the views and casts of a product's factors.
#pragma once

#include "ir/graph.h"

// A factor as a view of `source`, through widening casts.
typedef struct Factor {
    Node *source;
    IndexMap map; // from the product's index to the source's, without conditions
    Axes axes;    // of the product, along which the factor varies
} Factor;

bool is_widening_cast(const Node *node); // it changes no value
Factor resolve_factor(Node *node);
// Returns the one axis of the source that `axis` of the product enumerates completely, or -1.
int find_enumerated_axis(const Factor *factor, int axis);
// Returns the factor as [its axes other than `term_axis`..., blocks, QUANTIZED_BLOCK_LENGTH], in the source's dtype.
// Sets `*block_map` to the map to its leading axes, from the product's shape with blocks along `term_axis`.
Node *split_into_blocks(const Factor *factor, int term_axis, IndexMap *block_map);
// The axis of a sum along one axis that is a whole number of blocks, or else -1.
int find_term_axis(const Node *node);
