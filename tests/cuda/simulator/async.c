// Decodes and dispatches the asynchronous instructions, and owns their state for each block.
#include "tests/cuda/simulator/async.h"

#include "tests/cuda/simulator/driver.h"

#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>

bool decode_async_mnemonic(const char *mnemonic, Instruction *inst) {
    static const struct {
        const char *pattern;
        AsyncKind kind;
    } FORMS[] = {
        {"cp.async.c[ag].shared.global", ASYNC_COPY},
        {"cp.async.commit_group", ASYNC_COPY_COMMIT},
        {"cp.async.wait_group", ASYNC_COPY_WAIT},
        {"fence.proxy.async", ASYNC_PROXY_FENCE},
        {"fence.proxy.async.shared::cta", ASYNC_PROXY_FENCE},
        {"mbarrier.init.shared::cta.b64", ASYNC_MBARRIER_INIT},
        {"mbarrier.arrive.shared::cta.b64", ASYNC_MBARRIER_ARRIVE},
        {"mbarrier.arrive.expect_tx.shared::cta.b64", ASYNC_MBARRIER_ARRIVE_EXPECT},
        {"mbarrier.try_wait.parity.shared::cta.b64", ASYNC_MBARRIER_WAIT},
        {"cp.async.bulk.tensor.[1-5]d.shared::cluster.global.mbarrier::complete_tx::bytes", ASYNC_TENSOR_COPY},
        {"wgmma.mma_async.sync.aligned.m64n*k16.f32.bf16.bf16", ASYNC_WGMMA},
        {"wgmma.mma_async.sync.aligned.m64n*k16.f32.f16.f16", ASYNC_WGMMA},
        {"wgmma.fence.sync.aligned", ASYNC_WGMMA_FENCE},
        {"wgmma.commit_group.sync.aligned", ASYNC_WGMMA_COMMIT},
        {"wgmma.wait_group.sync.aligned", ASYNC_WGMMA_WAIT},
        {"setmaxnreg.[id][ne]c.sync.aligned.u32", ASYNC_SET_MAX_REGISTERS},
    };
    for (size_t i = 0; i < sizeof FORMS / sizeof *FORMS; i++) {
        if (*mnemonic == *FORMS[i].pattern && fnmatch(FORMS[i].pattern, mnemonic, 0) == 0) {
            inst->opcode = OP_async;
            inst->async_kind = FORMS[i].kind;
            inst->mnemonic = mnemonic;
            inst->source_type = (Type){strstr(mnemonic, "bf16") ? BRAIN_FLOAT : FLOAT, 16};
            return true;
        }
    }
    return false;
}

// Whether `kernel` has an asynchronous instruction of `first_kind` or a later kind.
static bool has_async_instruction(const Function *kernel, AsyncKind first_kind) {
    for (int i = 0; i < kernel->instruction_count; i++)
        if (kernel->instructions[i].opcode == OP_async && kernel->instructions[i].async_kind >= (int)first_kind)
            return true;
    return false;
}

void free_async_state(Machine *machine) {
    AsyncState *state = machine->async;
    if (!state)
        return;
    for (int t = 0; t < machine->thread_count; t++)
        free(state->threads[t].copies);
    free(state->threads);
    free(state->bytes);
    free(state->chunks);
    free(state->registers);
    free(state);
    machine->async = NULL;
}

void begin_async_block(Machine *machine) {
    if (!has_async_instruction(machine->kernel, ASYNC_COPY))
        return;
    AsyncState *state = machine->async = allocate_zeros(sizeof *state);
    state->threads = allocate_zeros(machine->thread_count * sizeof *state->threads);
    state->bytes = allocate_zeros((machine->shared_bytes + 1) * sizeof *state->bytes);
    state->chunks = allocate_zeros((machine->shared_bytes / CHUNK_BYTES + 1) * sizeof *state->chunks);
    if (has_async_instruction(machine->kernel, ASYNC_WGMMA))
        state->registers =
            allocate_zeros((size_t)machine->thread_count * machine->kernel->register_count * sizeof *state->registers);
}

void end_async_block(Machine *machine) {
    const AsyncState *state = machine->async;
    for (int t = 0; state && t < machine->thread_count; t++) {
        const AsyncWarp *warp = &state->warps[t / WARP];
        if (state->threads[t].copy_count || warp->last_issued_group > warp->completed_groups.count)
            fault(machine, &machine->threads[t], "a thread exits with a cp.async or a wgmma in flight");
        if (warp->instruction_hash != state->warps[t / WARP ^ 1].instruction_hash ||
            warp->instruction_hash != state->warps[t / WARP ^ 2].instruction_hash)
            fault(machine, &machine->threads[t], "the warps of a warpgroup differ in their wgmma instructions");
    }
    free_async_state(machine);
}

void run_async_instruction(Machine *machine, Thread *thread, const Instruction *inst) {
    if (!machine->async || thread->depth)
        fault(machine, thread, "the simulator runs asynchronous instructions only in a kernel's own body");
    if (inst->async_kind == ASYNC_COPY || inst->async_kind == ASYNC_TENSOR_COPY)
        require_grid_dependency_wait(machine, thread, "a dependent launch copies memory before griddepcontrol.wait");
    AsyncThread *state = &machine->async->threads[thread->index];
    uint32_t values[3] = {0};
    for (int i = 0; i < inst->operand_count && i < 3; i++)
        values[i] = (uint32_t)value_of(thread, inst->operands[i]);
    switch (inst->async_kind) {
    case ASYNC_COPY: issue_copy(machine, thread, inst); break;
    case ASYNC_COPY_COMMIT: state->committed_copy_groups++; break;
    case ASYNC_COPY_WAIT: wait_for_copies(machine, thread, values[0]); break;
    case ASYNC_PROXY_FENCE: set_event_count(machine, &state->proxy_fences, state->proxy_fences.count + 1); break;
    case ASYNC_MBARRIER_INIT: init_mbarrier(machine, thread, values[0], (int)values[1]); break;
    case ASYNC_MBARRIER_ARRIVE:
        if (inst->operand_count > 2)
            fault(machine, thread, "the simulator has no mbarrier.arrive with a count");
        arrive_at_mbarrier(machine, thread, values[1], 0);
        break;
    case ASYNC_MBARRIER_ARRIVE_EXPECT: arrive_at_mbarrier(machine, thread, values[1], (int)values[2]); break;
    case ASYNC_MBARRIER_WAIT: wait_for_mbarrier(machine, thread, inst); break;
    case ASYNC_TENSOR_COPY: issue_tensor_copy(machine, thread, inst); break;
    default: thread->state = AT_WARP;
    }
}
