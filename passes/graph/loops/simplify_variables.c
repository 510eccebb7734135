// Removes redundant loop variables and stacks:
//
// - A variable that never changes is its initial value.
// - Two variables with the same initial and next values are one.
// - A variable that is only written, one row in each iteration, is a stack.
// - A stack of an invariant is a broadcast, and a stack of a view is a view of a stack.
#include "passes/graph/loops/analysis.h"

enum { MAX_ROUNDS = 8 }; // each may expose more, through a level of nesting; bounds compile time

// ---- Invariant and duplicate variables

// Returns the node that always equals `variable`: its initial value, or one of the `kept` variables. Or NULL.
static Node *find_equivalent(LoopVariable variable, LoopVariableList kept) {
    if (variable.next == variable.carried || variable.next == variable.initial)
        return variable.initial;
    FOR_EACH (other, kept)
        if (other.initial == variable.initial && other.next == variable.next)
            return other.carried;
    return NULL;
}

static void remove_redundant_variables(Substitution *substitution, const LoopInfo *loop) {
    LoopVariableList variables = loop_list_variables(loop->node), kept = {0};
    FOR_EACH (variable, variables) {
        Node *equivalent = find_equivalent(variable, kept);
        if (!equivalent) {
            APPEND(substitution->graph->compiler, kept, variable);
            continue;
        }
        substitution_add(substitution, variable.carried, equivalent);
        FOR_EACH (result, loop->results)
            if (result->kind == NODE_FINAL && result->operands[1] == variable.carried && equivalent == variable.initial)
                substitution_add(substitution, result, equivalent);
    }
    if (kept.count < variables.count)
        replace_loop(substitution, loop, loop->node->operands[0], kept);
}

// ---- Variables that are written by rows

// Whether `update` writes the whole slice of its base at the loop's index, counted from either end of one axis. If so,
// sets `to_stack` to the map from the base's index to that of a stack of the values.
static bool match_row_update(const Node *update, const Region *region, IndexMap *to_stack) {
    const Shape *base = &update->shape, *values = &update->map->domain;
    Size last = size_plus(region->trip_count, -1);
    *to_stack = (IndexMap){.domain = *base, .rank = values->rank + 1};
    int matched_count = 0;
    for (int p = 0; p < values->rank; p++) {
        to_stack->index[p + 1] = size_constant(update->graph->sizes, 0);
        matched_count += size_is(values->sizes[p], 1);
    }
    for (int d = 0; d < base->rank; d++) {
        Size index = update->map->index[d], position = size_index(d, base->sizes[d]);
        int p = index_get_axis(index);
        if (p != NO_AXIS && values->sizes[p] == base->sizes[d] && size_is(to_stack->index[p + 1], 0)) {
            to_stack->index[p + 1] = position;
            matched_count++;
        } else if (!to_stack->index[0] && base->sizes[d] == region->trip_count &&
                   (index == region->index || index == size_sub(last, region->index))) {
            to_stack->index[0] = index == region->index ? position : size_sub(last, position);
        } else if (!size_is(base->sizes[d], 1)) {
            return false;
        }
    }
    return to_stack->index[0] && matched_count == values->rank;
}

// Returns the sum of the values that lead from `variable.carried` to `variable.next`, through one update or several
// accumulating ones with the same map. Returns NULL for anything else, or if the loop reads the variable.
static Node *sum_written_values(LoopVariable variable, const int *use_counts) {
    Node *sum = NULL, *node = variable.next;
    for (; node->kind == NODE_UPDATE; node = node->operands[0]) {
        bool is_sum = node->accumulates && variable.next->accumulates;
        if (use_counts[node->id] != 1 || node->map != variable.next->map || (sum && !is_sum))
            return NULL;
        sum = sum ? graph_binary(OP_ADD, node->operands[1], sum) : node->operands[1];
    }
    // Its uses are the loop, the first update and the NODE_FINAL.
    return node == variable.carried && use_counts[node->id] == 3 ? sum : NULL;
}

static void convert_to_stack(Substitution *substitution, const LoopInfo *loop, const Node *final,
                             const int *use_counts) {
    LoopVariable variable = loop_find_variable(loop->node, final->operands[1]);
    const Node *update = variable.next;
    IndexMap to_stack;
    // Writing to any other initial value in place saves a copy.
    if (update->kind != NODE_UPDATE || !(update->accumulates || variable.initial->kind == NODE_SPLAT) ||
        update->operands[1]->shape.rank == MAX_RANK || !match_row_update(update, loop->region, &to_stack))
        return;
    set_insertion_point(loop->region, update);
    Node *values = sum_written_values(variable, use_counts);
    if (!values)
        return;
    set_insertion_point(loop->region->parent, update);
    Node *rows = graph_view(graph_stack(loop->node, values), &to_stack);
    bool has_base = update->accumulates && !is_zero_splat(variable.initial);
    substitution_add(substitution, final, has_base ? graph_binary(OP_ADD, variable.initial, rows) : rows);
}

// ---- Stacks

static bool should_stack_source(const LoopInfo *loop, const Node *view) {
    const Node *source = view->operands[0];
    if (source->region != loop->region || source->shape.rank == MAX_RANK || view->map->conditions.count ||
        node_mentions_region(view, loop->region) || shape_depends_on(&source->shape, loop->region))
        return false;
    // A transposed stack may be the layout that the result needs.
    return loop_has_stack(loop, source) || node_is_reshape(view);
}

static void simplify_stack(Substitution *substitution, const LoopInfo *loop, const Node *stack) {
    Node *value = stack->operands[1];
    set_insertion_point(loop->region->parent, stack);
    if (value->region != loop->region) {
        substitution_add(substitution, stack, build_broadcast(value, &stack->shape));
    } else if (value->kind == NODE_VIEW && should_stack_source(loop, value)) {
        IndexMap identity = map_identity(&stack->shape);
        IndexMap map = {stack->shape, value->map->rank + 1, .index = {identity.index[0]}};
        for (int p = 0; p < value->map->rank; p++)
            map.index[p + 1] = size_substitute_indices(value->map->index[p], identity.index + 1);
        substitution_add(substitution, stack, graph_view(graph_stack(loop->node, value->operands[0]), &map));
    }
}

// ---- The pass

static bool simplify_loop_variables(Graph *graph) {
    Substitution substitution = {.graph = graph};
    LoopInfoList loops = list_loops(graph);
    FOR_EACH (loop, loops)
        remove_redundant_variables(&substitution, loop);
    return substitution_apply(&substitution);
}

static bool simplify_loop_results(Graph *graph) {
    Substitution substitution = {.graph = graph};
    LoopInfoList loops = list_loops(graph);
    const int *use_counts = graph_count_uses(graph);
    FOR_EACH (loop, loops) {
        FOR_EACH (result, loop->results) {
            if (result->kind == NODE_STACK && !loop->region->is_branch)
                simplify_stack(&substitution, loop, result);
            else if (result->kind == NODE_FINAL && loop_fills_stacks(loop))
                convert_to_stack(&substitution, loop, result, use_counts);
        }
    }
    return substitution_apply(&substitution);
}

void simplify_variables(Graph *graph) {
    for (int round = 0; graph->region_count && round < MAX_ROUNDS; round++) {
        bool has_changed = simplify_loop_variables(graph);
        if (!simplify_loop_results(graph) && !has_changed)
            return;
        remove_dead_variables(graph);
    }
}
