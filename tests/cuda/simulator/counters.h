// Performance counters for each launch. They are off, and `Machine.counters` is NULL, until a client starts counting.
#pragma once

#include "tests/cuda/simulator/machine.h"

// The limits of the modelled GPU, an H100.
enum {
    MULTIPROCESSOR_COUNT = 132,
    MAX_RESIDENT_THREADS = 2048,
    MAX_RESIDENT_BLOCKS = 32,
    SECTOR_BYTES = 32,
};

typedef struct LaunchCounts {
    char *name;
    long launch_count; // equal launches share one record, which has the sums of the counts
    long block_count, thread_count, shared_bytes;
    long resident_block_count; // on one multiprocessor, as threads and shared memory allow
    long requested_sectors;    // of global memory, summed over the warps' requests
    long moved_sectors;        // those that miss the block's share of the L1 cache
    long shared_wavefronts;    // cycles of shared memory
    long load_conflicts, store_conflicts;
    long tensor_instructions, tensor_flops, other_instructions; // an instruction counts once for a warp
} LaunchCounts;

typedef struct Counters Counters;

// ---- counters.c

long compute_resident_blocks(int thread_count, size_t shared_bytes); // on one multiprocessor
// Returns NULL if counting is off. The other functions take only what is not NULL.
Counters *begin_counting(const Function *kernel, unsigned block_count, int thread_count, size_t shared_bytes);
void end_counting(Counters *counters);
// For each instruction that a thread reaches, whatever its predicate.
void count_instruction(Counters *counters, const Thread *thread, const Instruction *inst);
// For an access by the instruction that `thread` reached last. If `is_shared`, `address` is an offset.
void count_access(Counters *counters, const Thread *thread, uint64_t address, size_t bytes, bool is_shared,
                  bool is_store);
// For a contiguous range of global memory that is copied without passing through the L1 cache.
void count_bulk_access(Counters *counters, uint64_t address, size_t bytes);
// For each tensor-core instruction of one warp.
void count_tensor_instruction(Counters *counters, long flops);
// For each barrier of a whole block, and at the block's end: the threads of a warp have converged there.
void count_barrier(Counters *counters);

// ---- report.c

bool is_counting_enabled(void);
void record_launch(LaunchCounts counts); // copies `counts.name`
