// What the lowerings of MMA nests share: operand.c moves an operand's tiles to shared memory, and pipeline.c emits the
// software-pipelined loop around those copies and the products.
#pragma once

#include "passes/gpu/lower/lower.h"

enum { MAX_FETCHES = 64 }; // a thread's elements of the largest operand tile, if it loads them one by one

// Calls a static member function of the prelude's MMA type `atom`, which defines the accumulator layout.
#define CALL_ATOM(b, atom, name, ...) CALL_DEVICE(b, format((b)->compiler, "%s::%s", atom, name), __VA_ARGS__)

static inline Inst *emit_divide(Builder *b, Inst *x, int64_t y) {
    return emit_quotient(b, x, emit_i64(b, y));
}

// ---- operand.c

// How one operand gets to shared memory.
typedef struct MmaOperand {
    const MmaTile *mma;
    const Expr *expr;
    int block_mn;            // `block_m` or `block_n`
    bool is_k_major;         // it is contiguous along K in memory, so threads and lanes run along K
    bool is_async;           // it is copied with cp.async, and not through registers
    int term_count;          // see count_split_terms()
    int tile_bytes;          // of one term
    Inst *lost_bits;         // if not NULL, an i32 variable that becomes nonzero if three terms don't sum to a value
    ThreadCoordinate origin; // with the operand's vector width
    LinearizedRange mn_range, k_range;
    int fetch_count;
    ThreadCoordinate fetches[MAX_FETCHES];
    Inst *offsets[MAX_FETCHES]; // in bytes, in the shared-memory tile
} MmaOperand;

// Halves `lanes` until no vector of the linearized `axes` crosses from one row into the next.
int limit_lanes(const ThreadCoordinate *coord, Axes axes, int lanes);
MmaOperand *create_mma_operand(ThreadCoordinate origin, const MmaTile *mma, bool is_left);
// The prelude's SwizzledTile type.
const char *format_tile_type(Compiler *c, int block_mn, int block_k, bool is_k_major);
const char *format_operand_type(const MmaOperand *operand);
// Starts to move the tile at `mn_loop.first` and `k_loop.first` to `tile`: it issues the loads or the asynchronous
// copies. The latter are skipped unless `is_in_range` is true or NULL.
void begin_fetch(MmaOperand *operand, StridedLoop mn_loop, StridedLoop k_loop, Inst *tile, Inst *is_in_range);
// Computes the operand from the loads, if it is not asynchronous, and stores it. Elements out of bounds are zeros.
void end_fetch(MmaOperand *operand, Inst *tile);

// ---- epilogue.c

// Returns NULL if the MMA nest stores its sums.
static inline const Nest *get_epilogue(const Nest *nest) {
    return nest->node->children.count ? nest->node->children.items[0]->nest : NULL;
}
int find_contraction_axis(const Nest *nest, int epilogue_axis); // of the domain of `nest`, or NO_AXIS
// Issues the epilogue's loads for the vector of `sums` at `coord`. Returns the coordinate for end_result().
ThreadCoordinate begin_result(ThreadCoordinate coord, Inst *sums);
// Computes the epilogue and stores its values, or stores `sums` if there is none.
void end_result(ThreadCoordinate *coord, Inst *sums);

// ---- pipeline.c

// A loop over the steps of a range, with a circular buffer of stages in shared memory. Iteration i fetches the tiles of
// step i, and multiplies those of step i - (stage_count - 1), so the first iterations only fetch.
typedef struct Pipeline {
    BlockLowering *block;
    const MmaTile *mma;
    Inst *loop;
    StridedLoop fetched, multiplied; // the first index of each step
    Inst *fetched_stage, *multiplied_stage;
    Inst *is_fetching, *is_multiplying;
} Pipeline;

// `step` is in indices of `range`. `stages` is the address of `mma->stage_count` buffers of `stage_bytes`.
Pipeline begin_pipeline(BlockLowering *block, const MmaTile *mma, const LinearizedRange *range, int step, Inst *stages,
                        int stage_bytes);
// The iteration's products must have completed. `has_async_copies` says whether any operand is asynchronous.
void end_pipeline(const Pipeline *pipeline, bool has_async_copies);

// ---- contraction.c

typedef struct MmaEmitter {
    BlockLowering *block;
    Builder *b;
    const MmaTile *mma;
    ThreadCoordinate origin; // at the current batch index
    MmaOperand *left, *right;
    StridedLoop m_loop, n_loop; // over the output blocks
    const char *atom_type;
    Inst *accumulators;
    bool is_carried; // they hold the sums of all the block's tiles
} MmaEmitter;

Inst *create_accumulators(const MmaEmitter *m); // and clears them
void store_accumulators(const MmaEmitter *m);   // or passes them to the epilogue
