// Maps linear indices to coordinates in a tile, and loads and stores the vector at a coordinate.
#include "passes/gpu/lower/lower.h"

enum { LOOP_BOUND_ALIGNMENT = WARP_SIZE };

// ---- Linearized ranges

ThreadCoordinate get_tile_origin(BlockLowering *block, const Nest *nest) {
    ThreadCoordinate coord = {block, .n = {&block->k, block->b, nest, .vectors = 1, .unroll_factor = 1}};
    compute_loop_ranges(&coord.n, LOOP_BOUND_ALIGNMENT);
    return set_lanes(coord, NO_AXIS, 1);
}

ThreadCoordinate set_lanes(ThreadCoordinate coord, int axis, int lanes) {
    Schedule schedule = {.lanes = lanes, .vector_count = 1, .unroll_axis = NO_AXIS, .unroll_factor = 1};
    schedule.vector_axis = lanes > 1 ? axis : NO_AXIS;
    coord.n.schedule = CLONE(coord.n.b->compiler, schedule);
    coord.n.vector_axes = axis_to_set(schedule.vector_axis);
    coord.n.active_count = NULL;
    coord.n.values = (Map){0};
    return coord;
}

static Size get_padded_extent(const NestLowering *n, int axis, Size length) {
    const Tiling *tiling = &n->nest->tiling;
    int k = tiling_find_axis(tiling, axis);
    Size extent = n->nest->domain.sizes[axis], padded = extent;
    if (k != NO_AXIS)
        padded = size_plus(n->k->kernel->axes[k].max_tile_size, tiling->halo[k].before + tiling->halo[k].after);
    if (size_is_constant(extent) && size_is_constant(padded))
        padded = size_min(padded, extent);
    return size_is_constant(padded) && !size_is_constant(length) ? padded : length;
}

static Size count_vectors(const LinearizedRange *range, int position, Size elements) {
    return size_ceil_div(elements, size_constant(elements->pool, position == range->axis_count - 1 ? range->lanes : 1));
}

LinearizedRange linearize_axes(const ThreadCoordinate *coord, Axes axes, int innermost, int lanes) {
    const NestLowering *n = &coord->n;
    axes &= shape_axes(&n->nest->domain);
    bool has_innermost = axes & axis_to_set(innermost);
    LinearizedRange range = {.lanes = has_innermost ? lanes : 1, .count = program_constant(n->k->program, 1)};
    FOR_EACH_BIT (p, axes & ~axis_to_set(innermost))
        range.axes[range.axis_count++] = (int8_t)p;
    if (has_innermost)
        range.axes[range.axis_count++] = (int8_t)innermost;
    range.max_count = range.count;
    for (int i = 0; i < range.axis_count; i++) {
        LoopRange bounds = n->ranges[range.axes[i]];
        range.lengths[i] = size_max(size_sub(bounds.end, bounds.start), program_constant(n->k->program, 0));
        range.padded_extents[i] = get_padded_extent(n, range.axes[i], range.lengths[i]);
        Size extent = i == range.outermost ? range.lengths[i] : range.padded_extents[i];
        range.count = size_mul(range.count, count_vectors(&range, i, extent));
        range.outermost += i == range.outermost && i < range.axis_count - 1 && size_is(range.padded_extents[i], 1);
        range.max_count = size_mul(range.max_count, count_vectors(&range, i, range.padded_extents[i]));
    }
    return range;
}

Inst *delinearize_index(Builder *b, Inst **index, Inst *extent) {
    Type type = (*index)->type;
    extent = emit_binary(b, OP_MAX, emit_cast(b, extent, type.dtype), emit_int(b, type, 1));
    Inst *quotient = emit_quotient(b, *index, extent), *remainder;
    if (extent->kind == INST_CONSTANT && __builtin_popcountll(extent->constant.i) == 1)
        remainder = emit_binary(b, OP_AND, *index, emit_int(b, type, extent->constant.i - 1));
    else
        remainder = emit_binary(b, OP_SUB, *index, emit_binary(b, OP_MUL, quotient, extent));
    *index = quotient;
    return remainder;
}

static void add_bounds_check(ThreadCoordinate *coord, Inst *value, Size bound) {
    Builder *b = coord->n.b;
    Inst *limit = emit_cast(b, emit_kernel_size(coord->n.k, bound), value->type.dtype);
    coord->in_bounds = emit_mask_and(b, coord->in_bounds, emit_binary(b, OP_LT, value, limit));
}

// Whether `range` is a matrix of scalars whose rows have a run-time length, and are not padded.
static bool has_dense_rows(const LinearizedRange *range) {
    int last = range->axis_count - 1;
    return last == range->outermost + 1 && range->lanes == 1 && range->padded_extents[last] == range->lengths[last] &&
           !size_is_constant(range->lengths[last]);
}

// The column is the size `index - row * row_length`, so the division cancels in the offset of a contiguous tensor.
static void move_in_dense_rows(NestLowering *n, const LinearizedRange *range, Inst *index) {
    int row_axis = range->axes[range->outermost], column_axis = range->axes[range->outermost + 1];
    Size row_length = range->lengths[range->outermost + 1];
    Interval interval = {0, SIZE_LIMIT - 1};
    Size linear = bind_new_symbol(n->k, emit_cast(n->b, index, DTYPE_I64), interval);
    delinearize_index(n->b, &index, emit_kernel_size(n->k, row_length));
    Size row = bind_new_symbol(n->k, emit_cast(n->b, index, DTYPE_I64), interval);
    n->index[row_axis] = size_add(n->ranges[row_axis].start, row);
    n->index[column_axis] = size_add(n->ranges[column_axis].start, size_sub(linear, size_mul(row, row_length)));
}

ThreadCoordinate move_to_linear_index(ThreadCoordinate coord, const LinearizedRange *range, Inst *index,
                                      int64_t limit) {
    NestLowering *n = &coord.n;
    n->values = (Map){0};
    if (range->axis_count > 1 && MAX(limit, size_interval(range->max_count).max) <= INT32_MAX)
        index = emit_cast(n->b, index, DTYPE_I32);
    if (size_interval(range->count).min < limit)
        add_bounds_check(&coord, index, range->count);
    for (int i = 0; i < range->outermost; i++)
        n->index[range->axes[i]] = n->ranges[range->axes[i]].start;
    if (has_dense_rows(range) && is_enabled(n->b->compiler, "cancel-divisions")) {
        move_in_dense_rows(n, range, index);
        return coord;
    }
    for (int i = range->axis_count - 1; i >= range->outermost; i--) {
        bool is_inner = i > range->outermost;
        int axis = range->axes[i], lanes = i == range->axis_count - 1 ? range->lanes : 1;
        Size vector_count = count_vectors(range, i, range->padded_extents[i]);
        Inst *axis_index = is_inner ? delinearize_index(n->b, &index, emit_kernel_size(n->k, vector_count)) : index;
        if (is_inner && range->padded_extents[i] != range->lengths[i])
            add_bounds_check(&coord, axis_index, count_vectors(range, i, range->lengths[i]));
        Interval interval = {0, MIN(MAX(size_interval(vector_count).max, 2), SIZE_LIMIT / lanes) - 1};
        Size offset = size_times(bind_new_symbol(n->k, emit_cast(n->b, axis_index, DTYPE_I64), interval), lanes);
        n->index[axis] = size_add(n->ranges[axis].start, offset);
        if (!size_is_multiple(range->lengths[i], lanes))
            n->active_count = size_sub(range->lengths[i], offset);
    }
    return coord;
}

StridedLoop begin_strided_loop(BlockLowering *block, const LinearizedRange *range, Inst *step) {
    enum { MAX_STEP = 1 << 16 }; // above any block's threads times MAX_UNROLL_FACTOR
    Builder *b = block->b;
    int64_t max_count = MIN(size_interval(range->max_count).max, SIZE_LIMIT);
    if (step->kind == INST_CONSTANT && max_count <= step->constant.i)
        return (StridedLoop){NULL, emit_i64(b, 0), step->constant.i};
    Inst *loop = begin_loop(b, emit_i64(b, 0), emit_kernel_size(&block->k, range->count), step);
    bool is_divisible = step->kind == INST_CONSTANT && max_count % step->constant.i == 0;
    return (StridedLoop){loop, loop, is_divisible ? max_count : max_count + MAX_STEP};
}

void end_strided_loop(BlockLowering *block, StridedLoop loop) {
    if (loop.inst)
        end_loop(block->b, loop.inst);
}

// ---- Accesses

Inst *emit_bounds_mask(ThreadCoordinate *coord) {
    NestLowering *n = &coord->n;
    if (!n->active_count)
        return coord->in_bounds;
    Type type = {DTYPE_I32, n->schedule->lanes};
    Inst *count = emit_binary(n->b, OP_MIN, emit_kernel_size(n->k, n->active_count), emit_i64(n->b, type.lanes));
    count = emit_cast(n->b, count, DTYPE_I32);
    count = coord->in_bounds ? emit_select(n->b, coord->in_bounds, count, emit_int(n->b, count->type, 0)) : count;
    return emit_binary(n->b, OP_LT, emit_iota(n->b, type), count);
}

static Inst *broadcast_mask(Builder *b, Inst *mask, int lanes) {
    return mask ? emit_broadcast(b, mask, lanes) : NULL;
}

// Whether the first lane is in bounds, if some lanes may not be.
static Inst *emit_vector_in_bounds(ThreadCoordinate *coord) {
    Builder *b = coord->n.b;
    Inst *active_count = emit_kernel_size(coord->n.k, coord->n.active_count);
    return emit_mask_and(b, coord->in_bounds, emit_binary(b, OP_LT, emit_i64(b, 0), active_count));
}

// Scratch is allocated in multiples of ACCESS_BYTES, so an aligned vector is inside it if its first lane is.
static bool is_aligned_in_scratch(NestLowering *n, const Tensor *tensor, const Size *index) {
    int lanes = n->schedule->lanes;
    Size offset = substitute_indices(n, get_element_offset(n, tensor, index), FIRST_VECTOR);
    return tensor->memory_space == SPACE_SCRATCH && lanes * dtype_bytes(tensor->dtype) <= ACCESS_BYTES &&
           size_is_multiple(offset, lanes);
}

Inst *load_element(ThreadCoordinate *coord, const Tensor *tensor, const Size *index, Inst *guard) {
    NestLowering *n = &coord->n;
    Builder *b = n->b;
    Inst *base = emit_tensor_address(n->k, tensor);
    if (base->type.dtype != DTYPE_POINTER) // a scalar parameter, which is passed by value
        return guard ? emit_select(b, guard, base, emit_int(b, base->type, 0)) : base;
    Size stride = get_element_stride(n, tensor, index, n->schedule->vector_axis);
    if (stride && size_is(stride, 0) && (!guard || guard->type.lanes == 1))
        return emit_load(b, (Type){tensor->dtype, 1}, emit_element_address(n, tensor, index, FIRST_VECTOR),
                         emit_mask_and(b, coord->in_bounds, guard));

    Type type = {tensor->dtype, n->schedule->lanes};
    Inst *mask = broadcast_mask(b, emit_mask_and(b, emit_bounds_mask(coord), guard), type.lanes);
    if (stride && size_is(stride, 1)) {
        Inst *address = emit_element_address(n, tensor, index, FIRST_VECTOR);
        if (!n->active_count || guard || !is_aligned_in_scratch(n, tensor, index))
            return emit_load(b, type, address, mask);
        Inst *whole = emit_load(b, type, address, emit_broadcast(b, emit_vector_in_bounds(coord), type.lanes));
        return emit_select(b, mask, whole, emit_int(b, type, 0));
    }
    Size offset = get_element_offset(n, tensor, index);
    return emit_gather(b, type.dtype, base,
                       emit_broadcast(b, emit_size_lanes(n, offset, FIRST_VECTOR, DTYPE_I64), type.lanes), mask);
}

static const Tensor *get_first_version(const Tensor *tensor) {
    return tensor->storage ? tensor->storage : tensor;
}

// Whether `expr` loads a global element that always exists, and that `nest` doesn't write.
static bool is_invariant_load(const Nest *nest, const Expr *expr) {
    if (expr->kind != EXPR_LOAD || expr->operand_count || expr->tensor->memory_space != SPACE_GLOBAL)
        return false;
    for (int d = 0; d < expr->tensor->shape.rank; d++)
        if (!size_is_constant(expr->index[d]) || expr->index[d]->constant < 0 ||
            expr->index[d]->constant >= size_interval(expr->tensor->shape.sizes[d]).min)
            return false;
    FOR_EACH (statement, nest->statements)
        if (get_first_version(statement.target) == get_first_version(expr->tensor))
            return false;
    return true;
}

ThreadCoordinate hoist_invariant_loads(ThreadCoordinate origin, const Nest *nest) {
    Compiler *c = origin.n.b->compiler;
    ThreadCoordinate unmasked = set_lanes(origin, NO_AXIS, 1);
    unmasked.in_bounds = NULL;
    Map *loads = NEW(c, Map);
    FOR_EACH (expr, nest->exprs)
        if (is_invariant_load(nest, expr) && is_enabled(c, "hoist-invariant-loads"))
            MAP_PUT(c, loads, expr, load_element(&unmasked, expr->tensor, expr->index, NULL));
    origin.invariant_loads = loads;
    return origin;
}

static void emit_loads(ThreadCoordinate *coord, const Expr *expr, Map *visited) {
    NestLowering *n = &coord->n;
    expr = resolve_selects(n, expr);
    if (!expr->has_loads || MAP_GET(visited, expr) || find_cached_value(n, expr, FIRST_VECTOR))
        return;
    MAP_PUT(n->b->compiler, visited, expr, expr);
    for (int i = 0; i < expr->operand_count; i++)
        emit_loads(coord, expr->operands[i], visited);
    if (expr->kind != EXPR_LOAD)
        return;
    Inst *guard = expr->guard ? emit_value(n, expr->guard, FIRST_VECTOR) : NULL;
    Inst *hoisted = coord->invariant_loads ? MAP_GET(coord->invariant_loads, expr) : NULL;
    cache_value(n, expr, FIRST_VECTOR, hoisted ? hoisted : load_element(coord, expr->tensor, expr->index, guard));
}

void load_operands(ThreadCoordinate *coord, const Expr *expr) {
    emit_loads(coord, expr, &(Map){0});
}

Inst *emit_value_at(ThreadCoordinate *coord, const Expr *expr) {
    load_operands(coord, expr);
    return emit_value(&coord->n, expr, FIRST_VECTOR);
}

void store_lanes(Builder *b, Inst *address, Inst *stride, Inst *value, Inst *mask) {
    if (value->type.lanes == 1 || inst_is_one(stride)) {
        emit_store(b, address, value, broadcast_mask(b, mask, value->type.lanes));
        return;
    }
    for (int lane = 0; lane < value->type.lanes; lane++) {
        Inst *offset = emit_scale(b, stride, lane);
        emit_store(b, emit_address(b, address, offset, dtype_bytes(value->type.dtype)), emit_lane(b, value, lane),
                   mask ? emit_lane(b, mask, lane) : NULL);
    }
}

// Whether the lanes that are out of bounds would be stored to the padding of a row of scratch.
static bool can_store_whole_vector(NestLowering *n, const Tensor *tensor, const Size *index) {
    int axis = n->schedule->vector_axis, inner = tensor->layout.inner_axis;
    return n->active_count && !tensor->storage && access_find_axis(tensor, index, axis) == inner && inner != NO_AXIS &&
           tensor->shape.sizes[inner] == n->nest->domain.sizes[axis] && is_aligned_in_scratch(n, tensor, index);
}

void store_element(ThreadCoordinate *coord, const Tensor *tensor, const Size *index, Inst *value) {
    NestLowering *n = &coord->n;
    Size stride = get_element_stride(n, tensor, index, n->schedule->vector_axis);
    VERIFY(n->b->compiler, stride);
    bool is_whole = size_is(stride, 1) && can_store_whole_vector(n, tensor, index);
    Inst *mask = is_whole ? emit_vector_in_bounds(coord) : emit_bounds_mask(coord);
    store_lanes(n->b, emit_element_address(n, tensor, index, FIRST_VECTOR),
                emit_kernel_size(n->k, substitute_indices(n, stride, FIRST_VECTOR)),
                emit_broadcast(n->b, value, n->schedule->lanes), mask);
}

void store_reduced(ThreadCoordinate *coord, const Statement *statement, Inst *value) {
    Builder *b = coord->n.b;
    const Nest *nest = coord->n.nest;
    Inst *is_first = emit_is_first_tile(coord->n.k, get_accumulated_axes(nest));
    if (needs_gpu_initializer(nest)) // an initializer nest has written the target
        is_first = emit_int(b, TYPE_MASK, false);
    if (is_first) {
        Inst *previous = load_element(coord, statement->target, statement->store, emit_unary(b, OP_NOT, is_first));
        value = emit_select(b, is_first, value, emit_binary(b, statement->op, previous, value));
    }
    store_element(coord, statement->target, statement->store, value);
}

void store_maps(ThreadCoordinate *coord) {
    Inst *in_bounds = coord->in_bounds;
    FOR_EACH (statement, coord->n.nest->statements) {
        if (statement.kind != STAGE_MAP || !has_effect(&coord->n, &statement))
            continue;
        Inst *value = emit_value_at(coord, statement.value);
        if (statement.predicate)
            coord->in_bounds = emit_mask_and(coord->n.b, in_bounds, emit_value_at(coord, statement.predicate));
        store_element(coord, statement.target, statement.store, value);
        coord->in_bounds = in_bounds;
    }
}
