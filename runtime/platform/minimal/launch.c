// Launching a kernel on a platform with one thread. It replaces launch.c and the pools.
#include "runtime/pool.h"

void tdsl_launch(tdsl_context *call, tdsl_kernel *kernel, const int64_t *arguments, int64_t task_count) {
    for (int64_t task = 0; task < task_count; task++)
        kernel(arguments, task, call->scratch);
}

int tdsl_threads(tdsl_context *context) {
    (void)context;
    return 1;
}

void tdsl_release_pool(tdsl_context *context) {
    (void)context;
}

void tdsl_shared_pool_return(void) {}

static tdsl_status require_one_thread(tdsl_context *context, int count) {
    tdsl_context *call = tdsl_begin_v1(context);
    if (!call)
        return TDSL_ERROR_BUSY;
    if (count != 1)
        tdsl_fail(call, TDSL_ERROR_ARGUMENT, "this platform has 1 thread, not %d", count);
    return tdsl_end(call);
}

tdsl_status tdsl_set_threads(tdsl_context *context, int count) {
    return require_one_thread(context, count ? count : 1);
}

// As on any platform, the tasks of a single worker run on the caller.
tdsl_status tdsl_set_parallel_for(tdsl_context *context, tdsl_parallel_for *parallel_for, void *user, int workers) {
    (void)parallel_for, (void)user;
    return require_one_thread(context, workers);
}
