// Making values, and the tables that hold them by name.
#include "frontend/eval/value.h"

#include <string.h>

enum { MOST_UNINDEXED = 16 };

Value string_value(Compiler *c, const char *text) {
    String string = {.text = text};
    return (Value){VALUE_STRING, .string = CLONE(c, string)};
}

Value pair_value(Compiler *c, ValueKind kind, Value first, Value second) {
    Pair pair = {first, second};
    return (Value){kind, .pair = CLONE(c, pair)};
}

ValueList copy_values(Compiler *c, ValueList values) {
    if (!values.count)
        return (ValueList){0};
    return (ValueList){duplicate(c, values.items, values.count, sizeof(Value)), values.count, values.count};
}

DType number_dtype(Value number) {
    switch (number.kind) {
    case VALUE_BOOL:
    case VALUE_CONDITION: return DTYPE_BOOL;
    case VALUE_FLOAT: return DTYPE_F64;
    case VALUE_RUNTIME: return number.node->dtype;
    default: return DTYPE_I64;
    }
}

Entry *table_find(const Table *table, const char *name) {
    if (table->index)
        return map_get(table->index, name, strlen(name));
    for (Entry *entry = table->entries; entry; entry = entry->next)
        if (*entry->name == *name && strcmp(entry->name, name) == 0)
            return entry;
    return NULL;
}

Value table_get(const Table *table, const char *name) {
    const Entry *entry = table_find(table, name);
    return entry ? entry->value : ABSENT;
}

void table_insert(Compiler *c, Table *table, Entry *entry) {
    entry->generation = table->generation;
    entry->next = table->entries;
    table->entries = entry;
    if (++table->count <= MOST_UNINDEXED)
        return;
    const Entry *indexed = table->index ? entry->next : NULL;
    if (!table->index)
        table->index = NEW(c, Map);
    for (; entry != indexed; entry = entry->next)
        map_put(c, table->index, entry->name, strlen(entry->name), entry);
}

Entry *table_add(Compiler *c, Table *table, const char *name) {
    Entry *entry = table_find(table, name);
    if (!entry) {
        entry = NEW(c, Entry);
        entry->name = name;
        table_insert(c, table, entry);
    }
    return entry;
}

void table_set(Compiler *c, Table *table, const char *name, Value value) {
    table_add(c, table, name)->value = value;
}

Value object_get(const Object *object, const char *name) {
    if (!object)
        return ABSENT;
    Value found = table_get(object_get_table(object), name);
    for (int i = 0; !found.kind && i < object->ancestors.count; i++)
        found = table_get(&object->ancestors.items[i]->attributes, name);
    return found.kind || object->ancestors.count ? found : object_get(object->parent, name);
}

bool object_inherits(const Object *class, const Object *ancestor) {
    for (int i = 0; class && i < class->ancestors.count; i++)
        if (class->ancestors.items[i] == ancestor)
            return true;
    return class && class == ancestor;
}
