// Epilogue fusion: an elementwise nest that follows a contraction reads its accumulators from registers.
#include "passes/gpu/schedule.h"

// Whether `load` reads each element of its tensor at exactly one point of `domain`, with the axes in any order.
static bool is_permuted_load(const Expr *load, const Shape *domain) {
    Axes used_axes = 0;
    FOR_EACH_BIT (d, shape_axes(&load->tensor->shape)) {
        int axis = index_get_axis(load->index[d]);
        if (axis == NO_AXIS || used_axes & AXIS(axis) || domain->sizes[axis] != load->tensor->shape.sizes[d])
            return false;
        used_axes |= AXIS(axis);
    }
    return !load->operand_count && used_axes == shape_axes(domain);
}

const Expr *find_epilogue_load(ExprList exprs, const Shape *domain, const Tensor *result) {
    const Expr *load = NULL;
    FOR_EACH (expr, exprs) {
        if (expr->kind != EXPR_LOAD || expr->tensor != result)
            continue;
        if (load || !is_permuted_load(expr, domain))
            return NULL;
        load = expr;
    }
    return load;
}

static bool has_same_tiles(const Kernel *kernel, const Nest *nest, const Expr *load) {
    const Tiling *tiling = &load->tensor->tiling;
    for (int k = 0; k <= kernel->axis_count && k < MAX_RANK; k++) {
        int d = tiling->axis[k];
        if (nest->tiling.axis[k] != (d == NO_AXIS ? NO_AXIS : index_get_axis(load->index[d])) ||
            nest->tiling.halo[k].before != tiling->halo[k].before ||
            nest->tiling.halo[k].after != tiling->halo[k].after)
            return false;
    }
    return true;
}

// Whether `nest` is a map with the tiles of `result`, and has the only load of it.
static bool is_sole_consumer(const Kernel *kernel, const Nest *nest, const Tensor *result) {
    const Expr *load = find_epilogue_load(nest->exprs, &nest->domain, result);
    if (!load || nest->reduction_axes || nest->statements.items[0].kind != STAGE_MAP ||
        !has_same_tiles(kernel, nest, load))
        return false;
    FOR_EACH (reader, kernel->nests)
        FOR_EACH (expr, reader->exprs)
            if (expr->kind == EXPR_LOAD && expr->tensor == result && reader != nest)
                return false;
    return true;
}

// The epilogue of one output block runs before the operands of later blocks are read.
static bool overwrites_operands(const Program *program, const Nest *nest, const Nest *mma_nest) {
    TensorList operands = nest_list_tensors(program, mma_nest);
    FOR_EACH (statement, nest->statements)
        FOR_EACH (operand, operands)
            if (tensors_share_memory(operand, statement.target))
                return true;
    return false;
}

void fuse_epilogues(Program *program, Kernel *kernel) {
    for (int n = 1; n < kernel->nests.count; n++) {
        Nest *previous = kernel->nests.items[n - 1], *nest = kernel->nests.items[n];
        Tensor *result = previous->statements.items[0].target;
        if (nest_is_mma(kernel, previous) && !nest_is_epilogue(previous) && result->memory_space == SPACE_SCRATCH &&
            !previous->statements.items[0].accumulates && nest->loop_bounds.count == previous->loop_bounds.count &&
            nest->node->parent == previous->node->parent && is_sole_consumer(kernel, nest, result) &&
            !overwrites_operands(program, nest, previous)) {
            loop_append(program, kernel, previous->node, nest->node);
            result->memory_space = SPACE_REGISTER;
        }
    }
}
