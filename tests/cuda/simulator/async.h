// Asynchronous instructions: cp.async, mbarrier, TMA and wgmma.
//
// Each takes effect when it is issued. An access that could observe whether it has completed is a fault, so a kernel
// that passes gives the same results for every completion time. Only bar.sync orders two ordinary accesses; an mbarrier
// orders TMA writes before reads, and wgmma reads before writes.
#pragma once

#include "tests/cuda/simulator/machine.h"

enum { MAX_WARPS = 32, MAX_MBARRIERS = 32, WARPGROUP_WARPS = 4, CHUNK_BYTES = 16 };

typedef enum {
    ASYNC_COPY,
    ASYNC_COPY_COMMIT,
    ASYNC_COPY_WAIT,
    ASYNC_PROXY_FENCE,
    ASYNC_MBARRIER_INIT,
    ASYNC_MBARRIER_ARRIVE,
    ASYNC_MBARRIER_ARRIVE_EXPECT,
    ASYNC_MBARRIER_WAIT,
    ASYNC_TENSOR_COPY,
    ASYNC_WGMMA, // this and the following are warp-wide, and need sm_90a
    ASYNC_WGMMA_FENCE,
    ASYNC_WGMMA_COMMIT,
    ASYNC_WGMMA_WAIT,
    ASYNC_SET_MAX_REGISTERS,
} AsyncKind;

// A count of events. Other threads can rely on those that precede a bar.sync.
typedef struct EventCounter {
    uint32_t count;
    uint32_t published_count, phase; // `count` at the start of `phase`, the last in which it changed
} EventCounter;

// The events that happen before a point of execution.
typedef struct VectorClock {
    uint32_t wgmma_groups[MAX_WARPS];        // completed, by warp
    uint32_t mbarrier_phases[MAX_MBARRIERS]; // completed, by index in `AsyncState.mbarriers`
} VectorClock;

typedef struct Mbarrier {
    uint32_t address;
    int arrival_count, pending_arrivals, pending_bytes;
    uint32_t completed_phases;
    EventCounter observed_phases;
    VectorClock arrived_clock, completed_clock;
} Mbarrier;

typedef struct PendingCopy {
    uint32_t group, destination;
    int byte_count, source_byte_count;
    const void *source;
} PendingCopy;

// Group numbers and fence counts start at 1.
typedef struct RegisterState {
    uint32_t wgmma_group;      // the last that used the register
    uint32_t next_wgmma_fence; // the first after an ordinary instruction wrote it
} RegisterState;

typedef struct AsyncThread {
    VectorClock clock;
    EventCounter proxy_fences;
    uint32_t committed_copy_groups;
    int copy_count, copy_capacity;
    PendingCopy *copies;
} AsyncThread;

typedef struct AsyncWarp {
    uint32_t committed_groups, fence_count;
    EventCounter completed_groups;
    uint32_t last_issued_group;
    uint64_t instruction_hash; // of its warpgroup-wide instructions so far
} AsyncWarp;

typedef struct SharedByte {
    uint32_t next_proxy_fence; // of `writer`, after its ordinary or cp.async write; 0 if there was no such write
    int16_t writer;
    bool has_pending_copy;
} SharedByte;

typedef struct SharedChunk {
    uint32_t tma_phase; // the phase of `tma_mbarrier` that covers the last TMA write, from 1; or 0
    int tma_mbarrier;
    uint32_t wgmma_groups[MAX_WARPS]; // the last of each warp that read it
} SharedChunk;

// The state of one block.
typedef struct AsyncState {
    AsyncThread *threads;
    AsyncWarp warps[MAX_WARPS];
    int mbarrier_count;
    Mbarrier mbarriers[MAX_MBARRIERS];
    SharedByte *bytes;
    SharedChunk *chunks;
    RegisterState *registers; // by thread and register; NULL if the kernel has no wgmma
} AsyncState;

// ---- async.c

// Sets `machine->async` if the kernel has asynchronous instructions.
void begin_async_block(Machine *machine);
// Faults if an operation is still in flight.
void end_async_block(Machine *machine);
void free_async_state(Machine *machine);
void run_async_instruction(Machine *machine, Thread *thread, const Instruction *inst);

// ---- async_order.c

void set_event_count(const Machine *machine, EventCounter *counter, uint32_t count);
void join_clocks(VectorClock *clock, const VectorClock *other);
// For an ordinary or cp.async access at `offset` in shared memory.
void check_generic_access(Machine *machine, const Thread *thread, size_t offset, size_t byte_count, bool is_write);
// For a read by wgmma or TMA.
void check_async_proxy_read(Machine *machine, const Thread *thread, size_t offset, size_t byte_count);
// For a write of one chunk by TMA.
void check_async_proxy_write(Machine *machine, const Thread *thread, size_t offset);

// ---- async_copy.c

void issue_copy(Machine *machine, Thread *thread, const Instruction *inst);
void wait_for_copies(Machine *machine, Thread *thread, uint32_t max_pending_groups);

// ---- mbarrier.c

void init_mbarrier(Machine *machine, const Thread *thread, uint32_t address, int arrival_count);
Mbarrier *find_mbarrier(Machine *machine, const Thread *thread, uint32_t address);
void arrive_at_mbarrier(Machine *machine, const Thread *thread, uint32_t address, int expected_bytes);
void complete_mbarrier_bytes(Mbarrier *mbarrier, int byte_count);
void wait_for_mbarrier(Machine *machine, Thread *thread, const Instruction *inst);
// Resumes the threads whose mbarrier phase has completed, and returns whether there were any. Faults on a deadlock.
bool resume_mbarrier_waiters(Machine *machine);

// ---- tensor_map.c

// Applies a swizzle of `width` bytes to a shared-memory address. A `width` of 16 is no swizzle.
static inline uint32_t swizzle_address(uint32_t address, int width) {
    return address ^ (address >> 7 & (width / CHUNK_BYTES - 1)) << 4;
}
void issue_tensor_copy(Machine *machine, Thread *thread, const Instruction *inst);

// ---- wgmma.c

void run_warpgroup_instruction(Machine *machine, Thread *warp, const Instruction *inst);
// For any instruction but a wgmma: faults if it uses a register of a wgmma in flight.
void check_register_use(Machine *machine, const Thread *thread, const Instruction *inst);
