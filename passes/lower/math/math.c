// Dispatches an operation to its inline expansion.
#include "passes/lower/math/math.h"

#include "passes/lower/math/functions.h"

typedef Inst *(*UnaryExpansion)(const MathBuilder *m, Inst *x);
typedef Inst *(*BinaryExpansion)(const MathBuilder *m, Inst *x, Inst *y);

static const UnaryExpansion unary[OP_COUNT] = {
    [OP_EXP] = math_exp,
    [OP_EXPP1] = math_expp1,
    [OP_EXPM1] = math_expm1,
    [OP_TANH] = math_tanh,
    [OP_LOG] = math_log,
    [OP_LOG1P] = math_log1p,
    [OP_ERF] = math_erf,
    [OP_ERFC] = math_erfc,
    [OP_SIN] = math_sin,
    [OP_COS] = math_cos,
    [OP_ATAN] = math_atan,
    [OP_NDTR] = math_ndtr,
    [OP_SOFTMAX_EXP] = math_softmax_exp,
};
static const BinaryExpansion binary[OP_COUNT] = {[OP_DIV] = math_divide, [OP_POW] = math_pow, [OP_REM] = math_rem};

Inst *emit_math(Builder *b, Op op, DType result_type, Inst *const *operands) {
    bool has_math_library = b->function->target && b->function->target->has_math_library;
    if (has_math_library && op == OP_EXPP1) {
        Inst *one = emit_constant(b, operands[0]->type, (Scalar){.f = 1});
        return emit_binary(b, OP_ADD, emit_op(b, OP_EXP, result_type, operands), one);
    }
    if (has_math_library || !dtype_is_float(result_type) || (!unary[op] && !binary[op]))
        return emit_op(b, op, result_type, operands);
    MathBuilder m = math_new(b, result_type);
    return unary[op] ? unary[op](&m, operands[0]) : binary[op](&m, operands[0], operands[1]);
}
