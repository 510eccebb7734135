// Sharing tensors with other libraries through DLPack.
#include "runtime/dl_tensor.h"

// ---- Export

static void delete_exported(DLManagedTensor *managed) {
    tdsl_tensor_free(managed->manager_ctx);
}

static void delete_exported_versioned(struct DLManagedTensorVersioned *managed) {
    tdsl_tensor_free(((VersionedTensor *)managed)->manager_ctx);
}

DLManagedTensor *tdsl_tensor_to_dlpack(tdsl_tensor *tensor) {
    if (!tensor || tensor->is_read_only)
        return NULL;
    RuntimeTensor *inside = (RuntimeTensor *)tensor;
    inside->exported = (DLManagedTensor){tdsl_dl_tensor_of(inside), tensor, delete_exported};
    return &inside->exported;
}

struct DLManagedTensorVersioned *tdsl_tensor_to_dlpack_versioned(tdsl_tensor *tensor, bool is_read_only) {
    if (!tensor)
        return NULL;
    RuntimeTensor *inside = (RuntimeTensor *)tensor;
    inside->exported_versioned = (VersionedTensor){
        .major = VERSIONED_MAJOR,
        .minor = VERSIONED_MINOR,
        .manager_ctx = tensor,
        .deleter = delete_exported_versioned,
        .flags = is_read_only || tensor->is_read_only ? VERSIONED_READ_ONLY : 0,
        .dl_tensor = tdsl_dl_tensor_of(inside),
    };
    return (struct DLManagedTensorVersioned *)&inside->exported_versioned;
}

// ---- Import

static void delete_imported(void *source) {
    DLManagedTensor *managed = source;
    if (managed->deleter)
        managed->deleter(managed);
}

static void delete_imported_versioned(void *source) {
    const VersionedTensor *managed = source;
    if (managed->deleter)
        managed->deleter(source);
}

// `source` is a managed tensor or NULL, with its DLTensor at `offset`. Returns NULL if this failed the call.
static tdsl_tensor *import_tensor(tdsl_context *call, void *source, size_t offset,
                                  void (*delete_source)(void *source)) {
    if (!source) {
        tdsl_fail(call, TDSL_ERROR_ARGUMENT, "the DLPack tensor is a null pointer");
        return NULL;
    }
    const DLTensor *description = (const DLTensor *)((char *)source + offset);
    tdsl_dtype dtype;
    tdsl_device device;
    const char *error = tdsl_dl_tensor_flaw(description, &dtype, &device);
    if (error) {
        tdsl_fail(call, TDSL_ERROR_ARGUMENT, "the DLPack tensor %s", error);
        return NULL;
    }
    RuntimeTensor *tensor =
        tdsl_tensor_over(call, dtype, description->ndim, description->shape, device, tdsl_dlpack_address(description));
    if (!tensor)
        return NULL;
    tensor->device_index = description->device.device_id;
    tensor->source = source;
    tensor->delete_source = delete_source;
    return &tensor->public;
}

tdsl_status tdsl_tensor_from_dlpack(tdsl_context *context, DLManagedTensor *managed, tdsl_tensor **tensor) {
    *tensor = NULL;
    tdsl_context *call = tdsl_begin_v1(context);
    if (!call)
        return TDSL_ERROR_BUSY;
    *tensor = import_tensor(call, managed, offsetof(DLManagedTensor, dl_tensor), delete_imported);
    return tdsl_end(call);
}

tdsl_status tdsl_tensor_from_dlpack_versioned(tdsl_context *context, struct DLManagedTensorVersioned *managed,
                                              tdsl_tensor **tensor) {
    *tensor = NULL;
    tdsl_context *call = tdsl_begin_v1(context);
    if (!call)
        return TDSL_ERROR_BUSY;
    const VersionedTensor *source = (const VersionedTensor *)managed;
    if (source && source->major != VERSIONED_MAJOR)
        tdsl_fail(call, TDSL_ERROR_ARGUMENT, "the DLPack tensor has version %u.%u, and only %d.x is supported",
                  (unsigned)source->major, (unsigned)source->minor, VERSIONED_MAJOR);
    else
        *tensor = import_tensor(call, managed, offsetof(VersionedTensor, dl_tensor), delete_imported_versioned);
    if (source && *tensor)
        (*tensor)->is_read_only = source->flags & VERSIONED_READ_ONLY;
    return tdsl_end(call);
}
