// The loops of a nest, over one tile: full register blocks, then the remainder. A loop is first partitioned where a
// condition on its index changes, so that each partition of a concatenation or a padding has no conditions.
#include "passes/cpu/lower/lower.h"

#include <string.h>

// They bound code size and compile time. Past any of them, a loop's conditions are evaluated in its body.
enum { MAX_SPLIT_INSTS = 4000, MAX_SPLIT_DEPTH = 32, MAX_SPLIT_BOUND_WEIGHT = 96 };
enum { UNROLLED_STEPS = 4 }; // of a contraction's innermost loop; empirical

typedef struct LoopEmitter {
    NestLowering *n;
    int reduction_level; // the level at which reductions begin, or -1
    int flush_level;     // whose loop is split into accumulation blocks, each followed by a flush; or -1
    int64_t block_steps;
    Inst *pending_steps; // a variable: the steps since the last flush, if short blocks defer theirs; or NULL
    bool can_split_vectors;
    int split_depth;
    Size step; // between interleaved rows
    const PrefetchCursor *prefetch_cursors;
} LoopEmitter;

static void emit_level(LoopEmitter *emitter, int level);

static Size make_constant(const NestLowering *n, int64_t value) {
    return program_constant(n->k->program, value);
}

// ---- Counted loops

typedef struct CountedLoop {
    Inst *loop; // NULL if there is exactly one step
    Size value;
} CountedLoop;

// Opens a loop over [0, count).
static CountedLoop begin_counted_loop(NestLowering *n, Size count) {
    if (size_is(count, 1))
        return (CountedLoop){NULL, make_constant(n, 0)};
    Inst *start = emit_i64(n->b, 0), *loop = begin_loop(n->b, start, emit_kernel_size(n->k, count), emit_i64(n->b, 1));
    return (CountedLoop){loop, bind_new_symbol(n->k, loop, (Interval){0, MAX(size_interval(count).max, 2) - 1})};
}

static void end_counted_loop(NestLowering *n, CountedLoop counter) {
    if (counter.loop)
        end_loop(n->b, counter.loop);
}

static Size emit_trip_count(NestLowering *n, Size length, int64_t stride) {
    Size steps = size_ceil_div(length, make_constant(n, stride));
    return bind_size(n->k, steps, 0, size_interval(steps).max);
}

// NULL if the size is known to be positive.
static Inst *begin_if_positive(NestLowering *n, Size size) {
    if (size_less(make_constant(n, 0), size))
        return NULL;
    return begin_if(n->b, emit_binary(n->b, OP_LT, emit_i64(n->b, 0), emit_kernel_size(n->k, size)));
}

static void end_optional_if(NestLowering *n, Inst *branch) {
    if (branch)
        end_if(n->b, branch);
}

// ---- One partition of one loop

// The only nonzero value that `remainder` can take, or 0 if that is not known.
static int get_static_remainder(Size remainder) {
    if (size_is_constant(remainder))
        return (int)remainder->constant;
    Interval range = size_interval(remainder);
    bool has_two_values = remainder->constant == 0 && remainder->term_count == 1 && range.min == 0 &&
                          range.max == remainder->terms[0].coefficient;
    return has_two_values || range.max == 1 ? (int)range.max : 0;
}

bool nest_reads_target_memory(const Nest *nest, const Tensor *target) {
    FOR_EACH (expr, nest->exprs)
        if (expr->tensor &&
            (tensors_share_memory(expr->tensor, target) || (target->offset && expr->tensor->offset == target->offset)))
            return true;
    return false;
}

// Whether points may be computed twice, and that avoids a masked store, which is slow on some CPUs.
static bool should_overlap_tail(const NestLowering *n) {
    const Program *program = n->k->program;
    if (n->nest->reduction_axes || program->target->has_masks || program->target->is_fallback ||
        n->schedule->transposes || !is_enabled(program->compiler, "overlap-tails"))
        return false;
    bool has_unpadded_end = false;
    FOR_EACH (statement, n->nest->statements) {
        const Tensor *target = statement.target;
        has_unpadded_end |= target->layout.padding == 1 || !n->is_aligned;
        if (statement.kind != STAGE_MAP || target->layout.panel_width || nest_reads_target_memory(n->nest, target))
            return false;
        FOR_EACH (expr, n->nest->exprs)
            if (expr->tensor && expr->tensor->layout.panel_width)
                return false;
    }
    return has_unpadded_end;
}

// One vector at a time, since `remainder` may be far less than a block. The last may overlap the one before it.
static void emit_vector_tail(LoopEmitter *emitter, int level, Size remainder) {
    NestLowering *n = emitter->n;
    int axis = n->schedule->vector_axis, lanes = n->schedule->lanes;
    Inst *branch = n->schedule->vector_count == 1 ? begin_if_positive(n, remainder) : NULL;
    Size count =
        n->schedule->vector_count == 1 ? make_constant(n, 1) : size_ceil_div(remainder, make_constant(n, lanes));
    CountedLoop vector = begin_counted_loop(n, count);
    Size offset = size_times(vector.value, lanes);
    n->index[axis] = size_add(n->index[axis], offset);
    n->vectors = 1;
    n->active_count = NULL;
    bool was_aligned = n->is_aligned;
    if (!size_is_multiple(remainder, lanes)) {
        Size remaining = size_sub(remainder, offset);
        if (should_overlap_tail(n)) {
            Size max_overlap = size_sub(n->index[axis], n->ranges[axis].start);
            Size overlap =
                size_min(size_max(size_sub(make_constant(n, lanes), remaining), make_constant(n, 0)), max_overlap);
            overlap = bind_size(n->k, overlap, 0, lanes - 1);
            n->index[axis] = size_sub(n->index[axis], overlap);
            remaining = size_add(remaining, overlap);
            n->is_aligned = false;
        }
        n->active_count = bind_size(n->k, remaining, 1, MAX(size_interval(remainder).max, lanes));
    }
    emit_level(emitter, level + 1);
    n->is_aligned = was_aligned;
    end_counted_loop(n, vector);
    end_optional_if(n, branch);
}

static void emit_vector_loop(LoopEmitter *emitter, int level) {
    NestLowering *n = emitter->n;
    int axis = n->schedule->vector_axis, lanes = n->schedule->lanes, width = lanes * n->schedule->vector_count;
    Size start = n->ranges[axis].start, length = get_range_length(n, axis),
         blocks = size_div(length, make_constant(n, width));
    if (!size_is(blocks, 0)) {
        CountedLoop block = begin_counted_loop(n, blocks);
        n->index[axis] = size_add(start, size_times(block.value, width));
        n->vectors = n->schedule->vector_count;
        n->active_count = NULL;
        emit_level(emitter, level + 1);
        end_counted_loop(n, block);
    }
    Size remainder = size_mod(length, make_constant(n, width));
    int static_remainder = get_static_remainder(remainder);
    n->index[axis] = size_add(start, size_times(blocks, width));
    if (static_remainder) {
        Inst *branch = begin_if_positive(n, remainder);
        n->vectors = (static_remainder + lanes - 1) / lanes;
        n->active_count = make_constant(n, static_remainder);
        emit_level(emitter, level + 1);
        end_optional_if(n, branch);
    } else if (!size_is(remainder, 0)) {
        emit_vector_tail(emitter, level, remainder);
    }
}

// Iterations past `last` repeat that one, which for a reduction is faster than a remainder loop.
static void emit_jammed_block(LoopEmitter *emitter, int level, Size first, int unroll_factor, Size last) {
    NestLowering *n = emitter->n;
    n->index[n->schedule->unroll_axis] = first;
    n->unroll_factor = unroll_factor;
    for (int iteration = 0; iteration < unroll_factor; iteration++) {
        Size index = n->schedule->interleaves_rows ? size_add(first, size_times(emitter->step, iteration))
                                                   : size_plus(first, iteration);
        if (last && iteration > 0)
            index = bind_size(n->k, size_min(index, last), 0, SIZE_LIMIT);
        n->unrolled_index[iteration] = index;
    }
    emit_level(emitter, level + 1);
}

static void emit_interleaved_loop(LoopEmitter *emitter, int level) {
    NestLowering *n = emitter->n;
    int axis = n->schedule->unroll_axis, unroll_factor = n->schedule->unroll_factor;
    emitter->step = emit_trip_count(n, get_range_length(n, axis), unroll_factor);
    CountedLoop block = begin_counted_loop(n, emitter->step);
    emit_jammed_block(emitter, level, size_add(n->ranges[axis].start, block.value), unroll_factor,
                      size_plus(n->ranges[axis].end, -1));
    end_counted_loop(n, block);
}

static void emit_jammed_loop(LoopEmitter *emitter, int level) {
    NestLowering *n = emitter->n;
    int axis = n->schedule->unroll_axis, unroll_factor = n->schedule->unroll_factor;
    LoopRange range = n->ranges[axis];
    Size length = get_range_length(n, axis), step = make_constant(n, unroll_factor), remainder = size_mod(length, step);
    int static_remainder = get_static_remainder(remainder);
    bool is_unknown = !static_remainder && !size_is(remainder, 0), repeats_last = is_unknown && n->nest->reduction_axes;
    Size blocks = repeats_last ? size_ceil_div(length, step) : size_div(length, step);
    if (!size_is(blocks, 0)) {
        CountedLoop block = begin_counted_loop(n, blocks);
        emit_jammed_block(emitter, level, size_add(range.start, size_times(block.value, unroll_factor)), unroll_factor,
                          repeats_last ? size_plus(range.end, -1) : NULL);
        end_counted_loop(n, block);
    }
    Size first = size_add(range.start, size_times(blocks, unroll_factor));
    if (static_remainder) {
        Inst *branch = begin_if_positive(n, remainder);
        emit_jammed_block(emitter, level, first, static_remainder, NULL);
        end_optional_if(n, branch);
    } else if (is_unknown && !repeats_last) {
        CountedLoop single = begin_counted_loop(n, remainder);
        emit_jammed_block(emitter, level, size_add(first, single.value), 1, NULL);
        end_counted_loop(n, single);
    }
}

// One loop over the points of the unroll axis and the collapsed axes, in row-major order. The last block repeats the
// last point.
static void emit_collapsed_loop(LoopEmitter *emitter, int level) {
    NestLowering *n = emitter->n;
    const Schedule *schedule = n->schedule;
    Size one = make_constant(n, 1), point_count = one;
    FOR_EACH_BIT (p, schedule_unroll_axes(schedule)) {
        point_count = size_mul(point_count, get_range_length(n, (int)p));
        n->collapsed_index[p] = NEW_ARRAY(n->b->compiler, Size, schedule->unroll_factor);
    }
    point_count = bind_size(n->k, point_count, 0, SIZE_LIMIT);
    CountedLoop block = begin_counted_loop(n, emit_trip_count(n, point_count, schedule->unroll_factor));
    n->unroll_factor = schedule->unroll_factor;
    for (int iteration = 0; iteration < n->unroll_factor; iteration++) {
        Size point = size_plus(size_times(block.value, n->unroll_factor), iteration);
        point = bind_size(n->k, size_min(point, size_plus(point_count, -1)), 0, SIZE_LIMIT);
        for (int inner = level; inner > level - __builtin_popcount(schedule->collapsed); inner--) {
            int axis = schedule->loops[inner];
            Size length = get_range_length(n, axis),
                 row = bind_size(n->k, size_div(point, size_max(length, one)), 0, SIZE_LIMIT);
            Size index = size_add(n->ranges[axis].start, size_sub(point, size_mul(row, length)));
            // With a constant `length`, `row` cancels in the offset of an access whose rows are adjacent.
            n->collapsed_index[axis][iteration] =
                size_is_constant(length) ? index : bind_size(n->k, index, 0, SIZE_LIMIT);
            point = row;
        }
        int outermost = __builtin_ctz(schedule->collapsed);
        n->collapsed_index[outermost][iteration] = size_add(n->ranges[outermost].start, point);
        n->unrolled_index[iteration] = n->collapsed_index[schedule->unroll_axis][iteration];
    }
    emit_level(emitter, level + 1);
    end_counted_loop(n, block);
}

// Emits `count` iterations that start at index `start`, each with `factor` unrolled steps.
static void emit_unrolled_loop(LoopEmitter *emitter, int level, Size start, Size count, int64_t factor) {
    NestLowering *n = emitter->n;
    VERIFY(n->b->compiler, !n->schedule->rows_per_pass);
    if (size_is(count, 0))
        return;
    CountedLoop counter = begin_counted_loop(n, count);
    for (int64_t step = 0; step < factor; step++) {
        n->index[n->schedule->loops[level]] = size_plus(size_add(start, size_times(counter.value, factor)), step);
        emit_level(emitter, level + 1);
        emit_scheduling_barrier(n->b); // or LLVM would load for several steps at once, and run out of registers
    }
    end_counted_loop(n, counter);
}

static void emit_partially_unrolled_loop(LoopEmitter *emitter, int level) {
    NestLowering *n = emitter->n;
    int axis = n->schedule->loops[level];
    Size start = n->ranges[axis].start, length = get_range_length(n, axis);
    Size count = size_div(length, make_constant(n, UNROLLED_STEPS)), covered = size_times(count, UNROLLED_STEPS);
    emit_unrolled_loop(emitter, level, start, count, UNROLLED_STEPS);
    emit_unrolled_loop(emitter, level, size_add(start, covered), size_sub(length, covered), 1);
}

// With a run-time stride, each unrolled step would need pointers of its own, which don't fit in registers.
static bool has_constant_strides(const NestLowering *n, int axis) {
    FOR_EACH (load, n->nest->exprs) {
        Size stride = load->kind == EXPR_LOAD ? get_element_stride(n, load->tensor, load->index, axis) : NULL;
        if (stride && !size_is_constant(stride))
            return false;
    }
    return true;
}

static bool is_product_of_loads(const NestLowering *n) {
    int count = 0;
    FOR_EACH (expr, n->nest->exprs)
        count += !is_widened_constant(n->k->program, expr);
    return count == 3;
}

// Whether the block is full, or is the remainder of an axis so short that it has much of the work.
static bool is_common_block(const NestLowering *n) {
    enum { MAX_FULL_BLOCKS = 2 }; // empirical
    const Schedule *schedule = n->schedule;
    if (n->unroll_factor == schedule->unroll_factor)
        return true;
    Size length = get_range_length(n, schedule->unroll_axis);
    return size_is_constant(length) && length->constant / schedule->unroll_factor <= MAX_FULL_BLOCKS &&
           is_enabled(n->b->compiler, "unroll-remainders");
}

// In a large contraction, the loop's own instructions would compete with the loads and FMAs for issue slots.
static bool should_unroll_steps(const NestLowering *n, int level) {
    static const double MIN_TERMS = 1 << 21; // empirical; it bounds compile time
    const Schedule *schedule = n->schedule;
    return level == schedule->loop_count - 1 && n->nest->contraction.reuses_loads && n->nest->contraction.left &&
           is_product_of_loads(n) && !schedule->rows_per_pass && !n->k->program->target->is_fallback &&
           n->vectors == schedule->vector_count && is_common_block(n) && !n->active_count &&
           nest_estimate_extent(n->k->kernel, n->nest, schedule->loops[level]) >= 4 * UNROLLED_STEPS &&
           shape_estimate_elements(&n->nest->domain, ~(Axes)0) >= MIN_TERMS &&
           has_constant_strides(n, schedule->loops[level]) && is_enabled(n->b->compiler, "unroll-contractions");
}

static void emit_loop(LoopEmitter *emitter, int level) {
    NestLowering *n = emitter->n;
    int axis = n->schedule->loops[level];
    if (axis == n->schedule->vector_axis) {
        emit_vector_loop(emitter, level);
    } else if (n->schedule->collapsed & AXIS(axis)) {
        emit_level(emitter, level + 1);
    } else if (axis == n->schedule->unroll_axis && n->schedule->collapsed) {
        emit_collapsed_loop(emitter, level);
    } else if (axis == n->schedule->unroll_axis) {
        (n->schedule->interleaves_rows ? emit_interleaved_loop : emit_jammed_loop)(emitter, level);
    } else if (n->schedule->window_axes & AXIS(axis) && size_is_constant(get_range_length(n, axis))) {
        emit_unrolled_loop(emitter, level, n->ranges[axis].start, make_constant(n, 1),
                           get_range_length(n, axis)->constant);
    } else if (should_unroll_steps(n, level)) {
        emit_partially_unrolled_loop(emitter, level);
    } else {
        bool is_strided = level == n->schedule->loop_count - 1 && n->schedule->rows_per_pass;
        CountedLoop counter = begin_counted_loop(n, get_range_length(n, axis));
        Size offset = is_strided ? size_mul(counter.value, emitter->step) : counter.value;
        n->index[axis] = size_add(n->ranges[axis].start, offset);
        emit_level(emitter, level + 1);
        end_counted_loop(n, counter);
    }
}

// Whether the flushed loop has a run-time length and runs many times in one sum, as a convolution's channels do.
static bool should_defer_flushes(const LoopEmitter *emitter) {
    const NestLowering *n = emitter->n;
    return emitter->flush_level > emitter->reduction_level && n->nest->contraction.reuses_loads &&
           !size_is_constant(get_range_length(n, n->schedule->loops[emitter->flush_level])) &&
           is_enabled(n->b->compiler, "defer-flushes");
}

// Adds `steps` to the pending steps, and flushes if they make a whole block.
static void emit_deferred_flush(LoopEmitter *emitter, Size steps) {
    Builder *b = emitter->n->b;
    Inst *total = emit_binary(b, OP_ADD, emit_get(b, emitter->pending_steps), emit_kernel_size(emitter->n->k, steps));
    emit_set(b, emitter->pending_steps, total);
    Inst *branch = begin_if(b, emit_binary(b, OP_LE, emit_i64(b, emitter->block_steps), total));
    flush_reductions(emitter->n);
    emit_set(b, emitter->pending_steps, emit_i64(b, 0));
    end_if(b, branch);
}

// Emits the loop in accumulation blocks, so that a sum's rounding error does not grow with its length.
static void emit_accumulation_blocks(LoopEmitter *emitter, int level) {
    NestLowering *n = emitter->n;
    int axis = n->schedule->loops[level];
    bool is_vector = axis == n->schedule->vector_axis;
    LoopRange ranges[MAX_RANK];
    memcpy(ranges, n->ranges, sizeof ranges);
    int64_t width = get_loop_step(n->schedule, axis), block_length = emitter->block_steps * width;
    Size length = get_range_length(n, axis), block_size = make_constant(n, block_length);
    CountedLoop counter = begin_counted_loop(n, size_ceil_div(length, block_size));
    Size offset = size_times(counter.value, block_length), count = size_min(size_sub(length, offset), block_size);
    int64_t unit = is_vector && size_is_multiple(length, width) ? width : 1;
    count = bind_size(n->k, size_div(count, make_constant(n, unit)), 1, block_length / unit);

    n->ranges[axis].start = size_add(ranges[axis].start, offset);
    n->ranges[axis].end = size_add(n->ranges[axis].start, size_times(count, unit));
    FOR_EACH_BIT (p, is_vector ? n->schedule->flattened : 0)
        n->ranges[p].end = size_plus(n->ranges[p].start, 1);
    emit_loop(emitter, level);
    if (emitter->pending_steps)
        emit_deferred_flush(emitter, size_ceil_div(size_times(count, unit), make_constant(n, width)));
    else
        flush_reductions(n);
    end_counted_loop(n, counter);
    memcpy(n->ranges, ranges, sizeof ranges);
}

// ---- Visiting the expressions that are live in a partition

typedef struct NestVisitor {
    NestLowering *n;
    Axes axes;
    bool (*visit)(struct NestVisitor *, const Expr *); // true to go on to the operands
    Map seen;
    const Expr *found;
} NestVisitor;

static void visit_expr(NestVisitor *visitor, const Expr *expr) {
    expr = expr && !visitor->found ? resolve_selects(visitor->n, expr) : NULL;
    if (!expr || MAP_GET(&visitor->seen, expr))
        return;
    MAP_PUT(visitor->n->b->compiler, &visitor->seen, expr, expr);
    if (visitor->visit(visitor, expr))
        for (int i = 0; i < expr->operand_count; i++)
            visit_expr(visitor, expr->operands[i]);
}

static const Expr *visit_statements(NestVisitor visitor) {
    FOR_EACH (statement, visitor.n->nest->statements) {
        visit_expr(&visitor, statement.value);
        visit_expr(&visitor, statement.predicate);
    }
    return visitor.found;
}

static bool hoist_invariant(NestVisitor *visitor, const Expr *expr) {
    NestLowering *n = visitor->n;
    if (expr->axes & visitor->axes || !expr->has_loads || !is_enabled(n->b->compiler, "hoist-loads"))
        return expr->has_loads;
    for (int iteration = 0; iteration < n->unroll_factor; iteration++)
        emit_value(n, expr, (UnrollPosition){0, iteration}); // which caches all of that iteration's vectors
    return false;
}

static void emit_partition(LoopEmitter *emitter, int level) {
    NestLowering *n = emitter->n;
    int axis = n->schedule->loops[level];
    bool is_needed = false;
    FOR_EACH (statement, n->nest->statements)
        is_needed |= has_effect(n, &statement);
    if (!is_needed || size_is(get_range_length(n, axis), 0))
        return;

    Inst *branch = NULL;
    if (level == n->schedule->loop_count - 1) {
        branch = begin_if_positive(n, get_range_length(n, axis));
        n->hoisted = n->values = (Map){0};
        Axes varying = axis == n->schedule->vector_axis ? n->vector_axes : AXIS(axis);
        if (!n->nest->stacked_axis) // a stack has no registers to spare
            visit_statements((NestVisitor){.n = n, .axes = varying, .visit = hoist_invariant});
        n->hoisted = n->values;
    }
    if (level == emitter->flush_level)
        emit_accumulation_blocks(emitter, level);
    else
        emit_loop(emitter, level);
    end_optional_if(n, branch);
}

// ---- Loop partitioning

static bool find_split_condition(NestVisitor *visitor, const Expr *expr) {
    if (expr->kind == EXPR_CONDITION && expr->axes == visitor->axes && get_condition_slope(visitor->n, expr) &&
        evaluate_condition(visitor->n, expr) == UNKNOWN)
        visitor->found = expr;
    return expr->axes & visitor->axes;
}

static void emit_partitioned_loop(LoopEmitter *emitter, int level) {
    NestLowering *n = emitter->n;
    int axis = n->schedule->loops[level];
    bool is_vector = axis == n->schedule->vector_axis, was_aligned = n->is_aligned;
    bool can_split = !(n->schedule->collapsed && schedule_unroll_axes(n->schedule) & AXIS(axis)) &&
                     n->b->function->inst_count - n->first_inst_id < MAX_SPLIT_INSTS &&
                     emitter->split_depth < MAX_SPLIT_DEPTH && is_enabled(n->b->compiler, "partition-loops") &&
                     n->ranges[axis].start->weight + n->ranges[axis].end->weight < MAX_SPLIT_BOUND_WEIGHT &&
                     (!is_vector || emitter->can_split_vectors) &&
                     !(axis == n->schedule->unroll_axis && is_interleaved_block(n->nest, n->schedule));
    const Expr *condition =
        can_split ? visit_statements((NestVisitor){.n = n, .axes = AXIS(axis), .visit = find_split_condition}) : NULL;
    if (!condition) {
        emit_partition(emitter, level);
        return;
    }
    // `split_point` is the first index at which the condition changes.
    int slope = get_condition_slope(n, condition);
    Size intercept = size_sub(condition->size, size_times(size_index(axis, n->nest->domain.sizes[axis]), slope));
    Size split_point = slope > 0 ? size_times(intercept, -1) : size_plus(intercept, 1);
    LoopRange full_range = n->ranges[axis];
    LoopRange partitions[] = {{full_range.start, size_min(full_range.end, split_point)},
                              {size_max(full_range.start, split_point), full_range.end}};
    n->is_aligned &= !is_vector;
    emitter->split_depth++;
    for (int i = 0; i < 2; i++) {
        n->ranges[axis] = partitions[i];
        if (evaluate_condition(n, condition) == UNKNOWN) // it is constant here, but not provably
            emit_partition(emitter, level);
        else if (!size_is_at_most(partitions[i].end, partitions[i].start))
            emit_partitioned_loop(emitter, level);
    }
    emitter->split_depth--;
    n->ranges[axis] = full_range;
    n->is_aligned = was_aligned;
}

// Inside the row loop of an output-partitioned scatter, opens a branch on the row being in this tile. Otherwise NULL.
static Inst *begin_if_row_in_tile(NestLowering *n, int level) {
    ScatterPartition partition = n->nest->partition;
    if (level == 0 || partition.row_axis != AXIS(n->schedule->loops[level - 1]))
        return NULL;
    int a = tiling_find_axis(&n->nest->tiling, n->schedule->loops[level - 1]);
    n->hoisted = n->values = (Map){0};
    Size position =
        substitute_indices(n, n->nest->statements.items[0].store[partition.output_axis], (UnrollPosition){0, 0});
    Size before = size_sub(position, n->k->starts[a]), after = size_plus(size_sub(n->k->lengths[a], before), -1);
    Inst *signs = emit_binary(n->b, OP_OR, emit_kernel_size(n->k, before), emit_kernel_size(n->k, after));
    return begin_if(n->b, emit_binary(n->b, OP_LE, emit_i64(n->b, 0), signs));
}

// Opens a branch that skips the block's reduction loops if none of its sums has a term. NULL if that never happens.
static Inst *begin_if_any_term(NestLowering *n) {
    const Expr *condition = find_invariant_condition(n->nest);
    if (!condition || n->nest->loop_bounds.count || !is_enabled(n->b->compiler, "skip-empty-sums"))
        return NULL;
    n->hoisted = n->values = (Map){0};
    Inst *any = emit_int(n->b, (Type){DTYPE_BOOL, 1}, false);
    int vectors = condition->axes & n->vector_axes ? n->vectors : 1;
    for (int i = 0; i < vectors * n->unroll_factor; i++)
        any = emit_binary(n->b, OP_OR, any, emit_value(n, condition, (UnrollPosition){i % vectors, i / vectors}));
    return begin_if(n->b, any->type.lanes > 1 ? emit_any(n->b, any) : any);
}

static void emit_level(LoopEmitter *emitter, int level) {
    NestLowering *n = emitter->n;
    Inst *row_branch = begin_if_row_in_tile(n, level);
    bool reduces = level == emitter->reduction_level;
    if (reduces) {
        prefetch_epilogue(n);
        advance_prefetch_cursors(n, emitter->prefetch_cursors);
        begin_reductions(n, emitter->flush_level >= 0);
        emitter->pending_steps = should_defer_flushes(emitter) ? emit_variable(n->b, emit_i64(n->b, 0)) : NULL;
    }
    Inst *terms_branch = reduces ? begin_if_any_term(n) : NULL;
    if (level == n->schedule->loop_count) {
        n->values = (Map){0};
        emit_body(n);
    } else {
        emit_partitioned_loop(emitter, level);
    }
    if (reduces && emitter->pending_steps)
        flush_reductions(n);
    bool skips_stores = terms_branch && n->nest->statements.items[0].accumulates;
    end_optional_if(n, skips_stores ? NULL : terms_branch);
    if (reduces)
        end_reductions(n);
    end_optional_if(n, skips_stores ? terms_branch : NULL);
    end_optional_if(n, row_branch);
}

// ---- Entry

// Finds the innermost loop at which a sum exceeds get_accumulation_limit().
static void plan_flushes(LoopEmitter *emitter) {
    const NestLowering *n = emitter->n;
    int64_t limit = get_accumulation_limit(n, &emitter->block_steps), steps = 1;
    for (int level = n->schedule->loop_count - 1; limit && level >= emitter->reduction_level; level--) {
        int axis = n->schedule->loops[level];
        int64_t count = size_interval(get_range_length(n, axis)).max / get_loop_step(n->schedule, axis);
        if (count > limit / steps) {
            emitter->flush_level = level;
            emitter->block_steps = MAX(emitter->block_steps / steps, 1);
            return;
        }
        steps *= MAX(count, 1);
    }
}

// Emits the whole nest once for each set of interleaved rows. Each pass adds to what the previous one stored.
static void emit_row_passes(LoopEmitter *emitter) {
    enum { MAX_PASSES = 512 }; // so that a sum's rounding error stays small
    NestLowering *n = emitter->n;
    int axis = n->schedule->loops[n->schedule->loop_count - 1];
    Size start = n->ranges[axis].start, length = get_range_length(n, axis);
    int64_t rows_per_pass = n->schedule->rows_per_pass;
    emitter->step = emit_trip_count(n, size_min(length, make_constant(n, MAX_PASSES * rows_per_pass)), rows_per_pass);
    CountedLoop pass = begin_counted_loop(n, emitter->step);
    Size rows = size_ceil_div(size_sub(length, pass.value), size_max(emitter->step, make_constant(n, 1)));
    n->ranges[axis].start = size_add(start, pass.value);
    n->ranges[axis].end = size_add(n->ranges[axis].start, bind_size(n->k, rows, 1, SIZE_LIMIT));
    emit_level(emitter, 0);
    end_counted_loop(n, pass);
}

// The loop along `unit_axis`, unless that is NO_AXIS, has one iteration.
static void emit_nest(KernelLowering *k, const Nest *nest, int unit_axis) {
    const Schedule *schedule = &nest->schedule;
    NestLowering n = {.k = k, .b = &k->builder, .nest = nest, .schedule = schedule, .vectors = 1, .unroll_factor = 1};
    n.first_inst_id = n.b->function->inst_count;
    compute_loop_ranges(&n, get_bound_alignment(k->kernel));
    if (unit_axis != NO_AXIS)
        n.ranges[unit_axis].end = size_plus(n.ranges[unit_axis].start, 1);
    if (schedule->vector_axis != NO_AXIS) {
        int a = tiling_find_axis(&nest->tiling, schedule->vector_axis);
        n.vector_axes = schedule_vector_axes(schedule);
        n.is_aligned = !schedule->flattened && (a == NO_AXIS || nest->tiling.halo[a].before == 0);
    }

    LoopEmitter emitter = {
        .n = &n, .reduction_level = -1, .flush_level = -1, .can_split_vectors = true, .step = make_constant(&n, 1)};
    TensorList tensors = nest_list_tensors(k->program, nest);
    FOR_EACH (tensor, tensors)
        emitter.can_split_vectors &= !tensor->layout.panel_width;
    Schedule row_schedule = *schedule;
    Axes reduction_loops = nest->reduction_axes & shape_axes(&nest->domain) & ~schedule->flattened;
    FOR_EACH (statement, nest->statements) {
        if (statement.kind == STAGE_REDUCE || statement.kind == STAGE_SCAN)
            emitter.reduction_level = schedule->loop_count - __builtin_popcount(reduction_loops);
        if (statement.kind == STAGE_SORT) { // the runtime takes a whole row
            row_schedule.loop_count -= reduction_loops != 0;
            n.schedule = &row_schedule;
        }
    }
    if (schedule->rows_per_pass) {
        emit_row_passes(&emitter);
        return;
    }
    if (emitter.reduction_level >= 0)
        plan_flushes(&emitter);
    emitter.prefetch_cursors = create_prefetch_cursors(&n);
    emit_level(&emitter, 0);
}

// Whether the kernel is one cheap nest over rows that may have one element, so that entering a row would dominate.
static bool should_specialize_unit_rows(const KernelLowering *k, const Nest *nest) {
    enum { MAX_COST = 8 }; // in issue slots; empirical
    const Schedule *schedule = &nest->schedule;
    int axis = schedule->vector_axis, cost = 0;
    if (k->kernel->nests.count > 1 || k->kernel->is_in_loop_launch || k->program->target->is_fallback ||
        schedule->loop_count < 2 || schedule->loops[schedule->loop_count - 1] != axis || schedule->flattened ||
        schedule->rows_per_pass || nest->reduction_axes & ~AXIS(axis) || nest->stacked_axis ||
        nest->loop_bounds.count || nest->contraction.reuses_loads)
        return false;
    FOR_EACH (statement, nest->statements)
        if (kind_is_sequential(statement.kind) || statement.accumulates || statement.target->layout.panel_width)
            return false;
    FOR_EACH (expr, nest->exprs)
        cost += expr_cost(expr);
    Size extent = nest->domain.sizes[axis];
    return cost <= MAX_COST && !size_is_constant(extent) && size_interval(extent).min <= 1 &&
           is_enabled(k->program->compiler, "specialize-unit-rows");
}

void lower_cpu_nest(KernelLowering *k, const Nest *nest) {
    if (!should_specialize_unit_rows(k, nest)) {
        emit_nest(k, nest, NO_AXIS);
        return;
    }
    Builder *b = &k->builder;
    int axis = nest->schedule.vector_axis;
    Nest scalar_nest = *nest;
    scalar_nest.prefetches.count = 0;
    scalar_nest.schedule = (Schedule){.loop_count = nest->schedule.loop_count,
                                      .vector_axis = NO_AXIS,
                                      .lanes = 1,
                                      .vector_count = 1,
                                      .unroll_axis = NO_AXIS,
                                      .unroll_factor = 1};
    memcpy(scalar_nest.schedule.loops, nest->schedule.loops, sizeof nest->schedule.loops);
    NestLowering tile = {.k = k, .b = b, .nest = nest, .schedule = &nest->schedule};
    compute_loop_ranges(&tile, 1);
    Inst *branch =
        begin_if(b, emit_binary(b, OP_EQ, emit_kernel_size(k, get_range_length(&tile, axis)), emit_i64(b, 1)));
    emit_nest(k, &scalar_nest, axis);
    begin_else(b, branch);
    emit_nest(k, nest, NO_AXIS);
    end_if(b, branch);
}
