// Distributes a nest's iterations among a block's threads: cyclically for a map, and otherwise by thread groups. Each
// group takes one index of the parallel axes, and its threads divide the reduction axes among them.
#include "passes/gpu/lower/lower.h"

enum { WARP_BITS = 5, ACCUMULATION_BLOCK = 256 }; // the second bounds the terms of an f32 partial sum, and so its error

typedef struct ThreadGroups {
    LinearizedRange parallel, reduction;
    Inst *count, *size; // powers of two, whose product is the block's thread count
    Inst *group_index, *thread_in_group;
    Inst *thread_stride; // between consecutive threads of a group
    bool is_contiguous;  // adjacent threads, and lanes, run along the reduction axes
} ThreadGroups;

typedef struct UnrolledLoop {
    StridedLoop strided;
    int factor;
    ThreadCoordinate coords[MAX_UNROLL_FACTOR]; // of a thread's vectors in one iteration
} UnrolledLoop;

// The smallest unroll factor with which `thread_count` threads cover `range` in as few iterations as with the nest's.
static int limit_unroll_factor(const Nest *nest, const LinearizedRange *range, const Inst *thread_count) {
    int64_t max_count = size_interval(range->max_count).max;
    if (thread_count->kind != INST_CONSTANT || max_count > INT32_MAX)
        return nest->schedule.unroll_factor;
    int64_t steps = MAX((max_count + thread_count->constant.i - 1) / thread_count->constant.i, 1);
    int64_t iterations = (steps + nest->schedule.unroll_factor - 1) / nest->schedule.unroll_factor;
    return (int)((steps + iterations - 1) / iterations);
}

// Begins a loop in which `thread_count` threads take the vectors of `range` cyclically, and issues their loads.
static UnrolledLoop begin_unrolled_loop(ThreadCoordinate origin, const LinearizedRange *range, Inst *thread_index,
                                        Inst *thread_count) {
    Builder *b = origin.n.b;
    UnrolledLoop loop = {.factor = limit_unroll_factor(origin.n.nest, range, thread_count)};
    loop.strided = begin_strided_loop(origin.block, range, emit_scale(b, thread_count, loop.factor));
    for (int u = 0; u < loop.factor; u++) {
        Inst *offset = emit_scale(b, thread_count, u);
        Inst *index = emit_add(b, emit_add(b, loop.strided.first, thread_index), offset);
        loop.coords[u] = move_to_linear_index(origin, range, index, loop.strided.limit);
        FOR_EACH (statement, origin.n.nest->statements) {
            const Expr *expr = statement.kind == STAGE_SCATTER ? statement.predicate : statement.value;
            if (expr && has_effect(&loop.coords[u].n, &statement))
                load_operands(&loop.coords[u], expr);
            if (statement.kind == STAGE_SCAN) // a map that follows it needs its value
                break;
        }
    }
    return loop;
}

static void lower_map(ThreadCoordinate origin) {
    BlockLowering *block = origin.block;
    const Nest *nest = origin.n.nest;
    LinearizedRange range = linearize_axes(&origin, ~(Axes)0, get_innermost_axis(nest), nest->schedule.lanes);
    origin = set_lanes(origin, get_innermost_axis(nest), range.lanes);
    UnrolledLoop loop =
        begin_unrolled_loop(origin, &range, block->thread, emit_i64(block->b, block->k.kernel->thread_count));
    for (int u = 0; u < loop.factor; u++)
        store_maps(&loop.coords[u]);
    end_strided_loop(block, loop.strided);
}

// ---- Thread groups

// Emits min(ceil(log2(range->max_count)), max_bits).
static Inst *emit_index_bits(BlockLowering *block, const LinearizedRange *range, int max_bits) {
    Builder *b = block->b;
    Inst *count = emit_binary(b, OP_MIN, emit_kernel_size(&block->k, range->max_count), emit_i64(b, 1LL << max_bits));
    if (count->kind == INST_CONSTANT)
        return emit_i64(b, __builtin_ctzll((uint64_t)ceil_power_of_two((double)count->constant.i)));
    return CALL_DEVICE(b, "ceil_log2", TYPE_I64, count);
}

// Emits log2 of the threads per row: up to a warp with four vectors each, and more if the rows would not fill the
// block.
static Inst *emit_group_size_bits(BlockLowering *block, const ThreadGroups *groups, int block_bits) {
    Builder *b = block->b;
    Inst *length_bits = emit_index_bits(block, &groups->reduction, block_bits);
    Inst *min_bits = emit_binary(b, OP_MIN, emit_add(b, length_bits, emit_i64(b, -2)), emit_i64(b, WARP_BITS));
    Inst *spare_bits =
        emit_binary(b, OP_SUB, emit_i64(b, block_bits), emit_index_bits(block, &groups->parallel, block_bits));
    return emit_binary(b, OP_MIN, length_bits, emit_binary(b, OP_MAX, min_bits, spare_bits));
}

static ThreadGroups create_thread_groups(const ThreadCoordinate *origin) {
    BlockLowering *block = origin->block;
    Builder *b = block->b;
    const Nest *nest = origin->n.nest;
    int innermost = get_innermost_axis(nest), block_bits = __builtin_ctz(block->k.kernel->thread_count);
    StageKind kind = nest->statements.items[0].kind;
    ThreadGroups groups = {.parallel = linearize_axes(origin, ~nest->reduction_axes, innermost, nest->schedule.lanes)};
    groups.reduction = linearize_axes(origin, nest->reduction_axes, innermost, nest->schedule.lanes);
    groups.is_contiguous = kind != STAGE_SCATTER && nest->reduction_axes & axis_to_set(innermost);
    bool is_sequential = kind == STAGE_SCATTER || kind == STAGE_SCAN || groups.reduction.axis_count == 0;
    Inst *bits = nest->scan_states      ? emit_i64(b, block_bits)
                 : groups.is_contiguous ? emit_group_size_bits(block, &groups, block_bits)
                 : is_sequential        ? emit_i64(b, block_bits)
                                        : emit_index_bits(block, &groups.parallel, block_bits);
    Inst *low_count = emit_binary(b, OP_SHL, emit_i64(b, 1), bits),
         *high_count = emit_binary(b, OP_LSHR, emit_i64(b, 1 << block_bits), bits);
    Inst *low = emit_binary(b, OP_AND, block->thread, emit_add(b, low_count, emit_i64(b, -1)));
    Inst *high = inst_is_one(high_count) ? emit_i64(b, 0) : emit_binary(b, OP_LSHR, block->thread, bits);
    groups.count = groups.is_contiguous ? high_count : low_count;
    groups.size = groups.is_contiguous ? low_count : high_count;
    groups.group_index = groups.is_contiguous ? high : low;
    groups.thread_in_group = groups.is_contiguous ? low : high;
    groups.thread_stride = groups.is_contiguous ? emit_i64(b, 1) : low_count;
    return groups;
}

static const char *format_collective(Builder *b, const char *function, Op op) {
    return format(b->compiler, "%s<op_%s>", function, op_info[op].name);
}

// ---- Reductions

static Inst *emit_group_reduction(BlockLowering *block, const ThreadGroups *groups, Op op, Inst *value) {
    const char *function = format(block->b->compiler, "reduce_group<op_%s, %s>", op_info[op].name,
                                  groups->size->kind == INST_CONSTANT ? "true" : "false");
    return CALL_DEVICE(block->b, function, value->type, value, groups->size, groups->thread_stride, block->buffer);
}

Accumulator create_carried_accumulator(Builder *b, const Statement *statement, int lanes) {
    Block *current = b->block;
    b->block = &b->function->body;
    Accumulator accumulator = accumulator_new(b, statement, lanes, (Type){0});
    b->block = current;
    return accumulator;
}

static bool needs_wide_accumulator(const ThreadGroups *groups, const Statement *statement) {
    int64_t thread_count = groups->size->kind == INST_CONSTANT ? groups->size->constant.i : 1;
    return statement->op == OP_ADD && statement->target->dtype == DTYPE_F32 &&
           size_interval(groups->reduction.max_count).max > 2 * thread_count * ACCUMULATION_BLOCK;
}

static Inst *emit_thread_partial(Builder *b, const ThreadGroups *groups, const Statement *statement,
                                 Accumulator accumulator) {
    Inst *value = emit_get(b, accumulator.partial);
    if (!groups->is_contiguous || value->type.lanes == 1)
        return value;
    return CALL_DEVICE(b, format_collective(b, "reduce_lanes", statement->op), ((Type){value->type.dtype, 1}), value);
}

static void flush_accumulators(const ThreadGroups *groups, const Accumulator *accumulators, const UnrolledLoop *loop) {
    Builder *b = loop->coords[0].n.b;
    const Nest *nest = loop->coords[0].n.nest;
    Inst *branch = NULL;
    for (int s = 0; s < nest->statements.count; s++) {
        if (!accumulators[s].wide)
            continue;
        if (!branch) { // in the iteration whose indices cross a multiple of `period`
            Inst *period = emit_scale(b, groups->size, ACCUMULATION_BLOCK),
                 *step = emit_scale(b, groups->size, loop->factor);
            Inst *offset = emit_binary(b, OP_AND, loop->strided.first, emit_add(b, period, emit_i64(b, -1)));
            branch = begin_if(b, emit_binary(b, OP_LE, period, emit_add(b, offset, step)));
        }
        const Statement *statement = &nest->statements.items[s];
        accumulator_flush(b, statement, accumulators[s], emit_thread_partial(b, groups, statement, accumulators[s]));
    }
    if (branch)
        end_if(b, branch);
}

// Combines the `value` of each thread of a group, and stores the result. If each thread has the same result in all of
// the block's tiles, it keeps its own total in a register, and only the last tile does that.
static void finish_reduction(ThreadCoordinate coord, const ThreadGroups *groups, const Statement *statement,
                             Inst *value) {
    BlockLowering *block = coord.block;
    Builder *b = block->b;
    const Nest *nest = coord.n.nest;
    bool is_carried = !inst_is_one(groups->size) && groups->count->kind == INST_CONSTANT &&
                      size_interval(groups->parallel.max_count).max <= groups->count->constant.i &&
                      can_carry_accumulators(block->k.kernel, nest);
    Inst *branch = NULL;
    if (is_carried) {
        Accumulator total = create_carried_accumulator(b, statement, value->type.lanes);
        value = emit_binary(b, statement->op, emit_get(b, total.partial), value);
        emit_set(b, total.partial, value);
        branch = begin_if(b, emit_is_last_tile(block, nest));
        accumulator_flush(b, statement, total, NULL);
    }
    if (groups->is_contiguous)
        coord = set_lanes(coord, NO_AXIS, 1);
    if (!inst_is_one(groups->size)) {
        coord.in_bounds =
            emit_mask_and(b, coord.in_bounds, emit_binary(b, OP_EQ, groups->thread_in_group, emit_i64(b, 0)));
        value = emit_group_reduction(coord.block, groups, statement->op, value);
    }
    store_reduction_result(&coord, statement, value, is_carried);
    end_optional_if(b, branch);
}

static void lower_reduction(ThreadCoordinate coord, const ThreadGroups *groups) {
    BlockLowering *block = coord.block;
    Builder *b = block->b;
    const Nest *nest = coord.n.nest;
    const Statement *statements = nest->statements.items;
    Accumulator *accumulators = NEW_ARRAY(b->compiler, Accumulator, nest->statements.count);
    for (int s = 0; s < nest->statements.count; s++) {
        Type wide_type = {DTYPE_F64, needs_wide_accumulator(groups, &statements[s]) ? groups->parallel.lanes : 0};
        if (statements[s].kind == STAGE_REDUCE)
            accumulators[s] = accumulator_new(b, &statements[s], nest->schedule.lanes, wide_type);
    }

    UnrolledLoop loop = begin_unrolled_loop(coord, &groups->reduction, groups->thread_in_group, groups->size);
    for (int u = 0; u < loop.factor; u++) {
        for (int s = 0; s < nest->statements.count; s++)
            if (accumulators[s].partial)
                accumulator_add(&loop.coords[u].n, &statements[s], accumulators[s], FIRST_VECTOR,
                                emit_bounds_mask(&loop.coords[u]));
        store_maps(&loop.coords[u]);
    }
    flush_accumulators(groups, accumulators, &loop);
    end_strided_loop(block, loop.strided);

    for (int s = 0; s < nest->statements.count; s++) {
        if (!accumulators[s].partial)
            continue;
        Inst *value =
            accumulator_get_total(b, accumulators[s], emit_thread_partial(b, groups, &statements[s], accumulators[s]));
        finish_reduction(coord, groups, &statements[s], emit_cast(b, value, statements[s].target->dtype));
    }
}

// ---- Scans, scatters and sorts

// Reduces the block's tile of a chained scan, and returns the reduction of the row's earlier tiles.
static Inst *emit_tile_prefix(ThreadCoordinate coord, const ThreadGroups *groups) {
    BlockLowering *block = coord.block;
    Builder *b = block->b;
    const Kernel *kernel = block->k.kernel;
    const Nest *nest = coord.n.nest;
    const Statement *statement = nest->statements.items;
    Accumulator accumulator = accumulator_new(b, statement, nest->schedule.lanes, (Type){0});
    UnrolledLoop loop = begin_unrolled_loop(coord, &groups->reduction, groups->thread_in_group, groups->size);
    for (int u = 0; u < loop.factor; u++)
        accumulator_add(&loop.coords[u].n, statement, accumulator, FIRST_VECTOR, emit_bounds_mask(&loop.coords[u]));
    end_strided_loop(block, loop.strided);
    Inst *total =
        emit_group_reduction(block, groups, statement->op, emit_thread_partial(b, groups, statement, accumulator));

    Size row = program_constant(block->k.program, 0);
    FOR_EACH_BIT (p, shape_axes(&nest->domain) & ~nest->reduction_axes)
        row = size_add(size_mul(row, nest->domain.sizes[p]), coord.n.index[p]);
    Size first_word = size_plus(size_mul(row, count_row_state_words(kernel)), FIRST_SCAN_STATE_WORD);
    const TileAxis *axis = &kernel->axes[find_chained_axis(kernel)];
    return CALL_DEVICE(b, format_collective(b, "look_back", statement->op), total->type, total,
                       emit_identity(b, statement, total->type),
                       emit_offset_address(&coord.n, nest->scan_states, first_word),
                       emit_kernel_size(&block->k, axis->chunk), emit_kernel_size(&block->k, axis->tile_count),
                       coord.in_bounds ? coord.in_bounds : emit_int(b, TYPE_MASK, true), block->buffer);
}

static void lower_scan(ThreadCoordinate coord, const ThreadGroups *groups) {
    BlockLowering *block = coord.block;
    Builder *b = block->b;
    const Statement *statement = coord.n.nest->statements.items;
    DType dtype = statement->target->dtype;
    Inst *identity = emit_identity(b, statement, (Type){dtype, coord.n.schedule->lanes});
    Inst *carry = emit_variable(b, coord.n.nest->scan_states
                                       ? emit_tile_prefix(coord, groups)
                                       : emit_identity(b, statement, (Type){dtype, groups->parallel.lanes}));
    UnrolledLoop loop = begin_unrolled_loop(coord, &groups->reduction, groups->thread_in_group, groups->size);
    for (ThreadCoordinate *current = loop.coords; current < loop.coords + loop.factor; current++) {
        Inst *value = emit_broadcast(b, emit_value_at(current, statement->value), identity->type.lanes),
             *mask = emit_bounds_mask(current);
        value = mask ? emit_select(b, mask, value, identity) : value;
        if (groups->is_contiguous)
            value = CALL_DEVICE(b, format_collective(b, "scan_group", statement->op), value->type, value, groups->size,
                                block->buffer);
        value = emit_binary(b, statement->op, emit_get(b, carry), value);
        if (statement->target->memory_space == SPACE_REGISTER)
            cache_value(&current->n, expr_load(statement->value->pool, statement->target, statement->store, NULL),
                        FIRST_VECTOR, value);
        else
            store_element(current, statement->target, statement->store, value);
        store_maps(current);
        if (groups->is_contiguous)
            value = CALL_DEVICE(b, "broadcast_last_thread", carry->type, emit_lane(b, value, value->type.lanes - 1),
                                groups->size, block->buffer);
        emit_set(b, carry, value);
    }
    end_strided_loop(block, loop.strided);
}

static void emit_scatter(ThreadCoordinate *coord, const Statement *statement) {
    Builder *b = coord->n.b;
    Inst *enabled =
        emit_mask_and(b, coord->in_bounds, statement->predicate ? emit_value_at(coord, statement->predicate) : NULL);
    Inst *branch = enabled ? begin_if(b, enabled) : NULL;
    coord->in_bounds = NULL;
    const Expr *target_load = expr_load(statement->value->pool, statement->target, statement->store, NULL);
    for (int i = 0; i < target_load->operand_count; i++)
        load_operands(coord, target_load->operands[i]);
    Inst *value = emit_value_at(coord, statement->value);
    if (scatter_is_atomic(statement->op, target_load->dtype)) {
        Inst *address = emit_element_address(&coord->n, statement->target, statement->store, FIRST_VECTOR);
        CALL_DEVICE(b, statement->op == OP_ADD ? "atomic_add" : "atomic_max", TYPE_VOID, address, value);
    } else {
        if (statement->op != OP_COUNT)
            value =
                emit_binary(b, statement->op, load_element(coord, statement->target, statement->store, NULL), value);
        store_element(coord, statement->target, statement->store, value);
    }
    if (branch)
        end_if(b, branch);
}

static void lower_scatter(ThreadCoordinate coord, const ThreadGroups *groups) {
    UnrolledLoop loop = begin_unrolled_loop(coord, &groups->reduction, groups->thread_in_group, groups->size);
    for (int u = 0; u < loop.factor; u++)
        emit_scatter(&loop.coords[u], coord.n.nest->statements.items);
    end_strided_loop(coord.block, loop.strided);
}

// Applies the value at `coord`, whose predicate holds, with the warp's threads along its row.
static void scatter_row(ThreadCoordinate coord, Axes row_axes, Inst *lane) {
    const Nest *nest = coord.n.nest;
    Statement statement = nest->statements.items[0];
    statement.predicate = NULL;
    LinearizedRange row = linearize_axes(&coord, row_axes, get_innermost_axis(nest), nest->schedule.lanes);
    coord = set_lanes(coord, get_innermost_axis(nest), row.lanes);
    coord.in_bounds = NULL;
    StridedLoop loop = begin_strided_loop(coord.block, &row, emit_i64(coord.n.b, WARP_SIZE));
    coord = move_to_linear_index(coord, &row, emit_add(coord.n.b, loop.first, lane), loop.limit);
    emit_scatter(&coord, &statement);
    end_strided_loop(coord.block, loop);
}

// A warp takes one index of the axes along which the predicate varies, such as the partition. Its threads test 32
// values at once, and then all apply those that passed, in order.
static void lower_partitioned_scatter(ThreadCoordinate origin) {
    BlockLowering *block = origin.block;
    Builder *b = block->b;
    const Nest *nest = origin.n.nest;
    const Expr *predicate = nest->statements.items[0].predicate;
    Inst *lane = emit_binary(b, OP_AND, block->thread, emit_i64(b, WARP_SIZE - 1));
    Inst *warp = emit_binary(b, OP_LSHR, block->thread, emit_i64(b, WARP_BITS)), *minus_one = emit_i64(b, -1);
    LinearizedRange partitions = linearize_axes(&origin, predicate->axes & ~nest->reduction_axes, NO_AXIS, 1);
    LinearizedRange values = linearize_axes(&origin, nest->reduction_axes, NO_AXIS, 1);
    StridedLoop outer = begin_strided_loop(block, &partitions, emit_i64(b, block->k.kernel->thread_count / WARP_SIZE));
    origin = move_to_linear_index(origin, &partitions, emit_add(b, outer.first, warp), outer.limit);

    StridedLoop inner = begin_strided_loop(block, &values, emit_i64(b, WARP_SIZE));
    ThreadCoordinate tested = move_to_linear_index(origin, &values, emit_add(b, inner.first, lane), inner.limit);
    Inst *ballot = CALL_DEVICE(b, "collect_ballot", TYPE_I64,
                               emit_mask_and(b, tested.in_bounds, emit_value_at(&tested, predicate)));
    Inst *pending = emit_variable(b, ballot);
    Inst *loop = begin_loop(b, emit_i64(b, 0), CALL_DEVICE(b, "count_set_bits", TYPE_I64, ballot), emit_i64(b, 1));
    Inst *bits = emit_get(b, pending), *decremented = emit_add(b, bits, minus_one);
    Inst *offset =
        CALL_DEVICE(b, "count_set_bits", TYPE_I64, emit_binary(b, OP_AND, decremented, emit_unary(b, OP_NOT, bits)));
    emit_set(b, pending, emit_binary(b, OP_AND, bits, decremented));
    scatter_row(move_to_linear_index(origin, &values, emit_add(b, inner.first, offset), inner.limit),
                ~(predicate->axes | nest->reduction_axes), lane);
    end_loop(b, loop);
    end_strided_loop(block, inner);
    end_strided_loop(block, outer);
}

static void lower_in_groups(ThreadCoordinate origin, void (*lower_body)(ThreadCoordinate, const ThreadGroups *)) {
    const Nest *nest = origin.n.nest;
    ThreadGroups groups = create_thread_groups(&origin);
    StridedLoop loop = begin_strided_loop(origin.block, &groups.parallel, groups.count);
    ThreadCoordinate coord = set_lanes(origin, get_innermost_axis(nest), nest->schedule.lanes);
    Inst *index = emit_add(origin.n.b, loop.first, groups.group_index);
    lower_body(move_to_linear_index(coord, &groups.parallel, index, loop.limit), &groups);
    end_strided_loop(origin.block, loop);
}

static void lower_sort(KernelLowering *k, const Nest *nest) {
    const Tensor *keys = nest->statements.items[0].value->tensor, *positions = nest->statements.items[0].target;
    Size bytes = tensor_get_bytes(k->program, k->kernel, keys);
    Inst *key_address = emit_tensor_address(k, keys), *position_address = emit_tensor_address(k, positions);
    Inst *count = emit_kernel_size(k, size_div(bytes, program_constant(k->program, dtype_bytes(keys->dtype))));
    Inst *length = emit_kernel_size(k, nest->domain.sizes[nest->domain.rank - 1]);
    const char *function = format(k->program->compiler, "sort_rows<%s>", dtype_name(keys->dtype));
    CALL_DEVICE(&k->builder, function, TYPE_VOID, key_address, position_address, count, length);
}

// Each thread moves one pair to its rank in the merged run.
static void lower_merge(ThreadCoordinate origin) {
    BlockLowering *block = origin.block;
    KernelLowering *k = &block->k;
    Builder *b = block->b;
    const Nest *nest = origin.n.nest;
    const Statement *statement = nest->statements.items;
    int last = nest->domain.rank - 1;
    LinearizedRange range = linearize_axes(&origin, ~(Axes)0, NO_AXIS, 1);
    StridedLoop loop = begin_strided_loop(block, &range, emit_i64(b, k->kernel->thread_count));
    ThreadCoordinate coord = move_to_linear_index(origin, &range, emit_add(b, loop.first, block->thread), loop.limit);
    Inst *branch = coord.in_bounds ? begin_if(b, coord.in_bounds) : NULL;
    IndexMap identity = map_identity(&nest->domain);
    CALL_DEVICE(b, "merge_pair", TYPE_VOID,
                emit_element_address(&coord.n, statement->value->tensor, statement->value->index, FIRST_VECTOR),
                emit_kernel_size(k, nest->domain.sizes[last]),
                emit_element_address(&coord.n, statement->target, statement->store, FIRST_VECTOR),
                emit_kernel_size(k, statement->target->shape.sizes[last]),
                emit_kernel_size(k, substitute_indices(&coord.n, identity.index[last - 1], FIRST_VECTOR)),
                emit_kernel_size(k, substitute_indices(&coord.n, identity.index[last], FIRST_VECTOR)),
                emit_kernel_size(k, nest->merge.length), emit_kernel_size(k, nest->merge.span),
                emit_kernel_size(k, nest->merge.fan_in));
    if (branch)
        end_if(b, branch);
    end_strided_loop(block, loop);
}

void lower_gpu_nest(KernelLowering *k, const Nest *nest) {
    BlockLowering *block = (BlockLowering *)k;
    block->thread = emit_call_c(block->b, "get_thread_index", TYPE_I64, 0, NULL);
    if (nest->chain) {
        lower_chain(block, nest->chain);
        return;
    }
    if (nest->register_tile) {
        lower_register_tiles(block, nest);
        return;
    }
    MmaTile mma;
    if (match_nest_mma(k->kernel, nest, &mma)) {
        if (k->kernel->has_resident_operands)
            lower_resident_contraction(block, nest, mma);
        else
            lower_contraction(block, nest, &mma);
        return;
    }
    StageKind kind = STAGE_MAP;
    FOR_EACH (statement, nest->statements)
        kind = statement.kind == STAGE_MAP ? kind : statement.kind;
    ThreadCoordinate origin = hoist_invariant_loads(get_tile_origin(block, nest), nest);
    switch (kind) {
    case STAGE_MAP: lower_map(origin); break;
    case STAGE_REDUCE: lower_in_groups(origin, lower_reduction); break;
    case STAGE_SCAN: lower_in_groups(origin, lower_scan); break;
    case STAGE_SCATTER:
        nest_is_partitioned_scatter(nest) ? lower_partitioned_scatter(origin) : lower_in_groups(origin, lower_scatter);
        break;
    case STAGE_SORT: nest->merge.length ? lower_merge(origin) : lower_sort(&block->k, nest); break;
    case STAGE_LOOP: break;
    }
}
