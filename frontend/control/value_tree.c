// Capturing values as trees, joining them into types, and building values of those types.
#include "frontend/control/value_tree.h"

#include "frontend/control/aliases.h"

#include <string.h>

enum { MAX_OBJECT_DEPTH = 4 }; // deeper dicts and instances are opaque, which also ends cycles

// ---- Containers

// The entries of a dict or of a plain instance, or false for any other value.
static bool list_entries(Evaluator *e, Value value, Table **table) {
    bool is_plain_instance = value.kind == VALUE_INSTANCE && !special_method(e, value, "__call__").kind;
    *table = value.kind == VALUE_DICT ? &value.dict->values : is_plain_instance ? &value.object->attributes : NULL;
    return *table;
}

static bool have_same_structure(Evaluator *e, const ValueTree *a, const ValueTree *b) {
    if (a->value.kind != b->value.kind || class_of(e, a->value) != class_of(e, b->value) ||
        a->children.count != b->children.count)
        return false;
    Table *first = NULL, *second = NULL;
    if (!list_entries(e, a->value, &first) || !list_entries(e, b->value, &second))
        return true;
    for (const Entry *x = first->entries, *y = second->entries; x && y; x = x->next, y = y->next)
        if (strcmp(x->name, y->name) != 0)
            return false;
    return true;
}

static Value assemble_container(Evaluator *e, const ValueTree *type, ValueList items) {
    Value model = type->value, value = ABSENT;
    int generation = type->may_be_shared ? GENERATION_FROZEN : e->generation;
    Table *entries = NULL, *table = NULL;
    if (!list_entries(e, model, &entries)) {
        value = sequence_value(e, model.kind, items);
        value.sequence->subclass = model.sequence->subclass;
        value.sequence->generation = generation;
        value.sequence->has_segments = model.sequence->has_segments;
        return value;
    }
    value = model.kind == VALUE_DICT
                ? new_dict(e)
                : object_value(e, VALUE_INSTANCE, (Object){model.object->name, .parent = model.object->parent});
    if (model.kind == VALUE_DICT)
        value.dict->keys = copy_values(e->compiler, model.dict->keys);
    list_entries(e, value, &table);
    table->generation = generation;
    const char **names = (const char **)NEW_ARRAY(e->compiler, const char *, entries->count);
    int index = 0;
    for (const Entry *entry = entries->entries; entry; entry = entry->next)
        names[index++] = entry->name;
    for (int i = items.count - 1; i >= 0; i--) // the newest is first, in both
        table_set(e->compiler, table, names[entries->count - items.count + i], items.items[i]);
    return value;
}

// ---- Snapshots

static bool is_number_from_outside(Evaluator *e, Value number) {
    Region *region = e->graph->region;
    if (!region || is_constant_number(number))
        return true;
    if (number.kind == VALUE_RUNTIME)
        return !region_contains(region, number.node->region);
    return !size_depends_on(expect_size(e, number, "a number"), region);
}

static ValueTree *capture_at_depth(Evaluator *e, Value value, const WriteLog *log, int depth);

static void capture_child(Evaluator *e, ValueTree *tree, Value child, const WriteLog *log, int depth) {
    enter_recursion(e);
    APPEND(e->compiler, tree->children, capture_at_depth(e, child, log, depth));
    leave_recursion(e);
}

static void capture_poison(Evaluator *e, ValueTree *tree, const WriteLog *log, int depth) {
    const Poison *poison = tree->value.poison;
    tree->is_constant = is_older_than_log(log, poison->generation);
    tree->kind = poison->value.kind ? TREE_OPTIONAL : tree->is_constant ? TREE_UNDEFINED : TREE_CONFLICT;
    tree->error = poison->message;
    if (poison->value.kind) {
        capture_child(e, tree, poison->value, log, depth);
        capture_child(e, tree, poison->condition, log, depth);
    }
}

static void capture_tensor(Evaluator *e, ValueTree *tree, const WriteLog *log) {
    TensorImpl *tensor = tree->value.tensor;
    tree->is_constant = !log || tensor->id < log->first_tensor_id;
    if (has_merge_hazard(tensor->base)) {
        tree->kind = TREE_CONFLICT;
        tree->error = merge_hazard_error;
        return;
    }
    require_optional_axes(e, tree->value);
    tree->kind = TREE_TENSOR;
    tree->traced = tensor_read(e, tensor);
    tree->dtype = tensor->dtype;
    tree->shape = *tensor_shape(tensor);
    tree->is_permuted = tensor->is_permuted || tensor->base->dim_order;
}

static ValueTree *capture_at_depth(Evaluator *e, Value value, const WriteLog *log, int depth) {
    value = unwrap_runtime_list(e, value);
    ValueTree *tree =
        CLONE(e->compiler, ((ValueTree){value.kind ? TREE_OPAQUE : TREE_UNDEFINED, value, .is_constant = true}));
    Table *table = NULL;
    if (value.kind == VALUE_POISON) {
        capture_poison(e, tree, log, depth);
    } else if (is_number(value)) {
        tree->kind = TREE_NUMBER;
        tree->dtype = number_dtype(value);
        tree->is_constant = !log || is_number_from_outside(e, value);
    } else if (value.kind == VALUE_TENSOR) {
        capture_tensor(e, tree, log);
    } else if (is_sequence(value) && value.sequence->subclass != e->classes[CLASS_RANGE]) {
        tree->kind = TREE_CONTAINER;
        tree->is_constant =
            is_older_than_log(log, value.sequence->generation) && value.sequence->generation != GENERATION_FROZEN;
        FOR_EACH (item, value.sequence->items)
            capture_child(e, tree, item, log, depth);
    } else if (depth < MAX_OBJECT_DEPTH && list_entries(e, value, &table)) {
        tree->kind = TREE_CONTAINER;
        tree->is_constant = is_older_than_log(log, table->generation) && table->generation != GENERATION_FROZEN;
        for (const Entry *entry = table->entries; entry; entry = entry->next)
            capture_child(e, tree, entry->value, log, depth + 1);
    } else if (value.kind == VALUE_INSTANCE) {
        tree->is_constant = is_older_than_log(log, value.object->attributes.generation);
    }
    tree->may_be_shared = tree->is_constant && value.kind != VALUE_TUPLE;
    return tree;
}

ValueTree *capture_value(Evaluator *e, Value value, const WriteLog *log) {
    return capture_at_depth(e, value, log, 0);
}

// ---- Types

static const Shape scalar_shape;

static ValueTree *create_flag(Evaluator *e, bool is_set) {
    return capture_value(e, bool_value(is_set), NULL);
}

ValueTree *create_type(Evaluator *e, const ValueTree *tree) {
    ValueTree *type = CLONE(e->compiler, *(ValueTree *)tree);
    type->children.count = type->children.capacity = 0;
    FOR_EACH (child, tree->children)
        APPEND(e->compiler, type->children, create_type(e, child));
    return type;
}

// The children that `tree` has as an optional value. The first is NULL if it is undefined.
static void get_optional_parts(Evaluator *e, const ValueTree *tree, const ValueTree **parts) {
    bool is_optional = tree && tree->kind == TREE_OPTIONAL, is_defined = tree && tree->kind != TREE_UNDEFINED;
    parts[0] = is_optional ? tree->children.items[0] : is_defined ? tree : NULL;
    parts[1] = is_optional ? tree->children.items[1] : tree ? create_flag(e, is_defined) : NULL;
}

static const char *describe_tree(Evaluator *e, const ValueTree *tree) {
    if (tree->kind == TREE_TENSOR)
        return type_string(e->compiler, tree->dtype, &tree->shape);
    if (tree->kind == TREE_NUMBER)
        return tree->dtype == DTYPE_F64 ? "float" : tree->dtype == DTYPE_I64 ? "int" : "bool";
    const char *name = describe(e, tree->value);
    return tree->kind == TREE_CONTAINER ? format(e->compiler, "a %s of %d items", name, tree->children.count) : name;
}

static bool set_conflict(Evaluator *e, const Join *join, ValueTree *type, const ValueTree *tree) {
    const char *first = describe_tree(e, type), *second = describe_tree(e, tree);
    second = strcmp(first, second) ? second : format(e->compiler, "another %s", second);
    const char *error = join->arms[0]
                            ? format(e->compiler, "%s is %s on one side of a run-time branch and %s on the other",
                                     join->name, first, second)
                            : format(e->compiler, "%s is %s before an iteration of a run-time loop and %s after it",
                                     join->name, first, second);
    *type = (ValueTree){TREE_CONFLICT, .error = format(e->compiler, "%s; it must keep its dtype and shape", error)};
    return true;
}

static bool are_equal_shapes(const Shape *a, const Shape *b) {
    bool are_equal = a->rank == b->rank;
    for (int axis = 0; are_equal && axis < a->rank; axis++)
        are_equal = size_equal(a->sizes[axis], b->sizes[axis]);
    return are_equal;
}

// An arm's shape may have been simplified by its condition, and then the other arm's holds on both.
static bool join_shapes(Evaluator *e, const Join *join, Shape *shape, const Shape *other) {
    if (are_equal_shapes(shape, other))
        return true;
    for (int arm = 0; arm < 2 && join->arms[arm]; arm++) {
        tape_enter_loop(&e->tape, join->arms[arm]);
        bool are_equal = are_equal_shapes(shape, other);
        tape_leave_loop(&e->tape, join->arms[arm]);
        if (are_equal) {
            *shape = arm ? *shape : *other;
            return true;
        }
    }
    return false;
}

static bool set_flag(bool *flag, bool is_set) {
    bool is_changed = is_set && !*flag;
    *flag |= is_set;
    return is_changed;
}

static int get_number_rank(DType dtype) {
    return dtype == DTYPE_BOOL ? 0 : dtype_is_float(dtype) ? 2 : 1;
}

static bool can_hold_number(const ValueTree *tensor, const ValueTree *number) {
    return !tensor->shape.rank && get_number_rank(number->dtype) <= get_number_rank(tensor->dtype);
}

static bool join_tensors(Evaluator *e, const Join *join, ValueTree *type, const ValueTree *tree) {
    bool is_changed = type->kind == TREE_NUMBER;
    if (is_changed                  ? !can_hold_number(tree, type)
        : tree->kind == TREE_NUMBER ? !can_hold_number(type, tree)
                                    : type->dtype != tree->dtype || !join_shapes(e, join, &type->shape, &tree->shape))
        return set_conflict(e, join, type, tree);
    if (is_changed)
        *type = (ValueTree){TREE_TENSOR, tree->value, .dtype = tree->dtype};
    is_changed |= set_flag(&type->has_own_history, type->traced.grad_fn != tree->traced.grad_fn);
    return set_flag(&type->is_permuted, tree->is_permuted) | is_changed;
}

static bool join_optional(Evaluator *e, const Join *join, ValueTree *type, const ValueTree *tree) {
    const ValueTree *parts[2], *own_parts[2];
    get_optional_parts(e, tree, parts);
    bool is_changed = type->kind != TREE_OPTIONAL;
    if (is_changed) {
        get_optional_parts(e, type, own_parts);
        ValueTree optional = {.kind = TREE_OPTIONAL};
        APPEND(e->compiler, optional.children, create_type(e, own_parts[0] ? own_parts[0] : parts[0]));
        APPEND(e->compiler, optional.children, create_type(e, own_parts[1]));
        *type = optional;
    }
    for (int i = 0; i < 2; i++)
        is_changed |= join_tree(e, join, type->children.items[i], parts[i]);
    return is_changed;
}

static bool are_same_constants(const ValueTree *a, const ValueTree *b) {
    if (a->kind == TREE_UNDEFINED && b->kind == TREE_UNDEFINED)
        return true;
    bool are_strings = a->value.kind == VALUE_STRING && b->value.kind == VALUE_STRING;
    return a->is_constant && b->is_constant &&
           (is_same(a->value, b->value) || (are_strings && !a->value.string->holes.count &&
                                            strcmp(a->value.string->text, b->value.string->text) == 0));
}

static bool join_variable(Evaluator *e, const Join *join, ValueTree *type, const ValueTree *tree) {
    if (type->kind == TREE_NUMBER && tree->kind == TREE_NUMBER) {
        bool is_wider = get_number_rank(tree->dtype) > get_number_rank(type->dtype);
        type->dtype = is_wider ? tree->dtype : type->dtype;
        return is_wider;
    }
    if ((type->kind == TREE_NUMBER || type->kind == TREE_TENSOR) &&
        (tree->kind == TREE_NUMBER || tree->kind == TREE_TENSOR))
        return join_tensors(e, join, type, tree);
    if (type->kind != TREE_CONTAINER || tree->kind != TREE_CONTAINER || !have_same_structure(e, type, tree))
        return set_conflict(e, join, type, tree);
    bool is_changed = set_flag(&type->may_be_shared, tree->may_be_shared);
    for (int i = 0; i < type->children.count; i++)
        is_changed |= join_tree(e, join, type->children.items[i], tree->children.items[i]);
    return is_changed;
}

bool join_tree(Evaluator *e, const Join *join, ValueTree *type, const ValueTree *tree) {
    if (!tree || are_same_constants(type, tree))
        return false;
    bool is_changed = type->is_constant;
    if (type->kind == TREE_CONFLICT || tree->kind == TREE_CONFLICT) {
        is_changed |= type->kind != TREE_CONFLICT;
        *type = (ValueTree){TREE_CONFLICT, .error = type->kind == TREE_CONFLICT ? type->error : tree->error};
        return is_changed;
    }
    if (type->kind == TREE_UNDEFINED || type->kind == TREE_OPTIONAL || tree->kind == TREE_UNDEFINED ||
        tree->kind == TREE_OPTIONAL)
        is_changed |= join_optional(e, join, type, tree);
    else
        is_changed |= join_variable(e, join, type, tree);
    type->is_constant = false;
    return is_changed;
}

void hoist_type(Evaluator *e, const Join *join, ValueTree *type, const TapeLoop *loop) {
    if (type->is_constant)
        return;
    const char *problem = type->kind == TREE_OPAQUE ? describe(e, type->value) : NULL;
    for (int axis = 0; type->kind == TREE_TENSOR && axis < type->shape.rank; axis++) {
        Size *size = &type->shape.sizes[axis];
        if (size_depends_on(*size, loop->region))
            problem = describe_tree(e, type);
        else if (!size_is_nonnegative(*size))
            *size = size_clamp_unconditionally(*size);
    }
    if (problem)
        *type =
            (ValueTree){TREE_CONFLICT,
                        .error = format(e->compiler, "%s is %s, which exists only inside the run-time %s that made it",
                                        join->name, problem, loop->region->is_branch ? "branch" : "loop")};
    if (type->traced.grad_fn && tape_loop_contains(loop, type->traced.grad_fn->loop))
        type->has_own_history = true;
    FOR_EACH (child, type->children)
        hoist_type(e, join, child, loop);
}

const char *find_conflict(const ValueTree *type) {
    const char *error = type->kind == TREE_CONFLICT && !type->is_constant ? type->error : NULL;
    for (int i = 0; !error && !type->is_constant && i < type->children.count; i++)
        error = find_conflict(type->children.items[i]);
    return error;
}

// ---- Leaves

static void add_leaves(Evaluator *e, ValueTree *type, const ValueTree *tree, LeafList *leaves) {
    if (type->is_constant)
        return;
    if (type->kind == TREE_NUMBER || type->kind == TREE_TENSOR)
        APPEND(e->compiler, *leaves, (Leaf){type, tree});
    const ValueTree *parts[2] = {0};
    if (type->kind == TREE_OPTIONAL)
        get_optional_parts(e, tree, parts);
    for (int i = 0; i < type->children.count; i++)
        add_leaves(e, type->children.items[i],
                   type->kind == TREE_OPTIONAL ? parts[i]
                   : tree                      ? tree->children.items[i]
                                               : NULL,
                   leaves);
}

LeafList list_leaves(Evaluator *e, ValueTree *type, const ValueTree *tree) {
    LeafList leaves = {0};
    if (!find_conflict(type))
        add_leaves(e, type, tree, &leaves);
    return leaves;
}

TensorImplList list_leaf_bases(Evaluator *e, Leaf leaf) {
    return leaf.tree && leaf.tree->kind == TREE_TENSOR ? list_possible_bases(e, leaf.tree->value.tensor)
                                                       : (TensorImplList){0};
}

static const Shape *get_leaf_shape(const ValueTree *type) {
    return type->kind == TREE_TENSOR ? &type->shape : &scalar_shape;
}

Traced convert_leaf(Evaluator *e, Leaf leaf) {
    DType dtype = dtype_component(leaf.type->dtype);
    if (!leaf.tree)
        return untraced(graph_splat(e->graph, dtype, get_leaf_shape(leaf.type), (Scalar){0}));
    if (leaf.tree->kind == TREE_NUMBER)
        return untraced(number_node(e, leaf.tree->value, dtype));
    bool was_recording = e->tape.is_recording;
    e->tape.is_recording = true;
    Traced traced = traced_broadcast(&e->tape, traced_cast(&e->tape, leaf.tree->traced, dtype), &leaf.type->shape);
    e->tape.is_recording = was_recording;
    return traced;
}

Traced convert_leaf_in_loop(Evaluator *e, TapeLoop *loop, Leaf leaf) {
    tape_enter_loop(&e->tape, loop);
    Traced traced = convert_leaf(e, leaf);
    tape_leave_loop(&e->tape, loop);
    return traced;
}

Traced create_carried(Evaluator *e, TapeLoop *loop, const ValueTree *type) {
    return traced_carried(&e->tape, loop, dtype_component(type->dtype), get_leaf_shape(type), type->has_own_history);
}

Value create_leaf(Evaluator *e, const ValueTree *type, Traced traced) {
    if (type->kind == TREE_NUMBER)
        return number_from_node(traced.node);
    traced.grad_fn = type->has_own_history ? traced.grad_fn : type->traced.grad_fn;
    Value value = tensor_value(e, traced, type->dtype);
    if (type->is_permuted)
        forget_strides(value.tensor);
    return value;
}

static Value take_value(Evaluator *e, const char *name, const ValueTree *type, const Value **leaves) {
    if (type->is_constant || type->kind == TREE_UNDEFINED)
        return type->value;
    if (type->kind == TREE_NUMBER || type->kind == TREE_TENSOR)
        return *(*leaves)++;
    ValueList items = {0};
    FOR_EACH (child, type->children)
        APPEND(e->compiler, items, take_value(e, name, child, leaves));
    if (type->kind == TREE_CONTAINER)
        return assemble_container(e, type, items);
    return create_optional(e,
                           format(e->compiler, "%s has no value: none of the statements that assign it has run", name),
                           items.items[0], items.items[1]);
}

Value assemble_value(Evaluator *e, const char *name, const ValueTree *type, ValueList leaves) {
    const char *error = find_conflict(type);
    const Value *next = leaves.items;
    return error ? create_poison(e, error) : take_value(e, name, type, &next);
}
