// What the bodies of loops and the arms of branches have in common.
#include "frontend/control/control.h"

Body begin_body(Evaluator *e, Region *region) {
    return (Body){tape_begin_loop(&e->tape, region), begin_write_log(e), e->tape.is_recording, e->operation_hook,
                  e->views.count};
}

void finish_body(Evaluator *e, const Body *body) {
    round_for_user(e);
    check_outside_region(
        e, e->tape.is_recording != body->is_recording || !is_same(e->operation_hook, body->operation_hook),
        "leave the gradient mode or the autocast mode changed");
    FOR_EACH (write, body->log->writes) {
        const TensorImpl *tensor = write.slot.tensor;
        check_outside_region(e,
                             write.slot.kind == SLOT_STORAGE && tensor->source && tensor->alias_kind != ALIAS_VIEW &&
                                 tensor->value.grad_fn != write.old_tensor->value.grad_fn,
                             "record the gradient of a write to an earlier detach() of a tensor");
    }
}

void end_body(Evaluator *e, const Body *body) {
    e->graph->region = body->loop->region; // a failure may have left them suspended
    tape_leave_loop(&e->tape, body->loop);
    undo_write_log(e, body->log);
    e->tape.is_recording = body->is_recording;
    e->operation_hook = body->operation_hook;
    e->views.count = body->view_count;
    e->unrounded.count = 0;
}

bool would_have_effects(Evaluator *e, void (*run)(Evaluator *e, void *argument), void *argument) {
    round_for_user(e);
    Body body = begin_body(e, graph_begin_branch(e->graph, size_constant(e->graph->sizes, 1), (SizeList){0}));
    bool has_effects = catch_failure(e, run, argument).outcome != OUTCOME_OK || body.loop->region->has_effects;
    FOR_EACH (write, body.log->writes)
        has_effects |= has_changed(write);
    end_body(e, &body);
    graph_discard_region(body.loop->region);
    return has_effects;
}
