// Internal declarations of the translation from the loop IR to LLVM IR.
#pragma once

#include "codegen/llvm/machine.h"
#include "ir/loops.h"
#include "runtime/abi.h"

#include <llvm-c/Core.h>

typedef LLVMValueRef LlvmValue;

// A chain of OP_DOT instructions, whose value so far is `base` combined with `pending`. See dot.c.
typedef struct DotChain {
    LlvmValue base, pending;
    int length;
} DotChain;

// The translation state of one instruction.
typedef struct TranslatedInst {
    bool is_used;
    LlvmValue value; // for a variable: its current value
    LLVMBasicBlockRef definition_block;
    LlvmValue cross_block_value; // `value` as it is passed between basic blocks; built on first use
    DotChain dot_chain;
} TranslatedInst;

typedef struct Translator {
    Compiler *compiler;
    const Machine *machine;
    LLVMContextRef context;
    LLVMModuleRef module;
    LLVMBuilderRef builder;
    Map globals;      // by their bytes' address and length
    Map data_symbols; // see DataObject
    int64_t global_byte_count, small_data_byte_count;
    struct LineTables *line_tables; // NULL until a function has them

    const Target *target;
    LlvmValue llvm_function;
    TranslatedInst *insts; // by id
} Translator;

// Adds `functions` to the module. Unless `is_only_module`, other modules may call them.
void translate_functions(Translator *t, FunctionList functions, bool is_only_module);
void protect_control_flow(Translator *t); // of the finished module
LlvmValue translate_op(Translator *t, const Inst *inst);
LlvmValue translate_dot(Translator *t, const Inst *dot);
LlvmValue translate_quotient(Translator *t, const Inst *inst);
LlvmValue translate_cast(Translator *t, LlvmValue x, Type type, DType to);
LlvmValue translate_access(Translator *t, const Inst *inst);
LlvmValue get_constant_global(Translator *t, const void *bytes, int64_t byte_count); // the address of constant data

// ---- induction.c

enum { MAX_INDUCTIONS = 4 }; // each takes a register, and one more if its factor is not constant

// A variable that replaces `multiple`, which is a loop's counter times `factor`.
typedef struct Induction {
    const Inst *multiple, *factor;
    LlvmValue start, end; // `end` is NULL if the variable can't be used for the exit test
} Induction;

typedef struct Inductions {
    Induction items[MAX_INDUCTIONS];
    int count;
} Inductions;

// These are called in the loop's preheader, among the phis of its header, and in its latch.
Inductions find_inductions(Translator *t, const Inst *loop);
void begin_inductions(Translator *t, const Inductions *inductions, LLVMBasicBlockRef preheader);
LlvmValue advance_inductions(Translator *t, const Inductions *inductions); // the condition of the back edge, or NULL

// ---- line_tables.c. These do nothing unless the machine `emits_line_tables`.

void begin_function_lines(Translator *t, const Function *function);
void set_current_line(Translator *t, Span span); // of the instructions that are built next
void finish_line_tables(Translator *t);

// ---- Values. f16 and bf16 are held as their bits.

LlvmValue get_llvm_operand(Translator *t, const Inst *inst, int position); // NULL if there is no such operand
LLVMTypeRef get_llvm_type(const Translator *t, Type type);
int get_llvm_lanes(LlvmValue x);
LLVMTypeRef get_type_like(const Translator *t, LlvmValue x, DType dtype); // with the same lanes
LlvmValue const_splat(LlvmValue constant, int lanes);
LlvmValue const_int_like(LlvmValue x, int64_t value);
LlvmValue const_float_like(LlvmValue x, double value);
LlvmValue bitcast_to_int(Translator *t, LlvmValue x); // of floats, as integers of the same width
LlvmValue build_bitcast(Translator *t, LlvmValue x, DType dtype);
LlvmValue build_bitmask(Translator *t, LlvmValue mask); // an integer with a bit for each lane
LlvmValue build_alloca(Translator *t, int64_t byte_count, int alignment);
LLVMBasicBlockRef append_llvm_block(Translator *t);
LlvmValue build_phi(Translator *t, LlvmValue x, LLVMBasicBlockRef from_x, LlvmValue y, LLVMBasicBlockRef from_y);

LlvmValue build_binary(Translator *t, LLVMOpcode opcode, LlvmValue x, LlvmValue y);
// Binary operations whose second operand is the immediate `y`.
LlvmValue build_int_imm(Translator *t, LLVMOpcode opcode, LlvmValue x, int64_t y);
LlvmValue build_float_imm(Translator *t, LLVMOpcode opcode, LlvmValue x, double y);
LlvmValue build_icmp(Translator *t, LLVMIntPredicate predicate, LlvmValue x, LlvmValue y);
LlvmValue build_fcmp(Translator *t, LLVMRealPredicate predicate, LlvmValue x, LlvmValue y);
LlvmValue build_select(Translator *t, LlvmValue condition, LlvmValue x, LlvmValue y);
LlvmValue build_cast(Translator *t, LLVMOpcode opcode, LlvmValue x, DType dtype);
LlvmValue get_intrinsic(Translator *t, const char *name, int type_count, LLVMTypeRef *types);
LlvmValue build_call(Translator *t, LlvmValue llvm_function, int count, LlvmValue *arguments);
// Calls the overload for the type of arguments[0].
LlvmValue call_intrinsic(Translator *t, const char *name, int count, LlvmValue *arguments);
LlvmValue round_float(Translator *t, Op op, LlvmValue x);

static inline bool is_x86(const Translator *t) {
    return t->machine->architecture == ARCHITECTURE_X86_64;
}
static inline bool is_aarch64(const Translator *t) {
    return t->machine->architecture == ARCHITECTURE_AARCH64;
}
static inline bool is_wasm(const Translator *t) {
    return t->machine->architecture == ARCHITECTURE_WASM32;
}
// Of constant data and of arrays on the stack. Only speed depends on it, and on a 32-bit target size matters more.
static inline int get_data_alignment(const Translator *t) {
    return !machine_is_32_bit(t->machine) ? CACHE_LINE : is_wasm(t) ? 16 : 8;
}
// Whether the target is x86-64 with a feature level below `level`.
static inline bool is_below_level(const Translator *t, int level) {
    return is_x86(t) && t->target->level < level;
}
