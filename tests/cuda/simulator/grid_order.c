// The ordering rules between kernels, in a dependent launch, and between blocks, at a grid barrier.
//
// The previous kernel may access any memory until griddepcontrol.wait returns, so the rules don't depend on addresses.
#include "tests/cuda/simulator/machine.h"

#include <stdlib.h>
#include <string.h>

enum { MAX_POLL_REPEATS = 64 }; // more equal loads than this are taken for a spin loop

void run_grid_dependency_control(Machine *machine, Thread *thread, const Instruction *inst) {
    if (strcmp(inst->mnemonic, "wait") == 0)
        thread->may_overlap = false;
    else if (strcmp(inst->mnemonic, "launch_dependents") != 0)
        fault(machine, thread, "a griddepcontrol has an unknown action");
}

void require_grid_dependency_wait(Machine *machine, const Thread *thread, const char *problem) {
    if (thread->may_overlap)
        fault(machine, thread, problem);
}

static bool is_in_module_variable(const Module *module, uint64_t address) {
    for (const Variable *variable = module->variables; variable < module->variables + module->variable_count;
         variable++)
        if (address - (uintptr_t)variable->bytes < variable->count)
            return true;
    return false;
}

// ld.global.nc needs memory that nothing writes while the kernel runs, and ptxas may move it above the wait.
void check_global_access(Machine *machine, const Thread *thread, const Instruction *inst, uint64_t address) {
    if (!(thread->may_overlap || HAS(inst, nc)) || inst->modifiers & (WITH(param) | WITH(local) | WITH(const)) ||
        is_in_module_variable(machine->kernel->module, address))
        return;
    require_grid_dependency_wait(machine, thread, "a dependent launch accesses memory before griddepcontrol.wait");
    fault(machine, thread, "a dependent launch has a non-coherent load, which may precede griddepcontrol.wait");
}

void record_poll(Thread *thread, uint64_t address, uint64_t value) {
    bool is_repeat = thread->poll.address == address && thread->poll.value == value;
    thread->poll.address = address;
    thread->poll.value = value;
    thread->poll.repeat_count = is_repeat ? thread->poll.repeat_count + 1 : 0;
    if (thread->poll.repeat_count == MAX_POLL_REPEATS)
        thread->state = POLLING;
}

bool resume_polling_threads(Machine *machine) {
    bool has_resumed = false;
    for (Thread *thread = machine->threads; thread < machine->threads + machine->thread_count; thread++) {
        if (thread->state == POLLING) {
            thread->state = RUNNING;
            thread->poll.repeat_count = 0;
            has_resumed = true;
        }
    }
    return has_resumed;
}

void report_grid_deadlock(Machine *machine) {
    for (const Thread *thread = machine->threads; thread < machine->threads + machine->thread_count; thread++)
        if (thread->state == POLLING)
            fault(machine, thread,
                  machine->mode.is_cooperative
                      ? "deadlock: every block waits for a value that none writes"
                      : "deadlock: a block waits for one that may not be resident, as the launch is not cooperative");
    abort();
}
