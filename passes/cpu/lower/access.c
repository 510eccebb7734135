// Loads and stores for one vector of a register block: contiguous accesses at stride 1, shuffles at small strides,
// transposes where the unroll axis is contiguous, and gathers otherwise.
#include "passes/cpu/lower/lower.h"

enum { NONTEMPORAL_STORE_BYTES = 16 }; // the alignment that any allocator gives
enum { MIN_NONTEMPORAL_ROW = 512 };    // in elements; empirical

// ---- Masks

// How many of a vector's lanes are active, or -1 if that is only known at run time.
static int count_active_lanes(const NestLowering *n, int vector) {
    int lanes = n->schedule->lanes;
    if (!n->active_count)
        return lanes;
    return size_is_constant(n->active_count) ? MIN((int)n->active_count->constant - vector * lanes, lanes) : -1;
}

Inst *emit_lane_mask(NestLowering *n, int vector) {
    int lanes = n->schedule->lanes;
    if (count_active_lanes(n, vector) == lanes)
        return NULL;
    Inst *count =
        emit_cast(n->b, emit_kernel_size(n->k, size_plus(n->active_count, (int64_t)-vector * lanes)), DTYPE_I32);
    return emit_binary(n->b, OP_LT, emit_iota(n->b, (Type){DTYPE_I32, lanes}), count);
}

// Whether the lanes past the end fall in the tensor's padding, where they do no harm.
static bool overruns_into_padding(const NestLowering *n, const Tensor *tensor, const Size *index) {
    const Schedule *schedule = n->schedule;
    const Layout *layout = &tensor->layout;
    if (!n->is_aligned || index_get_axis(index[layout->inner_axis]) != schedule->vector_axis ||
        MAX(layout->panel_width, layout->padding) % schedule->lanes != 0)
        return false;
    int k = tiling_find_axis(&n->nest->tiling, schedule->vector_axis);
    if (tiling_find_axis(&tensor->tiling, layout->inner_axis) != NO_AXIS)
        return tensor->tiling.halo[k].before == 0 &&
               tensor->shape.sizes[layout->inner_axis] == n->nest->domain.sizes[schedule->vector_axis];
    // Only the last tile ends in the middle of a vector.
    return k == NO_AXIS ||
           (n->k->kernel->axes[k].tile_multiple % schedule->lanes == 0 && !n->nest->tiling.halo[k].after);
}

static Inst *advance_pointer(Builder *b, Inst *pointer, DType dtype, int64_t elements) {
    return emit_address(b, pointer, emit_i64(b, elements), dtype_bytes(dtype));
}

// ---- Loads

// Loads every `stride`th element, with vector loads that do not read past the last such element.
static Inst *load_strided(Builder *b, Type type, Inst *pointer, int stride) {
    int lanes = type.lanes, span = stride * (lanes - 1) + 1, shuffle_mask[MAX_LANES];
    Inst *result = NULL;
    for (int covered = 0; covered < span; covered += lanes) {
        int first = MIN(covered, span - lanes);
        for (int i = 0; i < lanes; i++) {
            bool is_in_vector = i * stride >= covered && i * stride < covered + lanes;
            shuffle_mask[i] = is_in_vector ? lanes + i * stride - first : i;
        }
        Inst *next = emit_load(b, type, advance_pointer(b, pointer, type.dtype, first), NULL);
        result = emit_shuffle(b, result ? result : next, next, lanes, shuffle_mask);
    }
    return result;
}

// Loads and caches all of the block's unrolled iterations at once. Inactive lanes repeat the last active one.
static Inst *load_transposed(NestLowering *n, const Expr *load, UnrollPosition position, Size stride) {
    Builder *b = n->b;
    Type type = {load->dtype, n->schedule->lanes};
    Inst *iota = emit_iota(b, (Type){DTYPE_I32, type.lanes}), *rows[MAX_BLOCK_UNROLL];
    Inst *mask =
        n->unroll_factor < type.lanes ? emit_binary(b, OP_LT, iota, emit_int(b, iota->type, n->unroll_factor)) : NULL;
    Size first = substitute_indices(n, get_element_offset(n, load->tensor, load->index), (UnrollPosition){0, 0});
    stride = substitute_indices(n, stride, (UnrollPosition){0, 0});
    for (int lane = 0; lane < type.lanes; lane++) {
        Size step = program_constant(n->k->program, lane);
        if (n->active_count)
            step = size_min(step, size_plus(n->active_count, -1));
        rows[lane] =
            emit_load(b, type, emit_offset_address(n, load->tensor, size_add(first, size_mul(step, stride))), mask);
    }
    transpose_rows(b, rows);
    for (int iteration = 0; iteration < n->unroll_factor; iteration++)
        cache_value(n, load, (UnrollPosition){0, iteration}, rows[iteration]);
    return rows[position.iteration];
}

// The zeros that are read instead of the tensor where a uniform guard is false.
static Inst *emit_zero_buffer(NestLowering *n, const Expr *load) {
    static const char bytes[8 * MAX_LANES] = {0};
    return emit_data(n->b, bytes, (int64_t)n->schedule->lanes * dtype_bytes(load->dtype));
}

static Inst *load_gathered(NestLowering *n, const Expr *load, UnrollPosition position, Size stride, Inst *mask,
                           Inst *uniform_guard) {
    Builder *b = n->b;
    Size offset = get_element_offset(n, load->tensor, load->index);
    Inst *base, *offsets;
    if (stride) {
        Type type = {fits_i32(size_times(stride, n->schedule->lanes)) ? DTYPE_I32 : DTYPE_I64, n->schedule->lanes};
        offsets = emit_binary(b, OP_MUL, emit_iota(b, type), emit_size_lanes(n, stride, position, type.dtype));
        base = emit_element_address(n, load->tensor, load->index, position);
    } else {
        offsets = emit_size_lanes(n, offset, position, fits_i32(offset) ? DTYPE_I32 : DTYPE_I64);
        base = emit_tensor_address(n->k, load->tensor);
    }
    if (uniform_guard) {
        offsets =
            emit_binary(b, OP_AND, offsets, emit_unary(b, OP_NEG, emit_cast(b, uniform_guard, offsets->type.dtype)));
        base = emit_select(b, uniform_guard, base, emit_zero_buffer(n, load));
    }
    return emit_gather(b, load->dtype, base, emit_broadcast(b, offsets, n->schedule->lanes), mask);
}

// Scalarized load. If an index has a division, each lane's address is simpler than the vector of addresses.
static Inst *load_by_lanes(NestLowering *n, const Expr *load, UnrollPosition position) {
    int axis = n->schedule->vector_axis, lanes = n->schedule->lanes;
    Size first = n->index[axis];
    Inst *result = NULL;
    for (int lane = 0; lane < lanes; lane++) {
        n->index[axis] = size_plus(first, lane);
        Inst *value =
            emit_load(n->b, (Type){load->dtype, 1}, emit_element_address(n, load->tensor, load->index, position), NULL);
        result = result ? insert_lane(n->b, result, lane, value) : emit_broadcast(n->b, value, lanes);
    }
    n->index[axis] = first;
    return result;
}

static Inst *emit_guarded_address(NestLowering *n, const Expr *load, UnrollPosition position, Inst *guard) {
    Inst *address = emit_element_address(n, load->tensor, load->index, position);
    return guard ? emit_select(n->b, guard, address, emit_zero_buffer(n, load)) : address;
}

// Two unrolled iterations may reach one address through different expressions.
static Inst *load_cached(NestLowering *n, Type type, Inst *address, Inst *mask) {
    const Inst *key[] = {address, mask};
    Inst *value = MAP_GET(&n->values, key);
    if (!value || !type_equals(value->type, type)) {
        value = emit_load(n->b, type, address, mask);
        MAP_PUT(n->b->compiler, &n->values, key, value);
    }
    return value;
}

// Loads at a stride of 2 to 4. If the tensor provably holds whole interleave groups, the loads of a group's other
// elements share these vectors.
static Inst *load_interleaved(NestLowering *n, const Expr *load, UnrollPosition position, Size stride) {
    const Tensor *tensor = load->tensor;
    Type type = {load->dtype, n->schedule->lanes};
    int factor = (int)stride->constant, inner = tensor->layout.inner_axis;
    Size offset = substitute_indices(n, get_element_offset(n, tensor, load->index), position);
    bool has_whole_rows = tensor->memory_space == SPACE_GLOBAL || tiling_find_axis(&tensor->tiling, inner) == NO_AXIS;
    Size group_index = has_whole_rows ? size_mod(offset, stride) : NULL;
    if (!group_index || !size_is_divisible(tensor->shape.sizes[inner], stride) || tensor->layout.padding != 1 ||
        !size_is_constant(group_index))
        return load_strided(n->b, type, emit_offset_address(n, tensor, offset), factor);
    Inst *vectors[MAX_BLOCK_UNROLL];
    for (int v = 0; v < factor; v++) {
        Size start = size_plus(offset, (int64_t)v * type.lanes - group_index->constant);
        vectors[v] = load_cached(n, type, emit_offset_address(n, tensor, start), NULL);
    }
    return deinterleave_vectors(n->b, vectors, factor, (int)group_index->constant);
}

// Whether a vector of a packed literal may span two panels. A nest's own packed copies are laid out so that none does.
static bool may_straddle_panels(const NestLowering *n, const Tensor *tensor) {
    return tensor->layout.has_dense_panels && (!n->is_aligned || tensor->layout.panel_width % n->schedule->lanes != 0);
}

Inst *lower_load(NestLowering *n, const Expr *load, UnrollPosition position) {
    Builder *b = n->b;
    const Schedule *schedule = n->schedule;
    Type type = {load->dtype, schedule->lanes};
    Inst *guard = load->guard ? emit_value(n, load->guard, position) : NULL;
    bool is_uniform = !guard || guard->type.lanes == 1;
    Size stride = get_element_stride(n, load->tensor, load->index, schedule->vector_axis);
    if (stride_is(stride, 1) && may_straddle_panels(n, load->tensor))
        stride = NULL;
    if (stride_is(stride, 0)) {
        Inst *is_read = is_uniform ? guard : emit_any(b, emit_mask_and(b, emit_lane_mask(n, position.vector), guard));
        Inst *value = emit_load(b, (Type){load->dtype, 1}, emit_guarded_address(n, load, position, is_read), NULL);
        return is_uniform ? value : emit_select(b, guard, value, emit_int(b, value->type, 0));
    }
    Inst *mask = emit_lane_mask(n, position.vector);
    if (stride_is(stride, 1)) {
        mask = mask && overruns_into_padding(n, load->tensor, load->index) ? NULL : mask;
        Inst *address = emit_guarded_address(n, load, position, is_uniform ? guard : NULL);
        return load_cached(n, type, address, emit_mask_and(b, mask, is_uniform ? NULL : guard));
    }
    mask = emit_mask_and(b, mask, guard ? emit_broadcast(b, guard, type.lanes) : NULL);
    if (stride_is(stride, -1)) {
        Inst *last = advance_pointer(b, emit_element_address(n, load->tensor, load->index, position), type.dtype,
                                     1 - type.lanes);
        return reverse_lanes(b, emit_load(b, type, last, mask ? reverse_lanes(b, mask) : NULL));
    }
    if (is_dense_stride(stride) && !mask && is_enabled(b->compiler, "shuffle-loads"))
        return load_interleaved(n, load, position, stride);
    Size unroll_stride =
        schedule->transposes ? get_element_stride(n, load->tensor, load->index, schedule->unroll_axis) : NULL;
    if (stride && stride_is(unroll_stride, 1) && !guard && n->unroll_factor > 1 &&
        !load->tensor->layout.has_dense_panels)
        return load_transposed(n, load, position, stride);
    if (!stride && !mask && load->operand_count == 0)
        return load_by_lanes(n, load, position);
    return is_uniform ? load_gathered(n, load, position, stride, emit_lane_mask(n, position.vector), guard)
                      : load_gathered(n, load, position, stride, mask, NULL);
}

// ---- Targets

static bool is_vector_target(const NestLowering *n, const Statement *statement) {
    Size stride = get_element_stride(n, statement->target, statement->store, n->schedule->vector_axis);
    VERIFY(n->b->compiler, stride_is(stride, 0) || stride_is(stride, 1));
    return size_is(stride, 1);
}

static Inst *emit_target_mask(NestLowering *n, const Statement *statement, UnrollPosition position) {
    Inst *mask = emit_lane_mask(n, position.vector);
    bool covers_target = statement->kind != STAGE_SCATTER; // a scatter may cover less than its target
    return mask && covers_target && overruns_into_padding(n, statement->target, statement->store) ? NULL : mask;
}

Inst *load_target(NestLowering *n, const Statement *statement, UnrollPosition position) {
    bool is_vector = is_vector_target(n, statement);
    Type type = {statement->target->dtype, is_vector ? n->schedule->lanes : 1};
    Inst *address = emit_target_address(n, statement, position);
    return emit_load(n->b, type, address, is_vector ? emit_target_mask(n, statement, position) : NULL);
}

static void store_first_lanes(Builder *b, Inst *address, Inst *value, int count) {
    for (int offset = 0, width = value->type.lanes; offset < count; width /= 2) {
        if (offset + width > count)
            continue;
        emit_store(b, advance_pointer(b, address, value->type.dtype, offset), extract_lanes(b, value, offset, width),
                   NULL);
        offset += width;
    }
}

// The same for a run-time `count` below the number of lanes, with a branch on each of its bits.
static void store_first_lanes_by_bits(Builder *b, Inst *address, Inst *value, Inst *count) {
    for (int width = value->type.lanes / 2; width >= 1; width /= 2) {
        Inst *stored_count = emit_binary(b, OP_AND, count, emit_i64(b, width));
        Inst *is_stored = emit_cast(b, stored_count, DTYPE_BOOL), *low = extract_lanes(b, value, 0, width);
        Inst *branch = begin_if(b, is_stored);
        emit_store(b, address, low, NULL);
        end_if(b, branch);
        address = emit_address(b, address, stored_count, dtype_bytes(value->type.dtype));
        value = emit_select(b, is_stored, extract_lanes(b, value, width, width), low);
    }
}

// Whether `target` is the result of a scatter that leaves most of it as its initializer stored it.
static bool is_sparsely_scattered(const NestLowering *n, const Tensor *target) {
    enum { MIN_SPARSITY = 4 }; // empirical
    return target->writer->kind == STAGE_SCATTER && n->k->kernel->nests.count == 2 &&
           shape_estimate_elements(&target->writer->domain, ~(Axes)0) * MIN_SPARSITY <=
               shape_estimate_elements(&target->shape, ~(Axes)0) &&
           is_enabled(n->b->compiler, "nontemporal-initializers");
}

// Only for a target that is written once, in long contiguous spans, and not read back by this kernel.
static bool can_store_nontemporal(const NestLowering *n, const Statement *statement) {
    const Tensor *target = statement->target;
    const Schedule *schedule = n->schedule;
    if (!n->k->exceeds_cache || !is_enabled(n->b->compiler, "nontemporal-stores") || statement->kind != STAGE_MAP ||
        target->memory_space != SPACE_GLOBAL || nest_find_ancestor(n->nest, LOOP_IF_FIRST_TILE) ||
        target->memory.kind == MEMORY_PARAMETER || target->storage || schedule->loop_count == 0 ||
        schedule->loops[schedule->loop_count - 1] != schedule->vector_axis)
        return false;
    return !schedule->transposes && !target->layout.panel_width && target->dtype != DTYPE_BOOL &&
           schedule->lanes * dtype_bytes(target->dtype) >= NONTEMPORAL_STORE_BYTES &&
           nest_estimate_points(n->k->kernel, n->nest, n->vector_axes) >= MIN_NONTEMPORAL_ROW &&
           tensor_estimate_bytes(target) * 8 >= size_estimate(n->k->launch->bytes) &&
           !is_interleaved_store(n->k->program, n->k->kernel, n->nest, schedule, statement) &&
           (is_sparsely_scattered(n, target) ||
            (target->writer->kind == STAGE_MAP &&
             !is_accessed_by_other_nest(n->k->program, n->k->kernel, n->nest, target)));
}

static void store_nontemporal(Builder *b, Inst *address, Inst *value) {
    int width = NONTEMPORAL_STORE_BYTES / dtype_bytes(value->type.dtype);
    for (int offset = 0; offset < value->type.lanes; offset += width)
        emit_nontemporal_store(b, advance_pointer(b, address, value->type.dtype, offset),
                               extract_lanes(b, value, offset, width));
}

// Stores vector `vector` of the block. Without mask registers a masked store may be microcoded, so it is avoided.
static void store_vector(NestLowering *n, Inst *address, Inst *value, Inst *mask, int vector) {
    const Target *target = n->k->program->target;
    if (!mask || target->has_masks) {
        emit_store(n->b, address, value, mask);
    } else if (count_active_lanes(n, vector) >= 0) {
        store_first_lanes(n->b, address, value, count_active_lanes(n, vector));
    } else {
        Inst *end = emit_i64(n->b, (int64_t)(vector + 1) * n->schedule->lanes);
        Inst *branch = begin_if(n->b, emit_binary(n->b, OP_LE, end, emit_kernel_size(n->k, n->active_count)));
        emit_store(n->b, address, value, NULL);
        begin_else(n->b, branch);
        if (vector == 0 && !target->is_fallback && is_enabled(n->b->compiler, "split-masked-stores"))
            store_first_lanes_by_bits(n->b, address, value, emit_kernel_size(n->k, n->active_count));
        else
            emit_store(n->b, address, value, mask);
        end_if(n->b, branch);
    }
}

void store_target(NestLowering *n, const Statement *statement, UnrollPosition position, Inst *value) {
    Inst *address = emit_target_address(n, statement, position);
    if (is_vector_target(n, statement))
        store_vector(n, address, emit_broadcast(n->b, value, n->schedule->lanes),
                     emit_target_mask(n, statement, position), position.vector);
    else
        emit_store(n->b, address, value, NULL);
}

// Interleaves the block's unrolled iterations. `first` is the store of iteration 0; the others are before `end`.
static void store_interleaved(NestLowering *n, const PendingStore *first, const PendingStore *end) {
    int lanes = n->schedule->lanes, vector = first->position.vector;
    Inst *vectors[MAX_BLOCK_UNROLL] = {0}, *address = emit_target_address(n, first->statement, first->position);
    for (const PendingStore *store = first; store < end; store++)
        if (store->statement == first->statement && store->position.vector == vector)
            vectors[store->position.iteration] = emit_broadcast(n->b, store->value, lanes);
    interleave_vectors(n->b, vectors, n->unroll_factor);
    NestLowering interleaved = *n;
    interleaved.active_count =
        n->active_count ? size_times(size_plus(n->active_count, (int64_t)-vector * lanes), n->unroll_factor) : NULL;
    for (int v = 0; v < n->unroll_factor; v++)
        if (!interleaved.active_count || size_interval(interleaved.active_count).max > (int64_t)v * lanes)
            store_vector(&interleaved, advance_pointer(n->b, address, vectors[v]->type.dtype, (int64_t)v * lanes),
                         vectors[v], emit_lane_mask(&interleaved, v), v);
}

static void emit_stores(NestLowering *n, const PendingStore *stores, int count, bool is_nontemporal) {
    for (const PendingStore *store = stores; store < stores + count; store++) {
        const Statement *statement = store->statement;
        if (is_interleaved_store(n->k->program, n->k->kernel, n->nest, n->schedule, statement)) {
            if (store->position.iteration == 0)
                store_interleaved(n, store, stores + count);
        } else if (is_nontemporal && can_store_nontemporal(n, statement)) {
            store_nontemporal(n->b, emit_target_address(n, statement, store->position),
                              emit_broadcast(n->b, store->value, n->schedule->lanes));
        } else {
            store_target(n, statement, store->position, store->value);
        }
    }
}

// One branch serves the whole block: with one for each store, LLVM would sink each value's arithmetic to its own.
void store_block(NestLowering *n, const PendingStore *stores, int count) {
    if (!count)
        return;
    Builder *b = n->b;
    Inst *addresses = NULL;
    NestLowering row = *n; // all vectors of a row have the alignment of its first, so the test is loop-invariant
    if (n->schedule->vector_axis != NO_AXIS)
        row.index[n->schedule->vector_axis] = n->ranges[n->schedule->vector_axis].start;
    for (const PendingStore *store = stores; store < stores + count && !n->active_count; store++) {
        const Statement *statement = store->statement;
        if (store->position.vector > 0 || !can_store_nontemporal(n, statement))
            continue;
        Inst *address = emit_bitcast(b, emit_target_address(&row, statement, store->position), DTYPE_I64);
        addresses = addresses ? emit_binary(b, OP_OR, addresses, address) : address;
    }
    if (!addresses) {
        emit_stores(n, stores, count, false);
        return;
    }
    Inst *is_aligned = emit_binary(
        b, OP_EQ, emit_binary(b, OP_AND, addresses, emit_i64(b, NONTEMPORAL_STORE_BYTES - 1)), emit_i64(b, 0));
    // Ordinary stores finish each row, and mixing them with nontemporal stores in one cache line is slow.
    Inst *is_long = emit_binary(b, OP_LE, emit_i64(b, MIN_NONTEMPORAL_ROW),
                                emit_kernel_size(n->k, get_range_length(n, n->schedule->vector_axis)));
    Inst *branch =
        begin_if(b, emit_binary(b, OP_AND, emit_binary(b, OP_AND, n->k->exceeds_cache, is_long), is_aligned));
    emit_stores(n, stores, count, true);
    begin_else(b, branch);
    emit_stores(n, stores, count, false);
    end_if(b, branch);
    n->k->has_nontemporal_stores = true;
}
