// The scalar operations, each exactly as ir/scalar.h defines it, and as cheaply as the target allows.
#include "codegen/llvm/translator.h"

#include <math.h>

// ---- Floats

static LlvmValue build_copysign(Translator *t, LlvmValue magnitude, LlvmValue x) {
    return call_intrinsic(t, "llvm.copysign", 2, (LlvmValue[]){magnitude, x});
}

// SSE2 and the Cortex-M4F have no rounding instruction. Adding and subtracting the smallest float whose ulp is 1 rounds
// to nearest.
static LlvmValue round_by_addition(Translator *t, Op op, LlvmValue x) {
    double magic = LLVMTypeOf(x) == get_type_like(t, x, DTYPE_F32) ? 0x1p23 : 0x1p52;
    LlvmValue magnitude = call_intrinsic(t, "llvm.fabs", 1, &x);
    LlvmValue rounded = build_float_imm(t, LLVMFSub, build_float_imm(t, LLVMFAdd, magnitude, magic), magic);
    if (op != OP_ROUND) {
        LlvmValue exact = op == OP_TRUNC ? magnitude : x;
        rounded = op == OP_TRUNC ? rounded : build_copysign(t, rounded, x);
        LlvmValue needs_correction = build_fcmp(t, op == OP_CEIL ? LLVMRealOLT : LLVMRealOGT, rounded, exact);
        rounded = build_binary(
            t, LLVMFAdd, rounded,
            build_select(t, needs_correction, const_float_like(x, op == OP_CEIL ? 1 : -1), const_float_like(x, 0)));
    }
    return build_select(t, build_fcmp(t, LLVMRealOLT, magnitude, const_float_like(x, magic)),
                        build_copysign(t, rounded, x), x);
}

LlvmValue round_float(Translator *t, Op op, LlvmValue x) {
    static const char *const NAMES[] = {
        [OP_FLOOR] = "llvm.floor", [OP_CEIL] = "llvm.ceil", [OP_ROUND] = "llvm.roundeven", [OP_TRUNC] = "llvm.trunc"};
    bool lacks_rounding = is_below_level(t, TDSL_LEVEL_AVX2) || t->machine->architecture == ARCHITECTURE_THUMB;
    return lacks_rounding ? round_by_addition(t, op, x) : call_intrinsic(t, NAMES[op], 1, &x);
}

// x86's max and min instructions, and WebAssembly's pmax and pmin, return one particular operand if either is NaN.
static LlvmValue build_float_min_max(Translator *t, const Inst *inst, LlvmValue x, LlvmValue y) {
    if (is_aarch64(t))
        return call_intrinsic(t, inst->op == OP_MAX ? "llvm.maximum" : "llvm.minimum", 2, (LlvmValue[]){x, y});
    LLVMRealPredicate predicate = inst->op == OP_MAX ? LLVMRealOGT : LLVMRealOLT;
    const Inst *second = inst->operands[1];
    if (second->kind == INST_CONSTANT && !isnan(second->constant.f))
        return build_select(t, build_fcmp(t, predicate, y, x), y, x);
    // In a reduction `x` is the accumulator, so it is kept off the critical path.
    LlvmValue result = build_select(t, build_fcmp(t, predicate, y, x), y, x), is_nan = build_fcmp(t, LLVMRealUNO, y, y);
    if (t->target->has_masks || inst->type.lanes == 1)
        return build_select(t, is_nan, y, result);
    LlvmValue bits = bitcast_to_int(t, result);
    LlvmValue nan_bits = LLVMBuildSExt(t->builder, is_nan, LLVMTypeOf(bits), "");
    return build_bitcast(t, build_binary(t, LLVMOr, bits, nan_bits), inst->type.dtype);
}

static LlvmValue translate_float_op(Translator *t, const Inst *inst, LlvmValue x, LlvmValue y, LlvmValue z) {
    switch (inst->op) {
    case OP_NEG: return LLVMBuildFNeg(t->builder, x, "");
    case OP_ABS: return call_intrinsic(t, "llvm.fabs", 1, &x);
    case OP_FLOOR:
    case OP_CEIL:
    case OP_ROUND:
    case OP_TRUNC: return round_float(t, inst->op, x);
    case OP_SQRT: return call_intrinsic(t, "llvm.sqrt", 1, &x);
    case OP_ADD: return build_binary(t, LLVMFAdd, x, y);
    case OP_SUB: return build_binary(t, LLVMFSub, x, y);
    case OP_MUL: return build_binary(t, LLVMFMul, x, y);
    case OP_DIV: return build_binary(t, LLVMFDiv, x, y);
    case OP_MAX:
    case OP_MIN: return build_float_min_max(t, inst, x, y);
    case OP_EQ: return build_fcmp(t, LLVMRealOEQ, x, y);
    case OP_NE: return build_fcmp(t, LLVMRealUNE, x, y);
    case OP_LT: return build_fcmp(t, LLVMRealOLT, x, y);
    case OP_LE: return build_fcmp(t, LLVMRealOLE, x, y);
    case OP_FMA:
        if (target_has_fma(t->target, inst->type.dtype))
            return call_intrinsic(t, "llvm.fma", 3, (LlvmValue[]){x, y, z});
        return build_binary(t, LLVMFAdd, build_binary(t, LLVMFMul, x, y), z);
    default: fail_bug(t->compiler, "float operation %s was not expanded by emit_math()", op_info[inst->op].name);
    }
}

// ---- Integers

static bool is_unsigned(DType dtype) {
    return dtype == DTYPE_U8 || dtype == DTYPE_BOOL;
}

// No target has vector integer division, but f64 represents 32-bit integers exactly, and its quotient truncates to the
// integer quotient.
static LlvmValue build_division(Translator *t, DType dtype, LLVMOpcode opcode, LlvmValue x, LlvmValue y) {
    if (get_llvm_lanes(x) == 1 || dtype == DTYPE_I64 || LLVMIsConstant(y))
        return build_binary(t, opcode, x, y);
    Type type = {dtype, get_llvm_lanes(x)};
    LlvmValue dividend = translate_cast(t, x, type, DTYPE_F64), divisor = translate_cast(t, y, type, DTYPE_F64);
    LlvmValue quotient = build_cast(t, LLVMFPToSI, build_binary(t, LLVMFDiv, dividend, divisor), DTYPE_I32);
    return build_cast(t, LLVMTrunc, quotient, dtype);
}

// Branches around a division by 1. A call on small tensors makes several such divisions in sequence to partition its
// work, and a predicted branch is much faster.
LlvmValue translate_quotient(Translator *t, const Inst *inst) {
    LlvmValue x = get_llvm_operand(t, inst, 0), y = get_llvm_operand(t, inst, 1);
    if (inst->type.lanes > 1 || inst->operands[1]->kind == INST_CONSTANT)
        return build_division(t, inst->type.dtype, LLVMUDiv, x, y);
    LLVMBasicBlockRef before = LLVMGetInsertBlock(t->builder), divide_block = append_llvm_block(t),
                      after = append_llvm_block(t);
    LLVMBuildCondBr(t->builder, build_icmp(t, LLVMIntEQ, y, const_int_like(y, 1)), after, divide_block);
    LLVMPositionBuilderAtEnd(t->builder, divide_block);
    LlvmValue quotient = build_division(t, inst->type.dtype, LLVMUDiv, x, y);
    LLVMBuildBr(t->builder, after);
    LLVMPositionBuilderAtEnd(t->builder, after);
    return build_phi(t, x, before, quotient, divide_block);
}

// The divisors 0 and -1, which can trap, give the quotient x * y.
static LlvmValue translate_division(Translator *t, Op op, DType dtype, LlvmValue x, LlvmValue y) {
    LlvmValue zero = const_int_like(y, 0), one = const_int_like(y, 1);
    LlvmValue is_special = is_unsigned(dtype) ? build_icmp(t, LLVMIntEQ, y, zero)
                                              : build_icmp(t, LLVMIntULE, build_binary(t, LLVMAdd, y, one), one);
    LlvmValue divisor = build_select(t, is_special, one, y);
    LlvmValue quotient = build_division(t, dtype, is_unsigned(dtype) ? LLVMUDiv : LLVMSDiv, x, divisor);
    if (op == OP_REM)
        return build_binary(t, LLVMSub, x, build_binary(t, LLVMMul, quotient, divisor));
    return build_select(t, is_special, build_binary(t, LLVMAnd, build_binary(t, LLVMSub, zero, x), y), quotient);
}

static LlvmValue translate_shift(Translator *t, Op op, DType dtype, LlvmValue x, LlvmValue count) {
    int width = 8 * dtype_bytes(dtype);
    LlvmValue is_in_range = build_icmp(t, LLVMIntULT, count, const_int_like(count, width));
    if (op == OP_SHR && !is_unsigned(dtype))
        return build_binary(t, LLVMAShr, x, build_select(t, is_in_range, count, const_int_like(count, width - 1)));
    return build_select(t, is_in_range, build_binary(t, op == OP_SHL ? LLVMShl : LLVMLShr, x, count),
                        const_int_like(x, 0));
}

static LlvmValue build_integer_min_max(Translator *t, Op op, DType dtype, LlvmValue x, LlvmValue y) {
    if (dtype == DTYPE_BOOL)
        return build_binary(t, op == OP_MAX ? LLVMOr : LLVMAnd, x, y);
    if (is_unsigned(dtype))
        return call_intrinsic(t, op == OP_MAX ? "llvm.umax" : "llvm.umin", 2, (LlvmValue[]){x, y});
    return call_intrinsic(t, op == OP_MAX ? "llvm.smax" : "llvm.smin", 2, (LlvmValue[]){x, y});
}

static LlvmValue translate_integer_op(Translator *t, Op op, DType dtype, LlvmValue x, LlvmValue y) {
    switch (op) {
    case OP_NEG: return LLVMBuildNeg(t->builder, x, "");
    case OP_ABS: {
        LlvmValue minimum_is_poison = LLVMConstNull(LLVMInt1TypeInContext(t->context));
        return is_unsigned(dtype) ? x : call_intrinsic(t, "llvm.abs", 2, (LlvmValue[]){x, minimum_is_poison});
    }
    case OP_NOT: return LLVMBuildNot(t->builder, x, "");
    case OP_ADD: return build_binary(t, LLVMAdd, x, y);
    case OP_SUB: return build_binary(t, LLVMSub, x, y);
    case OP_MUL: return build_binary(t, LLVMMul, x, y);
    case OP_DIV:
    case OP_REM: return translate_division(t, op, dtype, x, y);
    case OP_MAX:
    case OP_MIN: return build_integer_min_max(t, op, dtype, x, y);
    case OP_AND: return build_binary(t, LLVMAnd, x, y);
    case OP_OR: return build_binary(t, LLVMOr, x, y);
    case OP_XOR: return build_binary(t, LLVMXor, x, y);
    case OP_SHL:
    case OP_SHR:
    case OP_LSHR: return translate_shift(t, op, dtype, x, y);
    case OP_EQ: return build_icmp(t, LLVMIntEQ, x, y);
    case OP_NE: return build_icmp(t, LLVMIntNE, x, y);
    case OP_LT: return build_icmp(t, is_unsigned(dtype) ? LLVMIntULT : LLVMIntSLT, x, y);
    case OP_LE: return build_icmp(t, is_unsigned(dtype) ? LLVMIntULE : LLVMIntSLE, x, y);
    default: fail_bug(t->compiler, "operation %s does not accept integer operands", op_info[op].name);
    }
}

// ---- Any type

static LlvmValue translate_bitcast(Translator *t, LlvmValue x, DType from, DType to) {
    return build_cast(t,
                      from == DTYPE_POINTER ? LLVMPtrToInt
                      : to == DTYPE_POINTER ? LLVMIntToPtr
                                            : LLVMBitCast,
                      x, to);
}

LlvmValue translate_op(Translator *t, const Inst *inst) {
    LlvmValue x = get_llvm_operand(t, inst, 0), y = get_llvm_operand(t, inst, 1), z = get_llvm_operand(t, inst, 2);
    Type from = inst->operands[0]->type;
    switch (inst->op) {
    case OP_SELECT: return build_select(t, x, y, z);
    case OP_DOT:
    case OP_UDOT: return translate_dot(t, inst);
    case OP_CAST: return translate_cast(t, x, from, inst->type.dtype);
    case OP_BITCAST: return translate_bitcast(t, x, from.dtype, inst->type.dtype);
    default: break;
    }
    if (from.dtype == DTYPE_F32 || from.dtype == DTYPE_F64)
        return translate_float_op(t, inst, x, y, z);
    return translate_integer_op(t, inst->op, from.dtype, x, y);
}
