// The legality and the memory budget of loop fission.
#include "passes/graph/loops/fission.h"

enum {                            // empirical
    MAX_ROW_GROWTH = 16,          // an LSTM's gates are 4 times its state, which may be 4 times its input
    MIN_ARITHMETIC_INTENSITY = 4, // multiplications for each element that a batched product must store or load
};

// The elements that the loop reads or writes at its index, in tensors from outside.
static double estimate_row_elements(const LoopInfo *loop) {
    double elements = 0;
    FOR_EACH (node, loop->nodes) {
        if (node->kind == NODE_VIEW && node->operands[0]->region != loop->region &&
            node_mentions_region(node, loop->region))
            elements += estimate_distinct_elements(node);
    }
    FOR_EACH (result, loop->results)
        if (result->kind == NODE_STACK)
            elements += node_estimate_elements(result->operands[1]);
    return elements;
}

// Whether the trip count is an extent of a tensor that the loop reads or stacks. Otherwise it may be of any size.
static bool is_trip_count_an_extent(const LoopInfo *loop) {
    FOR_EACH (result, loop->results)
        if (result->kind == NODE_STACK)
            return true;
    FOR_EACH (node, loop->nodes)
        for (int p = 0; node->kind == NODE_VIEW && p < node->map->rank; p++)
            if (size_depends_on(node->map->index[p], loop->region) &&
                size_is_at_most(loop->region->trip_count, node->operands[0]->shape.sizes[p]))
                return true;
    return false;
}

bool begin_fission(Fission *fission, const LoopInfo *loop) {
    if (!loop_fills_stacks(loop))
        return false;
    *fission = (Fission){loop, is_trip_count_an_extent(loop) ? MAX_ROW_GROWTH * estimate_row_elements(loop) : 0};
    return true;
}

bool can_batch_node(const Fission *fission, const Node *node) {
    const LoopInfo *loop = fission->loop;
    if (node_is_control_flow(node) || node_is_partial_write(node) || node->shape.rank == MAX_RANK ||
        shape_depends_on(&node->shape, loop->region))
        return false;
    for (int i = 0; i < node->operand_count; i++)
        if (node->operands[i]->shape.rank == MAX_RANK || shape_depends_on(&node->operands[i]->shape, loop->region))
            return false;
    SizeList symbols = collect_index_symbols(node);
    FOR_EACH (symbol, symbols)
        if (symbol != loop->region->index && size_depends_on(symbol, loop->region))
            return false;
    bool may_rely_on_effects = loop->region->requirements.count || loop->has_checks;
    return !may_rely_on_effects || !node_mentions_region(node, loop->region) || node_is_always_in_range(node);
}

bool is_row_storable(const Fission *fission, const Node *node) {
    return node_estimate_elements(node) <= fission->max_row_elements;
}

bool is_compute_bound_product(const Fission *fission, const Node *node) {
    if (!node_is_product(node))
        return false;
    double varying_elements = 0;
    for (int i = 0; i < 2; i++)
        if (node->operands[i]->region == fission->loop->region)
            varying_elements += estimate_distinct_elements(node->operands[i]);
    return node_estimate_elements(node) >= MIN_ARITHMETIC_INTENSITY * varying_elements;
}

Batcher *create_loop_batcher(const Fission *fission) {
    const LoopInfo *loop = fission->loop;
    return batcher_new(loop->node->graph, loop->region->index, loop->region->trip_count, loop->nodes.items[0]->id);
}
