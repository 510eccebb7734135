// Reading and writing each kind of slot as one value.
#include "frontend/control/value_tree.h"

#include <string.h>

const char *describe_slot(Evaluator *e, WriteSlot slot) {
    switch (slot.kind) {
    case SLOT_ENTRY:
        if (*slot.entry->name == '\xff') // see spell_key()
            return "an item of a dict";
        return strchr(slot.entry->name, ' ') ? slot.entry->name : format(e->compiler, "'%s'", slot.entry->name);
    case SLOT_LIST: return "a list";
    case SLOT_DICT: return "a dict";
    case SLOT_STORAGE: return "a tensor";
    default: return "a .grad";
    }
}

static Value read_gradient(Evaluator *e, const TensorImpl *tensor) {
    if (tensor->grad.kind != VALUE_TENSOR)
        return ABSENT;
    return tensor->grad_condition ? create_optional(e, "", tensor->grad, number_from_node(tensor->grad_condition))
                                  : tensor->grad;
}

ValueTree *capture_slot(Evaluator *e, WriteSlot slot, const WriteLog *log) {
    ValueTree *tree = NULL;
    switch (slot.kind) {
    case SLOT_ENTRY: return capture_value(e, slot.entry->value, log);
    case SLOT_GRADIENT: return capture_value(e, read_gradient(e, slot.tensor), log);
    case SLOT_STORAGE: tree = capture_value(e, tensor_value(e, slot.tensor->value, slot.tensor->dtype), log); break;
    case SLOT_LIST:
        tree = capture_value(e, sequence_value(e, VALUE_TUPLE, copy_values(e->compiler, slot.list->items)), log);
        tree->value.sequence->has_segments = slot.list->has_segments;
        break;
    case SLOT_DICT:
        tree = NEW(e->compiler, ValueTree);
        *tree =
            (ValueTree){TREE_CONFLICT, .error = "a run-time loop or branch adds keys to this dict, or removes them"};
        break;
    }
    tree->is_constant = false;
    return tree;
}

static void write_gradient(Evaluator *e, TensorImpl *tensor, Value value) {
    bool is_optional = value.kind == VALUE_POISON && value.poison->value.kind;
    log_gradient_write(e, tensor);
    tensor->grad = is_optional ? value.poison->value : value.kind ? check_not_poison(e, value) : NONE;
    tensor->grad_condition = is_optional ? number_node(e, value.poison->condition, DTYPE_BOOL) : NULL;
    tensor->has_initial_grad = false;
}

void write_slot(Evaluator *e, WriteSlot slot, Value value) {
    switch (slot.kind) {
    case SLOT_ENTRY: set_entry(e, slot.entry, value); break;
    case SLOT_GRADIENT: write_gradient(e, slot.tensor, value); break;
    case SLOT_STORAGE:
        log_tensor_write(e, slot.tensor);
        slot.tensor->value = check_not_poison(e, value).tensor->value;
        slot.tensor->version++;
        break;
    case SLOT_LIST:
        if (value.kind == VALUE_POISON)
            refuse(e, "a run-time loop or branch may append to a list, and assign its items; but here %s",
                   value.poison->message);
        log_list_write(e, slot.list);
        slot.list->items = copy_values(e->compiler, value.sequence->items);
        slot.list->has_segments = value.sequence->has_segments;
        break;
    case SLOT_DICT: check_not_poison(e, value); break;
    }
}
