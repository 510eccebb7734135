// Interval analysis of a kernel's expressions, given a bound on the magnitude of its small inputs.
//
// In attention, `weights @ v` may skip masked terms if `v` is finite, which the guard tests directly. The gradient
// also needs `grad @ v.T` to be finite where it is never computed. That follows from a tighter bound on both factors.
#include "passes/schedule/finite_guard.h"
#include "passes/schedule/schedule.h"

#include <math.h>

enum { MIN_WORK_PER_TESTED_ELEMENT = 16 }; // empirical: with less, the test costs more than it can save
#define MAX_REDUCTION_LENGTH 0x1p40        // a longer reduction would not finish in practice

// The bounds may be infinite. Both are NaN if the value may be.
typedef struct ValueRange {
    double low, high;
} ValueRange;

static const ValueRange unknown_range = {NAN, NAN};

typedef struct RangeAnalysis {
    Program *program;
    const Kernel *kernel;
    double limit, max_tested_elements;
    DomainExprList operands; // the expressions that are assumed to be within `limit`
    Map ranges;              // by expression and point
    Map external;            // expression to whether all its loads are of tensors that the kernel doesn't write
} RangeAnalysis;

// Conditions are evaluated at `point`, which has an index for each axis of `domain`. NULL means every point.
static ValueRange find_range(RangeAnalysis *analysis, const Expr *expr, const Shape *domain, const Size *point);

static bool is_finite_range(ValueRange range) {
    return isfinite(range.low) && isfinite(range.high);
}

static ValueRange join_ranges(ValueRange a, ValueRange b) {
    return isnan(a.low) || isnan(b.low) ? unknown_range : (ValueRange){fmin(a.low, b.low), fmax(a.high, b.high)};
}

static bool contains_zero(ValueRange range) {
    return range.low <= 0 && range.high >= 0;
}

// A bound within a factor of 2 of overflowing counts as infinite, which covers all rounding errors.
static ValueRange round_range(ValueRange range, DType dtype) {
    bool underflows = isinf(scalar_round(dtype, (Scalar){.f = 2 / fmin(fabs(range.low), fabs(range.high))}).f);
    if (underflows && !contains_zero(range))
        range = join_ranges(range, (ValueRange){0, 0});
    return (ValueRange){isinf(scalar_round(dtype, (Scalar){.f = 2 * fmin(range.low, 0)}).f) ? -INFINITY : range.low,
                        isinf(scalar_round(dtype, (Scalar){.f = 2 * fmax(range.high, 0)}).f) ? INFINITY : range.high};
}

// For an operation that is monotonic in each operand over these ranges.
static ValueRange evaluate_corners(Op op, ValueRange a, ValueRange b) {
    if (isnan(a.low) || isnan(b.low))
        return unknown_range;
    ValueRange range = {INFINITY, -INFINITY};
    for (int corner = 0; corner < 4; corner++) {
        Scalar operands[] = {{.f = corner & 1 ? a.high : a.low}, {.f = corner & 2 ? b.high : b.low}};
        double value = scalar_apply(op, DTYPE_F64, DTYPE_F64, operands).f;
        range = join_ranges(range, (ValueRange){value, value});
    }
    return range;
}

static ValueRange apply_operation(Op op, const ValueRange *operands) {
    ValueRange a = operands[0], b = operands[op_info[op].operand_count > 1];
    switch (op) {
    case OP_CAST:
    case OP_DROPPABLE: return a;
    case OP_ABS: return contains_zero(a) ? (ValueRange){0, fmax(-a.low, a.high)} : evaluate_corners(op, a, b);
    case OP_SIN:
    case OP_COS: return is_finite_range(a) ? (ValueRange){-1, 1} : unknown_range;
    case OP_MUL:
        return (contains_zero(a) && !is_finite_range(b)) || (contains_zero(b) && !is_finite_range(a))
                   ? unknown_range
                   : evaluate_corners(op, a, b);
    case OP_DIV: return contains_zero(b) ? unknown_range : evaluate_corners(op, a, b);
    case OP_FMA: return apply_operation(OP_ADD, (ValueRange[]){apply_operation(OP_MUL, operands), operands[2]});
    case OP_BITCAST:
    case OP_DOT:
    case OP_UDOT:
    case OP_REM:
    case OP_POW: return unknown_range;
    default: return evaluate_corners(op, a, b);
    }
}

// ---- The terms of a softmax

static bool is_operation(const Expr *expr, Op op) {
    return expr->kind == EXPR_OP && expr->op == op;
}

// Returns the kernel's stage that stores the element that `expr` loads, at the same index. Otherwise NULL.
static const Stage *find_aligned_writer(const RangeAnalysis *analysis, const Expr *expr) {
    if (expr->kind != EXPR_LOAD || expr->guard || !kernel_writes(analysis->kernel, expr->tensor))
        return NULL;
    const Stage *writer = expr->tensor->writer;
    return !writer->base && expr == expr_load(expr->pool, expr->tensor, writer->store, NULL) ? writer : NULL;
}

static const Expr *skip_copies(const RangeAnalysis *analysis, const Expr *expr) {
    const Stage *writer = find_aligned_writer(analysis, expr);
    return writer && writer->kind == STAGE_MAP ? skip_copies(analysis, writer->body) : expr;
}

static bool is_maximum(const Stage *stage) {
    return stage && stage->kind == STAGE_REDUCE && (stage->op == OP_MAX || stage->op == OP_MAX_NUM);
}

// If `expr` is `x - max(x)`, returns the stage of that maximum. Otherwise NULL.
static const Stage *match_subtracted_maximum(const RangeAnalysis *analysis, const Expr *expr) {
    expr = skip_copies(analysis, expr);
    const Stage *maximum = is_operation(expr, OP_SUB) ? find_aligned_writer(analysis, expr->operands[1]) : NULL;
    return is_maximum(maximum) && skip_copies(analysis, maximum->body) == skip_copies(analysis, expr->operands[0])
               ? maximum
               : NULL;
}

// Whether `sum` adds up `exp(x - max(x))`, so that one of its terms is 1.
static bool is_softmax_denominator(const RangeAnalysis *analysis, const Stage *sum) {
    const Expr *term = skip_copies(analysis, sum->body);
    if (!is_operation(term, OP_EXP) && !is_operation(term, OP_SOFTMAX_EXP))
        return false;
    term = skip_copies(analysis, term->operands[0]);
    while (is_operation(term, OP_NEG) || is_operation(term, OP_ABS))
        term = term->operands[0];
    const Stage *maximum = match_subtracted_maximum(analysis, term);
    return maximum && maximum->reduction_axes == sum->reduction_axes && shape_equals(&maximum->domain, &sum->domain);
}

// ---- Tensors that the kernel writes

// A maximum is at least any of its terms. This tries the diagonal ones, which a mask is least likely to exclude.
static double find_maximum_lower_bound(RangeAnalysis *analysis, const Stage *stage) {
    const Shape *domain = &stage->domain;
    Axes reduced = stage->reduction_axes & shape_axes(domain);
    double lower_bound = -INFINITY;
    FOR_EACH_BIT (row, __builtin_popcount(reduced) == 1 ? shape_axes(domain) & ~reduced : 0) {
        int column = __builtin_ctz(reduced);
        Size *point = duplicate(analysis->program->compiler, map_identity(domain).index, MAX_RANK, sizeof(Size));
        point[column] = size_min(point[row], size_plus(domain->sizes[column], -1));
        lower_bound = fmax(lower_bound, find_range(analysis, stage->body, domain, point).low);
    }
    return lower_bound;
}

static ValueRange find_reduction_range(RangeAnalysis *analysis, const Stage *stage) {
    ValueRange term = find_range(analysis, stage->body, &stage->domain, NULL);
    if (is_maximum(stage) && !isnan(term.low))
        return (ValueRange){fmax(term.low, find_maximum_lower_bound(analysis, stage)), term.high};
    if (stage->op != OP_ADD || !is_finite_range(term))
        return unknown_range;
    Size length = shape_elements_along(analysis->program->graph->sizes, &stage->domain, stage->reduction_axes);
    double count = fmin((double)size_interval(length).max, MAX_REDUCTION_LENGTH);
    return (ValueRange){is_softmax_denominator(analysis, stage) ? 1 : count * fmin(term.low, 0),
                        count * fmax(term.high, 0)};
}

static ValueRange find_load_range(RangeAnalysis *analysis, const Expr *load, const Size *point) {
    const Stage *writer = load->tensor->writer;
    if (!kernel_writes(analysis->kernel, load->tensor) || kind_is_sequential(writer->kind) || writer->base ||
        load->guard)
        return unknown_range;
    if (writer->kind == STAGE_REDUCE)
        return find_reduction_range(analysis, writer);
    return find_range(analysis, writer->body, &writer->domain, find_aligned_writer(analysis, load) ? point : NULL);
}

// ---- Expressions

static bool is_external(RangeAnalysis *analysis, const Expr *expr) {
    const bool *cached = MAP_GET(&analysis->external, expr);
    if (cached)
        return *cached;
    bool result = expr->kind != EXPR_LOAD || !kernel_writes(analysis->kernel, expr->tensor);
    for (int i = 0; result && i < expr->operand_count; i++)
        result = is_external(analysis, expr->operands[i]);
    MAP_PUT(analysis->program->compiler, &analysis->external, expr, CLONE(analysis->program->compiler, result));
    return result;
}

// The test of an operand is skipped where its domain is empty, so it serves no other domain.
static void add_operand(Compiler *c, DomainExprList *operands, DomainExpr added) {
    FOR_EACH (operand, *operands)
        if (operand.expr == added.expr && shape_equals(operand.domain, added.domain))
            return;
    APPEND(c, *operands, added);
}

// The range of a bool is [0, 1], or a single value if the condition is constant at `point`.
static ValueRange find_integer_range(RangeAnalysis *analysis, const Expr *expr, const Shape *domain,
                                     const Size *point) {
    if (expr->dtype != DTYPE_BOOL) {
        Interval range = expr->kind == EXPR_INDEX ? size_interval(expr->size) : (Interval){INT64_MIN, INT64_MAX};
        return (ValueRange){(double)range.min, (double)range.max};
    }
    if (expr->kind == EXPR_CONDITION && point && expr->operand_count == 0) {
        const Expr *folded = expr_condition(expr->pool, size_substitute_indices(expr->size, point));
        if (folded->kind == EXPR_CONSTANT)
            return (ValueRange){(double)folded->constant.i, (double)folded->constant.i};
    }
    if (!is_operation(expr, OP_AND) && !is_operation(expr, OP_OR) && !is_operation(expr, OP_NOT))
        return (ValueRange){0, 1};
    ValueRange a = find_range(analysis, expr->operands[0], domain, point);
    if (expr->op == OP_NOT)
        return (ValueRange){1 - a.high, 1 - a.low};
    return evaluate_corners(expr->op == OP_AND ? OP_MIN : OP_MAX, a,
                            find_range(analysis, expr->operands[1], domain, point));
}

static ValueRange compute_range(RangeAnalysis *analysis, const Expr *expr, const Shape *domain, const Size *point) {
    if (expr->has_loads && is_external(analysis, expr) &&
        shape_estimate_elements(domain, expr->axes) <= analysis->max_tested_elements) {
        add_operand(analysis->program->compiler, &analysis->operands, (DomainExpr){expr, domain});
        return (ValueRange){-analysis->limit, analysis->limit};
    }
    if (expr->kind == EXPR_LOAD)
        return find_load_range(analysis, expr, point);
    if (expr->op == OP_SELECT) {
        ValueRange condition = find_range(analysis, expr->operands[0], domain, point);
        return join_ranges(find_range(analysis, expr->operands[condition.high ? 1 : 2], domain, point),
                           find_range(analysis, expr->operands[condition.low ? 1 : 2], domain, point));
    }
    ValueRange operands[3] = {0};
    for (int i = 0; i < expr->operand_count; i++)
        operands[i] = find_range(analysis, expr->operands[i], domain, point);
    ValueRange range = apply_operation(expr->op, operands);
    if (!isnan(range.high) && match_subtracted_maximum(analysis, expr))
        range.high = fmin(range.high, 0);
    return range;
}

static ValueRange find_range(RangeAnalysis *analysis, const Expr *expr, const Shape *domain, const Size *point) {
    if (expr->kind == EXPR_CONSTANT) {
        double value = dtype_is_float(expr->dtype) ? expr->constant.f : (double)expr->constant.i;
        return (ValueRange){value, value};
    }
    const void *key[] = {expr, point};
    const ValueRange *cached = MAP_GET(&analysis->ranges, key);
    if (cached)
        return *cached;
    ValueRange range = dtype_is_float(expr->dtype)
                           ? round_range(compute_range(analysis, expr, domain, point), expr->dtype)
                           : find_integer_range(analysis, expr, domain, point);
    MAP_PUT(analysis->program->compiler, &analysis->ranges, key, CLONE(analysis->program->compiler, range));
    return range;
}

// ---- Guards

bool extend_finite_guard(Program *program, const Kernel *kernel, DomainExpr value, FiniteGuard *guard) {
    // Limits for multiplying more and more factors in f32, and then in f16. Data seldom stays below a lower limit.
    static const double limits[] = {0x1p126, 0x1p56, 0x1p36, 0x1p24, 0x1p14, 0x1p8, 0x1p4};
    double work = 0;
    FOR_EACH (nest, kernel->nests)
        work = fmax(work, shape_estimate_elements(&nest->domain, ~(Axes)0));
    for (int i = 0; i < COUNT_OF(limits); i++) {
        RangeAnalysis analysis = {program, kernel, limits[i],
                                  .max_tested_elements = work / MIN_WORK_PER_TESTED_ELEMENT};
        if (!is_finite_range(find_range(&analysis, value.expr, value.domain, NULL)))
            continue;
        if (analysis.operands.count)
            guard->limit = guard->operands.count ? fmin(guard->limit, limits[i]) : limits[i];
        FOR_EACH (operand, analysis.operands)
            add_operand(program->compiler, &guard->operands, operand);
        return true;
    }
    return false;
}

static const Expr *add_guard_stage(Program *program, Kernel *kernel, const Shape *domain, const Expr *body) {
    Axes reduced = AXIS(domain->rank) - 1;
    Stage *stage = stage_new(program, reduced ? STAGE_REDUCE : STAGE_MAP, domain, reduced, body);
    stage->op = OP_MAX;
    stage->output->escapes = true;
    stage->span = kernel->stages.items[0].stage->span;
    APPEND(program->compiler, kernel->stages_before, stage);
    return expr_load(program->exprs, stage->output, stage->store, NULL);
}

// The largest magnitude of the operand's elements, or NaN, as an f64.
static const Expr *add_magnitude_stage(Program *program, Kernel *kernel, DomainExpr operand) {
    Shape domain = *operand.domain;
    FOR_EACH_BIT (axis, shape_axes(&domain) & ~operand.expr->axes) // where it is empty, the loads may be out of range
        domain.sizes[axis] = size_min(domain.sizes[axis], program_constant(program, 1));
    DType dtype = operand.expr->dtype == DTYPE_F64 ? DTYPE_F64 : DTYPE_F32;
    const Expr *value = operand.expr->dtype == dtype ? operand.expr : expr_op(OP_CAST, dtype, &operand.expr);
    const Expr *largest = add_guard_stage(program, kernel, &domain, expr_op(OP_ABS, dtype, &value));
    return dtype == DTYPE_F64 ? largest : expr_op(OP_CAST, DTYPE_F64, &largest);
}

Tensor *build_finite_guard(Program *program, Kernel *kernel, FiniteGuard guard) {
    const Expr *limit = expr_constant(program->exprs, DTYPE_F64, (Scalar){.f = guard.limit}), *condition = NULL;
    FOR_EACH (operand, guard.operands) {
        const Expr *largest = add_magnitude_stage(program, kernel, operand);
        condition = expr_and(condition, expr_op(OP_LE, DTYPE_BOOL, (const Expr *[]){largest, limit}));
    }
    return condition ? add_guard_stage(program, kernel, &(Shape){0}, condition)->tensor : NULL;
}
