// Building regions, placing nodes in them, and importing values from one region of a family into another.
#include "ir/graph/internal.h"

#include <math.h>

static const Shape scalar_shape;

bool region_contains(const Region *outer, const Region *inner) {
    while (region_get_depth(inner) > region_get_depth(outer))
        inner = inner->parent;
    return inner == outer;
}

bool region_is_bounded(const Region *region) {
    Size trip_count = region->family->trip_count;
    return trip_count && size_estimate(size_upper_bound(trip_count)) < (double)(SIZE_LIMIT >> 8);
}

bool region_may_exit_early(const Region *region) {
    const Node *condition = region->node->operands[0];
    return condition->kind != NODE_SPLAT || !condition->splat.i;
}

static SizeList list_computed_symbols(Size size) {
    SizeList symbols = {0}, computed = {0};
    if (size && size->is_computed)
        size_collect_symbols(size, &symbols);
    FOR_EACH (symbol, symbols)
        if (symbol->is_computed)
            APPEND(size_pool_compiler(size->pool), computed, symbol);
    return computed;
}

// The family of the region that defines a computed symbol. NULL outside all regions.
static const Region *get_symbol_family(Size symbol) {
    const Region *region = size_as_atom(symbol)->symbol.region;
    return region ? region->family : NULL;
}

bool size_depends_on(Size size, const Region *region) {
    SizeList symbols = list_computed_symbols(size);
    FOR_EACH (symbol, symbols)
        for (const Region *owner = get_symbol_family(symbol); owner; owner = owner->parent)
            if (owner->family == region->family)
                return true;
    return false;
}

const ComputedSize *graph_find_computed_size(const Graph *graph, Size symbol, const Region *region) {
    for (int i = 0; symbol->is_computed && i < graph->computed_sizes.count; i++) {
        const ComputedSize *computed = &graph->computed_sizes.items[i];
        if (computed->symbol == symbol && region_contains(computed->region, region))
            return computed;
    }
    return NULL;
}

Region *find_innermost_branch(Region *region) {
    while (region && !region->is_branch)
        region = region->parent;
    return region;
}

// ---- Opening and closing

void graph_enter_region(Region *region) {
    VERIFY(region->graph->compiler, region->graph->region == region->parent && !region->node);
    region->graph->region = region;
    if (!region->is_branch)
        return;
    region->size_scope = size_begin_scope(region->graph->sizes);
    FOR_EACH (fact, region->facts)
        size_assume(fact);
}

void graph_leave_region(Region *region) {
    VERIFY(region->graph->compiler, region->graph->region == region);
    region->graph->region = region->parent;
    if (region->is_branch)
        size_end_scope(region->graph->sizes, region->size_scope);
}

static Region *begin_region(Graph *graph, Region model) {
    graph_find_size_region(graph, model.trip_count);
    Region *region = CLONE(graph->compiler, model);
    region->graph = graph;
    region->id = graph->region_count++;
    region->first_node_id = graph->nodes.count;
    region->parent = graph->region;
    region->depth = region_get_depth(graph->region) + 1;
    region->span = graph_get_current_span(graph);
    region->family = model.family ? model.family : region;
    region->print_count = graph->prints.count;
    region->facts.capacity = region->facts.count; // so that appending doesn't change the caller's list
    graph_enter_region(region);
    return region;
}

Region *graph_begin_loop(Graph *graph, Size trip_count) {
    Region *region = begin_region(graph, (Region){.trip_count = trip_count});
    Symbol index = {
        .name = format(graph->compiler, "t%d", region->id),
        .max = SIZE_LIMIT - 1,
        .upper = trip_count ? size_plus(trip_count, -1) : NULL,
        .hint = trip_count ? (int64_t)fmin(size_estimate(trip_count) / 2, (double)SIZE_LIMIT) : 1,
        .is_computed = true,
        .region = region,
    };
    region->index = size_symbol(graph->sizes, index);
    APPEND(graph->compiler, region->symbols, region->index);
    return region;
}

Region *graph_begin_branch(Graph *graph, Size trip_count, SizeList facts) {
    Size index = size_constant(graph->sizes, 0);
    return begin_region(graph, (Region){.is_branch = true, .trip_count = trip_count, .index = index, .facts = facts});
}

Region *graph_begin_mirror(const Region *original) {
    Graph *graph = original->graph;
    Region model = {.family = original->family,
                    .is_branch = original->is_branch,
                    .is_reversed = !original->is_reversed,
                    .trip_count = original->trip_count,
                    .index = original->index,
                    .facts = original->facts};
    if (!original->is_branch) {
        if (region_may_exit_early(original))
            model.trip_count = graph_computed_size(graph_import(original->node), original->trip_count);
        APPEND(graph->compiler, model.symbols, model.index);
    }
    return begin_region(graph, model);
}

Region *graph_copy_region(const Region *original, Size trip_count) {
    Region model = {.family = original->family,
                    .is_branch = original->is_branch,
                    .is_reversed = original->is_reversed,
                    .trip_count = trip_count,
                    .index = original->index,
                    .has_effects = original->has_effects};
    if (!original->is_branch)
        APPEND(original->graph->compiler, model.symbols, model.index);
    Region *copy = begin_region(original->graph, model);
    graph_leave_region(copy);
    copy->span = original->span;
    copy->print_count = original->print_count;
    return copy;
}

Node *graph_carried(Region *region, DType dtype, const Shape *shape) {
    Node model = {.kind = NODE_CARRIED, .dtype = dtype, .shape = *shape, .region = region};
    model.variable = region->graph->variable_count++;
    return intern_node(region->graph, model);
}

Node *graph_loop(Region *region, Node *condition, LoopVariableList variables) {
    Compiler *c = region->graph->compiler;
    NodeList operands = {0};
    APPEND(c, operands, condition);
    FOR_EACH (variable, variables) {
        APPEND(c, operands, variable.carried);
        APPEND(c, operands, variable.initial);
        APPEND(c, operands, variable.next);
    }
    Node model = {.kind = NODE_LOOP, .dtype = DTYPE_I64, .region = region->parent, .body = region};
    model.operand_count = operands.count;
    model.operands = operands.items;
    return intern_node(region->graph, model);
}

Node *graph_close_region(Region *region, Node *condition, LoopVariableList variables) {
    Graph *graph = region->graph;
    if (region->is_branch && region->family != region)
        condition = region->family->node->operands[0];
    if (!condition)
        condition = graph_splat(graph, DTYPE_BOOL, &scalar_shape, (Scalar){.i = true});
    LoopVariableList imported = {0};
    FOR_EACH (variable, variables) {
        Node *initial = graph_import(variable.initial);
        graph_enter_region(region);
        APPEND(graph->compiler, imported, (LoopVariable){variable.carried, initial, graph_import(variable.next)});
        graph_leave_region(region);
    }
    Node *loop = graph_loop(region, condition->region == region ? condition : graph_import(condition), imported);
    if (region->has_effects) {
        APPEND(graph->compiler, graph->effectful_loops, loop);
        if (region->parent)
            region->parent->has_effects = true;
    }
    return loop;
}

#define REMOVE_INSIDE(discarded, list, get_region)                                                                     \
    do {                                                                                                               \
        int kept_count = 0;                                                                                            \
        FOR_EACH (item, list)                                                                                          \
            if (!region_contains(discarded, get_region))                                                               \
                (list).items[kept_count++] = item;                                                                     \
        (list).count = kept_count;                                                                                     \
    } while (0)

void graph_discard_region(Region *region) {
    Graph *graph = region->graph;
    REMOVE_INSIDE(region, graph->checks, item.region);
    REMOVE_INSIDE(region, graph->prints, item.region);
    REMOVE_INSIDE(region, graph->computed_sizes, item.region);
    REMOVE_INSIDE(region, graph->effectful_loops, item->body);
}

// ---- Results

LoopVariableList loop_list_variables(const Node *loop) {
    LoopVariableList variables = {0};
    for (int i = 0; i < loop_count_variables(loop); i++)
        APPEND(loop->graph->compiler, variables, loop_get_variable(loop->operands, i));
    return variables;
}

LoopVariable loop_find_variable(const Node *loop, const Node *carried) {
    int index = 0;
    while (loop_get_variable(loop->operands, index).carried != carried)
        index++;
    return loop_get_variable(loop->operands, index);
}

static Node *intern_result(NodeKind kind, Node *loop, Node *value, const Shape *shape) {
    Node model = {.kind = kind, .dtype = value->dtype, .shape = *shape, .region = loop->region, .operand_count = 2};
    model.operands = (Node *[]){loop, value};
    return intern_node(loop->graph, model);
}

Node *graph_final(Node *loop, Node *carried) {
    return intern_result(NODE_FINAL, loop, carried, &carried->shape);
}

// An upper bound on `size` that is valid and nonnegative outside `region`.
static Size get_padded_size(Size size, const Region *region) {
    Size bound = size_depends_on(size, region) ? size_upper_bound(size) : size;
    const Atom *atom = size_as_atom(bound);
    bool is_always_nonnegative = size_is_constant(bound) || (atom && atom->kind == ATOM_SYMBOL && !atom->symbol.min);
    return is_always_nonnegative || (bound == size && !region->facts.count) ? bound : size_clamp_unconditionally(bound);
}

static Node *pad_for_stack(Node *value, Region *region) {
    Graph *graph = value->graph;
    Region *current = graph->region;
    graph->region = region;
    value = graph_import(value);
    for (int axis = 0; axis < value->shape.rank; axis++) {
        Size length = get_padded_size(value->shape.sizes[axis], region);
        if (length == value->shape.sizes[axis])
            continue;
        View padded = view_pad(&value->shape, axis, size_constant(graph->sizes, 0), length);
        value = graph_view(value, &padded.forward);
    }
    graph->region = current;
    return value;
}

Node *graph_stack(Node *loop, Node *value) {
    const Region *region = loop->body;
    VERIFY(loop->graph->compiler, region_is_bounded(region));
    value = pad_for_stack(value, loop->body);
    Shape shape = {1, {region->is_branch ? size_constant(loop->graph->sizes, 1) : region->family->trip_count}};
    for (int axis = 0; axis < value->shape.rank; axis++)
        shape_append(&shape, value->shape.sizes[axis]);
    return intern_result(NODE_STACK, loop, value, &shape);
}

// ---- Imports

Region *graph_find_open_region(Graph *graph, const Region *family) {
    Region *region = graph->region;
    while (region && region->family != family)
        region = region->parent;
    if (!region)
        fail(graph->compiler, "this uses a value that exists only inside the run-time %s at line %d",
             family->is_branch ? "branch" : "loop", family->span.source ? span_line(family->span) : 0);
    return region;
}

// Whether it is cheaper to compute the node again from its operands than to store it.
static bool is_rebuilt_on_import(const Node *node) {
    return node->kind == NODE_SPLAT || node->kind == NODE_INDEX || node->kind == NODE_VIEW ||
           (node->kind == NODE_POINTWISE && node->op == OP_CAST &&
            dtype_bytes(node->operands[0]->dtype) <= dtype_bytes(node->dtype));
}

static Node *read_stack_row(Node *node) {
    Node *stack = graph_stack(node->region->node, node);
    IndexMap row = {.domain = node->shape, .rank = stack->shape.rank, .index = {node->region->index}};
    for (int axis = 0; axis < node->shape.rank; axis++)
        row.index[axis + 1] = size_index(axis, node->shape.sizes[axis]);
    return graph_view(stack, &row);
}

// Imports a view that reads a small part of a value of its own region, by storing only that part. Otherwise NULL.
static Node *import_slice(Node *view) {
    Graph *graph = view->graph;
    Node *source = view->operands[0];
    if (source->region != view->region)
        return NULL;
    Axes varying = 0;
    for (int axis = 0; axis < view->map->rank; axis++)
        varying |= view->map->index[axis]->axes;
    FOR_EACH (condition, view->map->conditions)
        varying |= condition->axes;
    IndexMap slice = map_identity(&view->shape), broadcast = slice;
    for (int axis = 0; axis < view->shape.rank; axis++) {
        if (varying & AXIS(axis))
            continue;
        Size extent = view->shape.sizes[axis], one = size_constant(graph->sizes, 1);
        slice.domain.sizes[axis] = size_min(extent, one);
        slice.index[axis] = broadcast.index[axis] = size_constant(graph->sizes, 0);
    }
    if (2 * size_estimate(shape_count_elements(graph->sizes, &slice.domain)) >
        size_estimate(shape_count_elements(graph->sizes, &source->shape)))
        return NULL;
    Region *current = graph->region;
    graph->region = view->region;
    Node *part = graph_view(view, &slice);
    graph->region = current;
    return graph_view(region_contains(part->region, current) ? part : read_stack_row(part), &broadcast);
}

Node *graph_import(Node *node) {
    Graph *graph = node->graph;
    Region *current = graph->region;
    if (region_contains(node->region, current))
        return node;
    graph->region = graph_find_open_region(graph, node->region->family);
    Node *imported = node->kind == NODE_VIEW ? import_slice(node) : NULL;
    if (!imported && is_rebuilt_on_import(node)) {
        Node *operand = node->operand_count ? graph_import(node->operands[0]) : NULL;
        imported = graph_rebuild(node, &operand);
    } else if (!imported) {
        imported = read_stack_row(node);
    }
    graph->region = current;
    return imported;
}

static Region *import_symbol(Graph *graph, Size symbol) {
    const Region *family = get_symbol_family(symbol);
    if (!family)
        return NULL;
    Region *region = graph_find_open_region(graph, family);
    FOR_EACH (defined, region->symbols)
        if (defined == symbol)
            return region;
    int index = 0;
    while (graph->computed_sizes.items[index].symbol != symbol)
        index++;
    Node *value = graph_import(graph->computed_sizes.items[index].value);
    APPEND(graph->compiler, graph->computed_sizes, (ComputedSize){symbol, value, region});
    APPEND(graph->compiler, region->symbols, symbol);
    region->has_effects = true;
    return region;
}

Region *graph_find_size_region(Graph *graph, Size size) {
    SizeList symbols = list_computed_symbols(size);
    Region *region = NULL;
    FOR_EACH (symbol, symbols)
        region = get_deeper_region(region, import_symbol(graph, symbol));
    return region;
}

static Region *find_sizes_region(Graph *graph, const Size *sizes, int count) {
    Region *region = NULL;
    for (int i = 0; i < count; i++)
        region = get_deeper_region(region, graph_find_size_region(graph, sizes[i]));
    return region;
}

Region *find_node_region(Graph *graph, Node *model) {
    Region *region = find_sizes_region(graph, model->shape.sizes, model->shape.rank);
    if (model->kind == NODE_INDEX)
        region = get_deeper_region(region, graph_find_size_region(graph, model->index));
    const IndexMap *map = node_get_map(model);
    if (map) {
        region = get_deeper_region(region, find_sizes_region(graph, map->index, map->rank));
        region = get_deeper_region(region, find_sizes_region(graph, map->conditions.items, map->conditions.count));
    }
    for (int i = 0; i < model->operand_count; i++) {
        model->operands[i] = graph_import(model->operands[i]);
        region = get_deeper_region(region, model->operands[i]->region);
    }
    return region;
}
