// The classes of values, and their attributes.
#include "frontend/trace/tensor.h"

#include "frontend/control/write_log.h"

#include <string.h>

Value object_value(Evaluator *e, ValueKind kind, Object object) {
    object.is_global = !e->is_exported;
    object.attributes.generation = e->generation;
    return (Value){kind, .object = CLONE(e->compiler, object)};
}

Object *class_of(const Evaluator *e, Value value) {
    if (is_number(value)) {
        DType dtype = number_dtype(value);
        return e->classes[dtype == DTYPE_BOOL ? CLASS_BOOL : dtype == DTYPE_I64 ? CLASS_INT : CLASS_FLOAT];
    }
    switch (value.kind) {
    case VALUE_NONE: return e->classes[CLASS_NONE];
    case VALUE_STRING: return e->classes[CLASS_STRING];
    case VALUE_TUPLE: return value.sequence->subclass ? value.sequence->subclass : e->classes[CLASS_TUPLE];
    case VALUE_LIST: return e->classes[CLASS_LIST];
    case VALUE_DICT: return e->classes[CLASS_DICT];
    case VALUE_ITERATOR: return e->classes[CLASS_ITERATOR];
    case VALUE_DTYPE: return e->classes[CLASS_DTYPE];
    case VALUE_TENSOR: return value.tensor->instance ? value.tensor->instance->parent : e->classes[CLASS_TENSOR];
    case VALUE_FUNCTION:
    case VALUE_BUILTIN:
    case VALUE_METHOD: return e->classes[CLASS_FUNCTION];
    case VALUE_INSTANCE: return value.object->parent;
    default: return e->classes[CLASS_OBJECT];
    }
}

const char *describe(Evaluator *e, Value value) {
    if (unwrap_runtime_list(e, value).kind != value.kind)
        return "a list of a run-time length";
    if (value.kind == VALUE_INSTANCE &&
        object_inherits(value.object->parent, from_prelude(e, "_RuntimeSequence").object))
        return "a sequence of a run-time length";
    switch (value.kind) {
    case VALUE_NONE: return "None";
    case VALUE_ELLIPSIS: return "...";
    case VALUE_TENSOR: {
        Shape shape = tensor_get_logical_shape(value.tensor);
        return type_string(e->compiler, value.tensor->dtype, &shape);
    }
    case VALUE_NAMESPACE: return value.object->name;
    case VALUE_CLASS: return format(e->compiler, "class %s", value.object->name);
    default: return class_of(e, value) ? class_of(e, value)->name : "object";
    }
}

Value special_method(const Evaluator *e, Value value, const char *name) {
    // Only the library defines `_metaclass`, for operations on a class itself, such as iterating over an enumeration.
    Value metaclass = value.kind == VALUE_CLASS ? object_get(value.object, "_metaclass") : ABSENT;
    return object_get(metaclass.kind == VALUE_CLASS ? metaclass.object : class_of(e, value), name);
}

const char *mangle_name(Evaluator *e, const Object *class, const char *name) {
    if (name[0] != '_' || name[1] != '_' || strcmp(name + strlen(name) - 2, "__") == 0)
        return name;
    Value enclosing = scope_get(e->frame->scope, "__class__");
    if (!class && enclosing.kind == VALUE_CLASS)
        class = enclosing.object;
    const char *prefix = class ? class->name + strspn(class->name, "_") : "";
    return *prefix ? format(e->compiler, "_%s%s", prefix, name) : name;
}

static bool is_object(Value value) {
    return value.kind == VALUE_NAMESPACE || value.kind == VALUE_CLASS || value.kind == VALUE_INSTANCE;
}

// What an attribute of a class gives when read from it, or from its instance if there is one.
static Value bind_attribute(Evaluator *e, Value found, Object *class, Value instance) {
    switch (found.kind) {
    case VALUE_STATIC_METHOD: return found.pair->first;
    case VALUE_CLASS_METHOD:
        return pair_value(e->compiler, VALUE_METHOD, found.pair->first, (Value){VALUE_CLASS, .object = class});
    case VALUE_PROPERTY: return instance.kind ? CALL(e, found.pair->first, instance) : found;
    case VALUE_FUNCTION:
    case VALUE_BUILTIN: return instance.kind ? pair_value(e->compiler, VALUE_METHOD, found, instance) : found;
    default: return found;
    }
}

// It counts as old, since its owner may be.
static Object *create_attribute_holder(Evaluator *e, Value owner, const char *name) {
    Object *holder = object_value(e, VALUE_INSTANCE, (Object){name, .parent = class_of(e, owner)}).object;
    holder->attributes.generation = 0;
    return holder;
}

Object *get_attribute_holder(Evaluator *e, Value owner) {
    if (owner.kind == VALUE_TENSOR && !owner.tensor->instance)
        owner.tensor->instance = create_attribute_holder(e, owner, "Tensor");
    if (owner.kind == VALUE_FUNCTION && !owner.function->instance)
        owner.function->instance = create_attribute_holder(e, owner, "function");
    return is_object(owner)               ? owner.object
           : owner.kind == VALUE_TENSOR   ? owner.tensor->instance
           : owner.kind == VALUE_FUNCTION ? owner.function->instance
                                          : NULL;
}

static Value find_super_attribute(Evaluator *e, const Pair *super, const char *name) {
    Value self = super->second;
    Object *class = self.kind == VALUE_CLASS ? self.object : class_of(e, self);
    bool is_later = class == super->first.object;
    FOR_EACH (ancestor, class->ancestors) {
        Value found = is_later ? table_get(&ancestor->attributes, name) : ABSENT;
        if (found.kind && strcmp(name, "__init_subclass__") == 0 && found.kind == VALUE_FUNCTION)
            return bind_attribute(e, found, class, self);
        if (found.kind)
            return bind_attribute(e, found, class, self.kind == VALUE_CLASS ? ABSENT : self);
        is_later |= ancestor == super->first.object;
    }
    Value default_method = object_get(from_prelude(e, "_ObjectDefaults").object, name);
    return bind_attribute(e, default_method, class, strcmp(name, "__new__") == 0 ? ABSENT : self);
}

// The attributes that no table holds.
static Value find_special_attribute(Evaluator *e, Value owner, const char *name) {
    bool is_name = strcmp(name, "__name__") == 0 || strcmp(name, "__qualname__") == 0;
    if (is_name && (owner.kind == VALUE_FUNCTION || owner.kind == VALUE_CLASS))
        return string_value(e->compiler, is_object(owner) ? owner.object->name : owner.function->definition->name);
    if (strcmp(name, "__class__") == 0)
        return (Value){VALUE_CLASS, .object = class_of(e, owner)};
    if (strcmp(name, "__dict__") == 0 && get_attribute_holder(e, owner))
        return CALL(e, from_prelude(e, "vars"), owner);
    if (strcmp(name, "setter") == 0 && owner.kind == VALUE_PROPERTY)
        return pair_value(e->compiler, VALUE_METHOD, from_prelude(e, "property"), owner.pair->first);
    if (owner.kind == VALUE_CLASS && owner.object == e->classes[CLASS_OBJECT])
        return object_get(from_prelude(e, "_ObjectDefaults").object, name);
    if (owner.kind != VALUE_NAMESPACE || !owner.object->is_builtin)
        return ABSENT;
    const char *path = owner.object == from_prelude(e, "F").object ? "torch.nn.functional" : owner.object->name;
    load_builtin_module(e, path, owner);
    Value member = table_get(&owner.object->attributes, name);
    return member.kind ? member : load_builtin_module(e, format(e->compiler, "%s.%s", path, name), ABSENT);
}

static Value find_stored_attribute(Evaluator *e, Value owner, const char *name) {
    if (owner.kind == VALUE_SUPER)
        return find_super_attribute(e, owner.pair, name);
    const Object *holder = is_object(owner)               ? owner.object
                           : owner.kind == VALUE_TENSOR   ? owner.tensor->instance
                           : owner.kind == VALUE_FUNCTION ? owner.function->instance
                                                          : NULL;
    Value found = holder && owner.kind != VALUE_CLASS ? table_get(object_get_table(holder), name) : ABSENT;
    Object *class = owner.kind == VALUE_CLASS ? owner.object : class_of(e, owner);
    if (!found.kind)
        found = bind_attribute(e, object_get(class, name), class, owner.kind == VALUE_CLASS ? ABSENT : owner);
    return found.kind ? check_not_poison(e, found) : find_special_attribute(e, owner, name);
}

typedef struct AttributeQuery {
    Value owner, result;
    const char *name;
} AttributeQuery;

static void call_getattr(Evaluator *e, void *argument) {
    AttributeQuery *query = argument;
    e->try_depth++;
    query->result =
        CALL(e, special_method(e, query->owner, "__getattr__"), query->owner, string_value(e->compiler, query->name));
}

Value find_attribute(Evaluator *e, Value owner, const char *name) {
    AttributeQuery query = {owner, find_stored_attribute(e, owner, name), name};
    if (query.result.kind || owner.kind != VALUE_INSTANCE || !special_method(e, owner, "__getattr__").kind)
        return query.result;
    OperationCall *operation = e->frame->operation;
    e->frame->operation = NULL; // so that the AttributeError can be caught
    Failure failure = catch_failure(e, call_getattr, &query);
    e->frame->operation = operation;
    if (failure.outcome != OUTCOME_OK && !is_instance(e, failure.exception, from_prelude(e, "AttributeError")))
        resume_failure(e, failure);
    return query.result;
}

// The same name in another of PyTorch's namespaces is the likeliest alternative.
static const char *elsewhere(Evaluator *e, const char *name) {
    static const char *const homes[] = {"torch", "F", "math"};
    for (int i = 0; i < COUNT_OF(homes); i++)
        if (object_get(from_prelude(e, homes[i]).object, name).kind)
            return format(e->compiler, "%s.%s", homes[i], name);
    return object_get(e->classes[CLASS_TENSOR], name).kind ? format(e->compiler, "Tensor.%s", name) : NULL;
}

Value get_attribute(Evaluator *e, Value owner, const char *name) {
    Value found = find_stored_attribute(e, owner, name);
    if (found.kind)
        return found;
    Value hook = owner.kind == VALUE_INSTANCE ? special_method(e, owner, "__getattr__") : ABSENT;
    if (hook.kind)
        return CALL(e, hook, owner, string_value(e->compiler, name));
    const Object *home =
        is_object(owner) ? owner.object : class_of(e, owner.kind == VALUE_SUPER ? owner.pair->second : owner);
    refuse_if_lacking(e, format(e->compiler, "%s.%s", home->name, name));
    bool is_operation = owner.kind == VALUE_TENSOR || (owner.kind == VALUE_NAMESPACE && home->is_builtin);
    Suggestion suggestion = {.word = name, .best = is_operation ? elsewhere(e, name) : NULL, .distance = -1};
    for (const Object *object = home; object; object = object->parent)
        suggestion_consider_table(&suggestion, object_get_table(object));
    if (is_operation)
        refuse(e, "the language has no %s.%s%s", home->name, name, suggestion_text(e, &suggestion));
    if (is_object(owner) || owner.kind == VALUE_NONE)
        set_exception(e, "AttributeError");
    refuse(e, "%s has no attribute '%s'%s", describe(e, owner), name, suggestion_text(e, &suggestion));
}

void set_attribute(Evaluator *e, Value owner, const char *name, Value value) {
    Value hook =
        owner.kind == VALUE_INSTANCE ? special_method(e, owner, value.kind ? "__setattr__" : "__delattr__") : ABSENT;
    if (hook.kind)
        call_with(e, hook, (Value[]){owner, string_value(e->compiler, name), value}, value.kind ? 3 : 2);
    else
        store_attribute(e, owner, name, value);
}

void store_attribute(Evaluator *e, Value owner, const char *name, Value value) {
    Value property = special_method(e, owner, name);
    if (property.kind == VALUE_PROPERTY && property.pair->second.kind && value.kind) {
        CALL(e, property.pair->second, owner, value);
        return;
    }
    Object *holder = get_attribute_holder(e, owner);
    bool is_protected = holder && holder->is_builtin && !e->frame->is_library;
    if (!holder || is_protected || property.kind == VALUE_PROPERTY || (owner.kind == VALUE_TENSOR && property.kind)) {
        get_attribute(e, owner, name);
        refuse(e, "the attribute '%s' of %s cannot be changed", name, describe(e, owner));
    }
    check_changeable(e, holder->is_global && !e->frame->is_library, "an object");
    if (holder->is_frozen && !is_same(value, table_get(&holder->attributes, name)))
        refuse(e,
               "'%s' is a field of a parameter, which the caller owns; write into it with .copy_() or an operator "
               "such as -=",
               name);
    set_entry(e, table_add(e->compiler, object_get_table(holder), name), value);
}
