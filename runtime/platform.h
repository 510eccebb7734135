// What the runtime needs from an operating system. CMake chooses the directory of platform/ that implements it: linux,
// windows, or minimal, which has only the C library and no threads.
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>

// All zeros is an unlocked PlatformMutex.
#if defined(TDSL_PLATFORM_MINIMAL)
#define TDSL_THREAD_LOCAL
typedef char PlatformMutex, PlatformThreadHandle;
#elif defined(_WIN32)
#define TDSL_THREAD_LOCAL _Thread_local
typedef void *PlatformMutex, *PlatformThreadHandle;
#else
#include <pthread.h>
#define TDSL_THREAD_LOCAL _Thread_local
typedef pthread_mutex_t PlatformMutex;
typedef pthread_t PlatformThreadHandle;
#endif

// A microcontroller has no 64-bit atomic instructions, and with one thread it needs none.
#ifdef TDSL_PLATFORM_MINIMAL
typedef uint64_t SharedCounter;
#else
typedef _Atomic uint64_t SharedCounter;
#endif

// To GCC for Windows, `printf` means Microsoft's dialect, and the runtime uses MinGW's ISO C functions.
#ifdef __MINGW_PRINTF_FORMAT
#define TDSL_PRINTF_FORMAT(...) __attribute__((format(__MINGW_PRINTF_FORMAT, __VA_ARGS__)))
#else
#define TDSL_PRINTF_FORMAT(...) __attribute__((format(printf, __VA_ARGS__)))
#endif

// ---- Memory

// Aligned to TDSL_ALIGNMENT, or NULL.
void *tdsl_allocate_aligned(size_t bytes);
void tdsl_free_aligned(void *memory);

// ---- Threads

typedef struct PlatformThread {
    void (*run)(void *argument);
    void *argument;
    PlatformThreadHandle handle;
    atomic_bool has_returned; // only Windows sets it
} PlatformThread;

// At least 1.
long tdsl_count_usable_processors(void);
// Starts one worker of a pool that has `pool_size` threads. `thread` must stay in place until it has been joined.
bool tdsl_start_thread(PlatformThread *thread, int pool_size);
void tdsl_join_thread(PlatformThread *thread);
void tdsl_yield_thread(void);

// Calls `handler(value)` when the calling thread exits, unless `value` is NULL. Every call passes the same `handler`.
// The caller serializes these two functions.
bool tdsl_set_thread_exit_handler(void (*handler)(void *value), void *value);
void tdsl_remove_thread_exit_handlers(void);

// As pthread_atfork(). It does nothing on a platform without fork().
void tdsl_register_fork_handlers(void (*prepare)(void), void (*parent)(void), void (*child)(void));

// ---- Synchronization

void tdsl_lock_mutex(PlatformMutex *mutex);
void tdsl_unlock_mutex(PlatformMutex *mutex);

// Sleeps if `*word` is still `expected`, until a wake-up that has one of `bits`, or a spurious one.
void tdsl_wait_on_futex(_Atomic uint32_t *word, uint32_t expected, uint32_t bits);
void tdsl_wake_futex(_Atomic uint32_t *word, uint32_t bits);

// Reads a monotonic clock, which only limits how long a thread spins.
int64_t tdsl_get_nanoseconds(void);

static inline void spin_once(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb");
#endif
}

// ---- Entropy

// Returns false, with errno set, if the system has none.
bool tdsl_get_entropy(uint64_t *value);

// ---- Files. A path is UTF-8.

// The length of the directory in `path`, including its last separator.
size_t tdsl_get_directory_length(const char *path);
bool tdsl_file_exists(const char *path);
// In binary mode. Returns NULL, with errno set, on failure.
FILE *tdsl_open_for_reading(const char *path);
// The bytes after the current position, or -1 if `file` is not a regular file.
int64_t tdsl_count_remaining_bytes(FILE *file);
// Keeps other threads from writing to `file`.
void tdsl_lock_stream(FILE *file);
void tdsl_unlock_stream(FILE *file);

typedef struct MappedFile {
    const char *path, *bytes;
    size_t length;
    struct MappedFile *next;
} MappedFile;

// Sets `bytes` and `length` from `path`. Returns the error's description, or NULL.
const char *tdsl_map_file(MappedFile *file);
void tdsl_unmap_file(const MappedFile *file);
// Reads the pages now, if the platform can. Returns false after an I/O error, which would otherwise be a fault later.
bool tdsl_prefault_file(const MappedFile *file);

typedef struct FileWriter {
    bool (*write)(FILE *file, const void *argument); // returns false to abandon the file; may ignore stream errors
    const void *argument;
    bool is_durable; // the file and its directory are flushed to storage
} FileWriter;

// Writes a temporary file in the same directory, and renames it to `path`. A symbolic link is followed, and a pipe or a
// device is written directly. Returns false, with errno set, if anything failed.
bool tdsl_write_file(const char *path, const FileWriter *writer);
