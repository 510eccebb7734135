// Evaluates a chain's expressions at one point. A map is computed where it is read, and the results of products and
// reductions are in registers.
#include "passes/gpu/lower/chain_values.h"

Inst *emit_row_address(Builder *b, Inst *array, Inst *fragment) {
    return emit_address(b, array, emit_binary(b, OP_AND, fragment, emit_i64(b, THREAD_ROWS - 1)), sizeof(float));
}

Inst *load_row_value(Builder *b, Inst *array, Inst *fragment) {
    return emit_load(b, (Type){DTYPE_F32, 1}, emit_row_address(b, array, fragment), NULL);
}

Inst *emit_fragment_address(Builder *b, Inst *array, Inst *fragment, DType dtype) {
    return emit_address(b, array, fragment, FRAGMENT_LANES * dtype_bytes(dtype));
}

ChainPoint create_point(const ChainLowering *lowering, const ChainNest *owner, const ThreadCoordinate *coord,
                        Inst *fragment) {
    int vector_axis = coord->n.schedule->vector_axis;
    ChainPoint point = {.vector_role = vector_axis == NO_AXIS ? NO_AXIS : owner->roles.of_axis[vector_axis],
                        .in_bounds = coord->in_bounds,
                        .active_count = coord->n.active_count,
                        .fragment = fragment,
                        .coords = NEW_ARRAY(lowering->b->compiler, ThreadCoordinate *, lowering->chain->nests.count)};
    for (int p = 0; p < owner->nest->domain.rank; p++)
        if (owner->roles.of_axis[p] != NO_AXIS)
            point.index[owner->roles.of_axis[p]] = coord->n.index[p];
    return point;
}

ThreadCoordinate *get_coordinate(const ChainLowering *lowering, ChainPoint *point, const ChainNest *owner) {
    if (point->coords[owner->index])
        return point->coords[owner->index];
    Nest *unbounded = CLONE(lowering->b->compiler, *owner->nest); // `lowering->columns` replaces its loop bounds
    unbounded->loop_bounds.count = 0;
    ThreadCoordinate coord = get_tile_origin(lowering->block, unbounded);
    int column_axis = find_role_axis(&owner->roles, lowering->chain->column);
    if (column_axis != NO_AXIS)
        coord.n.ranges[column_axis] = lowering->columns;
    int vector_axis = point->vector_role == NO_AXIS ? NO_AXIS : find_role_axis(&owner->roles, point->vector_role);
    if (vector_axis != NO_AXIS) {
        coord = set_lanes(coord, vector_axis, FRAGMENT_LANES);
        coord.n.active_count = point->active_count;
    }
    coord.in_bounds = point->in_bounds;
    for (int p = 0; p < owner->nest->domain.rank; p++)
        if (owner->roles.of_axis[p] != NO_AXIS && point->index[owner->roles.of_axis[p]])
            coord.n.index[p] = point->index[owner->roles.of_axis[p]];
    return point->coords[owner->index] = CLONE(lowering->b->compiler, coord);
}

Inst *emit_tensor_value(const ChainLowering *lowering, ChainPoint *point, const ChainTensor *tensor) {
    Builder *b = lowering->b;
    if (tensor->statement->kind == STAGE_MAP)
        return emit_chain_value(lowering, point, (ChainExpr){tensor->writer, tensor->statement->value});
    Inst *array = MAP_GET(&lowering->registers, tensor);
    if (find_role_axis(&tensor->roles, lowering->chain->column) != NO_AXIS ||
        find_role_axis(&tensor->roles, ROLE_FEATURE) != NO_AXIS)
        return emit_load(b, (Type){DTYPE_F32, FRAGMENT_LANES},
                         emit_fragment_address(b, array, point->fragment, DTYPE_F32), NULL);
    return load_row_value(b, lowering->shifts ? lowering->shifts : array, point->fragment);
}

// During the pass over the columns, the chain's factor counts as 1, and the only reduction that is read is the maximum.
static void bind_chain_loads(const ChainLowering *lowering, ChainPoint *point, ChainExpr value, Map *visited) {
    const MmaChain *chain = lowering->chain;
    NestLowering *n = &get_coordinate(lowering, point, value.owner)->n;
    const Expr *expr = value.expr;
    if (!expr->has_loads || MAP_GET(visited, expr) || find_cached_value(n, expr, FIRST_VECTOR))
        return;
    MAP_PUT(n->b->compiler, visited, expr, expr);
    const ChainTensor *tensor = find_chain_tensor(chain, expr);
    if (lowering->shifts && value.owner == chain->factor.owner && expr == chain->factor.expr)
        cache_value(n, expr, FIRST_VECTOR, emit_float(n->b, (Type){expr->dtype, 1}, 1));
    else if (tensor)
        cache_value(n, expr, FIRST_VECTOR, emit_tensor_value(lowering, point, tensor));
    else
        for (int i = 0; i < expr->operand_count; i++)
            bind_chain_loads(lowering, point, (ChainExpr){value.owner, expr->operands[i]}, visited);
}

Inst *emit_chain_value(const ChainLowering *lowering, ChainPoint *point, ChainExpr value) {
    bind_chain_loads(lowering, point, value, &(Map){0});
    return emit_value_at(get_coordinate(lowering, point, value.owner), value.expr);
}
