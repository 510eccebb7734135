// Loop coalescing for contractions. A weight's gradient sums over a loop's iterations and over its batch. If the batch
// has a run-time size, it may be too short for an innermost loop, so the two axes become one.
#include "passes/cpu/schedule.h"

// Whether `load` can't be fused with its producer along either axis, and reads them as one axis of uniform stride.
static bool can_coalesce_load(const Program *program, const Stage *stage, const Expr *load, int outer, int inner) {
    const Tensor *tensor = load->tensor;
    if (load->kind != EXPR_LOAD || load->operand_count > 0 || (tensor->writer && tensor->writer->kind != STAGE_LOOP))
        return false;
    Size outer_stride = access_get_stride(program, NULL, tensor, load->index, &stage->domain, outer);
    Size inner_stride = access_get_stride(program, NULL, tensor, load->index, &stage->domain, inner);
    return outer_stride && inner_stride && outer_stride == size_mul(inner_stride, stage->domain.sizes[inner]);
}

static const Expr *substitute_load_indices(const Program *program, const Expr *load, const Size *point) {
    Size *index = NEW_ARRAY(program->compiler, Size, MAX_RANK);
    for (int d = 0; d < load->tensor->shape.rank; d++)
        index[d] = size_substitute_indices(load->index[d], point);
    return expr_load(program->exprs, load->tensor, index, NULL);
}

static void coalesce_axes(Program *program, Stage *stage, int outer, int inner) {
    IndexMap point = map_identity(&stage->domain);
    Size *extents = stage->domain.sizes, inner_extent = extents[inner];
    extents[inner] = size_mul(extents[outer], inner_extent);
    extents[outer] = program_constant(program, 1);
    point.index[outer] = size_div(size_index(inner, extents[inner]), inner_extent);
    point.index[inner] = size_mod(size_index(inner, extents[inner]), inner_extent);
    const Expr *factors[] = {substitute_load_indices(program, stage->body->operands[0], point.index),
                             substitute_load_indices(program, stage->body->operands[1], point.index)};
    stage->body = expr_op(OP_MUL, stage->body->dtype, factors);
    stage_analyze(program, stage);
}

void coalesce_reductions(Program *program) {
    FOR_EACH (stage, program->stages) {
        const Contraction *contraction = &stage->contraction;
        if (!contraction->m_axes || !contraction->n_axes || __builtin_popcount(contraction->k_axes) != 2)
            continue;
        int outer = __builtin_ctz(contraction->k_axes), inner = get_last_axis(contraction->k_axes);
        if (!size_is_constant(stage->domain.sizes[inner]) &&
            can_coalesce_load(program, stage, contraction->left, outer, inner) &&
            can_coalesce_load(program, stage, contraction->right, outer, inner))
            coalesce_axes(program, stage, outer, inner);
    }
}
