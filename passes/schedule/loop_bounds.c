// Bounds loops to skip masked work. A condition such as `column <= row` makes a value constant on one side, as a causal
// mask makes attention's weights zero. A reduction can skip terms that equal its identity, and elements that only such
// terms read need not be computed.
//
// `0 * x` and `-inf + x` are constant only if `x` is finite, so such a value carries that as an assumption. A loop is
// bounded only if each assumption behind it is discharged, in one of three ways:
//   - The mask is OP_DROPPABLE, as in scaled_dot_product_attention.
//   - `x` is the same along the row that is reduced. The loop then includes one masked term, which represents all.
//   - A guard tests the kernel's inputs at run time: see finite_guard.c. Where it fails, the loops are not bounded.
// An assumed zero may have either sign, so nothing may test it.
#include "passes/schedule/finite_guard.h"
#include "passes/schedule/schedule.h"

#include <math.h>

enum { MAX_MASKS = 4 }; // per kernel; bounds compile time

typedef struct Assumption {
    DomainExpr finite;
    bool varies_along_row; // `finite`, or its effect on a masked value, varies along the row
} Assumption;

// An expression's value where the mask is false.
typedef struct MaskedValue {
    const Expr *constant; // NULL if it is not known
    bool is_assumed, is_droppable;
    LIST(Assumption) assumptions;
} MaskedValue;

// A tensor's value where the mask is false, and the region of it that its readers require.
typedef struct MaskedTensor {
    int row, column; // axes of the tensor
    MaskedValue value;
    int required_column; // the axis along which every reader so far is bounded, or NO_AXIS
    bool is_fully_required;
} MaskedTensor;

// The conditions that the nests bounded so far rely on.
typedef struct Obligations {
    FiniteGuard guard;
    bool includes_masked_term;
} Obligations;

typedef struct MaskAnalysis {
    Program *program;
    Kernel *kernel;
    LoopBound mask; // except for `axis`, which differs between nests
    Map tensors;    // a tensor, to its MaskedTensor
    const Nest *nest;
    int column;
    Map values; // an expression of the nest, to its MaskedValue
    Obligations obligations;
} MaskAnalysis;

static Size get_axis_index(const Nest *nest, int axis) {
    return size_index(axis, nest->domain.sizes[axis]);
}

// A loop along a tiled axis must start at the tile's origin to match its scratch layout, so it takes no lower bound.
static bool can_bound(const Nest *nest, int column, LoopBound mask) {
    int tiled_axis = tiling_find_axis(&nest->tiling, column);
    return tiled_axis == NO_AXIS || (mask.is_upper && tiled_axis != mask.tiled_axis);
}

static bool match_loop_bound_along(const Nest *nest, Size condition, int row, int column, LoopBound *loop_bound) {
    Size row_slope, column_slope, rest;
    int k = tiling_find_axis(&nest->tiling, row);
    if (k == NO_AXIS || !size_split_linear(condition, get_axis_index(nest, row), &row_slope, &rest) ||
        !size_split_linear(rest, get_axis_index(nest, column), &column_slope, &rest) || rest->axes ||
        !(size_is(row_slope, 1) || size_is(row_slope, -1)) || !(size_is(column_slope, 1) || size_is(column_slope, -1)))
        return false;
    int64_t sign = -column_slope->constant;
    *loop_bound = (LoopBound){column, k, (int)(sign * row_slope->constant), sign > 0, .offset = size_times(rest, sign)};
    return can_bound(nest, column, *loop_bound);
}

// Whether `condition` pads a convolution's window, so that a bound would skip too little to pay for its guard.
static bool is_window_padding(const Nest *nest, Size condition) {
    enum { MAX_WINDOW_EXTENT = 32 };
    Axes k_axes = nest->contraction.k_axes, window_axes = condition->axes & k_axes;
    return window_axes && window_axes != k_axes &&
           size_interval(shape_elements_along(condition->pool, &nest->domain, window_axes)).max <= MAX_WINDOW_EXTENT;
}

// Matches `condition >= 0` as a bound on one axis in terms of a tiled axis.
static bool match_loop_bound(const Nest *nest, Size condition, LoopBound *loop_bound) {
    if (__builtin_popcount(condition->axes) != 2 || is_window_padding(nest, condition))
        return false;
    int first = __builtin_ctz(condition->axes), second = get_last_axis(condition->axes);
    return match_loop_bound_along(nest, condition, first, second, loop_bound) ||
           match_loop_bound_along(nest, condition, second, first, loop_bound);
}

static Size negate_condition(Size condition) {
    return size_plus(size_times(condition, -1), -1);
}

static MaskedTensor *get_masked_tensor(MaskAnalysis *analysis, const Tensor *tensor) {
    MaskedTensor *masked = MAP_GET(&analysis->tensors, tensor);
    if (!masked) {
        masked = CLONE(analysis->program->compiler, ((MaskedTensor){.required_column = NO_AXIS}));
        MAP_PUT(analysis->program->compiler, &analysis->tensors, tensor, masked);
    }
    return masked;
}

// ---- Values where the mask is false

static MaskedValue find_masked_value(MaskAnalysis *analysis, const Expr *expr);

static bool is_zero(const Expr *value) {
    return value && (dtype_is_float(value->dtype) ? value->constant.f == 0 : value->constant.i == 0);
}

static bool is_true(const Expr *value) {
    return value && value->dtype == DTYPE_BOOL && value->constant.i;
}

static bool is_infinite(const Expr *value) {
    return value && dtype_is_float(value->dtype) && isinf(value->constant.f);
}

static const Expr *fold_masked_operation(Op op, DType dtype, const Expr *const *known) {
    int count = op_info[op].operand_count, unknown = 0;
    Scalar values[3] = {0};
    for (int i = 0; i < count; i++) {
        unknown += !known[i];
        values[i] = known[i] ? known[i]->constant : values[i];
    }
    if (unknown == 0) {
        Scalar result = scalar_apply(op, dtype, known[count - 1]->dtype, values);
        return expr_constant(known[0]->pool, dtype, scalar_round(dtype, result));
    }
    switch (op) {
    case OP_OR: return is_true(known[0]) ? known[0] : is_true(known[1]) ? known[1] : NULL;
    case OP_AND:
    case OP_MUL: return is_zero(known[0]) ? known[0] : is_zero(known[1]) ? known[1] : NULL;
    case OP_DIV: return is_zero(known[0]) ? known[0] : NULL;
    case OP_ADD: return is_infinite(known[0]) ? known[0] : is_infinite(known[1]) ? known[1] : NULL;
    case OP_SUB: return is_infinite(known[0]) ? known[0] : NULL;
    case OP_FMA:
        return fold_masked_operation(OP_ADD, dtype,
                                     (const Expr *[]){fold_masked_operation(OP_MUL, dtype, known), known[2], NULL});
    default: return NULL;
    }
}

static const Expr *fold_masked_condition(const MaskAnalysis *analysis, const Expr *condition) {
    for (int holds = 0; holds < 2; holds++) {
        LoopBound loop_bound;
        if (match_loop_bound(analysis->nest, holds ? negate_condition(condition->size) : condition->size,
                             &loop_bound) &&
            loop_bound.axis == analysis->column && loop_bound_equals(loop_bound, analysis->mask))
            return expr_constant(condition->pool, DTYPE_BOOL, (Scalar){.i = holds});
    }
    return NULL;
}

static void add_assumption(MaskAnalysis *analysis, MaskedValue *value, Assumption added) {
    FOR_EACH (assumption, value->assumptions)
        if (assumption.finite.expr == added.finite.expr && assumption.varies_along_row >= added.varies_along_row)
            return;
    APPEND(analysis->program->compiler, value->assumptions, added);
}

// Adds the assumptions and flags of `operand` to `value`.
static void inherit_assumptions(MaskAnalysis *analysis, MaskedValue *value, MaskedValue operand,
                                bool varies_along_row) {
    value->is_assumed |= operand.is_assumed;
    value->is_droppable |= operand.is_droppable;
    FOR_EACH (assumption, operand.assumptions)
        add_assumption(analysis, value,
                       (Assumption){assumption.finite, assumption.varies_along_row || varies_along_row});
}

static MaskedValue find_masked_load(MaskAnalysis *analysis, const Expr *load) {
    if (load->guard) {
        bool is_guarded_out = is_zero(find_masked_value(analysis, load->guard).constant);
        return (MaskedValue){.constant = is_guarded_out ? expr_constant(load->pool, load->dtype, (Scalar){0}) : NULL};
    }
    const MaskedTensor *masked = get_masked_tensor(analysis, load->tensor);
    bool matches = masked->value.constant && index_get_axis(load->index[masked->column]) == analysis->column &&
                   index_get_axis(load->index[masked->row]) == analysis->nest->tiling.axis[analysis->mask.tiled_axis];
    return matches ? masked->value : (MaskedValue){0};
}

static MaskedValue find_masked_select(MaskAnalysis *analysis, const Expr *select) {
    MaskedValue condition = find_masked_value(analysis, select->operands[0]), value = {0};
    for (int i = 1; i <= 2; i++) {
        if (condition.constant && condition.constant->constant.i != (i == 1))
            continue;
        MaskedValue chosen = find_masked_value(analysis, select->operands[i]);
        if (!chosen.constant || (value.constant && value.constant != chosen.constant))
            return (MaskedValue){0};
        value.constant = chosen.constant;
        inherit_assumptions(analysis, &value, chosen,
                            !condition.constant && select->operands[0]->axes & AXIS(analysis->column));
    }
    value.is_droppable |= condition.is_droppable;
    return value;
}

// Folds an operation with unknown operands. Only masked values absorb them, not literals: `x * 0.0` stays unknown.
static MaskedValue absorb_unknown_operands(MaskAnalysis *analysis, const Expr *expr, const Expr **known,
                                           MaskedValue value) {
    const Expr *absorbing[3] = {0};
    for (int i = 0; i < expr->operand_count; i++)
        absorbing[i] = expr->operands[i]->kind == EXPR_CONSTANT ? NULL : known[i];
    value.constant = fold_masked_operation(expr->op, expr->dtype, absorbing);
    if (!value.constant || !dtype_is_float(expr->dtype))
        return value;
    value.is_assumed = true;
    const Expr *unknown[3] = {0};
    for (int i = 0; i < expr->operand_count; i++)
        unknown[i] = absorbing[i] == value.constant ? NULL : expr->operands[i];
    if (expr->op == OP_DIV) // a zero divisor has an infinite reciprocal
        unknown[1] = expr_op(OP_DIV, expr->dtype,
                             (const Expr *[]){expr_constant(expr->pool, expr->dtype, (Scalar){.f = 1}), unknown[1]});
    if (expr->op == OP_FMA && absorbing[2] == value.constant) // the multiplication's result must be finite
        unknown[0] = unknown[1] = expr_op(OP_MUL, expr->dtype, expr->operands);
    for (int i = 0; i < expr->operand_count && !value.is_droppable; i++)
        if (unknown[i])
            add_assumption(
                analysis, &value,
                (Assumption){{unknown[i], &analysis->nest->domain}, unknown[i]->axes & AXIS(analysis->column)});
    return value;
}

static MaskedValue compute_masked_value(MaskAnalysis *analysis, const Expr *expr) {
    if (expr->kind == EXPR_CONDITION)
        return (MaskedValue){.constant = fold_masked_condition(analysis, expr)};
    if (expr->kind == EXPR_LOAD)
        return find_masked_load(analysis, expr);
    if (expr->kind != EXPR_OP)
        return (MaskedValue){.constant = expr->kind == EXPR_CONSTANT ? expr : NULL};
    if (expr->op == OP_SELECT)
        return find_masked_select(analysis, expr);
    MaskedValue value = {.is_droppable = expr->op == OP_DROPPABLE};
    const Expr *known[3] = {0};
    bool is_all_known = true;
    for (int i = 0; i < expr->operand_count; i++) {
        MaskedValue operand = find_masked_value(analysis, expr->operands[i]);
        known[i] = operand.constant;
        is_all_known &= known[i] != NULL;
        if (known[i] && operand.is_assumed && (!dtype_is_float(expr->dtype) || (expr->op == OP_DIV && i == 1)))
            return (MaskedValue){0};
        if (known[i])
            inherit_assumptions(analysis, &value, operand, false);
    }
    if (!is_all_known)
        return absorb_unknown_operands(analysis, expr, known, value);
    value.constant = fold_masked_operation(expr->op, expr->dtype, known);
    return value;
}

static MaskedValue find_masked_value(MaskAnalysis *analysis, const Expr *expr) {
    const MaskedValue *known = MAP_GET(&analysis->values, expr);
    if (known)
        return *known;
    MaskedValue value = compute_masked_value(analysis, expr);
    MAP_PUT(analysis->program->compiler, &analysis->values, expr, CLONE(analysis->program->compiler, value));
    return value;
}

static void select_column(MaskAnalysis *analysis, const Nest *nest, int column) {
    analysis->nest = nest;
    analysis->column = column;
    analysis->values = (Map){0};
}

static Axes get_boundable_axes(const MaskAnalysis *analysis, const Nest *nest) {
    Axes axes = 0;
    FOR_EACH_BIT (p, shape_axes(&nest->domain))
        axes |= can_bound(nest, (int)p, analysis->mask) ? AXIS(p) : 0;
    return axes;
}

static void propagate_values(MaskAnalysis *analysis, const Nest *nest) {
    FOR_EACH_BIT (column, get_boundable_axes(analysis, nest)) {
        select_column(analysis, nest, (int)column);
        FOR_EACH (statement, nest->statements) {
            bool is_final = statement.kind == STAGE_MAP && statement.target->writer->kind == STAGE_MAP &&
                            !statement.target->writer->base;
            MaskedValue value = is_final ? find_masked_value(analysis, statement.value) : (MaskedValue){0};
            if (value.constant && statement.value->kind != EXPR_CONSTANT)
                *get_masked_tensor(analysis, statement.target) =
                    (MaskedTensor){nest->tiling.axis[analysis->mask.tiled_axis], (int)column, value, NO_AXIS, false};
        }
    }
}

// ---- Choosing the loops to bound

// Whether the masked term that `mask` adds to a row lies within the nest's other bounds.
static bool overlaps_other_bounds(const Nest *nest, LoopBound mask) {
    FOR_EACH (other, nest->loop_bounds) {
        LoopBound upper = mask.is_upper ? mask : other, lower = mask.is_upper ? other : mask;
        if (other.axis == mask.axis && other.is_upper != mask.is_upper &&
            (other.tiled_axis != mask.tiled_axis || other.slope != mask.slope ||
             !size_is_at_most(lower.offset, upper.offset)))
            return false;
    }
    return true;
}

static bool discharge_assumptions(MaskAnalysis *analysis, MaskedValue term, Obligations *obligations) {
    LoopBound mask = analysis->mask;
    mask.axis = analysis->column;
    if (!term.is_droppable && term.is_assumed && !overlaps_other_bounds(analysis->nest, mask))
        return false;
    FOR_EACH (assumption, term.assumptions) {
        if (!assumption.varies_along_row && analysis->nest->reduction_axes & AXIS(analysis->column))
            obligations->includes_masked_term = true;
        else if (!extend_finite_guard(analysis->program, analysis->kernel, assumption.finite, &obligations->guard))
            return false;
    }
    return true;
}

static bool can_skip_masked(MaskAnalysis *analysis, const Statement *statement, Obligations *obligations) {
    const Nest *nest = analysis->nest;
    const Tensor *target = statement->target;
    if (statement->kind == STAGE_REDUCE && (nest->reduction_axes & AXIS(analysis->column) || statement->accumulates)) {
        MaskedValue term = find_masked_value(analysis, statement->value);
        bool is_identity =
            statement->op == OP_ADD
                ? is_zero(term.constant)
                : term.constant && term.constant->constant.i == scalar_identity(statement->op, term.constant->dtype).i;
        if (is_identity && discharge_assumptions(analysis, term, obligations))
            return true;
    }
    const MaskedTensor *masked = get_masked_tensor(analysis, target);
    return !kind_is_sequential(statement->kind) && target->memory_space == SPACE_SCRATCH &&
           target->writer->kind == statement->kind && !masked->is_fully_required &&
           masked->required_column != NO_AXIS &&
           index_get_axis(statement->store[masked->required_column]) == analysis->column;
}

static int choose_bounded_axis(MaskAnalysis *analysis, const Nest *nest) {
    FOR_EACH_BIT (column, get_boundable_axes(analysis, nest)) {
        select_column(analysis, nest, (int)column);
        Obligations obligations = analysis->obligations;
        bool can_skip_all = true;
        FOR_EACH (statement, nest->statements)
            can_skip_all = can_skip_all && can_skip_masked(analysis, &statement, &obligations);
        if (can_skip_all) {
            analysis->obligations = obligations;
            return (int)column;
        }
    }
    return NO_AXIS;
}

static void record_required_regions(MaskAnalysis *analysis, const Nest *nest, int column) {
    FOR_EACH (expr, nest->exprs) {
        if (expr->kind != EXPR_LOAD)
            continue;
        int required = NO_AXIS;
        for (int d = 0; d < expr->tensor->shape.rank && column != NO_AXIS; d++)
            required = index_get_axis(expr->index[d]) == column ? d : required;
        MaskedTensor *masked = get_masked_tensor(analysis, expr->tensor);
        masked->is_fully_required |=
            required == NO_AXIS || (masked->required_column != NO_AXIS && masked->required_column != required);
        masked->required_column = required;
    }
}

static void apply_mask(Program *program, Kernel *kernel, LoopBound mask) {
    MaskAnalysis analysis = {.program = program, .kernel = kernel, .mask = mask};
    FOR_EACH (nest, kernel->nests)
        propagate_values(&analysis, nest);
    int *axes = NEW_ARRAY(program->compiler, int, kernel->nests.count);
    for (int n = kernel->nests.count - 1; n >= 0; n--) {
        axes[n] = choose_bounded_axis(&analysis, kernel->nests.items[n]);
        record_required_regions(&analysis, kernel->nests.items[n], axes[n]);
    }
    mask.guard = build_finite_guard(program, kernel, analysis.obligations.guard);
    if (analysis.obligations.includes_masked_term)
        mask.offset = size_plus(mask.offset, mask.is_upper ? 1 : -1);
    for (int n = 0; n < kernel->nests.count; n++) {
        mask.axis = axes[n];
        if (mask.axis != NO_AXIS)
            APPEND(program->compiler, kernel->nests.items[n]->loop_bounds, mask);
    }
}

void bound_masked_loops(Program *program, Kernel *kernel) {
    LoopBound masks[MAX_MASKS];
    int count = 0;
    FOR_EACH (nest, kernel->nests) {
        for (int k = 0; k < kernel->axis_count; k++)
            if (!halo_is_empty(nest->tiling.halo[k]) || nest->tiling.scale_log2[k])
                return;
        FOR_EACH (expr, nest->exprs) {
            for (int side = 0; side < 2 && expr->kind == EXPR_CONDITION && expr->operand_count == 0; side++) {
                bool is_new = count < MAX_MASKS &&
                              match_loop_bound(nest, side ? negate_condition(expr->size) : expr->size, &masks[count]);
                for (int i = 0; is_new && i < count; i++)
                    is_new = !loop_bound_equals(masks[i], masks[count]);
                count += is_new;
            }
        }
    }
    for (int i = 0; i < count; i++)
        apply_mask(program, kernel, masks[i]);
}
