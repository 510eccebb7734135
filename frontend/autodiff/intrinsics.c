// The intrinsics that prelude/gradients.tdsl builds PyTorch's autograd on.
#include "frontend/trace/tensor.h"

#include "frontend/autodiff/backward.h"
#include "frontend/control/aliases.h"
#include "frontend/control/write_log.h"
#include "frontend/state/state.h"

static TapeEntry *history_of(Evaluator *e, Value tensor) {
    return tensor_read(e, expect_elements(e, tensor)).grad_fn;
}

// Gives the mode, and then sets it if there is an argument.
BUILTIN(recording) {
    Value before = bool_value(e->tape.is_recording);
    if (count)
        e->tape.is_recording = evaluate_static_condition(e, arguments[0]);
    return before;
}

BUILTIN(has_history) {
    return bool_value(history_of(e, arguments[0]));
}

BUILTIN(is_leaf) {
    const TapeEntry *history = history_of(e, arguments[0]);
    return bool_value(!history || history->kind == TAPE_LEAF);
}

BUILTIN(set_history) {
    tensor_set_history(e, expect_tensor(e, arguments[0]), evaluate_static_condition(e, arguments[1]));
    return arguments[0];
}

BUILTIN(retain_grad) {
    TapeEntry *history = history_of(e, arguments[0]);
    check_distinct_identity(e, arguments[0].tensor);
    if (history && history->loop != e->tape.loop)
        refuse(e, "call retain_grad() outside the run-time loop or branch, as this tensor was computed");
    if (history)
        history->grad_owner = arguments[0].tensor;
    return NONE;
}

BUILTIN(retains_grad) {
    const TapeEntry *history = history_of(e, arguments[0]);
    return bool_value(history && history->kind != TAPE_LEAF && history->grad_owner);
}

BUILTIN(detach) {
    return copy_optional_axes(tensor_alias(e, expect_elements(e, arguments[0]), builtin->variant), arguments[0]);
}

BUILTIN(set_grad) {
    TensorImpl *tensor = expect_tensor(e, arguments[0]);
    check_changeable(e, tensor->constant && !tensor->heap_tensor, "a tensor");
    check_merged_gradient(e, tensor);
    log_gradient_write(e, tensor);
    tensor->grad = arguments[1];
    tensor->grad_condition = count > 2 && !is_true(arguments[2]) ? number_node(e, arguments[2], DTYPE_BOOL) : NULL;
    tensor->has_initial_grad = false;
    return NONE;
}

// Returns `.grad` and the condition on which it isn't None, which is True unless an earlier call may have left it.
BUILTIN(get_optional_grad) {
    TensorImpl *tensor = expect_tensor(e, arguments[0]);
    check_merged_gradient(e, tensor);
    load_gradient(e, tensor);
    Value pair[] = {tensor->grad.kind ? tensor->grad : NONE,
                    tensor->grad_condition ? number_from_node(tensor->grad_condition) : bool_value(true)};
    return sequence_value(e, VALUE_TUPLE, copy_values(e->compiler, (ValueList){pair, 2, 2}));
}

BUILTIN(mark_state) {
    expect_elements(e, arguments[0])->is_state = true;
    return arguments[0];
}

// Makes a write to the tensor's storage an error with this message, unless that storage outlives the call.
BUILTIN(forbid_writes) {
    TensorImpl *base = expect_elements(e, arguments[0])->base;
    if (!base->parameter && !base->heap_tensor)
        base->write_error = expect_text(e, arguments[1], "a message");
    return NONE;
}

BUILTIN(is_state) {
    return bool_value(expect_elements(e, arguments[0])->is_state);
}

static Value gradient_tensor(Evaluator *e, Traced gradient, DType dtype) {
    return tensor_value(e, traced_copy(&e->tape, gradient), dtype);
}

static GradientList seed_gradients(Evaluator *e, ValueList outputs, ValueList gradients) {
    GradientList seeds = {0};
    VERIFY(e->compiler, outputs.count == gradients.count);
    for (int i = 0; i < outputs.count; i++) {
        Traced output = tensor_read(e, expect_tensor(e, outputs.items[i]));
        VERIFY(e->compiler, output.grad_fn);
        DType held = output.grad_fn->result->dtype;
        Traced seed = operand_as(e, gradients.items[i], outputs.items[i].tensor->dtype, held, &output.node->shape);
        APPEND(e->compiler, seeds, (Gradient){output.grad_fn, seed, .storage_id = i});
    }
    return seeds;
}

static void pair_shared_gradient(Evaluator *e, Map *tensors_by_storage, int storage_id, TensorImpl *gradient,
                                 Value check) {
    TensorImpl *first = MAP_GET(tensors_by_storage, storage_id);
    if (first)
        add_may_alias(e, first, gradient, check, false);
    else
        MAP_PUT(e->compiler, tensors_by_storage, storage_id, gradient);
}

// Takes outputs, their gradients, the inputs, the check for add_may_alias(), and whether the gradients go to `.grad`.
// Gives a dict from input to gradient, for those that have one. With no inputs, it takes every tensor that keeps its
// gradient. The last argument is a dict, which gets the condition of each gradient that is None on some run-time paths.
BUILTIN(backward) {
    GradientList seeds = seed_gradients(e, iterate(e, arguments[0]), iterate(e, arguments[1]));
    ValueList inputs = iterate(e, arguments[2]);
    TapeEntryList requested = {0};
    Map owners = {0};
    FOR_EACH (input, inputs) {
        check_distinct_identity(e, input.tensor);
        APPEND(e->compiler, requested, history_of(e, input));
        VERIFY(e->compiler, LAST(requested));
        MAP_PUT(e->compiler, &owners, LAST(requested)->order, input.tensor);
    }
    GradientList arrived = backpropagate(&e->tape, seeds, requested);
    Value found = new_dict(e);
    Map tensors_by_storage = {0};
    ValueList given = iterate(e, arguments[1]);
    for (int storage_id = 0; storage_id < given.count; storage_id++)
        if (given.items[storage_id].kind == VALUE_TENSOR)
            MAP_PUT(e->compiler, &tensors_by_storage, storage_id, given.items[storage_id].tensor);
    FOR_EACH (gradient, arrived) {
        TensorImpl *owner = MAP_GET(&owners, gradient.entry->order);
        owner = owner ? owner : gradient.entry->grad_owner;
        Value value = gradient_tensor(e, gradient.value, owner->dtype);
        bool is_stored = evaluate_static_condition(e, arguments[4]), is_leaf = gradient.entry->kind == TAPE_LEAF;
        if (!is_stored || (is_leaf && gradient.is_view && owner->grad.kind != VALUE_TENSOR))
            pair_shared_gradient(e, &tensors_by_storage, gradient.storage_id, value.tensor, arguments[3]);
        if (is_stored && is_leaf)
            value.tensor->dim_order =
                infer_dim_order(e, STRIDES_LIKE_INPUT, tensor_shape(owner), (TensorImplList){&owner, 1, 1});
        set_item(e, found, (Value){VALUE_TENSOR, .tensor = owner}, value);
        if (gradient.presence)
            set_item(e, arguments[5], (Value){VALUE_TENSOR, .tensor = owner}, number_from_node(gradient.presence));
    }
    return found;
}

// ---- Functions with their own gradient

// A call, as it was when it was made.
typedef struct CustomCall {
    Evaluator *evaluator;
    Value rule;
    Actuals arguments;
    Value result;
} CustomCall;

static ValueList as_list(const Value *value) {
    return is_sequence(*value) ? value->sequence->items : (ValueList){(Value *)value, 1, 1};
}

static Value in_place_of(Evaluator *e, Value model, ValueList items) {
    if (!is_sequence(model))
        return items.items[0];
    Value sequence = sequence_value(e, model.kind, items);
    sequence.sequence->subclass = model.sequence->subclass;
    return sequence;
}

// Later writes to the tensors leave these as they are.
static ValueList snapshot(Evaluator *e, ValueList values) {
    ValueList kept = {0};
    int to_round = e->unrounded.count;
    FOR_EACH (value, values) {
        bool is_tensor = value.kind == VALUE_TENSOR;
        APPEND(e->compiler, kept,
               is_tensor ? copy_optional_axes(tensor_value(e, tensor_read(e, value.tensor), value.tensor->dtype), value)
                         : value);
    }
    e->unrounded.count = to_round; // a step inside an operation keeps its precision for the way back too
    return kept;
}

static Value incoming_gradients(Evaluator *e, const CustomCall *custom, const Traced *of_results) {
    ValueList results = as_list(&custom->result), gradients = {0};
    for (int i = 0; i < results.count; i++) {
        Value gradient = NONE;
        if (results.items[i].kind == VALUE_TENSOR) {
            const TensorImpl *result = results.items[i].tensor;
            Node *zeros = graph_splat(e->graph, dtype_component(result->dtype), tensor_shape(result), (Scalar){0});
            gradient = gradient_tensor(e, of_results[i].node ? of_results[i] : untraced(zeros), result->dtype);
            copy_optional_axes(gradient, results.items[i]);
        }
        APPEND(e->compiler, gradients, gradient);
    }
    return in_place_of(e, custom->result, gradients);
}

// Sums a rule's gradient over the axes along which its argument was broadcast.
static Traced fit_gradient(Evaluator *e, Value gradient, const Node *argument, bool is_complex, int position) {
    if (gradient.kind != VALUE_TENSOR)
        refuse(e, "the gradient for argument %d must be a tensor or None, not %s", position + 1, describe(e, gradient));
    if (dtype_is_complex(gradient.tensor->dtype) != is_complex)
        refuse(e, "the gradient for argument %d must be %s, not %s", position + 1, is_complex ? "complex" : "real",
               describe(e, gradient));
    Traced value = tensor_read(e, gradient.tensor);
    Shape shape =
        broadcast_shape(e->graph, (TensorType[]){tensor_type(gradient.tensor), {argument->dtype, &argument->shape}}, 2);
    value = traced_broadcast(&e->tape, value, &shape);
    if (!shape_equals(&shape, &argument->shape)) {
        View view = view_broadcast(e->graph->sizes, &argument->shape, &shape);
        value = traced_view_adjoint(&e->tape, value, CLONE(e->compiler, view));
    }
    return traced_cast(&e->tape, value, argument->dtype);
}

static void apply_rule(void *context, const TapeEntry *entry, const Traced *of_results, Traced *of_operands) {
    const CustomCall *custom = context;
    Evaluator *e = custom->evaluator;
    Actuals arguments = {.keywords = custom->arguments.keywords};
    APPEND(e->compiler, arguments.positional, incoming_gradients(e, custom, of_results));
    APPEND(e->compiler, arguments.positional, custom->result);
    FOR_EACH (argument, custom->arguments.positional)
        APPEND(e->compiler, arguments.positional, argument);
    Value returned = call(e, custom->rule, arguments);
    ValueList gradients = as_list(&returned);
    for (int i = 0; i < gradients.count; i++) {
        if (gradients.items[i].kind == VALUE_NONE)
            continue;
        if (i >= entry->operand_count)
            refuse(e, "the gradient rule returned %d gradients for %d arguments", gradients.count,
                   entry->operand_count);
        if (entry->operands[i].grad_fn)
            of_operands[i] = fit_gradient(e, gradients.items[i], entry->operands[i].node,
                                          dtype_is_complex(custom->arguments.positional.items[i].tensor->dtype), i);
    }
}

// A result that the function made keeps its identity, in case the function has saved it.
static Value attach_result(Evaluator *e, Value result, TapeEntry *entry, int position, int first_new_tensor) {
    if (result.kind != VALUE_TENSOR)
        return result;
    Traced value = traced_result(&e->tape, entry, position, tensor_read(e, result.tensor).node);
    if (result.tensor->source || result.tensor->id < first_new_tensor || result.tensor->value.grad_fn)
        return copy_optional_axes(tensor_value(e, value, result.tensor->dtype), result);
    result.tensor->value = value;
    result.tensor->version++;
    return result;
}

static Actuals gather_arguments(Evaluator *e, Value positional, Value keywords) {
    Actuals arguments = {.positional = iterate(e, positional)};
    FOR_EACH (key, keywords.dict->keys) {
        Value value = dict_get(e, keywords.dict, key);
        if (value.kind == VALUE_TENSOR && history_of(e, value))
            refuse(e, "pass '%s' by position, so that the gradient rule can give its gradient", key.string->text);
        APPEND(e->compiler, arguments.keywords, (Keyword){key.string->text, value});
    }
    return arguments;
}

// Takes the function, its rule, a tuple of arguments and a dict of keywords.
BUILTIN(call_with_gradient) {
    Actuals given = gather_arguments(e, arguments[2], arguments[3]);
    Traced *operands = NEW_ARRAY(e->compiler, Traced, given.positional.count);
    for (int i = 0; i < given.positional.count; i++)
        if (given.positional.items[i].kind == VALUE_TENSOR)
            operands[i] = tensor_read(e, given.positional.items[i].tensor);
    CustomCall *custom = NEW(e->compiler, CustomCall);
    *custom = (CustomCall){e, arguments[1], {snapshot(e, given.positional), given.keywords}, NONE};

    int first_new_tensor = e->tensor_count;
    bool was_recording = e->tape.is_recording;
    e->tape.is_recording = false;
    Value result = call(e, arguments[0], given);
    e->tape.is_recording = was_recording;

    ValueList results = copy_values(e->compiler, as_list(&result));
    TapeEntry *entry = tape_call(&e->tape, operands, given.positional.count, results.count, apply_rule, custom);
    for (int i = 0; i < results.count; i++)
        results.items[i] = attach_result(e, results.items[i], entry, i, first_new_tensor);
    custom->result = in_place_of(e, result, snapshot(e, results));
    return in_place_of(e, result, results);
}

const Builtin gradient_builtins[] = {
    {"_recording", recording, 0, 1, 0},
    {"_has_history", has_history, 1, 1, 0},
    {"_is_leaf", is_leaf, 1, 1, 0},
    {"_set_history", set_history, 2, 2, 0},
    {"_retain_grad", retain_grad, 1, 1, 0},
    {"_retains_grad", retains_grad, 1, 1, 0},
    {"_detach", detach, 1, 1, ALIAS_DETACHED},
    {"_data", detach, 1, 1, ALIAS_DATA},
    {"_store_grad", set_grad, 2, 3, 0},
    {"_get_optional_grad", get_optional_grad, 1, 1, 0},
    {"_mark_state", mark_state, 1, 1, 0},
    {"_forbid_writes", forbid_writes, 2, 2, 0},
    {"_is_state", is_state, 1, 1, 0},
    {"_backward", backward, 6, 6, 0},
    {"_call_with_gradient", call_with_gradient, 4, 4, 0},
    {0},
};
