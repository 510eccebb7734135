// Computes before a loop, for all its iterations at once, what depends on its index but not on its variables.
//
//     for t in range(T):                          projected = x @ wx
//         h = (x[t] @ wx + h @ wh).tanh()    =>   for t in range(T):
//                                                     h = (projected[t] + h @ wh).tanh()
//
// That pays for a contraction, which can then reuse its invariant operand, and for a slow operation on too few elements
// to fill a vector. Any other node is cheaper to compute in the loop than to store, unless only a stack needs it. So a
// loop whose iterations are independent disappears.
#include "passes/graph/loops/fission.h"

enum {
    MAX_SCALAR_ELEMENTS = 3,    // of a node that is better vectorized across iterations
    MIN_CONTRACTION_LENGTH = 8, // empirical: a shorter sum costs no more than storing and loading its result
};

typedef struct Hoister {
    Fission fission;
    Batcher *batcher; // NULL until it is needed
    const int *use_counts;
    bool *is_parallel; // by node id: it is in the loop, and can be computed before it
    bool *is_hoisted;  // by node id
} Hoister;

static bool is_parallel(const Hoister *hoister, const Node *node) {
    const Fission *fission = &hoister->fission;
    for (int i = 0; i < node->operand_count; i++)
        if (node->operands[i]->region == node->region && !hoister->is_parallel[node->operands[i]->id])
            return false;
    bool is_stored = node->kind != NODE_VIEW && node->kind != NODE_INDEX && !node_is_product(node);
    return can_batch_node(fission, node) && (!is_stored || is_row_storable(fission, node));
}

static bool is_reusing_contraction(const Fission *fission, const Node *node) {
    const Node *product = node->kind == NODE_REDUCE ? node->operands[0] : NULL;
    return product && is_compute_bound_product(fission, product) &&
           node_estimate_elements(product) >= MIN_CONTRACTION_LENGTH * node_estimate_elements(node);
}

static bool is_slow_scalar(const Node *node) {
    return node->kind == NODE_POINTWISE && op_has_long_latency(node->op) && dtype_is_float(node->dtype) &&
           size_interval(shape_count_elements(node->graph->sizes, &node->shape)).max <= MAX_SCALAR_ELEMENTS;
}

// Whether `node` is an epilogue of a hoisted node, such as a bias, and no larger than that.
static bool is_epilogue(const Hoister *hoister, const Node *node) {
    for (int i = 0; node->kind == NODE_POINTWISE && !node_is_product(node) && i < node->operand_count; i++) {
        const Node *source = skip_broadcasts(node->operands[i]);
        if (hoister->is_hoisted[source->id] && node_estimate_elements(node) <= node_estimate_elements(source))
            return true;
    }
    return false;
}

static Node *build_batched_node(Hoister *hoister, Node *node) {
    if (!hoister->batcher)
        hoister->batcher = create_loop_batcher(&hoister->fission);
    set_insertion_point(node->region, node);
    return batch_node(hoister->batcher, node);
}

static bool should_hoist(const Hoister *hoister, const Node *node) {
    return hoister->is_parallel[node->id] && is_row_storable(&hoister->fission, node) &&
           (is_reusing_contraction(&hoister->fission, node) || is_slow_scalar(node) || is_epilogue(hoister, node));
}

static void hoist_nodes(Hoister *hoister, Substitution *substitution) {
    const LoopInfo *loop = hoister->fission.loop;
    hoister->batcher = NULL;
    FOR_EACH (node, loop->nodes) {
        hoister->is_parallel[node->id] = is_parallel(hoister, node);
        hoister->is_hoisted[node->id] = should_hoist(hoister, node);
        if (!hoister->is_hoisted[node->id])
            continue;
        Node *batched = build_batched_node(hoister, node);
        View row = view_select(&batched->shape, 0, loop->region->index);
        substitution_add(substitution, node, graph_view(batched, &row.forward));
    }
    FOR_EACH (result, loop->results) {
        Node *value = result->operands[1];
        if (result->kind == NODE_STACK && value->region == loop->region && hoister->is_parallel[value->id] &&
            (hoister->is_hoisted[value->id] || value->kind == NODE_VIEW || hoister->use_counts[value->id] == 1))
            substitution_add(substitution, result, build_batched_node(hoister, value));
    }
}

// Each round moves work out of the loops of one depth, from the innermost outwards.
void hoist_from_loops(Graph *graph) {
    for (int depth = get_max_loop_depth(graph); depth > 0; depth--) {
        Substitution substitution = {.graph = graph};
        Hoister hoister = {.use_counts = graph_count_uses(graph),
                           .is_parallel = NEW_ARRAY(graph->compiler, bool, graph->nodes.count),
                           .is_hoisted = NEW_ARRAY(graph->compiler, bool, graph->nodes.count)};
        LoopInfoList loops = list_loops(graph);
        FOR_EACH (loop, loops)
            if (loop->region->depth == depth && begin_fission(&hoister.fission, loop))
                hoist_nodes(&hoister, &substitution);
        if (substitution_apply(&substitution))
            remove_dead_variables(graph);
    }
}
