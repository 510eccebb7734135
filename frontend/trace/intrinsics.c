// The intrinsics that compute: the graph's primitives, as the library calls them. library/README.md describes each.
#include "frontend/trace/tensor.h"

#include "frontend/control/write_log.h"
#include "frontend/trace/promote.h"
#include "passes/graph/fold_constants.h"

#include <string.h>

static PromotionCategory standing_of(Value value) {
    if (value.kind != VALUE_TENSOR)
        return STANDING_NUMBER;
    return tensor_shape(value.tensor)->rank ? STANDING_TENSOR : STANDING_SCALAR_TENSOR;
}

// With `drops_optional_axes`, a tensor whose axes are all optional counts as 0-d.
static DType promote_values(Evaluator *e, const Value *values, int count, bool drops_optional_axes) {
    Promotion promotion = {0};
    for (int i = 0; i < count; i++) {
        const TensorImpl *tensor = is_number(values[i]) ? NULL : expect_elements(e, values[i]);
        if (tensor && dtype_is_complex(tensor->dtype))
            refuse(e, "expected a real tensor, not %s", describe(e, values[i]));
        bool is_scalar = tensor && drops_optional_axes && tensor->optional_axes == AXIS(tensor_shape(tensor)->rank) - 1;
        promotion_add(&promotion, tensor ? tensor->dtype : number_dtype(values[i]),
                      is_scalar ? STANDING_SCALAR_TENSOR : standing_of(values[i]));
    }
    return promotion_result(&promotion);
}

static DType common_dtype(Evaluator *e, const Value *values, int count) {
    DType dtype = promote_values(e, values, count, false);
    if (promote_values(e, values, count, true) != dtype)
        for (int i = 0; i < count; i++)
            require_optional_axes(e, values[i]);
    return dtype;
}

BUILTIN(cast) {
    DType dtype = expect_dtype(e, arguments[1]);
    if (is_number(arguments[0]))
        return tensor_value(e, untraced(number_node(e, arguments[0], dtype)), dtype);
    TensorImpl *tensor = expect_elements(e, arguments[0]);
    Traced value = tensor_read(e, tensor);
    bool is_copy = tensor->dtype == dtype || value.node->dtype == dtype;
    value = is_copy ? traced_copy(&e->tape, value) : traced_cast(&e->tape, value, dtype);
    return copy_optional_axes(tensor_value(e, value, dtype), arguments[0]);
}

BUILTIN(bitcast) {
    TensorImpl *tensor = expect_elements(e, arguments[0]);
    DType dtype = expect_dtype(e, arguments[1]);
    if (dtype_bytes(dtype) != dtype_bytes(tensor->dtype))
        refuse(e, "cannot view %s as %s, whose elements have another size", describe(e, arguments[0]),
               dtype_name(dtype));
    return copy_optional_axes(tensor_bitcast(e, tensor, dtype), arguments[0]);
}

static bool is_for_floats(Op op) {
    return op_has_trait(op, TRAIT_FLOAT_ONLY) && !op_has_trait(op, TRAIT_ROUNDING);
}

static bool is_for_integers(Op op) {
    return op_has_trait(op, TRAIT_BITWISE | TRAIT_SHIFT);
}

// Whether the operation leaves every value of the dtype as it is.
static bool is_identity(Op op, DType dtype) {
    return (op_has_trait(op, TRAIT_ROUNDING) && !dtype_is_float(dtype)) || (op == OP_ABS && dtype == DTYPE_BOOL);
}

static Op adapt_to_dtype(Evaluator *e, Op op, DType dtype) {
    if (is_for_integers(op) && dtype_is_float(dtype))
        refuse(e, "bitwise operations are for integers and bools, not %s", dtype_name(dtype));
    if (dtype != DTYPE_BOOL)
        return op;
    if (op == OP_NEG || op == OP_SUB)
        refuse(e, "bool tensors cannot be negated or subtracted; use ~ or ^, or cast them");
    if (op == OP_DIV || op == OP_REM || op_has_trait(op, TRAIT_SHIFT))
        refuse(e, "this operation is not for bool tensors; cast them");
    return op == OP_ADD ? OP_OR : op == OP_MUL ? OP_AND : op;
}

BUILTIN(pointwise) {
    Op op = builtin->variant;
    int first = op == OP_SELECT;
    DType dtype = common_dtype(e, arguments + first, count - first);
    if (is_for_floats(op) && !dtype_is_float(dtype))
        dtype = DTYPE_F32;
    if (is_identity(op, dtype))
        return cast(e, builtin, (Value[]){arguments[0], dtype_value(dtype)}, 2);
    op = adapt_to_dtype(e, op, dtype);

    Shape shape = common_shape(e, arguments, count);
    DType working = dtype_widened(dtype);
    Traced operands[3] = {0};
    if (first)
        operands[0] = operand_as(e, arguments[0], DTYPE_BOOL, DTYPE_BOOL, &shape);
    for (int i = first; i < count; i++) {
        // As in PyTorch, arithmetic does not round a scalar to half precision first.
        bool stays_wide = standing_of(arguments[i]) != STANDING_TENSOR && !op_is_comparison(op);
        operands[i] = operand_as(e, arguments[i], stays_wide ? working : dtype, working, &shape);
    }
    if (op_is_comparison(op))
        dtype = working = DTYPE_BOOL;
    Value result = tensor_value(e, traced_pointwise(&e->tape, op, working, operands), dtype);
    result.tensor->optional_axes = broadcast_optional_axes(e, arguments, count, shape.rank);
    return result;
}

BUILTIN(result_type) {
    return dtype_value(common_dtype(e, arguments, count));
}

static Value shape_value(Evaluator *e, const Shape *shape) {
    ValueList sizes = {0};
    for (int axis = 0; axis < shape->rank; axis++)
        APPEND(e->compiler, sizes, size_value(shape->sizes[axis]));
    Value tuple = sequence_value(e, VALUE_TUPLE, sizes);
    tuple.sequence->subclass = e->classes[CLASS_SHAPE];
    return tuple;
}

BUILTIN(broadcast) {
    for (int i = 0; i < count; i++)
        require_optional_axes(e, arguments[i]);
    Shape shape = common_shape(e, arguments, count);
    return shape_value(e, &shape);
}

BUILTIN(match) {
    if (!sizes_may_match(expect_size(e, arguments[0], "a size"), expect_size(e, arguments[1], "a size")))
        return bool_value(false);
    return number_binary(e, OPERATOR_EQ, arguments[0], arguments[1]);
}

// Whether an axis of the first size can be broadcast to the second.
BUILTIN(broadcasts) {
    Size source = expect_size(e, arguments[0], "a size"), target = expect_size(e, arguments[1], "a size");
    if (source == target || size_equal(source, size_constant(source->pool, 1)))
        return bool_value(true);
    Size margin = get_stretch_margin(source, target);
    return margin ? condition_nonnegative(e, margin) : match(e, builtin, arguments, count);
}

// ---- Sources

// The elements of nested lists, in row-major order.
static void flatten_data(Evaluator *e, Value data, const Shape *shape, int axis, ValueList *elements) {
    if (is_sequence(data) != (axis < shape->rank))
        refuse(e, "the data is ragged: at dim %d, expected %s but found %s", axis,
               is_sequence(data) ? "a number"
                                 : format(e->compiler, "a list of length %s", size_string(shape->sizes[axis])),
               describe(e, data));
    if (is_sequence(data)) {
        ValueList items = iterate(e, data);
        if (!size_is(shape->sizes[axis], items.count))
            refuse(e, "the data is ragged: at dim %d, expected a list of length %s but found one of length %d", axis,
                   size_string(shape->sizes[axis]), items.count);
        FOR_EACH (item, items)
            flatten_data(e, item, shape, axis + 1, elements);
        return;
    }
    bool is_scalar = data.kind == VALUE_TENSOR &&
                     size_is(shape_count_elements(e->graph->sizes, tensor_shape(expect_tensor(e, data))), 1);
    if (!is_number(data) && !is_scalar)
        refuse(e, "the data of a tensor must be numbers, not %s%s", describe(e, data),
               data.kind == VALUE_TENSOR ? "; use torch.stack" : "");
    APPEND(e->compiler, *elements, data);
}

static DType infer_dtype(ValueList elements) {
    Promotion promotion = {0};
    FOR_EACH (element, elements) {
        DType dtype = is_number(element) ? number_dtype(element) : element.tensor->dtype;
        bool is_python_float = element.kind != VALUE_TENSOR && dtype == DTYPE_F64 && !element.is_numpy;
        promotion_add(&promotion, is_python_float ? DTYPE_F32 : dtype, STANDING_TENSOR);
    }
    return elements.count ? promotion_result(&promotion) : DTYPE_F32;
}

// The constants make a literal, and each other element is selected into its place.
static Node *build_vector(Evaluator *e, ValueList elements, DType dtype) {
    Shape flat = {1, {size_constant(e->graph->sizes, elements.count)}};
    void *bytes = allocate(e->compiler, elements.count, dtype_bytes(dtype));
    for (int i = 0; i < elements.count; i++) {
        Value element = elements.items[i];
        if (is_constant_number(element))
            scalar_store(dtype, bytes, i,
                         element.kind == VALUE_FLOAT ? scalar_from_float(dtype, element.real)
                                                     : scalar_from_int(dtype, element.integer));
    }
    Node *vector = graph_literal(e->graph, dtype, &flat, bytes);
    for (int i = 0; i < elements.count; i++) {
        Value element = elements.items[i];
        if (is_constant_number(element))
            continue;
        Node *scalar = number_node(e, is_number(element) ? element : tensor_number(e, element.tensor), dtype);
        View place = view_select(&flat, 0, size_constant(e->graph->sizes, i));
        vector =
            graph_select(graph_condition_mask(e->graph, &place.backward), graph_view(scalar, &place.backward), vector);
    }
    return vector;
}

BUILTIN(tensor) {
    Shape shape = {0};
    for (Value part = arguments[0]; is_sequence(part);) {
        ValueList items = part.sequence->items;
        shape_append(&shape, size_constant(e->graph->sizes, items.count));
        part = items.count ? items.items[0] : NONE;
    }
    ValueList elements = {0};
    flatten_data(e, arguments[0], &shape, 0, &elements);
    DType dtype = arguments[1].kind == VALUE_NONE ? infer_dtype(elements) : expect_dtype(e, arguments[1]);
    Node *vector = build_vector(e, elements, dtype);
    View view = view_reshape(e->graph->sizes, &vector->shape, &shape);
    return tensor_value(e, untraced(graph_view(vector, &view.forward)), dtype);
}

BUILTIN(tabulate) {
    IndexMap map = {.domain = expect_shape(e, arguments[0])};
    e->rearrangement_count++;
    Value indices[MAX_RANK];
    for (int axis = 0; axis < map.domain.rank; axis++)
        indices[axis] = size_value(size_index(axis, map.domain.sizes[axis]));
    Value element = call_with(e, arguments[1], indices, map.domain.rank);
    if (element.kind == VALUE_CONDITION) {
        map.conditions = *element.condition;
        return tensor_value(e, untraced(graph_condition_mask(e->graph, &map)), DTYPE_BOOL);
    }
    Node *node = graph_index(e->graph, &map.domain, expect_size(e, element, "an element"));
    return tensor_value(e, untraced(graph_cast(node, number_dtype(element))), number_dtype(element));
}

BUILTIN(random_state) {
    if (e->is_exported && !e->seed && e->top_level_seed) {
        if (!size_is_constant(e->top_level_seed))
            refuse_foreign(e);
        int64_t state[] = {e->top_level_seed->constant, e->top_level_offset};
        e->graph->top_level_random_state = duplicate(e->compiler, state, COUNT_OF(state), sizeof *state);
    }
    ValueList both = {0};
    APPEND(e->compiler, both, tensor_value(e, untraced(e->seed ? e->seed : graph_random_state(e->graph)), DTYPE_I64));
    // As data, rather than an immediate operand, the count leaves the kernels of a model's layers in one class.
    int32_t key_offset[] = {0, (int32_t)e->draw_count++};
    Node *offset = graph_literal(e->graph, DTYPE_I32, &(Shape){1, {size_constant(e->graph->sizes, 2)}},
                                 duplicate(e->compiler, key_offset, COUNT_OF(key_offset), sizeof *key_offset));
    APPEND(e->compiler, both, tensor_value(e, untraced(offset), DTYPE_I32));
    return sequence_value(e, VALUE_TUPLE, both);
}

BUILTIN(seed) {
    Value state[] = {arguments[0], int_value(0)};
    Size size = expect_size(e, arguments[0], "a seed");
    check_outside_region(e, true, "set the seed");
    if (!e->is_exported)
        e->top_level_seed = size;
    e->seed = build_vector(e, (ValueList){state, 2, 2}, DTYPE_I64);
    e->draw_count = 0;
    e->is_script |= !e->is_exported;
    return NONE;
}

// ---- Indexing, reductions and sorting

// Broadcasts the indices together, and with `values` unless it is ABSENT. Returns their shape.
static Shape expect_indices(Evaluator *e, Value given, int rank, Value values, Node **indices) {
    ValueList all = copy_values(e->compiler, iterate(e, given));
    if (all.count != rank)
        refuse(e, "a tensor with %d dimensions needs as many indices, not %d", rank, all.count);
    if (values.kind)
        APPEND(e->compiler, all, values);
    FOR_EACH (operand, all)
        require_optional_axes(e, operand);
    Shape shape = common_shape(e, all.items, all.count);
    for (int axis = 0; axis < rank; axis++)
        indices[axis] = operand_as(e, all.items[axis], DTYPE_I64, DTYPE_I64, &shape).node;
    return shape;
}

BUILTIN(gather) {
    TensorImpl *source = expect_tensor(e, arguments[0]);
    Node *indices[MAX_RANK] = {0};
    Shape shape = expect_indices(e, arguments[1], tensor_shape(source)->rank, ABSENT, indices);
    return tensor_value(e, traced_gather(&e->tape, tensor_read(e, source), &shape, indices), source->dtype);
}

BUILTIN(scatter) {
    TensorImpl *base = expect_tensor(e, arguments[0]);
    Node *indices[MAX_RANK] = {0};
    Shape shape = expect_indices(e, arguments[2], tensor_shape(base)->rank, arguments[1], indices);
    bool accumulates = evaluate_static_condition(e, arguments[3]);
    // A sum of bools is whether their count is above zero.
    DType working = !accumulates ? base->dtype : base->dtype == DTYPE_BOOL ? DTYPE_I64 : dtype_widened(base->dtype);
    Traced old = traced_cast(&e->tape, tensor_read(e, base), working);
    Traced values = operand_as(e, arguments[1], base->dtype, working, &shape);
    Traced result = traced_scatter(&e->tape, old, values, indices, accumulates);
    return tensor_value(e, base->dtype == DTYPE_BOOL ? traced_cast(&e->tape, result, DTYPE_BOOL) : result, base->dtype);
}

BUILTIN(scatter_max) {
    const Shape *result_shape = tensor_shape(expect_tensor(e, arguments[0]));
    DType dtype = expect_tensor(e, arguments[1])->dtype;
    if (dtype != DTYPE_I32 && dtype != DTYPE_I64)
        refuse(e, "_scatter_max takes i32 or i64 values, not %s", describe(e, arguments[1]));
    Node *indices[MAX_RANK] = {0};
    Shape shape = expect_indices(e, arguments[2], result_shape->rank, arguments[1], indices);
    Node *values = operand_as(e, arguments[1], dtype, dtype, &shape).node;
    return tensor_value(e, untraced(graph_scatter_max(result_shape, values, indices)), dtype);
}

static Op expect_reduction(Evaluator *e, Value name, DType dtype) {
    static const Op reductions[] = {OP_ADD, OP_MUL, OP_MAX, OP_MIN, OP_MAX_NUM};
    for (int i = 0; i < COUNT_OF(reductions); i++)
        if (strcmp(expect_text(e, name, "a reduction"), op_info[reductions[i]].name) == 0)
            return dtype != DTYPE_BOOL || i >= 2 ? reductions[i] : reductions[i + 2];
    refuse(e, "there is no reduction '%s'", name.string->text);
}

static Traced read_widened(Evaluator *e, TensorImpl *tensor) {
    return traced_cast(&e->tape, tensor_read(e, tensor), dtype_widened(tensor->dtype));
}

BUILTIN(reduce) {
    TensorImpl *source = expect_tensor(e, arguments[1]);
    ValueList given = iterate(e, arguments[2]);
    Axes axes = 0;
    FOR_EACH (axis, given)
        axes |= AXIS(expect_axis(e, axis, tensor_shape(source)->rank));
    Op op = expect_reduction(e, arguments[0], source->dtype);
    return tensor_value(e, traced_reduce(&e->tape, op, read_widened(e, source), axes), source->dtype);
}

BUILTIN(scan) {
    TensorImpl *source = expect_tensor(e, arguments[1]);
    Op op = expect_reduction(e, arguments[0], source->dtype);
    if (op != OP_ADD && op != OP_MUL && (op != OP_MAX || source->dtype == DTYPE_BOOL))
        refuse(e, "there is no such running reduction of %s", describe(e, arguments[1]));
    int axis = expect_axis(e, arguments[2], tensor_shape(source)->rank);
    return tensor_value(e, traced_scan(&e->tape, op, read_widened(e, source), axis), source->dtype);
}

BUILTIN(sort) {
    Node *keys = tensor_read(e, expect_tensor(e, arguments[0])).node;
    return tensor_value(e, untraced(graph_sort(keys, expect_size(e, arguments[1], "a count"))), DTYPE_I64);
}

BUILTIN(computed_size) {
    Node *value = tensor_read(e, expect_tensor(e, arguments[0])).node;
    return size_value(graph_computed_size(value, expect_size(e, arguments[1], "a size")));
}

BUILTIN(evaluate_constant) {
    TensorImpl *tensor = expect_tensor(e, arguments[0]);
    return tensor_value(e, untraced(fold_constant(tensor_read(e, tensor).node)), tensor->dtype);
}

// ---- Attributes

BUILTIN(number) {
    return is_number(arguments[0]) ? arguments[0] : tensor_number(e, expect_tensor(e, arguments[0]));
}

// A tensor's type can be read without reading its values, unless it is from the top level and has to be adopted.
static TensorImpl *expect_type(Evaluator *e, Value value) {
    bool is_local = value.kind == VALUE_TENSOR && value.tensor->value.node->graph == e->graph;
    return is_local ? value.tensor : expect_elements(e, value);
}

BUILTIN(shape_of) {
    TensorImpl *tensor = expect_type(e, arguments[0]);
    require_optional_axes(e, arguments[0]);
    if (!tensor->shape.kind) {
        Shape shape = tensor_get_logical_shape(tensor);
        tensor->shape = shape_value(e, &shape);
    }
    return tensor->shape;
}

BUILTIN(dtype_of) {
    return dtype_value(expect_type(e, arguments[0])->dtype);
}

BUILTIN(is_float) {
    return bool_value(dtype_is_float(expect_dtype(e, arguments[0])));
}

BUILTIN(item_size) {
    return int_value(dtype_bytes(expect_dtype(e, arguments[0])));
}

// The scalar operations come after these two, so that those are found in their place.
const Builtin tensor_builtins[] = {
    {"_cast", cast, 2, 2, 0},
    {"_bitcast", bitcast, 2, 2, 0},
#define X(NAME, name, operands, cost, traits) {"_" #name, pointwise, operands, operands, OP_##NAME},
    SCALAR_OPS(X)
#undef X
        {"_result_type", result_type, 1, ANY_NUMBER, 0},
    {"_broadcast_shape", broadcast, 0, ANY_NUMBER, 0},
    {"_match", match, 2, 2, 0},
    {"_broadcasts", broadcasts, 2, 2, 0},
    {"_tensor", tensor, 2, 2, 0},
    {"_tabulate", tabulate, 2, 2, 0},
    {"_random", random_state, 0, 0, 0},
    {"_seed", seed, 1, 1, 0},
    {"_gather", gather, 2, 2, 0},
    {"_scatter", scatter, 4, 4, 0},
    {"_reduce", reduce, 3, 3, 0},
    {"_scatter_max", scatter_max, 3, 3, 0},
    {"_scan", scan, 3, 3, 0},
    {"_sort", sort, 2, 2, 0},
    {"_computed_size", computed_size, 2, 2, 0},
    {"_evaluate_constant", evaluate_constant, 1, 1, 0},
    {"_number", number, 1, 1, 0},
    {"_shape_of", shape_of, 1, 1, 0},
    {"_dtype_of", dtype_of, 1, 1, 0},
    {"_is_float", is_float, 1, 1, 0},
    {"_item_size", item_size, 1, 1, 0},
    {0},
};
