// The analysis of how each node depends on the batcher's symbol. It visits the nodes in order, and returns to the start
// of a loop whenever that loop's variables turn out to depend on more. Dependences only increase, so it terminates.
#include "ir/graph/batch/internal.h"

Batcher *batcher_new(Graph *graph, Size symbol, Size extent, int first_node_id) {
    Batcher batcher = {.graph = graph, .symbol = symbol, .extent = extent, .next_node_id = first_node_id};
    return CLONE(graph->compiler, batcher);
}

NodeState *find_node_state(const Batcher *batcher, const Node *node) {
    return MAP_GET(&batcher->node_states, node->id);
}

BatchDependence get_node_dependence(const Batcher *batcher, const Node *node) {
    const NodeState *state = node ? find_node_state(batcher, node) : NULL;
    return state ? state->dependence : INDEPENDENT;
}

static void merge_state(NodeState *state, const NodeState *other) {
    if (!other)
        return;
    state->dependence = MAX(state->dependence, other->dependence);
    state->unbatchable = state->unbatchable ? state->unbatchable : other->unbatchable;
}

// Returns whether the node's dependence increased.
static bool raise_state(Batcher *batcher, const Node *node, NodeState added) {
    Compiler *c = batcher->graph->compiler;
    bool is_increased = added.dependence > get_node_dependence(batcher, node);
    NodeState *state = find_node_state(batcher, node);
    if (state)
        merge_state(state, &added);
    else if (is_increased)
        MAP_PUT(c, &batcher->node_states, node->id, CLONE(c, added));
    return is_increased;
}

void batcher_bind(Batcher *batcher, const Node *node, Node *batched) {
    raise_state(batcher, node, (NodeState){.dependence = VARYING});
    *find_node_state(batcher, node) = (NodeState){VARYING, true, batched ? NULL : node, .image = batched};
    batcher->next_node_id = MIN(batcher->next_node_id, node->id);
}

// ---- Regions

static bool is_region_traced(const Batcher *batcher, const Region *region) {
    FOR_EACH (trace, batcher->traces)
        if (region && region->id >= trace.first_region_id && region->id < trace.end_region_id)
            return true;
    return false;
}

bool is_region_copied(const Batcher *batcher, const Region *region) {
    for (; region; region = region->parent)
        if (MAP_GET(&batcher->dependent_regions, region->id))
            return true;
    return false;
}

// ---- Sizes

const ComputedSize *find_computed_size(const Batcher *batcher, Size symbol, const Region *region) {
    const ComputedSize *found = graph_find_computed_size(batcher->graph, symbol, region);
    for (int i = 0; !found && symbol->is_computed && i < batcher->computed_sizes.count; i++) {
        const ComputedSize *computed = &batcher->computed_sizes.items[i];
        found = computed->symbol == symbol && region_contains(computed->region, region) ? computed : NULL;
    }
    return found;
}

static NodeState get_symbol_state(const Batcher *batcher, Size symbol, const Region *region) {
    NodeState state = {.dependence = symbol == batcher->symbol ? VARYING : INDEPENDENT};
    const ComputedSize *computed = find_computed_size(batcher, symbol, region);
    if (computed) {
        state.dependence = is_region_copied(batcher, computed->region) ? UNIFORM : INDEPENDENT;
        merge_state(&state, find_node_state(batcher, computed->value));
    }
    return state;
}

static NodeState get_symbols_state(const Batcher *batcher, SizeList symbols, const Region *region) {
    NodeState state = {0};
    FOR_EACH (symbol, symbols)
        merge_state(&state, (NodeState[]){get_symbol_state(batcher, symbol, region)});
    return state;
}

BatchDependence get_symbol_dependence(const Batcher *batcher, Size symbol, const Region *region) {
    return get_symbol_state(batcher, symbol, region).dependence;
}

BatchDependence get_size_dependence(const Batcher *batcher, Size size, const Region *region) {
    SizeList symbols = {0};
    size_collect_symbols(size, &symbols);
    return get_symbols_state(batcher, symbols, region).dependence;
}

BatchDependence get_message_dependence(const Batcher *batcher, const Message *message, const Region *region) {
    BatchDependence dependence = INDEPENDENT;
    FOR_EACH (size, message->values)
        dependence = MAX(dependence, get_size_dependence(batcher, size, region));
    FOR_EACH (piece, message->pieces)
        dependence = MAX(dependence, get_node_dependence(batcher, piece.value));
    return dependence;
}

// ---- Nodes

// From the node's own sizes and operands.
static NodeState compute_state(const Batcher *batcher, const Node *node) {
    SizeList extent_symbols = {0};
    collect_extent_symbols(node, &extent_symbols);
    NodeState state = get_symbols_state(batcher, extent_symbols, node->region);
    if (state.dependence == VARYING && !state.unbatchable)
        state.unbatchable = node;
    merge_state(&state, (NodeState[]){get_symbols_state(batcher, collect_index_symbols(node), node->region)});
    for (int i = 0; i < node->operand_count; i++)
        merge_state(&state, find_node_state(batcher, node->operands[i]));
    if (is_region_copied(batcher, node->region))
        state.dependence = MAX(state.dependence, UNIFORM);
    return state;
}

// Whether a node or an effect of the loop's body is dependent.
static bool has_dependent_body(const Batcher *batcher, const Node *loop) {
    const Graph *graph = batcher->graph;
    const Region *body = loop->body;
    bool is_dependent = false;
    for (int id = body->first_node_id; id < loop->id && !is_dependent; id++)
        is_dependent = graph->nodes.items[id]->region == body && get_node_dependence(batcher, graph->nodes.items[id]);
    FOR_EACH (check, graph->checks)
        is_dependent |= check.region == body && (get_node_dependence(batcher, check.condition) ||
                                                 get_message_dependence(batcher, &check.message, body));
    FOR_EACH (requirement, body->requirements)
        is_dependent |= get_size_dependence(batcher, requirement.nonnegative, body) ||
                        get_message_dependence(batcher, &requirement.message, body);
    return is_dependent;
}

// A traced loop with anything dependent is copied. If its condition is VARYING, so are all its variables.
static void analyze_loop(Batcher *batcher, const Node *loop) {
    const Region *body = loop->body;
    NodeState state = compute_state(batcher, loop);
    if (!is_region_traced(batcher, body)) {
        raise_state(batcher, loop, (NodeState){state.dependence, .unbatchable = state.dependence ? loop : NULL});
        return;
    }
    if (!state.dependence && !has_dependent_body(batcher, loop))
        return;
    bool has_changed = !is_region_copied(batcher, body);
    MAP_PUT(batcher->graph->compiler, &batcher->dependent_regions, body->id, body);
    state.dependence = MAX(UNIFORM, get_node_dependence(batcher, loop->operands[0]));
    FOR_EACH (requirement, body->requirements)
        if (get_size_dependence(batcher, requirement.nonnegative, body) == VARYING)
            state.unbatchable = loop;
    raise_state(batcher, loop, state);
    for (int i = 0; i < loop_count_variables(loop); i++) {
        LoopVariable variable = loop_get_variable(loop->operands, i);
        BatchDependence inputs =
            MAX(get_node_dependence(batcher, variable.initial), get_node_dependence(batcher, variable.next));
        has_changed |= raise_state(batcher, variable.carried, (NodeState){.dependence = MAX(inputs, state.dependence)});
    }
    if (has_changed)
        batcher->next_node_id = body->first_node_id;
}

static void analyze_node(Batcher *batcher, const Node *node) {
    const NodeState *old = find_node_state(batcher, node);
    const Node *loop = node->kind == NODE_FINAL || node->kind == NODE_STACK ? node->operands[0] : node;
    if ((old && old->is_bound) || (loop->kind == NODE_LOOP && loop->body->index == batcher->symbol))
        return;
    if (node->kind == NODE_LOOP) {
        analyze_loop(batcher, node);
        return;
    }
    NodeState state = compute_state(batcher, node);
    if (node->kind == NODE_STACK && state.dependence && !batcher->traces.count)
        state.unbatchable = node;
    raise_state(batcher, node, state);
}

void analyze_new_nodes(Batcher *batcher) {
    while (batcher->next_node_id < batcher->graph->nodes.count)
        analyze_node(batcher, batcher->graph->nodes.items[batcher->next_node_id++]);
}

bool batcher_is_varying(Batcher *batcher, const Node *node) {
    if (node->id >= batcher->next_node_id)
        analyze_new_nodes(batcher);
    return get_node_dependence(batcher, node) != INDEPENDENT;
}

const Node *batcher_find_unbatchable(Batcher *batcher, const Node *node) {
    return batcher_is_varying(batcher, node) ? find_node_state(batcher, node)->unbatchable : NULL;
}
