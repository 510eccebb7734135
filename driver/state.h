// The C interface of a module's state: its layout, its symbols, and the functions that create, load and save it.
#pragma once

#include "driver/program.h"
#include "runtime/state_abi.h"

enum { STATE_CREATE, STATE_BYTES, STATE_CREATE_IN, STATE_LOAD, STATE_SAVE, STATE_DESTROY, STATE_FUNCTION_COUNT };
extern const char *const STATE_FUNCTION_NAMES[STATE_FUNCTION_COUNT]; // as "create"

typedef struct StateInterface {
    const char *type_name, *symbols[STATE_FUNCTION_COUNT];
    const tdsl_state_layout *layout;
    int64_t memory_bytes; // that a host must supply
    const Signature *initializer;
} StateInterface;

// Also sets `state_hash` in each of the compilation's signatures. A symbol that a function has gets an underscore.
const StateInterface *state_create_interface(Compilation *compilation);
// Returns the state's exported functions and all of their callees. The initializer must have been lowered.
FunctionList state_build_functions(const Compilation *compilation);
// A target without files has neither STATE_LOAD nor STATE_SAVE.
bool state_has_function(const Compilation *compilation, int function);
bool state_is_written(const Signature *signature);
