// The log of what the body of a run-time loop or branch changes, among the things that existed before it.
//
// Each container is stamped with the generation in which it was made, and each log starts a new one. Every write calls
// one of the log functions first, which saves the old value if the container is older than the current log.
#pragma once

#include "frontend/trace/tensor.h"

typedef enum {
    SLOT_ENTRY,    // a variable, an attribute or a dict's value
    SLOT_LIST,     // all its items
    SLOT_DICT,     // its keys
    SLOT_STORAGE,  // a tensor's value and history
    SLOT_GRADIENT, // a tensor's `.grad`
} SlotKind;

typedef struct WriteSlot {
    SlotKind kind;
    union {
        void *address;
        Entry *entry;
        Sequence *list;
        Dict *dict;
        TensorImpl *tensor;
    };
} WriteSlot;

typedef struct LoggedWrite {
    WriteSlot slot;
    union {
        Value old_value;
        ValueList old_items;
        const TensorImpl *old_tensor;
    };
    bool had_segments;
} LoggedWrite;

typedef struct WriteLog {
    struct WriteLog *outer;
    int generation, first_tensor_id;
    LIST(LoggedWrite) writes;
    Map logged_slots;
} WriteLog;

WriteLog *begin_write_log(Evaluator *e);
void undo_write_log(Evaluator *e, const WriteLog *log); // and ends it
bool has_changed(LoggedWrite write);

static inline bool is_older_than_log(const WriteLog *log, int generation) {
    return !log || generation < log->generation;
}

void set_entry(Evaluator *e, Entry *entry, Value value);
void log_list_write(Evaluator *e, Sequence *list);
void log_dict_write(Evaluator *e, Dict *dict); // before its keys change
void log_tensor_write(Evaluator *e, TensorImpl *tensor);
void log_gradient_write(Evaluator *e, TensorImpl *tensor);
// Reports an error if `what`, which the log can't undo, would change something from before the current region.
void check_outside_region(Evaluator *e, bool is_old, const char *what);

// What is loaded on first use, such as state, belongs to the whole function. These bracket such loading.
typedef struct SuspendedRegions {
    WriteLog *log;
    TapeLoop *loop;
    Region *region;
} SuspendedRegions;
SuspendedRegions suspend_regions(Evaluator *e);
void resume_regions(Evaluator *e, SuspendedRegions suspended);
