// Turns the graph into stages: each chosen node gets a domain and one expression, with everything else inlined.
#include "passes/passes.h"
#include "passes/stages/choose.h"

#include <string.h>

// The tensor of a node. It may have more axes than the node, which avoids a division in its stage's indices.
typedef struct StoredNode {
    Tensor *tensor;
    const IndexMap *map; // from the node's index to the tensor's, or NULL if they are the same
} StoredNode;

typedef struct StageBuilder {
    Program *program;
    Compiler *compiler;
    const bool *is_stage, *is_for_message, *is_in_place;
    StageList *stages;   // the program's, or a message's
    StoredNode *stored;  // by node id
    const Node *current; // the node whose stage is being built
    LIST(Span) spans;
    Map inlined;
} StageBuilder;

static const Expr *get_element(StageBuilder *builder, const Node *node, const Size *index, const Expr *guard);

static Tensor *create_input_tensor(Program *program, const Node *node) {
    Tensor *tensor = tensor_new(program, node->dtype, &node->shape);
    if (node->kind == NODE_PARAMETER) {
        tensor->memory = (Memory){.kind = MEMORY_PARAMETER, .index = node->parameter};
    } else if (node->kind == NODE_LITERAL) {
        int64_t byte_count =
            shape_count_elements(program->graph->sizes, &node->shape)->constant * dtype_bytes(node->dtype);
        tensor->memory = (Memory){.kind = MEMORY_CONSTANT, .bytes = node->bytes, .byte_count = byte_count};
        if (node->panel_width && node->panel_width < node->shape.sizes[1]->constant) {
            tensor->layout.panel_width = node->panel_width;
            tensor->layout.has_dense_panels = true;
        }
    } else {
        tensor->memory = (Memory){.kind = MEMORY_RANDOM_STATE};
        program->plan->uses_rng = true;
    }
    return tensor;
}

static const StoredNode *get_stored_node(StageBuilder *builder, const Node *node) {
    StoredNode *stored = &builder->stored[node->id];
    if (!stored->tensor)
        stored->tensor = create_input_tensor(builder->program, node);
    return stored;
}

// ---- Inlining

static const Expr *load_element(StageBuilder *builder, const Node *node, const Size *index, const Expr *guard) {
    const StoredNode *stored = get_stored_node(builder, node);
    Size split[MAX_RANK];
    for (int d = 0; stored->map && d < stored->map->rank; d++)
        split[d] = size_substitute_indices(stored->map->index[d], index);
    return expr_load(builder->program->exprs, stored->tensor, stored->map ? split : index, guard);
}

// Whether `value` is a load, or a cast of one, whose guard is `guard` or has that as its first conjunct.
static bool is_zero_unless(const Expr *value, const Expr *guard) {
    if (value->kind == EXPR_OP && value->op == OP_CAST)
        value = value->operands[0];
    const Expr *conjunction = value->kind == EXPR_LOAD ? value->guard : NULL;
    while (conjunction && conjunction != guard && conjunction->kind == EXPR_OP && conjunction->op == OP_AND)
        conjunction = conjunction->operands[0];
    return conjunction == guard;
}

static const Expr *inline_view(StageBuilder *builder, const Node *node, const Size *index, const Expr *guard) {
    const Expr *valid = NULL;
    FOR_EACH (condition, node->map->conditions)
        valid = expr_and(valid, expr_condition(builder->program->exprs, size_substitute_indices(condition, index)));
    if (valid && valid->kind == EXPR_CONSTANT)
        return expr_constant(valid->pool, node->dtype, (Scalar){0});
    Size source_index[MAX_RANK];
    for (int d = 0; d < node->map->rank; d++)
        source_index[d] = size_substitute_indices(node->map->index[d], index);
    const Expr *value = get_element(builder, node->operands[0], source_index, expr_and(guard, valid));
    if (valid && builder->program->target->has_zero_filling_copies && is_zero_unless(value, expr_and(guard, valid)))
        return value;
    const Expr *zero = valid ? expr_constant(valid->pool, node->dtype, (Scalar){0}) : NULL;
    return valid ? expr_op(OP_SELECT, node->dtype, (const Expr *[]){valid, value, zero}) : value;
}

static const Expr *inline_gather(StageBuilder *builder, const Node *node, const Size *index, const Expr *guard) {
    const Node *source = node->operands[0];
    const Expr *source_guard = guard;
    Size source_index[MAX_RANK];
    for (int d = 0; d < source->shape.rank; d++) {
        Size extent = source->shape.sizes[d];
        source_index[d] = expr_as_index(get_element(builder, node->operands[1 + d], index, guard), extent);
        if (!size_less(source_index[d], extent)) // clamping can't make an index of an empty axis valid
            source_guard = expr_and(source_guard, expr_condition(builder->program->exprs, size_plus(extent, -1)));
    }
    return get_element(builder, source, source_index, source_guard);
}

static const Expr *inline_node(StageBuilder *builder, const Node *node, const Size *index, const Expr *guard) {
    ExprPool *exprs = builder->program->exprs;
    const Expr *operands[3] = {0};
    switch (node->kind) {
    case NODE_SPLAT: return expr_constant(exprs, node->dtype, node->splat);
    case NODE_INDEX: return expr_index(exprs, size_substitute_indices(node->index, index));
    case NODE_VIEW: return inline_view(builder, node, index, guard);
    case NODE_GATHER: return inline_gather(builder, node, index, guard);
    case NODE_POINTWISE:
        APPEND(builder->compiler, builder->spans, node->span);
        for (int i = 0; i < node->operand_count; i++)
            operands[i] = get_element(builder, node->operands[i], index, guard);
        return expr_set_span(expr_op(node->op, node->dtype, operands), &node->span);
    default: return load_element(builder, node, index, guard);
    }
}

static bool is_in_range(const Shape *shape, const Size *index) {
    for (int d = 0; d < shape->rank; d++)
        if (!size_is_nonnegative(index[d]) || !size_less(index[d], shape->sizes[d]))
            return false;
    return true;
}

// Returns the expression for `node` at `index`, which is in range wherever `guard` is true.
static const Expr *get_element(StageBuilder *builder, const Node *node, const Size *index, const Expr *guard) {
    if (guard && is_in_range(&node->shape, index))
        guard = NULL;
    if (builder->is_stage[node->id] && node != builder->current)
        return load_element(builder, node, index, guard);

    const void *key[3 + MAX_RANK] = {builder->current, node, guard};
    size_t key_size = (3 + node->shape.rank) * sizeof *key;
    for (int d = 0; d < node->shape.rank; d++)
        key[3 + d] = index[d];
    const Expr *expr = map_get(&builder->inlined, (const void *)key, key_size);
    if (!expr) {
        expr = inline_node(builder, node, index, guard);
        map_put(builder->compiler, &builder->inlined, (const void *)key, key_size, expr);
    }
    return expr;
}

// ---- Splitting an axis that an index divides, as after a reshape

typedef struct SplitDomain {
    Shape shape;
    int original[MAX_RANK]; // for each axis, the node's axis that it was split from
} SplitDomain;

// Finds `i // divisor` where the divisor divides i's extent.
static bool find_division(Size size, int *axis, Size *divisor) {
    for (int t = 0; t < size->term_count; t++) {
        for (int f = 0; f < size->terms[t].degree; f++) {
            const Atom *atom = size->terms[t].factors[f];
            if (atom->kind != ATOM_DIV)
                continue;
            if (find_division(atom->a, axis, divisor))
                return true;
            const Atom *index = size_as_atom(atom->a);
            if (index && index->kind == ATOM_INDEX && atom->b->axes == 0 && size_is_divisible(index->a, atom->b)) {
                *axis = index->position;
                *divisor = atom->b;
                return true;
            }
        }
    }
    return false;
}

static Size get_load_offset(const Expr *load) {
    return row_major_offset(load->tensor->shape.sizes[0]->pool, &load->tensor->shape, load->index);
}

// Whether `load` is a load, of a tensor without panels, that has a division in an index.
static bool is_divided_load(const Expr *load) {
    if (load->kind != EXPR_LOAD || load->tensor->layout.panel_width)
        return false;
    int axis = NO_AXIS;
    Size divisor = NULL;
    for (int d = 0; d < load->tensor->shape.rank; d++)
        if (find_division(load->index[d], &axis, &divisor))
            return true;
    return false;
}

static bool is_split_axis(const SplitDomain *domain, int axis) {
    return (axis > 0 && domain->original[axis - 1] == domain->original[axis]) ||
           (axis + 1 < domain->shape.rank && domain->original[axis + 1] == domain->original[axis]);
}

// Whether to leave `axis` unsplit: `divisor` would give a short loop, and the division cancels in the offset of `load`.
// That applies to a reduction's last axis. It also keeps the gradient of each strided convolution from splitting the
// axes of all later ones. So does a forced stage that joins the panels of a batched contraction, at any `divisor`.
static bool should_keep_axis(const StageBuilder *builder, const SplitDomain *domain, const Expr *load, int axis,
                             Size divisor) {
    enum { MAX_SHORT_EXTENT = 4 }; // empirical
    Size other = NULL;
    bool is_last_reduced =
        builder->current->kind == NODE_REDUCE && load->index[load->tensor->shape.rank - 1]->axes & AXIS(axis);
    bool is_inherited = load->tensor->writer && (load->guard || is_split_axis(domain, axis));
    bool is_short =
        (is_last_reduced || is_inherited) && size_is_constant(divisor) && divisor->constant <= MAX_SHORT_EXTENT;
    bool joins_panels =
        is_forced_stage(builder->current) && load->tensor->writer && load->tensor->writer->contraction.batch_axes;
    return (is_short || joins_panels) && !find_division(get_load_offset(load), &axis, &other);
}

// Divisions that remain in an offset come first.
static bool split_domain(StageBuilder *builder, SplitDomain *domain, const Expr *body) {
    ExprList exprs = expr_flatten(builder->program->exprs, &body, 1);
    int axis = NO_AXIS;
    Size divisor = NULL;
    FOR_EACH (expr, exprs)
        if (!divisor && is_divided_load(expr))
            find_division(get_load_offset(expr), &axis, &divisor);
    FOR_EACH (expr, exprs)
        for (int d = 0; !divisor && is_divided_load(expr) && d < expr->tensor->shape.rank; d++)
            if (find_division(expr->index[d], &axis, &divisor) &&
                should_keep_axis(builder, domain, expr, axis, divisor))
                divisor = NULL;
    if (!divisor || domain->shape.rank >= MAX_RANK - 2 || !is_enabled(builder->compiler, "split-axes"))
        return false;
    for (int p = domain->shape.rank++; p > axis; p--) {
        domain->shape.sizes[p] = domain->shape.sizes[p - 1];
        domain->original[p] = domain->original[p - 1];
    }
    domain->shape.sizes[axis] = size_div(domain->shape.sizes[axis], divisor);
    domain->shape.sizes[axis + 1] = divisor;
    return true;
}

static const Expr *get_element_over(StageBuilder *builder, const Node *node, const SplitDomain *domain) {
    Size index[MAX_RANK];
    for (int d = 0; d < node->shape.rank; d++)
        index[d] = program_constant(builder->program, 0);
    for (int p = 0; p < domain->shape.rank; p++) {
        Size extent = domain->shape.sizes[p], *combined = &index[domain->original[p]];
        *combined = size_add(size_mul(*combined, extent), size_index(p, extent));
    }
    return get_element(builder, node, index, NULL);
}

// Returns the map from a node's index to that of the tensor that a stage over `domain` writes.
static const IndexMap *create_split_map(StageBuilder *builder, const Shape *shape, const SplitDomain *domain,
                                        Axes dropped) {
    IndexMap *map = NEW(builder->compiler, IndexMap);
    Size stride = NULL, parts[MAX_RANK];
    int d = shape->rank;
    for (int p = domain->shape.rank - 1; p >= 0; p--) {
        if (dropped & AXIS(p))
            continue;
        if (p == domain->shape.rank - 1 || domain->original[p + 1] != domain->original[p]) {
            stride = program_constant(builder->program, 1);
            d--;
        }
        parts[p] = size_div(size_index(d, shape->sizes[d]), stride);
        if (p > 0 && domain->original[p - 1] == domain->original[p])
            parts[p] = size_mod(parts[p], domain->shape.sizes[p]);
        stride = size_mul(stride, domain->shape.sizes[p]);
    }
    for (int p = 0; p < domain->shape.rank; p++)
        if (!(dropped & AXIS(p)))
            map->index[map->rank++] = parts[p];
    return map;
}

// ---- Stages

static Stage *add_stage(StageBuilder *builder, const Node *node, Stage *stage) {
    stage->id = builder->stages->count;
    stage->span = node->span;
    APPEND(builder->compiler, stage->spans, node->span);
    FOR_EACH (span, builder->spans)
        APPEND(builder->compiler, stage->spans, span);
    builder->spans.count = 0;
    APPEND(builder->compiler, *builder->stages, stage);
    return stage;
}

static const Expr *get_element_at_point(StageBuilder *builder, const Node *node) {
    return get_element(builder, node, map_identity(&node->shape).index, NULL);
}

// Adds a stage that writes the value of `node` to a new tensor of the same shape.
static Stage *add_copy_stage(StageBuilder *builder, const Node *node) {
    return add_stage(builder, node,
                     stage_new(builder->program, STAGE_MAP, &node->shape, 0, get_element_at_point(builder, node)));
}

static StoredNode build_map_or_reduction(StageBuilder *builder, const Node *node) {
    bool reduces = node->kind == NODE_REDUCE;
    const Node *source = reduces ? node->operands[0] : node;
    SplitDomain domain = {source->shape, {0}};
    for (int p = 0; p < MAX_RANK; p++)
        domain.original[p] = p;
    const Expr *body;
    do
        body = get_element_over(builder, source, &domain);
    while (split_domain(builder, &domain, body));

    Axes reduced = 0;
    for (int p = 0; reduces && p < domain.shape.rank; p++)
        if (node->axes & AXIS(domain.original[p]))
            reduced |= AXIS(p);
    Stage *stage = stage_new(builder->program, reduces ? STAGE_REDUCE : STAGE_MAP, &domain.shape, reduced, body);
    stage->op = node->op;
    stage_analyze(builder->program, add_stage(builder, node, stage));
    bool is_split = stage->output->shape.rank != node->shape.rank;
    return (StoredNode){stage->output, is_split ? create_split_map(builder, &node->shape, &domain, reduced) : NULL};
}

static Tensor *build_scan(StageBuilder *builder, const Node *node) {
    const Expr *body = get_element_at_point(builder, node->operands[0]);
    Stage *stage = stage_new(builder->program, STAGE_SCAN, &node->shape, node->axes, body);
    stage->op = node->op;
    return add_stage(builder, node, stage)->output;
}

static Tensor *build_sort(StageBuilder *builder, const Node *node) {
    const Stage *keys = add_copy_stage(builder, node->operands[0]);
    const Expr *body = expr_load(builder->program->exprs, keys->output, keys->store, NULL);
    int last = node->shape.rank - 1;
    Stage *stage = stage_new(builder->program, STAGE_SORT, &keys->domain, AXIS(last), body);
    stage->output->dtype = node->dtype;
    stage->output->shape = node->shape;
    return add_stage(builder, node, stage)->output;
}

// Returns the tensor with the base of an update or a scatter, for it to overwrite: the base's own, or a copy.
static Tensor *get_writable_base(StageBuilder *builder, const Node *node) {
    const Node *base = node->operands[0];
    if (builder->is_in_place[node->id])
        return get_stored_node(builder, base)->tensor;
    Stage *copy = add_copy_stage(builder, base);
    if (copy->body->kind == EXPR_LOAD) // the write is the only cause of this stage
        copy->span = copy->spans.items[0] = node->span;
    return copy->output;
}

// Makes `stage` write a new version of `base`, in the same memory.
static void write_in_place(Program *program, Stage *stage, Tensor *base) {
    base->storage = base->storage ? base->storage : base;
    stage->base = base;
    stage->output = tensor_clone(program, base);
    stage->output->writer = stage;
    base->is_overwritten = true;
}

static Tensor *build_update(StageBuilder *builder, const Node *node) {
    VERIFY(builder->compiler, !node->accumulates);
    Stage *stage = CLONE(builder->compiler, ((Stage){.kind = STAGE_MAP, .domain = node->map->domain}));
    write_in_place(builder->program, stage, get_writable_base(builder, node));
    stage->body = get_element_at_point(builder, node->operands[1]);
    memcpy((void *)stage->store, (const void *)node->map->index, node->map->rank * sizeof(Size));
    stage_analyze(builder->program, add_stage(builder, node, stage));
    return stage->output;
}

// Unless it is in place, two stages write one tensor, which may be in scratch: a copy of the base, and the scatter.
static Tensor *build_scatter(StageBuilder *builder, const Node *node) {
    Tensor *tensor = get_writable_base(builder, node);
    const Node *values = node->operands[1];
    Stage *stage =
        CLONE(builder->compiler, ((Stage){.kind = STAGE_SCATTER, .domain = values->shape, .output = tensor}));
    stage->op = node->accumulates && node->dtype == DTYPE_BOOL ? OP_OR : scatter_get_op(node);
    stage->body = get_element_at_point(builder, values);
    const Expr *positions[MAX_RANK];
    for (int d = 0; d < node->shape.rank; d++)
        positions[d] = get_element_at_point(builder, node->operands[2 + d]);
    scatter_set_positions(stage, positions);
    if (builder->is_in_place[node->id]) {
        write_in_place(builder->program, stage, tensor);
    } else if (stage->predicate && stage->predicate->kind == EXPR_CONSTANT) { // it is never in range
        return tensor;
    } else {
        const Expr *old = expr_load(builder->program->exprs, tensor, stage->store, NULL);
        APPEND(builder->compiler, stage->dependences, (Dependence){DEPENDS_ON_VALUE, tensor->writer, old});
        tensor->writer = stage;
    }
    stage_analyze(builder->program, add_stage(builder, node, stage));
    return stage->output;
}

// ---- Loops

// Its `store` is the first element of a tensor of any rank.
static Stage *add_loop_stage(StageBuilder *builder, const Node *node, const Expr *body) {
    Stage *stage = CLONE(builder->compiler, ((Stage){.kind = STAGE_LOOP, .body = body}));
    stage->body = body ? body : expr_constant(builder->program->exprs, DTYPE_BOOL, (Scalar){.i = true});
    for (int d = 0; d < MAX_RANK; d++)
        stage->store[d] = program_constant(builder->program, 0);
    if (node_is_partial_write(node)) {
        bool is_output = node->kind == NODE_OUTPUT;
        write_in_place(builder->program, stage,
                       is_output ? builder->stored[node->operands[0]->id].tensor : get_writable_base(builder, node));
        tensor_set_shape(stage->output, &node->shape); // the base may have split axes
    } else {
        stage->output = tensor_new(builder->program, node->dtype, &node->shape);
        stage->output->writer = stage;
    }
    return add_stage(builder, node, stage);
}

static Tensor *get_argument_tensor(StageBuilder *builder, const Node *node) {
    bool is_input = node->kind == NODE_PARAMETER || node->kind == NODE_LITERAL;
    return builder->is_stage[node->id] || is_input ? get_stored_node(builder, node)->tensor
                                                   : add_copy_stage(builder, node)->output;
}

static Stage *build_call(StageBuilder *builder, const Node *node) {
    Compiler *c = builder->compiler;
    bool *is_buffer = NEW_ARRAY(c, bool, node->operand_count);
    LoopCall *call = CLONE(c, ((LoopCall){node->callee, .is_buffer = is_buffer}));
    for (int i = 0; i < node->operand_count; i++) {
        APPEND(c, call->arguments, get_argument_tensor(builder, node->operands[i]));
        is_buffer[i] = node->operands[i]->kind == NODE_BUFFER;
    }
    Stage *stage = add_loop_stage(builder, node, NULL);
    stage->call = call;
    stage->output->memory.kind = MEMORY_FAULT;
    return stage;
}

static Stage *build_output(StageBuilder *builder, const Node *node) {
    Tensor *status = builder->stored[node->operands[1]->id].tensor;
    Stage *stage =
        add_loop_stage(builder, node, expr_load(builder->program->exprs, status, status->writer->store, NULL));
    APPEND(builder->compiler, status->writer->call->outputs, stage->output);
    return stage;
}

static Tensor *build_loop_stage(StageBuilder *builder, const Node *node) {
    Stage *stage = node->kind == NODE_CALL     ? build_call(builder, node)
                   : node->kind == NODE_OUTPUT ? build_output(builder, node)
                                               : add_loop_stage(builder, node, NULL);
    stage_analyze(builder->program, stage);
    return stage->output;
}

static StoredNode build_stage(StageBuilder *builder, const Node *node) {
    if (node_belongs_to_call(node))
        return (StoredNode){build_loop_stage(builder, node), NULL};
    switch (node->kind) {
    case NODE_SCAN: return (StoredNode){build_scan(builder, node), NULL};
    case NODE_SORT: return (StoredNode){build_sort(builder, node), NULL};
    case NODE_UPDATE: return (StoredNode){build_update(builder, node), NULL};
    case NODE_SCATTER: return (StoredNode){build_scatter(builder, node), NULL};
    default: return build_map_or_reduction(builder, node);
    }
}

// ---- Roots

static bool can_claim(const Tensor *tensor, Memory memory) {
    return !tensor->escapes && !tensor->is_overwritten &&
           (!tensor_is_in_input(tensor) || memory_equals(tensor->memory, memory));
}

// Returns a tensor in `memory` with the value of `node`. That is a new one if the node has no tensor, if its tensor's
// memory has another use, or if the node is `builder->current`.
static Tensor *claim_output(StageBuilder *builder, const Node *node, Memory memory) {
    Tensor *tensor = builder->stored[node->id].tensor;
    if (!builder->is_stage[node->id] || !can_claim(tensor, memory) || node == builder->current)
        tensor = add_copy_stage(builder, node)->output;
    tensor->escapes = true;
    tensor_set_memory(tensor, memory);
    return tensor;
}

// A loop tests its own checks. The stage of a loop's output has no launch for a host operation to follow.
static Tensor *get_host_input(StageBuilder *builder, const Node *node) {
    if (!node_belongs_to_call(node))
        return claim_output(builder, node, (Memory){.kind = MEMORY_WORKSPACE});
    Tensor *tensor = node->kind == NODE_CALL ? builder->stored[node->id].tensor : add_copy_stage(builder, node)->output;
    tensor->escapes = true;
    return tensor;
}

static void add_host_op(StageBuilder *builder, HostOp op, const Node *node, int sequence) {
    Tensor *tensor = node ? get_host_input(builder, node) : NULL;
    APPEND(builder->compiler, builder->program->host_ops, (PendingHostOp){op, tensor, sequence, NULL});
}

// A check depends on earlier prints and on its message's inputs. If its condition has other uses, those may depend on
// the condition. The check then gets a private stage, which avoids a cycle.
static void add_check(StageBuilder *builder, const Check *check, const int *use_counts) {
    bool has_dependences = check->print_count > 0;
    FOR_EACH (piece, check->message.pieces)
        has_dependences |= piece.value != NULL;
    builder->current = has_dependences && use_counts[check->condition->id] > 1 ? check->condition : NULL;
    if (builder->current && builder->stored[check->condition->id].tensor)
        builder->stored[check->condition->id].tensor->escapes = true; // it has no reader if only the message uses it
    add_host_op(builder, (HostOp){HOST_CHECK, .message = &check->message}, check->condition, 2 * check->print_count);
    LAST(builder->program->host_ops).message_program = NEW(builder->compiler, MessageProgram);
    builder->current = NULL;
}

static void claim_roots(StageBuilder *builder, Graph *graph) {
    for (int i = 0; i < graph->parameters.count; i++)
        if (graph->parameters.items[i].update)
            claim_output(builder, graph->parameters.items[i].update, (Memory){.kind = MEMORY_PARAMETER, .index = i});
    for (int i = 0; i < graph->results.count; i++)
        claim_output(builder, graph->results.items[i], (Memory){.kind = MEMORY_RESULT, .index = i});
    FOR_EACH (size, graph->computed_sizes)
        add_host_op(builder, (HostOp){.kind = HOST_READ_SIZE, .symbol = size.symbol}, size.value, 0);
    const int *use_counts = graph_count_uses(graph);
    for (int i = 0; i < graph->checks.count; i++)
        add_check(builder, &graph->checks.items[i], use_counts);
    for (int i = 0; i < graph->prints.count; i++) {
        const Print *print = &graph->prints.items[i];
        if (print->value || print->text[0])
            add_host_op(builder, (HostOp){.kind = HOST_PRINT, .print = print}, print->value, 2 * i + 1);
    }
}

// ---- Messages

// Each message has stages of its own, since only one of them ever runs.
static void build_message_program(StageBuilder *builder, const Message *message, MessageProgram *message_program) {
    int first_tensor = builder->program->tensors.count;
    builder->stages = &message_program->stages;
    builder->inlined = (Map){0};
    NodeList nodes = collect_message_nodes(message, builder->is_for_message, builder->is_stage);
    StoredNode *primary = NEW_ARRAY(builder->compiler, StoredNode, nodes.count);
    for (int i = 0; i < nodes.count; i++) {
        const Node *node = builder->current = nodes.items[i];
        primary[i] = builder->stored[node->id];
        if (builder->is_stage[node->id])
            builder->stored[node->id] = build_stage(builder, node);
    }
    builder->current = NULL;
    FOR_EACH (piece, message->pieces) {
        if (!piece.value)
            continue;
        Tensor *tensor = builder->stored[piece.value->id].tensor;
        bool is_built = builder->is_stage[piece.value->id] && tensor->id >= first_tensor;
        APPEND(builder->compiler, message_program->values,
               is_built ? tensor : add_copy_stage(builder, piece.value)->output);
    }
    for (int i = 0; i < nodes.count; i++)
        if (builder->is_stage[nodes.items[i]->id])
            builder->stored[nodes.items[i]->id] = primary[i];
    FOR_EACH (stage, message_program->stages) {
        stage->output->escapes = true;
        FOR_EACH (load, stage->loads)
            if (load->tensor->writer && load->tensor->id < first_tensor)
                APPEND(builder->compiler, message_program->inputs, load->tensor);
    }
}

void build_stages(Program *program) {
    Graph *graph = program->graph;
    StageBuilder builder = {.program = program, .compiler = program->compiler, .stages = &program->stages};
    builder.is_for_message = graph_find_message_nodes(graph);
    builder.is_stage = choose_stages(graph, program->target, builder.is_for_message);
    builder.is_in_place = choose_in_place_writes(graph, builder.is_for_message);
    builder.stored = NEW_ARRAY(program->compiler, StoredNode, graph->nodes.count);
    FOR_EACH (node, graph->nodes) {
        builder.current = node;
        if (builder.is_stage[node->id] && !builder.is_for_message[node->id])
            builder.stored[node->id] = build_stage(&builder, node);
    }
    builder.current = NULL;
    claim_roots(&builder, graph);
    FOR_EACH (pending, program->host_ops)
        if (pending.message_program)
            build_message_program(&builder, pending.op.message, pending.message_program);
}
