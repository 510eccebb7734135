// The iterations of a `for` or a `while` that aren't unrolled.
#include "frontend/control/control.h"

enum {
    MAX_PEELED_ITERATIONS = 2,
    // A loop of fixed length is unrolled up to either of these; empirical
    MAX_UNROLLED_ITERATIONS = 32,
    MAX_UNROLLED_NODES = 4096,
};

typedef struct RemainingIterations {
    LoopStatement *loop;
    int peeled_count;
} RemainingIterations;

static Value execute_iteration(Evaluator *e, const LoopStatement *loop, Value item) {
    if (item.kind)
        assign(e, loop->stmt->compound.target, item);
    record_flow(e, execute_block(e, loop->stmt->compound.body));
    set_entry(e, &get_exits(e)->is_active, bool_value(true));
    return get_exits(e)->is_looping.value;
}

typedef struct ConditionalIteration {
    const LoopStatement *loop;
    Value item;
} ConditionalIteration;

static void run_conditional_iteration(Evaluator *e, void *context, bool is_then) {
    const ConditionalIteration *iteration = context;
    if (is_then)
        execute_iteration(e, iteration->loop, iteration->item);
}

void execute_conditional_iteration(Evaluator *e, LoopStatement *loop, Value item) {
    run_branches(e, loop->is_looping, run_conditional_iteration, &(ConditionalIteration){loop, item});
    loop->is_looping = get_exits(e)->is_looping.value;
}

Flow finish_loop(Evaluator *e, const LoopStatement *loop) {
    Exits *exits = get_exits(e);
    Value is_complete = exits->is_looping.value;
    set_entry(e, &exits->is_active, exits->is_running.value);
    set_entry(e, &exits->is_looping, exits->is_running.value);
    return execute_block_if(e, is_complete, loop->stmt->compound.otherwise);
}

static void prepare_exits(Evaluator *e, const LoopStatement *loop) {
    if (is_true(loop->is_looping))
        record_flow(e, FLOW_NEXT);
    set_entry(e, &get_exits(e)->is_active, bool_value(true));
    set_current_span(e, loop->stmt->span);
}

// Whether evaluating the loop in another way would be no use.
static bool is_final_failure(const Evaluator *e, Failure failure) {
    return failure.outcome == OUTCOME_BUG || e->graph->is_prefix || e->late_import;
}

// ---- for

static Value peek_iteration_item(Evaluator *e, const RemainingIterations *remaining, Size index) {
    set_current_span(e, remaining->loop->stmt->compound.subject->span);
    return peek_item(e, &remaining->loop->cursor, size_plus(index, remaining->peeled_count));
}

static Value run_for_body(Evaluator *e, void *context, Size index) {
    const RemainingIterations *remaining = context;
    return execute_iteration(e, remaining->loop, peek_iteration_item(e, remaining, index));
}

static void require_iteration(Evaluator *e, Value has_iteration) {
    const char *text = "this loop must run at least once, since its first iteration sets up a variable";
    require_condition(e, has_iteration, string_value(e->compiler, text).string);
}

// Returns whether the loop has been traced, or false if the caller must peel an iteration. If that can't help, it
// reports the failure of the first attempt, unless a later one failed for a reason other than peeling.
static bool try_loop_after_peeling(Evaluator *e, RuntimeLoop runtime, bool can_peel, Failure *first_failure) {
    Failure failure = try_run_loop(e, &runtime);
    if (failure.outcome == OUTCOME_OK)
        return true;
    if (!first_failure->outcome || !runtime.needs_peeling)
        *first_failure = failure;
    if (!runtime.needs_peeling || is_final_failure(e, failure) || !can_peel)
        resume_failure(e, *first_failure);
    return false;
}

static void run_for(Evaluator *e, LoopStatement *loop, Size count) {
    Failure first_failure = {0};
    for (RemainingIterations remaining = {loop, 0};; remaining.peeled_count++) {
        prepare_exits(e, loop);
        if (size_is_at_most(count, size_constant(e->graph->sizes, remaining.peeled_count)))
            return;
        RuntimeLoop runtime = {size_plus(count, -remaining.peeled_count), loop->is_looping, run_for_body, &remaining,
                               false};
        bool can_peel = remaining.peeled_count < MAX_PEELED_ITERATIONS && is_true(loop->is_looping);
        if (try_loop_after_peeling(e, runtime, can_peel, &first_failure))
            return;
        require_iteration(e, condition_nonnegative(e, size_plus(runtime.trip_count, -1)));
        loop->is_looping = run_for_body(e, &remaining, size_constant(e->graph->sizes, 0));
    }
}

// Unrolling pays where iterations fuse into one kernel, which a reduction in each prevents.
static bool should_roll(const Evaluator *e, const LoopStatement *loop, int64_t count) {
    if (loop->cursor.source.kind == VALUE_TUPLE && loop->cursor.source.sequence->is_rolled)
        return count > 1 && !loop->is_unrolled;
    if (!e->is_exported || e->unrolls_fixed_loops || loop->is_unrolled || loop->first_node_id < 0 || count < 2)
        return false;
    if (!is_true(loop->is_looping) || count <= MAX_UNROLLED_ITERATIONS)
        return !is_true(loop->is_looping);
    NodeList nodes = e->graph->nodes;
    for (int id = loop->first_node_id; id < nodes.count; id++)
        if (nodes.items[id]->kind == NODE_REDUCE)
            return true;
    return (double)count * (nodes.count - loop->first_node_id) > MAX_UNROLLED_NODES;
}

// If the function then fails, it is evaluated again with `unrolls_fixed_loops`.
static bool try_roll(Evaluator *e, LoopStatement *loop, Size count) {
    prepare_exits(e, loop);
    e->has_rolled_loops = true;
    RuntimeLoop runtime = {count, loop->is_looping, run_for_body, &(RemainingIterations){loop, 0}, false};
    Failure failure = try_run_loop(e, &runtime);
    if (is_final_failure(e, failure))
        resume_failure(e, failure);
    loop->is_unrolled = failure.outcome != OUTCOME_OK;
    return !loop->is_unrolled;
}

bool try_finish_for(Evaluator *e, LoopStatement *loop, Flow *flow) {
    Size count = count_remaining_items(e, &loop->cursor);
    if (!count)
        return false;
    if (!size_is_constant(count))
        run_for(e, loop, count);
    else if (!should_roll(e, loop, count->constant) || !is_enabled(e->compiler, "roll-loops") ||
             !try_roll(e, loop, count))
        return false;
    abandon_iteration(&loop->cursor);
    *flow = finish_loop(e, loop);
    return true;
}

// ---- while

Value evaluate_while_condition(Evaluator *e, const LoopStatement *loop) {
    return evaluate_guarded_condition(e, loop->is_looping, loop->stmt->compound.subject);
}

static Value run_while_body(Evaluator *e, void *context, Size index) {
    LoopStatement loop = *(const LoopStatement *)context;
    (void)index;
    loop.is_looping = execute_iteration(e, &loop, ABSENT);
    return evaluate_while_condition(e, &loop);
}

Flow finish_while(Evaluator *e, LoopStatement *loop, Value condition) {
    Failure first_failure = {0};
    for (int peeled_count = 0; !is_false(condition); peeled_count++) {
        prepare_exits(e, loop);
        RuntimeLoop runtime = {NULL, condition, run_while_body, loop, false};
        if (try_loop_after_peeling(e, runtime, peeled_count < MAX_PEELED_ITERATIONS, &first_failure))
            break;
        require_iteration(e, condition);
        loop->is_looping = execute_iteration(e, loop, ABSENT);
        condition = evaluate_while_condition(e, loop);
    }
    return finish_loop(e, loop);
}
