// Scalar replacement of loop variables: array of structures to structure of arrays.
//
// A variable such as f32[B, 2] whose components the loop reads separately becomes a variable f32[B] for each component,
// and so does each pointwise node of that shape. The body is then elementwise along B, with contiguous vectors. Each
// split node is replaced by a concatenation of its components, which `simplify` forwards to the reads of one.
#include "passes/graph/loops/analysis.h"

enum { MAX_COMPONENTS = 4, MAX_ROUNDS = 4 }; // a round splits the nodes of one shape in each innermost loop

typedef struct Components {
    Node *nodes[MAX_COMPONENTS];
} Components;

typedef struct VariableSplitter {
    Substitution *substitution;
    const LoopInfo *loop;
    const Shape *shape; // of the nodes to split
    int count;          // the extent of its last axis
    Map components;     // by split node
} VariableSplitter;

static bool is_split(const VariableSplitter *splitter, const Node *node) {
    return node->region == splitter->loop->region && (node->kind == NODE_CARRIED || node->kind == NODE_POINTWISE) &&
           shape_equals(&node->shape, splitter->shape);
}

static Axes get_component_axes(const Node *node) {
    return AXIS(node->shape.rank - 1);
}

// Whether some use of a split node reads one component, and none needs the components interleaved.
static bool is_profitable(const VariableSplitter *splitter) {
    bool reads_component = false;
    FOR_EACH (user, splitter->loop->nodes) {
        for (int i = 0; i < user->operand_count && !is_split(splitter, user); i++) {
            const Node *operand = user->operands[i];
            if (!is_split(splitter, operand))
                continue;
            if (user->kind == NODE_VIEW && size_is_constant(user->map->index[user->map->rank - 1]))
                reads_component = true;
            else if (user->kind != NODE_REDUCE || !(user->axes & get_component_axes(operand)))
                return false;
        }
    }
    return reads_component;
}

static Node *get_component(const VariableSplitter *splitter, Node *node, int index) {
    const Components *components = MAP_GET(&splitter->components, node);
    if (components)
        return components->nodes[index];
    View view = view_select(&node->shape, node->shape.rank - 1, size_constant(node->graph->sizes, index));
    return graph_view(node, &view.forward);
}

static void replace_by_concatenation(const VariableSplitter *splitter, const Node *node, const Components *components) {
    Node *result = NULL;
    for (int i = 0; i < splitter->count; i++) {
        View view = view_select(&node->shape, node->shape.rank - 1, size_constant(node->graph->sizes, i));
        Node *padded = graph_view(components->nodes[i], &view.backward);
        result = i ? graph_select(graph_condition_mask(node->graph, &view.backward), padded, result) : padded;
    }
    substitution_add(splitter->substitution, node, result);
}

static bool is_concatenation(const Node *node) {
    const Node *mask = node_has_op(node, OP_SELECT) ? node->operands[0] : NULL;
    return mask && mask->kind == NODE_VIEW && mask->operands[0]->kind == NODE_SPLAT;
}

static void split_node(VariableSplitter *splitter, const Node *node) {
    Components *components = NEW(node->graph->compiler, Components);
    Shape shape = shape_drop_axes(&node->shape, get_component_axes(node));
    for (int i = 0; i < splitter->count; i++) {
        Node *operands[3];
        for (int j = 0; j < node->operand_count; j++)
            operands[j] = get_component(splitter, node->operands[j], i);
        components->nodes[i] = node->kind == NODE_CARRIED ? graph_carried(node->region, node->dtype, &shape)
                                                          : graph_rebuild(node, operands);
    }
    MAP_PUT(node->graph->compiler, &splitter->components, node, components);
    if (!is_concatenation(node)) // its replacement might contain it
        replace_by_concatenation(splitter, node, components);
}

static void split_reduction(const VariableSplitter *splitter, const Node *reduction) {
    Node *source = reduction->operands[0], *combined = get_component(splitter, source, 0);
    for (int i = 1; i < splitter->count; i++)
        combined = graph_binary(reduction->op, combined, get_component(splitter, source, i));
    substitution_add(splitter->substitution, reduction,
                     graph_reduce(reduction->op, combined, reduction->axes & ~get_component_axes(source)));
}

static LoopVariableList split_variable_list(const VariableSplitter *splitter) {
    const LoopInfo *loop = splitter->loop;
    Compiler *c = loop->node->graph->compiler;
    LoopVariableList variables = loop_list_variables(loop->node), split = {0};
    FOR_EACH (variable, variables) {
        if (!is_split(splitter, variable.carried))
            APPEND(c, split, variable);
        for (int i = 0; is_split(splitter, variable.carried) && i < splitter->count; i++) {
            set_insertion_point(loop->region, variable.carried);
            APPEND(c, split,
                   (LoopVariable){get_component(splitter, variable.carried, i),
                                  get_component(splitter, variable.initial, i),
                                  get_component(splitter, variable.next, i)});
        }
    }
    return split;
}

static void split_loop(VariableSplitter *splitter) {
    const LoopInfo *loop = splitter->loop;
    FOR_EACH (node, loop->nodes) {
        set_insertion_point(loop->region, node);
        if (is_split(splitter, node))
            split_node(splitter, node);
        else if (node->kind == NODE_REDUCE && is_split(splitter, node->operands[0]))
            split_reduction(splitter, node);
    }
    Node *replacement =
        replace_loop(splitter->substitution, loop, loop->node->operands[0], split_variable_list(splitter));
    FOR_EACH (result, loop->results) {
        if (!is_split(splitter, result->operands[1]))
            continue;
        Components components;
        for (int i = 0; i < splitter->count; i++) {
            Node *value = get_component(splitter, result->operands[1], i);
            components.nodes[i] = (result->kind == NODE_FINAL ? graph_final : graph_stack)(replacement, value);
        }
        replace_by_concatenation(splitter, result, &components);
    }
}

static void split_one_shape(Substitution *substitution, const LoopInfo *loop) {
    LoopVariableList variables = loop_list_variables(loop->node);
    FOR_EACH (variable, variables) {
        const Shape *shape = &variable.carried->shape;
        Size extent = shape->rank > 1 ? shape->sizes[shape->rank - 1] : NULL;
        if (!extent || !size_is_constant(extent) || extent->constant < 2 || extent->constant > MAX_COMPONENTS)
            continue;
        VariableSplitter splitter = {substitution, loop, shape, .count = (int)extent->constant};
        if (is_profitable(&splitter)) {
            split_loop(&splitter);
            return;
        }
    }
}

void split_variables(Graph *graph) {
    for (int round = 0; graph->region_count && round < MAX_ROUNDS; round++) {
        Substitution substitution = {.graph = graph};
        LoopInfoList loops = list_loops(graph);
        FOR_EACH (loop, loops)
            if (!loop->region->is_branch && !loop->has_children)
                split_one_shape(&substitution, loop);
        if (!substitution_apply(&substitution))
            return;
    }
}
