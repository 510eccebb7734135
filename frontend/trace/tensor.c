// Storage, views and writes.
#include "frontend/trace/tensor.h"

#include "frontend/control/aliases.h"
#include "frontend/control/write_log.h"
#include "frontend/state/state.h"
#include "frontend/trace/vmap.h"
#include "passes/graph/fold_constants.h"

#include <string.h>

void check_capacity(Evaluator *e, DType dtype, const Shape *shape) {
    double bytes = dtype_bytes(dtype_component(dtype));
    for (int axis = 0; axis < shape->rank; axis++)
        bytes *= size_is_constant(shape->sizes[axis]) ? (double)MAX(shape->sizes[axis]->constant, 1) : 1;
    if (bytes >= (double)SIZE_LIMIT)
        refuse(e, "the shape %s is too large: a tensor must be under 2**60 bytes",
               strchr(type_string(e->compiler, dtype, shape), '['));
}

static Value new_tensor(Evaluator *e, TensorImpl tensor) {
    check_capacity(e, tensor.dtype, tensor_shape(&tensor));
    tensor.id = e->tensor_count++;
    return (Value){VALUE_TENSOR, .tensor = CLONE(e->compiler, tensor)};
}

Value tensor_value(Evaluator *e, Traced value, DType dtype) {
    Value made = new_tensor(e, (TensorImpl){.dtype = dtype, .value = value, .alias_kind = ALIAS_DETACHED});
    made.tensor->base = made.tensor;
    made.tensor->batch = e->batch;
    if (value.node->dtype != dtype_component(dtype))
        APPEND(e->compiler, e->unrounded, made.tensor);
    return made;
}

// A tensor's history is kept up whatever the mode in which it is looked at.
static Tape *start_recording(Evaluator *e, bool is_recording, bool *was_recording) {
    *was_recording = e->tape.is_recording;
    e->tape.is_recording = is_recording;
    return &e->tape;
}

static Node *reinterpret_bits(Node *node, DType dtype) {
    return graph_pointwise(OP_BITCAST, dtype_component(dtype), &node);
}

static bool have_same_component(const TensorImpl *a, const TensorImpl *b) {
    return dtype_component(a->dtype) == dtype_component(b->dtype);
}

static void refresh(Evaluator *e, TensorImpl *tensor) {
    log_tensor_write(e, tensor);
    bool has_new_history = tensor->alias_kind == ALIAS_VIEW && tensor->source_history != tensor->source->value.grad_fn;
    bool was_recording = false;
    Tape *tape = start_recording(e, has_new_history, &was_recording);
    Traced now = tensor->view ? traced_view(tape, tensor->source->value, tensor->view) : tensor->source->value;
    tape->is_recording = was_recording;
    if (!have_same_component(tensor, tensor->source))
        now.node = reinterpret_bits(now.node, tensor->dtype);
    TapeEntry *old_history = tensor->value.grad_fn;
    if (has_new_history && old_history && now.grad_fn) { // retain_grad() follows the tensor
        now.grad_fn->grad_owner = old_history->grad_owner;
        old_history->grad_owner = NULL;
    }
    tensor->value = (Traced){now.node, has_new_history ? now.grad_fn : tensor->value.grad_fn};
    tensor->source_history = tensor->source->value.grad_fn;
    tensor->version = tensor->base->version;
}

static void bring_up_to_date(Evaluator *e, TensorImpl *tensor) {
    TensorImplList stale = {0};
    for (TensorImpl *t = tensor; t->version != t->base->version; t = t->source)
        APPEND(e->compiler, stale, t);
    count_steps(e, stale.count);
    while (stale.count)
        refresh(e, stale.items[--stale.count]);
}

void tensor_copy_identity(TensorImpl *tensor, const TensorImpl *source) {
    tensor->id = source->id;
    tensor->instance = source->instance;
    tensor->is_state = source->is_state;
    tensor->heap_tensor = source->heap_tensor;
    tensor->grad = source->grad;
    tensor->has_initial_grad = source->has_initial_grad;
    tensor->grad_condition = source->grad_condition;
}

// Makes a tensor from the top level a constant of this function.
static void adopt(Evaluator *e, TensorImpl *tensor) {
    TensorImpl old = *tensor;
    const Constant *constant = old.constant ? old.constant : compute_constant(e, old.value);
    bool is_contiguous = !old.is_permuted && !old.base->dim_order;
    *tensor = (TensorImpl){.dtype = old.dtype,
                           .value = untraced(constant_node(e, constant)),
                           .base = tensor,
                           .alias_kind = ALIAS_DETACHED,
                           .constant = constant};
    tensor_copy_identity(tensor, &old);
    if (!is_contiguous)
        forget_strides(tensor);
}

Traced tensor_read(Evaluator *e, TensorImpl *tensor) {
    if (tensor->value.node->graph != e->graph) {
        SuspendedRegions suspended = suspend_regions(e);
        if (!load_state_tensor(e, tensor))
            adopt(e, tensor);
        resume_regions(e, suspended);
    }
    check_merge_hazard(e, tensor->base);
    check_alias_hazards(e, tensor->base);
    bring_up_to_date(e, tensor);
    check_not_escaped(e, tensor);
    return tensor->value;
}

void refresh_views(Evaluator *e) {
    FOR_EACH (view, e->views)
        bring_up_to_date(e, view);
}

static Value new_alias(Evaluator *e, TensorImpl *source, const View *view, AliasKind link, DType dtype) {
    tensor_read(e, source);
    TensorImpl alias = {.id = e->tensor_count,
                        .dtype = dtype,
                        .base = source->base,
                        .source = source,
                        .alias_kind = link,
                        .view = view};
    alias.is_permuted = source->is_permuted;
    refresh(e, &alias);
    Value made = new_tensor(e, alias);
    APPEND(e->compiler, source->base->aliases, made.tensor);
    if (!e->is_exported)
        APPEND(e->compiler, e->views, made.tensor);
    return made;
}

Value tensor_view(Evaluator *e, TensorImpl *source, View view) {
    check_capacity(e, source->dtype, &view.forward.domain);
    AliasKind link = e->tape.is_recording ? ALIAS_VIEW : ALIAS_NO_GRAD;
    return new_alias(e, source, CLONE(e->compiler, view), link, source->dtype);
}

Value tensor_alias(Evaluator *e, TensorImpl *source, AliasKind link) {
    return new_alias(e, source, NULL, link, source->dtype);
}

Value tensor_reinterpret(Evaluator *e, TensorImpl *source, DType dtype) {
    return new_alias(e, source, NULL, e->tape.is_recording ? ALIAS_VIEW : ALIAS_NO_GRAD, dtype);
}

static void round_base(Evaluator *e, TensorImpl *base) {
    if (base->value.node->dtype == dtype_component(base->dtype))
        return;
    bool was_recording = false;
    base->value = traced_cast(start_recording(e, true, &was_recording), base->value, base->dtype);
    e->tape.is_recording = was_recording;
    base->version++;
}

Value tensor_bitcast(Evaluator *e, TensorImpl *source, DType dtype) {
    round_base(e, source->base);
    return new_alias(e, source, NULL, ALIAS_DETACHED, dtype);
}

void round_for_user(Evaluator *e) {
    FOR_EACH (tensor, e->unrounded)
        round_base(e, tensor);
    e->unrounded.count = 0;
}

Value tensor_number(Evaluator *e, TensorImpl *tensor) {
    if (dtype_is_complex(tensor->dtype))
        refuse(e, "expected a real number, not a %s tensor", dtype_name(tensor->dtype));
    Node *node = graph_cast(tensor_read(e, tensor).node, tensor->dtype);
    View scalar = view_reshape(e->graph->sizes, &node->shape, &(Shape){0});
    return number_from_node(fold_small_constant(graph_view(node, &scalar.forward)));
}

static bool is_from_outside(const Evaluator *e, const TensorImpl *tensor) {
    return e->write_log && tensor->id < e->write_log->first_tensor_id;
}

void tensor_set_history(Evaluator *e, TensorImpl *tensor, bool requires_grad) {
    tensor_read(e, tensor);
    prepare_to_change(e, tensor);
    if (!requires_grad && !tensor->value.grad_fn && is_from_outside(e, tensor))
        return;
    check_outside_region(e, is_from_outside(e, tensor), "change whether an earlier tensor has requires_grad");
    round_base(e, tensor->base);
    log_tensor_write(e, tensor->base);
    Node *node = tensor_read(e, tensor).node;
    tensor->value = requires_grad ? traced_leaf(&e->tape, node) : untraced(node);
    tensor->alias_kind = ALIAS_DETACHED;
    if (requires_grad)
        tensor->value.grad_fn->grad_owner = tensor;
    FOR_EACH (alias, tensor->base->aliases) // as in PyTorch, an earlier view passes no gradient to a new leaf
        if (alias->source == tensor && requires_grad)
            alias->source_history = tensor->value.grad_fn;
    tensor->base->version++; // for the sake of its views
}

// Moves what `tensor` is to a new address, where its views find it, and returns that.
static TensorImpl *relocate(Evaluator *e, TensorImpl *tensor) {
    round_base(e, tensor->base);
    TensorImpl *moved = CLONE(e->compiler, *tensor), *base = tensor->base == tensor ? moved : tensor->base;
    if (!e->is_exported && moved->source)
        APPEND(e->compiler, e->views, moved);
    moved->base = base;
    move_may_aliases(tensor, moved);
    count_steps(e, base->aliases.count);
    for (int i = 0; i < base->aliases.count; i++) {
        TensorImpl **alias = &base->aliases.items[i];
        *alias = *alias == tensor ? moved : *alias;
        (*alias)->source = (*alias)->source == tensor ? moved : (*alias)->source;
        (*alias)->base = base;
    }
    return moved;
}

// Makes `tensor` an alias of `source`, with the identity that it had.
static void replace_storage(Evaluator *e, TensorImpl *tensor, TensorImpl *source, AliasKind link) {
    check_outside_region(e, is_from_outside(e, tensor),
                         "assign the .data of an earlier tensor or change its shape (use copy_())");
    TensorImpl *moved = relocate(e, tensor);
    *tensor = *tensor_alias(e, source == tensor ? moved : source, link).tensor;
    LAST(tensor->base->aliases) = tensor;
    if (!e->is_exported)
        LAST(e->views) = tensor;
    tensor_copy_identity(tensor, moved);
    tensor->parameter = moved->parameter;
    tensor->producer_op_name = moved->producer_op_name;
    tensor->is_written_in_grad_mode = moved->is_written_in_grad_mode;
}

void tensor_rebind_in_place(Evaluator *e, TensorImpl *tensor, TensorImpl *view) {
    prepare_to_change(e, tensor);
    if (tensor->parameter || (tensor->value.grad_fn && tensor->value.grad_fn->grad_owner))
        refuse(e, "the shape of %s cannot change in place; assign the result of the plain operation",
               tensor->parameter ? "a parameter" : "a tensor that keeps a gradient");
    replace_storage(e, tensor, view, ALIAS_VIEW);
}

static void check_not_constant(Evaluator *e, const TensorImpl *tensor) {
    prepare_to_change(e, tensor);
    if (tensor->is_bound)
        refuse(e, "this writes to '%s', which --bind has made a constant", tensor->parameter);
}

void tensor_rebind(Evaluator *e, TensorImpl *tensor, TensorImpl *data) {
    if (tensor_has_same_map(e, tensor, data)) // as after `w.data -= step`
        return;
    check_not_constant(e, tensor);
    round_base(e, tensor->base);
    round_base(e, data->base);
    Traced old = tensor_read(e, tensor);
    tape_note_overwrite(&e->tape, old.node);
    replace_storage(e, tensor, data, ALIAS_DATA);
    tensor->value.grad_fn = old.grad_fn;
    tensor->base->is_data_target = true;
}

// ---- Where a view's elements are

const IndexMap *get_map_to_base(Evaluator *e, TensorImpl *tensor) {
    TensorImplList unmapped = {0};
    for (TensorImpl *t = tensor; t && !t->to_base; t = t->source)
        APPEND(e->compiler, unmapped, t);
    while (unmapped.count) {
        TensorImpl *t = unmapped.items[--unmapped.count];
        IndexMap map = !t->source ? map_identity(tensor_shape(t))
                       : t->view  ? map_compose(e->compiler, &t->view->forward, t->source->to_base)
                                  : *t->source->to_base;
        log_tensor_write(e, t);
        t->to_base = CLONE(e->compiler, map);
    }
    return tensor->to_base;
}

// The nearest tensor in the chain of sources that has a history of its own.
static TensorImpl *history_owner(Evaluator *e, TensorImpl *tensor) {
    for (; tensor->alias_kind == ALIAS_VIEW; tensor = tensor->source)
        count_steps(e, 1);
    return tensor;
}

bool tensor_has_same_map(Evaluator *e, TensorImpl *a, TensorImpl *b) {
    if (a->base != b->base || a->dtype != b->dtype || !shape_equals(tensor_shape(a), tensor_shape(b)))
        return false;
    const IndexMap *first = get_map_to_base(e, a), *second = get_map_to_base(e, b);
    for (int axis = 0; axis < first->rank; axis++)
        if (first->index[axis] != second->index[axis])
            return false;
    return true;
}

bool tensor_same_elements(Evaluator *e, TensorImpl *a, TensorImpl *b) {
    return tensor_has_same_map(e, a, b) && (!e->tape.is_recording || history_owner(e, a) == history_owner(e, b));
}

// ---- Writes

// The view of an ancestor that a tensor is. Its `backward` is meaningful only if it has no `repeat_axis_count`.
static View view_between(Evaluator *e, const TensorImpl *tensor, const TensorImpl *ancestor) {
    View whole = {map_identity(tensor_shape(tensor)), map_identity(tensor_shape(tensor)), 0};
    for (; tensor != ancestor; tensor = tensor->source) {
        count_steps(e, 1);
        if (!tensor->view)
            continue;
        whole.forward = map_compose(e->compiler, &whole.forward, &tensor->view->forward);
        whole.repeat_axis_count += tensor->view->repeat_axis_count;
        if (!whole.repeat_axis_count)
            whole.backward = map_compose(e->compiler, &tensor->view->backward, &whole.backward);
    }
    return whole;
}

// The value of an ancestor once the tensor holds these values.
static Traced overwritten(Evaluator *e, const TensorImpl *tensor, TensorImpl *ancestor, Traced values) {
    Traced old = tensor_read(e, ancestor);
    if (tensor == ancestor) // the old value still gets a gradient, of zeros
        return traced_select(&e->tape, graph_splat(e->graph, DTYPE_BOOL, &old.node->shape, (Scalar){.i = 1}), values,
                             old);
    View view = view_between(e, tensor, ancestor);
    if (!view_is_injective(&view)) {
        Node *indices[MAX_RANK] = {0};
        for (int axis = 0; axis < view.forward.rank; axis++)
            indices[axis] = graph_index(e->graph, &view.forward.domain, view.forward.index[axis]);
        return traced_scatter(&e->tape, old, values, indices, false);
    }
    return traced_update(&e->tape, old, values, CLONE(e->compiler, view));
}

static void check_writable(Evaluator *e, TensorImpl *target) {
    const char *type = type_string(e->compiler, target->dtype, tensor_shape(target));
    check_not_constant(e, target->base);
    if (target->base->write_error)
        refuse(e, "%s", target->base->write_error);
    Size strides[MAX_RANK];
    if (target->source && !compute_strides(e, target, strides))
        refuse(e, "cannot write through this %s: it is a view of a tensor that isn't contiguous", type);
    for (int axis = 0; target->source && axis < tensor_shape(target)->rank; axis++) {
        Size length = tensor_shape(target)->sizes[axis];
        bool is_empty = size_is(shape_count_elements(e->graph->sizes, tensor_shape(target)), 0);
        if (size_is(strides[axis], 0) && !size_is_at_most(length, size_constant(e->graph->sizes, 1)) && !is_empty)
            refuse(e, "cannot write to this %s: it is expanded along dim %d, so its elements share memory; clone() it",
                   type, axis);
    }
}

static void check_recordable(Evaluator *e, TensorImpl *owner, Traced values) {
    const TapeEntry *history = owner->value.grad_fn;
    if (history && history->kind == TAPE_LEAF)
        refuse(e, "cannot write to a leaf that has requires_grad while gradients are recorded; "
                  "put this under 'with torch.no_grad():'");
    if (owner->alias_kind == ALIAS_NO_GRAD &&
        (values.grad_fn || tensor_read(e, history_owner(e, owner->source)).grad_fn))
        refuse(e, "this view was made under no_grad, so it can be written only under no_grad");
}

static bool is_through_data(const TensorImpl *tensor) {
    while (tensor && tensor->alias_kind != ALIAS_DATA)
        tensor = tensor->source;
    return tensor != NULL;
}

void tensor_write(Evaluator *e, TensorImpl *target, Traced values) {
    TensorImpl *base = target->base, *owner = history_owner(e, target);
    round_base(e, base);
    check_writable(e, target);
    log_tensor_write(e, base);
    log_tensor_write(e, owner);
    if (e->tape.is_recording)
        check_recordable(e, owner, values);
    if (base->is_data_target || is_through_data(target))
        tape_note_overwrite(&e->tape, base->value.node);

    Traced stored = have_same_component(target, base) ? values : untraced(reinterpret_bits(values.node, base->dtype));
    Traced whole = overwritten(e, target, base, stored);
    if (e->tape.is_recording) {
        TapeEntry *history = owner == base ? whole.grad_fn : overwritten(e, target, owner, values).grad_fn;
        if (history && owner->value.grad_fn) { // retain_grad() follows the tensor
            history->grad_owner = owner->value.grad_fn->grad_owner;
            owner->value.grad_fn->grad_owner = NULL;
        }
        owner->value.grad_fn = history;
    }
    base->is_written_in_grad_mode |= e->tape.is_recording && owner == base;
    base->value.node = whole.node;
    base->version++;
    record_alias_hazards(e, base);
    record_merge_hazards(e, base);
    check_batched_write(e, base);
}
