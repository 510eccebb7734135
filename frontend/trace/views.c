// The intrinsics that rearrange elements or write to them. library/README.md describes each.
#include "frontend/trace/tensor.h"

// The first argument, and the axis that the second names.
typedef struct Along {
    TensorImpl *tensor;
    const Shape *shape;
    int axis;
} Along;

static Along expect_along(Evaluator *e, const Value *arguments) {
    TensorImpl *tensor = expect_tensor(e, arguments[0]);
    const Shape *shape = &tensor_read(e, tensor).node->shape;
    return (Along){tensor, shape, expect_axis(e, arguments[1], shape->rank)};
}

static Value mark_permuted(Value view) {
    view.tensor->is_permuted = true;
    return view;
}

BUILTIN(reshape) {
    TensorImpl *source = expect_tensor(e, arguments[0]);
    Shape target = expect_shape(e, arguments[1]);
    return tensor_view(e, source, view_reshape(e->graph->sizes, &tensor_read(e, source).node->shape, &target));
}

BUILTIN(expand) {
    TensorImpl *source = expect_tensor(e, arguments[0]);
    Shape target = expect_shape(e, arguments[1]);
    return tensor_view(e, source, view_broadcast(e->graph->sizes, &tensor_read(e, source).node->shape, &target));
}

BUILTIN(permute) {
    TensorImpl *source = expect_tensor(e, arguments[0]);
    const Shape *shape = tensor_shape(source);
    ValueList given = iterate(e, arguments[1]);
    VERIFY(e->compiler, given.count == shape->rank);
    int order[MAX_RANK] = {0};
    for (int axis = 0; axis < shape->rank; axis++)
        order[axis] = expect_axis(e, given.items[axis], shape->rank);
    return mark_permuted(tensor_view(e, source, view_permute(shape, order)));
}

BUILTIN(slice) {
    Along x = expect_along(e, arguments);
    Size start = expect_size(e, arguments[2], "the start of a slice");
    int64_t step = expect_constant(e, arguments[3], "the step of a slice");
    Size length = expect_size(e, arguments[4], "the length of a slice");
    return tensor_view(e, x.tensor, view_slice(x.shape, x.axis, start, step, length));
}

BUILTIN(pick) {
    Along x = expect_along(e, arguments);
    return tensor_view(e, x.tensor, view_select(x.shape, x.axis, expect_size(e, arguments[2], "an index")));
}

BUILTIN(windows) {
    Along x = expect_along(e, arguments);
    Size window_count = expect_size(e, arguments[2], "a count of windows");
    Size width = expect_size(e, arguments[3], "the size of a window");
    Size stride = expect_size(e, arguments[4], "a stride");
    int64_t dilation = expect_constant(e, arguments[5], "a dilation");
    return mark_permuted(
        tensor_view(e, x.tensor, view_windows(x.shape, x.axis, window_count, width, stride, dilation)));
}

BUILTIN(diagonal) {
    Along x = expect_along(e, arguments);
    int second = expect_axis(e, arguments[2], x.shape->rank);
    int64_t offset = expect_constant(e, arguments[3], "the offset of a diagonal");
    Size length = expect_size(e, arguments[4], "a length");
    return mark_permuted(tensor_view(e, x.tensor, view_diagonal(x.shape, x.axis, second, offset, length)));
}

BUILTIN(pad) {
    Along x = expect_along(e, arguments);
    Size before = expect_size(e, arguments[2], "a padding");
    View view = view_pad(x.shape, x.axis, before, expect_size(e, arguments[3], "a length"));
    DType dtype = x.tensor->dtype;
    Traced inside = traced_view(&e->tape, tensor_read(e, x.tensor), CLONE(e->compiler, view));
    Value outside = arguments[4];
    if (is_constant_number(outside) && outside.integer == 0)
        return tensor_value(e, inside, dtype);
    Traced around = operand_as(e, outside, dtype, inside.node->dtype, &view.forward.domain);
    return tensor_value(e, traced_select(&e->tape, graph_condition_mask(e->graph, &view.forward), inside, around),
                        dtype);
}

BUILTIN(strides) {
    TensorImpl *tensor = expect_tensor(e, arguments[0]);
    Size distances[MAX_RANK];
    if (has_unknown_strides(tensor) || !compute_strides(e, tensor, distances))
        return NONE;
    ValueList items = {0};
    for (int axis = 0; axis < tensor_shape(tensor)->rank; axis++)
        APPEND(e->compiler, items, size_value(distances[axis]));
    return sequence_value(e, VALUE_TUPLE, items);
}

BUILTIN(is_strided) {
    return bool_value(compute_strides(e, expect_tensor(e, arguments[0]), (Size[MAX_RANK]){0}));
}

BUILTIN(set_result_strides) {
    StrideRule rule = expect_stride_rule(e, arguments[0]);
    bool is_forwarded = evaluate_static_condition(e, arguments[1]);
    for (OperationCall *call = e->frame->operation; call; call = is_forwarded ? call->outer : NULL) {
        if (call != e->frame->operation && call->stride_rule == STRIDES_UNKNOWN) // it only uses the inner operation
            break;
        call->stride_rule = rule;
    }
    return NONE;
}

BUILTIN(is_outermost) {
    return bool_value(!e->frame->operation || !e->frame->operation->outer);
}

BUILTIN(may_alias) {
    TensorImpl *copy = expect_tensor(e, arguments[1]);
    bool is_identity = evaluate_static_condition(e, arguments[3]);
    add_may_alias(e, expect_tensor(e, arguments[0]), copy, arguments[2], is_identity);
    if (!is_identity)
        forget_strides(copy->base);
    return arguments[1];
}

BUILTIN(get_optional_axes) {
    ValueList axes = {0};
    FOR_EACH_BIT (axis, arguments[0].kind == VALUE_TENSOR ? arguments[0].tensor->optional_axes : 0)
        APPEND(e->compiler, axes, int_value(axis));
    return sequence_value(e, VALUE_TUPLE, axes);
}

BUILTIN(set_optional_axes) {
    ValueList given = iterate(e, arguments[1]);
    Axes axes = 0;
    FOR_EACH (axis, given)
        axes |= AXIS(expect_axis(e, axis, MAX_RANK));
    return with_optional_axes(e, arguments[0], axes);
}

// Values that are written may have more axes than their target, if those lead and have size 1.
static Value drop_leading_ones(Evaluator *e, Value values, int rank) {
    while (tensor_shape(values.tensor)->rank > rank && size_is(tensor_shape(values.tensor)->sizes[0], 1))
        values = pick(e, NULL, (Value[]){values, int_value(0), int_value(0)}, 3);
    return values;
}

BUILTIN(write) {
    TensorImpl *target = expect_tensor(e, arguments[0]);
    const Shape *shape = &tensor_read(e, target).node->shape;
    Value values = arguments[1];
    if (values.kind == VALUE_TENSOR) {
        if (tensor_same_elements(e, target, expect_tensor(e, values)))
            return arguments[0];
        values = drop_leading_ones(e, values, shape->rank);
        broadcast_require(e->graph, tensor_type(values.tensor), tensor_type(target));
    }
    tensor_write(e, target, operand_as(e, values, target->dtype, target->dtype, shape));
    return arguments[0];
}

BUILTIN(become) {
    tensor_rebind_in_place(e, expect_tensor(e, arguments[0]), expect_tensor(e, arguments[1]));
    return arguments[0];
}

BUILTIN(rebind) {
    tensor_rebind(e, expect_tensor(e, arguments[0]), expect_tensor(e, arguments[1]));
    return NONE;
}

const Builtin view_builtins[] = {
    {"_reshape", reshape, 2, 2, 0},
    {"_expand", expand, 2, 2, 0},
    {"_permute", permute, 2, 2, 0},
    {"_slice", slice, 5, 5, 0},
    {"_pick", pick, 3, 3, 0},
    {"_windows", windows, 6, 6, 0},
    {"_pad", pad, 5, 5, 0},
    {"_diagonal", diagonal, 5, 5, 0},
    {"_strides", strides, 1, 1, 0},
    {"_is_strided", is_strided, 1, 1, 0},
    {"_set_result_strides", set_result_strides, 2, 2, 0},
    {"_is_outermost", is_outermost, 0, 0, 0},
    {"_may_alias", may_alias, 4, 4, 0},
    {"_optional_axes", get_optional_axes, 1, 1, 0},
    {"_with_optional_axes", set_optional_axes, 2, 2, 0},
    {"_write", write, 2, 2, 0},
    {"_become", become, 2, 2, 0},
    {"_rebind", rebind, 2, 2, 0},
    {0},
};
