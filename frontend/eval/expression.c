// Evaluating expressions.
#include "frontend/trace/tensor.h"

#include "frontend/control/control.h"

enum { FEW_ARGUMENTS = 6 };

static void append_item(Evaluator *e, ValueList *items, const AstExpr *item) {
    if (item->kind != EXPR_STARRED) {
        APPEND(e->compiler, *items, evaluate(e, item));
        return;
    }
    Value iterable = evaluate(e, item->operand);
    set_current_span(e, item->span);
    ValueList more = iterate(e, iterable);
    FOR_EACH (value, more)
        APPEND(e->compiler, *items, value);
}

static Value evaluate_sequence(Evaluator *e, ValueKind kind, AstExprList items) {
    ValueList values = {.items = NEW_ARRAY(e->compiler, Value, items.count), .capacity = items.count};
    FOR_EACH (item, items)
        append_item(e, &values, item);
    return sequence_value(e, kind, values);
}

static Dict *evaluate_spread_dict(Evaluator *e, const AstExpr *expr) {
    Value value = evaluate(e, expr->operand);
    set_current_span(e, expr->span);
    if (value.kind == VALUE_INSTANCE && special_method(e, value, "keys").kind)
        value = CALL(e, from_prelude(e, "dict"), value);
    if (value.kind != VALUE_DICT)
        refuse(e, "** takes a dict, not %s", describe(e, value));
    count_steps(e, value.dict->keys.count);
    return value.dict;
}

static void add_to_dict(Evaluator *e, Value dict, const AstExpr *item) {
    if (item->kind == EXPR_PAIR) {
        Value key = evaluate(e, item->left), value = evaluate(e, item->right);
        set_current_span(e, item->left->span);
        set_item(e, dict, key, value);
        return;
    }
    const Dict *more = evaluate_spread_dict(e, item);
    FOR_EACH (key, more->keys)
        set_item(e, dict, key, dict_get(e, more, key));
}

static Value evaluate_dict(Evaluator *e, AstExprList items) {
    Value dict = new_dict(e);
    FOR_EACH (item, items)
        add_to_dict(e, dict, item);
    return dict;
}

static Value evaluate_comprehension(Evaluator *e, const AstExpr *expr) {
    AstExprKind makes = expr->comprehension.makes;
    if (makes == EXPR_TUPLE)
        return evaluate_generator(e, expr);
    Value result = makes == EXPR_DICT ? new_dict(e) : sequence_value(e, VALUE_LIST, (ValueList){0});
    Comprehension state = begin_comprehension(e, expr);
    Value elements = makes == EXPR_LIST ? try_collect_at_run_time(e, &state) : ABSENT;
    if (elements.kind)
        return elements;
    Scope *outer = e->frame->scope;
    e->frame->scope = state.scope;
    while (advance_comprehension(e, &state)) {
        if (makes == EXPR_DICT)
            add_to_dict(e, result, expr->comprehension.element);
        else
            append_item(e, &result.sequence->items, expr->comprehension.element);
    }
    scope_close(e, state.scope);
    e->frame->scope = outer;
    return makes == EXPR_SET ? CALL(e, from_prelude(e, "set"), result) : result;
}

static Value evaluate_walrus(Evaluator *e, const AstExpr *expr) {
    Value value = evaluate(e, expr->operand);
    Scope *scope = e->frame->scope;
    while (scope->kind == SCOPE_COMPREHENSION)
        scope = scope->parent;
    scope_set(e, scope, expr->name, value);
    return value;
}

// ---- Operands that are evaluated only on some paths

static bool is_boolean(Value value) {
    if (value.kind == VALUE_TENSOR)
        return value.tensor->dtype == DTYPE_BOOL;
    return is_number(value) && number_dtype(value) == DTYPE_BOOL;
}

typedef struct Alternatives {
    const AstExpr *exprs[2]; // by `is_then`. Where one is NULL, the result is `otherwise`
    Value otherwise;
    bool is_condition;
    Entry result;
} Alternatives;

static void evaluate_alternative(Evaluator *e, void *context, bool is_then) {
    Alternatives *alternatives = context;
    const AstExpr *expr = alternatives->exprs[is_then];
    Value value = alternatives->otherwise;
    if (expr)
        value = alternatives->is_condition ? evaluate_as_condition(e, expr) : evaluate(e, expr);
    bool is_logic = alternatives->otherwise.kind == VALUE_BOOL && is_boolean(value);
    set_entry(e, &alternatives->result, is_logic ? to_condition(e, value) : value);
}

static Value evaluate_alternatives(Evaluator *e, Value condition, Alternatives alternatives) {
    alternatives.result = (Entry){"this expression", .generation = e->generation};
    run_branches(e, condition, evaluate_alternative, &alternatives);
    return check_not_poison(e, alternatives.result.value);
}

Value evaluate_guarded_condition(Evaluator *e, Value guard, const AstExpr *expr) {
    return evaluate_alternatives(e, guard, (Alternatives){{NULL, expr}, bool_value(false), .is_condition = true});
}

// The library's operands have no effects, and may be conditions on the indices of `_tabulate`, so both are evaluated.
static Value finish_logic(Evaluator *e, const AstExpr *expr, Value first) {
    bool is_and = expr->kind == EXPR_AND;
    if (e->frame->is_library && first.kind != VALUE_BOOL)
        return (is_and ? condition_and : condition_or)(e, first, evaluate_as_condition(e, expr->right));
    Alternatives alternatives = {.otherwise = bool_value(!is_and), .is_condition = true};
    alternatives.exprs[is_and] = expr->right;
    return evaluate_alternatives(e, first, alternatives);
}

Value evaluate_as_condition(Evaluator *e, const AstExpr *expr) {
    if (expr->kind != EXPR_AND && expr->kind != EXPR_OR && (expr->kind != EXPR_UNARY || expr->op != OPERATOR_NOT)) {
        Value value = evaluate(e, expr);
        set_current_span(e, expr->span);
        return to_condition(e, value);
    }
    enter_recursion(e);
    Value first = evaluate_as_condition(e, expr->left);
    Value condition = expr->kind == EXPR_UNARY ? condition_not(e, first) : finish_logic(e, expr, first);
    leave_recursion(e);
    return condition;
}

static Value evaluate_logic(Evaluator *e, const AstExpr *expr) {
    bool is_and = expr->kind == EXPR_AND;
    Value left = evaluate(e, expr->left);
    set_current_span(e, expr->left->span);
    Value first = to_condition(e, left);
    if (first.kind == VALUE_BOOL)
        return is_true(first) == is_and ? evaluate(e, expr->right) : left;
    if (e->frame->is_library)
        return finish_logic(e, expr, first);
    Alternatives alternatives = {.otherwise = is_boolean(left) ? bool_value(!is_and) : left};
    alternatives.exprs[is_and] = expr->right;
    return evaluate_alternatives(e, first, alternatives);
}

// The next link of a chain of comparisons, which is evaluated only where the earlier ones hold.
typedef struct ChainLink {
    const AstExpr *expr;
    Value left;
    Entry right, result;
} ChainLink;

static void evaluate_link(Evaluator *e, void *context, bool is_then) {
    ChainLink *link = context;
    if (is_then)
        set_entry(e, &link->right, evaluate(e, link->expr->right));
    set_current_span(e, link->expr->span);
    set_entry(e, &link->result,
              is_then ? to_condition(e, apply_binary(e, link->expr->op, link->left, link->right.value))
                      : bool_value(false));
}

// Sets `*last` to the rightmost operand, which the next link of a chain compares again.
static Value evaluate_binary(Evaluator *e, const AstExpr *expr, Value *last) {
    if (expr->kind == EXPR_BINARY) {
        Value left = evaluate(e, expr->left);
        *last = evaluate(e, expr->right);
        set_current_span(e, expr->span);
        return apply_binary(e, expr->op, left, *last);
    }
    Value left = ABSENT;
    enter_recursion(e);
    Value first = to_condition(e, evaluate_binary(e, expr->left, &left));
    leave_recursion(e);
    if (is_false(first))
        return first;
    if (!is_true(first) && !e->frame->is_library) {
        ChainLink link = {expr,
                          left,
                          {"this operand", .generation = e->generation},
                          {"this comparison", .generation = e->generation}};
        run_branches(e, first, evaluate_link, &link);
        Value right = link.right.value; // it has a value wherever the next link needs it
        *last = right.kind == VALUE_POISON && right.poison->value.kind ? right.poison->value : right;
        return link.result.value;
    }
    *last = evaluate(e, expr->right);
    set_current_span(e, expr->span);
    Value second = apply_binary(e, expr->op, left, *last);
    return is_true(first) ? second : condition_and(e, first, to_condition(e, second));
}

static void append_argument(Evaluator *e, Actuals *arguments, const AstExpr *argument) {
    if (argument->kind == EXPR_KEYWORD) {
        APPEND(e->compiler, arguments->keywords, (Keyword){argument->name, evaluate(e, argument->operand)});
    } else if (argument->kind == EXPR_DOUBLE_STARRED) {
        const Dict *more = evaluate_spread_dict(e, argument);
        FOR_EACH (key, more->keys)
            APPEND(e->compiler, arguments->keywords,
                   (Keyword){expect_text(e, key, "a keyword"), dict_get(e, more, key)});
    } else {
        append_item(e, &arguments->positional, argument);
    }
}

__attribute__((noinline)) static Value evaluate_call(Evaluator *e, const AstExpr *expr) {
    Value callee = evaluate(e, expr->call.callee), positional[FEW_ARGUMENTS];
    Keyword keywords[FEW_ARGUMENTS];
    Actuals arguments = {{positional, 0, FEW_ARGUMENTS}, {keywords, 0, FEW_ARGUMENTS}};
    FOR_EACH (argument, expr->call.arguments)
        append_argument(e, &arguments, argument);
    set_current_span(e, expr->span);
    return call(e, callee, arguments);
}

static Value evaluate_optional(Evaluator *e, const AstExpr *expr) {
    return expr ? evaluate(e, expr) : NONE;
}

static Value evaluate_slice(Evaluator *e, const AstExpr *expr) {
    Value start = evaluate_optional(e, expr->slice.start), stop = evaluate_optional(e, expr->slice.stop);
    return new_slice(e, start, stop, evaluate_optional(e, expr->slice.step));
}

static Value evaluate_conditional(Evaluator *e, const AstExpr *expr) {
    Value condition = evaluate_as_condition(e, expr->conditional.condition);
    if (condition.kind == VALUE_BOOL)
        return evaluate(e, condition.integer ? expr->conditional.then : expr->conditional.otherwise);
    return evaluate_alternatives(e, condition,
                                 (Alternatives){.exprs = {expr->conditional.otherwise, expr->conditional.then}});
}

static Value evaluate_access(Evaluator *e, const AstExpr *expr) {
    bool is_attribute = expr->kind == EXPR_ATTRIBUTE;
    Value first = evaluate(e, is_attribute ? expr->operand : expr->left);
    if (expr->kind == EXPR_SUBSCRIPT && first.kind == VALUE_DTYPE) {
        set_current_span(e, expr->span);
        refuse(e, "a shaped type can only annotate a parameter, a field or a result");
    }
    Value key = expr->kind == EXPR_SUBSCRIPT ? evaluate(e, expr->right) : ABSENT;
    set_current_span(e, expr->span);
    return is_attribute ? get_attribute(e, first, mangle_name(e, NULL, expr->name)) : get_item(e, first, key);
}

static Value evaluate_unary(Evaluator *e, const AstExpr *expr) {
    Value operand = evaluate(e, expr->left);
    set_current_span(e, expr->span);
    return apply_unary(e, expr->op, operand);
}

static Value evaluate_compound(Evaluator *e, const AstExpr *expr) {
    Value last = ABSENT;
    switch (expr->kind) {
    case EXPR_FSTRING: return evaluate_fstring(e, expr);
    case EXPR_TUPLE: return evaluate_sequence(e, VALUE_TUPLE, expr->items);
    case EXPR_LIST: return evaluate_sequence(e, VALUE_LIST, expr->items);
    case EXPR_SET: last = evaluate_sequence(e, VALUE_LIST, expr->items); return CALL(e, from_prelude(e, "set"), last);
    case EXPR_DICT: return evaluate_dict(e, expr->items);
    case EXPR_COMPREHENSION: return evaluate_comprehension(e, expr);
    case EXPR_WALRUS: return evaluate_walrus(e, expr);
    case EXPR_ATTRIBUTE:
    case EXPR_SUBSCRIPT: return evaluate_access(e, expr);
    case EXPR_UNARY: return evaluate_unary(e, expr);
    case EXPR_BINARY:
    case EXPR_CHAIN: return evaluate_binary(e, expr, &last);
    case EXPR_AND:
    case EXPR_OR: return evaluate_logic(e, expr);
    case EXPR_CONDITIONAL: return evaluate_conditional(e, expr);
    case EXPR_SLICE: return evaluate_slice(e, expr);
    case EXPR_CALL: return evaluate_call(e, expr);
    case EXPR_LAMBDA: return make_function(e, expr->definition);
    case EXPR_YIELD: refuse(e, "'yield' can only be a statement of its own");
    case EXPR_UNSUPPORTED: refuse(e, "%s", expr->text);
    default: refuse(e, "this can only be an item of a tuple or a list, or an argument");
    }
}

Value evaluate(Evaluator *e, const AstExpr *expr) {
    set_current_span(e, expr->span);
    switch (expr->kind) {
    case EXPR_NONE: return NONE;
    case EXPR_ELLIPSIS: return (Value){.kind = VALUE_ELLIPSIS};
    case EXPR_BOOL: return bool_value(expr->integer);
    case EXPR_INT: return int_value(expr->integer);
    case EXPR_FLOAT: return float_value(expr->real);
    case EXPR_IMAGINARY: return CALL(e, from_prelude(e, "complex"), float_value(0), float_value(expr->real));
    case EXPR_STRING: return string_value(e->compiler, expr->text);
    case EXPR_NAME: count_steps(e, 1); return look_up(e, expr->text);
    default: break;
    }
    enter_recursion(e);
    Value value = evaluate_compound(e, expr);
    leave_recursion(e);
    return check_not_poison(e, value);
}

Value evaluate_in(Evaluator *e, Scope *scope, const AstExpr *expr) {
    Frame frame = *e->frame;
    e->frame->scope = scope;
    Value value = evaluate(e, expr);
    *e->frame = frame;
    return value;
}
