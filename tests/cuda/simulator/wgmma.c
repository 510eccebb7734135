// wgmma on 16-bit operands. Each warp of a warpgroup issues and completes its 16 rows independently of the others.
#include "tests/cuda/simulator/async.h"
#include "tests/cuda/simulator/counters.h"

#include <stdlib.h>
#include <string.h>

enum { TILE_M = 64, MAX_TILE_N = 256, TILE_K = 16, WARP_ROWS = 16, CHUNK_ELEMENTS = 8 };

// ---- Registers

static RegisterState *get_register_state(const Machine *machine, const Thread *thread, Operand operand) {
    return &machine->async->registers[(size_t)thread->index * machine->kernel->register_count + operand.index];
}

// A move between registers only renames a value, and ptxas removes it, so it carries the state along.
void check_register_use(Machine *machine, const Thread *thread, const Instruction *inst) {
    if (thread->depth || (inst->opcode == OP_async && inst->async_kind == ASYNC_WGMMA))
        return;
    if (inst->opcode == OP_mov && inst->operand_count == 2 && inst->operands[1].index >= FIRST_REGISTER) {
        *get_register_state(machine, thread, inst->operands[0]) =
            *get_register_state(machine, thread, inst->operands[1]);
        return;
    }
    const AsyncWarp *warp = &machine->async->warps[thread->index / WARP];
    for (int i = 0; i < inst->operand_count; i++) {
        RegisterState *state = get_register_state(machine, thread, inst->operands[i]);
        if (state->wgmma_group > warp->completed_groups.count)
            fault(machine, thread, "a register of a wgmma is used before wgmma.wait_group has completed it");
        if (i < inst->first_count)
            state->next_wgmma_fence = warp->fence_count + 1;
    }
}

static void acquire_registers(Machine *machine, const Thread *warp, const Operand *operands, int count) {
    const AsyncWarp *state = &machine->async->warps[warp->index / WARP];
    for (const Thread *thread = warp; thread < warp + WARP; thread++) {
        for (int i = 0; i < count; i++) {
            RegisterState *reg = get_register_state(machine, thread, operands[i]);
            if (state->fence_count == 0 || reg->next_wgmma_fence > state->fence_count)
                fault(machine, thread, "a wgmma uses a register with no wgmma.fence after its last write");
            reg->wgmma_group = state->committed_groups + 1;
        }
    }
}

// ---- Operands in shared memory

typedef struct MatrixDescriptor {
    uint32_t start, leading_offset, stride_offset; // in bytes
    int swizzle_width;                             // CHUNK_BYTES for none
} MatrixDescriptor;

static MatrixDescriptor decode_descriptor(Machine *machine, const Thread *warp, Operand operand) {
    static const int SWIZZLE_WIDTHS[] = {CHUNK_BYTES, 128, 64, 32};
    uint64_t bits = value_of(warp, operand), field = 0x3FFF;
    for (int lane = 1; lane < WARP; lane++)
        if (value_of(&warp[lane], operand) != bits)
            fault(machine, &warp[lane], "the threads of a warp differ in a wgmma descriptor");
    if (bits & ~(field | field << 16 | field << 32 | UINT64_C(3) << 62))
        fault(machine, warp, "a wgmma descriptor has a base offset or a reserved bit");
    AsyncWarp *state = &machine->async->warps[warp->index / WARP];
    state->instruction_hash = state->instruction_hash * 1000003 + bits;
    MatrixDescriptor descriptor = {(bits & field) << 4, (bits >> 16 & field) << 4, (bits >> 32 & field) << 4,
                                   SWIZZLE_WIDTHS[bits >> 62]};
    if (swizzle_address(descriptor.start, descriptor.swizzle_width) != descriptor.start)
        fault(machine, warp, "a wgmma operand doesn't start in the first row of its swizzle pattern");
    return descriptor;
}

// The canonical layouts, before the swizzle. `mn` is the row of A or the column of B.
static uint32_t get_element_offset(MatrixDescriptor d, bool is_mn_major, int mn, int k) {
    int width = d.swizzle_width, row_elements = width / 2;
    if (width == CHUNK_BYTES)
        return mn / 8 * d.stride_offset + k / 8 * d.leading_offset +
               (is_mn_major ? k % 8 * width + mn % 8 * 2 : mn % 8 * width + k % 8 * 2);
    if (is_mn_major)
        return mn / row_elements * d.leading_offset + mn % row_elements * 2 + k / 8 * d.stride_offset + k % 8 * width;
    return mn / 8 * d.stride_offset + mn % 8 * width + k * 2;
}

// Fills `matrix[k][mn]`, one chunk of the contiguous axis at a time.
static void load_shared_matrix(Machine *machine, const Thread *warp, const Instruction *inst, Operand operand,
                               bool is_mn_major, int mn_count, float matrix[TILE_K][MAX_TILE_N]) {
    MatrixDescriptor descriptor = decode_descriptor(machine, warp, operand);
    int w = warp->index / WARP;
    for (int mn = 0; mn < mn_count; mn += is_mn_major ? CHUNK_ELEMENTS : 1) {
        for (int k = 0; k < TILE_K; k += is_mn_major ? 1 : CHUNK_ELEMENTS) {
            uint32_t address = swizzle_address(descriptor.start + get_element_offset(descriptor, is_mn_major, mn, k),
                                               descriptor.swizzle_width);
            check_async_proxy_read(machine, warp, address, CHUNK_BYTES);
            machine->async->chunks[address / CHUNK_BYTES].wgmma_groups[w] = machine->async->warps[w].last_issued_group;
            uint16_t elements[CHUNK_ELEMENTS];
            memcpy(elements, machine->shared + address, sizeof elements);
            for (int i = 0; i < CHUNK_ELEMENTS; i++)
                matrix[is_mn_major ? k : k + i][is_mn_major ? mn + i : mn] =
                    (float)float_from_bits(elements[i], inst->source_type);
        }
    }
}

// ---- The product

// Element i of a fragment of A or of the accumulators is at these coordinates of the warpgroup's tile.
static int get_fragment_row(const Thread *thread, int i) {
    return thread->index / WARP % WARPGROUP_WARPS * WARP_ROWS + thread->index % WARP / 4 + i / 2 % 2 * 8;
}

static int get_fragment_column(const Thread *thread, int i) {
    return i / 4 * 8 + thread->index % 4 * 2 + i % 2;
}

static void load_register_matrix(Machine *machine, const Thread *warp, const Instruction *inst, const Operand *operands,
                                 float matrix[TILE_K][MAX_TILE_N]) {
    acquire_registers(machine, warp, operands, 4);
    for (const Thread *thread = warp; thread < warp + WARP; thread++)
        for (int i = 0; i < 8; i++)
            matrix[get_fragment_column(thread, i)][get_fragment_row(thread, i)] =
                (float)float_from_bits(value_of(thread, operands[i / 2]) >> i % 2 * 16, inst->source_type);
}

// wgmma.mma_async d, a_descriptor, b_descriptor, scale_d, scale_a, scale_b, transpose_a, transpose_b
// wgmma.mma_async d, {a0, a1, a2, a3}, b_descriptor, scale_d, scale_a, scale_b, transpose_b
static void multiply_matrices(Machine *machine, Thread *warp, const Instruction *inst) {
    int count = inst->first_count, tile_n = (int)strtol(strstr(inst->mnemonic, "m64n") + strlen("m64n"), NULL, 10);
    bool has_register_a = inst->operand_count == count + 9;
    if (tile_n != 2 * count || tile_n % 8 || tile_n > MAX_TILE_N ||
        (!has_register_a && inst->operand_count != count + 7))
        fault(machine, warp, "a wgmma's operands don't match its shape");
    const Operand *a = inst->operands + count, *b = a + (has_register_a ? 4 : 1);
    float left[TILE_K][MAX_TILE_N], right[TILE_K][MAX_TILE_N];
    acquire_registers(machine, warp, inst->operands, count);
    if (has_register_a)
        load_register_matrix(machine, warp, inst, a, left);
    else
        load_shared_matrix(machine, warp, inst, *a, b[4].number, TILE_M, left);
    load_shared_matrix(machine, warp, inst, *b, inst->operands[inst->operand_count - 1].number, tile_n, right);
    if (machine->counters)
        count_tensor_instruction(machine->counters, 2L * WARP_ROWS * tile_n * TILE_K);
    double scale = (double)(int64_t)(b[2].number * b[3].number);
    for (Thread *thread = warp; thread < warp + WARP; thread++) {
        for (int i = 0; i < count; i++) {
            int row = get_fragment_row(thread, i), column = get_fragment_column(thread, i);
            uint64_t *accumulator = &thread->now.registers[inst->operands[i].index];
            double sum = value_of(thread, b[1]) & 1 ? float_from_bits(*accumulator, (Type){FLOAT, 32}) : 0;
            for (int k = 0; k < TILE_K; k++)
                sum += scale * left[k][row] * right[k][column];
            *accumulator = 0;
            memcpy(accumulator, &(float){(float)sum}, sizeof(float));
        }
    }
}

static void wait_for_groups(Machine *machine, const Thread *warp, uint32_t max_pending_groups) {
    int w = warp->index / WARP;
    AsyncWarp *state = &machine->async->warps[w];
    if (state->committed_groups > max_pending_groups)
        set_event_count(machine, &state->completed_groups, state->committed_groups - max_pending_groups);
    for (int lane = 0; lane < WARP; lane++)
        machine->async->threads[warp->index + lane].clock.wgmma_groups[w] = state->completed_groups.count;
}

void run_warpgroup_instruction(Machine *machine, Thread *warp, const Instruction *inst) {
    AsyncWarp *state = &machine->async->warps[warp->index / WARP];
    if (!machine->kernel->module->is_sm_90a)
        fault(machine, warp, "wgmma and setmaxnreg need the target sm_90a");
    state->instruction_hash = state->instruction_hash * 1000003 + inst->line;
    switch (inst->async_kind) {
    case ASYNC_WGMMA:
        state->last_issued_group = state->committed_groups + 1;
        multiply_matrices(machine, warp, inst);
        break;
    case ASYNC_WGMMA_FENCE: state->fence_count++; break;
    case ASYNC_WGMMA_COMMIT: state->committed_groups++; break;
    case ASYNC_WGMMA_WAIT: wait_for_groups(machine, warp, (uint32_t)inst->operands[0].number); break;
    default: break; // setmaxnreg: the simulator allocates no registers
    }
}
