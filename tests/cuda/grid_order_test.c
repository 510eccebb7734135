// Tests the simulator's rules for dependent launches and grid barriers, on kernels written in PTX.
#include "tests/cuda/simulator/simulator.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>
#include <cuda.h>
#include <string.h>

#define OK(result) assert_int_equal(result, 0)
#define KERNEL(body) ".target sm_90\n.entry kernel(.param .u64 data) {\nld.param.u64 %data, [data];\n" body "}"
#define WAIT "griddepcontrol.wait;\n"
#define LOAD(modifier) "ld.global" modifier ".u32 %value, [%data];\n"
#define STORE "st.global.u32 [%data+4], %value;\n"
// Word 0 counts arrivals. After the barrier each block adds it to word 1.
#define GRID_BARRIER(arrival_count)                                                                                    \
    "red.release.gpu.global.add.u32 [%data], 1;\n"                                                                     \
    "spin: ld.acquire.gpu.global.u32 %value, [%data];\n"                                                               \
    "setp.lt.u32 %is_early, %value, " arrival_count ";\n"                                                              \
    "@%is_early bra spin;\n"                                                                                           \
    "red.global.add.u32 [%data+4], %value;\n"

enum { MAX_RESIDENT_BLOCKS = 132 * 32 };
static const CUlaunchAttribute ORDINARY = {CU_LAUNCH_ATTRIBUTE_COOPERATIVE, .value.cooperative = 0};
static const CUlaunchAttribute COOPERATIVE = {CU_LAUNCH_ATTRIBUTE_COOPERATIVE, .value.cooperative = 1};
static const CUlaunchAttribute DEPENDENT = {CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
                                            .value.programmaticStreamSerializationAllowed = 1};

static uint32_t data[2];

static CUresult run_kernel(const char *ptx, CUlaunchAttribute attribute, unsigned block_count, uint32_t first_word) {
    CUcontext context;
    CUmodule module;
    CUfunction kernel;
    OK(cuInit(0));
    OK(cuDevicePrimaryCtxReset(0));
    OK(cuDevicePrimaryCtxRetain(&context, 0));
    OK(cuCtxSetCurrent(context));
    OK(cuModuleLoadData(&module, ptx));
    OK(cuModuleGetFunction(&kernel, module, "kernel"));
    memcpy(data, (uint32_t[]){first_word, 0}, sizeof data);
    CUlaunchConfig config = {block_count, 1, 1, 1, 1, 1, .attrs = &attribute, .numAttrs = 1};
    CUresult result = cuLaunchKernelEx(&config, kernel, (void *[]){&(uint64_t){(uintptr_t)data}}, NULL);
    result = result ? result : cuCtxSynchronize();
    OK(cuModuleUnload(module));
    return result;
}

static void assert_fault(CUresult result, const char *expected_text) {
    assert_int_equal(result, CUDA_ERROR_LAUNCH_FAILED);
    assert_non_null(strstr(simulator_last_fault, expected_text));
}

static void test_a_dependent_launch_must_wait_first(void **state) {
    (void)state;
    OK(run_kernel(KERNEL("griddepcontrol.launch_dependents;\n" WAIT LOAD("") STORE), DEPENDENT, 2, 7));
    assert_int_equal(data[1], 7);
    OK(run_kernel(KERNEL(LOAD(".nc") STORE), ORDINARY, 2, 7));
    assert_fault(run_kernel(KERNEL(LOAD("") WAIT STORE), DEPENDENT, 2, 7), "accesses memory before");
    assert_fault(run_kernel(KERNEL(STORE WAIT), DEPENDENT, 2, 7), "accesses memory before");
    assert_fault(run_kernel(KERNEL(WAIT LOAD(".nc") STORE), DEPENDENT, 2, 7), "non-coherent");
    assert_fault(run_kernel(KERNEL(""), DEPENDENT, 2, 7), "exits before");
}

static void test_a_grid_barrier_needs_resident_blocks(void **state) {
    (void)state;
    const char *ptx = KERNEL(GRID_BARRIER("%nctaid.x"));
    OK(run_kernel(ptx, COOPERATIVE, 5, 0));
    assert_int_equal(data[1], 5 * 5);
    assert_fault(run_kernel(ptx, ORDINARY, 5, 0), "may not be resident");
    assert_int_equal(run_kernel(ptx, COOPERATIVE, MAX_RESIDENT_BLOCKS + 1, 0), CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE);
    assert_fault(run_kernel(KERNEL(GRID_BARRIER("6")), COOPERATIVE, 5, 0), "every block waits");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_a_dependent_launch_must_wait_first),
        cmocka_unit_test(test_a_grid_barrier_needs_resident_blocks),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
