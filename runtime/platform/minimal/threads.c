// A platform with one thread. It has no pool, so it omits the functions that only a pool calls.
#include "runtime/platform.h"

bool tdsl_set_thread_exit_handler(void (*handler)(void *value), void *value) {
    (void)handler, (void)value;
    return true;
}

void tdsl_remove_thread_exit_handlers(void) {}

void tdsl_register_fork_handlers(void (*prepare)(void), void (*parent)(void), void (*child)(void)) {
    (void)prepare, (void)parent, (void)child;
}

void tdsl_lock_mutex(PlatformMutex *mutex) {
    (void)mutex;
}

void tdsl_unlock_mutex(PlatformMutex *mutex) {
    (void)mutex;
}

void tdsl_lock_stream(FILE *file) {
    (void)file;
}

void tdsl_unlock_stream(FILE *file) {
    (void)file;
}
