// Giving a function its state as parameters, and finding what it has changed.
#include "frontend/state/state.h"

#include "frontend/control/aliases.h"
#include "frontend/control/write_log.h"
#include "frontend/signature.h"

#include <float.h>

static void mark_stale(Evaluator *e) {
    if (e->heap->is_frozen)
        refuse_foreign(e);
    e->heap->is_stale = true;
}

static void set_flag(Evaluator *e, bool *flag) {
    if (!*flag)
        mark_stale(e);
    *flag = true;
}

Parameter describe_variable(const Graph *graph, const StateVariable *variable) {
    return (Parameter){variable->names.items[0], PARAMETER_TENSOR, variable->initial->dtype,
                       .shape = copy_constant_shape(graph, &variable->initial->shape),
                       .is_complex = variable->is_complex};
}

static Parameter *get_parameter(Evaluator *e, StateVariable *variable) {
    Graph *graph = e->graph;
    if (variable->parameter < graph->parameters.count &&
        graph->parameters.items[variable->parameter].name == variable->names.items[0])
        return &graph->parameters.items[variable->parameter];
    if (e->heap->is_frozen)
        refuse_foreign(e);
    variable->parameter = graph->parameters.count;
    APPEND(e->compiler, graph->parameters, describe_variable(graph, variable));
    MAP_PUT(e->compiler, &e->heap->variables, variable->names.items[0], variable);
    return &LAST(graph->parameters);
}

static Node *read_variable(Evaluator *e, StateVariable *variable) {
    if (variable->binding && !variable->is_written)
        return create_bound_literal(e, variable->binding, describe_variable(e->graph, variable));
    get_parameter(e, variable);
    return graph_parameter(e->graph, variable->parameter);
}

static void write_variable(Evaluator *e, StateVariable *variable, Node *value) {
    if (variable->binding && !variable->is_written)
        mark_stale(e);
    variable->is_written = true;
    Parameter *parameter = get_parameter(e, variable);
    parameter->update = value == graph_parameter(e->graph, variable->parameter) ? NULL : value;
}

static StateVariable create_variable(Compiler *c, const AccessPath *path, Node *initial) {
    StateVariable variable = {.initial = initial};
    APPEND(c, variable.names, format(c, "%s", format_path(c, path)));
    return variable;
}

// ---- Shared memory
//
// Each variable has its own memory when a call starts. If in PyTorch it would not, only a write could show that.

static void forbid_writes(Evaluator *e, StateVariable *variable, const char *reason) {
    if (variable->write_error)
        return;
    mark_stale(e);
    variable->write_error =
        format(e->compiler, "cannot write to '%s' in place: %s, which state can't represent; assign it a clone()",
               variable->names.items[0], reason);
}

static const char *describe_sharing(Evaluator *e, const StateVariable *other) {
    return format(e->compiler, "it may share storage with '%s'", other->names.items[0]);
}

bool is_expanded(Evaluator *e, TensorImpl *tensor) {
    Size strides[MAX_RANK];
    if (!tensor->source || !compute_strides(e, tensor, strides))
        return false;
    for (int axis = 0; axis < tensor_shape(tensor)->rank; axis++)
        if (size_is(strides[axis], 0) && !size_is(tensor_shape(tensor)->sizes[axis], 1))
            return true;
    return false;
}

// Records that the function leaves `tensor` in `variable`. Returns a variable that may already have its base, or NULL.
static StateVariable *claim_storage(Evaluator *e, StateVariable *variable, TensorImpl *tensor, Map *owners) {
    if (is_expanded(e, tensor))
        forbid_writes(e, variable, format(e->compiler, "%s() leaves it expanded", e->graph->name));
    StateVariable *other = NULL;
    TensorImplList bases = list_possible_bases(e, tensor);
    FOR_EACH (base, bases) {
        if (base->constant || base->write_error)
            forbid_writes(e, variable,
                          format(e->compiler, "%s() leaves it sharing storage with another tensor", e->graph->name));
        StateVariable *owner = MAP_GET(owners, base);
        if (!owner && !base->constant)
            MAP_PUT(e->compiler, owners, base, variable);
        other = owner && owner != variable ? owner : other;
    }
    return other;
}

// ---- Tensors

// Gives a top-level tensor a new identity in the current graph, with the Python attributes that it has.
static void replace_tensor(Evaluator *e, TensorImpl *tensor, TensorImpl *source, Node *value) {
    TensorImpl old = *tensor;
    if (source) {
        *tensor = *tensor_alias(e, source, ALIAS_DETACHED).tensor;
        LAST(source->aliases) = tensor;
    } else {
        *tensor =
            (TensorImpl){.dtype = old.dtype, .value = untraced(value), .base = tensor, .alias_kind = ALIAS_DETACHED};
        tensor->write_error = old.heap_tensor->storage->variable.write_error;
        if (!old.heap_tensor->is_contiguous)
            forget_strides(tensor);
    }
    tensor_copy_identity(tensor, &old);
    tensor->parameter = old.heap_tensor->storage->variable.names.items[0];
    if (old.value.grad_fn)
        tensor_set_history(e, tensor, true);
}

bool load_state_tensor(Evaluator *e, TensorImpl *tensor) {
    Storage *storage = tensor->heap_tensor ? tensor->heap_tensor->storage : NULL;
    if (storage && !storage->is_state && !tensor->constant && !storage->has_distinct_views)
        storage->is_state = !is_computable(e, tensor->value.node);
    if (!storage || !storage->is_state)
        return false;
    if (e->heap->is_frozen)
        refuse_foreign(e);
    if (storage->has_distinct_views)
        refuse(e,
               "the top-level tensors '%s' and '%s' are state, and different views of one storage; clone() one of them",
               format_path(e->compiler, storage->tensors.items[0]->heap_tensor->path),
               format_path(e->compiler, LAST(storage->tensors)->heap_tensor->path));
    TensorImpl *first = storage->tensors.items[0];
    if (storage->is_expanded)
        forbid_writes(e, &storage->variable, "the top level leaves it expanded");
    storage->initial_value = read_variable(e, &storage->variable);
    FOR_EACH (member, storage->tensors)
        replace_tensor(e, member, member == first ? NULL : first, storage->initial_value);
    return true;
}

void prepare_to_change(Evaluator *e, const TensorImpl *tensor) {
    if (!tensor->constant)
        return;
    check_changeable(e, !tensor->heap_tensor, "a tensor");
    mark_stale(e);
    tensor->heap_tensor->storage->needs_state = true;
}

// Two variables can't share storage in the next call.
static void commit_storage(Evaluator *e, Storage *storage, Map *owners) {
    TensorImpl *first = storage->tensors.items[0];
    if (!storage->is_state || (!storage->replacement && first->value.node->graph != e->graph))
        return;
    const char *name = storage->variable.names.items[0];
    if (first->value.node->graph != e->graph)
        tensor_read(e, first); // loads it
    TensorImpl *tensor = storage->replacement ? storage->replacement : first;
    Node *value = graph_cast(tensor_read(e, tensor).node, tensor->dtype);
    DType initial_dtype = dtype_complex_if(storage->variable.is_complex, storage->variable.initial->dtype);
    if (tensor->dtype != initial_dtype)
        refuse(e, "%s() changes the dtype of '%s' from %s to %s, which state can't hold; convert it at the top level",
               e->graph->name, name, dtype_name(initial_dtype), dtype_name(tensor->dtype));
    const StateVariable *other = claim_storage(e, &storage->variable, tensor, owners);
    if (other)
        refuse(e, "%s() leaves '%s' and '%s' sharing storage, which state can't; clone() one of them", e->graph->name,
               other->names.items[0], name);
    FOR_EACH (member, storage->tensors)
        if (!tensor_has_same_map(e, member, first))
            refuse(e,
                   "'%s' and '%s' share storage, and %s() assigns the .data of only one, which state can't "
                   "represent; use .data.copy_(), or clone() one of them at the top level",
                   name, format_path(e->compiler, member->heap_tensor->path), e->graph->name);
    if (tensor->is_permuted && first->heap_tensor->is_contiguous) {
        mark_stale(e);
        first->heap_tensor->is_contiguous = false;
    }
    FOR_EACH (member, storage->tensors)
        if (!storage->replacement && !member->value.grad_fn != !member->heap_tensor->snapshot.value.grad_fn)
            refuse(e,
                   "%s() changes whether '%s' has requires_grad, which state can't hold; restore it before returning, "
                   "or use torch.no_grad() or detach()",
                   e->graph->name, name);
    if (value != storage->initial_value)
        write_variable(e, &storage->variable, value);
}

// ---- Gradients

static bool has_gradient_state(const HeapTensor *tracked) {
    return tracked->is_grad_read && tracked->is_grad_changed;
}

static void mark_gradient(Evaluator *e, HeapTensor *tracked, bool *flag) {
    Compiler *c = e->compiler;
    if (*flag)
        return;
    *flag = true;
    if (!has_gradient_state(tracked))
        return;
    mark_stale(e);
    const Node *model = tracked->storage->variable.initial;
    Value grad = tracked->snapshot.grad;
    const HeapTensor *initial = grad.kind == VALUE_TENSOR ? grad.tensor->heap_tensor : NULL;
    Node *value = initial ? graph_cast(initial->snapshot.value.node, model->dtype)
                          : graph_splat(model->graph, model->dtype, &model->shape, (Scalar){0});
    const AccessPath *path = extend_path(c, NULL, tracked->storage->variable.names.items[0], 0);
    tracked->grad = create_variable(c, extend_path(c, path, "grad", 0), value);
    tracked->grad.is_complex = tracked->storage->variable.is_complex;
    tracked->has_grad =
        create_variable(c, extend_path(c, path, "has_grad", 0),
                        graph_splat(model->graph, DTYPE_BOOL, &(Shape){0}, (Scalar){.i = initial != NULL}));
    if (initial && initial->storage->reference_count > 1) {
        forbid_writes(e, &tracked->grad, describe_sharing(e, &initial->storage->variable));
        forbid_writes(e, &initial->storage->variable, describe_sharing(e, &tracked->grad));
    }
}

void load_gradient(Evaluator *e, TensorImpl *tensor) {
    HeapTensor *tracked = tensor->heap_tensor;
    if (!tensor->has_initial_grad || !e->is_exported)
        return;
    mark_gradient(e, tracked, &tracked->is_grad_read);
    if (!has_gradient_state(tracked))
        return;
    tensor->has_initial_grad = false;
    tensor->grad = tensor_value(e, untraced(read_variable(e, &tracked->grad)), tensor->dtype);
    tensor->grad.tensor->id = tensor->id; // it is as old, for the write log
    tensor->grad.tensor->write_error = tracked->grad.write_error;
    tensor->grad_condition = read_variable(e, &tracked->has_grad);
}

static void commit_gradient(Evaluator *e, HeapTensor *tracked) {
    const TensorImpl *tensor = tracked->tensor;
    Value grad = tensor->grad, initial = tracked->snapshot.grad;
    bool has_grad = grad.kind == VALUE_TENSOR;
    if (tensor->has_initial_grad)
        return;
    if (has_grad ? !is_same(grad, initial) : initial.kind == VALUE_TENSOR)
        mark_gradient(e, tracked, &tracked->is_grad_changed);
    if (!has_gradient_state(tracked))
        return;
    if (has_grad)
        write_variable(e, &tracked->grad, graph_cast(tensor_read(e, grad.tensor).node, tensor->dtype));
    write_variable(e, &tracked->has_grad,
                   tensor->grad_condition ? tensor->grad_condition : number_node(e, bool_value(has_grad), DTYPE_BOOL));
}

// ---- Python values

static const char *describe_change(Evaluator *e, const AccessPath *path) {
    return format(e->compiler,
                  "this reads '%s', which an earlier call may have changed. State holds only ints, floats, tensors "
                  "of a fixed type and tuples of such tensors, so assign it before reading it, as model.train() "
                  "and model.eval() do",
                  format_path(e->compiler, path));
}

static Value read_number(Evaluator *e, const Location *location) {
    Value number = number_from_node(read_variable(e, location->number));
    number.is_numpy = location->initial.is_numpy;
    return number;
}

void begin_state(Evaluator *e) {
    e->tape.is_recording = e->heap->is_grad_enabled;
    e->operation_hook = e->heap->operation_hook;
    e->pending_cleanup_count = 0;
    FOR_EACH (container, e->heap->containers) {
        FOR_EACH (location, container->locations) {
            if (location.is_poisoned || (location.number && e->heap->is_frozen))
                *location_get_value(container, &location) = create_poison(e, describe_change(e, location.path));
            else if (location.number)
                *location_get_value(container, &location) = read_number(e, &location);
        }
    }
}

// Whether a variable of `dtype` holds the number exactly.
static bool can_hold_number(DType dtype, Value number) {
    const int64_t limit = INT64_C(1) << DBL_MANT_DIG;
    bool is_small_int = number.kind == VALUE_INT && -limit <= number.integer && number.integer <= limit;
    return is_number(number) && (number_dtype(number) == dtype || is_small_int);
}

// A variable that is an int at some times and a float at others, as a sum that starts at 0 is, is always a float.
static bool commit_number(Evaluator *e, Location *location, Value value) {
    Value initial = location->initial;
    if (!is_number(value) || !is_constant_number(initial))
        return false;
    DType old_dtype = location->number ? location->number->initial->dtype : number_dtype(initial);
    DType dtype = old_dtype == DTYPE_F64 || number_dtype(value) == DTYPE_F64 ? DTYPE_F64 : DTYPE_I64;
    if (!can_hold_number(dtype, initial) || !can_hold_number(dtype, value))
        return false;
    if (!location->number || dtype != old_dtype) {
        mark_stale(e);
        Scalar scalar = initial.kind == VALUE_FLOAT ? (Scalar){.f = initial.real}
                        : dtype == DTYPE_F64        ? (Scalar){.f = (double)initial.integer}
                                                    : (Scalar){.i = initial.integer};
        location->number = NEW(e->compiler, StateVariable);
        *location->number =
            create_variable(e->compiler, location->path, graph_splat(e->heap->script, dtype, &(Shape){0}, scalar));
    }
    write_variable(e, location->number, number_node(e, value, dtype));
    return true;
}

// Assigning another tensor of the same type is a write, if nothing else can see the old one.
static bool commit_tensor(Evaluator *e, Value initial, Value value) {
    const HeapTensor *old = initial.kind == VALUE_TENSOR ? initial.tensor->heap_tensor : NULL;
    if (!old || value.kind != VALUE_TENSOR || old->storage->reference_count > 1 || old->snapshot.value.grad_fn)
        return false;
    if (old->is_grad_changed || old->tensor->instance->attributes.count) // the new tensor would inherit them
        return false;
    Traced replacement = tensor_read(e, value.tensor);
    Shape shape = copy_constant_shape(e->graph, tensor_shape(&old->snapshot));
    if (replacement.grad_fn || value.tensor->dtype != old->snapshot.dtype ||
        !shape_equals(&replacement.node->shape, &shape))
        return false;
    set_flag(e, &old->storage->is_rebound);
    TensorImplList bases = list_possible_bases(e, value.tensor);
    FOR_EACH (base, bases)
        if (base != old->tensor && (base->heap_tensor || value.tensor->heap_tensor))
            set_flag(e, &old->storage->may_be_alias);
    old->storage->needs_state = true;
    old->storage->replacement = value.tensor;
    return true;
}

// Likewise, assigning another tuple assigns each of its items, such as an LSTM's (h, c).
static bool commit_replacement(Evaluator *e, Value initial, Value value) {
    if (initial.kind != VALUE_TUPLE || value.kind != VALUE_TUPLE)
        return commit_tensor(e, initial, value);
    const Sequence *old = initial.sequence, *new = value.sequence;
    bool is_committed = !MAP_GET(&e->heap->shared_sequences, old) && old->subclass == new->subclass &&
                        old->items.count == new->items.count;
    enter_recursion(e);
    for (int i = 0; is_committed && i < old->items.count; i++)
        is_committed = is_same(old->items.items[i], new->items.items[i]) ||
                       commit_replacement(e, old->items.items[i], new->items.items[i]);
    leave_recursion(e);
    return is_committed;
}

static const Storage *get_storage(const Evaluator *e, const TensorImpl *tensor) {
    return e->is_exported && tensor->heap_tensor ? tensor->heap_tensor->storage : NULL;
}

static _Noreturn void report_rebound_identity(Evaluator *e, const Storage *storage) {
    refuse(e,
           "this depends on which tensor '%s' is, but state holds only the values of a tensor that calls assign to it",
           storage->variable.names.items[0]);
}

void check_fixed_identity(Evaluator *e, const TensorImpl *tensor) {
    const Storage *storage = get_storage(e, tensor);
    if (storage && storage->is_rebound)
        report_rebound_identity(e, storage);
}

void check_distinct_identities(Evaluator *e, const TensorImpl *a, const TensorImpl *b) {
    const Storage *first = get_storage(e, a), *second = get_storage(e, b);
    if (first && second && first != second && (first->may_be_alias || second->may_be_alias))
        report_rebound_identity(e, first->may_be_alias ? first : second);
}

static void poison_container(Evaluator *e, Container *container) {
    if (!*container->poison)
        mark_stale(e);
    *container->poison = describe_change(e, container->path);
}

static void commit_location(Evaluator *e, Container *container, Location *location) {
    Value value = *location_get_value(container, location);
    if (location->is_poisoned || (location->number && e->heap->is_frozen && value.kind == VALUE_POISON) ||
        (!location->number && is_same(value, location->initial)) || commit_number(e, location, value) ||
        commit_replacement(e, location->initial, value))
        return;
    if (!location->entry) {
        poison_container(e, container);
        return;
    }
    mark_stale(e);
    if (!value.kind || !location->initial.kind)
        container->table->poison = describe_change(e, location->path);
    location->is_poisoned = true;
    location->number = NULL;
}

// A table keeps the entries that a function adds, with the newest first.
static void add_new_locations(Evaluator *e, Container *container) {
    Entry *entry = container->table->entries;
    for (int count = container->table->count - container->locations.count; count > 0; count--, entry = entry->next)
        APPEND(e->compiler, container->locations,
               (Location){extend_path(e->compiler, container->path, entry->name, 0), entry, .initial = ABSENT});
}

static bool has_same_keys(const Container *container) {
    bool is_equal = container->items->count == container->initial.count;
    for (int i = 0; is_equal && container->table && i < container->initial.count; i++)
        is_equal = is_same(container->items->items[i], container->initial.items[i]);
    return is_equal;
}

// Call it once `owners` has the bases of all state tensors.
static void check_gradient_storage(Evaluator *e, HeapTensor *tracked, Map *owners) {
    Value grad = tracked->tensor->grad;
    if (!has_gradient_state(tracked) || tracked->tensor->has_initial_grad || grad.kind != VALUE_TENSOR)
        return;
    if (tensor_read(e, grad.tensor).grad_fn)
        refuse(e, "%s() leaves '%s' with a gradient history, which state can't hold; detach() it or set it to None",
               e->graph->name, tracked->grad.names.items[0]);
    StateVariable *other = claim_storage(e, &tracked->grad, grad.tensor, owners);
    if (other) {
        forbid_writes(e, &tracked->grad, describe_sharing(e, other));
        forbid_writes(e, other, describe_sharing(e, &tracked->grad));
    }
}

// The next call would start in a mode that this one has left.
static void check_modes(Evaluator *e) {
    if (e->pending_cleanup_count)
        refuse(e,
               "%s() leaves a generator suspended inside 'with' or 'try ... finally', whose cleanup Python would run "
               "on collecting it; exhaust the generator",
               e->graph->name);
    if (e->tape.is_recording != e->heap->is_grad_enabled)
        refuse(e, "%s() returns with gradient recording turned %s, which state can't hold; use a 'with' block",
               e->graph->name, e->tape.is_recording ? "on" : "off");
    if (!is_same(e->operation_hook, e->heap->operation_hook))
        refuse(e, "%s() returns in another autocast mode, which state can't hold; use a 'with' block", e->graph->name);
}

void commit_state(Evaluator *e) {
    check_modes(e);
    FOR_EACH (container, e->heap->containers) {
        if (container->table)
            add_new_locations(e, container);
        if (container->items && !has_same_keys(container))
            poison_container(e, container);
        for (int i = 0; i < container->locations.count && !(container->poison && *container->poison); i++)
            commit_location(e, container, &container->locations.items[i]);
    }
    FOR_EACH (tracked, e->heap->tensors)
        commit_gradient(e, tracked);
    Map owners = {0};
    FOR_EACH (storage, e->heap->storages)
        commit_storage(e, storage, &owners);
    FOR_EACH (tracked, e->heap->tensors)
        check_gradient_storage(e, tracked, &owners);
}
