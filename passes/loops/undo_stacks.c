// An undo log for a loop that writes a parameter at indices that depend on data, which no bounding box can predict.
// Each iteration stores the offsets and the old values of the elements that it writes, in two more stacks.
#include "passes/loops/loops.h"

enum { MIN_SAVING = 16 }; // empirical: the elements that a copy has, for each one that an iteration logs

static bool mentions_computed_size(Size size, const Region *region) {
    SizeList symbols = {0};
    size_collect_symbols(size, &symbols);
    FOR_EACH (symbol, symbols)
        if (symbol != region->index && size_depends_on(symbol, region))
            return true;
    return false;
}

bool should_log_write(const Region *region, const Node *write) {
    if (write->kind != NODE_SCATTER && write->kind != NODE_UPDATE)
        return false;
    const Shape *shape = &write->operands[1]->shape;
    for (int p = 0; p < shape->rank; p++)
        if (size_depends_on(shape->sizes[p], region) || !size_is_nonnegative(shape->sizes[p]))
            return false;
    bool depends_on_data = write->kind == NODE_SCATTER;
    for (int d = 0; !depends_on_data && d < write->map->rank; d++)
        depends_on_data = mentions_computed_size(write->map->index[d], region);
    // The trip count of a loop that exits early may be far more than it runs.
    bool has_log_size =
        region->is_branch || (region_is_bounded(region) && !region_may_exit_early(region) && !region->is_reversed);
    double logged_elements = shape_estimate_elements(shape, ~(Axes)0);
    if (has_log_size && size_is_constant(region->trip_count))
        logged_elements *= MAX((double)region->trip_count->constant / 4, 1);
    return depends_on_data && has_log_size && shape->rank < MAX_RANK &&
           MIN_SAVING * logged_elements <= shape_estimate_elements(&write->shape, ~(Axes)0) &&
           is_enabled(write->graph->compiler, "log-loop-writes");
}

Node *build_written_offsets(const Node *write) {
    Graph *graph = write->graph;
    const Shape *shape = &write->operands[1]->shape;
    if (write->kind == NODE_UPDATE)
        return graph_index(graph, shape, row_major_offset(graph->sizes, &write->shape, write->map->index));
    Node *zero = graph_splat(graph, DTYPE_I64, shape, (Scalar){0}), *offsets = zero;
    Node *is_in_range = graph_splat(graph, DTYPE_BOOL, shape, (Scalar){.i = true});
    for (int d = 0; d < write->shape.rank; d++) {
        Node *index = write->operands[2 + d], *extent = graph_index(graph, shape, write->shape.sizes[d]);
        offsets = graph_binary(OP_ADD, graph_binary(OP_MUL, offsets, extent), index);
        is_in_range =
            graph_binary(OP_AND, is_in_range,
                         graph_binary(OP_AND, graph_binary(OP_LE, zero, index), graph_binary(OP_LT, index, extent)));
    }
    return graph_select(is_in_range, offsets, graph_splat(graph, DTYPE_I64, shape, (Scalar){.i = UNWRITTEN_OFFSET}));
}

Node *build_overwritten_values(const Node *write) {
    return write->kind == NODE_UPDATE
               ? graph_view(write->operands[0], write->map)
               : graph_gather(write->operands[0], &write->operands[1]->shape, write->operands + 2);
}
