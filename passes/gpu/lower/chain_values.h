// The values of a chain's tensors in one thread. chain_values.c computes them on demand, for lower/chain.c.
#pragma once

#include "passes/gpu/chain.h"
#include "passes/gpu/lower/mma.h"

// A thread has two rows. Its accumulators are fragments of two adjacent columns, which alternate between those rows.
enum { THREAD_ROWS = 2, FRAGMENT_LANES = 2 };

typedef struct ChainLowering {
    BlockLowering *block;
    Builder *b;
    const MmaChain *chain;
    LoopRange columns; // those that any reduction needs
    Map registers;     // from the ChainTensor of a product or a reduction to its array of f32
    Inst *shifts;      // during the pass over the columns, each row's maximum so far, or 0 for -inf. Otherwise NULL
} ChainLowering;

// An element or a fragment of the chain's tensors.
typedef struct ChainPoint {
    Size index[ROLE_COUNT]; // NULL for a role that has no index yet
    int vector_role;        // or NO_AXIS
    Inst *in_bounds;
    Size active_count;
    Inst *fragment;            // its index among a thread's accumulators
    ThreadCoordinate **coords; // by ChainNest, created on demand
} ChainPoint;

// The point in the domain of `owner`. An axis without an index is at the start of its range.
ThreadCoordinate *get_coordinate(const ChainLowering *lowering, ChainPoint *point, const ChainNest *owner);
// The point of `coord`, which is in the domain of `owner`.
ChainPoint create_point(const ChainLowering *lowering, const ChainNest *owner, const ThreadCoordinate *coord,
                        Inst *fragment);
Inst *emit_chain_value(const ChainLowering *lowering, ChainPoint *point, ChainExpr value);
Inst *emit_tensor_value(const ChainLowering *lowering, ChainPoint *point, const ChainTensor *tensor);
// The address of the element of `array`, an f32 for each of the thread's rows, that belongs to `fragment`.
Inst *emit_row_address(Builder *b, Inst *array, Inst *fragment);
Inst *load_row_value(Builder *b, Inst *array, Inst *fragment);
Inst *emit_fragment_address(Builder *b, Inst *array, Inst *fragment, DType dtype);
