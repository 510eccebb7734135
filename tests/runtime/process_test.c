// The runtime in a process that forks, unloads it, exits during a call, or configures it through the environment.
#include "tests/runtime/entries.h"
#include "tests/runtime/testing.h"

#include <dlfcn.h>
#include <malloc.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <sys/wait.h>
#include <unistd.h>

static void assert_passes_in_child(bool (*passes)(void *), void *state) {
    fflush(NULL);
    pid_t child = fork();
    if (child == 0) {
        alarm(60);
        exit(passes(state) ? 0 : 1);
    }
    int status;
    assert_int_equal(waitpid(child, &status, 0), child);
    assert_int_equal(status, 0);
}

// ---- The environment, which is read once: these come first, and only their children use the runtime.

static bool has_threads_of_setting(void *setting) {
    setenv("TDSL_NUM_THREADS", setting, 1);
    return tdsl_threads(NULL) == 3;
}

static bool has_threads_of_affinity(void *setting) {
    setenv("TDSL_NUM_THREADS", setting, 1);
    cpu_set_t set;
    CPU_ZERO(&set);
    CPU_SET(sched_getcpu(), &set);
    return sched_setaffinity(0, sizeof set, &set) == 0 && tdsl_threads(NULL) == 1;
}

TEST(the_default_thread_count) {
    assert_passes_in_child(has_threads_of_setting, "3");
    assert_passes_in_child(has_threads_of_affinity, "");
    assert_passes_in_child(has_threads_of_affinity, "-2");
    assert_passes_in_child(has_threads_of_affinity, "many");
}

static bool has_level_of_setting(void *setting) {
    int best = TDSL_LEVEL_BASELINE;
#if defined(__x86_64__)
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
        best = __builtin_cpu_supports("avx512vl") ? TDSL_LEVEL_AVX512 : TDSL_LEVEL_AVX2;
    if (best == TDSL_LEVEL_AVX512 && __builtin_cpu_supports("avx512vnni"))
        best = TDSL_LEVEL_AVX512_VNNI;
#endif
    int allowed = strcmp(setting, "baseline") == 0 ? 0 : strcmp(setting, "avx2") == 0 ? 1 : best;
    setenv("TDSL_CPU", setting, 1);
    return tdsl_cpu_level() == (allowed < best ? allowed : best);
}

TEST(the_environment_only_lowers_the_cpu_level) {
    assert_passes_in_child(has_level_of_setting, "baseline");
    assert_passes_in_child(has_level_of_setting, "avx2");
    assert_passes_in_child(has_level_of_setting, "avx512");
}

// ---- fork() and exit()

static atomic_bool is_stopping;
static atomic_int call_count;

static void *keep_calling(void *unused) {
    for (; !is_stopping; call_count++)
        try_accumulate(NULL, 4096);
    return unused;
}

static pthread_t start_calling(void) {
    is_stopping = false;
    call_count = 0;
    pthread_t thread;
    pthread_create(&thread, NULL, keep_calling, NULL);
    while (call_count < 10)
        usleep(100);
    return thread;
}

static bool leaves_a_caller_running(void *unused) {
    (void)unused;
    return pthread_detach(start_calling()) == 0;
}

TEST(a_process_may_exit_during_a_call) {
    for (int round = 0; round < 10; round++)
        assert_passes_in_child(leaves_a_caller_running, NULL);
}

static bool has_threads_again(void *context) {
    int before = count_process_threads();
    bool passes = try_accumulate(NULL, 4096) == TDSL_OK && try_accumulate(context, 4096) == TDSL_OK &&
                  count_process_threads() >= before + 3 + 2;
    tdsl_context_destroy(context);
    return passes;
}

static bool destroys_without_calling(void *context) {
    tdsl_context_destroy(context);
    return true;
}

TEST(calls_work_after_a_fork) {
#if defined(__has_feature)
#if __has_feature(thread_sanitizer) || __has_feature(address_sanitizer)
    skip(); // the sanitizers' own state doesn't survive the fork of a process with threads
#endif
#endif
    tdsl_context *context = tdsl_context_create(NULL);
    tdsl_set_threads(context, 3);
    pthread_t caller = start_calling();
    for (int round = 0; round < 20; round++) {
        assert_int_equal(try_accumulate(NULL, 4096), TDSL_OK);
        assert_int_equal(try_accumulate(context, 4096), TDSL_OK);
        assert_passes_in_child(round % 4 ? has_threads_again : destroys_without_calling, context);
    }
    is_stopping = true;
    pthread_join(caller, NULL);
    tdsl_context_destroy(context);
}

// ---- dlclose()

typedef struct Module {
    int (*try_accumulate)(tdsl_context *, int64_t);
    pthread_barrier_t barrier;
    int status;
} Module;

static void *call_and_outlive(void *argument) {
    Module *module = argument;
    module->status = module->try_accumulate(NULL, 4096);
    pthread_barrier_wait(&module->barrier);
    pthread_barrier_wait(&module->barrier);
    return NULL;
}

static void load_call_and_unload(void) {
    void *library = dlopen(MODULE_PATH, RTLD_NOW);
    assert_non_null(library);
    Module module = {.try_accumulate = dlsym(library, "try_accumulate")};
    pthread_barrier_init(&module.barrier, NULL, 2);
    pthread_t thread;
    pthread_create(&thread, NULL, call_and_outlive, &module);
    assert_int_equal(module.try_accumulate(NULL, 4096), TDSL_OK);
    pthread_barrier_wait(&module.barrier);
    dlclose(library);
    assert_null(dlopen(MODULE_PATH, RTLD_NOW | RTLD_NOLOAD));
    pthread_barrier_wait(&module.barrier);
    pthread_join(thread, NULL);
    assert_int_equal(module.status, TDSL_OK);
}

TEST(unloading_leaves_no_thread_and_no_memory) {
    mallopt(M_ARENA_MAX, 1);
    load_call_and_unload();
    int threads = count_process_threads();
    size_t heap = mallinfo2().uordblks;
    for (int round = 0; round < 50; round++)
        load_call_and_unload();
    // A thread that has been joined may stay listed for a moment.
    for (int wait = 0; wait < 1000 && count_process_threads() > threads; wait++)
        usleep(1000);
    assert_in_range(count_process_threads(), 1, threads);
    assert_in_range(mallinfo2().uordblks, 0, heap + 30000);
}

int main(void) {
    setenv("TDSL_NUM_THREADS", "4", 1);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_default_thread_count),
        cmocka_unit_test(the_environment_only_lowers_the_cpu_level),
        cmocka_unit_test(a_process_may_exit_during_a_call),
        cmocka_unit_test(calls_work_after_a_fork),
        cmocka_unit_test(unloading_leaves_no_thread_and_no_memory),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
