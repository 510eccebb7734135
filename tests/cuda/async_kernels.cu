// Two pipelines that compute c[64, 64] = a[64, k] * b[k, 64] in bf16 with wgmma, for async_test.c. Each is correct if
// `defect` is NO_DEFECT, and otherwise breaks that one ordering rule.
enum { STAGE_COUNT = 2, TILE_BYTES = 64 * 64 * 2, STAGE_BYTES = 2 * TILE_BYTES };
typedef unsigned long long u64;

#define PTX(text, ...) asm volatile(text ::__VA_ARGS__ : "memory")
#define EIGHT(d, i)                                                                                                    \
    "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), "+f"(d[i + 4]), "+f"(d[i + 5]), "+f"(d[i + 6]),        \
        "+f"(d[i + 7])
#define ACCUMULATORS(d) EIGHT(d, 0), EIGHT(d, 8), EIGHT(d, 16), EIGHT(d, 24)

__device__ u64 make_descriptor(unsigned start, unsigned leading_offset, unsigned stride_offset, int width) {
    u64 mode = width == 128 ? 1 : width == 64 ? 2 : width == 32 ? 3 : 0;
    return start >> 4 | u64(leading_offset >> 4) << 16 | u64(stride_offset >> 4) << 32 | mode << 62;
}

// Each tile of a stage is a sequence of panels, with 64 rows of `width` bytes. a is K-major, and b is MN-major.
__device__ __forceinline__ void multiply_stage(float *sums, unsigned stage, int width, int defect) {
    unsigned panel_bytes = 64 * width, group_bytes = 8 * width;
    asm volatile("" : ACCUMULATORS(sums));
    if (defect != MISSING_WGMMA_FENCE)
        PTX("wgmma.fence.sync.aligned;");
    for (int k = 0; k < 64; k += 16) {
        u64 a = make_descriptor(stage + 2 * k / width * panel_bytes + 2 * k % width, panel_bytes, group_bytes, width);
        u64 b = width == 16 ? make_descriptor(stage + TILE_BYTES + k * width, group_bytes, panel_bytes, width)
                            : make_descriptor(stage + TILE_BYTES + k * width, panel_bytes, group_bytes, width);
        asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, "
                     "%10, %11, %12, %13, %14, %15, %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, "
                     "%29, %30, %31}, %32, %33, 1, 1, 1, 0, 1;"
                     : ACCUMULATORS(sums)
                     : "l"(a), "l"(b));
    }
    PTX("wgmma.commit_group.sync.aligned;");
}

__device__ __forceinline__ void store_sums(float *sums, float *c, int defect) {
    if (defect != MISSING_FINAL_WAIT)
        PTX("wgmma.wait_group.sync.aligned 0;");
    asm volatile("" : ACCUMULATORS(sums));
#pragma unroll
    for (int i = 0; i < 32; i++)
        c[(threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4 + i / 2 % 2 * 8) * 64 + i / 4 * 8 + threadIdx.x % 4 * 2 +
          i % 2] = sums[i];
}

// 128 threads. The copies of one step overlap the product of the step before.
extern "C" __global__ void multiply_with_cp_async(const short *a, const short *b, float *c, u64 k_count, u64 defect) {
    float sums[32] = {};
    for (int step = 0; step * 64 < k_count; step++) {
        unsigned stage = defect == EARLY_STAGE_REUSE ? 0 : step % STAGE_COUNT * STAGE_BYTES;
        for (int row = threadIdx.x / 8, chunk = threadIdx.x % 8; row < 64; row += 16) {
            unsigned address = stage + row * 128 + (chunk ^ row % 8) * 16;
            PTX("cp.async.cg.shared.global [%0], [%1], 16, %2;", "r"(address),
                "l"(a + row * k_count + step * 64 + chunk * 8), "r"(step * 64 + chunk * 8 < k_count ? 16 : 0));
            PTX("cp.async.cg.shared.global [%0], [%1], 16, %2;", "r"(address + TILE_BYTES),
                "l"(b + (step * 64 + row) * 64 + chunk * 8), "r"(step * 64 + row < k_count ? 16 : 0));
        }
        if (defect != MISSING_COMMIT)
            PTX("cp.async.commit_group;");
        if (defect == FENCE_BEFORE_COPY_WAIT)
            PTX("fence.proxy.async.shared::cta;");
        if (defect != MISSING_COPY_WAIT)
            PTX("cp.async.wait_group 0;");
        if (defect != MISSING_PROXY_FENCE && defect != FENCE_BEFORE_COPY_WAIT)
            PTX("fence.proxy.async.shared::cta;");
        if (defect != MISSING_WGMMA_WAIT)
            PTX("wgmma.wait_group.sync.aligned 0;");
        if (defect != MISSING_BARRIER)
            __syncthreads();
        multiply_stage(sums, stage, 128, defect);
    }
    store_sums(sums, c, defect);
}

__device__ void wait_for_phase(unsigned mbarrier, int parity) {
    unsigned is_complete;
    do
        asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.b32 %0, 1, 0, p; }"
                     : "=r"(is_complete)
                     : "r"(mbarrier), "r"(parity)
                     : "memory");
    while (!is_complete);
}

__device__ void copy_box(unsigned box, const char *map, int column, int row, unsigned mbarrier) {
    PTX("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], [%4];",
        "r"(box), "l"(map), "r"(column), "r"(row), "r"(mbarrier));
}

// 129 threads: the last is the producer. `maps` has the tensor maps of a and b, whose boxes are panels.
extern "C" __global__ void multiply_with_tma(const char *maps, u64 width, float *c, u64 k_count, u64 defect) {
    unsigned full = STAGE_COUNT * STAGE_BYTES, empty = full + 8 * STAGE_COUNT;
    if (threadIdx.x < STAGE_COUNT) {
        PTX("mbarrier.init.shared::cta.b64 [%0], 1;", "r"(full + 8 * threadIdx.x));
        PTX("mbarrier.init.shared::cta.b64 [%0], 4;", "r"(empty + 8 * threadIdx.x));
        PTX("fence.proxy.async.shared::cta;");
    }
    __syncthreads();
    float sums[32] = {};
    for (int step = 0; step * 64 < k_count; step++) {
        unsigned slot = step % STAGE_COUNT, stage = slot * STAGE_BYTES, parity = step / STAGE_COUNT % 2;
        if (threadIdx.x == 128) {
            if (defect != EARLY_STAGE_REUSE)
                wait_for_phase(empty + 8 * slot, parity ^ 1);
            PTX("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;", "r"(full + 8 * slot),
                "r"(STAGE_BYTES + (defect == WRONG_BYTE_COUNT ? 16 : 0)));
            for (int column = 0; column < 64; column += width / 2) {
                copy_box(stage + column * 128, maps, step * 64 + column, 0, full + 8 * slot);
                copy_box(stage + TILE_BYTES + column * 128, maps + 128, column, step * 64, full + 8 * slot);
            }
            continue;
        }
        if (defect != MISSING_COPY_WAIT || step != 1)
            wait_for_phase(full + 8 * slot, parity);
        multiply_stage(sums, stage, width, defect);
        if (defect != MISSING_WGMMA_WAIT)
            PTX("wgmma.wait_group.sync.aligned 0;");
        if (threadIdx.x % 32 == 0)
            PTX("mbarrier.arrive.shared::cta.b64 _, [%0];", "r"(empty + 8 * slot));
    }
    if (threadIdx.x < 128)
        store_sums(sums, c, defect);
}
