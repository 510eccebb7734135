// Dead code elimination across iterations. It removes the loop variables and computed sizes that no result and no
// effect depends on, and then the loops that have no use left.
#include "passes/graph/loops/analysis.h"

typedef struct Liveness {
    Graph *graph;
    bool *is_live;           // by node id
    bool *is_size_live;      // as graph->computed_sizes
    bool *is_region_live;    // by region id
    LoopVariable *variables; // by the node id of `carried`
    NodeList worklist;
} Liveness;

static void mark_node(Liveness *liveness, Node *node) {
    if (!liveness->is_live[node->id])
        APPEND(node->graph->compiler, liveness->worklist, node);
    liveness->is_live[node->id] = true;
}

static void mark_size(Liveness *liveness, Size size, const Region *region) {
    SizeList symbols = {0};
    if (size->is_computed)
        size_collect_symbols(size, &symbols);
    FOR_EACH (symbol, symbols) {
        const ComputedSize *computed = graph_find_computed_size(liveness->graph, symbol, region);
        if (!computed)
            continue;
        liveness->is_size_live[computed - liveness->graph->computed_sizes.items] = true;
        mark_node(liveness, computed->value);
    }
}

static void mark_sizes(Liveness *liveness, SizeList sizes, const Region *region) {
    FOR_EACH (size, sizes)
        mark_size(liveness, size, region);
}

// Marks the loops around an effect in `region`.
static void mark_enclosing_loops(Liveness *liveness, const Region *region) {
    for (; region && !liveness->is_region_live[region->id]; region = region->parent) {
        liveness->is_region_live[region->id] = true;
        mark_node(liveness, region->node);
    }
}

static void mark_dependencies(Liveness *liveness, const Node *node) {
    if (node->kind == NODE_CARRIED && liveness->variables[node->id].carried) {
        mark_node(liveness, liveness->variables[node->id].initial);
        mark_node(liveness, liveness->variables[node->id].next);
    }
    for (int i = 0; i < (node->kind == NODE_LOOP ? 1 : node->operand_count); i++)
        mark_node(liveness, node->operands[i]);
    if (liveness->graph->computed_sizes.count)
        mark_sizes(liveness, collect_node_symbols(node), node->region);
}

static void mark_effects(Liveness *liveness) {
    Graph *graph = liveness->graph;
    FOR_EACH (check, graph->checks) {
        mark_enclosing_loops(liveness, check.region);
        mark_sizes(liveness, check.message.values, check.region);
    }
    FOR_EACH (print, graph->prints)
        mark_enclosing_loops(liveness, print.region);
    FOR_EACH (loop, graph->effectful_loops) {
        FOR_EACH (requirement, loop->body->requirements) {
            mark_enclosing_loops(liveness, loop->body);
            mark_size(liveness, requirement.nonnegative, loop->body);
            mark_sizes(liveness, requirement.message.values, loop->body);
        }
    }
}

// The roots without the computed sizes and the effectful loops, which are live only if something needs them.
static RootList list_unconditional_roots(const Graph *graph) {
    Graph stripped = *graph;
    stripped.computed_sizes.count = stripped.effectful_loops.count = 0;
    return graph_roots(&stripped);
}

static Liveness analyze_liveness(Graph *graph) {
    Compiler *c = graph->compiler;
    Liveness liveness = {graph, NEW_ARRAY(c, bool, graph->nodes.count), NEW_ARRAY(c, bool, graph->computed_sizes.count),
                         NEW_ARRAY(c, bool, graph->region_count),
                         .variables = NEW_ARRAY(c, LoopVariable, graph->nodes.count)};
    FOR_EACH (node, graph->nodes)
        for (int i = 0; node->kind == NODE_LOOP && i < loop_count_variables(node); i++)
            liveness.variables[loop_get_variable(node->operands, i).carried->id] = loop_get_variable(node->operands, i);
    RootList roots = list_unconditional_roots(graph);
    FOR_EACH (root, roots)
        mark_node(&liveness, *root);
    mark_effects(&liveness);
    while (liveness.worklist.count > 0)
        mark_dependencies(&liveness, liveness.worklist.items[--liveness.worklist.count]);
    return liveness;
}

static void remove_dead_roots(const Liveness *liveness) {
    Graph *graph = liveness->graph;
    int size_count = 0, loop_count = 0;
    for (int i = 0; i < graph->computed_sizes.count; i++)
        if (liveness->is_size_live[i])
            graph->computed_sizes.items[size_count++] = graph->computed_sizes.items[i];
    FOR_EACH (loop, graph->effectful_loops)
        if (liveness->is_live[loop->id])
            graph->effectful_loops.items[loop_count++] = loop;
    graph->computed_sizes.count = size_count;
    graph->effectful_loops.count = loop_count;
}

void remove_dead_variables(Graph *graph) {
    if (!graph->region_count)
        return;
    Liveness liveness = analyze_liveness(graph);
    LoopInfoList loops = list_loops(graph);
    remove_dead_roots(&liveness);
    Substitution substitution = {.graph = graph};
    FOR_EACH (loop, loops) {
        LoopVariableList variables = loop_list_variables(loop->node), live = {0};
        FOR_EACH (variable, variables)
            if (liveness.is_live[variable.carried->id])
                APPEND(graph->compiler, live, variable);
        if (live.count < variables.count)
            replace_loop(&substitution, loop, loop->node->operands[0], live);
    }
    substitution_apply(&substitution);
}
