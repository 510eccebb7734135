// Checking that a cached function is pure. Its cache can't outlive a call, so each call evaluates it again, which gives
// Python's result only if it changes nothing and reads nothing that changes.
#include "frontend/state/state.h"

// Returns all that a function can change in the heap, and the number of prints.
static ValueList take_snapshot(Evaluator *e) {
    Compiler *c = e->compiler;
    ValueList snapshot = {0};
    APPEND(c, snapshot, int_value(e->graph->prints.count));
    FOR_EACH (container, e->heap->containers) {
        APPEND(c, snapshot, int_value(container->table ? container->table->count : container->items->count));
        for (int i = 0; !container->table && i < container->items->count; i++)
            APPEND(c, snapshot, container->items->items[i]);
        for (Entry *entry = container->table ? container->table->entries : NULL; entry; entry = entry->next)
            APPEND(c, snapshot, entry->value);
    }
    FOR_EACH (storage, e->heap->storages) {
        const Node *value = storage->tensors.items[0]->base->value.node;
        bool is_written = storage->is_state && value->graph == e->graph && value != storage->initial_value;
        APPEND(c, snapshot, int_value(is_written ? value->id : -1));
    }
    count_steps(e, snapshot.count);
    return snapshot;
}

static bool are_snapshots_equal(ValueList a, ValueList b) {
    bool is_equal = a.count == b.count;
    for (int i = 0; is_equal && i < a.count; i++)
        is_equal = is_same(a.items[i], b.items[i]);
    return is_equal;
}

typedef struct SavedValue {
    Value *address, value;
} SavedValue;
typedef LIST(SavedValue) SavedValueList;

// Makes it an error to read a value that is no longer what the top level left.
static SavedValueList poison_changed_values(Evaluator *e) {
    SavedValueList saved = {0};
    FOR_EACH (container, e->heap->containers) {
        FOR_EACH (location, container->locations) {
            if (!location.entry && location.path->index >= container->items->count)
                continue;
            Value *address = location_get_value(container, &location);
            if (is_same(*address, location.initial))
                continue;
            APPEND(e->compiler, saved, (SavedValue){address, *address});
            *address = create_poison(e, format(e->compiler, "a cached function cannot read '%s', which calls change",
                                               format_path(e->compiler, location.path)));
        }
    }
    return saved;
}

BUILTIN(call_pure) {
    SavedValueList saved = poison_changed_values(e);
    ValueList snapshot = take_snapshot(e);
    Value result = call(e, arguments[0], (Actuals){0});
    if (!are_snapshots_equal(snapshot, take_snapshot(e)))
        refuse(e, "a cached function cannot print, or change a top-level value");
    FOR_EACH (entry, saved)
        *entry.address = entry.value;
    return result;
}

// Reports an error if a cached result, a tensor or a number, depends on the values of a tensor argument or of state.
BUILTIN(check_cached_value) {
    Value value = arguments[0];
    if (value.kind != VALUE_TENSOR && value.kind != VALUE_RUNTIME)
        return NONE;
    Node *root = value.kind == VALUE_TENSOR ? tensor_read(e, value.tensor).node : value.node;
    const int *use_counts = graph_count_uses_by(e->graph, (NodeList){&root, 1, 1});
    count_steps(e, e->graph->nodes.count);
    FOR_EACH (node, e->graph->nodes) {
        const Parameter *parameter = node->kind == NODE_PARAMETER ? &e->graph->parameters.items[node->parameter] : NULL;
        if (parameter && parameter->kind == PARAMETER_TENSOR && use_counts[node->id])
            refuse(e, "a cached function's result cannot depend on '%s', whose values may change", parameter->name);
    }
    return NONE;
}

const Builtin purity_builtins[] = {
    {"_call_pure", call_pure, 1, 1, 0},
    {"_check_cached_value", check_cached_value, 1, 1, 0},
    {0},
};
