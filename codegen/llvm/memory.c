// Loads, stores and gathers, with and without masks.
#include "codegen/llvm/translator.h"

#include <string.h>

// The type in memory, where a bool is a byte.
static Type get_stored_type(Type type) {
    return (Type){type.dtype == DTYPE_BOOL ? DTYPE_U8 : type.dtype, type.lanes};
}

static LlvmValue build_load(Translator *t, Type type, LlvmValue pointer) {
    LlvmValue value = LLVMBuildLoad2(t->builder, get_llvm_type(t, type), pointer, "");
    LLVMSetAlignment(value, dtype_bytes(type.dtype));
    return value;
}

static LlvmValue build_store(Translator *t, Type type, LlvmValue pointer, LlvmValue value) {
    LlvmValue inst = LLVMBuildStore(t->builder, value, pointer);
    LLVMSetAlignment(inst, dtype_bytes(type.dtype));
    return inst;
}

static LlvmValue build_gep(Translator *t, Type type, LlvmValue pointer, LlvmValue index) {
    return LLVMBuildGEP2(t->builder, get_llvm_type(t, (Type){type.dtype, 1}), pointer, &index, 1, "");
}

static LlvmValue const_i32(const Translator *t, int value) {
    return LLVMConstInt(LLVMInt32TypeInContext(t->context), value, false);
}

// ---- Native masked accesses

static bool has_masked_access(const Translator *t, Type type) {
    bool has_avx2_maskmov = !is_below_level(t, TDSL_LEVEL_AVX2) && dtype_bytes(type.dtype) >= 4;
    return is_x86(t) && type.lanes > 1 && (t->target->has_masks || has_avx2_maskmov);
}

// `arguments` are as for LLVM 22, where the alignment is an attribute of the pointer. In earlier versions it is an
// argument after the pointer.
static LlvmValue call_masked(Translator *t, const char *name, Type type, int pointer_position, LlvmValue *arguments) {
    LlvmValue llvm_function =
        get_intrinsic(t, name, 2, (LLVMTypeRef[]){get_llvm_type(t, type), LLVMTypeOf(arguments[pointer_position])});
    if (LLVMCountParams(llvm_function) == 3)
        return build_call(t, llvm_function, 3, arguments);
    LlvmValue legacy_arguments[4];
    for (int i = 0; i < 3; i++)
        legacy_arguments[i + (i > pointer_position)] = arguments[i];
    legacy_arguments[pointer_position + 1] = const_i32(t, dtype_bytes(type.dtype));
    return build_call(t, llvm_function, 4, legacy_arguments);
}

// ---- Masked accesses emulated with a loop. LLVM would scalarize them into a branch for each lane.

// Copies each element whose bit is set in `bits`, and then branches to `done`. Returns the predecessor of `done`.
static LLVMBasicBlockRef copy_lanes(Translator *t, Type type, LlvmValue to, LlvmValue from, LlvmValue bits,
                                    LLVMBasicBlockRef done) {
    LLVMBasicBlockRef before = LLVMGetInsertBlock(t->builder), test = append_llvm_block(t), body = append_llvm_block(t);
    bits = LLVMBuildZExt(t->builder, bits, LLVMIntTypeInContext(t->context, type.lanes > 64 ? MAX_LANES : 64), "");
    LLVMBuildBr(t->builder, test);
    LLVMPositionBuilderAtEnd(t->builder, test);
    LlvmValue remaining = build_phi(t, bits, before, NULL, NULL);
    LLVMBuildCondBr(t->builder, LLVMBuildIsNull(t->builder, remaining, ""), done, body);

    LLVMPositionBuilderAtEnd(t->builder, body);
    LlvmValue zero_is_poison = LLVMConstAllOnes(LLVMInt1TypeInContext(t->context));
    LlvmValue lane = call_intrinsic(t, "llvm.cttz", 2, (LlvmValue[]){remaining, zero_is_poison});
    Type element = {type.dtype, 1};
    LlvmValue value = build_load(t, element, build_gep(t, type, from, lane));
    build_store(t, element, build_gep(t, type, to, lane), value);
    LlvmValue next_remaining = build_binary(t, LLVMAnd, remaining, build_int_imm(t, LLVMSub, remaining, 1));
    LLVMAddIncoming(remaining, &next_remaining, &body, 1);
    LLVMBuildBr(t->builder, test);
    return test;
}

static LlvmValue allocate_vector(Translator *t, Type type) {
    return build_alloca(t, (int64_t)dtype_bytes(type.dtype) * type.lanes, 16);
}

static LlvmValue is_all_ones(Translator *t, LlvmValue bits) {
    return build_icmp(t, LLVMIntEQ, bits, LLVMConstAllOnes(LLVMTypeOf(bits)));
}

static LlvmValue load_by_lanes(Translator *t, Type type, LlvmValue pointer, LlvmValue mask) {
    LlvmValue bits = build_bitmask(t, mask), buffer = allocate_vector(t, type);
    LLVMBasicBlockRef before = LLVMGetInsertBlock(t->builder), partial = append_llvm_block(t),
                      done = append_llvm_block(t);
    LLVMBuildCondBr(t->builder, is_all_ones(t, bits), done, partial);
    LLVMPositionBuilderAtEnd(t->builder, partial);
    build_store(t, type, buffer, LLVMConstNull(get_llvm_type(t, type)));
    LLVMBasicBlockRef copied = copy_lanes(t, type, buffer, pointer, bits, done);
    LLVMPositionBuilderAtEnd(t->builder, done);
    return build_load(t, type, build_phi(t, pointer, before, buffer, copied));
}

static void store_by_lanes(Translator *t, Type type, LlvmValue pointer, LlvmValue value, LlvmValue mask) {
    LlvmValue bits = build_bitmask(t, mask), buffer = allocate_vector(t, type), is_full_mask = is_all_ones(t, bits);
    build_store(t, type, build_select(t, is_full_mask, pointer, buffer), value);
    if (type.lanes == 1)
        return;
    LLVMBasicBlockRef done = append_llvm_block(t);
    copy_lanes(t, type, pointer, buffer, build_select(t, is_full_mask, LLVMConstNull(LLVMTypeOf(bits)), bits), done);
    LLVMPositionBuilderAtEnd(t->builder, done);
}

// The address that a masked-off lane loads from.
static LlvmValue get_zero_address(Translator *t) {
    static const int64_t ZERO = 0;
    return get_constant_global(t, &ZERO, sizeof ZERO);
}

static LlvmValue gather_by_lanes(Translator *t, Type type, LlvmValue pointer, LlvmValue offsets, LlvmValue mask) {
    LlvmValue result = LLVMGetPoison(get_llvm_type(t, type));
    for (int lane = 0; lane < type.lanes; lane++) {
        LlvmValue address =
            build_gep(t, type, pointer, LLVMBuildExtractElement(t->builder, offsets, const_i32(t, lane), ""));
        if (mask)
            address = build_select(t, LLVMBuildExtractElement(t->builder, mask, const_i32(t, lane), ""), address,
                                   get_zero_address(t));
        result = LLVMBuildInsertElement(t->builder, result, build_load(t, (Type){type.dtype, 1}, address),
                                        const_i32(t, lane), "");
    }
    return result;
}

// ---- The instructions

static LlvmValue build_masked_load(Translator *t, Type type, LlvmValue pointer, LlvmValue mask) {
    if (!mask)
        return build_load(t, type, pointer);
    if (type.lanes == 1)
        return build_load(t, type, build_select(t, mask, pointer, get_zero_address(t)));
    if (!has_masked_access(t, type))
        return load_by_lanes(t, type, pointer, mask);
    return call_masked(t, "llvm.masked.load", type, 0,
                       (LlvmValue[]){pointer, mask, LLVMConstNull(get_llvm_type(t, type))});
}

static void build_masked_store(Translator *t, Type type, LlvmValue pointer, LlvmValue value, LlvmValue mask) {
    if (!mask)
        build_store(t, type, pointer, value);
    else if (has_masked_access(t, type))
        call_masked(t, "llvm.masked.store", type, 1, (LlvmValue[]){value, pointer, mask});
    else
        store_by_lanes(t, type, pointer, value, mask);
}

static LlvmValue build_gather(Translator *t, Type type, LlvmValue pointer, LlvmValue offsets, LlvmValue mask) {
    bool is_slower = !t->target->has_masks && !mask; // AVX2's gather is microcoded on most processors
    if (is_slower || !has_masked_access(t, type) || dtype_bytes(type.dtype) < 4 || type.lanes < 4)
        return gather_by_lanes(t, type, pointer, offsets, mask);
    LlvmValue arguments[] = {build_gep(t, type, pointer, offsets),
                             mask ? mask : LLVMConstAllOnes(get_type_like(t, offsets, DTYPE_BOOL)),
                             LLVMConstNull(get_llvm_type(t, type))};
    return call_masked(t, "llvm.masked.gather", type, 0, arguments);
}

static void build_nontemporal_store(Translator *t, Type type, LlvmValue pointer, LlvmValue value) {
    LlvmValue inst = build_store(t, type, pointer, value);
    int bytes = dtype_bytes(type.dtype) * type.lanes;
    LLVMSetAlignment(inst, bytes & -bytes);
    LLVMMetadataRef one = LLVMValueAsMetadata(const_i32(t, 1));
    LlvmValue node = LLVMMetadataAsValue(t->context, LLVMMDNodeInContext2(t->context, &one, 1));
    LLVMSetMetadata(inst, LLVMGetMDKindIDInContext(t->context, "nontemporal", strlen("nontemporal")), node);
}

static void build_fence(Translator *t) {
    if (is_x86(t))
        build_call(t, get_intrinsic(t, "llvm.x86.sse.sfence", 0, NULL), 0, NULL);
    else
        LLVMBuildFence(t->builder, LLVMAtomicOrderingRelease, false, "");
}

static void build_prefetch(Translator *t, LlvmValue pointer, int cache_level) {
    enum { PREFETCH_READ = 0, MAX_LOCALITY = 3, DATA_CACHE = 1 };
    call_intrinsic(t, "llvm.prefetch", 4,
                   (LlvmValue[]){pointer, const_i32(t, PREFETCH_READ), const_i32(t, MAX_LOCALITY + 1 - cache_level),
                                 const_i32(t, DATA_CACHE)});
}

LlvmValue translate_access(Translator *t, const Inst *inst) {
    LlvmValue pointer = get_llvm_operand(t, inst, 0), second = get_llvm_operand(t, inst, 1),
              third = get_llvm_operand(t, inst, 2);
    if (inst->kind == INST_LOAD || inst->kind == INST_GATHER) {
        Type type = get_stored_type(inst->type);
        LlvmValue value = inst->kind == INST_LOAD ? build_masked_load(t, type, pointer, second)
                                                  : build_gather(t, type, pointer, second, third);
        return translate_cast(t, value, type, inst->type.dtype);
    }
    if (inst->kind == INST_STORE || inst->kind == INST_NONTEMPORAL_STORE) {
        Type type = get_stored_type(inst->operands[1]->type);
        LlvmValue value = translate_cast(t, second, inst->operands[1]->type, type.dtype);
        if (inst->kind == INST_STORE)
            build_masked_store(t, type, pointer, value, third);
        else
            build_nontemporal_store(t, type, pointer, value);
    }
    if (inst->kind == INST_FENCE)
        build_fence(t);
    if (inst->kind == INST_SCHEDULING_BARRIER && !is_wasm(t)) // a single-thread fence emits no instruction
        LLVMBuildFence(t->builder, LLVMAtomicOrderingAcquire, true, "");
    if (inst->kind == INST_PREFETCH)
        build_prefetch(t, pointer, second ? (int)inst->operands[1]->constant.i : 1);
    return NULL;
}
