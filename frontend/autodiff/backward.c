// Reverse-mode differentiation along the tape.
#include "frontend/autodiff/pass.h"

#include "frontend/autodiff/derivatives.h"
#include "frontend/autodiff/finite.h"
#include "frontend/autodiff/loop.h"
#include "frontend/trace/promote.h"

#include <stdlib.h>

EntryState *find_visit(const BackwardPass *pass, const TapeEntry *entry) {
    return entry ? MAP_GET(&pass->by_order, entry->order) : NULL;
}

static int count_results(const TapeEntry *entry) {
    return entry->kind == TAPE_CALL ? entry->result_count : entry->kind == TAPE_LOOP ? entry->body->results.count : 1;
}

EntryState *add_visit(BackwardPass *pass, TapeEntry *entry) {
    EntryState *visit = find_visit(pass, entry);
    if (!entry || visit)
        return visit;
    visit = NEW(pass->compiler, EntryState);
    visit->entry = entry;
    visit->is_boundary = pass->body && entry->loop != pass->body;
    visit->gradients = NEW_ARRAY(pass->compiler, Traced, count_results(entry));
    APPEND(pass->compiler, pass->visits, visit);
    MAP_PUT(pass->compiler, &pass->by_order, entry->order, visit);
    return visit;
}

static int earlier_first(const void *a, const void *b) {
    return (*(EntryState *const *)a)->entry->order - (*(EntryState *const *)b)->entry->order;
}

void add_ancestors(BackwardPass *pass) {
    for (int i = 0; i < pass->visits.count; i++) {
        const EntryState *visit = pass->visits.items[i];
        bool is_expanded = !visit->is_boundary && visit->entry->order >= pass->first_order;
        for (int operand = 0; is_expanded && operand < visit->entry->operand_count; operand++)
            add_visit(pass, visit->entry->operands[operand].grad_fn);
    }
    if (pass->visits.items)
        qsort((void *)pass->visits.items, pass->visits.count, sizeof(EntryState *), earlier_first);
}

TapeEntryList find_tape_ancestors(Tape *tape, TapeEntryList roots, int first_order) {
    BackwardPass pass = {.tape = tape, .compiler = tape->graph->compiler, .first_order = first_order};
    FOR_EACH (root, roots)
        add_visit(&pass, root);
    add_ancestors(&pass);
    TapeEntryList ancestors = {0};
    FOR_EACH (visit, pass.visits)
        APPEND(pass.compiler, ancestors, visit->entry);
    return ancestors;
}

EntryState *find_useful_operand(const BackwardPass *pass, const TapeEntry *entry, int operand) {
    EntryState *visit = find_visit(pass, entry->operands[operand].grad_fn);
    return visit && (visit->is_requested || visit->leads_to_requested) ? visit : NULL;
}

void mark_useful_visits(BackwardPass *pass) {
    FOR_EACH (visit, pass->visits)
        for (int operand = 0; !visit->is_boundary && operand < visit->entry->operand_count; operand++)
            visit->leads_to_requested |= find_useful_operand(pass, visit->entry, operand) != NULL;
}

static void mark_requested(BackwardPass *pass, TapeEntryList requested) {
    FOR_EACH (entry, requested) {
        EntryState *visit = find_visit(pass, entry);
        if (visit)
            visit->is_requested = true;
    }
    FOR_EACH (visit, pass->visits)
        visit->is_requested |= !requested.count && visit->entry->grad_owner;
    mark_useful_visits(pass);
    FOR_EACH (visit, pass->visits)
        visit->is_requested |= visit->leads_to_requested && visit->entry->grad_owner;
}

static bool is_zero(Traced gradient) {
    return !gradient.grad_fn && gradient.node->kind == NODE_SPLAT && gradient.node->splat.f == 0;
}

static Traced sum(Tape *tape, Traced a, Traced b) {
    DType dtype = a.node->dtype;
    a = traced_cast(tape, a, dtype_widened(dtype));
    b = traced_cast(tape, b, dtype_widened(dtype));
    return traced_cast(tape, traced_add_gradients(tape, a, b), dtype);
}

static void deliver(BackwardPass *pass, EntryState *visit, int position, Traced gradient, int storage_id,
                    Node *presence) {
    Traced *total = &visit->gradients[position];
    visit->storage_id = total->node ? pass->storage_count++ : storage_id;
    if (!total->node || is_zero(*total))
        *total = gradient;
    else if (!is_zero(gradient))
        *total = sum(pass->tape, *total, gradient);
    visit->presence = visit->is_reached ? presence_or(visit->presence, presence) : presence;
    visit->is_reached = true;
}

void deliver_gradient(BackwardPass *pass, EntryState *visit, Traced gradient, Node *presence) {
    deliver(pass, visit, 0, gradient, pass->storage_count++, presence);
}

// Whether PyTorch's rule for the step returns the incoming gradient itself, or a view of it.
static bool forwards_gradient(const TapeEntry *entry, int operand) {
    if (entry->kind == TAPE_VIEW)
        return !entry->view->repeat_axis_count && !entry->view->backward.conditions.count;
    return entry->kind == TAPE_POINTWISE && (entry->op == OP_ADD || (entry->op == OP_SUB && operand == 0) ||
                                             (entry->op == OP_CAST && entry->result == entry->operands[0].node));
}

// Only a gradient that leaves an operation is checked: inside one, the library may mask a non-finite value.
static void check_gradient_finite(const Tape *tape, const TapeEntry *entry, const TapeEntry *operand, Node *gradient) {
    const char *name = entry->checked_operation;
    if (!name || name == operand->checked_operation || tape->is_transposing)
        return;
    Compiler *c = tape->graph->compiler;
    add_finite_check(build_has_no_nan(gradient), format(c, "the backward pass of %s() produced a NaN", name));
    add_finite_check(build_is_finite(gradient), format(c, "the backward pass of %s() produced an infinity", name));
}

static void pass_back(BackwardPass *pass, const EntryState *visit) {
    TapeEntry *entry = visit->entry;
    if (entry->kind == TAPE_RESULT) {
        deliver(pass, find_visit(pass, entry->operands[0].grad_fn), entry->position, visit->gradients[0],
                visit->storage_id, visit->presence);
        return;
    }
    if (entry->kind == TAPE_LOOP) {
        backpropagate_loop(pass, visit);
        return;
    }
    Traced *from_rule = NULL;
    if (entry->kind == TAPE_CALL) {
        from_rule = NEW_ARRAY(pass->compiler, Traced, entry->operand_count);
        entry->rule(entry->context, entry, visit->gradients, from_rule);
    }
    for (int operand = 0; operand < entry->operand_count; operand++) {
        EntryState *target = find_useful_operand(pass, entry, operand);
        if (!target)
            continue;
        Traced gradient = from_rule ? from_rule[operand] : derivative(pass->tape, entry, operand, visit->gradients[0]);
        if (!gradient.node)
            continue;
        check_gradient_finite(pass->tape, entry, target->entry, gradient.node);
        deliver(pass, target, 0, gradient,
                forwards_gradient(entry, operand) ? visit->storage_id : pass->storage_count++, visit->presence);
        target->is_view = entry->kind == TAPE_VIEW;
    }
}

void propagate_gradients(BackwardPass *pass) {
    Compiler *c = pass->compiler;
    const Origin *caller = c->origin;
    for (int i = pass->visits.count - 1; i >= 0; i--) {
        const EntryState *visit = pass->visits.items[i];
        if (!visit->is_reached || !visit->leads_to_requested)
            continue;
        // A gradient's nodes belong to the line that they differentiate.
        Origin origin = {visit->entry->span, caller, NULL};
        c->origin = &origin;
        if (tape_is_stale(pass->tape, visit->entry))
            fail(c, "a tensor that this used was changed through .data before the backward pass; "
                    "call backward() first");
        pass_back(pass, visit);
        c->origin = caller;
    }
}

static GradientList run_backward_pass(BackwardPass *pass, GradientList seeds, TapeEntryList requested) {
    FOR_EACH (seed, seeds)
        add_visit(pass, seed.entry);
    add_ancestors(pass);
    mark_requested(pass, requested);
    check_loop_gradients(pass, requested);
    FOR_EACH (seed, seeds)
        deliver(pass, find_visit(pass, seed.entry), 0, seed.value, seed.storage_id, NULL);
    propagate_gradients(pass);

    GradientList arrived = {0};
    for (int i = pass->visits.count - 1; i >= 0; i--) {
        const EntryState *visit = pass->visits.items[i];
        if (visit->is_reached && visit->is_requested)
            APPEND(pass->compiler, arrived,
                   (Gradient){visit->entry, visit->gradients[0], visit->storage_id, visit->is_view, visit->presence});
    }
    return arrived;
}

GradientList backpropagate(Tape *tape, GradientList seeds, TapeEntryList requested) {
    BackwardPass pass = {.tape = tape, .compiler = tape->graph->compiler, .storage_count = seeds.count};
    return run_backward_pass(&pass, seeds, requested);
}

Traced *backpropagate_to_boundary(Tape *tape, GradientList seeds, TapeEntryList boundary) {
    BackwardPass pass = {.tape = tape, .compiler = tape->graph->compiler, .storage_count = seeds.count};
    FOR_EACH (entry, boundary)
        add_visit(&pass, entry)->is_boundary = true;
    run_backward_pass(&pass, seeds, boundary);
    Traced *gradients = NEW_ARRAY(pass.compiler, Traced, boundary.count);
    for (int i = 0; i < boundary.count; i++)
        gradients[i] = find_visit(&pass, boundary.items[i])->gradients[0];
    return gradients;
}
