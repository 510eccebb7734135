// The instructions that a warp runs as one. The layouts are those of the PTX manual's sections on each.
#include "tests/cuda/simulator/async.h"
#include "tests/cuda/simulator/counters.h"

#include <math.h>
#include <string.h>

static void set(Thread *thread, Operand operand, uint64_t value) {
    thread->now.registers[operand.index] = value;
}

// shfl.sync.idx.b32 d[|p], a, lane, limits, members
static void shuffle(Machine *machine, Thread *warp, const Instruction *inst) {
    const Operand *in = inst->operands + inst->first_count;
    uint64_t values[WARP];
    for (int lane = 0; lane < WARP; lane++) {
        if ((uint32_t)value_of(&warp[lane], in[2]) != WARP - 1 || (uint32_t)value_of(&warp[lane], in[3]) != UINT32_MAX)
            fault(machine, &warp[lane], "the simulator shuffles only whole warps");
        values[lane] = value_of(&warp[value_of(&warp[lane], in[1]) % WARP], in[0]);
    }
    for (int lane = 0; lane < WARP; lane++) {
        set(&warp[lane], inst->operands[0], values[lane]);
        if (inst->first_count > 1)
            set(&warp[lane], inst->operands[1], 1);
    }
}

// vote.sync.ballot.b32 d, predicate, members
static void collect_ballot(Machine *machine, Thread *warp, const Instruction *inst) {
    uint64_t ballot = 0;
    for (int lane = 0; lane < WARP; lane++) {
        if (!HAS(inst, ballot) || (uint32_t)value_of(&warp[lane], inst->operands[2]) != UINT32_MAX)
            fault(machine, &warp[lane], "the simulator supports only ballots of whole warps");
        ballot |= (value_of(&warp[lane], inst->operands[1]) & 1) << lane;
    }
    for (int lane = 0; lane < WARP; lane++)
        set(&warp[lane], inst->operands[0], ballot);
}

// Threads 8m to 8m + 7 give the rows of matrix m. Each four threads then get one row, or one column.
static void load_matrices(Machine *machine, Thread *warp, const Instruction *inst) {
    int count = inst->first_count;
    uint16_t rows[WARP][8];
    for (int row = 0; row < 8 * count; row++)
        memcpy(rows[row],
               reach(machine, &warp[row], inst, value_of(&warp[row], inst->operands[count]), sizeof rows[row], false),
               sizeof rows[row]);
    for (int m = 0; m < count; m++) {
        for (int lane = 0; lane < WARP; lane++) {
            int row = lane / 4, column = lane % 4 * 2;
            uint32_t low = HAS(inst, trans) ? rows[8 * m + column][row] : rows[8 * m + row][column];
            uint32_t high = HAS(inst, trans) ? rows[8 * m + column + 1][row] : rows[8 * m + row][column + 1];
            set(&warp[lane], inst->operands[m], low | high << 16);
        }
    }
}

// Element i of a fragment of halves, which is in these registers.
static float half_of(const Thread *thread, const Instruction *inst, const Operand *registers, int i) {
    return (float)float_from_bits(value_of(thread, registers[i / 2]) >> i % 2 * 16, inst->source_type);
}

// mma.sync.aligned.m16n8k16.row.col.f32.T.T.f32 d[4], a[4], b[2], c[4]
static void multiply(Thread *warp, const Instruction *inst) {
    const Operand *d = inst->operands, *a = d + 4, *b = a + 4, *c = b + 2;
    float left[16][16], right[16][8];
    for (int lane = 0; lane < WARP; lane++) {
        int group = lane / 4, member = lane % 4;
        for (int i = 0; i < 8; i++)
            left[group + (i < 2 || (i >= 4 && i < 6) ? 0 : 8)][member * 2 + (i & 1) + (i < 4 ? 0 : 8)] =
                half_of(&warp[lane], inst, a, i);
        for (int i = 0; i < 4; i++)
            right[member * 2 + (i & 1) + (i < 2 ? 0 : 8)][group] = half_of(&warp[lane], inst, b, i);
    }
    for (int lane = 0; lane < WARP; lane++) {
        uint32_t results[4];
        for (int i = 0; i < 4; i++) {
            double sum = float_from_bits(value_of(&warp[lane], c[i]), inst->type);
            for (int k = 0; k < 16; k++)
                sum += (double)left[lane / 4 + (i < 2 ? 0 : 8)][k] * right[k][lane % 4 * 2 + (i & 1)];
            memcpy(&results[i], &(float){(float)sum}, sizeof(float));
        }
        for (int i = 0; i < 4; i++)
            set(&warp[lane], d[i], results[i]);
    }
}

static void pass_warp_barrier(Thread *warp) {
    for (int lane = 0; lane < WARP; lane++)
        warp[lane].warp_phase++;
}

void run_for_warp(Machine *machine, Thread *warp) {
    const Instruction *inst = &warp->now.next[-1];
    if (machine->counters && inst->opcode == OP_mma)
        count_tensor_instruction(machine->counters, 2L * 16 * 8 * 16);
    if (inst->opcode == OP_bar)
        pass_warp_barrier(warp);
    else if (inst->opcode == OP_shfl)
        shuffle(machine, warp, inst);
    else if (inst->opcode == OP_vote)
        collect_ballot(machine, warp, inst);
    else if (inst->opcode == OP_async)
        run_warpgroup_instruction(machine, warp, inst);
    else if (inst->opcode == OP_ldmatrix)
        load_matrices(machine, warp, inst);
    else
        multiply(warp, inst);
}
