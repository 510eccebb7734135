// Logging and undoing writes.
#include "frontend/control/write_log.h"

#include "frontend/state/state.h"

WriteLog *begin_write_log(Evaluator *e) {
    WriteLog log = {e->write_log, ++e->generation, .first_tensor_id = e->tensor_count};
    return e->write_log = CLONE(e->compiler, log);
}

// Returns the record to fill in, or NULL if none is needed.
static LoggedWrite *add_write(Evaluator *e, WriteSlot slot, bool is_old) {
    WriteLog *log = e->write_log;
    int64_t key[] = {slot.kind, (intptr_t)slot.address};
    if (!log || !is_old || MAP_GET(&log->logged_slots, key))
        return NULL;
    MAP_PUT(e->compiler, &log->logged_slots, key, log);
    APPEND(e->compiler, log->writes, (LoggedWrite){.slot = slot});
    return &LAST(log->writes);
}

static LoggedWrite *add_container_write(Evaluator *e, WriteSlot slot, int generation) {
    if (generation == GENERATION_FROZEN)
        refuse(e,
               "cannot change this container: a run-time loop or branch has assigned it, so it may be one of several; "
               "make a new one");
    return add_write(e, slot, is_older_than_log(e->write_log, generation));
}

void set_entry(Evaluator *e, Entry *entry, Value value) {
    LoggedWrite *write = add_container_write(e, (WriteSlot){SLOT_ENTRY, .entry = entry}, entry->generation);
    if (write)
        write->old_value = entry->value;
    entry->value = value;
}

void log_list_write(Evaluator *e, Sequence *list) {
    LoggedWrite *write = add_container_write(e, (WriteSlot){SLOT_LIST, .list = list}, list->generation);
    if (!write)
        return;
    write->old_items = copy_values(e->compiler, list->items);
    write->had_segments = list->has_segments;
}

void log_dict_write(Evaluator *e, Dict *dict) {
    LoggedWrite *write = add_container_write(e, (WriteSlot){SLOT_DICT, .dict = dict}, dict->values.generation);
    if (write)
        write->old_items = copy_values(e->compiler, dict->keys);
}

static void add_tensor_write(Evaluator *e, WriteSlot slot) {
    LoggedWrite *write = add_write(e, slot, e->write_log && slot.tensor->id < e->write_log->first_tensor_id);
    if (write)
        write->old_tensor = CLONE(e->compiler, *slot.tensor);
}

void log_tensor_write(Evaluator *e, TensorImpl *tensor) {
    add_tensor_write(e, (WriteSlot){SLOT_STORAGE, .tensor = tensor});
}

void log_gradient_write(Evaluator *e, TensorImpl *tensor) {
    if (e->write_log) // where the write doesn't run, an earlier call's gradient remains
        load_gradient(e, tensor);
    add_tensor_write(e, (WriteSlot){SLOT_GRADIENT, .tensor = tensor});
}

void check_outside_region(Evaluator *e, bool is_old, const char *what) {
    if (e->write_log && is_old)
        refuse(e, "cannot %s inside a run-time loop or branch", what);
}

static bool have_same_items(ValueList a, ValueList b) {
    bool are_same = a.count == b.count;
    for (int i = 0; are_same && i < a.count; i++)
        are_same = is_same(a.items[i], b.items[i]);
    return are_same;
}

// A view is only brought up to date, which is no change.
bool has_changed(LoggedWrite write) {
    WriteSlot slot = write.slot;
    switch (slot.kind) {
    case SLOT_ENTRY: return !is_same(slot.entry->value, write.old_value);
    case SLOT_LIST: return !have_same_items(slot.list->items, write.old_items);
    case SLOT_DICT: return !have_same_items(slot.dict->keys, write.old_items);
    case SLOT_STORAGE:
        return slot.tensor->base == slot.tensor && (slot.tensor->value.node != write.old_tensor->value.node ||
                                                    slot.tensor->value.grad_fn != write.old_tensor->value.grad_fn);
    default:
        return !is_same(slot.tensor->grad, write.old_tensor->grad) ||
               slot.tensor->grad_condition != write.old_tensor->grad_condition;
    }
}

static void undo_write(Evaluator *e, LoggedWrite write) {
    WriteSlot slot = write.slot;
    switch (slot.kind) {
    case SLOT_ENTRY: slot.entry->value = write.old_value; break;
    case SLOT_LIST:
        slot.list->items = copy_values(e->compiler, write.old_items);
        slot.list->has_segments = write.had_segments;
        break;
    case SLOT_DICT: slot.dict->keys = write.old_items; break;
    case SLOT_STORAGE:
        slot.tensor->value = write.old_tensor->value;
        slot.tensor->version = write.old_tensor->version;
        slot.tensor->source_history = write.old_tensor->source_history;
        slot.tensor->to_base = write.old_tensor->to_base;
        break;
    case SLOT_GRADIENT:
        slot.tensor->grad = write.old_tensor->grad;
        slot.tensor->grad_condition = write.old_tensor->grad_condition;
        break;
    }
}

void undo_write_log(Evaluator *e, const WriteLog *log) {
    FOR_EACH (write, log->writes)
        undo_write(e, write);
    e->write_log = log->outer;
}

SuspendedRegions suspend_regions(Evaluator *e) {
    SuspendedRegions suspended = {e->write_log, e->tape.loop, e->graph->region};
    resume_regions(e, (SuspendedRegions){0});
    return suspended;
}

void resume_regions(Evaluator *e, SuspendedRegions suspended) {
    e->write_log = suspended.log;
    e->tape.loop = suspended.loop;
    e->graph->region = suspended.region;
}
