// A chain of tensor-core contractions that pass tiles to each other in registers, as in attention:
//
//     scores[row, column] = sum(a[row, :] * b[column, :])            a producer
//     weights[row, column] = f(scores), and reductions of its rows
//     output[row, feature] = sum(weights[row, :] * v[:, feature])    a consumer
//
// A block makes one pass over tiles of the columns. A sum of `exp(x - max(x))` uses the maximum so far, and is rescaled
// whenever that grows: an online softmax. chain.c finds the chains, online_softmax.c proves that one pass is enough,
// and lower/chain.c lowers them.
#pragma once

#include "passes/gpu/schedule.h"

enum {
    CHAIN_ROWS = 128,       // 16 for each warp, so that a row is reduced within four threads
    MIN_CHAIN_ROWS = 64,    // estimate: with fewer, most warps would be idle
    MAX_CHAIN_WIDTH = 128,  // the terms of a producer, and the features of a consumer
    MAX_CHAIN_PRODUCTS = 2, // producers, and also consumers; bounds the registers
};

// An axis of a nest or a tensor has a role: the corresponding axis of the first producer, ROLE_FEATURE, or NO_AXIS.
enum { ROLE_FEATURE = MAX_RANK, ROLE_COUNT };
typedef struct Roles {
    int8_t of_axis[MAX_RANK];
} Roles;

// How a value depends on the reductions along the columns.
typedef enum {
    DEPENDENCE_NONE,
    DEPENDENCE_MAXIMUM,         // it is the rows' maximum
    DEPENDENCE_GUARDED_MAXIMUM, // the same, with 0 in place of -inf
    DEPENDENCE_EXPONENTIAL,     // it is proportional to `exp(-maximum)`
    DEPENDENCE_NORMALIZED,      // it is proportional to that and to the chain's `factor`
    DEPENDENCE_FINAL,           // it is known only after the last column
} ColumnDependence;

typedef struct ChainNest {
    Nest *nest;
    Roles roles;
    int index; // in the chain's `nests`
} ChainNest;

// An expression over the domain of one of the chain's nests.
typedef struct ChainExpr {
    const ChainNest *owner;
    const Expr *expr;
} ChainExpr;

typedef struct ChainTensor {
    const ChainNest *writer;
    const Statement *statement;
    Roles roles;
    ColumnDependence dependence;      // of the tensor
    ColumnDependence term_dependence; // of the terms, if it is a reduction along the columns
} ChainTensor;

// A producer's left operand has the rows. A consumer's is in registers: `fragment` is its 16-bit value.
typedef struct ChainProduct {
    const ChainNest *owner;
    MmaTile mma;
    ChainExpr fragment;
    int tile_source; // of a consumer: the index of a producer whose right tile it shares, transposed; or -1
} ChainProduct;

typedef struct MmaChain {
    int row, column; // roles
    LIST(ChainNest *) nests;
    Map tensors; // from each tensor that the nests write to its ChainTensor
    LIST(ChainProduct) producers, consumers;
    LIST(const ChainTensor *) reductions; // along the columns, other than the consumers
    LIST(const ChainTensor *) feature_reductions;
    int column_block, stage_count;

    const ChainTensor *maximum; // one of `reductions`, or NULL
    bool has_unguarded_maximum; // a row whose maximum is -inf has exponentials of NaN
    ChainExpr factor;           // of each row. It is applied to the consumers' sums instead of their terms
    Op factor_op;               // OP_MUL or OP_DIV
} MmaChain;

// ---- chain_stages.c

// Gives a copy of the scores to each group of consumers that needs a pass of its own, as the gradients of queries do,
// and those of keys and values. Fused with the others, a group would need partial sums in memory.
void separate_chains(Program *program);
// Predicts whether fuse_contraction_chain() will keep all of the kernel's superlinear tensors in registers.
bool is_likely_chain(const Kernel *kernel);
// Removes the columns from the tiled axes of a likely chain, so that one block sums all of them.
void untile_chain_columns(Program *program, Kernel *kernel);

// ---- chain.c

int find_role_axis(const Roles *roles, int role);                        // or NO_AXIS
ChainTensor *find_chain_tensor(const MmaChain *chain, const Expr *load); // NULL for any other expression
// If `value` is a load of a map in the chain, returns the value that was stored, recursively.
ChainExpr resolve_chain_loads(const MmaChain *chain, ChainExpr value);
// Shared memory has the producers' left tiles, and then the stages with all the products' right tiles.
int get_chain_resident_bytes(const MmaChain *chain);
int get_chain_stage_bytes(const MmaChain *chain);
int get_chain_buffer_bytes(const MmaChain *chain);

// ---- online_softmax.c

// Sets the dependences, the maximum and the factor. Returns false if the chain needs a second pass over the columns.
bool analyze_column_dependences(MmaChain *chain);
