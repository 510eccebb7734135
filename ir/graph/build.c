// The builders of the tensor graph: type inference, folding of operations on splats, and hash-consing.
#include "ir/graph/internal.h"

#include <math.h>
#include <string.h>

enum {
    SMALL_LITERAL_BYTES = 256, // bounds the key size: larger literals are hashed by address, not by contents
    MAX_COMPOSED_WEIGHT = 96,  // empirical; a composed map may also weigh as much as its two inputs together
};

Graph *graph_new(Compiler *c, const char *name, Span span) {
    Graph graph = {.compiler = c, .sizes = size_pool_new(c), .name = name, .span = span, .current_span = span};
    return CLONE(c, graph);
}

Span graph_get_current_span(const Graph *graph) {
    Span span = origin_user_span(graph->compiler->origin);
    return span.source ? span : graph->current_span;
}

static bool is_splat(const Node *node) {
    return node->kind == NODE_SPLAT;
}

// ---- Hash-consing

typedef struct NodeKey {
    size_t length;
    int64_t words[4 + MAX_RANK + MAX_OPERANDS + SMALL_LITERAL_BYTES / sizeof(int64_t)];
} NodeKey;

static void key_add(NodeKey *key, int64_t word) {
    key->words[key->length++] = word;
}

static size_t count_literal_bytes(Graph *graph, DType dtype, const Shape *shape) {
    Size elements = shape_count_elements(graph->sizes, shape);
    VERIFY(graph->compiler, size_is_constant(elements));
    return elements->constant * dtype_bytes(dtype);
}

static void key_add_literal(NodeKey *key, const Node *node) {
    size_t bytes = count_literal_bytes(node->graph, node->dtype, &node->shape);
    key_add(key, node->panel_width);
    if (bytes > SMALL_LITERAL_BYTES) {
        key_add(key, (intptr_t)node->bytes);
        return;
    }
    for (size_t offset = 0; offset < bytes; offset += sizeof(int64_t)) {
        int64_t word = 0;
        memcpy(&word, (const char *)node->bytes + offset, MIN(sizeof word, bytes - offset));
        key_add(key, word);
    }
}

static void build_node_key(NodeKey *key, const Node *node) {
    key->length = 0;
    key_add(key, node->kind | node->dtype << 8 | node->op << 16 | node->shape.rank << 24 | (int64_t)node->axes << 32);
    key_add(key, (intptr_t)node->region);
    for (int p = 0; p < node->shape.rank; p++)
        key_add(key, node->shape.sizes[p]->id);
    for (int i = 0; i < node->operand_count && node->kind != NODE_LOOP && node->kind != NODE_CALL; i++)
        key_add(key, (intptr_t)node->operands[i]);
    switch (node->kind) {
    case NODE_BUFFER:
    case NODE_CARRIED: key_add(key, node->variable); break;
    case NODE_PARAMETER: key_add(key, node->parameter); break;
    case NODE_SPLAT: key_add(key, node->splat.i); break;
    case NODE_LITERAL: key_add_literal(key, node); break;
    case NODE_INDEX: key_add(key, node->index->id); break;
    case NODE_VIEW: key_add(key, (intptr_t)node->map); break;
    case NODE_SCATTER: key_add(key, node->accumulates); break;
    case NODE_UPDATE:
        key_add(key, (intptr_t)node->map);
        key_add(key, node->accumulates);
        break;
    default: break;
    }
}

static void check_size_limits(const Node *node) {
    Compiler *c = node->graph->compiler;
    double bytes = dtype_bytes(node->dtype);
    for (int p = 0; p < node->shape.rank; p++)
        bytes *= fmax((double)size_interval(node->shape.sizes[p]).min, 0);
    if (bytes >= (double)SIZE_LIMIT)
        fail_at(c, node->span, "a tensor of type %s is too large: the limit is 2^60 bytes",
                type_string(c, node->dtype, &node->shape));
    if (node->id == MAX_NODES)
        fail_at(c, node->span, "'%s' is too large: it has more than the limit of %d operations once loops are unrolled",
                node->graph->name, MAX_NODES);
}

static Node *find_equal_node(NodeKey *key, const Node *model) {
    build_node_key(key, model);
    if (model->kind == NODE_LOOP || model->kind == NODE_CALL) // never shared
        return NULL;
    Node *node = map_get(&model->graph->interned, key->words, key->length * sizeof *key->words);
    return node && graph_contains(model->graph, node) ? node : NULL;
}

Node *intern_node(Graph *graph, Node model) {
    Compiler *c = graph->compiler;
    NodeKey key;
    Node *operands[MAX_OPERANDS];
    Region *branch = NULL;
    model.graph = graph;
    if (graph->region_count && !node_is_control_flow(&model)) {
        for (int i = 0; i < model.operand_count; i++)
            operands[i] = model.operands[i];
        model.operands = operands;
        model.region = find_node_region(graph, &model);
        branch = model.operand_count ? find_innermost_branch(graph->region) : NULL;
    }
    Node *node = find_equal_node(&key, &model);
    if (!node && region_get_depth(branch) > region_get_depth(model.region)) {
        model.region = branch;
        node = find_equal_node(&key, &model);
    }
    if (node)
        return node;
    model.id = graph->nodes.count;
    model.span = graph_get_current_span(graph);
    model.operands = duplicate(c, model.operands, model.operand_count, sizeof(Node *));
    for (int p = model.shape.rank; p < MAX_RANK; p++)
        model.shape.sizes[p] = NULL;
    check_size_limits(&model);
    node_verify(&model);
    node = CLONE(c, model);
    APPEND(c, graph->nodes, node);
    if (node->kind == NODE_LOOP)
        node->body->node = node;
    map_put(c, &graph->interned, key.words, key.length * sizeof *key.words, node);
    return node;
}

// Returns the unique copy of `map`, with its conditions sorted by id.
static const IndexMap *intern_map(Graph *graph, IndexMap map) {
    Compiler *c = graph->compiler;
    Size *conditions = map.conditions.items;
    for (int i = 1; i < map.conditions.count; i++)
        for (int j = i; j > 0 && conditions[j]->id < conditions[j - 1]->id; j--) {
            Size swapped = conditions[j];
            conditions[j] = conditions[j - 1];
            conditions[j - 1] = swapped;
        }
    int key[2 + 2 * MAX_RANK + map.conditions.count];
    int length = 0;
    key[length++] = map.domain.rank;
    key[length++] = map.rank;
    for (int p = 0; p < map.domain.rank; p++)
        key[length++] = map.domain.sizes[p]->id;
    for (int p = 0; p < map.rank; p++)
        key[length++] = map.index[p]->id;
    FOR_EACH (condition, map.conditions)
        key[length++] = condition->id;
    const IndexMap *interned = map_get(&graph->maps, key, length * sizeof *key);
    if (!interned) {
        map.conditions.capacity = map.conditions.count; // so that appending to a copy reallocates
        interned = CLONE(c, map);
        map_put(c, &graph->maps, key, length * sizeof *key, interned);
    }
    return interned;
}

// ---- Sources

Node *graph_parameter(Graph *graph, int parameter) {
    VERIFY(graph->compiler, parameter >= 0 && parameter < graph->parameters.count);
    const Parameter *declared = &graph->parameters.items[parameter];
    if (declared->kind == PARAMETER_INT)
        return graph_index(graph, &(Shape){0}, declared->symbol);
    DType dtype = declared->kind == PARAMETER_FLOAT ? DTYPE_F64 : declared->dtype;
    return intern_node(
        graph, (Node){.kind = NODE_PARAMETER, .dtype = dtype, .shape = declared->shape, .parameter = parameter});
}

Node *graph_random_state(Graph *graph) {
    Shape shape = {1, {size_constant(graph->sizes, 2)}};
    return intern_node(graph, (Node){.kind = NODE_RANDOM_STATE, .dtype = DTYPE_I64, .shape = shape});
}

Node *graph_splat(Graph *graph, DType dtype, const Shape *shape, Scalar value) {
    return intern_node(
        graph, (Node){.kind = NODE_SPLAT, .dtype = dtype, .shape = *shape, .splat = scalar_round(dtype, value)});
}

Node *graph_literal(Graph *graph, DType dtype, const Shape *shape, const void *bytes) {
    size_t length = count_literal_bytes(graph, dtype, shape), width = dtype_bytes(dtype);
    if (!length)
        return graph_splat(graph, dtype, shape, (Scalar){0});
    if (memcmp(bytes, (const char *)bytes + width, length - width) == 0)
        return graph_splat(graph, dtype, shape, scalar_load(dtype, bytes, 0));
    return intern_node(graph, (Node){.kind = NODE_LITERAL, .dtype = dtype, .shape = *shape, .bytes = bytes});
}

Node *graph_packed_literal(Graph *graph, DType dtype, const Shape *shape, const void *bytes, int panel_width) {
    VERIFY(graph->compiler, shape->rank == 2 && shape->sizes[1]->constant % panel_width == 0);
    return intern_node(
        graph,
        (Node){.kind = NODE_LITERAL, .dtype = dtype, .shape = *shape, .bytes = bytes, .panel_width = panel_width});
}

Node *graph_index(Graph *graph, const Shape *shape, Size index) {
    if (size_is_constant(index))
        return graph_splat(graph, DTYPE_I64, shape, (Scalar){.i = index->constant});
    return intern_node(graph, (Node){.kind = NODE_INDEX, .dtype = DTYPE_I64, .shape = *shape, .index = index});
}

// ---- Pointwise operations

Node *graph_pointwise(Op op, DType result_type, Node *const *operands) {
    Graph *graph = operands[0]->graph;
    int count = op_info[op].operand_count;
    Node model = {.graph = graph, .kind = NODE_POINTWISE, .dtype = result_type, .shape = operands[0]->shape, .op = op};
    model.operand_count = count;
    model.operands = (Node **)operands;
    node_verify(&model);
    if ((op == OP_CAST || op == OP_BITCAST) && operands[0]->dtype == result_type)
        return operands[0];
    if (op == OP_SELECT && is_splat(operands[0]))
        return operands[operands[0]->splat.i ? 1 : 2];
    Scalar values[3];
    for (int i = 0; i < count; i++) {
        if (!is_splat(operands[i]))
            return intern_node(graph, model);
        values[i] = operands[i]->splat;
    }
    return graph_splat(graph, result_type, &model.shape,
                       scalar_apply(op, result_type, operands[count - 1]->dtype, values));
}

Node *graph_unary(Op op, Node *a) {
    VERIFY(a->graph->compiler, op_info[op].operand_count == 1);
    return graph_pointwise(op, a->dtype, &a);
}

Node *graph_binary(Op op, Node *a, Node *b) {
    VERIFY(a->graph->compiler, op_info[op].operand_count == 2);
    return graph_pointwise(op, op_is_comparison(op) ? DTYPE_BOOL : a->dtype, (Node *[]){a, b});
}

Node *graph_binary_int(Op op, Node *a, int64_t b) {
    return graph_binary(op, a, graph_splat(a->graph, a->dtype, &a->shape, scalar_from_int(a->dtype, b)));
}

Node *graph_binary_float(Op op, Node *a, double b) {
    return graph_binary(op, a, graph_splat(a->graph, a->dtype, &a->shape, scalar_from_float(a->dtype, b)));
}

Node *graph_cast(Node *a, DType dtype) {
    return graph_pointwise(OP_CAST, dtype_component(dtype), &a);
}

Node *graph_select(Node *condition, Node *a, Node *b) {
    return graph_pointwise(OP_SELECT, a->dtype, (Node *[]){condition, a, b});
}

// ---- Views

static int64_t get_map_weight(const IndexMap *map) {
    int64_t weight = 0;
    for (int p = 0; p < map->rank; p++)
        weight += map->index[p]->weight;
    FOR_EACH (condition, map->conditions)
        weight += condition->weight;
    return weight;
}

static bool map_may_overflow(const IndexMap *map, const Node *source) {
    SizePool *sizes = source->graph->sizes;
    Size element_count =
        size_add(shape_count_elements(sizes, &source->shape), shape_count_elements(sizes, &map->domain));
    for (int p = 0; p < map->rank; p++)
        if (size_may_overflow(map->index[p], element_count))
            return true;
    FOR_EACH (condition, map->conditions)
        if (size_may_overflow(condition, element_count))
            return true;
    return false;
}

static bool is_never_valid(Graph *graph, const IndexMap *map) {
    FOR_EACH (condition, map->conditions)
        if (size_less(condition, size_constant(graph->sizes, 0)))
            return true;
    return false;
}

// Whether `map` slides a window of run-time width along a static axis of `source`. That width has no useful hint yet.
static bool has_dynamic_window(const Node *source, const IndexMap *map) {
    for (int d = 0; d < map->rank; d++) {
        int dynamic_axis_count = 0;
        FOR_EACH_BIT (p, map->index[d]->axes)
            dynamic_axis_count += !size_is_constant(map->domain.sizes[p]);
        if (dynamic_axis_count > 1 && size_is_constant(source->shape.sizes[d]))
            return true;
    }
    return false;
}

// Whether `map` reads the padded view `source` over 1.25 times (empirical), as a convolution's windows do. It is then
// cheaper to materialize the padding once and load from it unconditionally.
static bool repeats_padding(const Node *source, const IndexMap *map) {
    SizePool *sizes = source->graph->sizes;
    return source->map->conditions.count > 0 &&
           (has_dynamic_window(source, map) || size_estimate(shape_count_elements(sizes, &map->domain)) >
                                                   1.25 * size_estimate(shape_count_elements(sizes, &source->shape)));
}

// Composes `map` with a `source` that is an index or a view. Returns NULL if the result would exceed the weight limit
// or might overflow: alternating reshapes and transposes can double its weight each time.
static Node *compose_with_source(Node *source, const IndexMap *map) {
    if (source->kind == NODE_INDEX && !map->conditions.count) {
        Size index = size_substitute_indices(source->index, map->index);
        if (index->weight <= MAX(MAX_COMPOSED_WEIGHT, source->index->weight + get_map_weight(map)) &&
            !map_may_overflow(&(IndexMap){map->domain, 1, .index = {index}}, source))
            return graph_index(source->graph, &map->domain, index);
    } else if (source->kind == NODE_VIEW && !repeats_padding(source, map)) {
        IndexMap composed = map_compose(source->graph->compiler, map, source->map);
        if (get_map_weight(&composed) <= MAX(MAX_COMPOSED_WEIGHT, get_map_weight(source->map) + get_map_weight(map)) &&
            !map_may_overflow(&composed, source->operands[0]))
            return graph_view(source->operands[0], &composed);
    }
    return NULL;
}

Node *graph_view(Node *source, const IndexMap *map) {
    Graph *graph = source->graph;
    VERIFY(graph->compiler, map->rank == source->shape.rank);
    IndexMap pruned = *map;
    pruned.conditions = (SizeList){0};
    FOR_EACH (condition, map->conditions)
        map_add_condition(&pruned, condition);
    if (map_is_identity(&pruned, &source->shape))
        return source;
    if (is_never_valid(graph, &pruned))
        return graph_splat(graph, source->dtype, &map->domain, (Scalar){0});
    if (is_splat(source) && (!pruned.conditions.count || source->splat.i == 0))
        return graph_splat(graph, source->dtype, &map->domain, source->splat);
    Node *composed = compose_with_source(source, &pruned);
    if (composed)
        return composed;
    Node model = {.kind = NODE_VIEW, .dtype = source->dtype, .shape = map->domain, .map = intern_map(graph, pruned)};
    model.operand_count = 1;
    model.operands = &source;
    return intern_node(graph, model);
}

Node *graph_condition_mask(Graph *graph, const IndexMap *map) {
    IndexMap conditions = {.domain = map->domain, .conditions = map->conditions};
    return graph_view(graph_splat(graph, DTYPE_BOOL, &(Shape){0}, (Scalar){.i = true}), &conditions);
}

// ---- Updates

// Returns the single update that equals writing the update `inner` back to `region` of `base`, or NULL.
static Node *compose_updates(Node *base, const Node *inner, const View *region) {
    Compiler *c = base->graph->compiler;
    if (inner->kind != NODE_UPDATE || node_is_partial_write(inner->operands[0]) ||
        inner->operands[0] != graph_view(base, &region->forward))
        return NULL;
    View composed = {map_compose(c, inner->map, &region->forward), map_compose(c, &region->backward, inner->inverse),
                     0};
    if (MAX(get_map_weight(&composed.forward), get_map_weight(&composed.backward)) > MAX_COMPOSED_WEIGHT ||
        map_may_overflow(&composed.forward, base) || map_may_overflow(&composed.backward, inner->operands[1]))
        return NULL;
    return graph_update(base, inner->operands[1], &composed, inner->accumulates);
}

// Returns `index`, or -1 wherever a position of `scatter` along one of its base's `axes` is out of range.
static Node *invalidate_out_of_range(Node *index, const Node *scatter, Axes axes) {
    Graph *graph = index->graph;
    Node *zero = graph_splat(graph, DTYPE_I64, &index->shape, (Scalar){0});
    Node *invalid = graph_splat(graph, DTYPE_I64, &index->shape, (Scalar){.i = -1});
    FOR_EACH_BIT (p, axes) {
        Node *position = scatter->operands[2 + p], *extent = graph_index(graph, &index->shape, scatter->shape.sizes[p]);
        Node *is_valid =
            graph_binary(OP_AND, graph_binary(OP_LE, zero, position), graph_binary(OP_LT, position, extent));
        index = graph_select(is_valid, index, invalid);
    }
    return index;
}

// Returns the single scatter that equals writing the scatter `inner` back through `map` to `base`, or NULL. It does so
// only for a base that may be overwritten in place: any other would have to be copied.
static Node *compose_scatter(Node *base, const Node *inner, const IndexMap *map) {
    bool is_stored = base->kind == NODE_PARAMETER || base->kind == NODE_CARRIED || node_is_partial_write(base);
    if (!is_stored || !map->rank || inner->operands[0] != graph_view(base, map) ||
        !is_enabled(base->graph->compiler, "scatter-through-views"))
        return NULL;
    Node *values = inner->operands[1], *const *positions = inner->operands + 2, *indices[MAX_RANK];
    Axes unchecked = AXIS(map->domain.rank) - 1;
    for (int d = 0; d < map->rank; d++) {
        Size index = map->index[d];
        int p = index->axes ? __builtin_ctz(index->axes) : 0;
        if (!index->axes)
            indices[d] = graph_index(base->graph, &values->shape, index);
        else if (index == size_index(p, base->shape.sizes[d]))
            indices[d] = positions[p];
        else
            indices[d] = invalidate_out_of_range(
                graph_gather(graph_index(base->graph, &map->domain, index), &values->shape, positions), inner,
                index->axes);
        unchecked &= ~index->axes;
    }
    indices[0] = invalidate_out_of_range(indices[0], inner, unchecked);
    return graph_scatter(base, values, indices, inner->accumulates);
}

Node *graph_update(Node *base, Node *values, const View *region, bool accumulates) {
    Graph *graph = base->graph;
    VERIFY(graph->compiler, view_is_injective(region));
    Node model = {.kind = NODE_UPDATE, .dtype = base->dtype, .shape = base->shape, .accumulates = accumulates};
    model.operand_count = 2;
    model.operands = (Node *[]){base, values};
    model.map = intern_map(graph, region->forward);
    model.inverse = intern_map(graph, region->backward);
    bool is_whole = !region->backward.conditions.count;
    bool is_empty = size_is(shape_count_elements(graph->sizes, &values->shape), 0);
    if (is_empty || (is_zero_splat(base) && is_zero_splat(values)))
        return base;
    bool is_identity = is_whole && map_is_identity(&region->forward, &base->shape);
    Node *composed = NULL;
    if (!accumulates && !is_identity)
        composed = values->kind == NODE_SCATTER ? compose_scatter(base, values, &region->forward)
                                                : compose_updates(base, values, region);
    return composed ? composed : is_whole ? graph_expand_update(&model, model.operands) : intern_node(graph, model);
}

Node *graph_expand_update(const Node *update, Node *const *operands) {
    Node *base = operands[0], *padded = graph_view(operands[1], update->inverse);
    if (update->accumulates)
        return graph_binary(OP_ADD, base, padded);
    return is_zero_splat(base) ? padded
                               : graph_select(graph_condition_mask(base->graph, update->inverse), padded, base);
}

static bool is_sparse_term(const Node *node) {
    if (!node_is_partial_write(node) || !is_zero_splat(node->operands[0]))
        return false;
    return node->kind == NODE_UPDATE || node->accumulates;
}

Node *graph_add_sparse(Node *a, Node *b) {
    Node *sparse = is_sparse_term(b) ? b : a, *other = sparse == b ? a : b;
    if (!is_sparse_term(sparse) || !is_enabled(a->graph->compiler, "accumulate-in-place"))
        return graph_binary(OP_ADD, a, b);
    if (sparse->kind == NODE_SCATTER)
        return graph_scatter(other, sparse->operands[1], sparse->operands + 2, true);
    return graph_update(other, sparse->operands[1], &(View){*sparse->map, *sparse->inverse, 0}, true);
}

// ---- Operations across elements

// The operands are `tensor_count` tensors, and then an index for each axis of the first.
static Node *intern_indexed(Node model, int tensor_count, Node *const *tensors, Node *const *indices) {
    Node *operands[MAX_OPERANDS];
    model.operand_count = tensor_count + tensors[0]->shape.rank;
    model.operands = operands;
    for (int i = 0; i < model.operand_count; i++)
        operands[i] = i < tensor_count ? tensors[i] : indices[i - tensor_count];
    return intern_node(tensors[0]->graph, model);
}

Node *graph_gather(Node *source, const Shape *shape, Node *const *indices) {
    if (is_splat(source))
        return graph_splat(source->graph, source->dtype, shape, source->splat);
    return intern_indexed((Node){.kind = NODE_GATHER, .dtype = source->dtype, .shape = *shape}, 1, &source, indices);
}

Node *graph_scatter(Node *base, Node *values, Node *const *indices, bool accumulates) {
    Node model = {.kind = NODE_SCATTER, .dtype = base->dtype, .shape = base->shape, .accumulates = accumulates};
    return intern_indexed(model, 2, (Node *[]){base, values}, indices);
}

Node *graph_scatter_max(const Shape *shape, Node *values, Node *const *indices) {
    Node *base = graph_splat(values->graph, values->dtype, shape, scalar_identity(OP_MAX, values->dtype));
    Node model = {.kind = NODE_SCATTER, .dtype = base->dtype, .shape = *shape, .op = OP_MAX};
    return intern_indexed(model, 2, (Node *[]){base, values}, indices);
}

static Node *intern_unary(Node model, Node *source) {
    model.operand_count = 1;
    model.operands = &source;
    return intern_node(source->graph, model);
}

Node *graph_reduce(Op op, Node *source, Axes axes) {
    if (!axes)
        return source;
    Shape shape = shape_drop_axes(&source->shape, axes);
    return intern_unary((Node){.kind = NODE_REDUCE, .dtype = source->dtype, .shape = shape, .op = op, .axes = axes},
                        source);
}

Node *graph_scan(Op op, Node *source, int axis) {
    VERIFY(source->graph->compiler, axis >= 0 && axis < source->shape.rank);
    Node model = {.kind = NODE_SCAN, .dtype = source->dtype, .shape = source->shape, .op = op, .axes = AXIS(axis)};
    return intern_unary(model, source);
}

Node *graph_sort(Node *keys, Size count) {
    VERIFY(keys->graph->compiler, keys->shape.rank > 0);
    Shape shape = keys->shape;
    shape.sizes[shape.rank - 1] = count;
    return intern_unary((Node){.kind = NODE_SORT, .dtype = DTYPE_I64, .shape = shape}, keys);
}

Node *graph_rebuild(const Node *model, Node *const *operands) {
    switch (model->kind) {
    case NODE_POINTWISE: return graph_pointwise(model->op, model->dtype, operands);
    case NODE_VIEW: return graph_view(operands[0], model->map);
    case NODE_GATHER: return graph_gather(operands[0], &model->shape, operands + 1);
    case NODE_UPDATE:
        return graph_update(operands[0], operands[1], &(View){*model->map, *model->inverse, 0}, model->accumulates);
    case NODE_SCATTER:
        if (model->op == OP_MAX)
            return graph_scatter_max(&operands[0]->shape, operands[1], operands + 2);
        return graph_scatter(operands[0], operands[1], operands + 2, model->accumulates);
    case NODE_REDUCE: return graph_reduce(model->op, operands[0], model->axes);
    case NODE_SCAN: return graph_scan(model->op, operands[0], __builtin_ctz(model->axes));
    case NODE_SORT: return graph_sort(operands[0], model->shape.sizes[model->shape.rank - 1]);
    default: break;
    }
    Node copy = *model;
    copy.operands = (Node **)operands;
    return intern_node(model->graph, copy);
}
