// A comprehension over a run-time number of items runs as the `for` and `if` statements that it abbreviates.
#include "frontend/control/control.h"

// No program can spell these.
static const char items_name[] = "the comprehension's items", append_name[] = "the comprehension's append";

static AstExpr *create_name(Compiler *c, Span span, const char *name) {
    return CLONE(c, ((AstExpr){EXPR_NAME, span, .text = name}));
}

static StmtList create_block(Compiler *c, Stmt stmt) {
    StmtList block = {0};
    APPEND(c, block, CLONE(c, stmt));
    return block;
}

static StmtList expand_comprehension(Compiler *c, const AstExpr *expr) {
    AstExpr call = {EXPR_CALL, expr->span, .call.callee = create_name(c, expr->span, append_name)};
    APPEND(c, call.call.arguments, expr->comprehension.element);
    StmtList block = create_block(c, (Stmt){STMT_EXPRESSION, expr->span, .value = CLONE(c, call)});
    for (int i = expr->comprehension.clauses.count - 1; i >= 0; i--) {
        Clause clause = expr->comprehension.clauses.items[i];
        AstExpr *subject = i ? clause.subject : create_name(c, clause.subject->span, items_name);
        block = create_block(c, (Stmt){clause.target ? STMT_FOR : STMT_IF, expr->span,
                                       .compound = {clause.target, subject, .body = block}});
    }
    return block;
}

Value try_collect_at_run_time(Evaluator *e, const Comprehension *state) {
    Size count = count_remaining_items(e, &state->cursors[0]);
    if (!count || size_is_constant(count) || state->expr->comprehension.makes == EXPR_DICT)
        return ABSENT;
    Value list = sequence_value(e, VALUE_LIST, (ValueList){0});
    scope_set(e, state->scope, items_name, state->cursors[0].source);
    scope_set(e, state->scope, append_name, get_attribute(e, list, "append"));
    Frame frame = {.scope = state->scope,
                   .origin = e->frame->origin,
                   .is_library = e->frame->is_library,
                   .operation = e->frame->operation};
    enter_frame(e, &frame);
    execute_block(e, expand_comprehension(e->compiler, state->expr));
    leave_frame(e);
    return check_not_poison(e, list);
}
