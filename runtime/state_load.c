// Loading a checkpoint into a state. Everything is validated before the first element is written.
#include "runtime/state_match.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

enum { CHUNK_ELEMENTS = STATE_CHUNK_BYTES / sizeof(int64_t) };

// ---- Elements

// A file's elements may be misaligned, so each is copied before it is read.
typedef union Element {
    uint8_t u8;
    uint16_t u16;
    int16_t i16;
    int32_t i32;
    int64_t i64;
    float f32;
    double f64;
} Element;

static Element read_element(const StoredTensor *tensor, int64_t index) {
    Element element = {.i64 = 0};
    int bytes = tdsl_dtypes[tensor->dtype].bytes;
    memcpy(&element, tensor->data + index * bytes, bytes);
    return element;
}

// Rounds to the nearest 16-bit float that has `fraction_bits`, with ties to even.
static uint16_t round_to_16_bits(double value, int fraction_bits) {
    int bias = (1 << (14 - fraction_bits)) - 1, sign = signbit(value) ? 0x8000 : 0;
    int infinity = (2 * bias + 1) << fraction_bits;
    if (isnan(value))
        return sign | infinity | 1 << (fraction_bits - 1);
    if (fabs(value) >= ldexp(2, bias))
        return sign | infinity;
    int exponent = fabs(value) < ldexp(1, 1 - bias) ? 1 - bias : ilogb(value);
    int significand = (int)nearbyint(ldexp(fabs(value), fraction_bits - exponent));
    return sign | (((exponent + bias - 1) << fraction_bits) + significand);
}

// Between two float dtypes, or two integer ones. An integer is truncated.
static Element convert_element(Element element, tdsl_dtype from, tdsl_dtype to) {
    switch (to) {
    case TDSL_F16: return (Element){.u16 = round_to_16_bits(tdsl_load_float(from, &element, 0), 10)};
    case TDSL_BF16: return (Element){.u16 = round_to_16_bits(tdsl_load_float(from, &element, 0), 7)};
    case TDSL_F32: return (Element){.f32 = (float)tdsl_load_float(from, &element, 0)};
    case TDSL_F64: return (Element){.f64 = tdsl_load_float(from, &element, 0)};
    default: return (Element){.i64 = tdsl_load_integer(from, &element, 0)};
    }
}

// ---- Validation

static bool is_convertible(tdsl_dtype from, tdsl_dtype to) {
    if (tdsl_is_complex(from) || tdsl_is_complex(to))
        return from == to;
    return tdsl_dtype_name(from) && tdsl_is_float(from) == tdsl_is_float(to) &&
           (from == TDSL_BOOL) == (to == TDSL_BOOL);
}

static tdsl_status check_type(const CheckpointReader *reader, const StoredTensor *stored, const char *name,
                              const tdsl_tensor *tensor) {
    if (is_convertible(stored->dtype, tensor->dtype) && stored->rank == tensor->rank &&
        memcmp(stored->shape, tensor->shape, tensor->rank * sizeof *tensor->shape) == 0)
        return TDSL_OK;
    return tdsl_fail(reader->call, TDSL_ERROR_FILE, "%s: '%s' is %s[%s], but the state's '%s' is %s", reader->path,
                     stored->name, tdsl_dtype_name(stored->dtype) ? tdsl_dtype_name(stored->dtype) : stored->dtype_name,
                     stored->rank ? tdsl_shape_text(stored->rank, stored->shape).text : "()", name,
                     tdsl_type_text(tensor->dtype, tensor->rank, tensor->shape).text);
}

static tdsl_status check_range(const CheckpointReader *reader, const StoredTensor *stored, tdsl_dtype dtype) {
    for (int64_t i = 0; stored->dtype != dtype && !tdsl_is_float(dtype) && i < stored->count; i++) {
        Element element = convert_element(read_element(stored, i), stored->dtype, dtype);
        if (tdsl_load_integer(dtype, &element, 0) != element.i64)
            return tdsl_fail(reader->call, TDSL_ERROR_FILE, "%s: '%s' holds %" PRId64 ", which doesn't fit %s",
                             reader->path, stored->name, element.i64, tdsl_dtype_name(dtype));
    }
    return TDSL_OK;
}

static bool have_equal_elements(const StoredTensor *a, const StoredTensor *b, tdsl_dtype dtype) {
    if (a->dtype == b->dtype)
        return a->data == b->data || memcmp(a->data, b->data, a->count * tdsl_dtype_bytes(a->dtype)) == 0;
    for (int64_t i = 0; i < a->count; i++) {
        Element first = convert_element(read_element(a, i), a->dtype, dtype);
        Element second = convert_element(read_element(b, i), b->dtype, dtype);
        if (memcmp(&first.u8, &second.u8, tdsl_dtype_bytes(dtype)) != 0)
            return false;
    }
    return true;
}

// Also removes from `matches` all but the first of a tied weight's.
static tdsl_status validate_matches(const CheckpointReader *reader, const tdsl_state *state,
                                    const StoredTensor **matches) {
    for (int64_t i = 0, previous = -1; i < state->layout->name_count; i++) {
        const StateName *name = &state->names[i];
        const tdsl_tensor *tensor = &state->tensors[name->tensor_index].public;
        if (!matches[i])
            continue;
        if (check_type(reader, matches[i], name->text, tensor) || check_range(reader, matches[i], tensor->dtype))
            return reader->call->status;
        if (previous < 0 || state->names[previous].tensor_index != name->tensor_index)
            previous = i;
        else if (have_equal_elements(matches[previous], matches[i], tensor->dtype))
            matches[i] = NULL;
        else
            return tdsl_fail(reader->call, TDSL_ERROR_FILE,
                             "%s: '%s' and '%s' differ, but the model ties them to one tensor", reader->path,
                             matches[previous]->name, matches[i]->name);
    }
    return TDSL_OK;
}

// ---- Loading

// `chunk` has STATE_CHUNK_BYTES.
static void copy_tensor(tdsl_context *call, const tdsl_state *state, const tdsl_tensor *tensor,
                        const StoredTensor *stored, char *chunk) {
    if (stored->dtype == tensor->dtype && tensor->dtype != TDSL_BOOL) {
        tdsl_state_write_bytes(call, state, tensor->data, stored->data, tdsl_tensor_bytes(tensor));
        return;
    }
    int64_t element_bytes = tdsl_dtypes[tensor->dtype].bytes;
    for (int64_t start = 0; start < tensor->count && !call->status; start += CHUNK_ELEMENTS) {
        int64_t count = tensor->count - start < CHUNK_ELEMENTS ? tensor->count - start : CHUNK_ELEMENTS;
        // Each store also overwrites the elements that follow, which is faster than a copy of variable length.
        for (int64_t i = 0; i < count; i++) {
            Element element = convert_element(read_element(stored, start + i), stored->dtype, tensor->dtype);
            memcpy(chunk + i * element_bytes, &element, sizeof element);
        }
        tdsl_state_write_bytes(call, state, (char *)tensor->data + start * element_bytes, chunk, count * element_bytes);
    }
}

static void load_checkpoint(CheckpointReader *reader, tdsl_state *state, const char *path,
                            const tdsl_load_options *options) {
    tdsl_context *call = reader->call;
    const StoredTensor **matches = tdsl_read_checkpoint(reader, path) ? tdsl_state_match(reader, state, options) : NULL;
    if (!matches || !tdsl_reader_prefault(reader) || validate_matches(reader, state, matches))
        return;
    char *chunk = tdsl_reader_allocate(reader, STATE_CHUNK_BYTES, 1);
    // An empty copy reports an earlier call's error on the device, which would otherwise interrupt the load.
    if (!chunk || tdsl_state_write_bytes(call, state, state->storage.public.data, chunk, 0))
        return;
    for (int64_t i = 0; i < state->layout->name_count && !call->status; i++)
        if (matches[i])
            copy_tensor(call, state, &state->tensors[state->names[i].tensor_index].public, matches[i], chunk);
}

tdsl_status tdsl_state_load_with_options(tdsl_context *context, tdsl_state *state, const char *path,
                                         tdsl_load_options options) {
    tdsl_context *call = tdsl_begin_v1(context);
    if (!call)
        return TDSL_ERROR_BUSY;
    CheckpointReader reader = tdsl_reader_create(call);
    if (tdsl_state_check_arguments(call, state, path) == TDSL_OK)
        load_checkpoint(&reader, state, path, &options);
    tdsl_reader_close(&reader);
    tdsl_status status = tdsl_end(call);
    if (status == TDSL_OK && reader.has_random_state && !options.variable)
        status = tdsl_set_random_state(context, reader.random_state);
    return status;
}

tdsl_status tdsl_state_load(tdsl_context *context, tdsl_state *state, const char *path) {
    return tdsl_state_load_with_options(context, state, path, (tdsl_load_options){0});
}
