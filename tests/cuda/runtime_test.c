// The runtime on the simulated GPU: streams, graphs, faults and devices. And that the simulator catches what it should.
#include "runtime/cuda_driver.h"
#include "tests/cuda/simulator/simulator.h"

#include "calls.h"

#include <cuda.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cmocka.h>

#define X(symbol, parameters)                                                                                          \
    _Static_assert(__builtin_types_compatible_p(__typeof__(&symbol), __typeof__(tdsl_cuda_driver.symbol)), #symbol);
CUDA_FUNCTIONS(X) // NOLINT(bugprone-macro-parentheses)
#undef X
#define SAME(ours, theirs) _Static_assert((int)(ours) == (int)(theirs), #theirs)
SAME(CUDA_OUT_OF_MEMORY, CUDA_ERROR_OUT_OF_MEMORY);
SAME(CUDA_CAPABILITY_MAJOR, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);
SAME(CUDA_CAPABILITY_MINOR, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
SAME(CUDA_MOST_DYNAMIC_SHARED_BYTES, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES);
SAME(CUDA_EVENT_WITHOUT_TIMING, CU_EVENT_DISABLE_TIMING);
SAME(CUDA_PINNED_FOR_ALL_CONTEXTS, CU_MEMHOSTALLOC_PORTABLE);
SAME(CUDA_POINTER_BUFFER_ID, CU_POINTER_ATTRIBUTE_BUFFER_ID);
SAME(CUDA_POINTER_DEVICE_ORDINAL, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL);
SAME(CUDA_STREAM_NON_BLOCKING, CU_STREAM_NON_BLOCKING);
SAME(CUDA_WAIT_EXTERNAL, CU_EVENT_WAIT_EXTERNAL);
SAME(CUDA_CAPTURE_ACTIVE, CU_STREAM_CAPTURE_STATUS_ACTIVE);
SAME(CUDA_CAPTURE_MODE_RELAXED, CU_STREAM_CAPTURE_MODE_RELAXED);
SAME(CUDA_ADD_DEPENDENCIES, CU_STREAM_ADD_CAPTURE_DEPENDENCIES);
SAME(CUDA_SET_DEPENDENCIES, CU_STREAM_SET_CAPTURE_DEPENDENCIES);
SAME(CUDA_NO_DESTRUCTOR_SYNC, CU_USER_OBJECT_NO_DESTRUCTOR_SYNC);
SAME(CUDA_MOVE_USER_OBJECT, CU_GRAPH_USER_OBJECT_MOVE);
SAME(CUDA_PROGRAMMATIC_STREAM_SERIALIZATION, CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION);
SAME(CUDA_MULTIPROCESSOR_COUNT, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
SAME(CUDA_MAP_UINT16, CU_TENSOR_MAP_DATA_TYPE_UINT16);
SAME(CUDA_MAP_SWIZZLE_128, CU_TENSOR_MAP_SWIZZLE_128B);
SAME(CUDA_MAP_L2_PROMOTION_128, CU_TENSOR_MAP_L2_PROMOTION_L2_128B);
SAME(sizeof(CudaTensorMap), sizeof(CUtensorMap));
SAME(sizeof(CudaLaunchAttribute), sizeof(CUlaunchAttribute));
SAME(offsetof(CudaLaunchAttribute, value), offsetof(CUlaunchAttribute, value));
SAME(sizeof(CudaLaunchConfig), sizeof(CUlaunchConfig));
SAME(offsetof(CudaLaunchConfig, shared_bytes), offsetof(CUlaunchConfig, sharedMemBytes));
SAME(offsetof(CudaLaunchConfig, stream), offsetof(CUlaunchConfig, hStream));
SAME(offsetof(CudaLaunchConfig, attribute_count), offsetof(CUlaunchConfig, numAttrs));

#define OK(result) assert_int_equal(result, 0)

// The simulated device reaches these, once something waits for it.
static _Alignas(16) float x[4], y[4];
static _Alignas(16) int64_t place[1];

// Whether a call on such a GPU fails with this message, or succeeds if it is NULL, having given the driver that machine
// code. The driver is loaded once in a process, so it takes a child, and the tests that ask come first.
static bool call_goes(const char *gpu, const char *message, long cubin_capability) {
    if (fork() == 0) {
        setenv("TDSL_SIMULATED_GPU", gpu, 1);
        tdsl_status status = calls_centered(NULL, 4, x, y);
        bool says_so = message ? status == TDSL_ERROR_DEVICE && strstr(tdsl_message(NULL), message) : status == TDSL_OK;
        bool is_whole = !cubin_capability || simulator_counts.cubin_kernels >= 5; // one for each function
        _exit(!says_so || !is_whole || simulator_counts.cubin_capability != cubin_capability);
    }
    int status = 1;
    wait(&status);
    return status == 0;
}

static void says_that_there_is_no_gpu(void **state) {
    (void)state;
    assert_true(call_goes("0", "no usable GPU", 0));
}

static void each_gpu_gets_the_code_that_suits_it(void **state) {
    (void)state;
    assert_true(call_goes("75", "not compiled for sm_75", 0));
    // The simulator inspects a cubin and then rejects it, so these succeed only by falling back to PTX.
    assert_true(call_goes("80", NULL, 80));
    assert_true(call_goes("89", NULL, 80));
    assert_true(call_goes("90", NULL, 90));
    assert_true(call_goes("100", NULL, 0));
}

// Makes two calls of two launches each, in a child as call_goes() does.
static int count_dependent_launches(const char *gpu) {
    if (fork() == 0) {
        setenv("TDSL_SIMULATED_GPU", gpu, 1);
        bool has_failed = calls_draw(NULL, x) || calls_draw(NULL, y) || tdsl_synchronize(NULL);
        _exit(has_failed ? UINT8_MAX : (int)simulator_counts.dependent_launches);
    }
    int status = 1;
    wait(&status);
    return WIFEXITED(status) ? WEXITSTATUS(status) : -1;
}

static void test_launches_are_dependent_only_if_the_image_waits(void **state) {
    (void)state;
    assert_int_equal(count_dependent_launches("90"), 2);
    assert_int_equal(count_dependent_launches("80"), 0);
    assert_int_equal(count_dependent_launches("100"), 0); // it runs the PTX for sm_80
}

static void a_fault_stops_later_calls_until_it_is_reported(void **state) {
    (void)state;
    static _Alignas(16) const int64_t bad[] = {4}, good[] = {2};
    memset(x, 0, sizeof x);
    OK(calls_add_at(NULL, x, bad));
    OK(calls_add_at(NULL, x, good));
    assert_int_equal(tdsl_synchronize(NULL), TDSL_ERROR_VALUE);
    assert_non_null(strstr(tdsl_message(NULL), "calls.tdsl:5:"));
    assert_true(x[2] == 0 && x[3] == 0);
    OK(calls_add_at(NULL, x, good));
    OK(tdsl_synchronize(NULL));
    assert_true(x[2] == 1);
    assert_int_equal(calls_centered(NULL, 2, x + 1, y), TDSL_ERROR_BUFFER);
}

static void a_warm_call_only_launches_and_a_new_stream_follows_the_old(void **state) {
    (void)state;
    tdsl_context *context = tdsl_context_create(NULL);
    CUstream stream;
    memcpy(x, (float[]){1, 2, 3, 6}, sizeof x);
    OK(calls_centered(context, 4, x, y));
    OK(calls_add_at(context, y, place));
    OK(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
    OK(tdsl_set_stream(context, stream));
    SimulatorCounts before = simulator_counts;
    OK(calls_centered(context, 4, y, x));
    assert_true(simulator_counts.launches > before.launches && simulator_counts.waits == before.waits &&
                simulator_counts.allocations == before.allocations && simulator_counts.loads == before.loads);
    OK(tdsl_synchronize(context));
    assert_true(x[0] == -1.25F && x[3] == 2.75F);
    OK(cuStreamDestroy(stream));
    tdsl_context_destroy(context);
}

static void a_replayed_graph_draws_afresh(void **state) {
    (void)state;
    tdsl_context *context = tdsl_context_create(NULL);
    CUstream stream;
    CUgraph graph;
    CUgraphExec replay;
    OK(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
    OK(tdsl_set_stream(context, stream));
    OK(tdsl_set_random_state(context, (tdsl_random_state){0, 0}));
    for (int i = 0; i < 3; i++)
        OK(calls_draw(context, y));
    OK(tdsl_set_random_state(context, (tdsl_random_state){0, 1}));

    OK(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
    OK(calls_draw(context, x));
    assert_int_equal(calls_centered(context, 1 << 20, (float *)(1L << 40), (float *)(1L << 41)),
                     TDSL_ERROR_ARGUMENT); // NOLINT(performance-no-int-to-ptr)
    OK(cuStreamEndCapture(stream, &graph));
    OK(cuGraphInstantiate(&replay, graph, 0));
    for (int i = 0; i < 2; i++)
        OK(cuGraphLaunch(replay, stream));
    OK(tdsl_synchronize(context));
    assert_memory_equal(x, y, sizeof x);
    tdsl_random_state random;
    OK(tdsl_get_random_state(context, &random));
    assert_int_equal(random.offset, 3);
    OK(cuGraphExecDestroy(replay));
    OK(cuGraphDestroy(graph));
    tdsl_context_destroy(context);
}

static void each_device_has_its_own_memory_and_all_is_given_back(void **state) {
    (void)state;
    SimulatorCounts before = simulator_counts;
    tdsl_context *context = tdsl_context_create(NULL);
    for (int device = 1; device >= 0; device--) {
        CUcontext primary;
        tdsl_tensor *host, *input, *result;
        int64_t count = 0;
        OK(cuDevicePrimaryCtxRetain(&primary, device));
        OK(cuCtxSetCurrent(primary));
        OK(tdsl_tensor_empty(context, TDSL_F32, 1, (int64_t[]){4}, TDSL_PINNED, &host));
        OK(tdsl_tensor_empty(context, TDSL_F32, 1, host->shape, TDSL_CUDA, &input));
        OK(tdsl_tensor_zeros(context, TDSL_F32, 1, host->shape, TDSL_CUDA, &result));
        memcpy(host->data, (float[]){-1, 2, -3, 4}, sizeof x);
        OK(tdsl_tensor_copy(context, input, host));
        OK(calls_positives(context, 4, input->data, result->data, &count));
        assert_int_equal(count, 2);
        OK(tdsl_tensor_copy(context, host, result));
        OK(tdsl_synchronize(context));
        assert_memory_equal(host->data, ((float[]){2, 4}), 2 * sizeof(float));
        tdsl_tensor_free(host);
        tdsl_tensor_free(input);
        tdsl_tensor_free(result);
    }
    tdsl_context_destroy(context);
    assert_int_equal(simulator_counts.loads, before.loads + 1);
    assert_int_equal(simulator_counts.live_allocations, before.live_allocations + 1); // that module's constants
    assert_int_equal(simulator_counts.live_events, before.live_events);
    assert_int_equal(simulator_counts.live_streams, before.live_streams);
}

static void test_resources_are_freed_after_their_last_graph(void **state) {
    (void)state;
    CUstream stream;
    CUgraph graph;
    CUgraphExec executable;
    OK(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
    SimulatorCounts before = simulator_counts;
    tdsl_context *context = tdsl_context_create(NULL);
    OK(tdsl_set_stream(context, stream));
    OK(calls_centered(context, 4, x, y));
    OK(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
    OK(calls_centered(context, 4, x, y));
    OK(cuStreamEndCapture(stream, &graph));
    OK(cuGraphInstantiate(&executable, graph, 0));
    OK(cuGraphDestroy(graph));
    tdsl_context_destroy(context);
    assert_true(simulator_counts.live_allocations > before.live_allocations);

    OK(cuGraphExecDestroy(executable));
    context = tdsl_context_create(NULL);
    OK(calls_centered(context, 4, x, y));
    tdsl_context_destroy(context);
    assert_int_equal(simulator_counts.live_allocations, before.live_allocations);
    assert_int_equal(simulator_counts.live_events, before.live_events);
    assert_int_equal(simulator_counts.live_streams, before.live_streams);
}

// Each of two threads writes a word of shared memory and reads the other's.
static CUresult exchange(const char *between, unsigned shared_bytes) {
    char ptx[512];
    snprintf(ptx, sizeof ptx,
             ".target sm_80 .entry k() { mov.u32 %%r0, %%tid.x; shl.b32 %%r1, %%r0, 2; st.shared.u32 [%%r1], %%r0; %s "
             "xor.b32 %%r1, %%r1, 4; ld.shared.u32 %%r0, [%%r1]; ret; }",
             between);
    CUcontext context;
    CUmodule module;
    CUfunction kernel;
    OK(cuDevicePrimaryCtxReset(1));
    OK(cuDevicePrimaryCtxRetain(&context, 1));
    OK(cuCtxSetCurrent(context));
    OK(cuModuleLoadData(&module, ptx));
    OK(cuModuleGetFunction(&kernel, module, "k"));
    CUresult result = cuLaunchKernel(kernel, 1, 1, 1, 2, 1, 1, shared_bytes, NULL, NULL, NULL);
    result = result ? result : cuCtxSynchronize();
    OK(cuModuleUnload(module));
    return result;
}

static void the_simulator_refuses_what_a_gpu_would_get_wrong(void **state) {
    (void)state;
    OK(exchange("bar.sync 0;", 8));
    assert_int_equal(exchange("", 8), CUDA_ERROR_LAUNCH_FAILED);
    assert_int_equal(exchange("bar.sync 0;", 4), CUDA_ERROR_LAUNCH_FAILED);
    assert_int_equal(exchange("setp.eq.u32 %p0, %r0, 0; @%p0 bar.sync 0;", 8), CUDA_ERROR_LAUNCH_FAILED);
    assert_int_equal(exchange("bar.sync 0;", 64 << 10), CUDA_ERROR_INVALID_VALUE);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(says_that_there_is_no_gpu),
        cmocka_unit_test(each_gpu_gets_the_code_that_suits_it),
        cmocka_unit_test(test_launches_are_dependent_only_if_the_image_waits),
        cmocka_unit_test(a_fault_stops_later_calls_until_it_is_reported),
        cmocka_unit_test(a_warm_call_only_launches_and_a_new_stream_follows_the_old),
        cmocka_unit_test(a_replayed_graph_draws_afresh),
        cmocka_unit_test(each_device_has_its_own_memory_and_all_is_given_back),
        cmocka_unit_test(test_resources_are_freed_after_their_last_graph),
        cmocka_unit_test(the_simulator_refuses_what_a_gpu_would_get_wrong),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
