// The images of loops and branches. The image of a region is a copy in the same family, so it has the same index.
//
// If the condition varies, the copy runs while it holds for any value of the symbol, and the variables of the other
// values stay as they are. No operation traps, so computing the body for those is harmless.
#include "ir/graph/batch/internal.h"

static void copy_conditions(Batcher *batcher, const Region *region, Region *image) {
    Compiler *c = batcher->graph->compiler;
    FOR_EACH (fact, region->facts)
        if (get_size_dependence(batcher, fact, region) != VARYING)
            APPEND(c, image->facts, get_size_image(batcher, fact, region));
    FOR_EACH (requirement, region->requirements) {
        requirement.nonnegative = get_size_image(batcher, requirement.nonnegative, region);
        requirement.message = build_message_image(batcher, requirement.message, region, NULL);
        APPEND(c, image->requirements, requirement);
    }
}

Region *get_region_image(Batcher *batcher, Region *region) {
    if (!is_region_copied(batcher, region))
        return region;
    Region *image = MAP_GET(&batcher->region_images, region->id);
    if (image)
        return image;
    Graph *graph = batcher->graph;
    Region *current = graph->region;
    graph->region = get_region_image(batcher, region->parent);
    image = graph_copy_region(region, get_size_image(batcher, region->trip_count, region->parent));
    MAP_PUT(graph->compiler, &batcher->region_images, region->id, image);
    graph->region = image;
    copy_conditions(batcher, region, image);
    graph->region = current;
    return image;
}

static Node *intersect_masks(Node *outer, Node *mask) {
    return outer ? graph_binary(OP_AND, outer, mask) : mask;
}

Node *get_execution_mask(Batcher *batcher, const Region *region) {
    if (!is_region_copied(batcher, region))
        return NULL;
    Node *outer = get_execution_mask(batcher, region->parent), *condition = region->node->operands[0];
    return get_node_dependence(batcher, condition) == VARYING ? intersect_masks(outer, get_image(batcher, condition))
                                                              : outer;
}

// Whether the VARYING `condition` is true for any value of the symbol that reaches the loop.
static Node *reduce_condition(Batcher *batcher, const Node *loop, Node *condition) {
    Node *mask = intersect_masks(get_execution_mask(batcher, loop->region), batch_node(batcher, condition));
    return graph_reduce(OP_MAX, mask, AXIS(0));
}

static Node *select_rows(Node *mask, Node *a, Node *b) {
    IndexMap broadcast = {.domain = a->shape, .rank = 1, .index = {size_index(0, a->shape.sizes[0])}};
    return graph_select(graph_view(mask, &broadcast), a, b);
}

// Each of the following is called in the image of the loop's parent region, and returns to it.

static LoopVariable build_variable_image(Batcher *batcher, const Node *loop, LoopVariable variable) {
    Graph *graph = batcher->graph;
    Node *(*convert)(Batcher *, Node *) =
        get_node_dependence(batcher, variable.carried) == VARYING ? batch_node : get_image;
    LoopVariable image = {.carried = get_image(batcher, variable.carried),
                          .initial = convert(batcher, variable.initial)};
    graph->region = image.carried->region;
    image.next = convert(batcher, variable.next);
    if (get_node_dependence(batcher, loop) == VARYING)
        image.next = select_rows(get_execution_mask(batcher, loop->body), image.next, image.carried);
    graph->region = graph->region->parent;
    return image;
}

// Appends the variable that counts the iterations of each value of the symbol, and returns it.
static Node *add_iteration_counts(Batcher *batcher, const Node *loop, LoopVariableList *variables) {
    Graph *graph = batcher->graph;
    Shape shape = {1, {batcher->extent}};
    Node *zeros = graph_splat(graph, DTYPE_I64, &shape, (Scalar){0});
    graph->region = get_region_image(batcher, loop->body);
    Node *counts = graph_carried(graph->region, DTYPE_I64, &shape);
    Node *next = graph_binary(OP_ADD, counts, graph_cast(get_execution_mask(batcher, loop->body), DTYPE_I64));
    graph->region = graph->region->parent;
    APPEND(graph->compiler, *variables, (LoopVariable){counts, zeros, next});
    return counts;
}

// Returns the condition of a loop whose own is VARYING. If that is a variable, appends a variable for it.
static Node *add_reduced_condition(Batcher *batcher, const Node *loop, LoopVariableList *variables) {
    Graph *graph = batcher->graph;
    for (int i = 0; i < loop_count_variables(loop); i++) {
        LoopVariable variable = loop_get_variable(loop->operands, i);
        if (variable.carried != loop->operands[0])
            continue;
        Node *initial = reduce_condition(batcher, loop, variable.initial);
        graph->region = get_region_image(batcher, loop->body);
        Node *is_continuing =
            graph_binary(OP_AND, get_execution_mask(batcher, loop->body), batch_node(batcher, variable.next));
        APPEND(graph->compiler, *variables,
               (LoopVariable){graph_carried(graph->region, DTYPE_BOOL, &initial->shape), initial,
                              graph_reduce(OP_MAX, is_continuing, AXIS(0))});
        graph->region = graph->region->parent;
        return LAST(*variables).carried;
    }
    return reduce_condition(batcher, loop, loop->operands[0]);
}

Node *build_loop_image(Batcher *batcher, const Node *loop) {
    Region *body = get_region_image(batcher, loop->body);
    LoopVariableList variables = {0};
    for (int i = 0; i < loop_count_variables(loop); i++)
        APPEND(batcher->graph->compiler, variables,
               build_variable_image(batcher, loop, loop_get_variable(loop->operands, i)));
    if (get_node_dependence(batcher, loop) != VARYING)
        return graph_loop(body, get_image(batcher, loop->operands[0]), variables);
    Node *counts = add_iteration_counts(batcher, loop, &variables);
    Node *condition = add_reduced_condition(batcher, loop, &variables);
    return graph_final(graph_loop(body, condition, variables), counts);
}

// The loop may also be one around the trace, which is not copied.
Node *build_stack_image(Batcher *batcher, const Node *stack) {
    Graph *graph = batcher->graph;
    Region *body = get_region_image(batcher, stack->operands[0]->body);
    bool is_batched = get_node_dependence(batcher, stack) == VARYING;
    graph->region = body;
    Node *value = (is_batched ? batch_node : get_image)(batcher, stack->operands[1]), model = *stack;
    graph->region = model.region = body->parent;
    model.shape.rank = 1;
    for (int p = 0; p < value->shape.rank; p++)
        shape_append(&model.shape, value->shape.sizes[p]);
    model.shape.sizes[0] = get_size_image(batcher, stack->shape.sizes[0], stack->region);
    Node *image = graph_rebuild(&model, (Node *[]){body->node, value});
    if (!is_batched)
        return image;
    int order[MAX_RANK] = {1, 0};
    for (int p = 2; p < image->shape.rank; p++)
        order[p] = p;
    View transposed = view_permute(&image->shape, order);
    return graph_view(image, &transposed.forward);
}
