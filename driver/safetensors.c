// Formats a function's results as a safetensors file.
#include "driver/safetensors.h"

#include "driver/json.h"
#include "runtime/checkpoint.h"

#include <string.h>

int64_t binding_count_elements(const Binding *tensor) {
    int64_t count = 1;
    bool is_empty = false;
    for (int axis = 0; axis < tensor->rank; axis++) {
        is_empty |= tensor->sizes[axis] == 0;
        if (__builtin_mul_overflow(count, MAX(tensor->sizes[axis], 1), &count) || count >= SIZE_LIMIT)
            return -1;
    }
    return is_empty ? 0 : count;
}

Bytes safetensors_write(Compiler *c, BindingList tensors) {
    // The widest elements go first, which keeps all of them aligned.
    BindingList ordered = {0};
    for (int width = dtype_bytes(DTYPE_C128); width; width /= 2)
        FOR_EACH (tensor, tensors)
            if (dtype_bytes(tensor.dtype) == width)
                APPEND(c, ordered, tensor);
    json_t *header = json_defer_free(c, json_object());
    json_int_t end = 0;
    FOR_EACH (tensor, ordered) {
        if (json_object_get(header, tensor.name))
            fail(c, "cannot write two tensors named '%s' to one safetensors file", tensor.name);
        json_t *shape = json_array();
        for (int axis = 0; axis < tensor.rank; axis++)
            json_array_append_new(shape, json_integer(tensor.sizes[axis]));
        json_int_t start = end;
        end += binding_count_elements(&tensor) * dtype_bytes(tensor.dtype);
        json_object_set_new(header, tensor.name,
                            json_pack("{s:s, s:o, s:[II]}", "dtype", tdsl_safetensors_dtypes[tensor.dtype], "shape",
                                      shape, "data_offsets", start, end));
    }
    Text text = json_serialize(c, header, JSON_COMPACT);
    text_add(&text, "%*s", (int)(-text.length % sizeof(int64_t)), "");

    c->extra_memory_limit += end;
    char *file = allocate(c, sizeof(int64_t) + text.length + end, 1);
    scalar_store(DTYPE_I64, file, 0, (Scalar){.i = (int64_t)text.length});
    char *cursor = mempcpy(file + sizeof(int64_t), text.bytes, text.length);
    FOR_EACH (tensor, ordered)
        cursor = mempcpy(cursor, tensor.bytes, binding_count_elements(&tensor) * dtype_bytes(tensor.dtype));
    return (Bytes){file, cursor - file};
}
