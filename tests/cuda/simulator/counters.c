// Counting what one launch would do on a GPU.
//
// Simulated threads run one at a time, so a warp's requests are reconstructed: between two barriers, the k-th
// executions of one instruction by a warp's threads form one request. At a barrier the requests are replayed, with the
// block's warps in lock step, through models of the shared-memory banks and the L1 cache.
#include "tests/cuda/simulator/counters.h"

#include "tests/cuda/simulator/driver.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

enum {
    BANK_COUNT = 32,
    BANK_BYTES = 4,
    L1_BYTES = 256 << 10, // shared memory is a part of it
    MAX_SHARED_BYTES = 228 << 10,
    RESERVED_SHARED_BYTES = 1 << 10, // for each block
    CACHE_INDEX_BITS = 18,
};

// How many times a thread or a warp has executed an instruction since the barrier that began `epoch`.
typedef struct ExecutionCount {
    uint32_t epoch, count;
} ExecutionCount;

typedef struct Execution {
    uint32_t instruction_index, occurrence;
    uint32_t time; // the number of instructions that the thread has executed since the barrier
} Execution;

typedef struct Access {
    uint64_t address;
    Execution execution;
    uint16_t thread_index, bytes;
    bool is_shared, is_store;
} Access;

typedef struct Request {
    const Access *accesses;
    int count;
} Request;

// A sector stays in the cache until `capacity` other sectors have missed since its last use. Simulated blocks run one
// at a time, so a block's own misses count once for each of the `block_count` that would run with it.
typedef struct Cache {
    uint64_t capacity, block_count;
    uint64_t miss_count, block_start; // the second is the first when the current block began
    struct CacheEntry {
        uint64_t sector, last_use;
    } entries[1 << CACHE_INDEX_BITS];
} Cache;

struct Counters {
    LaunchCounts counts;
    const Module *module;
    uint32_t *first_instruction_indices; // by function: the kernel and its callees share one numbering
    size_t instruction_count;
    uint32_t epoch;
    ExecutionCount *thread_executions, *warp_executions; // by thread or warp, and instruction
    Execution *last_executions;                          // by thread
    Access *accesses;
    size_t access_count, access_capacity;
    Cache load_cache, store_cache; // the second stands for the L2 cache's merging of partial stores
};

long compute_resident_blocks(int thread_count, size_t shared_bytes) {
    long by_threads = MAX_RESIDENT_THREADS / roundup(thread_count, WARP);
    long by_shared_memory = MAX_SHARED_BYTES / ((long)shared_bytes + RESERVED_SHARED_BYTES);
    return MAX(1, MIN(MAX_RESIDENT_BLOCKS, MIN(by_threads, by_shared_memory)));
}

static void number_instructions(Counters *counters, const Function *kernel) {
    const Module *module = counters->module = kernel->module;
    counters->first_instruction_indices = allocate_zeros(module->function_count * sizeof(uint32_t));
    for (int i = 0; i < module->function_count; i++) {
        counters->first_instruction_indices[i] = counters->instruction_count;
        if (&module->functions[i] == kernel || !module->functions[i].is_kernel)
            counters->instruction_count += module->functions[i].instruction_count;
    }
}

Counters *begin_counting(const Function *kernel, unsigned block_count, int thread_count, size_t shared_bytes) {
    if (!is_counting_enabled())
        return NULL;
    Counters *counters = allocate_zeros(sizeof *counters);
    long resident_count = compute_resident_blocks(thread_count, shared_bytes);
    counters->counts = (LaunchCounts){.name = kernel->name,
                                      .launch_count = 1,
                                      .block_count = block_count,
                                      .thread_count = thread_count,
                                      .shared_bytes = (long)shared_bytes,
                                      .resident_block_count = resident_count};
    // As in a grid that fills the GPU, so that a small problem has the hit rate of a large one.
    counters->load_cache.block_count = counters->store_cache.block_count = resident_count;
    counters->load_cache.capacity = counters->store_cache.capacity =
        (L1_BYTES - resident_count * shared_bytes) / SECTOR_BYTES;
    number_instructions(counters, kernel);
    size_t row_bytes = counters->instruction_count * sizeof(ExecutionCount);
    counters->thread_executions = allocate_zeros(thread_count * row_bytes);
    counters->warp_executions = allocate_zeros(howmany(thread_count, WARP) * row_bytes);
    counters->last_executions = allocate_zeros(thread_count * sizeof(Execution));
    return counters;
}

void end_counting(Counters *counters) {
    count_barrier(counters);
    record_launch(counters->counts);
    free(counters->accesses);
    free(counters->last_executions);
    free(counters->warp_executions);
    free(counters->thread_executions);
    free(counters->first_instruction_indices);
    free(counters);
}

// ---- Instructions

static uint32_t *get_execution_count(const Counters *counters, ExecutionCount *entry) {
    if (entry->epoch != counters->epoch)
        *entry = (ExecutionCount){counters->epoch, 0};
    return &entry->count;
}

void count_instruction(Counters *counters, const Thread *thread, const Instruction *inst) {
    const Function *function = thread->now.function;
    size_t index =
        counters->first_instruction_indices[function - counters->module->functions] + (inst - function->instructions);
    if (inst == function->instructions && function->is_kernel) {
        counters->load_cache.block_start = counters->load_cache.miss_count;
        counters->store_cache.block_start = counters->store_cache.miss_count;
    }
    size_t stride = counters->instruction_count;
    uint32_t *by_thread = get_execution_count(counters, &counters->thread_executions[thread->index * stride + index]);
    uint32_t *by_warp =
        get_execution_count(counters, &counters->warp_executions[thread->index / WARP * stride + index]);
    Execution *last = &counters->last_executions[thread->index];
    *last = (Execution){index, *by_thread, last->time + 1};
    if (++*by_thread > *by_warp) {
        ++*by_warp;
        counters->counts.other_instructions++;
    }
}

void count_tensor_instruction(Counters *counters, long flops) {
    counters->counts.other_instructions--; // count_instruction() has seen it too
    counters->counts.tensor_instructions++;
    counters->counts.tensor_flops += flops;
}

// ---- Memory

void count_access(Counters *counters, const Thread *thread, uint64_t address, size_t bytes, bool is_shared,
                  bool is_store) {
    if (counters->access_count == counters->access_capacity) {
        counters->access_capacity = 2 * counters->access_capacity + WARP;
        counters->accesses = resize_memory(counters->accesses, counters->access_capacity * sizeof(Access));
    }
    counters->accesses[counters->access_count++] =
        (Access){address, counters->last_executions[thread->index], thread->index, bytes, is_shared, is_store};
}

void count_bulk_access(Counters *counters, uint64_t address, size_t bytes) {
    long sector_count = (long)(howmany(address + bytes, SECTOR_BYTES) - address / SECTOR_BYTES);
    counters->counts.requested_sectors += sector_count;
    counters->counts.moved_sectors += sector_count;
}

// Returns whether the sector was in the cache.
static bool touch_sector(Cache *cache, uint64_t sector) {
    struct CacheEntry *entry = &cache->entries[sector * UINT64_C(0x9E3779B97F4A7C15) >> (64 - CACHE_INDEX_BITS)];
    uint64_t age =
        (cache->miss_count - entry->last_use) * (entry->last_use > cache->block_start ? cache->block_count : 1);
    bool is_hit = entry->sector == sector && age < cache->capacity;
    cache->miss_count += !is_hit;
    *entry = (struct CacheEntry){sector, cache->miss_count};
    return is_hit;
}

// Whether no earlier access of the request is in the same aligned unit of `unit_bytes`.
static bool is_first_in_unit(const Access *request, int index, uint64_t unit_bytes) {
    for (int i = index - 1; i >= 0; i--)
        if (request[i].address / unit_bytes == request[index].address / unit_bytes)
            return false;
    return true;
}

// An access is aligned and has at most 16 bytes, so it lies in one sector.
static void count_global_request(Counters *counters, const Access *request, int count) {
    Cache *cache = request->is_store ? &counters->store_cache : &counters->load_cache;
    for (int i = 0; i < count; i++) {
        if (!is_first_in_unit(request, i, SECTOR_BYTES))
            continue;
        counters->counts.requested_sectors++;
        counters->counts.moved_sectors += !touch_sector(cache, request[i].address / SECTOR_BYTES);
    }
}

static int find_ptx_line(const Counters *counters, uint32_t instruction_index) {
    int function = counters->module->function_count - 1;
    while (counters->first_instruction_indices[function] > instruction_index)
        function--;
    uint32_t first_index = counters->first_instruction_indices[function];
    return counters->module->functions[function].instructions[instruction_index - first_index].line;
}

// Each bank serves one word in a cycle, to any number of threads.
static void count_shared_request(Counters *counters, const Access *request, int count) {
    int unit_bytes = MAX(request->bytes, BANK_BYTES), word_counts[BANK_COUNT] = {0}, wavefront_count = 0;
    for (int i = 0; i < count; i++) {
        int *word_count = &word_counts[request[i].address / BANK_BYTES % BANK_COUNT];
        *word_count += is_first_in_unit(request, i, unit_bytes);
        wavefront_count = MAX(wavefront_count, *word_count);
    }
    counters->counts.shared_wavefronts += wavefront_count;
    *(request->is_store ? &counters->counts.store_conflicts : &counters->counts.load_conflicts) += wavefront_count - 1;
    if (wavefront_count > 1 && getenv("TDSL_SIMULATED_TRACE_CONFLICTS"))
        fprintf(stderr, "simulated GPU: %d-way bank conflict at line %d of the PTX\n", wavefront_count,
                find_ptx_line(counters, request->execution.instruction_index));
}

// Shared memory serves 8-byte accesses by half warps, and 16-byte accesses by quarter warps.
static int get_request_width(const Access *access) {
    return access->is_shared ? BANK_COUNT * BANK_BYTES / MAX(access->bytes, BANK_BYTES) : WARP;
}

static bool is_same_request(const Access *a, const Access *b) {
    return a->execution.instruction_index == b->execution.instruction_index &&
           a->execution.occurrence == b->execution.occurrence && a->is_shared == b->is_shared &&
           a->thread_index / get_request_width(a) == b->thread_index / get_request_width(a);
}

#define COMPARE(a, b) (((a) > (b)) - ((a) < (b)))

static int compare_accesses(const void *left, const void *right) {
    const Access *a = left, *b = right;
    return 8 * COMPARE(a->execution.occurrence, b->execution.occurrence) +
           4 * COMPARE(a->execution.instruction_index, b->execution.instruction_index) +
           2 * COMPARE(a->is_shared, b->is_shared) + COMPARE(a->thread_index, b->thread_index);
}

static int compare_requests(const void *left, const void *right) {
    const Access *a = ((const Request *)left)->accesses, *b = ((const Request *)right)->accesses;
    return 2 * COMPARE(a->execution.time, b->execution.time) + COMPARE(a, b);
}

// Groups the accesses, and returns the number of requests, which are in the order of their issue.
static size_t collect_requests(Access *accesses, size_t access_count, Request *requests) {
    size_t request_count = 0;
    qsort(accesses, access_count, sizeof *accesses, compare_accesses);
    for (size_t i = 0; i < access_count; i++) {
        if (i == 0 || !is_same_request(&accesses[i - 1], &accesses[i]))
            requests[request_count++] = (Request){&accesses[i], 0};
        requests[request_count - 1].count++;
    }
    qsort(requests, request_count, sizeof *requests, compare_requests);
    return request_count;
}

void count_barrier(Counters *counters) {
    counters->epoch++;
    memset(counters->last_executions, 0, counters->counts.thread_count * sizeof(Execution));
    if (!counters->access_count)
        return;
    Request *requests = allocate_zeros(counters->access_count * sizeof *requests);
    size_t request_count = collect_requests(counters->accesses, counters->access_count, requests);
    for (const Request *request = requests; request < requests + request_count; request++) {
        if (request->accesses->is_shared)
            count_shared_request(counters, request->accesses, request->count);
        else
            count_global_request(counters, request->accesses, request->count);
    }
    free(requests);
    counters->access_count = 0;
}
