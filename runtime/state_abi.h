// What generated code calls to create and use a state. It is part of abi.h's version. These functions begin and end
// their own calls, so `context` may be NULL.
#pragma once

#include "runtime/abi.h"

#pragma GCC visibility push(default)

enum { TDSL_STATE_ALIGNMENT = 256 }; // of each tensor

typedef struct tdsl_state_field {
    int64_t dtype, rank;
    int64_t shape_offset;             // from the layout's start
    int64_t name_count, names_offset; // likewise; each name ends in a zero byte
    int64_t data_offset;              // in the state's storage
    int64_t is_module_member;         // its variable is an nn.Module whose state_dict() has it
} tdsl_state_field;

// A file's state is described by contiguous bytes: this header, its fields, and what their offsets point to.
typedef struct tdsl_state_layout {
    uint64_t hash;      // of the device and of all the rest
    int64_t byte_count; // of the whole description
    int64_t storage_bytes, tensor_count, name_count;
    tdsl_state_field fields[];
} tdsl_state_layout;

// `addresses` has that of each tensor, in the order of the fields.
typedef tdsl_status tdsl_state_initializer(tdsl_context *context, const int64_t *addresses);

// Creates a state on the CPU or on the current CUDA device. If `memory` isn't NULL it is the storage, and then `bytes`
// must be at least the layout's `storage_bytes` plus TDSL_STATE_ALIGNMENT.
tdsl_status tdsl_state_create_v1(tdsl_context *context, const tdsl_state_layout *layout,
                                 tdsl_state_initializer *initializer, void *memory, size_t bytes, tdsl_state **state);
tdsl_status tdsl_cuda_state_create_v1(tdsl_context *context, const tdsl_state_layout *layout,
                                      tdsl_state_initializer *initializer, void *memory, size_t bytes,
                                      tdsl_state **state);

// The same on the CPU, but `memory` also holds the tdsl_state itself, so that nothing is allocated. It then needs
// tdsl_get_descriptor_bytes() more. Only a target with 32-bit pointers has it.
tdsl_status tdsl_state_create_in_place_v1(tdsl_context *context, const tdsl_state_layout *layout,
                                          tdsl_state_initializer *initializer, void *memory, size_t bytes,
                                          tdsl_state **state);

enum { TDSL_DESCRIPTOR_TENSOR_BYTES = 768, TDSL_DESCRIPTOR_NAME_BYTES = 16 };

static inline int64_t tdsl_get_descriptor_bytes(const tdsl_state_layout *layout) {
    return (layout->tensor_count + 1) * TDSL_DESCRIPTOR_TENSOR_BYTES + layout->name_count * TDSL_DESCRIPTOR_NAME_BYTES +
           layout->byte_count;
}

// Copies the address of each tensor to `addresses`. Fails if `state` is NULL, or its layout has another hash.
tdsl_status tdsl_state_get_addresses(tdsl_context *context, const char *where, const tdsl_state *state, uint64_t hash,
                                     int64_t *addresses);

#pragma GCC visibility pop
