// Truth: what is known when compiling, conditions on sizes that are not, and `assert`.
#include "frontend/control/control.h"

static Value condition_of(Evaluator *e, SizeList sizes) {
    SizeList open = {0};
    FOR_EACH (size, sizes) {
        if (size_is_nonnegative(size))
            continue;
        if (size_less(size, size_constant(size->pool, 0)))
            return bool_value(false);
        APPEND(e->compiler, open, size);
    }
    return open.count ? (Value){VALUE_CONDITION, .condition = CLONE(e->compiler, open)} : bool_value(true);
}

Value condition_nonnegative(Evaluator *e, Size size) {
    return condition_of(e, (SizeList){&size, 1, 1});
}

Size condition_margin(SizeList condition) {
    Size least = condition.items[0];
    FOR_EACH (size, condition)
        least = size_min(least, size);
    return least;
}

static Value combine_nodes(Evaluator *e, Op op, Value a, Value b) {
    return number_from_node(graph_binary(op, number_node(e, a, DTYPE_BOOL), number_node(e, b, DTYPE_BOOL)));
}

Value condition_and(Evaluator *e, Value a, Value b) {
    if (a.kind == VALUE_BOOL || b.kind == VALUE_BOOL)
        return is_true(a) || is_false(b) ? b : a;
    if (a.kind == VALUE_RUNTIME || b.kind == VALUE_RUNTIME)
        return combine_nodes(e, OP_AND, a, b);
    SizeList both = {0};
    FOR_EACH (size, *a.condition)
        APPEND(e->compiler, both, size);
    FOR_EACH (size, *b.condition)
        APPEND(e->compiler, both, size);
    count_steps(e, both.count);
    return (Value){VALUE_CONDITION, .condition = CLONE(e->compiler, both)};
}

Value condition_or(Evaluator *e, Value a, Value b) {
    if (a.kind == VALUE_BOOL || b.kind == VALUE_BOOL)
        return is_false(a) || is_true(b) ? b : a;
    if (a.kind == VALUE_RUNTIME || b.kind == VALUE_RUNTIME)
        return combine_nodes(e, OP_OR, a, b);
    return condition_nonnegative(e, size_max(condition_margin(*a.condition), condition_margin(*b.condition)));
}

Value condition_not(Evaluator *e, Value a) {
    if (a.kind == VALUE_BOOL)
        return bool_value(!a.integer);
    if (a.kind == VALUE_RUNTIME)
        return number_from_node(graph_unary(OP_NOT, number_node(e, a, DTYPE_BOOL)));
    return condition_nonnegative(e, size_plus(size_times(condition_margin(*a.condition), -1), -1));
}

static Value tensor_condition(Evaluator *e, Value tensor) {
    if (dtype_is_complex(tensor.tensor->dtype))
        tensor = apply_binary(e, OPERATOR_NE, tensor, int_value(0));
    if (!size_is(shape_count_elements(e->graph->sizes, tensor_shape(expect_tensor(e, tensor))), 1))
        refuse(e, "%s is neither true nor false; use .any() or .all(), or torch.where to choose by element",
               describe(e, tensor));
    return to_condition(e, tensor_number(e, tensor.tensor));
}

static Value instance_condition(Evaluator *e, Value instance) {
    Value method = special_method(e, instance, "__bool__");
    if (!method.kind)
        method = special_method(e, instance, "__len__");
    Value truth = method.kind ? CALL(e, method, instance) : bool_value(true);
    if (!is_number(truth))
        refuse(e, "the truth of %s must be a bool, not %s", describe(e, instance), describe(e, truth));
    return to_condition(e, truth);
}

Value to_condition(Evaluator *e, Value value) {
    switch (value.kind) {
    case VALUE_NONE: return bool_value(false);
    case VALUE_BOOL: return value;
    case VALUE_INT:
    case VALUE_FLOAT:
    case VALUE_SIZE: return number_binary(e, OPERATOR_NE, value, int_value(0));
    case VALUE_CONDITION: return condition_of(e, *value.condition); // more may be known by now
    case VALUE_RUNTIME: return number_from_node(number_node(e, value, DTYPE_BOOL));
    case VALUE_STRING: return bool_value(*value.string->text);
    case VALUE_TENSOR: return tensor_condition(e, value);
    case VALUE_INSTANCE: return instance_condition(e, value);
    default: return bool_value(length_of(e, value) != 0);
    }
}

void refuse_run_time(Evaluator *e, Value value, const char *what) {
    SizeList symbols = {0};
    if (value.kind == VALUE_SIZE || value.kind == VALUE_CONDITION)
        size_collect_symbols(value.kind == VALUE_SIZE ? value.size : condition_margin(*value.condition), &symbols);
    if (!symbols.count)
        refuse(e, "%s depends on values that are known only at run time; choose with torch.where", what);
    const Symbol *symbol = &size_as_atom(symbols.items[0])->symbol;
    FOR_EACH (dim, e->graph->dims)
        if (dim == symbols.items[0])
            refuse(e,
                   "%s depends on the run-time size %s; fix that with -D %s=VALUE, or use torch.where or whole tensors",
                   what, symbol->name, symbol->name);
    refuse(e, "%s depends on %s, which is known only at run time; use torch.where, or a constant that -D can set", what,
           symbol->is_computed ? "a computed size" : format(e->compiler, "'%s'", symbol->name));
}

bool evaluate_static_condition(Evaluator *e, Value value) {
    Value condition = to_condition(e, value);
    if (condition.kind != VALUE_BOOL)
        refuse_run_time(e, condition, "this condition");
    return condition.integer;
}

static const String *assertion_text(Evaluator *e, const Stmt *stmt) {
    const AstExpr *message = stmt->assertion.message;
    Value text = message ? evaluate(e, message) : NONE;
    if (text.kind == VALUE_NONE) {
        Span span = stmt->assertion.condition->span;
        span.end = MIN(span.end, span_first_line(span).end);
        text = string_value(e->compiler, format(e->compiler, "assertion failed: %s", span_text(e->compiler, span)));
    }
    set_current_span(e, stmt->span);
    return to_string(e, text);
}

void require_condition(Evaluator *e, Value condition, const String *text) {
    if (is_false(condition))
        fail(e->compiler, "%s", text->text);
    if (condition.kind == VALUE_RUNTIME)
        graph_check(condition.node, to_message(e, text));
    if (condition.kind != VALUE_CONDITION)
        return;
    Message message = to_message(e, text);
    FOR_EACH (size, *condition.condition)
        graph_require(e->graph, expect_size(e, size_value(size), ""), message);
}

static void evaluate_message(Evaluator *e, void *stmt) {
    assertion_text(e, stmt);
}

static void raise_unless_true(Evaluator *e, void *stmt, bool holds) {
    if (holds)
        return;
    const String *text = assertion_text(e, stmt);
    if (!e->frame->is_library)
        set_exception(e, "AssertionError");
    note_raised(e, text);
    fail(e->compiler, "%s", text->text);
}

void execute_assert(Evaluator *e, const Stmt *stmt) {
    Value subject = evaluate(e, stmt->assertion.condition);
    set_current_span(e, stmt->assertion.condition->span);
    if (stmt->assertion.condition->kind == EXPR_TUPLE)
        refuse(e, "a tuple is always true; write 'assert condition, message' without brackets");
    if (subject.kind == VALUE_TENSOR && e->frame->is_library) {
        Node *holds = graph_cast(tensor_read(e, subject.tensor).node, DTYPE_BOOL);
        if (holds->kind != NODE_SPLAT || !holds->splat.i)
            graph_check(holds, to_message(e, assertion_text(e, stmt)));
        return;
    }
    Value condition = to_condition(e, subject);
    if (is_true(condition))
        return;
    if (is_false(condition) || (stmt->assertion.message && !e->frame->is_library && !e->try_depth &&
                                would_have_effects(e, evaluate_message, (void *)stmt)))
        run_branches(e, condition, raise_unless_true, (void *)stmt);
    else
        require_condition(e, condition, assertion_text(e, stmt));
}
