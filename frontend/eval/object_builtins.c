// The built-in functions on classes and attributes.
#include "frontend/state/state.h"

#include <string.h>

bool is_instance(Evaluator *e, Value value, Value class) {
    Value check = class.kind == VALUE_CLASS ? special_method(e, class, "__instancecheck__") : ABSENT;
    if (check.kind && value.kind)
        return evaluate_static_condition(e, CALL(e, check, class, value));
    if (class.kind == VALUE_CLASS)
        return value.kind && object_inherits(class_of(e, value), class.object);
    if (class.kind == VALUE_BUILTIN && strcmp(class.builtin->name, "type") == 0)
        return value.kind == VALUE_CLASS;
    if (class.kind != VALUE_TUPLE)
        refuse(e, "isinstance() takes a class or a tuple of them, not %s", describe(e, class));
    bool found = false;
    enter_recursion(e);
    FOR_EACH (choice, class.sequence->items)
        found = found || is_instance(e, value, choice);
    leave_recursion(e);
    return found;
}

BUILTIN(isinstance) {
    return bool_value(is_instance(e, arguments[0], arguments[1]));
}

BUILTIN(type) {
    if (count == 2)
        refuse(e, "type() takes 1 or 3 arguments, but got 2");
    if (count == 3)
        return create_class(e, expect_text(e, arguments[0], "the name of a class"), iterate(e, arguments[1]),
                            arguments[2]);
    return (Value){VALUE_CLASS, .object = class_of(e, arguments[0])};
}

static const char *expect_attribute_name(Evaluator *e, Value name) {
    return expect_text(e, name, "the name of an attribute");
}

// As find_attribute(), but an attribute that only the language may lack is an error: Python would take another branch.
static Value probe_attribute(Evaluator *e, Value owner, const char *name) {
    Value found = find_attribute(e, owner, name);
    if (found.kind || e->frame->is_library)
        return found;
    bool is_tensor = owner.kind == VALUE_TENSOR || is_same(owner, from_prelude(e, "_Tensor"));
    bool is_builtin_module = owner.kind == VALUE_NAMESPACE && owner.object->is_builtin;
    if (is_builtin_module || (is_tensor && strstr(from_prelude(e, "_UNSUPPORTED_TENSOR_ATTRIBUTES").string->text,
                                                  format(e->compiler, " %s ", name))))
        refuse(e, "the language has no %s.%s, so hasattr() and getattr() cannot give Python's answer",
               is_tensor ? "Tensor" : owner.object->name, name);
    return found;
}

BUILTIN(getattr) {
    const char *name = expect_attribute_name(e, arguments[1]);
    Value found = count == 2 ? get_attribute(e, arguments[0], name) : probe_attribute(e, arguments[0], name);
    return found.kind ? found : arguments[2];
}

BUILTIN(hasattr) {
    return bool_value(probe_attribute(e, arguments[0], expect_attribute_name(e, arguments[1])).kind);
}

BUILTIN(setattr) {
    set_attribute(e, arguments[0], expect_attribute_name(e, arguments[1]), arguments[2]);
    return NONE;
}

BUILTIN(descriptor) {
    return pair_value(e->compiler, builtin->variant, arguments[0], count > 1 ? arguments[1] : ABSENT);
}

BUILTIN(delattr) {
    get_attribute(e, arguments[0], expect_attribute_name(e, arguments[1]));
    set_attribute(e, arguments[0], expect_attribute_name(e, arguments[1]), ABSENT);
    return NONE;
}

// With no arguments, they are the class that the calling method was defined in, and that method's first argument.
BUILTIN(super) {
    const Closure *method = e->frame->function;
    if (count == 2 && arguments[0].kind == VALUE_CLASS)
        return pair_value(e->compiler, VALUE_SUPER, arguments[0], arguments[1]);
    Value class = scope_get(e->frame->scope, "__class__");
    if (count || class.kind != VALUE_CLASS || !method || !method->definition->formals.count)
        refuse(e, "super() takes a class and an instance, or no arguments in a method");
    return pair_value(e->compiler, VALUE_SUPER, class, look_up(e, method->definition->formals.items[0].name));
}

BUILTIN(id) {
    if (!e->frame->is_library && arguments[0].kind == VALUE_TENSOR)
        check_fixed_identity(e, arguments[0].tensor);
    int64_t key[] = {arguments[0].kind, arguments[0].integer};
    Value *number = MAP_GET(&e->identities, key);
    if (!number) {
        number = CLONE(e->compiler, ((Value){VALUE_INT, .integer = (int64_t)e->identities.count + 1}));
        MAP_PUT(e->compiler, &e->identities, key, number);
    }
    return *number;
}

static Object *expect_class(Evaluator *e, Value value) {
    if (value.kind != VALUE_CLASS)
        refuse(e, "expected a class, not %s", describe(e, value));
    return value.object;
}

BUILTIN(get_ancestors) {
    ValueList classes = {0};
    APPEND(e->compiler, classes, arguments[0]);
    const Object *class = expect_class(e, arguments[0]);
    FOR_EACH (ancestor, class->ancestors)
        APPEND(e->compiler, classes, (Value){VALUE_CLASS, .object = ancestor});
    return sequence_value(e, VALUE_TUPLE, classes);
}

BUILTIN(new_instance) {
    Object *class = expect_class(e, arguments[0]);
    return object_value(e, VALUE_INSTANCE, (Object){class->name, .parent = class});
}

BUILTIN(set_class) {
    expect_elements(e, arguments[0]);
    get_attribute_holder(e, arguments[0])->parent = expect_class(e, arguments[1]);
    return arguments[0];
}

// Sets an attribute without calling __setattr__, or deletes it if there is no value.
BUILTIN(set_own_attribute) {
    store_attribute(e, arguments[0], expect_attribute_name(e, arguments[1]), count > 2 ? arguments[2] : ABSENT);
    return NONE;
}

static const Table *expect_attribute_table(Evaluator *e, Value owner) {
    const Object *holder = get_attribute_holder(e, owner);
    if (!holder)
        refuse(e, "%s has no __dict__", describe(e, owner));
    return object_get_table(holder);
}

// The third argument is the result if the object itself has no such attribute.
BUILTIN(get_own_attribute) {
    Value value = table_get(expect_attribute_table(e, arguments[0]), expect_attribute_name(e, arguments[1]));
    return value.kind ? value : arguments[2];
}

// With a second argument, the list may be approximate: it is for suggestions.
BUILTIN(list_own_attributes) {
    const Table *table = expect_attribute_table(e, arguments[0]);
    if (table->poison && count == 1)
        check_not_poison(e, create_poison(e, table->poison));
    ValueList names = {0};
    for (const Entry *entry = table->entries; entry; entry = entry->next)
        if (entry->value.kind)
            APPEND(e->compiler, names, string_value(e->compiler, entry->name));
    count_steps(e, names.count);
    return get_item(e, sequence_value(e, VALUE_LIST, names), new_slice(e, NONE, NONE, int_value(-1)));
}

const Builtin object_builtins[] = {
    {"isinstance", isinstance, 2, 2, 0},
    {"type", type, 1, 3, 0},
    {"getattr", getattr, 2, 3, 0},
    {"hasattr", hasattr, 2, 2, 0},
    {"setattr", setattr, 3, 3, 0},
    {"property", descriptor, 1, 2, VALUE_PROPERTY},
    {"staticmethod", descriptor, 1, 1, VALUE_STATIC_METHOD},
    {"classmethod", descriptor, 1, 1, VALUE_CLASS_METHOD},
    {"delattr", delattr, 2, 2, 0},
    {"super", super, 0, 2, 0},
    {"id", id, 1, 1, 0},
    {"_get_ancestors", get_ancestors, 1, 1, 0},
    {"_new_instance", new_instance, 1, 1, 0},
    {"_set_class", set_class, 2, 2, 0},
    {"_set_own_attribute", set_own_attribute, 2, 3, 0},
    {"_get_own_attribute", get_own_attribute, 3, 3, 0},
    {"_list_own_attributes", list_own_attributes, 1, 2, 0},
    {0},
};
