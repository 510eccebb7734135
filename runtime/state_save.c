// Saving a state as a safetensors file, in the format that docs/state.md describes.
#include "runtime/checkpoint.h"
#include "runtime/state.h"
#include "runtime/text_sink.h"

#include <errno.h>
#include <inttypes.h>
#include <string.h>

typedef struct StateWriter {
    tdsl_context *call;
    const tdsl_state *state;
    tdsl_random_state random_state;
    char *chunk; // STATE_CHUNK_BYTES of host memory, or NULL for a state on the CPU
} StateWriter;

// Iterates over the file's entries, starting from zeros. The widest elements go first, which keeps all aligned.
typedef struct EntryIterator {
    int64_t position;
    const char *name;
    const tdsl_tensor *tensor;
    bool is_module_member;
} EntryIterator;

// A strict load_state_dict() needs each name of a module's tied weight. Any other tensor is stored under its first.
static bool get_next_entry(const tdsl_state *state, EntryIterator *entry) {
    for (int64_t count = state->layout->name_count; count;) {
        size_t element_bytes = sizeof(int64_t) >> entry->position / count;
        if (!element_bytes)
            break;
        const StateName *name = &state->names[entry->position++ % count];
        bool is_first_name = name == state->names || name[-1].tensor_index != name->tensor_index;
        entry->name = name->text;
        entry->tensor = &state->tensors[name->tensor_index].public;
        entry->is_module_member = state->layout->fields[name->tensor_index].is_module_member;
        if (tdsl_dtype_bytes(entry->tensor->dtype) == element_bytes && (is_first_name || entry->is_module_member))
            return true;
    }
    return false;
}

static void print_escaped(TextSink *sink, const char *text) {
    for (const unsigned char *byte = (const unsigned char *)text; *byte; byte++)
        tdsl_write_text(sink, *byte < ' ' || *byte == '"' || *byte == '\\' ? "\\u%04x" : "%c", *byte);
}

static void print_header(TextSink *sink, const StateWriter *writer) {
    tdsl_write_text(sink,
                    "{\"__metadata__\":{\"format\":\"pt\",\"%s\":\"%d\",\"%s\":\"%" PRIu64 "\",\"%s\":\"%" PRIu64 "\"}",
                    CHECKPOINT_VERSION_KEY, CHECKPOINT_FORMAT_VERSION, CHECKPOINT_SEED_KEY, writer->random_state.seed,
                    CHECKPOINT_OFFSET_KEY, writer->random_state.offset);
    size_t offset = 0;
    for (EntryIterator entry = {0}; get_next_entry(writer->state, &entry); offset += tdsl_tensor_bytes(entry.tensor)) {
        bool is_extra = !entry.is_module_member && tdsl_state_is_in_module(writer->state, entry.name);
        tdsl_write_text(sink, ",\"%s", is_extra ? CHECKPOINT_EXTRA_PREFIX : "");
        print_escaped(sink, entry.name);
        tdsl_write_text(sink, "\":{\"dtype\":\"%s\",\"shape\":[%s],\"data_offsets\":[%zu,%zu]}",
                        tdsl_safetensors_dtypes[entry.tensor->dtype],
                        tdsl_shape_text(entry.tensor->rank, entry.tensor->shape).text, offset,
                        offset + tdsl_tensor_bytes(entry.tensor));
    }
    tdsl_write_text(sink, "}");
    tdsl_write_text(sink, "%*s", (int)(-sink->length % sizeof(int64_t)), "");
}

static bool write_header(FILE *file, const StateWriter *writer) {
    TextSink counter = {0};
    print_header(&counter, writer);
    fwrite(&(uint64_t){counter.length}, sizeof(uint64_t), 1, file);
    print_header(&(TextSink){.file = file}, writer);
    return !ferror(file);
}

static bool write_elements(FILE *file, const StateWriter *writer, const tdsl_tensor *tensor) {
    size_t bytes = tdsl_tensor_bytes(tensor);
    if (!writer->chunk)
        return fwrite(tensor->data, 1, bytes, file) == bytes;
    for (size_t offset = 0; offset < bytes; offset += STATE_CHUNK_BYTES) {
        size_t length = bytes - offset < STATE_CHUNK_BYTES ? bytes - offset : STATE_CHUNK_BYTES;
        if (tdsl_state_read_bytes(writer->call, writer->state, writer->chunk, (char *)tensor->data + offset, length) ||
            fwrite(writer->chunk, 1, length, file) != length)
            return false;
    }
    return true;
}

static bool write_state(FILE *file, const void *argument) {
    const StateWriter *writer = argument;
    bool is_written = write_header(file, writer);
    for (EntryIterator entry = {0}; is_written && get_next_entry(writer->state, &entry);)
        is_written = write_elements(file, writer, entry.tensor);
    return is_written;
}

tdsl_status tdsl_state_save(tdsl_context *context, const tdsl_state *state, const char *path) {
    StateWriter writer = {.state = state};
    tdsl_status status = tdsl_get_random_state(context, &writer.random_state);
    if (status != TDSL_OK)
        return status;
    tdsl_context *call = writer.call = tdsl_begin_v1(context);
    if (!call)
        return TDSL_ERROR_BUSY;
    if (tdsl_state_check_arguments(call, state, path) == TDSL_OK && state->device->kind != TDSL_CPU)
        writer.chunk = tdsl_allocate_for(call, STATE_CHUNK_BYTES, "a copy from the device");
    if (!call->status && !tdsl_write_file(path, &(FileWriter){write_state, &writer, .is_durable = true}) &&
        !call->status)
        tdsl_fail(call, TDSL_ERROR_FILE, "cannot write %s: %s", path, strerror(errno));
    tdsl_release(&call->allocator, writer.chunk, STATE_CHUNK_BYTES);
    return tdsl_end(call);
}
