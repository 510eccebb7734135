// Translates loop IR functions to LLVM IR. Variables become phis here, so that no LLVM pass (such as mem2reg) has to
// run before instruction selection.
#include "codegen/llvm/translator.h"

#include <llvm-c/DebugInfo.h>
#include <string.h>

// ---- Operands
//
// Without mask registers, LLVM would pack a vector of bools into narrow lanes at the end of each basic block and unpack
// it in the next. So between blocks a mask is a full register of 0 or -1 integers, as a vector comparison produces.

static bool needs_widening(const Translator *t, Type type) {
    return type.dtype == DTYPE_BOOL && type.lanes > 1 && !t->target->has_masks;
}

static LlvmValue widen_mask(Translator *t, Type type, LlvmValue value) {
    if (!needs_widening(t, type))
        return value;
    int bytes = t->target->vector_bytes / type.lanes;
    return build_cast(t, LLVMSExt, value,
                      bytes >= 8                       ? DTYPE_I64
                      : bytes >= 4 || type.lanes <= 16 ? DTYPE_I32
                                                       : DTYPE_I8);
}

static LlvmValue narrow_mask(Translator *t, Type type, LlvmValue value) {
    return needs_widening(t, type) ? build_icmp(t, LLVMIntSLT, value, const_int_like(value, 0)) : value;
}

LlvmValue get_llvm_operand(Translator *t, const Inst *inst, int position) {
    if (position >= inst->operand_count)
        return NULL;
    Type type = inst->operands[position]->type;
    TranslatedInst *source = &t->insts[inst->operands[position]->id];
    LLVMBasicBlockRef current_block = LLVMGetInsertBlock(t->builder);
    if (!needs_widening(t, type) || source->definition_block == current_block || LLVMIsConstant(source->value))
        return source->value;
    if (!source->cross_block_value) {
        LLVMPositionBuilderBefore(t->builder, LLVMGetBasicBlockTerminator(source->definition_block));
        source->cross_block_value = widen_mask(t, type, source->value);
        LLVMPositionBuilderAtEnd(t->builder, current_block);
    }
    return narrow_mask(t, type, source->cross_block_value);
}

// ---- Pure instructions

static LlvmValue translate_constant(Translator *t, Type type, Scalar value) {
    LLVMTypeRef element = get_llvm_type(t, (Type){type.dtype, 1});
    if (type.dtype == DTYPE_POINTER)
        return LLVMConstIntToPtr(translate_constant(t, TYPE_I64, value), element);
    if (type.dtype == DTYPE_F32 || type.dtype == DTYPE_F64)
        return const_splat(LLVMConstReal(element, value.f), type.lanes);
    if (dtype_is_float(type.dtype))
        value = scalar_apply(OP_BITCAST, DTYPE_I16, type.dtype, &value);
    return const_int_like(LLVMGetPoison(get_llvm_type(t, type)), value.i);
}

static LlvmValue translate_iota(Translator *t, Type type) {
    LlvmValue elements[MAX_LANES];
    for (int lane = 0; lane < type.lanes; lane++)
        elements[lane] = translate_constant(t, (Type){type.dtype, 1}, scalar_from_int(type.dtype, lane));
    return LLVMConstVector(elements, type.lanes);
}

static LlvmValue const_lane_index(Translator *t, int lane) {
    return translate_constant(t, (Type){DTYPE_I32, 1}, (Scalar){.i = lane});
}

// Widens `x` to `lanes` lanes. The added lanes are poison.
static LlvmValue pad_lanes(Translator *t, LlvmValue x, int lanes) {
    int source_lanes = get_llvm_lanes(x);
    if (source_lanes == 1)
        return LLVMBuildInsertElement(t->builder, LLVMGetPoison(LLVMVectorType(LLVMTypeOf(x), lanes)), x,
                                      const_lane_index(t, 0), "");
    if (source_lanes == lanes)
        return x;
    LlvmValue mask[MAX_LANES];
    for (int lane = 0; lane < lanes; lane++)
        mask[lane] = lane < source_lanes ? const_lane_index(t, lane) : LLVMGetPoison(LLVMTypeOf(mask[0]));
    return LLVMBuildShuffleVector(t->builder, x, LLVMGetPoison(LLVMTypeOf(x)), LLVMConstVector(mask, lanes), "");
}

static LlvmValue translate_shuffle(Translator *t, const Inst *inst) {
    LlvmValue x = get_llvm_operand(t, inst, 0);
    if (inst->type.lanes == 1)
        return LLVMBuildExtractElement(t->builder, x, const_lane_index(t, inst->shuffle_mask[0]), "");
    int x_lanes = get_llvm_lanes(x), lanes = MAX(x_lanes, inst->operands[1]->type.lanes);
    lanes = lanes == 1 ? inst->type.lanes : lanes;
    LlvmValue mask[MAX_LANES];
    for (int lane = 0; lane < inst->type.lanes; lane++)
        mask[lane] =
            const_lane_index(t, inst->shuffle_mask[lane] + (inst->shuffle_mask[lane] < x_lanes ? 0 : lanes - x_lanes));
    x = pad_lanes(t, x, lanes);
    bool has_one_source = inst->operands[0] == inst->operands[1];
    LlvmValue y = has_one_source ? LLVMGetPoison(LLVMTypeOf(x)) : pad_lanes(t, get_llvm_operand(t, inst, 1), lanes);
    return LLVMBuildShuffleVector(t->builder, x, y, LLVMConstVector(mask, inst->type.lanes), "");
}

static LlvmValue translate_address(Translator *t, const Inst *inst) {
    LlvmValue offset = get_llvm_operand(t, inst, 1);
    LLVMTypeRef element = LLVMArrayType2(LLVMInt8TypeInContext(t->context), inst->element_bytes);
    return LLVMBuildGEP2(t->builder, element, get_llvm_operand(t, inst, 0), &offset, 1, "");
}

// ---- Calls

static LlvmValue declare_symbol(Translator *t, const char *name, Type result, Inst *const *values, int count) {
    LlvmValue llvm_function = LLVMGetNamedFunction(t->module, name);
    if (llvm_function)
        return llvm_function;
    LLVMTypeRef *types = NEW_ARRAY(t->compiler, LLVMTypeRef, count);
    for (int i = 0; i < count; i++)
        types[i] = get_llvm_type(t, values[i]->type);
    return LLVMAddFunction(t->module, name, LLVMFunctionType(get_llvm_type(t, result), types, count, false));
}

static LlvmValue declare_function(Translator *t, const Function *function) {
    LlvmValue llvm_function =
        declare_symbol(t, function->name, function->result, function->parameters.items, function->parameters.count);
    if (!function->is_exported && LLVMGetLinkage(llvm_function) == LLVMExternalLinkage)
        LLVMSetVisibility(llvm_function, LLVMHiddenVisibility);
    return llvm_function;
}

// On Windows the runtime replaces these functions of the C library, which are inaccurate for large arguments.
static const char *get_c_symbol(const Translator *t, const char *name) {
    static const char *const REPLACED[] = {"sin", "cos", "sinf", "cosf"};
    for (int i = 0; t->machine->is_windows && i < COUNT_OF(REPLACED); i++)
        if (strcmp(name, REPLACED[i]) == 0)
            return format(t->compiler, "tdsl_%s", name);
    return name;
}

static LlvmValue translate_call(Translator *t, const Inst *inst) {
    LlvmValue *arguments = NEW_ARRAY(t->compiler, LlvmValue, inst->operand_count);
    for (int i = 0; i < inst->operand_count; i++)
        arguments[i] = get_llvm_operand(t, inst, i);
    LlvmValue llvm_function = inst->callee ? declare_function(t, inst->callee)
                                           : declare_symbol(t, get_c_symbol(t, inst->c_function), inst->type,
                                                            inst->operands, inst->operand_count);
    return build_call(t, llvm_function, inst->operand_count, arguments);
}

// ---- Control

static void translate_block(Translator *t, const Block *block);

// A variable that a loop or a branch assigns, and its value on the other incoming edge of the merge block.
typedef struct ModifiedVariable {
    TranslatedInst *variable;
    LlvmValue other_value;
} ModifiedVariable;

typedef struct ModifiedVariables {
    Translator *translator;
    LIST(ModifiedVariable) list;
    Map visited;
} ModifiedVariables;

static void record_assignment(const Inst *inst, void *context) {
    ModifiedVariables *modified = context;
    Compiler *c = modified->translator->compiler;
    TranslatedInst *variable = inst->kind == INST_SET ? &modified->translator->insts[inst->operands[0]->id] : NULL;
    bool is_defined_outside = variable && variable->value;
    if (is_defined_outside && !MAP_GET(&modified->visited, variable)) {
        MAP_PUT(c, &modified->visited, variable, variable);
        APPEND(c, modified->list, (ModifiedVariable){variable, variable->value});
    }
}

static ModifiedVariables find_modified_variables(Translator *t, const Inst *inst) {
    ModifiedVariables modified = {.translator = t};
    block_walk(inst->body, record_assignment, &modified);
    if (inst->else_body)
        block_walk(inst->else_body, record_assignment, &modified);
    return modified;
}

// Continues in `merge_block`, the successor of the current block and `other_block`, with a phi for each variable.
static void merge_variables(Translator *t, const ModifiedVariables *modified, LLVMBasicBlockRef other_block,
                            LLVMBasicBlockRef merge_block) {
    LLVMBasicBlockRef current = LLVMGetInsertBlock(t->builder);
    LLVMMoveBasicBlockAfter(merge_block, current);
    LLVMPositionBuilderAtEnd(t->builder, merge_block);
    FOR_EACH (entry, modified->list)
        entry.variable->value = build_phi(t, entry.variable->value, current, entry.other_value, other_block);
}

static bool has_one_iteration(const Inst *loop) {
    Inst *start = loop->operands[0], *end = loop->operands[1], *step = loop->operands[2];
    return loop->operand_count == 3 && start->kind == INST_CONSTANT && end->kind == INST_CONSTANT &&
           step->kind == INST_CONSTANT && start->constant.i < end->constant.i &&
           end->constant.i - start->constant.i <= step->constant.i;
}

static LlvmValue build_loop_condition(Translator *t, const Inst *loop, LlvmValue counter, LlvmValue end) {
    LlvmValue is_in_range = build_icmp(t, LLVMIntSLT, counter, end);
    return loop->operand_count == 3 ? is_in_range
                                    : LLVMBuildAnd(t->builder, is_in_range, t->insts[loop->operands[3]->id].value, "");
}

// An innermost loop's time varies by a tenth with its offset in a cache line, which would otherwise be the linker's
// choice.
static void align_loop(Translator *t, LlvmValue back_edge) {
    static const char kind[] = "llvm.loop", property[] = "llvm.loop.align";
    LLVMMetadataRef alignment[] = {
        LLVMMDStringInContext2(t->context, property, strlen(property)),
        LLVMValueAsMetadata(LLVMConstInt(LLVMInt32TypeInContext(t->context), CACHE_LINE, false))};
    LLVMMetadataRef self = LLVMTemporaryMDNode(t->context, NULL, 0);
    LLVMMetadataRef operands[] = {self, LLVMMDNodeInContext2(t->context, alignment, COUNT_OF(alignment))};
    LLVMMetadataRef loop_id = LLVMMDNodeInContext2(t->context, operands, COUNT_OF(operands));
    LLVMMetadataReplaceAllUsesWith(self, loop_id);
    LLVMSetMetadata(back_edge, LLVMGetMDKindIDInContext(t->context, kind, strlen(kind)),
                    LLVMMetadataAsValue(t->context, loop_id));
}

// Emits a rotated loop: the condition is tested in the preheader and again in the latch.
static void translate_loop(Translator *t, const Inst *loop) {
    LlvmValue start = get_llvm_operand(t, loop, 0), end = get_llvm_operand(t, loop, 1),
              step = get_llvm_operand(t, loop, 2);
    if (has_one_iteration(loop)) {
        t->insts[loop->id].value = start;
        translate_block(t, loop->body);
        return;
    }
    ModifiedVariables modified = find_modified_variables(t, loop);
    Inductions inductions = find_inductions(t, loop);
    LLVMBasicBlockRef preheader = LLVMGetInsertBlock(t->builder), header = append_llvm_block(t),
                      after = append_llvm_block(t);
    LLVMBuildCondBr(t->builder, build_loop_condition(t, loop, start, end), header, after);

    LLVMPositionBuilderAtEnd(t->builder, header);
    LlvmValue counter = t->insts[loop->id].value = build_phi(t, start, preheader, NULL, NULL);
    FOR_EACH (entry, modified.list)
        entry.variable->value = build_phi(t, entry.other_value, preheader, NULL, NULL);
    begin_inductions(t, &inductions, preheader);
    translate_block(t, loop->body);

    set_current_line(t, loop->span);
    LLVMBasicBlockRef latch = LLVMGetInsertBlock(t->builder);
    LlvmValue next = LLVMBuildNSWAdd(t->builder, counter, step, ""), phi = counter;
    LlvmValue condition = advance_inductions(t, &inductions);
    condition = condition ? condition : build_loop_condition(t, loop, next, end);
    LlvmValue back_edge = LLVMBuildCondBr(t->builder, condition, header, after);
    if (latch == header && !t->target->is_fallback && t->target->cpu && !machine_is_32_bit(t->machine) &&
        is_enabled(t->compiler, "align-loops"))
        align_loop(t, back_edge);
    LLVMAddIncoming(phi, &next, &latch, 1);
    FOR_EACH (entry, modified.list) {
        phi = LLVMGetNextInstruction(phi);
        LLVMAddIncoming(phi, &entry.variable->value, &latch, 1);
    }
    merge_variables(t, &modified, preheader, after);
}

static void translate_if(Translator *t, const Inst *branch) {
    ModifiedVariables modified = find_modified_variables(t, branch);
    LLVMBasicBlockRef then_block = append_llvm_block(t), else_block = append_llvm_block(t),
                      after = append_llvm_block(t);
    LLVMBuildCondBr(t->builder, get_llvm_operand(t, branch, 0), then_block, else_block);

    LLVMPositionBuilderAtEnd(t->builder, then_block);
    translate_block(t, branch->body);
    LLVMBasicBlockRef then_end = LLVMGetInsertBlock(t->builder);
    LLVMBuildBr(t->builder, after);
    for (ModifiedVariable *entry = modified.list.items; entry && entry <= &LAST(modified.list); entry++) {
        LlvmValue before = entry->other_value;
        entry->other_value = entry->variable->value;
        entry->variable->value = before;
    }

    LLVMMoveBasicBlockAfter(else_block, then_end);
    LLVMPositionBuilderAtEnd(t->builder, else_block);
    if (branch->else_body)
        translate_block(t, branch->else_body);
    LLVMBuildBr(t->builder, after);
    merge_variables(t, &modified, then_end, after);
}

static void translate_return(Translator *t, const Inst *inst) {
    if (inst->operand_count)
        LLVMBuildRet(t->builder, get_llvm_operand(t, inst, 0));
    else
        LLVMBuildRetVoid(t->builder);
    LLVMPositionBuilderAtEnd(t->builder, append_llvm_block(t));
}

static LlvmValue translate_inst(Translator *t, const Inst *inst) {
    switch (inst->kind) {
    case INST_CONSTANT: return translate_constant(t, inst->type, inst->constant);
    case INST_IOTA: return translate_iota(t, inst->type);
    case INST_PARAMETER: return LLVMGetParam(t->llvm_function, inst->parameter);
    case INST_DATA: return get_constant_global(t, inst->bytes, inst->byte_count);
    case INST_SCALAR_OP: return translate_op(t, inst);
    case INST_QUOTIENT: return translate_quotient(t, inst);
    case INST_SHUFFLE: return translate_shuffle(t, inst);
    case INST_ANY: return LLVMBuildIsNotNull(t->builder, build_bitmask(t, get_llvm_operand(t, inst, 0)), "");
    case INST_ADDRESS: return translate_address(t, inst);
    case INST_STACK: return build_alloca(t, inst->byte_count, get_data_alignment(t));
    case INST_VARIABLE: return widen_mask(t, inst->type, get_llvm_operand(t, inst, 0));
    case INST_GET: return narrow_mask(t, inst->type, t->insts[inst->operands[0]->id].value);
    case INST_SET:
        t->insts[inst->operands[0]->id].value = widen_mask(t, inst->operands[0]->type, get_llvm_operand(t, inst, 1));
        return NULL;
    case INST_LOOP: translate_loop(t, inst); return NULL;
    case INST_IF: translate_if(t, inst); return NULL;
    case INST_CALL: return translate_call(t, inst);
    case INST_FUNCTION_ADDRESS: return declare_function(t, inst->callee);
    case INST_RETURN: translate_return(t, inst); return NULL;
    default: return translate_access(t, inst);
    }
}

static void translate_block(Translator *t, const Block *block) {
    FOR_EACH (inst, block->insts) {
        TranslatedInst *translated = &t->insts[inst->id];
        if (!translated->is_used)
            continue;
        set_current_line(t, inst->span);
        translated->value = translate_inst(t, inst);
        translated->definition_block = LLVMGetInsertBlock(t->builder);
    }
}

// ---- Functions

static bool has_side_effects(InstKind kind) {
    return !kind_is_pure(kind) && kind != INST_LOAD && kind != INST_GATHER && kind != INST_GET && kind != INST_STACK;
}

// Users come after their operands, so one backward pass finds all live instructions.
static void mark_used(TranslatedInst *insts, const Block *block) {
    for (int i = block->insts.count - 1; i >= 0; i--) {
        const Inst *inst = block->insts.items[i];
        if (inst->kind == INST_IF && inst->else_body)
            mark_used(insts, inst->else_body);
        if (inst->kind == INST_IF || inst->kind == INST_LOOP)
            mark_used(insts, inst->body);
        insts[inst->id].is_used |= has_side_effects(inst->kind);
        for (int k = 0; insts[inst->id].is_used && k < inst->operand_count; k++)
            insts[inst->operands[k]->id].is_used = true;
    }
}

static void add_enum_attribute(Translator *t, const char *name, int value) {
    unsigned kind = LLVMGetEnumAttributeKindForName(name, strlen(name));
    LLVMAddAttributeAtIndex(t->llvm_function, LLVMAttributeFunctionIndex,
                            LLVMCreateEnumAttribute(t->context, kind, value));
}

// The target machine has the processor and its features. A section for each function lets the linker discard it.
static void set_32_bit_attributes(Translator *t, const Function *function) {
    LLVMSetSection(t->llvm_function, format(t->compiler, ".text.%s", function->name));
    if (!function->target)
        add_enum_attribute(t, "minsize", 0);
}

static void set_attributes(Translator *t, const Function *function) {
    enum { ASYNCHRONOUS_UNWIND_TABLES = 2 }; // which let a profiler or a debugger walk the stack
    add_enum_attribute(t, "nounwind", 0);
    if (machine_is_32_bit(t->machine)) {
        set_32_bit_attributes(t, function);
        return;
    }
    add_enum_attribute(t, "uwtable", ASYNCHRONOUS_UNWIND_TABLES);
    // `optnone` uses fast instruction selection and skips machine optimizations, but keeps good register allocation.
    if (function->is_cold || t->target->is_fallback) {
        add_enum_attribute(t, "noinline", 0);
        add_enum_attribute(t, "optnone", 0);
    }
    if (!t->machine->is_windows) // where LLVM calls ___chkstk_ms, and would take this value for a function's name
        LLVMAddTargetDependentFunctionAttr(t->llvm_function, "probe-stack", "inline-asm");
    if (!function->target)
        return;
    // Without these two, LLVM splits each 512-bit vector in half for Intel's processors.
    const char *bits = format(t->compiler, "%d", 8 * t->target->vector_bytes);
    LLVMAddTargetDependentFunctionAttr(t->llvm_function, "min-legal-vector-width", bits);
    LLVMAddTargetDependentFunctionAttr(t->llvm_function, "prefer-vector-width", bits);
    LLVMAddTargetDependentFunctionAttr(t->llvm_function, "target-cpu", t->target->cpu);
    LLVMAddTargetDependentFunctionAttr(t->llvm_function, "target-features", t->target->features);
    // As a tuning, "x86-64" means processors older than the "generic" ones that LLVM uses for that instruction set.
    if (t->target->tune_cpu && strcmp(t->target->tune_cpu, t->target->cpu) != 0)
        LLVMAddTargetDependentFunctionAttr(t->llvm_function, "tune-cpu", t->target->tune_cpu);
}

void translate_functions(Translator *t, FunctionList functions, bool is_only_module) {
    static const Target ANY_PROCESSOR = {.vector_bytes = 16};
    FOR_EACH (function, functions) {
        t->target = function->target ? function->target : &ANY_PROCESSOR;
        t->llvm_function = declare_function(t, function);
        if (LLVMCountBasicBlocks(t->llvm_function))
            fail_bug(t->compiler, "duplicate definition of function %s", function->name);
        if (is_only_module && !function->is_exported)
            LLVMSetLinkage(t->llvm_function, LLVMInternalLinkage);
        set_attributes(t, function);
        t->insts = NEW_ARRAY(t->compiler, TranslatedInst, function->inst_count);
        mark_used(t->insts, &function->body);
        LLVMPositionBuilderAtEnd(t->builder, append_llvm_block(t));
        begin_function_lines(t, function);
        translate_block(t, &function->body);
        if (function->result.lanes)
            LLVMBuildUnreachable(t->builder);
        else
            LLVMBuildRetVoid(t->builder);
    }
    finish_line_tables(t);
}
