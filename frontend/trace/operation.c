// What happens around a call of one of the library's operations, so that its results look as PyTorch's do.
#include "frontend/trace/finite.h"

static void collect_tensors(Evaluator *e, Value value, TensorImplList *tensors) {
    if (value.kind == VALUE_TENSOR)
        APPEND(e->compiler, *tensors, value.tensor);
    for (int i = 0; is_sequence(value) && i < value.sequence->items.count; i++)
        if (value.sequence->items.items[i].kind == VALUE_TENSOR)
            APPEND(e->compiler, *tensors, value.sequence->items.items[i].tensor);
}

void begin_operation(Evaluator *e, OperationCall *call, Frame *frame, bool has_out) {
    const Closure *function = frame->function;
    *call = (OperationCall){.function = function, .outer = frame->operation, .stride_rule = function->stride_rule};
    call->operands = (TensorImplList){call->few_operands, 0, COUNT_OF(call->few_operands)};
    FOR_EACH (formal, function->definition->formals)
        collect_tensors(e, table_get(&frame->scope->names, formal.name), &call->operands);
    if (call->operands.count == 1 && call->operands.items[0]->optional_axes && !has_out)
        call->has_optional_batch = release_optional_axes(e, function, frame->scope);
    if (e->checks_finite && !call->outer)
        begin_finite_check(e, call, frame);
    call->first_tensor_id = e->tensor_count;
    call->rearrangement_count = e->rearrangement_count;
    frame->operation = call;
}

static Value finish_result(Evaluator *e, const OperationCall *call, Value result) {
    if (result.kind != VALUE_TENSOR)
        return result;
    TensorImpl *tensor = result.tensor;
    bool has_new_storage = tensor->base->id >= call->first_tensor_id;
    // A view of storage that nothing else can see is a tensor of its own.
    if (has_new_storage && (tensor->alias_kind == ALIAS_VIEW || tensor->alias_kind == ALIAS_NO_GRAD) &&
        !tensor->base->may_aliases.count)
        result = copy_optional_axes(tensor_value(e, tensor_read(e, tensor), tensor->dtype), result);
    if (result.tensor->id >= call->first_tensor_id)
        result.tensor->producer_op_name = call->function->definition->name;
    if (has_new_storage && !call->outer && !result.tensor->base->dim_order) {
        bool is_elementwise =
            call->stride_rule == STRIDES_DEFAULT && e->rearrangement_count == call->rearrangement_count;
        result.tensor->base->dim_order = infer_dim_order(e, is_elementwise ? STRIDES_ELEMENTWISE : call->stride_rule,
                                                         tensor_shape(result.tensor->base), call->operands);
    }
    return call->has_optional_batch ? with_optional_axes(e, result, result.tensor->optional_axes | AXIS(0)) : result;
}

Value end_operation(Evaluator *e, const OperationCall *call, Value result) {
    for (int i = 0; result.kind == VALUE_TUPLE && i < result.sequence->items.count; i++)
        result.sequence->items.items[i] = finish_result(e, call, result.sequence->items.items[i]);
    result = finish_result(e, call, result);
    if (call->finite_check)
        end_finite_check(e, call, result);
    return result;
}
