// The inside of a state.
#pragma once

#include "runtime/state_abi.h"
#include "runtime/tensor.h"

// How a state reaches its device's memory. Through pointers, so that a program for the CPU links no CUDA code. The
// functions are those of device.h.
typedef struct StateDevice {
    tdsl_device kind;
    tdsl_status (*allocate)(tdsl_context *call, RuntimeTensor *storage);
    void (*release)(RuntimeTensor *storage);
    int (*find_index)(const void *data);
    tdsl_status (*copy)(tdsl_context *call, tdsl_tensor *to, const tdsl_tensor *from);
    bool creates_in_place; // memory that the host supplies also holds the tdsl_state
} StateDevice;

// A tied weight has several, which are consecutive.
typedef struct StateName {
    const char *text;
    int64_t tensor_index;
} StateName;

// One allocation, which also has the arrays and a copy of the layout.
struct tdsl_state {
    const tdsl_state_layout *layout;
    int64_t *addresses;     // by tensor
    RuntimeTensor *tensors; // likewise
    StateName *names;
    const StateDevice *device;
    bool is_in_place;      // in the host's memory, after the storage
    RuntimeTensor storage; // of bytes
};

enum { STATE_CHUNK_BYTES = 1 << 20 }; // of the host buffer through which elements are converted, or leave a device

tdsl_status tdsl_state_create_on(const StateDevice *device, tdsl_context *context, const tdsl_state_layout *layout,
                                 tdsl_state_initializer *initializer, void *memory, size_t bytes, tdsl_state **state);

// Copies between the state's storage and host memory, and waits for the copy. It may fail the call.
tdsl_status tdsl_state_write_bytes(tdsl_context *call, const tdsl_state *state, void *to, const void *from,
                                   size_t bytes);
tdsl_status tdsl_state_read_bytes(tdsl_context *call, const tdsl_state *state, void *to, const void *from,
                                  size_t bytes);

// Fails the call if `state` or `path` is NULL.
tdsl_status tdsl_state_check_arguments(tdsl_context *call, const tdsl_state *state, const char *path);

// Whether two names start with the same top-level variable.
bool tdsl_have_same_variable(const char *name, const char *other_name);
// Whether the top-level variable that `name` starts with is an nn.Module.
bool tdsl_state_is_in_module(const tdsl_state *state, const char *name);
