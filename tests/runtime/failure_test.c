// Each request for memory or a thread fails in turn. This links a copy of the runtime that makes them through here.
#include "tests/runtime/entries.h"
#include "tests/runtime/testing.h"

#include <errno.h>
#include <pthread.h>
#include <stdatomic.h>
#include <sys/wait.h>
#include <unistd.h>

static atomic_int requests, doomed_request, live_blocks;

static bool is_refused(void) {
    return ++requests == doomed_request;
}

void *fallible_aligned_alloc(size_t alignment, size_t bytes) {
    if (is_refused())
        return NULL;
    live_blocks++;
    return aligned_alloc(alignment, bytes);
}

void fallible_free(void *memory) {
    live_blocks -= memory != NULL;
    free(memory);
}

int fallible_pthread_create(pthread_t *thread, const pthread_attr_t *attributes, void *(*run)(void *), void *argument) {
    return is_refused() ? EAGAIN : pthread_create(thread, attributes, run, argument);
}

int fallible_pthread_key_create(pthread_key_t *key, void (*destroy)(void *)) {
    return is_refused() ? EAGAIN : pthread_key_create(key, destroy);
}

int fallible_pthread_setspecific(pthread_key_t key, const void *value) {
    return is_refused() ? ENOMEM : pthread_setspecific(key, value);
}

static bool has_misbehaved;

// Only one request fails, so whatever fails must say why, and then work when it is tried again.
#define EXPECT_RECOVERY(context, attempt)                                                                              \
    do {                                                                                                               \
        int status = (int)(attempt);                                                                                   \
        if (status != TDSL_OK)                                                                                         \
            has_misbehaved |= status != TDSL_ERROR_MEMORY || !*tdsl_message(context) || (attempt) != TDSL_OK;          \
    } while (0)

static void use(tdsl_context *context) {
    EXPECT_RECOVERY(context, try_accumulate(context, 300));
    EXPECT_RECOVERY(context, try_accumulate(context, 4096));
    EXPECT_RECOVERY(context, tdsl_set_threads(context, 3));
    EXPECT_RECOVERY(context, try_accumulate(context, 4096));

    char path[64];
    snprintf(path, sizeof path, "failure-%d.npy", (int)getpid());
    tdsl_tensor *zeros, *loaded, *shared, *borrowed;
    EXPECT_RECOVERY(context, tdsl_tensor_zeros(context, TDSL_F32, 1, (int64_t[]){5}, TDSL_CPU, &zeros));
    EXPECT_RECOVERY(context, tdsl_tensor_borrow(context, TDSL_F32, 0, NULL, TDSL_CPU, zeros->data, &borrowed));
    EXPECT_RECOVERY(context, tdsl_tensor_save(context, zeros, path));
    EXPECT_RECOVERY(context, tdsl_tensor_load(context, path, &loaded));
    EXPECT_RECOVERY(context, tdsl_tensor_from_dlpack(context, tdsl_tensor_to_dlpack(loaded), &shared));
    unlink(path);
    tdsl_tensor_free(borrowed);
    tdsl_tensor_free(zeros);
    tdsl_tensor_free(shared);
}

static void *use_everything(void *unused) {
    use(NULL);
    tdsl_context *context = tdsl_context_create(NULL);
    context = context ? context : tdsl_context_create(NULL);
    use(context);
    tdsl_context_destroy(context);
    return unused;
}

enum { RECOVERED, MISBEHAVED, NEVER_REFUSED };

// In a new process, since some requests are made only once. The shared pool is the one block that remains.
static int outcome_of_refusing(int request) {
    fflush(NULL);
    if (fork() == 0) {
        doomed_request = request;
        pthread_t thread;
        pthread_create(&thread, NULL, use_everything, NULL);
        pthread_join(thread, NULL);
        exit(has_misbehaved || live_blocks != 1 ? MISBEHAVED : requests < request ? NEVER_REFUSED : RECOVERED);
    }
    int status;
    wait(&status);
    return WIFEXITED(status) ? WEXITSTATUS(status) : MISBEHAVED;
}

TEST(each_request_fails_in_turn) {
    int request = 1, outcome;
    while ((outcome = outcome_of_refusing(request)) == RECOVERED)
        request++;
    assert_int_equal(outcome, NEVER_REFUSED);
    assert_in_range(request, 25, 100);
}

TEST(a_warm_call_requests_nothing) {
    tdsl_context *context = tdsl_context_create(NULL);
    assert_int_equal(try_accumulate(context, 4096), TDSL_OK);
    int before = requests;
    for (int count = 0; count <= 4096; count += 16)
        assert_int_equal(try_accumulate(context, count), TDSL_OK);
    assert_int_equal(requests, before);
    tdsl_context_destroy(context);
}

TEST(a_workspace_that_creeps_up_is_seldom_allocated) {
    tdsl_context *context = tdsl_context_create(NULL);
    int before = requests;
    for (int count = 0; count <= 4096; count++)
        assert_int_equal(try_accumulate(context, count), TDSL_OK);
    assert_in_range(requests - before, 1, 30);
    tdsl_context_destroy(context);
}

static _Alignas(64) char arena[1 << 20];
static size_t arena_used, arena_live;

static void *take_from_arena(void *user, size_t bytes) {
    void *memory = (char *)user + arena_used;
    arena_used += (bytes + 63) / 64 * 64;
    arena_live += bytes;
    return memory;
}

static void return_to_arena(void *user, void *memory, size_t bytes) {
    has_misbehaved |= (char *)memory < (char *)user || (char *)memory >= (char *)user + arena_used;
    arena_live -= bytes;
}

TEST(the_hosts_allocator_gives_all_the_memory) {
    assert_null(tdsl_context_create(&(tdsl_allocator){.allocate = take_from_arena}));
    try_accumulate(NULL, 4096);
    int blocks = live_blocks;
    tdsl_context *context = tdsl_context_create(&(tdsl_allocator){take_from_arena, return_to_arena, arena});
    use(context);
    assert_int_equal(live_blocks, blocks);
    assert_in_range(arena_live, 8 * 4096, sizeof arena);
    tdsl_context_destroy(context);
    assert_int_equal(arena_live, 0);
    assert_false(has_misbehaved);
}

int main(void) {
    setenv("TDSL_NUM_THREADS", "4", 1);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_request_fails_in_turn),
        cmocka_unit_test(a_warm_call_requests_nothing),
        cmocka_unit_test(a_workspace_that_creeps_up_is_seldom_allocated),
        cmocka_unit_test(the_hosts_allocator_gives_all_the_memory),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
