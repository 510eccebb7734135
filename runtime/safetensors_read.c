// Reading one safetensors file: the length of its header, the header as JSON, and the elements.
#include "runtime/checkpoint.h"

#include <inttypes.h>
#include <string.h>

enum { MAX_HEADER_BYTES = 100 * 1000 * 1000 }; // the format's own limit

const char tdsl_safetensors_dtypes[TDSL_DTYPE_COUNT][sizeof "BF16"] = {
    [TDSL_BOOL] = "BOOL", [TDSL_U8] = "U8",     [TDSL_I8] = "I8",     [TDSL_I16] = "I16", [TDSL_I32] = "I32",
    [TDSL_I64] = "I64",   [TDSL_F16] = "F16",   [TDSL_BF16] = "BF16", [TDSL_F32] = "F32", [TDSL_F64] = "F64",
    [TDSL_C64] = "C64",   [TDSL_C128] = "C128", // C128 is an extension of the format
};

typedef struct SafetensorsFile {
    CheckpointReader *reader;
    const char *path, *data;
    size_t data_bytes;
} SafetensorsFile;

// Returns false.
#define REJECT(file, ...) (tdsl_fail((file)->reader->call, TDSL_ERROR_FILE, __VA_ARGS__), false)

// ---- Tensors

static int count_elements(JsonValue array) {
    int count = 0;
    for (JsonValue item = {0}; tdsl_json_next(array, NULL, &item);)
        count++;
    return count;
}

// Returns false unless every element of `array` is a nonnegative i64.
static bool read_sizes(JsonValue array, int64_t *sizes) {
    uint64_t size;
    for (JsonValue item = {0}; tdsl_json_next(array, NULL, &item); *sizes++ = (int64_t)size)
        if (!tdsl_json_get_unsigned(item, &size) || size > INT64_MAX)
            return false;
    return true;
}

// Returns -1 if the product of the nonzero sizes is so large that a stride in bytes might overflow.
static int64_t multiply_sizes(int rank, const int64_t *shape) {
    int64_t product = 1;
    bool is_empty = false;
    for (int axis = 0; axis < rank; axis++) {
        is_empty |= shape[axis] == 0;
        if (shape[axis] && (__builtin_mul_overflow(product, shape[axis], &product) || product > INT64_MAX / 8))
            return -1;
    }
    return is_empty ? 0 : product;
}

static bool locate_data(const SafetensorsFile *file, JsonValue offsets, StoredTensor *tensor) {
    int64_t range[2] = {0}, element_bytes = (int64_t)tdsl_dtype_bytes(tensor->dtype);
    if (!read_sizes(offsets, range) || range[1] < range[0] || tensor->count < 0 ||
        (element_bytes && range[1] - range[0] != tensor->count * element_bytes))
        return REJECT(file, "%s: the data_offsets of '%s' don't agree with its shape", file->path, tensor->name);
    if ((uint64_t)range[1] > file->data_bytes)
        return REJECT(file, "%s is truncated: '%s' ends %" PRIu64 " bytes past its end", file->path, tensor->name,
                      (uint64_t)range[1] - file->data_bytes);
    tensor->data = file->data + range[0];
    return true;
}

static bool read_tensor(const SafetensorsFile *file, const char *name, JsonValue entry, StoredTensorSet *tensors) {
    JsonValue dtype = tdsl_json_get_member(entry, "dtype"), shape = tdsl_json_get_member(entry, "shape");
    JsonValue offsets = tdsl_json_get_member(entry, "data_offsets");
    if (tdsl_find_stored_tensor(tensors, name))
        return REJECT(file, "%s has two tensors named '%s'", file->path, name);
    if (!tdsl_json_has_type(dtype, '"') || !tdsl_json_has_type(shape, '[') || count_elements(offsets) != 2)
        return REJECT(file, "%s: the entry for '%s' lacks a dtype, a shape or two data_offsets", file->path, name);
    StoredTensor tensor = {name, .dtype_name = tdsl_reader_decode_string(file->reader, dtype),
                           .rank = count_elements(shape)};
    int64_t *sizes = tdsl_reader_allocate(file->reader, tensor.rank, sizeof *sizes);
    if (!tensor.dtype_name || !sizes)
        return false;
    if (!read_sizes(shape, sizes))
        return REJECT(file, "%s: the shape of '%s' is not a list of sizes", file->path, name);
    tensor.shape = sizes;
    tensor.count = multiply_sizes(tensor.rank, sizes);
    while ((int)tensor.dtype < TDSL_DTYPE_COUNT &&
           strcmp(tensor.dtype_name, tdsl_safetensors_dtypes[tensor.dtype]) != 0)
        tensor.dtype++;
    return locate_data(file, offsets, &tensor) && tdsl_add_stored_tensor(file->reader, tensors, tensor);
}

static bool read_tensors(const SafetensorsFile *file, JsonValue header, StoredTensorSet *tensors) {
    for (JsonValue key, entry = {0}; tdsl_json_next(header, &key, &entry);) {
        if (tdsl_json_equals(key, "__metadata__"))
            continue;
        const char *name = tdsl_reader_decode_string(file->reader, key);
        if (name && file->reader->is_saved_state &&
            strncmp(name, CHECKPOINT_EXTRA_PREFIX, strlen(CHECKPOINT_EXTRA_PREFIX)) == 0)
            name += strlen(CHECKPOINT_EXTRA_PREFIX);
        if (!name || !read_tensor(file, name, entry, tensors))
            return false;
    }
    return true;
}

// ---- Metadata, in which every value is a string

static bool read_metadata_number(const SafetensorsFile *file, JsonValue metadata, const char *key, uint64_t *number) {
    JsonValue string = tdsl_json_get_member(metadata, key);
    return (tdsl_json_has_type(string, '"') &&
            tdsl_json_get_unsigned((JsonValue){string.start + 1, string.end - 1}, number)) ||
           REJECT(file, "%s: '%s' in its metadata is missing, or is not a string of digits", file->path, key);
}

static bool read_state_metadata(const SafetensorsFile *file, JsonValue metadata) {
    uint64_t version;
    if (!read_metadata_number(file, metadata, CHECKPOINT_VERSION_KEY, &version))
        return false;
    if (version > CHECKPOINT_FORMAT_VERSION)
        return REJECT(file, "%s has format version %" PRIu64 ", and this tdsl reads up to version %d: upgrade tdsl",
                      file->path, version, CHECKPOINT_FORMAT_VERSION);
    if (!tdsl_json_get_member(metadata, CHECKPOINT_SEED_KEY).start)
        return true;
    file->reader->has_random_state = true;
    return read_metadata_number(file, metadata, CHECKPOINT_SEED_KEY, &file->reader->random_state.seed) &&
           read_metadata_number(file, metadata, CHECKPOINT_OFFSET_KEY, &file->reader->random_state.offset);
}

// safetensors.torch.save_model stores a tied weight once, and maps each of its other names to that one in the metadata.
static bool add_aliases(CheckpointReader *reader, JsonValue metadata, StoredTensorSet *tensors) {
    for (JsonValue key, value = {0}; tdsl_json_next(metadata, &key, &value);) {
        if (!tdsl_json_has_type(value, '"'))
            continue;
        const char *alias = tdsl_reader_decode_string(reader, key), *name = tdsl_reader_decode_string(reader, value);
        if (!alias || !name)
            return false;
        const StoredTensor *stored = tdsl_find_stored_tensor(tensors, name);
        if (stored && !stored->is_alias && !tdsl_add_stored_alias(reader, tensors, stored, alias))
            return false;
    }
    return true;
}

// ---- The header

static bool has_magic(const MappedFile *file, const char *magic) {
    return file->length >= strlen(magic) && memcmp(file->bytes, magic, strlen(magic)) == 0;
}

// Returns a suffix for an error message, if the file has a format that is often confused with safetensors.
static const char *describe_other_format(const MappedFile *file) {
    if (has_magic(file, "PK\3\4"))
        return "; it is a zip archive, as torch.save and numpy.savez write";
    if (has_magic(file, "\x93NUMPY"))
        return "; it is a .npy file";
    return has_magic(file, "version https://git-lfs") ? "; it is a Git LFS pointer to one" : "";
}

bool tdsl_read_safetensors(CheckpointReader *reader, const MappedFile *mapped, StoredTensorSet *tensors) {
    SafetensorsFile file = {reader, .path = mapped->path};
    uint64_t header_bytes = UINT64_MAX;
    if (mapped->length >= sizeof header_bytes)
        memcpy(&header_bytes, mapped->bytes, sizeof header_bytes);
    if (header_bytes > MAX_HEADER_BYTES)
        return REJECT(&file, "%s is not a safetensors file%s", file.path, describe_other_format(mapped));
    if (header_bytes > mapped->length - sizeof header_bytes)
        return REJECT(&file, "%s is truncated, or is not a safetensors file%s", file.path,
                      describe_other_format(mapped));
    JsonValue header = tdsl_json_parse(mapped->bytes + sizeof header_bytes, header_bytes);
    if (!tdsl_json_has_type(header, '{'))
        return REJECT(&file, "%s is not a safetensors file: its header is not a JSON object", file.path);

    file.data = mapped->bytes + sizeof header_bytes + header_bytes;
    file.data_bytes = mapped->length - sizeof header_bytes - header_bytes;
    JsonValue metadata = tdsl_json_get_member(header, "__metadata__");
    reader->is_saved_state = tdsl_json_get_member(metadata, CHECKPOINT_VERSION_KEY).start != NULL;
    if (reader->is_saved_state)
        return read_state_metadata(&file, metadata) && read_tensors(&file, header, tensors);
    return read_tensors(&file, header, tensors) && add_aliases(reader, metadata, tensors);
}
