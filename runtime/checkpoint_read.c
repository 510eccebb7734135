// Reading a checkpoint's files: one safetensors file, or an index and its shards. A pickle is rejected.
#include "runtime/checkpoint.h"

#include <string.h>

static bool has_suffix(const char *text, const char *suffix) {
    return strlen(text) >= strlen(suffix) && strcmp(text + strlen(text) - strlen(suffix), suffix) == 0;
}

static bool has_pickle_extension(const char *path) {
    return has_suffix(path, ".pt") || has_suffix(path, ".pth") || has_suffix(path, ".bin") || has_suffix(path, ".ckpt");
}

bool tdsl_is_checkpoint_path(const char *path) {
    return has_suffix(path, ".safetensors") || has_suffix(path, ".json") || has_pickle_extension(path);
}

char *tdsl_reader_get_sibling_path(CheckpointReader *reader, const char *name) {
    return tdsl_reader_concatenate(reader, reader->path, tdsl_get_directory_length(reader->path), name);
}

// ---- Pickles

static bool contains_text(const char *bytes, size_t length, const char *text) {
    for (size_t start = 0; start + strlen(text) <= length; start++)
        if (memcmp(bytes + start, text, strlen(text)) == 0)
            return true;
    return false;
}

// torch.save writes a zip archive that starts with data.pkl, or in its old format a pickle of a magic number. The
// header of a safetensors file starts at byte 8, whatever the file's extension.
static bool is_pickle(const MappedFile *file) {
    enum { HEADER_OFFSET = 8, FIRST_ENTRY_BYTES = 512 };
    if (file->length > HEADER_OFFSET && file->bytes[HEADER_OFFSET] == '{')
        return false;
    size_t searched_bytes = file->length < FIRST_ENTRY_BYTES ? file->length : FIRST_ENTRY_BYTES;
    if (file->length >= 4 && memcmp(file->bytes, "PK\3\4", 4) == 0 &&
        contains_text(file->bytes, searched_bytes, "data.pkl"))
        return true;
    return (file->length >= 4 && memcmp(file->bytes, "\x80\x02\x8A\x0A", 4) == 0) || has_pickle_extension(file->path);
}

// Returns the first `length` bytes of `text` as the contents of a single-quoted Python string.
static const char *escape_for_python(CheckpointReader *reader, const char *text, size_t length) {
    char *escaped = tdsl_reader_allocate(reader, length + 1, sizeof "\\x00"), *end = escaped;
    for (size_t i = 0; escaped && i < length; i++) {
        unsigned char byte = text[i];
        end += sprintf(end, byte < ' ' ? "\\x%02x" : byte == '\'' || byte == '\\' ? "\\%c" : "%c", byte);
    }
    return escaped;
}

// The clone separates tied weights and makes each tensor contiguous, as save_file needs.
static bool reject_pickle(CheckpointReader *reader, bool is_index) {
    const char *path = reader->path;
    size_t stem_length = has_pickle_extension(path) ? (size_t)(strrchr(path, '.') - path) : strlen(path);
    const char *source = escape_for_python(reader, path, strlen(path));
    const char *stem = escape_for_python(reader, path, stem_length);
    if (source && stem)
        tdsl_fail(reader->call, TDSL_ERROR_FILE,
                  "%s %s, as torch.save writes, and only safetensors files can be read; this line of Python converts "
                  "it:\nimport %storch, safetensors.torch; safetensors.torch.save_file({name: "
                  "tensor.contiguous().clone() for path in ['%s'] %sfor saved in [torch.load(%s, map_location='cpu', "
                  "weights_only=True)] for name, tensor in saved.get('state_dict', saved).items()}, '%s.safetensors')",
                  path, is_index ? "lists pickles" : "is a pickle", is_index ? "json, os, " : "", source,
                  is_index ? "for shard in set(json.load(open(path))['weight_map'].values()) " : "",
                  is_index ? "os.path.join(os.path.dirname(path), shard)" : "path", stem);
    return false;
}

// ---- Shards

typedef struct Shard {
    const char *path;
    StoredTensorSet tensors;
    struct Shard *next;
} Shard;

typedef struct ShardList {
    Shard *first;
    NameTable by_file_name;
} ShardList;

// Reads the shard if this is its first mention. `file_name` is relative to the index.
static const Shard *get_shard(CheckpointReader *reader, ShardList *shards, const char *file_name) {
    Shard *shard = tdsl_name_table_find(&shards->by_file_name, file_name);
    if (shard)
        return shard;
    shard = tdsl_reader_allocate(reader, 1, sizeof *shard);
    const char *path = shard ? tdsl_reader_get_sibling_path(reader, file_name) : NULL;
    const MappedFile *file = path ? tdsl_reader_map_file(reader, path) : NULL;
    if (!file)
        return NULL;
    *shard = (Shard){.path = path, .next = shards->first};
    shards->first = shard;
    bool is_read = is_pickle(file) ? reject_pickle(reader, true) : tdsl_read_safetensors(reader, file, &shard->tensors);
    return is_read && tdsl_name_table_insert(reader, &shards->by_file_name, file_name, shard) ? shard : NULL;
}

static bool add_listed_tensor(CheckpointReader *reader, ShardList *shards, const char *name, JsonValue file_name) {
    if (!tdsl_json_has_type(file_name, '"'))
        return !tdsl_fail(reader->call, TDSL_ERROR_FILE, "%s: the weight_map's entry for '%s' is not a file name",
                          reader->path, name);
    if (tdsl_find_stored_tensor(&reader->tensors, name))
        return !tdsl_fail(reader->call, TDSL_ERROR_FILE, "%s lists '%s' twice", reader->path, name);
    const char *decoded = tdsl_reader_decode_string(reader, file_name);
    const Shard *shard = decoded ? get_shard(reader, shards, decoded) : NULL;
    if (!shard)
        return false;
    const StoredTensor *tensor = tdsl_find_stored_tensor(&shard->tensors, name);
    if (!tensor)
        return !tdsl_fail(reader->call, TDSL_ERROR_FILE, "%s has no tensor '%s', which %s lists there", shard->path,
                          name, reader->path);
    return tdsl_add_stored_tensor(reader, &reader->tensors, *tensor);
}

static bool read_shards(CheckpointReader *reader, const MappedFile *file) {
    JsonValue index = tdsl_json_parse(file->bytes, file->length);
    JsonValue weight_map = tdsl_json_get_member(index, "weight_map");
    if (!tdsl_json_has_type(weight_map, '{'))
        return !tdsl_fail(reader->call, TDSL_ERROR_FILE, "%s is not an index of shards: %s", file->path,
                          index.start ? "it has no weight_map" : "it is not valid JSON");
    ShardList shards = {0};
    for (JsonValue key, file_name = {0}; tdsl_json_next(weight_map, &key, &file_name);) {
        const char *name = tdsl_reader_decode_string(reader, key);
        if (!name || !add_listed_tensor(reader, &shards, name, file_name))
            return false;
    }
    // An index doesn't list aliases.
    for (const Shard *shard = shards.first; shard; shard = shard->next)
        for (const StoredTensor *tensor = shard->tensors.first; tensor; tensor = tensor->next)
            if (!tdsl_find_stored_tensor(&reader->tensors, tensor->name) &&
                !tdsl_add_stored_tensor(reader, &reader->tensors, *tensor))
                return false;
    return true;
}

bool tdsl_read_checkpoint(CheckpointReader *reader, const char *path) {
    reader->path = path;
    const MappedFile *file = tdsl_reader_map_file(reader, path);
    if (!file)
        return false;
    bool is_read = has_suffix(path, ".json") ? read_shards(reader, file)
                   : is_pickle(file)         ? reject_pickle(reader, false)
                                             : tdsl_read_safetensors(reader, file, &reader->tensors);
    return is_read && tdsl_add_tied_embeddings(reader);
}
