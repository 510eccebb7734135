// Reading and checking DLTensors, as the checked entries do.
#include "runtime/dl_tensor.h"

#include "runtime/dtype.h"

#include <string.h>

enum { DLPACK_BOOL = 6 }; // kDLBool, which headers before 0.8 lack

static const uint8_t type_codes[] = {
    [KIND_BOOL] = DLPACK_BOOL, [KIND_UNSIGNED] = kDLUInt,   [KIND_SIGNED] = kDLInt,
    [KIND_FLOAT] = kDLFloat,   [KIND_COMPLEX] = kDLComplex, [KIND_BRAIN_FLOAT] = kDLBfloat};
static const DLDeviceType device_types[] = {[TDSL_CPU] = kDLCPU, [TDSL_CUDA] = kDLCUDA, [TDSL_PINNED] = kDLCUDAHost};
static const char *const device_names[] = {
    [TDSL_CPU] = "the CPU", [TDSL_CUDA] = "a CUDA device", [TDSL_PINNED] = "the CPU"};

static bool read_dtype(DLDataType type, tdsl_dtype *dtype) {
    for (size_t kind = 0; kind < sizeof type_codes; kind++) {
        if (type_codes[kind] == type.code)
            return type.lanes == 1 && type.bits % 8 == 0 && tdsl_find_dtype(kind, type.bits / 8, dtype);
    }
    return false;
}

static bool read_device(DLDevice where, tdsl_device *device) {
    for (*device = TDSL_CPU; *device <= TDSL_PINNED; ++*device) {
        if (device_types[*device] == where.device_type)
            return true;
    }
    return false;
}

// The stride of an axis of size 1 is never used, and nor is any stride of an empty tensor.
static bool is_contiguous(const DLTensor *tensor, int64_t count) {
    int64_t stride = 1;
    for (int axis = tensor->ndim - 1; axis >= 0 && tensor->strides && count; axis--) {
        if (tensor->shape[axis] != 1 && tensor->strides[axis] != stride)
            return false;
        stride *= tensor->shape[axis];
    }
    return true;
}

const char *tdsl_dl_tensor_flaw(const DLTensor *tensor, tdsl_dtype *dtype, tdsl_device *device) {
    int64_t count;
    if (!tensor)
        return "is a null pointer";
    if (!read_dtype(tensor->dtype, dtype))
        return "has an unsupported dtype";
    if (!read_device(tensor->device, device))
        return "is on an unsupported device";
    if (tensor->ndim < 0 || tensor->ndim > TDSL_MAX_RANK || (tensor->ndim && !tensor->shape) ||
        !tdsl_count_elements(tensor->ndim, tensor->shape, &count))
        return "has an impossible shape";
    if (!is_contiguous(tensor, count))
        return "has strides that are not contiguous and row-major";
    if (count && (uintptr_t)tdsl_dlpack_address(tensor) % tdsl_dtypes[tdsl_get_component(*dtype)].bytes)
        return "is not aligned to its elements";
    return NULL;
}

// As in PyTorch, an axis of size 0 counts as 1 in the strides.
DLTensor tdsl_dl_tensor_of(RuntimeTensor *tensor) {
    uint64_t stride = 1;
    for (int axis = tensor->public.rank - 1; axis >= 0; axis--) {
        tensor->strides[axis] = (int64_t)stride;
        stride *= tensor->public.shape[axis] ? tensor->public.shape[axis] : 1;
    }
    const DTypeFacts *facts = &tdsl_dtypes[tensor->public.dtype];
    return (DLTensor){.data = tensor->public.data,
                      .device = {device_types[tensor->public.device], tensor->device_index},
                      .ndim = tensor->public.rank,
                      .dtype = {type_codes[facts->kind], facts->bytes * 8, 1},
                      .shape = tensor->public.shape,
                      .strides = tensor->strides};
}

void *tdsl_dlpack_address(const void *dl_tensor) {
    const DLTensor *tensor = dl_tensor;
    return tensor->data ? (char *)tensor->data + tensor->byte_offset : NULL;
}

// ---- Checked entries

static tdsl_status refuse_type(tdsl_context *call, const char *name, const char *type, const DLTensor *tensor,
                               const int64_t *expected_shape) {
    tdsl_dtype dtype = TDSL_F32;
    read_dtype(tensor->dtype, &dtype);
    ShapeText given = tdsl_type_text(dtype, tensor->ndim, tensor->shape);
    ShapeText expected = expected_shape ? tdsl_type_text(dtype, tensor->ndim, expected_shape) : (ShapeText){""};
    if (!expected_shape || strcmp(expected.text, type) == 0)
        return tdsl_fail(call, TDSL_ERROR_ARGUMENT, "'%s' must be %s, but is %s", name, type, given.text);
    return tdsl_fail(call, TDSL_ERROR_ARGUMENT, "'%s' must be %s, which here is %s, but is %s", name, type,
                     expected.text, given.text);
}

const int64_t *tdsl_dlpack_accept(tdsl_context *call, const char *name, const char *type, const void *dl_tensor,
                                  int64_t dtype, int64_t rank, int64_t device) {
    static const int64_t no_sizes[1];
    const DLTensor *tensor = dl_tensor;
    tdsl_dtype its_dtype;
    tdsl_device its_device;
    const char *flaw = tdsl_dl_tensor_flaw(tensor, &its_dtype, &its_device);
    if (flaw)
        tdsl_fail(call, TDSL_ERROR_ARGUMENT, "'%s' must be %s, but %s", name, type, flaw);
    else if (its_dtype != dtype || tensor->ndim != rank)
        refuse_type(call, name, type, tensor, NULL);
    else if ((its_device == TDSL_CUDA) != (device == TDSL_CUDA))
        tdsl_fail(call, TDSL_ERROR_ARGUMENT, "'%s' must be on %s, but is on %s", name, device_names[device],
                  device_names[its_device]);
    else
        return rank ? tensor->shape : no_sizes;
    return NULL;
}

tdsl_status tdsl_dlpack_check_shape(tdsl_context *call, const char *name, const char *type, const void *dl_tensor,
                                    const int64_t *shape) {
    const DLTensor *tensor = dl_tensor;
    for (int axis = 0; axis < tensor->ndim; axis++) {
        if (tensor->shape[axis] != shape[axis])
            return refuse_type(call, name, type, tensor, shape);
    }
    return TDSL_OK;
}
