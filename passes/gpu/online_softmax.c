// Proves that a chain's sums along the columns can be accumulated in the same pass as the maximum that they depend on.
//
// A term may have the form `exp(x - max(x)) * c * factor`, where `c` depends on no reduction and `factor` is the same
// along a row. Conversions between float types may come anywhere after the subtraction. They then round the term at
// another scale, with the same bound on the relative error.
#include "passes/gpu/chain.h"

#include <math.h>
#include <string.h>

typedef struct DependenceAnalysis {
    MmaChain *chain;
    const ChainNest *owner;
    Map dependences; // from each visited expression of `owner` to its ColumnDependence
    bool has_guarded_maximum;
} DependenceAnalysis;

static ColumnDependence get_dependence(const DependenceAnalysis *analysis, const Expr *expr) {
    return *(ColumnDependence *)MAP_GET(&analysis->dependences, expr);
}

static bool is_op(const Expr *expr, Op op) {
    return expr->kind == EXPR_OP && expr->op == op;
}

static bool is_constant(const Expr *expr, double value) {
    return expr->kind == EXPR_CONSTANT && expr->constant.f == value;
}

static bool is_float_cast(const Expr *expr) {
    return is_op(expr, OP_CAST) && dtype_is_float(expr->dtype) && dtype_is_float(expr->operands[0]->dtype);
}

// Matches `select(maximum == -inf, 0, maximum)`.
static bool is_guarded_maximum(const DependenceAnalysis *analysis, const Expr *expr) {
    if (!is_op(expr, OP_SELECT))
        return false;
    const Expr *condition = expr->operands[0], *maximum = expr->operands[2];
    return get_dependence(analysis, maximum) == DEPENDENCE_MAXIMUM && is_constant(expr->operands[1], 0) &&
           is_op(condition, OP_EQ) && condition->operands[0] == maximum &&
           is_constant(condition->operands[1], -INFINITY);
}

static bool are_values_equal(const MmaChain *chain, ChainExpr a, ChainExpr b) {
    a = resolve_chain_loads(chain, a);
    b = resolve_chain_loads(chain, b);
    return a.expr == b.expr && memcmp(&a.owner->roles, &b.owner->roles, sizeof(Roles)) == 0;
}

// Matches `exp(x - max(x))`. The difference is never positive, so `-abs()` of it is the same.
static bool match_exponential(DependenceAnalysis *analysis, const Expr *expr) {
    MmaChain *chain = analysis->chain;
    if (!is_op(expr, OP_EXP) || !chain->maximum)
        return false;
    const Expr *difference = expr->operands[0];
    if (is_op(difference, OP_NEG) && is_op(difference->operands[0], OP_ABS))
        difference = difference->operands[0]->operands[0];
    while (is_float_cast(difference))
        difference = difference->operands[0];
    if (!is_op(difference, OP_SUB) ||
        !are_values_equal(chain, (ChainExpr){analysis->owner, difference->operands[0]},
                          (ChainExpr){chain->maximum->writer, chain->maximum->statement->value}))
        return false;
    ColumnDependence shift = get_dependence(analysis, difference->operands[1]);
    chain->has_unguarded_maximum |= shift == DEPENDENCE_MAXIMUM;
    analysis->has_guarded_maximum |= shift == DEPENDENCE_GUARDED_MAXIMUM;
    return shift == DEPENDENCE_MAXIMUM || shift == DEPENDENCE_GUARDED_MAXIMUM;
}

static bool is_proportional(ColumnDependence dependence) {
    return dependence == DEPENDENCE_EXPONENTIAL || dependence == DEPENDENCE_NORMALIZED;
}

static bool varies_along_columns(const DependenceAnalysis *analysis, const Expr *expr) {
    return expr->axes & axis_to_set(find_role_axis(&analysis->owner->roles, analysis->chain->column));
}

// `product` is an OP_MUL or an OP_DIV.
static ColumnDependence classify_product(DependenceAnalysis *analysis, const Expr *product) {
    MmaChain *chain = analysis->chain;
    bool is_swapped = product->op == OP_MUL && is_proportional(get_dependence(analysis, product->operands[1]));
    const Expr *factor = product->operands[!is_swapped];
    ColumnDependence term = get_dependence(analysis, product->operands[is_swapped]);
    if (is_proportional(term) && get_dependence(analysis, factor) == DEPENDENCE_NONE)
        return term;
    if (term != DEPENDENCE_EXPONENTIAL || get_dependence(analysis, factor) != DEPENDENCE_FINAL ||
        varies_along_columns(analysis, factor) || factor->dtype != DTYPE_F32 || chain->factor.expr)
        return DEPENDENCE_FINAL;
    chain->factor = (ChainExpr){analysis->owner, factor};
    chain->factor_op = product->op;
    return DEPENDENCE_NORMALIZED;
}

// The operands have been classified.
static ColumnDependence classify_expr(DependenceAnalysis *analysis, const Expr *expr) {
    const ChainTensor *tensor = find_chain_tensor(analysis->chain, expr);
    if (tensor)
        return tensor->dependence;
    bool is_dependent = false;
    for (int i = 0; i < expr->operand_count; i++)
        is_dependent |= get_dependence(analysis, expr->operands[i]) != DEPENDENCE_NONE;
    if (!is_dependent)
        return DEPENDENCE_NONE;
    if (is_guarded_maximum(analysis, expr))
        return DEPENDENCE_GUARDED_MAXIMUM;
    if (match_exponential(analysis, expr))
        return DEPENDENCE_EXPONENTIAL;
    if (is_float_cast(expr) && is_proportional(get_dependence(analysis, expr->operands[0])))
        return get_dependence(analysis, expr->operands[0]);
    return is_op(expr, OP_MUL) || is_op(expr, OP_DIV) ? classify_product(analysis, expr) : DEPENDENCE_FINAL;
}

static const ChainProduct *find_consumer(const MmaChain *chain, const ChainNest *owner) {
    for (int i = 0; i < chain->consumers.count; i++)
        if (chain->consumers.items[i].owner == owner)
            return &chain->consumers.items[i];
    return NULL;
}

static bool classify_reduction(DependenceAnalysis *analysis, ChainTensor *tensor) {
    MmaChain *chain = analysis->chain;
    const Statement *statement = tensor->statement;
    const ChainProduct *consumer = find_consumer(chain, analysis->owner);
    ColumnDependence terms = get_dependence(analysis, consumer ? consumer->mma.contraction.left : statement->value);
    tensor->term_dependence = terms;
    tensor->dependence = DEPENDENCE_FINAL;
    if (statement->op == OP_ADD)
        return terms == DEPENDENCE_NONE || terms == DEPENDENCE_EXPONENTIAL ||
               (consumer && terms == DEPENDENCE_NORMALIZED);
    if (chain->maximum || terms != DEPENDENCE_NONE || (statement->op != OP_MAX && statement->op != OP_MAX_NUM))
        return false;
    chain->maximum = tensor;
    tensor->dependence = DEPENDENCE_MAXIMUM;
    return true;
}

static bool classify_statements(DependenceAnalysis *analysis) {
    const Nest *nest = analysis->owner->nest;
    bool reduces_columns =
        nest->reduction_axes & axis_to_set(find_role_axis(&analysis->owner->roles, analysis->chain->column));
    FOR_EACH (statement, nest->statements) {
        ChainTensor *tensor = MAP_GET(&analysis->chain->tensors, statement.target);
        if (statement.kind == STAGE_MAP || !reduces_columns)
            tensor->dependence = get_dependence(analysis, statement.value);
        else if (!classify_reduction(analysis, tensor))
            return false;
    }
    return true;
}

bool analyze_column_dependences(MmaChain *chain) {
    DependenceAnalysis analysis = {.chain = chain};
    FOR_EACH (owner, chain->nests) {
        Compiler *c = size_pool_compiler(owner->nest->domain.sizes[0]->pool);
        analysis.owner = owner;
        analysis.dependences = (Map){0};
        FOR_EACH (expr, owner->nest->exprs) {
            ColumnDependence dependence = classify_expr(&analysis, expr);
            MAP_PUT(c, &analysis.dependences, expr, CLONE(c, dependence));
        }
        if (!classify_statements(&analysis))
            return false;
    }
    // With two consumers, the factor of one might depend on a reduction of the other, which is computed later.
    return !(chain->has_unguarded_maximum && analysis.has_guarded_maximum) &&
           !(chain->factor.expr && chain->feature_reductions.count && chain->consumers.count > 1);
}
