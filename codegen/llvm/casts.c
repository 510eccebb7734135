// Conversions between dtypes, inline and in vectors even where the processor has no instruction for them.
#include "codegen/llvm/translator.h"

// ---- f16 and bf16, to and from f32

enum { F32_INFINITY = 0x7F800000, F32_MAGNITUDE = 0x7FFFFFFF, F16_SIGN = 0x8000, F16_EXTRA_BITS = 13 };

static LLVMTypeRef get_half_type_like(const Translator *t, LlvmValue x) {
    LLVMTypeRef half = LLVMHalfTypeInContext(t->context);
    return get_llvm_lanes(x) == 1 ? half : LLVMVectorType(half, get_llvm_lanes(x));
}

static bool has_f16_conversions(const Translator *t) {
    return is_x86(t) ? !is_below_level(t, TDSL_LEVEL_AVX2) : !is_wasm(t);
}

static LlvmValue is_greater(Translator *t, LlvmValue x, int64_t limit) {
    return build_icmp(t, LLVMIntSGT, x, const_int_like(x, limit));
}

// Shifts `bits` right by `count`, rounding to nearest and ties to even.
static LlvmValue shift_right_rounded(Translator *t, LlvmValue bits, int count) {
    LlvmValue is_odd = build_int_imm(t, LLVMAnd, build_int_imm(t, LLVMLShr, bits, count), 1);
    return build_int_imm(
        t, LLVMLShr, build_binary(t, LLVMAdd, build_int_imm(t, LLVMAdd, bits, (1 << (count - 1)) - 1), is_odd), count);
}

static LlvmValue extend_bf16(Translator *t, LlvmValue x) {
    return build_bitcast(t, build_int_imm(t, LLVMShl, build_cast(t, LLVMZExt, x, DTYPE_I32), 16), DTYPE_F32);
}

static LlvmValue round_to_bf16(Translator *t, LlvmValue x) {
    LlvmValue rounded = shift_right_rounded(t, bitcast_to_int(t, x), 16);
    LlvmValue is_nan = build_fcmp(t, LLVMRealUNO, x, x);
    return build_cast(t, LLVMTrunc, build_select(t, is_nan, const_int_like(rounded, 0x7FC0), rounded), DTYPE_I16);
}

// With its fields shifted into position, an f16 is an f32 that is too small by 2^112, the difference of the biases.
static LlvmValue extend_f16(Translator *t, LlvmValue x) {
    if (has_f16_conversions(t))
        return build_cast(t, LLVMFPExt, LLVMBuildBitCast(t->builder, x, get_half_type_like(t, x), ""), DTYPE_F32);
    LlvmValue bits = build_cast(t, LLVMZExt, x, DTYPE_I32), magnitude = build_int_imm(t, LLVMAnd, bits, F16_SIGN - 1);
    LlvmValue unscaled = build_bitcast(t, build_int_imm(t, LLVMShl, magnitude, F16_EXTRA_BITS), DTYPE_F32);
    LlvmValue scaled = bitcast_to_int(t, build_float_imm(t, LLVMFMul, unscaled, 0x1p112));
    LlvmValue special =
        build_select(t, is_greater(t, magnitude, 0x7BFF), const_int_like(bits, F32_INFINITY), const_int_like(bits, 0));
    LlvmValue sign = build_int_imm(t, LLVMShl, build_int_imm(t, LLVMAnd, bits, F16_SIGN), 16);
    return build_bitcast(t, build_binary(t, LLVMOr, build_binary(t, LLVMOr, scaled, special), sign), DTYPE_F32);
}

static LlvmValue round_to_f16(Translator *t, LlvmValue x) {
    if (has_f16_conversions(t))
        return build_bitcast(t, LLVMBuildFPTrunc(t->builder, x, get_half_type_like(t, x), ""), DTYPE_I16);
    LlvmValue bits = bitcast_to_int(t, x), magnitude = build_int_imm(t, LLVMAnd, bits, F32_MAGNITUDE);
    LlvmValue normal = shift_right_rounded(t, build_int_imm(t, LLVMSub, magnitude, 112 << 23), F16_EXTRA_BITS);
    // The ulp of 0.5 in f32 is that of a subnormal f16, so adding 0.5 rounds to a subnormal f16.
    LlvmValue sum = build_float_imm(t, LLVMFAdd, build_bitcast(t, magnitude, DTYPE_F32), 0.5);
    LlvmValue subnormal = build_int_imm(t, LLVMAnd, bitcast_to_int(t, sum), 0x7FF);
    LlvmValue special = build_select(t, is_greater(t, magnitude, F32_INFINITY), const_int_like(bits, 0x7E00),
                                     const_int_like(bits, 0x7C00));
    LlvmValue finite = build_select(t, is_greater(t, magnitude, (127 - 14) << 23), normal, subnormal);
    LlvmValue result = build_select(t, is_greater(t, magnitude, (127 + 16) << 23), special, finite);
    LlvmValue sign = build_int_imm(t, LLVMAnd, build_int_imm(t, LLVMLShr, bits, 16), F16_SIGN);
    return build_cast(t, LLVMTrunc, build_binary(t, LLVMOr, result, sign), DTYPE_I16);
}

// ---- Integers to floats

// Each half goes into the fraction of an f64 with a fixed exponent. Only the last addition rounds.
static LlvmValue i64_to_f64_by_halves(Translator *t, LlvmValue x) {
    LlvmValue low = build_int_imm(t, LLVMOr, build_int_imm(t, LLVMAnd, x, UINT32_MAX), INT64_C(0x4330000000000000));
    LlvmValue high = build_int_imm(t, LLVMXor, build_int_imm(t, LLVMLShr, x, 32), INT64_C(0x4530000080000000));
    LlvmValue exact = build_float_imm(t, LLVMFSub, build_bitcast(t, high, DTYPE_F64), 0x1p84 + 0x1p63 + 0x1p52);
    return build_binary(t, LLVMFAdd, exact, build_bitcast(t, low, DTYPE_F64));
}

// Returns an integer that is exact in f64 and rounds to the same f32 as `x`: the low 11 bits become a sticky bit.
static LlvmValue round_to_odd(Translator *t, LlvmValue x) {
    enum { LOW_BITS_MASK = (1 << 11) - 1 };
    LlvmValue sticky_bit = build_int_imm(t, LLVMAdd, build_int_imm(t, LLVMAnd, x, LOW_BITS_MASK), LOW_BITS_MASK);
    LlvmValue odd = build_int_imm(t, LLVMAnd, build_binary(t, LLVMOr, x, sticky_bit), ~LOW_BITS_MASK);
    LlvmValue high_bits = build_int_imm(t, LLVMLShr, build_int_imm(t, LLVMAdd, x, INT64_C(1) << 53), 54);
    return build_select(t, build_icmp(t, LLVMIntEQ, high_bits, const_int_like(x, 0)), x, odd);
}

static LlvmValue build_int_cast(Translator *t, LlvmValue x, DType from, DType to) {
    return LLVMBuildIntCast2(t->builder, x, get_type_like(t, x, to), dtype_info[from].category == CATEGORY_SIGNED, "");
}

static LlvmValue integer_to_float(Translator *t, LlvmValue x, DType from, DType to) {
    if (from == DTYPE_BOOL) {
        LlvmValue zero = LLVMConstNull(get_type_like(t, x, to));
        return build_select(t, x, const_float_like(zero, 1), zero);
    }
    if (from != DTYPE_I64)
        return build_cast(t, LLVMSIToFP, build_int_cast(t, x, from, DTYPE_I32), to);
    // LLVM's own conversion of vectors to f32 for AArch64 may round twice.
    if (get_llvm_lanes(x) == 1 || (is_x86(t) ? !is_below_level(t, TDSL_LEVEL_AVX512) : to == DTYPE_F64))
        return build_cast(t, LLVMSIToFP, x, to);
    if (to == DTYPE_F64)
        return i64_to_f64_by_halves(t, x);
    return build_cast(t, LLVMFPTrunc, integer_to_float(t, round_to_odd(t, x), from, DTYPE_F64), to);
}

// ---- Floats to integers

// `in_range` where x is strictly inside the range of i64. Elsewhere the low bits of the nearer limit, or 0 for NaN.
static LlvmValue saturate_to_i64(Translator *t, LlvmValue x, LlvmValue in_range) {
    LlvmValue is_in_range =
        build_fcmp(t, LLVMRealOLT, call_intrinsic(t, "llvm.fabs", 1, &x), const_float_like(x, 0x1p63));
    LlvmValue zero = const_float_like(x, 0);
    LlvmValue low = build_select(t, build_fcmp(t, LLVMRealOLT, x, zero), const_int_like(in_range, INT64_MIN),
                                 const_int_like(in_range, 0));
    LlvmValue limit = build_select(t, build_fcmp(t, LLVMRealOGT, x, zero), const_int_like(in_range, INT64_MAX), low);
    return build_select(t, is_in_range, in_range, limit);
}

// Splits `x` exactly into `*high` * 2^32 plus the result, whose magnitude is at most 2^31.
static LlvmValue split_at_32_bits(Translator *t, LlvmValue x, LlvmValue *high) {
    *high = round_float(t, OP_ROUND, build_float_imm(t, LLVMFMul, x, 0x1p-32));
    return build_binary(t, LLVMFSub, x, build_float_imm(t, LLVMFMul, *high, 0x1p32));
}

// `x` is an integer-valued f64 with |x| < 2^51. Adding 1.5 * 2^52 puts it in the fraction bits.
static LlvmValue small_f64_to_i64(Translator *t, LlvmValue x) {
    return build_int_imm(t, LLVMSub, bitcast_to_int(t, build_float_imm(t, LLVMFAdd, x, 0x1.8p52)),
                         INT64_C(0x4338000000000000));
}

static LlvmValue f64_to_i64_by_halves(Translator *t, LlvmValue x) {
    LlvmValue high, low = small_f64_to_i64(t, split_at_32_bits(t, round_float(t, OP_TRUNC, x), &high));
    return build_binary(t, LLVMAdd, build_int_imm(t, LLVMShl, small_f64_to_i64(t, high), 32), low);
}

static LlvmValue f32_to_wrapped_i32(Translator *t, LlvmValue x) {
    LlvmValue high, low = split_at_32_bits(t, x, &high);
    LlvmValue fits = build_fcmp(t, LLVMRealOLT, low, const_float_like(x, 0x1p31));
    return build_cast(t, LLVMFPToSI, build_select(t, fits, low, const_float_like(x, -0x1p31)), DTYPE_I32);
}

static LlvmValue float_to_integer(Translator *t, LlvmValue x, DType from, DType to) {
    if (!is_x86(t) || get_llvm_lanes(x) == 1) {
        LLVMTypeRef types[] = {get_type_like(t, x, DTYPE_I64), LLVMTypeOf(x)};
        return build_int_cast(t, build_call(t, get_intrinsic(t, "llvm.fptosi.sat", 2, types), 1, &x), DTYPE_I64, to);
    }
    if (from == DTYPE_F32 && to != DTYPE_I64)
        return build_int_cast(t, saturate_to_i64(t, x, f32_to_wrapped_i32(t, x)), DTYPE_I32, to);
    if (!is_below_level(t, TDSL_LEVEL_AVX512))
        return build_int_cast(t, saturate_to_i64(t, x, build_cast(t, LLVMFPToSI, x, DTYPE_I64)), DTYPE_I64, to);
    x = build_cast(t, LLVMFPExt, x, DTYPE_F64);
    return build_int_cast(t, saturate_to_i64(t, x, f64_to_i64_by_halves(t, x)), DTYPE_I64, to);
}

LlvmValue translate_cast(Translator *t, LlvmValue x, Type type, DType to) {
    DType from = type.dtype;
    if (from == to)
        return x;
    if (from == DTYPE_F16 || from == DTYPE_BF16)
        return translate_cast(t, from == DTYPE_F16 ? extend_f16(t, x) : extend_bf16(t, x),
                              (Type){DTYPE_F32, type.lanes}, to);
    if (to == DTYPE_F16 || to == DTYPE_BF16) {
        LlvmValue as_f32 = translate_cast(t, x, type, DTYPE_F32);
        return to == DTYPE_F16 ? round_to_f16(t, as_f32) : round_to_bf16(t, as_f32);
    }
    if (to == DTYPE_BOOL)
        return dtype_is_float(from) ? build_fcmp(t, LLVMRealUNE, x, const_float_like(x, 0))
                                    : build_icmp(t, LLVMIntNE, x, const_int_like(x, 0));
    if (!dtype_is_float(from))
        return dtype_is_float(to) ? integer_to_float(t, x, from, to) : build_int_cast(t, x, from, to);
    if (!dtype_is_float(to))
        return float_to_integer(t, x, from, to);
    return build_cast(t, to == DTYPE_F64 ? LLVMFPExt : LLVMFPTrunc, x, to);
}
