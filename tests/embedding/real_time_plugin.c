// The plugin that real_time_test.c loads.
#include "tests/embedding/real_time_plugin.h"

#include "real_time.h"

#include <stdlib.h>
#include <string.h>

enum { MAX_BATCH_SIZE = 512, SAMPLE_COUNT = MAX_BATCH_SIZE * 64, WORKER_COUNT = 4 };

static tdsl_context *context;
static real_time_state *state;
static float samples[SAMPLE_COUNT];

static void run_sequentially(void *user, int count, void (*body)(void *closure, int worker), void *closure) {
    (void)user;
    for (int worker = 0; worker < count; worker++)
        body(closure, worker);
}

static bool supply_workspace(void) {
    size_t training_bytes, peak_bytes;
    if (real_time_train_step_workspace(context, MAX_BATCH_SIZE, &training_bytes) ||
        real_time_find_peak_workspace(context, SAMPLE_COUNT, 0, &peak_bytes))
        return false;
    size_t bytes = training_bytes > peak_bytes ? training_bytes : peak_bytes;
    return tdsl_set_workspace(context, malloc(bytes), bytes) == TDSL_OK; // NOLINT(clang-analyzer-unix.Malloc)
}

static tdsl_status choose_threads(bool uses_parallel_for) {
    return uses_parallel_for ? tdsl_set_parallel_for(context, run_sequentially, NULL, WORKER_COUNT)
                             : tdsl_set_threads(context, 1);
}

// The state has a context of its own, so that its initialization warms up nothing in `context`.
static bool prepare(int steps, bool uses_parallel_for) {
    tdsl_context *state_context = tdsl_context_create(NULL);
    if (!state_context || tdsl_set_threads(state_context, 1) || real_time_state_create(state_context, &state))
        return false;
    for (int i = 0; i < SAMPLE_COUNT; i++)
        samples[i] = (float)i / SAMPLE_COUNT;
    return (!(steps & SETUP_CONTEXT) || (context = tdsl_context_create(NULL))) &&
           (!(steps & SETUP_THREADS) || choose_threads(uses_parallel_for) == TDSL_OK) &&
           (!(steps & SETUP_WORKSPACE) || supply_workspace()) &&
           (!(steps & SETUP_SEED) || tdsl_set_random_state(context, (tdsl_random_state){1, 0}) == TDSL_OK);
}

static bool process(void) {
    float loss = 0, peak = 0;
    for (int batch_size = 1; batch_size <= MAX_BATCH_SIZE; batch_size *= 8)
        if (real_time_train_step(context, state, batch_size, samples, &loss) || !(loss > 0))
            return false;
    if (real_time_find_peak(context, SAMPLE_COUNT, samples, 0, &peak) || peak != 2 * samples[SAMPLE_COUNT - 1])
        return false;
    samples[0] = -1.5F;
    return real_time_find_peak(context, 4, samples, 0, &peak) == TDSL_ERROR_VALUE &&
           strstr(tdsl_message(context), "the first sample is -1.50") &&
           real_time_find_peak(context, -1, samples, 0, &peak) == TDSL_ERROR_SIZE;
}

const Plugin real_time_plugin = {prepare, process};
