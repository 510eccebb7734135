// Helpers for emitting host code: run-time errors, constant data, and arrays of 8-byte slots.
#include "passes/host/host.h"
#include "passes/lower/message.h"

#include <string.h>

Host host_new(const Signature *signature, const char *name, Type result) {
    Builder builder = builder_new(signature->graph->compiler, name, NULL, result);
    builder.function->span = signature->graph->span;
    return (Host){.b = builder, .signature = signature};
}

Host host_new_helper(const Signature *signature, const char *name, Type result) {
    Host host = host_new(signature, name, result);
    host.call = emit_parameter(&host.b, TYPE_POINTER);
    host.frame = emit_parameter(&host.b, TYPE_POINTER);
    return host;
}

Inst *host_call_helper(Host *host, Function *helper) {
    return emit_call(&host->b, helper, 2, (Inst *[]){host->call, host->frame});
}

void host_begin_call(Host *host, Inst *context) {
    host->call = CALL_RUNTIME(host, tdsl_begin_v1, TYPE_POINTER, context);
    Inst *branch = begin_if(&host->b, host_is_null(host, host->call));
    emit_return(&host->b, emit_int(&host->b, TYPE_STATUS, TDSL_ERROR_BUSY));
    end_if(&host->b, branch);
}

void host_return(Host *host) {
    Type result = host->b.function->result;
    if (type_equals(result, TYPE_STATUS))
        emit_return(&host->b, CALL_RUNTIME(host, tdsl_end, TYPE_STATUS, host->call));
    else
        emit_return(&host->b, result.lanes ? emit_int(&host->b, result, false) : NULL);
}

void host_return_if(Host *host, Inst *condition) {
    Inst *branch = begin_if(&host->b, emit_cast(&host->b, condition, DTYPE_BOOL));
    host_return(host);
    end_if(&host->b, branch);
}

void host_emit_error(Host *host, tdsl_status status, const Message *message, Inst *const *node_addresses) {
    Builder *b = &host->b;
    LoweredMessage lowered = lower_message(b->compiler, message);
    InstList sizes = {0};
    FOR_EACH (value, message->values)
        APPEND(b->compiler, sizes, emit_size(b, value));
    Inst *values = lowered.slot_count ? emit_stack(b, lowered.slot_count * (int64_t)sizeof(int64_t))
                                      : emit_int(b, TYPE_POINTER, 0);
    emit_message_values(b, &lowered, values, sizes.items, node_addresses);
    Inst *location = host_emit_source_location(host, message->span), *code = emit_i64(b, status);
    Inst *text = lowered.plain_text ? host_emit_string(host, lowered.plain_text)
                                    : emit_data(b, lowered.pieces.start, (int64_t)lowered.pieces.length);
    emit_call_c(b, lowered.plain_text ? "tdsl_fault" : "tdsl_fault_formatted", TYPE_VOID, 5,
                (Inst *[]){host->call, code, location, text, values});
    host_return(host);
}

void host_fail_if(Host *host, Inst *condition, tdsl_status status, Message message) {
    if (condition->kind == INST_CONSTANT && !condition->constant.i)
        return;
    Inst *branch = begin_if(&host->b, condition);
    host_emit_error(host, status, &message, NULL);
    end_if(&host->b, branch);
}

void host_bind_sizes(Host *host) {
    for (int i = 0; i < host->signature->slots.count; i++) {
        const AbiSlot *slot = &host->signature->slots.items[i];
        if (slot_is_size(slot))
            bind_symbol(&host->b, slot->size, load_slot(host, TYPE_I64, host->frame, i));
    }
}

Inst *host_emit_string(Host *host, const char *text) {
    return emit_data(&host->b, text, (int64_t)strlen(text) + 1);
}

Inst *host_emit_source_location(Host *host, Span span) {
    return host_emit_string(host, format_source_location(host->signature->graph, span));
}

Inst *host_emit_top_level_random_state(Host *host) {
    const int64_t *state = host->signature->graph->top_level_random_state;
    return state ? emit_data(&host->b, state, sizeof(tdsl_random_state)) : emit_int(&host->b, TYPE_POINTER, 0);
}

Inst *host_emit_table(Host *host, IndexTable table) {
    return emit_data(&host->b, table.items, table.count * (int64_t)sizeof *table.items);
}

Inst *host_emit_array(Host *host, Inst *const *values, int count) {
    Inst *array = count ? emit_stack(&host->b, count * (int64_t)sizeof(int64_t)) : emit_int(&host->b, TYPE_POINTER, 0);
    for (int i = 0; i < count; i++)
        store_slot(host, array, i, values[i]);
    return array;
}

Inst *host_emit_size_array(Host *host, const Size *sizes, int count) {
    Inst **values = NEW_ARRAY(host->b.compiler, Inst *, count);
    for (int i = 0; i < count; i++)
        values[i] = emit_size(&host->b, sizes[i]);
    return host_emit_array(host, values, count);
}

Inst *host_is_null(Host *host, Inst *pointer) {
    return emit_binary(&host->b, OP_EQ, pointer, emit_int(&host->b, TYPE_POINTER, 0));
}

Inst *emit_slot_address(Host *host, Inst *slots, Inst *index) {
    return emit_address(&host->b, slots, index, sizeof(int64_t));
}

Inst *load_slot(Host *host, Type type, Inst *slots, int index) {
    return emit_load(&host->b, type, emit_slot_address(host, slots, emit_i64(&host->b, index)), NULL);
}

void store_slot(Host *host, Inst *slots, int index, Inst *value) {
    emit_store(&host->b, emit_slot_address(host, slots, emit_i64(&host->b, index)), value, NULL);
}

Inst *load_table_entry(Host *host, Inst *table, Inst *row, int column) {
    Builder *b = &host->b;
    Inst *address = emit_address(b, table, emit_binary(b, OP_ADD, row, emit_i64(b, column)), sizeof(int32_t));
    return emit_cast(b, emit_load(b, TYPE_I32, address, NULL), DTYPE_I64);
}
