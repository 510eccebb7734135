// Chooses the form of each update. One that is kept costs the elements that it writes, but its tensor must be stored.
// One that is expanded into a select costs the whole tensor, but can be inlined into its users.
//
// A chain is a sequence of updates and scatters, each of which is the base of the next.
#include "passes/passes.h"

#include "ir/region.h"

#include <stdlib.h>

enum {
    MAX_SKIPPED_UPDATES = 32,  // by one read; bounds compile time
    MAX_FORWARDED_WEIGHT = 96, // of an index, in atoms; bounds compile time
    MAX_EXPANDED_LENGTH = 16,  // empirical: a longer chain of selects is slower than storing the tensor
    MAX_SMALL_ELEMENTS = 64,   // empirical: a tensor that costs no more to rewrite than a separate loop nest
};

static double estimate_elements(const Node *node) {
    return shape_estimate_elements(&node->shape, ~(Axes)0);
}

// ---- Store-to-load forwarding

typedef enum { OVERLAP_NONE, OVERLAP_PARTIAL, OVERLAP_FULL } Overlap;

// Returns how much of `read` is in the region of `update`. If all, sets `*forwarded` to the same read of its values.
static Overlap find_overlap(const Node *update, const IndexMap *read, IndexMap *forwarded) {
    IndexMap unconditional = *read;
    unconditional.conditions = (SizeList){0};
    *forwarded = read == update->map ? map_identity(&read->domain)
                                     : map_compose(update->graph->compiler, &unconditional, update->inverse);
    FOR_EACH (condition, forwarded->conditions)
        if (size_less(condition, size_constant(condition->pool, 0)))
            return OVERLAP_NONE;
    bool is_contained = forwarded->conditions.count == 0;
    for (int d = 0; d < forwarded->rank; d++)
        is_contained &= forwarded->index[d]->weight <= MAX_FORWARDED_WEIGHT;
    forwarded->conditions = read->conditions;
    return is_contained ? OVERLAP_FULL : OVERLAP_PARTIAL;
}

// Whether a later write may overwrite `node` in place. A read of it would have to precede that write.
static bool may_be_overwritten(const Node *node) {
    return node_is_partial_write(node) || node->kind == NODE_CARRIED ||
           (node->kind == NODE_PARAMETER && node->graph->parameters.items[node->parameter].update);
}

// Returns graph_view(source, map), but reads the values that an update wrote, or the chain's root, where it can.
static Node *read_region(Node *source, const IndexMap *map, int max_skipped) {
    Node *version = source;
    for (; version->kind == NODE_UPDATE && max_skipped-- > 0; version = version->operands[0]) {
        IndexMap forwarded;
        Overlap overlap = find_overlap(version, map, &forwarded);
        if (overlap == OVERLAP_PARTIAL)
            break;
        if (overlap == OVERLAP_NONE)
            continue;
        Node *values = graph_view(version->operands[1], &forwarded);
        return version->accumulates ? graph_binary(OP_ADD, read_region(version->operands[0], map, max_skipped), values)
                                    : values;
    }
    return graph_view(may_be_overwritten(version) ? source : version, map);
}

static Node *forward_read(const Node *old, Node *const *operands, void *context) {
    (void)context;
    return old->kind == NODE_VIEW ? read_region(operands[0], old->map, MAX_SKIPPED_UPDATES)
                                  : graph_rebuild(old, operands);
}

// ---- Choosing the updates to keep

typedef struct ChainCounts {
    int length;        // the writes
    int read_count;    // the versions that both a write and something else read
    int strided_count; // the updates that touch most of the base's cache lines, as a column of a narrow matrix does
} ChainCounts;

typedef struct WriteInfo {
    bool is_link;              // it is a scatter, or an update of a minor part of its base
    bool is_in_variable;       // its chain leads from a parameter or a loop's variable to the new value of the same
    ChainCounts before, total; // up to and including this write, and along the longest chain through it
} WriteInfo;

typedef struct UpdateLowering {
    WriteInfo *writes; // by node id, like the next two
    const int *use_counts;
    const bool *is_for_message;
} UpdateLowering;

// Returns the estimated fraction of its base that `update` writes. That is 0 if the region's extents depend on other
// symbols than the base's, since it may then be of any size, whatever the size hints say.
static double estimate_written_fraction(const Node *update) {
    const Node *values = update->operands[1];
    SizeList symbols = {0};
    for (int d = 0; d < update->shape.rank; d++)
        size_collect_symbols(update->shape.sizes[d], &symbols);
    int base_symbol_count = symbols.count;
    for (int p = 0; p < values->shape.rank; p++)
        size_collect_symbols(values->shape.sizes[p], &symbols);
    return symbols.count == base_symbol_count ? estimate_elements(values) / estimate_elements(update) : 0;
}

// Returns the smallest constant stride of the written elements, or the elements in a cache line if that is less.
static double get_min_stride(const Node *update) {
    const Shape *domain = &update->map->domain;
    Size offset = row_major_offset(update->graph->sizes, &update->shape, update->map->index), stride, rest;
    int64_t min_stride = CACHE_LINE / dtype_bytes(update->dtype);
    FOR_EACH_BIT (p, offset->axes)
        if (size_split_linear(offset, size_index((int)p, domain->sizes[p]), &stride, &rest) && size_is_constant(stride))
            min_stride = MIN(min_stride, llabs(stride->constant));
    return (double)min_stride;
}

static void count_chains(const Graph *graph, const UpdateLowering *lowering) {
    FOR_EACH (node, graph->nodes) {
        WriteInfo *write = &lowering->writes[node->id];
        double fraction = node->kind == NODE_UPDATE ? estimate_written_fraction(node) : 0;
        write->is_link = node_is_partial_write(node) && !lowering->is_for_message[node->id] && fraction <= 0.5;
        if (!write->is_link)
            continue;
        int base_id = node->operands[0]->id;
        ChainCounts counts = lowering->writes[base_id].before;
        counts.read_count += counts.length > 0 && lowering->use_counts[base_id] > 1;
        counts.strided_count += fraction > 0 && fraction * get_min_stride(node) > 0.5;
        counts.length++;
        write->before = write->total = counts;
    }
    for (int id = graph->nodes.count - 1; id >= 0; id--) {
        const WriteInfo *write = &lowering->writes[id];
        WriteInfo *base = write->is_link ? &lowering->writes[graph->nodes.items[id]->operands[0]->id] : NULL;
        if (base && write->total.length > base->total.length)
            base->total = write->total;
    }
}

// Returns the version that `node` would overwrite in place: a write's base, or a loop's initial value. Or NULL.
static const Node *get_previous_version(const WriteInfo *writes, const Node *node) {
    if (node->kind == NODE_FINAL)
        return loop_find_variable(node->operands[0], node->operands[1]).initial;
    return writes[node->id].is_link ? node->operands[0] : NULL;
}

static void mark_variable_chain(WriteInfo *writes, const Node *old_value, const Node *new_value) {
    const Node *root = new_value;
    while (root && root != old_value)
        root = get_previous_version(writes, root);
    for (const Node *node = new_value; root && node != root; node = get_previous_version(writes, node))
        writes[node->id].is_in_variable = true;
}

static void mark_variable_chains(const Graph *graph, WriteInfo *writes) {
    FOR_EACH (node, graph->nodes) {
        if (node->kind == NODE_PARAMETER && graph->parameters.items[node->parameter].update)
            mark_variable_chain(writes, node, graph->parameters.items[node->parameter].update);
        for (int i = 0; node->kind == NODE_LOOP && i < loop_count_variables(node); i++) {
            LoopVariable variable = loop_get_variable(node->operands, i);
            mark_variable_chain(writes, variable.carried, variable.next);
            if (node->body->is_branch)
                mark_variable_chain(writes, variable.initial, variable.next);
        }
    }
}

static bool should_keep_update(const Node *update, const WriteInfo *write) {
    if (!write->is_link || !is_enabled(update->graph->compiler, "keep-updates"))
        return false;
    if (write->total.length > MAX_EXPANDED_LENGTH ||
        (write->is_in_variable && (update->region || update->graph->is_loop_body)))
        return true;
    bool is_small = size_interval(shape_count_elements(update->graph->sizes, &update->shape)).max <= MAX_SMALL_ELEMENTS;
    return !is_small && !write->total.strided_count && (write->is_in_variable || write->total.read_count > 1);
}

// A kept update assigns. It replaces its base if that wrote the same region and has no other use.
static Node *lower_update(const Node *old, Node *const *operands, void *context) {
    const UpdateLowering *lowering = context;
    if (old->kind != NODE_UPDATE)
        return graph_rebuild(old, operands);
    if (!should_keep_update(old, &lowering->writes[old->id]))
        return graph_expand_update(old, operands);
    Node *base = operands[0], *values = operands[1];
    if (old->accumulates)
        values = graph_binary(OP_ADD, read_region(base, old->map, MAX_SKIPPED_UPDATES), values);
    if (base->kind == NODE_UPDATE && base->map == old->map && lowering->use_counts[old->operands[0]->id] == 1 &&
        is_enabled(old->graph->compiler, "drop-dead-writes"))
        base = base->operands[0];
    return graph_update(base, values, &(View){*old->map, *old->inverse, 0}, false);
}

static bool has_updates(const Graph *graph) {
    FOR_EACH (node, graph->nodes)
        if (node->kind == NODE_UPDATE)
            return true;
    return false;
}

void lower_updates(Graph *graph) {
    if (!has_updates(graph))
        return;
    if (is_enabled(graph->compiler, "forward-updates"))
        graph_rewrite(graph, forward_read, NULL);
    UpdateLowering lowering = {NEW_ARRAY(graph->compiler, WriteInfo, graph->nodes.count), graph_count_uses(graph),
                               graph_find_message_nodes(graph)};
    count_chains(graph, &lowering);
    mark_variable_chains(graph, lowering.writes);
    graph_rewrite(graph, lower_update, &lowering);
}
