// Tuples, lists, strings and dicts: reading and writing their items.
#include "frontend/eval/evaluator.h"

#include "frontend/control/write_log.h"

#include <inttypes.h>
#include <math.h>

int64_t length_of(Evaluator *e, Value value) {
    if (value.kind == VALUE_DICT)
        return value.dict->keys.count;
    return is_sequence(value) ? value.sequence->items.count : value.kind == VALUE_STRING ? iterate(e, value).count : -1;
}

Value sequence_value(Evaluator *e, ValueKind kind, ValueList items) {
    Sequence sequence = {.items = items, .generation = e->generation, .is_global = !e->is_exported};
    return (Value){kind, .sequence = CLONE(e->compiler, sequence)};
}

Value new_dict(Evaluator *e) {
    Dict dict = {.values.generation = e->generation, .is_global = !e->is_exported};
    return (Value){VALUE_DICT, .dict = CLONE(e->compiler, dict)};
}

// Equal keys have equal spellings.
static const char *spell_key(Evaluator *e, Value key) {
    if (key.kind == VALUE_STRING)
        return expect_text(e, key, "a key");
    count_steps(e, 1);
    if (key.kind == VALUE_LIST || key.kind == VALUE_DICT)
        refuse(e, "a %s cannot be a key; use a tuple", describe(e, key));
    if (key.kind == VALUE_INSTANCE && special_method(e, key, "__hash__").kind == VALUE_FUNCTION)
        refuse(e, "%s defines __hash__, which the language does not support", describe(e, key));
    if (key.kind == VALUE_INSTANCE && special_method(e, key, "_get_hash_key").kind)
        return spell_key(e, CALL(e, special_method(e, key, "_get_hash_key"), key));
    if (is_number(key) && !is_constant_number(key))
        refuse_run_time(e, key, "this key");
    if (key.kind == VALUE_FLOAT && fabs(key.real) < 0x1p63 && key.real == trunc(key.real))
        key = int_value((int64_t)key.real);
    // No string holds the byte 0xff.
    if (key.kind != VALUE_TUPLE)
        return format(e->compiler, "\xff%d %" PRIx64, key.kind == VALUE_BOOL ? VALUE_INT : key.kind, key.integer);
    Text spelling = {.compiler = e->compiler};
    enter_recursion(e);
    text_add(&spelling, "\xff(%d", key.sequence->items.count);
    FOR_EACH (item, key.sequence->items)
        text_add(&spelling, "\xff,%s", spell_key(e, item));
    leave_recursion(e);
    return text_string(&spelling);
}

Value dict_get(Evaluator *e, const Dict *dict, Value key) {
    return table_get(&dict->values, spell_key(e, key));
}

static void dict_set(Evaluator *e, Dict *dict, Value key, Value value) {
    check_changeable(e, dict->is_global, "a dict");
    const char *spelling = spell_key(e, key);
    log_dict_write(e, dict);
    if (value.kind && !table_get(&dict->values, spelling).kind)
        APPEND(e->compiler, dict->keys, key);
    set_entry(e, table_add(e->compiler, &dict->values, spelling), value);
    if (value.kind)
        return;
    ValueList kept = {0};
    count_steps(e, dict->keys.count);
    FOR_EACH (other, dict->keys)
        if (dict_get(e, dict, other).kind)
            APPEND(e->compiler, kept, other);
    dict->keys = kept;
}

Value new_slice(Evaluator *e, Value start, Value stop, Value step) {
    Value slice = object_value(e, VALUE_INSTANCE, (Object){"slice", .parent = e->classes[CLASS_SLICE]});
    table_set(e->compiler, &slice.object->attributes, "start", start);
    table_set(e->compiler, &slice.object->attributes, "stop", stop);
    table_set(e->compiler, &slice.object->attributes, "step", step);
    return slice;
}

// The positions that a slice takes from a sequence.
typedef struct Stride {
    int64_t start, step, count;
} Stride;

static int64_t slice_bound(Evaluator *e, Value bound, int64_t length, int64_t step, bool is_start) {
    int64_t low = step > 0 ? 0 : -1, high = length + low;
    if (bound.kind <= VALUE_NONE)
        return is_start == (step > 0) ? low : high;
    int64_t position = expect_constant(e, bound, "a slice of a sequence");
    return position < 0 ? MAX(position + length, low) : MIN(position, high);
}

static Stride resolve_slice(Evaluator *e, const Object *slice, int64_t length) {
    Value given = object_get(slice, "step");
    int64_t step = given.kind <= VALUE_NONE ? 1 : expect_constant(e, given, "a slice of a sequence");
    if (step == 0)
        refuse(e, "the step of a slice cannot be 0");
    step = MAX(MIN(step, INT32_MAX), -INT32_MAX);
    int64_t start = slice_bound(e, object_get(slice, "start"), length, step, true);
    int64_t stop = slice_bound(e, object_get(slice, "stop"), length, step, false);
    return (Stride){start, step, MAX((stop - start + step + (step > 0 ? -1 : 1)) / step, 0)};
}

static bool is_slice(const Evaluator *e, Value key) {
    return key.kind == VALUE_INSTANCE && key.object->parent == e->classes[CLASS_SLICE];
}

static int resolve_index(Evaluator *e, Value owner, int length, Value key) {
    int64_t index = expect_constant(e, key, "an index into a sequence");
    if (index < -length || index >= length) {
        set_exception(e, "IndexError");
        refuse(e, "index %" PRId64 " is out of range for a %s of length %d", index, describe(e, owner), length);
    }
    return (int)(index < 0 ? index + length : index);
}

static Value slice_sequence(Evaluator *e, Value owner, ValueList items, const Object *slice) {
    Stride stride = resolve_slice(e, slice, items.count);
    ValueList taken = {0};
    count_steps(e, stride.count);
    for (int64_t i = 0; i < stride.count; i++)
        APPEND(e->compiler, taken, items.items[stride.start + i * stride.step]);
    if (owner.kind == VALUE_STRING)
        return CALL(e, from_prelude(e, "_concatenate"), sequence_value(e, VALUE_LIST, taken));
    Value part = sequence_value(e, owner.kind, taken);
    if (owner.sequence->subclass == e->classes[CLASS_SHAPE] || owner.sequence->subclass == e->classes[CLASS_RANGE])
        part.sequence->subclass = owner.sequence->subclass;
    return part;
}

static _Noreturn void refuse_key(Evaluator *e, const Dict *dict, Value key) {
    Suggestion suggestion = {.word = key.kind == VALUE_STRING ? key.string->text : ""};
    suggestion_consider_table(&suggestion, &dict->values);
    const char *key_text = to_repr(e, key);
    set_exception(e, "KeyError");
    refuse(e, "the dict has no key %s%s", key_text, suggestion_text(e, &suggestion));
}

Value get_item(Evaluator *e, Value owner, Value key) {
    if (is_sequence(owner) || owner.kind == VALUE_STRING) {
        ValueList items = begin_iteration(e, owner).source.sequence->items;
        if (is_slice(e, key))
            return slice_sequence(e, owner, items, key.object);
        return items.items[resolve_index(e, owner, items.count, key)];
    }
    if (owner.kind == VALUE_DICT) {
        Value found = dict_get(e, owner.dict, key);
        if (!found.kind)
            refuse_key(e, owner.dict, key);
        return found;
    }
    Value method = owner.kind == VALUE_CLASS ? object_get(owner.object, "__class_getitem__")
                                             : special_method(e, owner, "__getitem__");
    method = method.kind == VALUE_CLASS_METHOD ? method.pair->first : method;
    if (!method.kind)
        refuse(e, "%s cannot be indexed", describe(e, owner));
    return CALL(e, method, owner, key);
}

static void splice(Evaluator *e, ValueList *items, Stride stride, ValueList added) {
    if (stride.step != 1)
        refuse(e, "a slice of a list that is changed cannot have a step");
    int end = (int)(stride.start + stride.count);
    ValueList tail =
        copy_values(e->compiler, (ValueList){end ? items->items + end : items->items, items->count - end, 0});
    count_steps(e, tail.count);
    items->count = (int)stride.start;
    FOR_EACH (item, added)
        APPEND(e->compiler, *items, item);
    FOR_EACH (item, tail)
        APPEND(e->compiler, *items, item);
}

static void list_set(Evaluator *e, Value list, Value key, Value value) {
    check_changeable(e, list.sequence->is_global, "a list");
    log_list_write(e, list.sequence);
    ValueList *items = &list.sequence->items;
    if (is_slice(e, key)) {
        ValueList added = value.kind ? copy_values(e->compiler, iterate(e, value)) : (ValueList){0};
        splice(e, items, resolve_slice(e, key.object, items->count), added);
    } else if (value.kind) {
        items->items[resolve_index(e, list, items->count, key)] = value;
    } else {
        splice(e, items, (Stride){resolve_index(e, list, items->count, key), 1, 1}, (ValueList){0});
    }
}

void set_item(Evaluator *e, Value owner, Value key, Value value) {
    if (owner.kind == VALUE_DICT) {
        dict_set(e, owner.dict, key, value);
    } else if (owner.kind == VALUE_LIST) {
        list_set(e, owner, key, value);
    } else if (owner.kind == VALUE_TUPLE && is_same(get_item(e, owner, key), value)) {
        return; // as after `weights[0] -= step`, which has written in place
    } else {
        Value method = special_method(e, owner, value.kind ? "__setitem__" : "__delitem__");
        if (!method.kind)
            refuse(e, "the items of %s cannot be changed", describe(e, owner));
        call_with(e, method, (Value[]){owner, key, value}, value.kind ? 3 : 2);
    }
}
