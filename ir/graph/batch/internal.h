// What the parts of the batching transform share.
#pragma once

#include "ir/batch.h"
#include "ir/region.h"

// How a node depends on the batcher's symbol, in increasing order. Its *image* is the node that replaces it.
typedef enum {
    INDEPENDENT, // it is its own image
    UNIFORM,     // it has one value, but comes from a loop that is copied. Its image has the same rank
    VARYING,     // its image has a leading batch axis
} BatchDependence;

typedef struct NodeState {
    BatchDependence dependence;
    bool is_bound;
    const Node *unbatchable; // see batcher_find_unbatchable()
    Node *image, *sum;       // NULL until built
} NodeState;

// The regions whose ids are in [first_region_id, end_region_id) were created during the trace.
typedef struct Trace {
    int first_region_id, end_region_id;
    int first_check, first_print;
} Trace;

struct Batcher {
    Graph *graph;
    Size symbol, extent;
    int next_node_id;                     // the first node that the analysis has yet to visit
    Map node_states;                      // by node id; only for nodes that are not INDEPENDENT
    Map dependent_regions, region_images; // by region id
    LIST(Trace) traces;
    LIST(ComputedSize) computed_sizes; // the dependent ones, which the graph has only during a trace
};

// ---- analysis.c

void analyze_new_nodes(Batcher *batcher);
NodeState *find_node_state(const Batcher *batcher, const Node *node); // NULL if it is INDEPENDENT
BatchDependence get_node_dependence(const Batcher *batcher, const Node *node);
// The definition that is visible in `region`, if `symbol` is a computed size. Otherwise NULL.
const ComputedSize *find_computed_size(const Batcher *batcher, Size symbol, const Region *region);
BatchDependence get_symbol_dependence(const Batcher *batcher, Size symbol, const Region *region);
BatchDependence get_size_dependence(const Batcher *batcher, Size size, const Region *region);
BatchDependence get_message_dependence(const Batcher *batcher, const Message *message, const Region *region);
bool is_region_copied(const Batcher *batcher, const Region *region);

// ---- nodes.c

// Builds the images of `roots` and of what they need, in the order of the original nodes.
void build_images(Batcher *batcher, NodeList roots);
Node *get_image(Batcher *batcher, Node *node);
Size get_size_image(Batcher *batcher, Size size, const Region *region); // of a size that is not VARYING
Node *materialize_indices(Batcher *batcher, const Node *node);
// Sets `indices` to the batched indices of a gather or a scatter.
void batch_indices(Batcher *batcher, const Node *node, Node **indices);

// ---- loops.c

Region *get_region_image(Batcher *batcher, Region *region);
// The bool[extent] of the values of the symbol for which `region` is executing, or NULL if it is for all of them.
Node *get_execution_mask(Batcher *batcher, const Region *region);
Node *build_loop_image(Batcher *batcher, const Node *loop);
Node *build_stack_image(Batcher *batcher, const Node *stack);

// ---- effects.c

// The values are those of the first index at which the bool[extent] `conditions` is false. It may be NULL if no node of
// the message is VARYING.
Message build_message_image(Batcher *batcher, Message message, const Region *region, Node *conditions);
