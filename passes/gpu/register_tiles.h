// Register tiling (unroll-and-jam) of a reduction whose loads are reused. Each thread computes up to 4 by 4 results,
// from operands that it loads where they are, and several threads may split the reduction axis. There is no staging in
// shared memory and no barrier in the loop, which suits a contraction with few results or few terms.
#pragma once

#include "passes/gpu/schedule.h"

enum { MAX_REGISTER_TILE_SIDE = 4 };
enum { MAX_EXCHANGE_BYTES = 32 << 10 }; // of a nest: two statements' tiles for each thread

typedef struct RegisterTile {
    int row_axis, column_axis, k_axis; // the first may be NO_AXIS
    int factors[MAX_RANK];             // the points that a thread takes along each axis, in one step along `k_axis`
    int extents[MAX_RANK];             // of the block's tile, along each parallel axis
    Axes vector_axes;                  // those along which a thread's points are either all in bounds or all outside
    int row_stride;                    // between a thread's rows. If it is over 1, adjacent threads have adjacent rows
    int tile_count;                    // in the block's tile
    int split_count;                   // the threads that share each register tile
    int split_stride;                  // between those threads; at least `tile_count`
    int step_count;                    // of one thread
    int unroll_count;                  // of its loop over those steps
    double step_cycles;                // an estimate, for one warp
    bool is_carried;                   // the accumulators stay in registers from one of the block's tiles to the next
} RegisterTile;

// `exprs` are the stage's, and `extents` those of one tile, by the domain's axis. `mma` is NULL if it is not an MMA.
bool match_stage_register_tile(const Stage *stage, ExprList exprs, const MmaTile *mma, const double *extents,
                               RegisterTile *tile);
// Predicts, before the kernel's tiles are sized, whether tile_registers() will select `nest`.
bool may_have_register_tile(const Kernel *kernel, const Nest *nest);
// Whether the adjacent threads of a register-tiled nest read different rows of `tensor`.
bool is_read_across_rows(const Kernel *kernel, const Tensor *tensor);
// The axis along which a thread loads vectors for `load`, or NO_AXIS.
int find_load_vector_axis(const RegisterTile *tile, const Expr *load);
int get_axis_factor(const RegisterTile *tile, int axis); // 1 for NO_AXIS
int get_exchange_bytes(const RegisterTile *tile);        // of shared memory, for each statement's partial results
