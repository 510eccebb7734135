// Those of Python's built-in functions that the prelude cannot write, and what it needs to write the others.
#include "frontend/trace/tensor.h"

#include "frontend/control/write_log.h"

enum { MAX_STORED_RANGE = 1 << 20 }; // a longer range computes its items, as one of a run-time length does

BUILTIN(len) {
    int64_t length = length_of(e, arguments[0]);
    if (length >= 0)
        return int_value(length);
    Value method = special_method(e, arguments[0], "__len__");
    if (!method.kind)
        refuse(e, "%s has no length", describe(e, arguments[0]));
    return CALL(e, method, arguments[0]);
}

// The variant is whether a loop over the range stays a run-time loop even if its length is fixed.
BUILTIN(range) {
    int64_t bounds[] = {0, 0, 1};
    for (int i = 0; i < count; i++) {
        Value bound = arguments[i].kind == VALUE_TENSOR && !tensor_shape(arguments[i].tensor)->rank
                          ? tensor_number(e, arguments[i].tensor)
                          : arguments[i];
        if (is_number(bound) && !is_constant_number(bound))
            return call_with(e, from_prelude(e, "_RuntimeRange"), arguments, count);
        bounds[count == 1 ? 1 : i] = expect_constant(e, bound, "the length of a range");
    }
    if (bounds[2] == 0)
        refuse(e, "the step of a range cannot be 0");
    __int128 length = ((__int128)bounds[1] - bounds[0] + bounds[2] + (bounds[2] > 0 ? -1 : 1)) / bounds[2];
    if (length > MAX_STORED_RANGE)
        return call_with(e, from_prelude(e, "_RuntimeRange"), arguments, count);
    length = MAX(length, 0);
    count_steps(e, (int64_t)length * 4); // a loop over it will take at least that many
    ValueList items = {NEW_ARRAY(e->compiler, Value, (size_t)length), (int)length, (int)length};
    for (int i = 0; i < items.count; i++)
        items.items[i] = int_value((int64_t)(bounds[0] + (__int128)i * bounds[2]));
    Value sequence = sequence_value(e, VALUE_TUPLE, items);
    sequence.sequence->subclass = e->classes[CLASS_RANGE];
    sequence.sequence->is_rolled = builtin->variant;
    return sequence;
}

// The constructor of list, or of tuple and its subclasses.
BUILTIN(new_sequence) {
    ValueList items = count > 1 ? copy_values(e->compiler, iterate(e, arguments[1])) : (ValueList){0};
    Value sequence = sequence_value(e, builtin->variant, items);
    if (arguments[0].kind == VALUE_CLASS && object_inherits(arguments[0].object, e->classes[CLASS_TUPLE]) &&
        arguments[0].object != e->classes[CLASS_TUPLE] && sequence.kind == VALUE_TUPLE)
        sequence.sequence->subclass = arguments[0].object;
    return sequence;
}

BUILTIN(append) {
    Value list = unwrap_runtime_list(e, arguments[0]);
    if (list.kind != VALUE_LIST)
        refuse(e, "append() takes a list, not %s", describe(e, list));
    check_changeable(e, list.sequence->is_global, "a list");
    log_list_write(e, list.sequence);
    APPEND(e->compiler, list.sequence->items, arguments[1]);
    return NONE;
}

BUILTIN(condition) {
    return to_condition(e, arguments[0]);
}

BUILTIN(is_constant) {
    return bool_value(is_constant_number(arguments[0]));
}

BUILTIN(atom_count) {
    return int_value(expect_size(e, arguments[0], "a size")->weight);
}

BUILTIN(fits_size) {
    return bool_value(is_size(arguments[0]));
}

// The lesser or the greater of two sizes, or None if they are not both sizes.
BUILTIN(size_extreme) {
    if (!is_size(arguments[0]) || !is_size(arguments[1]))
        return NONE;
    Size a = expect_size(e, arguments[0], ""), b = expect_size(e, arguments[1], "");
    return size_value(size_simplify(builtin->variant == OP_MAX ? size_max(a, b) : size_min(a, b)));
}

BUILTIN(round_float) {
    return round_to_int(e, builtin->variant, arguments[0]);
}

BUILTIN(constant_difference) {
    return find_constant_difference(e, arguments[0], arguments[1]);
}

BUILTIN(namespace) {
    Object object = {.name = expect_text(e, arguments[0], "a name"), .is_builtin = true};
    return object_value(e, VALUE_NAMESPACE, object);
}

BUILTIN(operation) {
    if (arguments[0].kind == VALUE_FUNCTION) {
        arguments[0].function->is_operation = true;
        arguments[0].function->stride_rule = expect_stride_rule(e, arguments[1]);
    }
    return arguments[0];
}

BUILTIN(type_text) {
    return string_value(e->compiler, describe(e, arguments[0]));
}

BUILTIN(suggest) {
    Suggestion suggestion = {.word = to_string(e, arguments[0])->text};
    ValueList choices = iterate(e, arguments[1]);
    FOR_EACH (choice, choices)
        suggestion_consider(&suggestion, to_string(e, choice)->text);
    return string_value(e->compiler, suggestion_text(e, &suggestion));
}

const Builtin python_builtins[] = {
    {"len", len, 1, 1, 0},
    {"range", range, 1, 3, 0},
    {"_rolled_range", range, 1, 3, true},
    {"_tuple", new_sequence, 1, 2, VALUE_TUPLE},
    {"_list", new_sequence, 1, 2, VALUE_LIST},
    {"_append", append, 2, 2, 0},
    {"_condition", condition, 1, 1, 0},
    {"_is_constant", is_constant, 1, 1, 0},
    {"_atom_count", atom_count, 1, 1, 0},
    {"_is_size", fits_size, 1, 1, 0},
    {"_size_min", size_extreme, 2, 2, OP_MIN},
    {"_size_max", size_extreme, 2, 2, OP_MAX},
    {"_floor_to_int", round_float, 1, 1, OP_FLOOR},
    {"_ceil_to_int", round_float, 1, 1, OP_CEIL},
    {"_trunc_to_int", round_float, 1, 1, OP_TRUNC},
    {"_round_to_int", round_float, 1, 1, OP_ROUND},
    {"_constant_difference", constant_difference, 2, 2, 0},
    {"_namespace", namespace, 1, 1, 0},
    {"_operation", operation, 2, 2, 0},
    {"_type", type_text, 1, 1, 0},
    {"_suggest", suggest, 2, 2, 0},
    {0},
};
