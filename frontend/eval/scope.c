// Scopes of names. A call's scope is used again by later calls, unless a function has captured it.
#include "frontend/eval/evaluator.h"

#include "frontend/control/write_log.h"

#include <string.h>

Scope *scope_for_file(Evaluator *e, Scope *parent) {
    Scope scope = {.names.generation = e->generation,
                   .parent = parent,
                   .kind = parent ? SCOPE_MODULE : SCOPE_BUILTINS,
                   .is_global = !e->is_exported,
                   .is_captured = true};
    return CLONE(e->compiler, scope);
}

Scope *scope_open(Evaluator *e, Scope *parent) {
    Scope *scope = e->spare_scopes ? e->spare_scopes : NEW(e->compiler, Scope);
    e->spare_scopes = scope->parent;
    *scope = (Scope){.names.generation = e->generation, .parent = parent, .is_global = !e->is_exported};
    return scope;
}

void scope_close(Evaluator *e, Scope *scope) {
    if (scope->is_captured)
        return;
    for (Entry *entry = scope->names.entries, *next; entry; entry = next) {
        next = entry->next;
        entry->next = e->spare_entries;
        e->spare_entries = entry;
    }
    scope->parent = e->spare_scopes;
    e->spare_scopes = scope;
}

Scope *scope_capture(Scope *scope) {
    for (Scope *outer = scope; outer && !outer->is_captured; outer = outer->parent)
        outer->is_captured = true;
    return scope->kind == SCOPE_CLASS ? scope->parent : scope;
}

static Entry *own_entry(Evaluator *e, Scope *scope, const char *name) {
    Entry *entry = table_find(&scope->names, name);
    if (entry)
        return entry->value.kind == VALUE_OUTER ? entry->value.outer : entry;
    entry = e->spare_entries ? e->spare_entries : NEW(e->compiler, Entry);
    e->spare_entries = entry->next;
    *entry = (Entry){.name = name};
    table_insert(e->compiler, &scope->names, entry);
    return entry;
}

void scope_set(Evaluator *e, Scope *scope, const char *name, Value value) {
    set_entry(e, own_entry(e, scope, name), value);
}

Scope *scope_copy(Evaluator *e, const Scope *scope) {
    Scope *copy = scope_open(e, scope->parent);
    for (const Entry *entry = scope->names.entries; entry; entry = entry->next)
        scope_set(e, copy, entry->name, entry->value);
    return copy;
}

// Names in the built-in scope that start with an underscore are the library's alone.
static bool is_visible(const Scope *scope, const char *name, bool is_library) {
    return scope->kind != SCOPE_BUILTINS || *name != '_' || is_library;
}

static Value find(const Scope *scope, const char *name, bool is_library) {
    for (; scope && is_visible(scope, name, is_library); scope = scope->parent) {
        const Entry *entry = table_find(&scope->names, name);
        if (entry)
            return entry->value.kind == VALUE_OUTER ? entry->value.outer->value : entry->value;
    }
    return ABSENT;
}

Value scope_get(const Scope *scope, const char *name) {
    return find(scope, name, false);
}

Value look_up(Evaluator *e, const char *name) {
    Value value = find(e->frame->scope, name, e->frame->is_library);
    if (value.kind)
        return check_not_poison(e, value);
    refuse_if_lacking(e, name);
    Suggestion suggestion = {.word = name};
    for (const Scope *scope = e->frame->scope; scope && !suggestion.best; scope = scope->parent)
        if (is_visible(scope, name, e->frame->is_library))
            suggestion_consider_table(&suggestion, &scope->names);
    static const char *const namespaces[] = {"torch", "F", "math"};
    for (int i = 0; i < COUNT_OF(namespaces); i++) {
        Value namespace = from_prelude(e, namespaces[i]);
        if (namespace.kind && object_get(namespace.object, name).kind && strlen(name) > 1)
            suggestion.best = format(e->compiler, "%s.%s", namespaces[i], name);
    }
    refuse(e, "'%s' is not defined%s", name, suggestion_text(e, &suggestion));
}

void declare_outer(Evaluator *e, const char *name, bool is_global) {
    Scope *scope = e->frame->scope, *owner = scope;
    while (owner->kind < SCOPE_MODULE && (is_global || owner == scope || !table_find(&owner->names, name)))
        owner = owner->parent;
    if (!is_global && owner->kind >= SCOPE_MODULE)
        refuse(e, "no enclosing function has a variable '%s'", name);
    check_changeable(e, owner->is_global, format(e->compiler, "the variable '%s'", name));
    if (owner != scope)
        table_set(e->compiler, &scope->names, name, (Value){VALUE_OUTER, .outer = own_entry(e, owner, name)});
}
