// Looks through the views and casts of a product's factors.
#include "passes/quantize/factors.h"

#include "passes/quantize/packed_matrix.h"

bool is_widening_cast(const Node *node) {
    if (node->kind != NODE_POINTWISE || node->op != OP_CAST)
        return false;
    DType from = node->operands[0]->dtype;
    return dtype_is_float(from) == dtype_is_float(node->dtype) && dtype_bytes(from) < dtype_bytes(node->dtype);
}

Factor resolve_factor(Node *node) {
    Factor factor = {node, map_identity(&node->shape), 0};
    while (is_widening_cast(factor.source) ||
           (factor.source->kind == NODE_VIEW && !factor.source->map->conditions.count)) {
        if (factor.source->kind == NODE_VIEW)
            factor.map = map_compose(node->graph->compiler, &factor.map, factor.source->map);
        factor.source = factor.source->operands[0];
    }
    for (int d = 0; d < factor.map.rank; d++)
        factor.axes |= factor.map.index[d]->axes;
    return factor;
}

int find_enumerated_axis(const Factor *factor, int axis) {
    Size extent = factor->map.domain.sizes[axis];
    int found = -1;
    for (int d = 0; d < factor->map.rank; d++) {
        if (!(factor->map.index[d]->axes & AXIS(axis)))
            continue;
        if (found >= 0 || factor->map.index[d] != size_index(axis, extent) || factor->source->shape.sizes[d] != extent)
            return -1;
        found = d;
    }
    return found;
}

// The result has no axis of the other factor, so that the products of one input share it.
Node *split_into_blocks(const Factor *factor, int term_axis, IndexMap *block_map) {
    Graph *graph = factor->source->graph;
    const Shape *product = &factor->map.domain;
    Size length = size_constant(graph->sizes, QUANTIZED_BLOCK_LENGTH);
    Size block_count = size_div(product->sizes[term_axis], length);
    IndexMap split = {.rank = product->rank};
    *block_map = (IndexMap){.domain = *product};
    block_map->domain.sizes[term_axis] = block_count;
    for (int p = 0; p < product->rank; p++) {
        split.index[p] = size_constant(graph->sizes, 0);
        if (p == term_axis || !(factor->axes & AXIS(p)))
            continue;
        split.index[p] = size_index(split.domain.rank, product->sizes[p]);
        shape_append(&split.domain, product->sizes[p]);
        block_map->index[block_map->rank++] = size_index(p, product->sizes[p]);
    }
    block_map->index[block_map->rank++] = size_index(term_axis, block_count);
    split.index[term_axis] = size_add(size_mul(size_index(split.domain.rank, block_count), length),
                                      size_index(split.domain.rank + 1, length));
    shape_append(&split.domain, block_count);
    shape_append(&split.domain, length);
    IndexMap map = map_compose(graph->compiler, &split, &factor->map);
    return graph_view(factor->source, &map);
}

int find_term_axis(const Node *node) {
    if (node->kind != NODE_REDUCE || node->op != OP_ADD || __builtin_popcount(node->axes) != 1 ||
        node->operands[0]->shape.rank == MAX_RANK)
        return -1;
    int axis = __builtin_ctz(node->axes);
    Size extent = node->operands[0]->shape.sizes[axis];
    return size_is_constant(extent) && extent->constant > 0 && extent->constant % QUANTIZED_BLOCK_LENGTH == 0 ? axis
                                                                                                              : -1;
}
