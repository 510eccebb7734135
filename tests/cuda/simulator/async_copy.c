// cp.async: each thread's copies from global to shared memory, which complete in groups.
#include "tests/cuda/simulator/async.h"
#include "tests/cuda/simulator/counters.h"

#include <stdlib.h>
#include <string.h>

static const Instruction SHARED_ACCESS = {.opcode = OP_async, .modifiers = WITH(shared)};

static void append_copy(AsyncThread *state, PendingCopy copy) {
    if (state->copy_count == state->copy_capacity) {
        state->copy_capacity = 2 * state->copy_capacity + 16;
        PendingCopy *copies = realloc(state->copies, state->copy_capacity * sizeof copy);
        if (!copies)
            abort();
        state->copies = copies;
    }
    state->copies[state->copy_count++] = copy;
}

static void set_pending(Machine *machine, const PendingCopy *copy, bool is_pending) {
    for (int i = 0; i < copy->byte_count; i++)
        machine->async->bytes[copy->destination + i].has_pending_copy = is_pending;
}

// cp.async.{ca,cg}.shared.global [destination], [source], byte_count{, source_byte_count}. The rest is zero-filled.
void issue_copy(Machine *machine, Thread *thread, const Instruction *inst) {
    AsyncThread *state = &machine->async->threads[thread->index];
    PendingCopy copy = {state->committed_copy_groups + 1, (uint32_t)value_of(thread, inst->operands[0]),
                        (int)value_of(thread, inst->operands[2]),
                        (int)value_of(thread, inst->operands[inst->operand_count - 1]), NULL};
    uint64_t source = value_of(thread, inst->operands[1]);
    bool is_valid_size =
        copy.byte_count == 16 || ((copy.byte_count == 4 || copy.byte_count == 8) && strstr(inst->mnemonic, ".ca."));
    if (!is_valid_size || copy.source_byte_count < 0 || copy.source_byte_count > copy.byte_count)
        fault(machine, thread, "a cp.async has an invalid size");
    if (source % copy.byte_count)
        fault(machine, thread, "an address is misaligned");
    if (copy.source_byte_count && !device_can_reach(machine->kernel->module->context, source, copy.source_byte_count))
        fault(machine, thread, "an address is outside the device's memory");
    if (machine->counters && copy.source_byte_count)
        count_access(machine->counters, thread, source, copy.source_byte_count, false, false);
    copy.source = (const void *)source; // NOLINT(performance-no-int-to-ptr)
    void *destination = reach(machine, thread, &SHARED_ACCESS, copy.destination, copy.byte_count, true);
    memset(destination, 0, copy.byte_count);
    if (copy.source_byte_count)
        memcpy(destination, copy.source, copy.source_byte_count);
    set_pending(machine, &copy, true);
    append_copy(state, copy);
}

// A completed copy counts as a write by its thread at the wait, so other threads need a barrier after that.
void wait_for_copies(Machine *machine, Thread *thread, uint32_t max_pending_groups) {
    AsyncThread *state = &machine->async->threads[thread->index];
    int remaining_count = 0;
    for (const PendingCopy *copy = state->copies; copy && copy < state->copies + state->copy_count; copy++) {
        if (copy->group + max_pending_groups > state->committed_copy_groups) {
            state->copies[remaining_count++] = *copy;
            continue;
        }
        set_pending(machine, copy, false);
        record_shared_access(machine, thread, copy->destination, copy->byte_count, true);
        const void *destination = machine->shared + copy->destination;
        if (copy->source_byte_count && memcmp(destination, copy->source, copy->source_byte_count) != 0)
            fault(machine, thread, "the source of a cp.async is overwritten while the copy is in flight");
    }
    state->copy_count = remaining_count;
}
