// tdsl._call.State: a tdsl_state, whose tensors are in a buffer that Python owns.
#pragma once

#include "library.h"

typedef struct LoadOptions { // tdsl_load_options
    const char *variable;
    bool allows_partial;
} LoadOptions;

typedef struct State {
    PyObject base;
    void *handle;     // the tdsl_state
    Library *library; // a strong reference
    PyObject *error_type;
    PyObject *owner;  // of the memory
    PyObject *tensor; // whose version each write increments, or NULL

    // The library's exported functions of these names, with the prefix tdsl_state_.
    int (*load_with_options)(void *context, void *state, const char *path, LoadOptions options);
    int (*save)(void *context, const void *state, const char *path);
    void (*destroy)(void *state);
} State;

#pragma GCC visibility push(hidden)
extern PyTypeObject state_type;
#pragma GCC visibility pop
