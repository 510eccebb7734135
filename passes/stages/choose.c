// The inlining heuristic. A node becomes a stage if it must be stored, or if inlining would recompute it many times. A
// stage costs little, since fusion may still keep its output in registers.
#include "passes/stages/choose.h"

enum {
    INLINE_THRESHOLD = 4,           // empirical: the issue slots that cost as much to recompute as to load
    EXPANDED_INLINE_THRESHOLD = 14, // likewise, for a value with over twice the elements of its largest source
    MAX_USES = 48,                  // bounds code size and compile time
    MAX_STAGE_COST = 600,           // in issue slots; instruction selection takes superlinear time
    MAX_INDEX_WEIGHT = 96,          // in atoms; bounds the time spent on size algebra
    MAX_GUARD_DEPTH = 3,            // each guarded path is inlined separately, so nested `cat`s double the code
    MAX_STACKED_PATH_COST = 24,     // empirical, as are the next two: see is_expensive_stacked_part()
    MIN_STACKED_ELEMENTS = 5,       // fewer are unrolled, and stored interleaved
    MAX_STACKED_ELEMENTS = 64,
};

// One path from a stage to a node that is inlined into it.
typedef struct NodeUse {
    const Node *stage;
    const Size *index;
    double evaluations;
    int guard_depth; // the number of views with conditions on the path
} NodeUse;

typedef struct NodeCost {
    int cost;               // issue slots to compute an element from stages and inputs
    int arithmetic_cost;    // the part of `cost` that is not loads
    int path_cost;          // of the most expensive dependence chain of inlinable nodes that ends here
    double source_elements; // of the largest of those stages and inputs
    int inlined_cost;       // for a stage: the cost of everything inlined into it so far
    LIST(NodeUse) uses;
} NodeCost;

typedef struct Inliner {
    NodeCost *costs; // by node id
    bool *is_stage;
    const bool *is_for_message;
    const Target *target;
} Inliner;

static bool is_inlinable(const Node *node) {
    return node->kind == NODE_POINTWISE || node->kind == NODE_VIEW || node->kind == NODE_GATHER;
}

bool is_forced_stage(const Node *node) {
    return node->kind == NODE_POINTWISE && node->op == OP_MATERIALIZE && is_inlinable(node->operands[0]) &&
           !is_forced_stage(node->operands[0]);
}

static int get_operation_cost(const Node *node) {
    if (node->kind == NODE_GATHER)
        return 2;
    if (node->kind != NODE_POINTWISE)
        return node->kind == NODE_VIEW && node->map->conditions.count > 0;
    bool widens = node->op == OP_CAST && dtype_bytes(node->dtype) > dtype_bytes(node->operands[0]->dtype);
    return widens || node->op == OP_NEG ? 0 : op_info[node->op].cost;
}

static int get_load_cost(const Node *node) {
    return node->dtype == DTYPE_BOOL ? 2 : 1; // a mask is widened and compared
}

static int get_inline_threshold(const Inliner *inliner, const Node *node) {
    bool is_expanded = estimate_elements(node) > 2 * inliner->costs[node->id].source_elements;
    return inliner->target->spare_issue_slots + (is_expanded ? EXPANDED_INLINE_THRESHOLD : INLINE_THRESHOLD);
}

// Requires the costs of the node's operands. An operand that is likely to become a stage counts as one load.
static void compute_node_cost(Inliner *inliner, const Node *node, const int *use_counts) {
    NodeCost *node_cost = &inliner->costs[node->id];
    if (!is_inlinable(node)) {
        bool is_stored = node->kind != NODE_SPLAT && node->kind != NODE_INDEX;
        *node_cost = (NodeCost){.cost = is_stored ? get_load_cost(node) : 0,
                                .source_elements = is_stored ? estimate_elements(node) : 0};
        return;
    }
    node_cost->cost = node_cost->arithmetic_cost = get_operation_cost(node);
    for (int i = 0; i < node->operand_count; i++) {
        const Node *operand = node->operands[i];
        NodeCost operand_cost = inliner->costs[operand->id];
        if (i > 0 && operand == node->operands[i - 1])
            continue;
        node_cost->path_cost = MAX(node_cost->path_cost, operand_cost.path_cost + get_operation_cost(node));
        bool is_shared = use_counts[operand->id] > 1 && operand_cost.cost > get_inline_threshold(inliner, operand);
        bool is_repeated =
            estimate_elements(node) >= 2 * estimate_elements(operand) && operand_cost.source_elements > 0;
        if (inliner->is_stage[operand->id] || is_shared || is_repeated)
            operand_cost = (NodeCost){.cost = get_load_cost(operand), .source_elements = estimate_elements(operand)};
        node_cost->cost = MIN(node_cost->cost + operand_cost.cost, MAX_STAGE_COST);
        node_cost->arithmetic_cost = MIN(node_cost->arithmetic_cost + operand_cost.arithmetic_cost, MAX_STAGE_COST);
        node_cost->source_elements = MAX(node_cost->source_elements, operand_cost.source_elements);
    }
}

// Whether inlining a view would compose its map into an index that may overflow.
static bool overflows_when_inlined(const Node *view, NodeUse use) {
    SizePool *sizes = view->graph->sizes;
    Size element_count =
        size_add(shape_count_elements(sizes, &view->shape), shape_count_elements(sizes, &view->operands[0]->shape));
    for (int d = 0; d < view->map->rank; d++)
        if (!size_may_overflow(view->map->index[d], element_count) &&
            size_may_overflow(size_substitute_indices(view->map->index[d], use.index), element_count))
            return true;
    return false;
}

static bool exceeds_inline_limit(const Inliner *inliner, const Node *node, NodeUse use) {
    for (int d = 0; d < node->shape.rank; d++)
        if (use.index[d]->weight > MAX_INDEX_WEIGHT)
            return true;
    if (node->kind == NODE_VIEW)
        return overflows_when_inlined(node, use);
    return inliner->costs[use.stage->id].inlined_cost > MAX_STAGE_COST;
}

// Whether the node extracts a bit field from a packed literal. Storing it would expand the literal.
static bool is_packed_bit_field(const Node *node) {
    while (node->kind == NODE_VIEW || (node->kind == NODE_POINTWISE && (node->op == OP_AND || node->op == OP_LSHR) &&
                                       node->operands[1]->kind == NODE_SPLAT))
        node = node->operands[0];
    return node->panel_width;
}

static bool is_widening_from_16_bits(const Node *node) {
    return node->kind == NODE_POINTWISE && node->op == OP_CAST && node->dtype == DTYPE_F32 &&
           (node->operands[0]->dtype == DTYPE_F16 || node->operands[0]->dtype == DTYPE_BF16);
}

// Whether the padded `view` has an unpadded axis of whole vectors, as an image's channels are.
static bool has_vector_channels(const Node *view) {
    enum { VECTOR_ELEMENTS = 8 };
    Axes unpadded_axes = shape_axes(&view->shape);
    FOR_EACH (condition, view->map->conditions)
        unpadded_axes &= ~condition->axes;
    FOR_EACH_BIT (p, unpadded_axes)
        if (size_is_constant(view->shape.sizes[p]) && view->shape.sizes[p]->constant % VECTOR_ELEMENTS == 0)
            return true;
    return false;
}

// Whether `node` only pads, views or widens a 16-bit image that convolutions read as vectors.
static bool is_zero_filled(const Inliner *inliner, const Node *node) {
    enum { MIN_EVALUATIONS = 32 }; // of each element of the image: more than in pooling
    const Node *image = node;
    bool has_padded_vectors = false;
    for (; image->kind == NODE_VIEW || is_widening_from_16_bits(image); image = image->operands[0])
        has_padded_vectors |= image->kind == NODE_VIEW && image->map->conditions.count && has_vector_channels(image);
    if (!has_padded_vectors || (image->dtype != DTYPE_F16 && image->dtype != DTYPE_BF16))
        return false;
    FOR_EACH (use, inliner->costs[node->id].uses)
        if (use.stage->kind != NODE_REDUCE || use.evaluations < MIN_EVALUATIONS * estimate_elements(image))
            return false;
    return is_enabled(node->graph->compiler, "zero-fill");
}

static bool is_worth_storing(const Inliner *inliner, const Node *node) {
    const NodeCost *node_cost = &inliner->costs[node->id];
    double evaluations = 0;
    bool is_repeated = false;
    int deep_use_count = 0;
    FOR_EACH (use, node_cost->uses) {
        deep_use_count += use.guard_depth >= MAX_GUARD_DEPTH && node_cost->source_elements > 0;
        if (exceeds_inline_limit(inliner, node, use) || deep_use_count > 1)
            return true;
        evaluations += use.evaluations;
        is_repeated |= use.evaluations >= 2 * estimate_elements(node);
    }
    if (inliner->target->has_zero_filling_copies && is_zero_filled(inliner, node))
        return false;
    if (node->kind == NODE_VIEW)
        return is_repeated && get_operation_cost(node) > 0 && node_cost->source_elements > 0;
    if (node_cost->arithmetic_cost == 0 || is_packed_bit_field(node))
        return false;
    if (node_cost->uses.count > MAX_USES && node_cost->source_elements > 0)
        return true;
    // A scalar is hoisted out of the loops, and a mask made of indices must be inlined for bound_masked_loops().
    if (shape_axes(&node->shape) == 0 || node_cost->source_elements == 0) {
        bool is_table = is_repeated && shape_axes(&node->shape) && dtype_is_float(node->dtype) && // as a window is
                        is_enabled(node->graph->compiler, "store-tables");
        return node_cost->cost > (is_table ? 2 : 4) * EXPANDED_INLINE_THRESHOLD;
    }
    double extra = evaluations / estimate_elements(node) - 1;
    return is_repeated || (extra > 0.1 && node_cost->cost * MAX(extra / 3, 1) > get_inline_threshold(inliner, node));
}

static void add_use(Inliner *inliner, const Node *node, NodeUse added) {
    NodeCost *node_cost = &inliner->costs[node->id];
    if (!is_inlinable(node) || inliner->is_stage[node->id])
        return;
    if (inliner->is_for_message[added.stage->id] && !inliner->is_for_message[node->id])
        return;
    // Duplicate uses are added close together, and searching all of them would take quadratic time.
    for (int u = MAX(node_cost->uses.count - MAX_USES, 0); u < node_cost->uses.count; u++) {
        NodeUse use = node_cost->uses.items[u];
        bool is_same = use.stage == added.stage && added.guard_depth < MAX_GUARD_DEPTH;
        for (int d = 0; is_same && d < node->shape.rank; d++)
            is_same = use.index[d] == added.index[d];
        if (is_same)
            return;
    }
    APPEND(node->graph->compiler, node_cost->uses, added);
}

static NodeUse create_identity_use(const Node *stage, const Node *node) {
    IndexMap identity = map_identity(&node->shape);
    return (NodeUse){stage, duplicate(node->graph->compiler, identity.index, identity.rank, sizeof(Size)),
                     estimate_elements(node), 0};
}

// Returns the estimated fraction of `axis` where the conditions of `map` on that axis alone hold.
static double estimate_valid_fraction(const IndexMap *map, int axis) {
    Size extent = map->domain.sizes[axis], slope, rest;
    double length = MAX(size_estimate(extent), 1), first = 0, end = length;
    FOR_EACH (condition, map->conditions) {
        if (condition->axes != AXIS(axis) || !size_split_linear(condition, size_index(axis, extent), &slope, &rest))
            continue;
        first = size_is(slope, 1) ? MAX(first, -size_estimate(rest)) : first;
        end = size_is(slope, -1) ? MIN(end, size_estimate(rest) + 1) : end;
    }
    return MAX(end - first, 1) / length;
}

static bool is_update(const Node *node) {
    FOR_EACH (parameter, node->graph->parameters)
        if (parameter.update == node)
            return true;
    return false;
}

// Returns the use of the source of a view or gather, given `use` of the node itself.
static NodeUse map_use_to_source(const Node *node, NodeUse use) {
    const Node *source = node->operands[0];
    Size *index = NEW_ARRAY(node->graph->compiler, Size, source->shape.rank);
    for (int d = 0; d < source->shape.rank; d++)
        index[d] = node->kind == NODE_VIEW ? size_substitute_indices(node->map->index[d], use.index)
                                           : size_symbol(node->graph->sizes, (Symbol){.name = "?", .max = SIZE_LIMIT});
    // Loops are split where a condition changes, so a source is not computed for the padding around it.
    if (node->kind == NODE_VIEW && node->map->conditions.count > 0) {
        use.guard_depth++;
        Axes read = 0;
        for (int d = 0; d < source->shape.rank; d++)
            read |= node->map->index[d]->axes;
        use.evaluations *= MIN(1, estimate_elements(source) / shape_estimate_elements(&node->shape, read));
        // A row written into a parameter should be stored: if inlined, its reads would prevent the in-place update.
        FOR_EACH_BIT (p, is_update(use.stage) ? 0 : shape_axes(&node->shape) & ~read)
            use.evaluations *= estimate_valid_fraction(node->map, (int)p);
    }
    return (NodeUse){use.stage, index, use.evaluations, use.guard_depth};
}

static void propagate_use(Inliner *inliner, const Node *node, NodeUse use) {
    inliner->costs[use.stage->id].inlined_cost += MAX(get_operation_cost(node), 1);
    for (int i = 0; i < node->operand_count; i++) {
        bool is_source = i == 0 && node->kind != NODE_POINTWISE;
        add_use(inliner, node->operands[i], is_source ? map_use_to_source(node, use) : use);
    }
}

// Whether a loop uses the node's own tensor, as an argument or for a variable. It gets a copy of any other node.
static bool is_stored_for_call(const Node *node) {
    return node_is_materialized(node) || node->kind == NODE_POINTWISE || node->kind == NODE_GATHER;
}

// Whether `view` stacks a long computation into a short innermost block, as when a small matrix is assembled from its
// elements. The block's axis is vectorized and not partitioned, so each part would be computed for all of its lanes.
static bool is_expensive_stacked_part(const Inliner *inliner, const Node *view) {
    if (view->kind != NODE_VIEW || inliner->costs[view->operands[0]->id].path_cost <= MAX_STACKED_PATH_COST)
        return false;
    Axes stacked = 0;
    FOR_EACH (condition, view->map->conditions)
        stacked |= condition->axes;
    for (int d = 0; d < view->map->rank; d++)
        stacked &= ~view->map->index[d]->axes;
    Axes block = shape_axes(&view->shape) & -(stacked & -stacked);
    Size elements = shape_elements_along(view->graph->sizes, &view->shape, block);
    return size_is_constant(elements) && elements->constant >= MIN_STACKED_ELEMENTS &&
           elements->constant <= MAX_STACKED_ELEMENTS && is_enabled(view->graph->compiler, "store-stacked-parts");
}

// Must be called on users before their operands, so that every use of `node` is known.
static void choose_inlining(Inliner *inliner, const Node *node) {
    bool *is_stage = &inliner->is_stage[node->id];
    if (node_is_materialized(node)) {
        *is_stage = true;
        for (int i = 0; node_belongs_to_call(node) && i < node->operand_count; i++)
            inliner->is_stage[node->operands[i]->id] |= is_stored_for_call(node->operands[i]);
        for (int i = 0; i < node->operand_count; i++)
            add_use(inliner, node->operands[i], create_identity_use(node, node->operands[i]));
    } else if (is_inlinable(node)) {
        *is_stage = *is_stage || !is_enabled(node->graph->compiler, "inline") || is_worth_storing(inliner, node);
        if (!inliner->is_for_message[node->id] && is_expensive_stacked_part(inliner, node))
            inliner->is_stage[node->operands[0]->id] = true;
        if (*is_stage)
            propagate_use(inliner, node, create_identity_use(node, node));
        else
            FOR_EACH (use, inliner->costs[node->id].uses)
                propagate_use(inliner, node, use);
    }
}

bool *choose_stages(Graph *graph, const Target *target, const bool *is_for_message) {
    Compiler *c = graph->compiler;
    int count = graph->nodes.count;
    Inliner inliner = {NEW_ARRAY(c, NodeCost, count), NEW_ARRAY(c, bool, count), is_for_message, target};
    const int *use_counts = graph_count_primary_uses(graph);
    RootList roots = graph_primary_roots(graph), all_roots = graph_roots(graph);
    FOR_EACH (root, roots)
        inliner.is_stage[(*root)->id] = is_inlinable(*root);
    FOR_EACH (root, all_roots)
        inliner.is_stage[(*root)->id] |= is_inlinable(*root) && is_for_message[(*root)->id];
    FOR_EACH (node, graph->nodes)
        inliner.is_stage[node->id] |= use_counts[node->id] > 0 && is_forced_stage(node);
    for (int id = 0; id < count; id++)
        compute_node_cost(&inliner, graph->nodes.items[id], use_counts);
    for (int id = count - 1; id >= 0; id--)
        if (use_counts[id] > 0)
            choose_inlining(&inliner, graph->nodes.items[id]);
    return inliner.is_stage;
}

// ---- Writes in place

// The writes that lead from a parameter to its new value come first. Then the last write to each other version.
bool *choose_in_place_writes(Graph *graph, const bool *is_for_message) {
    bool *is_in_place = NEW_ARRAY(graph->compiler, bool, graph->nodes.count);
    bool *is_claimed = NEW_ARRAY(graph->compiler, bool, graph->nodes.count);
    if (!is_enabled(graph->compiler, "update-in-place"))
        return is_in_place;
    FOR_EACH (parameter, graph->parameters) {
        const Node *root = parameter.update;
        while (root && node_is_partial_write(root))
            root = root->operands[0];
        if (!root || root->kind != NODE_PARAMETER ||
            graph->parameters.items[root->parameter].update != parameter.update)
            continue;
        for (const Node *node = parameter.update; node != root; node = node->operands[0])
            is_in_place[node->id] = is_claimed[node->operands[0]->id] = true;
    }
    RootList roots = graph_primary_roots(graph);
    FOR_EACH (root, roots)
        is_claimed[(*root)->id] = true;
    for (int id = graph->nodes.count - 1; id >= 0; id--) {
        const Node *node = graph->nodes.items[id], *base = node_is_partial_write(node) ? node->operands[0] : NULL;
        bool is_overwritable =
            base && (node->kind == NODE_BUFFER ? is_stored_for_call(base) : node_is_partial_write(base));
        if (is_overwritable && !is_for_message[id] && !is_claimed[base->id])
            is_in_place[id] = is_claimed[base->id] = true;
    }
    return is_in_place;
}
