// Spreads a long scan over thread blocks, in a single pass. Each block reduces its tile, publishes that total, and
// starts its scan from the totals of the tiles before it: see look_back() in codegen/cuda/prelude.cuh.
#include "passes/gpu/schedule.h"

// With this many rows, an ordinary scan fills the GPU: it has a block for each contiguous row, or a thread for each
// column. Both are estimates.
enum { MAX_CHAINED_ROWS = 2 * SM_COUNT, MAX_CHAINED_COLUMNS = WARP_SIZE * MAX_CHAINED_ROWS };

static bool should_chain(const Stage *scan) {
    Axes parallel_axes = shape_axes(&scan->domain) & ~scan->reduction_axes;
    double row_count = shape_estimate_elements(&scan->domain, parallel_axes);
    return !scan->output->is_superlinear &&
           shape_estimate_elements(&scan->domain, scan->reduction_axes) > 2 * SCAN_TILE_ELEMENTS &&
           row_count < (scan->reduction_axes > parallel_axes ? MAX_CHAINED_ROWS : MAX_CHAINED_COLUMNS);
}

void chain_scans(Program *program) {
    FOR_EACH (stage, program->stages)
        if (stage->kind == STAGE_SCAN && should_chain(stage))
            stage->spans_tiles = true;
}

int find_chained_axis(const Kernel *kernel) {
    FOR_EACH (fused, kernel->stages) {
        Axes axes = get_kernel_axes(&fused.tiling, fused.stage->reduction_axes);
        if (fused.stage->kind == STAGE_SCAN && axes)
            return __builtin_ctz(axes);
    }
    return NO_AXIS;
}

bool nest_is_chained_scan(const Nest *nest) {
    return nest->statements.items[0].kind == STAGE_SCAN && get_kernel_axes(&nest->tiling, nest->reduction_axes);
}

Size count_row_state_words(const Kernel *kernel) {
    enum { WORDS_PER_TILE = 4 }; // two for its own total, and at most two for the totals of groups of tiles
    return size_times(kernel->axes[find_chained_axis(kernel)].tile_count, WORDS_PER_TILE);
}

void allocate_scan_states(Program *program, Kernel *kernel) {
    FOR_EACH (nest, kernel->nests) {
        if (!nest_is_chained_scan(nest))
            continue;
        Size row_count =
            size_upper_bound(shape_elements_along(program->graph->sizes, &nest->domain, ~nest->reduction_axes));
        Shape shape = {1, {size_plus(size_mul(row_count, count_row_state_words(kernel)), FIRST_SCAN_STATE_WORD)}};
        Stage *clear = stage_new(program, STAGE_MAP, &shape, 0, expr_constant(program->exprs, DTYPE_I64, (Scalar){0}));
        clear->span = nest->statements.items[0].target->writer->span;
        clear->output->escapes = true;
        clear->output->is_superlinear = false;
        APPEND(program->compiler, kernel->stages_before, clear);
        nest->scan_states = clear->output;
    }
}
