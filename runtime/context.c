// The lives of contexts: those that the host makes, and each thread's default one.
#include "runtime/context.h"

unsigned tdsl_fork_count;

tdsl_context *tdsl_context_create(const tdsl_allocator *allocator) {
    tdsl_allocator chosen = allocator ? *allocator : (tdsl_allocator){0};
    if (!chosen.allocate != !chosen.release)
        return NULL;
    tdsl_context *context = tdsl_allocate(&chosen, sizeof *context);
    if (context)
        *context = (tdsl_context){.allocator = chosen, .rng.fork_count = tdsl_fork_count, .is_hosts = true};
    return context;
}

static void release_holdings(tdsl_context *context) {
    tdsl_release_pool(context);
    tdsl_release_workspace(context);
    if (context->device_hooks)
        context->device_hooks->release(context);
}

void tdsl_context_destroy(tdsl_context *context) {
    if (!context)
        return;
    release_holdings(context);
    tdsl_allocator allocator = context->allocator;
    tdsl_release(&allocator, context, sizeof *context);
}

tdsl_status tdsl_set_stream(tdsl_context *context, struct CUstream_st *stream) {
    tdsl_context *call = tdsl_begin_v1(context);
    if (!call)
        return TDSL_ERROR_BUSY;
    call->stream = stream;
    call->stream_version++;
    return tdsl_end(call);
}

tdsl_status tdsl_synchronize(tdsl_context *context) {
    tdsl_context *call = tdsl_begin_v1(context);
    if (!call)
        return TDSL_ERROR_BUSY;
    if (call->device_hooks)
        call->device_hooks->synchronize(call);
    return tdsl_end(call);
}

// ---- Default contexts

static TDSL_THREAD_LOCAL tdsl_context default_context;

__attribute__((noinline)) tdsl_context *tdsl_get_default_context(void) {
    return &default_context;
}

// Those that hold something.
static struct {
    PlatformMutex lock;
    tdsl_context *first;
} holders;

static void lock_holders(void) {
    tdsl_lock_mutex(&holders.lock);
}

static void unlock_holders(void) {
    tdsl_unlock_mutex(&holders.lock);
}

static void add_holder(tdsl_context *context) {
    context->next = holders.first;
    context->link = &holders.first;
    if (holders.first)
        holders.first->link = &context->next;
    holders.first = context;
}

static void remove_holder(tdsl_context *context) {
    *context->link = context->next;
    if (context->next)
        context->next->link = context->link;
    context->link = NULL;
}

static void on_thread_end(void *value) {
    tdsl_context *context = value;
    lock_holders();
    remove_holder(context);
    unlock_holders();
    release_holdings(context);
}

tdsl_status tdsl_ensure_cleanup(tdsl_context *call) {
    if (call->is_hosts)
        return TDSL_OK;
    lock_holders();
    if (!call->link && tdsl_set_thread_exit_handler(on_thread_end, call))
        add_holder(call);
    bool is_listed = call->link != NULL;
    unlock_holders();
    return is_listed ? TDSL_OK : tdsl_fail(call, TDSL_ERROR_MEMORY, "there is no room for thread-specific data");
}

tdsl_status tdsl_release_default_context(void) {
    tdsl_context *call = tdsl_begin_v1(NULL);
    if (!call)
        return TDSL_ERROR_BUSY;
    lock_holders();
    bool is_listed = call->link && tdsl_set_thread_exit_handler(on_thread_end, NULL);
    unlock_holders();
    if (is_listed)
        on_thread_end(call);
    return tdsl_end(call);
}

// The other threads are gone, and the C library will reuse the memory of their contexts.
static void on_fork_in_child(void) {
    tdsl_fork_count++;
    holders.first = NULL;
    if (default_context.link)
        add_holder(&default_context);
    unlock_holders();
}

__attribute__((constructor)) static void on_load(void) {
    tdsl_register_fork_handlers(lock_holders, unlock_holders, on_fork_in_child);
}

// This runs at exit() as well as at dlclose(), so another thread may be in the middle of a call.
__attribute__((destructor(101))) static void on_unload(void) {
    lock_holders();
    for (tdsl_context *context = holders.first; context; context = context->next) {
        if (tdsl_begin_v1(context)) {
            release_holdings(context);
            tdsl_end(context);
        }
    }
    tdsl_remove_thread_exit_handlers();
    unlock_holders();
}
