// Matches contractions, such as matmuls and convolutions. Both backends schedule from this description.
#include "ir/tile.h"

static bool are_loads_reused(ExprList exprs, const Shape *domain) {
    int load_count = 0;
    FOR_EACH (expr, exprs) {
        if (expr->kind == EXPR_LOAD && shape_estimate_elements(domain, ~expr->axes) < 2)
            return false;
        load_count += expr->kind == EXPR_LOAD;
    }
    return load_count >= 2;
}

static bool has_dot_products(ExprList exprs) {
    FOR_EACH (expr, exprs)
        if (expr->kind == EXPR_OP && op_is_dot(expr->op))
            return true;
    return false;
}

Contraction match_contraction(const Shape *domain, Axes reduction_axes, const Expr *term, ExprList exprs) {
    bool reuses_loads = are_loads_reused(exprs, domain);
    if (has_dot_products(exprs))
        return (Contraction){.reuses_loads = reuses_loads, .has_dot_products = true};
    if (!term || !reduction_axes || term->kind != EXPR_OP || term->op != OP_MUL || !dtype_is_float(term->dtype))
        return (Contraction){.reuses_loads = reuses_loads};
    const Expr *const *factors = term->operands;
    Axes kept = shape_axes(domain) & ~reduction_axes;
    Axes exclusive[] = {kept & factors[0]->axes & ~factors[1]->axes, kept & factors[1]->axes & ~factors[0]->axes};
    int left = exclusive[0] > exclusive[1]; // so that the result's last axis is among the N axes
    return (Contraction){reuses_loads,
                         factors[left],
                         factors[!left],
                         kept & ~exclusive[0] & ~exclusive[1],
                         exclusive[left],
                         exclusive[!left],
                         .k_axes = shape_axes(domain) & reduction_axes};
}
