// Running a kernel: blocks and threads in an order that changes each time, with every access checked.
#include "tests/cuda/simulator/machine.h"

#include "tests/cuda/simulator/async.h"
#include "tests/cuda/simulator/counters.h"
#include "tests/cuda/simulator/driver.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { POISON = 0xFF, WINDOW_BYTES = 1 << 24 }; // a generic address this near to shared memory is taken to be in it

const char *simulator_last_fault;

void fault(Machine *machine, const Thread *thread, const char *problem) {
    simulator_last_fault = problem;
    fprintf(stderr, "simulated GPU: %s, in thread %d of block %" PRIu64 " of %s, at line %d of the PTX\n", problem,
            thread->index, machine->block, machine->kernel->name, thread->now.next[-1].line);
    longjmp(*machine->on_fault, 1);
}

// ---- Memory

// Whether an access by thread `other` in its `warp_phase` is ordered before that of `thread`, without a block's
// barrier.
static bool is_ordered_in_warp(const Thread *thread, int other, uint16_t warp_phase) {
    return other == thread->index ||
           (other >= 0 && other / WARP == thread->index / WARP && warp_phase != thread->warp_phase);
}

static void trace(Machine *machine, const Thread *thread, Trace *byte, bool writes) {
    bool was_read =
        byte->read_in == machine->phase && !is_ordered_in_warp(thread, byte->reader, byte->reader_warp_phase);
    if ((byte->written_in == machine->phase && !is_ordered_in_warp(thread, byte->writer, byte->writer_warp_phase)) ||
        (writes && was_read))
        fault(machine, thread, "two threads race for shared memory, with no barrier between");
    if (writes) {
        byte->written_in = machine->phase;
        byte->writer = (int16_t)thread->index;
        byte->writer_warp_phase = thread->warp_phase;
    } else {
        byte->read_in = machine->phase;
        byte->reader = (int16_t)(was_read ? -1 : thread->index);
        byte->reader_warp_phase = thread->warp_phase;
    }
}

void record_shared_access(Machine *machine, const Thread *thread, size_t offset, size_t bytes, bool writes) {
    if (machine->async)
        check_generic_access(machine, thread, offset, bytes, writes);
    for (size_t i = 0; i < bytes; i++)
        trace(machine, thread, &machine->traces[offset + i], writes);
}

void *reach(Machine *machine, const Thread *thread, const Instruction *inst, uint64_t address, size_t bytes,
            bool writes) {
    uint64_t offset = HAS(inst, shared) ? (uint32_t)address : address - (uintptr_t)machine->shared;
    if (address % bytes)
        fault(machine, thread, "an address is misaligned");
    if (machine->counters && !(inst->modifiers & (WITH(param) | WITH(local) | WITH(const))))
        count_access(machine->counters, thread, offset < WINDOW_BYTES ? offset : address, bytes, offset < WINDOW_BYTES,
                     writes);
    if (!HAS(inst, shared) && offset >= WINDOW_BYTES) {
        if (!device_can_reach(machine->kernel->module->context, address, bytes))
            fault(machine, thread, "an address is outside the device's memory");
        if (machine->mode.is_dependent)
            check_global_access(machine, thread, inst, address);
        machine->write_count += writes;
        return (void *)address; // NOLINT(performance-no-int-to-ptr)
    }
    if (offset + bytes > machine->shared_bytes || HAS(inst, global))
        fault(machine, thread, "an address is outside the block's shared memory");
    if (inst->opcode != OP_atom && inst->opcode != OP_red)
        record_shared_access(machine, thread, offset, bytes, writes);
    return machine->shared + offset;
}

static void load(Machine *machine, Thread *thread, const Instruction *inst) {
    size_t count = inst->first_count, bytes = inst->type.bits / 8;
    const char *source = reach(machine, thread, inst, value_of(thread, inst->operands[count]), count * bytes, false);
    for (size_t i = 0; i < count; i++) {
        uint64_t value = 0;
        memcpy(&value, source + i * bytes, bytes);
        thread->now.registers[inst->operands[i].index] = extended(value, inst->type);
    }
    if (HAS(inst, volatile))
        record_poll(thread, (uintptr_t)source, thread->now.registers[inst->operands[0].index]);
}

static void store(Machine *machine, Thread *thread, const Instruction *inst) {
    size_t count = inst->operand_count - 1, bytes = inst->type.bits / 8;
    char *target = reach(machine, thread, inst, value_of(thread, inst->operands[0]), count * bytes, true);
    for (size_t i = 0; i < count; i++)
        memcpy(target + i * bytes, &(uint64_t){value_of(thread, inst->operands[1 + i])}, bytes);
}

static void update(Machine *machine, Thread *thread, const Instruction *inst) {
    size_t bytes = inst->type.bits / 8;
    const Operand *inputs = inst->operands + (inst->opcode == OP_atom); // red has no result
    void *pointer = reach(machine, thread, inst, value_of(thread, inputs[0]), bytes, true);
    uint64_t old = 0, operand = extended(value_of(thread, inputs[1]), inst->type);
    memcpy(&old, pointer, bytes);
    old = extended(old, inst->type);
    uint64_t updated = HAS(inst, add) ? old + operand : (int64_t)old > (int64_t)operand ? old : operand;
    memcpy(pointer, &updated, bytes);
    if (inst->opcode == OP_atom)
        thread->now.registers[inst->operands[0].index] = old;
}

static void convert_address(const Machine *machine, Thread *thread, const Instruction *inst) {
    uint64_t base = HAS(inst, shared) ? (uintptr_t)machine->shared : 0;
    thread->now.registers[inst->operands[0].index] =
        value_of(thread, inst->operands[1]) + (HAS(inst, to) ? -base : base);
}

// ---- Calls. A function's frame follows its registers, and a callee's registers follow that.

static size_t activation_words(const Function *function) {
    return ((function->register_count + 1) & -2) + function->frame_bytes / sizeof(uint64_t);
}

static Activation activate(const Function *function, uint64_t *registers) {
    registers[REGISTER_FRAME] = (uintptr_t)(registers + ((function->register_count + 1) & -2));
    registers[REGISTER_ZERO] = 0;
    registers[REGISTER_TRUE] = 1;
    return (Activation){function, function->instructions, registers};
}

static void *in_frame(const Activation *activation, uint64_t offset) {
    return (void *)(activation->registers[REGISTER_FRAME] + offset); // NOLINT(performance-no-int-to-ptr)
}

static void call(Machine *machine, Thread *thread, const Instruction *inst) {
    const Function *callee = &machine->kernel->module->functions[inst->target];
    if (thread->depth == DEEPEST_CALL || callee->parameter_count != inst->operand_count)
        fault(machine, thread, "the simulator can't make this call");
    const Activation *caller = memcpy(&thread->callers[thread->depth++], &thread->now, sizeof thread->now);
    thread->now = activate(callee, caller->registers + activation_words(caller->function));
    for (int i = 0; i < inst->operand_count; i++)
        memcpy(in_frame(&thread->now, callee->parameters[i].offset), in_frame(caller, inst->operands[i].number),
               callee->parameters[i].bytes);
}

static void leave(Machine *machine, Thread *thread) {
    if (thread->depth == 0) {
        require_grid_dependency_wait(machine, thread, "a dependent launch exits before griddepcontrol.wait");
        thread->state = FINISHED;
        return;
    }
    Activation callee = thread->now;
    thread->now = thread->callers[--thread->depth];
    const Instruction *inst = &thread->now.next[-1];
    if (inst->operand_count)
        memcpy(in_frame(&thread->now, inst->operands[0].number), in_frame(&callee, 0),
               callee.function->parameters[0].bytes);
}

// ---- Threads

static void run_thread(Machine *machine, Thread *thread) {
    bool observes_each_instruction = machine->counters || (machine->async && machine->async->registers);
    while (thread->state == RUNNING) {
        if (!observes_each_instruction)
            run_fast_instructions(&thread->now);
        const Instruction *inst = thread->now.next++;
        if (__builtin_expect(machine->counters != NULL, false))
            count_instruction(machine->counters, thread, inst);
        if ((thread->now.registers[inst->predicate] & 1) == inst->is_negated)
            continue;
        if (machine->async && machine->async->registers)
            check_register_use(machine, thread, inst);
        switch (inst->opcode) {
        case OP_async: run_async_instruction(machine, thread, inst); break;
        case OP_ld: load(machine, thread, inst); break;
        case OP_st: store(machine, thread, inst); break;
        case OP_red:
        case OP_atom: update(machine, thread, inst); break;
        case OP_cvta: convert_address(machine, thread, inst); break;
        case OP_bra: thread->now.next = &thread->now.function->instructions[inst->target]; break;
        case OP_call: call(machine, thread, inst); break;
        case OP_ret: leave(machine, thread); break;
        case OP_griddepcontrol: run_grid_dependency_control(machine, thread, inst); break;
        case OP_bar: thread->state = HAS(inst, warp) ? AT_WARP : AT_BARRIER; break;
        case OP_shfl:
        case OP_vote:
        case OP_ldmatrix:
        case OP_mma: thread->state = AT_WARP; break;
        default: compute(thread, inst);
        }
    }
}

// A shuffled order of the numbers below `count`: a prime stride from some start.
typedef struct Order {
    uint64_t start, stride, count;
} Order;

static Order new_order(uint64_t count) {
    static const uint64_t primes[] = {2147483659, 2147483693, 2147483713, 2147483743,
                                      2147483777, 2147483783, 2147483813};
    static uint64_t state; // the driver's lock guards it
    state = state * 6364136223846793005 + 1442695040888963407;
    return (Order){state >> 33, primes[(state >> 20) % (sizeof primes / sizeof *primes)], count};
}

static uint64_t in_order(Order order, uint64_t i) {
    return (order.start + i * order.stride) % order.count;
}

// Those that go on together must all have come to one place.
static void release(Machine *machine, Thread *threads, int count, unsigned state) {
    for (int i = 0; i < count; i++)
        if (threads[i].state != state || threads[i].now.next != threads[0].now.next)
            fault(machine, &threads[i],
                  state == AT_BARRIER ? "not all of a block reaches a barrier"
                                      : "not all of a warp reaches an instruction that needs it");
    for (int i = 0; i < count; i++)
        threads[i].state = RUNNING;
}

static bool any_is(const Thread *threads, int count, unsigned state) {
    while (count > 0 && threads[count - 1].state != state)
        count--;
    return count > 0;
}

static void run_warp(Machine *machine, Thread *warp, int count) {
    for (;;) {
        Order lanes = new_order(count);
        for (int i = 0; i < count; i++)
            run_thread(machine, &warp[in_order(lanes, i)]);
        if (!any_is(warp, count, AT_WARP) || any_is(warp, count, AT_MBARRIER) || any_is(warp, count, POLLING))
            return;
        if (count < WARP)
            fault(machine, warp, "part of a warp reaches an instruction that needs a whole one");
        release(machine, warp, count, AT_WARP);
        run_for_warp(machine, warp);
    }
}

// Runs the block until it finishes, and then returns true, or until a thread is POLLING.
static bool run_block(Machine *machine) {
    for (;; machine->phase++) {
        Order warps = new_order((machine->thread_count + WARP - 1) / WARP);
        do {
            for (uint64_t i = 0; i < warps.count; i++) {
                int first = (int)in_order(warps, i) * WARP, rest = machine->thread_count - first;
                run_warp(machine, &machine->threads[first], rest < WARP ? rest : WARP);
            }
            if (any_is(machine->threads, machine->thread_count, POLLING))
                return false;
        } while (resume_mbarrier_waiters(machine));
        if (machine->counters)
            count_barrier(machine->counters);
        if (!any_is(machine->threads, machine->thread_count, AT_BARRIER)) {
            end_async_block(machine);
            return true;
        }
        release(machine, machine->threads, machine->thread_count, AT_BARRIER);
    }
}

static void begin_block(Machine *machine, uint64_t block, unsigned block_count, const void *parameters) {
    const Function *kernel = machine->kernel;
    machine->block = block;
    machine->phase++;
    memset(machine->shared, POISON, machine->shared_bytes);
    for (int t = 0; t < machine->thread_count; t++) {
        uint64_t *registers = machine->stacks + t * machine->stack_words;
        machine->threads[t] =
            (Thread){.index = t, .may_overlap = machine->mode.is_dependent, .now = activate(kernel, registers)};
        memcpy(registers, (uint64_t[]){t, machine->thread_count, block, block_count},
               REGISTER_FRAME * sizeof *registers);
        for (int i = 0, offset = 0; i < kernel->parameter_count; offset += kernel->parameters[i++].bytes)
            memcpy(in_frame(&machine->threads[t].now, kernel->parameters[i].offset), (const char *)parameters + offset,
                   kernel->parameters[i].bytes);
    }
    begin_async_block(machine);
}

// Runs the resident blocks in turn. Without a write to memory, none that is polling can make progress.
static void run_resident_blocks(Machine *machines, unsigned count) {
    for (bool is_first_round = true;; is_first_round = false) {
        Machine *suspended = NULL;
        long write_count = 0;
        for (Machine *machine = machines; machine < machines + count; machine++) {
            machine->write_count = 0;
            if ((is_first_round || resume_polling_threads(machine)) && !run_block(machine))
                suspended = machine;
            write_count += machine->write_count;
        }
        if (!suspended)
            return;
        if (!write_count && !is_first_round)
            report_grid_deadlock(suspended);
    }
}

static bool run_blocks(Machine *machines, unsigned resident_count, unsigned count, const void *parameters) {
    if (setjmp(*machines->on_fault))
        return false;
    Order blocks = new_order(count);
    for (uint64_t first = 0; first < count; first += resident_count) {
        for (unsigned i = 0; i < resident_count; i++)
            begin_block(&machines[i], in_order(blocks, first + i), count, parameters);
        run_resident_blocks(machines, resident_count);
    }
    return true;
}

static void allocate_block_memory(Machine *machine) {
    size_t stack_bytes = machine->thread_count * machine->stack_words * sizeof *machine->stacks;
    machine->threads = calloc(machine->thread_count, sizeof(Thread));
    machine->shared = malloc(WINDOW_BYTES);
    machine->traces = calloc(machine->shared_bytes + 1, sizeof(Trace));
    machine->stacks = malloc(stack_bytes);
    if (!machine->threads || !machine->shared || !machine->traces || !machine->stacks)
        abort();
    memset(machine->stacks, POISON, stack_bytes);
}

static void free_block_memory(Machine *machine) {
    free_async_state(machine);
    free(machine->stacks);
    free(machine->traces);
    free(machine->shared);
    free(machine->threads);
}

// Only a cooperative launch guarantees that blocks are resident together, so any other runs one at a time. The
// counters follow one block, so a cooperative launch has none.
bool run_kernel(const Function *kernel, unsigned blocks, int threads, size_t shared_bytes, const void *parameters,
                LaunchMode mode) {
    jmp_buf on_fault;
    Machine model = {kernel,
                     mode,
                     .thread_count = threads,
                     .stack_words = activation_words(kernel),
                     .shared_bytes = shared_bytes,
                     .on_fault = &on_fault};
    for (const Function *f = kernel->module->functions; f < kernel->module->functions + kernel->module->function_count;
         f++)
        model.stack_words += f->is_kernel ? 0 : activation_words(f);
    model.counters = mode.is_cooperative ? NULL : begin_counting(kernel, blocks, threads, shared_bytes);
    unsigned resident_count = mode.is_cooperative ? blocks : 1;
    Machine *machines = allocate_zeros(resident_count * sizeof *machines);
    for (unsigned i = 0; i < resident_count; i++) {
        machines[i] = model;
        allocate_block_memory(&machines[i]);
    }
    bool is_sound = run_blocks(machines, resident_count, blocks, parameters);
    if (model.counters)
        end_counting(model.counters);
    for (unsigned i = 0; i < resident_count; i++)
        free_block_memory(&machines[i]);
    free(machines);
    return is_sound;
}
