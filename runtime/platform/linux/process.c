// Thread exits, forks, locks, futexes and the clock on Linux.
#include "runtime/platform.h"

#include <limits.h>
#include <linux/futex.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

static pthread_key_t exit_key;
static bool has_exit_key;

bool tdsl_set_thread_exit_handler(void (*handler)(void *value), void *value) {
    if (!has_exit_key)
        has_exit_key = pthread_key_create(&exit_key, handler) == 0;
    return has_exit_key && pthread_setspecific(exit_key, value) == 0;
}

void tdsl_remove_thread_exit_handlers(void) {
    if (has_exit_key)
        pthread_key_delete(exit_key);
    has_exit_key = false;
}

void tdsl_register_fork_handlers(void (*prepare)(void), void (*parent)(void), void (*child)(void)) {
    pthread_atfork(prepare, parent, child);
}

void tdsl_lock_mutex(PlatformMutex *mutex) {
    pthread_mutex_lock(mutex);
}

void tdsl_unlock_mutex(PlatformMutex *mutex) {
    pthread_mutex_unlock(mutex);
}

void tdsl_wait_on_futex(_Atomic uint32_t *word, uint32_t expected, uint32_t bits) {
    syscall(SYS_futex, word, FUTEX_WAIT_BITSET_PRIVATE, expected, NULL, NULL, bits);
}

void tdsl_wake_futex(_Atomic uint32_t *word, uint32_t bits) {
    syscall(SYS_futex, word, FUTEX_WAKE_BITSET_PRIVATE, INT_MAX, NULL, NULL, bits);
}

int64_t tdsl_get_nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000 + now.tv_nsec;
}
