// Run-time `if`, and exits that happen only on some paths. The rest of a block after such an exit is an arm of a
// branch.
#include "frontend/control/control.h"

Exits *get_exits(Evaluator *e) {
    if (!e->frame->exits) {
        Exits exits = {{"an exit", bool_value(true), .generation = e->generation},
                       .result = {"the function's result", .generation = e->generation}};
        exits.is_looping = exits.is_running = exits.is_active;
        e->frame->exits = CLONE(e->compiler, exits);
    }
    return e->frame->exits;
}

void record_flow(Evaluator *e, Flow flow) {
    Exits *exits = get_exits(e);
    if (flow == FLOW_YIELD)
        refuse(e, "cannot yield inside a run-time loop or branch");
    if (flow == FLOW_DYNAMIC)
        return;
    set_entry(e, &exits->is_active, bool_value(flow == FLOW_NEXT));
    set_entry(e, &exits->is_looping, bool_value(flow == FLOW_NEXT || flow == FLOW_CONTINUE));
    set_entry(e, &exits->is_running, bool_value(flow != FLOW_RETURN));
    if (flow == FLOW_RETURN)
        set_entry(e, &exits->result, e->frame->result);
}

// The result has a value wherever the function has returned.
static Value get_result(Evaluator *e, bool has_returned) {
    Value result = get_exits(e)->result.value;
    bool is_optional = result.kind == VALUE_POISON && result.poison->value.kind;
    if (is_optional && (has_returned || result.poison->value.kind == VALUE_NONE))
        result = result.poison->value;
    return result.kind ? check_not_poison(e, result) : NONE;
}

// A later merge would take a result that this region failed to merge for none at all.
static void check_merged_result(Evaluator *e, Value result) {
    if (result.kind == VALUE_POISON && !result.poison->value.kind &&
        (!e->write_log || !is_older_than_log(e->write_log, result.poison->generation)))
        check_not_poison(e, result);
}

Flow get_recorded_flow(Evaluator *e) {
    const Exits *exits = get_exits(e);
    check_merged_result(e, exits->result.value);
    if (is_true(exits->is_active.value))
        return FLOW_NEXT;
    if (is_false(exits->is_running.value)) {
        e->frame->result = get_result(e, true);
        return FLOW_RETURN;
    }
    if (is_false(exits->is_active.value) && is_true(exits->is_looping.value))
        return FLOW_CONTINUE;
    return is_false(exits->is_looping.value) && is_true(exits->is_running.value) ? FLOW_BREAK : FLOW_DYNAMIC;
}

void execute_function_body(Evaluator *e, StmtList body) {
    Flow flow = execute_block(e, body);
    if (flow == FLOW_DYNAMIC)
        e->frame->result = get_result(e, false);
    else if (flow != FLOW_RETURN)
        e->frame->result = NONE;
}

typedef struct ConditionalBlock {
    Value condition;
    StmtList block;
} ConditionalBlock;

static void run_conditional_block(Evaluator *e, void *context, bool is_then) {
    const ConditionalBlock *conditional = context;
    if (is_then) {
        record_flow(e, execute_block(e, conditional->block));
        return;
    }
    Exits *exits = get_exits(e);
    Entry *const flags[] = {&exits->is_active, &exits->is_looping, &exits->is_running};
    for (int i = 0; i < COUNT_OF(flags); i++)
        if (is_same(flags[i]->value, conditional->condition) || is_false(to_condition(e, flags[i]->value)))
            set_entry(e, flags[i], bool_value(false));
}

Flow execute_block_if(Evaluator *e, Value condition, StmtList block) {
    if (block.count)
        run_branches(e, condition, run_conditional_block, &(ConditionalBlock){condition, block});
    return get_recorded_flow(e);
}

static void run_if_arm(Evaluator *e, void *context, bool is_then) {
    const Stmt *stmt = context;
    record_flow(e, execute_block(e, is_then ? stmt->compound.body : stmt->compound.otherwise));
}

static void evaluate_raised(Evaluator *e, void *raise) {
    describe_exception(e, evaluate_exception(e, raise));
}

// `if condition: raise ...` is an assertion, whose condition later statements can rely on.
Flow execute_runtime_if(Evaluator *e, const Stmt *stmt, Value condition) {
    const Stmt *first = stmt->compound.body.items[0];
    if (first->kind == STMT_RAISE && first->value && !e->try_depth && !e->frame->is_library &&
        !would_have_effects(e, evaluate_raised, (void *)first)) {
        require_condition(e, condition_not(e, condition), describe_exception(e, evaluate_exception(e, first)));
        return execute_block(e, stmt->compound.otherwise);
    }
    get_exits(e);
    run_branches(e, condition, run_if_arm, (void *)stmt);
    return get_recorded_flow(e);
}
