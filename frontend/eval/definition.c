// Defining functions and classes.
#include "frontend/signature.h"

#include <string.h>

enum { MAX_ANCESTORS = 100 };

static FieldList read_parameters(Evaluator *e, const Definition *definition) {
    FieldList parameters = {0};
    bool is_shaped = false;
    FOR_EACH (formal, definition->formals) {
        APPEND(e->compiler, parameters, (Field){formal.name, read_type(e, e->frame->scope, formal.annotation)});
        is_shaped |= type_is_shaped(LAST(parameters).type);
    }
    return is_shaped ? parameters : (FieldList){0};
}

Value make_function(Evaluator *e, const Definition *definition) {
    Closure *function = NEW(e->compiler, Closure);
    function->definition = definition;
    function->closure = scope_capture(e->frame->scope);
    function->defaults = NEW_ARRAY(e->compiler, Value, definition->formals.count);
    for (int i = 0; i < definition->formals.count; i++)
        if (definition->formals.items[i].fallback)
            function->defaults[i] = evaluate(e, definition->formals.items[i].fallback);
    if (!e->frame->is_library)
        function->parameters = read_parameters(e, definition);
    return (Value){VALUE_FUNCTION, .function = function};
}

static Value decorate(Evaluator *e, const Definition *definition, Value value) {
    for (int i = definition->decorators.count - 1; i >= 0; i--) {
        Value decorator = evaluate(e, definition->decorators.items[i]);
        set_current_span(e, definition->decorators.items[i]->span);
        value = CALL(e, decorator, value);
    }
    return value;
}

static void define_function(Evaluator *e, const Definition *definition) {
    Value plain = make_function(e, definition);
    Closure *function = plain.function;
    function->is_exported = e->frame->scope->kind == SCOPE_MODULE && !e->frame->is_library &&
                            *definition->name != '_' && (function->parameters.count || !definition->formals.count);
    Value decorated = decorate(e, definition, plain);
    if (e->frame->is_library && decorated.kind == VALUE_ELLIPSIS)
        return; // @op has put it in its namespaces
    if (e->frame->scope == e->main_scope && function->is_exported)
        APPEND(e->compiler, e->exports, (Export){function, .decorated = decorated});
    scope_set(e, e->frame->scope, definition->name, decorated);
}

typedef LIST(Object *) ClassList;

static void check_base(Evaluator *e, Value base) {
    if (base.kind != VALUE_CLASS)
        refuse(e, "the base of a class must be a class, not %s", describe(e, base));
    Value constructor = object_get(base.object, "__new__");
    bool is_builtin_type = base.object->is_builtin && constructor.kind;
    if (!e->frame->is_library && is_builtin_type && !object_get(base.object, "__init_subclass__").kind)
        refuse(e, "a class cannot extend %s", base.object->name);
}

// A class's keywords go to __init_subclass__, except for the one metaclass that changes nothing here.
static ClassList evaluate_bases(Evaluator *e, const Definition *definition, Actuals *keywords) {
    ClassList bases = {0};
    FOR_EACH (expr, definition->bases) {
        Value base = evaluate(e, expr->kind == EXPR_KEYWORD ? expr->operand : expr);
        if (expr->kind != EXPR_KEYWORD) {
            check_base(e, base);
            APPEND(e->compiler, bases, base.object);
        } else if (strcmp(expr->name, "metaclass") != 0) {
            APPEND(e->compiler, keywords->keywords, (Keyword){expr->name, base});
        } else if (base.kind != VALUE_CLASS || strcmp(base.object->name, "ABCMeta") != 0) {
            refuse(e, "the language has no metaclasses other than abc.ABCMeta");
        }
    }
    if (!bases.count && e->classes[CLASS_OBJECT])
        APPEND(e->compiler, bases, e->classes[CLASS_OBJECT]);
    return bases;
}

static bool is_in_any_tail(const ClassList *orders, int order_count, const Object *class) {
    for (int i = 0; i < order_count; i++)
        for (int j = 1; j < orders[i].count; j++)
            if (orders[i].items[j] == class)
                return true;
    return false;
}

// The C3 linearization: merges the bases' own orders, and the order of the bases.
static void order_ancestors(Evaluator *e, Object *class, ClassList bases) {
    int order_count = bases.count + 1;
    ClassList *orders = NEW_ARRAY(e->compiler, ClassList, order_count);
    for (int i = 0; i < bases.count; i++) {
        APPEND(e->compiler, orders[i], bases.items[i]);
        FOR_EACH (ancestor, bases.items[i]->ancestors)
            APPEND(e->compiler, orders[i], ancestor);
    }
    orders[bases.count] = bases;
    for (int i = 0; i < order_count; i++) {
        if (!orders[i].count || is_in_any_tail(orders, order_count, orders[i].items[0]))
            continue;
        APPEND(e->compiler, class->ancestors, orders[i].items[0]);
        if (class->ancestors.count > MAX_ANCESTORS)
            refuse(e, "a class cannot have more than %d ancestors", MAX_ANCESTORS);
        for (ClassList *order = orders; order < orders + order_count; order++)
            if (order->count && order->items[0] == LAST(class->ancestors))
                *order = (ClassList){order->items + 1, order->count - 1, 0};
        i = -1;
    }
    for (int i = 0; i < order_count; i++)
        if (orders[i].count)
            refuse(e, "the bases of %s have no consistent order", class->name);
}

// A field that a base has keeps its position.
static void read_fields(Evaluator *e, Object *class, StmtList body) {
    FieldList inherited = class->parent ? class->parent->fields : (FieldList){0};
    Table positions = {0};
    FOR_EACH (field, inherited) {
        table_set(e->compiler, &positions, field.name, int_value(class->fields.count));
        APPEND(e->compiler, class->fields, field);
    }
    FOR_EACH (stmt, body) {
        if (stmt->kind != STMT_ASSIGN || !stmt->assign.annotation || stmt->assign.targets.items[0]->kind != EXPR_NAME)
            continue;
        const Annotation *type = read_type(e, scope_capture(e->frame->scope), stmt->assign.annotation);
        Field field = {stmt->assign.targets.items[0]->text, type};
        Value position = table_get(&positions, field.name);
        if (position.kind == VALUE_NONE)
            fail_at(e->compiler, stmt->span, "%s already has a field '%s'", class->name, field.name);
        table_set(e->compiler, &positions, field.name, NONE);
        if (!table_get(&class->attributes, "_annotations").kind)
            table_set(e->compiler, &class->attributes, "_annotations", new_dict(e));
        set_item(e, table_get(&class->attributes, "_annotations"), string_value(e->compiler, field.name),
                 string_value(e->compiler, span_text(e->compiler, stmt->assign.annotation->span)));
        if (position.kind)
            class->fields.items[position.integer] = field;
        else
            APPEND(e->compiler, class->fields, field);
        class->is_record |= type_is_shaped(type);
    }
}

// Python calls these implicitly, and the evaluator wouldn't.
static void reject_unsupported_methods(Evaluator *e, const Object *class) {
    static const char *const names[] = {"__getattribute__", "__get__",    "__set__",
                                        "__set_name__",     "__format__", "__del__"};
    for (int i = 0; i < COUNT_OF(names); i++)
        if (table_get(&class->attributes, names[i]).kind == VALUE_FUNCTION)
            refuse(e, "%s defines %s, which the language does not support", class->name, names[i]);
}

static void call_init_subclass(Evaluator *e, Value class, Actuals arguments) {
    Value hook = ABSENT;
    FOR_EACH (ancestor, class.object->ancestors)
        hook = hook.kind ? hook : table_get(&ancestor->attributes, "__init_subclass__");
    APPEND(e->compiler, arguments.positional, class);
    if (hook.kind)
        call(e, hook.kind == VALUE_CLASS_METHOD ? hook.pair->first : hook, arguments);
}

Value create_class(Evaluator *e, const char *name, ValueList base_values, Value attributes) {
    ClassList bases = {0};
    FOR_EACH (base, base_values) {
        check_base(e, base);
        APPEND(e->compiler, bases, base.object);
    }
    if (!bases.count)
        APPEND(e->compiler, bases, e->classes[CLASS_OBJECT]);
    Value class =
        object_value(e, VALUE_CLASS, (Object){name, .parent = bases.items[0], .is_builtin = e->frame->is_library});
    class.object->is_record = class.object->parent->is_record;
    read_fields(e, class.object, (StmtList){0});
    order_ancestors(e, class.object, bases);
    ValueList keys = iterate(e, attributes);
    FOR_EACH (key, keys)
        table_set(e->compiler, &class.object->attributes, expect_text(e, key, "the name of an attribute"),
                  get_item(e, attributes, key));
    reject_unsupported_methods(e, class.object);
    call_init_subclass(e, class, (Actuals){0});
    return class;
}

static void define_class(Evaluator *e, const Definition *definition) {
    Actuals hook_arguments = {0};
    ClassList bases = evaluate_bases(e, definition, &hook_arguments);
    Value made = object_value(e, VALUE_CLASS, (Object){definition->name, .is_builtin = e->frame->is_library});
    Object *class = made.object;
    class->name += class->is_builtin && *class->name == '_';
    class->parent = bases.count ? bases.items[0] : NULL;
    class->is_record = class->parent && class->parent->is_record;
    read_fields(e, class, definition->body);
    if (class->fields.count && class->parent == e->classes[CLASS_OBJECT])
        class->parent = bases.items[0] = from_prelude(e, "_Record").object;
    order_ancestors(e, class, bases);

    Scope *outer = e->frame->scope, *cell = scope_open(e, scope_capture(outer)), *body = scope_open(e, cell);
    scope_set(e, cell, "__class__", made); // for super()
    body->kind = SCOPE_CLASS;
    e->frame->scope = body;
    execute_block(e, definition->body);
    e->frame->scope = outer;
    LIST(const Entry *) entries = {0}; // newest first
    for (const Entry *entry = body->names.entries; entry; entry = entry->next)
        if (entry->value.kind != VALUE_OUTER)
            APPEND(e->compiler, entries, entry);
    for (int i = entries.count - 1; i >= 0; i--)
        table_set(e->compiler, &class->attributes, mangle_name(e, class, entries.items[i]->name),
                  entries.items[i]->value);

    set_current_span(e, definition->span);
    reject_unsupported_methods(e, class);
    ValueList names = {0};
    FOR_EACH (field, class->fields)
        APPEND(e->compiler, names, string_value(e->compiler, field.name));
    if (names.count)
        table_set(e->compiler, &class->attributes, "_fields", sequence_value(e, VALUE_TUPLE, names));
    call_init_subclass(e, made, hook_arguments);
    scope_set(e, outer, definition->name, decorate(e, definition, made));
}

static void run_definition(Evaluator *e, void *argument) {
    const Stmt *stmt = argument;
    (stmt->kind == STMT_CLASS ? define_class : define_function)(e, stmt->definition);
}

// In an imported file, a definition that needs a missing module, as its base or decorator, is an error only when used.
void execute_definition(Evaluator *e, const Stmt *stmt) {
    if (e->frame->is_library || e->frame->scope->kind != SCOPE_MODULE || e->frame->scope == e->main_scope) {
        run_definition(e, (void *)stmt);
        return;
    }
    Failure failure = catch_failure(e, run_definition, (void *)stmt);
    if (failure.outcome == OUTCOME_OK)
        return;
    if (!e->read_poison)
        resume_failure(e, failure);
    const char *name = stmt->definition->name;
    const char *message = format(e->compiler, "%s could not be defined:\n%s", name, failure.diagnostic);
    scope_set(e, e->frame->scope, name, create_poison(e, message));
}
