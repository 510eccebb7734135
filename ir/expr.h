// Expressions: how one element of a tensor is computed from elements of others, at a point of a domain.
#pragma once

#include "ir/plan.h"

typedef struct Tensor Tensor;
typedef struct ExprPool ExprPool;

typedef enum {
    EXPR_CONSTANT,
    EXPR_INDEX,     // i64: the value of `size`
    EXPR_CONDITION, // bool: `size >= 0`
    EXPR_LOAD,      // zero, and touching no memory, where its guard is false
    EXPR_OP,
} ExprKind;

// Hash-consed: structurally equal expressions are the same pointer, which eliminates common subexpressions.
typedef struct Expr {
    ExprPool *pool;
    int id;
    ExprKind kind;
    DType dtype;
    Axes axes;      // those of the domain that it varies along
    bool has_loads; // it or a transitive operand is a load
    // EXPR_OP: the arguments. Other kinds: the guard, and the source of each data-dependent index.
    int operand_count;
    const struct Expr *const *operands;
    Op op;
    Scalar constant;
    Size size;
    Tensor *tensor;
    const Size *index;
    const struct Expr *guard; // or NULL
    const Span *span;         // EXPR_OP: of the first node that it computes, or NULL. It is not part of its identity
} Expr;
typedef LIST(const Expr *) ExprList;

ExprPool *expr_pool_new(Compiler *c, SizePool *sizes);
const Expr *expr_constant(ExprPool *pool, DType dtype, Scalar value);
const Expr *expr_index(ExprPool *pool, Size size);
const Expr *expr_condition(ExprPool *pool, Size nonnegative);
const Expr *expr_load(ExprPool *pool, Tensor *tensor, const Size *index, const Expr *guard);
const Expr *expr_op(Op op, DType dtype, const Expr *const *operands);
const Expr *expr_set_span(const Expr *expr, const Span *span); // unless it has one. Returns `expr`
const Expr *expr_and(const Expr *a, const Expr *b);            // NULL means true, in operands and result

// Converts the i64 `position` to an index below `extent`: its own size if that is provably in range, and otherwise a
// symbol for its clamped value.
Size expr_as_index(const Expr *position, Size extent);
// Returns the `position` of a symbol that expr_as_index() created, or NULL for any other atom.
const Expr *expr_get_symbol_source(const ExprPool *pool, const Atom *atom);

// Returns `roots` and their transitive operands in post-order, without duplicates. NULL roots are skipped.
ExprList expr_flatten(ExprPool *pool, const Expr *const *roots, int count);
// Returns `root` with each expression, and each loaded tensor, that is a key of `replacements` replaced by its value.
// The map also caches what was rebuilt.
const Expr *expr_replace(const Expr *root, Map *replacements);
// Whether `expr` itself has an index that is computed from a loaded value.
static inline bool expr_has_data_dependent_index(const Expr *expr) {
    return expr->kind != EXPR_OP && expr->operand_count > (expr->guard != NULL);
}
// Returns `root` with the index of each domain axis p replaced by index[p]. It must have no data-dependent index.
const Expr *expr_substitute_indices(const Expr *root, const Size *index);
// Returns the issue slots per vector of `expr`, excluding its operands.
int expr_cost(const Expr *expr);
void expr_print(Text *out, int indent, ExprList exprs);
const char *expr_get_name(const Expr *expr); // as expr_print() refers to it
const char *format_indices(Compiler *c, const Size *index, int rank);
