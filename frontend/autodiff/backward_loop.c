// The gradient of a run-time loop: a mirror that carries the gradient of each variable backwards through the
// iterations, and accumulates that of each capture.
#include "frontend/autodiff/loop.h"
#include "frontend/autodiff/pass.h"

// ---- Presence: where a branch isn't taken, PyTorch gives its inputs no gradient, and an optimizer skips them

static bool is_negation(const Node *a, const Node *b) {
    return a->kind == NODE_POINTWISE && a->op == OP_NOT && a->operands[0] == b;
}

static Node *negate_presence(Graph *graph, Node *a) {
    if (!a)
        return graph_splat(graph, DTYPE_BOOL, &(Shape){0}, (Scalar){.i = false});
    return a->kind == NODE_POINTWISE && a->op == OP_NOT ? a->operands[0] : graph_unary(OP_NOT, a);
}

Node *presence_and(Node *a, Node *b) {
    return !a || a == b ? b : !b ? a : graph_binary(OP_AND, a, b);
}

Node *presence_or(Node *a, Node *b) {
    if (!a || !b || is_negation(a, b) || is_negation(b, a))
        return NULL;
    return a == b ? a : graph_binary(OP_OR, a, b);
}

// ---- The mirror

// A variable of the mirror, for an operand of the loop's entry.
typedef struct GradientVariable {
    int operand;
    EntryState *body_visit; // of the TAPE_CARRIED, or of the capture
    TracedVariable traced;
    int index, presence_index; // among the mirror's variables; the latter may be -1
} GradientVariable;

typedef struct LoopGradient {
    BackwardPass *outer, body;
    const EntryState *visit;
    const TapeLoop *loop;
    TapeLoop *mirror;
    LIST(GradientVariable) variables;
} LoopGradient;

static Traced create_zeros(const Node *model) {
    return untraced(graph_splat(model->graph, model->dtype, &model->shape, (Scalar){0}));
}

static bool is_capture(const LoopGradient *g, int operand) {
    return operand >= g->loop->variables.count;
}

// Visits what the reached results depend on, through any number of iterations.
static void visit_body(LoopGradient *g) {
    for (int i = 0; i < g->loop->results.count; i++) {
        LoopResult result = g->loop->results.items[i];
        if (g->visit->gradients[i].node)
            add_visit(&g->body, result.variable < 0 ? result.value.grad_fn
                                                    : g->loop->variables.items[result.variable].carried.grad_fn);
    }
    for (int visit_count = -1; visit_count != g->body.visits.count;) {
        visit_count = g->body.visits.count;
        FOR_EACH (variable, g->loop->variables)
            if (find_visit(&g->body, variable.carried.grad_fn))
                add_visit(&g->body, variable.next.grad_fn);
        add_ancestors(&g->body);
    }
}

static Traced get_final_gradient(const LoopGradient *g, int variable) {
    for (int i = 0; i < g->loop->results.count; i++)
        if (g->loop->results.items[i].variable == variable && g->visit->gradients[i].node)
            return g->visit->gradients[i];
    return (Traced){0};
}

// A capture's accumulator starts from its gradient so far, so that nested loops add to one buffer.
static void add_gradient_variable(LoopGradient *g, int operand) {
    const TapeEntry *entry = g->visit->entry;
    Traced value = is_capture(g, operand) ? entry->operands[operand] : g->loop->variables.items[operand].carried;
    EntryState *body_visit = find_visit(&g->body, value.grad_fn);
    const EntryState *target = find_useful_operand(g->outer, entry, operand);
    if (!body_visit || (is_capture(g, operand) && !target))
        return;
    body_visit->is_requested = true;
    Traced initial = is_capture(g, operand) ? target->gradients[0] : get_final_gradient(g, operand);
    initial = initial.node ? initial : create_zeros(value.grad_fn->result);
    APPEND(g->body.compiler, g->variables, (GradientVariable){operand, body_visit, .traced.initial = initial});
}

static void seed_body(LoopGradient *g) {
    Tape *tape = g->body.tape;
    for (int i = 0; i < g->variables.count; i++) {
        GradientVariable *variable = &g->variables.items[i];
        const Node *model = variable->traced.initial.node;
        variable->traced.carried = traced_carried(tape, g->mirror, model->dtype, &model->shape, tape->is_recording);
        if (is_capture(g, variable->operand))
            variable->body_visit->gradients[0] = variable->traced.carried;
    }
    FOR_EACH (variable, g->variables) {
        const TapeEntry *next =
            is_capture(g, variable.operand) ? NULL : g->loop->variables.items[variable.operand].next.grad_fn;
        if (next)
            deliver_gradient(&g->body, find_visit(&g->body, next), variable.traced.carried, NULL);
    }
    for (int i = 0, count = g->loop->results.count; i < count; i++) {
        LoopResult result = g->loop->results.items[i];
        if (result.variable < 0 && g->visit->gradients[i].node)
            deliver_gradient(
                &g->body, find_visit(&g->body, result.value.grad_fn),
                traced_stack_row(tape, g->visit->gradients[i], g->mirror->region, &result.value.node->shape), NULL);
    }
}

// Adds the variable that tells whether any iteration gave a capture a gradient.
static int add_presence_variable(LoopGradient *g, Node *presence) {
    Tape *tape = g->body.tape;
    Traced carried = traced_carried(tape, g->mirror, DTYPE_BOOL, &presence->shape, false);
    TracedVariable variable = {carried, create_zeros(presence), untraced(presence_or(carried.node, presence))};
    return tape_add_variable(tape, g->mirror, variable);
}

static void finish_variable(LoopGradient *g, GradientVariable *variable) {
    const EntryState *visit = variable->body_visit;
    variable->traced.next =
        visit->gradients[0].node ? visit->gradients[0] : create_zeros(variable->traced.carried.node);
    variable->index = tape_add_variable(g->body.tape, g->mirror, variable->traced);
    bool is_conditional = is_capture(g, variable->operand) && visit->is_reached && visit->presence;
    variable->presence_index = is_conditional ? add_presence_variable(g, visit->presence) : -1;
}

static void deliver_final_gradient(LoopGradient *g, GradientVariable variable) {
    Tape *tape = g->body.tape;
    EntryState *target = find_useful_operand(g->outer, g->visit->entry, variable.operand);
    bool is_reached = variable.body_visit->is_reached;
    Node *has_run = g->loop->has_run, *presence = NULL;
    if (!target || (!is_reached && (is_capture(g, variable.operand) || !has_run)))
        return;
    if (!is_reached)
        presence = negate_presence(tape->graph, has_run);
    else if (is_capture(g, variable.operand))
        presence = variable.presence_index < 0 ? has_run : traced_final(tape, g->mirror, variable.presence_index).node;
    deliver_gradient(g->outer, target, traced_final(tape, g->mirror, variable.index),
                     presence_and(g->visit->presence, presence));
}

void backpropagate_loop(BackwardPass *pass, const EntryState *visit) {
    Tape *tape = pass->tape;
    const TapeLoop *loop = visit->entry->body;
    if (!region_is_bounded(loop->region))
        fail(pass->compiler,
             "a gradient flows through this loop, so its iterations need a bound for the workspace's size; "
             "write 'for _ in range(LIMIT):', and in it 'if not condition: break'");
    LoopGradient g = {pass, {.tape = tape, .compiler = pass->compiler, .body = loop}, visit, .loop = loop};
    visit_body(&g);
    for (int operand = 0; operand < visit->entry->operand_count; operand++)
        add_gradient_variable(&g, operand);
    mark_useful_visits(&g.body);

    g.mirror = tape_begin_loop(tape, graph_begin_mirror(loop->region));
    seed_body(&g);
    propagate_gradients(&g.body);
    for (int i = 0; i < g.variables.count; i++)
        finish_variable(&g, &g.variables.items[i]);
    tape_leave_loop(tape, g.mirror);
    tape_close_loop(tape, g.mirror, NULL, loop->has_run);

    FOR_EACH (variable, g.variables) // its accumulator includes what it had
        if (is_capture(&g, variable.operand) && variable.body_visit->is_reached)
            find_useful_operand(pass, visit->entry, variable.operand)->gradients[0] = (Traced){0};
    FOR_EACH (variable, g.variables)
        deliver_final_gradient(&g, variable);
}

// ---- Gradients that the tape can't give

// The backward pass of an iteration in progress has no entries for the earlier ones.
static void check_open_loop(const BackwardPass *pass, const TapeLoop *loop, TapeEntryList requested) {
    bool needs_earlier_iterations = !requested.count;
    FOR_EACH (entry, requested)
        needs_earlier_iterations |= !tape_loop_contains(loop, entry->loop);
    if (needs_earlier_iterations)
        fail(pass->compiler, "this gradient flows into earlier iterations of the run-time loop that it is in; "
                             "detach() the loop's variables, or take the gradient after the loop");
}

// In PyTorch a loop's result is the very tensor of its last iteration, which other results may have used.
static bool has_other_uses(const BackwardPass *pass, const TapeEntry *entry) {
    const TapeEntry *base = entry;
    while (base->kind == TAPE_VIEW)
        base = base->operands[0].grad_fn;
    if (entry->kind != TAPE_RESULT || entry->operands[0].grad_fn->kind != TAPE_LOOP)
        return base->has_list_items;
    const TapeLoop *loop = entry->operands[0].grad_fn->body;
    LoopResult own = loop->results.items[entry->position];
    BackwardPass body = {.tape = pass->tape, .compiler = pass->compiler, .body = loop};
    FOR_EACH (other, loop->results)
        if (other.entry != entry && find_visit(pass, other.entry))
            add_visit(&body, other.value.grad_fn);
    add_ancestors(&body);
    return find_visit(&body, own.value.grad_fn);
}

static void check_requested_entry(const BackwardPass *pass, const TapeEntry *entry) {
    if (has_other_uses(pass, entry))
        fail(pass->compiler, "cannot give the gradient of a tensor that a run-time loop or branch both computes and "
                             "uses; differentiate with respect to a clone() that is made after it");
}

void check_loop_gradients(const BackwardPass *pass, TapeEntryList requested) {
    FOR_EACH (visit, pass->visits) {
        if (visit->entry->kind == TAPE_CARRIED && !visit->entry->loop->entry)
            check_open_loop(pass, visit->entry->loop, requested);
        if (visit->is_requested && visit->entry->grad_owner)
            check_requested_entry(pass, visit->entry);
    }
    FOR_EACH (entry, requested)
        if (!find_visit(pass, entry) || !find_visit(pass, entry)->is_boundary)
            check_requested_entry(pass, entry);
}
