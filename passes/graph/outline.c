// The `outline` pass. It copies a function that has regions to `graph->outlined`, with a graph for each region.
//
// A body's parameters are its variables, its stacks, and the values that it captures from outside. A node that costs
// nothing to compute again is copied into the body instead, where a view can be inlined and a literal can be packed.
#include "ir/outline.h"

#include "passes/graph/loops/analysis.h"
#include "passes/loops/loops.h"

// The function that is being outlined.
typedef struct OutlineSource {
    Graph *graph;
    NodeList *region_nodes; // by get_region_index()
    NodeList *loop_results; // by the node id of a loop: its NODE_FINALs and NODE_STACKs
    const int *use_counts;
    const bool *is_for_message;
} OutlineSource;

typedef struct Outliner {
    const OutlineSource *source;
    struct Outliner *parent;
    const Region *region;
    Graph *graph;
    Map copies;         // from a node of the source to its node in `graph`
    NodeList arguments; // in the parent's graph, for each parameter
    // By the number of the source's prints that precede a point: the number of those of `graph`.
    int *print_counts;
    bool skips_requirements; // they have been tested before the loop
} Outliner;

static Node *copy_node(Outliner *outliner, Node *node);
static void copy_region(Outliner *outliner);

static int get_region_index(const Region *region) {
    return region ? region->id + 1 : 0;
}

static void set_copy(Outliner *outliner, const Node *node, Node *copy) {
    MAP_PUT(outliner->graph->compiler, &outliner->copies, node, copy);
}

// ---- Parameters

static Node *add_parameter(Outliner *outliner, const char *role, Node *argument) {
    Graph *graph = outliner->graph;
    Compiler *c = graph->compiler;
    Parameter parameter = {format(c, "%s%d", role, graph->parameters.count), PARAMETER_TENSOR, argument->dtype,
                           .shape = argument->shape};
    if (argument->kind == NODE_PARAMETER) {
        parameter.name = argument->graph->parameters.items[argument->parameter].name;
        parameter.kind = argument->graph->parameters.items[argument->parameter].kind;
    }
    APPEND(c, graph->parameters, parameter);
    APPEND(c, outliner->arguments, argument);
    return graph_parameter(graph, graph->parameters.count - 1);
}

static Node *add_buffer(Outliner *outliner, const char *role, const Node *model, Node *initial) {
    return add_parameter(outliner, role, graph_buffer(outliner->parent->graph, model->dtype, &model->shape, initial));
}

static void set_update(Node *parameter, Node *value) {
    parameter->graph->parameters.items[parameter->parameter].update = value == parameter ? NULL : value;
}

// Whether the node is a small expression of indices and splats. `*node_budget` bounds its size.
static bool is_index_expression(const Node *node, int *node_budget) {
    if (--*node_budget < 0 || (node->kind != NODE_POINTWISE && node->kind != NODE_VIEW))
        return node->kind == NODE_INDEX || node->kind == NODE_SPLAT;
    for (int i = 0; i < node->operand_count; i++)
        if (!is_index_expression(node->operands[i], node_budget))
            return false;
    return true;
}

// A mask stays a condition on indices, from which the body's loops get their bounds.
static bool is_rematerialized(const Node *node) {
    enum { MAX_MASK_NODES = 32 };
    if (node->kind == NODE_POINTWISE && node->dtype == DTYPE_BOOL && node->shape.rank > 1)
        return is_index_expression(node, &(int){MAX_MASK_NODES});
    if (node->kind == NODE_POINTWISE)
        return node->op == OP_CAST && dtype_bytes(node->operands[0]->dtype) < dtype_bytes(node->dtype);
    return node->kind == NODE_SPLAT || node->kind == NODE_LITERAL || node->kind == NODE_INDEX ||
           node->kind == NODE_VIEW || node->kind == NODE_RANDOM_STATE;
}

// ---- Loops

static void add_variables(Outliner *body, const Node *loop) {
    for (int i = 0; i < loop_count_variables(loop); i++) {
        LoopVariable variable = loop_get_variable(loop->operands, i);
        Node *parameter = add_buffer(body, "variable", variable.carried, copy_node(body->parent, variable.initial));
        set_copy(body, variable.carried, parameter);
        if (loop->body->is_branch && !is_rematerialized(variable.initial) && !MAP_GET(&body->copies, variable.initial))
            set_copy(body, variable.initial, parameter);
    }
}

static void update_variables(Outliner *body, const Node *loop) {
    for (int i = 0; i < loop_count_variables(loop); i++) {
        LoopVariable variable = loop_get_variable(loop->operands, i);
        set_update(copy_node(body, variable.carried), copy_node(body, variable.next));
    }
}

static void store_row(const Outliner *body, Node *stack, Node *value) {
    View row = view_select(&stack->shape, 0, body->region->index);
    set_update(stack, graph_update(stack, value, &row, false));
}

// Returns the parameter that holds the NODE_STACK `stack`.
static Node *add_stack(Outliner *body, const Node *stack) {
    Node *parameter = add_buffer(body, "stack", stack, NULL);
    store_row(body, parameter, copy_node(body, stack->operands[1]));
    return parameter;
}

// Returns the index of a new stack of `value`. If `is_offsets`, the rows that no iteration stores are marked so.
static int add_log_stack(Outliner *body, Node *value, bool is_offsets) {
    Graph *parent = body->parent->graph;
    Shape shape = {1, {body->region->is_branch ? size_constant(parent->sizes, 1) : body->region->trip_count}};
    for (int p = 0; p < value->shape.rank; p++)
        shape_append(&shape, value->shape.sizes[p]);
    Node *initial = is_offsets ? graph_splat(parent, DTYPE_I64, &shape, (Scalar){.i = UNWRITTEN_OFFSET}) : NULL;
    Node *stack = add_parameter(body, "log", graph_buffer(parent, value->dtype, &shape, initial));
    store_row(body, stack, value);
    return stack->parameter;
}

// Whether `buffer` may be the memory of one of the function's parameters, which a failed check must restore.
static bool may_need_undo(const Outliner *body, const Node *buffer) {
    while (node_is_partial_write(buffer))
        buffer = buffer->operands[0];
    const Graph *function = body->source->graph;
    return !body->parent->region && function->checks.count && buffer->kind == NODE_PARAMETER &&
           function->parameters.items[buffer->parameter].update;
}

static LoopUndoLogList add_undo_logs(Outliner *body) {
    LoopUndoLogList logs = {0};
    for (int i = 0, count = body->arguments.count; i < count; i++) {
        const Node *write = body->graph->parameters.items[i].update;
        if (!write || !may_need_undo(body, body->arguments.items[i]) || !should_log_write(body->region, write) ||
            write->operands[0] != graph_parameter(body->graph, i))
            continue;
        int offsets = add_log_stack(body, build_written_offsets(write), true);
        APPEND(body->graph->compiler, logs,
               (LoopUndoLog){i, offsets, add_log_stack(body, build_overwritten_values(write), false)});
    }
    return logs;
}

// Returns the parameter that counts the iterations.
static Node *add_counter(Outliner *body, const Node *loop) {
    Node *zero = graph_splat(body->parent->graph, DTYPE_I64, &loop->shape, (Scalar){0});
    Node *counter = add_buffer(body, "counter", loop, zero);
    set_update(counter, graph_binary_int(OP_ADD, counter, 1));
    return counter;
}

static bool is_always_true(const Node *condition) {
    return condition->kind == NODE_SPLAT && condition->splat.i;
}

static bool needs_counter(const OutlineSource *source, const Node *loop) {
    int use_count = source->use_counts[loop->id] - source->loop_results[loop->id].count;
    FOR_EACH (effectful, source->graph->effectful_loops)
        use_count -= effectful == loop;
    return use_count > 0 && !(is_always_true(loop->operands[0]) && loop->body->trip_count);
}

static int add_condition(Outliner *body, Node *condition) {
    if (is_always_true(condition))
        return NO_CONDITION;
    if (condition->region == body->region)
        return copy_node(body, condition)->parameter;
    return add_parameter(body, "condition", copy_node(body->parent, condition))->parameter;
}

static void collect_computed_symbols(SizeList *symbols, const Size *sizes, int count) {
    for (int i = 0; i < count; i++)
        if (sizes[i] && sizes[i]->is_computed)
            size_collect_symbols(sizes[i], symbols);
}

static SizeList list_body_symbols(const Graph *body, const Region *region) {
    SizeList symbols = {0};
    collect_computed_symbols(&symbols, &region->trip_count, 1);
    FOR_EACH (node, body->nodes) {
        const IndexMap *map = node_get_map(node);
        collect_computed_symbols(&symbols, node->shape.sizes, node->shape.rank);
        if (map) {
            collect_computed_symbols(&symbols, map->index, map->rank);
            collect_computed_symbols(&symbols, map->conditions.items, map->conditions.count);
        } else if (node->kind == NODE_INDEX) {
            collect_computed_symbols(&symbols, &node->index, 1);
        } else if (node->kind == NODE_CALL) {
            collect_computed_symbols(&symbols, node->callee->symbols.items, node->callee->symbols.count);
        }
    }
    FOR_EACH (requirement, body->requirements) {
        collect_computed_symbols(&symbols, &requirement.nonnegative, 1);
        collect_computed_symbols(&symbols, requirement.message.values.items, requirement.message.values.count);
    }
    FOR_EACH (check, body->checks)
        collect_computed_symbols(&symbols, check.message.values.items, check.message.values.count);
    return symbols;
}

static Graph *create_body_graph(const Graph *function, const Region *region) {
    Compiler *c = function->compiler;
    const char *name = format(c, "%s.%s%d", function->name, region->is_branch ? "branch" : "loop", region->id);
    Graph *body = CLONE(c, ((Graph){.compiler = c, .sizes = function->sizes, .name = name, .span = function->span}));
    body->current_span = region->span;
    body->dims = function->dims;
    body->is_loop_body = true;
    return body;
}

// A requirement is tested at the start of an iteration, unless it follows a print. Then it becomes a check.
static bool follows_print(const Requirement *requirement, const Region *region) {
    return requirement->print_count > 0 &&
           region_contains(region, region->graph->prints.items[requirement->print_count - 1].region);
}

static void copy_requirements(Graph *body, const Region *region) {
    FOR_EACH (requirement, region->requirements)
        if (!follows_print(&requirement, region))
            APPEND(body->compiler, body->requirements, requirement);
}

static void add_call_check(Graph *graph, Node *call, int print_count) {
    APPEND(graph->compiler, graph->checks, (Check){call, {.text = "the loop fails"}, print_count, NULL});
}

// A call that may fail or print is a check, which orders it. One that prints is between two empty prints.
static void add_call_effects(Outliner *outliner, Node *call) {
    const Graph *body = call->callee->body;
    const Region *region = call->callee->region;
    int print_count = outliner->print_counts[region->print_count] + (body->prints.count > 0);
    if (body->checks.count || body->requirements.count || body->prints.count)
        add_call_check(outliner->graph, call, print_count);
}

static bool has_requirements(const OutlineSource *source, const Region *region) {
    FOR_EACH (node, source->region_nodes[get_region_index(region)])
        if (node->kind == NODE_LOOP && has_requirements(source, node->body))
            return true;
    return region->requirements.count > 0;
}

// Whether the requirements of all iterations depend only on what is known before the first, and follow no print.
static bool can_hoist_requirements(const OutlineSource *source, const Region *region) {
    FOR_EACH (node, source->region_nodes[get_region_index(region)])
        if (node->kind == NODE_LOOP && has_requirements(source, node->body) &&
            !can_hoist_requirements(source, node->body))
            return false;
    FOR_EACH (print, source->graph->prints)
        if (region_contains(region, print.region))
            return false;
    FOR_EACH (size, source->graph->computed_sizes)
        if (size.region == region)
            return false;
    return has_requirements(source, region) && !region_may_exit_early(region) &&
           is_enabled(source->graph->compiler, "hoist-requirements");
}

// Adds to `graph` a loop that only tests the requirements of `region`. The loop itself then needs no host or undo log.
static Node *add_requirement_loop(const OutlineSource *source, Graph *graph, const Region *region, int print_count) {
    Graph *body = create_body_graph(source->graph, region);
    body->name = format(graph->compiler, "%s.requirements", body->name);
    copy_requirements(body, region);
    FOR_EACH (node, source->region_nodes[get_region_index(region)])
        if (node->kind == NODE_LOOP && has_requirements(source, node->body))
            add_requirement_loop(source, body, node->body, 0);
    OutlinedLoop callee = {region, body, NO_CONDITION, .symbols = list_body_symbols(body, region)};
    graph->current_span = region->span;
    Node *call = graph_call(graph, CLONE(graph->compiler, callee), (NodeList){0});
    add_call_check(graph, call, print_count);
    return call;
}

static void add_requirements(Outliner *body) {
    Outliner *parent = body->parent;
    const Region *region = body->region;
    body->skips_requirements = parent->skips_requirements || can_hoist_requirements(body->source, region);
    if (!body->skips_requirements)
        copy_requirements(body->graph, region);
    else if (!parent->skips_requirements) // the argument orders the two loops
        add_parameter(
            body, "status",
            add_requirement_loop(body->source, parent->graph, region, parent->print_counts[region->print_count]));
}

// A message can't run a loop, so a result that only a message needs is computed in every call.
static void add_output(Outliner *outliner, const Node *result, Node *call, const Node *parameter) {
    Node *output = graph_output(call->operands[parameter->parameter], call);
    set_copy(outliner, result, output);
    if (outliner->source->is_for_message[result->id] || result->kind == NODE_LOOP)
        APPEND(outliner->graph->compiler, outliner->graph->effectful_loops, output);
}

// Sets the copies of `loop` and of its results.
static void outline_loop(Outliner *outliner, const Node *loop) {
    const OutlineSource *source = outliner->source;
    Compiler *c = outliner->graph->compiler;
    const Region *region = loop->body;
    Outliner body = {source, outliner, region, .graph = create_body_graph(source->graph, region)};
    add_requirements(&body);
    add_variables(&body, loop);
    copy_region(&body);
    update_variables(&body, loop);
    NodeList results = source->loop_results[loop->id], parameters = {0};
    FOR_EACH (result, results)
        APPEND(c, parameters,
               result->kind == NODE_STACK ? add_stack(&body, result) : copy_node(&body, result->operands[1]));
    Node *counter = needs_counter(source, loop) ? add_counter(&body, loop) : NULL;
    OutlinedLoop callee = {region, body.graph, .condition_parameter = add_condition(&body, loop->operands[0])};
    callee.undo_logs = add_undo_logs(&body);
    callee.symbols = list_body_symbols(body.graph, region);

    outliner->graph->current_span = region->span;
    Node *call = graph_call(outliner->graph, CLONE(c, callee), body.arguments);
    add_call_effects(outliner, call);
    for (int i = 0; i < results.count; i++)
        add_output(outliner, results.items[i], call, parameters.items[i]);
    if (counter)
        add_output(outliner, loop, call, counter);
    else // the trip count, if anything uses it
        set_copy(outliner, loop,
                 region->trip_count ? graph_index(outliner->graph, &loop->shape, region->trip_count) : call);
}

// ---- Nodes

static Node *rebuild_node(Outliner *outliner, const Node *node) {
    Node *operands[MAX_OPERANDS], model = *node;
    for (int i = 0; i < node->operand_count; i++)
        operands[i] = copy_node(outliner, node->operands[i]);
    model.graph = outliner->graph;
    model.region = NULL;
    outliner->graph->current_span = node->span;
    return graph_rebuild(&model, operands);
}

static Node *copy_node(Outliner *outliner, Node *node) {
    if (MAP_GET(&outliner->copies, node))
        return MAP_GET(&outliner->copies, node);
    if (node->region != outliner->region && !is_rematerialized(node))
        set_copy(outliner, node, add_parameter(outliner, "capture", copy_node(outliner->parent, node)));
    else if (node_is_control_flow(node))
        outline_loop(outliner, node->kind == NODE_LOOP ? node : node->operands[0]);
    else
        set_copy(outliner, node, rebuild_node(outliner, node));
    return MAP_GET(&outliner->copies, node);
}

// ---- Effects

// Returns the child of `outer` that contains `inner`, or NULL if none does.
static const Region *find_child_region(const Region *outer, const Region *inner) {
    while (inner && inner->parent != outer)
        inner = inner->parent;
    return inner;
}

// Adds the region's prints, with the source's values.
static void number_prints(Outliner *outliner) {
    const Graph *function = outliner->source->graph;
    Graph *graph = outliner->graph;
    outliner->print_counts = NEW_ARRAY(graph->compiler, int, function->prints.count + 1);
    const Region *previous_child = NULL;
    for (int i = 0; i < function->prints.count; i++) {
        Print print = function->prints.items[i];
        const Region *child = find_child_region(outliner->region, print.region);
        for (int j = 0; j < 2 && child && child != previous_child; j++)
            APPEND(graph->compiler, graph->prints, (Print){PRINT_TEXT, .text = ""});
        if (print.region == outliner->region) {
            print.region = NULL;
            APPEND(graph->compiler, graph->prints, print);
        }
        previous_child = child;
        outliner->print_counts[i + 1] = graph->prints.count;
    }
}

static void copy_check(Outliner *outliner, Check check) {
    Compiler *c = outliner->graph->compiler;
    MessagePieceList pieces = {0};
    FOR_EACH (piece, check.message.pieces) {
        piece.value = piece.value ? copy_node(outliner, piece.value) : NULL;
        APPEND(c, pieces, piece);
    }
    check.message.pieces = pieces;
    Node *condition = copy_node(outliner, check.condition);
    APPEND(c, outliner->graph->checks,
           (Check){condition, check.message, outliner->print_counts[check.print_count], NULL});
}

static void add_requirement_checks(Outliner *outliner) {
    Graph *graph = outliner->graph;
    const Shape scalar = {0};
    FOR_EACH (requirement, outliner->region->requirements) {
        if (!follows_print(&requirement, outliner->region))
            continue;
        Node *condition = graph_binary(OP_LE, graph_splat(graph, DTYPE_I64, &scalar, (Scalar){0}),
                                       graph_index(graph, &scalar, requirement.nonnegative));
        APPEND(graph->compiler, graph->checks,
               (Check){condition, requirement.message, outliner->print_counts[requirement.print_count], NULL});
    }
}

// Sorts stably by `print_count`, as the checks of any graph are.
static void sort_checks(Graph *graph) {
    Check *checks = graph->checks.items;
    for (int i = 1; i < graph->checks.count; i++) {
        Check check = checks[i];
        int j = i;
        for (; j > 0 && checks[j - 1].print_count > check.print_count; j--)
            checks[j] = checks[j - 1];
        checks[j] = check;
    }
}

static void copy_region(Outliner *outliner) {
    const Graph *function = outliner->source->graph;
    Graph *graph = outliner->graph;
    number_prints(outliner);
    FOR_EACH (node, outliner->source->region_nodes[get_region_index(outliner->region)])
        copy_node(outliner, node);
    for (int i = 0; i < graph->prints.count; i++)
        if (graph->prints.items[i].value)
            graph->prints.items[i].value = copy_node(outliner, graph->prints.items[i].value);
    if (outliner->region)
        add_requirement_checks(outliner);
    FOR_EACH (check, function->checks)
        if (check.region == outliner->region)
            copy_check(outliner, check);
    sort_checks(graph);
    FOR_EACH (size, function->computed_sizes)
        if (size.region == outliner->region)
            APPEND(graph->compiler, graph->computed_sizes,
                   (ComputedSize){size.symbol, copy_node(outliner, size.value), NULL});
}

// ---- The function

static OutlineSource index_source(Graph *graph) {
    Compiler *c = graph->compiler;
    OutlineSource source = {graph, NEW_ARRAY(c, NodeList, graph->region_count + 1),
                            NEW_ARRAY(c, NodeList, graph->nodes.count), graph_count_uses(graph),
                            graph_find_message_nodes(graph)};
    FOR_EACH (node, graph->nodes) {
        if (!source.use_counts[node->id])
            continue;
        APPEND(c, source.region_nodes[get_region_index(node->region)], node);
        if (node->kind == NODE_FINAL || node->kind == NODE_STACK)
            APPEND(c, source.loop_results[node->operands[0]->id], node);
    }
    return source;
}

// Returns a graph with the signature and the requirements of `function`, and no nodes.
static Graph *copy_signature(const Graph *function) {
    Compiler *c = function->compiler;
    Graph *graph = duplicate(c, function, 1, sizeof *function);
    graph->parameters.items = duplicate(c, graph->parameters.items, graph->parameters.count, sizeof(Parameter));
    graph->nodes = graph->results = graph->effectful_loops = (NodeList){0};
    graph->checks.count = graph->computed_sizes.count = graph->prints.count = 0;
    graph->checks.capacity = graph->computed_sizes.capacity = graph->prints.capacity = 0;
    graph->interned = graph->maps = (Map){0};
    graph->region_count = 0;
    return graph;
}

// Returns the loop's output that `node` only reshapes, so that the loop writes the result's memory. Otherwise `node`.
static Node *strip_reshape(Node *node) {
    bool is_output = node_is_reshape(node) && node->operands[0]->kind == NODE_OUTPUT;
    return is_output && is_enabled(node->graph->compiler, "return-reshaped-outputs") ? node->operands[0] : node;
}

// Drops what only the regions used, such as a view that they have a copy of.
static void finish_graph(Graph *graph) {
    graph_prune(graph);
    FOR_EACH (node, graph->nodes)
        if (node->kind == NODE_CALL)
            finish_graph(node->callee->body);
    graph_verify(graph);
}

void outline_regions(Graph *graph) {
    if (!graph->region_count)
        return;
    OutlineSource source = index_source(graph);
    Outliner outliner = {&source, .graph = copy_signature(graph)};
    copy_region(&outliner);
    for (int i = 0; i < graph->parameters.count; i++)
        if (graph->parameters.items[i].update)
            outliner.graph->parameters.items[i].update = copy_node(&outliner, graph->parameters.items[i].update);
    FOR_EACH (result, graph->results)
        APPEND(graph->compiler, outliner.graph->results, strip_reshape(copy_node(&outliner, result)));
    finish_graph(outliner.graph);
    graph->outlined = outliner.graph;
}
