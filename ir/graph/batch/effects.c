// Traces, and the images of their effects: checks, prints, computed sizes and effectful loops.
#include "ir/graph/batch/internal.h"

#include <limits.h>

static _Noreturn void report_unbatchable(const Batcher *batcher, Span span) {
    fail_at(batcher->graph->compiler, span,
            "vmap needs the same shapes and trip counts for every example, but here they depend on an example's "
            "values; use torch.where");
}

// ---- Checks

// The index of the first false element of the bool[extent] `conditions`.
static Node *find_first_failure(const Batcher *batcher, Node *conditions) {
    Node *indices = graph_index(batcher->graph, &conditions->shape, size_index(0, batcher->extent));
    Node *last_index = graph_index(batcher->graph, &conditions->shape, size_plus(batcher->extent, -1));
    return graph_reduce(OP_MIN, graph_select(conditions, last_index, indices), AXIS(0));
}

static Node *gather_row(Node *batched, Node *index) {
    IndexMap row = map_identity((Shape[]){shape_drop_axes(&batched->shape, AXIS(0))});
    Node *indices[MAX_RANK] = {graph_view(index, &(IndexMap){.domain = row.domain})};
    for (int p = 0; p < row.rank; p++)
        indices[p + 1] = graph_index(index->graph, &row.domain, row.index[p]);
    return graph_gather(batched, &row.domain, indices);
}

Message build_message_image(Batcher *batcher, Message message, const Region *region, Node *conditions) {
    Compiler *c = batcher->graph->compiler;
    Message image = {message.span, .text = message.text};
    FOR_EACH (size, message.values) {
        if (get_size_dependence(batcher, size, region) == VARYING)
            return message_without_values(c, &message);
        APPEND(c, image.values, get_size_image(batcher, size, region));
    }
    FOR_EACH (piece, message.pieces) {
        if (piece.value && !batcher_can_batch(batcher, piece.value))
            return message_without_values(c, &message);
        bool is_varying = get_node_dependence(batcher, piece.value) == VARYING;
        piece.value = piece.value ? get_image(batcher, piece.value) : NULL;
        if (is_varying)
            piece.value = gather_row(piece.value, find_first_failure(batcher, conditions));
        APPEND(c, image.pieces, piece);
    }
    return image;
}

static void batch_check(Batcher *batcher, Check *check) {
    Region *region = check->region;
    batcher->graph->region = check->region = get_region_image(batcher, region);
    Node *conditions = batch_node(batcher, check->condition), *mask = get_execution_mask(batcher, region);
    if (mask)
        conditions = graph_binary(OP_OR, conditions, graph_unary(OP_NOT, mask));
    bool is_varying = get_node_dependence(batcher, check->condition) == VARYING;
    check->condition = is_varying ? graph_reduce(OP_MIN, conditions, AXIS(0)) : get_image(batcher, check->condition);
    check->message = build_message_image(batcher, check->message, region, conditions);
}

static void batch_print(Batcher *batcher, Print *print) {
    Region *region = print->region;
    batcher->graph->region = print->region = get_region_image(batcher, region);
    if (get_node_dependence(batcher, print->value) == VARYING || get_execution_mask(batcher, region))
        fail(batcher->graph->compiler, "a function under vmap cannot print per-example values; print its result");
    print->value = print->value ? get_image(batcher, print->value) : NULL;
}

// ---- Computed sizes

static void remove_symbol(SizeList *symbols, Size removed) {
    int kept_count = 0;
    FOR_EACH (symbol, *symbols)
        if (symbol != removed)
            symbols->items[kept_count++] = symbol;
    symbols->count = kept_count;
}

// No image mentions a dependent computed size, but a later trace may import it into a mirror region.
static void take_computed_sizes(Batcher *batcher) {
    Graph *graph = batcher->graph;
    int kept_count = 0;
    FOR_EACH (computed, graph->computed_sizes) {
        if (!batcher_is_varying(batcher, computed.value) && !is_region_copied(batcher, computed.region)) {
            graph->computed_sizes.items[kept_count++] = computed;
            continue;
        }
        APPEND(graph->compiler, batcher->computed_sizes, computed);
        if (computed.region && !is_region_copied(batcher, computed.region))
            remove_symbol(&computed.region->symbols, computed.symbol);
    }
    graph->computed_sizes.count = kept_count;
}

// ---- Traces

void batcher_begin_trace(Batcher *batcher) {
    Graph *graph = batcher->graph;
    APPEND(graph->compiler, batcher->traces,
           (Trace){graph->region_count, INT_MAX, graph->checks.count, graph->prints.count});
    batcher->next_node_id = graph->nodes.count;
    FOR_EACH (computed, batcher->computed_sizes)
        APPEND(graph->compiler, graph->computed_sizes, computed);
    batcher->computed_sizes.count = 0;
}

static NodeList collect_roots(Batcher *batcher, Trace trace, NodeList results) {
    Graph *graph = batcher->graph;
    NodeList roots = {0};
    FOR_EACH (result, results)
        APPEND(graph->compiler, roots, result);
    for (int i = trace.first_check; i < graph->checks.count; i++)
        APPEND(graph->compiler, roots, graph->checks.items[i].condition);
    FOR_EACH (loop, graph->effectful_loops)
        APPEND(graph->compiler, roots, loop);
    return roots;
}

static void verify_batchable(Batcher *batcher, NodeList roots) {
    FOR_EACH (root, roots) {
        const Node *cause = batcher_find_unbatchable(batcher, root);
        if (cause)
            report_unbatchable(batcher, cause->kind == NODE_LOOP ? cause->body->span : cause->span);
    }
    for (const Region *region = batcher->graph->region; region; region = region->parent)
        FOR_EACH (requirement, region->requirements)
            if (get_size_dependence(batcher, requirement.nonnegative, region) ||
                get_message_dependence(batcher, &requirement.message, region))
                report_unbatchable(batcher, requirement.message.span);
}

void batcher_end_trace(Batcher *batcher, NodeList results) {
    Graph *graph = batcher->graph;
    Region *current = graph->region;
    LAST(batcher->traces).end_region_id = graph->region_count;
    Trace trace = LAST(batcher->traces);
    analyze_new_nodes(batcher);
    NodeList roots = collect_roots(batcher, trace, results);
    verify_batchable(batcher, roots);
    build_images(batcher, roots);
    for (int i = trace.first_check; i < graph->checks.count; i++)
        batch_check(batcher, &graph->checks.items[i]);
    for (int i = trace.first_print; i < graph->prints.count; i++)
        batch_print(batcher, &graph->prints.items[i]);
    for (int i = 0; i < graph->effectful_loops.count; i++)
        graph->effectful_loops.items[i] = get_region_image(batcher, graph->effectful_loops.items[i]->body)->node;
    take_computed_sizes(batcher);
    graph->region = current;
}
