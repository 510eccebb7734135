// A core reads DRAM fastest as a few long sequential streams: its prefetchers keep more lines in flight than for one
// stream, and cannot track many short ones. So a reduction that reads a large matrix once, such as a matrix-vector
// product, interleaves rows that are far apart, and advances each stream to the adjacent row.
#include "passes/cpu/schedule.h"

static const double STREAM_BYTES = 96 << 10; // amortizes a stream's startup; empirical, as are the next
enum { PASS_ROWS = 6, MAX_PASS_ROWS = 12, TILE_PASSES = 16, MIN_TILES = 8, MIN_ROW_BYTES = 256 };

const Expr *find_invariant_condition(const Nest *nest) {
    const Expr *shared = NULL;
    FOR_EACH (statement, nest->statements) {
        const Expr *term = statement.value, *condition = NULL;
        bool is_select = statement.kind == STAGE_REDUCE && statement.op == OP_ADD && term->op == OP_SELECT;
        for (int arm = 1; is_select && arm <= 2; arm++)
            if (term->operands[arm]->kind == EXPR_CONSTANT && !term->operands[arm]->constant.i)
                condition = arm == 2 ? term->operands[0] : expr_op(OP_NOT, DTYPE_BOOL, term->operands);
        if (!condition || condition->axes & nest->reduction_axes || (shared && shared != condition))
            return NULL;
        shared = condition;
    }
    return shared;
}

// The only load that streams from beyond L2, with no other nest to bring it into cache, or NULL. Also NULL if a
// condition needs the rows in order.
static const Expr *find_single_streamed_load(const Program *program, const Kernel *kernel, const Nest *nest) {
    const Expr *streamed_load = NULL;
    Axes unrolled = axis_to_set(nest->schedule.unroll_axis);
    FOR_EACH (expr, nest->exprs) {
        const Tensor *tensor = expr->tensor;
        double reads = nest_estimate_points(kernel, nest, ~expr->axes);
        bool is_read_once = reads <= (unrolled & ~expr->axes ? 2 * nest->schedule.unroll_factor : 1);
        bool is_streamed = expr->kind == EXPR_LOAD && is_read_once && tensor->memory_space == SPACE_GLOBAL &&
                           tensor_estimate_bytes(tensor) > 2.0 * (double)program->target->l2_bytes &&
                           !tensor->layout.panel_width && !is_accessed_by_other_nest(program, kernel, nest, tensor);
        if (expr->kind == EXPR_CONDITION || (is_streamed && streamed_load))
            return NULL;
        streamed_load = is_streamed ? expr : streamed_load;
    }
    return streamed_load;
}

// Grows the tile along `axis` towards `length`, as far as leaves `min_tiles` tiles.
static void grow_tile(Kernel *kernel, const Nest *nest, int axis, double length, double min_tiles) {
    int k = tiling_find_axis(&nest->tiling, axis);
    if (k == NO_AXIS)
        return;
    TileAxis *tile_axis = &kernel->axes[k];
    tile_axis->estimated_tile_size =
        MAX(tile_axis->estimated_tile_size, MIN(length, size_estimate(tile_axis->extent) / min_tiles));
}

// Whether a block that looped over all of `row_axis` would read only a narrow strip of each row.
static bool reads_column_strips(const Kernel *kernel, const Nest *nest, int row_axis, double element_bytes) {
    const Schedule *schedule = &nest->schedule;
    double width = nest_estimate_points(kernel, nest, AXIS(schedule->vector_axis));
    return nest->reduction_axes & AXIS(row_axis) && width * element_bytes >= MIN_ROW_BYTES &&
           width >= 2 * schedule->lanes * schedule->vector_count &&
           nest_estimate_extent(kernel, nest, row_axis) >= 2 * MAX_PASS_ROWS;
}

static void interleave_nest_rows(const Program *program, Kernel *kernel, Nest *nest, const Expr *streamed_load) {
    Schedule *schedule = &nest->schedule;
    int innermost = schedule->loops[schedule->loop_count - 1];
    double bytes = dtype_bytes(streamed_load->dtype), l1_bytes = (double)program->target->l1_bytes;
    bool is_unrolled = schedule->unroll_axis != NO_AXIS;
    if (innermost == schedule->vector_axis)
        schedule->interleaves_rows =
            is_unrolled && streamed_load->axes & AXIS(schedule->unroll_axis) && !nest->statements.items[0].accumulates;
    else if (reads_column_strips(kernel, nest, innermost, bytes))
        schedule->rows_per_pass = is_unrolled || nest->statements.count > 1 ? MAX_PASS_ROWS : PASS_ROWS;
    if (!schedule->interleaves_rows && !schedule->rows_per_pass)
        return;
    if (schedule->rows_per_pass) // whole rows, as long as their accumulators fit in L1
        grow_tile(kernel, nest, schedule->vector_axis, l1_bytes / 2 / bytes / schedule->unroll_factor, 1);

    int row_axis = schedule->rows_per_pass ? innermost : schedule->unroll_axis;
    double row_bytes = nest_estimate_points(kernel, nest, AXIS(schedule->vector_axis)) * bytes;
    double length = (schedule->rows_per_pass ? schedule->rows_per_pass : schedule->unroll_factor) *
                    MIN(STREAM_BYTES / row_bytes, TILE_PASSES);
    grow_tile(kernel, nest, row_axis, length, MAX(MIN_TILES / estimate_tile_reuse(kernel, nest, AXIS(row_axis)), 1));
}

void interleave_rows(Program *program, Kernel *kernel) {
    FOR_EACH (nest, kernel->nests) {
        const Schedule *schedule = &nest->schedule;
        bool only_reduces = true;
        FOR_EACH (statement, nest->statements)
            only_reduces &= statement.kind == STAGE_REDUCE;
        if (!only_reduces || nest->loop_bounds.count > 0 || schedule->vector_axis == NO_AXIS || schedule->flattened ||
            schedule->collapsed)
            continue;
        // A sum that is skipped under a condition would test that in each pass.
        if (find_invariant_condition(nest) && is_enabled(program->compiler, "skip-empty-sums"))
            continue;
        const Expr *streamed_load = find_single_streamed_load(program, kernel, nest);
        if (streamed_load)
            interleave_nest_rows(program, kernel, nest, streamed_load);
    }
}
