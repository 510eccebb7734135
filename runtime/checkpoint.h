// Reading a checkpoint as it is published: safetensors in one file or in shards, with tied weights stored once. The
// runtime and tdslc share this reader. Each function that returns a bool or a pointer fails the reader's call with
// false or NULL, unless it only searches.
#pragma once

#include "runtime/context.h"
#include "runtime/dtype.h"
#include "runtime/json_reader.h"

// The format of a saved state, which docs/state.md describes.
enum { CHECKPOINT_FORMAT_VERSION = 1 };
#define CHECKPOINT_VERSION_KEY "tdsl.format_version"
#define CHECKPOINT_SEED_KEY "tdsl.random_seed"
#define CHECKPOINT_OFFSET_KEY "tdsl.random_offset"
#define CHECKPOINT_EXTRA_PREFIX "extra:" // of a module's tensor that its state_dict() omits

extern const char tdsl_safetensors_dtypes[TDSL_DTYPE_COUNT][sizeof "BF16"];

typedef struct StoredTensor {
    const char *name;
    tdsl_dtype dtype;       // TDSL_DTYPE_COUNT for one that the language lacks
    const char *dtype_name; // as the file spells it
    int rank;
    const int64_t *shape;
    int64_t count;
    const char *data; // may be misaligned
    bool is_alias;    // a second name for a tied weight that is stored once
    struct StoredTensor *next;
} StoredTensor;

// A hash table in the reader's memory, from names that outlive it. All zeros is an empty one.
typedef struct NameTable {
    struct NameTableEntry *entries;
    size_t count, capacity;
} NameTable;

// In order of insertion. All zeros is an empty one.
typedef struct StoredTensorSet {
    StoredTensor *first, *last;
    NameTable by_name;
} StoredTensorSet;

typedef struct CheckpointReader {
    tdsl_context *call;
    tdsl_allocator allocator;
    struct ArenaBlock *blocks;
    MappedFile *files, *last_file; // all that have been read, in order

    const char *path;
    StoredTensorSet tensors;
    bool is_saved_state; // the latest file has a format version
    bool has_random_state;
    tdsl_random_state random_state;
} CheckpointReader;

// ---- checkpoint_memory.c

// A reader must be closed, which invalidates all that it has returned. That needs no call.
CheckpointReader tdsl_reader_create(tdsl_context *call);
void tdsl_reader_close(CheckpointReader *reader);

void *tdsl_reader_allocate(CheckpointReader *reader, size_t count, size_t element_bytes); // zeroed
char *tdsl_reader_concatenate(CheckpointReader *reader, const char *prefix, size_t prefix_length, const char *suffix);
char *tdsl_reader_decode_string(CheckpointReader *reader, JsonValue string);
const MappedFile *tdsl_reader_map_file(CheckpointReader *reader, const char *path);
// Reads the mapped files now, so that an I/O error fails the call instead of raising SIGBUS later.
bool tdsl_reader_prefault(CheckpointReader *reader);

void *tdsl_name_table_find(const NameTable *table, const char *name);
bool tdsl_name_table_insert(CheckpointReader *reader, NameTable *table, const char *name, void *value);

static inline const StoredTensor *tdsl_find_stored_tensor(const StoredTensorSet *set, const char *name) {
    return tdsl_name_table_find(&set->by_name, name);
}
bool tdsl_add_stored_tensor(CheckpointReader *reader, StoredTensorSet *set, StoredTensor tensor); // of a new name
// Does nothing if `set` has a tensor of that `name`.
bool tdsl_add_stored_alias(CheckpointReader *reader, StoredTensorSet *set, const StoredTensor *stored,
                           const char *name);

// ---- safetensors_read.c

// Fills the empty set `tensors`, which point into `file`. An alias follows for each tie that the metadata records.
bool tdsl_read_safetensors(CheckpointReader *reader, const MappedFile *file, StoredTensorSet *tensors);

// ---- checkpoint_read.c

// Whether the extension is a checkpoint's: .safetensors, .json for an index of shards, or a pickle's.
bool tdsl_is_checkpoint_path(const char *path);
// Fills the reader's `tensors` from a safetensors file, or from all the shards that an index lists.
bool tdsl_read_checkpoint(CheckpointReader *reader, const char *path);
char *tdsl_reader_get_sibling_path(CheckpointReader *reader, const char *name); // in the checkpoint's directory

// ---- checkpoint_ties.c

// Adds an alias for each weight that the transformers library ties to another and omits from a checkpoint, if the
// config.json beside the checkpoint says that they are tied.
bool tdsl_add_tied_embeddings(CheckpointReader *reader);
