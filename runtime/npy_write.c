// Writing a .npy file, whole or not at all.
#include "runtime/dtype.h"
#include "runtime/npy.h"
#include "runtime/tensor.h"

#include <errno.h>
#include <string.h>

enum { OPENING_BYTES = NPY_MAGIC_BYTES + 4, DATA_ALIGNMENT = 64 };

static void write_header(FILE *file, const DTypeFacts *facts, const tdsl_tensor *tensor) {
    char dict[SHAPE_TEXT_BYTES + 64];
    int length = snprintf(dict, sizeof dict, "{'descr': '%c%c%d', 'fortran_order': False, 'shape': (%s%s), }",
                          facts->bytes == 1 ? '|' : '<', NPY_KIND_LETTERS[facts->kind], facts->bytes,
                          tdsl_shape_text(tensor->rank, tensor->shape).text, tensor->rank == 1 ? "," : "");
    int padded = (OPENING_BYTES + length + DATA_ALIGNMENT) / DATA_ALIGNMENT * DATA_ALIGNMENT - OPENING_BYTES;
    fprintf(file, "%s%c%c%c%c%-*s\n", NPY_MAGIC, 1, 0, padded & 0xFF, padded >> 8, padded - 1, dict);
}

static bool write_tensor(FILE *file, const void *argument) {
    const tdsl_tensor *tensor = argument;
    bool is_widened = tensor->dtype == TDSL_BF16;
    write_header(file, &tdsl_dtypes[is_widened ? TDSL_F32 : tensor->dtype], tensor);
    if (!is_widened && tensor->count)
        fwrite(tensor->data, 1, tdsl_tensor_bytes(tensor), file);
    for (int64_t i = 0; is_widened && i < tensor->count; i++) {
        float value = (float)tdsl_load_float(tensor->dtype, tensor->data, i);
        fwrite(&value, sizeof value, 1, file);
    }
    return true;
}

tdsl_status tdsl_tensor_save(tdsl_context *context, const tdsl_tensor *tensor, const char *path) {
    tdsl_context *call = tdsl_begin_v1(context);
    if (!call)
        return TDSL_ERROR_BUSY;
    if (!tdsl_require_host_memory(call, tensor) &&
        !tdsl_write_file(path, &(FileWriter){write_tensor, .argument = tensor}))
        tdsl_fail(call, TDSL_ERROR_FILE, "%s: %s", path, strerror(errno));
    return tdsl_end(call);
}
