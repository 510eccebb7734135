// Stream ordering. The calls of one context share its workspace, fault and random state, so they must not overlap on
// the device, whichever streams and graphs they are in.
//
// Each call records the binding's `last_use` event when it ends, and the next waits for it. So no stream's handle is
// kept beyond the call that it was set for. A captured call does both as graph nodes, which orders replays by launch.
#include "runtime/cuda.h"

CudaResult tdsl_cuda_query_capture(CudaStream stream, CudaCapture *capture) {
    return tdsl_cuda_driver.cuStreamGetCaptureInfo_v3(stream, &capture->status, &capture->id, &capture->graph,
                                                      &capture->dependencies, &capture->edge_data,
                                                      &capture->dependency_count);
}

static bool has_dependency(const CudaCapture *capture, CudaNode node) {
    for (size_t i = 0; i < capture->dependency_count; i++)
        if (capture->dependencies[i] == node)
            return true;
    return false;
}

// Event nodes don't order the branches of one graph, so a call on another stream of the same capture needs an edge.
static bool begin_captured_work(tdsl_context *call, tdsl_cuda_binding *binding, const CudaCapture *capture,
                                bool is_same_stream) {
    if (binding->capture_tail && binding->capture_id == capture->id)
        return is_same_stream || has_dependency(capture, binding->capture_tail) ||
               CUDA(call, cuStreamUpdateCaptureDependencies_v2, call->stream, &binding->capture_tail, NULL, 1,
                    CUDA_ADD_DEPENDENCIES);
    binding->capture_id = capture->id;
    binding->capture_tail = NULL;
    return tdsl_cuda_retain_for_graph(call, binding->resources, capture->graph) &&
           CUDA(call, cuStreamWaitEvent, call->stream, binding->resources->last_use, CUDA_WAIT_EXTERNAL);
}

// `is_same_stream` doesn't compare handles: the driver reuses a destroyed stream's, and the per-thread one names a
// different stream in each thread.
bool tdsl_cuda_begin_work(tdsl_context *call, tdsl_cuda_binding *binding, const CudaCapture *capture) {
    const CudaResources *resources = binding->resources;
    bool is_same_stream =
        binding->stream_version == call->stream_version && (uintptr_t)call->stream != CUDA_PER_THREAD_STREAM;
    binding->is_capturing = capture->status;
    binding->follows_kernel = false;
    if (binding->is_capturing)
        begin_captured_work(call, binding, capture, is_same_stream);
    else if (!is_same_stream || resources->captured_graph_count)
        (void)CUDA(call, cuStreamWaitEvent, call->stream, resources->last_use, 0);
    if (call->status)
        return false;
    binding->stream_version = call->stream_version;
    call->has_device_work = true;
    return true;
}

static void capture_event_record(tdsl_context *call, tdsl_cuda_binding *binding) {
    CudaCapture capture;
    if (tdsl_cuda_check_result(call, "cuStreamGetCaptureInfo", tdsl_cuda_query_capture(call->stream, &capture)) &&
        capture.status == CUDA_CAPTURE_ACTIVE &&
        CUDA_UNCONDITIONAL(call, cuGraphAddEventRecordNode, &binding->capture_tail, capture.graph, capture.dependencies,
                           capture.dependency_count, binding->resources->last_use))
        (void)CUDA_UNCONDITIONAL(call, cuStreamUpdateCaptureDependencies_v2, call->stream, &binding->capture_tail, NULL,
                                 1, CUDA_SET_DEPENDENCIES);
}

// A call that has failed may have queued work first.
void tdsl_cuda_end_work(tdsl_context *call) {
    call->has_device_work = false;
    if (call->cuda->is_capturing)
        capture_event_record(call, call->cuda);
    else
        (void)CUDA_UNCONDITIONAL(call, cuEventRecord, call->cuda->resources->last_use, call->stream);
}

CudaStream tdsl_cuda_acquire_internal_stream(tdsl_context *call, const tdsl_cuda_binding *binding) {
    const CudaResources *resources = binding->resources;
    return CUDA(call, cuStreamWaitEvent, resources->internal_stream, resources->last_use, 0)
               ? resources->internal_stream
               : NULL;
}
