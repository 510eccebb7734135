// Blocks and compound statements. Those that depend on run-time values go on in frontend/control/.
//
// A `yield` unwinds to the generator's call, and each statement on the way pushes a Suspension. To resume, the function
// runs from its start again, and each of those statements pops its own and continues from there.
#include "frontend/eval/evaluator.h"

#include "frontend/control/control.h"

typedef struct Suspension {
    int index;      // of a block's statement
    StmtList block; // the one that a compound statement is running
    Cursor cursor;  // of a loop, or the manager of a `with`
} Suspension;

static bool resume(Evaluator *e, Suspension *state) {
    if (!e->frame->suspensions.count)
        return false;
    *state = e->frame->suspensions.items[--e->frame->suspensions.count];
    return true;
}

static Flow suspend_if_yielding(Evaluator *e, Flow flow, Suspension state) {
    if (flow == FLOW_YIELD)
        APPEND(e->compiler, e->frame->suspensions, state);
    return flow;
}

Flow execute_block(Evaluator *e, StmtList block) {
    Suspension state = {0};
    for (resume(e, &state); state.index < block.count; state.index++) {
        set_current_span(e, block.items[state.index]->span);
        enter_recursion(e);
        Flow flow = execute_statement(e, block.items[state.index]);
        leave_recursion(e);
        if (flow == FLOW_DYNAMIC) {
            StmtList rest = {block.items + state.index + 1, block.count - state.index - 1, 0};
            return execute_block_if(e, get_exits(e)->is_active.value, rest);
        }
        if (flow != FLOW_NEXT)
            return suspend_if_yielding(e, flow, state);
    }
    return FLOW_NEXT;
}

static Flow run_suspension(Evaluator *e, Suspension state) {
    return suspend_if_yielding(e, execute_block(e, state.block), state);
}

static Value evaluate_subject(Evaluator *e, const Stmt *stmt) {
    Value subject = evaluate(e, stmt->compound.subject);
    set_current_span(e, stmt->compound.subject->span);
    return subject;
}

static Flow execute_yield(Evaluator *e, const AstExpr *operand) {
    Suspension state = {0};
    bool is_delegating = operand->kind == EXPR_STARRED, is_resuming = resume(e, &state);
    if (is_delegating && !is_resuming)
        state.cursor = begin_iteration(e, evaluate(e, operand->operand));
    Value item = is_delegating ? next_item(e, &state.cursor) : is_resuming ? ABSENT : evaluate(e, operand);
    e->frame->result = item;
    return suspend_if_yielding(e, item.kind ? FLOW_YIELD : FLOW_NEXT, state);
}

static Flow execute_if(Evaluator *e, const Stmt *stmt) {
    Suspension state = {0};
    if (resume(e, &state))
        return run_suspension(e, state);
    Value condition = evaluate_as_condition(e, stmt->compound.subject);
    if (condition.kind != VALUE_BOOL)
        return execute_runtime_if(e, stmt, condition);
    state.block = condition.integer ? stmt->compound.body : stmt->compound.otherwise;
    return run_suspension(e, state);
}

typedef enum { LOOP_CONTINUES, LOOP_IS_EXHAUSTED, LOOP_IS_FINISHED } LoopProgress;

// Runs the iterations that are not plainly unrolled, until one is. Sets `*flow` if that finishes the statement.
static LoopProgress begin_next_iteration(Evaluator *e, LoopStatement *loop, Flow *flow) {
    if (loop->stmt->kind == STMT_WHILE) {
        Value condition = evaluate_while_condition(e, loop);
        if (condition.kind == VALUE_BOOL && is_true(loop->is_looping))
            return condition.integer ? LOOP_CONTINUES : LOOP_IS_EXHAUSTED;
        *flow = finish_while(e, loop, condition);
        return LOOP_IS_FINISHED;
    }
    while (!try_finish_for(e, loop, flow)) {
        int64_t user_frame_count = e->user_frame_count;
        Value item = is_false(loop->is_looping) ? ABSENT : next_item(e, &loop->cursor);
        if (is_true(loop->is_looping)) {
            if (item.kind)
                assign(e, loop->stmt->compound.target, item);
            return item.kind ? LOOP_CONTINUES : LOOP_IS_EXHAUSTED;
        }
        set_current_span(e, loop->stmt->span);
        if (e->user_frame_count != user_frame_count)
            refuse(e, "a run-time 'break' or 'return' can't stop a generator; loop over a list() of its items");
        if (!item.kind) {
            abandon_iteration(&loop->cursor);
            *flow = finish_loop(e, loop);
            break;
        }
        execute_conditional_iteration(e, loop, item);
    }
    return LOOP_IS_FINISHED;
}

static Flow execute_loop(Evaluator *e, const Stmt *stmt) {
    Suspension state = {.block = stmt->compound.body};
    bool is_resuming = resume(e, &state);
    if (!is_resuming && stmt->kind == STMT_FOR)
        state.cursor = begin_iteration(e, evaluate_subject(e, stmt));
    LoopStatement loop = {stmt, state.cursor, bool_value(true), .first_node_id = -1,
                          .is_unrolled = e->frame->function && e->frame->function->definition->is_generator};
    for (; state.block.items == stmt->compound.body.items; is_resuming = false) {
        Flow flow = FLOW_NEXT;
        int node_count = e->graph->nodes.count;
        LoopProgress progress = is_resuming ? LOOP_CONTINUES : begin_next_iteration(e, &loop, &flow);
        if (progress == LOOP_IS_FINISHED)
            return flow;
        if (progress == LOOP_IS_EXHAUSTED) {
            state.block = stmt->compound.otherwise;
            break;
        }
        state.cursor = loop.cursor;
        flow = run_suspension(e, state);
        loop.first_node_id = node_count;
        if (flow == FLOW_DYNAMIC)
            loop.is_looping = get_exits(e)->is_looping.value;
        else if (flow != FLOW_NEXT && flow != FLOW_CONTINUE)
            return flow == FLOW_BREAK ? FLOW_NEXT : flow;
    }
    return run_suspension(e, state);
}

// ---- Statements that see exceptions

typedef struct GuardedBlock {
    Suspension state;
    bool has_handlers;
    Flow flow;
} GuardedBlock;

static void run_guarded_block(Evaluator *e, void *argument) {
    GuardedBlock *guarded = argument;
    e->try_depth += guarded->has_handlers;
    guarded->flow = run_suspension(e, guarded->state);
}

// Returns the exception that the block raised, if any. Any other error goes on.
static Failure try_block(Evaluator *e, GuardedBlock *guarded) {
    Failure failure = catch_failure(e, run_guarded_block, guarded);
    if (failure.outcome != OUTCOME_OK && !failure.exception.kind)
        resume_failure(e, failure);
    return failure;
}

static Flow suspend_with_cleanup(Evaluator *e) {
    e->pending_cleanup_count++;
    return FLOW_YIELD;
}

static bool resume_with_cleanup(Evaluator *e, Suspension *state) {
    bool is_resuming = resume(e, state);
    e->pending_cleanup_count -= is_resuming;
    return is_resuming;
}

static Flow execute_with(Evaluator *e, const Stmt *stmt) {
    GuardedBlock guarded = {.state.block = stmt->compound.body};
    Value *manager = &guarded.state.cursor.source;
    if (!resume_with_cleanup(e, &guarded.state)) {
        *manager = evaluate_subject(e, stmt);
        Value enter = special_method(e, *manager, "__enter__");
        if (!enter.kind || !special_method(e, *manager, "__exit__").kind)
            refuse(e, "'with' takes something like torch.no_grad(), not %s", describe(e, *manager));
        Value entered = CALL(e, enter, *manager);
        if (stmt->compound.target)
            assign(e, stmt->compound.target, entered);
    }
    Failure failure = try_block(e, &guarded);
    if (guarded.flow == FLOW_YIELD)
        return suspend_with_cleanup(e);
    Value exception = failure.exception.kind ? failure.exception : NONE;
    Value class = failure.exception.kind ? (Value){VALUE_CLASS, .object = class_of(e, exception)} : NONE;
    Value suppresses = CALL(e, special_method(e, *manager, "__exit__"), *manager, class, exception, NONE);
    if (failure.exception.kind && !evaluate_static_condition(e, suppresses))
        resume_failure(e, failure);
    return guarded.flow;
}

static Flow execute_try(Evaluator *e, const Stmt *stmt) {
    GuardedBlock guarded = {.state.block = stmt->compound.body, .has_handlers = true};
    if (resume(e, &guarded.state) && guarded.state.block.items != stmt->compound.body.items)
        return run_suspension(e, guarded.state);
    Failure failure = try_block(e, &guarded);
    StmtList rest = stmt->compound.otherwise;
    for (; rest.count && rest.items[0]->kind == STMT_EXCEPT; rest.items++, rest.count--) {
        const Stmt *handler = rest.items[0];
        if (!failure.exception.kind ||
            (handler->compound.subject && !is_instance(e, failure.exception, evaluate_subject(e, handler))))
            continue;
        if (handler->compound.target)
            assign(e, handler->compound.target, failure.exception);
        Value outer_exception = e->handled_exception;
        e->handled_exception = failure.exception;
        Flow flow = run_suspension(e, (Suspension){.block = handler->compound.body});
        e->handled_exception = outer_exception;
        return flow;
    }
    if (failure.exception.kind)
        resume_failure(e, failure);
    if (guarded.flow == FLOW_DYNAMIC)
        return execute_block_if(e, get_exits(e)->is_active.value, rest);
    return guarded.flow == FLOW_NEXT ? run_suspension(e, (Suspension){.block = rest}) : guarded.flow;
}

static Flow execute_finally(Evaluator *e, const Stmt *stmt) {
    GuardedBlock guarded = {.state.block = stmt->compound.body};
    resume_with_cleanup(e, &guarded.state);
    Failure failure = try_block(e, &guarded);
    if (guarded.flow == FLOW_YIELD)
        return suspend_with_cleanup(e);
    Value outer_exception = e->handled_exception;
    e->handled_exception = failure.exception.kind ? failure.exception : outer_exception;
    Exits *exits = e->frame->exits; // the block's own statements must not change them
    e->frame->exits = NULL;
    Flow flow = execute_block(e, stmt->compound.otherwise);
    e->frame->exits = exits;
    e->handled_exception = outer_exception;
    if (flow == FLOW_YIELD || flow == FLOW_DYNAMIC)
        refuse(e, "the language has no %s in a 'finally' block", flow == FLOW_YIELD ? "'yield'" : "run-time exit");
    if (flow == FLOW_NEXT && failure.exception.kind)
        resume_failure(e, failure);
    return flow == FLOW_NEXT ? guarded.flow : flow;
}

Flow execute_compound(Evaluator *e, const Stmt *stmt) {
    switch (stmt->kind) {
    case STMT_EXPRESSION: return execute_yield(e, stmt->value->operand);
    case STMT_IF: return execute_if(e, stmt);
    case STMT_WITH: return execute_with(e, stmt);
    case STMT_TRY: return execute_try(e, stmt);
    case STMT_FINALLY: return execute_finally(e, stmt);
    default: return execute_loop(e, stmt);
    }
}
