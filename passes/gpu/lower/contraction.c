// Lowers an MMA nest, one output block at a time: a pipelined loop along K, and then the epilogue on the accumulators.
#include "passes/gpu/lower/mma.h"

// A stage has the left operand's terms, and then the right's.
static Inst *emit_tile_address(const MmaEmitter *m, Inst *stage, const MmaOperand *operand, int term) {
    int offset = (operand == m->right ? m->left->term_count * m->left->tile_bytes : 0) + term * operand->tile_bytes;
    return emit_address(m->b, stage, emit_i64(m->b, offset), 1);
}

static int count_thread_sums(const MmaTile *mma) {
    return mma->block_m * mma->block_n / BLOCK_THREADS;
}

Inst *create_accumulators(const MmaEmitter *m) {
    DType dtype = m->origin.n.nest->statements.items[0].value->dtype;
    Inst *accumulators = emit_stack(m->b, (int64_t)count_thread_sums(m->mma) * dtype_bytes(dtype));
    CALL_ATOM(m->b, m->atom_type, "clear", TYPE_VOID, accumulators);
    return accumulators;
}

// Term i of one operand times term j of the other is about 2^(-8 (i + j)) of the whole. The smallest are added first,
// and those below f32's precision are dropped.
static void multiply_stage(const MmaEmitter *m, const char *method, Inst *accumulators, Inst *stage) {
    for (int order = MAX(m->left->term_count, m->right->term_count) - 1; order >= 0; order--)
        for (int i = MAX(order - m->right->term_count + 1, 0); i <= order && i < m->left->term_count; i++)
            CALL_ATOM(m->b, m->atom_type, method, TYPE_VOID, m->block->thread, accumulators,
                      emit_tile_address(m, stage, m->left, i), emit_tile_address(m, stage, m->right, order - i));
}

static LinearizedRange linearize_k_axes(const MmaEmitter *m) {
    return linearize_axes(&m->origin, m->mma->contraction.k_axes, NO_AXIS, 1);
}

// Opens the loop along K, and starts the iteration's fetches.
static Pipeline begin_step(const MmaEmitter *m) {
    LinearizedRange k_range = linearize_k_axes(m);
    Pipeline pipeline =
        begin_pipeline(m->block, m->mma, &k_range, m->mma->block_k, m->block->buffer, get_mma_stage_bytes(m->mma));
    begin_fetch(m->left, m->m_loop, pipeline.fetched, emit_tile_address(m, pipeline.fetched_stage, m->left, 0),
                pipeline.is_fetching);
    begin_fetch(m->right, m->n_loop, pipeline.fetched, emit_tile_address(m, pipeline.fetched_stage, m->right, 0),
                pipeline.is_fetching);
    return pipeline;
}

static void end_fetches(const MmaEmitter *m, const Pipeline *pipeline) {
    end_fetch(m->left, emit_tile_address(m, pipeline->fetched_stage, m->left, 0));
    end_fetch(m->right, emit_tile_address(m, pipeline->fetched_stage, m->right, 0));
}

// If `is_fallback`, sm_90a rarely runs this loop, so it is not unrolled there.
static void emit_mainloop(const MmaEmitter *m, bool is_fallback) {
    Pipeline pipeline = begin_step(m);
    Inst *branch = begin_if(m->b, pipeline.is_multiplying);
    multiply_stage(m, is_fallback ? "multiply<HAS_WGMMA>" : "multiply", m->accumulators, pipeline.multiplied_stage);
    if (uses_tensor_cores(m->mma))
        CALL_ATOM(m->b, m->atom_type, "wait", TYPE_VOID, m->accumulators);
    end_if(m->b, branch);
    end_fetches(m, &pipeline);
    end_pipeline(&pipeline, m->left->is_async || m->right->is_async);
}

// For FMA instructions. A thread loads the least for its products if its accumulators are nearly square.
static int count_thread_columns(const MmaTile *mma) {
    return mma->block_n >= 4 * mma->block_m ? 32 : mma->block_m >= 4 * mma->block_n ? 8 : 16;
}

// The loop of an f32 product as bf16 terms. It splits the next step's operands while wgmma runs. ptxas would serialize
// products that are in flight across a branch, so the first iteration multiplies an unwritten stage and discards that.
// Returns whether the block's results are valid.
static Inst *emit_split_mainloop(const MmaEmitter *m) {
    Builder *b = m->b;
    int sum_count = count_thread_sums(m->mma);
    Inst *sums = create_accumulators(m);
    Inst *lost_bits = m->left->lost_bits = m->right->lost_bits = emit_variable(b, emit_int(b, (Type){DTYPE_I32, 1}, 0));
    Pipeline pipeline = begin_step(m);
    CALL_ATOM(b, m->atom_type, "begin_group", TYPE_VOID, sums);
    multiply_stage(m, "issue_products", sums, pipeline.multiplied_stage);
    emit_call_c(b, format(b->compiler, "%s::commit_group", m->atom_type), TYPE_VOID, 0, NULL);
    end_fetches(m, &pipeline);
    CALL_ATOM(b, m->atom_type, "wait", TYPE_VOID, sums);
    CALL_DEVICE(b, format(b->compiler, "flush_sums<%d>", sum_count), TYPE_VOID, m->accumulators, sums,
                pipeline.is_multiplying);
    end_pipeline(&pipeline, false);
    return CALL_DEVICE(b, format(b->compiler, "is_split_exact<%d>", sum_count), TYPE_MASK, m->block->thread,
                       m->block->buffer, m->accumulators, emit_get(b, lost_bits));
}

// The epilogue's code is repeated for each accumulator of a batch, so an expensive one loops over several batches. Each
// must cost over five times the moves of shift_accumulators(). A batch has enough sums to overlap their loads.
static int count_epilogue_batches(const MmaEmitter *m) {
    enum { MIN_BATCH_SUMS = 8, MIN_BATCH_COST = 320 }; // the cost is in issue slots
    int cost = 0, batch_count = 1, sum_count = count_thread_sums(m->mma);
    FOR_EACH (epilogue, m->origin.n.nest->node->children)
        FOR_EACH (expr, epilogue->nest->exprs)
            cost += expr_cost(expr);
    while (sum_count % (2 * batch_count * MIN_BATCH_SUMS) == 0 &&
           sum_count / (2 * batch_count) * cost >= MIN_BATCH_COST && is_enabled(m->b->compiler, "roll-epilogues"))
        batch_count *= 2;
    return batch_count;
}

// Registers can't be indexed at run time, so each batch is moved to the front of the accumulators in turn.
static void shift_accumulators(const MmaEmitter *m, DType dtype, int distance) {
    Builder *b = m->b;
    Inst *sum = begin_loop(b, emit_i64(b, 0), emit_i64(b, count_thread_sums(m->mma) - distance), emit_i64(b, 1));
    Inst *destination = emit_address(b, m->accumulators, sum, dtype_bytes(dtype));
    Inst *source = emit_address(b, destination, emit_i64(b, distance), dtype_bytes(dtype));
    emit_store(b, destination, emit_load(b, (Type){dtype, 1}, source, NULL), NULL);
    end_loop(b, sum);
}

// A thread holds its accumulators in fragments of `width` adjacent columns.
void store_accumulators(const MmaEmitter *m) {
    Builder *b = m->b;
    const Nest *nest = m->origin.n.nest;
    const MmaTile *mma = m->mma;
    Axes n_axes = mma->contraction.n_axes;
    DType dtype = nest->statements.items[0].value->dtype;
    int width = uses_tensor_cores(mma)
                    ? 2
                    : MIN(mma->block_n / count_thread_columns(mma), ACCESS_BYTES / dtype_bytes(mma->dtype));
    int lanes = limit_lanes(&m->origin, n_axes, width), count = count_thread_sums(mma) / lanes;
    LinearizedRange m_range = linearize_axes(&m->origin, mma->contraction.m_axes, NO_AXIS, 1);
    LinearizedRange n_range = linearize_axes(&m->origin, n_axes, get_last_axis(n_axes), lanes);
    ThreadCoordinate origin = get_epilogue(nest) ? hoist_invariant_loads(m->origin, get_epilogue(nest)) : m->origin;

    int batch_size = count / count_epilogue_batches(m);
    Inst *batch =
        batch_size < count ? begin_loop(b, emit_i64(b, 0), emit_i64(b, count), emit_i64(b, batch_size)) : NULL;
    Inst *loop = begin_loop(b, emit_i64(b, 0), emit_i64(b, batch_size), emit_i64(b, 1));
    Inst *vector = batch ? emit_add(b, batch, loop) : loop;
    Inst *fragment = emit_divide(b, vector, width / lanes), *thread = m->block->thread;
    Inst *row =
        emit_add(b, m->m_loop.first, CALL_ATOM(b, m->atom_type, "get_fragment_row", TYPE_I64, thread, fragment));
    Inst *column =
        emit_scale(b, CALL_ATOM(b, m->atom_type, "get_fragment_column", TYPE_I64, thread, fragment), width / lanes);
    column = emit_add(b, column, emit_binary(b, OP_AND, vector, emit_i64(b, width / lanes - 1)));
    column = emit_add(b, emit_divide(b, m->n_loop.first, lanes), column);
    ThreadCoordinate coord = set_lanes(origin, get_last_axis(n_axes), lanes);
    coord = move_to_linear_index(coord, &m_range, row, m->m_loop.limit);
    coord = move_to_linear_index(coord, &n_range, column, m->n_loop.limit / lanes);
    Inst *address = emit_address(b, m->accumulators, loop, lanes * dtype_bytes(dtype));
    Inst *value = emit_load(b, (Type){dtype, lanes}, address, NULL);
    store_reduction_result(&coord, nest->statements.items, value, m->is_carried);
    end_loop(b, loop);
    if (batch) {
        shift_accumulators(m, dtype, batch_size * lanes);
        end_loop(b, batch);
    }
}

static const char *format_atom_type(const MmaEmitter *m) {
    const MmaTile *mma = m->mma;
    if (uses_tensor_cores(mma))
        return format(m->b->compiler, "MmaTensorOp<%s, %s, %s, 2>", dtype_name(mma->dtype),
                      format_operand_type(m->left), format_operand_type(m->right));
    return format(m->b->compiler, "MmaSimt<%s, %d, %d, %d, %d, %d, %d>", dtype_name(mma->dtype), mma->block_m,
                  mma->block_n, mma->block_k, get_smem_pitch(mma, mma->block_m), get_smem_pitch(mma, mma->block_n),
                  count_thread_columns(mma));
}

// Returns `m` with the operands and cleared accumulators for `mma`.
static MmaEmitter begin_output_block(MmaEmitter m, const MmaTile *mma) {
    m.mma = mma;
    m.left = create_mma_operand(m.origin, mma, true);
    m.right = create_mma_operand(m.origin, mma, false);
    m.atom_type = format_atom_type(&m);
    m.accumulators = create_accumulators(&m);
    return m;
}

// On sm_90a, tries the output block as the products of `split`. Returns a branch, open for the plain loop, which runs
// on other GPUs, for a short sum, and if an operand or a result is not finite or an operand is too tiny to split.
static Inst *try_split_product(const MmaEmitter *outer, const MmaTile *split) {
    enum { MIN_TERM_COUNT = 128 }; // from here on, the plain loop's rounding error is the larger
    BlockLowering *block = outer->block;
    Builder *b = block->b;
    Inst *needs_plain_loop = emit_variable(b, emit_int(b, TYPE_MASK, true));
    Inst *on_sm_90a = begin_if(b, emit_call_c(b, SM_90A_CONDITION, TYPE_MASK, 0, NULL));
    Inst *term_count = emit_kernel_size(&block->k, linearize_k_axes(outer).count);
    Inst *on_long_sum = begin_if(b, emit_binary(b, OP_LE, emit_i64(b, MIN_TERM_COUNT), term_count));
    block->thread = emit_call_c(b, "get_thread_index", TYPE_I64, 0, NULL);
    MmaEmitter m = begin_output_block(*outer, split);
    Inst *on_success = begin_if(b, emit_split_mainloop(&m));
    store_accumulators(&m);
    emit_set(b, needs_plain_loop, emit_int(b, TYPE_MASK, false));
    end_if(b, on_success);
    end_if(b, on_long_sum);
    end_if(b, on_sm_90a);
    Inst *branch = begin_if(b, emit_get(b, needs_plain_loop));
    block->thread = emit_call_c(b, "get_thread_index", TYPE_I64, 0, NULL);
    return branch;
}

// Whether the epilogue would spill, if it had only half of a thread's registers.
static bool has_many_epilogue_loads(const Program *program, const Nest *nest) {
    enum { MAX_LOADS = 6 }; // estimate
    return get_epilogue(nest) && collect_loads(program, get_epilogue(nest)->exprs).count > MAX_LOADS;
}

static void lower_output_block(const MmaEmitter *outer) {
    const Kernel *kernel = outer->block->k.kernel;
    const Nest *nest = outer->origin.n.nest;
    MmaTile split;
    Inst *branch = match_split_mma(kernel, nest, outer->mma, &split) ? try_split_product(outer, &split) : NULL;
    MmaEmitter m = begin_output_block(*outer, outer->mma);
    // A second block's products overlap this one's barriers and epilogue.
    m.b->function->halves_registers |= m.left->is_async && m.right->is_async && is_only_nest(kernel, nest) &&
                                       !has_many_epilogue_loads(m.block->k.program, nest);
    emit_mainloop(&m, branch != NULL);
    store_accumulators(&m);
    if (branch)
        end_if(m.b, branch);
}

void lower_contraction(BlockLowering *block, const Nest *nest, const MmaTile *mma) {
    Builder *b = block->b;
    MmaEmitter m = {block, b, mma, .origin = get_tile_origin(block, nest)};
    LinearizedRange batch_range = linearize_axes(&m.origin, mma->contraction.batch_axes, NO_AXIS, 1);
    StridedLoop batch_loop = begin_strided_loop(block, &batch_range, emit_i64(b, 1));
    m.origin = move_to_linear_index(m.origin, &batch_range, batch_loop.first, batch_loop.limit);
    LinearizedRange m_range = linearize_axes(&m.origin, mma->contraction.m_axes, NO_AXIS, 1);
    LinearizedRange n_range = linearize_axes(&m.origin, mma->contraction.n_axes, NO_AXIS, 1);
    m.m_loop = begin_strided_loop(block, &m_range, emit_i64(b, mma->block_m));
    m.n_loop = begin_strided_loop(block, &n_range, emit_i64(b, mma->block_n));
    lower_output_block(&m);
    end_strided_loop(block, m.n_loop);
    end_strided_loop(block, m.m_loop);
    end_strided_loop(block, batch_loop);
}
