// Lowers a register-tiled reduction: see register_tiles.h. No load is masked. A thread whose tile is out of bounds
// skips the loop, and a partial tile repeats its last row or column.
#include "passes/gpu/lower/mma.h"
#include "passes/gpu/register_tiles.h"

enum { MAX_POINTS = MAX_REGISTER_TILE_SIDE * MAX_REGISTER_TILE_SIDE * MAX_REGISTER_TILE_SIDE };

typedef struct TileEmitter {
    BlockLowering *block;
    Builder *b;
    const Nest *nest;
    const RegisterTile *tile;
    int row_count, column_count, result_count; // of one thread and statement
    Accumulator *accumulators;                 // by statement, row and column
    Inst *results;                             // an array of one statement's, for loading its rows as vectors
    Inst *exchange_slot;                       // the thread's index among those that have a tile
} TileEmitter;

// Returns the first point of register tile `index`, which may exceed the tile count.
static ThreadCoordinate locate_tile(const TileEmitter *t, Inst *index) {
    Builder *b = t->b;
    const RegisterTile *tile = t->tile;
    ThreadCoordinate coord = get_tile_origin(t->block, t->nest);
    Axes remaining = shape_axes(&t->nest->domain) & ~AXIS(tile->k_axis);
    index = emit_cast(b, index, DTYPE_I32);
    while (remaining) {
        int axis = get_last_axis(remaining), count = tile->extents[axis] / tile->factors[axis];
        int stride = axis == tile->row_axis && tile->row_stride > 1 ? 1 : tile->factors[axis];
        remaining &= ~AXIS(axis);
        Inst *position = emit_cast(b, remaining ? delinearize_index(b, &index, emit_i64(b, count)) : index, DTYPE_I64);
        Size length = get_range_length(&coord.n, axis);
        Size limit = size_min(size_ceil_div(length, program_constant(coord.n.k->program, stride)),
                              program_constant(coord.n.k->program, count));
        if (!size_is(limit, count) || (!remaining && tile->tile_count % BLOCK_THREADS))
            coord.in_bounds =
                emit_mask_and(b, coord.in_bounds, emit_binary(b, OP_LT, position, emit_kernel_size(coord.n.k, limit)));
        Size symbol = bind_new_symbol(coord.n.k, position, (Interval){0, MAX(count - 1, 1)});
        coord.n.index[axis] = size_add(coord.n.index[axis], size_times(symbol, stride));
    }
    return coord;
}

// ---- The loop along K. A thread's points are numbered by k, row and column.

static int get_point_stride(const TileEmitter *t, int axis) {
    return axis == t->tile->column_axis ? 1 : axis == t->tile->row_axis ? t->column_count : t->result_count;
}

static int get_point_offset(const TileEmitter *t, int point, int axis) {
    return point / get_point_stride(t, axis) % t->tile->factors[axis];
}

static ThreadCoordinate move_to_point(const TileEmitter *t, ThreadCoordinate coord, int point) {
    FOR_EACH_BIT (p, shape_axes(&t->nest->domain)) {
        int offset = get_point_offset(t, point, (int)p) * ((int)p == t->tile->row_axis ? t->tile->row_stride : 1);
        coord.n.index[p] = size_plus(coord.n.index[p], offset);
        if (offset && !(t->tile->vector_axes & AXIS(p)))
            coord.n.index[p] = size_min(coord.n.index[p], size_plus(coord.n.ranges[p].end, -1));
    }
    return set_lanes(coord, NO_AXIS, 1);
}

// Emits each element of `load` once, and records its value in all the `points` that read it.
static void load_points(const TileEmitter *t, const Expr *load, ThreadCoordinate *points, int point_count) {
    int axis = find_load_vector_axis(t->tile, load);
    Inst *vectors[MAX_POINTS] = {0};
    for (int point = 0; point < point_count; point++) {
        int first = 0;
        FOR_EACH_BIT (p, load->axes & ~axis_to_set(axis))
            first += get_point_offset(t, point, (int)p) * get_point_stride(t, (int)p);
        if (!vectors[first]) {
            ThreadCoordinate coord = set_lanes(points[first], axis, get_axis_factor(t->tile, axis));
            vectors[first] = emit_value_at(&coord, load);
        }
        int lane = axis == NO_AXIS ? 0 : get_point_offset(t, point, axis);
        cache_value(&points[point].n, resolve_selects(&points[point].n, load), FIRST_VECTOR,
                    emit_lane(t->b, vectors[first], lane));
    }
}

// Opens the loop over the steps of thread `split` of those that share a tile, and moves `coord` to the current step.
static Inst *begin_step_loop(const TileEmitter *t, ThreadCoordinate *coord, Inst *split) {
    Builder *b = t->b;
    int axis = t->tile->k_axis, factor = t->tile->factors[axis], split_count = t->tile->split_count;
    Size count = size_div(get_range_length(&coord->n, axis), program_constant(coord->n.k->program, factor));
    bool is_uniform = size_is_constant(count) && count->constant % split_count == 0;
    Inst *loop = begin_loop(b, is_uniform ? emit_i64(b, 0) : split, emit_kernel_size(coord->n.k, count),
                            emit_i64(b, split_count));
    loop->unroll_count = t->tile->unroll_count;
    Interval range = {0, MAX(MIN(size_interval(count).max, SIZE_LIMIT / factor) - 1, 1)};
    Size step = bind_new_symbol(coord->n.k, is_uniform ? emit_add(b, loop, split) : loop, range);
    coord->n.index[axis] = size_add(coord->n.index[axis], size_times(step, factor));
    return loop;
}

// The loads that don't vary along K are emitted before the loop, and the others inside it.
static void accumulate_tile(const TileEmitter *t, ThreadCoordinate origin, Inst *split) {
    int k_axis = t->tile->k_axis, point_count = t->result_count * t->tile->factors[k_axis];
    ThreadCoordinate *points = NEW_ARRAY(t->b->compiler, ThreadCoordinate, point_count);
    origin.in_bounds = NULL;
    for (int point = 0; point < point_count; point++)
        points[point] = move_to_point(t, origin, point);
    FOR_EACH (expr, t->nest->exprs)
        if (expr->kind == EXPR_LOAD && !(expr->axes & AXIS(k_axis)) && !expr->operand_count)
            load_points(t, expr, points, point_count);

    Inst *loop = begin_step_loop(t, &origin, split);
    for (int point = 0; point < point_count; point++)
        points[point].n.index[k_axis] = size_plus(origin.n.index[k_axis], get_point_offset(t, point, k_axis));
    FOR_EACH (expr, t->nest->exprs)
        if (expr->kind == EXPR_LOAD && (expr->axes & AXIS(k_axis) || expr->operand_count))
            load_points(t, expr, points, point_count);
    for (int s = 0; s < t->nest->statements.count; s++)
        for (int point = 0; point < point_count; point++)
            accumulator_add(&points[point].n, &t->nest->statements.items[s],
                            t->accumulators[s * t->result_count + point % t->result_count], FIRST_VECTOR, NULL);
    end_loop(t->b, loop);
}

// ---- Results. Each row of a register tile is a vector.

static void store_row(const TileEmitter *t, ThreadCoordinate coord, Inst *row, const Statement *statement,
                      Inst *value) {
    const RegisterTile *tile = t->tile;
    coord = set_lanes(coord, tile->column_axis, t->column_count);
    if (t->row_count > 1) {
        Size *index = &coord.n.index[tile->row_axis];
        Size offset = size_times(bind_new_symbol(coord.n.k, row, (Interval){0, t->row_count - 1}), tile->row_stride);
        Inst *limit = emit_kernel_size(coord.n.k, size_sub(coord.n.ranges[tile->row_axis].end, *index));
        if (!(tile->vector_axes & AXIS(tile->row_axis)))
            coord.in_bounds = emit_mask_and(t->b, coord.in_bounds,
                                            emit_binary(t->b, OP_LT, emit_kernel_size(coord.n.k, offset), limit));
        *index = size_add(*index, offset);
    }
    if (t->column_count > 1 && !(tile->vector_axes & AXIS(tile->column_axis)))
        coord.n.active_count = size_sub(coord.n.ranges[tile->column_axis].end, coord.n.index[tile->column_axis]);
    store_reduction_result(&coord, statement, value, tile->is_carried);
}

// Combines the rows of the threads that share each tile, in order. They are in the buffer by row, split and tile.
static void combine_splits(const TileEmitter *t, const Statement *statement, Inst *buffer) {
    Builder *b = t->b;
    int tile_count = t->tile->tile_count, split_count = t->tile->split_count;
    Type type = {DTYPE_F32, t->column_count};
    int row_bytes = type.lanes * dtype_bytes(type.dtype);
    Inst *loop =
        begin_loop(b, t->block->thread, emit_i64(b, (int64_t)t->row_count * tile_count), emit_i64(b, BLOCK_THREADS));
    Inst *row = emit_cast(b, loop, DTYPE_I32), *index = delinearize_index(b, &row, emit_i64(b, tile_count));
    row = emit_cast(b, row, DTYPE_I64);
    index = emit_cast(b, index, DTYPE_I64);
    Inst *first = emit_add(b, emit_scale(b, row, (int64_t)split_count * tile_count), index);
    first = emit_address(b, buffer, first, row_bytes);
    Inst *total = emit_variable(b, emit_load(b, type, first, NULL));
    Inst *split = begin_loop(b, emit_i64(b, 1), emit_i64(b, split_count), emit_i64(b, 1));
    split->unroll_count = split_count;
    Inst *value = emit_load(b, type, emit_address(b, first, emit_scale(b, split, tile_count), row_bytes), NULL);
    emit_set(b, total, emit_binary(b, statement->op, emit_get(b, total), value));
    end_loop(b, split);
    store_row(t, locate_tile(t, index), row, statement, emit_get(b, total));
    end_loop(b, loop);
}

// Copies statement `s`'s accumulators to `t->results`. Those that are carried start again.
static void take_accumulators(const TileEmitter *t, int s) {
    Builder *b = t->b;
    int bytes = dtype_bytes(DTYPE_F32);
    for (int i = 0; i < t->result_count; i++) {
        Accumulator accumulator = t->accumulators[s * t->result_count + i];
        emit_store(b, emit_address(b, t->results, emit_i64(b, i), bytes), emit_get(b, accumulator.partial), NULL);
        if (t->tile->is_carried)
            accumulator_flush(b, &t->nest->statements.items[s], accumulator, NULL);
    }
}

static Inst *emit_exchange_address(const TileEmitter *t, int s) {
    return emit_address(t->b, t->block->buffer, emit_i64(t->b, s), get_exchange_bytes(t->tile));
}

static void store_results(const TileEmitter *t, ThreadCoordinate origin, Inst *has_work) {
    Builder *b = t->b;
    const Statement *statements = t->nest->statements.items;
    int row_bytes = t->column_count * dtype_bytes(DTYPE_F32), thread_count = t->tile->tile_count * t->tile->split_count;
    for (int s = 0; s < t->nest->statements.count; s++) {
        take_accumulators(t, s);
        Inst *row = begin_loop(b, emit_i64(b, 0), emit_i64(b, t->row_count), emit_i64(b, 1));
        Inst *value =
            emit_load(b, (Type){DTYPE_F32, t->column_count}, emit_address(b, t->results, row, row_bytes), NULL);
        if (t->tile->split_count == 1) {
            store_row(t, origin, row, &statements[s], value);
        } else {
            Inst *slot = emit_add(b, emit_scale(b, row, thread_count), t->exchange_slot);
            store_lanes(b, emit_address(b, emit_exchange_address(t, s), slot, row_bytes), emit_i64(b, 1), value,
                        has_work);
        }
        end_loop(b, row);
    }
    if (t->tile->split_count == 1)
        return;
    emit_barrier(b);
    for (int s = 0; s < t->nest->statements.count; s++)
        combine_splits(t, &statements[s], emit_exchange_address(t, s));
}

static void create_tile_accumulators(TileEmitter *t) {
    Builder *b = t->b;
    Block *current = b->block;
    b->block = &b->function->body;
    t->results = emit_stack(b, (int64_t)t->result_count * dtype_bytes(DTYPE_F32));
    b->block = current;
    t->accumulators = NEW_ARRAY(b->compiler, Accumulator, t->nest->statements.count * t->result_count);
    for (int i = 0; i < t->nest->statements.count * t->result_count; i++) {
        const Statement *statement = &t->nest->statements.items[i / t->result_count];
        t->accumulators[i] = t->tile->is_carried ? create_carried_accumulator(b, statement, 1)
                                                 : accumulator_new(b, statement, 1, (Type){0});
    }
}

void lower_register_tiles(BlockLowering *block, const Nest *nest) {
    Builder *b = block->b;
    const RegisterTile *tile = nest->register_tile;
    TileEmitter t = {
        block, b, nest, tile, get_axis_factor(tile, tile->row_axis), .column_count = tile->factors[tile->column_axis]};
    t.result_count = t.row_count * t.column_count;
    t.exchange_slot = block->thread;
    Inst *index = block->thread, *split = emit_i64(b, 0), *loop = NULL, *has_work = NULL;
    if (tile->tile_count > BLOCK_THREADS) {
        index = loop = begin_loop(b, index, emit_i64(b, tile->tile_count), emit_i64(b, BLOCK_THREADS));
    } else if (tile->split_count > 1) {
        split = index;
        index = delinearize_index(b, &split, emit_i64(b, tile->split_stride));
        if (tile->split_stride * tile->split_count < BLOCK_THREADS)
            has_work = emit_binary(b, OP_LT, split, emit_i64(b, tile->split_count));
        if (tile->split_stride > tile->tile_count) {
            has_work = emit_mask_and(b, has_work, emit_binary(b, OP_LT, index, emit_i64(b, tile->tile_count)));
            t.exchange_slot = emit_add(b, emit_scale(b, split, tile->tile_count), index);
        }
    }
    create_tile_accumulators(&t);
    ThreadCoordinate origin = locate_tile(&t, index);
    Inst *branch = begin_optional_if(b, emit_mask_and(b, origin.in_bounds, has_work));
    accumulate_tile(&t, origin, split);
    end_optional_if(b, branch);
    branch = begin_optional_if(b, tile->is_carried ? emit_is_last_tile(block, nest) : NULL);
    store_results(&t, origin, has_work);
    end_optional_if(b, branch);
    if (loop)
        end_loop(b, loop);
}
