// Lowers a kernel to the loops that one thread of a block runs. kernel.c finds the block's tiles, coordinates.c maps
// linear indices to a tile's elements, nest.c distributes those among threads, and contraction.c lowers MMA nests.
// Expressions become instructions as they do for the CPU. Collective operations are calls to codegen/cuda/prelude.cuh.
#pragma once

#include "passes/gpu/tma.h"
#include "passes/lower/lower.h"

#define CALL_DEVICE(b, function, result, ...)                                                                          \
    emit_call_c(b, function, result, COUNT_OF(((Inst *[]){__VA_ARGS__})), (Inst *[]){__VA_ARGS__})

typedef struct BlockLowering {
    KernelLowering k; // first, so that the hooks can convert a pointer to it
    Builder *b;
    Inst *thread; // threadIdx.x, which each nest reads again
    Inst *buffer; // shared memory that any nest may use while it runs
    Inst *fault;
    Map segments; // from each kernel, including those that compute messages, to its LaunchSegment
} BlockLowering;

static const UnrollPosition FIRST_VECTOR = {0, 0}; // a thread's NestLowering has no other

static inline Inst *emit_add(Builder *b, Inst *x, Inst *y) {
    return emit_binary(b, OP_ADD, x, y);
}

static inline Inst *emit_scale(Builder *b, Inst *x, int64_t factor) {
    return emit_binary(b, OP_MUL, x, emit_i64(b, factor));
}

static inline bool inst_is_one(const Inst *x) {
    return x->kind == INST_CONSTANT && x->constant.i == 1;
}

// As begin_if() and end_if(), but a NULL condition stands for true, and gives a NULL branch.
static inline Inst *begin_optional_if(Builder *b, Inst *condition) {
    return condition ? begin_if(b, condition) : NULL;
}

static inline void end_optional_if(Builder *b, Inst *branch) {
    if (branch)
        end_if(b, branch);
}

void emit_barrier(Builder *b);
// Whether the block's current tile is the last that `nest` accumulates. Requires can_carry_accumulators().
Inst *emit_is_last_tile(BlockLowering *block, const Nest *nest);
// Sets `starts` and `lengths` for tile number `tile` along kernel axis `a`.
void enter_tile(KernelLowering *k, int a, Inst *tile);

// ---- coordinates.c

// A thread's index in a nest's domain, and the vector that starts there.
typedef struct ThreadCoordinate {
    BlockLowering *block;
    NestLowering n;
    Inst *in_bounds;            // false if the index is past the tile's end; NULL if it never is
    const Map *invariant_loads; // from each load that hoist_invariant_loads() emitted to its value; may be NULL
} ThreadCoordinate;

// Some of a nest's axes, with the tile's vectors along them numbered in row-major order.
typedef struct LinearizedRange {
    int axis_count, lanes;
    int8_t axes[MAX_RANK]; // the lanes are along the last
    int outermost;         // the position in `axes` of the first whose length may exceed 1, or of the last
    Size lengths[MAX_RANK];
    Size padded_extents[MAX_RANK]; // at least the lengths, and constant where a tile's are
    Size count;                    // of linear indices
    Size max_count;                // an upper bound on `count`, from `padded_extents`
} LinearizedRange;

// Returns `*index % extent`, and divides `*index` by `extent`. `*index` must not be negative.
Inst *delinearize_index(Builder *b, Inst **index, Inst *extent);

ThreadCoordinate get_tile_origin(BlockLowering *block, const Nest *nest);
// Returns `coord` with vectors of `lanes` elements along `axis`.
ThreadCoordinate set_lanes(ThreadCoordinate coord, int axis, int lanes);
// If `innermost` is among `axes`, it varies fastest and is the vector axis.
LinearizedRange linearize_axes(const ThreadCoordinate *coord, Axes axes, int innermost, int lanes);
// Returns `coord` moved to vector `index` of `range`. `index` is below `limit`, but may exceed `range->count`.
ThreadCoordinate move_to_linear_index(ThreadCoordinate coord, const LinearizedRange *range, Inst *index, int64_t limit);

// A loop over a range's linear indices, `step` at a time. `inst` is NULL if one iteration covers them all.
typedef struct StridedLoop {
    Inst *inst, *first;
    int64_t limit; // an exclusive bound on the indices that it reaches
} StridedLoop;
StridedLoop begin_strided_loop(BlockLowering *block, const LinearizedRange *range, Inst *step);
void end_strided_loop(BlockLowering *block, StridedLoop loop);

Inst *emit_bounds_mask(ThreadCoordinate *coord); // of the lanes that are in bounds, or NULL for all
// Emits the loads of `nest` that have constant addresses, for the coordinates that are derived from the result. What
// depends only on those, such as a random generator's key schedule, is then computed outside the nest's loops.
ThreadCoordinate hoist_invariant_loads(ThreadCoordinate origin, const Nest *nest);
// Emits the loads under `expr`, so that all are in flight before anything waits for one.
void load_operands(ThreadCoordinate *coord, const Expr *expr);
Inst *emit_value_at(ThreadCoordinate *coord, const Expr *expr);
Inst *load_element(ThreadCoordinate *coord, const Tensor *tensor, const Size *index, Inst *guard);
void store_element(ThreadCoordinate *coord, const Tensor *tensor, const Size *index, Inst *value);
// Stores each lane `stride` elements after the one before.
void store_lanes(Builder *b, Inst *address, Inst *stride, Inst *value, Inst *mask);
// Stores a reduction's result, after combining it with that of the block's earlier tiles.
void store_reduced(ThreadCoordinate *coord, const Statement *statement, Inst *value);
// Emits the nest's STAGE_MAP statements. Their operands must have been loaded.
void store_maps(ThreadCoordinate *coord);

// ---- fault.c. `fault` is the address of a tdsl_cuda_fault.

// Fills in the record with the check's message, whose values have been computed, and returns from the kernel.
void emit_fault(KernelLowering *k, Inst *fault, const PendingHostOp *check);

// ---- ranges.c

// Replaces the launch's finished function by one with simpler index arithmetic.
void simplify_by_ranges(Compiler *c, Launch *launch);

// ---- nest.c, chain.c, register_tile.c, contraction.c, resident.c, epilogue.c and tma.c

// An accumulator that outlives the loop over the block's tiles.
Accumulator create_carried_accumulator(Builder *b, const Statement *statement, int lanes);
void lower_gpu_nest(KernelLowering *k, const Nest *nest);
void lower_chain(BlockLowering *block, const struct MmaChain *chain);
void lower_register_tiles(BlockLowering *block, const Nest *nest);
// Runs the nest's epilogue on `value`, or else stores it. If `is_carried`, it covers all of the block's tiles.
void store_reduction_result(ThreadCoordinate *coord, const Statement *statement, Inst *value, bool is_carried);
void lower_resident_contraction(BlockLowering *block, const Nest *nest, MmaTile mma);
void lower_contraction(BlockLowering *block, const Nest *nest, const MmaTile *mma);
void lower_tma_contraction(BlockLowering *block, const TmaContraction *tma);
