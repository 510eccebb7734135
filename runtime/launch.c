// Launching a kernel on the context's threads, and choosing those.
#include "runtime/pool.h"

static tdsl_pool *find_pool(tdsl_context *call) {
    if (call->own_pool)
        return tdsl_pool_count(call->own_pool) > 1 ? call->own_pool : NULL;
    if (!call->borrowed_pool)
        call->borrowed_pool = tdsl_shared_pool_borrow();
    return call->borrowed_pool;
}

void tdsl_launch(tdsl_context *call, tdsl_kernel *kernel, const int64_t *arguments, int64_t task_count) {
    tdsl_pool *pool = task_count > 1 ? find_pool(call) : NULL;
    if (!pool) {
        for (int64_t task = 0; task < task_count; task++)
            kernel(arguments, task, call->scratch);
        return;
    }
    for (int64_t first = 0, count; first < task_count; first += count) {
        count = task_count - first < SHARE_MAX_TASKS ? task_count - first : SHARE_MAX_TASKS;
        tdsl_pool_run(pool, (Job){kernel, arguments, first, call->scratch, call->scratch_stride}, count);
    }
}

int tdsl_threads(tdsl_context *context) {
    tdsl_pool *pool = tdsl_resolve(context)->own_pool;
    return pool ? tdsl_pool_count(pool) : tdsl_shared_pool_count();
}

void tdsl_release_pool(tdsl_context *context) {
    tdsl_pool_destroy(context->own_pool, &context->allocator);
    context->own_pool = NULL;
}

static void replace_pool(tdsl_context *call, int count, tdsl_parallel_for *parallel_for, void *user) {
    if (count < 1 || count > TDSL_MAX_THREADS) {
        tdsl_fail(call, TDSL_ERROR_ARGUMENT, "there must be 1 to %d threads, not %d", TDSL_MAX_THREADS, count);
        return;
    }
    if (tdsl_ensure_cleanup(call))
        return;
    tdsl_pool *pool = tdsl_pool_create(&call->allocator, count, parallel_for, user);
    if (!pool) {
        tdsl_fail(call, TDSL_ERROR_MEMORY, "out of memory for a pool of %d threads", count);
        return;
    }
    tdsl_release_pool(call);
    call->own_pool = pool;
}

tdsl_status tdsl_set_threads(tdsl_context *context, int count) {
    tdsl_context *call = tdsl_begin_v1(context);
    if (!call)
        return TDSL_ERROR_BUSY;
    if (count == 0)
        tdsl_release_pool(call);
    else
        replace_pool(call, count, NULL, NULL);
    return tdsl_end(call);
}

tdsl_status tdsl_set_parallel_for(tdsl_context *context, tdsl_parallel_for *parallel_for, void *user, int workers) {
    tdsl_context *call = tdsl_begin_v1(context);
    if (!call)
        return TDSL_ERROR_BUSY;
    if (parallel_for)
        replace_pool(call, workers, parallel_for, user);
    else
        tdsl_fail(call, TDSL_ERROR_ARGUMENT, "the parallel-for is a null pointer");
    return tdsl_end(call);
}
