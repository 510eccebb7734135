// Complex tensors. The node of one is real, with an extra last axis of size 2 for the real and imaginary parts, so
// storage, writes, state and autograd treat it as any other tensor. The gradient of that node is PyTorch's gradient.
//
// A call of an intrinsic or an operation with a complex argument runs the overload that modules/torch._complex
// registers for it. An operation that has none is rejected.
#include "frontend/trace/tensor.h"

Shape tensor_get_logical_shape(const TensorImpl *tensor) {
    return shape_drop_component_axis(tensor->dtype, tensor_shape(tensor));
}

static bool is_complex_value(const Evaluator *e, Value value) {
    switch (value.kind) {
    case VALUE_TENSOR: return dtype_is_complex(value.tensor->dtype);
    case VALUE_DTYPE: return dtype_is_complex((DType)value.integer);
    case VALUE_INSTANCE: return value.object->parent == e->classes[CLASS_COMPLEX];
    default: return false;
    }
}

// Returns the first complex value in `value` and its nested sequences, or ABSENT.
static Value find_complex_value(const Evaluator *e, Value value, int max_depth) {
    Value found = is_complex_value(e, value) ? value : ABSENT;
    for (int i = 0; max_depth > 0 && is_sequence(value) && !found.kind && i < value.sequence->items.count; i++)
        found = find_complex_value(e, value.sequence->items.items[i], max_depth - 1);
    return found;
}

static Value get_overload(Evaluator *e, const void *callee) {
    load_builtin_module(e, "torch._complex", ABSENT);
    const Value *overload = MAP_GET(&e->complex_overloads, callee);
    return overload ? *overload : ABSENT;
}

Value find_intrinsic_overload(Evaluator *e, const Builtin *intrinsic, ValueList arguments) {
    FOR_EACH (argument, arguments)
        if (is_complex_value(e, argument))
            return get_overload(e, intrinsic);
    return ABSENT;
}

bool run_operation_overload(Evaluator *e, Frame *frame) {
    const Definition *definition = frame->function->definition;
    Value complex_argument = ABSENT;
    for (int i = 0; i < definition->formals.count && !complex_argument.kind; i++)
        complex_argument =
            find_complex_value(e, table_get(&frame->scope->names, definition->formals.items[i].name), MAX_RANK);
    if (!complex_argument.kind)
        return false;
    Value overload = get_overload(e, frame->function);
    if (!overload.kind)
        refuse(e, "%s() does not support complex arguments, such as %s", definition->name,
               complex_argument.kind == VALUE_DTYPE ? dtype_name((DType)complex_argument.integer)
                                                    : describe(e, complex_argument));
    if (overload.function == frame->function)
        return false;
    ValueList arguments = {0};
    FOR_EACH (formal, definition->formals)
        APPEND(e->compiler, arguments, table_get(&frame->scope->names, formal.name));
    frame->result = call_with(e, overload, arguments.items, arguments.count);
    return true;
}

BUILTIN(register_overload) {
    const void *callee =
        arguments[0].kind == VALUE_BUILTIN ? (const void *)arguments[0].builtin : arguments[0].function;
    MAP_PUT(e->compiler, &e->complex_overloads, callee, CLONE(e->compiler, arguments[1]));
    return NONE;
}

BUILTIN(is_complex) {
    return bool_value(is_complex_value(e, arguments[0]));
}

BUILTIN(view_as_real) {
    TensorImpl *source = expect_tensor(e, arguments[0]);
    return tensor_reinterpret(e, source, dtype_component(source->dtype));
}

// The variant is whether the result shares the storage of its argument.
BUILTIN(pairs_to_complex) {
    TensorImpl *pairs = expect_tensor(e, arguments[0]);
    DType dtype = dtype_complex_if(true, pairs->dtype);
    const Shape *shape = tensor_shape(pairs);
    VERIFY(e->compiler, pairs->dtype == dtype_component(dtype) && size_is(shape->sizes[shape->rank - 1], 2));
    return builtin->variant ? tensor_reinterpret(e, pairs, dtype) : tensor_value(e, tensor_read(e, pairs), dtype);
}

const Builtin complex_builtins[] = {
    {"_register_complex_overload", register_overload, 2, 2, 0},
    {"_is_complex", is_complex, 1, 1, 0},
    {"_view_as_real", view_as_real, 1, 1, 0},
    {"_view_as_complex", pairs_to_complex, 1, 1, true},
    {"_copy_as_complex", pairs_to_complex, 1, 1, false},
    {0},
};
