// The forward checks of --check-finite. Those of gradients are in autodiff/backward.c.
//
// As with IEEE 754's exceptions, an operation produces a NaN only if no input has one, and an infinity only if every
// input is finite. So a mask of -inf is not reported, but the softmax of a row that it hides completely is.
#include "frontend/trace/finite.h"

#include "frontend/autodiff/finite.h"

#include <math.h>
#include <string.h>

typedef struct FiniteCheck {
    NodeList inputs;
    bool has_nan_constant, has_infinite_constant;
    const char *outer_operation;
} FiniteCheck;

// Returns NULL unless `value` is a floating-point tensor or a run-time float.
static Node *get_float_node(Evaluator *e, Value value) {
    if (value.kind == VALUE_TENSOR && dtype_is_float(dtype_component(value.tensor->dtype)))
        return graph_cast(tensor_read(e, value.tensor).node, value.tensor->dtype);
    return is_number(value) && number_dtype(value) == DTYPE_F64 ? number_node(e, value, DTYPE_F64) : NULL;
}

static void collect_inputs(Evaluator *e, FiniteCheck *check, Value value, int depth) {
    enum { MAX_DEPTH = 4 }; // of nested sequences, such as torch.tensor() takes
    Node *node = get_float_node(e, value);
    if (node && value.kind != VALUE_TENSOR && node->kind == NODE_SPLAT) {
        check->has_nan_constant |= isnan(node->splat.f) != 0;
        check->has_infinite_constant |= isinf(node->splat.f) != 0;
    } else if (node) {
        APPEND(e->compiler, check->inputs, node);
    }
    for (int i = 0; is_sequence(value) && depth < MAX_DEPTH && i < value.sequence->items.count; i++)
        collect_inputs(e, check, value.sequence->items.items[i], depth + 1);
}

void check_argument_for_nan(Evaluator *e, TensorImpl *tensor, const char *name) {
    Node *node = get_float_node(e, (Value){VALUE_TENSOR, .tensor = tensor});
    if (node)
        add_finite_check(build_has_no_nan(node), format(e->compiler, "the argument '%s' has a NaN", name));
}

void begin_finite_check(Evaluator *e, OperationCall *call, const Frame *frame) {
    FiniteCheck *check = call->finite_check = NEW(e->compiler, FiniteCheck);
    const Definition *definition = call->function->definition;
    FOR_EACH (formal, definition->formals)
        collect_inputs(e, check, table_get(&frame->scope->names, formal.name), 0);
    check->outer_operation = e->tape.checked_operation;
    const char *name = definition->name;
    int length = (int)strlen(name), prefix_length = (int)strspn(name, "_");
    while (prefix_length && length > prefix_length && name[length - 1] == '_')
        length--;
    e->tape.checked_operation = format(e->compiler, "%.*s", length - prefix_length, name + prefix_length);
}

// Adds a check that fails if `test` holds for each of `inputs`, but not for `output`.
static void check_property(Evaluator *e, NodeList inputs, Node *output, Node *(*test)(Node *), const char *violation) {
    Node *is_valid = test(output);
    FOR_EACH (input, inputs)
        is_valid = graph_binary(OP_OR, is_valid, graph_unary(OP_NOT, test(input)));
    add_finite_check(is_valid, format(e->compiler, "%s() produced %s", e->tape.checked_operation, violation));
}

static void check_output(Evaluator *e, const FiniteCheck *check, Value value) {
    Node *output = value.kind == VALUE_TENSOR && !value.tensor->source ? get_float_node(e, value) : NULL;
    FOR_EACH (input, check->inputs)
        output = output == input ? NULL : output;
    if (!output || check->has_nan_constant)
        return;
    check_property(e, check->inputs, output, build_has_no_nan, "a NaN");
    if (!check->has_infinite_constant)
        check_property(e, check->inputs, output, build_is_finite, "an infinity");
}

void end_finite_check(Evaluator *e, const OperationCall *call, Value result) {
    check_output(e, call->finite_check, result);
    for (int i = 0; is_sequence(result) && i < result.sequence->items.count; i++)
        check_output(e, call->finite_check, result.sequence->items.items[i]);
    e->tape.checked_operation = call->finite_check->outer_operation;
}
