// After the set-up in docs/real-time.md, no call allocates, locks or makes a system call. Each scenario runs in a child
// process, which exits at the first violation. Omitting a step must cause one, which shows that it would be detected.
#include "tests/embedding/real_time_plugin.h"
#include "tests/runtime/testing.h"

#include <dlfcn.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

enum { NO_VIOLATION, ALLOCATION, LOCK, SYSTEM_CALL, WRONG_RESULT, SETUP_FAILURE };

static volatile bool is_monitoring;

static void report_violation(int violation) {
    if (is_monitoring)
        _exit(violation);
}

// ---- Interposed functions of the C library

// NOLINTBEGIN(bugprone-reserved-identifier, readability-inconsistent-declaration-parameter-name): glibc's names
void *__libc_malloc(size_t bytes);
void *__libc_calloc(size_t count, size_t element_bytes);
void *__libc_realloc(void *memory, size_t bytes);
void *__libc_memalign(size_t alignment, size_t bytes);
void __libc_free(void *memory);

void *malloc(size_t bytes) {
    report_violation(ALLOCATION);
    return __libc_malloc(bytes);
}

void *calloc(size_t count, size_t element_bytes) {
    report_violation(ALLOCATION);
    return __libc_calloc(count, element_bytes);
}

void *realloc(void *memory, size_t bytes) {
    report_violation(ALLOCATION);
    return __libc_realloc(memory, bytes);
}

void *aligned_alloc(size_t alignment, size_t bytes) {
    report_violation(ALLOCATION);
    return __libc_memalign(alignment, bytes);
}

void free(void *memory) {
    report_violation(ALLOCATION);
    __libc_free(memory);
}

int pthread_mutex_lock(pthread_mutex_t *mutex) {
    report_violation(LOCK);
    int (*lock_mutex)(pthread_mutex_t *) = dlsym(RTLD_NEXT, "pthread_mutex_lock");
    return lock_mutex(mutex);
}

void flockfile(FILE *file) {
    report_violation(LOCK);
    void (*lock_file)(FILE *) = dlsym(RTLD_NEXT, "flockfile");
    lock_file(file);
}
// NOLINTEND(bugprone-reserved-identifier, readability-inconsistent-declaration-parameter-name)

// ---- System calls

static void handle_system_call(int signal_number) {
    (void)signal_number;
    _exit(SYSTEM_CALL);
}

// From now on, every system call but exit_group() raises SIGSYS.
static bool install_seccomp_filter(void) {
    struct sock_filter instructions[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_exit_group, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_TRAP),
    };
    struct sock_fprog program = {sizeof instructions / sizeof *instructions, instructions};
    return signal(SIGSYS, handle_system_call) != SIG_ERR && prctl(PR_SET_NO_NEW_PRIVS, 1L, 0L, 0L, 0L) == 0 &&
           prctl(PR_SET_SECCOMP, (long)SECCOMP_MODE_FILTER, &program) == 0;
}

// ---- Scenarios

static int run_plugin(int steps, bool uses_parallel_for) {
    setenv("TDSL_NUM_THREADS", "2", 1);
    void *library = dlopen(PLUGIN_PATH, RTLD_LAZY);
    const Plugin *plugin = library ? dlsym(library, "real_time_plugin") : NULL;
    if (!plugin || !plugin->prepare(steps, uses_parallel_for) || !install_seccomp_filter())
        return SETUP_FAILURE;
    is_monitoring = true;
    return plugin->process() ? NO_VIOLATION : WRONG_RESULT;
}

static int wait_for_exit_status(pid_t child) {
    int status = 0;
    assert_true(child > 0 && waitpid(child, &status, 0) == child && WIFEXITED(status));
    return WEXITSTATUS(status);
}

static int find_first_violation(int steps, bool uses_parallel_for) {
    pid_t child = fork();
    if (child == 0)
        _exit(run_plugin(steps, uses_parallel_for));
    return wait_for_exit_status(child);
}

TEST(test_one_thread_has_no_violation) {
    assert_int_equal(find_first_violation(SETUP_ALL, false), NO_VIOLATION);
}

TEST(test_parallel_for_has_no_violation) {
    assert_int_equal(find_first_violation(SETUP_ALL, true), NO_VIOLATION);
}

TEST(test_omitted_steps_are_detected) {
    assert_int_equal(find_first_violation(0, false), ALLOCATION);
    assert_int_equal(find_first_violation(SETUP_ALL & ~SETUP_WORKSPACE, false), ALLOCATION);
    assert_int_equal(find_first_violation(SETUP_ALL & ~SETUP_THREADS, false), ALLOCATION);
    assert_int_equal(find_first_violation(SETUP_ALL & ~SETUP_SEED, false), LOCK);
}

TEST(test_system_call_is_detected) {
    pid_t child = fork();
    if (child == 0)
        _exit(install_seccomp_filter() && sched_yield() == 0 ? NO_VIOLATION : SETUP_FAILURE);
    assert_int_equal(wait_for_exit_status(child), SYSTEM_CALL);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_one_thread_has_no_violation),
        cmocka_unit_test(test_parallel_for_has_no_violation),
        cmocka_unit_test(test_omitted_steps_are_detected),
        cmocka_unit_test(test_system_call_is_detected),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
