// Lowers the sm_90a body of a warp-specialized contraction: a producer's loop of TMA copies, and the consumers' loop of
// products and epilogues. Both run over the block's tiles. The prelude's TmaPipeline synchronizes them.
#include "passes/gpu/lower/mma.h"

enum {
    CONSUMER_COUNT = 2, // warpgroups
    WARPGROUP_THREADS = 128,
    ROW_BYTES = 2 * TMA_PANEL_LENGTH,
    CHUNK_ROWS = 16, // of the sums that a warp passes to the epilogue at a time
    CHUNK_ELEMENTS = CHUNK_ROWS * TMA_PANEL_LENGTH,
    MAX_UNGROUPED_COLUMNS = 16, // of tiles: a wave of blocks then spans 8 rows or more in row-major order
    ACCESS_SUMS = ACCESS_BYTES / sizeof(float),
};

#define TYPE_COORDINATE ((Type){DTYPE_I32, 1})

typedef struct TmaEmitter {
    BlockLowering *block;
    Builder *b;
    const TmaContraction *tma;
    const char *pipeline_type;
    Inst *warpgroup;
} TmaEmitter;

static const char *format_member(const TmaEmitter *e, const char *name) {
    return format(e->b->compiler, "%s::%s", e->pipeline_type, name);
}

// ---- Tiles

// Opens a loop over every `stride`th of the block's tiles, from number `first`, and enters the tile.
static Inst *begin_persistent_loop(const TmaEmitter *e, Inst *first, int stride) {
    KernelLowering *k = &e->block->k;
    Builder *b = e->b;
    const Kernel *kernel = k->kernel;
    Inst *block_index = emit_call_c(b, "get_block_index", TYPE_I64, 0, NULL);
    Inst *block_count = emit_call_c(b, "get_block_count", TYPE_I64, 0, NULL);
    Inst *task_count = emit_kernel_size(k, count_tasks(k->program, kernel));
    Inst *last_index =
        emit_binary(b, OP_SUB, emit_add(b, task_count, block_count), emit_add(b, block_index, emit_i64(b, 1)));
    Inst *end = emit_quotient(b, emit_cast(b, last_index, DTYPE_I32), emit_cast(b, block_count, DTYPE_I32));
    Inst *sequence = begin_loop(b, first, emit_cast(b, end, DTYPE_I64), emit_i64(b, stride));
    Inst *task = emit_cast(b, emit_add(b, block_index, emit_binary(b, OP_MUL, sequence, block_count)), DTYPE_I32);
    Size row_count = program_constant(k->program, 1), column_count = kernel->axes[kernel->axis_count - 1].tile_count;
    for (int a = 0; a < kernel->axis_count - 1; a++)
        row_count = size_mul(row_count, kernel->axes[a].tile_count);
    if (size_interval(column_count).max > MAX_UNGROUPED_COLUMNS)
        task = CALL_DEVICE(b, "group_tile_rows", TYPE_COORDINATE, task, emit_kernel_size(k, row_count),
                           emit_kernel_size(k, column_count));
    for (int a = kernel->axis_count - 1; a >= 0; a--) {
        Inst *tile = a ? delinearize_index(b, &task, emit_kernel_size(k, kernel->axes[a].tile_count)) : task;
        enter_tile(k, a, emit_cast(b, tile, DTYPE_I64));
    }
    return sequence;
}

// The iterations along one of the K axes. Each covers TMA_PANEL_LENGTH terms of the last.
static Size count_steps(const TmaEmitter *e, int axis) {
    Size extent = e->tma->nest->domain.sizes[axis];
    bool is_last = axis == get_last_axis(e->tma->mma.contraction.k_axes);
    return size_ceil_div(extent, size_constant(extent->pool, is_last ? TMA_PANEL_LENGTH : 1));
}

// ---- The producer

static int count_boxes(const TmaOperand *operand) {
    return operand->is_k_major ? 1 : operand->block_mn / TMA_PANEL_LENGTH;
}

static int get_box_bytes(const TmaOperand *operand) {
    int bytes = dtype_bytes(operand->load->dtype);
    for (int d = 0; d < operand->load->tensor->shape.rank; d++)
        bytes *= operand->box[d];
    return bytes;
}

// Copies the tile at `origin` to `offset` in the stage at `position`.
static void copy_operand(const TmaEmitter *e, const TmaOperand *operand, ThreadCoordinate origin, Inst *position,
                         int offset, Inst *map) {
    Builder *b = e->b;
    const Expr *load = operand->load;
    LinearizedRange mn_range = linearize_axes(&origin, operand->mn_axes, NO_AXIS, 1);
    for (int box = 0; box < count_boxes(operand); box++) {
        ThreadCoordinate coord =
            move_to_linear_index(origin, &mn_range, emit_i64(b, (int64_t)box * TMA_PANEL_LENGTH), operand->block_mn);
        Inst *arguments[3 + TDSL_CUDA_MAX_MAP_RANK] = {position, emit_i64(b, offset + box * get_box_bytes(operand)),
                                                       map};
        int count = 3;
        for (int d = load->tensor->shape.rank - 1; d >= 0; d--) {
            Size index = substitute_unclamped_indices(&coord.n, load->index[d], FIRST_VECTOR);
            if (shape_axes(&load->tensor->shape) & AXIS(d))
                arguments[count++] = emit_cast(b, emit_kernel_size(coord.n.k, index), DTYPE_I32);
        }
        emit_call_c(b, format_member(e, "copy"), TYPE_VOID, count, arguments);
    }
}

// Emits the loops along `k_axes`, around the copies of one step.
static void emit_copy_loops(const TmaEmitter *e, ThreadCoordinate coord, Axes k_axes, Inst *position_variable) {
    Builder *b = e->b;
    if (k_axes) {
        int axis = __builtin_ctz(k_axes), stride = k_axes == AXIS(axis) ? TMA_PANEL_LENGTH : 1;
        Inst *step = begin_loop(b, emit_i64(b, 0), emit_kernel_size(coord.n.k, count_steps(e, axis)), emit_i64(b, 1));
        coord.n.index[axis] = size_times(bind_new_symbol(coord.n.k, step, (Interval){0, INT32_MAX}), stride);
        emit_copy_loops(e, coord, k_axes & ~AXIS(axis), position_variable);
        end_loop(b, step);
        return;
    }
    const TmaOperand *left = &e->tma->operands[0], *right = &e->tma->operands[1];
    Inst *position = emit_get(b, position_variable);
    int byte_count = count_boxes(left) * get_box_bytes(left) + count_boxes(right) * get_box_bytes(right);
    CALL_ATOM(b, e->pipeline_type, "acquire_stage", TYPE_VOID, position, emit_i64(b, byte_count));
    copy_operand(e, left, coord, position, 0, emit_call_c(b, "GET_LEFT_MAP", TYPE_POINTER, 0, NULL));
    copy_operand(e, right, coord, position, TMA_BLOCK_M * ROW_BYTES,
                 emit_call_c(b, "GET_RIGHT_MAP", TYPE_POINTER, 0, NULL));
    emit_set(b, position_variable, CALL_ATOM(b, e->pipeline_type, "advance", TYPE_COORDINATE, position));
}

static void emit_producer(const TmaEmitter *e) {
    Builder *b = e->b;
    emit_call_c(b, format_member(e, "become_producer"), TYPE_VOID, 0, NULL);
    Inst *first_thread = emit_i64(b, (int64_t)CONSUMER_COUNT * WARPGROUP_THREADS);
    Inst *branch = begin_if(b, emit_binary(b, OP_EQ, e->block->thread, first_thread));
    Inst *position = emit_variable(b, emit_int(b, TYPE_COORDINATE, 0));
    Inst *loop = begin_persistent_loop(e, emit_i64(b, 0), 1);
    emit_copy_loops(e, get_tile_origin(e->block, e->tma->nest), e->tma->mma.contraction.k_axes, position);
    end_loop(b, loop);
    end_if(b, branch);
}

// ---- The consumers

// How a warp's threads divide a chunk of sums: into vectors of `lanes`, along M if it is transposed and otherwise along
// N.
typedef struct ChunkLayout {
    bool is_transposed;
    int lanes;
    ThreadCoordinate origin;
    LinearizedRange m_range, n_range;
} ChunkLayout;

static ChunkLayout choose_chunk_layout(const TmaEmitter *e) {
    const Nest *nest = e->tma->nest, *epilogue = get_epilogue(nest);
    const Contraction *contraction = &e->tma->mma.contraction;
    int m_axis = get_last_axis(contraction->m_axes), n_axis = get_last_axis(contraction->n_axes);
    int preferred_axis = epilogue ? find_contraction_axis(nest, get_innermost_axis(epilogue)) : n_axis;
    ChunkLayout layout = {preferred_axis == m_axis, .origin = get_tile_origin(e->block, nest)};
    int axis = layout.is_transposed ? m_axis : n_axis;
    int lanes = axis != preferred_axis ? 1 : epilogue ? epilogue->schedule.lanes : ACCESS_SUMS;
    layout.lanes = limit_lanes(&layout.origin, layout.is_transposed ? contraction->m_axes : contraction->n_axes, lanes);
    layout.origin = set_lanes(layout.origin, axis, layout.lanes);
    layout.m_range = linearize_axes(&layout.origin, contraction->m_axes, axis, layout.lanes);
    layout.n_range = linearize_axes(&layout.origin, contraction->n_axes, axis, layout.lanes);
    return layout;
}

// Returns the coordinate of the vector that starts at `element` of the chunk, whose first sum is at `row` and `column`.
static ThreadCoordinate locate_vector(const TmaEmitter *e, const ChunkLayout *layout, Inst *row, Inst *column,
                                      Inst *element) {
    Builder *b = e->b;
    Inst *inner = delinearize_index(b, &element, emit_i64(b, layout->is_transposed ? CHUNK_ROWS : TMA_PANEL_LENGTH));
    row = emit_divide(b, emit_add(b, row, layout->is_transposed ? inner : element), layout->m_range.lanes);
    column = emit_divide(b, emit_add(b, column, layout->is_transposed ? element : inner), layout->n_range.lanes);
    ThreadCoordinate coord =
        move_to_linear_index(layout->origin, &layout->m_range, row, TMA_BLOCK_M / layout->m_range.lanes);
    return move_to_linear_index(coord, &layout->n_range, column, e->tma->mma.block_n / layout->n_range.lanes);
}

static Inst *load_sums(const TmaEmitter *e, const ChunkLayout *layout, Inst *element) {
    const char *name = format(e->b->compiler, "Chunk<%d>::load_sums<%d>", layout->is_transposed, layout->lanes);
    return CALL_DEVICE(e->b, format_member(e, name), ((Type){DTYPE_F32, layout->lanes}), e->block->thread, element);
}

// The vectors whose loads are in flight at once. A load that varies along both M and N is likely to miss the caches.
static int choose_epilogue_unroll_factor(const Nest *nest) {
    enum { MAX_LOADS_IN_FLIGHT = 8, MAX_UNROLLED_COST = 160 }; // estimates that bound register use
    const Nest *epilogue = get_epilogue(nest);
    int load_count = 0, cost = 0;
    for (int i = 0; epilogue && i < epilogue->exprs.count; i++) {
        const Expr *expr = epilogue->exprs.items[i];
        cost += expr_cost(expr);
        load_count += expr->kind == EXPR_LOAD && expr->tensor->memory_space == SPACE_GLOBAL &&
                      expr->axes == shape_axes(&epilogue->domain);
    }
    int factor = load_count ? MAX_UNROLL_FACTOR : 2;
    while (factor > 1 && (factor * load_count > MAX_LOADS_IN_FLIGHT || factor * cost > MAX_UNROLLED_COST))
        factor /= 2;
    return factor;
}

static void store_chunk(const TmaEmitter *e, const ChunkLayout *layout, Inst *chunk) {
    Builder *b = e->b;
    int unroll_factor = choose_epilogue_unroll_factor(e->tma->nest);
    int64_t warp_elements = (int64_t)WARP_SIZE * layout->lanes;
    Inst *row = CALL_ATOM(b, e->pipeline_type, "get_chunk_row", TYPE_I64, e->block->thread, chunk);
    Inst *column = CALL_ATOM(b, e->pipeline_type, "get_chunk_column", TYPE_I64, chunk);
    Inst *first = emit_scale(b, emit_binary(b, OP_AND, e->block->thread, emit_i64(b, WARP_SIZE - 1)), layout->lanes);
    Inst *loop = begin_loop(b, emit_i64(b, 0), emit_i64(b, CHUNK_ELEMENTS), emit_i64(b, unroll_factor * warp_elements));
    ThreadCoordinate results[MAX_UNROLL_FACTOR];
    Inst *sums[MAX_UNROLL_FACTOR];
    for (int i = 0; i < unroll_factor; i++) {
        Inst *element = emit_add(b, emit_add(b, first, loop), emit_i64(b, i * warp_elements));
        sums[i] = load_sums(e, layout, element);
        results[i] = begin_result(locate_vector(e, layout, row, column, element), sums[i]);
    }
    for (int i = 0; i < unroll_factor; i++)
        end_result(&results[i], sums[i]);
    end_loop(b, loop);
}

static void emit_consumer(const TmaEmitter *e) {
    Builder *b = e->b;
    const MmaTile *mma = &e->tma->mma;
    int sharing_count = mma->block_n > MAX_MN_TILE ? CONSUMER_COUNT : 1; // of the consumers that share a tile
    int64_t sum_count = (int64_t)TMA_BLOCK_M * mma->block_n / (sharing_count * WARPGROUP_THREADS); // of each thread
    emit_call_c(b, format_member(e, "become_consumer"), TYPE_VOID, 0, NULL);
    Inst *sequence =
        begin_persistent_loop(e, sharing_count > 1 ? emit_i64(b, 0) : e->warpgroup, CONSUMER_COUNT / sharing_count);
    Size step_count = program_constant(e->block->k.program, 1);
    FOR_EACH_BIT (p, mma->contraction.k_axes)
        step_count = size_mul(step_count, count_steps(e, (int)p));
    Inst *accumulators = emit_stack(b, sum_count * (int64_t)sizeof(float));
    CALL_ATOM(b, e->pipeline_type, "multiply", TYPE_VOID, e->block->thread, e->warpgroup, accumulators, sequence,
              emit_kernel_size(&e->block->k, step_count));

    e->block->thread = emit_call_c(b, "get_thread_index", TYPE_I64, 0, NULL);
    ChunkLayout layout = choose_chunk_layout(e);
    Inst *chunk = begin_loop(b, emit_i64(b, 0), emit_i64(b, sum_count * WARP_SIZE / CHUNK_ELEMENTS), emit_i64(b, 1));
    const char *store_next = format(b->compiler, "Chunk<%d>::store_next", layout.is_transposed);
    CALL_DEVICE(b, format_member(e, store_next), TYPE_VOID, e->block->thread, accumulators);
    store_chunk(e, &layout, chunk);
    end_loop(b, chunk);
    end_loop(b, sequence);
}

// ---- The launch

// Appends the words of a tdsl_cuda_tensor_map.
static void add_runtime_arguments(const Program *program, SizeList *arguments, const TensorMap *map) {
    Compiler *c = program->graph->compiler;
    APPEND(c, *arguments, program_constant(program, map->argument));
    APPEND(c, *arguments, program_constant(program, map->rank));
    for (int d = 0; d < TDSL_CUDA_MAX_MAP_RANK; d++)
        APPEND(c, *arguments, d < map->rank ? map->extents[d] : program_constant(program, 0));
    for (int d = 0; d < TDSL_CUDA_MAX_MAP_RANK; d++)
        APPEND(c, *arguments, program_constant(program, map->box[d]));
}

static void add_tensor_map(KernelLowering *k, const TmaOperand *operand) {
    const Tensor *tensor = operand->load->tensor;
    TensorMap map = {.argument = emit_tensor_address(k, tensor)->parameter};
    for (int d = tensor->shape.rank - 1; d >= 0; d--) {
        if (shape_axes(&tensor->shape) & AXIS(d)) {
            map.extents[map.rank] = tensor->shape.sizes[d];
            map.box[map.rank++] = operand->box[d];
        }
    }
    APPEND(k->program->graph->compiler, k->launch->tensor_maps, map);
    add_runtime_arguments(k->program, &k->launch->runtime_arguments, &map);
}

void lower_tma_contraction(BlockLowering *block, const TmaContraction *tma) {
    Builder *b = block->b;
    const char *tile_types[2];
    block->k.kernel = tma->kernel;
    for (int i = 0; i < 2; i++) {
        const TmaOperand *operand = &tma->operands[i];
        tile_types[i] = format_tile_type(b->compiler, operand->block_mn, TMA_PANEL_LENGTH, operand->is_k_major);
        add_tensor_map(&block->k, operand);
    }
    TmaEmitter e = {block, b, tma,
                    .pipeline_type = format(b->compiler, "TmaPipeline<%s, %s, %s>", dtype_name(tma->mma.dtype),
                                            tile_types[0], tile_types[1])};
    block->thread = emit_call_c(b, "get_thread_index", TYPE_I64, 0, NULL);
    e.warpgroup = CALL_ATOM(b, e.pipeline_type, "initialize", TYPE_I64, block->thread);
    Inst *branch = begin_if(b, emit_binary(b, OP_EQ, e.warpgroup, emit_i64(b, CONSUMER_COUNT)));
    emit_producer(&e);
    begin_else(b, branch);
    emit_consumer(&e);
    end_if(b, branch);
}
