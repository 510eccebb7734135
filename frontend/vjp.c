// The backward pass of an exported function. Each order of derivative differentiates the results of the previous one.
#include "frontend/vjp.h"

#include "frontend/trace/tensor.h"

#include <string.h>

static bool is_requested(const Evaluator *e, const char *name) {
    FOR_EACH (names, e->options->backward.derivatives)
        FOR_EACH (requested, names)
            if (strcmp(requested, name) == 0)
                return true;
    return false;
}

static bool is_differentiable(Value value) {
    return value.kind == VALUE_TENSOR ? dtype_is_float(dtype_component(value.tensor->dtype))
                                      : number_dtype(value) == DTYPE_F64;
}

static void add_input(Vjp *vjp, const char *name, Value tensor) {
    table_set(vjp->evaluator->compiler, &vjp->inputs, name, tensor);
    if (is_requested(vjp->evaluator, name))
        tensor_set_history(vjp->evaluator, tensor.tensor, true);
}

static const Parameter *find_parameter(const Graph *graph, const char *name) {
    for (int i = 0; i < graph->parameters.count; i++)
        if (strcmp(graph->parameters.items[i].name, name) == 0)
            return &graph->parameters.items[i];
    return NULL;
}

Vjp vjp_begin(Evaluator *e, const Graph *primal, LeafParameterList leaves) {
    Vjp vjp = {.evaluator = e};
    for (LeafParameter *leaf = leaves.items; leaf && leaf < leaves.items + leaves.count; leaf++) {
        const Parameter *parameter = find_parameter(primal, leaf->name);
        if (!parameter || leaf->value.kind != VALUE_TENSOR || !is_differentiable(leaf->value))
            continue;
        add_input(&vjp, leaf->name, leaf->value);
        if (parameter->update && is_requested(e, leaf->name)) // a leaf that requires a gradient can't be written
            leaf->value =
                tensor_value(e, traced_copy(&e->tape, tensor_read(e, leaf->value.tensor)), leaf->value.tensor->dtype);
        if (parameter->is_written_in_grad_mode)
            APPEND(e->compiler, vjp.written, leaf->value);
    }
    return vjp;
}

// A parameter can't have a computed size, so the gradient of such an output is flat, with a run-time size of its own.
static Value add_gradient_parameter(Vjp *vjp, const char *name, Value output) {
    Evaluator *e = vjp->evaluator;
    DType dtype = output.kind == VALUE_TENSOR ? output.tensor->dtype : DTYPE_F64;
    Shape shape = output.kind == VALUE_TENSOR ? *tensor_shape(output.tensor) : (Shape){0};
    if (shape_has_computed_size(&shape)) {
        Symbol length = {.name = format(e->compiler, "%s_length", name), .max = SIZE_LIMIT, .hint = 1024};
        APPEND(e->compiler, e->graph->dims, size_symbol(e->graph->sizes, length));
        shape = shape_add_component_axis(e->graph->sizes, dtype, &(Shape){1, {LAST(e->graph->dims)}});
    }
    APPEND(e->compiler, e->graph->parameters,
           (Parameter){name, PARAMETER_TENSOR, dtype_component(dtype), shape, .is_complex = dtype_is_complex(dtype)});
    Value gradient = tensor_value(e, untraced(graph_parameter(e->graph, e->graph->parameters.count - 1)), dtype);
    add_input(vjp, name, gradient);
    return gradient;
}

static ValueList differentiate_outputs(Vjp *vjp, ValueList outputs, int order) {
    Evaluator *e = vjp->evaluator;
    const BackwardRequest *request = &e->options->backward;
    ValueList pairs = {0}, inputs = {0};
    FOR_EACH (name, request->derivatives.items[order - 1]) {
        APPEND(e->compiler, inputs, table_get(&vjp->inputs, name));
        if (!LAST(inputs).kind)
            fail(e->compiler, "--backward: '%s' is not a floating-point tensor parameter of %s()", name,
                 request->function);
    }
    FOR_EACH (output, outputs) {
        if (!is_differentiable(output))
            continue;
        const char *name = format(e->compiler, "grad%d_%d", order, pairs.count);
        while (find_parameter(e->graph, name))
            name = format(e->compiler, "%s_", name);
        Value pair[] = {output, add_gradient_parameter(vjp, name, output)};
        APPEND(e->compiler, pairs, sequence_value(e, VALUE_TUPLE, copy_values(e->compiler, (ValueList){pair, 2, 2})));
    }
    return iterate(e, CALL(e, from_prelude(e, "_compute_parameter_gradients"), sequence_value(e, VALUE_TUPLE, pairs),
                           sequence_value(e, VALUE_TUPLE, inputs), bool_value(order < request->derivatives.count)));
}

ValueList vjp_finish(Vjp *vjp, ValueList results) {
    Evaluator *e = vjp->evaluator;
    FOR_EACH (tensor, vjp->written)
        APPEND(e->compiler, results, tensor);
    e->tape.is_recording = true;
    for (int order = 1; order <= e->options->backward.derivatives.count; order++)
        results = differentiate_outputs(vjp, results, order);
    return results;
}
