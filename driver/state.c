// A state's layout, and its exported functions, which forward to the runtime's.
#include "driver/state.h"

#include "passes/host/host.h"

#include <inttypes.h>
#include <string.h>

const char *const STATE_FUNCTION_NAMES[STATE_FUNCTION_COUNT] = {
    [STATE_CREATE] = "create", [STATE_BYTES] = "bytes", [STATE_CREATE_IN] = "create_in",
    [STATE_LOAD] = "load",     [STATE_SAVE] = "save",   [STATE_DESTROY] = "destroy",
};

bool state_is_written(const Signature *signature) {
    for (int i = signature->first_state; i < signature->first_result; i++)
        if (signature->slots.items[i].is_written)
            return true;
    return false;
}

bool state_has_function(const Compilation *compilation, int function) {
    return (function != STATE_LOAD && function != STATE_SAVE) || !machine_is_bare_metal(compilation->options->machine);
}

// ---- The layout

// Returns the tensor's offset in the storage, which it extends.
static int64_t reserve_storage(Compiler *c, tdsl_state_layout *layout, const StateTensor *tensor) {
    int64_t offset = layout->storage_bytes, bytes = dtype_bytes(tensor->dtype);
    bool overflows = false;
    for (int axis = 0; axis < tensor->shape.rank; axis++)
        overflows |= __builtin_mul_overflow(bytes, tensor->shape.sizes[axis]->constant, &bytes);
    if (overflows || bytes >= SIZE_LIMIT - offset)
        fail(c, "the state is too large: with '%s' it exceeds 2^60 bytes", tensor->names.items[0]);
    layout->storage_bytes = (offset + bytes + TDSL_STATE_ALIGNMENT - 1) & -(int64_t)TDSL_STATE_ALIGNMENT;
    return offset;
}

static const tdsl_state_layout *build_layout(Compiler *c, const Module *module, Device device) {
    size_t header_bytes = sizeof(tdsl_state_layout) + module->state.count * sizeof(tdsl_state_field);
    tdsl_state_layout *header = allocate(c, 1, header_bytes);
    Text tail = {.compiler = c};
    FOR_EACH (tensor, module->state) {
        tdsl_state_field *field = &header->fields[header->tensor_count++];
        *field = (tdsl_state_field){tensor.dtype, tensor.shape.rank, .name_count = tensor.names.count,
                                    .data_offset = reserve_storage(c, header, &tensor),
                                    .is_module_member = tensor.is_module_member};
        field->shape_offset = (int64_t)(header_bytes + tail.length);
        for (int axis = 0; axis < tensor.shape.rank; axis++)
            text_add_bytes(&tail, (const char *)&tensor.shape.sizes[axis]->constant, sizeof(int64_t));
        field->names_offset = (int64_t)(header_bytes + tail.length);
        FOR_EACH (name, tensor.names)
            text_add_bytes(&tail, name, strlen(name) + 1);
        header->name_count += tensor.names.count;
    }
    header->byte_count = (int64_t)(header_bytes + tail.length);
    tdsl_state_layout *layout = allocate(c, 1, header->byte_count);
    memcpy(mempcpy(layout, header, header_bytes), text_string(&tail), tail.length);
    layout->hash = hash_combine(hash_bytes(layout, layout->byte_count), device);
    return layout;
}

const StateInterface *state_create_interface(Compilation *compilation) {
    Compiler *c = compilation->compiler;
    const char *prefix = compilation->options->prefix;
    StateInterface *state = NEW(c, StateInterface);
    state->type_name = namer_take(c, &compilation->symbols, format(c, "%s_state", prefix));
    for (int i = 0; i < STATE_FUNCTION_COUNT; i++)
        state->symbols[i] =
            namer_take(c, &compilation->symbols, format(c, "%s_state_%s", prefix, STATE_FUNCTION_NAMES[i]));
    state->layout = build_layout(c, compilation->module, compilation->options->frontend.device);
    state->memory_bytes = state->layout->storage_bytes + TDSL_STATE_ALIGNMENT;
    const Machine *machine = compilation->options->machine;
    if (machine_is_bare_metal(machine))
        state->memory_bytes += tdsl_get_descriptor_bytes(state->layout);
    if (machine_is_32_bit(machine) && state->memory_bytes > INT32_MAX)
        fail(c, "the state has %" PRId64 " bytes, and the limit for %s is 2 GiB", state->memory_bytes, machine->triple);
    state->initializer = &compilation->signatures[compilation->function_count];
    for (int i = 0; i < compilation->function_count; i++)
        compilation->signatures[i].state_hash = state->layout->hash;
    return state;
}

// ---- Exported functions

static Builder begin_function(const Compilation *compilation, int function, Type result) {
    Builder b = builder_new(compilation->compiler, compilation->state->symbols[function], NULL, result);
    b.function->is_exported = b.function->is_cold = true;
    return b;
}

static Function *build_create_in(const Compilation *compilation) {
    const StateInterface *state = compilation->state;
    const Signature *signature = state->initializer;
    VERIFY(compilation->compiler, signature->slots.count == compilation->module->state.count);
    Function *initializer = entry_build_packed(signature, compilation_get_plans(compilation, signature),
                                               format(compilation->compiler, "%s.body", signature->symbol), false);
    initializer->is_exported = false;
    Builder b = begin_function(compilation, STATE_CREATE_IN, TYPE_STATUS);
    Inst *context = emit_parameter(&b, TYPE_POINTER), *memory = emit_parameter(&b, TYPE_POINTER);
    Inst *bytes = emit_parameter(&b, TYPE_SIZE_T), *created = emit_parameter(&b, TYPE_POINTER);
    Inst *layout = emit_data(&b, state->layout, state->layout->byte_count);
    Inst *arguments[] = {context, layout, emit_function_address(&b, initializer), memory, bytes, created};
    const char *callee = compilation->device_module                             ? "tdsl_cuda_state_create_v1"
                         : machine_is_bare_metal(compilation->options->machine) ? "tdsl_state_create_in_place_v1"
                                                                                : "tdsl_state_create_v1";
    emit_return(&b, emit_call_c(&b, callee, TYPE_STATUS, COUNT_OF(arguments), arguments));
    return b.function;
}

static Function *build_create(const Compilation *compilation) {
    Function *create_in = build_create_in(compilation);
    Builder b = begin_function(compilation, STATE_CREATE, TYPE_STATUS);
    Inst *context = emit_parameter(&b, TYPE_POINTER), *created = emit_parameter(&b, TYPE_POINTER);
    Inst *arguments[] = {context, emit_int(&b, TYPE_POINTER, 0), emit_int(&b, TYPE_SIZE_T, 0), created};
    emit_return(&b, emit_call(&b, create_in, COUNT_OF(arguments), arguments));
    return b.function;
}

static Function *build_bytes_query(const Compilation *compilation) {
    Builder b = begin_function(compilation, STATE_BYTES, TYPE_SIZE_T);
    emit_return(&b, emit_int(&b, TYPE_SIZE_T, compilation->state->memory_bytes));
    return b.function;
}

// Passes `pointer_count` pointers to the runtime's function of the same name.
static Function *build_forwarder(const Compilation *compilation, int function, Type result, int pointer_count) {
    Compiler *c = compilation->compiler;
    Builder b = begin_function(compilation, function, result);
    Inst **arguments = NEW_ARRAY(c, Inst *, pointer_count);
    for (int i = 0; i < pointer_count; i++)
        arguments[i] = emit_parameter(&b, TYPE_POINTER);
    const char *callee = format(c, "tdsl_state_%s", STATE_FUNCTION_NAMES[function]);
    Inst *value = emit_call_c(&b, callee, result, pointer_count, arguments);
    emit_return(&b, result.lanes ? value : NULL);
    return b.function;
}

FunctionList state_build_functions(const Compilation *compilation) {
    Compiler *c = compilation->compiler;
    FunctionList exported = {0};
    APPEND(c, exported, build_create(compilation));
    APPEND(c, exported, build_bytes_query(compilation));
    if (state_has_function(compilation, STATE_LOAD)) {
        APPEND(c, exported, build_forwarder(compilation, STATE_LOAD, TYPE_STATUS, 3));
        APPEND(c, exported, build_forwarder(compilation, STATE_SAVE, TYPE_STATUS, 3));
    }
    APPEND(c, exported, build_forwarder(compilation, STATE_DESTROY, TYPE_VOID, 1));
    return collect_reachable_functions(c, exported);
}
