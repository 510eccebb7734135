// The pool that contexts share by default, and its size.
#include "runtime/pool.h"

#include <stdlib.h>

static const tdsl_allocator libc_allocator;

static struct {
    atomic_int count; // 0 until it is known
    atomic_bool is_borrowed;
    tdsl_pool *pool;
} shared;

static long choose_thread_count(void) {
    const char *setting = getenv("TDSL_NUM_THREADS");
    long count = setting ? strtol(setting, NULL, 10) : 0;
    return count > 0 ? count : tdsl_count_usable_processors();
}

int tdsl_shared_pool_count(void) {
    int count = atomic_load_explicit(&shared.count, memory_order_relaxed);
    if (count)
        return count;
    // Threads that race here may differ in affinity, and all must agree.
    long chosen = choose_thread_count();
    atomic_compare_exchange_strong(&shared.count, &count, chosen < TDSL_MAX_THREADS ? (int)chosen : TDSL_MAX_THREADS);
    return shared.count;
}

static bool try_to_borrow(void) {
    return !atomic_load_explicit(&shared.is_borrowed, memory_order_relaxed) &&
           !atomic_exchange_explicit(&shared.is_borrowed, true, memory_order_acquire);
}

tdsl_pool *tdsl_shared_pool_borrow(void) {
    if (tdsl_shared_pool_count() == 1 || !try_to_borrow())
        return NULL;
    if (!shared.pool)
        shared.pool = tdsl_pool_create(&libc_allocator, tdsl_shared_pool_count(), NULL, NULL);
    if (shared.pool)
        return shared.pool;
    tdsl_shared_pool_return();
    return NULL;
}

void tdsl_shared_pool_return(void) {
    atomic_store_explicit(&shared.is_borrowed, false, memory_order_release);
}

// In the child of a fork, the thread that had borrowed the pool is gone.
__attribute__((constructor)) static void on_load(void) {
    tdsl_register_fork_handlers(NULL, NULL, tdsl_shared_pool_return);
}

// The pool is never returned, so a call that comes later still, during exit(), runs alone.
__attribute__((destructor(101))) static void on_unload(void) {
    if (!try_to_borrow())
        return;
    tdsl_pool_destroy(shared.pool, &libc_allocator);
    shared.pool = NULL;
}
