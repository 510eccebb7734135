// Operators. Numbers have their own arithmetic, and other values use their classes' special methods.
#include "frontend/control/aliases.h"
#include "frontend/state/state.h"

#include <string.h>

static const struct {
    const char *symbol, *method, *reflected, *in_place;
} operators[] = {
#define X(NAME, symbol, stem) {symbol, "__" stem "__", "__r" stem "__", "__i" stem "__"},
    OPERATORS(X)
#undef X
};

const char *operator_symbol(Operator op) {
    return operators[op].symbol;
}

static Value set_numpy(Value number, bool is_numpy) {
    number.is_numpy = is_numpy;
    return number;
}

Value apply_unary(Evaluator *e, Operator op, Value operand) {
    if (op == OPERATOR_NOT)
        return condition_not(e, to_condition(e, operand));
    if (is_number(operand))
        return set_numpy(number_unary(e, op, operand), operand.is_numpy);
    Value method = special_method(e, operand, operators[op].method);
    if (!method.kind)
        refuse(e, "'%s' cannot be applied to %s", operator_symbol(op), describe(e, operand));
    return CALL(e, method, operand);
}

static bool is_numeric(const Evaluator *e, Value value) {
    return is_number(value) || value.kind == VALUE_TENSOR || class_of(e, value) == e->classes[CLASS_COMPLEX];
}

// The result of the first special method that applies, or ABSENT. A tensor's apply only to tensors and numbers.
static Value dispatch(Evaluator *e, Value left, Value right, const char *name, const char *reflected) {
    Value method = left.kind != VALUE_TENSOR || is_numeric(e, right) ? special_method(e, left, name) : ABSENT;
    if (method.kind)
        return CALL(e, method, left, right);
    method = right.kind != VALUE_TENSOR || is_numeric(e, left) ? special_method(e, right, reflected) : ABSENT;
    return method.kind ? CALL(e, method, right, left) : ABSENT;
}

// Equality as collections see it: a value is equal to itself.
static Value same_or_equal(Evaluator *e, Value a, Value b) {
    if (is_same(a, b))
        return bool_value(true);
    enter_recursion(e);
    Value equal = to_condition(e, apply_binary(e, OPERATOR_EQ, a, b));
    leave_recursion(e);
    return equal;
}

static Value sequences_equal(Evaluator *e, ValueList a, ValueList b) {
    Value equal = bool_value(a.count == b.count);
    count_steps(e, a.count);
    for (int i = 0; i < a.count && !is_false(equal); i++)
        equal = condition_and(e, equal, same_or_equal(e, a.items[i], b.items[i]));
    return equal;
}

static Value equals(Evaluator *e, Value left, Value right) {
    if (left.kind == VALUE_STRING && right.kind == VALUE_STRING)
        return bool_value(strcmp(expect_text(e, left, "an operand"), expect_text(e, right, "an operand")) == 0);
    const Object *range = e->classes[CLASS_RANGE];
    if (is_sequence(left) && left.kind == right.kind && (class_of(e, left) == range) == (class_of(e, right) == range))
        return sequences_equal(e, left.sequence->items, right.sequence->items);
    Value result =
        dispatch(e, left, right, "__eq__", left.kind == VALUE_TENSOR || is_number(left) ? "__req__" : "__eq__");
    return result.kind ? result : bool_value(is_same(left, right));
}

static Value contains(Evaluator *e, Value collection, Value item) {
    if (collection.kind == VALUE_DICT)
        return bool_value(dict_get(e, collection.dict, item).kind);
    if (collection.kind == VALUE_STRING)
        return bool_value(strstr(expect_text(e, collection, "an operand"), expect_text(e, item, "a part of a string")));
    Value method = special_method(e, collection, "__contains__");
    if (method.kind)
        return to_condition(e, CALL(e, method, collection, item));
    Cursor cursor = begin_iteration(e, collection);
    Value found = bool_value(false);
    for (Value other; !is_true(found) && (other = next_item(e, &cursor)).kind;)
        found = condition_or(e, found, same_or_equal(e, item, other));
    return found;
}

static Value concatenate(Evaluator *e, Value left, Value right) {
    ValueList items = copy_values(e->compiler, iterate(e, left)), more = iterate(e, right);
    FOR_EACH (item, more)
        APPEND(e->compiler, items, item);
    Value joined = sequence_value(e, left.kind, items);
    if (left.sequence->subclass == e->classes[CLASS_SHAPE])
        joined.sequence->subclass = left.sequence->subclass;
    return joined;
}

// The library asks `condition is True` to learn whether it is proved. A user would mean its value.
static bool is_identical(Evaluator *e, Value left, Value right) {
    bool is_known = is_same(left, right) || (is_constant_number(left) && is_constant_number(right));
    if (!e->frame->is_library && is_number(left) && is_number(right) && !is_known)
        refuse_run_time(e, is_constant_number(left) ? right : left, "this 'is'");
    if (!e->frame->is_library && left.kind == VALUE_TENSOR && right.kind == VALUE_TENSOR) {
        check_distinct_identities(e, left.tensor, right.tensor);
        check_merged_identities(e, left.tensor, right.tensor);
    }
    return is_same(left, right);
}

static const char *likely_cause(Value left, Value right) {
    if (left.kind == VALUE_NONE || right.kind == VALUE_NONE)
        return " (a .grad is None until backward() reaches it)";
    if (left.kind == VALUE_METHOD || right.kind == VALUE_METHOD)
        return "; call the method, with ()";
    bool has_tensor = left.kind == VALUE_TENSOR || right.kind == VALUE_TENSOR;
    return has_tensor && (is_sequence(left) || is_sequence(right)) ? "; use torch.tensor" : "";
}

Value apply_binary(Evaluator *e, Operator op, Value left, Value right) {
    if (op == OPERATOR_IS || op == OPERATOR_IS_NOT)
        return bool_value(is_identical(e, left, right) == (op == OPERATOR_IS));
    if (op == OPERATOR_IN || op == OPERATOR_NOT_IN)
        return op == OPERATOR_IN ? contains(e, right, left) : condition_not(e, contains(e, right, left));
    if (is_number(left) && is_number(right))
        return set_numpy(number_binary(e, op, left, right), left.is_numpy || right.is_numpy);
    if (op == OPERATOR_EQ)
        return equals(e, left, right);
    if (op == OPERATOR_ADD && is_sequence(left) && left.kind == right.kind)
        return concatenate(e, left, right);
    if (op == OPERATOR_OR && (left.kind == VALUE_CLASS || right.kind == VALUE_CLASS))
        return CALL(e, from_prelude(e, "_create_union"), left, right);
    Value result = dispatch(e, left, right, operators[op].method, operators[op].reflected);
    if (result.kind)
        return result;
    if (op == OPERATOR_NE)
        return condition_not(e, to_condition(e, equals(e, left, right)));
    refuse(e, "'%s' cannot be applied to %s and %s%s", operator_symbol(op), describe(e, left), describe(e, right),
           likely_cause(left, right));
}

Value apply_in_place(Evaluator *e, Operator op, Value left, Value right) {
    Value result = is_number(left) ? ABSENT : dispatch(e, left, right, operators[op].in_place, "");
    return result.kind ? result : apply_binary(e, op, left, right);
}
