// The C ABI of an exported function: its symbols and arguments. The entry points, header and manifest derive from it.
#pragma once

#include "ir/graph.h"

typedef enum { ROLE_DIM, ROLE_INT, ROLE_FLOAT, ROLE_TENSOR, ROLE_RESULT, ROLE_COMPUTED_DIM } SlotRole;

// One 8-byte argument value. A call's frame is the array of its slots.
typedef struct AbiSlot {
    SlotRole role;
    const char *name;
    const char *record; // for a field, the class of its outermost record
    Size size;          // DIM and INT: the symbol. COMPUTED_DIM: the value to store
    DType dtype;        // of a value, or of what a pointer points to
    Shape shape;        // of the buffer, with each computed size at its upper bound
    bool is_written;
    const char *computed_names[MAX_RANK]; // RESULT: the COMPUTED_DIM of each axis that has one
} AbiSlot;

static inline bool slot_is_tensor(const AbiSlot *slot) {
    return slot->role == ROLE_TENSOR || slot->role == ROLE_RESULT;
}
static inline bool slot_is_pointer(const AbiSlot *slot) {
    return slot_is_tensor(slot) || slot->role == ROLE_COMPUTED_DIM;
}
static inline bool slot_is_size(const AbiSlot *slot) {
    return slot->role == ROLE_DIM || slot->role == ROLE_INT;
}

// A C argument after the context: one slot, or a pointer to the consecutive slots of a record.
typedef struct EntryArgument {
    const char *name;
    int first, count;
    bool is_record;
} EntryArgument;

typedef struct Signature {
    Graph *graph;
    const char *symbol, *shapes_symbol, *workspace_symbol, *checked_symbol, *packed_symbol;
    LIST(AbiSlot) slots;                            // the dims, the parameters, the results and the computed dims
    int first_parameter, first_state, first_result; // the state's tensors are the last parameters
    LIST(EntryArgument) arguments;                  // after the context and the state
    const char *state_argument;                     // its name, or NULL if the function takes no state
    uint64_t state_hash;                            // that of the tdsl_state_layout
} Signature;

static inline bool signature_is_state_slot(const Signature *signature, int index) {
    return index >= signature->first_state && index < signature->first_result;
}

// Allocates unique identifiers that are valid in C and C++. A zeroed Namer is empty.
typedef struct Namer {
    Map taken;
} Namer;
const char *namer_take(Compiler *c, Namer *namer, const char *preferred_name);
const char *identifier_from(Compiler *c, const char *text); // replaces each invalid character with '_'

// One for each graph, with symbols from `symbols`.
Signature *signatures_new(Compiler *c, Namer *symbols, const char *prefix, Graph *const *graphs, int count);
// Returns the first axis whose extent is exactly `size`, or -1. Each dim is an axis of some parameter.
int slot_find_axis(const AbiSlot *slot, Size size);
// The byte offset of each of a record's fields in its C struct, on a target with 32-bit pointers.
const int *get_32_bit_field_offsets(Compiler *c, const AbiSlot *fields, int count);
// Returns the type in source syntax, with the names of a result's computed dims.
const char *slot_format_type(Compiler *c, const AbiSlot *slot);
