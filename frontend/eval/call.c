// Calls: matching arguments to parameters, and running the callee in a frame of its own.
#include "frontend/signature.h"
#include "frontend/trace/tensor.h"

#include <string.h>

enum { MAX_CALL_DEPTH = 400, FEW_VALUES = 12 };

void enter_frame(Evaluator *e, Frame *frame) {
    if (++e->call_depth > MAX_CALL_DEPTH)
        fail(e->compiler, "recursion is more than %d calls deep; it must end when compiling", MAX_CALL_DEPTH);
    e->user_frame_count += !frame->is_library;
    frame->caller = e->frame;
    frame->origin.caller = e->compiler->origin;
    if (e->options->records_call_sites && frame->function && !frame->is_library) {
        Span call_site = origin_user_span(e->compiler->origin);
        frame->origin.call_site = call_site.source ? CLONE(e->compiler, call_site) : NULL;
    }
    e->frame = frame;
    e->compiler->origin = &frame->origin;
}

void leave_frame(Evaluator *e) {
    e->compiler->origin = e->frame->origin.caller;
    e->frame = e->frame->caller;
    e->call_depth--;
}

static const char *plural(int count) {
    return count == 1 ? "" : "s";
}

static int find_formal(const Definition *definition, const char *name) {
    for (int i = 0; i < definition->formals.count; i++)
        if (definition->formals.items[i].kind < FORMAL_REST && strcmp(definition->formals.items[i].name, name) == 0)
            return i;
    return -1;
}

// The parameter that a keyword names. Operations take NumPy's names too, as PyTorch's do, and `from` and `to`.
static int find_keyword(const Closure *function, const char *name) {
    static const char *const aliases[][2] = {{"axis", "dim"}, {"keepdims", "keepdim"}, {"x", "input"},  {"a", "input"},
                                             {"x1", "input"}, {"x2", "other"},         {"from", "low"}, {"to", "high"}};
    int position = find_formal(function->definition, name);
    for (int i = 0; position < 0 && function->is_operation && i < COUNT_OF(aliases); i++)
        if (strcmp(name, aliases[i][0]) == 0)
            position = find_formal(function->definition, aliases[i][1]);
    return position;
}

static _Noreturn void refuse_keyword(Evaluator *e, const Definition *definition, const char *name) {
    Suggestion suggestion = {.word = name};
    Text names = {.compiler = e->compiler};
    FOR_EACH (formal, definition->formals) {
        if (formal.kind >= FORMAL_REST)
            continue;
        suggestion_consider(&suggestion, formal.name);
        text_add(&names, "%s%s", names.length ? ", " : "; it has ", formal.name);
    }
    const char *forwarder = current_operation(e);
    refuse(e, "%s() has no parameter '%s'%s", forwarder ? forwarder : definition->name, name,
           suggestion.best || forwarder ? suggestion_text(e, &suggestion) : text_string(&names));
}

// The values of a function's parameters, in its order.
typedef struct Slots {
    Value *values;
    Value keywords; // the dict for **
    Value out;
} Slots;

static void fill_positional(Evaluator *e, const Definition *definition, ValueList positional, Slots *slots) {
    int taken = 0;
    for (int i = 0; i < definition->formals.count; i++) {
        FormalKind kind = definition->formals.items[i].kind;
        slots->values[i] = kind == FORMAL_PLAIN && taken < positional.count ? positional.items[taken++] : ABSENT;
        if (kind == FORMAL_KEYWORDS)
            slots->values[i] = slots->keywords = new_dict(e);
        if (kind == FORMAL_REST) {
            ValueList rest = {taken ? positional.items + taken : positional.items, positional.count - taken, 0};
            slots->values[i] = sequence_value(e, VALUE_TUPLE, copy_values(e->compiler, rest));
            taken = positional.count;
        }
    }
    if (taken < positional.count)
        refuse(e, "%s() takes at most %d positional argument%s, but got %d", definition->name, taken, plural(taken),
               positional.count);
}

// As in PyTorch, `dtype=` takes Python's bool, int, float and complex.
static Value convert_class_to_dtype(const Evaluator *e, Value value) {
    const Object *class = value.kind == VALUE_CLASS ? value.object : NULL;
    return class == e->classes[CLASS_BOOL]      ? dtype_value(DTYPE_BOOL)
           : class == e->classes[CLASS_INT]     ? dtype_value(DTYPE_I64)
           : class == e->classes[CLASS_FLOAT]   ? dtype_value(DTYPE_F64)
           : class == e->classes[CLASS_COMPLEX] ? dtype_value(DTYPE_C128)
                                                : value;
}

static void fill_keyword(Evaluator *e, const Closure *function, Keyword keyword, Slots *slots) {
    const Definition *definition = function->definition;
    int position = find_keyword(function, keyword.name);
    Value previous = ABSENT;
    if (function->is_operation && strcmp(keyword.name, "dtype") == 0)
        keyword.value = convert_class_to_dtype(e, keyword.value);
    if (position >= 0) {
        previous = slots->values[position];
        slots->values[position] = keyword.value;
    } else if (function->is_operation && strcmp(keyword.name, "out") == 0) {
        previous = slots->out;
        slots->out = keyword.value;
    } else if (slots->keywords.kind) {
        Value key = string_value(e->compiler, keyword.name);
        previous = dict_get(e, slots->keywords.dict, key);
        set_item(e, slots->keywords, key, keyword.value);
    } else {
        refuse_keyword(e, definition, keyword.name);
    }
    if (previous.kind)
        refuse(e, "%s() got two values for '%s'", definition->name, keyword.name);
}

// Returns the `out=` of an operation, or ABSENT.
__attribute__((noinline)) static Value bind_arguments(Evaluator *e, const Closure *function, Actuals arguments,
                                                      Scope *scope) {
    const Definition *definition = function->definition;
    int count = definition->formals.count;
    Value few[FEW_VALUES];
    Slots slots = {.values = count <= FEW_VALUES ? few : NEW_ARRAY(e->compiler, Value, count)};
    count_steps(e, (int64_t)count * (1 + arguments.keywords.count / FEW_VALUES));
    fill_positional(e, definition, arguments.positional, &slots);
    FOR_EACH (keyword, arguments.keywords)
        fill_keyword(e, function, keyword, &slots);
    for (int i = 0; i < count; i++) {
        Value value = slots.values[i].kind ? slots.values[i] : function->defaults[i];
        if (!value.kind)
            refuse(e, "%s() needs an argument for '%s'", definition->name, definition->formals.items[i].name);
        scope_set(e, scope, definition->formals.items[i].name, value);
    }
    return slots.out;
}

static Value call_function(Evaluator *e, const Closure *function, Actuals arguments) {
    const Definition *definition = function->definition;
    Frame frame = {.function = function,
                   .scope = scope_open(e, function->closure),
                   .origin.span = definition->span,
                   .is_library = definition->span.source->is_library,
                   .result = NONE};
    Value out = bind_arguments(e, function, arguments, frame.scope);
    if (!frame.is_library)
        round_for_user(e);
    if (function->parameters.count)
        bind_sizes(e, function, frame.scope);
    if (definition->is_generator)
        return create_generator(e, frame);
    Scope *sizes = function->is_exported && definition->returns ? scope_copy(e, frame.scope) : NULL;
    OperationCall operation;
    frame.operation = frame.is_library ? e->frame->operation : NULL;
    if (function->is_operation)
        begin_operation(e, &operation, &frame, out.kind > VALUE_NONE);

    enter_frame(e, &frame);
    if (!function->is_operation || !run_operation_overload(e, &frame))
        execute_function_body(e, definition->body);
    if (sizes)
        check_result(e, definition->returns, frame.result, sizes);
    if (out.kind > VALUE_NONE)
        frame.result = CALL(e, from_prelude(e, "_store_out"), out, frame.result);
    if (function->is_operation)
        frame.result = end_operation(e, &operation, frame.result);
    leave_frame(e);
    scope_close(e, frame.scope);

    if (!e->frame->is_library || (function->is_operation && !e->frame->operation)) {
        round_for_user(e);
        e->is_script |= !e->is_exported && frame.result.kind == VALUE_TENSOR;
    }
    return frame.result;
}

static Value call_builtin(Evaluator *e, const Builtin *builtin, Actuals arguments) {
    int count = arguments.positional.count;
    const char *name = builtin->name + (*builtin->name == '_' && !e->frame->is_library);
    if (arguments.keywords.count)
        refuse(e, "%s() takes no keyword arguments", name);
    if (count < builtin->least || count > builtin->most) {
        int bound = count < builtin->least ? builtin->least : builtin->most;
        const char *range = builtin->least == builtin->most ? "" : count < bound ? "at least " : "at most ";
        refuse(e, "%s() takes %s%d argument%s, but got %d", name, range, bound, plural(bound), count);
    }
    Value overload = find_intrinsic_overload(e, builtin, arguments.positional);
    if (overload.kind)
        return call(e, overload, arguments);
    return builtin->run(e, builtin, arguments.positional.items, count);
}

__attribute__((noinline)) static Value call_method(Evaluator *e, Value function, Value self, Actuals arguments) {
    Value few[FEW_VALUES] = {self};
    ValueList positional = {few, 1, FEW_VALUES};
    FOR_EACH (argument, arguments.positional)
        APPEND(e->compiler, positional, argument);
    arguments.positional = positional;
    enter_recursion(e);
    Value result = call(e, function, arguments);
    leave_recursion(e);
    return result;
}

static Value instantiate(Evaluator *e, Value class, Actuals arguments) {
    Value convert = object_get(class.object, "__new__"), initialize = object_get(class.object, "__init__");
    Value instance =
        convert.kind
            ? call_method(e, convert.kind == VALUE_STATIC_METHOD ? convert.pair->first : convert, class, arguments)
            : object_value(e, VALUE_INSTANCE, (Object){class.object->name, .parent = class.object});
    if (initialize.kind && (!convert.kind || is_instance(e, instance, class)))
        call_method(e, initialize, instance, arguments);
    else if (!convert.kind && (arguments.positional.count || arguments.keywords.count))
        refuse(e, "%s() takes no arguments", class.object->name);
    return instance;
}

Value call(Evaluator *e, Value callee, Actuals arguments) {
    switch (callee.kind) {
    case VALUE_FUNCTION:
        callee.function->is_called_by_top_level |= !e->is_exported;
        if (e->operation_hook.kind && callee.function->is_operation && e->frame->function != e->operation_hook.function)
            return call_operation_hook(e, callee, arguments);
        return call_function(e, callee.function, arguments);
    case VALUE_BUILTIN: return call_builtin(e, callee.builtin, arguments);
    case VALUE_METHOD: return call_method(e, callee.pair->first, callee.pair->second, arguments);
    case VALUE_CLASS: return instantiate(e, callee, arguments);
    default: break;
    }
    Value method = special_method(e, callee, "__call__");
    if (!method.kind)
        refuse(e, "a value of type %s cannot be called", describe(e, callee));
    return call_method(e, method, callee, arguments);
}

Value call_with(Evaluator *e, Value callee, const Value *arguments, int count) {
    enter_recursion(e);
    Value result = call(e, callee, (Actuals){.positional = {(Value *)arguments, count, count}});
    leave_recursion(e);
    return result;
}
