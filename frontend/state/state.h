// State: what a file's top-level statements leave, and its exported functions keep from one call to the next.
//
// heap.c finds all that the top level leaves reachable, and restores it before each function is traced. capture.c gives
// the function the state as parameters, and finds what it changed. A change may show that an earlier trace took a value
// for a constant wrongly, so all functions are traced again until nothing new is found. layout.c then orders the state.
#pragma once

#include "frontend/trace/tensor.h"

// How a value is reached from a top-level variable.
typedef struct AccessPath {
    const struct AccessPath *parent;
    const char *key; // or NULL for `index`
    int index;
    bool is_inside_module;
} AccessPath;

// One tensor that the caller's state may have.
typedef struct StateVariable {
    StringList names;
    Node *initial; // in the top level's graph
    const Binding *binding;
    bool is_complex; // as in a Parameter
    bool is_module_member, is_written, is_used;
    const char *write_error; // for its tensors, if a call may leave it sharing memory
    int parameter;           // its index among the current function's parameters, if that has it
} StateVariable;

// The reachable tensors that have one base.
typedef struct Storage {
    StateVariable variable;
    const AccessPath *path;
    TensorImplList tensors;
    int reference_count;
    bool has_distinct_views, is_expanded;
    bool is_state;           // otherwise it is a constant
    bool needs_state;        // a function has changed it as a constant
    bool is_rebound;         // a function assigns another tensor to its only reference
    bool may_be_alias;       // and that one may be another top-level tensor
    Node *initial_value;     // in the current function, once it is loaded
    TensorImpl *replacement; // what the current function has assigned to its only reference, or NULL
} Storage;

// A reachable tensor, as the top level left it.
typedef struct HeapTensor {
    TensorImpl *tensor, snapshot;
    Storage *storage;
    const AccessPath *path;
    bool is_contiguous;
    bool is_grad_read, is_grad_changed; // by some function. If both, the next two are state
    StateVariable grad, has_grad;
} HeapTensor;

// A variable, an attribute or an element.
typedef struct Location {
    const AccessPath *path;
    Entry *entry; // NULL for the element `path->index` of a list
    Value initial;
    StateVariable *number; // if a function changes it from one number to another
    bool is_poisoned;      // a function changes it in a way that the state can't hold
} Location;

// A scope, an object, a list or a dict.
typedef struct Container {
    const AccessPath *path;
    Table *table;              // NULL for a list
    ValueList *items, initial; // a list's elements or a dict's keys; otherwise NULL
    const char **poison;       // of a list or a dict
    LIST(Location) locations;
} Container;

typedef struct Heap {
    LIST(Container *) containers;
    LIST(HeapTensor *) tensors;
    LIST(Storage *) storages;
    Graph *script;
    StringList member_names;       // from the modules' state_dict(), in its order
    LIST(StateVariable *) members; // one for each of those
    Map variables;                 // by the address of a Parameter's name
    Map shared_sequences;          // by address: those that have several references
    Value operation_hook;          // as the top level left it
    bool is_grad_enabled;          // likewise
    bool is_stale;                 // the functions must be traced again
    bool is_frozen;                // the current function is rejected if it needs state
} Heap;

// ---- heap.c

// Call it after the top-level statements. `late_modules` are the modules that only functions import.
void scan_heap(Evaluator *e, ValueList late_modules);
void restore_heap(Evaluator *e);
const char *format_path(Compiler *c, const AccessPath *path);
const AccessPath *extend_path(Compiler *c, const AccessPath *parent, const char *key, int index);
static inline Value *location_get_value(const Container *container, const Location *location) {
    return location->entry ? &location->entry->value : &container->items->items[location->path->index];
}

// ---- capture.c

Parameter describe_variable(const Graph *graph, const StateVariable *variable);
bool is_expanded(Evaluator *e, TensorImpl *tensor);
// Before a function's body: replaces the values that calls change by run-time numbers or by poison.
void begin_state(Evaluator *e);
// After it: sets the updates of its state parameters.
void commit_state(Evaluator *e);
// If a top-level tensor is state, makes it and its aliases a parameter of the current function, and returns true.
bool load_state_tensor(Evaluator *e, TensorImpl *tensor);
// Call it before changing a tensor, which may be a top-level one that has been taken for a constant.
void prepare_to_change(Evaluator *e, const TensorImpl *tensor);
// Call it before reading `tensor->grad`.
void load_gradient(Evaluator *e, TensorImpl *tensor);
// Call them before `id(tensor)` and `a is b`. They report an error if an earlier call could have changed the result.
void check_fixed_identity(Evaluator *e, const TensorImpl *tensor);
void check_distinct_identities(Evaluator *e, const TensorImpl *a, const TensorImpl *b);

// ---- layout.c

void bind_state(Evaluator *e); // matches the checkpoints of --bind to the modules
// Sets the module's state, and gives all of it to each function that uses some. If there is any, `script` becomes the
// initializer.
void lay_out_state(Evaluator *e, Graph *script);
