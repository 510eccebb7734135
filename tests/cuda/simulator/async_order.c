// Checks that each access to shared memory is ordered with the asynchronous accesses to the same bytes.
#include "tests/cuda/simulator/async.h"

static uint32_t get_published_count(const Machine *machine, const EventCounter *counter) {
    return counter->phase == machine->phase ? counter->published_count : counter->count;
}

void set_event_count(const Machine *machine, EventCounter *counter, uint32_t count) {
    if (count > counter->count)
        *counter = (EventCounter){count, get_published_count(machine, counter), machine->phase};
}

static void join_counts(uint32_t *counts, const uint32_t *others, int length) {
    for (int i = 0; i < length; i++)
        counts[i] = others[i] > counts[i] ? others[i] : counts[i];
}

void join_clocks(VectorClock *clock, const VectorClock *other) {
    join_counts(clock->wgmma_groups, other->wgmma_groups, MAX_WARPS);
    join_counts(clock->mbarrier_phases, other->mbarrier_phases, MAX_MBARRIERS);
}

static void check_copy_completed(Machine *machine, const Thread *thread, size_t offset) {
    if (machine->async->bytes[offset].has_pending_copy)
        fault(machine, thread, "shared memory is accessed before cp.async.wait_group has completed a copy to it");
}

static void check_tma_completed(Machine *machine, const Thread *thread, const SharedChunk *chunk) {
    const AsyncState *state = machine->async;
    if (chunk->tma_phase > state->threads[thread->index].clock.mbarrier_phases[chunk->tma_mbarrier] &&
        chunk->tma_phase > get_published_count(machine, &state->mbarriers[chunk->tma_mbarrier].observed_phases))
        fault(machine, thread, "shared memory is accessed without a wait for the mbarrier of a TMA copy to it");
}

static void check_wgmma_completed(Machine *machine, const Thread *thread, const SharedChunk *chunk) {
    const AsyncState *state = machine->async;
    for (int w = 0; state->registers && w < machine->thread_count / WARP; w++)
        if (chunk->wgmma_groups[w] > state->threads[thread->index].clock.wgmma_groups[w] &&
            chunk->wgmma_groups[w] > get_published_count(machine, &state->warps[w].completed_groups))
            fault(machine, thread, "shared memory is overwritten while a wgmma may still read it");
}

void check_generic_access(Machine *machine, const Thread *thread, size_t offset, size_t byte_count, bool is_write) {
    AsyncState *state = machine->async;
    for (size_t c = offset / CHUNK_BYTES; c * CHUNK_BYTES < offset + byte_count; c++) {
        check_tma_completed(machine, thread, &state->chunks[c]);
        if (is_write)
            check_wgmma_completed(machine, thread, &state->chunks[c]);
    }
    for (size_t i = offset; i < offset + byte_count; i++) {
        check_copy_completed(machine, thread, i);
        if (is_write)
            state->bytes[i] =
                (SharedByte){state->threads[thread->index].proxy_fences.count + 1, (int16_t)thread->index, false};
    }
}

static void check_async_proxy_access(Machine *machine, const Thread *thread, size_t offset, size_t byte_count) {
    if (offset + byte_count > machine->shared_bytes)
        fault(machine, thread, "an address is outside the block's shared memory");
    check_tma_completed(machine, thread, &machine->async->chunks[offset / CHUNK_BYTES]);
    for (size_t i = offset; i < offset + byte_count; i++)
        check_copy_completed(machine, thread, i);
}

void check_async_proxy_read(Machine *machine, const Thread *thread, size_t offset, size_t byte_count) {
    const AsyncState *state = machine->async;
    check_async_proxy_access(machine, thread, offset, byte_count);
    for (const SharedByte *byte = state->bytes + offset; byte < state->bytes + offset + byte_count; byte++)
        if (byte->next_proxy_fence > get_published_count(machine, &state->threads[byte->writer].proxy_fences))
            fault(machine, thread, "the async proxy reads a write that no fence.proxy.async and barrier have followed");
}

void check_async_proxy_write(Machine *machine, const Thread *thread, size_t offset) {
    check_async_proxy_read(machine, thread, offset, CHUNK_BYTES); // an earlier generic write needs the same fence
    check_wgmma_completed(machine, thread, &machine->async->chunks[offset / CHUNK_BYTES]);
    for (const Trace *byte = machine->traces + offset; byte < machine->traces + offset + CHUNK_BYTES; byte++)
        if (byte->read_in == machine->phase)
            fault(machine, thread, "TMA overwrites shared memory that a thread has read since the last barrier");
}
