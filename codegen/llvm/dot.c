// OP_DOT and OP_UDOT: one instruction where the processor has it, or else products of pairs of bytes in 16 bits.
#include "codegen/llvm/translator.h"
#include "runtime/cpu_abi.h"

#include <string.h>

enum { MAX_NIBBLE_STEPS = 8 }; // so many pairs of products of a nibble and a byte fit in an i16

static LlvmValue reinterpret_words(Translator *t, LlvmValue words, DType dtype) {
    Type type = {dtype, get_llvm_lanes(words) * 4 / dtype_bytes(dtype)};
    return LLVMBuildBitCast(t->builder, words, get_llvm_type(t, type), "");
}

// Whether an x86 integer instruction has a form with these `lanes` of i32.
static bool has_x86_form(const Translator *t, int lanes, int min_level) {
    return is_x86(t) && t->target->level >= min_level && lanes >= 4 && 4 * lanes <= t->target->vector_bytes;
}

// Passes each argument as the type that this version of LLVM declares. `names` are for 128, 256 and 512 bits.
static LlvmValue call_x86_intrinsic(Translator *t, const char *const names[3], int lanes, int count,
                                    const LlvmValue *arguments) {
    LlvmValue function = get_intrinsic(t, names[lanes / 8], 0, NULL), converted[3];
    for (int i = 0; i < count; i++)
        converted[i] = LLVMBuildBitCast(t->builder, arguments[i], LLVMTypeOf(LLVMGetParam(function, i)), "");
    return build_call(t, function, count, converted);
}

static bool has_nibble_weights(const Inst *dot) {
    const Inst *weights = dot->operands[1];
    return inst_is_op(weights, OP_AND) && weights->operands[1]->kind == INST_CONSTANT &&
           weights->operands[1]->constant.i == LOW_NIBBLES;
}

static bool has_unsigned_weights(const Inst *dot) {
    return dot->op == OP_UDOT || has_nibble_weights(dot);
}

// The OP_DOT that `dot` adds to, if it is in the same block.
static const Inst *find_previous_dot(const Inst *dot) {
    const Inst *sum = dot->operands[2];
    return inst_is_op(sum, OP_DOT) && sum->block == dot->block ? sum : NULL;
}

// ---- Without a dot product instruction

static LlvmValue build_even_bytes(Translator *t, LLVMOpcode right_shift, LlvmValue pairs) {
    return build_int_imm(t, right_shift, build_int_imm(t, LLVMShl, pairs, 8), 8);
}

// Negates the bytes of `weights` where those of `inputs` are negative.
static LlvmValue transfer_signs(Translator *t, LlvmValue weights, LlvmValue inputs, int lanes) {
    static const char *const PSIGNB[] = {"llvm.x86.ssse3.psign.b.128", "llvm.x86.avx2.psign.b", NULL};
    if (lanes <= 8)
        return call_x86_intrinsic(t, PSIGNB, lanes, 2, (LlvmValue[]){weights, inputs});
    return build_select(t, build_icmp(t, LLVMIntSLT, inputs, const_int_like(inputs, 0)),
                        LLVMBuildNeg(t->builder, weights, ""), weights);
}

// Returns two i16 for each word: the sums of the products of adjacent bytes. None may overflow.
static LlvmValue multiply_byte_pairs(Translator *t, const Inst *dot, LlvmValue inputs, LlvmValue weights) {
    static const char *const PMADDUBSW[] = {"llvm.x86.ssse3.pmadd.ub.sw.128", "llvm.x86.avx2.pmadd.ub.sw",
                                            "llvm.x86.avx512.pmaddubs.w.512"};
    int lanes = dot->type.lanes;
    if (!has_x86_form(t, lanes, TDSL_LEVEL_AVX2)) {
        LlvmValue x = reinterpret_words(t, inputs, DTYPE_I16), w = reinterpret_words(t, weights, DTYPE_I16);
        LLVMOpcode shift = has_unsigned_weights(dot) ? LLVMLShr : LLVMAShr;
        LlvmValue even = build_binary(t, LLVMMul, build_even_bytes(t, LLVMAShr, x), build_even_bytes(t, shift, w));
        LlvmValue odd = build_binary(t, LLVMMul, build_int_imm(t, LLVMAShr, x, 8), build_int_imm(t, shift, w, 8));
        return build_binary(t, LLVMAdd, even, odd);
    }
    if (has_unsigned_weights(dot)) // the first operand is unsigned
        return call_x86_intrinsic(t, PMADDUBSW, lanes, 2, (LlvmValue[]){weights, inputs});
    LlvmValue x = reinterpret_words(t, inputs, DTYPE_I8), w = reinterpret_words(t, weights, DTYPE_I8);
    LlvmValue minimum_is_poison = LLVMConstNull(LLVMInt1TypeInContext(t->context));
    LlvmValue magnitudes = call_intrinsic(t, "llvm.abs", 2, (LlvmValue[]){x, minimum_is_poison});
    return call_x86_intrinsic(t, PMADDUBSW, lanes, 2, (LlvmValue[]){magnitudes, transfer_signs(t, w, x, lanes)});
}

// Returns the i32 sums of adjacent i16.
static LlvmValue add_adjacent_pairs(Translator *t, LlvmValue pairs, Type type) {
    static const char *const PMADDWD[] = {"llvm.x86.sse2.pmadd.wd", "llvm.x86.avx2.pmadd.wd",
                                          "llvm.x86.avx512.pmaddw.d.512"};
    if (has_x86_form(t, type.lanes, TDSL_LEVEL_BASELINE))
        return call_x86_intrinsic(t, PMADDWD, type.lanes, 2, (LlvmValue[]){pairs, const_int_like(pairs, 1)});
    LlvmValue words = LLVMBuildBitCast(t->builder, pairs, get_llvm_type(t, type), "");
    return build_binary(t, LLVMAdd, build_int_imm(t, LLVMAShr, build_int_imm(t, LLVMShl, words, 16), 16),
                        build_int_imm(t, LLVMAShr, words, 16));
}

// Returns `value` through an empty asm statement. Otherwise LLVM reassociates a chain's additions, and then spills.
static LlvmValue build_optimization_barrier(Translator *t, LlvmValue value, int lanes) {
    if (!has_x86_form(t, lanes, TDSL_LEVEL_AVX2))
        return value;
    LLVMTypeRef type = LLVMTypeOf(value), signature = LLVMFunctionType(type, &type, 1, false);
    LlvmValue statement =
        LLVMGetInlineAsm(signature, "", 0, "=v,0", strlen("=v,0"), false, false, LLVMInlineAsmDialectATT, false);
    return LLVMBuildCall2(t->builder, signature, statement, &value, 1, "");
}

// A chain of dot products with nibbles is added in 16 bits. Only its last result is live, so it is widened once.
static LlvmValue expand_dot(Translator *t, const Inst *dot, LlvmValue inputs, LlvmValue weights, LlvmValue sum) {
    DotChain chain = {sum, multiply_byte_pairs(t, dot, inputs, weights), 1};
    const Inst *previous = find_previous_dot(dot);
    if (previous && has_nibble_weights(previous) && has_nibble_weights(dot)) {
        DotChain before = t->insts[previous->id].dot_chain;
        if (before.length < MAX_NIBBLE_STEPS)
            chain = (DotChain){before.base, build_binary(t, LLVMAdd, before.pending, chain.pending), before.length + 1};
    }
    if (has_nibble_weights(dot))
        chain.pending = build_optimization_barrier(t, chain.pending, dot->type.lanes);
    t->insts[dot->id].dot_chain = chain;
    sum = build_binary(t, LLVMAdd, chain.base, add_adjacent_pairs(t, chain.pending, dot->type));
    return has_nibble_weights(dot) ? sum : build_optimization_barrier(t, sum, dot->type.lanes);
}

// ---- With one

// vpdpbusd's first factor is unsigned, so 128 is added to each signed input. A second chain sums the error, which is
// 128 times the weights, and the rows of a register block share it.
static LlvmValue build_vnni_dot(Translator *t, const Inst *dot, LlvmValue inputs, LlvmValue weights, LlvmValue sum) {
    static const char *const VPDPBUSD[] = {"llvm.x86.avx512.vpdpbusd.128", "llvm.x86.avx512.vpdpbusd.256",
                                           "llvm.x86.avx512.vpdpbusd.512"};
    int lanes = dot->type.lanes;
    if (has_unsigned_weights(dot))
        return call_x86_intrinsic(t, VPDPBUSD, lanes, 3, (LlvmValue[]){sum, weights, inputs});
    const Inst *previous = find_previous_dot(dot);
    DotChain chain = previous && !has_nibble_weights(previous) ? t->insts[previous->id].dot_chain
                                                               : (DotChain){sum, const_int_like(sum, 0), 0};
    LlvmValue bias = const_int_like(inputs, 0x80808080), biased = build_binary(t, LLVMXor, inputs, bias);
    chain.base = call_x86_intrinsic(t, VPDPBUSD, lanes, 3, (LlvmValue[]){chain.base, biased, weights});
    chain.pending = call_x86_intrinsic(t, VPDPBUSD, lanes, 3, (LlvmValue[]){chain.pending, bias, weights});
    t->insts[dot->id].dot_chain = chain;
    return build_binary(t, LLVMSub, chain.base, chain.pending);
}

static LlvmValue build_sdot(Translator *t, LlvmValue inputs, LlvmValue weights, LlvmValue sum) {
    LlvmValue arguments[] = {sum, reinterpret_words(t, weights, DTYPE_I8), reinterpret_words(t, inputs, DTYPE_I8)};
    LLVMTypeRef types[] = {LLVMTypeOf(sum), LLVMTypeOf(arguments[1])};
    return build_call(t, get_intrinsic(t, "llvm.aarch64.neon.sdot", 2, types), 3, arguments);
}

LlvmValue translate_dot(Translator *t, const Inst *dot) {
    LlvmValue inputs = get_llvm_operand(t, dot, 0), weights = get_llvm_operand(t, dot, 1);
    LlvmValue sum = get_llvm_operand(t, dot, 2);
    uint64_t features = t->target->required_features;
    uint64_t vnni = TDSL_FEATURE(AVX512VNNI) | (dot->type.lanes <= 8 ? TDSL_FEATURE(AVXVNNI) : 0);
    if (features & vnni && has_x86_form(t, dot->type.lanes, TDSL_LEVEL_AVX2))
        return build_vnni_dot(t, dot, inputs, weights, sum);
    if (features & TDSL_FEATURE(DOTPROD) && dot->op == OP_DOT && (dot->type.lanes == 2 || dot->type.lanes == 4))
        return build_sdot(t, inputs, weights, sum);
    return expand_dot(t, dot, inputs, weights, sum);
}
