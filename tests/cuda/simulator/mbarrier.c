// mbarrier objects. A phase completes when its pending arrivals and its pending bytes are both zero.
#include "tests/cuda/simulator/async.h"

enum { MAX_COUNT = (1 << 20) - 1 }; // of arrivals, and of bytes

// Using an mbarrier counts as a read of it, so that a barrier must follow its initialization.
static Mbarrier *access_mbarrier(Machine *machine, const Thread *thread, uint32_t address, bool is_write) {
    AsyncState *state = machine->async;
    reach(machine, thread, &(Instruction){.opcode = OP_async, .modifiers = WITH(shared)}, address, 8, is_write);
    for (int i = 0; i < state->mbarrier_count; i++)
        if (state->mbarriers[i].address == address)
            return &state->mbarriers[i];
    return NULL;
}

void init_mbarrier(Machine *machine, const Thread *thread, uint32_t address, int arrival_count) {
    AsyncState *state = machine->async;
    if (access_mbarrier(machine, thread, address, true) || arrival_count < 1 || arrival_count > MAX_COUNT)
        fault(machine, thread, "an mbarrier is initialized twice, or with an invalid count");
    if (state->mbarrier_count == MAX_MBARRIERS)
        fault(machine, thread, "the block has more mbarriers than the simulator supports");
    state->mbarriers[state->mbarrier_count++] = (Mbarrier){address, arrival_count, .pending_arrivals = arrival_count};
}

Mbarrier *find_mbarrier(Machine *machine, const Thread *thread, uint32_t address) {
    Mbarrier *mbarrier = access_mbarrier(machine, thread, address, false);
    if (!mbarrier)
        fault(machine, thread, "an mbarrier is used before its initialization");
    return mbarrier;
}

void complete_mbarrier_bytes(Mbarrier *mbarrier, int byte_count) {
    mbarrier->pending_bytes -= byte_count;
    if (mbarrier->pending_arrivals || mbarrier->pending_bytes)
        return;
    mbarrier->completed_phases++;
    mbarrier->pending_arrivals = mbarrier->arrival_count;
    mbarrier->completed_clock = mbarrier->arrived_clock;
}

void arrive_at_mbarrier(Machine *machine, const Thread *thread, uint32_t address, int expected_bytes) {
    Mbarrier *mbarrier = find_mbarrier(machine, thread, address);
    if (mbarrier->pending_arrivals-- == 0 || expected_bytes < 0 || expected_bytes > MAX_COUNT)
        fault(machine, thread, "an mbarrier gets too many arrivals, or an invalid byte count");
    join_clocks(&mbarrier->arrived_clock, &machine->async->threads[thread->index].clock);
    complete_mbarrier_bytes(mbarrier, -expected_bytes);
}

// mbarrier.try_wait.parity is_complete, [address], parity. Returns NULL if the phase with `parity` is the current one.
static Mbarrier *test_mbarrier(Machine *machine, const Thread *thread, const Instruction *inst) {
    Mbarrier *mbarrier = find_mbarrier(machine, thread, (uint32_t)value_of(thread, inst->operands[1]));
    return (mbarrier->completed_phases ^ value_of(thread, inst->operands[2])) & 1 ? mbarrier : NULL;
}

// It never times out: the thread is suspended, and runs the instruction again when it resumes.
void wait_for_mbarrier(Machine *machine, Thread *thread, const Instruction *inst) {
    Mbarrier *mbarrier = test_mbarrier(machine, thread, inst);
    if (!mbarrier) {
        thread->state = AT_MBARRIER;
        return;
    }
    VectorClock *clock = &machine->async->threads[thread->index].clock;
    join_clocks(clock, &mbarrier->completed_clock);
    clock->mbarrier_phases[mbarrier - machine->async->mbarriers] = mbarrier->completed_phases;
    set_event_count(machine, &mbarrier->observed_phases, mbarrier->completed_phases);
    thread->now.registers[inst->operands[0].index] = 1;
}

bool resume_mbarrier_waiters(Machine *machine) {
    const Thread *blocked = NULL;
    bool has_resumed = false;
    for (Thread *thread = machine->threads; machine->async && thread < machine->threads + machine->thread_count;
         thread++) {
        if (thread->state != AT_MBARRIER)
            continue;
        if (test_mbarrier(machine, thread, thread->now.next - 1)) {
            thread->now.next--;
            thread->state = RUNNING;
            has_resumed = true;
        } else {
            blocked = thread;
        }
    }
    if (blocked && !has_resumed)
        fault(machine, blocked, "deadlock: a thread waits for an mbarrier phase that never completes");
    return has_resumed;
}
