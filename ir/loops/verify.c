// Checks that a function is well formed: each operand is in scope and has the expected type.
#include "ir/loops.h"

typedef struct FunctionVerifier {
    Compiler *compiler;
    const Function *function;
    bool *in_scope; // by id
} FunctionVerifier;

static const Type BOOL = {DTYPE_BOOL, 1};

static bool has_operand(const Inst *inst, int position, Type type) {
    return position < inst->operand_count && type_equals(inst->operands[position]->type, type);
}

static bool has_valid_mask(const Inst *inst, int position, int lanes) {
    return inst->operand_count == position || has_operand(inst, position, (Type){DTYPE_BOOL, lanes});
}

static bool op_accepts_dtype(Op op, DType dtype) {
    if (op_is_dot(op))
        return dtype == DTYPE_I32;
    switch (dtype) {
    case DTYPE_BOOL: return op_has_trait(op, TRAIT_BITWISE) || op == OP_MAX || op == OP_MIN || op_is_comparison(op);
    case DTYPE_F16:
    case DTYPE_BF16: return false;
    case DTYPE_F32:
    case DTYPE_F64: return !op_has_trait(op, TRAIT_BITWISE | TRAIT_SHIFT);
    case DTYPE_POINTER: return op == OP_EQ || op == OP_NE;
    default: return !op_has_trait(op, TRAIT_FLOAT_ONLY) && op != OP_FMA;
    }
}

static bool op_is_well_typed(const Inst *inst) {
    Type type = inst->type, last = inst->operands[inst->operand_count - 1]->type;
    if (inst->operand_count != op_info[inst->op].operand_count || last.lanes != type.lanes)
        return false;
    switch (inst->op) {
    case OP_CAST: return type.dtype != DTYPE_POINTER && last.dtype != DTYPE_POINTER;
    case OP_BITCAST:
        return dtype_bytes(type.dtype) == dtype_bytes(last.dtype) && type.dtype != DTYPE_BOOL &&
               last.dtype != DTYPE_BOOL;
    case OP_SELECT:
        return has_operand(inst, 0, (Type){DTYPE_BOOL, type.lanes}) && has_operand(inst, 1, type) &&
               type_equals(last, type);
    default:
        for (int i = 0; i < inst->operand_count; i++)
            if (!has_operand(inst, i, last))
                return false;
        return op_accepts_dtype(inst->op, last.dtype) &&
               type.dtype == (op_is_comparison(inst->op) ? DTYPE_BOOL : last.dtype);
    }
}

static bool shuffle_is_well_typed(const Inst *inst) {
    Type x = inst->operands[0]->type, y = inst->operands[1]->type;
    for (int lane = 0; lane < inst->type.lanes; lane++)
        if (inst->shuffle_mask[lane] < 0 || inst->shuffle_mask[lane] >= x.lanes + y.lanes)
            return false;
    return x.dtype == y.dtype && x.dtype == inst->type.dtype;
}

static bool call_is_well_typed(const Inst *inst) {
    if (!inst->callee)
        return true;
    for (int i = 0; i < inst->callee->parameters.count; i++)
        if (!has_operand(inst, i, inst->callee->parameters.items[i]->type))
            return false;
    return inst->operand_count == inst->callee->parameters.count;
}

static bool is_well_typed(const FunctionVerifier *v, const Inst *inst) {
    Type type = inst->type;
    Inst **operands = inst->operands;
    switch (inst->kind) {
    case INST_SCALAR_OP: return op_is_well_typed(inst);
    case INST_QUOTIENT: return has_operand(inst, 0, type) && has_operand(inst, 1, type) && !dtype_is_float(type.dtype);
    case INST_SHUFFLE: return shuffle_is_well_typed(inst);
    case INST_ANY: return operands[0]->type.dtype == DTYPE_BOOL;
    case INST_ADDRESS: return has_operand(inst, 0, TYPE_POINTER) && has_operand(inst, 1, TYPE_I64);
    case INST_LOAD: return has_operand(inst, 0, TYPE_POINTER) && has_valid_mask(inst, 1, type.lanes);
    case INST_GATHER:
        return has_operand(inst, 0, TYPE_POINTER) && has_valid_mask(inst, 2, type.lanes) &&
               (operands[1]->type.dtype == DTYPE_I32 || operands[1]->type.dtype == DTYPE_I64);
    case INST_STORE:
    case INST_NONTEMPORAL_STORE:
        return has_operand(inst, 0, TYPE_POINTER) && has_valid_mask(inst, 2, operands[1]->type.lanes);
    case INST_ASYNC_COPY:
        return has_operand(inst, 0, TYPE_POINTER) && has_operand(inst, 1, TYPE_POINTER) &&
               has_operand(inst, 2, (Type){DTYPE_BOOL, 8});
    case INST_PREFETCH: return has_operand(inst, 0, TYPE_POINTER);
    case INST_GET: return operands[0]->kind == INST_VARIABLE;
    case INST_SET: return operands[0]->kind == INST_VARIABLE && has_operand(inst, 1, operands[0]->type);
    case INST_LOOP:
        return (type_equals(inst->type, TYPE_I64) || type_equals(inst->type, (Type){DTYPE_I32, 1})) &&
               has_operand(inst, 1, inst->type) && has_operand(inst, 2, inst->type) &&
               (inst->operand_count == 3 || (operands[3]->kind == INST_VARIABLE && has_operand(inst, 3, BOOL)));
    case INST_IF: return has_operand(inst, 0, BOOL);
    case INST_CALL: return call_is_well_typed(inst);
    case INST_RETURN:
        return v->function->result.lanes ? has_operand(inst, 0, v->function->result) : !inst->operand_count;
    default: return true;
    }
}

static _Noreturn void report_invalid_inst(const FunctionVerifier *v, const Inst *inst, const char *reason) {
    Text text = {.compiler = v->compiler};
    inst_print(&text, inst);
    for (int i = 0; i < inst->operand_count; i++) {
        text_add(&text, i ? "; " : "`, where `");
        inst_print(&text, inst->operands[i]);
    }
    fail_bug(v->compiler, "%s in %s: `%s`", reason, v->function->name, text_string(&text));
}

static void verify_operands(const FunctionVerifier *v, const Inst *inst) {
    for (int i = 0; i < inst->operand_count; i++) {
        const Inst *operand = inst->operands[i];
        if (operand->id >= v->function->inst_count || !v->in_scope[operand->id] || !operand->type.lanes)
            report_invalid_inst(v, inst, "an operand is out of scope");
        bool takes_variable =
            inst->kind == INST_LOOP ? i == 3 : i == 0 && (inst->kind == INST_GET || inst->kind == INST_SET);
        if (operand->kind == INST_VARIABLE && !takes_variable)
            report_invalid_inst(v, inst, "a variable is used as a value");
    }
    if (!is_well_typed(v, inst))
        report_invalid_inst(v, inst, "type mismatch");
}

static void verify_block(const FunctionVerifier *v, const Block *block) {
    FOR_EACH (inst, block->insts) {
        verify_operands(v, inst);
        v->in_scope[inst->id] = true;
        if (inst->kind != INST_LOOP && inst->kind != INST_IF)
            continue;
        verify_block(v, inst->body);
        if (inst->else_body)
            verify_block(v, inst->else_body);
        v->in_scope[inst->id] = false;
    }
    FOR_EACH (inst, block->insts)
        v->in_scope[inst->id] = false;
}

void function_verify(Compiler *c, const Function *function) {
    FunctionVerifier v = {c, function, NEW_ARRAY(c, bool, function->inst_count)};
    verify_block(&v, &function->body);
}
