// Finding what the top level leaves reachable, by a breadth-first search that gives each value its shortest name.
#include "frontend/state/state.h"

#include <string.h>

typedef struct Reference {
    Value value;
    const AccessPath *path;
} Reference;

typedef struct HeapScanner {
    Evaluator *evaluator;
    Compiler *compiler;
    Heap *heap;
    LIST(Reference) queue;
    LIST(Reference) modules; // those that are inside no other
    Map visited, storages;   // by address; the latter by that of the base
} HeapScanner;

const AccessPath *extend_path(Compiler *c, const AccessPath *parent, const char *key, int index) {
    return CLONE(c, ((AccessPath){parent, key, index, parent && parent->is_inside_module}));
}

// A module's three dicts are left out of names, as in state_dict(), and so are those behind an optimizer's `state`.
static bool is_omitted_key(const char *key) {
    static const char *const keys[] = {"_modules", "_parameters", "_buffers", "_entries"};
    for (int i = 0; i < COUNT_OF(keys); i++)
        if (strcmp(key, keys[i]) == 0)
            return true;
    return false;
}

const char *format_path(Compiler *c, const AccessPath *path) {
    const char *name = NULL;
    for (; path; path = path->parent) {
        const char *key = path->key ? path->key : format(c, "%d", path->index);
        if (!name || !is_omitted_key(key))
            name = name ? format(c, "%s.%s", key, name) : key;
    }
    return name;
}

static bool is_first_visit(HeapScanner *scanner, const void *address) {
    bool is_first = !MAP_GET(&scanner->visited, address);
    MAP_PUT(scanner->compiler, &scanner->visited, address, address);
    return is_first;
}

static void enqueue(HeapScanner *scanner, Value value, const AccessPath *path) {
    if (!is_number(value) && value.kind != VALUE_STRING)
        APPEND(scanner->compiler, scanner->queue, (Reference){value, path});
}

// A container that is tracked is no longer global, so functions may change it.
static Container *add_container(HeapScanner *scanner, Container container, bool *is_global) {
    *is_global = false;
    container.initial = container.items ? *container.items : (ValueList){0};
    APPEND(scanner->compiler, scanner->heap->containers, CLONE(scanner->compiler, container));
    return LAST(scanner->heap->containers);
}

static void add_location(HeapScanner *scanner, Container *container, Location location) {
    APPEND(scanner->compiler, container->locations, location);
    enqueue(scanner, location.initial, location.path);
}

// A dict's key that is no string is named by its position.
static void scan_table(HeapScanner *scanner, Container model, bool *is_global) {
    Container *container = add_container(scanner, model, is_global);
    int count = model.table->count;
    Entry **entries = (Entry **)NEW_ARRAY(scanner->compiler, Entry *, count);
    for (Entry *entry = model.table->entries; entry; entry = entry->next)
        entries[--count] = entry;
    for (int i = 0; i < model.table->count; i++) {
        const char *key = *entries[i]->name == '\xff' ? NULL : entries[i]->name;
        const AccessPath *path = extend_path(scanner->compiler, model.path, key, i);
        add_location(scanner, container, (Location){path, entries[i], .initial = entries[i]->value});
    }
}

static void scan_scopes(HeapScanner *scanner, Scope *scope, const AccessPath *path) {
    const Evaluator *e = scanner->evaluator;
    for (; scope != e->builtins && scope != e->library_scope && is_first_visit(scanner, scope); scope = scope->parent)
        if (scope->parent != e->library_scope || scope->kind != SCOPE_MODULE)
            scan_table(scanner, (Container){path, .table = &scope->names}, &scope->is_global);
}

static bool is_module(const Object *object) {
    return object_get(object, "state_dict").kind && table_get(&object->attributes, "_parameters").kind;
}

static void scan_object(HeapScanner *scanner, Value value, Object *object, const AccessPath *path) {
    if (!object || object->is_builtin || !is_first_visit(scanner, object))
        return;
    if (value.kind == VALUE_INSTANCE && !path->is_inside_module && is_module(object)) {
        APPEND(scanner->compiler, scanner->modules, (Reference){value, path});
        path = CLONE(scanner->compiler, ((AccessPath){path->parent, path->key, path->index, true}));
    }
    if (object->scope) {
        scan_scopes(scanner, object->scope, path);
        object->is_global = object->scope->is_global;
    } else {
        scan_table(scanner, (Container){path, .table = &object->attributes}, &object->is_global);
    }
    if (object->parent)
        enqueue(scanner, (Value){VALUE_CLASS, .object = object->parent}, path);
    FOR_EACH (ancestor, object->ancestors)
        enqueue(scanner, (Value){VALUE_CLASS, .object = ancestor}, path);
}

static void scan_sequence(HeapScanner *scanner, Value value, const AccessPath *path) {
    Sequence *sequence = value.sequence;
    if (sequence->subclass == scanner->evaluator->classes[CLASS_RANGE])
        return;
    if (!is_first_visit(scanner, sequence)) {
        MAP_PUT(scanner->compiler, &scanner->heap->shared_sequences, sequence, sequence);
        return;
    }
    Container model = {path, .items = &sequence->items, .poison = &sequence->poison};
    Container *container = value.kind == VALUE_LIST ? add_container(scanner, model, &sequence->is_global) : NULL;
    for (int i = 0; i < sequence->items.count; i++) {
        Location location = {extend_path(scanner->compiler, path, NULL, i), .initial = sequence->items.items[i]};
        if (container)
            add_location(scanner, container, location);
        else
            enqueue(scanner, location.initial, location.path);
    }
}

static bool has_constant_shape(const TensorImpl *tensor) {
    return size_is_constant(shape_count_elements(tensor->value.node->graph->sizes, tensor_shape(tensor)));
}

// A tensor with a history, or with a computed size, is neither state nor a constant.
static void scan_tensor(HeapScanner *scanner, Value value, const AccessPath *path) {
    Compiler *c = scanner->compiler;
    TensorImpl *tensor = value.tensor;
    const TapeEntry *history = tensor->value.grad_fn;
    if ((history && history->kind != TAPE_LEAF) || !has_constant_shape(tensor))
        return;
    Storage *storage = MAP_GET(&scanner->storages, tensor->base);
    if (!storage) {
        storage = CLONE(c, ((Storage){.variable.initial = graph_cast(tensor->value.node, tensor->dtype),
                                      .variable.is_complex = dtype_is_complex(tensor->dtype),
                                      .path = path}));
        MAP_PUT(c, &scanner->storages, tensor->base, storage);
        APPEND(c, scanner->heap->storages, storage);
    }
    storage->reference_count++;
    if (tensor->heap_tensor)
        return;
    storage->is_state |= tensor->is_state || history;
    APPEND(c, storage->tensors, tensor);
    tensor->heap_tensor = CLONE(c, ((HeapTensor){.tensor = tensor, .storage = storage, .path = path}));
    tensor->heap_tensor->is_contiguous = !tensor->is_permuted && !tensor->base->dim_order;
    APPEND(c, scanner->heap->tensors, tensor->heap_tensor);
    scan_object(scanner, value, get_attribute_holder(scanner->evaluator, value), path);
    enqueue(scanner, tensor->grad, extend_path(c, path, "grad", 0));
    tensor->has_initial_grad = true;
}

static void scan_function(HeapScanner *scanner, Value value, const AccessPath *path) {
    const Closure *function = value.function;
    if (!is_first_visit(scanner, function))
        return;
    scan_scopes(scanner, function->closure, path);
    scan_object(scanner, value, get_attribute_holder(scanner->evaluator, value), path);
    for (int i = 0; i < function->definition->formals.count; i++)
        enqueue(scanner, function->defaults[i],
                extend_path(scanner->compiler, path, function->definition->formals.items[i].name, 0));
}

static void scan_value(HeapScanner *scanner, Value value, const AccessPath *path) {
    switch (value.kind) {
    case VALUE_TUPLE:
    case VALUE_LIST: scan_sequence(scanner, value, path); break;
    case VALUE_DICT:
        if (!is_first_visit(scanner, value.dict))
            break;
        scan_table(scanner, (Container){path, &value.dict->values, &value.dict->keys, .poison = &value.dict->poison},
                   &value.dict->is_global);
        FOR_EACH (key, value.dict->keys)
            enqueue(scanner, key, extend_path(scanner->compiler, path, "key", 0));
        break;
    case VALUE_TENSOR: scan_tensor(scanner, value, path); break;
    case VALUE_FUNCTION: scan_function(scanner, value, path); break;
    case VALUE_METHOD:
    case VALUE_STATIC_METHOD:
    case VALUE_CLASS_METHOD:
    case VALUE_PROPERTY:
    case VALUE_SUPER:
        enqueue(scanner, value.pair->first, path);
        enqueue(scanner, value.pair->second, path);
        break;
    case VALUE_NAMESPACE:
    case VALUE_CLASS:
    case VALUE_INSTANCE: scan_object(scanner, value, value.object, path); break;
    default: break;
    }
}

// ---- The names that state_dict() gives

static const Dict *get_state_dict(Evaluator *e, Value module) {
    Value method = ABSENT; // nn.Module's own, and not an override
    FOR_EACH (ancestor, module.object->parent->ancestors)
        method = table_get(&ancestor->attributes, "state_dict").kind ? table_get(&ancestor->attributes, "state_dict")
                                                                     : method;
    Keyword keep_vars = {"keep_vars", bool_value(true)};
    Value result = method.kind ? call(e, method, (Actuals){{&module, 1, 1}, {&keep_vars, 1, 1}}) : ABSENT;
    return result.kind == VALUE_DICT ? result.dict : new_dict(e).dict;
}

static StateVariable *find_member_variable(Evaluator *e, const Dict *members, Value key) {
    Value member = dict_get(e, members, key);
    return member.kind == VALUE_TENSOR && member.tensor->heap_tensor ? &member.tensor->heap_tensor->storage->variable
                                                                     : NULL;
}

static void name_members(Evaluator *e, const Dict *members, const char *module_name) {
    bool has_unnamed = false;
    FOR_EACH (key, members->keys)
        has_unnamed |= find_member_variable(e, members, key) && !find_member_variable(e, members, key)->names.count;
    FOR_EACH (key, members->keys) {
        StateVariable *variable = has_unnamed ? find_member_variable(e, members, key) : NULL;
        if (!variable)
            continue;
        variable->is_module_member = true;
        APPEND(e->compiler, variable->names, format(e->compiler, "%s.%s", module_name, expect_text(e, key, "a key")));
        APPEND(e->compiler, e->heap->member_names, LAST(variable->names));
        APPEND(e->compiler, e->heap->members, variable);
    }
}

// The largest module goes first, so that a variable that holds a part of it adds no names.
static void name_module_members(HeapScanner *scanner) {
    Evaluator *e = scanner->evaluator;
    int count = scanner->modules.count;
    const Dict **members = (const Dict **)NEW_ARRAY(e->compiler, const Dict *, count);
    for (int i = 0; i < count; i++)
        members[i] = get_state_dict(e, scanner->modules.items[i].value);
    for (int named_count = 0; named_count < count; named_count++) {
        int largest = -1;
        count_steps(e, count);
        for (int i = 0; i < count; i++)
            if (members[i] && (largest < 0 || members[i]->keys.count > members[largest]->keys.count))
                largest = i;
        name_members(e, members[largest], format_path(e->compiler, scanner->modules.items[largest].path));
        members[largest] = NULL;
    }
}

void scan_heap(Evaluator *e, ValueList late_modules) {
    HeapScanner scanner = {e, e->compiler, .heap = e->heap = NEW(e->compiler, Heap)};
    e->heap->script = e->graph;
    e->heap->operation_hook = e->operation_hook;
    e->heap->is_grad_enabled = e->tape.is_recording;
    scan_scopes(&scanner, e->main_scope, NULL);
    FOR_EACH (module, late_modules)
        enqueue(&scanner, module, extend_path(e->compiler, NULL, module.object->name, 0));
    for (int i = 0; i < scanner.queue.count; i++)
        scan_value(&scanner, scanner.queue.items[i].value, scanner.queue.items[i].path);
    name_module_members(&scanner);
    FOR_EACH (storage, e->heap->storages) {
        if (!storage->variable.names.count)
            APPEND(e->compiler, storage->variable.names, format_path(e->compiler, storage->path));
        storage->is_expanded = is_expanded(e, storage->tensors.items[0]);
        FOR_EACH (tensor, storage->tensors)
            storage->has_distinct_views |= !tensor_has_same_map(e, tensor, storage->tensors.items[0]);
    }
    FOR_EACH (tracked, e->heap->tensors)
        tracked->snapshot = *tracked->tensor;
}

void restore_heap(Evaluator *e) {
    FOR_EACH (container, e->heap->containers) {
        if (container->items)
            *container->items = container->initial;
        for (Entry *entry = container->table ? container->table->entries : NULL; entry; entry = entry->next)
            entry->value = ABSENT;
        FOR_EACH (location, container->locations)
            *location_get_value(container, &location) = location.initial;
    }
    FOR_EACH (tracked, e->heap->tensors) {
        tracked->storage->is_state |= tracked->storage->needs_state;
        tracked->snapshot.constant = tracked->tensor->constant; // it is computed once
        *tracked->tensor = tracked->snapshot;
        tracked->storage->replacement = NULL;
    }
}
