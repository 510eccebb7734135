// The typing rules of the tensor graph.
#include "ir/outline.h"

#define EXPECT(node, condition) ((condition) ? (void)0 : report_invalid_node(node, #condition))

static _Noreturn void report_invalid_node(const Node *node, const char *condition) {
    Compiler *c = node->graph->compiler;
    Text text = {.compiler = c};
    node_print(&text, node);
    for (int i = 0; i < node->operand_count; i++)
        text_add(&text, "%s%s", i ? ", " : " of ", type_string(c, node->operands[i]->dtype, &node->operands[i]->shape));
    fail_bug(c, "invariant %s does not hold in %s", condition, text_string(&text));
}

static bool op_accepts(Op op, DType dtype) {
    if (dtype == DTYPE_F16 || dtype == DTYPE_BF16)
        return false;
    if (op == OP_MAX || op == OP_MIN || op == OP_DROPPABLE || op == OP_MATERIALIZE || op_is_comparison(op))
        return true;
    if (op_is_dot(op))
        return dtype == DTYPE_I32;
    if (op_has_trait(op, TRAIT_BITWISE))
        return !dtype_is_float(dtype);
    if (op_has_trait(op, TRAIT_SHIFT))
        return dtype_is_integer(dtype);
    if (op_has_trait(op, TRAIT_FLOAT_ONLY) || op == OP_MAX_NUM)
        return dtype_is_float(dtype);
    return dtype != DTYPE_BOOL;
}

static void verify_pointwise(const Node *node) {
    Op op = node->op;
    EXPECT(node, node->operand_count == op_info[op].operand_count);
    DType operand_type = node->operands[node->operand_count - 1]->dtype;
    for (int i = 0; i < node->operand_count; i++) {
        EXPECT(node, shape_equals(&node->operands[i]->shape, &node->shape));
        EXPECT(node, node->operands[i]->dtype == (op == OP_SELECT && i == 0 ? DTYPE_BOOL : operand_type));
    }
    if (op == OP_BITCAST) {
        EXPECT(node, dtype_bytes(node->dtype) == dtype_bytes(operand_type));
    } else if (op != OP_CAST) {
        EXPECT(node, node->dtype == (op_is_comparison(op) ? DTYPE_BOOL : operand_type));
        EXPECT(node, op == OP_SELECT || op_accepts(op, operand_type));
    }
}

static bool is_within_rank(const Node *node, Size size) {
    return size && size->pool == node->graph->sizes && size->axes < AXIS(node->shape.rank);
}

static void verify_view(const Node *node) {
    const IndexMap *map = node->map;
    EXPECT(node, node->operand_count == 1 && node->dtype == node->operands[0]->dtype);
    EXPECT(node, shape_equals(&map->domain, &node->shape) && map->rank == node->operands[0]->shape.rank);
    for (int p = 0; p < map->rank; p++)
        EXPECT(node, is_within_rank(node, map->index[p]));
    FOR_EACH (condition, map->conditions)
        EXPECT(node, is_within_rank(node, condition));
}

static void verify_indices(const Node *node, int first, const Shape *shape) {
    EXPECT(node, node->operand_count == first + node->operands[0]->shape.rank);
    EXPECT(node, node->dtype == node->operands[0]->dtype);
    for (int i = first; i < node->operand_count; i++)
        EXPECT(node, node->operands[i]->dtype == DTYPE_I64 && shape_equals(&node->operands[i]->shape, shape));
}

static void verify_scatter(const Node *node) {
    verify_indices(node, 2, &node->operands[1]->shape);
    EXPECT(node, node->operands[1]->dtype == node->dtype && shape_equals(&node->operands[0]->shape, &node->shape));
    EXPECT(node, !node->accumulates || op_accepts(OP_ADD, node->dtype));
}

static void verify_update(const Node *node) {
    EXPECT(node, node->operand_count == 2);
    const Node *base = node->operands[0], *values = node->operands[1];
    EXPECT(node, base->dtype == node->dtype && values->dtype == node->dtype);
    EXPECT(node, shape_equals(&base->shape, &node->shape) && shape_equals(&node->inverse->domain, &node->shape));
    EXPECT(node, shape_equals(&node->map->domain, &values->shape) && !node->map->conditions.count);
    EXPECT(node, node->map->rank == node->shape.rank && node->inverse->rank == values->shape.rank);
    for (int p = 0; p < node->map->rank; p++)
        EXPECT(node, is_within_rank(values, node->map->index[p]));
    EXPECT(node, !node->accumulates || op_accepts(OP_ADD, node->dtype));
}

static void verify_reduction(const Node *node) {
    const Node *source = node->operands[0];
    bool is_scan = node->kind == NODE_SCAN;
    Shape shape = shape_drop_axes(&source->shape, is_scan ? 0 : node->axes);
    EXPECT(node, node->op == OP_ADD || node->op == OP_MUL || node->op == OP_MAX ||
                     (!is_scan && op_has_trait(node->op, TRAIT_REDUCTION)));
    EXPECT(node, node->dtype == source->dtype && op_accepts(node->op, node->dtype));
    EXPECT(node, node->axes && node->axes < AXIS(source->shape.rank) && shape_equals(&node->shape, &shape));
}

static bool have_same_type(const Node *a, const Node *b) {
    return a->dtype == b->dtype && shape_equals(&a->shape, &b->shape);
}

static void verify_loop(const Node *node) {
    const Node *condition = node->operands[0];
    EXPECT(node, node->operand_count % 3 == 1 && node->region == node->body->parent);
    EXPECT(node, condition->dtype == DTYPE_BOOL && condition->shape.rank == 0);
    EXPECT(node, region_contains(condition->region, node->region) || condition->kind == NODE_CARRIED);
    for (int i = 0; i < loop_count_variables(node); i++) {
        LoopVariable variable = loop_get_variable(node->operands, i);
        EXPECT(node, variable.carried->kind == NODE_CARRIED && variable.carried->region == node->body);
        EXPECT(node, have_same_type(variable.carried, variable.initial));
        EXPECT(node, have_same_type(variable.carried, variable.next));
        EXPECT(node, region_contains(variable.initial->region, node->region));
        EXPECT(node, region_contains(variable.next->region, node->body));
    }
}

static void verify_loop_result(const Node *node) {
    const Node *loop = node->operands[0], *value = node->operands[1];
    EXPECT(node, loop->kind == NODE_LOOP && node->region == loop->region && node->dtype == value->dtype);
    EXPECT(node, region_contains(value->region, loop->body));
    if (node->kind == NODE_FINAL)
        EXPECT(node, value->kind == NODE_CARRIED && value->region == loop->body);
    for (int p = 0, skipped = node->kind == NODE_STACK; p < value->shape.rank; p++)
        EXPECT(node, node->shape.sizes[p + skipped] == value->shape.sizes[p]);
}

static void verify_call(const Node *node) {
    const Graph *body = node->callee->body;
    EXPECT(node, node->operand_count == body->parameters.count);
    for (int i = 0; i < node->operand_count; i++) {
        EXPECT(node, shape_equals(&node->operands[i]->shape, &body->parameters.items[i].shape));
        EXPECT(node, !body->parameters.items[i].update || node->operands[i]->kind == NODE_BUFFER);
    }
}

void node_verify(const Node *node) {
    for (int p = 0; p < node->shape.rank; p++)
        VERIFY(node->graph->compiler, node->shape.sizes[p]->pool == node->graph->sizes && !node->shape.sizes[p]->axes);
    for (int i = 0; i < node->operand_count; i++)
        EXPECT(node, graph_contains(node->graph, node->operands[i]));
    switch (node->kind) {
    case NODE_INDEX: EXPECT(node, node->dtype == DTYPE_I64 && is_within_rank(node, node->index)); break;
    case NODE_POINTWISE: verify_pointwise(node); break;
    case NODE_VIEW: verify_view(node); break;
    case NODE_GATHER: verify_indices(node, 1, &node->shape); break;
    case NODE_SCATTER: verify_scatter(node); break;
    case NODE_UPDATE: verify_update(node); break;
    case NODE_REDUCE:
    case NODE_SCAN: verify_reduction(node); break;
    case NODE_SORT: EXPECT(node, node->operands[0]->dtype == DTYPE_I32 || node->operands[0]->dtype == DTYPE_I64); break;
    case NODE_LOOP: verify_loop(node); break;
    case NODE_FINAL:
    case NODE_STACK: verify_loop_result(node); break;
    case NODE_BUFFER: EXPECT(node, !node->operand_count || have_same_type(node, node->operands[0])); break;
    case NODE_CALL: verify_call(node); break;
    case NODE_OUTPUT:
        EXPECT(node, node->operands[0]->kind == NODE_BUFFER && node->operands[1]->kind == NODE_CALL);
        break;
    default: EXPECT(node, node->operand_count == 0);
    }
}

void graph_verify(Graph *graph) {
    Compiler *c = graph->compiler;
    FOR_EACH (node, graph->nodes) {
        VERIFY(c, node->graph == graph && graph_contains(graph, node));
        node_verify(node);
        for (int i = 0; i < node->operand_count; i++) {
            EXPECT(node, node->operands[i]->id < node->id);
            EXPECT(node, node_is_control_flow(node) || region_contains(node->operands[i]->region, node->region));
        }
    }
    RootList roots = graph_roots(graph);
    FOR_EACH (root, roots)
        VERIFY(c, graph_contains(graph, *root));
    FOR_EACH (parameter, graph->parameters) {
        const Node *update = parameter.update;
        if (update)
            EXPECT(update, update->dtype == parameter.dtype && shape_equals(&update->shape, &parameter.shape));
    }
    FOR_EACH (check, graph->checks)
        EXPECT(check.condition, check.condition->dtype == DTYPE_BOOL && check.condition->shape.rank == 0);
    FOR_EACH (computed, graph->computed_sizes)
        EXPECT(computed.value, computed.value->dtype == DTYPE_I64 && computed.value->shape.rank == 0);
}
