// The workers' threads on Linux.
#include "runtime/platform.h"
#include "runtime/platform/linux/processors.h"

#include <signal.h>
#include <unistd.h>

long tdsl_count_usable_processors(void) {
    cpu_set_t affinity;
    long count = tdsl_get_process_affinity(&affinity) ? CPU_COUNT(&affinity) : sysconf(_SC_NPROCESSORS_ONLN);
    long limit = tdsl_read_cgroup_cpu_limit("");
    return count < limit ? count : limit;
}

static void *run_thread(void *argument) {
    PlatformThread *thread = argument;
    pthread_setname_np(pthread_self(), "tdsl worker");
    thread->run(thread->argument);
    return NULL;
}

// Workers inherit the caller's affinity, which keeps a pool on its NUMA node, unless that has too few processors.
static bool choose_worker_affinity(int pool_size, cpu_set_t *affinity) {
    return sched_getaffinity(0, sizeof *affinity, affinity) == 0 && CPU_COUNT(affinity) < pool_size &&
           tdsl_get_process_affinity(affinity);
}

// The host's signals are for the host's threads, except synchronous ones and a profiler's.
bool tdsl_start_thread(PlatformThread *thread, int pool_size) {
    static const int delivered[] = {SIGSEGV, SIGBUS, SIGILL, SIGFPE, SIGTRAP, SIGPROF};
    cpu_set_t affinity;
    bool sets_affinity = choose_worker_affinity(pool_size, &affinity);
    sigset_t blocked, callers;
    sigfillset(&blocked);
    for (size_t i = 0; i < sizeof delivered / sizeof *delivered; i++)
        sigdelset(&blocked, delivered[i]);
    pthread_sigmask(SIG_SETMASK, &blocked, &callers);
    bool is_started = pthread_create(&thread->handle, NULL, run_thread, thread) == 0;
    if (is_started && sets_affinity)
        pthread_setaffinity_np(thread->handle, sizeof affinity, &affinity);
    pthread_sigmask(SIG_SETMASK, &callers, NULL);
    return is_started;
}

void tdsl_join_thread(PlatformThread *thread) {
    pthread_join(thread->handle, NULL);
}

void tdsl_yield_thread(void) {
    sched_yield();
}
