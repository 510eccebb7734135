// The rank of `x.squeeze()` depends on run-time sizes in PyTorch, and is fixed here. An axis that PyTorch drops when
// its size is 1 is kept, and marked as optional.
//
// Elementwise operations, reductions of all elements and operations along the last axes give the same values with or
// without it. Any other use requires that its size is not 1: expect_tensor() does that, so it is the default.
#include "frontend/trace/tensor.h"

static void require_axes(Evaluator *e, TensorImpl *tensor, Axes axes) {
    FOR_EACH_BIT (axis, axes & tensor->optional_axes) {
        Size size = tensor_shape(tensor)->sizes[axis];
        const char *text =
            format(e->compiler,
                   "%s is 1, so squeeze() drops dim %d of %s, which changes this result; "
                   "squeeze only the dims that always have size 1",
                   size_string(size), (int)axis, type_string(e->compiler, tensor->dtype, tensor_shape(tensor)));
        Size distance = size_max(size_plus(size, -1), size_plus(size_times(size, -1), 1));
        graph_require(e->graph, size_plus(distance, -1), (Message){.text = text});
    }
    tensor->optional_axes &= ~axes;
}

void require_optional_axes(Evaluator *e, Value value) {
    if (value.kind == VALUE_TENSOR)
        require_axes(e, value.tensor, value.tensor->optional_axes);
}

Value copy_optional_axes(Value result, Value source) {
    if (result.kind == VALUE_TENSOR && source.kind == VALUE_TENSOR)
        result.tensor->optional_axes = source.tensor->optional_axes;
    return result;
}

Value with_optional_axes(Evaluator *e, Value tensor, Axes axes) {
    if (tensor.kind != VALUE_TENSOR || tensor.tensor->optional_axes == axes)
        return tensor;
    Value alias = tensor_alias(e, tensor.tensor, e->tape.is_recording ? ALIAS_VIEW : ALIAS_NO_GRAD);
    alias.tensor->optional_axes = axes;
    return alias;
}

// Whether the result's axis that is `depth` from the end is optional. Dropping an operand's axis shifts those before
// it, so unless it is the operand's first, every operand that has the axis must drop it.
static bool broadcast_optional_axis(Evaluator *e, const Value *operands, int count, int depth) {
    bool is_optional = false, is_fixed = false, shifts = false;
    for (int i = 0; i < count; i++) {
        int axis = operands[i].kind == VALUE_TENSOR ? tensor_shape(operands[i].tensor)->rank - depth : -1;
        bool drops = axis >= 0 && operands[i].tensor->optional_axes & AXIS(axis);
        is_optional |= drops;
        is_fixed |= axis >= 0 && !drops;
        shifts |= drops && axis > 0;
    }
    for (int i = 0; i < count && is_fixed && shifts; i++)
        if (operands[i].kind == VALUE_TENSOR && tensor_shape(operands[i].tensor)->rank >= depth)
            require_axes(e, operands[i].tensor, AXIS(tensor_shape(operands[i].tensor)->rank - depth));
    return is_optional && !is_fixed;
}

Axes broadcast_optional_axes(Evaluator *e, const Value *operands, int count, int rank) {
    Axes axes = 0;
    for (int axis = 0; axis < rank; axis++)
        axes |= broadcast_optional_axis(e, operands, count, rank - axis) ? AXIS(axis) : 0;
    return axes;
}

bool release_optional_axes(Evaluator *e, const Closure *operation, Scope *arguments) {
    const char *name = operation->definition->formals.items[0].name;
    Value input = table_get(&arguments->names, name), dim = table_get(&arguments->names, "dim");
    if (input.kind != VALUE_TENSOR)
        return false;
    bool reduces_all = dim.kind == VALUE_NONE && is_false(table_get(&arguments->names, "keepdim"));
    bool is_batched = input.tensor->optional_axes == AXIS(0) && dim.kind == VALUE_INT && dim.integer < 0 &&
                      dim.integer > -tensor_get_logical_rank(input.tensor);
    if (reduces_all || is_batched)
        scope_set(e, arguments, name, with_optional_axes(e, input, 0));
    return is_batched;
}
