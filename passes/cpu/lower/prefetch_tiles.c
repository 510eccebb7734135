// Emits a contraction's tile prefetches. Each has a cursor, which every register block advances by a few cache lines.
#include "passes/cpu/lower/lower.h"

// Empirical. More lines would fill the miss buffers, and stall the contraction's own loads.
enum { MAX_LINES_PER_BLOCK = 16, MIN_CYCLES_PER_LINE = 10 };

struct PrefetchCursor {
    Inst *base;
    Inst *offset, *span_end, *remaining_lines; // variables; the offsets are in bytes
    Inst *span_bytes, *row_bytes;              // NULL if there is one span
    Inst *lines_per_block;
};

static Size count_points(const NestLowering *n, Axes axes) {
    Size count = program_constant(n->k->program, 1);
    FOR_EACH_BIT (p, axes)
        count = size_mul(count, bind_size(n->k, size_sub(n->ranges[p].end, n->ranges[p].start), 0, SIZE_LIMIT));
    return count;
}

static PrefetchCursor create_cursor(const NestLowering *issuer, const TilePrefetch *prefetch, int max_lines) {
    KernelLowering *k = issuer->k;
    Builder *b = issuer->b;
    const Program *program = k->program;
    const Schedule *schedule = issuer->schedule;
    NestLowering tile = {.k = k, .b = b, .nest = prefetch->nest, .schedule = &prefetch->nest->schedule};
    compute_loop_ranges(&tile, 1);
    Size offset = get_element_offset(&tile, prefetch->tensor, prefetch->index);
    if (prefetch->next_axis != NO_AXIS)
        tile.index[prefetch->next_axis] = tile.ranges[prefetch->next_axis].end;
    int element_bytes = dtype_bytes(prefetch->tensor->dtype);
    Size span_lines = size_ceil_div(size_times(count_points(&tile, prefetch->span_axes), element_bytes),
                                    program_constant(program, CACHE_LINE));
    span_lines = bind_size(k, span_lines, 0, SIZE_LIMIT);
    Size line_count = bind_size(k, size_mul(span_lines, count_points(&tile, prefetch->row_axes)), 0, SIZE_LIMIT);
    int block_points = schedule->lanes * schedule->vector_count * schedule->unroll_factor;
    Size points = count_points(issuer, shape_axes(&issuer->nest->domain) & ~issuer->nest->reduction_axes);
    Size lines_per_block = size_ceil_div(size_times(line_count, block_points),
                                         bind_size(k, size_max(points, program_constant(program, 1)), 1, SIZE_LIMIT));
    PrefetchCursor cursor = {
        .base = emit_offset_address(&tile, prefetch->tensor, size_substitute_indices(offset, tile.index)),
        .offset = emit_variable(b, emit_i64(b, 0)),
        .remaining_lines = emit_variable(b, emit_kernel_size(k, line_count)),
        .lines_per_block = emit_kernel_size(k, size_min(lines_per_block, program_constant(program, max_lines))),
    };
    if (prefetch->row_axes) {
        Size stride = get_element_stride(&tile, prefetch->tensor, prefetch->index, prefetch->row_axis);
        cursor.span_bytes = emit_kernel_size(k, size_times(span_lines, CACHE_LINE));
        cursor.row_bytes = emit_kernel_size(k, size_times(stride, element_bytes));
        cursor.span_end = emit_variable(b, cursor.span_bytes);
    }
    return cursor;
}

PrefetchCursor *create_prefetch_cursors(const NestLowering *n) {
    int count = n->nest->tile_prefetches.count;
    PrefetchCursor *cursors = NEW_ARRAY(n->b->compiler, PrefetchCursor, count);
    const Schedule *schedule = n->schedule;
    double block_cycles = nest_estimate_points(n->k->kernel, n->nest, n->nest->reduction_axes) *
                          schedule->vector_count * schedule->unroll_factor / 2;
    int max_lines = (int)MIN(MAX_LINES_PER_BLOCK, block_cycles / MIN_CYCLES_PER_LINE);
    for (int i = 0; i < count; i++)
        cursors[i] = create_cursor(n, &n->nest->tile_prefetches.items[i], MAX(max_lines / count, 1));
    return cursors;
}

static void advance_cursor(Builder *b, const PrefetchCursor *cursor) {
    Inst *remaining_lines = emit_get(b, cursor->remaining_lines);
    Inst *line_count = emit_binary(b, OP_MIN, remaining_lines, cursor->lines_per_block);
    emit_set(b, cursor->remaining_lines, emit_binary(b, OP_SUB, remaining_lines, line_count));
    Inst *loop = begin_loop(b, emit_i64(b, 0), line_count, emit_i64(b, 1));
    Inst *offset = emit_get(b, cursor->offset);
    emit_prefetch(b, emit_address(b, cursor->base, offset, 1));
    offset = emit_binary(b, OP_ADD, offset, emit_i64(b, CACHE_LINE));
    if (cursor->span_end) {
        Inst *span_end = emit_get(b, cursor->span_end), *is_at_end = emit_binary(b, OP_EQ, offset, span_end);
        Inst *next_end = emit_binary(b, OP_ADD, span_end, cursor->row_bytes);
        offset = emit_select(b, is_at_end, emit_binary(b, OP_SUB, next_end, cursor->span_bytes), offset);
        emit_set(b, cursor->span_end, emit_select(b, is_at_end, next_end, span_end));
    }
    emit_set(b, cursor->offset, offset);
    end_loop(b, loop);
}

void advance_prefetch_cursors(NestLowering *n, const PrefetchCursor *cursors) {
    for (int i = 0; i < n->nest->tile_prefetches.count; i++)
        advance_cursor(n->b, &cursors[i]);
}
