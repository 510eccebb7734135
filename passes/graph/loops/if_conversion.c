// If-conversion: a cheap branch runs unconditionally, and selects choose its results. It can then fuse with its
// neighbors, and needs no synchronization with the host.
//
//     %2 = carried; %3 = mul %2, %1      in the branch
//     %4 = loop %c, (%2, %0, %3)                            =>    %3 = mul %0, %1
//     %5 = final %4, %2                                           %5 = select %c, %3, %0
//
// A write in place is predicated instead: it stores either its values or the elements that were there.
#include "passes/graph/loops/analysis.h"

enum {                          // empirical
    MAX_SPECULATED_WORK = 8192, // in elements times the cost of their operations: about the cost of a launch
    MAX_SPECULATED_COST = 96,   // for each element, of the operations on tensors as large as those around the branch
    MAX_ROUNDS = 16,            // one for each level of nesting; bounds compile time
};

typedef struct IfConverter {
    Substitution substitution;
    Map computed_counts; // by region and element count: the region has a pointwise node with so many elements
} IfConverter;

static Size count_elements(const Node *node) {
    return shape_count_elements(node->graph->sizes, &node->shape);
}

// ---- Legality

// Whether the node may rely on the branch's facts, or on a check of a computed size.
static bool needs_range_proof(const LoopInfo *branch, const Node *node) {
    if (branch->region->facts.count)
        return true;
    SizeList symbols = branch->has_checks ? collect_node_symbols(node) : (SizeList){0};
    FOR_EACH (symbol, symbols)
        if (symbol->is_computed)
            return true;
    return false;
}

static bool can_speculate(const LoopInfo *branch) {
    if (!branch->region->is_branch || branch->region->requirements.count || branch->has_prints ||
        branch->has_computed_sizes || branch->has_children)
        return false;
    FOR_EACH (node, branch->nodes)
        if (needs_range_proof(branch, node) && !node_is_always_in_range(node))
            return false;
    return true;
}

// ---- Cost

// Whether only updates lead from the variable's value before the branch to its next one.
static bool is_written_in_place(const LoopInfo *branch, LoopVariable variable) {
    const Node *node = variable.next;
    while (node->kind == NODE_UPDATE && node->region == branch->region)
        node = node->operands[0];
    return node == variable.carried || node == variable.initial;
}

typedef struct SpeculationCost {
    double work;         // on small tensors
    double element_cost; // on others
} SpeculationCost;

// Adds an operation of `cost` on each element of `domain`.
static void add_cost(SpeculationCost *total, const IfConverter *converter, const LoopInfo *branch, const Node *domain,
                     int cost) {
    const Region *outer = branch->region;
    while (outer && outer->is_branch)
        outer = outer->parent;
    const void *key[] = {outer, count_elements(domain)};
    double max_elements = (double)size_interval(count_elements(domain)).max;
    if (MAP_GET(&converter->computed_counts, key) && max_elements * MAX_SPECULATED_COST > MAX_SPECULATED_WORK)
        total->element_cost += cost;
    else
        total->work += max_elements * cost;
}

static bool is_cheap(const IfConverter *converter, const LoopInfo *branch) {
    SpeculationCost total = {0};
    FOR_EACH (node, branch->nodes) {
        if (node->kind == NODE_POINTWISE && !node_is_product(node))
            add_cost(&total, converter, branch, node, op_info[node->op].cost);
        else if (node->kind == NODE_UPDATE || node->kind == NODE_REDUCE)
            add_cost(&total, converter, branch, node->operands[node->operand_count - 1], 1);
        else if (node->kind == NODE_POINTWISE || node->kind == NODE_GATHER || node_is_materialized(node))
            total.work += (double)size_interval(count_elements(node)).max;
        if (node->kind == NODE_SORT || node->kind == NODE_SCATTER)
            total.work += (double)size_interval(count_elements(node->operands[node->kind == NODE_SCATTER])).max * 16;
    }
    LoopVariableList variables = loop_list_variables(branch->node);
    FOR_EACH (variable, variables) {
        if (is_written_in_place(branch, variable))
            continue;
        // A select would copy a buffer that is overwritten in place, or that is stored only for this result.
        if (node_is_partial_write(variable.next))
            total.work += (double)size_interval(count_elements(variable.next)).max;
        else
            add_cost(&total, converter, branch, variable.carried, 1);
    }
    return total.work <= MAX_SPECULATED_WORK && total.element_cost <= MAX_SPECULATED_COST;
}

// ---- Conversion

static Node *build_is_taken(const LoopInfo *branch) {
    Graph *graph = branch->node->graph;
    Node *condition = branch->node->operands[0],
         *trip_count = graph_index(graph, &(Shape){0}, branch->region->trip_count);
    if (condition->region == branch->region)
        condition = loop_find_variable(branch->node, condition).initial;
    Node *is_entered = graph_cast(trip_count, DTYPE_BOOL);
    return is_entered->kind == NODE_SPLAT && is_entered->splat.i ? condition
                                                                 : graph_binary(OP_AND, is_entered, condition);
}

static Node *build_select(Node *is_taken, Node *taken, Node *skipped) {
    return graph_select(build_broadcast(is_taken, &taken->shape), taken, skipped);
}

// Makes each update that leads to `node` rewrite the base's own elements unless `is_taken`.
static void predicate_updates(Substitution *substitution, Node *node, const Region *region, Node *is_taken) {
    for (; node->kind == NODE_UPDATE && node->region == region; node = node->operands[0]) {
        Node *base = node->operands[0], *values = node->operands[1];
        set_insertion_point(node->region, node);
        Node *previous = graph_view(base, node->map);
        values = build_select(is_taken, node->accumulates ? graph_binary(OP_ADD, previous, values) : values, previous);
        substitution_add(substitution, node, graph_update(base, values, &(View){*node->map, *node->inverse, 0}, false));
    }
}

static Node *convert_result(Substitution *substitution, const LoopInfo *branch, const Node *result, Node *is_taken) {
    if (result->kind == NODE_STACK)
        return build_broadcast(result->operands[1], &result->shape);
    LoopVariable variable = loop_find_variable(branch->node, result->operands[1]);
    if (!is_written_in_place(branch, variable))
        return build_select(is_taken, variable.next, variable.initial);
    predicate_updates(substitution, variable.next, branch->region, is_taken);
    return variable.next;
}

static void convert_effects(const LoopInfo *branch, Node *is_taken) {
    Graph *graph = is_taken->graph;
    for (int i = 0; branch->has_checks && i < graph->checks.count; i++) {
        Check *check = &graph->checks.items[i];
        if (check->region != branch->region)
            continue;
        set_insertion_point(branch->region, check->condition);
        check->condition = graph_binary(OP_OR, graph_unary(OP_NOT, is_taken), check->condition);
        check->region = branch->region->parent;
    }
    int kept_count = 0;
    FOR_EACH (loop, graph->effectful_loops)
        if (loop != branch->node)
            graph->effectful_loops.items[kept_count++] = loop;
    graph->effectful_loops.count = kept_count;
}

// The new nodes are built in the branch's region, which the caller then merges into its parent.
static void convert_branch(Substitution *substitution, const LoopInfo *branch) {
    set_insertion_point(branch->region->parent, branch->node);
    Node *is_taken = build_is_taken(branch);
    substitution_add(substitution, branch->node, graph_cast(is_taken, DTYPE_I64));
    LoopVariableList variables = loop_list_variables(branch->node);
    FOR_EACH (variable, variables)
        substitution_add(substitution, variable.carried, variable.initial);
    FOR_EACH (result, branch->results) {
        set_insertion_point(branch->region, result);
        substitution_add(substitution, result, convert_result(substitution, branch, result, is_taken));
    }
    convert_effects(branch, is_taken);
}

static bool convert_innermost_branches(Graph *graph) {
    Compiler *c = graph->compiler;
    IfConverter converter = {.substitution.graph = graph};
    FOR_EACH (node, graph->nodes) {
        const Node *computed = node->kind == NODE_REDUCE ? node->operands[0] : node;
        if ((node->kind == NODE_POINTWISE || node->kind == NODE_REDUCE) && !node_is_product(computed)) {
            const void *key[] = {node->region, count_elements(computed)};
            MAP_PUT(c, &converter.computed_counts, key, node);
        }
    }
    LoopInfoList loops = list_loops(graph);
    bool *is_converted = NEW_ARRAY(c, bool, graph->region_count);
    FOR_EACH (loop, loops) {
        is_converted[loop->region->id] = can_speculate(loop) && is_cheap(&converter, loop);
        if (is_converted[loop->region->id])
            convert_branch(&converter.substitution, loop);
    }
    FOR_EACH (node, graph->nodes)
        if (node->region && is_converted[node->region->id])
            node->region = node->region->parent;
    return substitution_apply(&converter.substitution);
}

void convert_branches(Graph *graph) {
    for (int round = 0; graph->region_count && round < MAX_ROUNDS && convert_innermost_branches(graph); round++)
        remove_dead_variables(graph);
}
