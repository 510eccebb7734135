// What a checkpoint's reader owns: an arena, mapped files, and tables of names.
#include "runtime/checkpoint.h"

#include <errno.h>
#include <string.h>

enum { MIN_BLOCK_BYTES = 16 << 10, MIN_TABLE_CAPACITY = 16 };

typedef struct ArenaBlock {
    struct ArenaBlock *next;
    size_t capacity, used_bytes;
    char bytes[];
} ArenaBlock;

typedef struct NameTableEntry {
    const char *name;
    void *value;
} NameTableEntry;

CheckpointReader tdsl_reader_create(tdsl_context *call) {
    return (CheckpointReader){.call = call, .allocator = call->allocator};
}

void tdsl_reader_close(CheckpointReader *reader) {
    for (const MappedFile *file = reader->files; file; file = file->next)
        tdsl_unmap_file(file);
    for (ArenaBlock *block = reader->blocks, *next; block; block = next) {
        next = block->next;
        tdsl_release(&reader->allocator, block, sizeof *block + block->capacity);
    }
}

// ---- The arena

// Each `count` is bounded by the length of a mapped file, so the product can't overflow.
void *tdsl_reader_allocate(CheckpointReader *reader, size_t count, size_t element_bytes) {
    size_t bytes = (count * element_bytes + sizeof(int64_t) - 1) & -sizeof(int64_t);
    ArenaBlock *block = reader->blocks;
    if (!block || block->capacity - block->used_bytes < bytes) {
        size_t capacity = bytes < MIN_BLOCK_BYTES ? MIN_BLOCK_BYTES : bytes;
        block = tdsl_allocate_for(reader->call, sizeof *block + capacity, "reading a checkpoint");
        if (!block)
            return NULL;
        *block = (ArenaBlock){.next = reader->blocks, .capacity = capacity};
        reader->blocks = block;
    }
    block->used_bytes += bytes;
    return memset(block->bytes + block->used_bytes - bytes, 0, bytes);
}

char *tdsl_reader_concatenate(CheckpointReader *reader, const char *prefix, size_t prefix_length, const char *suffix) {
    char *text = tdsl_reader_allocate(reader, prefix_length + strlen(suffix) + 1, 1);
    if (!text)
        return NULL;
    memcpy(text, prefix, prefix_length);
    memcpy(text + prefix_length, suffix, strlen(suffix) + 1);
    return text;
}

char *tdsl_reader_decode_string(CheckpointReader *reader, JsonValue string) {
    char *text = tdsl_reader_allocate(reader, string.end - string.start, 1);
    if (text)
        tdsl_json_decode_string(string, text);
    return text;
}

// ---- Files

const MappedFile *tdsl_reader_map_file(CheckpointReader *reader, const char *path) {
    MappedFile *file = tdsl_reader_allocate(reader, 1, sizeof *file);
    if (!file)
        return NULL;
    *file = (MappedFile){.path = path};
    const char *error = tdsl_map_file(file);
    if (error) {
        tdsl_fail(reader->call, TDSL_ERROR_FILE, "cannot read %s: %s", path, error);
        return NULL;
    }
    *(reader->last_file ? &reader->last_file->next : &reader->files) = file;
    reader->last_file = file;
    return file;
}

bool tdsl_reader_prefault(CheckpointReader *reader) {
    for (const MappedFile *file = reader->files; file; file = file->next)
        if (!tdsl_prefault_file(file))
            return !tdsl_fail(reader->call, TDSL_ERROR_FILE, "cannot read %s: %s", file->path, strerror(EIO));
    return true;
}

// ---- Tables

// Returns the entry for `name`, or the empty one where it belongs.
static NameTableEntry *probe_table(const NameTable *table, const char *name) {
    uint64_t hash = 0xCBF29CE484222325; // FNV-1a
    for (const char *byte = name; *byte; byte++)
        hash = (hash ^ (unsigned char)*byte) * 0x100000001B3;
    for (size_t index = hash ^ hash >> 32;; index++) {
        NameTableEntry *entry = &table->entries[index & (table->capacity - 1)];
        if (!entry->name || strcmp(entry->name, name) == 0)
            return entry;
    }
}

void *tdsl_name_table_find(const NameTable *table, const char *name) {
    return table->count ? probe_table(table, name)->value : NULL;
}

static bool grow_table(CheckpointReader *reader, NameTable *table) {
    NameTable grown = {.count = table->count, .capacity = table->capacity ? 2 * table->capacity : MIN_TABLE_CAPACITY};
    grown.entries = tdsl_reader_allocate(reader, grown.capacity, sizeof *grown.entries);
    if (!grown.entries)
        return false;
    for (size_t i = 0; i < table->capacity; i++)
        if (table->entries[i].name)
            *probe_table(&grown, table->entries[i].name) = table->entries[i];
    *table = grown;
    return true;
}

bool tdsl_name_table_insert(CheckpointReader *reader, NameTable *table, const char *name, void *value) {
    if (2 * table->count >= table->capacity && !grow_table(reader, table))
        return false;
    *probe_table(table, name) = (NameTableEntry){name, value};
    table->count++;
    return true;
}

bool tdsl_add_stored_tensor(CheckpointReader *reader, StoredTensorSet *set, StoredTensor tensor) {
    StoredTensor *added = tdsl_reader_allocate(reader, 1, sizeof *added);
    if (!added || !tdsl_name_table_insert(reader, &set->by_name, tensor.name, added))
        return false;
    *added = tensor;
    added->next = NULL;
    *(set->last ? &set->last->next : &set->first) = added;
    set->last = added;
    return true;
}

bool tdsl_add_stored_alias(CheckpointReader *reader, StoredTensorSet *set, const StoredTensor *stored,
                           const char *name) {
    StoredTensor alias = *stored;
    alias.name = name;
    alias.is_alias = true;
    return tdsl_find_stored_tensor(set, name) || tdsl_add_stored_tensor(reader, set, alias);
}
