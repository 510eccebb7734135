// The C ABI of an exported function.
#include "passes/host/signature.h"

#include <string.h>

static void add_slot(Signature *s, Namer *names, AbiSlot slot) {
    Compiler *c = s->graph->compiler;
    APPEND(c, s->slots, slot);
    size_t length = strcspn(slot.name, ".");
    bool is_field = slot.name[length] == '.';
    if (is_field && s->arguments.count &&
        strncmp(s->slots.items[LAST(s->arguments).first].name, slot.name, length + 1) == 0) {
        LAST(s->arguments).count++;
        return;
    }
    const char *name = namer_take(c, names, format(c, "%.*s", (int)length, slot.name));
    APPEND(c, s->arguments,
           (EntryArgument){.name = name, .first = s->slots.count - 1, .count = 1, .is_record = is_field});
}

static AbiSlot create_parameter_slot(const Parameter *parameter) {
    AbiSlot slot = {.name = parameter->name, .record = parameter->record, .size = parameter->symbol};
    switch (parameter->kind) {
    case PARAMETER_INT: slot.role = ROLE_INT, slot.dtype = DTYPE_I64; break;
    case PARAMETER_FLOAT: slot.role = ROLE_FLOAT, slot.dtype = DTYPE_F64; break;
    case PARAMETER_TENSOR:
        slot.role = ROLE_TENSOR;
        slot.dtype = dtype_complex_if(parameter->is_complex, parameter->dtype);
        slot.shape = shape_drop_component_axis(slot.dtype, &parameter->shape);
        slot.is_written = parameter->update != NULL;
    }
    return slot;
}

// Appends underscores to a generated name until it differs from all of the user's names.
static const char *find_unused_name(Compiler *c, const Namer *names, const char *preferred_name) {
    while (map_get(&names->taken, preferred_name, strlen(preferred_name)))
        preferred_name = format(c, "%s_", preferred_name);
    return preferred_name;
}

static DType get_result_dtype(const Graph *graph, int index) {
    bool is_complex = false;
    FOR_EACH (complex_index, graph->complex_results)
        is_complex |= complex_index == index;
    return dtype_complex_if(is_complex, graph->results.items[index]->dtype);
}

static void add_results(Signature *s, Namer *names) {
    const Graph *graph = s->graph;
    Compiler *c = graph->compiler;
    LIST(AbiSlot) computed = {0};
    for (int i = 0; i < graph->results.count; i++) {
        AbiSlot slot = {.role = ROLE_RESULT, .dtype = get_result_dtype(graph, i), .is_written = true};
        slot.shape = shape_drop_component_axis(slot.dtype, &graph->results.items[i]->shape);
        slot.name = find_unused_name(c, names, graph->results.count == 1 ? "result" : format(c, "result%d", i));
        for (int axis = 0; axis < slot.shape.rank; axis++) {
            Size size = slot.shape.sizes[axis];
            if (!size->is_computed)
                continue;
            slot.shape.sizes[axis] = size_upper_bound(size);
            const char *name = slot.computed_names[axis] = find_unused_name(c, names, format(c, "n%d", computed.count));
            APPEND(c, computed,
                   (AbiSlot){
                       .role = ROLE_COMPUTED_DIM, .name = name, .size = size, .dtype = DTYPE_I64, .is_written = true});
        }
        add_slot(s, names, slot);
    }
    FOR_EACH (slot, computed)
        add_slot(s, names, slot);
}

static void add_all_slots(Signature *s) {
    const Graph *graph = s->graph;
    Namer names = {0};
    namer_take(graph->compiler, &names, "context");
    FOR_EACH (dim, graph->dims)
        add_slot(s, &names, (AbiSlot){.role = ROLE_DIM, .name = size_string(dim), .size = dim, .dtype = DTYPE_I64});
    s->first_parameter = s->slots.count;
    s->first_result = s->first_parameter + graph->parameters.count;
    s->first_state = s->first_result - graph->state_count;
    FOR_EACH (parameter, graph->parameters) {
        if (s->slots.count < s->first_state)
            add_slot(s, &names, create_parameter_slot(&parameter));
        else
            APPEND(graph->compiler, s->slots, create_parameter_slot(&parameter));
    }
    add_results(s, &names);
    s->state_argument = graph->state_count ? namer_take(graph->compiler, &names, "state") : NULL;
}

// All main symbols are reserved before any suffixed one, so that a collision never renames a user's function.
Signature *signatures_new(Compiler *c, Namer *symbols, const char *prefix, Graph *const *graphs, int count) {
    Signature *signatures = NEW_ARRAY(c, Signature, count);
    for (int i = 0; i < count; i++) {
        signatures[i].graph = graphs[i];
        signatures[i].symbol = namer_take(c, symbols, format(c, "%s_%s", prefix, graphs[i]->name));
    }
    for (Signature *s = signatures; s < signatures + count; s++) {
        s->shapes_symbol = namer_take(c, symbols, format(c, "%s_shapes", s->symbol));
        s->workspace_symbol = namer_take(c, symbols, format(c, "%s_workspace", s->symbol));
        s->checked_symbol = namer_take(c, symbols, format(c, "%s_checked", s->symbol));
        s->packed_symbol = namer_take(c, symbols, format(c, "%s_packed", s->symbol));
        add_all_slots(s);
    }
    return signatures;
}

int slot_find_axis(const AbiSlot *slot, Size size) {
    for (int axis = 0; axis < slot->shape.rank; axis++)
        if (slot->shape.sizes[axis] == size)
            return axis;
    return -1;
}

// Lays out the member that has `fields`, whose names agree in their first `name_length` bytes, at `offset` or after it.
// Returns the offset of its end. A struct or an array has the alignment of its widest field.
static int lay_out_member(const AbiSlot *fields, int count, size_t name_length, int offset, int *offsets) {
    int alignment = sizeof(int32_t);
    for (int i = 0; i < count; i++)
        alignment = slot_is_pointer(&fields[i]) ? alignment : (int)sizeof(int64_t);
    offset = (offset + alignment - 1) & -alignment;
    if (!fields->name[name_length]) {
        *offsets = offset;
        return offset + alignment;
    }
    for (int first = 0, end = 1; first < count; first = end++) {
        size_t length = name_length + 1 + strcspn(fields[first].name + name_length + 1, ".");
        while (end < count && strncmp(fields[first].name, fields[end].name, length + 1) == 0)
            end++;
        offset = lay_out_member(fields + first, end - first, length, offset, offsets + first);
    }
    return (offset + alignment - 1) & -alignment;
}

const int *get_32_bit_field_offsets(Compiler *c, const AbiSlot *fields, int count) {
    int *offsets = NEW_ARRAY(c, int, count);
    lay_out_member(fields, count, strcspn(fields->name, "."), 0, offsets);
    return offsets;
}

const char *slot_format_type(Compiler *c, const AbiSlot *slot) {
    if (!slot_is_tensor(slot))
        return slot->role == ROLE_FLOAT ? "float" : "int";
    Text type = {.compiler = c};
    text_add(&type, "%s[%s", dtype_name(slot->dtype), slot->shape.rank ? "" : "()");
    for (int axis = 0; axis < slot->shape.rank; axis++) {
        const char *computed = slot->computed_names[axis];
        text_add(&type, "%s%s", axis ? ", " : "", computed ? computed : size_string(slot->shape.sizes[axis]));
    }
    text_add(&type, "]");
    return text_string(&type);
}
