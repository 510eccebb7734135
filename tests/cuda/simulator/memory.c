// The simulated driver's memory. Allocations lie apart in one range of addresses, none of which is used twice, so an
// access past an end, after a free or from another device is caught.
#include "tests/cuda/simulator/driver.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

enum { PAGE_BYTES = 4096, MOST_BLOCKS = 1 << 16, POISON = 0xFF };
static const size_t RANGE_BYTES = (size_t)1 << 38, MOST_BYTES = (size_t)8 << 30;

typedef struct Block {
    CUdeviceptr start;
    size_t bytes;
    CUcontext owner;
    bool is_pinned; // then every context may use it
    bool is_live;
} Block;

static struct {
    char *start;
    size_t used;
    int count;
    Block blocks[MOST_BLOCKS];
} range;

// The last that starts at or before the address, if that is in the range.
static Block *block_near(CUdeviceptr address) {
    if (!range.start || address - (uintptr_t)range.start >= RANGE_BYTES)
        return NULL;
    Block *block = range.blocks;
    for (int count = range.count; count > 1; count -= count / 2)
        block += block[count / 2].start <= address ? count / 2 : 0;
    return block;
}

bool device_can_reach(const struct CUctx_st *context, uint64_t address, size_t bytes) {
    const Block *block = block_near(address);
    if (!block)
        return address >= PAGE_BYTES;
    return block->is_live && (block->is_pinned || block->owner == context) && address >= block->start &&
           address + bytes <= block->start + block->bytes;
}

static CUresult allocate(CUdeviceptr *address, size_t bytes, bool is_pinned) {
    LOCKED;
    CUcontext context;
    TRY(context_outside_capture(&context));
    if (!range.start)
        range.start = mmap(NULL, RANGE_BYTES, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (bytes == 0)
        return CUDA_ERROR_INVALID_VALUE;
    char *start = range.start + range.used + PAGE_BYTES;
    if (bytes > MOST_BYTES || range.count == MOST_BLOCKS || range.used + 2 * MOST_BYTES > RANGE_BYTES ||
        mprotect(start, bytes, PROT_READ | PROT_WRITE))
        return CUDA_ERROR_OUT_OF_MEMORY;
    *address = (uintptr_t)memset(start, POISON, bytes);
    range.used += PAGE_BYTES + ((bytes + PAGE_BYTES - 1) & -(size_t)PAGE_BYTES);
    range.blocks[range.count++] = (Block){*address, bytes, context, is_pinned, true};
    simulator_counts.allocations++;
    simulator_counts.live_allocations++;
    return CUDA_SUCCESS;
}

static void free_block(Block *block) {
    block->is_live = false;
    madvise(range.start + (block->start - (uintptr_t)range.start), block->bytes, MADV_DONTNEED);
    simulator_counts.live_allocations--;
}

void free_context_memory(CUcontext context) {
    for (Block *block = range.blocks; block < range.blocks + range.count; block++)
        if (block->is_live && block->owner == context)
            free_block(block);
}

// A real driver may wait for the device here, and need not.
static CUresult release(CUdeviceptr address, bool is_pinned) {
    LOCKED;
    CUcontext context;
    TRY(context_outside_capture(&context));
    Block *block = block_near(address);
    if (!block || !block->is_live || block->start != address || is_pinned != block->is_pinned)
        return CUDA_ERROR_INVALID_VALUE;
    free_block(block);
    return CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr *dptr, size_t bytesize) {
    return allocate(dptr, bytesize, false);
}

CUresult cuMemFree(CUdeviceptr dptr) {
    return release(dptr, false);
}

CUresult cuMemHostAlloc(void **pp, size_t bytesize, unsigned Flags) {
    CUdeviceptr address = 0;
    TRY(Flags == CU_MEMHOSTALLOC_PORTABLE ? allocate(&address, bytesize, true) : CUDA_ERROR_NOT_SUPPORTED);
    *pp = (void *)address; // NOLINT(performance-no-int-to-ptr)
    return CUDA_SUCCESS;
}

CUresult cuMemFreeHost(void *p) {
    return release((uintptr_t)p, true);
}

CUresult cuPointerGetAttribute(void *data, CUpointer_attribute attribute, CUdeviceptr ptr) {
    LOCKED;
    const Block *block = block_near(ptr);
    if (!block || !block->is_live || ptr - block->start >= block->bytes)
        return CUDA_ERROR_INVALID_VALUE;
    if (attribute == CU_POINTER_ATTRIBUTE_BUFFER_ID)
        *(unsigned long long *)data = block - range.blocks + 1;
    else if (attribute == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL)
        *(int *)data = block->owner->device;
    else
        return CUDA_ERROR_NOT_SUPPORTED;
    return CUDA_SUCCESS;
}

// The host may reuse pageable memory as soon as a copy from it returns.
CUresult cuMemcpyAsync(CUdeviceptr dst, CUdeviceptr src, size_t ByteCount, CUstream hStream) {
    LOCKED;
    TRY(find_stream(&hStream));
    TRY(enqueue(hStream, (Work){.to = dst, .from = src, .bytes = ByteCount}, NULL));
    return block_near(src) ? CUDA_SUCCESS : finish(hStream);
}

static CUresult fill(CUdeviceptr address, uint32_t pattern, size_t bytes, CUstream stream) {
    LOCKED;
    TRY(find_stream(&stream));
    return enqueue(stream, (Work){.to = address, .pattern = pattern, .bytes = bytes}, NULL);
}

CUresult cuMemsetD8Async(CUdeviceptr dstDevice, unsigned char uc, size_t N, CUstream hStream) {
    return fill(dstDevice, uc * 0x01010101U, N, hStream);
}

CUresult cuMemsetD32Async(CUdeviceptr dstDevice, unsigned ui, size_t N, CUstream hStream) {
    return dstDevice % 4 ? CUDA_ERROR_INVALID_VALUE : fill(dstDevice, ui, 4 * N, hStream);
}
