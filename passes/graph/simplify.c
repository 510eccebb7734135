// Algebraic simplification of the graph. It preserves every value, including NaN, infinities and signed zeros.
#include "passes/passes.h"

#include <math.h>

enum {
    MAX_UNROLLED_TERMS = 4,   // of a reduction; empirical
    MAX_FORWARDED_PARTS = 32, // of a concatenation; unbinding a longer one would take quadratic time
};

static Node *build_pointwise(Op op, DType dtype, Node *const *operands);

static bool is_op(const Node *node, Op op) {
    return node->kind == NODE_POINTWISE && node->op == op;
}

static bool is_splat_of(const Node *node, int64_t value) {
    return node->kind == NODE_SPLAT && node->splat.i == scalar_from_int(node->dtype, value).i;
}

static Node *build_binary(Op op, Node *a, Node *b) {
    return build_pointwise(op, a->dtype, (Node *[]){a, b});
}

// ---- Identities

// Whether `to` represents every value of `from` exactly.
static bool is_lossless_cast(DType from, DType to) {
    if (from == DTYPE_BOOL)
        return true;
    bool loses_sign = to == DTYPE_U8 || to == DTYPE_BOOL;
    return dtype_is_float(from) == dtype_is_float(to) && dtype_bytes(from) < dtype_bytes(to) && !loses_sign;
}

static Node *simplify_division(Node *a, const Node *b) {
    if (is_splat_of(b, 1))
        return a;
    int exponent;
    if (b->kind != NODE_SPLAT || !dtype_is_float(b->dtype) || fabs(frexp(b->splat.f, &exponent)) != 0.5)
        return NULL;
    if (exponent < -100 || exponent > 100) // keeps the reciprocal well inside f32's normal range
        return NULL;
    return build_binary(OP_MUL, a, graph_splat(a->graph, a->dtype, &a->shape, (Scalar){.f = 1 / b->splat.f}));
}

static Node *simplify_mul(Node *a, const Node *b) {
    if (is_splat_of(b, 1))
        return a;
    return is_splat_of(b, -1) ? build_pointwise(OP_NEG, a->dtype, &a) : NULL;
}

static Node *simplify_add(Node *a, Node *b) {
    if (is_splat_of(b, 0) && !dtype_is_float(b->dtype))
        return a;
    return is_op(b, OP_NEG) ? build_binary(OP_SUB, a, b->operands[0]) : NULL;
}

// Returns x if `mask` is `not x`, possibly through a view, or else NULL.
static Node *match_negation(Node *mask) {
    if (mask->kind == NODE_VIEW && mask->map->conditions.count == 0 && is_op(mask->operands[0], OP_NOT))
        return graph_view(mask->operands[0]->operands[0], mask->map);
    return is_op(mask, OP_NOT) ? mask->operands[0] : NULL;
}

static Node *apply_identities(Op op, DType dtype, Node *const *operands) {
    Node *a = operands[0], *b = operands[op_info[op].operand_count > 1], *result = NULL;
    switch (op) {
    case OP_NEG:
    case OP_NOT: return is_op(a, op) ? a->operands[0] : NULL;
    case OP_CAST:
        return is_op(a, OP_CAST) && is_lossless_cast(a->operands[0]->dtype, a->dtype) && a->operands[0]->dtype == dtype
                   ? a->operands[0]
                   : NULL;
    case OP_ADD: result = simplify_add(a, b); return result ? result : simplify_add(b, a);
    case OP_SUB: return is_splat_of(b, 0) ? a : is_op(b, OP_NEG) ? build_binary(OP_ADD, a, b->operands[0]) : NULL;
    case OP_MUL: result = simplify_mul(a, b); return result ? result : simplify_mul(b, a);
    case OP_DIV: return simplify_division(a, b);
    case OP_SELECT:
        if (b == operands[2])
            return b;
        result = match_negation(a);
        return result ? build_pointwise(op, dtype, (Node *[]){result, operands[2], b}) : NULL;
    default: return NULL;
    }
}

// ---- Broadcast sinking: an operation on broadcast operands is computed before the broadcast

static Axes get_varying_axes(const Node *node) {
    if (node->kind == NODE_SPLAT)
        return 0;
    if (node->kind == NODE_INDEX)
        return node->index->axes;
    if (node->kind != NODE_VIEW || node->map->conditions.count > 0)
        return shape_axes(&node->shape);
    Axes axes = 0;
    for (int d = 0; d < node->map->rank; d++) {
        // A source index that is in range only because the view is empty must not be read outside that view.
        if (!size_less(node->map->index[d], node->operands[0]->shape.sizes[d]))
            return shape_axes(&node->shape);
        axes |= node->map->index[d]->axes;
    }
    return axes;
}

static Node *sink_broadcast(Op op, DType dtype, Node *const *operands) {
    const Shape *shape = &operands[0]->shape;
    int count = op_info[op].operand_count;
    Axes varying = 0;
    for (int i = 0; i < count; i++)
        varying |= get_varying_axes(operands[i]);
    if (varying == shape_axes(shape) || !is_enabled(operands[0]->graph->compiler, "sink-broadcasts"))
        return NULL;

    IndexMap shrink = {.rank = shape->rank}, broadcast = {.domain = *shape};
    for (int p = 0; p < shape->rank; p++) {
        shrink.index[p] = size_constant(operands[0]->graph->sizes, 0);
        if (varying & AXIS(p)) {
            shrink.index[p] = size_index(shrink.domain.rank, shape->sizes[p]);
            shape_append(&shrink.domain, shape->sizes[p]);
            broadcast.index[broadcast.rank++] = size_index(p, shape->sizes[p]);
        }
    }
    Node *shrunk[3] = {0};
    for (int i = 0; i < count; i++)
        shrunk[i] = graph_view(operands[i], &shrink);
    return graph_view(build_pointwise(op, dtype, shrunk), &broadcast);
}

static Node *build_pointwise(Op op, DType dtype, Node *const *operands) {
    Node *result = apply_identities(op, dtype, operands);
    if (!result)
        result = sink_broadcast(op, dtype, operands);
    return result ? result : graph_pointwise(op, dtype, operands);
}

// ---- Unrolling: a reduction over a few elements becomes a pointwise expression, which need not be materialized

// A product stays one, so that later passes recognize an FMA or a contraction.
static Node *view_terms(Node *terms, const IndexMap *map) {
    if (terms->kind == NODE_VIEW && terms->map->conditions.count == 0 && is_op(terms->operands[0], OP_MUL)) {
        IndexMap composed = map_compose(terms->graph->compiler, map, terms->map);
        return view_terms(terms->operands[0], &composed);
    }
    if (is_op(terms, OP_MUL))
        return build_binary(OP_MUL, graph_view(terms->operands[0], map), graph_view(terms->operands[1], map));
    return graph_view(terms, map);
}

static Node *get_reduction_term(const Node *reduction, Node *source, int64_t term) {
    IndexMap map = {.domain = reduction->shape, .rank = source->shape.rank};
    for (int p = map.rank - 1, kept = map.domain.rank; p >= 0; p--) {
        Size extent = source->shape.sizes[p];
        if (reduction->axes & AXIS(p)) {
            map.index[p] = size_constant(source->graph->sizes, term % extent->constant);
            term /= extent->constant;
        } else {
            map.index[p] = size_index(--kept, extent);
        }
    }
    return view_terms(source, &map);
}

static Node *unroll_reduction(const Node *reduction, Node *source) {
    Graph *graph = source->graph;
    Size terms = shape_elements_along(graph->sizes, &source->shape, reduction->axes);
    if (!size_is_constant(terms) || terms->constant > MAX_UNROLLED_TERMS ||
        !is_enabled(graph->compiler, "unroll-reductions"))
        return NULL;
    if (terms->constant == 0)
        return graph_splat(graph, source->dtype, &reduction->shape, scalar_identity(reduction->op, source->dtype));
    Node *result = get_reduction_term(reduction, source, 0);
    for (int64_t term = 1; term < terms->constant; term++)
        result = build_binary(reduction->op, result, get_reduction_term(reduction, source, term));
    return result;
}

// ---- A reduction of a view iterates over the source's axes, so that it can fuse with other users of the source

static Node *reduce_before_view(const Node *reduction, const Node *view) {
    const IndexMap *map = view->map;
    Node *source = view->operands[0];
    IndexMap result = {.domain = reduction->shape};
    Axes seen = 0, reduced = 0;
    int previous = NO_AXIS;
    for (int d = 0; d < map->rank; d++) {
        Size extent = source->shape.sizes[d];
        int p = index_get_axis(map->index[d]);
        if (size_is(extent, 1)) {
            result.index[result.rank++] = map->index[d];
            continue;
        }
        if (p == NO_AXIS || seen & AXIS(p) || map->domain.sizes[p] != extent)
            return NULL;
        seen |= AXIS(p);
        if (reduction->axes & AXIS(p)) {
            reduced |= AXIS(d);
        } else if (p > previous) {
            result.index[result.rank++] = size_index(__builtin_popcount(~reduction->axes & (AXIS(p) - 1)), extent);
            previous = p;
        } else {
            return NULL;
        }
    }
    if (seen != shape_axes(&map->domain) || map->conditions.count > 0)
        return NULL;
    return graph_view(graph_reduce(reduction->op, source, reduced), &result);
}

static Node *simplify_reduction(const Node *reduction, Node *source) {
    Node *result = unroll_reduction(reduction, source);
    if (!result && source->kind == NODE_VIEW && is_enabled(source->graph->compiler, "reduce-before-view"))
        result = reduce_before_view(reduction, source);
    Node *sum = result ? result : graph_reduce(reduction->op, source, reduction->axes);
    const Node *inner = sum->kind == NODE_VIEW ? sum->operands[0] : sum;
    if (inner->kind != NODE_REDUCE || inner->op != OP_ADD || !is_op(inner->operands[0], OP_NEG))
        return sum;
    // sum(-x) becomes 0 - sum(x), not -sum(x), to preserve the sign of a zero result.
    Node *zero = graph_splat(sum->graph, sum->dtype, &inner->shape, scalar_from_int(sum->dtype, 0));
    Node *negated = graph_binary(OP_SUB, zero, graph_reduce(OP_ADD, inner->operands[0]->operands[0], inner->axes));
    return sum == inner ? negated : graph_view(negated, sum->map);
}

// ---- A reduction whose only use is a transpose is computed in the transposed layout

static Node *reduce_transposed(const Node *view) {
    const IndexMap *outer = view->map;
    const Node *reduction = view->operands[0];
    if (reduction->kind != NODE_REDUCE || !is_enabled(view->graph->compiler, "transpose-reductions"))
        return NULL;
    Node *source = reduction->operands[0];
    int kept[MAX_RANK], order[MAX_RANK], count = 0;
    for (int p = 0; p < source->shape.rank; p++) {
        order[p] = p;
        if (!(reduction->axes & AXIS(p)) && !size_is(source->shape.sizes[p], 1))
            kept[count++] = p;
    }
    Axes all = shape_axes(&outer->domain), seen = 0;
    if (outer->conditions.count > 0 || __builtin_popcount(all) != count)
        return NULL;
    int next = 0;
    FOR_EACH_BIT (d, shape_axes(&reduction->shape)) {
        int p = index_get_axis(outer->index[d]);
        if (p == NO_AXIS || seen & AXIS(p) || outer->domain.sizes[p] != reduction->shape.sizes[d])
            return NULL;
        seen |= AXIS(p);
        order[kept[__builtin_popcount(all & (AXIS(p) - 1))]] = kept[next++];
    }
    View transposed = view_permute(&source->shape, order);
    Node *result = graph_reduce(reduction->op, view_terms(source, &transposed.forward), reduction->axes);
    View reshaped = view_reshape(source->graph->sizes, &result->shape, &view->shape);
    return graph_view(result, &reshaped.forward);
}

// ---- A view that lies within one part of a concatenation reads that part, as in `stack([a, b])[0]`

static bool is_padded(const Node *node) {
    return node->kind == NODE_VIEW && node->map->conditions.count > 0;
}

// A concatenation is a chain of selects between padded parts, each under the mask of its own conditions.
static Node *forward_concatenated_part(Node *view) {
    if (view->kind != NODE_VIEW || is_padded(view) || !is_enabled(view->graph->compiler, "forward-concatenations"))
        return view;
    Node *part = view->operands[0];
    for (int i = 0; i < MAX_FORWARDED_PARTS && is_op(part, OP_SELECT) && is_padded(part->operands[0]); i++) {
        Node *mask = graph_view(part->operands[0], view->map);
        if (mask->kind != NODE_SPLAT)
            return view;
        if (mask->splat.i)
            return forward_concatenated_part(graph_view(part->operands[1], view->map));
        part = part->operands[2];
    }
    bool is_first_part = part != view->operands[0] && is_padded(part);
    return is_first_part ? forward_concatenated_part(graph_view(part, view->map)) : view;
}

static Node *simplify_node(const Node *old, Node *const *operands, void *context) {
    const int *uses = context;
    Node *result = NULL;
    if (size_is(shape_count_elements(old->graph->sizes, &old->shape), 0))
        result = graph_splat(old->graph, old->dtype, &old->shape, scalar_from_int(old->dtype, 0));
    else if (old->kind == NODE_POINTWISE)
        result = build_pointwise(old->op, old->dtype, operands);
    else if (old->kind == NODE_REDUCE)
        result = simplify_reduction(old, operands[0]);
    result = result ? result : forward_concatenated_part(graph_rebuild(old, operands));
    bool is_only_use =
        old->kind == NODE_VIEW && old->operands[0]->kind == NODE_REDUCE && uses[old->operands[0]->id] == 1;
    Node *transposed = is_only_use && result->kind == NODE_VIEW ? reduce_transposed(result) : NULL;
    return transposed ? transposed : result;
}

void simplify_graph(Graph *graph) {
    graph_rewrite(graph, simplify_node, graph_count_primary_uses(graph));
}
