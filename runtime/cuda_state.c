// A state in a CUDA device's memory.
#include "runtime/device.h"
#include "runtime/state.h"

tdsl_status tdsl_cuda_state_create_v1(tdsl_context *context, const tdsl_state_layout *layout,
                                      tdsl_state_initializer *initializer, void *memory, size_t bytes,
                                      tdsl_state **state) {
    static const StateDevice cuda = {
        TDSL_CUDA, tdsl_device_allocate, tdsl_device_release, tdsl_device_find_index, tdsl_device_copy, false};
    return tdsl_state_create_on(&cuda, context, layout, initializer, memory, bytes, state);
}
