// The runtime's use of the CUDA driver: streams, graphs, threads, contexts and devices. It runs on the simulator and on
// a GPU alike. An argument selects the tests whose names contain it.
#include <dlpack/dlpack.h>

#include "runtime/cuda_abi.h"
#include "tests/cuda/driver_fixture.h"

#include "calls.h"
#include "seeded.h"

#include <dlfcn.h>
#include <elf.h>
#include <string.h>

#if CUDA_VERSION >= 13000
CUresult cuCtxCreate_v2(CUcontext *context, unsigned flags, CUdevice device); // in the driver, but not in cuda.h
#endif

static void call_add_mean(tdsl_context *context, const float *input, float *result) {
    CHECK_OK(calls_add_mean(context, ELEMENT_COUNT, input, result));
}

// Makes the first call, which loads and allocates, and leaves `buffers` as they were.
static void warm_up(tdsl_context *context, Buffers buffers) {
    size_t workspace_bytes = 0;
    CHECK_OK(calls_add_mean_workspace(context, ELEMENT_COUNT, &workspace_bytes));
    CHECK(workspace_bytes > 0);
    call_add_mean(context, buffers.input, buffers.first);
    CHECK_OK(tdsl_synchronize(context));
    CHECK(has_result_of_calls(buffers.first, 1));
    memset(buffers.first, 0, sizeof(float[ELEMENT_COUNT]));
}

static CUgraphExec capture_add_mean(tdsl_context *context, CUstream stream, const float *input, float *result) {
    CHECK_OK(tdsl_set_stream(context, stream));
    begin_capture(stream);
    call_add_mean(context, input, result);
    return end_capture(stream);
}

// ---- Streams

static void test_previous_stream_is_unused_after_captured_call(void) {
    Buffers buffers = create_buffers();
    CUstream previous = create_stream(), stream = create_stream();
    tdsl_context *context = create_context(previous);
    call_add_mean(context, buffers.input, buffers.first);
    CUgraphExec graph = capture_add_mean(context, stream, buffers.first, buffers.second);
    CHECK_OK(cuStreamDestroy(previous));
    CHECK_OK(cuGraphLaunch(graph, stream));
    CHECK_OK(tdsl_synchronize(context));
    CHECK(has_result_of_calls(buffers.second, 2));
}

static void test_new_stream_follows_destroyed_stream(void) {
    Buffers buffers = create_buffers();
    CUstream stream = create_stream();
    tdsl_context *context = create_context(stream);
    warm_up(context, buffers);
    delay_stream(stream);
    call_add_mean(context, buffers.input, buffers.first);
    CHECK_OK(cuStreamDestroy(stream));
    stream = create_stream();
    CHECK_OK(tdsl_set_stream(context, stream));
    call_add_mean(context, buffers.first, buffers.second);
    CHECK_OK(cuStreamSynchronize(stream));
    CHECK(has_result_of_calls(buffers.second, 2));
}

typedef struct Shared {
    tdsl_context *context;
    Buffers buffers;
    CUgraphExec graph;
    tdsl_tensor *tensor;
} Shared;

// NOLINTBEGIN(performance-no-int-to-ptr)
static void make_second_call(void *argument) {
    const Shared *shared = argument;
    call_add_mean(shared->context, shared->buffers.first, shared->buffers.second);
    CHECK_OK(cuStreamSynchronize(CU_STREAM_PER_THREAD));
    CHECK(has_result_of_calls(shared->buffers.second, 2));
}

static void synchronize_first_call(void *argument) {
    const Shared *shared = argument;
    CHECK_OK(tdsl_synchronize(shared->context));
    CHECK(has_result_of_calls(shared->buffers.first, 1));
}

static void test_per_thread_streams_are_distinct(void) {
    Shared shared = {create_context(CU_STREAM_PER_THREAD), .buffers = create_buffers()};
    for (int round = 0; round < 2; round++) {
        warm_up(shared.context, shared.buffers);
        delay_stream(CU_STREAM_PER_THREAD);
        call_add_mean(shared.context, shared.buffers.input, shared.buffers.first);
        run_in_thread(round ? synchronize_first_call : make_second_call, &shared);
    }
}
// NOLINTEND(performance-no-int-to-ptr)

// ---- The order of graphs

static void check_ordering(bool is_first_captured, bool is_second_captured) {
    Buffers buffers = create_buffers();
    CUstream first_stream = create_stream(), second_stream = create_stream();
    tdsl_context *context = create_context(second_stream);
    warm_up(context, buffers);
    CUgraphExec first_graph = capture_add_mean(context, first_stream, buffers.input, buffers.first);
    CUgraphExec second_graph = capture_add_mean(context, second_stream, buffers.first, buffers.second);
    delay_stream(first_stream);
    if (is_first_captured) {
        CHECK_OK(cuGraphLaunch(first_graph, first_stream));
    } else {
        CHECK_OK(tdsl_set_stream(context, first_stream));
        call_add_mean(context, buffers.input, buffers.first);
    }
    if (is_second_captured)
        CHECK_OK(cuGraphLaunch(second_graph, second_stream));
    else
        call_add_mean(context, buffers.first, buffers.second);
    CHECK_OK(cuStreamSynchronize(second_stream));
    CHECK(has_result_of_calls(buffers.second, 2));
}

static void test_replay_follows_replay(void) {
    check_ordering(true, true);
}

static void test_call_follows_replay(void) {
    check_ordering(true, false);
}

static void test_replay_follows_call(void) {
    check_ordering(false, true);
}

static void add_dependency(CUstream waiting, CUstream awaited) {
    CUevent event;
    CHECK_OK(cuEventCreate(&event, CU_EVENT_DISABLE_TIMING));
    CHECK_OK(cuEventRecord(event, awaited));
    CHECK_OK(cuStreamWaitEvent(waiting, event, 0));
}

static void test_calls_in_branches_of_one_graph_are_ordered(void) {
    Buffers buffers = create_buffers();
    CUstream origin = create_stream(), branch = create_stream();
    tdsl_context *context = create_context(origin);
    warm_up(context, buffers);
    for (int forks_after_call = 0; forks_after_call < 2; forks_after_call++) {
        memset(buffers.first, 0, 2 * sizeof(float[ELEMENT_COUNT]));
        begin_capture(origin);
        if (!forks_after_call)
            add_dependency(branch, origin);
        delay_stream(origin);
        CHECK_OK(tdsl_set_stream(context, origin));
        call_add_mean(context, buffers.input, buffers.first);
        if (forks_after_call)
            add_dependency(branch, origin);
        CHECK_OK(tdsl_set_stream(context, branch));
        call_add_mean(context, buffers.first, buffers.second);
        add_dependency(origin, branch);
        CHECK_OK(cuGraphLaunch(end_capture(origin), origin));
        CHECK_OK(tdsl_synchronize(context));
        CHECK(has_result_of_calls(buffers.second, 2));
    }
}

static void test_synchronize_reports_fault_of_replay(void) {
    Buffers buffers = create_buffers();
    int64_t *index = (int64_t *)buffers.second;
    CUstream stream = create_stream(), replay_stream = create_stream();
    tdsl_context *context = create_context(stream);
    CHECK_OK(calls_add_at(context, buffers.first, index));
    CHECK_OK(tdsl_synchronize(context));
    begin_capture(stream);
    CHECK_OK(calls_add_at(context, buffers.first, index));
    CUgraphExec graph = end_capture(stream);
    *index = 4;
    delay_stream(replay_stream);
    CHECK_OK(cuGraphLaunch(graph, replay_stream));
    CHECK_EQUAL(tdsl_synchronize(context), TDSL_ERROR_VALUE);
    CHECK_OK(tdsl_synchronize(context));
}

// ---- The lifetime of what a graph uses

static void check_replay(CUgraphExec graph, Buffers buffers) {
    CUstream stream = create_stream();
    CHECK_OK(cuGraphLaunch(graph, stream));
    CHECK_OK(cuStreamSynchronize(stream));
    CHECK(has_result_of_calls(buffers.first, 1));
    CHECK_OK(cuGraphExecDestroy(graph));
}

static void capture_in_shared_context(void *argument) {
    Shared *shared = argument;
    warm_up(shared->context, shared->buffers);
    shared->graph = capture_add_mean(shared->context, create_stream(), shared->buffers.input, shared->buffers.first);
}

static void test_graph_outlives_thread(void) {
    Shared shared = {.buffers = create_buffers()};
    run_in_thread(capture_in_shared_context, &shared);
    check_replay(shared.graph, shared.buffers);
}

static void test_graph_outlives_context(void) {
    Shared shared = {tdsl_context_create(NULL), .buffers = create_buffers()};
    capture_in_shared_context(&shared);
    tdsl_context_destroy(shared.context);
    check_replay(shared.graph, shared.buffers);
}

static void test_graph_outlives_library(void) {
    Buffers buffers = create_buffers();
    CUstream stream = create_stream();
    void *library = dlopen("$ORIGIN/calls.so", RTLD_NOW);
    CHECK(library);
    __typeof__(calls_add_mean) *add_mean = dlsym(library, "calls_add_mean");
    __typeof__(tdsl_set_stream) *set_stream = dlsym(library, "tdsl_set_stream");
    CHECK_OK(set_stream(NULL, stream));
    CHECK_OK(add_mean(NULL, ELEMENT_COUNT, buffers.input, buffers.second));
    begin_capture(stream);
    CHECK_OK(add_mean(NULL, ELEMENT_COUNT, buffers.input, buffers.first));
    CUgraphExec graph = end_capture(stream);
    CHECK_OK(dlclose(library));
    CHECK(!dlopen("$ORIGIN/calls.so", RTLD_NOW | RTLD_NOLOAD));
    check_replay(graph, buffers);
}

// ---- Random numbers

static void replay_draw(CUgraphExec graph, CUstream stream, const float *result, float copy[4]) {
    CHECK_OK(cuGraphLaunch(graph, stream));
    CHECK_OK(cuStreamSynchronize(stream));
    memcpy(copy, result, sizeof(float[4]));
}

static bool are_draws_equal(const float *a, const float *b) {
    return a[0] == b[0] && a[1] == b[1] && a[2] == b[2] && a[3] == b[3];
}

// Makes the first draw of a new context in a graph, and checks that the state from before it replays that draw.
static void replay_first_draw(__typeof__(calls_draw) *draw, float first[4]) {
    Buffers buffers = create_buffers();
    CUstream stream = create_stream();
    CHECK_OK(draw(NULL, buffers.first)); // loads the module
    CHECK_OK(tdsl_synchronize(NULL));
    tdsl_context *context = create_context(stream);
    warm_up(context, buffers);
    tdsl_random_state initial, advanced;
    CHECK_OK(tdsl_get_random_state(context, &initial));
    begin_capture(stream);
    CHECK_OK(draw(context, buffers.first));
    CUgraphExec graph = end_capture(stream);

    float second[4], repeated[4];
    replay_draw(graph, stream, buffers.first, first);
    CHECK_OK(tdsl_get_random_state(context, &advanced));
    replay_draw(graph, stream, buffers.first, second);
    CHECK(!are_draws_equal(first, second));
    CHECK_OK(tdsl_set_random_state(context, initial));
    replay_draw(graph, stream, buffers.first, repeated);
    CHECK(are_draws_equal(repeated, first));
    CHECK_OK(tdsl_set_random_state(context, advanced));
    CHECK_OK(draw(context, buffers.second));
    CHECK_OK(tdsl_synchronize(context));
    CHECK(are_draws_equal(buffers.second, second));
}

static void test_unseeded_contexts_replay_different_numbers(void) {
    float first[4], other[4];
    replay_first_draw(calls_draw, first);
    replay_first_draw(calls_draw, other);
    CHECK(!are_draws_equal(first, other));
}

static void test_top_level_seed_reaches_calls_and_replays(void) {
    Buffers buffers = create_buffers();
    float replayed[4];
    replay_first_draw(seeded_draw, replayed);
    tdsl_context *context = create_context(NULL);
    CHECK_OK(seeded_draw(context, buffers.first));
    CHECK_OK(tdsl_set_random_state(context, (tdsl_random_state){42, 0}));
    CHECK_OK(calls_draw(context, buffers.second));
    CHECK_OK(tdsl_synchronize(context));
    CHECK(are_draws_equal(buffers.first, buffers.second) && are_draws_equal(replayed, buffers.second));
}

// ---- Cleanup

static tdsl_tensor *create_tensor(tdsl_device device) {
    tdsl_tensor *tensor;
    CHECK_OK(tdsl_tensor_empty(NULL, TDSL_F32, 1, (int64_t[]){ELEMENT_COUNT}, device, &tensor));
    return tensor;
}

static void test_cleanup_waits_for_queued_calls(void) {
    Buffers buffers = create_buffers();
    CUstream stream = create_stream();
    tdsl_context *context = create_context(stream);
    tdsl_tensor *tensor = create_tensor(TDSL_CUDA);
    warm_up(context, buffers);
    delay_stream(stream);
    call_add_mean(context, buffers.input, tensor->data);
    call_add_mean(context, tensor->data, buffers.second);
    tdsl_tensor_free(tensor);
    CHECK(has_result_of_calls(buffers.second, 2));

    delay_stream(stream);
    call_add_mean(context, buffers.input, buffers.first);
    CHECK_OK(cuStreamDestroy(stream));
    tdsl_context_destroy(context);
    CHECK(has_result_of_calls(buffers.first, 1));
}

static void release_shared_objects(void *argument) {
    const Shared *shared = argument;
    CHECK_OK(tdsl_synchronize(shared->context));
    tdsl_context_destroy(shared->context);
    tdsl_tensor_free(shared->tensor);
}

// It loads the module, allocates and waits, and its default context is released when the thread exits.
static void make_first_calls(void *argument) {
    const Shared *shared = argument;
    int64_t count = 0;
    CHECK_OK(tdsl_set_stream(NULL, create_stream()));
    warm_up(NULL, shared->buffers);
    CHECK_OK(calls_positives(NULL, 4, shared->buffers.input, shared->buffers.second, &count));
    CHECK_EQUAL(count, 3);
    tdsl_tensor_free(create_tensor(TDSL_PINNED));
}

static void check_capture_survives(void (*run)(void *argument), Shared *shared) {
    CUstream stream = create_stream();
    begin_capture(stream);
    delay_stream(stream);
    run_in_thread(run, shared);
    CHECK_OK(cuGraphLaunch(end_capture(stream), stream));
}

static void test_cleanup_keeps_capture_of_other_thread_valid(void) {
    Shared shared = {tdsl_context_create(NULL), create_buffers(), .tensor = create_tensor(TDSL_CUDA)};
    capture_in_shared_context(&shared);
    CHECK_OK(cuGraphExecDestroy(shared.graph));
    check_capture_survives(release_shared_objects, &shared);
}

static void test_first_call_keeps_capture_of_other_thread_valid(void) {
    check_capture_survives(make_first_calls, &(Shared){.buffers = create_buffers()});
}

static void check_cleanup_after_cuda_context(bool is_primary) {
    CUcontext cuda_context = NULL;
    if (!is_primary)
        CHECK_OK(cuCtxCreate_v2(&cuda_context, 0, 0));
    tdsl_context *context = create_context(NULL);
    tdsl_tensor *tensor = create_tensor(TDSL_CUDA), *pinned = create_tensor(TDSL_PINNED);
    warm_up(context, create_buffers());
    CHECK_OK(calls_draw(context, tensor->data));
    CHECK_OK(is_primary ? cuDevicePrimaryCtxReset(0) : cuCtxDestroy(cuda_context));

    // These may get the addresses of the allocations that no longer exist.
    use_primary_context(0);
    tdsl_tensor *new_tensor = create_tensor(TDSL_CUDA), *new_pinned = create_tensor(TDSL_PINNED);
    Buffers buffers = create_buffers();
    CHECK_OK(tdsl_set_random_state(context, (tdsl_random_state){1, 0}));
    warm_up(context, buffers);
    tdsl_tensor_free(tensor);
    tdsl_tensor_free(pinned);
    call_add_mean(context, buffers.input, new_tensor->data);
    call_add_mean(context, new_tensor->data, new_pinned->data);
    tdsl_context_destroy(context);
    CHECK(has_result_of_calls(new_pinned->data, 2));
}

static void test_destroyed_cuda_context_is_unused(void) {
    check_cleanup_after_cuda_context(false);
}

static void test_reset_primary_context_is_unused(void) {
    check_cleanup_after_cuda_context(true);
}

static void test_tensors_are_freed_with_no_current_context(void) {
    for (tdsl_device device = TDSL_CUDA; device <= TDSL_PINNED; device++) {
        tdsl_tensor *tensor = create_tensor(device);
        CUdeviceptr address = (uintptr_t)tensor->data;
        unsigned long long buffer_id = 0;
        CHECK_OK(cuCtxSetCurrent(NULL));
        tdsl_tensor_free(tensor);
        use_primary_context(0);
        CHECK_EQUAL(cuPointerGetAttribute(&buffer_id, CU_POINTER_ATTRIBUTE_BUFFER_ID, address),
                    CUDA_ERROR_INVALID_VALUE);
    }
}

// ---- Devices and modules

static void test_dlpack_device_index(void) {
    int device_count = 0;
    CHECK_OK(cuDeviceGetCount(&device_count));
    int device = device_count - 1;
    use_primary_context(device);
    tdsl_tensor *owner = create_tensor(TDSL_CUDA), *result = create_tensor(TDSL_CUDA), *borrowed;
    use_primary_context(0);
    CHECK_OK(tdsl_tensor_borrow(NULL, TDSL_F32, 1, owner->shape, TDSL_CUDA, owner->data, &borrowed));
    DLTensor input = tdsl_tensor_to_dlpack(borrowed)->dl_tensor, output = tdsl_tensor_to_dlpack(result)->dl_tensor;
    CHECK_EQUAL(input.device.device_id, device);
    CHECK_EQUAL(output.device.device_id, device);

    use_primary_context(device);
    CHECK_OK(calls_add_mean_checked(NULL, &input, &output));
    input.device.device_id = device + 1;
    CHECK_EQUAL(calls_add_mean_checked(NULL, &input, &output), TDSL_ERROR_ARGUMENT);
    CHECK(strstr(tdsl_message(NULL), "'x' must be on the current CUDA device"));
}

// A module as runtime/cuda_abi.h describes it, whose cubin is an ELF header with no contents.
typedef struct FallbackModule {
    tdsl_cuda_module header;
    tdsl_cuda_image images[2];
    tdsl_cuda_kernel kernel;
    _Alignas(64) Elf64_Ehdr cubin;
    char name[8], ptx[256];
} FallbackModule;

static tdsl_status launch_store_kernel(const FallbackModule *module, uint32_t *result) {
    tdsl_context *call = tdsl_begin_v1(NULL);
    if (tdsl_cuda_prepare_call(call, &module->header, NULL, 0))
        tdsl_cuda_launch(call, 0, (int64_t[]){0, (intptr_t)result}, 1);
    return tdsl_end(call);
}

static void test_rejected_cubin_falls_back_to_ptx(void) {
    int major = 0;
    CHECK_OK(cuDeviceGetAttribute(&major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, 0));
    FallbackModule module = {
        .header = {.hash = 1, .image_count = 2, .kernel_count = 1},
        .images = {{offsetof(FallbackModule, cubin), 10 * major, .is_ptx = false},
                   {offsetof(FallbackModule, ptx), 80, .is_ptx = true}},
        .kernel = {offsetof(FallbackModule, name), .parameter_count = 1, .threads = 1},
        .cubin = {ELFMAG, .e_type = ET_EXEC, .e_machine = EM_NONE, .e_ehsize = sizeof(Elf64_Ehdr)},
        .name = "store",
        .ptx = ".version 7.0\n.target sm_80\n.address_size 64\n.visible .entry store(.param .u64 p) {\n"
               ".reg .b32 %r<1>;\n.reg .b64 %rd<1>;\n"
               "ld.param.u64 %rd0, [p];\nmov.u32 %r0, 7;\nst.global.u32 [%rd0], %r0;\nret;\n}\n"};
    uint32_t *result = (uint32_t *)create_buffers().first;
    CHECK_OK(launch_store_kernel(&module, result));
    CHECK_OK(tdsl_synchronize(NULL));
    CHECK_EQUAL(*result, 7);

    module.header.hash = 2;
    module.images[1].capability = 990;
    CHECK_EQUAL(launch_store_kernel(&module, result), TDSL_ERROR_DEVICE);
    CHECK(strstr(tdsl_message(NULL), "cuModuleLoadData"));
}

#define TEST_CASE(function) {#function, function}

int main(int argc, char **argv) {
    static const TestCase tests[] = {
        TEST_CASE(test_previous_stream_is_unused_after_captured_call),
        TEST_CASE(test_new_stream_follows_destroyed_stream),
        TEST_CASE(test_per_thread_streams_are_distinct),
        TEST_CASE(test_replay_follows_replay),
        TEST_CASE(test_call_follows_replay),
        TEST_CASE(test_replay_follows_call),
        TEST_CASE(test_calls_in_branches_of_one_graph_are_ordered),
        TEST_CASE(test_synchronize_reports_fault_of_replay),
        TEST_CASE(test_graph_outlives_thread),
        TEST_CASE(test_graph_outlives_context),
        TEST_CASE(test_graph_outlives_library),
        TEST_CASE(test_unseeded_contexts_replay_different_numbers),
        TEST_CASE(test_top_level_seed_reaches_calls_and_replays),
        TEST_CASE(test_cleanup_waits_for_queued_calls),
        TEST_CASE(test_cleanup_keeps_capture_of_other_thread_valid),
        TEST_CASE(test_first_call_keeps_capture_of_other_thread_valid),
        TEST_CASE(test_destroyed_cuda_context_is_unused),
        TEST_CASE(test_reset_primary_context_is_unused),
        TEST_CASE(test_tensors_are_freed_with_no_current_context),
        TEST_CASE(test_dlpack_device_index),
        TEST_CASE(test_rejected_cubin_falls_back_to_ptx),
    };
    return run_tests(tests, sizeof tests / sizeof *tests, argc > 1 ? argv[1] : "") != 0;
}
