// Launches: who runs which task, and what happens when a worker is late, stuck or somebody else's.
#include "tests/runtime/entries.h"
#include "tests/runtime/testing.h"

#include <fenv.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <time.h>
#include <unistd.h>

enum { MAX_TASKS = 5000 };

typedef struct Record {
    atomic_int runs[MAX_TASKS], finished, faults;
    pthread_t threads[MAX_TASKS];
    int task_count, team;
} Record;

static Record record;

static void start_record(int task_count, int team) {
    memset(&record, 0, sizeof record);
    record.task_count = task_count;
    record.team = team;
}

static void note_task(const int64_t *arguments, int64_t task, void *scratch) {
    (void)arguments;
    volatile int64_t *mine = scratch;
    for (int i = 0; i < 12; i++)
        mine[i] = task;
    for (int i = 0; i < 12; i++)
        record.faults += mine[i] != task || (uintptr_t)scratch % 64;
    record.threads[task] = pthread_self();
    record.runs[task]++;
    record.finished++;
}

static void run_recorded(tdsl_context *context, tdsl_kernel *kernel, int task_count, int team) {
    start_record(task_count, team);
    assert_int_equal(launch(context, kernel, NULL, task_count), TDSL_OK);
    for (int task = 0; task < MAX_TASKS; task++)
        assert_int_equal(record.runs[task], task < task_count);
    assert_int_equal(record.faults, 0);
}

static tdsl_context *context_with(int threads) {
    tdsl_context *context = tdsl_context_create(NULL);
    assert_int_equal(tdsl_set_threads(context, threads), TDSL_OK);
    assert_int_equal(tdsl_threads(context), threads);
    return context;
}

TEST(every_task_runs_once) {
    static const int thread_counts[] = {1, 2, 3, 7, 40}, task_counts[] = {0, 1, 2, 3, 6, 7, 8, 39, 41, 1000, MAX_TASKS};
    for (size_t i = 0; i < COUNT(thread_counts); i++) {
        tdsl_context *context = context_with(thread_counts[i]);
        for (size_t round = 0; round < 10 * COUNT(task_counts); round++)
            run_recorded(context, note_task, task_counts[round % COUNT(task_counts)], 0);
        tdsl_context_destroy(context);
    }
}

// No task ends until the whole team has one.
static void meet(const int64_t *arguments, int64_t task, void *scratch) {
    note_task(arguments, task, scratch);
    while (record.finished < record.team)
        usleep(100);
}

TEST(workers_wake_and_start_on_their_own_shares) {
    tdsl_context *context = context_with(35);
    pthread_t earlier[35];
    for (int round = 0; round < 3; round++) {
        run_recorded(context, meet, 70, 35);
        assert_true(pthread_equal(record.threads[0], pthread_self()));
        for (int worker = 0; worker < 35; worker++) {
            assert_true(round == 0 || pthread_equal(record.threads[2 * worker], earlier[worker]));
            earlier[worker] = record.threads[2 * worker];
        }
        usleep(50000);
    }
    tdsl_context_destroy(context);
}

static void outlast_the_rest(const int64_t *arguments, int64_t task, void *scratch) {
    while (task == record.team && record.finished < record.task_count - 1)
        usleep(100);
    note_task(arguments, task, scratch);
}

TEST(the_tasks_behind_a_long_one_are_stolen) {
    tdsl_context *context = context_with(2);
    run_recorded(context, outlast_the_rest, 20, 0);
    run_recorded(context, outlast_the_rest, 20, 10);
    tdsl_context_destroy(context);
}

static atomic_bool is_held;

static void hold(int signal) {
    (void)signal;
    for (is_held = true; is_held;)
        nanosleep(&(struct timespec){.tv_nsec = 100000}, NULL);
}

TEST(a_stalled_worker_holds_nothing_up) {
    tdsl_context *context = context_with(2);
    run_recorded(context, meet, 2, 2);
    sigaction(SIGTRAP, &(struct sigaction){.sa_handler = hold}, NULL);
    pthread_kill(record.threads[1], SIGTRAP);
    while (!is_held)
        usleep(100);
    for (int round = 0; round < 100; round++)
        run_recorded(context, note_task, 50, 0);
    is_held = false;
    run_recorded(context, meet, 2, 2);
    tdsl_context_destroy(context);
}

static void *launch_by_default(void *status) {
    *(tdsl_status *)status = launch(NULL, note_task, NULL, 1000);
    return NULL;
}

static void do_nothing(const int64_t *arguments, int64_t task, void *scratch) {
    (void)arguments;
    (void)task;
    (void)scratch;
}

TEST(a_call_that_finds_the_pool_busy_runs_alone) {
    tdsl_context *call = tdsl_begin_v1(NULL);
    tdsl_launch(call, do_nothing, NULL, 2);
    start_record(1000, 0);
    pthread_t other;
    tdsl_status status;
    pthread_create(&other, NULL, launch_by_default, &status);
    pthread_join(other, NULL);
    tdsl_end(call);
    assert_int_equal(status, TDSL_OK);
    for (int task = 0; task < 1000; task++)
        assert_true(pthread_equal(record.threads[task], other));
    run_recorded(NULL, meet, 4, 4);
}

TEST(an_idle_pool_uses_no_processor) {
    run_recorded(NULL, meet, 4, 4);
    usleep(100000);
    clock_t before = clock();
    usleep(200000);
    assert_in_range(clock() - before, 0, CLOCKS_PER_SEC / 500);
}

static void in_reverse(void *calls, int count, void (*body)(void *, int), void *closure) {
    ++*(int *)calls;
    fesetround(FE_UPWARD);
    for (int worker = count - 1; worker >= 0; worker--)
        body(closure, worker);
    record.faults += fegetround() != FE_UPWARD || count > 5;
    fesetround(FE_TONEAREST);
}

TEST(the_hosts_parallel_for_runs_the_tasks) {
    tdsl_context *context = tdsl_context_create(NULL);
    int calls = 0, threads = count_process_threads();
    assert_int_equal(tdsl_set_parallel_for(context, in_reverse, &calls, 5), TDSL_OK);
    for (int task_count = 1; task_count <= 100; task_count++)
        run_recorded(context, note_task, task_count, 0);
    assert_int_equal(calls, 99);
    assert_in_range(count_process_threads(), 1, threads);
    assert_failure(context, tdsl_set_threads(context, -1), TDSL_ERROR_ARGUMENT,
                   "there must be 1 to 1024 threads, not -1");
    assert_int_equal(tdsl_set_parallel_for(context, NULL, NULL, 2), TDSL_ERROR_ARGUMENT);
    assert_int_equal(tdsl_threads(context), 5);
    assert_int_equal(tdsl_set_threads(context, 0), TDSL_OK);
    assert_int_equal(tdsl_threads(context), 4);
    tdsl_context_destroy(context);
}

static void round_and_overflow(const int64_t *arguments, int64_t task, void *scratch) {
    volatile float one = 1, tiny = 1e-30F, zero = 0;
    record.faults += one + tiny != one || one - tiny != one || one / zero < one;
    meet(arguments, task, scratch);
}

TEST(kernels_run_in_the_default_floating_point_mode) {
    tdsl_context *context = context_with(3);
    fesetround(FE_DOWNWARD);
    feenableexcept(FE_DIVBYZERO);
    run_recorded(context, round_and_overflow, 3, 3);
    volatile float one = 1, tiny = 1e-30F;
    volatile float difference = one - tiny;
    fesetenv(FE_DFL_ENV);
    assert_true(difference < one);

    int calls = 0;
    tdsl_set_parallel_for(context, in_reverse, &calls, 3);
    run_recorded(context, round_and_overflow, 3, 0);
    tdsl_context_destroy(context);
}

static void *call_often(void *unused) {
    for (int i = 0; i < 20000; i++)
        record.faults += try_accumulate(NULL, i % 64 ? i % 130 : 1000) != TDSL_OK;
    return unused;
}

TEST(many_threads_call_at_once) {
    start_record(0, 0);
    pthread_t callers[8];
    for (size_t i = 0; i < COUNT(callers); i++)
        pthread_create(&callers[i], NULL, call_often, NULL);
    for (size_t i = 0; i < COUNT(callers); i++)
        pthread_join(callers[i], NULL);
    assert_int_equal(record.faults, 0);
}

int main(void) {
    setenv("TDSL_NUM_THREADS", "4", 1);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_task_runs_once),
        cmocka_unit_test(workers_wake_and_start_on_their_own_shares),
        cmocka_unit_test(the_tasks_behind_a_long_one_are_stolen),
        cmocka_unit_test(a_stalled_worker_holds_nothing_up),
        cmocka_unit_test(a_call_that_finds_the_pool_busy_runs_alone),
        cmocka_unit_test(an_idle_pool_uses_no_processor),
        cmocka_unit_test(the_hosts_parallel_for_runs_the_tasks),
        cmocka_unit_test(kernels_run_in_the_default_floating_point_mode),
        cmocka_unit_test(many_threads_call_at_once),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
