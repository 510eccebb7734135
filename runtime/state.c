// Creating a state, destroying it, and finding its tensors.
#include "runtime/state.h"

#include <string.h>

static size_t get_allocation_bytes(const tdsl_state_layout *layout) {
    return sizeof(tdsl_state) + layout->tensor_count * (sizeof(int64_t) + sizeof(RuntimeTensor)) +
           layout->name_count * sizeof(StateName) + layout->byte_count;
}

static char *align_storage(void *memory) {
    return (char *)memory + -(uintptr_t)memory % TDSL_STATE_ALIGNMENT;
}

static tdsl_state *allocate_state(tdsl_context *call, const tdsl_state_layout *layout, const StateDevice *device,
                                  void *memory, size_t bytes) {
    bool is_in_place = memory && device->creates_in_place;
    size_t required_bytes =
        layout->storage_bytes + TDSL_STATE_ALIGNMENT + (is_in_place ? tdsl_get_descriptor_bytes(layout) : 0);
    if (memory && bytes < required_bytes) {
        tdsl_fail(call, TDSL_ERROR_BUFFER, "the state needs %zu bytes of memory, but `bytes` is %zu", required_bytes,
                  bytes);
        return NULL;
    }
    tdsl_state *state = is_in_place ? (void *)(align_storage(memory) + layout->storage_bytes)
                                    : tdsl_allocate_for(call, get_allocation_bytes(layout), "a state");
    if (!state)
        return NULL;
    *state = (tdsl_state){.addresses = (int64_t *)(state + 1), .device = device, .is_in_place = is_in_place};
    state->tensors = (RuntimeTensor *)(state->addresses + layout->tensor_count);
    state->names = (StateName *)(state->tensors + layout->tensor_count);
    state->layout = memcpy(state->names + layout->name_count, layout, layout->byte_count);
    state->storage.allocator = call->allocator;
    state->storage.public =
        (tdsl_tensor){.dtype = TDSL_U8, .device = device->kind, .count = layout->storage_bytes + TDSL_STATE_ALIGNMENT};
    return state;
}

static tdsl_status acquire_storage(tdsl_context *call, tdsl_state *state, void *memory) {
    RuntimeTensor *storage = &state->storage;
    if (!memory) {
        storage->owns_storage = state->device->allocate(call, storage) == TDSL_OK;
        return call->status;
    }
    storage->public.data = memory;
    storage->device_index = state->device->find_index(memory);
    return TDSL_OK;
}

static void describe_tensors(tdsl_state *state) {
    const char *description = (const char *)state->layout;
    char *base = align_storage(state->storage.public.data);
    StateName *name = state->names;
    for (int64_t i = 0; i < state->layout->tensor_count; i++) {
        const tdsl_state_field *field = &state->layout->fields[i];
        state->tensors[i] = (RuntimeTensor){.belongs_to_state = true, .device_index = state->storage.device_index};
        tdsl_tensor *tensor = &state->tensors[i].public;
        *tensor = (tdsl_tensor){base + field->data_offset, (tdsl_dtype)field->dtype, state->device->kind,
                                .rank = (int)field->rank};
        memcpy(tensor->shape, description + field->shape_offset, field->rank * sizeof *tensor->shape);
        tdsl_count_elements(tensor->rank, tensor->shape, &tensor->count);
        state->addresses[i] = (intptr_t)tensor->data;
        const char *text = description + field->names_offset;
        for (int64_t j = 0; j < field->name_count; j++, text += strlen(text) + 1)
            *name++ = (StateName){text, i};
    }
}

tdsl_status tdsl_state_create_on(const StateDevice *device, tdsl_context *context, const tdsl_state_layout *layout,
                                 tdsl_state_initializer *initializer, void *memory, size_t bytes, tdsl_state **state) {
    if (state)
        *state = NULL;
    tdsl_context *call = tdsl_begin_v1(context);
    if (!call)
        return TDSL_ERROR_BUSY;
    if (!state) {
        tdsl_fail(call, TDSL_ERROR_BUFFER, "the address for the new state is a null pointer");
        return tdsl_end(call);
    }
    tdsl_state *created = allocate_state(call, layout, device, memory, bytes);
    if (created && acquire_storage(call, created, memory) == TDSL_OK)
        describe_tensors(created);
    tdsl_status status = tdsl_end(call);
    if (created && status == TDSL_OK)
        status = initializer(context, created->addresses);
    if (status == TDSL_OK && device->kind != TDSL_CPU)
        status = tdsl_synchronize(context);
    if (status == TDSL_OK)
        *state = created;
    else
        tdsl_state_destroy(created);
    return status;
}

void tdsl_state_destroy(tdsl_state *state) {
    if (!state || state->is_in_place)
        return;
    if (state->storage.owns_storage)
        state->device->release(&state->storage);
    tdsl_allocator allocator = state->storage.allocator;
    tdsl_release(&allocator, state, get_allocation_bytes(state->layout));
}

// ---- The CPU's memory

static tdsl_status allocate_on_cpu(tdsl_context *call, RuntimeTensor *storage) {
    storage->public.data = tdsl_allocate_for(call, storage->public.count, "a state's tensors");
    return call->status;
}

static void release_on_cpu(RuntimeTensor *storage) {
    tdsl_release(&storage->allocator, storage->public.data, storage->public.count);
}

static int find_cpu_index(const void *data) {
    (void)data;
    return 0;
}

static tdsl_status copy_on_cpu(tdsl_context *call, tdsl_tensor *to, const tdsl_tensor *from) {
    memcpy(to->data, from->data, to->count);
    return call->status;
}

tdsl_status tdsl_state_create_v1(tdsl_context *context, const tdsl_state_layout *layout,
                                 tdsl_state_initializer *initializer, void *memory, size_t bytes, tdsl_state **state) {
    static const StateDevice cpu = {TDSL_CPU, allocate_on_cpu, release_on_cpu, find_cpu_index, copy_on_cpu, false};
    return tdsl_state_create_on(&cpu, context, layout, initializer, memory, bytes, state);
}

#if UINTPTR_MAX == UINT32_MAX
_Static_assert(sizeof(tdsl_state) <= TDSL_DESCRIPTOR_TENSOR_BYTES &&
                   sizeof(int64_t) + sizeof(RuntimeTensor) <= TDSL_DESCRIPTOR_TENSOR_BYTES &&
                   sizeof(StateName) <= TDSL_DESCRIPTOR_NAME_BYTES,
               "tdsl_get_descriptor_bytes() must be at least get_allocation_bytes()");

tdsl_status tdsl_state_create_in_place_v1(tdsl_context *context, const tdsl_state_layout *layout,
                                          tdsl_state_initializer *initializer, void *memory, size_t bytes,
                                          tdsl_state **state) {
    static const StateDevice cpu = {TDSL_CPU, allocate_on_cpu, release_on_cpu, find_cpu_index, copy_on_cpu, true};
    return tdsl_state_create_on(&cpu, context, layout, initializer, memory, bytes, state);
}
#endif

// ---- Access

tdsl_status tdsl_state_get_addresses(tdsl_context *context, const char *where, const tdsl_state *state, uint64_t hash,
                                     int64_t *addresses) {
    if (state && state->layout->hash == hash) {
        memcpy(addresses, state->addresses, state->layout->tensor_count * sizeof *addresses);
        return TDSL_OK;
    }
    tdsl_context *call = tdsl_begin_v1(context);
    if (!call)
        return TDSL_ERROR_BUSY;
    if (state)
        tdsl_fail(call, TDSL_ERROR_ARGUMENT,
                  "%s: the state was created by a module with other tensors or another device", where);
    else
        tdsl_fail(call, TDSL_ERROR_BUFFER, "%s: the state is a null pointer", where);
    return tdsl_end(call);
}

const char *tdsl_state_get_name(const tdsl_state *state, int64_t index) {
    return state && index >= 0 && index < state->layout->name_count ? state->names[index].text : NULL;
}

tdsl_tensor *tdsl_state_get_tensor(const tdsl_state *state, const char *name) {
    for (int64_t i = 0; state && name && i < state->layout->name_count; i++)
        if (strcmp(state->names[i].text, name) == 0)
            return &state->tensors[state->names[i].tensor_index].public;
    return NULL;
}

// ---- For loading and saving

static tdsl_tensor create_byte_view(const void *data, size_t bytes, tdsl_device device) {
    return (tdsl_tensor){(void *)data, TDSL_U8, device, 1, {(int64_t)bytes}, .count = (int64_t)bytes};
}

tdsl_status tdsl_state_write_bytes(tdsl_context *call, const tdsl_state *state, void *to, const void *from,
                                   size_t bytes) {
    tdsl_tensor target = create_byte_view(to, bytes, state->device->kind);
    tdsl_tensor source = create_byte_view(from, bytes, TDSL_CPU);
    return state->device->copy(call, &target, &source);
}

tdsl_status tdsl_state_read_bytes(tdsl_context *call, const tdsl_state *state, void *to, const void *from,
                                  size_t bytes) {
    tdsl_tensor target = create_byte_view(to, bytes, TDSL_CPU);
    tdsl_tensor source = create_byte_view(from, bytes, state->device->kind);
    return state->device->copy(call, &target, &source);
}

tdsl_status tdsl_state_check_arguments(tdsl_context *call, const tdsl_state *state, const char *path) {
    if (!state || !path)
        return tdsl_fail(call, TDSL_ERROR_BUFFER, "the %s is a null pointer", state ? "path" : "state");
    return TDSL_OK;
}

bool tdsl_have_same_variable(const char *name, const char *other_name) {
    size_t length = strcspn(name, ".");
    return strncmp(name, other_name, length) == 0 && (!other_name[length] || other_name[length] == '.');
}

bool tdsl_state_is_in_module(const tdsl_state *state, const char *name) {
    for (int64_t i = 0; i < state->layout->name_count; i++)
        if (state->layout->fields[state->names[i].tensor_index].is_module_member &&
            tdsl_have_same_variable(name, state->names[i].text))
            return true;
    return false;
}
