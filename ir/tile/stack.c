// Recognizes a stage that stacks several values with common subexpressions, as the outputs of a butterfly are.
// Unrolling the stacked axis completely computes those subexpressions once.
#include "ir/tile.h"

static const double MIN_SHARING = 1.5; // empirical: the cost of computing each item separately, over that of all

// The cost of `root`'s subexpressions that don't vary along `axis`.
static int get_invariant_cost(const Expr *root, Axes axis) {
    ExprList exprs = expr_flatten(root->pool, &root, 1);
    int cost = 0;
    FOR_EACH (expr, exprs)
        cost += expr->axes & axis ? 0 : expr_cost(expr);
    return cost;
}

// The axes that only conditions of selects depend on.
static Axes find_selecting_axes(const Stage *stage, ExprList exprs) {
    Axes axes = shape_axes(&stage->domain);
    FOR_EACH (expr, exprs) {
        bool is_selection = expr->kind == EXPR_OP && (expr->op == OP_SELECT || expr->op == OP_AND);
        if (!is_selection && (expr->kind != EXPR_CONDITION || __builtin_popcount(expr->axes) > 1))
            axes &= ~expr->axes;
    }
    return axes & stage->body->axes;
}

static int sum_item_costs(ExprList exprs, Axes axis) {
    int cost = 0;
    FOR_EACH (expr, exprs)
        for (int i = 0; expr->axes & axis && i < expr->operand_count; i++)
            cost += expr->operands[i]->axes & axis ? 0 : get_invariant_cost(expr->operands[i], axis);
    return cost;
}

void stage_analyze_stack(const Program *program, Stage *stage, ExprList exprs) {
    stage->stacked_axis = 0;
    if (stage->kind != STAGE_MAP || program->target->distributes_stacks)
        return;
    FOR_EACH_BIT (p, find_selecting_axes(stage, exprs)) {
        Size extent = stage->domain.sizes[p];
        if (!size_is_constant(extent) || extent->constant > MAX_STACKED_ITEMS)
            continue;
        int cost = get_invariant_cost(stage->body, AXIS(p));
        if (sum_item_costs(exprs, AXIS(p)) > MIN_SHARING * cost && is_enabled(program->compiler, "unroll-stacks")) {
            stage->stacked_axis = AXIS(p);
            stage->cost = 1 + (int)(cost / extent->constant);
            return;
        }
    }
}

bool kernel_feeds_stack(const Kernel *kernel) {
    FOR_EACH (fused, kernel->stages)
        FOR_EACH (reader, fused.stage->output->readers)
            if (fused.stage->contraction.reuses_loads && reader->stacked_axis)
                return true;
    return false;
}
