// The interpreter's inner loop. The commonest instructions are specialized for their types and modifiers when they are
// parsed. compute() defines their results, and runs all others.
#include "tests/cuda/simulator/machine.h"

#include <math.h>
#include <string.h>

// The operands, as each type. A register's bits above its type's width are unspecified.
#define U64(i) (registers[inst->fast.sources[i].index] + inst->fast.sources[i].number)
#define S64(i) ((int64_t)U64(i))
#define U32(i) ((uint32_t)U64(i))
#define S32(i) ((int32_t)U64(i))
#define F32(i) decode_f32(U32(i))

// clang-format off
#define COMPARISONS(X, type, T) \
    X(setp_eq_##type, "setp.eq." #type, T(0) == T(1)) \
    X(setp_lt_##type, "setp.lt." #type, T(0) < T(1)) \
    X(setp_le_##type, "setp.le." #type, T(0) <= T(1)) \
    X(setp_gt_##type, "setp.gt." #type, T(0) > T(1)) \
    X(setp_ge_##type, "setp.ge." #type, T(0) >= T(1))

#define TYPED_INTEGER_OPERATIONS(X, type, T) \
    COMPARISONS(X, type, T) \
    X(setp_ne_##type, "setp.ne." #type, T(0) != T(1)) \
    X(min_##type, "min." #type, T(0) < T(1) ? T(0) : T(1)) \
    X(max_##type, "max." #type, T(0) > T(1) ? T(0) : T(1))

// X(name, space-separated mnemonics, result)
#define FAST_OPERATIONS(X) \
    X(mov, "mov.pred mov.b16 mov.u16 mov.b32 mov.u32 mov.f32 mov.b64 mov.u64 mov.f64 cvta.to.global.u64", U64(0)) \
    X(selp, "selp.b16 selp.u16 selp.b32 selp.u32 selp.s32 selp.f32 selp.b64 selp.u64 selp.s64 selp.f64", \
      U64(2) & 1 ? U64(0) : U64(1)) \
    X(add, "add.s16 add.s32 add.s64", U64(0) + U64(1)) \
    X(sub, "sub.s16 sub.s32 sub.s64", U64(0) - U64(1)) \
    X(neg, "neg.s32 neg.s64", -U64(0)) \
    X(mul, "mul.lo.s16 mul.lo.s32 mul.lo.s64", U64(0) * U64(1)) \
    X(mad, "mad.lo.s32 mad.lo.s64", U64(0) * U64(1) + U64(2)) \
    X(mul_wide_u32, "mul.wide.u32", (uint64_t)U32(0) * U32(1)) \
    X(mul_wide_s32, "mul.wide.s32", (int64_t)S32(0) * S32(1)) \
    X(div_u32, "div.u32", U32(1) ? U32(0) / U32(1) : UINT32_MAX) \
    X(rem_u32, "rem.u32", U32(1) ? U32(0) % U32(1) : UINT32_MAX) \
    X(and, "and.pred and.b16 and.b32 and.b64", U64(0) & U64(1)) \
    X(or, "or.pred or.b16 or.b32 or.b64", U64(0) | U64(1)) \
    X(xor, "xor.pred xor.b16 xor.b32 xor.b64", U64(0) ^ U64(1)) \
    X(not, "not.pred not.b16 not.b32 not.b64", ~U64(0)) \
    X(shl, "shl.b16 shl.b32 shl.b64", U32(1) < 64 ? U64(0) << U32(1) : 0) \
    X(shr_u32, "shr.u32", U32(1) < 32 ? U32(0) >> U32(1) : 0) \
    X(shr_u64, "shr.u64", U32(1) < 64 ? U64(0) >> U32(1) : 0) \
    X(shr_s32, "shr.s32", S32(0) >> (U32(1) < 32 ? U32(1) : 31)) \
    X(shr_s64, "shr.s64", S64(0) >> (U32(1) < 64 ? U32(1) : 63)) \
    X(zero_extend, "cvt.u64.u32 cvt.u32.u64", U32(0)) \
    X(sign_extend, "cvt.s64.s32", S32(0)) \
    X(setp_eq_b32, "setp.eq.b32", U32(0) == U32(1)) \
    X(setp_eq_b64, "setp.eq.b64", U64(0) == U64(1)) \
    TYPED_INTEGER_OPERATIONS(X, s32, S32) \
    TYPED_INTEGER_OPERATIONS(X, u32, U32) \
    TYPED_INTEGER_OPERATIONS(X, s64, S64) \
    TYPED_INTEGER_OPERATIONS(X, u64, U64) \
    COMPARISONS(X, f32, F32) \
    X(add_f32, "add.f32 add.rn.f32", encode_f32(F32(0) + F32(1))) \
    X(sub_f32, "sub.f32 sub.rn.f32", encode_f32(F32(0) - F32(1))) \
    X(mul_f32, "mul.f32 mul.rn.f32", encode_f32(F32(0) * F32(1))) \
    X(div_f32, "div.rn.f32", encode_f32(F32(0) / F32(1))) \
    X(fma_f32, "fma.rn.f32", encode_f32(fmaf(F32(0), F32(1), F32(2))))
// clang-format on

enum {
    FAST_NONE,
    FAST_BRANCH,
#define X(name, mnemonics, result) FAST_##name,
    FAST_OPERATIONS(X)
#undef X
};

static float decode_f32(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static uint32_t encode_f32(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

static bool contains_word(const char *list, const char *word) {
    size_t length = strlen(word);
    for (const char *match = strstr(list, word); match; match = strstr(match + 1, word))
        if ((match == list || match[-1] == ' ') && (match[length] == ' ' || !match[length]))
            return true;
    return false;
}

static int find_fast_opcode(const char *mnemonic) {
#define X(name, mnemonics, result) [FAST_##name] = (mnemonics),
    static const char *const MNEMONICS[] = {[FAST_NONE] = "", [FAST_BRANCH] = "bra bra.uni", FAST_OPERATIONS(X)};
#undef X
    for (int opcode = 0; opcode < (int)(sizeof MNEMONICS / sizeof *MNEMONICS); opcode++)
        if (contains_word(MNEMONICS[opcode], mnemonic))
            return opcode;
    return FAST_NONE;
}

void specialize_instruction(Instruction *inst, const char *mnemonic) {
    int opcode = find_fast_opcode(mnemonic), source_count = inst->operand_count - 1;
    bool is_scalar = inst->first_count == 1 && source_count <= (opcode == FAST_mov ? 1 : MAX_FAST_SOURCES);
    if (opcode == FAST_BRANCH) {
        inst->fast.opcode = opcode;
    } else if (is_scalar && inst->predicate == REGISTER_TRUE) {
        inst->fast.opcode = opcode;
        inst->fast.destination = inst->operands[0].index;
        memcpy(inst->fast.sources, inst->operands + 1, source_count * sizeof(Operand));
    }
}

// Direct threading: each operation has its own indirect jump, which the processor predicts separately.
void run_fast_instructions(Activation *activation) {
#define X(name, mnemonics, result) [FAST_##name] = &&run_##name,
    static const void *const LABELS[] = {[FAST_NONE] = &&done, [FAST_BRANCH] = &&branch, FAST_OPERATIONS(X)};
#undef X
    const Instruction *inst = activation->next, *first = activation->function->instructions;
    uint64_t *registers = activation->registers;
    goto *LABELS[inst->fast.opcode];
#define X(name, mnemonics, result)                                                                                     \
    run_##name : registers[inst->fast.destination] = (uint64_t)(result);                                               \
    goto *LABELS[(++inst)->fast.opcode];
    FAST_OPERATIONS(X)
#undef X
branch:
    if ((registers[inst->predicate] & 1) == inst->is_negated)
        goto *LABELS[(++inst)->fast.opcode];
    inst = first + inst->target;
    goto *LABELS[inst->fast.opcode];
done:
    activation->next = inst;
}
