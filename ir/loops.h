// Loops: structured code with explicit vectors, masks and addresses. The back ends only translate it.
//
// Instructions are in SSA form. Loop-carried values are in mutable variables, not phis.
#pragma once

#include "ir/scalar.h"
#include "ir/size.h"
#include "ir/target.h"
#include "support/text.h"

// `lanes` is 1 for a scalar and 0 for void. A bool is a mask in registers, and a byte, true if not 0, in memory.
typedef struct Type {
    DType dtype;
    int lanes;
} Type;

enum { MAX_LANES = 128 };

#define DTYPE_POINTER DTYPE_COUNT
#define TYPE_VOID ((Type){DTYPE_BOOL, 0})
#define TYPE_I64 ((Type){DTYPE_I64, 1})
#define TYPE_POINTER ((Type){DTYPE_POINTER, 1})

static inline bool type_equals(Type a, Type b) {
    return a.dtype == b.dtype && a.lanes == b.lanes;
}

typedef enum {
    // Pure
    INST_CONSTANT,  // the same in every lane
    INST_IOTA,      // 0, 1, 2, ...
    INST_PARAMETER, //
    INST_DATA,      // the address of constant bytes, aligned to 64
    INST_SCALAR_OP, // lane by lane
    INST_QUOTIENT,  // (a, b): integer division, for a b that is always positive; any value where a is negative
    INST_SHUFFLE,   // (a, b): selects lanes from a concatenated with b; a, b and the result may be scalars
    INST_ANY,       // (mask)
    INST_ADDRESS,   // (pointer, i64 offset in elements)
    // Not pure: these stay in program order
    INST_LOAD,               // (pointer, mask?): lanes that are masked off read as 0 and touch no memory
    INST_GATHER,             // (pointer, i32 or i64 offsets in elements, mask?)
    INST_STORE,              // (pointer, value, mask?)
    INST_NONTEMPORAL_STORE,  // (pointer aligned to the vector, value): a store that bypasses the caches
    INST_ASYNC_COPY,         // (shared pointer, global pointer, mask of 8 lanes): 16 bytes, zero where masked off
    INST_FENCE,              // orders nontemporal stores before later instructions
    INST_SCHEDULING_BARRIER, // no load moves across it
    INST_PREFETCH,           // (pointer, cache level if not 1): the pointer may be any address
    INST_STACK,              // the address of bytes on the stack, aligned to 64
    INST_VARIABLE,           // (initial value)
    INST_GET,                // (variable)
    INST_SET,                // (variable, value)
    INST_LOOP,               // (start, end, positive step, condition variable?): its own value is the counter
    INST_IF,                 // (condition)
    INST_CALL,               // (arguments): a function of the module, or a C function
    INST_FUNCTION_ADDRESS,   // the address of a function of the module
    INST_RETURN,             // (value?)
} InstKind;

static inline bool kind_is_pure(InstKind kind) {
    return kind < INST_LOAD;
}

typedef struct Inst Inst;
typedef struct Function Function;
typedef LIST(Inst *) InstList;

typedef struct Block {
    struct Block *parent;
    int depth;
    InstList insts;
} Block;

struct Inst {
    InstKind kind;
    int id; // unique within the function
    Type type;
    bool cannot_overflow; // proved of an integer addition, subtraction or multiplication
    Block *block;
    Span span; // for line tables, and ignored in comparisons
    int operand_count;
    Inst **operands;
    union {
        Scalar constant;
        int parameter;
        Op op;
        const int *shuffle_mask;
        int element_bytes;
        struct {
            const void *bytes;
            int64_t byte_count;
        }; // DATA, STACK
        struct {
            Block *body, *else_body;
            int unroll_count; // of a loop on a GPU: if not 0, how many times the CUDA compiler should unroll it
        };
        struct {
            Function *callee;
            const char *c_function;
        };
    };
};

static inline bool inst_is_op(const Inst *inst, Op op) {
    return inst->kind == INST_SCALAR_OP && inst->op == op;
}
Inst *get_uniform_scalar(Inst *x); // a scalar itself, the scalar that a broadcast repeats, or NULL

#define SM_90A_CONDITION "is_sm_90a" // a function of the CUDA prelude

struct Function {
    const char *name;
    Span span;            // for line tables: that of the instructions that have none
    const Target *target; // NULL for code that any processor of the triple runs
    bool is_exported;
    int thread_count;      // in each block, for a kernel on a GPU
    bool halves_registers; // such a kernel is limited to the registers with which two blocks fit an SM
    bool has_tma_branch; // such a kernel branches on a call of SM_90A_CONDITION, and takes tensor maps where it is true
    bool is_cold;        // optimized for compile time, not for speed
    Type result;
    InstList parameters;
    Block body;
    int inst_count;
};
typedef LIST(Function *) FunctionList;

// Appends to a function. A pure instruction is folded if it is constant or an identity, deduplicated (CSE), and hoisted
// to the outermost block that has its operands, so callers need not hoist or cache anything pure.
typedef struct Builder {
    Compiler *compiler;
    Function *function;
    Block *block;
    Span span; // of new instructions
    Map interned;
    Map sizes;             // the value of each symbol, and of each other atom by epoch
    int64_t epoch;         // incremented whenever a symbol is rebound
    bool sizes_unverified; // the size requirements are not checked yet, so intervals can't be relied on
} Builder;

Builder builder_new(Compiler *c, const char *name, const Target *target, Type result);
Inst *emit_parameter(Builder *b, Type type);
Inst *emit_constant(Builder *b, Type type, Scalar value);
Inst *emit_int(Builder *b, Type type, int64_t value);
Inst *emit_float(Builder *b, Type type, double value);
Inst *emit_i64(Builder *b, int64_t value);
Inst *emit_iota(Builder *b, Type type);
Inst *emit_data(Builder *b, const void *bytes, int64_t byte_count);

// Scalars among vector operands are broadcast.
Inst *emit_op(Builder *b, Op op, DType result_type, Inst *const *operands);
Inst *emit_unary(Builder *b, Op op, Inst *x);
Inst *emit_binary(Builder *b, Op op, Inst *x, Inst *y);
Inst *emit_fma(Builder *b, Inst *x, Inst *y, Inst *z);
Inst *emit_select(Builder *b, Inst *condition, Inst *x, Inst *y);
Inst *emit_cast(Builder *b, Inst *x, DType dtype);
Inst *emit_bitcast(Builder *b, Inst *x, DType dtype); // also between a pointer and i64
Inst *emit_quotient(Builder *b, Inst *x, Inst *y);
Inst *emit_shuffle(Builder *b, Inst *x, Inst *y, int lanes, const int *shuffle_mask);
Inst *emit_broadcast(Builder *b, Inst *x, int lanes); // x itself if it has those lanes
Inst *emit_lane(Builder *b, Inst *x, int lane);       // x itself if it is a scalar
Inst *extract_lanes(Builder *b, Inst *vector, int first, int count);
Inst *emit_any(Builder *b, Inst *mask);
Inst *emit_address(Builder *b, Inst *pointer, Inst *offset, int element_bytes);

// A mask is NULL, or has the access's lanes. Pointers need only the alignment of one element.
Inst *emit_load(Builder *b, Type type, Inst *pointer, Inst *mask);
Inst *emit_gather(Builder *b, DType dtype, Inst *pointer, Inst *offsets, Inst *mask);
void emit_store(Builder *b, Inst *pointer, Inst *value, Inst *mask);
void emit_nontemporal_store(Builder *b, Inst *pointer, Inst *value);
// Only on a GPU. The copy is complete after commit_copies() and wait_for_copies(), of the CUDA prelude.
void emit_async_copy(Builder *b, Inst *destination, Inst *source, Inst *mask);
void emit_fence(Builder *b);
void emit_scheduling_barrier(Builder *b);
void emit_prefetch(Builder *b, Inst *pointer);
void emit_l2_prefetch(Builder *b, Inst *pointer);
Inst *emit_stack(Builder *b, int64_t byte_count);
Inst *emit_variable(Builder *b, Inst *initial);
Inst *emit_get(Builder *b, Inst *variable);
void emit_set(Builder *b, Inst *variable, Inst *value);
Inst *emit_call(Builder *b, Function *function, int count, Inst *const *arguments);
Inst *emit_call_c(Builder *b, const char *function, Type result, int count, Inst *const *arguments);
Inst *emit_function_address(Builder *b, Function *function);
Inst *emit_like(Builder *b, const Inst *model, Inst *const *operands); // `model` is not pure, and has no blocks
void emit_return(Builder *b, Inst *value);

// A loop or a branch is appended to its parent block when it ends, after the instructions hoisted out of it.
// The counter is an i64 like the operands, or on a GPU an i32.
Inst *begin_loop(Builder *b, Inst *start, Inst *end, Inst *step);
// Counts from 0, and also stops before an iteration at which the bool variable `condition` is false.
Inst *begin_conditional_loop(Builder *b, Inst *end, Inst *condition);
void end_loop(Builder *b, Inst *loop);
Inst *begin_if(Builder *b, Inst *condition);
void begin_else(Builder *b, Inst *branch);
void end_if(Builder *b, Inst *branch);

// Sizes as i64 values. Terms are summed outermost first, so that the invariant part of an address is hoisted.
// A symbol may be rebound. If it is bound to a vector, each size that mentions it is a vector.
void bind_symbol(Builder *b, Size symbol, Inst *value);
Inst *get_bound_value(const Builder *b, Size symbol); // NULL if `symbol` is unbound
Inst *emit_size(Builder *b, Size size);

// Returns a simpler instruction that is equivalent to `op` on `operands`, or NULL.
Inst *fold_op(Builder *b, Op op, Type type, Inst *const *operands);

// Calls `visit` on each instruction of a block and of the blocks inside it, in order.
void block_walk(const Block *block, void (*visit)(const Inst *, void *), void *context);

// Returns `roots`, followed by all functions that they transitively call or take the address of.
FunctionList collect_reachable_functions(Compiler *c, FunctionList roots);

void function_verify(Compiler *c, const Function *function);
void inst_print(Text *out, const Inst *inst); // one line, with no newline
void function_print(Text *out, const Function *function);
// Structural equality, ignoring function names, and a hash that is consistent with it.
bool function_equals(const Function *a, const Function *b);
uint64_t function_hash(const Function *function);
