// The message of a failed call that shows formatted numbers and tensors.
#include "runtime/context.h"
#include "runtime/print.h"
#include "runtime/tensor.h"

#include <string.h>

// Returns the values after the tensor's.
static const int64_t *write_tensor(TextSink *sink, tdsl_dtype dtype, int rank, const int64_t *values,
                                   const char *suffix) {
    int64_t count = 0;
    tdsl_count_elements(rank, values, &count);
    if (count <= TDSL_MESSAGE_ELEMENTS) {
        tdsl_write_tensor(sink, dtype, rank, values, values + rank, suffix);
    } else {
        char size[SHAPE_TEXT_BYTES + sizeof "and more, of size=()"];
        snprintf(size, sizeof size, "and more, of size=(%s)", tdsl_shape_text(rank, values).text);
        tdsl_write_tensor(sink, dtype, 1, (int64_t[]){TDSL_MESSAGE_ELEMENTS}, values + rank, size);
    }
    return values + rank + TDSL_MESSAGE_ELEMENTS * tdsl_dtype_bytes(dtype) / sizeof *values;
}

static const char *skip_string(const char *text) {
    return text + strlen(text) + 1;
}

void tdsl_fault_formatted(tdsl_context *call, int64_t status, const char *where, const char *pieces,
                          const int64_t *values) {
    tdsl_fail(call, (tdsl_status)status, "%s: %s", where, pieces);
    TextSink sink = {.buffer = call->message, .capacity = sizeof call->message, .length = strlen(call->message)};
    for (const char *field = skip_string(pieces); *field; field = skip_string(skip_string(field))) {
        tdsl_dtype dtype = (tdsl_dtype)(field[0] - '0');
        if (field[1] == TDSL_NUMBER_FIELD)
            tdsl_write_number(&sink, dtype, values++, field + 2);
        else
            values = write_tensor(&sink, dtype, field[1] - '0', values, field + 2);
        tdsl_write_text(&sink, "%s", skip_string(field));
    }
}
