// The tensor graph as text.
#include "ir/outline.h"

static void print_literal(Text *out, const Node *node) {
    enum { MAX_PRINTED_ELEMENTS = 6 };
    int64_t count = shape_count_elements(node->graph->sizes, &node->shape)->constant;
    for (int i = 0; i < MIN(count, MAX_PRINTED_ELEMENTS); i++) {
        Scalar value = scalar_load(node->dtype, node->bytes, i);
        text_add(out, "%s%s", i ? ", " : "literal [", scalar_string(node->graph->compiler, node->dtype, value));
    }
    text_add(out, "%s]", count > MAX_PRINTED_ELEMENTS ? ", ..." : "");
}

void map_print(Text *out, const IndexMap *map) {
    text_add(out, "[");
    for (int p = 0; p < map->rank; p++)
        text_add(out, "%s%s", p ? ", " : "", size_string(map->index[p]));
    text_add(out, "]");
    for (int i = 0; i < map->conditions.count; i++)
        text_add(out, " %s %s >= 0", i ? "and" : "if", size_string(map->conditions.items[i]));
}

static void print_region(Text *out, const Region *region) {
    text_add(out, "%s r%d (", region->is_branch ? "branch" : "loop", region->id);
    text_add(out, "%s < %s", size_string(region->index), region->trip_count ? size_string(region->trip_count) : "inf");
    FOR_EACH (requirement, region->requirements)
        text_add(out, ", require %s >= 0", size_string(requirement.nonnegative));
    text_add(out, "%s)", region->is_reversed && !region->is_branch ? ", reversed" : "");
}

static void print_operation(Text *out, const Node *node) {
    const Graph *graph = node->graph;
    switch (node->kind) {
    case NODE_PARAMETER: text_add(out, "parameter %s", graph->parameters.items[node->parameter].name); break;
    case NODE_RANDOM_STATE: text_add(out, "random_state"); break;
    case NODE_SPLAT: text_add(out, "splat %s", scalar_string(graph->compiler, node->dtype, node->splat)); break;
    case NODE_LITERAL: print_literal(out, node); break;
    case NODE_INDEX: text_add(out, "index %s", size_string(node->index)); break;
    case NODE_POINTWISE: text_add(out, "%s", op_info[node->op].name); break;
    case NODE_VIEW: text_add(out, "view"); break;
    case NODE_GATHER: text_add(out, "gather"); break;
    case NODE_SCATTER:
        text_add(out, "%s", node->accumulates ? "scatter_add" : node->op == OP_MAX ? "scatter_max" : "scatter");
        break;
    case NODE_UPDATE: text_add(out, "%s", node->accumulates ? "update_add" : "update"); break;
    case NODE_REDUCE: text_add(out, "reduce_%s", op_info[node->op].name); break;
    case NODE_SCAN: text_add(out, "scan_%s", op_info[node->op].name); break;
    case NODE_SORT: text_add(out, "sort"); break;
    case NODE_CARRIED: text_add(out, "carried"); break;
    case NODE_LOOP: print_region(out, node->body); break;
    case NODE_FINAL: text_add(out, "final"); break;
    case NODE_STACK: text_add(out, "stack"); break;
    case NODE_BUFFER: text_add(out, "buffer"); break;
    case NODE_CALL: text_add(out, "call %s", node->callee->body->name); break;
    case NODE_OUTPUT: text_add(out, "output"); break;
    }
}

void node_print(Text *out, const Node *node) {
    text_add(out, "%%%d: %s = ", node->id, type_string(node->graph->compiler, node->dtype, &node->shape));
    print_operation(out, node);
    for (int i = 0; i < node->operand_count; i++)
        text_add(out, "%s %%%d", i ? "," : "", node->operands[i]->id);
    if (node->kind == NODE_UPDATE)
        text_add(out, " at ");
    if (node->kind == NODE_VIEW || node->kind == NODE_UPDATE)
        map_print(out, node->map);
    FOR_EACH_BIT (axis, node->axes)
        text_add(out, "%s i%d", node->axes & (AXIS(axis) - 1) ? "," : " over", (int)axis);
}

static void print_signature(Text *out, const Graph *graph) {
    text_add(out, "graph %s(", graph->name);
    for (int i = 0; i < graph->parameters.count; i++) {
        const Parameter *parameter = &graph->parameters.items[i];
        const char *type = parameter->kind == PARAMETER_FLOAT ? "float" : "int";
        if (parameter->kind == PARAMETER_TENSOR)
            type = type_string(graph->compiler, parameter->dtype, &parameter->shape);
        text_add(out, "%s%s: %s", i ? ", " : "", parameter->name, type);
    }
    text_add(out, "):\n");
}

static void print_roots(Text *out, const Graph *graph) {
    FOR_EACH (computed, graph->computed_sizes)
        text_add(out, "    size %s = %%%d\n", size_string(computed.symbol), computed.value->id);
    FOR_EACH (check, graph->checks)
        text_add(out, "    check %%%d  # %s\n", check.condition->id, message_string(graph->compiler, &check.message));
    FOR_EACH (print, graph->prints)
        if (print.value)
            text_add(out, "    print %%%d\n", print.value->id);
    FOR_EACH (parameter, graph->parameters)
        if (parameter.update)
            text_add(out, "    update %s = %%%d\n", parameter.name, parameter.update->id);
    text_add(out, "    return");
    for (int i = 0; i < graph->results.count; i++)
        text_add(out, "%s %%%d", i ? "," : "", graph->results.items[i]->id);
    text_add(out, "\n");
}

void graph_print(Text *out, Graph *graph) {
    const int *uses = graph_count_uses(graph);
    print_signature(out, graph);
    FOR_EACH (requirement, graph->requirements)
        text_add(out, "    require %s >= 0\n", size_string(requirement.nonnegative));
    FOR_EACH (node, graph->nodes) {
        if (!uses[node->id])
            continue;
        text_add(out, "    ");
        node_print(out, node);
        if (node->region)
            text_add(out, " in r%d", node->region->id);
        if (node->span.source)
            text_add(out, "  # line %d", span_line(node->span));
        text_add(out, "\n");
    }
    print_roots(out, graph);
    FOR_EACH (node, graph->nodes)
        if (node->kind == NODE_CALL)
            graph_print(out, node->callee->body);
}
