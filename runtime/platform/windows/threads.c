// Threads, locks, futexes and the clock on Windows 8 and later.
#include "runtime/platform.h"

#include <process.h>
#include <windows.h>

enum {
    WORKER_STACK_BYTES = 8 << 20, // reserved, not committed; Linux's default
    JOIN_POLL_MILLISECONDS = 1,
};

_Static_assert(sizeof(PlatformMutex) == sizeof(SRWLOCK), "a PlatformMutex holds an SRWLOCK");

// FreeLibrary() runs a DLL's destructors under the loader lock, where joining a thread deadlocks. So a DLL stays loaded
// once a thread may run its code.
static bool pin_module(void) {
    static const char ADDRESS_IN_MODULE;
    HMODULE module;
    return GetModuleHandleExA(GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS | GET_MODULE_HANDLE_EX_FLAG_PIN,
                              &ADDRESS_IN_MODULE, &module);
}

// ---- Workers

// The mask covers one processor group, which has at most 64 processors.
long tdsl_count_usable_processors(void) {
    DWORD_PTR process_mask, system_mask;
    bool has_mask = GetProcessAffinityMask(GetCurrentProcess(), &process_mask, &system_mask) && process_mask;
    return has_mask ? __builtin_popcountll(process_mask) : (long)GetActiveProcessorCount(ALL_PROCESSOR_GROUPS);
}

static unsigned __stdcall run_thread(void *argument) {
    PlatformThread *thread = argument;
    thread->run(thread->argument);
    thread->has_returned = true;
    return 0;
}

// A new thread has the process's affinity, whatever the size of its pool.
bool tdsl_start_thread(PlatformThread *thread, int pool_size) {
    (void)pool_size;
    if (!pin_module())
        return false;
    thread->handle =
        (HANDLE)_beginthreadex(NULL, WORKER_STACK_BYTES, run_thread, thread, STACK_SIZE_PARAM_IS_A_RESERVATION, NULL);
    return thread->handle != NULL;
}

// In an exit handler the caller holds a lock that `thread` needs to exit, so this also accepts that `run` has returned.
// `run` never returns in a thread that the process's exit has terminated.
void tdsl_join_thread(PlatformThread *thread) {
    while (WaitForSingleObject(thread->handle, JOIN_POLL_MILLISECONDS) == WAIT_TIMEOUT && !thread->has_returned)
        continue;
    CloseHandle(thread->handle);
}

void tdsl_yield_thread(void) {
    SwitchToThread();
}

// ---- Thread exits
//
// An FLS callback runs before thread-local variables are freed.

static DWORD exit_index = FLS_OUT_OF_INDEXES;
static void (*_Atomic exit_handler)(void *value);

static void WINAPI run_exit_handler(void *value) {
    void (*handler)(void *) = exit_handler;
    if (handler && value)
        handler(value);
}

bool tdsl_set_thread_exit_handler(void (*handler)(void *value), void *value) {
    if (exit_index == FLS_OUT_OF_INDEXES && pin_module())
        exit_index = FlsAlloc(run_exit_handler);
    exit_handler = handler;
    return exit_index != FLS_OUT_OF_INDEXES && FlsSetValue(exit_index, value);
}

// The module is pinned, so the process is exiting and the index need not be freed.
void tdsl_remove_thread_exit_handlers(void) {
    exit_handler = NULL;
}

void tdsl_register_fork_handlers(void (*prepare)(void), void (*parent)(void), void (*child)(void)) {
    (void)prepare, (void)parent, (void)child;
}

// ---- Synchronization

void tdsl_lock_mutex(PlatformMutex *mutex) {
    AcquireSRWLockExclusive((SRWLOCK *)mutex);
}

void tdsl_unlock_mutex(PlatformMutex *mutex) {
    ReleaseSRWLockExclusive((SRWLOCK *)mutex);
}

// Windows can't wake a subset, so a thread whose bit is not in `bits` gets a spurious wake-up.
void tdsl_wait_on_futex(_Atomic uint32_t *word, uint32_t expected, uint32_t bits) {
    (void)bits;
    WaitOnAddress((void *)word, &expected, sizeof expected, INFINITE);
}

void tdsl_wake_futex(_Atomic uint32_t *word, uint32_t bits) {
    (void)bits;
    WakeByAddressAll((void *)word);
}

int64_t tdsl_get_nanoseconds(void) {
    LARGE_INTEGER ticks, frequency;
    QueryPerformanceCounter(&ticks);
    QueryPerformanceFrequency(&frequency);
    return (int64_t)((double)ticks.QuadPart * 1e9 / (double)frequency.QuadPart);
}
