// The simulated GPU, as it runs one block of one kernel.
#pragma once

#include "tests/cuda/simulator/ptx.h"

#include <setjmp.h>

enum { WARP = 32, DEEPEST_CALL = 4 };

typedef struct Activation {
    const Function *function;
    const Instruction *next;
    uint64_t *registers;
} Activation;

// A thread runs alone until it has to wait for others, so a program that counts on their being in step goes wrong.
typedef struct Thread {
    enum { RUNNING, AT_BARRIER, AT_WARP, AT_MBARRIER, POLLING, FINISHED } state;
    int index, depth;
    uint16_t warp_phase; // counts its warp's barriers
    bool carry;
    bool may_overlap; // in a dependent launch, until its griddepcontrol.wait
    struct {
        uint64_t address, value;
        int repeat_count;
    } poll; // its last volatile load
    Activation now, callers[DEEPEST_CALL];
} Thread;

// Who last touched a byte of shared memory, and between which barriers.
typedef struct Trace {
    uint32_t written_in, read_in;
    int16_t writer, reader; // the reader is -1 if there were several
    uint16_t writer_warp_phase, reader_warp_phase;
} Trace;

typedef struct LaunchMode {
    bool is_dependent;   // it may start before the previous kernel has finished
    bool is_cooperative; // all its blocks are resident at once
} LaunchMode;

typedef struct Machine {
    const Function *kernel;
    LaunchMode mode;
    long write_count; // to global memory
    uint64_t block;
    int thread_count;
    Thread *threads;
    uint64_t *stacks; // the threads' registers and frames, `stack_words` for each
    size_t stack_words;
    unsigned char *shared;
    size_t shared_bytes;
    Trace *traces;
    uint32_t phase;            // counts barriers and blocks
    struct Counters *counters; // NULL unless counting is on
    struct AsyncState *async;  // NULL unless the kernel has asynchronous instructions
    jmp_buf *on_fault;
} Machine;

static inline uint64_t value_of(const Thread *thread, Operand operand) {
    return thread->now.registers[operand.index] + operand.number;
}

// ---- machine.c

// False, after saying why on standard error, if the kernel did what a GPU forbids or leaves undefined.
bool run_kernel(const Function *kernel, unsigned blocks, int threads, size_t shared_bytes, const void *parameters,
                LaunchMode mode);
_Noreturn void fault(Machine *machine, const Thread *thread, const char *problem);
// Where an instruction's access is, once it has been checked.
void *reach(Machine *machine, const Thread *thread, const Instruction *inst, uint64_t address, size_t bytes,
            bool writes);
// The ordering checks of reach(), for an access at `offset` in shared memory.
void record_shared_access(Machine *machine, const Thread *thread, size_t offset, size_t bytes, bool writes);

// ---- grid_order.c

void run_grid_dependency_control(Machine *machine, Thread *thread, const Instruction *inst);
// Faults if `thread` may still overlap the previous kernel. `problem` says what it does too early.
void require_grid_dependency_wait(Machine *machine, const Thread *thread, const char *problem);
void check_global_access(Machine *machine, const Thread *thread, const Instruction *inst, uint64_t address);
// For each volatile load. A thread that keeps loading one value becomes POLLING.
void record_poll(Thread *thread, uint64_t address, uint64_t value);
bool resume_polling_threads(Machine *machine); // returns whether there were any
_Noreturn void report_grid_deadlock(Machine *machine);

// ---- arithmetic.c

uint64_t extended(uint64_t value, Type type);
double float_from_bits(uint64_t bits, Type type);
// Runs an instruction that touches only registers.
void compute(Thread *thread, const Instruction *inst);

// ---- fast_path.c

// Advances `activation` to its next instruction that has no fast path.
void run_fast_instructions(Activation *activation);

// ---- warp.c

// Runs the instruction that all of a warp's threads are waiting at.
void run_for_warp(Machine *machine, Thread *warp);

// ---- memory.c

// Whether a kernel in this context may touch these bytes. Memory that the driver did not give counts as the device's.
bool device_can_reach(const struct CUctx_st *context, uint64_t address, size_t bytes);
