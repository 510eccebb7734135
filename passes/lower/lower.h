// What both devices share in lowering a scheduled kernel to the loop IR: arguments and the walk over the loop tree
// (kernel.c), loop ranges (range.c), expressions (value.c), addresses (address.c) and accumulators (accumulator.c).
#pragma once

#include "ir/tile.h"

enum { MAX_BLOCK_VECTORS = 16, MAX_BLOCK_UNROLL = MAX_STACKED_ITEMS }; // array bounds for a register block

#define TYPE_MASK ((Type){DTYPE_BOOL, 1})

typedef struct KernelLowering KernelLowering;
typedef struct NestLowering NestLowering;

// One vector of a register block.
typedef struct UnrollPosition {
    int vector, iteration;
} UnrollPosition;

typedef struct LoweringHooks {
    // Opens the loop of a LOOP_TILES or LOOP_REDUCTION_TILES node, and sets `starts` and `lengths` for its axis.
    // Returns NULL if a task has one tile, and else the loop, whose first operand is its first index.
    Inst *(*begin_tile_loop)(KernelLowering *k, const LoopNode *node);
    void (*lower_nest)(KernelLowering *k, const Nest *nest);                         // and its epilogue
    Inst *(*lower_load)(NestLowering *n, const Expr *load, UnrollPosition position); // unless cache_value() has it
    void (*emit_barrier)(Builder *b);                            // between nests; NULL if one thread runs a task
    void (*lower_task)(KernelLowering *k, const Kernel *kernel); // the current task of a kernel in a loop
} LoweringHooks;

struct KernelLowering {
    Program *program;
    const LoweringHooks *hooks;
    const Kernel *kernel; // a representative
    Launch *launch;
    Builder builder;
    Inst *arguments;           // their array; NULL if they are the function's parameters
    InstList memory_arguments; // one for each of `launch->memories`
    Inst *scratch;
    Map addresses;                            // by formal
    Size starts[MAX_RANK], lengths[MAX_RANK]; // of the current tile
    Inst *is_first_tile[MAX_RANK];            // of the task; NULL if it has only one along that axis
    Inst *exceeds_cache;                      // whether to bypass the caches and prefetch; NULL for never
    bool has_nontemporal_stores;
};

// ---- kernel.c

// Starts the launch of `kernels`, with an empty function.
KernelLowering begin_launch(Program *program, const LoweringHooks *hooks, KernelList kernels);
// Returns the argument with the address of `memory`, adding it if necessary. These must precede all size arguments.
Inst *get_memory_argument(KernelLowering *k, Memory memory);
// Makes the representative of `kernel` the current one, with `kernel`'s operands for its formals.
void enter_kernel(KernelLowering *k, const Kernel *kernel);
void lower_loop_tree(KernelLowering *k, const LoopNode *node);
Size count_tasks(const Program *program, const Kernel *kernel);
Inst *emit_mask_and(Builder *b, Inst *mask, Inst *other); // NULL stands for true, here and in the result
Inst *emit_is_first_tile(KernelLowering *k, Axes axes);   // likewise
// As emit_size(), but a symbol that has no value yet becomes an argument of the kernel.
Inst *emit_kernel_size(KernelLowering *k, Size size);
// Returns a symbol bound to `value`, which must be within `range` wherever its result is used.
Size bind_new_symbol(KernelLowering *k, Inst *value, Interval range);
Inst *emit_tensor_address(KernelLowering *k, const Tensor *tensor);

typedef struct LoopRange {
    Size start, end;
} LoopRange;

struct NestLowering {
    KernelLowering *k;
    Builder *b;
    const Nest *nest;
    const Schedule *schedule;
    Axes vector_axes; // with those flattened into it
    int first_inst_id;
    // The iteration range of each loop. While a loop is partitioned, that of the current partition.
    LoopRange ranges[MAX_RANK];
    bool is_aligned; // the vector axis is not partitioned, and starts where its tile does

    // The current block
    Size index[MAX_RANK]; // of its first point
    int vectors, unroll_factor;
    Size unrolled_index[MAX_BLOCK_UNROLL];
    Size *collapsed_index[MAX_RANK]; // the same, along each of `schedule->collapsed`
    Size active_count;               // the number of its points along the vector axis, or NULL if all lanes are active
    Map hoisted, values;

    struct Accumulator *accumulators; // by statement and UnrollPosition
    bool shares_accumulators;         // only those of vector 0 exist
};

// ---- range.c

int get_bound_alignment(const Kernel *kernel);
Size get_range_length(const NestLowering *n, int axis);
// Sets `ranges` to the current tile and `index` to its first point. Loop bounds are rounded outward to `alignment`.
void compute_loop_ranges(NestLowering *n, int alignment);

// ---- value.c

typedef enum { KNOWN_FALSE, KNOWN_TRUE, UNKNOWN } Tristate;

// Returns `slope` if the condition is `slope * i + invariant >= 0` for one index i and a slope of 1 or -1; otherwise 0.
int get_condition_slope(const NestLowering *n, const Expr *condition);
Tristate evaluate_condition(const NestLowering *n, const Expr *condition);
// Folds the selects and load guards at the root of `expr` whose conditions are constant over the current ranges.
const Expr *resolve_selects(const NestLowering *n, const Expr *expr);
// A scalar if it does not vary along the vector axis.
Inst *emit_value(NestLowering *n, const Expr *expr, UnrollPosition position);
Inst *find_cached_value(const NestLowering *n, const Expr *expr, UnrollPosition position); // or NULL
void cache_value(NestLowering *n, const Expr *expr, UnrollPosition position, Inst *value);
// Evaluates a size over the domain at the first lane of `position`. Indices read from tensors are clamped.
Size substitute_indices(NestLowering *n, Size size, UnrollPosition position);
// The same without clamping, for indices that are known to be in range.
Size substitute_unclamped_indices(NestLowering *n, Size size, UnrollPosition position);
// Emits the value of `size` in each lane of `position`, as i32 or i64.
Inst *emit_size_lanes(NestLowering *n, Size size, UnrollPosition position, DType dtype);
bool fits_i32(Size size);

// ---- address.c

Size get_element_offset(const NestLowering *n, const Tensor *tensor, const Size *index);
Size get_element_stride(const NestLowering *n, const Tensor *tensor, const Size *index, int axis); // 0 for NO_AXIS
Inst *emit_offset_address(NestLowering *n, const Tensor *tensor, Size offset); // `offset` mentions no index
Inst *emit_element_address(NestLowering *n, const Tensor *tensor, const Size *index, UnrollPosition position);
Inst *emit_target_address(NestLowering *n, const Statement *statement, UnrollPosition position);
// False if, over the current ranges, `statement` only stores each element of a parameter back unchanged.
bool has_effect(NestLowering *n, const Statement *statement);

// ---- accumulator.c

// A long float sum is accumulated in blocks, each added from `partial` into `wide`, to limit rounding error.
typedef struct Accumulator {
    Inst *partial, *wide; // variables; `wide` may be NULL
} Accumulator;

bool is_float_sum(const Statement *statement);
Inst *emit_identity(Builder *b, const Statement *statement, Type type); // of the statement's operation
Accumulator accumulator_new(Builder *b, const Statement *statement, int lanes, Type wide_type); // 0 lanes for no `wide`
// Combines the statement's value into the lanes of `partial` where `mask` is true or NULL. Returns the unmasked result.
Inst *accumulator_add(NestLowering *n, const Statement *statement, Accumulator accumulator, UnrollPosition position,
                      Inst *mask);
// `partial_value` is that of `partial`, after any reduction to the lanes of `wide`.
Inst *accumulator_get_total(Builder *b, Accumulator accumulator, Inst *partial_value);
void accumulator_flush(Builder *b, const Statement *statement, Accumulator accumulator, Inst *partial_value);
