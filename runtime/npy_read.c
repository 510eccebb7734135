// Reading a .npy file.
#include "runtime/dtype.h"
#include "runtime/npy.h"
#include "runtime/tensor.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_HEADER_BYTES = 10000 }; // NumPy's own limit

typedef struct Reader {
    tdsl_context *call;
    const char *path;
    FILE *file;
    const char *cursor; // in the header
    // From the header
    char descr[16];
    bool is_fortran;
    int rank;
    int64_t shape[TDSL_MAX_RANK];
} Reader;

static bool refuse(Reader *reader, const char *reason) {
    tdsl_fail(reader->call, TDSL_ERROR_FILE, "%s: %s", reader->path, reason);
    return false;
}

static bool read_bytes(Reader *reader, void *bytes, size_t count) {
    if (fread(bytes, 1, count, reader->file) == count)
        return true;
    return refuse(reader, ferror(reader->file) ? strerror(errno) : "the file is truncated");
}

// ---- The header

static bool accept(Reader *reader, const char *token) {
    reader->cursor += strspn(reader->cursor, " \t\r\n");
    if (strncmp(reader->cursor, token, strlen(token)) != 0)
        return false;
    reader->cursor += strlen(token);
    return true;
}

static bool parse_string(Reader *reader, char *text, size_t capacity) {
    if (!accept(reader, "'") && !accept(reader, "\""))
        return false;
    const char *end = strchr(reader->cursor, reader->cursor[-1]);
    if (!end)
        return false;
    snprintf(text, capacity, "%.*s", (int)(end - reader->cursor), reader->cursor);
    reader->cursor = end + 1;
    return true;
}

static bool parse_shape(Reader *reader) {
    if (!accept(reader, "("))
        return false;
    for (reader->rank = 0; !accept(reader, ")"); reader->rank++) {
        if (reader->rank == TDSL_MAX_RANK)
            return refuse(reader, "the array has too many axes");
        char *end;
        errno = 0;
        reader->shape[reader->rank] = strtoll(reader->cursor, &end, 10);
        if (end == reader->cursor || errno)
            return false;
        reader->cursor = end;
        accept(reader, "L"); // from Python 2
        if (!accept(reader, ",") && *reader->cursor != ')')
            return false;
    }
    return true;
}

enum { KEY_DESCR = 1, KEY_ORDER = 2, KEY_SHAPE = 4, ALL_KEYS = 7 };

// Returns the key, or 0.
static int parse_entry(Reader *reader) {
    char key[16];
    if (!parse_string(reader, key, sizeof key) || !accept(reader, ":"))
        return 0;
    if (strcmp(key, "descr") == 0) {
        if (accept(reader, "["))
            return refuse(reader, "structured arrays are not supported");
        return parse_string(reader, reader->descr, sizeof reader->descr) ? KEY_DESCR : 0;
    }
    if (strcmp(key, "fortran_order") == 0) {
        reader->is_fortran = accept(reader, "True");
        return reader->is_fortran || accept(reader, "False") ? KEY_ORDER : 0;
    }
    return strcmp(key, "shape") == 0 && parse_shape(reader) ? KEY_SHAPE : 0;
}

static bool parse_dict(Reader *reader) {
    if (!accept(reader, "{"))
        return false;
    int keys = 0;
    while (!accept(reader, "}")) {
        int key = parse_entry(reader);
        if (!key || (!accept(reader, ",") && *reader->cursor != '}'))
            return false;
        keys |= key;
    }
    return keys == ALL_KEYS;
}

static bool read_header(Reader *reader) {
    unsigned char opening[NPY_MAGIC_BYTES + 2];
    if (!read_bytes(reader, opening, sizeof opening))
        return false;
    if (memcmp(opening, NPY_MAGIC, NPY_MAGIC_BYTES) != 0)
        return refuse(reader, opening[0] == 'P' && opening[1] == 'K' ? "this is a .npz archive, not a .npy file"
                                                                     : "this is not a .npy file");
    int version = opening[NPY_MAGIC_BYTES];
    if (version < 1 || version > 3)
        return refuse(reader, "only versions 1 to 3 of the .npy format are supported");
    uint32_t length = 0;
    if (!read_bytes(reader, &length, version == 1 ? 2 : 4))
        return false;
    if (length > MAX_HEADER_BYTES)
        return refuse(reader, "the header is too long");
    char header[MAX_HEADER_BYTES + 1] = "";
    if (!read_bytes(reader, header, length))
        return false;
    reader->cursor = header;
    bool is_parsed = parse_dict(reader);
    reader->cursor = NULL;
    return is_parsed || (!reader->call->status && refuse(reader, "the header is malformed"));
}

// Such as "<f4": the byte order, the kind and the bytes.
static bool parse_dtype(Reader *reader, tdsl_dtype *dtype) {
    static const char letters[] = NPY_KIND_LETTERS;
    const char *type = reader->descr + (*reader->descr && strchr("<>|=", *reader->descr));
    bool is_c128 = strcmp(type, "c16") == 0; // the only size with two digits
    const char *letter = strlen(type) == 2 || is_c128 ? strchr(letters, type[0]) : NULL;
    if (letter && tdsl_find_dtype(letter - letters, is_c128 ? 16 : type[1] - '0', dtype))
        return true;
    tdsl_fail(reader->call, TDSL_ERROR_FILE, "%s: the dtype '%s' is not supported", reader->path, reader->descr);
    return false;
}

// ---- The elements

// A header alone must not make us allocate terabytes.
static bool check_length(Reader *reader, tdsl_dtype dtype) {
    int64_t count;
    if (!tdsl_count_elements(reader->rank, reader->shape, &count))
        return refuse(reader, "the shape is impossible");
    int64_t needed = count * tdsl_dtypes[dtype].bytes, left = tdsl_count_remaining_bytes(reader->file);
    if (left < 0 || left >= needed)
        return true;
    tdsl_fail(reader->call, TDSL_ERROR_FILE, "%s: the file is truncated: %s takes %" PRId64 " bytes, but has %" PRId64,
              reader->path, tdsl_type_text(dtype, reader->rank, reader->shape).text, needed, left);
    return false;
}

static void swap_bytes(tdsl_tensor *tensor) {
    int bytes = tdsl_dtypes[tdsl_get_component(tensor->dtype)].bytes;
    for (int64_t i = 0; i < (int64_t)tdsl_tensor_bytes(tensor) / bytes; i++) {
        char *element = (char *)tensor->data + i * bytes;
        for (int low = 0, high = bytes - 1; low < high; low++, high--) {
            char byte = element[low];
            element[low] = element[high];
            element[high] = byte;
        }
    }
}

// The file's first axis varies fastest.
static bool read_fortran_order(Reader *reader, tdsl_tensor *tensor) {
    int64_t bytes = tdsl_dtypes[tensor->dtype].bytes, strides[TDSL_MAX_RANK], index[TDSL_MAX_RANK] = {0}, offset = 0;
    for (int axis = tensor->rank - 1; axis >= 0; axis--)
        strides[axis] = axis == tensor->rank - 1 ? bytes : strides[axis + 1] * tensor->shape[axis + 1];
    for (int64_t i = 0; i < tensor->count; i++) {
        if (!read_bytes(reader, (char *)tensor->data + offset, bytes))
            return false;
        for (int axis = 0; axis < tensor->rank; axis++) {
            offset += strides[axis];
            if (++index[axis] < tensor->shape[axis])
                break;
            offset -= strides[axis] * index[axis];
            index[axis] = 0;
        }
    }
    return true;
}

static tdsl_tensor *read_tensor(Reader *reader) {
    tdsl_dtype dtype;
    if (!read_header(reader) || !parse_dtype(reader, &dtype) || !check_length(reader, dtype))
        return NULL;
    tdsl_tensor *tensor = tdsl_tensor_new(reader->call, dtype, reader->rank, reader->shape, TDSL_CPU);
    if (!tensor)
        return NULL;
    bool is_read = reader->is_fortran && tensor->count ? read_fortran_order(reader, tensor)
                                                       : read_bytes(reader, tensor->data, tdsl_tensor_bytes(tensor));
    if (!is_read) {
        tdsl_tensor_free(tensor);
        return NULL;
    }
    if (reader->descr[0] == '>')
        swap_bytes(tensor);
    return tensor;
}

tdsl_status tdsl_tensor_load(tdsl_context *context, const char *path, tdsl_tensor **tensor) {
    *tensor = NULL;
    tdsl_context *call = tdsl_begin_v1(context);
    if (!call)
        return TDSL_ERROR_BUSY;
    Reader reader = {.call = call, .path = path, .file = tdsl_open_for_reading(path)};
    if (reader.file) {
        *tensor = read_tensor(&reader);
        fclose(reader.file);
    } else {
        refuse(&reader, strerror(errno));
    }
    return tdsl_end(call);
}
