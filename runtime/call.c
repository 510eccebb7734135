// The beginning and the end of a call, and its faults.
#include "runtime/context.h"
#include "runtime/float_mode.h"
#include "runtime/pool.h"

#include <inttypes.h>
#include <stdarg.h>
#include <string.h>

tdsl_context *tdsl_begin_v1(tdsl_context *context) {
    tdsl_context *call = tdsl_resolve(context);
    if (atomic_exchange_explicit(&call->is_busy, true, memory_order_acquire))
        return NULL;
    call->status = TDSL_OK;
    call->has_drawn = false;
    call->callers_float_mode = float_mode_enter();
    return call;
}

tdsl_status tdsl_end(tdsl_context *call) {
    if (call->borrowed_pool) {
        call->borrowed_pool = NULL;
        tdsl_shared_pool_return();
    }
    if (call->has_device_work)
        call->device_hooks->end_work(call);
    float_mode_leave(call->callers_float_mode);
    tdsl_status status = call->status;
    atomic_store_explicit(&call->is_busy, false, memory_order_release);
    return status;
}

tdsl_status tdsl_fail(tdsl_context *call, tdsl_status status, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(call->message, sizeof call->message, format, arguments);
    va_end(arguments);
    call->status = status;
    return status;
}

void tdsl_fault(tdsl_context *call, int64_t status, const char *where, const char *text, const int64_t *values) {
    tdsl_fail(call, (tdsl_status)status, "%s: ", where);
    for (;;) {
        size_t length = strlen(call->message), room = sizeof call->message - length;
        const char *hole = strstr(text, "{}");
        if (!hole) {
            snprintf(call->message + length, room, "%s", text);
            return;
        }
        snprintf(call->message + length, room, "%.*s%" PRId64, (int)(hole - text), text, *values++);
        text = hole + 2;
    }
}

const char *tdsl_message(tdsl_context *context) {
    return tdsl_resolve(context)->message;
}
