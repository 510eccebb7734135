// Stores the sums of an MMA nest, or passes them to its epilogue, whose domain has the same axes but for K, in any
// order.
#include "passes/gpu/lower/mma.h"

static const Expr *get_result_load(const Nest *nest) {
    const Nest *epilogue = get_epilogue(nest);
    return find_epilogue_load(epilogue->exprs, &epilogue->domain, nest->statements.items[0].target);
}

int find_contraction_axis(const Nest *nest, int epilogue_axis) {
    const Expr *load = get_result_load(nest);
    FOR_EACH_BIT (d, shape_axes(&load->tensor->shape))
        if (index_get_axis(load->index[d]) == epilogue_axis)
            return index_get_axis(nest->statements.items[0].store[d]);
    return NO_AXIS;
}

ThreadCoordinate begin_result(ThreadCoordinate coord, Inst *sums) {
    const Nest *nest = coord.n.nest, *epilogue = get_epilogue(nest);
    if (!epilogue)
        return coord;
    ThreadCoordinate mapped = get_tile_origin(coord.block, epilogue);
    FOR_EACH_BIT (p, shape_axes(&epilogue->domain)) {
        int axis = find_contraction_axis(nest, (int)p);
        mapped.n.index[p] = coord.n.index[axis];
        if (axis == coord.n.schedule->vector_axis)
            mapped = set_lanes(mapped, (int)p, coord.n.schedule->lanes);
    }
    mapped.n.active_count = coord.n.active_count;
    mapped.in_bounds = coord.in_bounds;
    mapped.invariant_loads = coord.invariant_loads;
    cache_value(&mapped.n, get_result_load(nest), FIRST_VECTOR, sums);
    FOR_EACH (statement, epilogue->statements)
        load_operands(&mapped, statement.value);
    return mapped;
}

void end_result(ThreadCoordinate *coord, Inst *sums) {
    if (nest_is_epilogue(coord->n.nest))
        store_maps(coord);
    else
        store_reduced(coord, coord->n.nest->statements.items, sums);
}

void store_reduction_result(ThreadCoordinate *coord, const Statement *statement, Inst *value, bool is_carried) {
    ThreadCoordinate mapped = begin_result(*coord, value);
    if (nest_is_epilogue(mapped.n.nest))
        store_maps(&mapped);
    else if (is_carried)
        store_element(coord, statement->target, statement->store, value);
    else
        store_reduced(coord, statement, value);
}
