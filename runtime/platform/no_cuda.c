// Device memory on a platform for which the runtime has no CUDA support. Each request fails its call.
#include "runtime/device.h"

static tdsl_status reject_device(tdsl_context *call) {
    return tdsl_fail(call, TDSL_ERROR_DEVICE, "the runtime supports CUDA only on Linux");
}

tdsl_status tdsl_device_allocate(tdsl_context *call, RuntimeTensor *tensor) {
    (void)tensor;
    return reject_device(call);
}

void tdsl_device_release(RuntimeTensor *tensor) {
    (void)tensor;
}

int tdsl_device_find_index(const void *data) {
    (void)data;
    return 0;
}

tdsl_status tdsl_device_zero(tdsl_context *call, tdsl_tensor *tensor) {
    (void)tensor;
    return reject_device(call);
}

tdsl_status tdsl_device_copy(tdsl_context *call, tdsl_tensor *to, const tdsl_tensor *from) {
    (void)to, (void)from;
    return reject_device(call);
}
