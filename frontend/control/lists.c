// Lists that a run-time loop or branch appends to. Such a list holds *segments*, each of which stands for a run-time
// number of items, and the program sees it through the prelude's `_RuntimeList`.
#include "frontend/control/aliases.h"
#include "frontend/control/control.h"

#include <string.h>

static Value copy_items(Evaluator *e, ValueList items) {
    return sequence_value(e, VALUE_TUPLE, copy_values(e->compiler, items));
}

Value wrap_runtime_list(Evaluator *e, Value list) {
    Object wrapper = {"list", .parent = from_prelude(e, "_RuntimeList").object};
    Value value = object_value(e, VALUE_INSTANCE, wrapper);
    table_set(e->compiler, &value.object->attributes, "_list", list);
    return value;
}

Value unwrap_runtime_list(const Evaluator *e, Value value) {
    bool is_wrapper = value.kind == VALUE_INSTANCE && value.object->parent == from_prelude(e, "_RuntimeList").object;
    return is_wrapper ? table_get(&value.object->attributes, "_list") : value;
}

static bool has_items_at(ValueList list, int start, ValueList items) {
    for (int i = 0; i < items.count; i++)
        if (!is_same(list.items[start + i], items.items[i]))
            return false;
    return true;
}

static Growth compare_items(ValueList before, ValueList after) {
    if (after.count < before.count)
        return GROWTH_NONE;
    if (has_items_at(after, 0, before))
        return GROWTH_BACK;
    return has_items_at(after, after.count - before.count, before) ? GROWTH_FRONT : GROWTH_NONE;
}

Growth get_growth(LoggedWrite write) {
    bool is_longer = write.slot.kind == SLOT_LIST && write.slot.list->items.count > write.old_items.count;
    if (is_longer && !write.old_items.count && write.slot.list->has_prepended)
        return GROWTH_FRONT;
    return is_longer ? compare_items(write.old_items, write.slot.list->items) : GROWTH_NONE;
}

static void insert_item(Evaluator *e, Sequence *list, Value item, Growth side) {
    log_list_write(e, list);
    APPEND(e->compiler, list->items, item);
    if (side == GROWTH_BACK)
        return;
    count_steps(e, list->items.count);
    memmove(list->items.items + 1, list->items.items, (list->items.count - 1) * sizeof item);
    list->items.items[0] = item;
}

void insert_segment(Evaluator *e, Sequence *list, Value segment, Growth side) {
    insert_item(e, list, segment, side);
    list->has_segments = true;
}

Value call_on_items(Evaluator *e, const char *function, const Sequence *list) {
    return CALL(e, from_prelude(e, function), copy_items(e, list->items));
}

static void add_item_sources(Evaluator *e, Value item, TensorImplList *sources) {
    item = item.kind == VALUE_INSTANCE ? table_get(&item.object->attributes, "rows") : item;
    TensorImplList bases = item.kind == VALUE_TENSOR ? list_possible_bases(e, item.tensor) : (TensorImplList){0};
    FOR_EACH (base, bases)
        add_unique_tensor(e->compiler, sources, base);
}

static bool has_varying_items(const ValueTree *rows, const Region *region) {
    for (int axis = 1; rows && axis < rows->shape.rank; axis++)
        if (size_depends_on(rows->shape.sizes[axis], region))
            return true;
    return false;
}

static ValueTree *capture_part(Evaluator *e, Value part) {
    return part.kind == VALUE_TENSOR ? capture_value(e, part, e->write_log) : NULL;
}

Appended capture_appended(Evaluator *e, Sequence *list, ValueList before, Growth side) {
    ValueList added = list->items;
    if (added.count > before.count && before.count && compare_items(before, added) != side)
        refuse(e, "a run-time loop can add items to only one end of a list");
    added.count -= before.count;
    Value items = copy_items(e, (ValueList){added.items + (side == GROWTH_BACK ? before.count : 0), added.count, 0});
    Appended appended = {list, side, .segment = CALL(e, from_prelude(e, "_join_items"), items)};
    FOR_EACH (item, items.sequence->items)
        add_item_sources(e, item, &appended.sources);
    appended.rows = capture_part(e, object_get(appended.segment.object, "rows"));
    appended.mask = capture_part(e, object_get(appended.segment.object, "mask"));
    if (has_varying_items(appended.rows, e->graph->region))
        appended.shapes = capture_part(e, call_with(e, get_attribute(e, appended.segment, "get_shapes"), NULL, 0));
    return appended;
}

static Value stack_part(Evaluator *e, const ValueTree *part, TapeLoop *loop) {
    return part ? tensor_value(e, traced_stack(&e->tape, loop, part->traced), part->dtype) : NONE;
}

// The number of iterations that ran. It is a size only where a slice can have that length.
static Value count_iterations(const Region *region) {
    if (!region_may_exit_early(region))
        return size_value(region->trip_count);
    return region->parent ? number_from_node(region->node)
                          : size_value(graph_computed_size(region->node, region->trip_count));
}

void commit_appended(Evaluator *e, Appended appended, TapeLoop *loop) {
    const Region *region = loop->region;
    if (!appended.rows || !region_is_bounded(region)) {
        const char *problem =
            appended.rows ? "the loop needs a bound on its iterations: write 'for _ in range(LIMIT):' with a 'break'"
                          : "its items must be numbers, or tensors of one dtype and shape";
        insert_segment(e, appended.list, CALL(e, from_prelude(e, "_UnknownItems"), string_value(e->compiler, problem)),
                       appended.side);
        return;
    }
    Value stacks[] = {stack_part(e, appended.rows, loop), stack_part(e, appended.mask, loop),
                      stack_part(e, appended.shapes, loop)};
    Value segment =
        CALL(e, get_attribute(e, appended.segment, "repeat"), copy_items(e, (ValueList){stacks, COUNT_OF(stacks), 0}),
             count_iterations(region), bool_value(region->parent), bool_value(appended.side == GROWTH_FRONT));
    set_merge_sources(e, object_get(segment.object, "rows").tensor->base, appended.sources, NULL);
    insert_segment(e, appended.list, segment, appended.side);
}

BUILTIN(prepend) {
    Sequence *list = unwrap_runtime_list(e, arguments[0]).sequence;
    check_changeable(e, list->is_global, "a list");
    insert_item(e, list, arguments[1], GROWTH_FRONT);
    list->has_prepended = true;
    return NONE;
}

// Takes a copy of the items of a list, and the list's parts. In PyTorch, its rows are those items themselves.
BUILTIN(mark_list_items) {
    TensorImpl *items = expect_elements(e, arguments[0]);
    TensorImplList sources = {0};
    FOR_EACH (part, arguments[1].sequence->items)
        add_item_sources(e, part, &sources);
    Value copy = tensor_value(e, traced_copy(&e->tape, tensor_read(e, items)), items->dtype);
    set_merge_sources(e, copy.tensor, sources, NULL);
    copy.tensor->write_error = "cannot write to an item of a list of a run-time length; stack() the list first";
    if (copy.tensor->value.grad_fn)
        copy.tensor->value.grad_fn->has_list_items = true;
    return copy;
}

// Replaces the items of a list by one segment.
BUILTIN(set_segment) {
    Sequence *list = unwrap_runtime_list(e, arguments[0]).sequence;
    log_list_write(e, list);
    list->items = (ValueList){0};
    insert_segment(e, list, arguments[1], GROWTH_BACK);
    return NONE;
}

BUILTIN(list_parts) {
    return copy_items(e, unwrap_runtime_list(e, arguments[0]).sequence->items);
}

// The indices of the run-time loops that are in progress.
BUILTIN(list_loop_indices) {
    ValueList indices = {0};
    for (const Region *region = e->graph->region; region; region = region->parent)
        if (!region->is_branch)
            APPEND(e->compiler, indices, size_value(region->index));
    return sequence_value(e, VALUE_TUPLE, indices);
}

const Builtin control_builtins[] = {
    {"_list_parts", list_parts, 1, 1, 0},
    {"_mark_list_items", mark_list_items, 2, 2, 0},
    {"_prepend", prepend, 2, 2, 0},
    {"_set_segment", set_segment, 2, 2, 0},
    {"_list_loop_indices", list_loop_indices, 0, 0, 0},
    {0},
};
