// Functions as text.
#include "ir/loops.h"

#include <inttypes.h>

static const char *const KIND_NAMES[] = {
    [INST_CONSTANT] = "constant",
    [INST_IOTA] = "iota",
    [INST_PARAMETER] = "parameter",
    [INST_DATA] = "data",
    [INST_QUOTIENT] = "quotient",
    [INST_SHUFFLE] = "shuffle",
    [INST_ANY] = "any",
    [INST_ADDRESS] = "address",
    [INST_LOAD] = "load",
    [INST_GATHER] = "gather",
    [INST_STORE] = "store",
    [INST_NONTEMPORAL_STORE] = "nontemporal_store",
    [INST_ASYNC_COPY] = "async_copy",
    [INST_FENCE] = "fence",
    [INST_SCHEDULING_BARRIER] = "scheduling_barrier",
    [INST_PREFETCH] = "prefetch",
    [INST_STACK] = "stack",
    [INST_VARIABLE] = "variable",
    [INST_GET] = "get",
    [INST_SET] = "set",
    [INST_LOOP] = "loop",
    [INST_IF] = "if",
    [INST_CALL] = "call",
    [INST_FUNCTION_ADDRESS] = "function_address",
    [INST_RETURN] = "return",
};

static void print_type(Text *out, Type type) {
    text_add(out, "%s", dtype_name(type.dtype));
    if (type.lanes > 1)
        text_add(out, "x%d", type.lanes);
}

static void print_constant(Text *out, const Inst *inst) {
    DType dtype = inst->type.dtype == DTYPE_POINTER ? DTYPE_I64 : inst->type.dtype;
    text_add(out, " %s", scalar_string(out->compiler, dtype, inst->constant));
}

static void print_attributes(Text *out, const Inst *inst) {
    switch (inst->kind) {
    case INST_CONSTANT: print_constant(out, inst); break;
    case INST_PARAMETER: text_add(out, " %d", inst->parameter); break;
    case INST_DATA:
    case INST_STACK: text_add(out, " %" PRId64 " bytes", inst->byte_count); break;
    case INST_ADDRESS: text_add(out, " * %d", inst->element_bytes); break;
    case INST_CALL:
    case INST_FUNCTION_ADDRESS: text_add(out, " @%s", inst->callee ? inst->callee->name : inst->c_function); break;
    case INST_SHUFFLE:
        for (int lane = 0; lane < inst->type.lanes; lane++)
            text_add(out, lane ? " %d" : " [%d", inst->shuffle_mask[lane]);
        text_add(out, "]");
        break;
    default: break;
    }
}

void inst_print(Text *out, const Inst *inst) {
    if (inst->type.lanes) {
        text_add(out, "%%%d: ", inst->id);
        print_type(out, inst->type);
        text_add(out, " = ");
    }
    text_add(out, "%s", inst->kind == INST_SCALAR_OP ? op_info[inst->op].name : KIND_NAMES[inst->kind]);
    for (int i = 0; i < inst->operand_count; i++) {
        text_add(out, "%s", i ? "," : "");
        if (inst->operands[i]->kind == INST_CONSTANT)
            print_constant(out, inst->operands[i]);
        else
            text_add(out, " %%%d", inst->operands[i]->id);
    }
    if (inst->kind == INST_LOOP && inst->unroll_count > 1)
        text_add(out, ", unroll %d", inst->unroll_count);
    print_attributes(out, inst);
}

static void print_block(Text *out, const Block *block) {
    int indent = 2 * (block->depth + 1);
    FOR_EACH (inst, block->insts) {
        if (inst->kind == INST_CONSTANT)
            continue;
        text_add(out, "%*s", indent, "");
        inst_print(out, inst);
        text_add(out, "\n");
        if (inst->kind != INST_LOOP && inst->kind != INST_IF)
            continue;
        print_block(out, inst->body);
        if (inst->else_body) {
            text_add(out, "%*selse\n", indent, "");
            print_block(out, inst->else_body);
        }
    }
}

void function_print(Text *out, const Function *function) {
    text_add(out, "function %s\n", function->name);
    print_block(out, &function->body);
}
