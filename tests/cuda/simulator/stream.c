// The simulated driver's streams and events. No stream waits for the default one unless it is told to.
#include "tests/cuda/simulator/driver.h"

#include <stdlib.h>
#include <string.h>

struct CUevent_st {
    CUcontext context;
    bool is_destroyed;
    CUstream stream;
    long count;      // of the stream's work that it follows
    CUgraph capture; // if it was last recorded during one
    NodeSet frontier;
};

// ---- Work

static size_t get_parameter_bytes(const Work *work) {
    size_t bytes = 0;
    for (int i = 0; work->kernel && i < work->kernel->parameter_count; i++)
        bytes += work->kernel->parameters[i].bytes;
    return bytes;
}

static Work *create_work(const Work *model) {
    Work *work = allocate_zeros(sizeof *work + get_parameter_bytes(model));
    *work = *model;
    work->next = NULL;
    return work;
}

static CUresult append_work(CUstream stream, Work *work) {
    if (stream->capture)
        return capture_node(stream, work, NULL);
    *stream->end = work;
    stream->end = &work->next;
    stream->queued++;
    return CUDA_SUCCESS;
}

CUresult enqueue(CUstream stream, Work model, void **parameters) {
    Work *work = create_work(&model);
    void *end = work->parameters;
    for (int i = 0; model.kernel && i < model.kernel->parameter_count; i++)
        end = mempcpy(end, parameters[i], model.kernel->parameters[i].bytes);
    return append_work(stream, work);
}

CUresult enqueue_copy(CUstream stream, const Work *work) {
    Work *copy = create_work(work);
    memcpy(copy->parameters, work->parameters, get_parameter_bytes(work));
    return append_work(stream, copy);
}

static void run_until(CUstream stream, long count);

// NOLINTBEGIN(performance-no-int-to-ptr)
static bool run(CUcontext context, const Work *work) {
    if (work->kernel)
        return run_kernel(work->kernel, work->blocks, (int)work->threads, work->bytes, work->parameters, work->mode);
    if (work->awaited) {
        run_until(work->awaited, work->awaited_count);
        return true;
    }
    if (work->host_function) {
        work->host_function(work->host_argument);
        return true;
    }
    if (!device_can_reach(context, work->to, work->bytes) ||
        (work->from && !device_can_reach(context, work->from, work->bytes)))
        return false;
    if (work->from)
        memmove((void *)work->to, (const void *)work->from, work->bytes);
    for (size_t i = 0; i < work->bytes && !work->from; i++)
        ((unsigned char *)work->to)[i] = work->pattern >> i % 4 * 8;
    return true;
}
// NOLINTEND(performance-no-int-to-ptr)

static void run_until(CUstream stream, long count) {
    for (; stream->done < count; stream->done++) {
        Work *work = stream->first;
        stream->first = work->next;
        stream->end = stream->first ? stream->end : &stream->first;
        if (!stream->context->failure && !run(stream->context, work))
            stream->context->failure = CUDA_ERROR_LAUNCH_FAILED;
        free(work);
    }
}

static CUresult wait_for_work(CUstream stream, long count) {
    TRY(check_capture_mode());
    simulator_counts.waits++;
    run_until(stream, count);
    return stream->context->failure;
}

CUresult finish(CUstream stream) {
    return stream->capture ? invalidate_capture(stream->capture) : wait_for_work(stream, stream->queued);
}

void finish_all(CUcontext context) {
    simulator_counts.waits++;
    for (CUstream stream = &context->stream; stream; stream = stream->sibling)
        run_until(stream, stream->queued);
}

// ---- Streams

static CUstream create_stream(CUcontext context, long thread_id) {
    CUstream stream = allocate_zeros(sizeof *stream);
    *stream = (struct CUstream_st){context, context->stream.sibling, .end = &stream->first, .thread_id = thread_id};
    return context->stream.sibling = stream;
}

static CUstream get_per_thread_stream(CUcontext context) {
    CUstream stream = &context->stream;
    while (stream && stream->thread_id != get_thread_id())
        stream = stream->sibling;
    return stream ? stream : create_stream(context, get_thread_id());
}

CUresult find_stream(CUstream *stream) {
    CUcontext context;
    TRY(current_context(&context));
    if (!*stream || *stream == CU_STREAM_LEGACY) // NOLINT(performance-no-int-to-ptr)
        *stream = &context->stream;
    else if (*stream == CU_STREAM_PER_THREAD) // NOLINT(performance-no-int-to-ptr)
        *stream = get_per_thread_stream(context);
    if ((*stream)->is_destroyed)
        abort_on_misuse("a destroyed stream is used");
    return (*stream)->context == context ? CUDA_SUCCESS : CUDA_ERROR_INVALID_HANDLE;
}

CUresult cuStreamCreate(CUstream *phStream, unsigned Flags) {
    LOCKED;
    CUcontext context;
    TRY(current_context(&context));
    if (Flags != CU_STREAM_NON_BLOCKING)
        return CUDA_ERROR_NOT_SUPPORTED;
    *phStream = create_stream(context, 0);
    simulator_counts.live_streams++;
    return CUDA_SUCCESS;
}

// It stays on the context's list, with any work that has not run.
CUresult cuStreamDestroy(CUstream hStream) {
    LOCKED;
    TRY(find_stream(&hStream));
    hStream->is_destroyed = true;
    simulator_counts.live_streams--;
    return CUDA_SUCCESS;
}

CUresult cuLaunchHostFunc(CUstream hStream, CUhostFn fn, void *userData) {
    LOCKED;
    TRY(find_stream(&hStream));
    return enqueue(hStream, (Work){.host_function = fn, .host_argument = userData}, NULL);
}

CUresult cuStreamSynchronize(CUstream hStream) {
    LOCKED;
    TRY(find_stream(&hStream));
    return finish(hStream);
}

// It conflicts with a capture in any thread and any mode.
CUresult cuCtxSynchronize(void) {
    LOCKED;
    CUcontext context;
    TRY(current_context(&context));
    for (CUstream stream = &context->stream; stream; stream = stream->sibling)
        if (stream->capture)
            return invalidate_capture(stream->capture);
    finish_all(context);
    return context->failure;
}

// ---- Events

static void check_event(CUevent event) {
    if (event->is_destroyed || event->context->is_destroyed)
        abort_on_misuse("a destroyed event is used");
}

CUresult cuEventCreate(CUevent *phEvent, unsigned Flags) {
    LOCKED;
    CUcontext context;
    TRY(current_context(&context));
    if (Flags != CU_EVENT_DISABLE_TIMING)
        return CUDA_ERROR_NOT_SUPPORTED;
    *phEvent = allocate_zeros(sizeof **phEvent);
    (*phEvent)->context = context;
    simulator_counts.live_events++;
    return CUDA_SUCCESS;
}

CUresult cuEventDestroy(CUevent hEvent) {
    LOCKED;
    check_event(hEvent);
    hEvent->is_destroyed = true;
    simulator_counts.live_events--;
    return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent hEvent, CUstream hStream) {
    LOCKED;
    check_event(hEvent);
    TRY(find_stream(&hStream));
    if (hEvent->context != hStream->context)
        return CUDA_ERROR_INVALID_HANDLE;
    *hEvent = (struct CUevent_st){hEvent->context, .stream = hStream, .count = hStream->queued,
                                  .capture = hStream->capture, .frontier = hStream->frontier};
    return CUDA_SUCCESS;
}

CUresult cuEventSynchronize(CUevent hEvent) {
    LOCKED;
    check_event(hEvent);
    if (hEvent->capture)
        return CUDA_ERROR_CAPTURED_EVENT;
    return hEvent->stream ? wait_for_work(hEvent->stream, hEvent->count) : CUDA_SUCCESS;
}

CUresult cuStreamWaitEvent(CUstream hStream, CUevent hEvent, unsigned Flags) {
    LOCKED;
    check_event(hEvent);
    TRY(find_stream(&hStream));
    if (Flags == CU_EVENT_WAIT_EXTERNAL)
        return hStream->capture ? capture_node(hStream, NULL, hEvent) : CUDA_ERROR_ILLEGAL_STATE;
    if (hEvent->capture)
        return join_capture(hStream, hEvent->capture, &hEvent->frontier);
    if (hStream->capture) {
        invalidate_capture(hStream->capture);
        return CUDA_ERROR_STREAM_CAPTURE_ISOLATION;
    }
    return hEvent->stream ? enqueue(hStream, (Work){.awaited = hEvent->stream, .awaited_count = hEvent->count}, NULL)
                          : CUDA_SUCCESS;
}
