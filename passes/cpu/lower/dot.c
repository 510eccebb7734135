// The chains of OP_DOT in one register block of a product with a packed matrix.
#include "passes/cpu/lower/lower.h"

enum { STREAM_PREFETCH_BYTES = 512 }; // empirical

// A block of one row reads each panel once, as a stream. Other blocks reread theirs, so they prefetch the next block's.
static int64_t get_prefetch_distance(const NestLowering *n, const Tensor *tensor) {
    int64_t row_count = tensor->shape.sizes[0]->constant, element_bytes = dtype_bytes(tensor->dtype);
    if (n->schedule->unroll_axis == NO_AXIS)
        return STREAM_PREFETCH_BYTES;
    int columns = MAX(get_loop_step(n->schedule, n->schedule->vector_axis), tensor->layout.panel_width);
    return row_count * columns * element_bytes;
}

// A model's weights come from memory even where one layer's would fit in cache, so this is unconditional.
static void prefetch_packed_row(NestLowering *n, const Expr *load) {
    if (load->kind != EXPR_LOAD || !load->tensor->layout.has_dense_panels || load->operand_count > 0 ||
        !(load->axes & n->vector_axes) || !is_enabled(n->b->compiler, "prefetch-packed-matrices"))
        return;
    Inst *distance = emit_i64(n->b, get_prefetch_distance(n, load->tensor));
    int panel_vectors = MAX(load->tensor->layout.panel_width / n->schedule->lanes, 1);
    for (int vector = 0; vector < n->vectors; vector += panel_vectors) {
        Inst *address = emit_element_address(n, load->tensor, load->index, (UnrollPosition){vector, 0});
        emit_prefetch(n->b, emit_address(n->b, address, distance, 1));
    }
}

static bool is_dot_with_weights(const Expr *expr, const Expr *weights) {
    return expr->kind == EXPR_OP && op_is_dot(expr->op) && expr->operands[1] == weights;
}

// Each step is emitted for the whole block before the next, so that its operands are live only briefly.
void emit_dot_steps(NestLowering *n) {
    FOR_EACH (expr, n->nest->exprs) {
        prefetch_packed_row(n, expr);
        if (expr->kind != EXPR_OP || !op_is_dot(expr->op))
            continue;
        FOR_EACH (other, n->nest->exprs) // several chains may share the weights
            for (int i = 0; is_dot_with_weights(other, expr->operands[1]) && i < n->unroll_factor; i++)
                emit_value(n, other, (UnrollPosition){0, i});
        emit_scheduling_barrier(n->b);
    }
}
