// Assigns each run-time size a size hint, for the cost models.
//
// A schedule for large tensors also works well for small ones, since tile sizes are computed at run time. A schedule
// for small tensors would forgo parallelism and cache blocking. So each hint is the largest value that keeps every
// tensor within its element budget.
#include "ir/region.h"
#include "passes/passes.h"

#include <math.h>

static const double PARAMETER_BUDGET = 1 << 22, VALUE_BUDGET = 1 << 23, CONTRACTION_BUDGET = 1 << 26; // empirical
enum { MIN_HINT = 256, MIN_BATCH_HINT = 2, MAX_BATCH_HINT = 256, MAX_CHANNELS = 4 }; // empirical; 4 is RGBA
enum { WINDOW_HINT = 3, MAX_FILTER_WIDTH = 7 };                                      // of common convolutions
enum { PROBE_HINT = MIN_HINT / 2 }; // small, since a hint is clamped to the size's asserted bound

static double get_element_budget(const Node *node) {
    if (node->kind == NODE_PARAMETER)
        return PARAMETER_BUDGET;
    bool may_be_contraction = node->kind == NODE_VIEW || node_is_multiply(node);
    return may_be_contraction ? CONTRACTION_BUDGET : VALUE_BUDGET;
}

static bool contains_size(SizeList sizes, Size target) {
    FOR_EACH (size, sizes)
        if (size == target)
            return true;
    return false;
}

// Whether `dim` is the width of a sliding window: a view indexes one axis by the sum of a window's position and an
// offset below `dim`, and there are fewer positions for a greater `dim`.
static bool is_window_width(const Graph *graph, Size dim) {
    FOR_EACH (node, graph->nodes) {
        const Shape *shape = &node->shape;
        for (int d = 0; node->kind == NODE_VIEW && d < node->operands[0]->shape.rank; d++) {
            bool has_offsets = false, has_positions = false;
            FOR_EACH_BIT (p, node->map->index[d]->axes) {
                SizeList symbols = {0};
                size_collect_symbols(shape->sizes[p], &symbols);
                has_offsets |= shape->sizes[p] == dim;
                has_positions |= shape->sizes[p] != dim && contains_size(symbols, dim) &&
                                 (symbols.count > 1 || size_is_constant(node->operands[0]->shape.sizes[d]));
            }
            if (has_offsets && has_positions)
                return true;
        }
    }
    return false;
}

// Whether `shape` has run-time channels and last axes as short as a convolution's window: it has weights, not images.
static bool is_filter_bank(const Graph *graph, const Shape *shape) {
    for (int p = MAX(shape->rank - 2, 2); p < shape->rank; p++) {
        Size extent = shape->sizes[p];
        if (size_is_constant(extent) ? extent->constant > MAX_FILTER_WIDTH : !is_window_width(graph, extent))
            return false;
    }
    return shape->rank > 2 && !size_is_constant(shape->sizes[1]);
}

static bool counts_iterations(const Region *region, Size dim) {
    SizeList symbols = {0};
    if (region->trip_count && !region->is_branch)
        size_collect_symbols(region->trip_count, &symbols);
    return contains_size(symbols, dim);
}

// Whether `dim` counts images or variable-length sequences. A batch is often too small to rely on for parallelism.
static bool is_batch(const Graph *graph, Size dim) {
    bool is_leading = false;
    FOR_EACH (node, graph->nodes) {
        const Shape *shape = &node->shape;
        if (node->kind == NODE_LOOP && counts_iterations(node->body, dim))
            return false;
        if (node->kind != NODE_PARAMETER && node->kind != NODE_GATHER) // an embedding represents its tokens
            continue;
        SizeList inner_symbols = {0};
        for (int p = 1; p < shape->rank; p++)
            size_collect_symbols(shape->sizes[p], &inner_symbols);
        if (node->kind == NODE_PARAMETER &&
            (contains_size(inner_symbols, dim) || (shape->sizes[0] == dim && is_filter_bank(graph, shape))))
            return false;
        bool is_image =
            shape->rank == 3 && size_is_constant(shape->sizes[2]) && shape->sizes[2]->constant <= MAX_CHANNELS;
        is_leading |= shape->rank > (inner_symbols.count > 0 && !is_image ? 2 : 3) && shape->sizes[0] == dim;
    }
    return is_leading;
}

static double estimate_elements(const Node *node, SizeList dims, int64_t hint) {
    FOR_EACH (dim, dims)
        size_set_hint(dim, hint);
    return shape_estimate_elements(&node->shape, ~(Axes)0);
}

// Lowers `hints` for the sizes in the shape of `node` to the common value at which it fits its element budget.
static void limit_hints(const Node *node, SizeList dims, double *hints) {
    SizeList symbols = {0};
    for (int p = 0; p < node->shape.rank; p++)
        size_collect_symbols(node->shape.sizes[p], &symbols);
    if (symbols.count == 0)
        return;
    double elements = estimate_elements(node, dims, PROBE_HINT);
    double degree = round(log2(estimate_elements(node, dims, (int64_t)2 * PROBE_HINT) / elements));
    for (int i = 0; i < dims.count && degree >= 1; i++)
        if (contains_size(symbols, dims.items[i]))
            hints[i] = MIN(hints[i], PROBE_HINT * pow(get_element_budget(node) / elements, 1 / degree));
}

// A size that is the extent of two axes of one tensor is below 2^30, or that tensor would reach SIZE_LIMIT. This lets
// index arithmetic, such as the distance between two positions, use 32-bit lanes.
static void bound_squared_sizes(Graph *graph, const Node *node) {
    const Shape *shape = &node->shape;
    for (int p = 0; p < shape->rank; p++) {
        for (int q = 0; q < p; q++) {
            Size size = shape->sizes[p];
            if (size != shape->sizes[q] || size->is_computed || !size_as_atom(size))
                continue;
            Message message = {node->span, .text = "a tensor with two axes of size {} is too large"};
            APPEND(graph->compiler, message.values, size);
            graph_require(graph, size_plus(size_times(size, -1), (1 << 30) - 1), message);
        }
    }
}

// Doubles the hint of `batches` while every dynamic tensor is too small to parallelize: at most 1/16 of its budget.
static void enlarge_batches(const Graph *graph, SizeList batches) {
    for (int64_t hint = 2 * MIN_BATCH_HINT; hint <= MAX_BATCH_HINT && batches.count > 0; hint *= 2) {
        FOR_EACH (node, graph->nodes)
            if (shape_count_dynamic_dims(&node->shape, ~(Axes)0) > 0 &&
                shape_estimate_elements(&node->shape, ~(Axes)0) > get_element_budget(node) / 16)
                return;
        FOR_EACH (batch, batches)
            size_set_hint(batch, hint);
    }
}

// A loop's index is estimated at its middle iteration. Outer loops go first, since a trip count may use their indices.
static void assign_index_hints(const Graph *graph) {
    for (int id = graph->nodes.count - 1; id >= 0; id--) {
        const Node *node = graph->nodes.items[id];
        if (node->kind != NODE_LOOP || node->body->family != node->body || node->body->is_branch)
            continue;
        const Region *body = node->body;
        size_set_hint(body->index, region_is_bounded(body) ? (int64_t)size_estimate(body->trip_count) / 2 : MIN_HINT);
    }
}

void assign_size_hints(Graph *graph) {
    Compiler *c = graph->compiler;
    SizeList dims = {0}, batches = {0};
    FOR_EACH (dim, graph->dims) {
        if (is_window_width(graph, dim) && is_enabled(c, "window-hints")) {
            size_set_hint(dim, WINDOW_HINT);
            continue;
        }
        SizeList *list = is_batch(graph, dim) ? &batches : &dims;
        APPEND(c, *list, dim);
        size_set_hint(dim, MIN_BATCH_HINT);
    }
    double *hints = NEW_ARRAY(c, double, dims.count);
    for (int i = 0; i < dims.count; i++)
        hints[i] = PARAMETER_BUDGET;
    for (int id = 0; id < graph->nodes.count; id++) {
        limit_hints(graph->nodes.items[id], dims, hints);
        if (!graph->nodes.items[id]->region)
            bound_squared_sizes(graph, graph->nodes.items[id]);
    }
    for (int i = 0; i < dims.count; i++)
        size_set_hint(dims.items[i], (int64_t)exp2(round(log2(MAX(hints[i], MIN_HINT)))));
    enlarge_batches(graph, batches);
    FOR_EACH (computed, graph->computed_sizes)
        size_set_hint(computed.symbol, (int64_t)size_estimate(size_upper_bound(computed.symbol)));
    assign_index_hints(graph);
}
