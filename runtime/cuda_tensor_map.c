// Tensor maps: the descriptors through which a kernel's TMA copies read a tensor.
#include "runtime/cuda.h"

#include <inttypes.h>

bool tdsl_cuda_encode_tensor_map(tdsl_context *call, const tdsl_cuda_tensor_map *description, int64_t address,
                                 CudaTensorMap *map) {
    uint64_t extents[TDSL_CUDA_MAX_MAP_RANK], strides[TDSL_CUDA_MAX_MAP_RANK], bytes = sizeof(uint16_t);
    uint32_t box[TDSL_CUDA_MAX_MAP_RANK], element_strides[TDSL_CUDA_MAX_MAP_RANK];
    int64_t max_extent = 0;
    for (int d = 0; d < description->rank; d++) {
        extents[d] = description->extents[d];
        strides[d] = bytes *= extents[d]; // of axis d + 1
        box[d] = (uint32_t)description->box[d];
        element_strides[d] = 1;
        max_extent = description->extents[d] > max_extent ? description->extents[d] : max_extent;
    }
    *map = (CudaTensorMap){0};
    if (bytes == 0) // the driver rejects an empty tensor, from which the kernel copies nothing
        return true;
    if (max_extent > INT32_MAX) {
        tdsl_fail(call, TDSL_ERROR_SIZE, "an operand of a contraction has an axis of %" PRId64 " elements, over %d",
                  max_extent, INT32_MAX);
        return false;
    }
    return CUDA(call, cuTensorMapEncodeTiled, (struct CUtensorMap_st *)map, CUDA_MAP_UINT16,
                (unsigned)description->rank,
                (void *)(uintptr_t)address, // NOLINT(performance-no-int-to-ptr)
                extents, strides, box, element_strides, 0, CUDA_MAP_SWIZZLE_128, CUDA_MAP_L2_PROMOTION_128, 0);
}
