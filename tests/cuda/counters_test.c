// The simulator's performance counters, on PTX kernels whose counts follow from the CUDA programming guide.
#include "tests/cuda/simulator/simulator.h"

#include <cuda.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

// %global and %shared are the addresses `stride` * threadIdx.x bytes into each memory.
static const char KERNEL_FORMAT[] = ".entry kernel(.param .u64 base, .param .u64 stride) {\n"
                                    "ld.param.u64 %%base, [base];\n"
                                    "ld.param.u64 %%stride, [stride];\n"
                                    "mul.lo.u64 %%shared, %%stride, %%tid.x;\n"
                                    "add.u64 %%global, %%base, %%shared;\n"
                                    "%s\n}\n";
enum { OVERHEAD_INSTRUCTIONS = 5, GLOBAL_BYTES = 1 << 20, SHARED_BYTES = 32 << 10 };

typedef struct Counts {
    long occupancy_percent, requested_sectors, moved_sectors, load_conflicts, store_conflicts;
    long tensor_instructions, tensor_flops, other_instructions;
} Counts;

static Counts parse_counts(char *table) {
    enum { OCCUPANCY_COLUMN = 3, COLUMN_COUNT = 11 };
    assert_non_null(strstr(table, "estimate"));
    char *cursor = strstr(strstr(table, "\nkernel ") + 1, "\nkernel ") + strlen("\nkernel ");
    long columns[COLUMN_COUNT];
    for (int i = 0; i < COLUMN_COUNT; i++) {
        columns[i] = strtol(cursor, &cursor, 10);
        cursor += *cursor == '%';
    }
    Counts counts;
    memcpy(&counts, columns + OCCUPANCY_COLUMN, sizeof counts);
    return counts;
}

static Counts count_launch(const char *body, uint64_t stride, int block_count, int thread_count) {
    char source[1024], table[2048] = {0};
    snprintf(source, sizeof source, KERNEL_FORMAT, body);
    CUmodule module;
    CUfunction kernel;
    CUdeviceptr base;
    assert_int_equal(cuModuleLoadData(&module, source), CUDA_SUCCESS);
    assert_int_equal(cuModuleGetFunction(&kernel, module, "kernel"), CUDA_SUCCESS);
    assert_int_equal(cuMemAlloc(&base, GLOBAL_BYTES), CUDA_SUCCESS);
    simulator_start_counting();
    void *parameters[] = {&base, &stride};
    assert_int_equal(
        cuLaunchKernel(kernel, block_count, 1, 1, thread_count, 1, 1, SHARED_BYTES, NULL, parameters, NULL),
        CUDA_SUCCESS);
    assert_int_equal(cuCtxSynchronize(), CUDA_SUCCESS);
    FILE *file = fmemopen(table, sizeof table - 1, "w");
    simulator_print_counts(file);
    fclose(file);
    assert_int_equal(cuMemFree(base), CUDA_SUCCESS);
    assert_int_equal(cuModuleUnload(module), CUDA_SUCCESS);
    return parse_counts(table);
}

static Counts count_warp(const char *body, uint64_t stride) {
    return count_launch(body, stride, 1, 32);
}

static void test_coalescing(void **state) {
    (void)state;
    assert_int_equal(count_warp("ld.global.u32 %x, [%global];", 0).requested_sectors, 1);
    assert_int_equal(count_warp("ld.global.u32 %x, [%global];", 4).requested_sectors, 4);
    assert_int_equal(count_warp("ld.global.u32 %x, [%global+4];", 4).requested_sectors, 5);
    assert_int_equal(count_warp("st.global.u32 [%global], 0;", 128).moved_sectors, 32);
}

static void test_cache_capacity(void **state) {
    (void)state;
    const char *reload = "ld.global.u32 %x, [%global];\nld.global.u32 %y, [%global];";
    Counts small = count_warp(reload, 32), large = count_launch(reload, 32, 1, 512);
    assert_int_equal(small.requested_sectors, 64);
    assert_int_equal(small.moved_sectors, 32);
    assert_int_equal(large.moved_sectors, 512); // 4 blocks of 32 KB leave each 1,024 sectors
    const char *evict = "ld.global.u32 %x, [%global];\nld.global.u32 %y, [%global+32768];\n"
                        "ld.global.u32 %y, [%global+65536];\nld.global.u32 %z, [%global];";
    assert_int_equal(count_launch(evict, 32, 1, 512).moved_sectors, 4 * 512);
}

static void test_bank_conflicts(void **state) {
    (void)state;
    assert_int_equal(count_warp("ld.shared.u32 %x, [%shared];", 0).load_conflicts, 0);
    assert_int_equal(count_warp("ld.shared.u16 %x, [%shared];", 2).load_conflicts, 0);
    assert_int_equal(count_warp("ld.shared.u32 %x, [%shared];", 8).load_conflicts, 1);
    assert_int_equal(count_warp("ld.shared.u32 %x, [%shared];", 132).load_conflicts, 0);
    assert_int_equal(count_warp("st.shared.u32 [%shared], 0;", 128).store_conflicts, 31);
    assert_int_equal(count_warp("ld.shared.v4.u32 {%a, %b, %c, %d}, [%shared];", 16).load_conflicts, 0);
    const char *matrices = "ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%a, %b, %c, %d}, [%shared];";
    assert_int_equal(count_warp(matrices, 128).load_conflicts, 4 * 7);
    assert_int_equal(count_warp(matrices, 144).load_conflicts, 0);
}

static void test_instructions_and_occupancy(void **state) {
    (void)state;
    const char *product = "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%a, %b, %c, %d}, {%x, %x, %x, %x}, "
                          "{%y, %y}, {%a, %b, %c, %d};";
    Counts counts = count_launch(product, 0, 3, 64);
    assert_int_equal(counts.tensor_instructions, 6);
    assert_int_equal(counts.tensor_flops, 6 * 4096);
    assert_int_equal(counts.other_instructions, 6 * OVERHEAD_INSTRUCTIONS);
    assert_int_equal(count_launch("", 0, 132, 256).occupancy_percent, 12);
    assert_int_equal(count_launch("", 0, 1056, 256).occupancy_percent, 75); // shared memory allows 6 blocks
}

int main(void) {
    CUcontext context;
    if (cuInit(0) || cuDevicePrimaryCtxRetain(&context, 0) || cuCtxSetCurrent(context))
        return EXIT_FAILURE;
    const struct CMUnitTest tests[] = {cmocka_unit_test(test_coalescing), cmocka_unit_test(test_cache_capacity),
                                       cmocka_unit_test(test_bank_conflicts),
                                       cmocka_unit_test(test_instructions_and_occupancy)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
