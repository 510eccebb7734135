// `tdslc bench`.
#include "driver/call.h"
#include "driver/commands.h"

#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

// Empirical limits. Each of the two timing phases samples for PHASE_SECONDS, within these counts.
enum { MIN_SAMPLES = 3, MAX_SAMPLES = 1000 };
static const double PHASE_SECONDS = 0.5, WARM_UP_SECONDS = 0.05;
static const double BATCH_SECONDS = 1e-4;        // long enough to amortize reading the clock
static const double DEVICE_BATCH_SECONDS = 1e-2; // long enough to amortize synchronizing with a GPU

// The totals over all launches of one kernel function.
typedef struct KernelTiming {
    const char *name;
    int launch_count;
    double flops, bytes;
    double samples[MAX_SAMPLES];
} KernelTiming;
typedef LIST(KernelTiming *) KernelTimingList;

static double timespec_to_seconds(struct timespec time) {
    return (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
}

static double read_clock(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return timespec_to_seconds(time);
}

static int compare_doubles(const void *a, const void *b) {
    double x = *(const double *)a, y = *(const double *)b;
    return (x > y) - (x < y);
}

static double compute_median(double *samples, int count) {
    qsort(samples, count, sizeof *samples, compare_doubles);
    return samples[count / 2];
}

static bool needs_more_samples(int sample_count, double start) {
    return sample_count < MIN_SAMPLES || (sample_count < MAX_SAMPLES && read_clock() - start < PHASE_SECONDS);
}

static double time_calls(const InProcessCall *call, PackedEntry *entry) {
    int calls = 0, count = 0;
    for (double start = read_clock(); !calls || read_clock() - start < WARM_UP_SECONDS; calls++) {
        call_check(call, entry(NULL, call->frame));
        call_wait(call);
    }
    int batch = 1 + (int)(calls * (call->device_tensors ? DEVICE_BATCH_SECONDS : BATCH_SECONDS) / WARM_UP_SECONDS);
    double samples[MAX_SAMPLES];
    for (double start = read_clock(); needs_more_samples(count, start); count++) {
        double before = read_clock();
        for (int i = 0; i < batch; i++)
            call_check(call, entry(NULL, call->frame));
        call_wait(call);
        samples[count] = (read_clock() - before) / batch;
    }
    return compute_median(samples, count);
}

// Returns the kernel of each launch, and adds each once to `distinct`. A computed size counts as its upper bound.
static KernelTimingList find_kernels(InProcessCall *call, const LaunchPlan *plan, KernelTimingList *distinct) {
    Compiler *c = call->compilation->compiler;
    KernelTimingList launched = {0};
    Map by_function = {0};
    FOR_EACH (definition, plan->definitions)
        call_define(call, definition.symbol, call_evaluate(call, definition.size));
    FOR_EACH (op, plan->ops) {
        if (op.kind == HOST_DEFINE || op.kind == HOST_READ_SIZE)
            call_define(call, op.symbol,
                        call_evaluate(call, op.kind == HOST_DEFINE ? op.size : size_upper_bound(op.symbol)));
        if (op.kind == HOST_LOOP) { // it is timed as a whole
            APPEND(c, *distinct, CLONE(c, ((KernelTiming){.name = op.loop->body->name, .launch_count = 1})));
            APPEND(c, launched, LAST(*distinct));
        }
        if (op.kind != HOST_LAUNCH)
            continue;
        KernelTiming *kernel = MAP_GET(&by_function, op.launch->function);
        if (!kernel) {
            kernel = NEW(c, KernelTiming);
            kernel->name = op.launch->name;
            MAP_PUT(c, &by_function, op.launch->function, kernel);
            APPEND(c, *distinct, kernel);
        }
        kernel->launch_count++;
        kernel->flops += (double)call_evaluate(call, op.launch->flops);
        kernel->bytes += (double)call_evaluate(call, op.launch->bytes);
        APPEND(c, launched, kernel);
    }
    return launched;
}

// Returns the number of samples, or 0 if a guard fails.
static int time_kernels(const InProcessCall *call, PackedEntry *timed, KernelTimingList launched) {
    struct timespec *timestamps = NEW_ARRAY(call->compilation->compiler, struct timespec, 2 * (size_t)launched.count);
    call->frame[call->signature->slots.count] = (intptr_t)timestamps;
    int count = 0;
    for (double start = read_clock(); needs_more_samples(count, start); count++) {
        call_check(call, timed(NULL, call->frame));
        if (!call->frame[call->signature->slots.count])
            return 0;
        for (size_t i = 0; i < (size_t)launched.count; i++)
            launched.items[i]->samples[count] +=
                timespec_to_seconds(timestamps[2 * i + 1]) - timespec_to_seconds(timestamps[2 * i]);
    }
    return count;
}

static void print_row(int width, const char *name, const KernelTiming *kernel, double seconds) {
    double scale = seconds < 1e-6 ? 1e9 : seconds < 1e-3 ? 1e6 : 1e3, nanoseconds = MAX(seconds * 1e9, 1);
    printf("%-*s %8d %9.2f %s %9.1f %9.1f\n", width, name, kernel->launch_count, seconds * scale,
           scale == 1e9   ? "ns"
           : scale == 1e6 ? "us"
                          : "ms",
           kernel->bytes / nanoseconds, kernel->flops / nanoseconds);
}

// A simulated driver's time means nothing, so this prints its counters for one call. Returns false for a real driver.
static bool print_simulator_counts(const InProcessCall *call, PackedEntry *entry) {
    void *driver = call->device_tensors ? dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD) : NULL;
    if (!driver)
        return false;
    void (*start_counting)(void) = (void (*)(void))dlsym(driver, "simulator_start_counting");
    void (*print_counts)(FILE *) = (void (*)(FILE *))dlsym(driver, "simulator_print_counts");
    dlclose(driver); // the runtime holds another reference
    if (!start_counting || !print_counts)
        return false;
    call_wait(call);
    start_counting();
    call_check(call, entry(NULL, call->frame));
    call_wait(call);
    printf("%s, on a simulated GPU\n", call->signature->graph->name);
    print_counts(stdout);
    return true;
}

void command_bench(Compiler *c, const Options *options) {
    InProcessCall call = call_prepare(c, options, true);
    LaunchPlanList plans = call_lower(&call);
    Function *entries[] = {entry_build_packed(call.signature, plans, "tdslc.plain", false),
                           entry_build_packed(call.signature, plans, "tdslc.timed", true)};
    call_load(&call, (FunctionList){entries, COUNT_OF(entries), COUNT_OF(entries)});
    if (print_simulator_counts(&call, call_get_entry(&call, entries[0]))) {
        compilation_finish(call.compilation);
        return;
    }
    double seconds = time_calls(&call, call_get_entry(&call, entries[0]));
    const LaunchPlan *plan = plans.items[0];
    for (int i = 1; plan->condition && call_evaluate(&call, plan->condition) < 0; i++)
        plan = plans.items[i];
    KernelTimingList kernels = {0}, launched = find_kernels(&call, plan, &kernels);
    // GPU launches are asynchronous, so the host's clock can't time them individually.
    int samples = plan->module ? 0 : time_kernels(&call, call_get_entry(&call, entries[1]), launched);

    KernelTiming *total = NEW(c, KernelTiming);
    int width = (int)strlen("whole call"), threads = tdsl_threads(NULL);
    FOR_EACH (kernel, kernels)
        width = MAX(width, (int)strlen(kernel->name));
    const char *workers = plan->module ? "" : format(c, " on %d thread%s", threads, threads == 1 ? "" : "s");
    printf("%s, %s code%s\n", call.signature->graph->name, plan->target->name, workers);
    if (plan->is_guarded && !samples)
        puts("a convolution's result is not finite or has an outlier, so each call starts again with the plain plan");
    printf("%-*s %8s %12s %9s %9s\n", width, "kernel", "launches", "median time", "GB/s", "GFLOP/s");
    FOR_EACH (kernel, kernels) {
        if (samples)
            print_row(width, kernel->name, kernel, compute_median(kernel->samples, samples));
        total->launch_count += kernel->launch_count;
        total->flops += kernel->flops;
        total->bytes += kernel->bytes;
    }
    print_row(width, "whole call", total, seconds);
    compilation_finish(call.compilation);
}
