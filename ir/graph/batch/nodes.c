// The image of a node: one rule for each NodeKind. loops.c has those for control flow.
#include "ir/graph/batch/internal.h"

#include <stdlib.h>

// The context of one node's image.
typedef struct Rewrite {
    Batcher *batcher;
    const Region *region; // of the original
    bool is_batched;      // the image has a leading batch axis
} Rewrite;

// ---- Sizes, shapes and index maps

static Size get_batch_index(const Batcher *batcher) {
    return size_index(0, batcher->extent);
}

static Size get_computed_size_image(Batcher *batcher, ComputedSize computed) {
    Size upper = size_as_atom(computed.symbol)->symbol.upper;
    if (get_size_dependence(batcher, upper, computed.region) == VARYING)
        upper = size_upper_bound(upper);
    return graph_computed_size(get_image(batcher, computed.value), get_size_image(batcher, upper, computed.region));
}

static Size rewrite_atom(const Atom *atom, void *context) {
    const Rewrite *rewrite = context;
    Batcher *batcher = rewrite->batcher;
    if (atom->kind == ATOM_INDEX)
        return size_index(atom->position + rewrite->is_batched, get_size_image(batcher, atom->a, rewrite->region));
    if (atom->size == batcher->symbol)
        return get_batch_index(batcher);
    if (!get_symbol_dependence(batcher, atom->size, rewrite->region))
        return NULL;
    return get_computed_size_image(batcher, *find_computed_size(batcher, atom->size, rewrite->region));
}

// With a batch axis, the symbol becomes the index of axis 0, and the index of each axis p that of axis p + 1.
static Size rewrite_size(const Rewrite *rewrite, Size size) {
    return size_substitute(size, rewrite_atom, (void *)rewrite);
}

Size get_size_image(Batcher *batcher, Size size, const Region *region) {
    return size && size->is_computed ? rewrite_size(&(Rewrite){batcher, region, false}, size) : size;
}

static Shape rewrite_shape(const Rewrite *rewrite, const Shape *shape) {
    Shape image = {0};
    if (rewrite->is_batched)
        shape_append(&image, rewrite->batcher->extent);
    for (int p = 0; p < shape->rank; p++)
        shape_append(&image, get_size_image(rewrite->batcher, shape->sizes[p], rewrite->region));
    return image;
}

static IndexMap rewrite_map(const Rewrite *rewrite, const IndexMap *map, bool is_source_batched) {
    IndexMap image = {.domain = rewrite_shape(rewrite, &map->domain)};
    if (is_source_batched)
        image.index[image.rank++] = get_batch_index(rewrite->batcher);
    for (int p = 0; p < map->rank; p++)
        image.index[image.rank++] = rewrite_size(rewrite, map->index[p]);
    FOR_EACH (condition, map->conditions)
        map_add_condition(&image, rewrite_size(rewrite, condition));
    return image;
}

// ---- An index that mentions a varying computed size is no longer a size expression: it becomes an i64 node.

static Node *build_index_node(const Rewrite *rewrite, const Shape *shape, Size index);

static Node *build_atom_node(const Rewrite *rewrite, const Shape *shape, const Atom *atom) {
    if (atom->kind == ATOM_SYMBOL || atom->kind == ATOM_INDEX) {
        const ComputedSize *computed = find_computed_size(rewrite->batcher, atom->size, rewrite->region);
        return computed ? graph_view(computed->value, &(IndexMap){.domain = *shape})
                        : graph_index(rewrite->batcher->graph, shape, atom->size);
    }
    Node *a = build_index_node(rewrite, shape, atom->a), *b = build_index_node(rewrite, shape, atom->b);
    if (atom->kind != ATOM_DIV)
        return graph_binary(atom->kind == ATOM_MIN ? OP_MIN : OP_MAX, a, b);
    b = graph_binary(OP_MAX, b, graph_splat(rewrite->batcher->graph, DTYPE_I64, shape, (Scalar){.i = 1}));
    Node *truncated = graph_binary(OP_DIV, a, b);
    Node *is_rounded_up = graph_binary(OP_LT, a, graph_binary(OP_MUL, truncated, b));
    return graph_binary(OP_SUB, truncated, graph_cast(is_rounded_up, DTYPE_I64));
}

static Node *build_index_node(const Rewrite *rewrite, const Shape *shape, Size index) {
    if (!index->is_computed)
        return graph_index(rewrite->batcher->graph, shape, index);
    Node *sum = graph_splat(rewrite->batcher->graph, DTYPE_I64, shape, (Scalar){.i = index->constant});
    for (const Term *term = index->terms; term < index->terms + index->term_count; term++) {
        Node *product = graph_splat(rewrite->batcher->graph, DTYPE_I64, shape, (Scalar){.i = term->coefficient});
        for (int i = 0; i < term->degree; i++)
            product = graph_binary(OP_MUL, product, build_atom_node(rewrite, shape, term->factors[i]));
        sum = graph_binary(OP_ADD, sum, product);
    }
    return sum;
}

// Returns a node equal to the index, view or update `node` whose indices are operands, and not size expressions.
Node *materialize_indices(Batcher *batcher, const Node *node) {
    const Rewrite *rewrite = &(Rewrite){batcher, node->region, false};
    if (node->kind == NODE_INDEX)
        return build_index_node(rewrite, &node->shape, node->index);
    Node *indices[MAX_RANK];
    for (int p = 0; p < node->map->rank; p++)
        indices[p] = build_index_node(rewrite, &node->map->domain, node->map->index[p]);
    if (node->kind == NODE_UPDATE)
        return graph_scatter(node->operands[0], node->operands[1], indices, node->accumulates);
    Node *result = graph_gather(node->operands[0], &node->shape, indices);
    Node *zero_index = graph_splat(batcher->graph, DTYPE_I64, &node->shape, (Scalar){0});
    Node *zero = graph_splat(batcher->graph, node->dtype, &node->shape, (Scalar){0});
    FOR_EACH (condition, node->map->conditions) {
        Node *is_valid = graph_binary(OP_LE, zero_index, build_index_node(rewrite, &node->shape, condition));
        result = graph_select(is_valid, result, zero);
    }
    return result;
}

static bool has_varying_computed_index(const Batcher *batcher, const Node *node) {
    SizeList symbols = collect_index_symbols(node);
    FOR_EACH (symbol, symbols)
        if (symbol != batcher->symbol && get_symbol_dependence(batcher, symbol, node->region) == VARYING)
            return true;
    return false;
}

// ---- The rules

static Node *rewrite_operand(const Rewrite *rewrite, Node *operand) {
    return rewrite->is_batched ? batch_node(rewrite->batcher, operand) : get_image(rewrite->batcher, operand);
}

// A view or a gather reads a source that is not VARYING directly, without a broadcast.
static Node *rewrite_view(const Rewrite *rewrite, const Node *view) {
    Node *source = get_image(rewrite->batcher, view->operands[0]);
    IndexMap map = rewrite_map(rewrite, view->map, source->shape.rank > view->map->rank);
    return graph_view(source, &map);
}

static Node *rewrite_update(const Rewrite *rewrite, const Node *update) {
    Node *base = rewrite_operand(rewrite, update->operands[0]), *values = rewrite_operand(rewrite, update->operands[1]);
    View region = {rewrite_map(rewrite, update->map, rewrite->is_batched),
                   rewrite_map(rewrite, update->inverse, rewrite->is_batched), 0};
    return graph_update(base, values, &region, update->accumulates);
}

void batch_indices(Batcher *batcher, const Node *node, Node **indices) {
    for (int i = node->kind == NODE_SCATTER ? 2 : 1; i < node->operand_count; i++)
        *indices++ = batch_node(batcher, node->operands[i]);
}

static Node *batch_gather(Batcher *batcher, const Node *gather, const Shape *shape) {
    Node *source = get_image(batcher, gather->operands[0]);
    Node *indices[MAX_RANK + 1] = {graph_index(batcher->graph, shape, get_batch_index(batcher))};
    batch_indices(batcher, gather, indices + (source->shape.rank > gather->operands[0]->shape.rank));
    return graph_gather(source, shape, indices);
}

static Node *batch_scatter(Batcher *batcher, const Node *scatter) {
    Node *base = batch_node(batcher, scatter->operands[0]), *values = batch_node(batcher, scatter->operands[1]);
    Node *indices[MAX_RANK] = {graph_index(batcher->graph, &values->shape, get_batch_index(batcher))};
    batch_indices(batcher, scatter, indices + 1);
    if (scatter->op == OP_MAX)
        return graph_scatter_max(&base->shape, values, indices);
    return graph_scatter(base, values, indices, scatter->accumulates);
}

// For a node that is not VARYING, or that treats leading axes as independent.
static Node *rebuild_with_operand_images(const Rewrite *rewrite, const Node *node, const Shape *shape) {
    Node *operands[MAX_OPERANDS], model = *node;
    for (int i = 0; i < node->operand_count; i++)
        operands[i] = rewrite_operand(rewrite, node->operands[i]);
    model.shape = *shape;
    model.axes <<= rewrite->is_batched;
    return graph_rebuild(&model, operands);
}

static Node *apply_rule(Batcher *batcher, const Node *node) {
    Graph *graph = batcher->graph;
    const Rewrite *rewrite = &(Rewrite){batcher, node->region, get_node_dependence(batcher, node) == VARYING};
    Shape shape = rewrite_shape(rewrite, &node->shape);
    switch (node->kind) {
    case NODE_INDEX: return graph_index(graph, &shape, rewrite_size(rewrite, node->index));
    case NODE_VIEW: return rewrite_view(rewrite, node);
    case NODE_UPDATE: return rewrite_update(rewrite, node);
    case NODE_CARRIED: return graph_carried(graph->region, node->dtype, &shape);
    case NODE_LOOP: return build_loop_image(batcher, node);
    case NODE_FINAL:
        return graph_final(get_region_image(batcher, node->operands[0]->body)->node,
                           get_image(batcher, node->operands[1]));
    case NODE_STACK: return build_stack_image(batcher, node);
    default: break;
    }
    if (rewrite->is_batched && node->kind == NODE_GATHER)
        return batch_gather(batcher, node, &shape);
    if (rewrite->is_batched && node->kind == NODE_SCATTER)
        return batch_scatter(batcher, node);
    return rebuild_with_operand_images(rewrite, node, &shape);
}

// The new nodes get the span of `node`, and the image of its region.
static Node *build_image(Batcher *batcher, const Node *node) {
    Graph *graph = batcher->graph;
    Region *current = graph->region;
    const Origin *caller = graph->compiler->origin;
    graph->compiler->origin = &(Origin){node->span, caller, NULL};
    graph->region = node->region;
    Node *materialized = has_varying_computed_index(batcher, node) ? materialize_indices(batcher, node) : NULL;
    graph->region = get_region_image(batcher, node->region);
    Node *image = materialized ? batch_node(batcher, materialized) : apply_rule(batcher, node);
    graph->region = current;
    graph->compiler->origin = caller;
    return image;
}

// ---- Traversal

static void add_unbuilt_node(Batcher *batcher, Node *node, NodeList *nodes, Map *visited) {
    if (!batcher_is_varying(batcher, node) || find_node_state(batcher, node)->image || MAP_GET(visited, node->id))
        return;
    MAP_PUT(batcher->graph->compiler, visited, node->id, node);
    APPEND(batcher->graph->compiler, *nodes, node);
}

static int compare_node_ids(const void *a, const void *b) {
    return (*(Node *const *)a)->id - (*(Node *const *)b)->id;
}

void build_images(Batcher *batcher, NodeList roots) {
    NodeList nodes = {0};
    Map visited = {0};
    FOR_EACH (root, roots)
        add_unbuilt_node(batcher, root, &nodes, &visited);
    for (int i = 0; i < nodes.count; i++) {
        const Node *node = nodes.items[i];
        VERIFY(batcher->graph->compiler, batcher_can_batch(batcher, node));
        for (int operand = 0; operand < node->operand_count; operand++)
            add_unbuilt_node(batcher, node->operands[operand], &nodes, &visited);
        SizeList symbols = collect_node_symbols(node);
        FOR_EACH (symbol, symbols) {
            const ComputedSize *computed = find_computed_size(batcher, symbol, node->region);
            if (computed)
                add_unbuilt_node(batcher, computed->value, &nodes, &visited);
        }
    }
    if (nodes.items)
        qsort((void *)nodes.items, nodes.count, sizeof(Node *), compare_node_ids);
    FOR_EACH (node, nodes) {
        NodeState *state = find_node_state(batcher, node);
        if (!state->image)
            state->image = build_image(batcher, node);
    }
}

Node *get_image(Batcher *batcher, Node *node) {
    build_images(batcher, (NodeList){&node, 1, 1});
    const NodeState *state = find_node_state(batcher, node);
    return state ? state->image : node;
}

Node *batch_node(Batcher *batcher, Node *node) {
    Node *image = get_image(batcher, node);
    if (get_node_dependence(batcher, node) == VARYING)
        return image;
    IndexMap broadcast = {.domain = {1, {batcher->extent}}, .rank = image->shape.rank};
    for (int p = 0; p < image->shape.rank; p++) {
        shape_append(&broadcast.domain, image->shape.sizes[p]);
        broadcast.index[p] = size_index(p + 1, image->shape.sizes[p]);
    }
    return graph_view(image, &broadcast);
}
