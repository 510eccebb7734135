// Counting a shape's elements, and spelling it for messages.
#include "runtime/tensor.h"

#include <inttypes.h>

bool tdsl_count_elements(int rank, const int64_t *shape, int64_t *count) {
    bool is_empty = false, overflows = false;
    int64_t product = 1;
    for (int axis = 0; axis < rank; axis++) {
        if (shape[axis] < 0)
            return false;
        is_empty |= shape[axis] == 0;
        overflows |= __builtin_mul_overflow(product, shape[axis], &product);
    }
    *count = product;
    return is_empty || (!overflows && product <= PTRDIFF_MAX / 8);
}

ShapeText tdsl_shape_text(int rank, const int64_t *shape) {
    ShapeText out = {""};
    size_t length = 0;
    for (int axis = 0; axis < rank && length < sizeof out.text; axis++)
        length += snprintf(out.text + length, sizeof out.text - length, "%s%" PRId64, axis ? ", " : "", shape[axis]);
    return out;
}

ShapeText tdsl_type_text(tdsl_dtype dtype, int rank, const int64_t *shape) {
    ShapeText out, sizes = tdsl_shape_text(rank, shape);
    snprintf(out.text, sizeof out.text, "%s[%.*s]", tdsl_dtype_name(dtype), (int)(sizeof out.text - sizeof "bf16[]"),
             rank ? sizes.text : "()");
    return out;
}
