// The strides that PyTorch gives a tensor. They decide whether `reshape` and `contiguous` share storage, and nothing
// else: the layout of the generated code's buffers is chosen later.
#include "frontend/trace/tensor.h"

#include <string.h>

static const DimOrder unknown_order = {.is_unknown = true};

bool compute_strides(Evaluator *e, TensorImpl *tensor, Size *strides) {
    const IndexMap *map = get_map_to_base(e, tensor);
    const DimOrder *order = tensor->base->dim_order;
    SizePool *sizes = e->graph->sizes;
    Size offset = size_constant(sizes, 0), dense = size_constant(sizes, 1);
    for (int i = 0; i < map->rank; i++) {
        int axis = order && !order->is_unknown ? order->axes[i] : i;
        Size extent = tensor_shape(tensor->base)->sizes[axis];
        if (order && order->is_unknown) // so that no two axes can be merged
            extent = size_symbol(sizes, (Symbol){.name = "stride", .min = 1, .max = SIZE_LIMIT});
        offset = size_add(size_mul(offset, extent), map->index[axis]);
    }
    for (int axis = map->domain.rank - 1; axis >= 0; axis--) {
        Size length = map->domain.sizes[axis], index = size_index(axis, length);
        strides[axis] = dense;
        if (!size_is_constant(index) &&
            (!size_split_linear(offset, index, &strides[axis], &offset) || strides[axis]->axes))
            return false;
        dense = size_mul(strides[axis], length);
    }
    return true;
}

bool has_unknown_strides(const TensorImpl *tensor) {
    return tensor->base->dim_order && tensor->base->dim_order->is_unknown;
}

// False guarantees that the strides, including those of axes of size 1, decrease from the first axis to the last.
static bool may_be_permuted(const TensorImpl *tensor) {
    return tensor->is_permuted || tensor->base->dim_order;
}

// The axes that may have several elements.
static Axes find_long_axes(const Shape *shape) {
    Axes axes = 0;
    for (int axis = 0; axis < shape->rank; axis++)
        axes |= size_is_at_most(shape->sizes[axis], size_constant(shape->sizes[axis]->pool, 1)) ? 0 : AXIS(axis);
    return axes;
}

// The axes of an operand along which its elements differ, by decreasing stride, numbered as in a result of `rank` axes.
typedef struct OperandOrder {
    int count;
    int axes[MAX_RANK];
    bool is_unknown, is_row_major;
} OperandOrder;

// Where two axes both have several elements, their order is the same at all sizes, so estimates of the strides give it.
static OperandOrder sort_operand_axes(Evaluator *e, TensorImpl *operand, int rank) {
    OperandOrder order = {.is_row_major = true};
    const Shape *shape = tensor_shape(operand);
    Axes axes = find_long_axes(shape);
    Size strides[MAX_RANK];
    if (has_unknown_strides(operand) || !compute_strides(e, operand, strides))
        return (OperandOrder){.is_unknown = __builtin_popcount(axes) > 1, .is_row_major = true};
    double estimates[MAX_RANK];
    FOR_EACH_BIT (axis, axes) {
        if (size_is(strides[axis], 0))
            continue;
        double estimate = size_estimate(strides[axis]);
        int i = order.count++;
        for (; i > 0 && estimates[i - 1] <= estimate; i--) {
            order.is_unknown |= estimates[i - 1] == estimate;
            order.is_row_major = false;
            estimates[i] = estimates[i - 1];
            order.axes[i] = order.axes[i - 1];
        }
        estimates[i] = estimate;
        order.axes[i] = (int)axis + rank - shape->rank;
    }
    return order;
}

// PyTorch sorts the result's axes by the strides of the first operand that can tell two of them apart. That is followed
// here if all the operands are row-major, or if the first that has an order has every axis.
static const DimOrder *follow_operands(Evaluator *e, const Shape *shape, TensorImplList operands) {
    Axes long_axes = find_long_axes(shape);
    DimOrder result = {0};
    for (int axis = 0; axis < shape->rank; axis++)
        result.axes[axis] = (int8_t)axis;
    bool is_first = true;
    FOR_EACH (operand, operands) {
        if (__builtin_popcount(long_axes) < 2 || tensor_shape(operand)->rank > shape->rank)
            break;
        OperandOrder order = sort_operand_axes(e, operand, shape->rank);
        if (!order.is_unknown && is_first && order.count == __builtin_popcount(long_axes)) {
            int next = 0;
            FOR_EACH_BIT (axis, long_axes)
                result.axes[axis] = (int8_t)order.axes[next++];
            break;
        }
        if (order.is_unknown || !order.is_row_major)
            return &unknown_order;
        is_first &= order.count < 2;
    }
    return CLONE(e->compiler, result);
}

const DimOrder *infer_dim_order(Evaluator *e, StrideRule rule, const Shape *shape, TensorImplList operands) {
    if (rule == STRIDES_CONTIGUOUS || shape->rank < 2)
        return NULL;
    if (rule == STRIDES_LIKE_INPUT)
        operands.count = MIN(operands.count, 1);
    bool is_permuted = rule == STRIDES_UNKNOWN;
    FOR_EACH (operand, operands)
        is_permuted |= may_be_permuted(operand);
    if (!is_permuted)
        return NULL;
    FOR_EACH (operand, operands)
        if (dtype_is_complex(operand->dtype)) // its axes don't align with those of a real tensor
            return &unknown_order;
    if (rule == STRIDES_LIKE_INPUT || rule == STRIDES_ELEMENTWISE || __builtin_popcount(find_long_axes(shape)) < 2)
        return follow_operands(e, shape, operands);
    return &unknown_order;
}

void forget_strides(TensorImpl *base) {
    base->dim_order = &unknown_order;
}

StrideRule expect_stride_rule(Evaluator *e, Value name) {
    static const char *const names[] = {"default", "elementwise", "input", "contiguous", "unknown"};
    for (int rule = 0; rule < COUNT_OF(names); rule++)
        if (strcmp(expect_text(e, name, "a rule for strides"), names[rule]) == 0)
            return rule;
    refuse(e, "there is no rule for strides named '%s'", name.string->text);
}
