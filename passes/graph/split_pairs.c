// Scalar replacement for nodes whose last axis has size 2, as those of complex tensors have. A read of one component
// goes through selects and sums to the node that computed that component, so the interleaved tensor is computed only
// where all of it is read.
//
//     %3: f32[N, 2] = select %mask, view %re[i0], view %im[i0]
//     %4: f32[N] = view %3[i0, 1]                                   becomes %im
#include "passes/passes.h"

enum { MAX_SPLIT_DEPTH = 256 }; // bounds the recursion

typedef struct PairSplitter {
    Map components; // by node and component
    int depth;
} PairSplitter;

static Node *get_component(PairSplitter *splitter, Node *pairs, int component);

static bool is_splittable(const Node *node) {
    return node->kind == NODE_POINTWISE && (node->op == OP_SELECT || node->op == OP_ADD || node->op == OP_CAST) &&
           node->shape.rank > 0 && size_is(node->shape.sizes[node->shape.rank - 1], 2);
}

static Node *forward_view(PairSplitter *splitter, Node *view) {
    if (view->kind != NODE_VIEW || !is_splittable(view->operands[0]) || splitter->depth > MAX_SPLIT_DEPTH)
        return view;
    IndexMap map = *view->map;
    Size component = map.index[--map.rank];
    if (!size_is(component, 0) && !size_is(component, 1))
        return view;
    map.index[map.rank] = NULL;
    return graph_view(get_component(splitter, view->operands[0], (int)component->constant), &map);
}

static Node *select_component(PairSplitter *splitter, Node *pairs, int component) {
    View view = view_select(&pairs->shape, pairs->shape.rank - 1, size_constant(pairs->graph->sizes, component));
    return forward_view(splitter, graph_view(pairs, &view.forward));
}

static Node *get_component(PairSplitter *splitter, Node *pairs, int component) {
    const void *key[] = {pairs, component ? pairs : NULL};
    Node *result = MAP_GET(&splitter->components, key);
    if (result)
        return result;
    Node *operands[3] = {0};
    splitter->depth++;
    for (int i = 0; i < pairs->operand_count; i++)
        operands[i] = select_component(splitter, pairs->operands[i], component);
    splitter->depth--;
    result = graph_pointwise(pairs->op, pairs->dtype, operands);
    MAP_PUT(pairs->graph->compiler, &splitter->components, key, result);
    return result;
}

static Node *split_node(const Node *old, Node *const *operands, void *splitter) {
    return forward_view(splitter, graph_rebuild(old, operands));
}

void split_pairs(Graph *graph) {
    graph_rewrite(graph, split_node, &(PairSplitter){0});
}
