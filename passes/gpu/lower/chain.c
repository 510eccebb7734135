// Lowers a chain of contractions: for each block of rows, one pipelined pass over the columns, and then the epilogue.
#include "passes/gpu/lower/chain_values.h"

#include <math.h>

static const Type TYPE_F32 = {DTYPE_F32, 1};

typedef struct ProductEmitter {
    const ChainProduct *product;
    const ChainTensor *result;
    MmaOperand *left, *right; // a consumer has no `left`, and no `right` if it shares a producer's tile
    Inst *left_tile;          // a producer's is in shared memory, and a consumer's in registers
    int right_offset;         // in a stage
    const char *atom_type;
    Inst *accumulators;
} ProductEmitter;

typedef struct ChainEmitter {
    ChainLowering lowering;
    Builder *b;
    const MmaChain *chain;
    ChainPoint origin; // at the current batch index
    StridedLoop row_loop;
    LIST(ProductEmitter) producers, consumers;
    bool has_async_copies;
} ChainEmitter;

// ---- Points

static LinearizedRange linearize_role(const ChainEmitter *e, const ThreadCoordinate *coord, const ChainNest *owner,
                                      int role) {
    int axis = find_role_axis(&owner->roles, role);
    return linearize_axes(coord, AXIS(axis), axis, role == e->chain->row ? 1 : coord->n.schedule->lanes);
}

// The row of `fragment`, in the domain of the product.
static ThreadCoordinate locate_row(ChainEmitter *e, const ProductEmitter *product, Inst *fragment) {
    const ChainNest *owner = product->product->owner;
    ThreadCoordinate coord = *get_coordinate(&e->lowering, &e->origin, owner);
    LinearizedRange rows = linearize_role(e, &coord, owner, e->chain->row);
    Inst *row = CALL_ATOM(e->b, product->atom_type, "get_fragment_row", TYPE_I64, e->lowering.block->thread, fragment);
    return move_to_linear_index(coord, &rows, emit_add(e->b, e->row_loop.first, row), e->row_loop.limit);
}

// `fragment` is 0 or 1.
static ChainPoint create_row_point(ChainEmitter *e, Inst *fragment) {
    ThreadCoordinate coord = locate_row(e, e->producers.items, fragment);
    return create_point(&e->lowering, e->producers.items->product->owner, &coord, fragment);
}

// `loop` gives the first index of the product's tile along its columns or features.
static ChainPoint create_fragment_point(ChainEmitter *e, const ProductEmitter *product, Inst *fragment,
                                        StridedLoop loop) {
    Builder *b = e->b;
    const ChainNest *owner = product->product->owner;
    int role = product->left ? e->chain->column : ROLE_FEATURE;
    ThreadCoordinate coord =
        set_lanes(locate_row(e, product, fragment), find_role_axis(&owner->roles, role), FRAGMENT_LANES);
    LinearizedRange range = linearize_role(e, &coord, owner, role);
    Inst *index = CALL_ATOM(b, product->atom_type, "get_fragment_column", TYPE_I64, coord.block->thread, fragment);
    index = emit_add(b, emit_divide(b, loop.first, FRAGMENT_LANES), index);
    coord = move_to_linear_index(coord, &range, index, loop.limit / FRAGMENT_LANES);
    return create_point(&e->lowering, owner, &coord, fragment);
}

static int count_fragments(const ProductEmitter *product) {
    return CHAIN_ROWS * product->product->mma.block_n / BLOCK_THREADS / FRAGMENT_LANES;
}

static Inst *begin_counted_loop(Builder *b, int count) {
    return begin_loop(b, emit_i64(b, 0), emit_i64(b, count), emit_i64(b, 1));
}

static StridedLoop get_whole_tile(Builder *b, int extent) {
    return (StridedLoop){.first = emit_i64(b, 0), .limit = extent};
}

// ---- Reductions along the columns. Each of a row's four threads has a partial result.

static Inst *get_registers(const ChainEmitter *e, const ChainTensor *tensor) {
    return MAP_GET(&e->lowering.registers, tensor);
}

static Inst *create_row_array(Builder *b, Inst *value) {
    Inst *array = emit_stack(b, THREAD_ROWS * sizeof(float));
    emit_store(b, array, emit_broadcast(b, value, THREAD_ROWS), NULL);
    return array;
}

static void init_reduction(ChainEmitter *e, const ChainTensor *reduction) {
    Inst *array = create_row_array(e->b, emit_identity(e->b, reduction->statement, TYPE_F32));
    MAP_PUT(e->b->compiler, &e->lowering.registers, reduction, array);
}

// Returns `value` at `point`, or `identity` out of bounds.
static Inst *emit_masked_value(ChainEmitter *e, ChainPoint *point, ChainExpr value, Scalar identity) {
    Inst *result = emit_broadcast(e->b, emit_chain_value(&e->lowering, point, value), FRAGMENT_LANES);
    const ChainNest *owner = point->vector_role == ROLE_FEATURE ? value.owner : e->chain->nests.items[0];
    Inst *mask = emit_bounds_mask(get_coordinate(&e->lowering, point, owner));
    return mask ? emit_select(e->b, mask, result, emit_constant(e->b, result->type, identity)) : result;
}

static void accumulate_fragment(ChainEmitter *e, ChainPoint *point, const ChainTensor *reduction) {
    Builder *b = e->b;
    Op op = reduction->statement->op;
    Inst *terms = emit_masked_value(e, point, (ChainExpr){reduction->writer, reduction->statement->value},
                                    scalar_identity(op, DTYPE_F32));
    Inst *result = load_row_value(b, get_registers(e, reduction), point->fragment);
    for (int lane = 0; lane < FRAGMENT_LANES; lane++)
        result = emit_binary(b, op, result, emit_lane(b, terms, lane));
    emit_store(b, emit_row_address(b, get_registers(e, reduction), point->fragment), result, NULL);
}

// Gives each of the row's threads the combined result, and returns it.
static Inst *combine_row(ChainEmitter *e, const ChainTensor *reduction, Inst *row) {
    Builder *b = e->b;
    Inst *result = load_row_value(b, get_registers(e, reduction), row);
    for (int distance = 1; distance <= 2; distance *= 2) {
        Inst *partner = emit_binary(b, OP_XOR, e->lowering.block->thread, emit_i64(b, distance));
        result = emit_binary(b, reduction->statement->op, result, CALL_DEVICE(b, "shuffle", TYPE_F32, result, partner));
    }
    emit_store(b, emit_row_address(b, get_registers(e, reduction), row), result, NULL);
    return result;
}

static void scale_accumulators(ChainEmitter *e, const ProductEmitter *consumer, Inst *row_scales) {
    Builder *b = e->b;
    Inst *fragment = begin_counted_loop(b, count_fragments(consumer));
    Inst *address = emit_fragment_address(b, consumer->accumulators, fragment, DTYPE_F32);
    Inst *sums = emit_load(b, (Type){DTYPE_F32, FRAGMENT_LANES}, address, NULL);
    emit_store(b, address, emit_binary(b, OP_MUL, sums, load_row_value(b, row_scales, fragment)), NULL);
    end_loop(b, fragment);
}

// Scales each sum whose terms are proportional to `exp(-maximum)`.
static void scale_exponential_sums(ChainEmitter *e, Inst *row_scales) {
    Builder *b = e->b;
    FOR_EACH (reduction, e->chain->reductions) {
        if (reduction->term_dependence != DEPENDENCE_EXPONENTIAL)
            continue;
        Type type = {DTYPE_F32, THREAD_ROWS};
        Inst *sums = emit_load(b, type, get_registers(e, reduction), NULL);
        emit_store(b, get_registers(e, reduction), emit_binary(b, OP_MUL, sums, emit_load(b, type, row_scales, NULL)),
                   NULL);
    }
    FOR_EACH (consumer, e->consumers)
        if (consumer.result->term_dependence != DEPENDENCE_NONE)
            scale_accumulators(e, &consumer, row_scales);
}

static Inst *emit_is_minus_infinity(Builder *b, Inst *value) {
    return emit_binary(b, OP_EQ, value, emit_float(b, TYPE_F32, -INFINITY));
}

// Includes the tile at `columns` in the maxima, and rescales the sums so far. Returns the array of shifts.
static Inst *update_maxima(ChainEmitter *e, StridedLoop columns) {
    Builder *b = e->b;
    const ChainTensor *maximum = e->chain->maximum;
    Inst *scales = create_row_array(b, emit_load(b, (Type){DTYPE_F32, THREAD_ROWS}, get_registers(e, maximum), NULL));
    Inst *shifts = emit_stack(b, THREAD_ROWS * sizeof(float));
    Inst *fragment = begin_counted_loop(b, count_fragments(e->producers.items));
    ChainPoint point = create_fragment_point(e, e->producers.items, fragment, columns);
    accumulate_fragment(e, &point, maximum);
    end_loop(b, fragment);

    Inst *row = begin_counted_loop(b, THREAD_ROWS);
    Inst *previous = load_row_value(b, scales, row), *current = combine_row(e, maximum, row);
    Inst *shift = emit_select(b, emit_is_minus_infinity(b, current), emit_float(b, TYPE_F32, 0), current);
    emit_store(b, emit_row_address(b, shifts, row), shift, NULL);
    emit_store(b, emit_row_address(b, scales, row), emit_unary(b, OP_EXP, emit_binary(b, OP_SUB, previous, shift)),
               NULL);
    end_loop(b, row);
    scale_exponential_sums(e, scales);
    return shifts;
}

// ---- The pass over the columns

// Adds the tile at `columns` to the rows' sums, and computes the consumers' left operands.
static void compute_weights(ChainEmitter *e, StridedLoop columns) {
    Builder *b = e->b;
    Inst *fragment = begin_counted_loop(b, count_fragments(e->producers.items));
    ChainPoint point = create_fragment_point(e, e->producers.items, fragment, columns);
    FOR_EACH (reduction, e->chain->reductions)
        if (reduction != e->chain->maximum)
            accumulate_fragment(e, &point, reduction);
    FOR_EACH (consumer, e->consumers)
        emit_store(b, emit_fragment_address(b, consumer.left_tile, fragment, consumer.product->mma.dtype),
                   emit_masked_value(e, &point, consumer.product->fragment, (Scalar){.f = 0}), NULL);
    end_loop(b, fragment);
}

static Inst *emit_right_tile(const ChainEmitter *e, const ProductEmitter *product, Inst *stage) {
    return emit_address(e->b, stage, emit_i64(e->b, product->right_offset), 1);
}

// Each product completes before the next starts: with two in flight, ptxas may warn and insert a wait of its own.
static void process_stage(ChainEmitter *e, const Pipeline *pipeline) {
    Builder *b = e->b;
    Inst *thread = e->lowering.block->thread;
    FOR_EACH (producer, e->producers) {
        CALL_ATOM(b, producer.atom_type, "clear", TYPE_VOID, producer.accumulators);
        CALL_ATOM(b, producer.atom_type, "multiply", TYPE_VOID, thread, producer.accumulators, producer.left_tile,
                  emit_right_tile(e, &producer, pipeline->multiplied_stage));
        CALL_ATOM(b, producer.atom_type, "wait", TYPE_VOID, producer.accumulators);
    }
    e->lowering.shifts = e->chain->maximum ? update_maxima(e, pipeline->multiplied) : NULL;
    compute_weights(e, pipeline->multiplied);
    e->lowering.shifts = NULL;
    FOR_EACH (consumer, e->consumers) {
        CALL_ATOM(b, consumer.atom_type, "multiply_fragments", TYPE_VOID, thread, consumer.accumulators,
                  consumer.left_tile, emit_right_tile(e, &consumer, pipeline->multiplied_stage));
        CALL_ATOM(b, consumer.atom_type, "wait", TYPE_VOID, consumer.accumulators);
    }
}

// The accumulators leave no registers to hold an operand across the products, so it is stored at once.
static void fetch_tile(MmaOperand *operand, StridedLoop mn_loop, StridedLoop k_loop, Inst *tile, Inst *is_in_range) {
    begin_fetch(operand, mn_loop, k_loop, tile, is_in_range);
    end_fetch(operand, tile);
}

// The copies of the producers' left tiles are in the pipeline's first group.
static void emit_column_loop(ChainEmitter *e) {
    Builder *b = e->b;
    const MmaChain *chain = e->chain;
    FOR_EACH (producer, e->producers)
        fetch_tile(producer.left, e->row_loop, get_whole_tile(b, producer.product->mma.block_k), producer.left_tile,
                   NULL);
    FOR_EACH (consumer, e->consumers)
        CALL_ATOM(b, consumer.atom_type, "clear", TYPE_VOID, consumer.accumulators);
    FOR_EACH (reduction, chain->reductions)
        init_reduction(e, reduction);

    const ChainNest *head = chain->nests.items[0];
    LinearizedRange columns = linearize_role(e, get_coordinate(&e->lowering, &e->origin, head), head, chain->column);
    Inst *stages = emit_address(b, e->lowering.block->buffer, emit_i64(b, get_chain_resident_bytes(chain)), 1);
    Pipeline pipeline = begin_pipeline(e->lowering.block, &chain->producers.items->mma, &columns, chain->column_block,
                                       stages, get_chain_stage_bytes(chain));
    FOR_EACH (producer, e->producers)
        fetch_tile(producer.right, pipeline.fetched, get_whole_tile(b, producer.product->mma.block_k),
                   emit_right_tile(e, &producer, pipeline.fetched_stage), pipeline.is_fetching);
    FOR_EACH (consumer, e->consumers)
        if (consumer.right)
            fetch_tile(consumer.right, get_whole_tile(b, consumer.product->mma.block_n), pipeline.fetched,
                       emit_right_tile(e, &consumer, pipeline.fetched_stage), pipeline.is_fetching);
    Inst *branch = begin_if(b, pipeline.is_multiplying);
    process_stage(e, &pipeline);
    end_if(b, branch);
    end_pipeline(&pipeline, e->has_async_copies);
}

// ---- The epilogue

// An empty sum is 0, whatever its terms would have been multiplied by.
static void store_row_scale(ChainEmitter *e, Inst *scales, Inst *row, Inst *scale) {
    Builder *b = e->b;
    Size column_count = e->chain->nests.items[0]->nest->domain.sizes[e->chain->column];
    Inst *has_columns = emit_binary(b, OP_LT, emit_i64(b, 0), emit_kernel_size(&e->lowering.block->k, column_count));
    emit_store(b, emit_row_address(b, scales, row), emit_select(b, has_columns, scale, emit_float(b, TYPE_F32, 1)),
               NULL);
}

// The pass subtracted 0 in place of a maximum of -inf, where the program has `-inf - -inf`.
static void propagate_undefined_rows(ChainEmitter *e) {
    Builder *b = e->b;
    Inst *scales = emit_stack(b, THREAD_ROWS * sizeof(float)), *row = begin_counted_loop(b, THREAD_ROWS);
    Inst *is_undefined = emit_is_minus_infinity(b, load_row_value(b, get_registers(e, e->chain->maximum), row));
    store_row_scale(e, scales, row,
                    emit_select(b, is_undefined, emit_float(b, TYPE_F32, NAN), emit_float(b, TYPE_F32, 1)));
    end_loop(b, row);
    scale_exponential_sums(e, scales);
}

static void apply_factor(ChainEmitter *e) {
    Builder *b = e->b;
    Inst *scales = emit_stack(b, THREAD_ROWS * sizeof(float)), *row = begin_counted_loop(b, THREAD_ROWS);
    ChainPoint point = create_row_point(e, row);
    Inst *factor = emit_chain_value(&e->lowering, &point, e->chain->factor);
    store_row_scale(e, scales, row, emit_binary(b, e->chain->factor_op, emit_float(b, TYPE_F32, 1), factor));
    end_loop(b, row);
    FOR_EACH (consumer, e->consumers)
        if (consumer.result->term_dependence == DEPENDENCE_NORMALIZED)
            scale_accumulators(e, &consumer, scales);
}

static void finish_reductions(ChainEmitter *e) {
    Inst *row = begin_counted_loop(e->b, THREAD_ROWS);
    FOR_EACH (reduction, e->chain->reductions)
        if (reduction != e->chain->maximum)
            combine_row(e, reduction, row);
    end_loop(e->b, row);
    if (e->chain->has_unguarded_maximum)
        propagate_undefined_rows(e);
    if (e->chain->factor.expr)
        apply_factor(e);
}

// The consumer whose accumulators have the layout of a domain or a tensor, or NULL if that has no features.
static const ProductEmitter *find_matching_consumer(const ChainEmitter *e, const Shape *shape, const Roles *roles) {
    int axis = find_role_axis(roles, ROLE_FEATURE);
    for (const ProductEmitter *consumer = e->consumers.items; axis != NO_AXIS && consumer <= &LAST(e->consumers);
         consumer++) {
        const ChainNest *owner = consumer->product->owner;
        if (owner->nest->domain.sizes[find_role_axis(&owner->roles, ROLE_FEATURE)] == shape->sizes[axis])
            return consumer;
    }
    return NULL;
}

static ChainPoint create_output_point(ChainEmitter *e, const ProductEmitter *consumer, Inst *fragment) {
    return create_fragment_point(e, consumer, fragment, get_whole_tile(e->b, consumer->product->mma.block_n));
}

static void reduce_features(ChainEmitter *e, const ChainTensor *reduction) {
    Builder *b = e->b;
    const ProductEmitter *consumer =
        find_matching_consumer(e, &reduction->writer->nest->domain, &reduction->writer->roles);
    init_reduction(e, reduction);
    Inst *fragment = begin_counted_loop(b, count_fragments(consumer));
    ChainPoint point = create_output_point(e, consumer, fragment);
    accumulate_fragment(e, &point, reduction);
    end_loop(b, fragment);
    Inst *row = begin_counted_loop(b, THREAD_ROWS);
    combine_row(e, reduction, row);
    end_loop(b, row);
}

// The first of a row's threads stores a tensor that has no features.
static void store_result(ChainEmitter *e, const ChainTensor *tensor) {
    Builder *b = e->b;
    const ProductEmitter *consumer = find_matching_consumer(e, &tensor->statement->target->shape, &tensor->roles);
    Inst *fragment = begin_counted_loop(b, consumer ? count_fragments(consumer) : THREAD_ROWS);
    ChainPoint point = consumer ? create_output_point(e, consumer, fragment) : create_row_point(e, fragment);
    if (!consumer) {
        Inst *index_in_row = emit_binary(b, OP_AND, e->lowering.block->thread, emit_i64(b, 3));
        point.in_bounds = emit_mask_and(b, point.in_bounds, emit_binary(b, OP_EQ, index_in_row, emit_i64(b, 0)));
    }
    Inst *value = emit_tensor_value(&e->lowering, &point, tensor);
    store_element(get_coordinate(&e->lowering, &point, tensor->writer), tensor->statement->target,
                  tensor->statement->store, value);
    end_loop(b, fragment);
}

static void store_results(ChainEmitter *e) {
    FOR_EACH (owner, e->chain->nests)
        FOR_EACH (statement, owner->nest->statements)
            if (statement.target->memory_space != SPACE_REGISTER)
                store_result(e, MAP_GET(&e->chain->tensors, statement.target));
}

// ---- Setup

// `*right_offset` is the next free offset in a stage.
static ProductEmitter create_product(ChainEmitter *e, const ChainProduct *product, int *right_offset) {
    Builder *b = e->b;
    const MmaTile *mma = &product->mma;
    ThreadCoordinate origin = *get_coordinate(&e->lowering, &e->origin, product->owner);
    bool is_consumer = product->fragment.expr;
    const ProductEmitter *source =
        is_consumer && product->tile_source >= 0 ? &e->producers.items[product->tile_source] : NULL;
    ProductEmitter emitter = {.product = product,
                              .result = MAP_GET(&e->chain->tensors, product->owner->nest->statements.items->target),
                              .left = is_consumer ? NULL : create_mma_operand(origin, mma, true),
                              .right = source ? NULL : create_mma_operand(origin, mma, false),
                              .right_offset = source ? source->right_offset : *right_offset};
    *right_offset += source ? 0 : emitter.right->tile_bytes;
    e->has_async_copies |= (emitter.right && emitter.right->is_async) || (emitter.left && emitter.left->is_async);
    const char *right_type = source
                                 ? format_tile_type(b->compiler, mma->block_n, mma->block_k, !source->right->is_k_major)
                                 : format_operand_type(emitter.right);
    const char *left_type = emitter.left ? format_operand_type(emitter.left)
                                         : format_tile_type(b->compiler, CHAIN_ROWS, mma->block_k, true);
    emitter.atom_type = format(b->compiler, "MmaTensorOp<%s, %s, %s, %d>", dtype_name(mma->dtype), left_type,
                               right_type, BLOCK_THREADS / WARP_SIZE);
    emitter.accumulators = emit_stack(b, (int64_t)count_fragments(&emitter) * FRAGMENT_LANES * dtype_bytes(DTYPE_F32));
    MAP_PUT(b->compiler, &e->lowering.registers, emitter.result, emitter.accumulators);
    return emitter;
}

static void create_products(ChainEmitter *e) {
    Builder *b = e->b;
    int left_offset = 0, right_offset = 0;
    for (int i = 0; i < e->chain->producers.count; i++) {
        ProductEmitter producer = create_product(e, &e->chain->producers.items[i], &right_offset);
        producer.left_tile = emit_address(b, e->lowering.block->buffer, emit_i64(b, left_offset), 1);
        left_offset += producer.left->tile_bytes;
        APPEND(b->compiler, e->producers, producer);
    }
    for (int i = 0; i < e->chain->consumers.count; i++) {
        ProductEmitter consumer = create_product(e, &e->chain->consumers.items[i], &right_offset);
        consumer.left_tile = emit_stack(b, get_smem_tile_bytes(&consumer.product->mma, CHAIN_ROWS) / BLOCK_THREADS);
        APPEND(b->compiler, e->consumers, consumer);
    }
}

// The union of the reductions' ranges. Any nest may be computed beyond its own loop bounds.
static LoopRange get_column_range(BlockLowering *block, const MmaChain *chain) {
    LoopRange columns = {0};
    FOR_EACH (owner, chain->nests) {
        int axis = find_role_axis(&owner->roles, chain->column);
        if (axis == NO_AXIS || !(owner->nest->reduction_axes & AXIS(axis)))
            continue;
        LoopRange range = get_tile_origin(block, owner->nest).n.ranges[axis];
        columns =
            columns.end ? (LoopRange){size_min(columns.start, range.start), size_max(columns.end, range.end)} : range;
    }
    return columns;
}

void lower_chain(BlockLowering *block, const MmaChain *chain) {
    Builder *b = block->b;
    ChainEmitter e = {{block, b, chain, .columns = get_column_range(block, chain)}, b, .chain = chain};
    const ChainNest *head = chain->nests.items[0];
    ThreadCoordinate origin = get_tile_origin(block, head->nest);
    Axes batch_axes = ~(head->nest->reduction_axes | AXIS(chain->row) | AXIS(chain->column));
    LinearizedRange batches = linearize_axes(&origin, batch_axes, NO_AXIS, 1);
    StridedLoop batch_loop = begin_strided_loop(block, &batches, emit_i64(b, 1));
    origin = move_to_linear_index(origin, &batches, batch_loop.first, batch_loop.limit);
    e.origin = create_point(&e.lowering, head, &origin, NULL);
    create_products(&e);

    LinearizedRange rows = linearize_role(&e, &origin, head, chain->row);
    e.row_loop = begin_strided_loop(block, &rows, emit_i64(b, CHAIN_ROWS));
    emit_column_loop(&e);
    finish_reductions(&e);
    FOR_EACH (reduction, chain->feature_reductions)
        reduce_features(&e, reduction);
    store_results(&e);
    end_strided_loop(block, e.row_loop);
    end_strided_loop(block, batch_loop);
}
