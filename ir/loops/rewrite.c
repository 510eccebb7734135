// Copies a function through the builder, which folds whatever a rewrite makes constant.
#include "ir/loops_rewrite.h"

Rewriter rewriter_new(Compiler *c, const Function *source, bool (*rewrite)(Rewriter *, const Inst *)) {
    Builder builder = builder_new(c, source->name, source->target, source->result);
    *builder.function = *source;
    builder.function->parameters = (InstList){0};
    builder.function->body = (Block){0};
    builder.function->inst_count = 0;
    return (Rewriter){builder, NEW_ARRAY(c, Inst *, source->inst_count), rewrite};
}

Inst *rewriter_get_operand(const Rewriter *rewriter, const Inst *inst, int index) {
    return index < inst->operand_count ? rewriter->values[inst->operands[index]->id] : NULL;
}

Inst *rewriter_begin_loop(Rewriter *rewriter, const Inst *loop) {
    Inst *end = rewriter_get_operand(rewriter, loop, 1), *condition = rewriter_get_operand(rewriter, loop, 3);
    return rewriter->values[loop->id] = condition ? begin_conditional_loop(&rewriter->b, end, condition)
                                                  : begin_loop(&rewriter->b, rewriter_get_operand(rewriter, loop, 0),
                                                               end, rewriter_get_operand(rewriter, loop, 2));
}

static void copy_loop(Rewriter *rewriter, const Inst *loop) {
    Inst *copy = rewriter_begin_loop(rewriter, loop);
    copy->unroll_count = loop->unroll_count;
    rewrite_block(rewriter, loop->body);
    end_loop(&rewriter->b, copy);
}

static void copy_branch(Rewriter *rewriter, const Inst *branch) {
    Inst *condition = rewriter_get_operand(rewriter, branch, 0);
    if (condition->kind == INST_CONSTANT) {
        if (condition->constant.i || branch->else_body)
            rewrite_block(rewriter, condition->constant.i ? branch->body : branch->else_body);
        return;
    }
    Inst *copy = begin_if(&rewriter->b, condition);
    rewrite_block(rewriter, branch->body);
    if (branch->else_body) {
        begin_else(&rewriter->b, copy);
        rewrite_block(rewriter, branch->else_body);
    }
    end_if(&rewriter->b, copy);
}

Inst *rewriter_copy_inst(Rewriter *rewriter, const Inst *inst) {
    Builder *b = &rewriter->b;
    Inst *operands[inst->operand_count + 3];
    for (int i = 0; i < inst->operand_count + 3; i++)
        operands[i] = rewriter_get_operand(rewriter, inst, i);
    switch (inst->kind) {
    case INST_CONSTANT: return emit_constant(b, inst->type, inst->constant);
    case INST_IOTA: return emit_iota(b, inst->type);
    case INST_PARAMETER: return emit_parameter(b, inst->type);
    case INST_DATA: return emit_data(b, inst->bytes, inst->byte_count);
    case INST_SCALAR_OP: return emit_op(b, inst->op, inst->type.dtype, operands);
    case INST_QUOTIENT: return emit_quotient(b, operands[0], operands[1]);
    case INST_SHUFFLE: return emit_shuffle(b, operands[0], operands[1], inst->type.lanes, inst->shuffle_mask);
    case INST_ANY: return emit_any(b, operands[0]);
    case INST_ADDRESS: return emit_address(b, operands[0], operands[1], inst->element_bytes);
    case INST_LOAD: return emit_load(b, inst->type, operands[0], operands[1]);
    case INST_GATHER: return emit_gather(b, inst->type.dtype, operands[0], operands[1], operands[2]);
    case INST_STORE: emit_store(b, operands[0], operands[1], operands[2]); break;
    case INST_LOOP: copy_loop(rewriter, inst); break;
    case INST_IF: copy_branch(rewriter, inst); break;
    default: return emit_like(b, inst, operands);
    }
    return NULL;
}

void rewrite_block(Rewriter *rewriter, const Block *block) {
    FOR_EACH (inst, block->insts) {
        rewriter->b.span = inst->span;
        if (!rewriter->rewrite(rewriter, inst))
            rewriter->values[inst->id] = rewriter_copy_inst(rewriter, inst);
    }
}
