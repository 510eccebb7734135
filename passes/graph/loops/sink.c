// Computes after a loop, for all its iterations at once, what its recurrence doesn't depend on.
//
// An *accumulator* is a variable that the loop only adds terms to, such as a weight's gradient. A term or a stacked
// value that comes from a contraction is *sunk*: the loop stacks the contraction's operands instead.
//
//     for t in reversed(range(T)):                for t in reversed(range(T)):
//         g = ...                            =>       gs[t] = ...
//         dw = dw + h[t].T @ g                    dw = dw + einsum("tbi,tbj->ij", h, gs)
//
// Any other term that is a sum is accumulated elementwise, and summed once after the loop. The body then has no
// reduction across a batch, so that each task can run all the iterations on its own part of it.
#include "passes/graph/loops/fission.h"

#include <math.h>

enum { MAX_ACCUMULATOR_GROWTH = 8 }; // of an elementwise accumulator, relative to the largest variable; empirical

// An addition or subtraction that leads from an accumulator's value to its next one.
typedef struct Accumulation {
    Node *final; // of the accumulator
    Node *node, *previous, *term;
    Node *partial_sums; // the variable that accumulates the term's sum elementwise, or NULL
} Accumulation;

typedef struct SinkState {
    bool is_accumulation; // it is the `node` of an Accumulation
    bool is_recurrent;    // the loop computes it, whatever is sunk
    bool is_summed;       // its only use is linear and leads to an accumulator, so it has no row for each iteration
    bool is_indexed;      // it is an index, or a view of something from outside the loop
    bool is_sunk, is_bound;
} SinkState;

typedef struct Sinker {
    Fission fission;
    Substitution substitution;
    const int *use_counts;
    SinkState *states; // by node id
    LIST(Accumulation) accumulations;
} Sinker;

static SinkState *get_state(const Sinker *sinker, const Node *node) {
    return &sinker->states[node->id];
}

static bool is_in_loop(const Sinker *sinker, const Node *node) {
    return node->region == sinker->fission.loop->region;
}

// ---- Accumulators

// Returns the only user of `node` in the loop if that adds a term to it. Otherwise NULL.
static Node *find_accumulation(const Sinker *sinker, const Node *node) {
    FOR_EACH (user, sinker->fission.loop->nodes) {
        bool is_addition = node_has_op(user, OP_ADD);
        if ((is_addition || node_has_op(user, OP_SUB)) &&
            (user->operands[0] == node || (is_addition && user->operands[1] == node)))
            return sinker->use_counts[user->id] == 1 ? user : NULL;
    }
    return NULL;
}

static void match_accumulator(Sinker *sinker, Node *final) {
    LoopVariable variable = loop_find_variable(sinker->fission.loop->node, final->operands[1]);
    if (sinker->use_counts[variable.carried->id] != 3) // the loop, the first addition and `final`
        return;
    int first = sinker->accumulations.count;
    for (Node *previous = variable.carried, *node; previous != variable.next; previous = node) {
        node = find_accumulation(sinker, previous);
        if (!node) {
            sinker->accumulations.count = first;
            return;
        }
        Node *term = node->operands[node->operands[0] == previous];
        APPEND(final->graph->compiler, sinker->accumulations, (Accumulation){final, node, previous, term, NULL});
    }
    for (int i = first; i < sinker->accumulations.count; i++) {
        Accumulation accumulation = sinker->accumulations.items[i];
        get_state(sinker, accumulation.node)->is_accumulation = true;
        get_state(sinker, accumulation.term)->is_summed = sinker->use_counts[accumulation.term->id] == 1;
    }
}

// ---- Choosing the nodes to sink

static bool is_linear(const Sinker *sinker, const Node *node) {
    if (node->kind == NODE_VIEW)
        return !node_mentions_region(node, sinker->fission.loop->region);
    return node_has_op(node, OP_ADD) || node_has_op(node, OP_SUB) || node_has_op(node, OP_NEG) ||
           (node->kind == NODE_REDUCE && node->op == OP_ADD);
}

static void mark_recurrent(const Sinker *sinker, const Node *node) {
    if (is_in_loop(sinker, node) && !get_state(sinker, node)->is_accumulation)
        get_state(sinker, node)->is_recurrent = true;
}

static void mark_recurrent_nodes(const Sinker *sinker) {
    const LoopInfo *loop = sinker->fission.loop;
    for (int i = 0; i < loop->node->operand_count; i++)
        mark_recurrent(sinker, loop->node->operands[i]);
    for (int i = loop->nodes.count - 1; i >= 0; i--) {
        const Node *node = loop->nodes.items[i];
        SinkState *state = get_state(sinker, node);
        state->is_recurrent |= !can_batch_node(&sinker->fission, node);
        for (int j = 0; j < node->operand_count && !state->is_accumulation; j++) {
            if (state->is_recurrent)
                mark_recurrent(sinker, node->operands[j]);
            else if (state->is_summed && is_linear(sinker, node) && sinker->use_counts[node->operands[j]->id] == 1)
                get_state(sinker, node->operands[j])->is_summed = true;
        }
    }
}

// The node whose rows give `node` after the loop: itself, or the source of a broadcast.
static Node *get_stacked_source(const Sinker *sinker, Node *node) {
    while (node->kind == NODE_VIEW && is_in_loop(sinker, node) && can_batch_node(&sinker->fission, node) &&
           (skip_broadcasts(node) != node || get_state(sinker, node)->is_indexed ||
            estimate_distinct_elements(node) < node_estimate_elements(node)))
        node = node->operands[0];
    return node;
}

static bool is_available_after_loop(const Sinker *sinker, Node *node) {
    const Node *source = get_stacked_source(sinker, node);
    const SinkState *state = get_state(sinker, source);
    return !is_in_loop(sinker, source) || state->is_sunk || state->is_indexed ||
           (is_row_storable(&sinker->fission, source) && source->shape.rank < MAX_RANK &&
            !shape_depends_on(&source->shape, sinker->fission.loop->region));
}

static bool should_sink(const Sinker *sinker, const Node *node) {
    const SinkState *state = get_state(sinker, node);
    if (state->is_recurrent || state->is_accumulation)
        return false;
    bool is_profitable = is_compute_bound_product(&sinker->fission, node);
    for (int i = 0; i < node->operand_count; i++) {
        if (!is_available_after_loop(sinker, node->operands[i]))
            return false;
        is_profitable |= is_in_loop(sinker, node->operands[i]) && get_state(sinker, node->operands[i])->is_sunk;
    }
    return is_profitable && (state->is_summed || node->kind == NODE_VIEW || node_is_product(node) ||
                             is_row_storable(&sinker->fission, node));
}

static void choose_sunk_nodes(const Sinker *sinker) {
    FOR_EACH (node, sinker->fission.loop->nodes) {
        bool reads_outside = node->kind == NODE_VIEW && (!is_in_loop(sinker, node->operands[0]) ||
                                                         get_state(sinker, node->operands[0])->is_indexed);
        get_state(sinker, node)->is_indexed =
            (reads_outside || node->kind == NODE_INDEX) && can_batch_node(&sinker->fission, node);
        get_state(sinker, node)->is_sunk = should_sink(sinker, node);
    }
}

static bool is_sunk(const Sinker *sinker, const Node *node) {
    return is_in_loop(sinker, node) && get_state(sinker, node)->is_sunk;
}

// ---- Elementwise accumulators

// Returns the sum that `term` is, or is a view of. Or NULL.
static Node *match_sum(const Sinker *sinker, Node *term) {
    if (term->kind == NODE_VIEW && get_state(sinker, term)->is_summed && is_linear(sinker, term))
        term = term->operands[0];
    bool is_sum = term->kind == NODE_REDUCE && term->op == OP_ADD && is_in_loop(sinker, term);
    return is_sum && get_state(sinker, term)->is_summed && can_batch_node(&sinker->fission, term) ? term : NULL;
}

static void add_elementwise_accumulators(Sinker *sinker, LoopVariableList *variables) {
    const LoopInfo *loop = sinker->fission.loop;
    Graph *graph = loop->node->graph;
    double largest = 0;
    FOR_EACH (variable, *variables)
        if (!get_state(sinker, variable.next)->is_accumulation)
            largest = fmax(largest, node_estimate_elements(variable.carried));
    for (int i = 0; i < sinker->accumulations.count; i++) {
        Accumulation *accumulation = &sinker->accumulations.items[i];
        const Node *sum = is_sunk(sinker, accumulation->term) ? NULL : match_sum(sinker, accumulation->term);
        Node *source = sum ? sum->operands[0] : NULL;
        if (!sum || node_is_product(source) || node_estimate_elements(source) > MAX_ACCUMULATOR_GROWTH * largest)
            continue;
        set_insertion_point(loop->region, sum);
        Node *carried = accumulation->partial_sums = graph_carried(loop->region, source->dtype, &source->shape);
        Node *zeros = graph_splat(graph, source->dtype, &source->shape, (Scalar){0});
        APPEND(graph->compiler, *variables, (LoopVariable){carried, zeros, graph_binary(OP_ADD, carried, source)});
    }
}

static Node *sum_partial_sums(const Sinker *sinker, Accumulation accumulation, Node *loop) {
    Node *partial_sums = graph_final(loop, accumulation.partial_sums), *sum = match_sum(sinker, accumulation.term);
    Node *total = graph_rebuild(sum, &partial_sums);
    return sum == accumulation.term ? total : graph_rebuild(accumulation.term, &total);
}

// ---- The transformation

static bool has_sunk_results(const Sinker *sinker) {
    bool has_results = false;
    FOR_EACH (accumulation, sinker->accumulations)
        has_results |= accumulation.partial_sums || is_sunk(sinker, accumulation.term);
    FOR_EACH (result, sinker->fission.loop->results)
        has_results |= result->kind == NODE_STACK && is_sunk(sinker, result->operands[1]);
    return has_results;
}

// Gives the batcher a stack for each value of the loop that a sunk node reads.
static void bind_stacks(const Sinker *sinker, Batcher *batcher, Node *loop) {
    FOR_EACH (node, sinker->fission.loop->nodes) {
        for (int i = 0; is_sunk(sinker, node) && i < node->operand_count; i++) {
            Node *source = get_stacked_source(sinker, node->operands[i]);
            SinkState *state = get_state(sinker, source);
            if (!is_in_loop(sinker, source) || state->is_sunk || state->is_indexed || state->is_bound)
                continue;
            state->is_bound = true;
            set_insertion_point(loop->region, source);
            batcher_bind(batcher, source, graph_stack(loop, source));
        }
    }
}

static void sink_accumulations(Sinker *sinker, Batcher *batcher, Node *loop) {
    Map totals = {0}; // by NODE_FINAL
    FOR_EACH (accumulation, sinker->accumulations) {
        if (!accumulation.partial_sums && !is_sunk(sinker, accumulation.term))
            continue;
        set_insertion_point(loop->body, accumulation.term);
        Node *sum = accumulation.partial_sums ? sum_partial_sums(sinker, accumulation, loop)
                                              : batch_sum(batcher, accumulation.term);
        Node *total = MAP_GET(&totals, accumulation.final);
        total = graph_binary(accumulation.node->op, total ? total : graph_final(loop, accumulation.final->operands[1]),
                             sum);
        MAP_PUT(loop->graph->compiler, &totals, accumulation.final, total);
        substitution_add(&sinker->substitution, accumulation.final, total);
        substitution_add(&sinker->substitution, accumulation.node, accumulation.previous);
    }
}

static void sink_nodes(Sinker *sinker) {
    const LoopInfo *loop = sinker->fission.loop;
    sinker->accumulations.count = 0;
    FOR_EACH (result, loop->results)
        if (result->kind == NODE_FINAL)
            match_accumulator(sinker, result);
    mark_recurrent_nodes(sinker);
    choose_sunk_nodes(sinker);
    LoopVariableList variables = loop_list_variables(loop->node);
    if (is_enabled(loop->node->graph->compiler, "accumulate-elementwise"))
        add_elementwise_accumulators(sinker, &variables);
    if (!has_sunk_results(sinker))
        return;

    Node *replacement = replace_loop(&sinker->substitution, loop, loop->node->operands[0], variables);
    Batcher *batcher = create_loop_batcher(&sinker->fission);
    bind_stacks(sinker, batcher, replacement);
    sink_accumulations(sinker, batcher, replacement);
    FOR_EACH (result, loop->results) {
        set_insertion_point(loop->region, result);
        if (result->kind == NODE_STACK && is_sunk(sinker, result->operands[1]))
            substitution_add(&sinker->substitution, result, batch_node(batcher, result->operands[1]));
    }
}

// Marks what effects and nested regions use, since those stay where they are.
static void mark_external_uses(const Sinker *sinker) {
    Graph *graph = sinker->substitution.graph;
    RootList roots = graph_roots(graph);
    FOR_EACH (root, roots)
        get_state(sinker, *root)->is_recurrent = true;
    FOR_EACH (node, graph->nodes)
        for (int i = 0; i < node->operand_count; i++)
            if (region_get_depth(node->operands[i]->region) < region_get_depth(node->region))
                get_state(sinker, node->operands[i])->is_recurrent = true;
}

// Each round moves work out of the loops of one depth, from the innermost outwards.
void sink_from_loops(Graph *graph) {
    for (int depth = get_max_loop_depth(graph); depth > 0; depth--) {
        Sinker sinker = {.substitution.graph = graph,
                         .use_counts = graph_count_uses(graph),
                         .states = NEW_ARRAY(graph->compiler, SinkState, graph->nodes.count)};
        mark_external_uses(&sinker);
        LoopInfoList loops = list_loops(graph);
        FOR_EACH (loop, loops)
            if (loop->region->depth == depth && begin_fission(&sinker.fission, loop))
                sink_nodes(&sinker);
        if (substitution_apply(&sinker.substitution))
            simplify_variables(graph);
    }
}
