// Strength reduction in innermost loops: a multiple of the counter becomes an induction variable, which also takes over
// the exit test. A short loop is limited by its instruction count, and this leaves it one addition and one branch.
#include "codegen/llvm/translator.h"

enum { MAX_EXIT_FACTOR = 1 << 12 }; // so that the factor times a trip count does not wrap

static void find_loop(const Inst *inst, void *has_loop) {
    *(bool *)has_loop |= inst->kind == INST_LOOP;
}

static bool should_reduce_strength(const Translator *t, const Inst *loop) {
    const Inst *step = loop->operands[2];
    if (!t->target->cpu || t->target->is_fallback || machine_is_32_bit(t->machine) || step->kind != INST_CONSTANT ||
        step->constant.i != 1)
        return false;
    bool has_inner_loop = false;
    block_walk(loop->body, find_loop, &has_inner_loop);
    return !has_inner_loop;
}

// Returns x if `inst` is the counter of `loop` times a loop-invariant x. Otherwise NULL.
static const Inst *match_counter_multiple(const Inst *loop, const Inst *inst) {
    if (!inst_is_op(inst, OP_MUL) || (inst->operands[0] == loop) == (inst->operands[1] == loop))
        return NULL;
    const Inst *factor = inst->operands[inst->operands[0] == loop];
    return factor->block->depth < loop->body->depth ? factor : NULL;
}

Inductions find_inductions(Translator *t, const Inst *loop) {
    Inductions inductions = {0};
    if (!should_reduce_strength(t, loop))
        return inductions;
    for (int i = 0; i < loop->body->insts.count; i++) {
        const Inst *inst = loop->body->insts.items[i], *factor = match_counter_multiple(loop, inst);
        if (!factor || !t->insts[inst->id].is_used)
            continue;
        if (inductions.count == MAX_INDUCTIONS || !is_enabled(t->compiler, "reduce-strength"))
            return (Inductions){0};
        inductions.items[inductions.count++] = (Induction){.multiple = inst, .factor = factor};
    }
    for (Induction *induction = inductions.items; induction < inductions.items + inductions.count; induction++) {
        const Inst *factor = induction->factor;
        LlvmValue step = t->insts[factor->id].value;
        induction->start = build_binary(t, LLVMMul, get_llvm_operand(t, loop, 0), step);
        if (factor->kind == INST_CONSTANT && factor->constant.i > 0 && factor->constant.i <= MAX_EXIT_FACTOR &&
            loop->operand_count == 3)
            induction->end = build_binary(t, LLVMMul, get_llvm_operand(t, loop, 1), step);
    }
    return inductions;
}

void begin_inductions(Translator *t, const Inductions *inductions, LLVMBasicBlockRef preheader) {
    for (int i = 0; i < inductions->count; i++) {
        TranslatedInst *multiple = &t->insts[inductions->items[i].multiple->id];
        multiple->value = build_phi(t, inductions->items[i].start, preheader, NULL, NULL);
        multiple->is_used = false; // so that translate_block() keeps this value
    }
}

LlvmValue advance_inductions(Translator *t, const Inductions *inductions) {
    LLVMBasicBlockRef latch = LLVMGetInsertBlock(t->builder);
    LlvmValue condition = NULL;
    for (int i = 0; i < inductions->count; i++) {
        const Induction *induction = &inductions->items[i];
        LlvmValue phi = t->insts[induction->multiple->id].value;
        LlvmValue next = build_binary(t, LLVMAdd, phi, t->insts[induction->factor->id].value);
        LLVMAddIncoming(phi, &next, &latch, 1);
        if (induction->end && !condition)
            condition = build_icmp(t, LLVMIntNE, next, induction->end);
    }
    return condition;
}
