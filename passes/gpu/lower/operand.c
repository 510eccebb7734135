// Moves the tiles of an MMA operand to shared memory: with asynchronous copies if it is a contiguous load, and
// otherwise through registers, where its prologue is computed.
#include "passes/gpu/lower/mma.h"

enum { MAX_PANEL_BYTES = 128, SWIZZLE_ROWS = 8 }; // as in the prelude's SwizzledTile

int limit_lanes(const ThreadCoordinate *coord, Axes axes, int lanes) {
    LinearizedRange range = linearize_axes(coord, axes, NO_AXIS, 1);
    Size row_length = range.padded_extents[range.axis_count - 1];
    while (range.axis_count > 1 && !size_is_multiple(row_length, lanes))
        lanes /= 2;
    return lanes;
}

static bool can_copy_async(const MmaOperand *operand) {
    const NestLowering *n = &operand->origin.n;
    const Expr *load = operand->expr;
    if (!uses_tensor_cores(operand->mma) || load->kind != EXPR_LOAD || load->dtype != operand->mma->dtype ||
        load->tensor->memory_space != SPACE_GLOBAL || n->schedule->lanes != MAX_THREAD_LANES)
        return false;
    Size stride = get_element_stride(n, load->tensor, load->index, n->schedule->vector_axis);
    return stride && size_is(stride, 1) && is_enabled(n->b->compiler, "async-copies");
}

MmaOperand *create_mma_operand(ThreadCoordinate origin, const MmaTile *mma, bool is_left) {
    const Nest *nest = origin.n.nest;
    const Program *program = origin.n.k->program;
    const Kernel *kernel = origin.n.k->kernel;
    const Expr *expr = is_left ? mma->contraction.left : mma->contraction.right;
    Axes mn_axes = is_left ? mma->contraction.m_axes : mma->contraction.n_axes, k_axes = mma->contraction.k_axes;
    AccessList loads = collect_loads(program, expr_flatten(expr->pool, &expr, 1));
    int fastest =
        find_fastest_axis(program, kernel, nest, loads, AXIS(get_last_axis(mn_axes)) | AXIS(get_last_axis(k_axes)));
    MmaOperand *operand = NEW(program->compiler, MmaOperand);
    *operand = (MmaOperand){mma, expr, is_left ? mma->block_m : mma->block_n, .is_k_major = k_axes & AXIS(fastest)};
    int thread_elements = operand->block_mn * mma->block_k / BLOCK_THREADS;
    int lanes = MIN(choose_lanes(program, kernel, nest, loads, fastest),
                    MIN(thread_elements, ACCESS_BYTES / dtype_bytes(expr->dtype)));
    lanes = limit_lanes(&origin, operand->is_k_major ? k_axes : mn_axes, lanes);
    operand->origin = set_lanes(origin, fastest, lanes);
    operand->mn_range = linearize_axes(&origin, mn_axes, fastest, lanes);
    operand->k_range = linearize_axes(&origin, k_axes, fastest, lanes);
    operand->fetch_count = thread_elements / lanes;
    operand->term_count = count_split_terms(mma, expr);
    operand->tile_bytes = get_smem_tile_bytes(mma, operand->block_mn);
    operand->is_async = can_copy_async(operand);
    VERIFY(program->compiler, operand->fetch_count <= MAX_FETCHES);
    return operand;
}

const char *format_tile_type(Compiler *c, int block_mn, int block_k, bool is_k_major) {
    return format(c, "SwizzledTile<%d, %d, %s>", block_mn, block_k, is_k_major ? "true" : "false");
}

const char *format_operand_type(const MmaOperand *operand) {
    return format_tile_type(operand->origin.n.b->compiler, operand->block_mn, operand->mma->block_k,
                            operand->is_k_major);
}

// ---- Layouts. A row of a tile runs along the axis that is contiguous in global memory.

static int get_row_length(const MmaOperand *operand) {
    return operand->is_k_major ? operand->mma->block_k : operand->block_mn;
}

// The swizzle repeats every SWIZZLE_ROWS rows, so most fetches differ from an earlier one by a constant.
static Inst *emit_swizzled_offset(const MmaOperand *operand, Inst *first_row, int row_offset, Inst *column) {
    Builder *b = operand->origin.n.b;
    int element_bytes = dtype_bytes(operand->mma->dtype), length = get_row_length(operand);
    int row_bytes = MIN(length * element_bytes, MAX_PANEL_BYTES), panel_length = row_bytes / element_bytes;
    Inst *row = emit_add(b, first_row, emit_i64(b, row_offset % SWIZZLE_ROWS)), *panel = column;
    Inst *column_in_panel = delinearize_index(b, &panel, emit_i64(b, panel_length));
    Inst *row_start = emit_scale(b, row, row_bytes);
    Inst *pattern =
        emit_binary(b, OP_AND, emit_divide(b, row_start, SWIZZLE_ROWS), emit_i64(b, row_bytes - ACCESS_BYTES));
    Inst *offset =
        emit_add(b, row_start, emit_binary(b, OP_XOR, emit_scale(b, column_in_panel, element_bytes), pattern));
    offset = emit_add(b, offset, emit_scale(b, panel, operand->tile_bytes / (length / panel_length)));
    return emit_add(b, offset, emit_i64(b, (int64_t)(row_offset - row_offset % SWIZZLE_ROWS) * row_bytes));
}

// For FMA instructions K is outermost in shared memory, so a K-major operand is transposed. In elements.
static int get_column_stride(const MmaOperand *operand) {
    return operand->is_k_major && !uses_tensor_cores(operand->mma) ? get_smem_pitch(operand->mma, operand->block_mn)
                                                                   : 1;
}

static Inst *emit_padded_offset(const MmaOperand *operand, Inst *row, Inst *column) {
    Builder *b = operand->origin.n.b;
    int bytes = dtype_bytes(operand->mma->dtype);
    int row_stride = operand->is_k_major ? 1 : get_smem_pitch(operand->mma, operand->block_mn);
    return emit_add(b, emit_scale(b, column, (int64_t)get_column_stride(operand) * bytes),
                    emit_scale(b, row, (int64_t)row_stride * bytes));
}

// ---- Fetches

// Returns the thread's vector in its row, and sets `*row`. A transposed tile has conflict-free stores if a warp takes
// TRANSPOSED_ELEMENTS of each of several rows, because its pitch is 4 banks more than a multiple of 16.
static Inst *distribute_threads(const MmaOperand *operand, int width, Inst **row) {
    enum { TRANSPOSED_ELEMENTS = 8 };
    Builder *b = operand->origin.n.b;
    int group_width = get_column_stride(operand) > 1 ? TRANSPOSED_ELEMENTS / operand->origin.n.schedule->lanes : width;
    *row = operand->origin.block->thread;
    Inst *vector = delinearize_index(b, row, emit_i64(b, group_width)), *group = *row;
    if (group_width == width)
        return vector;
    *row = delinearize_index(b, &group, emit_i64(b, BLOCK_THREADS / width));
    return emit_add(b, vector, emit_scale(b, group, group_width));
}

static void locate_fetch(MmaOperand *operand, int f, StridedLoop mn_loop, StridedLoop k_loop) {
    Builder *b = operand->origin.n.b;
    const LinearizedRange *mn = &operand->mn_range, *k = &operand->k_range;
    int lanes = operand->origin.n.schedule->lanes, width = get_row_length(operand) / lanes;
    int row_offset = f * BLOCK_THREADS / width;
    Inst *first_row, *vector = distribute_threads(operand, width, &first_row);
    Inst *row = emit_add(b, first_row, emit_i64(b, row_offset)), *column = emit_scale(b, vector, lanes);
    Inst *mn_index = emit_add(b, emit_divide(b, mn_loop.first, mn->lanes), operand->is_k_major ? row : vector);
    Inst *k_index = emit_add(b, emit_divide(b, k_loop.first, k->lanes), operand->is_k_major ? vector : row);
    ThreadCoordinate coord = move_to_linear_index(operand->origin, mn, mn_index, mn_loop.limit / mn->lanes);
    operand->fetches[f] = move_to_linear_index(coord, k, k_index, k_loop.limit / k->lanes);
    operand->offsets[f] = uses_tensor_cores(operand->mma) ? emit_swizzled_offset(operand, first_row, row_offset, column)
                                                          : emit_padded_offset(operand, row, column);
}

static void copy_async(ThreadCoordinate *coord, const Expr *load, Inst *destination) {
    Builder *b = coord->n.b;
    for (int i = 0; i < load->operand_count; i++)
        load_operands(coord, load->operands[i]);
    Inst *guard = load->guard ? emit_value(&coord->n, load->guard, FIRST_VECTOR) : emit_int(b, TYPE_MASK, true);
    emit_async_copy(b, destination, emit_element_address(&coord->n, load->tensor, load->index, FIRST_VECTOR),
                    emit_broadcast(b, emit_mask_and(b, emit_bounds_mask(coord), guard), MAX_THREAD_LANES));
}

void begin_fetch(MmaOperand *operand, StridedLoop mn_loop, StridedLoop k_loop, Inst *tile, Inst *is_in_range) {
    Builder *b = operand->origin.n.b;
    Inst *branch = operand->is_async && is_in_range ? begin_if(b, is_in_range) : NULL;
    for (int f = 0; f < operand->fetch_count; f++) {
        locate_fetch(operand, f, mn_loop, k_loop);
        if (operand->is_async)
            copy_async(&operand->fetches[f], operand->expr, emit_address(b, tile, operand->offsets[f], 1));
        else
            load_operands(&operand->fetches[f], operand->expr);
    }
    if (branch)
        end_if(b, branch);
}

// Returns the high 16 bits of `*residual` as bf16 and subtracts them from it. A zero residual becomes `value * 2^-32`,
// which is negligible, to avoid `0 * inf = NaN` with the other operand.
static Inst *split_off_bf16(Builder *b, Inst **residual, Inst *value) {
    Type type = value->type, bits = {DTYPE_I32, type.lanes};
    Inst *high_bits = emit_binary(b, OP_AND, emit_bitcast(b, *residual, DTYPE_I32), emit_int(b, bits, -0x10000));
    high_bits = emit_bitcast(b, high_bits, DTYPE_F32);
    Inst *tiny_residual = emit_binary(b, OP_MUL, value, emit_float(b, type, 0x1p-32));
    *residual = emit_select(b, emit_binary(b, OP_EQ, *residual, high_bits), tiny_residual,
                            emit_binary(b, OP_SUB, *residual, high_bits));
    return emit_cast(b, high_bits, DTYPE_BF16);
}

// As split_off_bf16(), but the first term is rounded, so that the others have random signs and the products of those
// that are dropped have no bias. The last term is exact unless the value is tiny, and is NaN unless the value is
// finite.
static Inst *split_off_exact_bf16(const MmaOperand *operand, Inst **residual, int term) {
    Builder *b = operand->origin.n.b;
    Type type = {DTYPE_I32, (*residual)->type.lanes};
    Inst *bits = emit_bitcast(b, *residual, DTYPE_I32);
    if (term == 0)
        bits = emit_binary(b, OP_ADD, bits, emit_int(b, type, 0x8000));
    if (term < operand->term_count - 1) {
        Inst *high_bits = emit_binary(b, OP_AND, bits, emit_int(b, type, -0x10000));
        *residual = emit_binary(b, OP_SUB, *residual, emit_bitcast(b, high_bits, DTYPE_F32));
    } else {
        Inst *all_bits = emit_lane(b, bits, 0);
        for (int lane = 1; lane < type.lanes; lane++)
            all_bits = emit_binary(b, OP_OR, all_bits, emit_lane(b, bits, lane));
        Inst *low_bits = emit_binary(b, OP_AND, all_bits, emit_int(b, all_bits->type, 0xFFFF));
        emit_set(b, operand->lost_bits, emit_binary(b, OP_OR, emit_get(b, operand->lost_bits), low_bits));
    }
    return emit_cast(b, emit_binary(b, OP_LSHR, bits, emit_int(b, type, 16)), DTYPE_I16);
}

void end_fetch(MmaOperand *operand, Inst *tile) {
    Builder *b = operand->origin.n.b;
    for (int f = 0; f < operand->fetch_count && !operand->is_async; f++) {
        ThreadCoordinate *coord = &operand->fetches[f];
        Inst *value = emit_value_at(coord, operand->expr), *mask = emit_bounds_mask(coord);
        if (mask && (operand->expr->kind != EXPR_LOAD || value->type.lanes != coord->n.schedule->lanes))
            value = emit_select(b, mask, value, emit_int(b, value->type, 0));
        Inst *residual = value = emit_broadcast(b, value, coord->n.schedule->lanes);
        for (int term = 0; term < operand->term_count; term++) {
            Inst *term_tile = emit_address(b, tile, emit_i64(b, term), operand->tile_bytes);
            Inst *stored = operand->lost_bits        ? split_off_exact_bf16(operand, &residual, term)
                           : operand->term_count > 1 ? split_off_bf16(b, &residual, value)
                                                     : value;
            store_lanes(b, emit_address(b, term_tile, operand->offsets[f], 1), emit_i64(b, get_column_stride(operand)),
                        stored, NULL);
        }
    }
}
