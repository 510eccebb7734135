// A PTX module, decoded for the simulator to run. It covers what NVRTC makes of tdslc's kernels, and refuses the rest.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// clang-format off
#define OPCODES(X) \
    X(mov) X(cvt) X(cvta) X(selp) X(setp) X(testp) X(add) X(addc) X(sub) X(subc) X(mul) X(mad) X(madc) X(fma) X(div) \
    X(rem) X(abs) X(neg) X(min) X(max) X(rcp) X(sqrt) X(rsqrt) X(ex2) X(lg2) X(sin) X(cos) X(copysign) X(and) X(or) \
    X(xor) X(not) X(shl) X(shr) X(shf) X(bfe) X(bfi) X(prmt) X(clz) X(popc) X(vote) X(dp4a) X(dp2a) X(ld) X(st) \
    X(atom) X(bra) X(call) X(ret) X(bar) X(shfl) X(ldmatrix) X(mma) X(async) X(red) \
    X(griddepcontrol)

#define MODIFIERS(X) \
    X(rn) X(rz) X(rm) X(rp) X(rni) X(rzi) X(rmi) X(rpi) X(ftz) X(sat) X(NaN) X(lo) X(hi) X(wide) X(cc) X(eq) X(ne) \
    X(lt) X(le) X(gt) X(ge) X(equ) X(neu) X(ltu) X(leu) X(gtu) X(geu) X(num) X(nan) X(finite) X(l) X(r) X(wrap) \
    X(clamp) X(to) X(shared) X(global) X(local) X(param) X(const) X(nc) X(v2) X(v4) X(add) X(max) X(trans) X(x2) \
    X(x4) X(approx) X(full) X(uni) X(sync) X(aligned) X(idx) X(m8n8) X(m16n8k16) X(row) X(col) X(volatile) \
    X(ballot) X(warp)
// clang-format on

typedef enum {
#define X(name) OP_##name,
    OPCODES(X)
#undef X
} Opcode;

enum {
#define X(name) BIT_##name,
    MODIFIERS(X)
#undef X
};
#define WITH(name) (UINT64_C(1) << BIT_##name)
#define HAS(inst, name) (((inst)->modifiers & WITH(name)) != 0)

typedef struct Type {
    enum { UNSIGNED, SIGNED, FLOAT, BRAIN_FLOAT } kind;
    int bits;
} Type;

// Those of the machine come first in every function's registers.
enum {
    REGISTER_THREAD,
    REGISTER_THREADS,
    REGISTER_BLOCK,
    REGISTER_BLOCKS,
    REGISTER_FRAME,
    REGISTER_ZERO,
    REGISTER_TRUE,
    FIRST_REGISTER
};

// Its value is a register plus a number: so it can be either, or an address, or a place in the function's frame.
typedef struct Operand {
    int index;
    uint64_t number;
} Operand;

enum { MOST_OPERANDS = 144 }; // a wgmma has up to 128 accumulators
enum { MAX_FAST_SOURCES = 3 };

typedef struct Instruction {
    struct {
        int opcode, destination; // `opcode` is 0 if the instruction has no fast path
        Operand sources[MAX_FAST_SOURCES];
    } fast;
    Opcode opcode;
    uint64_t modifiers;
    Type type, source_type; // the first and the second that it names
    int predicate;
    bool is_negated;
    int line;
    int operand_count, first_count; // with braces flattened; the first operand may be several
    Operand *operands;
    const char *target_name; // of a branch or a call
    int target;
    int async_kind;       // of OP_async: an AsyncKind
    const char *mnemonic; // likewise; of OP_griddepcontrol, what follows the dot
} Instruction;

typedef struct Function {
    char *name;
    bool is_kernel;
    int most_threads;
    int parameter_count; // with the result, which is first
    struct {
        int offset, bytes;
    } *parameters;
    int register_count, frame_bytes;
    int instruction_count;
    Instruction *instructions;
    int most_shared_bytes; // as the driver was told
    struct Module *module;
} Function;

typedef struct Variable {
    char *name;
    unsigned char *bytes;
    size_t count;
} Variable;

typedef struct Module {
    int function_count, variable_count;
    Function *functions;
    Variable *variables;
    struct Allocation *allocations;
    struct CUctx_st *context;
    bool is_sm_90a;
} Module;

// NULL, after saying why on standard error, if there is something that the simulator can't run.
Module *ptx_parse(const char *text);
void ptx_free(Module *module);
// In fast_path.c. Sets `inst->fast` from the whole `mnemonic` and the decoded operands.
void specialize_instruction(Instruction *inst, const char *mnemonic);
// In async.c. Returns false if it is not an asynchronous instruction. `inst` keeps `mnemonic`.
bool decode_async_mnemonic(const char *mnemonic, Instruction *inst);
