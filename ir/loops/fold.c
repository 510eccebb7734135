// Constant folding and algebraic simplification of scalar operations. No rule changes a result.
#include "ir/loops.h"

#include <math.h>

static bool is_nan(DType dtype, Scalar value) {
    return dtype_is_float(dtype) && isnan(value.f);
}

static Inst *fold_constants(Builder *b, Op op, Type type, Inst *const *operands) {
    int count = op_info[op].operand_count;
    DType operand_type = operands[count - 1]->type.dtype;
    Scalar values[3] = {0};
    for (int i = 0; i < count; i++) {
        if (operands[i]->kind != INST_CONSTANT)
            return NULL;
        values[i] = operands[i]->constant;
    }
    // Whether OP_FMA rounds once or twice depends on the target.
    if (op == OP_FMA || type.dtype == DTYPE_POINTER || operand_type == DTYPE_POINTER)
        return NULL;
    Scalar result = scalar_apply(op, type.dtype, operand_type, values);
    // A Scalar may not preserve the payload of a NaN.
    if (op == OP_BITCAST && (is_nan(operand_type, values[0]) || is_nan(type.dtype, result)))
        return NULL;
    return emit_constant(b, type, result);
}

static Inst *fold_unary(Builder *b, Op op, Type type, Inst *x) {
    if ((op == OP_CAST || op == OP_BITCAST || op == OP_DROPPABLE) && x->type.dtype == type.dtype)
        return x;
    if (op == OP_CAST && x->kind == INST_IOTA && type.dtype != DTYPE_BOOL)
        return emit_iota(b, type);
    if (!inst_is_op(x, op))
        return NULL;
    Inst *inner = x->operands[0];
    if (op == OP_NEG || op == OP_NOT)
        return inner;
    if (op == OP_BITCAST)
        return emit_bitcast(b, inner, type.dtype);
    bool first_cast_is_exact = dtype_is_integral(inner->type.dtype) && dtype_is_integer(x->type.dtype) &&
                               dtype_bytes(inner->type.dtype) < dtype_bytes(x->type.dtype);
    return op == OP_CAST && first_cast_is_exact ? emit_cast(b, inner, type.dtype) : NULL;
}

static Inst *fold_select(Inst *condition, Inst *x, Inst *y) {
    if (condition->kind == INST_CONSTANT)
        return condition->constant.i ? x : y;
    return x == y ? x : NULL;
}

// `y` is a constant integer or bool.
static Inst *fold_identity(Builder *b, Op op, Inst *x, Inst *y) {
    int64_t value = y->constant.i;
    bool is_all_ones = value == scalar_from_int(y->type.dtype, -1).i;
    switch (op) {
    case OP_ADD:
    case OP_XOR:
    case OP_SHL:
    case OP_SHR:
    case OP_LSHR: return value == 0 ? x : NULL;
    case OP_SUB: return emit_binary(b, OP_ADD, x, emit_unary(b, OP_NEG, y));
    case OP_MUL: return value == 0 ? y : value == 1 ? x : NULL;
    case OP_DIV: return value == 1 ? x : NULL;
    case OP_AND: return value == 0 ? y : is_all_ones ? x : NULL;
    case OP_OR: return value == 0 ? x : is_all_ones ? y : NULL;
    default: return NULL;
    }
}

static bool has_constant_rhs(const Inst *x, Op op) {
    return inst_is_op(x, op) && x->operands[1]->kind == INST_CONSTANT;
}

// Moves the constant of an integer sum to its end, so that adjacent addresses differ only in a displacement.
static Inst *reassociate_constant(Builder *b, Op op, Inst *x, Inst *y) {
    bool is_constant = y->kind == INST_CONSTANT;
    if ((op == OP_ADD || op == OP_MUL) && is_constant && has_constant_rhs(x, op))
        return emit_binary(b, op, x->operands[0], emit_binary(b, op, x->operands[1], y));
    if (op == OP_MUL && is_constant && has_constant_rhs(x, OP_ADD))
        return emit_binary(b, OP_ADD, emit_binary(b, op, x->operands[0], y), emit_binary(b, op, x->operands[1], y));
    if (op != OP_ADD || is_constant || x->type.lanes > 1)
        return NULL;
    if (has_constant_rhs(x, op))
        return emit_binary(b, op, emit_binary(b, op, x->operands[0], y), x->operands[1]);
    if (has_constant_rhs(y, op))
        return emit_binary(b, op, emit_binary(b, op, x, y->operands[0]), y->operands[1]);
    return NULL;
}

static Inst *fold_integers(Builder *b, Op op, Type type, Inst *x, Inst *y) {
    if (x == y && op_has_trait(op, TRAIT_IDEMPOTENT))
        return x;
    if (x == y && (op == OP_SUB || op == OP_XOR || op_is_comparison(op)))
        return emit_int(b, type, op == OP_EQ || op == OP_LE);
    Inst *folded = y->kind == INST_CONSTANT ? fold_identity(b, op, x, y) : NULL;
    return folded || type.dtype != DTYPE_I64 ? folded : reassociate_constant(b, op, x, y);
}

Inst *fold_op(Builder *b, Op op, Type type, Inst *const *operands) {
    if (op == OP_MAX_NUM) // this compare and select matches a CPU's max instruction
        return emit_select(b, emit_binary(b, OP_LT, operands[0], operands[1]), operands[1], operands[0]);
    Inst *folded = fold_constants(b, op, type, operands);
    if (folded)
        return folded;
    if (op_info[op].operand_count == 1)
        return fold_unary(b, op, type, operands[0]);
    if (op == OP_SELECT)
        return fold_select(operands[0], operands[1], operands[2]);
    if (op_info[op].operand_count == 2 && dtype_is_integral(operands[0]->type.dtype))
        return fold_integers(b, op, type, operands[0], operands[1]);
    return NULL;
}
