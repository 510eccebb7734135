// Epilogue fusion: a cheap map that follows a reduction, such as a bias and a ReLU, is applied to the accumulators in
// registers. If the map also pads the result, the epilogue stores the interior, and the map is left with the border:
//
//     t0[y] = reduce add ...                       t0[y] = reduce add ...
//     t1[y] = select(1 <= y < 9, f(t0[y - 1]), 0)      epilogue: t1[y + 1] = f(t0[y])
//                                                  t1[y] = select(1 <= y < 9, t1[y], 0)
#include "passes/cpu/schedule.h"

enum { MAX_EPILOGUE_COST = 14 }; // empirical, in issue slots; it is emitted once for each accumulator

typedef struct EpilogueMatch {
    Nest *reduction, *map;
    const Expr *result_load; // in `map`
    Size index[MAX_RANK];    // of each of the map's axes, in the reduction's domain
    Tiling tiling;           // of the reduction, with the halos that give exactly the map's points
} EpilogueMatch;

static bool can_have_epilogue(const Nest *nest) {
    const Statement *statement = nest->statements.items;
    const Schedule *schedule = &nest->schedule;
    // Run-time rows that are collapsed leave no registers for the addresses of a second tensor.
    if (schedule->collapsed && !size_is_constant(nest->domain.sizes[schedule->unroll_axis]))
        return false;
    return nest->statements.count == 1 && statement->kind == STAGE_REDUCE && !statement->accumulates &&
           statement->target->memory_space == SPACE_SCRATCH && schedule->vector_axis != NO_AXIS &&
           !(nest->reduction_axes & AXIS(schedule->vector_axis)) && !schedule->flattened && !schedule->rows_per_pass &&
           !nest->loop_bounds.count;
}

static bool is_cheap_map(const Nest *nest) {
    int cost = 0;
    FOR_EACH (expr, nest->exprs) {
        if (expr_has_data_dependent_index(expr))
            return false;
        cost += expr->has_loads ? expr_cost(expr) : 0;
    }
    FOR_EACH (statement, nest->statements)
        if (statement.kind != STAGE_MAP || statement.target->layout.panel_width)
            return false;
    return cost <= MAX_EPILOGUE_COST && !nest->stacked_axis && !nest->loop_bounds.count;
}

// Returns the kernel's only load of `result` if it is in `map`, and otherwise NULL.
static const Expr *find_sole_load(const Kernel *kernel, const Nest *map, const Tensor *result) {
    const Expr *load = NULL;
    FOR_EACH (nest, kernel->nests) {
        FOR_EACH (expr, nest->exprs) {
            if (expr->tensor == result && (load || nest != map))
                return NULL;
            load = expr->tensor == result ? expr : load;
        }
    }
    return load;
}

// Whether the map's points that read the result are those of the reduction, shifted by constants.
static bool match_shifted_axes(const Program *program, EpilogueMatch *match) {
    const Nest *reduction = match->reduction, *map = match->map;
    const Size *store = reduction->statements.items[0].store;
    Axes matched = 0;
    for (int p = 0; p < map->domain.rank; p++)
        match->index[p] = program_constant(program, 0);
    match->tiling = reduction->tiling;
    FOR_EACH_BIT (d, shape_axes(&match->result_load->tensor->shape)) {
        Size index = match->result_load->index[d];
        int64_t shift = -index->constant;
        int p = index_get_axis(size_plus(index, shift)), axis = index_get_axis(store[d]);
        if (p == NO_AXIS || axis == NO_AXIS || matched & AXIS(p) || shift < 0 ||
            !size_less(size_plus(store[d], shift), map->domain.sizes[p]))
            return false;
        int k = tiling_find_axis(&map->tiling, p);
        if (k != tiling_find_axis(&reduction->tiling, axis) || (shift && axis == reduction->schedule.vector_axis))
            return false;
        if (k != NO_AXIS && map->tiling.scale_log2[k] != reduction->tiling.scale_log2[k])
            return false;
        if (k != NO_AXIS)
            match->tiling.halo[k] =
                (Halo){(int8_t)(map->tiling.halo[k].before + shift), (int8_t)(map->tiling.halo[k].after - shift)};
        matched |= AXIS(p);
        match->index[p] = size_plus(store[d], shift);
    }
    return matched == shape_axes(&map->domain);
}

// The value that a map stores where its load of the result is out of range, if that is a constant. Otherwise NULL.
static const Expr *find_padding_value(const EpilogueMatch *match) {
    const Expr *value = match->map->statements.items[0].value, *guard = match->result_load->guard;
    if (match->map->statements.count > 1)
        return NULL;
    const Expr *interior = expr_substitute_indices(guard, match->index);
    if (interior->kind != EXPR_CONSTANT || !interior->constant.i)
        return NULL;
    if (value == match->result_load)
        return expr_constant(value->pool, value->dtype, scalar_from_int(value->dtype, 0));
    bool is_padding = value->kind == EXPR_OP && value->op == OP_SELECT && value->operands[0] == guard &&
                      value->operands[2]->kind == EXPR_CONSTANT;
    return is_padding ? value->operands[2] : NULL;
}

static Nest *create_epilogue(Program *program, const EpilogueMatch *match) {
    Compiler *c = program->compiler;
    const Nest *reduction = match->reduction;
    Nest *epilogue =
        CLONE(c, ((Nest){.domain = reduction->domain, .tiling = match->tiling, .schedule = reduction->schedule}));
    FOR_EACH (statement, match->map->statements) {
        const Expr *destination = expr_load(program->exprs, statement.target, statement.store, NULL);
        statement.store = expr_substitute_indices(destination, match->index)->index;
        statement.value = expr_substitute_indices(statement.value, match->index);
        APPEND(c, epilogue->statements, statement);
    }
    loop_new_nest(program, epilogue);
    return epilogue;
}

// A block's stores precede the loads of later blocks, and a block may repeat a point, so no target may be loaded.
static bool overwrites_operands(const Nest *epilogue, const Nest *nest) {
    FOR_EACH (statement, epilogue->statements)
        FOR_EACH (expr, nest->exprs)
            if (expr->tensor && tensors_share_memory(expr->tensor, statement.target))
                return true;
    return false;
}

static bool has_contiguous_accesses(const Program *program, const Kernel *kernel, const Nest *epilogue) {
    int axis = epilogue->schedule.vector_axis;
    FOR_EACH (load, epilogue->exprs) {
        if (load->kind == EXPR_LOAD && load->axes & AXIS(axis) &&
            (load->tensor->layout.panel_width ||
             !stride_is(access_get_stride(program, kernel, load->tensor, load->index, &epilogue->domain, axis), 1)))
            return false;
    }
    FOR_EACH (statement, epilogue->statements)
        if (!stride_is(access_get_stride(program, kernel, statement.target, statement.store, &epilogue->domain, axis),
                       1))
            return false;
    return true;
}

// Loop partitioning removes the stores to the interior, which change nothing.
static void restrict_to_border(Program *program, const EpilogueMatch *match, const Expr *padding_value) {
    Statement *statement = match->map->statements.items;
    const Expr *stored = expr_load(program->exprs, statement->target, statement->store, NULL);
    statement->value =
        expr_op(OP_SELECT, stored->dtype, (const Expr *[]){match->result_load->guard, stored, padding_value});
    match->map->prefetches.count = 0;
    nest_analyze(program, match->map);
}

static void try_fuse_epilogue(Program *program, Kernel *kernel, Nest *reduction, Nest *map) {
    Tensor *result = reduction->statements.items[0].target;
    if (!can_have_epilogue(reduction) || !is_cheap_map(map) || map->node->parent != reduction->node->parent)
        return;
    EpilogueMatch match = {reduction, map, .result_load = find_sole_load(kernel, map, result)};
    if (!match.result_load || !match_shifted_axes(program, &match))
        return;
    const Expr *padding_value = match.result_load->guard ? find_padding_value(&match) : NULL;
    Nest *epilogue = create_epilogue(program, &match);
    if ((match.result_load->guard && !padding_value) || overwrites_operands(epilogue, reduction) ||
        overwrites_operands(epilogue, epilogue) || !has_contiguous_accesses(program, kernel, epilogue))
        return;
    reduction->tiling = match.tiling;
    result->memory_space = SPACE_REGISTER;
    if (padding_value) {
        restrict_to_border(program, &match, padding_value);
    } else {
        epilogue->node = map->node;
        epilogue->node->nest = epilogue;
    }
    loop_append(program, kernel, reduction->node, epilogue->node);
}

void fuse_cpu_epilogues(Program *program, Kernel *kernel) {
    for (int n = 1; n < kernel->nests.count && !program->target->is_fallback; n++)
        try_fuse_epilogue(program, kernel, kernel->nests.items[n - 1], kernel->nests.items[n]);
}
