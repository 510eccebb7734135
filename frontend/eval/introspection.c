// The intrinsics that copy, enum, functools, inspect, numpy, torch.optim and torch.amp need: they expose the
// evaluator's own state.
#include "frontend/trace/tensor.h"

static Value create_tuple(Evaluator *e, ValueList items) {
    return sequence_value(e, VALUE_TUPLE, copy_values(e->compiler, items));
}

// Returns (name, FormalKind, default value...) for each parameter of a function or bound method.
BUILTIN(list_parameters) {
    bool is_method = arguments[0].kind == VALUE_METHOD;
    Value function = is_method ? arguments[0].pair->first : arguments[0];
    if (function.kind != VALUE_FUNCTION || function.function->is_operation)
        refuse(e, "the signature of this %s is not available", describe(e, function));
    ValueList parameters = {0};
    for (int i = 0; i < function.function->definition->formals.count; i++) {
        const Formal *formal = &function.function->definition->formals.items[i];
        Value fields[] = {string_value(e->compiler, formal->name), int_value(formal->kind),
                          function.function->defaults[i]};
        if (i > 0 || !is_method || formal->kind != FORMAL_PLAIN)
            APPEND(e->compiler, parameters, create_tuple(e, (ValueList){fields, fields[2].kind ? 3 : 2, 3}));
    }
    return create_tuple(e, parameters);
}

// Returns (function, self) for a bound method, and otherwise None.
BUILTIN(split_method) {
    if (arguments[0].kind != VALUE_METHOD)
        return NONE;
    return create_tuple(e, (ValueList){(Value[]){arguments[0].pair->first, arguments[0].pair->second}, 2, 2});
}

// Modules, properties, and static and class methods have no class of their own that isinstance() could test.
BUILTIN(is_module_or_descriptor) {
    ValueKind kind = arguments[0].kind;
    return bool_value(kind == VALUE_NAMESPACE || kind == VALUE_PROPERTY || kind == VALUE_STATIC_METHOD ||
                      kind == VALUE_CLASS_METHOD);
}

BUILTIN(bind_method) {
    return pair_value(e->compiler, VALUE_METHOD, arguments[0], arguments[1]);
}

// Returns an int that is the same for tensors that share storage.
BUILTIN(get_storage_id) {
    return int_value((int64_t)(intptr_t)expect_tensor(e, arguments[0])->base);
}

BUILTIN(is_numpy) {
    return bool_value(arguments[0].is_numpy);
}

// Returns the number as a NumPy scalar if the second argument is True, and otherwise as a Python number.
BUILTIN(set_numpy) {
    Value number = arguments[0];
    number.is_numpy = is_true(arguments[1]);
    return number;
}

BUILTIN(is_top_level) {
    return bool_value(!e->is_exported);
}

// The second argument is the result if there is no such hint.
BUILTIN(get_hint) {
    Value hint = table_get(e->hints, expect_text(e, arguments[0], "a hint's name"));
    return hint.kind ? hint : arguments[1];
}

// The value outlives the evaluator, so it may hold only strings, dtypes, constant numbers and plain tuples.
BUILTIN(set_hint) {
    table_set(e->compiler, e->hints, expect_text(e, arguments[0], "a hint's name"), arguments[1]);
    e->has_new_hints = true;
    return NONE;
}

BUILTIN(count_random_calls) {
    return int_value(e->draw_count);
}

// Returns the previous hook, or None. With no argument, the hook stays.
BUILTIN(exchange_operation_hook) {
    Value previous = e->operation_hook.kind ? e->operation_hook : NONE;
    if (count)
        e->operation_hook = arguments[0].kind == VALUE_FUNCTION ? arguments[0] : ABSENT;
    return previous;
}

Value call_operation_hook(Evaluator *e, Value operation, Actuals arguments) {
    Value keywords = new_dict(e);
    FOR_EACH (keyword, arguments.keywords)
        set_item(e, keywords, string_value(e->compiler, keyword.name), keyword.value);
    return CALL(e, e->operation_hook, operation, create_tuple(e, arguments.positional), keywords);
}

const Builtin introspection_builtins[] = {
    {"_list_parameters", list_parameters, 1, 1, 0},
    {"_split_method", split_method, 1, 1, 0},
    {"_is_module_or_descriptor", is_module_or_descriptor, 1, 1, 0},
    {"_bind_method", bind_method, 2, 2, 0},
    {"_get_storage_id", get_storage_id, 1, 1, 0},
    {"_is_numpy", is_numpy, 1, 1, 0},
    {"_set_numpy", set_numpy, 2, 2, 0},
    {"_is_top_level", is_top_level, 0, 0, 0},
    {"_get_hint", get_hint, 2, 2, 0},
    {"_set_hint", set_hint, 2, 2, 0},
    {"_count_random_calls", count_random_calls, 0, 0, 0},
    {"_exchange_operation_hook", exchange_operation_hook, 0, 1, 0},
    {0},
};
