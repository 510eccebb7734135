// Tests the simulator's asynchronous instructions on async_kernels.cu: their values, and each ordering rule.
#include "tests/cuda/simulator/simulator.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>
#include <cuda.h>
#include <nvrtc.h>
#include <stdlib.h>
#include <string.h>

#define OK(result) assert_int_equal(result, 0)
#define STRINGIFY(...) #__VA_ARGS__
#define EXPAND_TO_STRING(...) STRINGIFY(__VA_ARGS__)
#define DEFECTS                                                                                                        \
    NO_DEFECT, MISSING_PROXY_FENCE, FENCE_BEFORE_COPY_WAIT, MISSING_COMMIT, MISSING_COPY_WAIT, MISSING_BARRIER,        \
        MISSING_WGMMA_FENCE, MISSING_WGMMA_WAIT, MISSING_FINAL_WAIT, EARLY_STAGE_REUSE, WRONG_BYTE_COUNT
typedef enum { DEFECTS } Defect;

enum { SIDE = 64, K_COUNT = 3 * SIDE + 8, SHARED_BYTES = 33 << 10 }; // the last step along K is mostly zero-filled
enum { CP_ASYNC = 0 };                                               // in place of a TMA swizzle width

static char *ptx;
static _Alignas(16) uint16_t a[SIDE][K_COUNT], b[K_COUNT][SIDE];
static float c[SIDE][SIDE];

// Small integers, whose products and sums are exact.
static int get_element(int row, int column) {
    return (row * 37 + column * column * 11 + row * column) % 17 - 8;
}

static uint16_t convert_to_bf16(int value) {
    uint32_t bits;
    memcpy(&bits, &(float){(float)value}, sizeof bits);
    return (uint16_t)(bits >> 16);
}

static int compile_kernels(void **state) {
    (void)state;
    for (int i = 0; i < SIDE; i++) {
        for (int k = 0; k < K_COUNT; k++) {
            a[i][k] = convert_to_bf16(get_element(i, k));
            b[k][i] = convert_to_bf16(get_element(k + 1, i));
        }
    }
    nvrtcProgram program;
    size_t size;
    const char *source = "enum {" EXPAND_TO_STRING(DEFECTS) "};\n#include \"" KERNELS_PATH "\"";
    OK(nvrtcCreateProgram(&program, source, "kernels.cu", 0, NULL, NULL));
    OK(setenv("TDSL_SIMULATED_GPU", "90", 1));
    const char *options[] = {"--gpu-architecture=compute_90a", "--no-cache"}; // the cache would use the simulator
    OK(nvrtcCompileProgram(program, CUDA_VERSION >= 12090 ? 2 : 1, options));
    OK(nvrtcGetPTXSize(program, &size));
    OK(nvrtcGetPTX(program, ptx = malloc(size)));
    OK(nvrtcDestroyProgram(&program));
    return cuInit(0);
}

static void encode_map(CUtensorMap *map, void *matrix, uint64_t row_count, uint64_t column_count, unsigned width) {
    OK(cuTensorMapEncodeTiled(map, CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, 2, matrix, (cuuint64_t[]){column_count, row_count},
                              (cuuint64_t[]){2 * column_count}, (cuuint32_t[]){width / 2, SIDE}, (cuuint32_t[]){1, 1},
                              0, __builtin_ctz(width / 16), 0, 0));
}

static CUresult run_product(uint64_t swizzle_width, uint64_t defect) {
    CUcontext context;
    CUmodule module;
    CUfunction kernel;
    OK(cuDevicePrimaryCtxReset(0));
    OK(cuDevicePrimaryCtxRetain(&context, 0));
    OK(cuCtxSetCurrent(context));
    OK(cuModuleLoadData(&module, ptx));
    OK(cuModuleGetFunction(&kernel, module, swizzle_width ? "multiply_with_tma" : "multiply_with_cp_async"));
    static CUtensorMap maps[2];
    uint64_t values[] = {(uintptr_t)a, (uintptr_t)b, (uintptr_t)memset(c, 0xFF, sizeof c), K_COUNT, defect};
    if (swizzle_width) {
        encode_map(&maps[0], a, SIDE, K_COUNT, swizzle_width);
        encode_map(&maps[1], b, K_COUNT, SIDE, swizzle_width);
        values[0] = (uintptr_t)maps;
        values[1] = swizzle_width;
    }
    OK(cuLaunchKernel(kernel, 1, 1, 1, swizzle_width ? 129 : 128, 1, 1, SHARED_BYTES, NULL,
                      (void *[]){values, values + 1, values + 2, values + 3, values + 4}, NULL));
    CUresult result = cuCtxSynchronize();
    OK(cuModuleUnload(module));
    return result;
}

static void test_each_layout_gives_the_product(void **state) {
    (void)state;
    static const int WIDTHS[] = {CP_ASYNC, 16, 32, 64, 128};
    for (size_t w = 0; w < sizeof WIDTHS / sizeof *WIDTHS; w++) {
        OK(run_product(WIDTHS[w], NO_DEFECT));
        for (int i = 0; i < SIDE * SIDE; i++) {
            int expected = 0;
            for (int k = 0; k < K_COUNT; k++)
                expected += get_element(i / SIDE, k) * get_element(k + 1, i % SIDE);
            assert_true(c[i / SIDE][i % SIDE] == (float)expected);
        }
    }
}

static void assert_fault(int swizzle_width, Defect defect, const char *expected_text) {
    assert_int_equal(run_product(swizzle_width, defect), CUDA_ERROR_LAUNCH_FAILED);
    assert_non_null(strstr(simulator_last_fault, expected_text));
}

static void test_a_missing_fence_is_a_fault(void **state) {
    (void)state;
    assert_fault(CP_ASYNC, MISSING_PROXY_FENCE, "fence.proxy.async");
    assert_fault(CP_ASYNC, FENCE_BEFORE_COPY_WAIT, "fence.proxy.async");
    assert_fault(CP_ASYNC, MISSING_BARRIER, "fence.proxy.async and barrier");
    assert_fault(CP_ASYNC, MISSING_WGMMA_FENCE, "wgmma.fence");
}

static void test_a_missing_wait_is_a_fault(void **state) {
    (void)state;
    assert_fault(CP_ASYNC, MISSING_COPY_WAIT, "cp.async.wait_group");
    assert_fault(CP_ASYNC, MISSING_COMMIT, "cp.async.wait_group");
    assert_fault(CP_ASYNC, MISSING_FINAL_WAIT, "wgmma.wait_group");
    assert_fault(128, MISSING_COPY_WAIT, "shared memory is"); // the read or the copy faults, whichever is second
    assert_fault(128, WRONG_BYTE_COUNT, "deadlock");
}

static void test_reusing_a_stage_too_early_is_a_fault(void **state) {
    (void)state;
    assert_fault(CP_ASYNC, EARLY_STAGE_REUSE, "a wgmma may still read");
    assert_fault(CP_ASYNC, MISSING_WGMMA_WAIT, "a wgmma may still read");
    assert_fault(128, MISSING_WGMMA_WAIT, "a wgmma may still read");
    assert_fault(128, EARLY_STAGE_REUSE, "shared memory is");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_each_layout_gives_the_product),
        cmocka_unit_test(test_a_missing_fence_is_a_fault),
        cmocka_unit_test(test_a_missing_wait_is_a_fault),
        cmocka_unit_test(test_reusing_a_stage_too_early_is_a_fault),
    };
    int failure_count = cmocka_run_group_tests(tests, compile_kernels, NULL);
    free(ptx);
    return failure_count;
}
